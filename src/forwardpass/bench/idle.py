"""What idle models cost a busy one: a server with three loaded, against a server with one."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from forwardpass.bench.figures import Figure
from forwardpass.bench.http import CLIENTS, KEY, running_server, speed, stories, stream_all
from forwardpass.errors import ForwardPassError

BUSY, IDLE = "busy", ("idle-1", "idle-2")
CONTEXT = 2048  # by default, so that all three fit


def measure(settings: dict[str, Any], runs: int) -> Iterator[Figure]:
    """The idle ones are copies of the model, and have each answered once."""
    settings = settings | {"context": settings["context"] or CONTEXT}
    with running_server(settings) as alone, _crowded_server(settings) as crowded:
        for port, model in [(alone, BUSY), *((crowded, name) for name in (*IDLE, BUSY))]:
            stream_all(port, ["Warm up."], model)
        for count in CLIENTS:
            speeds: dict[int, list[float]] = {alone: [], crowded: []}
            for run in range(runs):
                prompts = stories(count, run)
                for port in (alone, crowded) if run % 2 else (crowded, alone):
                    speeds[port].append(speed(partial(stream_all, port, model=BUSY), prompts))
            costs = [100 * (1 - b / a) for a, b in zip(*speeds.values(), strict=True)]
            yield Figure(f"alone, {count} at once", "tokens/s", speeds[alone])
            yield Figure(f"beside two idle models, {count} at once", "tokens/s", speeds[crowded])
            yield Figure(f"cost of idle models, {count} at once", "%", costs)
        if _loaded(crowded) != 1 + len(IDLE):
            raise ForwardPassError(
                "three copies of the model don't fit in memory: use a smaller one"
            )


def _loaded(port: int) -> int:
    with contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/api/ps", headers={"x-api-key": KEY})
        return len(json.load(connection.getresponse())["models"])


@contextlib.contextmanager
def _crowded_server(settings: dict[str, Any]) -> Iterator[int]:
    own = {name: settings[name] for name in ("model", "mmproj", "lora", "quant") if settings[name]}
    table = "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in own.items())
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "server.toml")
        file.write_text("".join(f"[models.{name}]\n{table}" for name in (BUSY, *IDLE)), "utf-8")
        flags = {name: value for name, value in settings.items() if name not in own}
        with running_server(flags | {"config": file, "keep_alive": -1}) as port:
            yield port
