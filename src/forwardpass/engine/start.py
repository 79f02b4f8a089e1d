"""Builds an engine from a loaded model and the user's settings."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, get_args

from forwardpass.backends.backend import Backend
from forwardpass.backends.graph import survey
from forwardpass.backends.step import KVType
from forwardpass.engine.budget import STEP_ROWS, cache_bytes, plan_memory
from forwardpass.engine.drafting.ngram import NgramGuesser
from forwardpass.engine.drafting.speculator import Guesser, Speculator
from forwardpass.engine.engine import Engine
from forwardpass.engine.opened import OpenModel
from forwardpass.errors import EngineError, RequestError
from forwardpass.models.encoders.encoder import Encoder
from forwardpass.models.loading.settings import MAX_CONTEXT
from forwardpass.models.model import Model

if TYPE_CHECKING:
    from forwardpass.engine.kv.disk_cache import DiskSettings
    from forwardpass.models.predictor import Predictor
    from forwardpass.models.vision.tower import Tower

MAX_THREADS = 4096


@dataclass(frozen=True)
class Head:
    predictor: Predictor
    insist: bool


Draft = Literal["auto", "ngram"] | Model | Head | None


def check_settings(*, context: int | None, kv: str, threads: int | None) -> None:
    for name, count, most in [("context", context, MAX_CONTEXT), ("threads", threads, MAX_THREADS)]:
        if count is not None and (type(count) is not int or not 1 <= count <= most):
            raise RequestError(f"{name} is {count!r}; use a whole number from 1 to {most:,}.", name)
    if kv not in (known := get_args(KVType)):
        raise RequestError(f"Unknown kv {kv!r}; use one of {', '.join(known)}.", "kv")


def start_engine(
    model: Model,
    *,
    context: int | None = None,
    kv: KVType = "f16",
    backend: Backend,
    prefix_cache: bool = True,
    draft: Draft = "auto",
    adapters: Collection[str] = (),
    tower: Callable[[], Tower] | None = None,  # called at the first picture
    disk_cache: DiskSettings | None = None,
) -> Engine:
    """Reads no weights unless they fit. `adapters` names those that `model` was loaded with."""
    if isinstance(model, Encoder):
        from forwardpass.engine.encoding import start_encoder

        if draft not in ("auto", None) and not isinstance(draft, Head):
            raise RequestError("An encoder generates nothing to draft; leave out `draft`.", "draft")
        return start_encoder(model, context=context, kv=kv, backend=backend, adapters=adapters)
    if isinstance(draft, Encoder):
        raise RequestError("An encoder can't draft; use a small language model.", "draft")
    if isinstance(draft, Head):
        model = replace(model, gives_state=True)
    models = [model, draft] if isinstance(draft, Model) else [model]
    # An adapter's weights are loaded at its first use, but their room is set aside now.
    surveys = [survey(each.forward, kv, adapters if each is model else ()) for each in models]
    plan = partial(
        plan_memory,
        context=context or model.config.context,
        may_shrink=context is None,
        rows=max(STEP_ROWS, model.pictures.block if model.pictures else 0),
        backend=backend,
    )
    capacities = None
    if isinstance(draft, Head):
        of_head = survey(draft.predictor.forward, kv)
        both = tuple(dict.fromkeys(surveys[0].weights + of_head.weights))
        try:
            capacities = plan([replace(surveys[0], weights=both)])
        except EngineError:
            if draft.insist:
                raise
            draft = "auto"  # there is no room for the head
    capacities = capacities or plan(surveys)
    if isinstance(draft, Model):  # it stops guessing where its own context ends
        shorter = min(*(each.context for each in capacities), draft.config.max_context)
        capacities[1] = replace(capacities[1], context=shorter)

    opened = []
    with ExitStack() as on_failure:
        for each, found, capacity in zip(models, surveys, capacities, strict=True):
            if whereabouts := backend.whereabouts(each.forward):
                logging.getLogger("forwardpass").info(
                    whereabouts if each is model else f"The draft model: {whereabouts}"
                )
            runner = backend.open(each.forward, capacity, kv)
            on_failure.callback(runner.close)
            layout, limit = found.layout, cache_bytes(found.layout, capacity.context)
            opened.append(
                OpenModel(
                    runner, layout, capacity, found.vocab_size, limit, found.taps, adapters, backend
                )
            )
        head = None
        if isinstance(draft, Head):
            from forwardpass.engine.drafting.head import HeadGuesser

            head = HeadGuesser(draft.predictor, of_head.layout, opened[0].runner)
        on_failure.pop_all()

    main, speculator = opened[0], None
    if disk_cache:
        from forwardpass.engine.kv.disk_cache import DiskCache
        from forwardpass.engine.kv.identity import identity

        main = replace(
            main,
            disk=DiskCache(disk_cache, identity(surveys[0], backend), main.runner, main.layout),
        )
    if model.pictures and tower:
        from forwardpass.engine.pictures.encoder import PictureEncoder

        main = replace(main, pictures=model.pictures, tower=PictureEncoder(tower, backend, kv))
    if draft is not None:
        guesser: Guesser = head or NgramGuesser()
        if isinstance(draft, Model):
            from forwardpass.engine.drafting.draft_model import ModelGuesser

            guesser = ModelGuesser(opened[1], main.vocab_size)
        insist = draft.insist if isinstance(draft, Head) else draft != "auto"
        speculator = Speculator(guesser, main.capacity.context, insist=insist)
    return Engine(main, prefix_cache=prefix_cache, speculator=speculator, head=head)
