import json
import subprocess
import sys

import pytest
import tiny
from commands import invoke
from support import oracle

from forwardpass.bench.cost import Cost
from forwardpass.checkpoint.open import open_checkpoint
from forwardpass.models.load import load_model

# Stands in for ik_llama.cpp's llama-bench: flash attention helps its prefill and hurts its decode.
LLAMA_BENCH = """
import json, sys
if "--help" in sys.argv:
    sys.exit("-p, --n-prompt <n>  -gp <pp,tg>  -fa, --flash-attn  -rtr, --run-time-repack")
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
print(json.dumps(flags), file=open(sys.argv[0] + ".log", "a"))
fa, rtr = int(flags["-fa"]), int(flags["-rtr"])
tests = [(int(flags["-p"]), 0, 100 + 50 * fa + 10 * rtr), (0, int(flags["-n"]), 20 - 5 * fa + rtr)]
if "-gp" in flags:
    tests.append((*map(int, flags["-gp"].split(",")), 8 + fa - rtr))
print(json.dumps([
    {"n_prompt": p, "n_gen": n, "samples_ns": [(n or p) / rate * 1e9] * int(flags["-r"])}
    for p, n, rate in tests if p or n
]))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "tiny.gguf"
    assert invoke("quantize", "-m", tiny.path(), "--quant=q8_0", "-o", path).status == 0
    return path


@pytest.fixture
def llama_bench(tmp_path):
    if sys.platform == "win32":
        pytest.skip("the stand-in is a script with a #! line")
    path = tmp_path / "llama-bench"
    path.write_text(f"#!{sys.executable} -S\n{LLAMA_BENCH}")
    path.chmod(0o755)
    return path


@pytest.fixture(autouse=True)
def known_limits(monkeypatch):
    monkeypatch.setattr("forwardpass.backends.cpu.limits.int8_peak", lambda threads: 1e12)
    monkeypatch.setattr("forwardpass.backends.cpu.limits.read_bandwidth", lambda threads: 1e10)


def bench(model, *flags):
    return invoke("bench", "-m", model, "-t1", "--prefill=80", "--decode=12", "--runs=2", *flags)


def figures(outcome, engine="forwardpass"):
    return {f["name"]: f for f in outcome.json["figures"] if f["engine"] == str(engine)}


def cost_of(path):
    return Cost.of(load_model(open_checkpoint(path), context=None).forward, "f16")


def test_speeds_and_their_shares_of_the_limits(model):
    ours, cost = figures(bench(model, "--json")), cost_of(model)
    assert len(ours["prefill 80"]["samples"]) == 2
    for name, limit, share in [
        ("prefill 80", "int8 peak", cost.operations / 1e12),
        ("decode 12", "memory bandwidth", cost.decode_bytes(6) / 1e10),
        ("decode 12 after 80", "memory bandwidth", cost.decode_bytes(86) / 1e10),
    ]:
        expected = 100 * ours[name]["median"] * share
        assert ours[f"{name}, of {limit}"]["median"] == pytest.approx(expected)
    assert 0 < ours["Python's share of decode"]["median"] < 100


@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
def test_a_token_costs_what_the_checkpoint_says(family):
    config, cost = tiny.config(family), cost_of(tiny.path(family))
    active = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
    weights = sum(
        array.size * (active if ".experts." in name else 1)
        for name, array in tiny.weights(config).items()
        if ".layers." in name and array.ndim > 1
    )
    head = config["vocab_size"] * config["hidden_size"]
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    kv = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * (head_size + 1)
    assert cost.operations == 2 * weights
    assert cost.decode_bytes(100) == 2 * (weights + head + 100 * kv)  # 16 bits each, scales too


def test_a_peer_runs_each_test_at_its_best_setting(model, llama_bench):
    outcome = bench(model, "--json", "--peer", llama_bench)
    ours, theirs = figures(outcome), figures(outcome, llama_bench)
    assert {name: (f["setting"], round(f["median"])) for name, f in theirs.items()} == {
        "prefill 80": ("fa=1,rtr=1", 160),
        "decode 12": ("fa=0,rtr=1", 21),
        "decode 12 after 80": ("fa=1,rtr=0", 9),
    }
    assert theirs["decode 12"]["ratio"] == pytest.approx(ours["decode 12"]["median"] / 21)


def test_fixed_switches_need_no_trials(model, llama_bench):
    out = bench(model, "--test=prefill", f"--peer={llama_bench},fa=0,rtr=1").out
    assert any("110" in line and "fa=0,rtr=1" in line for line in out.splitlines())
    calls = map(json.loads, llama_bench.with_suffix(".log").read_text().splitlines())
    assert [(c["-m"], c["-t"], c["-p"]) for c in calls] == [(str(model), "1", "80")] * 2


def test_a_start_is_timed_in_a_process_of_its_own(model):
    ours = figures(bench(model, "--test=start", "--memory=2GB", "--runs=1", "--json"))
    assert ours.keys() == {"start to first token", "peak memory"}
    assert ours["start to first token"]["median"] > 0 and ours["peak memory"]["unit"] == "MiB"


def test_llama_cpp_python(model):
    oracle("llama_cpp")
    theirs = figures(bench(model, "--json", "--peer"), "llama-cpp-python")
    assert theirs.keys() == {"prefill 80", "decode 12", "decode 12 after 80"}


def test_llama_cpp_python_is_closed_before_python_ends(model):
    oracle("llama_cpp")
    script = """
