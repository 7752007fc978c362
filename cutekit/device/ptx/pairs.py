"""Two neighbouring elements in registers, which is what a lane holds of an 8×8 block of any type.

Types of up to 16 bits share one Int32, the first in the low bits. Wider types take a register each.
"""

from collections.abc import Sequence

from cutlass import Float32, Float64, Int16, Int32, Uint16

from cutekit.device.ptx._memory import ELEMENT_BYTES, PTX_TYPES
from cutekit.device.ptx._trace import Value, ptx

Pair = Sequence[Value]

_HALVES = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"


def register_kind(dtype: str) -> type:
    """The type of the registers that hold `dtype`."""
    return {"float32": Float32, "float64": Float64}.get(dtype, Int32)


def pair_registers(dtype: str) -> int:
    """How many of them hold a pair."""
    return 1 if ELEMENT_BYTES[dtype] <= 2 else 2


def encode(values: Sequence[Value], dtype: str) -> Pair:
    """Two numbers rounded to `dtype`. FP8 saturates."""
    if pair_registers(dtype) == 2:
        return [register_kind(dtype)(value) for value in values]
    singles, name = [Float32(value) for value in values], PTX_TYPES[dtype]
    if ELEMENT_BYTES[dtype] == 2:
        return ptx(f"cvt.rn.{name}x2.f32 $0, $2, $1;", *singles, returns=[Int32])
    return [Int32(ptx(f"cvt.rn.satfinite.{name}x2.f32 $0, $2, $1;", *singles, returns=[Uint16])[0])]


def decode(pair: Pair, dtype: str) -> list[Value]:
    """The two numbers, as Float64 if they are, and otherwise as Float32."""
    if pair_registers(dtype) == 2:
        return list(pair)
    if dtype == "bfloat16":
        return [ptx(text, *pair, returns=[Float32])[0] for text in ("shl.b32 $0, $1, 16;", "and.b32 $0, $1, -65536;")]
    if ELEMENT_BYTES[dtype] == 1:
        pair = ptx(f"cvt.rn.f16x2.{PTX_TYPES[dtype]}x2 $0, $1;", Int16(pair[0]), returns=[Int32])
    return ptx(_HALVES, *pair, returns=[Float32] * 2)


def permute(low: Value, high: Value, selector: int, kind: type = Int32) -> Value:
    """Four of two words' eight bytes, one for each hexadecimal digit of `selector`."""
    return ptx(f"prmt.b32 $0, $1, $2, {selector:#x};", low, high, returns=[kind])[0]


def join(elements: Sequence[Value], dtype: str) -> Pair:
    """The pair of two elements that were loaded one by one."""
    return elements if pair_registers(dtype) == 2 else [elements[0] | elements[1] << 8 * ELEMENT_BYTES[dtype]]


def split(pair: Pair, dtype: str) -> Sequence[Value]:
    """A register for each element, which is in its low bits."""
    return pair if pair_registers(dtype) == 2 else [pair[0], pair[0] >> 8 * ELEMENT_BYTES[dtype]]


def transpose(pair: Pair, size: int) -> Pair:
    """A lane's pair of the transposed block. The hardware moves 16-bit elements, so wider ones go half by half."""
    if size == 1:
        return [permute(transpose([permute(pair[0], 0, 0x4140)], 2)[0], 0, 0x4420)]
    if size == 2:
        return ptx("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", *pair, returns=[Int32])
    if size == 4:
        halves = [transpose([permute(pair[0], pair[1], selector)], 2)[0] for selector in (0x5410, 0x7632)]
        return [permute(halves[0], halves[1], selector, Float32) for selector in (0x5410, 0x7632)]
    words = [ptx("mov.b64 {$0, $1}, $2;", value, returns=[Float32] * 2) for value in pair]
    moved = [transpose(half, 4) for half in zip(*words, strict=True)]
    return [ptx("mov.b64 $0, {$1, $2};", *halves, returns=[Float64])[0] for halves in zip(*moved, strict=True)]
