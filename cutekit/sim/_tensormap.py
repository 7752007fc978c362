"""The 128 bytes of a TMA descriptor, in the layout that the DSL's host code writes."""

import functools
import struct
from typing import Any

from cutekit.sim._errors import SimulationError
from cutekit.tensormap import Im2colMap, TensorMap
from cutekit.tensormap._encode import IM2COL_BIT, im2col_word
from cutekit.tensormap._formats import FORMAT_NAMES, FORMATS, INTERLEAVES, L2_PROMOTIONS, OOB_FILLS
from cutekit.tensormap._rules import CORNER_BITS

SIZE = 128
# address; flags; strides in 16-byte units, and their top four bits; extents - 1; element strides - 1; the row's
# elements - 1; and last either the rest of the box - 1 or im2col's corners and pixels
_LAYOUT = struct.Struct("<QI4II5I3sBQ")
_TILED = 2
# The hardware's order is not the driver's.
_TYPES = (*FORMAT_NAMES[:8], "float32_ftz", "float64", "bfloat16", *FORMAT_NAMES[13:])
_SWIZZLES = (0, 32, 64, 128)
_ATOMS = ("16B", "32B", "32B_flip_8B", "64B")
_TF32 = 1 << 16
# For tensormap.replace: the first bit of each field, its width, the step between modes, and what is taken off first.
FIELDS = {
    "global_address": (0, 64, 0, 0),
    "rank": (68, 3, 0, 0),
    "elemtype": (71, 4, 0, 0),
    "interleave_layout": (75, 2, 0, 0),
    "swizzle_mode": (77, 2, 0, 0),
    "fill_mode": (79, 1, 0, 0),
    "swizzle_atomicity": (83, 2, 0, 0),
    "global_stride": (96, 32, 32, 0),
    "global_dim": (256, 32, 32, 1),
    "element_stride": (416, 3, 3, 1),
    "box_dim": (440, 8, 8, 1),
}
_HIGH_STRIDE_BIT, _TF32_BIT = 224, 80


@functools.lru_cache(maxsize=256)
def decode(data: bytes) -> tuple[TensorMap | Im2colMap, int, bool]:
    """The descriptor, its tensor's address, and whether loads round to tfloat32."""
    address, flags, *fields, steps, row, rest = _LAYOUT.unpack_from(data)
    strides, high, extents = fields[:4], fields[4], fields[5:]
    rank, kind, is_im2col = (flags >> 4 & 7) + 1, flags >> 7 & 15, flags & IM2COL_BIT
    is_known = flags & 14 == _TILED and kind < len(_TYPES) and flags >> 11 & 3 < len(INTERLEAVES)
    if not is_known or not (3 if is_im2col else 1) <= rank <= 5:
        raise SimulationError(
            "These 128 bytes are not a tiled or im2col tensor map of a kind that the simulator knows."
        )
    steps = int.from_bytes(steps, "little")
    tensor = (
        _TYPES[kind],
        tuple(extent + 1 for extent in extents[:rank]),
        tuple(16 * (low | (high >> 4 * k & 15) << 32) for k, low in enumerate(strides[: rank - 1])),
    )
    options: dict[str, Any] = {
        "element_strides": tuple((steps >> 3 * k & 7) + 1 for k in range(rank)),
        "interleave_bytes": INTERLEAVES[flags >> 11 & 3],
        "swizzle_bytes": _SWIZZLES[flags >> 13 & 3],
        "oob_fill": OOB_FILLS[flags >> 15 & 1],
        "l2_promotion_bytes": L2_PROMOTIONS[flags >> 17 & 3],
        "swizzle_atom": _ATOMS[flags >> 19 & 3],
    }
    descriptor: TensorMap | Im2colMap
    if is_im2col:
        corners = _corner(rest, rank - 2), _corner(rest >> 16, rank - 2)
        descriptor = Im2colMap(*tensor, *corners, row + 1, (rest >> 32 & 1023) + 1, **options)
    else:
        descriptor = TensorMap(*tensor, (row + 1, *((rest >> 8 * k & 255) + 1 for k in range(rank - 1))), **options)
    return descriptor, address, bool(flags & _TF32)


def replace(data: bytes, field: str, mode: int, value: int) -> bytes:
    """What `tensormap.replace` does."""
    first, width, step, less = FIELDS[field]
    changes = []
    if field == "global_stride":
        descriptor = decode(data)[0]
        if value % 16 and mode + 1 < descriptor.rank and descriptor.global_dim[mode + 1] > 1:
            raise SimulationError(f"tensormap.replace sets a stride of {value} bytes; TMA needs a multiple of 16.")
        value //= 16
        changes.append((_HIGH_STRIDE_BIT + 4 * mode, 4, value >> 32))
    elif field == "elemtype":  # The instruction numbers tfloat32 and its flushing form as 11 and 12.
        changes.append((_TF32_BIT, 1, value in (11, 12)))
        value -= 4 if value in (11, 12) else 2 * (value > 12)
    elif field != "global_dim" and not 0 <= value - less < 2**width:
        raise SimulationError(f"tensormap.replace sets {field} to {value}; it takes {less} to {2**width - 1 + less}.")
    bits = int.from_bytes(data, "little")
    for at, count, new in [*changes, (first + step * mode, width, value - less)]:
        bits = bits & ~(2**count - 1 << at) | new % 2**count << at
    return bits.to_bytes(SIZE, "little")


def _corner(word: int, count: int) -> tuple[int, ...]:
    bits = CORNER_BITS[count]
    half = 2 ** (bits - 1)
    return tuple(((word >> bits * k) + half) % 2**bits - half for k in range(count))


def encode(d: TensorMap | Im2colMap, address: int, arch: str) -> bytes:
    """What `cuTensorMapEncodeTiled` or `cuTensorMapEncodeIm2col` does. Raises `TmaError` where it would fail."""
    for violation in d.violations(address, arch=arch.rstrip("a")):
        raise violation.error()
    name = FORMAT_NAMES[FORMATS[d.dtype].code]
    rounds, kind = name.startswith("tfloat"), _TYPES.index(name.replace("tfloat", "float"))
    flags = _TILED | d.rank - 1 << 4 | kind << 7 | INTERLEAVES.index(d.interleave_bytes) << 11 | _TF32 * rounds
    flags |= _SWIZZLES.index(d.swizzle_bytes) << 13 | OOB_FILLS.index(d.oob_fill) << 15
    flags |= L2_PROMOTIONS.index(d.l2_promotion_bytes) << 17 | _ATOMS.index(d.swizzle_atom) << 19
    padding = [0] * (5 - d.rank)
    strides = [stride // 16 for stride in d.global_strides] + padding
    high = sum(stride >> 32 << 4 * k for k, stride in enumerate(strides))
    steps = sum(step - 1 << 3 * k for k, step in enumerate(d.element_strides)).to_bytes(3, "little")
    extents = [n - 1 for n in d.global_dim] + padding
    if isinstance(d, TensorMap):
        row, rest = d.box_dim[0], sum(n - 1 << 8 * k for k, n in enumerate(d.box_dim[1:]))
    elif d.wide_mode:
        raise SimulationError("The simulator does not model wide im2col.")
    else:
        flags |= IM2COL_BIT
        row, rest = d.channels_per_pixel, im2col_word(d.lower_corner, d.upper_corner, d.pixels_per_column)
    fields = address, flags, *(s % 2**32 for s in strides), high, *extents, steps, row - 1, rest
    return _LAYOUT.pack(*fields).ljust(SIZE, b"\0")
