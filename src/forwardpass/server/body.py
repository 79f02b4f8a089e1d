"""Reads a request's JSON, within the limits on time, size and nesting."""

import asyncio
from typing import Any

import pydantic_core
from starlette.requests import Request

from forwardpass.errors import RequestError
from forwardpass.server.errors import Json, Refusal
from forwardpass.server.settings import CLIENT_TIMEOUT, MAX_BODY_BYTES, MAX_NESTING


async def read_body(request: Request) -> bytes:
    too_large = Refusal(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB: send less at a time")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"the body took over {CLIENT_TIMEOUT} s to arrive: try again") from None
    return bytes(body)


def parse_body(body: bytes) -> Json:
    try:  # unlike `json`, this parser refuses NaN, lone surrogates and endless nesting
        value = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    if _depth(value) > MAX_NESTING:
        raise RequestError(f"the body nests deeper than {MAX_NESTING} levels: flatten it")
    return value


def _depth(value: Json) -> int:
    level: list[Any] = [value]
    depth = 0
    while level:
        depth += 1
        children = (c for node in level for c in (node.values() if type(node) is dict else node))
        level = [child for child in children if type(child) in (dict, list)]
    return depth
