import shutil
import signal
from types import SimpleNamespace

import pytest
import tiny
from gguf_files import put_in_ollama

from forwardpass.checkpoint.open import open_checkpoint
from forwardpass.cli.main import execute


def quantize(*arguments, model=None):
    return execute(["quantize", "-m", str(model or tiny.path()), *map(str, arguments)])


def test_the_default_name_goes_to_stdout(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert quantize("--quant", "bf16") == 0
    assert quantize(model="tiny-llama-BF16.gguf") == 0
    assert capsys.readouterr().out == "tiny-llama-BF16.gguf\ntiny-llama-Q4_K_M.gguf\n"
    assert open_checkpoint("tiny-llama-Q4_K_M.gguf").metadata["general.file_type"] == 15


def test_an_ollama_model_keeps_its_name_but_not_its_modelfile(tmp_path, monkeypatch, capsys):
    assert quantize("--quant", "bf16", "-o", tmp_path / "m.gguf") == 0
    put_in_ollama(tmp_path / "store", model=tmp_path / "m.gguf", system="Be brief.")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    assert quantize("-o", tmp_path, model="ollama:tiny:latest") == 0
    assert (tmp_path / "tiny-Q4_K_M.gguf").is_file() and "Modelfile" in capsys.readouterr().err


def test_a_final_slash_names_a_new_folder(tmp_path):
    assert quantize("-o", f"{tmp_path}/new/") == 0
    assert (tmp_path / "new" / "tiny-llama-Q4_K_M.gguf").is_file()


def test_nothing_is_replaced_unasked(tmp_path, capsys):
    output = tmp_path / "m.gguf"
    output.write_text("precious")
    assert quantize("-o", output) == 1
    assert "--force" in capsys.readouterr().err and output.read_text() == "precious"
    assert quantize("-o", output, "--force", "--quant", "f16") == 0
    assert quantize("-o", output, "--force", model=output) == 1
    assert "is the source" in capsys.readouterr().err


@pytest.fixture
def old(tmp_path):
    """An output from before, which a failed run must leave as the folder's only file."""
    path = tmp_path / "m.gguf"
    path.write_text("old")
    yield path
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_too_little_room_is_seen_at_the_start(old, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert quantize("-o", old, "--force") == 1
    assert "are free" in capsys.readouterr().err


@pytest.mark.parametrize("room", [100, 30_000])
def test_a_disk_that_fills_up_on_the_way(old, capsys, room):
    resource = pytest.importorskip("resource")
    tiny.path()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = quantize("-o", old, "--force", "--quant", "bf16")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 1 and "cannot write" in line


def test_ctrl_c(old, monkeypatch):
    def interrupt(values, type_name):
        raise KeyboardInterrupt

    monkeypatch.setattr("forwardpass.convert.writer.from_float32", interrupt)
    assert quantize("-o", old, "--force") == 130


def test_sigterm(old, monkeypatch):
    usual = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr("os.fsync", lambda file: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        quantize("-o", old, "--force")
    assert signal.getsignal(signal.SIGTERM) == usual
