"""Joins a Ray cluster or starts one, and decides how many engines of what size it gets."""

import importlib.util
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from forwardpass import host
from forwardpass.errors import ForwardPassError, RequestError
from forwardpass.llm.loading import is_draft_path

log = logging.getLogger("forwardpass")

LOCAL = "local"
CONNECT_TIMEOUT = 5  # seconds
LOCAL_OBJECT_STORE = 200 * 2**20  # it holds only rows and results, and spills to disk beyond this


@dataclass(frozen=True)
class Fleet:
    replicas: int
    settings: dict[str, Any]  # of each one's `Service`; it reserves as many CPUs as it has threads


@contextmanager
def connected(address: str, settings: dict[str, Any], replicas: int | None) -> Iterator[Fleet]:
    if importlib.util.find_spec("ray") is None:
        raise ForwardPassError('--ray needs the ray extra: pip install ".[ray]" in the checkout')
    # Ray reads these as it is imported, and its processes inherit them.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # Ray Data sets off a false alarm
    if address == LOCAL:
        # Despite its name: listen only on loopback, and look for no outside address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    try:
        if address == LOCAL:
            _start(max(host.default_threads(), (replicas or 1) * (settings["threads"] or 1)))
        else:
            _join(address)
        cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        replicas, threads = divide(cpus, replicas, settings["threads"])
        log.info(f"Ray: {replicas} × {threads} CPUs")
        yield Fleet(replicas, _with_absolute_paths(settings) | {"threads": threads})
    except ray.exceptions.RayError as error:
        raise ForwardPassError(f"Ray failed: {last_line(error)}") from error
    finally:
        ray.shutdown()


_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


def _start(cpus: int) -> None:
    import ray
    from ray._private.node import Node

    # With the dashboard and usage reports off, all that Ray's API server does is ask the metadata
    # addresses of three clouds where it is. No setting stops that, so the server is not started.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(
            LOCAL,
            num_cpus=cpus,
            num_gpus=0,
            resources={"TPU": 0},  # or Ray would ask a TPU's metadata server about it
            include_dashboard=False,
            object_store_memory=LOCAL_OBJECT_STORE,
            **_QUIET,
        )


def _join(address: str) -> None:
    import ray

    advice = "start one with ray start, and give the HOST:PORT that it prints, or use --ray local"
    try:
        if address != "auto":  # Ray itself would keep trying for many minutes
            name, _, port = address.rpartition(":")
            socket.create_connection((name.strip("[]"), int(port)), CONNECT_TIMEOUT).close()
        ray.init(address, **_QUIET)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        message = f"cannot join a Ray cluster at {address} ({last_line(error)}): {advice}"
        raise RequestError(message, "ray") from None


def divide(cpus: list[int], replicas: int | None, threads: int | None) -> tuple[int, int]:
    """Fills in what was not given, from each node's CPUs. An engine cannot span nodes."""

    def room(threads: int) -> int:
        return sum(count // threads for count in cpus)

    if threads is not None and threads < 1:
        raise RequestError(f"threads must be 1 or more, not {threads}", "threads")
    replicas = replicas or max(1, room(threads) if threads else sum(map(bool, cpus)))
    threads = threads or max((n for n in range(1, max(cpus) + 1) if room(n) >= replicas), default=1)
    if room(threads) < replicas:  # Ray would wait for more nodes for ever
        raise RequestError(
            f"{replicas} × {threads} CPUs do not fit on nodes with {cpus} CPUs: "
            "lower --replicas or --threads, or add nodes"
        )
    return replicas, threads


def _with_absolute_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Workers have another working directory."""

    def absolute(source: Any) -> Any:
        if isinstance(source, dict):
            return {name: absolute(adapter) for name, adapter in source.items()}
        return os.path.abspath(source) if source and os.path.exists(source) else source

    if folder := settings.get("disk_cache"):  # it need not exist yet
        settings = settings | {"disk_cache": os.path.abspath(os.path.expanduser(folder))}
    names = ["model", "lora", "mmproj", *(["draft"] if is_draft_path(settings["draft"]) else [])]
    return settings | {name: absolute(settings[name]) for name in names if name in settings}


def last_line(error: BaseException) -> str:
    """Ray's messages hold the remote traceback, which ends with the cause."""
    return str(error).strip().rpartition("\n")[2]
