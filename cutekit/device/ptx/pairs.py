"""Two neighbouring elements in registers, which is what a lane holds of an 8×8 block of any type.

Types of up to 16 bits share one Int32, the first in the low bits. Wider types and bool take a register each.
"""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Float64, Int16, Int32, Int64, Uint16

from cutekit.device.ptx._memory import INTEGER_BYTES, PTX_TYPES, TYPE_BYTES
from cutekit.device.ptx._trace import Value, ptx

Pair = Sequence[Value]

_HALVES = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"


def register_kind(dtype: str) -> type:
    """The type of the registers that hold `dtype`."""
    return {"float32": Float32, "float64": Float64, "int64": Int64, "bool": Boolean}.get(dtype, Int32)


def pair_registers(dtype: str) -> int:
    """How many of them hold a pair."""
    return 1 if TYPE_BYTES[dtype] <= 2 and dtype != "bool" else 2


def as_value(x: Value, dtype: str) -> Value:
    """A number as the type in which elements of `dtype` are computed with. A float loses its fraction to an integer."""
    kind = register_kind(dtype) if pair_registers(dtype) == 2 or dtype in INTEGER_BYTES else Float32
    if type(x) is kind:
        return x
    if kind is Boolean:
        return ~Boolean(x == 0)
    return kind(Int32(x) if isinstance(x, Boolean) else x)


def encode(values: Sequence[Value], dtype: str) -> Pair:
    """Two numbers rounded to `dtype`. FP8 saturates."""
    singles = [as_value(value, dtype) for value in values]
    if pair_registers(dtype) == 2:
        return singles
    if dtype in INTEGER_BYTES:
        return join([value & (1 << 8 * TYPE_BYTES[dtype]) - 1 for value in singles], dtype)
    name = PTX_TYPES[dtype]
    if TYPE_BYTES[dtype] == 2:
        return ptx(f"cvt.rn.{name}x2.f32 $0, $2, $1;", *singles, returns=[Int32])
    return [Int32(ptx(f"cvt.rn.satfinite.{name}x2.f32 $0, $2, $1;", *singles, returns=[Uint16])[0])]


def decode(pair: Pair, dtype: str) -> list[Value]:
    """The two numbers, of the type that `as_value` gives."""
    if pair_registers(dtype) == 2:
        return list(pair)
    if dtype in INTEGER_BYTES:
        spare = 32 - 8 * TYPE_BYTES[dtype]
        return [x & 255 if dtype == "uint8" else x << spare >> spare for x in split(pair, dtype)]
    if dtype == "bfloat16":
        return [ptx(text, *pair, returns=[Float32])[0] for text in ("shl.b32 $0, $1, 16;", "and.b32 $0, $1, -65536;")]
    if TYPE_BYTES[dtype] == 1:
        pair = ptx(f"cvt.rn.f16x2.{PTX_TYPES[dtype]}x2 $0, $1;", Int16(pair[0]), returns=[Int32])
    return ptx(_HALVES, *pair, returns=[Float32] * 2)


def permute(low: Value, high: Value, selector: int, kind: type = Int32) -> Value:
    """Four of two words' eight bytes, one for each hexadecimal digit of `selector`."""
    return ptx(f"prmt.b32 $0, $1, $2, {selector:#x};", low, high, returns=[kind])[0]


def join(elements: Sequence[Value], dtype: str) -> Pair:
    """The pair of two elements that were loaded one by one."""
    return elements if pair_registers(dtype) == 2 else [elements[0] | elements[1] << 8 * TYPE_BYTES[dtype]]


def split(pair: Pair, dtype: str) -> Sequence[Value]:
    """A register for each element, which is in its low bits."""
    return pair if pair_registers(dtype) == 2 else [pair[0], pair[0] >> 8 * TYPE_BYTES[dtype]]


def transpose(pair: Pair, dtype: str) -> Pair:
    """A lane's pair of the transposed block. The hardware moves 16-bit elements, so wider ones go half by half."""
    size, kind = TYPE_BYTES[dtype], register_kind(dtype)
    if dtype == "bool":
        return encode(decode(transpose(encode(pair, "int16"), "int16"), "int16"), dtype)
    if size == 1:
        return [permute(transpose([permute(pair[0], 0, 0x4140)], "int16")[0], 0, 0x4420)]
    if size == 2:
        return ptx("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", *pair, returns=[Int32])
    if size == 4:
        halves = [transpose([permute(pair[0], pair[1], selector)], "int16")[0] for selector in (0x5410, 0x7632)]
        return [permute(halves[0], halves[1], selector, kind) for selector in (0x5410, 0x7632)]
    words = [ptx("mov.b64 {$0, $1}, $2;", value, returns=[Float32] * 2) for value in pair]
    moved = [transpose(half, "float32") for half in zip(*words, strict=True)]
    return [ptx("mov.b64 $0, {$1, $2};", *halves, returns=[kind])[0] for halves in zip(*moved, strict=True)]
