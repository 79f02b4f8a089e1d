"""The manual's examples and its benchmark run."""

import re
from pathlib import Path

import tiny

from forwardpass.bench import http

MANUAL = Path(__file__).parents[2] / "docs" / "server.md"


def test_the_examples(server):
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert len(examples) == 2
    for example in examples:
        assert "http://127.0.0.1:8000" in example
        names = {}
        exec(example.replace(":8000", f":{server.port}").replace("unused", server.key), names)
        assert names["reply"].model == "tiny-llama"


def test_the_manual_lists_every_metric(server):
    names = re.findall(r"# TYPE forwardpass_(\w+)", server.send("/metrics").text)
    missing = [name for name in names if f"`{name}" not in MANUAL.read_text()]
    assert names and all(name.endswith("_created") for name in missing)


def test_the_benchmark_reports_the_cost_for_1_and_8_clients():
    settings = {
        "model": tiny.path(),
        "threads": 1,
        "quant": None,
        "draft": None,
        "prefix_cache": False,
    }
    figures = list(http.measure(settings, runs=1))
    assert len(figures) == 6
    for library, served, cost in (figures[:3], figures[3:]):
        assert cost.median == 100 * (1 - served.median / library.median) < 100
