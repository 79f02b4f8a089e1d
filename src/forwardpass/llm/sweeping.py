"""From what a caller gives `LLM.sweep` to the patched runs, and from those to a `Sweep`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from forwardpass.arrays import Floats
from forwardpass.errors import RequestError
from forwardpass.host import available_memory
from forwardpass.inspection.patching.runs import Pair, Patch, run_patches
from forwardpass.inspection.patching.sweep import Sweep, head_patches, position_patches, swept_taps
from forwardpass.inspection.positions import Positions, resolve
from forwardpass.inspection.taps import choose_taps, layer_of
from forwardpass.llm.request import Request, as_input
from forwardpass.llm.service import Service
from forwardpass.llm.traced_request import one_token, spell

MAX_TOKENS = 4096  # a prompt is read in one step
_DEFAULT_TAPS = {"heads": "heads", "positions": "residual"}


def sweep(
    service: Service,
    clean: Any,
    corrupted: Any,
    answer: Any,
    versus: Any,
    *,
    by: str,
    tap: str | None = None,
    layers: int | Iterable[int] | None = None,
    positions: Positions | None = None,
    lora: str | bool | None = None,
) -> Sweep:
    """The arguments are those of `LLM.sweep`."""
    if by not in list(_DEFAULT_TAPS):
        raise RequestError(f"by must be 'heads' or 'positions', not {by!r:.60}", "by")
    _check_model(service)
    opened, tap = service.engine.model, _DEFAULT_TAPS[by] if tap is None else tap
    numbers = {layer_of(name) for name in choose_taps(opened.taps, None, layers)}
    swept = swept_taps(opened.taps, tap, sorted(n for n in numbers if n is not None))
    pairs, adapter = _pairs(service, clean, corrupted, answer, versus, lora)
    _check_memory(pairs, sum(opened.taps[name] for name in swept.values()), opened.taps)

    # Pairs of one length have the same patches.
    lengths = sorted({len(pair.clean) for pair in pairs})
    if by == "positions" and len(lengths) > 1:
        message = f"the pairs have from {lengths[0]} to {lengths[-1]} tokens, so positions differ"
        raise RequestError(f"{message}: make them all as long, or sweep them apart", "clean")
    patches: dict[tuple[int, int], Patch] = {}
    results = []
    for length in lengths:
        chosen = sorted(set(resolve(positions, length, length)))
        if by == "heads":
            patches = head_patches(swept, opened.taps, service.readout.head_counts, chosen)
        else:
            patches = position_patches(swept, chosen)
        own = [pair for pair in pairs if len(pair.clean) == length]
        results += list(run_patches(service.model, opened, adapter, own, list(patches.values())))

    means = dict(zip(patches, np.mean(results, axis=0), strict=True))
    columns = sorted({column for _, column in patches})
    values = [[means.get((layer, column), math.nan) for column in columns] for layer in swept]
    labels = map(str, columns) if by == "heads" else spell(service, pairs[0].clean)
    ends = np.mean([(pair.clean_result, pair.corrupted_result) for pair in pairs], axis=0).tolist()
    if ends[0] == ends[1]:
        message = f"both prompts give {ends[0]:g}, so no patch can move it: choose another answer"
        raise RequestError(message, "answer")
    shown = np.array(list(labels), object)[columns].tolist()
    return Sweep(tap, by, list(swept), columns, shown, np.array(values, np.float32), *ends)


def _check_model(service: Service) -> None:
    if service.purpose != "generate":
        raise RequestError("a sweep needs a model that predicts the next token", "model")
    if service.engine.model.backend.name == "gpu":
        from forwardpass.backends.gpu.split import SplitRunner

        if isinstance(service.engine.model.runner, SplitRunner):
            message = "a sweep needs the whole model on one device: load it with backend='cpu'"
            raise RequestError(message, "backend")


def _pairs(
    service: Service, clean: Any, corrupted: Any, answer: Any, versus: Any, lora: str | bool | None
) -> tuple[list[Pair], str | None]:
    """And their adapter."""
    cleans, corrupteds = _each(clean), _each(corrupted)
    given = {"corrupted": corrupteds}
    for name, value in (("answer", answer), ("versus", versus)):
        is_list = isinstance(value, list | tuple | np.ndarray)
        given[name] = list(value) if is_list else [value] * len(cleans)
    for name, values in given.items():
        if len(values) != len(cleans):
            message = f"there are {len(cleans)} clean prompts, but {name} has {len(values)}"
            raise RequestError(f"{message}: give one for each", name)

    pairs, adapter = [], None
    for one, other, wanted, rival in zip(cleans, *given.values(), strict=True):
        ids = []
        for prompt in (one, other):
            prepared = service.prepare(Request(lora=lora, **as_input(prompt)))
            if prepared.views:
                raise RequestError("a sweep takes no pictures: use Edit.patch for those", "clean")
            ids.append(prepared.token_ids)
            adapter = prepared.adapter
        _check_pair(service, ids[0], ids[1])
        pairs.append(Pair(ids[0], ids[1], _metric(service, wanted, rival)))
    return pairs, adapter


def _each(prompts: Any) -> list[Any]:
    """One prompt is text, token ids or messages. A list of texts or of lists is several."""
    is_list = isinstance(prompts, list | tuple) and len(prompts) > 0
    return list(prompts) if is_list and isinstance(prompts[0], str | list | tuple) else [prompts]


def _check_pair(service: Service, clean: list[int], corrupted: list[int]) -> None:
    if clean == corrupted:
        raise RequestError("the two prompts are the same: change a word in one", "corrupted")
    if len(clean) > MAX_TOKENS:
        message = f"a sweep takes prompts of up to {MAX_TOKENS:,} tokens, not {len(clean):,}"
        raise RequestError(message, "clean")
    if len(clean) != len(corrupted):
        both = enumerate(zip(clean, corrupted, strict=False))
        at = next((i for i, (a, b) in both if a != b), min(len(clean), len(corrupted)) - 1)
        shown = [spell(service, ids[at : at + 4]) for ids in (clean, corrupted)]
        raise RequestError(
            f"the clean prompt has {len(clean)} tokens and the corrupted {len(corrupted)}, with "
            f"{shown[0]} against {shown[1]}: choose words of as many tokens",
            "corrupted",
        )


def _metric(service: Service, answer: Any, versus: Any) -> Callable[[Floats], float]:
    if callable(answer):
        if versus is not None:
            raise RequestError("a function is the whole metric: leave out versus", "versus")
        return lambda logits: _number(answer(logits.copy()))
    token = one_token(service, answer, "answer")
    if versus is None:
        return lambda logits: float(logits[token])
    rival = one_token(service, versus, "versus")
    return lambda logits: float(logits[token] - logits[rival])


def _number(value: Any) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except TypeError:
        pass
    raise RequestError(f"the metric must give one finite number, not {value!r:.60}", "answer")


def _check_memory(pairs: Sequence[Pair], swept_width: int, taps: Mapping[str, int]) -> None:
    streams = sum(width for tap, width in taps.items() if tap.endswith(".residual"))
    size = 4 * (swept_width + streams) * sum(len(pair.clean) for pair in pairs)
    if size > (free := available_memory()):
        needs = f"The sweep would keep {size / 1e6:,.0f} MB, but {free / 1e6:,.0f} MB is free"
        raise RequestError(f"{needs}; give fewer or shorter prompts.", "clean")
