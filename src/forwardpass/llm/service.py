"""A loaded model that takes `Request`s. The library, the commands and the server all use it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from forwardpass.arrays import Floats
from forwardpass.backends.logit_row import open_logit_row
from forwardpass.engine.engine import Engine
from forwardpass.engine.job import Job
from forwardpass.engine.sampling.settings import (
    Sampling,
    constraint_of,
    stop_strings,
    with_defaults,
)
from forwardpass.errors import RequestError
from forwardpass.inspection.edits import edit_hooks
from forwardpass.inspection.readout import Readout
from forwardpass.llm.prepared import Prepared
from forwardpass.llm.request import Request
from forwardpass.llm.results import Completion, Delta
from forwardpass.llm.running import Running
from forwardpass.llm.stream import Mailbox, Stream
from forwardpass.models.model import Model
from forwardpass.text.chat import ChatFormat, Prompt
from forwardpass.text.reply import ReplyReader
from forwardpass.text.tokenizer import Tokenizer
from forwardpass.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from forwardpass.engine.grammar.compiler import GrammarCompiler


class Service:
    """Any thread may use it."""

    def __init__(
        self,
        name: str,
        model: Model,
        engine: Engine,
        vocabulary: Vocabulary,
        chat_format: ChatFormat,
        defaults: Sampling,
        *,
        backend: str,
        default_adapter: str | None = None,
    ) -> None:
        self.name = name
        self.model = model
        self.engine = engine
        self.context = engine.context
        self.vocabulary = vocabulary
        self.tokenizer = Tokenizer(vocabulary)
        self.defaults = defaults
        self.backend = backend
        self.adapters = tuple(engine.model.adapters)
        self.default_adapter = default_adapter
        self.known_tokens = min(vocabulary.size, engine.model.vocab_size)
        self.readout = Readout(model, engine.model)
        self._chat_format = chat_format
        # One row serves all requests, since the engine runs one step at a time.
        self._row = open_logit_row(backend, engine.model.vocab_size)

    def render(
        self, request: Request, answer_grammar: str | None = None, context: int | None = None
    ) -> Prompt:
        assert request.messages is not None
        return self._chat_format.prompt(
            request.messages,
            tools=request.tools,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            thinking=request.thinking,
            variables=request.template_variables,
            date=request.date,
            answer_grammar=answer_grammar,
            json_answer=constraint_of(request.sampling) in ("json_schema", "json_object"),
            context=context,
        )

    def tokenize(self, request: Request, context: int | None = None) -> list[int]:
        """The prompt's tokens. With `context`, a text that is far longer is refused."""
        if request.messages is not None:
            return list(self.render(request, context=context).token_ids)
        if isinstance(request.prompt, str):
            return self.vocabulary.encode(request.prompt, bos=True, context=context)
        return _token_ids(request.prompt)

    def prepare(self, request: Request) -> Prepared:
        """Raises whatever is wrong with the request, before the model does any work."""
        sampling = with_defaults(request.sampling, self.defaults)
        if (highest := max(sampling.logit_bias or [0])) >= self.known_tokens:
            message = f"logit_bias has the id {highest}, but ids end at {self.known_tokens - 1}"
            raise RequestError(message, "logit_bias")
        grammar, field = self._answer_grammar(sampling)
        # Scoring a prompt needs all of it, so nothing may be shifted out.
        overflow = request.overflow if sampling.prompt_logprobs is None else "error"
        context = self.context if overflow == "error" else None
        stops, reply_start = stop_strings(sampling), None
        if request.messages is None:
            token_ids = self.tokenize(request, context)
            new_reader = partial(ReplyReader, self.vocabulary, stops)
        else:
            prompt = self.render(request, grammar, context)
            token_ids, reply_start = list(prompt.token_ids), prompt.reply_start
            grammar, new_reader = prompt.grammar, partial(prompt.reader, stops)
        if start := request.answer_start:
            if grammar is not None or not 0 <= min(start) <= max(start) < self.known_tokens:
                message = f"answer_start takes ids below {self.known_tokens}, and no constraint"
                raise RequestError(message, "answer_start")
            token_ids += start[:-1]
        adapter = self._adapter(request.lora)
        self.engine.model.check(Job(token_ids, adapter=adapter, overflow=overflow))
        hooks = edit_hooks(request.edits, self.engine.model.taps, len(token_ids), self.context)
        blamed = "tools" if request.tools or field is None else field
        matcher = None if grammar is None else self._grammars.compile(grammar, blamed)
        return Prepared(
            request, sampling, token_ids, new_reader, adapter, reply_start, matcher, hooks
        )

    def stream(self, prepared: Prepared) -> Stream:
        mailbox = Mailbox()
        running = self._start(prepared, mailbox.put, lambda ended: mailbox.put(ended.job.error))
        return Stream(mailbox, self.engine, running.job)

    def complete(self, prepared: Prepared) -> Future[list[Completion]]:
        """Runs in the background. Cancelling the future cancels the request."""
        future: Future[list[Completion]] = Future()

        def resolve(ended: Running) -> None:
            with suppress(InvalidStateError):  # cancelled
                if ended.job.error:
                    future.set_exception(ended.job.error)
                else:
                    future.set_result(ended.completions())

        job = self._start(prepared, on_done=resolve).job
        future.add_done_callback(lambda _: self.engine.cancel(job) if future.cancelled() else None)
        self.engine.run_in_background(job)
        return future

    def complete_all(
        self, batch: Sequence[Prepared], on_progress: Callable[[int], None] | None = None
    ) -> list[Completion]:
        """Runs them together on this thread. `on_progress` gets the number that have ended."""
        started: list[Running] = []
        ended: list[Running] = []

        def report() -> None:
            if on_progress:
                on_progress(len(ended))

        try:
            for prepared in batch:
                started.append(self._start(prepared, on_done=ended.append))
            for running in started:
                self.engine.wait(running.job, until=report)
        finally:
            for running in started:
                self.engine.cancel(running.job)
        return [completion for running in started for completion in running.completions()]

    def logits(self, token_ids: Sequence[int], lora: str | bool | None = None) -> Floats:
        job = Job(_token_ids(token_ids), adapter=self._adapter(lora))
        self.engine.model.check(job)
        result = np.empty((len(job.prompt), self.engine.model.vocab_size), np.float32)

        def keep(start: int, logits: Floats) -> None:
            result[start : start + len(logits)] = logits

        job.on_prompt_logits = keep
        self.engine.wait(self.engine.submit(job))
        return result

    def _start(
        self,
        prepared: Prepared,
        on_delta: Callable[[Delta], None] | None = None,
        on_done: Callable[[Running], None] | None = None,
    ) -> Running:
        ends = self.vocabulary.end_tokens
        running = Running(prepared, self._row, self.known_tokens, ends, on_delta, on_done)
        self.engine.submit(running.job)
        return running

    def _adapter(self, lora: str | bool | None) -> str | None:
        if lora is None:
            return self.default_adapter
        if lora is False:
            return None
        if not isinstance(lora, str) or lora not in self.adapters:
            loaded = ", ".join(self.adapters) or "none"
            raise RequestError(
                f"lora {lora!r} is not a loaded adapter (those are: {loaded})", "lora"
            )
        return lora

    def _answer_grammar(self, sampling: Sampling) -> tuple[str | None, str | None]:
        """The grammar and its field. It is tried alone first, so that an error names that field."""
        if (field := constraint_of(sampling)) is None:
            return None, None
        from forwardpass.engine.grammar.sources import grammar_for

        grammar = grammar_for(field, getattr(sampling, field))
        self._grammars.compile(grammar, field)
        return grammar, field

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        from forwardpass.engine.grammar.compiler import GrammarCompiler

        return GrammarCompiler(self.vocabulary, self.known_tokens)


def _token_ids(prompt: object) -> list[int]:
    try:
        if not isinstance(prompt, bytes | Mapping | set):
            return [operator.index(token) for token in prompt]  # type: ignore[attr-defined]
    except TypeError:
        pass
    raise RequestError(f"expected text or a list of token ids, not {prompt!r:.60}", "prompt")
