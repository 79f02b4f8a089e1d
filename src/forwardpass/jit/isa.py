"""The instruction sets that kernels are generated for, and the choice among them."""

import ctypes
import functools
import os
import sys
from dataclasses import dataclass, replace
from typing import Literal

import llvmlite.binding as llvm

from forwardpass.errors import EngineError

# How bytes are multiplied and summed:
#   "mixed"   four unsigned × signed products into 32 bits (vpdpbusd)
#   "signed"  four signed × signed products into 32 bits (sdot, or plain arithmetic)
#   "pairs"   two unsigned × signed products into 16 bits, saturating (vpmaddubsw)
ByteDot = Literal["mixed", "signed", "pairs"]


@dataclass(frozen=True)
class Isa:
    name: str
    machine: str | None  # None: any
    features: tuple[str, ...]  # as LLVM names them
    lanes: int  # 32-bit lanes in a vector register
    registers: int
    byte_dot: ByteDot
    # The designs, as LLVM names them, for which this set is the best. Theirs has one pipe that
    # multiplies integers and three that add them, so kernels trade the one for the other.
    adds_faster_on: tuple[str, ...] = ()
    # The same kernels with each special instruction spelled out in plain arithmetic, so that they
    # can be checked on a CPU that lacks it.
    emulated: bool = False

    @property
    def portable(self) -> bool:
        return self.machine is None

    @property
    def has_bf16_dot(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def has_byte_squares(self) -> bool:
        return "i8mm" in self.features

    @property
    def has_tiles(self) -> bool:
        return "amx-int8" in self.features

    def emulate(self) -> "Isa":
        return replace(self, emulated=True)


_HWCAPS = {"dotprod": (16, 1 << 20), "i8mm": (26, 1 << 13)}  # Linux's: which word, and which bit
_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

ISAS = {  # best first
    isa.name: isa
    for isa in (
        Isa("avx512-bf16", "x86_64", (*_AVX512, "avx512bf16"), 16, 32, "mixed"),
        # It has never been run, so it comes after a set that every CPU with it has too.
        Isa("amx", "x86_64", (*_AVX512, "avx512bf16", "amx-tile", "amx-int8"), 16, 32, "mixed"),
        Isa("avx512", "x86_64", _AVX512, 16, 32, "mixed"),
        Isa("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), 8, 16, "mixed"),
        Isa("avx2", "x86_64", _AVX2, 8, 16, "pairs"),
        Isa("avx2-zen2", "x86_64", _AVX2, 8, 16, "pairs", ("znver1", "znver2")),
        Isa("i8mm", "aarch64", ("neon", "dotprod", "i8mm"), 4, 32, "signed"),
        Isa("neon", "aarch64", ("neon", "dotprod"), 4, 32, "signed"),
        Isa("portable", None, (), 4, 16, "signed"),
    )
}


def host_machine() -> str:
    machine = str(llvm.get_process_triple()).split("-")[0]
    return "aarch64" if machine == "arm64" else machine


def host_cpu() -> str:
    """Its design, as LLVM names it: "znver4", "icelake-server"."""
    return str(llvm.get_host_cpu_name())


@functools.cache
def supported_isas() -> tuple[Isa, ...]:
    """Those that this CPU runs, best first."""
    features = _host_features()
    possible = [
        isa
        for isa in ISAS.values()
        if isa.machine in (None, host_machine()) and features.issuperset(isa.features)
    ]
    return tuple(sorted(possible, key=lambda isa: host_cpu() not in isa.adds_faster_on))


def _host_features() -> set[str]:
    if str(llvm.get_process_triple()).startswith("arm64-apple"):
        return {"neon", "dotprod"}  # every Apple chip has them
    if sys.platform == "linux" and host_machine() == "aarch64":  # LLVM overlooks dotprod there
        read = ctypes.CDLL(None).getauxval
        return {"neon", *(name for name, (word, bit) in _HWCAPS.items() if read(word) & bit)}
    try:
        return {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot tell on this system
        return set()


def host_isa() -> Isa:
    """The best one for this CPU, unless FORWARDPASS_ISA names a lower one."""
    supported = supported_isas()
    name = os.environ.get("FORWARDPASS_ISA", "").lower() or supported[0].name
    if ISAS.get(name) not in supported:
        choices = ", ".join(isa.name for isa in supported)
        raise EngineError(f"This CPU cannot run FORWARDPASS_ISA={name!r}; choose from {choices}.")
    return ISAS[name]
