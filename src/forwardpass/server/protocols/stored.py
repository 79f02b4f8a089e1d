"""The responses of /v1/responses that later requests may continue. They are kept in memory only."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import pydantic_core

from forwardpass.errors import RequestError
from forwardpass.llm.results import Completion
from forwardpass.llm.service import Service
from forwardpass.recent import Recent
from forwardpass.server.errors import Json, Refusal
from forwardpass.server.pool.catalog import Catalog
from forwardpass.server.protocols.order import Order, order_for
from forwardpass.server.protocols.responses import ResponsesCall
from forwardpass.server.protocols.responses_body import as_items
from forwardpass.server.settings import MAX_BODY_BYTES

_OVERHEAD = 384  # bytes of Python's own for each


class _Entry(NamedTuple):
    """As JSON, whose size is known. They are apart so that a look-up needn't parse a history."""

    input: bytes
    response: bytes


class StoredResponses:
    """Each has its whole conversation, so it outlives those that it continued."""

    def __init__(self, max_bytes: int) -> None:
        self._kept = Recent[str, _Entry](max_bytes)
        self._max_bytes = max_bytes

    def order(self, catalog: Catalog, body: Json) -> Order:
        """The body's input is written out in full, and then read as any other."""
        items, previous = as_items(body.get("input")), body.get("previous_response_id")
        if isinstance(previous, str):
            entry = self._find(previous, "previous_response_id")
            earlier, response = map(pydantic_core.from_json, entry)
            history, items = [*earlier, *response["output"]], items or []
        else:
            history = []
        if isinstance(items, list) and (history or any(map(_reference, items))):
            body = body | {"input": [*history, *self._all_resolved(items)]}
        return order_for(partial(StoredCall, self), catalog, body)

    def keep(self, given: object, response: Json) -> bool:
        """Whether there was room for it."""
        entry = _Entry(pydantic_core.to_json(as_items(given)), pydantic_core.to_json(response))
        size = sum(map(len, entry)) + _OVERHEAD
        if has_room := size <= self._max_bytes:
            self._kept.put(response["id"], entry, size)
        return has_room

    def get(self, id: str, field: str | None = None) -> Json:
        response: Json = pydantic_core.from_json(self._find(id, field).response)
        return response

    def delete(self, id: str) -> Json:
        self._find(id)
        self._kept.remove(id)
        return {"id": id, "object": "response", "deleted": True}

    def _all_resolved(self, items: list[object]) -> Iterator[object]:
        """What references stand for counts as if it had been sent."""
        size = 0
        for item in items:
            if id := _reference(item):
                item, read = self._resolved(id)
                if (size := size + read) > MAX_BODY_BYTES:
                    most = f"over {MAX_BODY_BYTES >> 20} MiB of responses"
                    raise Refusal(
                        413, f"input refers to {most}: send less at a time", field="input"
                    )
            yield item

    def _resolved(self, id: str) -> tuple[Json, int]:
        """The item, and the bytes read. Its id is its response's, with another prefix and two
        digits more.
        """
        response = self._find(f"resp_{id.partition('_')[2][:24]}", "input").response
        for item in pydantic_core.from_json(response)["output"]:
            if item["id"] == id:
                return item, len(response)
        raise RequestError(f"no response has the item {id!r:.80}: send the item itself", "input")

    def _find(self, id: str, field: str | None = None) -> _Entry:
        if entry := self._kept.get(id):
            return entry
        cause = "only the most recently used are kept, until the server stops"
        cause = cause if self._max_bytes else "this server stores none"
        message = f"response {id!r:.80} not found: {cause}"
        if field is None:
            raise Refusal(404, message)
        message = f"{field}: {message}, so send the whole conversation as input"
        raise Refusal(400, message, "previous_response_not_found", field)

    @property
    def is_on(self) -> bool:
        return self._max_bytes > 0


def _reference(item: object) -> str | None:
    match item:
        case {"id": str(id), **rest} if rest in ({}, {"type": "item_reference"}, {"type": None}):
            return id
    return None


class StoredCall(ResponsesCall):
    def __init__(self, store: StoredResponses, service: Service, body: Json) -> None:
        super().__init__(service, body)
        self._store, self._input = store, body.get("input")
        self.echoed["store"] = self.body.store and store.is_on
        self.echoed["previous_response_id"] = self.body.previous_response_id

    def _finished(self, completion: Completion) -> Json:
        response = super()._finished(completion)
        response["store"] = response["store"] and self._store.keep(self._input, response)
        return response
