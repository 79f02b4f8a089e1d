"""Reads text as editors and spreadsheets save it: UTF-8 or UTF-16, with or without a BOM."""

import codecs

from forwardpass.errors import RequestError

# UTF-32's little-endian mark starts like UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(start: bytes) -> str:
    """The encoding of the file that starts with these bytes. Code pages are never guessed."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of every ASCII character.
    even, odd = start[:256:2].count(0), start[1:256:2].count(0)
    if abs(even - odd) > len(start[:256]) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def decode_text(data: bytes, source: str) -> str:
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"{source} is not {error.encoding} text (line {line}): save it as UTF-8"
        raise RequestError(message) from None
