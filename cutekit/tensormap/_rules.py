"""What the driver demands of a descriptor: the rules of cuda.h, and the box size limit that it does not list."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cutekit.tensormap._error import Violation
from cutekit.tensormap._formats import FORMATS, INTERLEAVES, L2_PROMOTIONS, OOB_FILLS, SWIZZLES

if TYPE_CHECKING:
    from cutekit.tensormap._descriptor import Im2colMap, TensorMap, _Descriptor

MAX_RANK = 5
MAX_EXTENT = 2**32
STRIDE_LIMIT = 2**40
MAX_BOX_EXTENT = 256
MAX_BOX_BYTES = 228 * 1024
MAX_ELEMENT_STRIDE = 8
CORNER_BITS = {1: 16, 2: 8, 3: 5}  # of an im2col corner or offset, by the number of spatial dimensions

# The packed types that leave gaps in shared memory, and the atoms with which they take a 128-byte swizzle.
_GAPPED_ATOMS = {"16u4_align16b": ("16B", "32B"), "16u6_align16b": ("16B", "32B", "64B")}


def tiled_violations(d: TensorMap, address: int, arch: str | None) -> list[Violation]:
    malformed = [*_malformed(d), *_length("box_dim", d.box_dim, d.rank)]
    return malformed or [*_tensor(d, address), *_options(d), *_box(d), *_blackwell_only(d, arch)]


def im2col_violations(d: Im2colMap, address: int, arch: str | None) -> list[Violation]:
    malformed = [*_malformed(d), *_choice("wide-mode", "wide_mode", d.wide_mode, (None, "W", "W128"))]
    if not 3 <= d.rank <= MAX_RANK:
        problem = f"an im2col descriptor has 3 to 5 dimensions, not {d.rank}."
        return [
            Violation("rank", d.rank, problem, "Describe the tensor as (C, W, N), (C, W, H, N) or (C, W, H, D, N).")
        ]
    for name in ("lower_corner", "upper_corner"):
        malformed += _length(name, getattr(d, name), 1 if d.wide_mode else d.rank - 2)
    return malformed or [*_tensor(d, address), *_options(d), *_corners(d), *_pixels(d), *_blackwell_only(d, arch)]


def direction_violations(d: _Descriptor, store: bool) -> Iterator[Violation]:
    """What the driver accepts, but the hardware does in one direction only."""
    if store and d.dtype == "16u4_align16b":
        problem = f"{d.dtype} can be loaded, but not stored."
        yield Violation("load-only", d.dtype, problem, "Pack the values in shared memory, and store 16u4_align8b.")
    if store and d.swizzle_atom == "32B_flip_8B":
        problem = "the swizzle that flips 8 bytes works for loads, but not for stores."
        yield Violation("load-only", d.swizzle_atom, problem, 'Store with swizzle_atom="32B".')
    if not store and d.dtype == "16u6_align16b" and d.swizzle_atom == "64B":
        problem = f"with 64B swizzle atoms, {d.dtype} can be stored, but not loaded."
        yield Violation("store-only", d.swizzle_atom, problem, 'Load with a swizzle_atom of "16B" or "32B".')
    lower, upper = getattr(d, "lower_corner", ()), getattr(d, "upper_corner", ())
    if store and lower and (min(lower) < 0 or max(upper) > 0):
        problem = f"the corners {lower} and {upper} reach outside the image, where a store cannot go."
        yield Violation("im2col-store", (lower, upper), problem, "Store through a descriptor without padding.")


def four_row_violations(d: TensorMap) -> Iterator[Violation]:
    """What a two-dimensional descriptor needs in order to gather or scatter four rows."""
    if d.box_dim[1] != 1:
        problem = f"box_dim[1] is {d.box_dim[1]}, but a gather or scatter of four rows needs a box of one row."
        yield Violation("gather-box", d.box_dim[1], problem, "Set it to 1. The instruction moves four such boxes.")


def _choice(rule: str, field: str, value: object, allowed: tuple[object, ...]) -> Iterator[Violation]:
    if value not in allowed:
        yield Violation(rule, value, f"{field} is {value!r}.", f"Use one of {', '.join(map(repr, allowed))}.")


def _length(field: str, value: tuple[int, ...], want: int) -> Iterator[Violation]:
    if len(value) != want:
        fix = f"Give {want}." + (" Dimension 0 is contiguous and has no stride." if field == "global_strides" else "")
        yield Violation("rank", value, f"{field} {value} has {len(value)} entries, which does not fit the rank.", fix)


def _malformed(d: _Descriptor) -> Iterator[Violation]:
    """Faults after which the other rules have no meaning."""
    yield from _choice("dtype", "dtype", d.dtype, tuple(FORMATS))
    if not 1 <= d.rank <= MAX_RANK:
        fix = "Merge dimensions that are contiguous with each other, or fold one into the address."
        yield Violation("rank", d.rank, f"the descriptor has {d.rank} dimensions; TMA takes 1 to {MAX_RANK}.", fix)
    yield from _length("global_strides", d.global_strides, max(d.rank - 1, 0))
    yield from _length("element_strides", d.element_strides, d.rank)


def address_violations(address: int, align: int) -> Iterator[Violation]:
    if address % align:
        problem = f"the tensor starts at {address:#x}, {address % align} bytes past a {align}-byte boundary."
        fix = f"Start the view on a multiple of {align} bytes, or copy it to a fresh allocation."
        yield Violation("address-alignment", address, problem, fix)


def _tensor(d: _Descriptor, address: int) -> Iterator[Violation]:
    bits = FORMATS[d.dtype].bits
    align = 32 if d.interleave_bytes == 32 or d.dtype in _GAPPED_ATOMS else 16
    yield from address_violations(address, align)
    for i, extent in enumerate(d.global_dim):
        if not 1 <= extent <= MAX_EXTENT:
            fix = "Skip the launch for an empty tensor." if extent < 1 else "Split the dimension in two."
            yield Violation("extent", extent, f"global_dim[{i}] is {extent}; TMA takes 1 to 2^32.", fix)
    multiple = 128 if d.dtype in _GAPPED_ATOMS else 2 if bits == 4 else 1
    if d.global_dim[0] % multiple:
        problem = f"global_dim[0] is {d.global_dim[0]}; {d.dtype} needs a multiple of {multiple}."
        yield Violation("packed-extent", d.global_dim[0], problem, "Pad the rows. Count single values, not bytes.")
    for i, stride in enumerate(d.global_strides, 1):
        if not 0 <= stride < STRIDE_LIMIT:
            problem = f"dimension {i} has a stride of {stride} bytes; TMA takes 0 to 2^40 - 1."
            fix = "Look for a negative or uninitialised stride. A flipped view must be copied first."
            yield Violation("stride-range", stride, problem, fix)
        elif stride % align:
            padded = stride + -stride % align
            problem = f"dimension {i} has a stride of {stride} bytes; TMA needs a multiple of {align}."
            fix = f"Pad it to {padded} bytes ({padded * 8 // bits} {d.dtype} elements)."
            yield Violation("stride-alignment", stride, problem, fix)
    for i, step in enumerate(d.element_strides):
        if not 1 <= step <= MAX_ELEMENT_STRIDE:
            problem = f"element_strides[{i}] is {step}; TMA takes 1 to {MAX_ELEMENT_STRIDE}."
            yield Violation("element-stride", step, problem, "Use 1 to move every element.")


def _options(d: _Descriptor) -> Iterator[Violation]:
    swizzle = (d.swizzle_bytes, d.swizzle_atom)
    yield from _choice("swizzle-unsupported", "(swizzle_bytes, swizzle_atom)", swizzle, tuple(SWIZZLES))
    yield from _choice("interleave", "interleave_bytes", d.interleave_bytes, INTERLEAVES)
    yield from _choice("l2-promotion", "l2_promotion_bytes", d.l2_promotion_bytes, L2_PROMOTIONS)
    yield from _choice("oob-fill", "oob_fill", d.oob_fill, OOB_FILLS)
    if d.oob_fill == "nan" and not FORMATS[d.dtype].is_float:
        problem = f"NaN fill needs a floating-point type of 16 bits or more, not {d.dtype}."
        yield Violation("oob-fill", d.oob_fill, problem, 'Use oob_fill="zero".')
    if d.interleave_bytes and d.rank < 3:
        problem = f"an interleaved descriptor needs at least 3 dimensions, not {d.rank}."
        yield Violation("interleave-rank", d.rank, problem, "Add dimensions of extent 1, or turn interleaving off.")
    if d.interleave_bytes == 32 and d.swizzle_bytes != 32:
        problem = "cuda.h requires the 32-byte swizzle with 32-byte interleaving, though not every driver checks."
        yield Violation("interleave-swizzle", d.swizzle_bytes, problem, "Use swizzle_bytes=32.")
    if d.interleave_bytes and d.dtype == "16u6_align16b":
        problem = f"{d.dtype} cannot be interleaved."
        yield Violation("packed-interleave", d.interleave_bytes, problem, "Use interleave_bytes=0.")
    atoms = _GAPPED_ATOMS.get(d.dtype)
    if atoms and d.swizzle_bytes and (d.swizzle_bytes != 128 or d.swizzle_atom not in atoms):
        problem = f"{d.dtype} does not take a {d.swizzle_bytes}-byte swizzle with {d.swizzle_atom} atoms."
        fix = f"Use no swizzle, or swizzle_bytes=128 with an atom of {' or '.join(atoms)}."
        yield Violation("packed-swizzle", swizzle, problem, fix)


def _row(d: _Descriptor, field: str, elements: int) -> Iterator[Violation]:
    """The rules for the innermost extent of a box."""
    bits = FORMATS[d.dtype].shared_bits
    if d.dtype in _GAPPED_ATOMS and elements != 128:
        yield Violation("packed-box", elements, f"{field} is {elements}; {d.dtype} needs 128.", "Set it to 128.")
    size = f"the box's rows are {elements * bits / 8:g} bytes ({field} is {elements} {d.dtype} elements)"
    if elements * bits % 128:
        fix = f"Make {field} a multiple of {128 // bits}."
        yield Violation("box-inner-bytes", elements * bits // 8, f"{size}; TMA needs a multiple of 16.", fix)
    if not d.interleave_bytes and d.swizzle_bytes in (32, 64, 128) and elements * bits > d.swizzle_bytes * 8:
        problem = f"{size}, wider than the {d.swizzle_bytes}-byte swizzle."
        fix = f"Make {field} {d.swizzle_bytes * 8 // bits} and move the tile with several instructions."
        yield Violation("swizzle-span", elements * bits // 8, problem, fix)


def _box(d: TensorMap) -> Iterator[Violation]:
    for i, extent in enumerate(d.box_dim):
        if not 1 <= extent <= MAX_BOX_EXTENT:
            fix = "Use 1 for a dimension outside the tile." if extent < 1 else "Move the tile as several boxes."
            yield Violation("box-extent", extent, f"box_dim[{i}] is {extent}; TMA takes 1 to {MAX_BOX_EXTENT}.", fix)
    yield from _row(d, "box_dim[0]", d.box_dim[0])
    if min(d.box_dim + d.element_strides) >= 1:
        # The driver rounds each dimension down, although the hardware moves one more element where a step is cut.
        elements = math.prod(box // step for box, step in zip(d.box_dim, d.element_strides, strict=True))
        yield from box_bytes_violations(elements * FORMATS[d.dtype].shared_bits // 8)


def box_bytes_violations(size: int) -> Iterator[Violation]:
    if size > MAX_BOX_BYTES:
        problem = f"the box holds {size} bytes, more than the {MAX_BOX_BYTES} of an SM's shared memory."
        yield Violation("box-bytes", size, problem, "Use a smaller box.")


def _corners(d: Im2colMap) -> Iterator[Violation]:
    limit = 2 ** (CORNER_BITS[len(d.lower_corner)] - 1)
    image = d.global_dim[0 if d.interleave_bytes else 1 :]  # an interleaved tensor starts with the width
    for extent, lower, upper in zip(image, d.lower_corner, d.upper_corner, strict=False):
        for offset in (lower, upper):
            if not -limit <= offset < limit:
                problem = f"a corner offset is {offset}; this descriptor takes {-limit} to {limit - 1}."
                yield Violation("im2col-corner", offset, problem, "Use less padding or dilation.")
        if extent % MAX_EXTENT + upper - lower < 1:
            problem = f"corners {lower} and {upper} leave no pixel of a dimension of extent {extent}."
            yield Violation("im2col-area", (lower, upper), problem, "Pad the image, or use a smaller filter.")


def _pixels(d: Im2colMap) -> Iterator[Violation]:
    if not 1 <= d.channels_per_pixel <= MAX_BOX_EXTENT:
        problem = f"channels_per_pixel is {d.channels_per_pixel}; TMA takes 1 to {MAX_BOX_EXTENT}."
        yield Violation("im2col-channels", d.channels_per_pixel, problem, "Load the channels in several parts.")
    yield from _row(d, "channels_per_pixel", d.channels_per_pixel)
    if d.wide_mode != "W128":
        if not 1 <= d.pixels_per_column <= 1024:
            problem = f"pixels_per_column is {d.pixels_per_column}; TMA takes 1 to 1024."
            yield Violation("im2col-pixels", d.pixels_per_column, problem, "Load the pixels in several parts.")
        yield from box_bytes_violations(d.pixels_per_column * d.channels_per_pixel * FORMATS[d.dtype].shared_bits // 8)
    if d.wide_mode:
        allowed = ((64, "16B"), (128, "16B"), (128, "32B"))
        yield from _choice("im2col-swizzle", "a wide map's swizzle", (d.swizzle_bytes, d.swizzle_atom), allowed)


def _blackwell_only(d: _Descriptor, arch: str | None) -> Iterator[Violation]:
    features = {
        f"the packed type {d.dtype}": FORMATS[d.dtype].bits < 8,
        f"a swizzle atom of {d.swizzle_atom}": d.swizzle_atom != "16B",
        "wide im2col": getattr(d, "wide_mode", None),
    }
    for feature, used in features.items():
        if used and arch is not None and arch.startswith("sm_9"):
            yield Violation("architecture", arch, f"{arch} does not have {feature}.", "It needs Blackwell (sm_100).")
