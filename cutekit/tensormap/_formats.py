"""The element types and swizzles that a descriptor can name, numbered as in cuda.h."""

import functools
import re
from fractions import Fraction
from typing import Any, NamedTuple

from cutekit.tensormap._error import TmaError


class Format(NamedTuple):
    """A `CUtensorMapDataType`."""

    code: int
    bits: int  # in global memory
    shared_bits: int  # in shared memory, where two of the packed types leave gaps
    is_float: bool

    @property
    def size(self) -> Any:
        """An element's bytes in global memory: an int, or for a packed type a `Fraction`."""
        return Fraction(self.bits, 8) if self.bits < 8 else self.bits // 8

    @property
    def shared_size(self) -> Any:
        """The same, in shared memory."""
        return 1 if self.has_gaps else self.size

    @property
    def has_gaps(self) -> bool:
        """Whether each 16 values are padded to 16 bytes in shared memory."""
        return self.bits < self.shared_bits

    @property
    def chunk_bytes(self) -> int:
        """The bytes of global memory that fill 16 bytes of shared memory."""
        return 16 * self.bits // self.shared_bits

    @property
    def alignment(self) -> int:
        """Of the tensor's address and strides, in bytes."""
        return 32 if self.has_gaps else 16

    @property
    def coordinate_step(self) -> int:
        """An instruction's first coordinate must be a multiple of this."""
        return 128 if self.has_gaps else 128 // self.bits


_DRIVER_FORMATS = {
    "uint8": Format(0, 8, 8, False),
    "uint16": Format(1, 16, 16, False),
    "uint32": Format(2, 32, 32, False),
    "int32": Format(3, 32, 32, False),
    "uint64": Format(4, 64, 64, False),
    "int64": Format(5, 64, 64, False),
    "float16": Format(6, 16, 16, True),
    "float32": Format(7, 32, 32, True),
    "float64": Format(8, 64, 64, True),
    "bfloat16": Format(9, 16, 16, True),
    "float32_ftz": Format(10, 32, 32, True),
    "tfloat32": Format(11, 32, 32, True),
    "tfloat32_ftz": Format(12, 32, 32, True),
    "16u4_align8b": Format(13, 4, 4, False),
    "16u4_align16b": Format(14, 4, 8, False),
    "16u6_align16b": Format(15, 6, 8, False),
}
FORMAT_NAMES = tuple(_DRIVER_FORMATS)  # indexed by code

# Types that the driver has no name for travel as unsigned integers of their width.
_CARRIED_AS = {
    "uint8": "int8 bool float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2",
    "uint16": "int16",
    "uint32": "complex32",
    "uint64": "complex64",
}
FORMATS = _DRIVER_FORMATS | {name: _DRIVER_FORMATS[to] for to, names in _CARRIED_AS.items() for name in names.split()}

# (swizzle_bytes, swizzle_atom) in the order of `CUtensorMapSwizzle`, each with the (B, M, S) of CuTe's Sw<B,M,S>.
SWIZZLES = {
    (0, "16B"): (0, 4, 3),
    (32, "16B"): (1, 4, 3),
    (64, "16B"): (2, 4, 3),
    (128, "16B"): (3, 4, 3),
    (128, "32B"): (2, 5, 2),
    (128, "32B_flip_8B"): None,
    (128, "64B"): (1, 6, 1),
}
INTERLEAVES = (0, 16, 32)
L2_PROMOTIONS = (0, 64, 128, 256)
OOB_FILLS = ("zero", "nan")


_ALIASES = {
    "float16": "half __half",
    "bfloat16": "__nv_bfloat16 nv_bfloat16",
    "float64": "double",
    "float8_e4m3fn": "e4m3 float8_e4m3 float_e4m3 __nv_fp8_e4m3",
    "float8_e5m2": "e5m2 float_e5m2 __nv_fp8_e5m2",
    "float8_e8m0fnu": "e8m0 ue8m0 float8_e8m0 float_ue8m0",
    "float4_e2m1fn_x2": "float4_e2m1fnx2",
    "16u4_align8b": "e2m1 float4_e2m1 float4_e2m1fn float_e2m1 int4 uint4 b4x16",
    "16u4_align16b": "b4x16_p64",
    "16u6_align16b": "e3m2 e2m3 float6_e3m2fn float6_e2m3fn float_e3m2 float_e2m3 b6x16_p32 b6p2x16",
    "bool": "boolean",
}
_CANONICAL = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}
_PREFIXES = {"f": "float", "fp": "float", "bf": "bfloat", "tf": "tfloat", "i": "int", "s": "int", "u": "uint"}
_PREFIXES |= {"si": "int", "ui": "uint", "": "uint"}


def dtype_name(dtype: object) -> str:
    """The name of a type given as a torch, NumPy or DSL type, or as text, which may be short (bf16) or C++'s."""
    return _spelled_out(str(getattr(dtype, "__name__", dtype)))


@functools.lru_cache(maxsize=256)
def _spelled_out(text: str) -> str:
    name = re.split(r"\.|::", text.strip().lower())[-1].removesuffix("_t")
    if name not in FORMATS and (short := re.fullmatch(r"([a-z]{0,2})(\d{1,2}(?:_?e\d\w*)?)", name)):
        name = _PREFIXES.get(short[1], short[1]) + short[2]
    name = re.sub(r"^(float\d)e", r"\1_e", name)
    return _CANONICAL.get(name, name)


def format_of(dtype: str) -> Format:
    if dtype not in FORMATS:
        raise TmaError("dtype", dtype, f"TMA has no element type {dtype!r}.", f"Use one of {', '.join(FORMATS)}.")
    return FORMATS[dtype]
