"""A batch's input file. It is read once to check and count it, and again, row by row, to run it."""

import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from forwardpass.batch.csv_rows import (
    DELIMITERS,
    HEADER_WITHIN,
    Header,
    csv_cells,
    csv_records,
    csv_rows,
    find_header,
)
from forwardpass.batch.json_rows import json_objects, json_rows
from forwardpass.batch.row import Json, Row
from forwardpass.batch.template import Template
from forwardpass.errors import RequestError
from forwardpass.textfile import encoding_of

log = logging.getLogger("forwardpass")

_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or zip file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed",
    b"PAR1": "a Parquet file",
}
_ONE_DOCUMENT = re.compile(r"\s*(\[\s*[{\"]|\{[ \t]*\n\s*\")")  # a JSON array, or indented JSON
_MAX_NAMES_SHOWN = 8


class Source:
    def __init__(
        self, path: Path, encoding: str | None = None, template: Template | None = None
    ) -> None:
        self.path, self._template = path, template
        self._state = self._file_state()
        if not path.is_file():
            raise RequestError(f"{path} is not a file; a pipe could not be read again to resume")
        try:
            self._encoding = encoding or self._sniff_encoding()
            self._header = self._sniff_header()
            self.count, self.digest = self._survey()
        except UnicodeError:
            raise RequestError(f"{path} is not {self._encoding} text: save it as UTF-8") from None
        except RequestError as error:
            raise RequestError(f"{path}: {error}") from None

    def rows(self, skip: int = 0) -> Iterator[Row]:
        for row in itertools.islice(self._read(), skip, None):
            self._check_unchanged()
            yield row
        self._check_unchanged()

    def cells(self) -> Iterator[Json]:
        """The rows as the user wrote them, by column."""
        with self._open() as lines:
            if self._header:
                yield from csv_cells(lines, self._header)
            else:
                for row in json_objects(lines):
                    yield ({} if row.id is None else {"id": row.id}) | row.fields
        self._check_unchanged()

    @property
    def delimiter(self) -> str:
        """The one that the user's spreadsheet expects, as far as the file shows."""
        header = self._header
        return header.delimiter if header and header.delimiter in DELIMITERS else ","

    def _read(self) -> Iterator[Row]:
        header, template = self._header, self._template
        with self._open() as lines:
            if template:
                rows = csv_records(lines, header) if header else json_objects(lines)
            else:
                rows = csv_rows(lines, header) if header else json_rows(lines)
            for number, row in enumerate(rows, start=1):
                row = replace(row, id=number) if row.id is None else row
                yield template.fill(row) if template else row

    def _open(self) -> TextIO:
        try:
            return self.path.open(encoding=self._encoding, errors="surrogateescape")
        except LookupError:
            raise RequestError(f"there is no text encoding {self._encoding!r}") from None

    def _sniff_encoding(self) -> str:
        with self.path.open("rb") as file:
            return sniff_encoding(file.read(256))

    def _sniff_header(self) -> Header | None:
        """None for JSON Lines."""
        with self._open() as file:
            lines = list(itertools.islice(file, HEADER_WITHIN))
        refuse_one_document(lines)
        start = list(itertools.takewhile(lambda line: not _is_json(line), lines))
        if self._template and len(start) == len(lines) and any(map(str.strip, lines)):
            header: Header | None = self._template.find_header(start)
        else:
            header = None if self._template else find_header(start)
        if header and any(line.strip() for line in lines[: header.line - 1]):
            log.info(f"{self.path}: the header is on line {header.line}; what is above is skipped")
        is_json = self.path.suffix.lower() in (".jsonl", ".ndjson") or any(map(_is_json, lines))
        if not header and not is_json and any(map(str.strip, lines)):
            raise RequestError(
                "it is neither JSON Lines nor CSV with a column named prompt; "
                "for other columns, give a --template"
            )
        return header

    def _survey(self) -> tuple[int, str]:
        """The digest is of what the rows say, so saving the file in another way keeps it."""
        count, digest = 0, hashlib.sha256()
        unknown: dict[str, None] = {}
        for row in self._read():
            count += 1
            digest.update(json.dumps([row.id, row.fields, row.extra], sort_keys=True).encode())
            if len(unknown) < _MAX_NAMES_SHOWN:
                unknown |= dict.fromkeys(row.extra)
        if not count:
            raise RequestError("it has no rows")
        if unknown and not self._template:
            names = ", ".join(f"{name!r:.40}" for name in list(unknown)[:_MAX_NAMES_SHOWN])
            log.info(f"Not part of a request, so only copied to each result's extra: {names}")
        return count, digest.hexdigest()

    def _file_state(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._file_state() != self._state:
            raise RequestError(f"{self.path} changed while it was being read: run the job again")


def sniff_encoding(start: bytes) -> str:
    for magic, what in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise RequestError(f"it is {what}: save it as CSV or JSON Lines")
    return encoding_of(start)


def refuse_one_document(start: list[str]) -> None:
    if _ONE_DOCUMENT.match("".join(start)):
        raise RequestError("it is one JSON document: write one object a line, as jq -c does")


def _is_json(line: str) -> bool:
    return line.lstrip().startswith("{")
