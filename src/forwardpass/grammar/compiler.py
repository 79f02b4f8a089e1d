"""From a request's constraint and tools to a matcher over the model's tokens."""

from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from forwardpass.grammar.bounded import run_bounded
from forwardpass.grammar.deep_stack import (
    MAX_GRAMMAR,
    MAX_TOOLS_GRAMMAR,
    check_length,
    on_deep_stack,
)
from forwardpass.grammar.labels import MOST_LABELS, Labels
from forwardpass.grammar.matcher import Matcher
from forwardpass.grammar.rehearsal import rehearse
from forwardpass.grammar.reply import reply_grammar
from forwardpass.grammar.sources import grammar_for, plain_schema
from forwardpass.recent import Recent
from forwardpass.sampling.settings import Sampling, constraint_of
from forwardpass.text.reply.offer import Offer
from forwardpass.text.reply.reader import ReplyFormat
from forwardpass.text.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from forwardpass.grammar.checker import Checker

# llguidance doesn't tell a matcher's size, so its grammar's length stands for that.
_KEPT_CHARACTERS = 16 * MAX_GRAMMAR

# The CPU seconds that a stranger's request may take.
_TO_TRANSLATE = 0.6  # GBNF, or a schema
_FOR_TOOLS = 2.0  # to write their grammar, and again to compile it; 128 of 16 parameters take 0.5
_TO_COMPILE = 0.6  # a choice of 20,000 strings takes under 0.1


class GrammarCompiler:
    """Making one takes a pass over the vocabulary. Any thread may use it."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        """`size` counts the tokens that both the model and the tokenizer have."""
        self._spelling = spelling = _Spelling(vocabulary, size)
        self._added = vocabulary.added
        self._spaced = vocabulary.space_prefix.applies(first=True)
        self._tokenizer = LLTokenizer(TokenizerWrapper(spelling), eos_token=spelling.end_tokens)
        self._special = tuple((id, spelling.tokens[id]) for id in spelling.special_token_ids)
        self._kept = Recent[tuple[str, str, bool], Matcher](_KEPT_CHARACTERS)

    def compile(
        self, sampling: Sampling, format: ReplyFormat | None, untrusted: bool = False
    ) -> Matcher:
        """The matcher before any token. Copy it for each answer.

        `sampling` has a constraint, or `format`, which is a chat's, is `constrained`. Whatever can
        be slow in an `untrusted` request runs in a worker process first, under limits.
        """
        answer = None
        if field := constraint_of(sampling):
            value = getattr(sampling, field)
            value = plain_schema(value) if field == "json_schema" else value
            if untrusted and field in ("grammar", "json_schema"):
                answer = run_bounded(field, grammar_for, field, value, seconds=_TO_TRANSLATE)
            else:
                answer = grammar_for(field, value)
            alone = self._compiled(answer, field, untrusted)  # so that an error names this field
        if format is None:
            return alone
        parts = self._added, format, answer
        if untrusted and format.offer.tools:
            whole = run_bounded("tools", reply_grammar, *parts, seconds=_FOR_TOOLS)
        else:
            whole = reply_grammar(*parts)
        return self._compiled(
            whole, "tools" if format.offer.tools or not field else field, untrusted
        )

    def checker(self, sampling: Sampling, format: ReplyFormat | None) -> "Checker | None":
        """For what `compile` has taken, if a schema is part of it."""
        offer = format.offer if format else Offer()
        if sampling.json_schema is None and not offer.tools:
            return None
        from forwardpass.grammar.checker import Checker  # jsonschema is slow to import

        return Checker(sampling.json_schema, offer)

    def labels(self, sampling: Sampling, format: ReplyFormat | None) -> Labels | None:
        """None where `choices` are picked token by token."""
        texts = list(dict.fromkeys(sampling.choices or ()))
        most = min(MOST_LABELS, self._tokenizer.vocab_size - 1)  # they must fit in a row of logits
        if 1 < len(texts) <= most and all(texts):
            opens_turn = format is not None and format.start != "continued" and not format.style
            return Labels(texts, self._spelling, self._spelling.tokens, opens_turn and self._spaced)
        return None

    def _compiled(self, grammar: str, field: str, untrusted: bool) -> Matcher:
        if (matcher := self._kept.get(key := (grammar, field, untrusted))) is None:
            matcher = self._compile(*key)
            self._kept.put(key, matcher, max(len(grammar), MAX_GRAMMAR))  # a short one may be large
        return matcher

    def _compile(self, grammar: str, field: str, untrusted: bool) -> Matcher:
        check_length(grammar, field, MAX_TOOLS_GRAMMAR if field == "tools" else MAX_GRAMMAR)
        if untrusted:  # a matcher can't leave its process, so this only proves it quick to make
            size = self._tokenizer.vocab_size
            seconds = _FOR_TOOLS if field == "tools" else _TO_COMPILE
            run_bounded(field, rehearse, grammar, size, self._special, seconds=seconds)
        return on_deep_stack(len(grammar), field, lambda: self._matcher(grammar, field))

    def _matcher(self, grammar: str, field: str) -> Matcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = Matcher(LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits), field)
        matcher.copy().allowed()  # a grammar that matches nothing fails only here
        return matcher


class _Spelling:
    """A vocabulary in the shape that llguidance reads."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self.tokens = [vocabulary.token_bytes(token) for token in range(size)]
        self.end_tokens = sorted(token for token in vocabulary.end_tokens if token < size)
        if not self.end_tokens:  # llguidance needs one; beyond `size`, it is never picked
            self.tokens.append(b"<end>")
            self.end_tokens = [size]
        self.eos_token_id, self.bos_token_id = self.end_tokens[0], None
        special = vocabulary.control.union(self.end_tokens)
        self.special_token_ids = sorted(token for token in special if token < len(self.tokens))
        self._by_byte = {
            piece[0]: token
            for token, piece in enumerate(self.tokens)
            if len(piece) == 1 and token not in special
        }

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`, even if the tokenizer would normalize it."""
        tokens = self._vocabulary.encode_fragment(text.decode(errors="replace"))
        if b"".join(self.tokens[token] for token in tokens if token < len(self.tokens)) == text:
            return tokens
        return [self._by_byte[byte] for byte in text if byte in self._by_byte]
