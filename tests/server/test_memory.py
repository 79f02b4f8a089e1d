"""A request that has ended leaves nothing for the cycle collector."""

import asyncio
import gc
import json
import tracemalloc

import pytest
import tiny

from forwardpass.server import body
from forwardpass.server.app import create_app
from forwardpass.server.pool.catalog import Catalog
from forwardpass.server.pool.pool import Pool
from forwardpass.server.settings import ServerSettings, Wanted

TEXT = "a" * 2**20


@pytest.fixture(scope="module")
def app():
    with Pool(Catalog([Wanted({"model": str(tiny.path())})], {"threads": 1})) as pool:
        yield create_app(pool, ServerSettings())


async def post(app, fields):
    inbox, outbox = asyncio.Queue(), asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": json.dumps(fields).encode()})
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
    await app(scope | {"query_string": b""}, inbox.get, outbox.put)
    await asyncio.sleep(0)  # the loop closes a body that was left half read
    return outbox.get_nowait()["status"]


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"prompt": TEXT, "unknown": 1}, 400),
        ({"prompt": TEXT}, 400),
        ({"prompt": TEXT, "model": 1}, 400),
        ({"prompt": TEXT * 2}, 413),
    ],
)
def test_a_refused_body_is_freed_at_once(app, monkeypatch, fields, status):
    async def growth():
        await post(app, fields)
        before = tracemalloc.get_traced_memory()[0]
        for _ in range(10):
            assert await post(app, fields) == status
        return tracemalloc.get_traced_memory()[0] - before

    monkeypatch.setattr(body, "MAX_BODY_BYTES", 2 * len(TEXT))
    gc.disable()
    tracemalloc.start()
    try:
        assert asyncio.run(growth()) < 5 * len(TEXT)  # a thread may still hold the last
    finally:
        tracemalloc.stop()
        gc.enable()
