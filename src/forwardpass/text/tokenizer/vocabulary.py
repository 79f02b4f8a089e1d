"""A model's tokens, whichever file they came from: from text to ids, and from ids to bytes."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from forwardpass.errors import ContextError, RequestError
from forwardpass.text.tokenizer.added import GUARD, AddedToken, AddedTokens
from forwardpass.text.tokenizer.frame import Frame
from forwardpass.text.tokenizer.spelling import SPACE, read_byte_level, read_sentencepiece

# Files often name only one of a model's end tokens, so these count wherever they are added tokens.
END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "<｜end▁of▁sentence｜>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<EOT>"),
    *("<|EOT|>", "<|return|>", "<|call|>", "<|tool_response>"),
)
# Cutting a text changes only its last few tokens. This many is far more than any token has bytes.
_CUT_MARGIN = 1000


@dataclass(frozen=True)
class SpacePrefix:
    """SentencePiece puts a space before a text, so that its first word is like any other."""

    where: Literal["never", "first", "always"] = "never"  # "always": after added tokens too
    doubles: bool = True  # even if the text starts with a space

    def applies(self, first: bool) -> bool:
        return self.where == "always" or (self.where == "first" and first)

    def add(self, text: str, first: bool) -> str:
        wanted = self.applies(first) and (self.doubles or not text.startswith((" ", SPACE)))
        return " " + text if wanted else text


@dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    tokens: Sequence[str]  # by id, as the file spells them; "" for an id that is not used
    byte_level: bool  # spelled as GPT-2 does, else as SentencePiece does
    added: AddedTokens
    encode_plain: Callable[[str], list[int]]  # knows no added tokens, and adds no space
    space_prefix: SpacePrefix
    roles: Mapping[str, int]  # "bos", "eos", "unk", "pad", ... as far as the model has them
    adds_bos: bool  # a prompt starts with BOS
    adds_bos_to_chats: bool  # even if the template prints none
    listed_end_tokens: frozenset[int]
    templates: Mapping[str, str]  # Jinja sources by name: "default", perhaps "tool_use"
    suppressed: frozenset[int] = frozenset()  # never to be generated
    frame: Frame = field(default_factory=Frame)  # only encoders use it

    @property
    def size(self) -> int:
        return len(self.tokens)

    @cached_property
    def control(self) -> frozenset[int]:
        return frozenset(token.id for token in self.added if token.control)

    @cached_property
    def bracketed(self) -> dict[str, int]:
        """The ids of all that may be markers. Code Llama's are not among its added tokens."""
        return {text: id for id, text in enumerate(self.tokens) if text.endswith((">", "]"))}

    @property
    def mask(self) -> AddedToken | None:
        """The token that a masked language model fills in."""
        named = (token for token in self.added if token.id == self.roles.get("mask"))
        usual = self.added.by_text.get("[MASK]") or self.added.by_text.get("<mask>")
        return next(named, usual)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        named = {text: token.id for text in END_TOKENS if (token := self.added.by_text.get(text))}
        if "<|return|>" in named:
            named.pop("<|end|>", None)  # in gpt-oss it ends one message of a reply
        return self.listed_end_tokens.union(named.values())

    def encode(self, text: str, bos: bool = False, context: int | None = None) -> list[int]:
        """`bos` starts the ids with one BOS token, if the model expects it."""
        ids = self.encode_guarded(checked_text(text, "prompt"), context)
        return self.with_bos(ids) if bos else ids

    def check_length(self, text: str, context: int | None) -> None:
        """A text that is far too long for `context` is refused, with only its start tokenized."""
        if context is not None and self._far_exceeds(text, context):
            raise ContextError(
                f"The prompt has {len(text) - text.count(GUARD)} characters, far more than fit in "
                f"the context of {context} tokens; "
                "shorten it, or raise `context` if the model allows.",
                "prompt",
            )

    def encode_guarded(self, text: str, context: int | None = None) -> list[int]:
        self.check_length(text, context)
        ids = []
        for part in self._parts(text):
            ids += [part.id] if isinstance(part, AddedToken) else self._encode_stretch(part)
        return ids

    def encode_fragment(self, text: str, control: bool = False) -> list[int]:
        """Encodes text from the middle of a reply. Without `control`, control tokens stay text."""
        ids = []
        for part in self.added.split(text):
            if isinstance(part, str):
                ids += self.encode_plain(part)
            elif control or not part.control:
                ids.append(part.id)
            else:
                ids += self._encode_quoting(part.text)
        return ids

    def with_bos(self, ids: list[int]) -> list[int]:
        bos = self.roles.get("bos")
        return [bos, *ids] if self.adds_bos and bos is not None and ids[:1] != [bos] else ids

    def decode(self, ids: Iterable[int]) -> str:
        """The inverse of `encode`: control tokens are spelled out, and no added space is left."""
        data = bytearray()
        spaced = self.space_prefix.applies(first=True)
        for id in map(self._checked_id, ids):
            piece = self.token_bytes(id)
            is_added = id in self._added_bytes
            data += piece.removeprefix(b" ") if spaced and not is_added else piece
            spaced = is_added and self.space_prefix.applies(first=False)
        return data.decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        """What the token adds to a text. It may be part of a character."""
        if id in self._added_bytes:
            return self._added_bytes[id]
        return (read_byte_level if self.byte_level else read_sentencepiece)(self.tokens[id])

    @cached_property
    def _added_bytes(self) -> dict[int, bytes]:
        return {
            token.id: token.text.encode()
            if self.byte_level or token.control
            else read_sentencepiece(token.text)
            for token in self.added
        }

    def _parts(self, text: str) -> Iterator[str | AddedToken]:
        for index, part in enumerate(self.added.split(text)):
            yield self.space_prefix.add(part, first=index == 0) if isinstance(part, str) else part

    def _far_exceeds(self, text: str, context: int) -> bool:
        """Counts real tokens: one token may stand for any number of characters, as of spaces."""
        room = context + _CUT_MARGIN
        head = 6 * room  # characters, enough for that many tokens in most texts
        if len(text) <= 2 * head:
            return False
        for part in self._parts(text):
            if isinstance(part, AddedToken):
                room -= 1
            else:
                while (count := len(self._encode_stretch(part[:head]))) <= room and head < len(
                    part
                ):
                    head *= 2
                room -= count
            if room < 0:
                return True
        return False

    def _encode_stretch(self, text: str) -> list[int]:
        if GUARD in text:
            return self._encode_quoting(text.replace(GUARD, ""))
        return self.encode_plain(text)

    def _encode_quoting(self, text: str) -> list[int]:
        """Some vocabularies can reach a quoted control token by merging. That is spelled out."""
        ids = self.encode_plain(text)
        if self.control.isdisjoint(ids):
            return ids
        spelled = []
        for id in ids:
            quoted = id in self.control and self.tokens[id] in text
            spelled += (
                [i for c in self.tokens[id] for i in self.encode_plain(c)] if quoted else [id]
            )
        return spelled

    def _checked_id(self, id: int) -> int:
        try:
            if 0 <= (index := operator.index(id)) < self.size:
                return index
        except TypeError:
            pass
        raise RequestError(f"token id {id} is out of range: ids run from 0 to {self.size - 1}")


def valid_ids(values: Iterable[object], size: int) -> frozenset[int]:
    """Files write null or -1 for a token that the model lacks."""
    return frozenset(id for id in values if isinstance(id, int) and 0 <= id < size)


def checked_text(text: object, field: str) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{field} must be a string, not {type(text).__name__}", field)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{field} is not valid Unicode at character {error.start}; pass it as UTF-8", field
        ) from None
    return text
