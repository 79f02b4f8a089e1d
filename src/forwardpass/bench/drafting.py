"""Speculation against plain decode, on a rewrite and on free prose. --draft names the source.

A model with no chat template, such as one with random weights, can't do the tasks. It is made to
say a fixed answer instead, with a made-up token for each word.
"""

import re
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from forwardpass.arrays import Floats
from forwardpass.bench.figures import Figure
from forwardpass.bench.serving import load
from forwardpass.engine.job import Job
from forwardpass.errors import EngineError
from forwardpass.llm.facade import LLM, service_of

TOKENS, TURN = 200, 10

_CODE = '''\
def summarize_orders(orders, tax_rate=0.2):
    """Return the total, the average and the largest of a list of orders."""
    if not orders:
        raise ValueError("there must be at least one order")
    total = 0.0
    largest = None
    for order in orders:
        price = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            price -= price * order["discount"]
        total += price * (1 + tax_rate)
        if largest is None or price > largest[1]:
            largest = (order["id"], price)
    average = total / len(orders)
    return {"total": round(total, 2), "average": round(average, 2), "largest": largest[0]}
'''
# SmolLM2-1.7B's answer. Small models repeat phrases, and each repeat tempts a wrong draft.
_STORY = """\
Once upon a time, in a quaint little town, there was a lighthouse that stood tall and proud, its
beam shining like a beacon to guide the weary sailors. The lighthouse was the keeper's home, and
the keeper, a man named Smol, had been tending it for years. Smol was a solitary man, content in
his solitude. He had no family, no friends, no one to share his stories with. He was a lighthouse
keeper, the keeper of the light, the guardian of the sea. One day, while he was sweeping the floor,
he found a bottle. It was old and dusty, and it had a strange, foreign letter in it. The letter was
old and yellowed, and it was filled with a language that Smol had never seen before. Smol was
intrigued. He had never seen anything like this before. He carefully opened the letter and read it.
""".replace("\n", " ")


@dataclass(frozen=True)
class Task:
    name: str
    prompt: str
    temperature: float
    fixed_answer: str


TASKS = [
    Task(
        "rewrite",
        f"Rename the variable `price` to `cost`. Reply with the code.\n\n```python\n{_CODE}```",
        0,
        re.sub(r"\bprice", "cost", _CODE),
    ),
    Task(
        "prose",
        "Write a long story about a lighthouse keeper who finds a message in a bottle.",
        0.7,
        _STORY,
    ),
]


def measure(settings: dict[str, Any], runs: int) -> Iterable[Figure]:
    with load(settings, draft=None) as plain, load(settings) as drafting:
        service = service_of(drafting)
        answer, note = (_chat, "") if service.vocabulary.templates else (_recite, " (fixed answer)")
        for task in TASKS:
            slow, fast, accepted = [], [], []
            for _ in range(runs):
                before = service.engine.stats()
                plain_rate, rate = _race([answer(plain, task), answer(drafting, task)])
                after = service.engine.stats()
                slow.append(plain_rate)
                fast.append(rate)
                right = after.accepted_tokens - before.accepted_tokens
                accepted.append(100 * right / max(1, after.drafted_tokens - before.drafted_tokens))
            ratios = [b / a for a, b in zip(slow, fast, strict=True)]
            yield Figure(f"{task.name}{note}, plain", "tokens/s", slow)
            yield Figure(f"{task.name}, drafting", "tokens/s", fast)
            yield Figure(f"{task.name}, drafts accepted", "%", accepted)
            yield Figure(f"{task.name}, drafting ÷ plain", "×", ratios)


def _race(answers: list[Iterator[list[int]]]) -> list[float]:
    """Tokens per second after the first. The answers take turns every few tokens, since a
    machine's speed drifts by more than drafting costs on prose.
    """
    tokens = [list(next(answer)) for answer in answers]
    seconds = [0.0] * len(answers)
    for goal in range(TURN, TOKENS + TURN, TURN):
        for index, answer in enumerate(answers):
            start = time.perf_counter()
            while len(tokens[index]) < goal and (more := next(answer, None)) is not None:
                tokens[index] += more
            seconds[index] += time.perf_counter() - start
    if tokens[0] != tokens[1]:
        raise EngineError("Drafting changed the answer; please report this as a bug.")
    return [(len(tokens[0]) - 1) / each for each in seconds]


def _chat(llm: LLM, task: Task) -> Iterator[list[int]]:
    for delta in llm.stream_chat(
        task.prompt, temperature=task.temperature, seed=0, max_tokens=TOKENS, thinking=False
    ):
        yield delta.token_ids


def _recite(llm: LLM, task: Task) -> Iterator[list[int]]:
    engine = service_of(llm).engine

    def encode(text: str) -> list[int]:
        words = re.findall(r" ?[^\W_]+| ?\S|\s+(?= \S)|\s+", text)
        return [zlib.crc32(word.encode()) % engine.model.vocab_size for word in words]

    recital = _Recital(encode(task.fixed_answer)[:TOKENS])
    job = engine.submit(Job(encode(task.prompt), [recital]))
    while not job.done:
        said = recital.said
        engine.wait(job, until=partial(recital.has_passed, said))
        yield recital.tokens[said : recital.said]


@dataclass
class _Recital:
    """A generation that says `tokens`, whatever the logits."""

    tokens: list[int]
    said: int = 0

    @property
    def finished(self) -> bool:
        return self.said == len(self.tokens)

    def has_passed(self, count: int) -> bool:
        return self.said > count

    def advance(self, logits: Floats | None) -> int:
        self.said += 1
        return self.tokens[self.said - 1]

    def forced(self) -> Sequence[int]:
        return ()

    def run_out_of_context(self) -> None:
        del self.tokens[self.said :]
