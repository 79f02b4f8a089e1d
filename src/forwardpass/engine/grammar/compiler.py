"""Compiles grammars against a model's tokens."""

import functools

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from forwardpass.engine.grammar.matcher import Matcher
from forwardpass.text.deep_stack import compile_safely
from forwardpass.text.vocabulary import Vocabulary

_KEPT = 16  # compiled grammars


class GrammarCompiler:
    """Making one takes a pass over the vocabulary. Any thread may use it."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        """`size` counts the tokens that both the model and the tokenizer have."""
        spelling = _Spelling(vocabulary, size)
        self._tokenizer = LLTokenizer(TokenizerWrapper(spelling), eos_token=spelling.end_tokens)
        self.compile = functools.lru_cache(_KEPT)(self._compile)

    def _compile(self, grammar: str, field: str) -> Matcher:
        """The matcher before any token. Copy it for each answer."""
        return compile_safely(grammar, field, lambda: self._matcher(grammar, field))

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
