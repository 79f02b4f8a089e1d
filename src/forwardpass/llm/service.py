"""A loaded model that answers requests. The library, the commands, the server, batch jobs and the
benchmarks each hold one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import numpy as np

from forwardpass.arrays import Floats
from forwardpass.backends.backend import open_backend
from forwardpass.backends.step import KVType
from forwardpass.engine.job import Group, Job
from forwardpass.engine.start import check_settings, start_engine
from forwardpass.errors import ContextError, RequestError
from forwardpass.inspection.edits import edit_hooks
from forwardpass.inspection.readout import Readout
from forwardpass.llm import loading
from forwardpass.llm.adapter_tokens import AdapterTokens
from forwardpass.llm.answer import Answer
from forwardpass.llm.loading import Adapters, Source
from forwardpass.llm.purposes import Purpose, check_purpose
from forwardpass.llm.request import Prepared, Prompt, Request
from forwardpass.llm.results import Completion, Delta
from forwardpass.llm.scoring import Trial
from forwardpass.llm.sight import Sight
from forwardpass.llm.stream import Mailbox, Stream, run_for
from forwardpass.models.encoders.encoder import Encoder
from forwardpass.models.load import load_model
from forwardpass.sampling.logprobs import PromptScorer, logprob_of
from forwardpass.sampling.sampler import Sampler
from forwardpass.sampling.settings import Sampling, constraint_of, stop_strings, with_defaults
from forwardpass.text.prompt.chat import ChatPrompt
from forwardpass.text.prompt.infill import Infill
from forwardpass.text.prompt.pictures import lift_pictures
from forwardpass.text.reply.reader import ReplyFormat, ReplyReader
from forwardpass.text.tokenizer.load import load_vocabulary
from forwardpass.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from forwardpass.backends.cpu.share import Share
    from forwardpass.grammar.compiler import GrammarCompiler
    from forwardpass.llm.encoding import Reader


class Service:
    """`prepare` a request, then `stream` or `complete` it. Any thread may.

    An encoder's texts go to its `reader`. The arguments are those of `LLM`.
    """

    def __init__(
        self,
        model: Source,
        *,
        quant: str | None = None,
        mmproj: Source | None = None,
        context: int | None = None,
        kv: KVType = "f16",
        threads: int | None = None,
        backend: str = "cpu",
        gpu_memory: str | int | None = None,
        memory: str | int | None = None,
        prefix_cache: bool = True,
        disk_cache: Source | None = None,
        draft: Source | None = "auto",
        lora: Adapters | None = None,
        chat_template: str | None = None,
        share: Share | None = None,  # where a process holds several models
    ) -> None:
        check_settings(context=context, kv=kv, threads=threads)
        chosen = open_backend(backend, threads, gpu_memory, memory, share)
        adapters = loading.open_adapters(lora)
        checkpoint = loading.open_model(model, "model")
        adapters = loading.default_adapter(checkpoint) if lora is None else adapters
        context = context or loading.default_context(checkpoint)
        on_disk = loading.disk_cache(disk_cache, prefix_cache, adapters)
        self.adapters = tuple(adapters)
        self.default_adapter = None if isinstance(lora, Mapping) else next(iter(adapters), None)

        self.name = checkpoint.name
        self.sight = sight = Sight(model, checkpoint, load_vocabulary(checkpoint), mmproj)
        self._new_tokens = AdapterTokens(sight.vocabulary, adapters, not chat_template)
        self.vocabulary = self._new_tokens.vocabulary
        self.tokenizer = Tokenizer(self.vocabulary)

        weights = loading.weights_of(checkpoint, quant, threads)
        self.model = sight.join(load_model(weights, context=context, adapters=adapters), quant)
        self._chat_format = loading.chat_format(checkpoint, self.vocabulary, chat_template)
        self.chat_template = self._chat_format.source
        self._chat_format.markers = sight.markers()
        self.purpose: Purpose = (
            self.model.purpose if isinstance(self.model, Encoder) else "generate"
        )
        rows = self.model.config.vocab_size
        self.defaults = loading.default_sampling(checkpoint, self.vocabulary, rows)
        self.engine = engine = start_engine(
            self.model,
            context=context,
            kv=kv,
            backend=chosen,
            prefix_cache=prefix_cache,
            disk_cache=on_disk,
            draft=loading.load_draft(
                draft, self.model, weights, checkpoint, self.vocabulary, context, threads
            ),
            adapters=self.adapters,
            tower=sight.tower,
        )
        self.context = engine.context
        self.known_tokens = min(self.vocabulary.size, engine.model.vocab_size)  # without padding
        self.readout = Readout(self.model, engine.model)
        # One row serves all requests, since the engine runs one step at a time.
        self._row = engine.model.backend.logit_row(engine.model.vocab_size)

    def close(self) -> None:
        self.engine.close()
        self.readout.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Preparing works on the caller's thread, and never runs the model.

    def reader(self, purpose: Purpose, lora: str | bool | None = None) -> Reader:
        """Prepares and runs an encoder's texts. A model with another purpose is refused."""
        from forwardpass.llm.encoding import Reader

        check_purpose(self.name, self.purpose, purpose)
        assert isinstance(self.model, Encoder)
        return Reader(self.name, self.model, self.vocabulary, self.engine, self._adapter(lora))

    def prepare(self, request: Request, *, to_trace: bool = False) -> Prepared:
        """The request's tokens, grammar and hooks. Whatever is wrong with it is raised here."""
        if not to_trace or request.sampling.max_tokens:  # an encoder can be traced, but no more
            check_purpose(self.name, self.purpose, "generate")
        sampling = self._sampling(request)
        adapter = self._adapter(request.lora)
        # Scoring a prompt needs all of it, so nothing may be shifted out.
        may_shift = request.overflow == "shift" and sampling.prompt_logprobs is None
        limit = None if may_shift else self.context

        stops, reply_start, format = stop_strings(sampling), None, None
        if request.messages is None:
            token_ids = self.tokenize(request, limit)
            views = self.sight.place(request, token_ids, limit)
            new_reader = partial(ReplyReader, self.vocabulary, stops)
        else:
            prompt = self.render(request, limit)
            token_ids, reply_start = list(prompt.token_ids), prompt.reply_start
            format, new_reader, views = prompt.format, partial(prompt.reader, stops), prompt.views
        constrained = format.constrained if format else constraint_of(sampling) is not None
        token_ids += self._answer_start(request, constrained)[:-1]
        self.engine.check_prompt(token_ids, may_shift=may_shift)
        self._new_tokens.check(token_ids, adapter)

        labels = self._grammars.labels(sampling, format) if sampling.choices else None
        if format and labels and labels.spaced:
            new_reader = partial(
                ReplyReader, self.vocabulary, stops, replace(format, drops_space=True)
            )

        edits, taps, untrusted = request.edits, self.engine.model.taps, request.untrusted
        gap_ends = frozenset() if request.suffix is None else self._infill.markers
        heads = self.readout.head_counts if edits else {}
        return Prepared(
            request=request,
            sampling=sampling,
            token_ids=token_ids,
            reply_start=reply_start,
            views=views,
            adapter=adapter,
            hooks=edit_hooks(edits, taps, heads, len(token_ids), self.context),
            grammar=self._grammars.compile(sampling, format, untrusted) if constrained else None,
            checker=self._grammars.checker(sampling, format) if constrained else None,
            labels=labels,
            format=format,
            new_reader=new_reader,
            end_tokens=self.vocabulary.end_tokens | gap_ends,
        )

    def render(self, request: Request, context: int | None = None) -> ChatPrompt:
        assert request.messages is not None
        check_purpose(self.name, self.purpose, "generate")
        messages, sources = lift_pictures(request.messages)
        return self._chat_format.prompt(
            messages,
            pictures=self.sight.read(sources, context, request.untrusted) if sources else (),
            tools=request.tools,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            thinking=request.thinking,
            variables=request.template_variables,
            date=request.date,
            constraint=constraint_of(request.sampling),
            context=context,
        )

    def tokenize(self, request: Request, context: int | None = None) -> list[int]:
        """The prompt's tokens. With `context`, a text that is far longer is refused."""
        if request.messages is not None:
            return list(self.render(request, context=context).token_ids)
        if isinstance(request.prompt, str) and request.suffix is not None:
            return self._infill.prompt(request.prompt, request.suffix, request.other_files, context)
        if isinstance(request.prompt, str) and self.purpose != "generate":
            return self.reader(self.purpose).framed(request.prompt, whole=context is None)
        if isinstance(request.prompt, str):
            return self.vocabulary.encode(request.prompt, bos=True, context=context)
        expected = "text or a list of token ids (generate_batch takes several, and chat messages)"
        return _read_token_ids(request.prompt, expected)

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

    def _sampling(self, request: Request) -> Sampling:
        for name in ("logit_bias", "stop_token_ids"):
            if (highest := max(getattr(request.sampling, name) or [0])) >= self.known_tokens:
                message = f"{name} has the id {highest}, but ids end at {self.known_tokens - 1}"
                raise RequestError(message, name)
        return with_defaults(request.sampling, self.defaults)

    def _answer_start(self, request: Request, is_constrained: bool) -> list[int]:
        start = list(request.answer_start)
        if start and (is_constrained or not 0 <= min(start) <= max(start) < self.known_tokens):
            message = f"answer_start takes ids below {self.known_tokens}, and no constraint"
            raise RequestError(message, "answer_start")
        return start

    @cached_property
    def _infill(self) -> Infill:
        return Infill(self.vocabulary, self.name)

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        from forwardpass.grammar.compiler import GrammarCompiler

        return GrammarCompiler(self.vocabulary, self.known_tokens)

    # Running.

    def complete_all(
        self, batch: Sequence[Prepared], on_progress: Callable[[int], None] | None = None
    ) -> list[Completion]:
        """Runs them together on this thread. `on_progress` gets the number that have ended."""
        jobs: list[Job] = []
        group = Group()
        ended: dict[Job, list[Completion]] = {}
        report = (lambda: on_progress(len(ended))) if on_progress else None
        try:
            for prepared in batch:
                jobs.append(self._submit(prepared, group, ended.__setitem__))
            for job in jobs:
                self.engine.wait(job, until=report)
        finally:
            for job in jobs:
                self.engine.cancel(job)
        return [completion for job in jobs for completion in ended[job]]

    def complete(self, prepared: Prepared, group: Group | None = None) -> Future[list[Completion]]:
        """Runs in the background. Cancelling the future cancels the request."""
        future: Future[list[Completion]] = Future()

        def resolve(job: Job, completions: list[Completion]) -> None:
            with suppress(InvalidStateError):  # cancelled
                if job.error:
                    future.set_exception(job.error)
                else:
                    future.set_result(completions)

        run_for(future, self.engine, self._submit(prepared, group, resolve))
        return future

    def stream(self, prepared: Prepared, group: Group | None = None) -> Stream:
        mailbox = Mailbox()
        job = self._submit(prepared, group, lambda job, _: mailbox.put(job.error), mailbox.put)
        return Stream(mailbox, self.engine, job)

    def logits(self, token_ids: Sequence[int], lora: str | bool | None = None) -> Floats:
        """[positions, vocabulary]"""
        if self.purpose != "generate":
            check_purpose(self.name, self.purpose, "fill")
        prompt = _read_token_ids(token_ids, "a list of token ids, as from tokenizer.encode")
        adapter = self._adapter(lora)
        self.engine.check_prompt(prompt)  # before memory is taken for it
        self._new_tokens.check(prompt, adapter)
        result = np.empty((len(prompt), self.engine.model.vocab_size), np.float32)

        def keep(start: int, logits: Floats) -> None:
            result[start : start + len(logits)] = logits

        self.engine.wait(self.engine.submit(Job(prompt, adapter=adapter, on_prompt_logits=keep)))
        return result

    def score(self, request: Request, answers: Iterable[Prompt]) -> Floats:
        """[answers]: their total logprobs. They share the prompt's prefill, as choices do."""
        prepared = self.prepare(request)
        before = prepared.format.before_answer if prepared.format else ""
        prompt = prepared.token_ids + self.vocabulary.encode_fragment(before, control=True)
        measure = partial(logprob_of, top=0, row=self._row, known_tokens=self.known_tokens)
        trials = [Trial(self._answer_ids(answer, prepared.format), measure) for answer in answers]
        for index, trial in enumerate(trials):
            if (count := len(prompt) + len(trial.tokens)) > self.context:
                message = (
                    f"The prompt and answers[{index}] have {count} tokens but the context holds "
                    f"{self.context}; shorten them, or raise `context` if the model allows."
                )
                raise ContextError(message, "answers", self.context, count)
            self._new_tokens.check(list(trial.tokens), prepared.adapter)
        job = _job_for(replace(prepared, token_ids=prompt))
        job.generations += trials
        self.engine.wait(self.engine.submit(job))
        return np.array([trial.score for trial in trials], np.float32)

    def _answer_ids(self, answer: Prompt, format: ReplyFormat | None) -> list[int]:
        if isinstance(answer, str):
            has_lead = answer and format and format.drops_space and not format.before_answer
            return self.vocabulary.encode_fragment(" " + answer if has_lead else answer)
        ids = _read_token_ids(answer, "each answer to be text or a list of token ids", "answers")
        if not all(0 <= token < self.known_tokens for token in ids):
            raise RequestError(f"answers take ids from 0 to {self.known_tokens - 1}", "answers")
        return ids

    def _submit(
        self,
        prepared: Prepared,
        group: Group | None,  # the same for all the prompts of one request
        on_done: Callable[[Job, list[Completion]], None],  # called once, however the job ends
        on_delta: Callable[[Delta], None] | None = None,
    ) -> Job:
        """Gives the engine a job with an `Answer` for each choice."""
        sampling, prompt, known = prepared.sampling, prepared.token_ids, self.known_tokens
        top = sampling.prompt_logprobs
        scorer = None if top is None else PromptScorer(prompt, top, self._row, known)
        prompt_logprobs = scorer.logprobs if scorer else None
        window = prepared.request.penalty_window
        answers: list[Answer] = []

        def end(job: Job) -> None:
            for answer in answers:
                if not (answer.completion or job.error or job.cancelled):  # max_tokens was 0
                    answer.finish("max_tokens")
                answer.release()
            on_done(job, [answer.completion for answer in answers if answer.completion])
            job.generations, job.on_done = [], None  # or they and the job keep each other alive

        job = _job_for(prepared)
        job.on_prompt_logits, job.on_done, job.group = scorer, end, group or job.group
        for choice in range(prepared.request.n):
            sampler = Sampler(
                sampling, self._row, known_tokens=known, prompt=prompt, choice=choice, window=window
            )
            answers.append(Answer(prepared, job, sampler, prompt_logprobs, on_delta))
        job.generations += [*answers, *answers[0].branches(twins=answers[1:])]
        return self.engine.submit(job)


def _job_for(prepared: Prepared) -> Job:
    """As yet, it only reads the prompt."""
    return Job(
        prepared.token_ids,
        adapter=prepared.adapter,
        overflow=prepared.request.overflow,
        checkpoint=prepared.reply_start,
        hooks=prepared.hooks,
        hooks_from=prepared.hooks_from,
        views=list(prepared.views),
    )


def _read_token_ids(given: object, expected: str, field: str = "prompt") -> list[int]:
    try:
        if not isinstance(given, bytes | Mapping | set):
            return [operator.index(token) for token in given]  # type: ignore[attr-defined]
    except TypeError:
        pass
    raise RequestError(f"expected {expected}, not {given!r:.60}", field)
