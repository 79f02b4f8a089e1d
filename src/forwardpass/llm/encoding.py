"""Embedding, reranking and filling masks: from texts to tokens, and from rows to results."""

import operator
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from forwardpass.arrays import Floats
from forwardpass.engine.encoding import EncodingJob, Text
from forwardpass.engine.engine import Engine
from forwardpass.engine.job import Job
from forwardpass.errors import ContextError, RequestError
from forwardpass.llm.stream import run_for
from forwardpass.models.encoders.encoder import Encoder
from forwardpass.sampling.settings import is_whole
from forwardpass.text.prompt.judging import Judging, judging_prompt
from forwardpass.text.tokenizer.vocabulary import Vocabulary, checked_text

OVERFLOWS = ("error", "truncate")
# The names that models give these two prompts. A model that has none needs none.
_USUAL_TASKS = {"query": ("query",), "document": ("document", "passage", "corpus")}
_MARGIN = 200  # tokens; cutting a text changes only its last few


@dataclass(frozen=True)
class Encoding:
    """Texts that have been checked and turned into tokens, and are ready to run."""

    texts: Sequence[Text]
    width: int  # of each result
    adapter: str | None = None

    @property
    def tokens(self) -> int:
        return sum(len(text.ids) for text in self.texts)


class Reader:
    """What a `Service` does with an encoder. Any thread may use it.

    A `label` is what an error calls the text: "texts[3]", "line 12".
    """

    how_to_cut = "set `overflow` to 'truncate'"  # a command or a route has its own words

    def __init__(
        self, name: str, model: Encoder, vocabulary: Vocabulary, engine: Engine, adapter: str | None
    ) -> None:
        self._name, self._model, self._vocabulary = name, model, vocabulary
        self._engine, self._adapter, self.context = engine, adapter, engine.context
        self._frame = vocabulary.frame
        self._room = self.context - len(self._frame.first) - len(self._frame.last)
        self.width = model.config.width if model.purpose == "fill" else model.width_out

    # Preparing works on the caller's thread, and never runs the model.

    def prepare_texts(
        self,
        texts: Iterable[tuple[str, object]],  # each a label, and a string or token ids
        task: str | None = None,
        dimensions: int | None = None,
        overflow: str = "error",
    ) -> Encoding:
        if not (dimensions is None or (is_whole(dimensions) and 1 <= dimensions <= self.width)):
            message = f"dimensions must be from 1 to {self.width}, not {dimensions!r:.40}"
            raise RequestError(message, "dimensions")
        prompt, may_cut = self._prompt(task), _may_cut(overflow)
        before = len(self._frame.first) + len(self._tokenize(prompt, "task")) if prompt else 0
        prepared = []
        for label, text in texts:
            if isinstance(text, str):
                ids = self._tokenize(prompt + checked_text(text, label), label)
                prepared.append(Text(self._framed(ids, label, may_cut), before))
            elif task is not None and prompt:
                raise RequestError(f"{label} is token ids, which take no task; send text", "task")
            else:
                prepared.append(Text(self._framed(self._bare_ids(text, label), label, may_cut)))
        return Encoding(prepared, dimensions or self._model.dimensions or self.width, self._adapter)

    def prepare_pairs(
        self,
        query: str,
        documents: Iterable[tuple[str, object]],  # each with its label
        overflow: str = "error",
        most_tokens: int | None = None,  # of each document
    ) -> Encoding:
        query, may_cut = checked_text(query, "query"), _may_cut(overflow)
        prepare = self._pair if self._model.two_way else self._judged
        asked = self._tokenize(self._prompt(None) + query, "query") if self._model.two_way else []
        pairs = [
            prepare(query, asked, checked_text(text, label), label, may_cut, most_tokens)
            for label, text in documents
        ]
        return Encoding(pairs, 1, self._adapter)

    def framed(self, text: str, whole: bool = False) -> list[int]:
        """The tokens that the model reads for a text. A `whole` one may be too long to run."""
        if whole:
            return [*self._frame.first, *self._vocabulary.encode(text), *self._frame.last]
        ids = self._tokenize(checked_text(text, "prompt"), "prompt")
        return list(self._framed(ids, "prompt", None))

    def _prompt(self, task: str | None) -> str:
        prompts, default = self._model.wording.prompts, self._model.wording.default_task
        if task is None:
            return prompts[default] if default else ""
        if isinstance(task, str) and task in _USUAL_TASKS:
            return next(filter(None, map(prompts.get, _USUAL_TASKS[task])), "")
        if isinstance(task, str) and task in prompts:
            return prompts[task]
        known = ", ".join(dict.fromkeys([*_USUAL_TASKS, *prompts]))
        raise RequestError(f"{self._name} has no task {task!r:.60}; use one of: {known}", "task")

    def _tokenize(self, text: str, label: str) -> list[int]:
        """Of a text that is far too long, only enough to show it."""
        text = text.lower() if self._model.wording.lowercase else text
        enough = self.context + _MARGIN
        head = 8 * enough  # characters
        while len(ids := self._vocabulary.encode_guarded(text[:head])) <= enough and text[head:]:
            head *= 4
        if ids and max(ids) >= self._model.config.vocab_size:
            token = self._vocabulary.decode([max(ids)])
            raise RequestError(f"{label} has {token!r}, for which the model has no row; remove it")
        return ids[: enough + 1]

    def _bare_ids(self, given: Any, label: str) -> list[int]:
        """Without the special tokens around them, which they may have or lack."""
        try:
            if isinstance(given, bytes | Mapping | set) or not len(given):
                raise TypeError
            ids = [operator.index(token) for token in given]
        except TypeError:
            message = f"{label} must be a string or a list of token ids, not {given!r:.60}"
            raise RequestError(message, label) from None
        size = min(self._vocabulary.size, self._model.config.vocab_size)
        if outside := [token for token in (min(ids), max(ids)) if not 0 <= token < size]:
            raise RequestError(
                f"{label} has the token id {outside[0]}, but those of {self._name} end at "
                f"{size - 1}, so they come from another tokenizer. Send text: in LangChain's "
                "OpenAIEmbeddings, set check_embedding_ctx_length=False",
                label,
            )
        first, last = list(self._frame.first), list(self._frame.last)
        ids = ids[len(first) :] if ids[: len(first)] == first else ids
        return ids[: -len(last)] if last and ids[-len(last) :] == last else ids

    def _framed(self, ids: list[int], label: str, may_cut: bool | None) -> Sequence[int]:
        self._check_fit(len(ids), self._room, label, may_cut)
        framed = array("i", [*self._frame.first, *ids[: self._room], *self._frame.last])
        if not framed:
            raise RequestError(f"{label} is empty; give it some text", label)
        return framed

    def _check_fit(self, count: int, room: int, label: str, may_cut: bool | None) -> None:
        """`may_cut` is None where the caller has no such choice."""
        if count <= room or (may_cut and room > 0):
            return
        total, model = count + self.context - room, self._model.config
        has = (
            f"{total:,}" if count <= self.context + _MARGIN else f"over {self.context + _MARGIN:,}"
        )
        remedies = ["split it"]
        if total <= model.max_context and count <= self.context + _MARGIN:
            remedies.append(f"raise `context` (at most {model.max_context:,})")
        if may_cut is False:
            remedies.append(self.how_to_cut)
        raise ContextError(
            f"{label} has {has} tokens, but {self._name} reads at most {self.context:,}; "
            + ", or ".join(remedies),
            label.partition("[")[0],
        )

    def _pair(
        self, query: str, asked: list[int], text: str, label: str, may_cut: bool, most: int | None
    ) -> Text:
        """As in sentence-transformers, the longer of the two is cut first."""
        frame, ids = self._frame, self._tokenize(text, label)[:most]
        room = self._room - len(frame.between)
        self._check_fit(len(asked) + len(ids), room, f"{label}, with the query,", may_cut)
        kept = min(len(asked), max(room - len(ids), (room + (len(asked) > len(ids))) // 2))
        start = [*frame.first, *asked[:kept], *frame.between]
        whole = array("i", [*start, *ids[: room - kept], *frame.last])
        return Text(whole, second=len(start) if frame.types_second else None)

    def _judged(
        self, query: str, _: list[int], text: str, label: str, may_cut: bool, most: int | None
    ) -> Text:
        """A language model is asked whether the document answers the query."""
        guard, judging = self._vocabulary.added.guard, self._judging
        start = judging.before + guard(query) + judging.between
        end = self._vocabulary.encode(judging.after)
        # The document may share a token with the space before it, so the two are tokenized as one.
        ids, asked = self._tokenize(start + guard(text), label), self._tokenize(start, "query")
        ids, room = ids[: most and len(asked) + most], self.context - len(end)
        self._check_fit(len(asked), room, "the query, in its prompt,", None)
        self._check_fit(len(ids), room, f"{label}, with the query,", may_cut)
        return Text(array("i", [*ids[:room], *end]))

    @cached_property
    def _judging(self) -> Judging:
        return judging_prompt(self._vocabulary, self._prompt(None), self._model.gguf.architecture)

    # Running.

    def run(self, batch: Encoding, on_progress: Callable[[int], None] | None = None) -> Floats:
        """[texts, width], on this thread. `on_progress` gets the number of texts that are done."""
        if not batch.texts:
            return np.empty((0, batch.width), np.float32)
        job = self._submit(batch, None)
        self._engine.wait(job, until=on_progress and (lambda: on_progress(job.finished)))
        return self._results(job)

    def start(self, batch: Encoding) -> Future[Floats]:
        """Runs in the background. Cancelling the future cancels the work."""
        future: Future[Floats] = Future()
        if not batch.texts:
            future.set_result(self.run(batch))
            return future

        def resolve(job: Job) -> None:
            assert isinstance(job, EncodingJob)
            with suppress(InvalidStateError):  # cancelled
                if job.error:
                    future.set_exception(job.error)
                elif not job.cancelled:
                    future.set_result(self._results(job))
            job.on_done = None  # or the job and its future keep each other alive

        run_for(future, self._engine, self._submit(batch, resolve))
        return future

    def mask_logits(self, ids: list[int]) -> Floats:
        """[masks, vocabulary]"""
        mask = self._vocabulary.mask
        if mask is None or mask.id not in ids:
            raise RequestError(
                f"{self._name} fills masks and can't continue a text; write "
                f"{mask.text if mask else 'its mask token'} where a word is missing",
                "prompt",
            )
        places, rows = np.equal(ids, mask.id), []

        def keep(start: int, logits: Floats) -> None:
            rows.append(logits[places[start : start + len(logits)]])

        job = Job(ids, adapter=self._adapter, on_prompt_logits=keep)
        self._engine.wait(self._engine.submit(job))
        return np.concatenate(rows)

    def _submit(self, batch: Encoding, on_done: Callable[[Job], None] | None) -> EncodingJob:
        job = EncodingJob(
            list(batch.texts[0].ids),
            adapter=batch.adapter,
            on_done=on_done,
            texts=batch.texts,
            results=np.empty((len(batch.texts), batch.width), np.float32),
        )
        self._engine.submit(job)
        return job

    def _results(self, job: EncodingJob) -> Floats:
        """A vector that was cut to fewer dimensions gets its length back too."""
        if self._model.normalizes:
            for start in range(0, len(job.results), 1024):
                part = job.results[start : start + 1024]
                part /= np.sqrt(np.square(part).sum(axis=1, keepdims=True)).clip(1e-12)
        return job.results


def _may_cut(overflow: str) -> bool:
    if not isinstance(overflow, str) or overflow not in OVERFLOWS:
        message = f"overflow must be 'error' or 'truncate', not {overflow!r:.60}"
        raise RequestError(message, "overflow")
    return overflow == "truncate"
