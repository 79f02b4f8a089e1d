"""The engine's figures, for monitoring."""

from dataclasses import dataclass


@dataclass
class Stats:
    # At this moment. Each choice of a job that has read its prompt counts as one.
    waiting: int = 0
    running: int = 0
    # Pages of all pools, and slots of recurrent state: those neither used nor cached are free.
    used_pages: int = 0
    cached_pages: int = 0  # held by the prefix cache alone
    total_pages: int = 0
    used_bytes: int = 0

    # Since the engine started.
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
