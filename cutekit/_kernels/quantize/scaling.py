"""How a group's values decide its FP8 scale. `quantize` and the GEMM's quantising epilogue share it."""

import functools
from collections.abc import Sequence

from cutlass import Float32

from cutekit.device.ptx import PTX_TYPES, Value, ptx, select

_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
_SCALE_RANGE = 2.0**-126, 2.0**126  # within which a scale and its reciprocal are both normal numbers


def largest_magnitude(registers: Sequence[Value], dtype: str = "float32") -> Value:
    """The largest magnitude, with any sign, or NaN."""
    text = f"max.NaN.xorsign.abs.{PTX_TYPES[dtype]}{'x2' * (dtype != 'float32')} $0, $1, $2;"
    return functools.reduce(lambda x, y: ptx(text, x, y, returns=[type(x)])[0], registers)


def scale_for(magnitude: Value, dtype: str) -> Value:
    """The scale that maps a magnitude to the largest value of an FP8 type."""
    scale = divide_exactly(magnitude, Float32(_LARGEST[dtype]), Float32(1 / _LARGEST[dtype]))
    for bound, name in zip(_SCALE_RANGE, ("max", "min"), strict=True):
        scale = ptx(f"{name}.NaN.f32 $0, $1, $2;", scale, Float32(bound), returns=[Float32])[0]
    return select(magnitude == 0.0, 1.0, scale)


def divide_exactly(x: Value, divisor: Value, inverse: Value) -> Value:
    """`x / divisor`. One correction makes an exact quotient exact, so that ties round as after a true division.

    For an infinite `x` the remainder is NaN, which the `min` replaces.
    """
    text = (
        "{ .reg .f32 q, r; mul.rn.f32 q, $1, $3; neg.f32 r, $1; fma.rn.f32 r, q, $2, r; min.f32 r, r, 0f7F7FFFFF; "
        "neg.f32 r, r; fma.rn.f32 $0, r, $3, q; }"
    )
    return ptx(text, x, divisor, inverse, returns=[Float32])[0]
