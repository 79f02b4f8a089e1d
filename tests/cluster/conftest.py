"""A real Ray cluster of two nodes with one CPU each, which talks only to loopback addresses."""

import contextlib
import importlib.util
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import support
from serving import wait_for

from forwardpass.host import cache_dir

# `ray start`, kept on this machine. Its API server would ask cloud metadata addresses where it
# runs, even with usage reports off. Its loopback mode takes no second node, so for the command
# itself that is off, and the search for an outside address is answered instead.
RAY = """
from unittest import mock
from ray.scripts.scripts import main
with (
    mock.patch("ray._private.node.Node.start_api_server"),
    mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
    mock.patch("ray._private.services.node_ip_address_from_perspective", lambda _: "127.0.0.1"),
):
    main()
"""
NODE = [
    *("--block", "--disable-usage-stats", "--num-cpus=1", "--num-gpus=0", '--resources={"TPU": 0}'),
    *("--object-store-memory=100000000", "--dashboard-agent-listen-port=0"),
    *("--min-worker-port=0", "--max-worker-port=0"),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Cluster:
    def __init__(self, port, nodes):
        self.address = f"127.0.0.1:{port}"
        self.nodes = nodes

    def workers(self, title):
        """For each node, its processes with this in their title: Ray names them for their actor."""
        return [
            [p for p in node.children(recursive=True) if title in _title(p)] for node in self.nodes
        ]


def _title(process):
    try:
        return " ".join(process.cmdline()[:1])
    except psutil.Error:
        return ""


@pytest.fixture(scope="module")
def private_ray():
    """Keeps Ray's files, token and addresses apart from any other Ray on this machine."""
    if importlib.util.find_spec("ray") is None:
        support.unavailable("needs the ray extra")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORWARDPASS_CACHE", str(cache_dir()))
        patch.setenv("RAY_TMPDIR", folder)  # pytest's own is too long for a socket's path
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only
        patch.delenv("RAY_ADDRESS", raising=False)
        yield Path(folder)


@contextlib.contextmanager
def node(log, *flags):
    with log.open("w") as file:
        command = [sys.executable, "-u", "-c", RAY, "start", *NODE, *flags]
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        wait_for(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


@pytest.fixture(scope="module")
def cluster(private_ray):
    port = free_port()
    head_flags = ["--head", f"--port={port}", "--include-dashboard=false"]
    head_flags.append(f"--ray-client-server-port={free_port()}")
    with (
        node(private_ray / "head.log", *head_flags) as head,
        node(private_ray / "second.log", f"--address=127.0.0.1:{port}") as second,
    ):
        yield Cluster(port, [head, second])
