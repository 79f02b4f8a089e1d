"""One answer in progress: its tokens, their text, and why it ends."""

import json
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from forwardpass.arrays import Floats
from forwardpass.engine.job import Job
from forwardpass.llm.request import Prepared
from forwardpass.llm.results import (
    Cause,
    Completion,
    Delta,
    Timings,
    ToolCall,
    ToolCallDelta,
    Usage,
)
from forwardpass.llm.scoring import Contest, Trial
from forwardpass.sampling.logprobs import TokenLogprob, logprob_of
from forwardpass.sampling.sampler import Sampler
from forwardpass.sampling.settings import Sampling
from forwardpass.text.reply.pieces import Content, Piece, Reasoning

if TYPE_CHECKING:
    from forwardpass.grammar.matcher import Matcher


class Answer:
    """The engine's `Generation`. It gives `on_delta` a `Delta` for each token, and has a
    `completion` once it has ended.
    """

    def __init__(
        self,
        prepared: Prepared,
        job: Job,  # has the counts for `Usage`
        sampler: Sampler,
        prompt_logprobs: list[TokenLogprob | None] | None,  # filled before the first token
        on_delta: Callable[[Delta], None] | None,
    ) -> None:
        request, sampling = prepared.request, prepared.sampling
        self.finished = sampling.max_tokens == 0
        self.dropped_tokens = 0
        self.completion: Completion | None = None
        self._prepared, self._sampling = prepared, sampling
        self._job, self._sampler, self._on_delta = job, sampler, on_delta
        self._reader = prepared.new_reader()
        self._stop_tokens = frozenset(sampling.stop_token_ids or ())
        self._budget = 0 if request.thinking is False else sampling.reasoning_budget
        self._certain = deque(request.answer_start[-1:] or prepared.known_answer)  # nothing to pick
        self._contest: Contest | None = None  # if a label may come next
        self._entered: Contest | None = None

        # What it has said so far.
        self._token_ids: list[int] = []
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._checked_calls = 0
        self._prompt_logprobs = prompt_logprobs
        self._created_at = time.perf_counter()
        self._first_token_at: float | None = None
        self._unsent = self._new_delta()
        self._unsent.prompt_logprobs = prompt_logprobs
        for token in request.answer_start[:-1]:
            self._add_pieces(self._reader.feed(token))

    def forced(self) -> Sequence[int]:
        # A forced token's logprob needs the logits after all. The tokens are the same either way.
        is_stepwise = self._sampling.logprobs is not None or self._prepared.labels
        return () if is_stepwise else self._upcoming()

    def foreseen(self) -> Sequence[int]:
        return ()

    def branches(self, twins: Sequence["Answer"] = ()) -> Sequence[Trial]:
        """Where a label may come next, each is tried out. `twins` stand at the same place."""
        labels = self._prepared.labels
        if self.finished or not (labels and self._grammar and labels.may_start(self._grammar)):
            return ()
        trials = [Trial(tokens, self._measure) for tokens in labels.tokens]
        contest = Contest(trials, 1 + len(twins), self._sampling.logit_bias or {})
        for answer in (self, *twins):
            answer._contest = contest
        return trials

    def advance(self, logits: Floats | None) -> int:
        if self._upcoming():
            token = self._certain.popleft()
        else:
            assert logits is not None
            token = self._sampler.pick(logits, self._grammar.allowed() if self._grammar else None)
        if not self._enters_contest(token):
            is_wanted = self._sampling.logprobs is not None
            logprob = self._measure(token, logits) if is_wanted and logits is not None else None
            self._say(token, logprob)
        return token

    def run_out_of_context(self) -> None:
        self._leave_contest()
        self.finish("context")

    def finish(self, cause: Cause) -> None:
        self.finished = True
        reader, job = self._reader, self._job
        cut_short = cause in ("max_tokens", "context")
        self._add_pieces(reader.finish(cut_short))
        text = "".join(self._text)
        is_whole = not (cut_short or reader.stop_string or self._token_ids[-1] in self._stop_tokens)
        if is_whole and not reader.calls and self._prepared.checker:
            self._prepared.checker.answer(text)
        calls = [ToolCall(call.id, call.name, call.arguments) for call in reader.calls]
        self.completion = self._unsent.completion = Completion(
            text=text,
            token_ids=self._token_ids,
            finish_reason="length" if cut_short else "tool_calls" if calls else "stop",
            finish_cause=cause if reader.stop_string is None or cut_short else "stop_string",
            usage=Usage(
                prompt_tokens=len(job.prompt),
                completion_tokens=len(self._token_ids),
                reasoning_tokens=reader.reasoning_tokens,
                cached_tokens=job.cached_tokens,
                dropped_tokens=self.dropped_tokens,
            ),
            timings=self._timings(),
            index=self._sampler.choice,
            stop_string=reader.stop_string,
            reasoning="".join(self._reasoning) or None,
            tool_calls=calls,
            parsed=None if cut_short or calls else _parse(text, self._sampling),
            logprobs=None if self._sampling.logprobs is None else self._logprobs,
            prompt_logprobs=self._prompt_logprobs,
        )
        self._send()

    def release(self) -> None:
        """Once its job has ended, perhaps in the middle of a contest."""
        for contest in filter(None, (self._contest, self._entered)):
            contest.release()

    @cached_property
    def _grammar(self) -> "Matcher | None":
        """Copied on first use, so that a long queue holds no copies."""
        return self._prepared.grammar.copy() if self._prepared.grammar else None

    def _say(self, token: int, logprob: TokenLogprob | None, is_last: bool = False) -> None:
        self._add_token(token, logprob)
        is_end = token in self._prepared.end_tokens or token in self._stop_tokens
        if not is_end:
            self._add_pieces(self._reader.feed(token))
            if self._grammar:
                self._grammar.consume(token)
        cause = self._cause(is_end)
        if is_last and cause in (None, "max_tokens"):
            cause = "complete"
        if cause:
            self.finish(cause)
        else:
            self._send()

    def _enters_contest(self, token: int) -> bool:
        """If `token` would begin a label, the answer needs the model no more: the trials go on."""
        if self._contest and self._prepared.labels and self._prepared.labels.start_with(token):
            self._contest.enter(self._say_label)
            self.dropped_tokens -= self._contest.trials[0].dropped_tokens  # the trials count those
            self._entered, self._contest, self.finished = self._contest, None, True
            return True
        self._leave_contest()
        return False

    def _leave_contest(self) -> None:
        if self._contest:
            self._contest.leave()
            self._contest = None

    def _say_label(self, trials: list[Trial], scores: list[float]) -> None:
        winner = trials[self._sampler.pick_label(scores)]
        self.dropped_tokens += winner.dropped_tokens
        self._grammar = None  # it has nothing left to decide
        for count, logprob in enumerate(winner.logprobs, 1):
            if not self.completion:
                self._say(logprob.token_id, logprob, is_last=count == len(winner.tokens))
        if not self.completion:
            self.finish("context")

    def _measure(self, token: int, logits: Floats) -> TokenLogprob:
        sampler, top = self._sampler, self._sampling.logprobs or 0
        return logprob_of(token, logits, top, sampler.row, sampler.known_tokens)

    def _upcoming(self) -> deque[int]:
        """The tokens that the grammar, or the end of the reasoning's budget, makes certain."""
        reader = self._reader
        if not self._certain and self._grammar:
            self._certain.extend(self._grammar.forced())
        may_close = self._budget is not None and not self._certain and reader.thinking
        if may_close and reader.reasoning_tokens >= (self._budget or 0):
            self._certain.extend(reader.closing_tokens())
        return self._certain

    def _cause(self, is_end: bool) -> Cause | None:
        """Why the answer ends here, if it does."""
        reader, limit = self._reader, self._sampling.max_tokens
        ignores_end = self._sampling.ignore_eos and self._token_ids[-1] not in self._stop_tokens
        if is_end and (self._grammar or not ignores_end):
            return "end_token"
        if reader.stop_string is not None:
            return "stop_string"
        if reader.done or (self._grammar and self._grammar.complete):
            return "complete"
        counts_all = self._prepared.request.limit_includes_reasoning
        count = len(self._token_ids) - (0 if counts_all else reader.reasoning_tokens)
        return "max_tokens" if limit is not None and count >= limit else None

    def _add_token(self, token: int, logprob: TokenLogprob | None) -> None:
        if logprob and self._sampling.logprobs is not None:
            self._logprobs.append(logprob)
            self._unsent.logprobs = self._logprobs[-1:]
        self._sampler.record(token)
        self._first_token_at = self._first_token_at or time.perf_counter()
        self._token_ids.append(token)
        self._unsent.token_ids.append(token)

    def _add_pieces(self, pieces: Iterable[Piece]) -> None:
        delta = self._unsent
        for piece in pieces:
            if isinstance(piece, Content):
                self._text.append(piece.text)
                delta.text += piece.text
            elif isinstance(piece, Reasoning):
                self._reasoning.append(piece.text)
                delta.reasoning += piece.text
            else:
                call = ToolCallDelta(piece.index, piece.id, piece.name, piece.arguments)
                delta.tool_calls.append(call)
        if checker := self._prepared.checker:  # at once, before a stream's reader can act on a call
            for finished in self._reader.calls[self._checked_calls :]:
                checker.call(finished.name, finished.arguments)
                self._checked_calls += 1

    def _send(self) -> None:
        if self._on_delta:
            self._on_delta(self._unsent)
        self._unsent = self._new_delta()

    def _new_delta(self) -> Delta:
        return Delta(self._sampler.choice, logprobs=None if self._sampling.logprobs is None else [])

    def _timings(self) -> Timings:
        start, now = self._created_at, time.perf_counter()
        first = self._first_token_at or now
        later_tokens = len(self._token_ids) - 1
        speed = later_tokens / (now - first) if later_tokens > 0 and now > first else 0.0
        return Timings(first - start, now - start, speed)


def _parse(text: str, sampling: Sampling) -> Any:
    schema: Any = sampling.json_schema
    if schema is None and not sampling.json_object:
        return None
    try:
        if schema is None or isinstance(schema, Mapping):
            return json.loads(text)
        return schema.model_validate_json(text)
    except (ValueError, RecursionError) as error:  # a stop string, or a Pydantic model's own check
        kind = type(error).__name__  # its message may quote the answer, which stays out of logs
        logging.getLogger("forwardpass").warning("The answer has no `parsed`: it raised %s", kind)
        return None
