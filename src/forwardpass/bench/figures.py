"""A measured quantity, kept with all its samples so that the spread can be shown."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

OURS = "forwardpass"


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    samples: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Row:
    """A figure, and whose it is."""

    figure: Figure
    engine: str = OURS
    setting: str = ""


def tabulate(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Plain data. A peer's row has the `ratio` of our median to its own."""
    ours = {row.figure.name: row.figure.median for row in rows if row.engine == OURS}
    return [
        {
            "name": row.figure.name,
            "engine": row.engine,
            "setting": row.setting,
            "unit": row.figure.unit,
            "median": row.figure.median,
            "samples": list(row.figure.samples),
            "ratio": None if row.engine == OURS else ours[row.figure.name] / row.figure.median,
        }
        for row in rows
    ]
