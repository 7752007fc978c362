"""Floating-point formats: from bit patterns to NumPy floats, and back in every rounding mode."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cutekit.sim._values import UNSIGNED, Array


class Format(NamedTuple):
    bits: int
    fraction_bits: int
    min_exponent: int  # of normal numbers
    largest: float


FORMATS = {
    "e2m1": Format(4, 1, 0, 6.0),
    "e2m3": Format(6, 3, 0, 7.5),
    "e3m2": Format(6, 2, -2, 28.0),
    "ue8m0": Format(8, 0, -127, 2.0**127),
    "e4m3": Format(8, 3, -6, 448.0),
    "e5m2": Format(8, 2, -14, 57344.0),
    "f16": Format(16, 10, -14, 65504.0),
    "bf16": Format(16, 7, -126, (2 - 2**-7) * 2.0**127),
    "tf32": Format(32, 10, -126, (2 - 2**-10) * 2.0**127),
    "f32": Format(32, 23, -126, (2 - 2**-23) * 2.0**127),
    "f64": Format(64, 52, -1022, (2 - 2**-52) * 2.0**1023),
}
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
}
_ONE, _SIXTEEN, _BELOW_HALF = (np.array(n, np.uint32) for n in (1, 16, 0x7FFF))  # NumPy is slower with Python ints


def decode(patterns: Array, name: str) -> Array:
    """The values of packed bit patterns, as float32, or float64 for f64. The last axis must be contiguous."""
    if name == "f32":
        return patterns.view(np.float32)
    if name == "f64":
        return patterns.view(np.float64)
    if name == "tf32":
        return (patterns.view(np.uint32) & 0xFFFFE000).view(np.float32)
    if name == "e2m1":  # The earlier element is in the low half of a byte.
        pairs = patterns.view(np.uint8)
        return table(name).take(np.stack([pairs & 15, pairs >> 4], -1)).reshape(*pairs.shape[:-1], -1)
    return table(name).take(patterns.view(UNSIGNED[max(8, FORMATS[name].bits)]))


@functools.cache
def table(name: str) -> Array:
    """The value of each bit pattern. A format of under 8 bits ignores the rest of its byte."""
    if name == "ue4m3":
        return np.tile(table("e4m3")[:128], 2)
    form = FORMATS[name]
    codes = np.arange(2**form.bits, dtype=np.uint32)
    if name == "ue8m0":
        return np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32)
    if form.bits < 8:
        exponent, fraction = np.divmod(np.arange(len(codes) // 2), 2**form.fraction_bits)
        significand = (exponent > 0) + fraction / 2**form.fraction_bits
        sizes = np.ldexp(significand, np.maximum(exponent - 1, 0) + form.min_exponent).astype(np.float32)
        return np.tile(np.concatenate([sizes, -sizes]), 256 // len(codes))
    if name == "bf16":
        return (codes << 16).view(np.float32)
    if name == "e4m3":  # as float16 with its exponent's top bit clear, so scaled by 2^-8
        values = decode(((codes & 0x80) << 8 | (codes & 0x7F) << 7).astype(np.uint16), "f16") * 256
        return np.where(codes & 0x7F == 0x7F, np.float32("nan"), values)
    return (codes << 8 if name == "e5m2" else codes).astype(np.uint16).view(np.float16).astype(np.float32)


def encode(values: Array, name: str, rounding: str = "rn", finite: bool = False) -> Array:
    """The bit patterns of `values`, rounded once. With `finite`, what is too large becomes the largest value."""
    form = FORMATS[name]
    if form.bits < 8:
        return _encode_narrow(values, name)
    if name == "ue8m0":
        return _encode_exponent(values, rounding, finite)
    if finite:
        values = np.minimum(np.maximum(values, -form.largest), form.largest)
    if rounding != "rn" or name in ("e4m3", "e5m2", "tf32") or (name == "bf16" and values.itemsize > 4):
        values = _round(values, form, rounding)
    if form.bits >= 32:
        return values.astype(np.float32 if form.bits == 32 else np.float64, copy=False).view(UNSIGNED[form.bits])
    if name == "f16":
        patterns = values.astype(np.float16).view(np.uint16)
    elif name == "bf16":
        wide = values.astype(np.float32, copy=False).view(np.uint32)
        patterns = (wide + _BELOW_HALF + (wide >> _SIXTEEN & _ONE)).view(np.uint16)[1::2].copy()
    elif name == "e5m2":
        patterns = (values.astype(np.float16).view(np.uint16) >> 8).astype(np.uint8)
    else:
        half = (values / 256).astype(np.float16).view(np.uint16)
        patterns = (half >> 8 & 0x80 | half >> 7 & 0x7F).astype(np.uint8)
    patterns[np.isnan(values)] = 2 ** (form.bits - 1) - 1
    return patterns


def _encode_narrow(values: Array, name: str) -> Array:
    """These formats have no NaN and no infinity; NaN becomes the largest positive value."""
    form = FORMATS[name]
    values = _round(np.where(np.isnan(values), form.largest, values).clip(-form.largest, form.largest), form, "rn")
    sign = 2 ** (form.bits - 1)
    codes = (np.searchsorted(table(name)[:sign], np.abs(values)) + sign * np.signbit(values)).astype(np.uint8)
    return codes[::2] | codes[1::2] << 4 if form.bits == 4 else codes


def _encode_exponent(values: Array, rounding: str, finite: bool) -> Array:
    """The power of two at or below the size of each value, or with "rp" at or above."""
    powers, sizes = table("ue8m0")[:-1], np.abs(values)
    codes = np.searchsorted(powers, sizes) if rounding == "rp" else np.searchsorted(powers, sizes, "right") - 1
    codes = np.where(np.isinf(sizes), 255, codes).clip(0, 255 - finite)
    return np.where(np.isnan(sizes), 255, codes).astype(np.uint8)


def _round(values: Array, form: Format, rounding: str) -> Array:
    """The same values, moved to ones that `form` can hold."""
    values = values.astype(np.promote_types(values.dtype, np.float64))
    exponent = np.maximum(np.frexp(values)[1] - 1, form.min_exponent) - form.fraction_bits
    rounded = np.ldexp(ROUNDINGS[rounding](np.ldexp(values, -exponent)), exponent)
    if rounding in ("rz", "rm", "rp"):  # rounding away from an infinity never reaches it
        low = -np.inf if rounding == "rm" else -form.largest
        high = np.inf if rounding == "rp" else form.largest
        return np.where(np.isinf(values), values, np.clip(rounded, low, high))
    return rounded


def matmul(a: Array, b: Array) -> Array:
    """Summed in float64. BLAS rounds float32 sums by their place in the matrix, and the tensor cores do not."""
    return np.matmul(a, b, dtype=np.float64).astype(a.dtype) if a.dtype == np.float32 else a @ b


def flush(values: Array, name: str) -> Array:
    """Turns subnormal values into zeros of the same sign."""
    return values * (np.abs(values) >= 2.0 ** FORMATS[name].min_exponent)  # NaN stays NaN
