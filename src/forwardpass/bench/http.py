"""What HTTP costs: streamed answers from a server process, against the library's own batch."""

import contextlib
import json
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from typing import Any

from forwardpass.bench.calls import prepare
from forwardpass.bench.figures import Figure
from forwardpass.bench.processes import command_line
from forwardpass.errors import ForwardPassError
from forwardpass.llm.service import Service

CLIENTS = (1, 8)
SAMPLING: dict[str, Any] = {"max_tokens": 64, "ignore_eos": True, "seed": 0}
KEY = "benchmark"


def measure(settings: dict[str, Any], runs: int) -> Iterator[Figure]:
    """Both sides get the same seeded requests, in turn, so they compute the same tokens."""
    with Service(**settings) as service, running_server(settings) as port:

        def library(prompts: list[str]) -> int:
            batch = [prepare(service, prompt, **SAMPLING) for prompt in prompts]
            return sum(c.usage.completion_tokens for c in service.complete_all(batch))

        server = partial(stream_all, port)
        library(["Warm up."])
        server(["Warm up."])
        for count in CLIENTS:
            direct, served = [], []
            for run in range(runs):
                prompts = stories(count, run)
                direct.append(speed(library, prompts))
                served.append(speed(server, prompts))
            costs = [100 * (1 - b / a) for a, b in zip(direct, served, strict=True)]
            yield Figure(f"library, {count} at once", "tokens/s", direct)
            yield Figure(f"HTTP, {count} at once", "tokens/s", served)
            yield Figure(f"cost of HTTP, {count} at once", "%", costs)


def stories(count: int, run: int) -> list[str]:
    return [f"Story {count}.{run}.{i}: tell me of the sea." for i in range(count)]


def speed(generate: Callable[[list[str]], int], prompts: list[str]) -> float:
    started = time.perf_counter()
    return generate(prompts) / (time.perf_counter() - started)


def stream_all(port: int, prompts: list[str], model: str = "") -> int:
    """With a client for each prompt, all at once."""
    with ThreadPoolExecutor(len(prompts)) as clients:
        return sum(clients.map(partial(_stream, port, model), prompts))


def _stream(port: int, model: str, prompt: str) -> int:
    """Parses every event, as a client would, and returns the number of tokens."""
    body = {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "stream": True,
        "stream_options": {"include_usage": True},
        **SAMPLING,
    }
    with contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"x-api-key": KEY})
        lines = (line.removeprefix(b"data: ") for line in connection.getresponse())
        last = [json.loads(line) for line in lines if line.startswith(b"{")][-1]
    if "error" in last:
        raise ForwardPassError(last["error"]["message"])
    return int(last["usage"]["completion_tokens"])


@contextlib.contextmanager
def running_server(settings: dict[str, Any]) -> Iterator[int]:
    """Runs `forwardpass serve` with the same settings, and gives its port."""
    command = command_line("serve", settings, "--port=0", f"--api-key={KEY}")
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(command, stdout=pipe, stderr=quiet, text=True) as process:
        try:
            urls = (re.search(r"http://\S+:(\d+)", line) for line in process.stdout or ())
            if not (url := next(filter(None, urls), None)):
                raise ForwardPassError("the server did not start: `forwardpass serve` says why")
            yield int(url[1])
        finally:
            process.terminate()
