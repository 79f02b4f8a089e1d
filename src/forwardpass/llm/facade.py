"""`LLM`, the library's front door. It turns calls into `Request`s for its `Service`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from forwardpass.arrays import Floats
from forwardpass.backends.step import KVType
from forwardpass.errors import RequestError
from forwardpass.inspection.positions import Positions
from forwardpass.inspection.recording import MEMORY_LIMIT, Selection
from forwardpass.inspection.trace import Trace
from forwardpass.llm.keywords import (
    ChatChoices,
    ChatOptions,
    GenerateChoices,
    GenerateOptions,
    ScoreOptions,
    TraceOptions,
    explaining_keywords,
)
from forwardpass.llm.loading import Adapters, Source
from forwardpass.llm.progress import batch_progress
from forwardpass.llm.request import (
    Conversation,
    Message,
    Prepared,
    Prompt,
    Request,
    as_input,
    from_keywords,
)
from forwardpass.llm.results import Completion
from forwardpass.llm.service import Service
from forwardpass.llm.stream import Stream
from forwardpass.llm.traced_request import one_token, run_trace
from forwardpass.sampling.settings import Sampling
from forwardpass.text.prompt.abandon import abandoning

_WAVE_BYTES = 256 << 20

if TYPE_CHECKING:
    from forwardpass.inspection.patching.sweep import Sweep

Prompts = Prompt | Sequence[Message] | Sequence[Prompt | Sequence[Message]]
Tokens = int | str | Sequence[int | str]  # one, or one for each prompt


class LLM:
    """A loaded model. Several threads may call it at once, and their requests are batched.

    The `options` of its methods are the fields of `Sampling`, and `n`, `lora`, `overflow` and
    `edits`. Chats also take `tools`, `tool_choice`, `parallel_tool_calls`, `thinking`, `date` and
    `template_variables`.
    """

    @explaining_keywords
    def __init__(
        self,
        model: Source,  # a hub id, "hub/id:Q4_K_M", "ollama:NAME", a folder or a GGUF file
        *,
        quant: str | None = None,  # quantizes a float model: "q8_0", "q4_k_m", ...
        mmproj: Source | None = None,  # a GGUF vision tower; by default, the model's own
        context: int | None = None,
        kv: KVType = "f16",
        threads: int | None = None,
        backend: str = "cpu",  # or "gpu", or "reference"
        gpu_memory: str | int | None = None,  # "6GB"; the layers that don't fit stay on the CPU
        memory: str | int | None = None,  # "12GB"; the weights that don't fit stay on the disk
        prefix_cache: bool = True,
        disk_cache: Source | None = None,  # a folder where the prefix cache outlives the process
        draft: Source | None = "auto",  # or "ngram", "mtp", "q4_0", or a smaller model
        lora: Adapters | None = None,  # a path or (path, scale), or a dict of those by name
        chat_template: str | None = None,  # Jinja, in place of the model's
    ) -> None:
        self._service = service = Service(
            model,
            quant=quant,
            mmproj=mmproj,
            context=context,
            kv=kv,
            threads=threads,
            backend=backend,
            gpu_memory=gpu_memory,
            memory=memory,
            prefix_cache=prefix_cache,
            disk_cache=disk_cache,
            draft=draft,
            lora=lora,
            chat_template=chat_template,
        )
        self.name = service.name
        self.context = service.context  # the most tokens in a sequence
        self.tokenizer = service.tokenizer
        self.adapters = service.adapters  # their names
        self.defaults = service.defaults  # what the unset fields of a `Sampling` become

    @overload
    def chat(
        self,
        messages: Conversation,
        sampling: Sampling | None = None,
        *,
        n: int,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...
    @overload
    def chat(
        self,
        messages: Conversation,
        sampling: Sampling | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion: ...
    def chat(self, messages: Conversation, sampling: Sampling | None = None, **options: Any) -> Any:
        """Answers a message or a conversation. With `n`, it gives a list of that many answers."""
        prepared = self._service.prepare(from_keywords(sampling, options, messages=messages))
        completions = self._service.complete_all([prepared])
        return completions if "n" in options else completions[0]

    @overload
    def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        n: int,
        **options: Unpack[GenerateOptions],
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, **options: Unpack[GenerateOptions]
    ) -> Completion: ...
    def generate(self, prompt: Prompt, sampling: Sampling | None = None, **options: Any) -> Any:
        """Continues text or token ids, with no template. With `n`, it gives a list.

        With `suffix`, a code model writes what goes between the prompt and that text.
        """
        prepared = self._service.prepare(from_keywords(sampling, options, prompt=prompt))
        completions = self._service.complete_all([prepared])
        return completions if "n" in options else completions[0]

    @overload
    async def achat(
        self,
        messages: Conversation,
        sampling: Sampling | None = None,
        *,
        n: int,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...
    @overload
    async def achat(
        self,
        messages: Conversation,
        sampling: Sampling | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion: ...
    async def achat(
        self, messages: Conversation, sampling: Sampling | None = None, **options: Any
    ) -> Any:
        """As `chat`, without blocking the event loop. Cancelling it frees the request."""
        completions = await self._in_background(from_keywords(sampling, options, messages=messages))
        return completions if "n" in options else completions[0]

    @overload
    async def agenerate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        n: int,
        **options: Unpack[GenerateOptions],
    ) -> list[Completion]: ...
    @overload
    async def agenerate(
        self, prompt: Prompt, sampling: Sampling | None = None, **options: Unpack[GenerateOptions]
    ) -> Completion: ...
    async def agenerate(
        self, prompt: Prompt, sampling: Sampling | None = None, **options: Any
    ) -> Any:
        """As `generate`, without blocking the event loop. Cancelling it frees the request."""
        completions = await self._in_background(from_keywords(sampling, options, prompt=prompt))
        return completions if "n" in options else completions[0]

    def chat_batch(
        self,
        conversations: Iterable[Conversation],
        sampling: Sampling | None = None,
        **options: Unpack[ChatChoices],
    ) -> list[Completion]:
        """As `chat` for each, with the same results, but run together."""
        each = _listed(conversations, "conversations")
        return self._batch([from_keywords(sampling, options, messages=one) for one in each])

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | None = None,
        **options: Unpack[GenerateChoices],
    ) -> list[Completion]:
        """As `generate` for each, with the same results, but run together."""
        each = _listed(prompts, "prompts")
        return self._batch([from_keywords(sampling, options, prompt=one) for one in each])

    def stream_chat(
        self,
        messages: Conversation,
        sampling: Sampling | None = None,
        **options: Unpack[ChatChoices],
    ) -> Stream:
        prepared = self._service.prepare(from_keywords(sampling, options, messages=messages))
        return self._service.stream(prepared)

    def stream_generate(
        self, prompt: Prompt, sampling: Sampling | None = None, **options: Unpack[GenerateChoices]
    ) -> Stream:
        prepared = self._service.prepare(from_keywords(sampling, options, prompt=prompt))
        return self._service.stream(prepared)

    def embed(
        self,
        texts: str | Iterable[Prompt],  # each a string, or token ids
        task: str | None = None,  # "query", "document" or another of the model's prompts
        dimensions: int | None = None,  # keeps the first so many
        overflow: str = "error",  # or "truncate"
        *,
        lora: str | bool | None = None,
    ) -> Floats:
        """[texts, width], or for one string, [width]."""
        reader = self._service.reader("embed", lora)
        each = [("the text", texts)] if isinstance(texts, str) else _labelled(texts, "texts")
        with batch_progress(len(each), "Embedding") as on_progress:
            prepared = reader.prepare_texts(_pulsing(each, on_progress), task, dimensions, overflow)
            vectors = reader.run(prepared, on_progress)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        overflow: str = "error",  # or "truncate"
        *,
        lora: str | bool | None = None,
    ) -> Floats:
        """[documents]: raw scores, in the order given. A higher one fits the query better."""
        reader, each = self._service.reader("rerank", lora), _labelled(documents, "documents")
        with batch_progress(len(each), "Reranking") as on_progress:
            prepared = reader.prepare_pairs(query, _pulsing(each, on_progress), overflow)
            return reader.run(prepared, on_progress)[:, 0]

    def score(
        self,
        prompt: Prompt | Sequence[Message],
        answers: Iterable[Prompt],
        **options: Unpack[ScoreOptions],
    ) -> Floats:
        """[answers]: each one's total logprob after text, token ids or a list of messages.

        An answer is text or token ids, and no end token is added to it.
        """
        known = ScoreOptions.__annotations__
        for name in options.keys() - known:
            raise RequestError(f"score takes no {name}, only {', '.join(known)}", name)
        given = as_input(prompt)
        if "messages" in given:
            options.setdefault("thinking", False)
        request = from_keywords(None, options, **given)
        return self._service.score(request, _listed(answers, "answers"))

    def render(self, messages: Conversation, **options: Unpack[ChatChoices]) -> str:
        """The prompt that `chat` would give the model."""
        return self._service.render(from_keywords(None, options, messages=messages)).text

    def logits(self, token_ids: Sequence[int], *, lora: str | bool | None = None) -> Floats:
        """[positions, vocabulary]: row i scores the token that follows token i.

        In a masked language model, it scores token i itself.
        """
        return self._service.logits(token_ids, lora)

    def trace(
        self,
        prompt: Prompt | Sequence[Message],
        sampling: Sampling | None = None,
        *,
        taps: str | Iterable[str] | None = None,  # patterns, such as "*.attention.weights"
        layers: int | Iterable[int] | None = None,
        positions: Positions | None = None,
        memory_limit: int = MEMORY_LIMIT,  # bytes
        **options: Unpack[TraceOptions],
    ) -> Trace:
        """Records the pass over text, token ids or a list of messages.

        With `max_tokens`, it goes on through an answer of at most that many.
        """
        request = from_keywords(sampling, options, **as_input(prompt))
        selection = Selection(taps, layers, positions, memory_limit)
        return run_trace(self._service, self._service.prepare(request, to_trace=True), selection)

    def logit_lens(self, trace: Trace, position: int | None = None) -> Floats:
        """[layers, vocabulary]: the logits if the model stopped after each layer.

        The position is by default the trace's last.
        """
        return self._service.readout.lens(trace, position)

    def contributions(
        self,
        trace: Trace,
        token_id: int | str,
        position: int | None = None,
        *,
        versus: int | str | None = None,
        heads: bool = False,
    ) -> dict[str, float]:
        """What the embedding and each sublayer added to the token's logit, by tap.

        With `versus`, it is to the lead over that token. `heads` splits attention among its heads.
        """
        service = self._service
        token = one_token(service, token_id, "token_id")
        rival = None if versus is None else one_token(service, versus, "versus")
        return service.readout.contributions(trace, token, position, rival, heads)

    def sweep(
        self,
        clean: Prompts,
        corrupted: Prompts,
        answer: Tokens | Callable[[Floats], float],
        *,
        versus: Tokens | None = None,
        by: Literal["heads", "positions"] = "heads",
        tap: str | None = None,  # the end of a name: by default "heads", or by positions "residual"
        layers: int | Iterable[int] | None = None,
        positions: Positions | None = None,
        lora: str | bool | None = None,
    ) -> "Sweep":
        """Activation patching: runs `corrupted` once for each layer and head, or position, with
        the value that `clean` has there. Lists of prompts are pairs, whose results are averaged.

        The metric is `answer`'s last logit, less that of `versus`; or a function of the logits.
        """
        from forwardpass.llm.sweeping import sweep

        where: dict[str, Any] = {"by": by, "tap": tap, "layers": layers, "positions": positions}
        return sweep(self._service, clean, corrupted, answer, versus, lora=lora, **where)

    def close(self) -> None:
        """Frees the model. Requests that are still running get an error."""
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        import asyncio

        await asyncio.to_thread(self.close)  # it waits for the step that is running

    def __repr__(self) -> str:
        return f"<LLM {self.name}, context {self.context}>"

    async def _in_background(self, request: Request) -> list[Completion]:
        import asyncio

        with abandoning():
            prepared = await asyncio.to_thread(self._service.prepare, request)
        return await asyncio.wrap_future(self._service.complete(prepared))

    def _batch(self, requests: list[Request]) -> list[Completion]:
        """All are checked before any runs. Pictures take room, so many of them run in waves."""
        first: list[Prepared] = []
        waves, room = [0], _WAVE_BYTES  # where each starts
        for index, request in enumerate(requests):
            try:
                prepared = self._service.prepare(request)
            except RequestError as error:
                if len(requests) == 1:
                    raise
                raise type(error)(f"at index {index} of the batch: {error}", error.field) from None
            if room < 0:
                waves, room = [*waves, index], _WAVE_BYTES
            room -= sum(placed.view.pixels.nbytes for placed in prepared.views)
            first += [prepared] if len(waves) == 1 else []
        completions: list[Completion] = []
        with batch_progress(len(requests)) as show:
            for start, stop in pairwise([*waves, len(requests)]):
                wave = [*map(self._service.prepare, requests[start:stop])] if start else first
                on_progress = partial(_show_after, show, start) if show else None
                completions += self._service.complete_all(wave, on_progress)
                wave.clear()
        return completions


def _show_after(show: Callable[[int], None], earlier: int, ended: int) -> None:
    show(earlier + ended)


def _labelled(items: Iterable[Any], field: str) -> list[tuple[str, Any]]:
    return [(f"{field}[{index}]", item) for index, item in enumerate(_listed(items, field))]


def _pulsing(items: Iterable[Any], on_progress: Callable[[int], None] | None) -> Iterator[Any]:
    """Lets the bar appear while a long list is still being tokenized."""
    for item in items:
        if on_progress:
            on_progress(0)
        yield item


def _listed(items: Iterable[Any], field: str) -> Iterable[Any]:
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise RequestError(f"{field} must be a list, not {items!r:.60}", field)
    return items
