"""The element types and swizzles that a descriptor can name, numbered as in cuda.h."""

from typing import NamedTuple

from cutekit.tensormap._error import TmaError


class Format(NamedTuple):
    """A `CUtensorMapDataType`."""

    code: int
    bits: int  # in global memory
    shared_bits: int  # in shared memory, where two of the packed types leave gaps
    is_float: bool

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


def dtype_name(dtype: object) -> str:
    """The name of a type given as text, or as a torch, NumPy or DSL type."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").lower()
    return name.replace("float8e", "float8_e")


def format_of(dtype: str) -> Format:
    if dtype not in FORMATS:
        raise TmaError("dtype", dtype, f"TMA has no element type {dtype!r}.", f"Use one of {', '.join(FORMATS)}.")
    return FORMATS[dtype]
