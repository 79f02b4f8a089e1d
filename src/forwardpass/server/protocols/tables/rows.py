"""What a table is made of, and how a body is held against one."""

import functools
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from forwardpass.errors import RequestError

# A key is a field's name, or a kind of object, such as "type=function" or "role=user".
Table = dict[str, "Row"]

UNTYPED = "type="  # the kind of an object that doesn't give its type
_VERSION = re.compile(r"_20[\d_]{6,8}$")  # as in web_search_20250305


@dataclass(frozen=True)
class Row:
    status: Literal["honoured", "harmless", "refused"]
    note: str = ""  # for a refusal, the reason and the remedy
    neutral: tuple[object, ...] = ()  # values that ask for nothing, and count as unset
    inside: Table | None = None  # for the field's object, or for each of its list
    is_logged: bool = False  # that it was left out


def honoured(names: str, inside: Table | None = None, neutral: tuple[object, ...] = ()) -> Table:
    return dict.fromkeys(names.split(), Row("honoured", neutral=neutral, inside=inside))


def harmless(names: str, why: str) -> Table:
    return dict.fromkeys(names.split(), Row("harmless", why))


def refused(names: str, why: str, *neutral: object) -> Table:
    return dict.fromkeys(names.split(), Row("refused", why, neutral))


def not_offered(names: str) -> Table:
    """Tools that the vendor would run, and that agents send whether or not they need them."""
    why = "only the vendor runs it, so it is not offered to the model"
    return dict.fromkeys(names.split(), Row("harmless", why, is_logged=True))


def types(table: Table) -> Table:
    """The same rows, as kinds of object."""
    return {f"type={name}": row for name, row in table.items()}


def kind_of(value: Mapping[str, Any], table: Table) -> str | None:
    """The key in `table` of this kind of object."""
    for tag in ("role", "type"):
        given = value.get(tag, "")
        if isinstance(given, str) and (key := f"{tag}={_VERSION.sub('', given[:99])}") in table:
            return key
    return None


def screened(value: Any, table: Table, path: str = "") -> Any:
    """`value` without what is harmless, or None if all of it is. Raises for what is refused.

    What the table lacks stays, for the body's own model to judge.
    """
    if isinstance(value, list):
        items = ((item, screened(item, table, f"{path}[{n}]")) for n, item in enumerate(value))
        return [kept for item, kept in items if kept is not None or item is None]
    if not isinstance(value, dict):
        return value
    if kind := kind_of(value, table):
        tag, row = kind.partition("=")[0], table[kind]
        if row.status == "refused":
            problem = f"has the unsupported {tag} {value.get(tag)!r}"
            raise RequestError(f"{path} {problem}: {row.note}", path)
        if row.status == "harmless":
            if row.is_logged:
                _log_once(f"A request has a tool of {kind.replace('=', ' ')}: {row.note}.")
            return None
        table = row.inside or table
    return _screened_fields(value, table, path)


def _screened_fields(fields: dict[str, Any], table: Table, path: str) -> dict[str, Any]:
    kept = {}
    for name, value in fields.items():
        if (row := table.get(name)) is None or "=" in name:
            kept[name] = value
        elif row.status != "harmless" and value not in row.neutral:
            where = f"{path}.{name}".removeprefix(".")
            if row.status == "honoured":
                rest = screened(value, row.inside, where) if row.inside else None
                kept[name] = value if rest is None else rest  # only a list's items are left out
            elif value not in (None, "", []):
                raise RequestError(f"{where} is not supported: {row.note}", where)
    return kept


@functools.cache
def _log_once(line: str) -> None:
    logging.getLogger(__name__).info(line)
