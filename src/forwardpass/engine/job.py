"""A request to the engine, in token ids, and the record of how it went."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from forwardpass.arrays import Floats, Ints
from forwardpass.engine.generation import Generation

# Gets a tap's value for one job's rows, and their positions. It may change the value in place, and
# must copy what it keeps. A position comes again if the job was preempted.
RowHook = Callable[[Floats, Ints], None]


@dataclass(eq=False)
class Job:
    """Callbacks run inside a step, on whichever thread drives it, so they should be quick."""

    prompt: Sequence[int]
    generations: Sequence[Generation] = ()  # one per choice; none to only read the prompt
    adapter: str | None = None
    overflow: Literal["error", "shift"] = "error"
    checkpoint: int | None = None  # how much of the prompt the next turn is sure to repeat
    # Gets the logits of all the prompt's positions, a slice at a time: (first position, logits).
    on_prompt_logits: Callable[[int, Floats], None] | None = None
    hooks: Mapping[str, RowHook] = field(default_factory=dict)  # by tap
    hooks_from: int = 0  # the hooks skip earlier positions, so those may come from the cache
    on_done: Callable[[Job], None] | None = None  # called once, however the job ends

    # The engine fills in the rest.
    done: bool = field(default=False, init=False)
    cancelled: bool = field(default=False, init=False)
    error: Exception | None = field(default=None, init=False)
    cached_tokens: int = field(default=0, init=False)  # of the prompt, found in the prefix cache
    dropped_tokens: int = field(default=0, init=False)  # by `overflow="shift"`
    drafted_tokens: int = field(default=0, init=False)
    accepted_tokens: int = field(default=0, init=False)
    # Readings of `time.perf_counter`.
    created_at: float = field(default_factory=time.perf_counter, init=False)
    started_at: float | None = field(default=None, init=False)  # when it left the queue
    prefilled_at: float | None = field(default=None, init=False)
    done_at: float | None = field(default=None, init=False)
