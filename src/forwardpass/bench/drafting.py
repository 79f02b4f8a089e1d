"""Speculation against plain decode, on a rewrite and on free prose. --draft names the source."""

from collections.abc import Iterable
from typing import Any

from forwardpass.bench.figures import Figure
from forwardpass.bench.serving import load
from forwardpass.errors import EngineError
from forwardpass.llm.facade import service_of

TOKENS = 200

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
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "rewrite": (
        f"Rename the variable `price` to `cost`. Reply with the code.\n\n```python\n{_CODE}```",
        {"temperature": 0},
    ),
    "prose": (
        "Write a long story about a lighthouse keeper who finds a message in a bottle.",
        {"temperature": 0.7, "top_p": 0.9, "seed": 0},
    ),
}


def measure(settings: dict[str, Any], runs: int) -> Iterable[Figure]:
    with load(settings, draft=None) as plain, load(settings) as drafting:
        engine = service_of(drafting).engine
        for task, (prompt, sampling) in TASKS.items():
            options = {**sampling, "max_tokens": TOKENS, "thinking": False}
            slow, fast, accepted = [], [], []
            for _ in range(runs):
                before = engine.stats()
                expected, reply = plain.chat(prompt, **options), drafting.chat(prompt, **options)
                after = engine.stats()
                if reply.token_ids != expected.token_ids:
                    raise EngineError("drafting changed the answer; please report this as a bug")
                slow.append(expected.timings.tokens_per_second)
                fast.append(reply.timings.tokens_per_second)
                right = after.accepted_tokens - before.accepted_tokens
                accepted.append(100 * right / max(1, after.drafted_tokens - before.drafted_tokens))
            yield Figure(f"{task}, plain", "tokens/s", slow)
            yield Figure(f"{task}, drafting", "tokens/s", fast)
            yield Figure("  drafts accepted", "%", accepted)
            yield Figure(
                "  drafting ÷ plain", "×", [b / a for a, b in zip(slow, fast, strict=True)]
            )
