"""What `forwardpass run` does with a masked language model."""

import click
import numpy as np

from forwardpass.cli import terminal
from forwardpass.cli.options import Keywords, typed_options
from forwardpass.inspection.drift import log_softmax
from forwardpass.llm.request import Request
from forwardpass.llm.service import Service
from forwardpass.llm.traced_request import spell
from forwardpass.llm.viewing import best

_WORDS = 5
_HARMLESS = ("words", "raw", "as_json", "logprobs")


def text_of(request: Request, settings: Keywords, allowed: tuple[str, ...]) -> str:
    """An encoder has no chat template and draws nothing, so the options for those are refused."""
    for option in typed_options():
        if option.name not in (*settings, *allowed):
            raise click.UsageError(f"{option.opts[-1]} is for a model that generates; leave it out")
    return str(request.prompt or request.messages[-1]["content"])  # type: ignore[index]


def fill_masks(service: Service, request: Request, settings: Keywords, as_json: bool) -> None:
    """Shows the text with each mask's best word, and then each mask's best few."""
    text, reader = text_of(request, settings, _HARMLESS).strip(), service.reader("fill")
    masks = []
    for logits in reader.mask_logits(reader.framed(text)):
        logits = logits[: service.known_tokens]
        ids = best(logits, request.sampling.logprobs or _WORDS)
        chances = np.exp(log_softmax(logits))
        words = zip(ids, spell(service, ids), strict=True)
        masks.append(
            [{"id": i, "text": word, "probability": float(chances[i])} for i, word in words]
        )

    assert service.vocabulary.mask
    filled, *rest = text.split(service.vocabulary.mask.text)
    for (word, *_), after in zip(masks, rest, strict=False):
        # A word brings its own space, and a word's ending none.
        filled += str(word["text"]).lstrip() if filled[-1:].isspace() else str(word["text"])
        filled += after
    if as_json:
        terminal.write_json({"text": filled.lstrip(), "masks": masks})
        return
    terminal.write(f"{filled.lstrip()}\n")
    for number, mask in enumerate(masks, 1):
        terminal.write(f"\nMask {number}\n" if len(masks) > 1 else "\n")
        rows = [[str(word["text"]).strip(), f"{word['probability']:.1%}"] for word in mask]
        terminal.write_table(rows, "<>")
