import contextlib
from pathlib import Path

import pytest
import tiny
from model_cases import write_adapter
from serving import serve


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A tiny model with random weights. It needs a key, so every test passes the guards."""
    flags = ("--allow-origin=https://app.example", "--allow-host=llm.example")
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"))
    with serve(tiny.path(), *flags, f"--adapter=poet={adapter}", key="sesame") as server:
        server.adapter = adapter
        yield server


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    """Starts a server whose engine obeys `server.orders`: see rigged.py."""

    @contextlib.contextmanager
    def start():
        orders = tmp_path_factory.mktemp("rig") / "orders"
        orders.write_text("hold")
        program = (Path(__file__).with_name("rigged.py"), orders)
        with serve(tiny.path(), "--max-queue=4", "--no-prefix-cache", program=program) as server:
            server.orders = orders
            yield server

    return start


@pytest.fixture(scope="session")
def _held(rig):
    with rig() as server:
        yield server


@pytest.fixture
def held(_held):
    """A server whose engine stands still."""
    _held.orders.write_text("hold")
    yield _held
    _held.orders.write_text("run")
    _held.wait_until_idle()
