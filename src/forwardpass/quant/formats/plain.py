"""The types whose codes are bit fields of the file. Numbers are byte offsets in a block."""

from collections.abc import Sequence

from forwardpass.jit.values import Value, select
from forwardpass.quant.formats.description import (
    EACH_BYTE,
    Block,
    Format,
    StoredBlock,
    split_bytes,
    spread_bits,
)

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # E2M1, doubled
_SIGN = 0x8000  # K types subtract their offset


def _join(low: Sequence[Value], high: Sequence[Value], shift: int) -> list[Value]:
    return [a | (b << shift) for a, b in zip(low, high, strict=True)]


def _nibbles(stored: StoredBlock, offset: int) -> list[Value]:
    return stored.fields(offset, 16, bits=4, sweep=16)


def _five_bits(stored: StoredBlock, offset: int) -> list[Value]:
    fifth = [spread_bits(stored.word(offset) >> shift) for shift in range(0, 32, 4)]
    return _join(_nibbles(stored, offset + 4), fifth, 4)


def _q4_0(stored: StoredBlock) -> list[Block]:
    return [Block(_nibbles(stored, 2), stored.short(0))]


def _q4_1(stored: StoredBlock) -> list[Block]:
    return [Block(_nibbles(stored, 4), stored.short(0), offset=stored.short(2))]


def _q5_0(stored: StoredBlock) -> list[Block]:
    return [Block(_five_bits(stored, 2), stored.short(0))]


def _q5_1(stored: StoredBlock) -> list[Block]:
    return [Block(_five_bits(stored, 4), stored.short(0), offset=stored.short(2))]


def _q8_0(stored: StoredBlock) -> list[Block]:
    codes = [stored.word(offset) ^ (128 * EACH_BYTE) for offset in range(2, 34, 4)]
    return [Block(codes, stored.short(0))]


def _q2_k(stored: StoredBlock) -> list[Block]:
    both = split_bytes(stored.fields(0, 16, bits=4, sweep=16))
    codes = stored.fields(16, 64, bits=2, sweep=32)
    return [Block(codes, stored.short(80), both[:16], stored.short(82) ^ _SIGN, both[16:])]


def _q3_k(stored: StoredBlock) -> list[Block]:
    codes = _join(stored.fields(32, 64, bits=2, sweep=32), stored.fields(0, 32, 1, 32), 2)
    multipliers = _join(stored.fields(96, 8, bits=4, sweep=8), stored.fields(104, 4, 2, 4), 4)
    return [Block(codes, stored.short(108), [m - 32 for m in split_bytes(multipliers)])]


def _with_six_bit_multipliers(stored: StoredBlock, codes: list[Value]) -> list[Block]:
    """Q4_K and Q5_K: runs 0 to 3 have a byte each, whose spare bits top up runs 4 to 7."""

    def multipliers(first: Value, nibbles: Value) -> list[Value]:
        return split_bytes([first & (63 * EACH_BYTE), nibbles | ((first >> 2) & (48 * EACH_BYTE))])

    low, high = stored.fields(12, 4, bits=4, sweep=4)
    for_scale, for_offset = multipliers(stored.word(4), low), multipliers(stored.word(8), high)
    return [Block(codes, stored.short(0), for_scale, stored.short(2) ^ _SIGN, for_offset)]


def _q4_k(stored: StoredBlock) -> list[Block]:
    return _with_six_bit_multipliers(stored, stored.fields(16, 128, bits=4, sweep=32))


def _q5_k(stored: StoredBlock) -> list[Block]:
    codes = _join(stored.fields(48, 128, bits=4, sweep=32), stored.fields(16, 32, 1, 32), 4)
    return _with_six_bit_multipliers(stored, codes)


def _q6_k(stored: StoredBlock) -> list[Block]:
    codes = _join(stored.fields(0, 128, bits=4, sweep=64), stored.fields(128, 64, 2, 32), 4)
    return [Block(codes, stored.short(208), split_bytes(stored.fields(192, 16, 8, 16)))]


def _iq4_xs(stored: StoredBlock) -> list[Block]:
    low, high = stored.word(4), stored.short(2)
    multipliers = [((low >> 4 * run & 15) | (high >> 2 * run & 3) << 4) - 32 for run in range(8)]
    return [Block(stored.fields(8, 128, bits=4, sweep=16), stored.short(0), multipliers)]


def _mxfp4(stored: StoredBlock) -> list[Block]:
    return [Block(_nibbles(stored, 1), stored.byte(0))]


def _nvfp4(stored: StoredBlock) -> list[Block]:
    """An E4M3 scale, shifted into a half's place, is 256 times too small. 0x7F stands for 0."""
    return [
        Block(stored.fields(4 + 8 * i, 8, bits=4, sweep=8), select(s == 0x7F, 0, (s & 0x7F) << 7))
        for i, s in enumerate(split_bytes([stored.word(0)]))
    ]


def _tq1_0(stored: StoredBlock) -> list[Block]:
    """A byte holds up to five ternary digits, as a fraction of 256."""

    def digits(word: Value, place: int) -> Value:
        power = int(3**place)
        even, odd = (((word >> shift & 0xFF00FF) * power & 0xFF00FF) * 3 for shift in (0, 8))
        return (even >> 8 & 0x030003) | (odd & 0x03000300)

    codes = [
        digits(stored.word(offset), place)
        for start, stop, places in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
        for place in range(places)
        for offset in range(start, stop, 4)
    ]
    return [Block(codes, stored.short(52))]


def _tq2_0(stored: StoredBlock) -> list[Block]:
    return [Block(stored.fields(0, 64, bits=2, sweep=32), stored.short(64))]


ALL = (
    Format("Q4_0", _q4_0, bits=4, zero=8),
    Format("Q4_1", _q4_1, bits=4, has_offset=True),
    Format("Q5_0", _q5_0, bits=5, zero=16),
    Format("Q5_1", _q5_1, bits=5, has_offset=True),
    Format("Q8_0", _q8_0, bits=8, zero=128),
    Format("Q2_K", _q2_k, bits=2, block=256, run=16, has_offset=True, small_multipliers=True),
    Format("Q3_K", _q3_k, bits=3, block=256, run=16, zero=4),
    Format("Q4_K", _q4_k, bits=4, block=256, has_offset=True),
    Format("Q5_K", _q5_k, bits=5, block=256, has_offset=True),
    Format("Q6_K", _q6_k, bits=6, block=256, run=16, zero=32),
    Format("IQ4_NL", _q4_0, bits=4, table=_NONLINEAR),
    Format("IQ4_XS", _iq4_xs, bits=4, block=256, table=_NONLINEAR),
    Format("MXFP4", _mxfp4, bits=4, table=_FLOAT4, scale_type="exponent"),
    Format("NVFP4", _nvfp4, bits=4, block=16, run=16, table=_FLOAT4, unit=128.0),
    Format("TQ1_0", _tq1_0, bits=2, block=256, run=256, zero=1),
    Format("TQ2_0", _tq2_0, bits=2, block=256, run=256, zero=1),
)
