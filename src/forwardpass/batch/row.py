"""One request of a batch file, read but not yet checked."""

import re
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

# Files are read with "surrogateescape", which turns each byte that it cannot decode into one.
UNDECODED = re.compile("[\udc80-\udcff]")
ENCODING_HINT = "save the file as UTF-8, or name its encoding, as in --encoding cp1252"


@dataclass(frozen=True)
class Row:
    line: int  # where it starts in the file
    id: Any = None  # its own, or else its number among the rows
    fields: Json = field(default_factory=dict)  # the request
    extra: Json = field(default_factory=dict)  # the user's other columns, copied to the result
    problem: str | None = None  # why it could not be read

    @property
    def is_openai(self) -> bool:
        return "body" in self.fields
