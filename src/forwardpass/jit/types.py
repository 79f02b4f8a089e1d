"""The element types of the vector language."""

from dataclasses import dataclass
from typing import Any, Literal

from llvmlite import ir


@dataclass(frozen=True)
class Type:
    kind: Literal["int", "uint", "float"]
    bits: int

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def bytes(self) -> int:
        return self.bits // 8

    def llvm(self, lanes: int | None = None) -> Any:
        floats = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}
        element = floats[self.bits]() if self.is_float else ir.IntType(self.bits)
        return element if lanes is None else ir.VectorType(element, lanes)

    def suffix(self, lanes: int | None = None) -> str:
        """As in the names of LLVM's overloaded intrinsics: v8f32."""
        return f"{f'v{lanes}' if lanes else ''}{'f' if self.is_float else 'i'}{self.bits}"


BOOL = Type("uint", 1)
I8, I16, I32, I64 = (Type("int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32 = (Type("uint", bits) for bits in (8, 16, 32))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
