"""Rows from a CSV file, as spreadsheets of any country save it."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from forwardpass.batch.row import ENCODING_HINT, UNDECODED, Json, Row
from forwardpass.errors import RequestError

HEADER_WITHIN = 50  # lines
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # with a single column, commas and semicolons are only text
MAX_CELL = 2**31 - 1


@dataclass(frozen=True)
class Header:
    line: int
    last_line: int  # a name may have line breaks in it
    delimiter: str
    spaced: bool  # typed by hand, with a space after each delimiter
    names: list[str]


def column_key(name: str) -> str:
    """Names that differ only in letter case and white space are the same."""
    return " ".join(name.lower().split())


def find_header(lines: Iterable[str], column: str = "prompt") -> Header | None:
    """The first row with a cell that names `column`. Titles may come before it."""
    start = [text[:100_000] for text in itertools.islice(lines, HEADER_WITHIN)]
    for line, text in enumerate(start, start=1):
        for delimiter in NO_DELIMITER + DELIMITERS:
            cells, height = _first_row(start[line - 1 :], delimiter)
            if column_key(column) in map(column_key, cells):
                names = [cell.strip() for cell in cells]
                while names and not names[-1]:
                    names.pop()
                return Header(line, line + height - 1, delimiter, f"{delimiter} " in text, names)
    return None


def _first_row(lines: Sequence[str], delimiter: str) -> tuple[list[str], int]:
    """Its cells, and how many lines it takes: only one, if a quote is out of place."""
    with suppress(csv.Error):
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        return next(reader, []), reader.line_num
    return next(csv.reader(lines[:1], delimiter=delimiter, skipinitialspace=True), []), 1


def csv_rows(lines: Iterable[str], header: Header) -> Iterator[Row]:
    return (row if row.problem else _request(row) for row in csv_records(lines, header))


def csv_records(lines: Iterable[str], header: Header) -> Iterator[Row]:
    """Their `fields` are the cells, but for the id."""
    names = _column_names(header)
    csv.field_size_limit(MAX_CELL)
    reader = csv.reader(
        itertools.islice(all_text(lines), header.last_line, None),
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        strict=True,
    )
    while True:
        line = header.last_line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            problem = (
                'a quote is out of place: put the cell in quotes, and write each " in it as ""'
            )
            if header.last_line + reader.line_num > line:  # no telling where the next row starts
                raise RequestError(f"from line {line} on, {problem}") from None
            yield Row(line, problem=problem)
        else:
            if any(map(str.strip, cells)):
                yield _row(line, names, cells)


def csv_cells(lines: Iterable[str], header: Header) -> Iterator[Json]:
    """Each row's cells, under the header's own spelling and in its order."""
    names = _column_names(header)
    for row in csv_records(lines, header):
        cells = {"id": row.id, "custom_id": row.id} | row.fields
        yield {
            shown or name: cells.get(name) for shown, name in zip(header.names, names, strict=True)
        }


def all_text(lines: Iterable[str]) -> Iterator[str]:
    """Outside JSON, one undecodable byte means a code page: every row is in doubt."""
    for line, text in enumerate(lines, start=1):
        if UNDECODED.search(text):
            raise RequestError(f"line {line} has bytes that are not text: {ENCODING_HINT}")
        yield text


def _column_names(header: Header) -> list[str]:
    names = []
    for number, name in enumerate(header.names, start=1):
        own = name.lower() in ("prompt", "system", "id", "custom_id")
        names.append(name.lower() if own else name or f"column {number}")
        if names.count(names[-1]) > 1:
            raise RequestError(f"line {header.line} has two columns named {name!r}: rename one")
    return names


def _row(line: int, names: list[str], cells: list[str]) -> Row:
    values = dict(zip(names, cells, strict=False))
    id = values.pop("custom_id" if "custom_id" in values else "id", "").strip() or None
    if any(map(str.strip, cells[len(names) :])):
        problem = f"{len(cells)} cells for {len(names)} columns: put text with delimiters in quotes"
        return Row(line, id, problem=problem)
    return Row(line, id, values)


def _request(record: Row) -> Row:
    line, id, values = record.line, record.id, dict(record.fields)
    texts = {name: values.pop(name, "").strip() for name in ("prompt", "system")}
    if not texts["prompt"]:
        return Row(line, id, extra=values, problem="the prompt is empty")
    return Row(line, id, {name: text for name, text in texts.items() if text}, values)