import sys, llama_cpp._utils
from forwardpass.bench.llama_cpp_python import load

def free_tower():  # as its chat handler does
    with llama_cpp._utils.suppress_stdout_stderr(disable=False):
        freed_late = sys.is_finalizing()
    print(freed_late)

load(sys.argv[1], 1, 32, 0, 0)._stack.callback(free_tower)
"""
    done = subprocess.run([sys.executable, "-c", script, model], capture_output=True, text=True)
    assert done.stdout == "False\n" and "Traceback" not in done.stderr


_GENAI = """
from types import SimpleNamespace as Own

class LLMPipeline:
    def __init__(self, path, device, INFERENCE_NUM_THREADS, ATTENTION_BACKEND):
        assert (device, INFERENCE_NUM_THREADS) == ("CPU", 1)
        self.paged, self.seen = ATTENTION_BACKEND == "PA", []

    def get_tokenizer(self):
        return Own(get_vocab=lambda: range(10**9))

    def generate(self, ids, **options):
        assert ids[0, 0] not in self.seen, "its prefix cache would answer"
        self.seen.append(ids[0, 0])
        first, later = (500, 50) if self.paged else (1000, 25)
        metrics = Own(get_ttft=lambda: Own(mean=first), get_tpot=lambda: Own(mean=later))
        return Own(perf_metrics=metrics)
"""


def test_openvino_is_timed_on_fresh_prompts_at_its_best_setting(model, tmp_path, monkeypatch):
    (tmp_path / "openvino_genai.py").write_text(_GENAI)
    (tmp_path / "openvino.py").write_text("Tensor = lambda array: array")
    monkeypatch.syspath_prepend(tmp_path)
    theirs = figures(bench(model, "--json", "--peer=openvino-genai"), "openvino-genai")
    assert {name: (f["setting"], f["median"]) for name, f in theirs.items()} == {
        "prefill 80": ("pa=1", 160),
        "decode 12": ("pa=0", 40),
        "decode 12 after 80": ("pa=0", 40),
    }


@pytest.mark.parametrize("failure", ["raise KeyError('odd')", "import os; os._exit(1)"])
def test_a_peer_that_fails_gets_one_line(failure, model, tmp_path, monkeypatch):
    (tmp_path / "openvino_genai.py").write_text(failure)
    monkeypatch.syspath_prepend(tmp_path)
    assert "openvino-genai could not run" in bench(model, "--peer=openvino-genai").error


def test_what_cannot_be_measured_is_refused(model, llama_bench):
    assert "same GGUF file" in bench(tiny.path(), "--peer", llama_bench).error
    assert "no switch speed" in bench(model, f"--peer={llama_bench},speed=1").error
    assert "No such file" in bench(model, "--peer=./absent").error
    assert "context of" in bench(model, "--context=64").error
    assert "does not apply" in bench(model, "--suite=serving").error
