"""Every quantized type, described as small integers with scales. See `description.Format`."""

from forwardpass.quant.formats import lattice, plain
from forwardpass.quant.formats.description import Format

__all__ = ["FORMATS", "Format"]

FORMATS: dict[str, Format] = {format.name: format for format in (*plain.ALL, *lattice.ALL)}
