"""tcgen05's instruction and matrix descriptors, and the PTX manual's rules for them."""

import functools
from typing import NamedTuple

from cutekit.sim._errors import SimulationError, Unsupported
from cutekit.sim._isa.fragments import SharedMatrix
from cutekit.sim._values import TYPES, Type

_SWIZZLES = {0: (0, "16B"), 1: (128, "32B"), 2: (128, "16B"), 4: (64, "16B"), 6: (32, "16B")}
_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
# What the numbers in an instruction descriptor mean, for each kind.
INPUTS = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "f8f6f4": _NARROW,
    "i8": {0: "u8", 1: "s8"},
    "mxf8f6f4": _NARROW,
    "mxf4": {1: "e2m1x2"},
    "mxf4nvf4": {1: "e2m1x2"},
}
_ACCUMULATORS = {"f16": {0: "f16", 1: "f32"}, "tf32": {1: "f32"}, "f8f6f4": {0: "f16", 1: "f32"}, "i8": {2: "s32"}}
# For each block-scaled kind, the counts of scales that a row may have in one MMA, by the scales' type.
_SCALES: dict[str, dict[str, tuple[int, ...]]] = {
    "mxf8f6f4": {"ue8m0": (1,)},
    "mxf4": {"ue8m0": (2,)},
    "mxf4nvf4": {"ue8m0": (2, 4), "ue4m3": (4,)},
}
_SPARSE, _SATURATES, _NEGATIONS = 1 << 2, 1 << 3, 3 << 13
_RESERVED, _RESERVED_WITH_SCALES = 1 << 6 | 1 << 23 | 1 << 29, 3 | 1 << 3 | 1 << 6 | 7 << 24 | 1 << 31


class Scales(NamedTuple):
    """Each row of A and of B has `per_row` scales, which start at byte `a_byte` or `b_byte` of a cell."""

    format: str
    per_row: int
    a_byte: int
    b_byte: int


class Shape(NamedTuple):
    """What an instruction descriptor says."""

    m: int
    n: int
    a: Type
    b: Type
    d: Type
    a_k_major: bool
    b_k_major: bool
    negates: bool
    saturates: bool
    scales: Scales | None


def _require(holds: object, message: str) -> None:
    if not holds:
        raise SimulationError(message, kind="illegal-mma")


@functools.lru_cache(maxsize=256)
def shape_of(descriptor: int, kind: str, size: int, scales_per_row: int, a_in_tmem: bool) -> Shape:
    """`size` is the count of CTAs. Raises for what the manual does not allow."""
    if descriptor & _SPARSE:
        raise Unsupported(f"The instruction descriptor {descriptor:#x} is sparse, which the simulator does not model.")
    what = f"tcgen05.mma.kind::{kind}"
    reserved = descriptor & (_RESERVED_WITH_SCALES if scales_per_row else _RESERVED | _SATURATES * (kind != "i8"))
    _require(not reserved, f"The instruction descriptor of {what} has bits {reserved:#x} set, which must be 0.")
    a = _type(descriptor >> 7 & 7, INPUTS[kind], what, "A")
    b = _type(descriptor >> 10 & (3 if a.packed > 1 else 7), INPUTS[kind], what, "B")
    d = TYPES["f32"] if scales_per_row else _type(descriptor >> 4 & 3, _ACCUMULATORS[kind], what, "its accumulator")
    negate_a, negate_b, transpose_a, transpose_b = (bool(descriptor >> bit & 1) for bit in range(13, 17))
    _require(d.name != "f16" or "bf16" not in (a.name, b.name), f"{what} cannot add bf16 products in f16. Use f32.")
    _require(not (kind == "i8" and descriptor & _NEGATIONS), f"{what} cannot negate an operand.")
    _require(not (a.packed > 1 and (transpose_a or transpose_b)), f"{what} takes only K-major operands.")
    _require(not (a_in_tmem and transpose_a), f"{what} takes A from tensor memory only if it is K-major.")
    m, n = (descriptor >> 24 & 31) * 16, (descriptor >> 17 & 63) * 8
    _check_extents(m, n, kind, size, transpose_b and b.bits == 8)
    scales = _scales(descriptor, kind, scales_per_row) if scales_per_row else None
    saturates = bool(descriptor & _SATURATES)
    return Shape(m, n, a, b, d, not transpose_a, not transpose_b, negate_a != negate_b, saturates, scales)


def _type(code: int, names: dict[int, str], what: str, role: str) -> Type:
    choices = ", ".join(f"{number} for {name.removesuffix('x2')}" for number, name in names.items())
    _require(code in names, f"{what} has no type {code} for {role}. Its instruction descriptor takes {choices}.")
    return TYPES[names[code]]


def _check_extents(m: int, n: int, kind: str, size: int, transposed_bytes: bool) -> None:
    rows = (128,) if kind in _SCALES and size == 1 else (64 * size, 128 * size)
    if transposed_bytes:
        step, reason = 16 * size, " when an 8-bit B is N-major"
    elif kind == "i8" and (size == 2 or n > 32):
        step, reason = 16 * size, " above 32" * (size == 1)
    else:
        step, reason = 8 * size, ""
    _require(
        m in rows and 0 < n <= 256 and not n % step,
        f"tcgen05.mma.kind::{kind} with cta_group::{size} has no shape {m}x{n}: M is {' or '.join(map(str, rows))}, "
        f"and N is at most 256 and a multiple of {step}{reason}.",
    )


def _scales(descriptor: int, kind: str, per_row: int) -> Scales:
    scales = Scales("ue8m0" if descriptor >> 23 & 1 else "ue4m3", per_row, descriptor >> 29 & 3, descriptor >> 4 & 3)
    depth = 32 if kind == "mxf8f6f4" else 64
    choices = [f"{name} for {depth // count}" for name, counts in _SCALES[kind].items() for count in counts]
    _require(
        per_row in _SCALES[kind].get(scales.format, ()),
        f"tcgen05.mma.kind::{kind} cannot have a {scales.format} scale for {depth // per_row} elements. "
        f"It takes {', or '.join(choices)}.",
    )
    _require(
        not (scales.a_byte % per_row or scales.b_byte % per_row),
        f"The scale factor IDs of tcgen05.mma are {scales.a_byte} and {scales.b_byte}; with {per_row} scales a row "
        f"they must be multiples of {per_row}.",
    )
    return scales


def operand(descriptor: int, kind: Type, k_major: bool, rows: int) -> SharedMatrix:
    _require(
        descriptor >> 46 & 7 == 1 and descriptor >> 61 in _SWIZZLES,
        f"{descriptor:#x} is no tcgen05 descriptor: bits 46 to 48 must hold 1, and the top three a swizzle.",
    )
    if descriptor >> 49 & 15:
        raise Unsupported("The simulator does not model the base offset or absolute stride of a matrix descriptor.")
    swizzle = _SWIZZLES[descriptor >> 61]
    _require(
        k_major or (swizzle[1] == "32B") == (kind.bits == 32),
        f"An MN-major operand of {kind.name} {'needs' if kind.bits == 32 else 'cannot have'} the 128-byte swizzle of "
        "32-byte atoms.",
    )
    return SharedMatrix(descriptor, swizzle, kind, k_major, rows)
