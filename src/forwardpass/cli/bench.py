"""`forwardpass bench`: how fast a model runs here, alone or against other engines."""

import importlib
from typing import Any

import click

from forwardpass.cli import terminal
from forwardpass.cli.options import POSITIVE, Keywords, json_option, model_options, typed_options

TESTS = ("prefill", "decode", "deep", "start")
# Each is a module of `forwardpass.bench` with a function `measure(settings, runs)`.
SUITES = (
    *("threads", "serving", "drafting", "heads", "memory", "disk", "paging"),
    *("sampling", "http", "idle", "tracing", "patching"),
)
PEER_SUITES = ("embedding", "pictures")  # whose `measure` also takes the peers


@click.command()
@model_options
@click.option("--prefill", type=POSITIVE, default=512, help="Tokens in the prompt.")
@click.option("--decode", type=POSITIVE, default=64, help="Tokens to generate.")
@click.option(
    "--test",
    "tests",
    type=click.Choice(TESTS),
    multiple=True,
    default=TESTS[:3],
    help="What to time. deep is decode after the prefill; start is from the start of a process "
    "to its first token, with peak memory. Repeatable.",
)
@click.option("--runs", type=POSITIVE, default=3, help="Runs to take the median of.")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    is_flag=False,
    flag_value="llama-cpp-python",
    metavar="[PEER]",
    help="Alternate with llama-cpp-python, openvino-genai, or the llama-bench program at this "
    "path, at its fastest setting. Fix switches as in PEER,fa=1 (also: repack, rtr). "
    "For --suite embedding: sentence-transformers, a .onnx file or a .gguf file."
    " For --suite pictures: llama-cpp-python or transformers. Repeatable.",
)
@click.option(
    "--trial",
    type=click.FloatRange(0, 1),
    default=0.25,
    help="The share of each test's tokens on which a peer's settings are tried.",
)
@click.option(
    "--shape",
    metavar="NAME",
    help="Instead of -m, time random weights of a real model's shape, such as qwen3-4b, stored as "
    "--quant (by default q4_k_m).",
)
@click.option(
    "--suite", type=click.Choice([*SUITES, *PEER_SUITES]), help="Run this benchmark instead."
)
@click.option("--draft", metavar="MODEL", help="A draft model, or q4_0, for --suite drafting.")
@json_option
def bench(
    settings: Keywords,
    prefill: int,
    decode: int,
    tests: tuple[str, ...],
    runs: int,
    peers: tuple[str, ...],
    trial: float,
    shape: str | None,
    suite: str | None,
    draft: str | None,
    as_json: bool,
) -> None:
    """Measure prefill and decode speed.

    Speeds are also given as shares of this machine's measured int8 peak and memory bandwidth.
    A peer runs the same GGUF file on the same number of threads.
    """
    from forwardpass import host
    from forwardpass.bench.contender import Work
    from forwardpass.bench.figures import Row, tabulate
    from forwardpass.bench.speed import Plan, measure_speed

    if settings["threads"] is None:
        settings["threads"] = host.default_threads()
    if shape:
        from forwardpass.bench.shapes import random_model

        _refuse_with("--shape", "model")
        settings |= {
            "model": str(random_model(shape, settings["quant"] or "q4_k_m")),
            "quant": None,
        }
    if draft:
        if suite != "drafting":
            raise click.UsageError("--draft applies only to --suite drafting")
        settings["draft"] = draft
    if suite in PEER_SUITES:
        measure = importlib.import_module(f"forwardpass.bench.{suite}").measure
        _refuse_with("--suite", "prefill", "decode", "tests", "trial")
        rows = list(measure(settings, runs, peers))
    elif suite:
        _refuse_with("--suite", "prefill", "decode", "tests", "peers", "trial")
        figures = importlib.import_module(f"forwardpass.bench.{suite}").measure(settings, runs)
        rows = [Row(figure) for figure in figures]
    else:
        works = {"prefill": Work(prefill), "decode": Work(0, decode), "deep": Work(prefill, decode)}
        chosen = [work for test, work in works.items() if test in tests]
        rows = measure_speed(settings, Plan(chosen, "start" in tests, peers, runs, trial))

    if as_json:
        terminal.write_json({"settings": settings, "figures": tabulate(rows)}, indent=2)
    else:
        terminal.write(f"{settings['model']}, {settings['threads']} threads\n")
        _show(tabulate(rows))


def _refuse_with(flag: str, *names: str) -> None:
    for option in typed_options():
        if option.name in names:
            raise click.UsageError(f"{option.opts[0]} does not apply with {flag}")


def _show(figures: list[dict[str, Any]]) -> None:
    compared = any(figure["ratio"] for figure in figures)
    lines = [("", "median", "", "range", "ours ÷ it" if compared else "", "")]
    for figure in figures:
        low, high = min(figure["samples"]), max(figure["samples"])
        peer = f"{figure['engine'].split(',')[0]} {figure['setting']}" if figure["ratio"] else ""
        lines.append(
            (
                "  peer" if peer else figure["name"],
                _rounded(figure["median"]),
                figure["unit"],
                f"{_rounded(low)}–{_rounded(high)}" if len(figure["samples"]) > 1 else "",
                f"{figure['ratio']:.2f}" if peer else "",
                peer,
            )
        )
    terminal.write_table(lines, "<><>><")


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
