"""The block-scaled formats, in which 16 or 32 neighbours along K share an 8-bit scale: MXFP8, MXFP4 and NVFP4."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from cutekit._architectures import family_of
from cutekit._kernels.quantize.scaling import divide_exactly
from cutekit.device.ptx import Value, architecture, fabs, fma, maximum, pack, pairs, ptx, reciprocal, select

FP4, MX_SCALE, NV_SCALE = "float4_e2m1fn_x2", "float8_e8m0fnu", "float8_e4m3fn"
BLOCK = {MX_SCALE: 32, NV_SCALE: 16}  # elements that share a scale of each type
ATOM_ROWS, ATOM_COLUMNS, ATOM_BYTES = 128, 4, 512  # The blocked layout keeps this many scales together.

_LARGEST = {FP4: (2, 1.5), "float8_e4m3fn": (8, 1.75), "float8_e5m2": (15, 1.75)}  # exponent and significand
_FRACTION_BITS, _BIAS, _NAN_CODE = 23, 127, 255
_NV_RANGE = 2.0**-6, 448.0  # the normal numbers of e4m3
_LEAST_TENSOR_SCALE = 2.0**-120  # Its reciprocal, divided by any block scale, is finite.
_INTEGERS = 2.0**23  # A float32 sum with this holds a rounded integer in its low bits.


def blocked_size(rows: int, columns: int) -> int:
    """Bytes in the blocked layout of a matrix of scales, which is padded to whole atoms."""
    return (rows + ATOM_ROWS - 1) // ATOM_ROWS * ((columns + ATOM_COLUMNS - 1) // ATOM_COLUMNS) * ATOM_BYTES


def offset_in_atom(row: Value, column: Value) -> Value:
    """Where a scale lies in its atom: `views.atoms.SCALE_ATOM`, for run-time coordinates."""
    return (row & 31) * 16 + (row >> 5 & 3) * 4 + (column & 3)


def mx_scale(magnitude: Value, dtype: str, rounds_up: bool) -> tuple[Value, Value]:
    """The UE8M0 code for a block's largest magnitude, and the factor for its elements. Both are NaN unless finite.

    Rounded down, the magnitude lands in the top binade of `dtype`. Rounded up, it never saturates.
    """
    exponent, significand = _LARGEST[dtype]
    carry = int((2 - significand) * 2**_FRACTION_BITS) - 1 if rounds_up else 0
    code = maximum((magnitude.bitcast(Int32) + carry >> _FRACTION_BITS) - exponent, 0)
    factor, is_finite = (2 * _BIAS - code << _FRACTION_BITS).bitcast(Float32), magnitude < float("inf")
    return select(is_finite, code, _NAN_CODE), select(is_finite, factor, float("nan"))


def tensor_scale_for(magnitude: Value) -> Value:
    """NVFP4's second-level scale, which gives the block with the tensor's largest magnitude the largest scale."""
    top = 6 * _NV_RANGE[1]
    scale = divide_exactly(magnitude, Float32(top), Float32(1 / top))
    scale = ptx("max.NaN.f32 $0, $1, $2;", scale, Float32(_LEAST_TENSOR_SCALE), returns=[Float32])[0]
    return select(magnitude == 0.0, 1.0, scale)


def nv_scale(magnitude: Value, tensor_scale: Value, inverse: Value) -> tuple[Value, Value]:
    """As `mx_scale`, for NVFP4's e4m3 scales. `inverse` is that of the tensor's scale, correctly rounded."""
    wanted = divide_exactly(_divide(magnitude, Float32(6), Float32(1 / 6)), tensor_scale, inverse)
    wanted = ptx("max.NaN.f32 $0, $1, $2;", wanted, Float32(_NV_RANGE[0]), returns=[Float32])[0]
    (code,) = pairs.encode([wanted, 0.0], NV_SCALE)
    scale = pairs.decode([code], NV_SCALE)[0]
    return code, _divide(inverse, scale, reciprocal(scale))


def _divide(x: Value, divisor: Value, inverse: Value) -> Value:
    """As `divide_exactly`, except that an infinite `x` gives NaN."""
    quotient = _product(x, inverse)
    return fma(fma(quotient, -divisor, x), inverse, quotient)


def _product(x: Value, y: Value) -> Value:
    """Rounded, so never fused into a sum."""
    return ptx("mul.rn.f32 $0, $1, $2;", x, y, returns=[Float32])[0]


def encode(values: Sequence[Value], factor: Value, dtype: str) -> list[Value]:
    """Words of `values * factor`, rounded to the nearest with ties to even, saturated, and packed from the low bits."""
    scaled = [_product(value, factor) for value in values]
    if dtype != FP4:
        return pack(scaled, dtype)
    convert = _fp4_by_arithmetic if family_of(architecture()) == "sm90" else _fp4_by_instruction
    return [convert(scaled[i : i + 8]) for i in range(0, len(scaled), 8)]


def _fp4_by_instruction(values: Sequence[Value]) -> Value:
    steps = " ".join(f"cvt.rn.satfinite.e2m1x2.f32 b{i}, ${2 * i + 2}, ${2 * i + 1};" for i in range(4))
    return ptx(f"{{ .reg .b8 b0, b1, b2, b3; {steps} mov.b32 $0, {{b0, b1, b2, b3}}; }}", *values, returns=[Int32])[0]


def _fp4_by_arithmetic(values: Sequence[Value]) -> Value:
    """Hopper has no such conversion. The codes 0 to 7 stand for 0, ½, 1, 1½, 2, 3, 4 and 6.

    So the code of a magnitude y is the least of 2y, y + 2 and 6 + (y − 4)/2 clamped to [6, 7], rounded to an integer.
    """
    word = Int32(0)
    for value in reversed(values):
        size = fabs(value)
        (top,) = ptx("fma.rn.sat.f32 $0, $1, 0f3F000000, 0fC0000000;", size, returns=[Float32])
        lines = fma(size, 2.0, _INTEGERS), fma(size, 1.0, _INTEGERS + 2), fma(top, 1.0, _INTEGERS + 6)
        text = "{ .reg .b32 code; min.u32 code, $1, $2; min.u32 code, code, $3; "
        text += "shf.l.wrap.b32 $0, $4, $0, 1; mad.lo.u32 $0, $0, 8, code; }"  # the sign, and then three bits
        (word,) = ptx(text, *(x.bitcast(Int32) for x in (*lines, value)), updates=[word])
    # Each sum also brought the bits of `_INTEGERS` along. Those of all but the last two have been shifted out.
    return word - _signed(0x4B000000 * 0x11)


def _signed(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31
