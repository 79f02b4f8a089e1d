"""An answer as a row of blocks, which is how the Responses and Messages APIs both see it."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from forwardpass.llm.results import Completion, Delta
from forwardpass.llm.service import Service
from forwardpass.server.protocols.call import Call, Event
from forwardpass.server.protocols.options import Options


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    text: str  # for a call, its arguments as JSON
    call_id: str = ""
    name: str = ""


def blocks_of(completion: Completion) -> list[Block]:
    blocks = [Block("reasoning", completion.reasoning or ""), Block("text", completion.text)]
    calls = [Block("call", c.arguments_json, c.id, c.name) for c in completion.tool_calls]
    return [block for block in blocks if block.text] + calls


class BlockCall(Call):
    """Streams one block at a time: it is opened, extended, and closed when the next begins."""

    def __init__(self, service: Service, options: Options) -> None:
        self.blocks: list[Block] = []
        super().__init__(service, options)

    def update(self, prompt_index: int, delta: Delta) -> Iterator[Event]:
        for piece in _pieces(delta):
            if not self.blocks or piece.kind != self.blocks[-1].kind or piece.call_id:
                if self.blocks:
                    yield from self.close_block(self.blocks[-1], is_cut=False)
                self.blocks.append(replace(piece, text=""))
                yield from self.open_block(self.blocks[-1])
            if piece.text:
                self.blocks[-1].text += piece.text
                yield from self.extend_block(self.blocks[-1], piece.text)
        if delta.completion and self.blocks:
            yield from self.close_block(self.blocks[-1], is_cut=delta.finish_reason == "length")

    @abstractmethod
    def open_block(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def extend_block(self, block: Block, text: str) -> Iterable[Event]: ...

    @abstractmethod
    def close_block(self, block: Block, is_cut: bool) -> Iterable[Event]: ...


def _pieces(delta: Delta) -> Iterator[Block]:
    """Only the first piece of a call has its id. One delta may end a call and add text after it."""
    calls = [Block("call", c.arguments, c.id or "", c.name or "") for c in delta.tool_calls]
    if delta.reasoning:
        yield Block("reasoning", delta.reasoning)
    while calls and not calls[0].call_id:
        yield calls.pop(0)
    if delta.text:
        yield Block("text", delta.text)
    yield from calls
