"""Fill in the middle: a code model reads the text on both sides of a gap, then writes the gap."""

from collections.abc import Sequence
from typing import NamedTuple

from forwardpass.errors import RequestError
from forwardpass.text.tokenizer.vocabulary import Vocabulary, checked_text

# The markers of the prefix, the suffix and the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4, Phi-4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("[PREFIX]", "[SUFFIX]"),  # Codestral: the suffix comes first, and the prefix runs on
)
_NEW_PROJECT = ("<|repo_name|>", "<repo_name>", "<reponame>", "<|fim_repo|>")
_NEW_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_OTHER_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>")


class OtherFile(NamedTuple):
    """Text from elsewhere in the project, which the model reads first."""

    name: str
    text: str


def _find_markers(vocabulary: Vocabulary) -> Sequence[str] | None:
    return next((texts for texts in _MARKERS if vocabulary.bracketed.keys() >= set(texts)), None)


def can_infill(vocabulary: Vocabulary) -> bool:
    return _find_markers(vocabulary) is not None


class Infill:
    def __init__(self, vocabulary: Vocabulary, model_name: str) -> None:
        self._vocabulary = vocabulary
        ids, markers = vocabulary.bracketed, _find_markers(vocabulary)
        if markers is None:
            raise RequestError(
                f"{model_name} has no tokens for filling in the middle: leave out the suffix, "
                "or use a code model, such as Qwen2.5-Coder",
                "suffix",
            )
        self._prefix, self._suffix, *self._middle = (ids[text] for text in markers)
        self._new_project = [ids[text] for text in _NEW_PROJECT if text in ids][:1]
        self._new_file = [ids[text] for text in _NEW_FILE if text in ids][:1]
        ends = (*markers, *_NEW_PROJECT, *_NEW_FILE, *_OTHER_ENDS)
        self.markers = frozenset(ids[text] for text in ends if text in ids)  # any ends the middle

    def prompt(
        self, prefix: str, suffix: str, files: Sequence[OtherFile], context: int | None
    ) -> list[int]:
        vocabulary = self._vocabulary
        texts = [checked_text(prefix, "prompt"), checked_text(suffix, "suffix")]
        vocabulary.check_length("".join([*texts, *map("".join, files)]), context)
        # With SentencePiece, the prefix starts a text, and the suffix goes on in the middle of one.
        before = [self._prefix, *self._quoted(prefix and vocabulary.space_prefix.add(prefix, True))]
        after = [self._suffix, *self._quoted(suffix)]
        gap = before + after + self._middle if self._middle else after + before
        return vocabulary.with_bos(self._project(files) + gap)

    def _project(self, files: Sequence[OtherFile]) -> list[int]:
        """The placeholders are llama.cpp's, so that its editor plugins get the same prompt."""
        if not files:
            return []
        ids = self._new_project + self._quoted("myproject\n") if self._new_project else []
        for name, text in files:
            heading = f"{name}\n" if self._new_file else "\n\n--- snippet ---\n\n"
            ids += self._new_file + self._quoted(heading) + self._quoted(text)
        return ids + self._new_file + self._quoted("filename\n") if self._new_file else ids

    def _quoted(self, text: str) -> list[int]:
        """Code may well mention a marker, and some vocabularies don't count them as control."""
        vocabulary, ids = self._vocabulary, list[int]()
        for id in vocabulary.encode_fragment(text):
            letters = vocabulary.token_bytes(id).decode() if id in self.markers else ""
            ids += [each for letter in letters for each in vocabulary.encode_plain(letter)] or [id]
        return ids
