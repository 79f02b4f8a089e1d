"""`Trace`: the recorded values of one forward pass, and the file that holds them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from forwardpass.arrays import Floats
from forwardpass.errors import ForwardPassError, RequestError
from forwardpass.inspection.positions import whole_numbers
from forwardpass.inspection.taps import no_heads, no_such_tap

FORMAT = "forwardpass.trace"
VERSION, WITH_PICTURES = "1", "2"
_EXTRAS = ("thumbnails", "_head_counts")  # stored apart, where an older release passes them by


class PicturePart(TypedDict):
    """The rows of a whole picture, or of one tile. They run line by line over its `grid`."""

    picture: int  # its number in the conversation, from 0
    start: int  # the position of its first row
    grid: list[int]  # how many rows down, and how many across
    box: list[float]  # left, top, right and bottom, as shares of the upright picture


class NotTraced(RequestError, KeyError):
    __str__ = RequestError.__str__  # KeyError's would quote the message


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Mapping[str, Floats]):
    """Float32 arrays by tap name, in the order of the pass. Row i is that of `positions[i]`.

    Attention weights are [positions, heads, positions attended to]; the rest, [positions, width].
    """

    model: str
    lora: str | None
    token_ids: list[int]  # the prompt, then the answer, whose last token has had no pass
    tokens: list[str]  # the text of each
    prompt_length: int
    positions: list[int]
    _arrays: dict[str, Floats]
    pictures: list[PicturePart] = field(default_factory=list)
    thumbnails: list[str] = field(default_factory=list)  # of the pictures, as data URLs
    _head_counts: dict[str, int] = field(default_factory=dict)  # by tap

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __getitem__(self, tap: str) -> Floats:
        if tap not in self._arrays:
            raise NotTraced(no_such_tap(tap, self, "trace"), "taps")
        return self._arrays[tap]

    def __contains__(self, tap: object) -> bool:
        return tap in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        size = sum(array.nbytes for array in self.values()) / 1e6
        counts = f"{len(self)} taps at {len(self.positions)} positions"
        return f"<Trace of {self.model}: {counts}, {size:,.1f} MB>"

    def at(self, position: int | None = None) -> dict[str, Floats]:
        """Each tap's row for one position, by default the last that was traced."""
        row = row_of(self, position)
        return {tap: array[row] for tap, array in self._arrays.items()}

    def heads(self, tap: str) -> Floats:
        """[positions, heads, head size], of a block's queries, keys, values or heads."""
        array = self[tap]
        if tap not in self._head_counts:
            remedy = "" if self._head_counts else "; if the trace is an old one, trace again"
            raise RequestError(no_heads(tap) + remedy, "tap")
        return array.reshape(len(array), self._head_counts[tap], -1)

    def _repr_html_(self) -> str:
        from forwardpass.inspection.drawing.notebook import trace_html

        return trace_html(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a safetensors file, with a tensor for each tap."""
        from safetensors import SafetensorError
        from safetensors.numpy import save_file

        facts = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "_arrays"}
        extras = {name: facts.pop(name) for name in _EXTRAS}
        metadata = {"format": FORMAT, "version": WITH_PICTURES if self.pictures else VERSION}
        if not self.pictures:
            del facts["pictures"]
        metadata["trace"] = json.dumps({**facts, "taps": list(self)})
        metadata["extras"] = json.dumps(extras)
        try:
            save_file({tap: np.ascontiguousarray(a) for tap, a in self.items()}, path, metadata)
        except (SafetensorError, OSError) as error:
            raise ForwardPassError(f"cannot write {path}: {error}") from None

    @staticmethod
    def load(path: str | PathLike[str]) -> Trace:
        from safetensors import SafetensorError, safe_open

        if not Path(path).is_file():
            raise ForwardPassError(f"{path} is not a file: give one that Trace.save wrote")
        try:
            with safe_open(path, "numpy") as file:
                facts = _read_facts(file.metadata() or {}, path)
                arrays = {tap: file.get_tensor(tap) for tap in facts.pop("taps")}
            return _checked(Trace(**facts, _arrays=arrays))
        except (SafetensorError, OSError, ValueError, TypeError, RecursionError) as error:
            raise ForwardPassError(f"{path} is no readable trace ({error}): save again") from None


def row_of(trace: Trace, position: int | None) -> int:
    if position is None:
        return len(trace.positions) - 1
    (number,) = whole_numbers([position], "position")
    number += trace.prompt_length if number < 0 else 0
    if number not in trace.positions:
        held = f"{trace.positions[0]} to {trace.positions[-1]}"
        message = f"position {position} is not among those traced ({held}): trace it too"
        raise RequestError(message, "position")
    return trace.positions.index(number)


def _read_facts(metadata: Mapping[str, str], path: str | PathLike[str]) -> dict[str, Any]:
    if metadata.get("format") != FORMAT:
        raise ForwardPassError(f"{path} is not a trace: give a file that Trace.save wrote")
    if (version := metadata.get("version")) not in (VERSION, WITH_PICTURES):
        raise ForwardPassError(f"{path} is a trace of version {version!r:.20}: upgrade forwardpass")
    extras = {**json.loads(metadata.get("extras", "{}"))}
    known = {name: extras[name] for name in _EXTRAS if name in extras}
    return {"taps": [], **json.loads(metadata.get("trace", "")), **known}


def _lies_within(part: object, length: int) -> bool:
    match part:
        case {"picture": int(), "start": int(start), "grid": [int(down), int(across)], "box": box}:
            return len(box) == 4 and min(down, across) > 0 and 0 <= start <= length - down * across
    return False


def _checked(trace: Trace) -> Trace:
    length, positions = len(trace.token_ids), trace.positions
    numbers = [*trace.token_ids, *positions, trace.prompt_length]
    if not (
        all(type(number) is int and number >= 0 for number in numbers)
        and max(*positions, trace.prompt_length - 1) < length == len(trace.tokens)
        and isinstance(trace.lora, str | None)
        and len(trace) > 0
        and all(a.dtype == np.float32 and a.ndim > 1 for a in trace.values())
        and all(str(url).startswith("data:image/") for url in trace.thumbnails)
        and isinstance(trace._head_counts, dict)
        and all(
            type(count) is int and count > 0 and trace[tap].shape[1] % count == 0
            for tap, count in trace._head_counts.items()
        )
        and all(_lies_within(part, length) for part in trace.pictures)
        and all(len(array) == len(positions) for array in trace.values())
    ):
        raise ValueError("its parts disagree")
    return trace
