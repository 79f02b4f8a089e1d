"""The tensor types that we read, by their GGUF names and ids.

The `gguf` package has this table too, but importing it takes a tenth of our start-up time.
"""

from typing import NamedTuple

import numpy as np

from forwardpass.arrays import Bytes, Floats


class StoredType(NamedTuple):
    id: int
    block_size: int  # weights
    block_bytes: int


TYPES = {
    "F32": StoredType(0, 1, 4),
    "F16": StoredType(1, 1, 2),
    "BF16": StoredType(30, 1, 2),
    "Q4_0": StoredType(2, 32, 18),
    "Q4_1": StoredType(3, 32, 20),
    "Q5_0": StoredType(6, 32, 22),
    "Q5_1": StoredType(7, 32, 24),
    "Q8_0": StoredType(8, 32, 34),
    "Q2_K": StoredType(10, 256, 84),
    "Q3_K": StoredType(11, 256, 110),
    "Q4_K": StoredType(12, 256, 144),
    "Q5_K": StoredType(13, 256, 176),
    "Q6_K": StoredType(14, 256, 210),
    "IQ1_S": StoredType(19, 256, 50),
    "IQ1_M": StoredType(29, 256, 56),
    "IQ2_XXS": StoredType(16, 256, 66),
    "IQ2_XS": StoredType(17, 256, 74),
    "IQ2_S": StoredType(22, 256, 82),
    "IQ3_XXS": StoredType(18, 256, 98),
    "IQ3_S": StoredType(21, 256, 110),
    "IQ4_NL": StoredType(20, 32, 18),
    "IQ4_XS": StoredType(23, 256, 136),
    "TQ1_0": StoredType(34, 256, 54),
    "TQ2_0": StoredType(35, 256, 66),
    "MXFP4": StoredType(39, 32, 17),
    "NVFP4": StoredType(40, 64, 36),
}
FLOAT_TYPES = ("F32", "F16", "BF16")


def row_bytes(type_name: str, columns: int) -> int:
    stored = TYPES[type_name]
    return columns // stored.block_size * stored.block_bytes


def to_float32(data: Bytes, type_name: str) -> Floats:
    """[..., bytes per row] to [..., columns]."""
    data = np.ascontiguousarray(data)
    if type_name == "F32":
        return data.view(np.float32)
    if type_name == "F16":
        return data.view(np.float16).astype(np.float32)
    if type_name == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    import gguf

    values = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[type_name])
    return np.asarray(values, dtype=np.float32)
