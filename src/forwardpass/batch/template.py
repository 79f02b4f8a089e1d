"""Prompts that are made from a row's columns, as in "Translate into {language}: {text}"."""

import json
import re
from collections.abc import Iterable, Sequence

from forwardpass.batch.csv_rows import Header, column_key, find_header
from forwardpass.batch.row import Json, Row
from forwardpass.errors import RequestError

# {name} or {{ name }}. With quotes or a colon inside, braces are JSON or code, and stay text.
_NAME = r"""\s*[^{}\s"':](?:[^{}\n"':]|(?<=\w)'(?=\w)){0,200}"""
_PLACE = re.compile(rf"(\\)?(\{{\{{{_NAME}\}}\}}|\{{{_NAME}\}})")
_MOST_NAMES = 256


def _key(name: str) -> str:
    return column_key(name.strip("{}"))


class Template:
    def __init__(self, text: str) -> None:
        self._text = text.strip()
        places = (found[2] for found in _PLACE.finditer(text) if not found[1])
        self._names = list(dict.fromkeys(map(_key, places)))
        if not 1 <= len(self._names) <= _MOST_NAMES:
            raise RequestError(
                f"the template must name 1 to {_MOST_NAMES} columns in braces, "
                'as in "Translate this: {text}"'
            )

    def find_header(self, lines: Sequence[str]) -> Header:
        """Of the lines that have one of the names, that which has the most."""
        headers = filter(None, (find_header(lines, name) for name in self._names))
        header = min(headers, key=lambda h: (len(self._missing(h.names)), h.line), default=None)
        if problem := self._problem(header.names if header else []):
            raise RequestError(problem)
        assert header
        return header

    def fill(self, record: Row) -> Row:
        """Cells go in as they are: braces in a cell are not filled in turn."""
        line, id, columns = record.line, record.id, record.fields
        cells: Json = {"id": id, "custom_id": id}
        cells |= {_key(name): value for name, value in columns.items()}
        if problem := record.problem or self._problem(columns):
            return Row(line, id, extra=columns, problem=problem)
        texts = {name: _as_text(cells[name]) for name in self._names}
        if not any(texts.values()):
            return Row(line, id, extra=columns, problem="the template's columns are all empty")
        prompt = _PLACE.sub(
            lambda found: found[2] if found[1] else texts[_key(found[2])], self._text
        )
        return Row(line, id, {"prompt": prompt}, columns)

    def _missing(self, columns: Iterable[str]) -> list[str]:
        known = {"id", "custom_id", *map(_key, columns)}
        return [name for name in self._names if name not in known]

    def _problem(self, columns: Iterable[str]) -> str | None:
        keys = [*map(_key, columns)]
        if twice := [name for name in self._names if keys.count(name) > 1]:
            return f"two columns are named {twice[0]!r}: rename one"
        if not (missing := self._missing(columns) if keys else self._names):
            return None
        listed = f" (there are {', '.join(map(repr, columns)):.300})" if keys else ""
        return (
            f"no column is named {missing[0]!r}{listed}: mend the template, "
            "or write \\{ for a brace that is only text"
        )


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return json.dumps(value, ensure_ascii=False)
