"""From the blocks of a message, in any protocol, to its `content` in the library's format."""

from collections.abc import Iterable
from itertools import groupby

from forwardpass.server.errors import Json

Piece = str | Json  # a text, or a picture's part


def picture(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def base64_picture(data: str) -> Json:
    """Some clients send a data URL in its place."""
    return picture(data if data.startswith("data:") else f"data:;base64,{data}")


def content_of(pieces: Iterable[Piece]) -> str | list[Json]:
    """Texts that follow one another become paragraphs."""
    parts: list[Json] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        if is_text:
            parts.append({"type": "text", "text": "\n\n".join(map(str, run))})
        else:
            parts += [piece for piece in run if isinstance(piece, dict)]
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return parts
