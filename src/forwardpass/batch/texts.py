"""The texts that `embed` and `rerank` read: lines, JSON Lines or CSV, from a file or a pipe."""

import io
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from forwardpass.batch.csv_rows import (
    HEADER_WITHIN,
    NO_DELIMITER,
    all_text,
    column_key,
    csv_records,
    find_header,
)
from forwardpass.batch.json_rows import json_objects
from forwardpass.batch.row import ENCODING_HINT, Row
from forwardpass.batch.source import refuse_one_document, sniff_encoding
from forwardpass.errors import RequestError

log = logging.getLogger("forwardpass")

_BY_SUFFIX = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "csv": "csv", "tsv": "csv"}


class Entry(NamedTuple):
    id: Any  # its own, or else its number among the texts
    text: str
    label: str  # where it is, for an error


def read_texts(
    file: IO[bytes], name: str, format: str | None, column: str | None, encoding: str | None
) -> Iterator[Entry]:
    """Empty lines and rows are no texts. It reads the file once, and holds little of it."""
    try:
        lines = _decoded(file, encoding)
        start = list(itertools.islice(lines, HEADER_WITHIN))
        format = format or _format_of(name, start, column)
        if format == "lines" and column:
            raise RequestError("plain lines have no columns: leave out --column")
        column, lines = column or "text", itertools.chain(start, lines)
        rows = _READERS[format](lines, start, column)
        has_warned = False
        for number, row in enumerate(rows, start=1):
            text, label = _text_of(row, column), f"line {row.line} of {name}"
            if not (text.strip() or has_warned):
                log.warning(f"The text is empty on {label}; such rows keep their places")
                has_warned = True
            yield Entry(number if row.id is None else row.id, text, label)
    except UnicodeError:
        raise RequestError(f"{name} has bytes that are not text: {ENCODING_HINT}") from None
    except RequestError as error:
        raise RequestError(f"{name}: {error}") from None


def _decoded(file: IO[bytes], encoding: str | None) -> Iterator[str]:
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    encoding = encoding or sniff_encoding(buffered.peek(256)[:256])
    try:
        return io.TextIOWrapper(buffered, encoding, errors="surrogateescape")
    except LookupError:
        raise RequestError(f"there is no text encoding {encoding!r}") from None


def _format_of(name: str, start: list[str], column: str | None) -> str:
    if format := _BY_SUFFIX.get(name.lower().rpartition(".")[2]):
        return format
    first = next(filter(str.strip, start), "")
    header = find_header([first], "text")
    if re.match(r'\s*\{\s*"', first):
        format = "jsonl"
    elif column or (header and header.delimiter != NO_DELIMITER and not header.spaced):
        format = "csv"
    else:
        return "lines"
    log.info(f"{name} is read as {format.upper()}; for a text on each line, add --format lines")
    return format


def _plain_rows(lines: Iterable[str], start: list[str], column: str) -> Iterator[Row]:
    empty = 0
    for line, text in enumerate(all_text(lines), start=1):
        if text := text.removeprefix("\ufeff").strip():
            yield Row(line, fields={column: text})
        empty += not text
    if empty:
        log.info(f"Empty lines are skipped: {empty:,}")


def _json_rows(lines: Iterable[str], start: list[str], column: str) -> Iterator[Row]:
    refuse_one_document(start)
    return json_objects(lines, column)


def _csv_rows(lines: Iterable[str], start: list[str], column: str) -> Iterator[Row]:
    if not (header := find_header(start, column)):
        raise RequestError(
            f"it has no column named {column!r}: name another with --column, "
            "or for a text on each line, add --format lines"
        )
    if any(map(str.strip, start[: header.line - 1])):
        log.info(f"The header is on line {header.line}; what is above is skipped")
    for row in csv_records(lines, header):
        row.fields.update({name: cell.strip() for name, cell in row.fields.items()})
        yield row


_READERS = {"lines": _plain_rows, "jsonl": _json_rows, "csv": _csv_rows}


def _text_of(row: Row, column: str) -> str:
    if row.problem:
        raise RequestError(f"line {row.line}: {row.problem}")
    alike = (value for key, value in row.fields.items() if column_key(key) == column_key(column))
    text = row.fields.get(column, next(alike, None))
    if not isinstance(text, str):
        raise RequestError(f"line {row.line} has no string named {column!r}: see --column")
    return text
