"""`pull`, `list` and `rm`, against a hub on loopback; and shell completion."""

import os
import subprocess

import huggingface_hub.constants
import pytest
import tiny
from checkpoint.mock_hub import MockHub
from commands import command_line, invoke
from gguf_files import put_in_ollama


def test_pull_list_and_rm(tmp_path, monkeypatch):
    served, cache = tmp_path / "served", tmp_path / "hub"
    model = tiny.write(served / "me/float")
    (served / "me/gguf").mkdir()
    for kind in ("Q8_0", "Q4_0"):
        file = served / f"me/gguf/m-{kind}.gguf"
        assert invoke("quantize", "-m", model, "--quant", kind.lower(), "-o", file).status == 0
    put_in_ollama(tmp_path / "ollama", "registry.ollama.ai/library/tiny/1b", model=file)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))

    def run(*arguments, **more):
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1", **more}
        command = command_line(*arguments)
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def listed():
        return [each["name"] for each in invoke("list", "--json").json if each["place"] == "hub"]

    hub = MockHub(served)
    try:
        pulled = run("pull", "me/float", "me/gguf:Q8_0", "me/gguf:Q4_0", HF_ENDPOINT=hub.url)
    finally:
        hub.stop()
    assert pulled.stdout.count(" is here: ") == 3, pulled.stderr
    assert run("run", "-m", "me/float", "Hi", "--max-tokens=1", HF_HUB_OFFLINE="1").returncode == 0
    assert listed() == ["me/float", "me/gguf:Q4_0", "me/gguf:Q8_0"]
    assert "ollama:tiny:1b" in invoke("list").out

    words = {"COMP_WORDS": "forwardpass run -m me/f", "COMP_CWORD": "3"}
    assert run(_FORWARDPASS_COMPLETE="bash_complete", **words).stdout == "plain,me/float\n"

    assert "ollama rm tiny:1b" in invoke("rm", "-y", "me/float", "ollama:tiny:1b").error
    assert "did you mean me/float" in invoke("rm", "-y", "me/flaot").error
    for answer in ("", "n\n"):
        assert invoke("rm", "me/float", stdin=answer).status == 1
    assert len(listed()) == 3

    blobs = cache / "models--me--gguf" / "blobs"
    before = len([*blobs.iterdir()])
    assert invoke("rm", "me/gguf:q8_0", stdin="y\n").out == "Deleted me/gguf:Q8_0\n"
    assert listed() == ["me/float", "me/gguf:Q4_0"] and len([*blobs.iterdir()]) == before - 1
    assert invoke("rm", "--yes", "me/gguf", "me/float").status == 0
    assert not [*cache.glob("models--*")]
    assert "ollama:tiny:1b" in invoke("list").out


@pytest.mark.parametrize(
    ("flag", "ours"), [("--ctx-size", "--context"), ("-ngl", "--backend gpu"), ("-hf", "-m")]
)
def test_a_peers_flag_names_ours(flag, ours):
    assert f"use {ours}" in invoke("run", flag, "99", "Hi").error
