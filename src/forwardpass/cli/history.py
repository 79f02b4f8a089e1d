"""A chat's messages, and which of them to forget when the context fills."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass
class History:
    system: str | None = None
    # A turn is a user's message and all that answers it, tool calls and their results included.
    turns: list[list[Message]] = field(default_factory=list)

    def messages(self, first_turn: int = 0) -> list[Message]:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return opening + [message for turn in self.turns[first_turn:] for message in turn]

    def turns_to_drop(self, count_tokens: Callable[[list[Message]], int], room: int) -> int:
        """How many of the oldest turns must go for the prompt to fit in `room`.

        After a drop the rest is read again, so it drops enough to last for a few turns.
        """
        if count_tokens(self.messages()) <= room:
            return 0
        last = len(self.turns) - 1
        enough = (n for n in range(1, last) if count_tokens(self.messages(n)) <= room * 3 // 4)
        return next(enough, last)
