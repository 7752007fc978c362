"""How a warp holds values.

A register is a Python int when all lanes agree, and otherwise a contiguous array of 32 unsigned integers of the
register's width. Either way it holds bit patterns. Arrays are never changed in place, so they can be shared.
A predicate is always an int, with one bit for each lane.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Value: TypeAlias = Any  # int or Array; which one is known only when the instruction runs

LANES = 32
ALL = 2**LANES - 1
LANE_IDS = np.arange(LANES, dtype=np.uint32)
UNSIGNED = {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}


class Type(NamedTuple):
    """A PTX type. `element` is the type of each of the `packed` values in it."""

    name: str
    bits: int
    element: str
    packed: int = 1

    @property
    def signed(self) -> bool:
        return self.name[0] == "s"

    @property
    def is_float(self) -> bool:
        return self.name in FLOATS

    @property
    def dtype(self) -> np.dtype:
        """For an integer type its own NumPy type, and for any other the unsigned one of its width."""
        return np.dtype(f"i{self.bits // 8}") if self.signed else UNSIGNED[self.bits]


INTEGERS = {f"{kind}{bits}": Type(f"{kind}{bits}", bits, f"{kind}{bits}") for kind in "bus" for bits in UNSIGNED}
_BYTE_FLOATS = ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "ue8m0")  # Each has a byte to itself.
_FLOAT_BITS = dict.fromkeys(_BYTE_FLOATS, 8) | {"f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "f64": 64}
FLOATS = {name: Type(name, bits, name) for name, bits in _FLOAT_BITS.items()} | {
    f"{name}x2": Type(f"{name}x2", 2 * _FLOAT_BITS[name], name, 2) for name in (*_BYTE_FLOATS, "f16", "bf16", "f32")
}
FLOATS["e2m1x2"] = Type("e2m1x2", 8, "e2m1", 2)
TYPES = INTEGERS | FLOATS | {"pred": Type("pred", LANES, "pred"), "b128": Type("b128", 128, "b128")}
U32, S32, U64, PRED = (TYPES[name] for name in ("u32", "s32", "u64", "pred"))


def spread(value: Value, dtype: np.dtype) -> Array:
    """The low bits of each lane's value, seen as `dtype`."""
    if type(value) is int:
        return _repeated(value, dtype)
    if value.dtype is dtype:
        return value
    if value.itemsize != dtype.itemsize:
        value = value.astype(UNSIGNED[8 * dtype.itemsize])
    return value.view(dtype)


@functools.lru_cache(maxsize=4096)
def _repeated(value: int, dtype: np.dtype) -> Array:
    bits = 8 * dtype.itemsize
    return np.full(LANES, value % 2**bits, UNSIGNED[bits]).view(dtype)


def stack(values: Sequence[Value], dtype: np.dtype) -> Array:
    """Registers of the width of `dtype` as one array, indexed by register and lane."""
    if int in map(type, values):
        values = [spread(value, UNSIGNED[8 * dtype.itemsize]) for value in values]
    return np.concatenate(values).view(dtype).reshape(-1, LANES)


def interleave(arrays: Sequence[Array]) -> Array:
    """The first lane of each array, then the second of each, and so on."""
    result = np.empty(LANES * len(arrays), arrays[0].dtype)
    for k, array in enumerate(arrays):
        result[k :: len(arrays)] = array
    return result


def collapse(lanes: Array) -> Value:
    """An int if all lanes agree, which makes all that follows from it cheaper."""
    data = lanes.tobytes()
    return lanes.item(0) if data == data[: lanes.itemsize] * LANES else lanes


def signed(value: int, bits: int) -> int:
    return value - (value >> (bits - 1) << bits)


@functools.lru_cache(maxsize=4096)
def flags(mask: int) -> Array:
    """A predicate or lane mask as 32 booleans."""
    return (mask >> LANE_IDS & 1).astype(bool)


@functools.lru_cache(maxsize=4096)
def members(mask: int) -> Array:
    """The numbers of the lanes in a mask."""
    return np.flatnonzero(flags(mask))


def mask_of(booleans: Array) -> int:
    return int.from_bytes(np.packbits(booleans, bitorder="little").tobytes(), "little")


def lanes_with(value: Value, wanted: int) -> int:
    """The mask of the lanes in which `value` is `wanted`."""
    return ALL * (value == wanted) if type(value) is int else mask_of(value == wanted)


def select(mask: int, chosen: Value, other: Value, bits: int) -> Value:
    """`chosen` in the lanes of `mask` and `other` in the rest, for a register of `bits`; a predicate has 1."""
    if bits == 1:
        return chosen & mask | other & ~mask
    if mask == ALL or (type(chosen) is type(other) is int and chosen == other):
        return chosen
    if not mask:
        return other
    dtype = UNSIGNED[bits]
    return collapse(np.where(flags(mask), spread(chosen, dtype), spread(other, dtype)))
