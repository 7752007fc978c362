"""Which bytes one TMA instruction moves.

TMA works in 16-byte chunks: rows, strides and inner coordinates are all multiples of 16 bytes, and swizzles permute
whole chunks. So a transfer is a list of chunks, each with an address in shared memory and one in global memory.
The two packed types that leave gaps in shared memory have only 8 or 12 bytes of each chunk in global memory.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cutekit.tensormap._descriptor import Im2colMap, TensorMap
from cutekit.tensormap._error import TmaError
from cutekit.tensormap._formats import FORMATS, SWIZZLES
from cutekit.tensormap._rules import (
    CORNER_BITS,
    box_bytes_violations,
    direction_violations,
    four_row_violations,
)

CHUNK = 16
SMEM_ALIGNMENT = 128
GATHERED_ROWS = 4
FAR = 2**62  # past any memory, yet safe in int64
_SWIZZLE_PERIOD = 1024
_NAN_CHUNK = np.full(CHUNK // 2, 0x7FF7, "<u2").view(np.uint8)
_LANES = np.arange(CHUNK)

Addresses = NDArray[np.int64]
Descriptor = TensorMap | Im2colMap


class Transfer(NamedTuple):
    """The chunks of one instruction, in box order.

    A load writes `width` bytes at each of `shared`: the first `lengths` from `offsets`, the rest with the fill.
    A store copies each chunk whose length is `width` and skips those whose length is 0; it has no others.
    """

    shared: Addresses  # after the swizzle
    offsets: Addresses  # from the tensor's address; meaningless where the length is 0
    lengths: Addresses
    width: int = CHUNK  # a chunk's bytes in global memory, and so what it adds to a load's barrier

    def shared_bytes(self) -> Addresses:
        """The address of every byte of the box in shared memory."""
        return (self.shared[:, None] + _LANES).ravel()

    def global_bytes(self) -> Addresses:
        """The offset of every byte that is read or written in global memory."""
        return (self.offsets[:, None] + _LANES)[self.lengths[:, None] > _LANES]


def transfer(
    d: Descriptor,
    coords: Sequence[int],
    smem_offset: int = 0,
    store: bool = False,
    offsets: Sequence[int] | None = None,
) -> Transfer:
    """The chunks moved by the instruction at `coords` whose box starts at shared address `smem_offset`.

    `offsets` are those of an im2col load. Five coordinates for two dimensions are a column and four rows.
    Raises `TmaError` where the driver would refuse the descriptor or the hardware would trap.
    """
    if not isinstance(d, Descriptor):
        raise TmaError("argument", d, f"{type(d).__name__} is not a descriptor.", "Give a TensorMap or an Im2colMap.")
    _check_descriptor(d, store)
    coords = _check_instruction(d, _integers("coords", coords), smem_offset, store)
    if isinstance(d, Im2colMap):
        pixels = gathered_pixels(d, coords, offsets)
        return _scattered_rows(d, coords[0], d.channels_per_pixel, pixels, smem_offset, store)
    if offsets is not None:
        raise TmaError("argument", offsets, "only an im2col load takes offsets.", "Leave them out.")
    if len(coords) > d.rank:
        return _scattered_rows(d, coords[0], d.box_dim[0], np.array(coords[1:])[:, None], smem_offset, store)
    return _tile(d, coords, smem_offset, store)


def _tile(d: TensorMap, coords: tuple[int, ...], smem_offset: int, store: bool) -> Transfer:
    box, kind = _box(d), FORMATS[d.dtype]
    start = (coords[0] * kind.bits // 8, *coords[1:])
    shared = _shared(d, box.rows, d.box_dim[0], smem_offset)
    corner = (sum(map(operator.mul, start, box.strides)) + 2**63) % 2**64 - 2**63  # Addresses wrap around.
    offsets = box.offsets + min(max(corner, -FAR), FAR)
    if all(0 <= at <= last for at, last in zip(start, box.last_inside, strict=True)):
        return Transfer(shared, offsets, box.whole, kind.chunk_bytes)
    lengths = _lengths(d, start[0] + box.steps[0], store)
    for at, steps, extent in zip(start[1:], box.steps[1:], d.global_dim[1:], strict=True):
        lengths = np.multiply.outer((steps >= -at) & (steps < extent - at), lengths)
    return Transfer(shared, offsets, lengths.ravel(), kind.chunk_bytes)


def _scattered_rows(d: Descriptor, first: int, count: int, rows: Addresses, smem_offset: int, store: bool) -> Transfer:
    """Moves `count` elements from `first` on, of each row. `rows` has their coordinates from dimension 1 on."""
    kind = FORMATS[d.dtype]
    columns = np.arange(first * kind.bits // 8, (first + count) * kind.bits // 8, kind.chunk_bytes)
    inside = ((rows >= 0) & (rows < d.global_dim[1:])).all(axis=1)
    offsets = np.add.outer(np.clip(rows @ np.array(d.global_strides), -FAR, FAR), columns)
    lengths = np.multiply.outer(inside, _lengths(d, columns, store))
    return Transfer(_shared(d, len(rows), count, smem_offset), offsets.ravel(), lengths.ravel(), kind.chunk_bytes)


def _lengths(d: Descriptor, columns: Addresses, store: bool) -> Addresses:
    """How many bytes move, of the chunks that start these many bytes into a row."""
    kind = FORMATS[d.dtype]
    lengths = np.where(columns >= 0, np.clip(d.global_dim[0] * kind.bits // 8 - columns, 0, kind.chunk_bytes), 0)
    return (lengths > 0) * kind.chunk_bytes if store else lengths


def gathered_pixels(d: Im2colMap, coords: Sequence[int], offsets: Sequence[int] | None = None) -> Addresses:
    """The (w, h, d, n) of each pixel that an im2col instruction moves, whether or not the tensor has it.

    The filter's base walks W, then H, D and N through the bounding box. The tap's offsets are added afterwards.
    """
    offsets = _check_offsets(d, offsets)
    moves, found = np.arange(d.pixels_per_column), []
    sides = zip(coords[1:], d.global_dim[1:], d.element_strides[1:], d.lower_corner, d.upper_corner, strict=False)
    for (start, extent, step, lower, upper), offset, name in zip(sides, offsets, "WHD", strict=False):
        last = extent - 1 + upper
        if not lower <= start <= last:
            problem = f"the instruction starts at {name} = {start}, outside the bounding box of {lower} to {last}."
            fix = "Give the position of the filter's base: output pixel times stride, plus the lower corner."
            raise TmaError("im2col-start", start, problem, fix)
        # The first pass starts at the coordinate, and each later one at the lower corner.
        past_first = moves - ((last - start) // step + 1)
        passes, along = np.divmod(past_first, (last - lower) // step + 1)
        found.append(np.where(past_first < 0, start + moves * step, lower + along * step) + offset)
        moves = np.where(past_first < 0, 0, passes + 1)
    return np.stack([*found, coords[-1] + moves * d.element_strides[-1]], axis=1)


class _Box(NamedTuple):
    """What all tiled instructions of a descriptor share. Dimension 0 is counted in bytes of global memory."""

    rows: int
    strides: tuple[int, ...]
    steps: tuple[Addresses, ...]  # along each dimension, the chunks' coordinates from the box's corner
    last_inside: tuple[int, ...]  # the last corner at which nothing is clipped
    offsets: Addresses
    whole: Addresses


@functools.lru_cache(maxsize=256)
def _box(d: TensorMap) -> _Box:
    kind = FORMATS[d.dtype]
    extents = (d.global_dim[0] * kind.bits // 8, *d.global_dim[1:])
    strides = (1, *d.global_strides)
    spans = (d.box_dim[0] * kind.bits // 8, *d.box_dim[1:])
    skips = (kind.chunk_bytes, *d.element_strides[1:])
    steps = tuple(np.arange(0, n, skip) for n, skip in zip(spans, skips, strict=True))
    offsets = np.zeros(1, np.int64)
    for along, stride in zip(steps, strides, strict=True):
        offsets = np.add.outer(along * stride, offsets).ravel()
    whole = np.full(len(offsets), kind.chunk_bytes)
    whole.flags.writeable = False
    last_inside = tuple(map(operator.sub, extents, spans))
    return _Box(len(offsets) // len(steps[0]), strides, steps, last_inside, offsets, whole)


def _shared(d: Descriptor, rows: int, row_elements: int, smem_offset: int) -> Addresses:
    phase, row_bytes = smem_offset % _SWIZZLE_PERIOD, row_elements * FORMATS[d.dtype].shared_bits // 8
    return _shared_chunks(rows, row_bytes, d.swizzle_bytes, d.swizzle_atom, phase) + (smem_offset - phase)


@functools.lru_cache(maxsize=256)
def _shared_chunks(rows: int, row_bytes: int, swizzle_bytes: int, atom: str, start: int) -> Addresses:
    # A row narrower than the swizzle still takes up a whole span.
    pitch = max(row_bytes, swizzle_bytes)
    address = np.add.outer(start + pitch * np.arange(rows), np.arange(0, row_bytes, CHUNK)).ravel()
    bits, base, shift = SWIZZLES[swizzle_bytes, atom]  # type: ignore[misc]
    return address ^ (address >> shift & (2**bits - 1) << base)


@functools.lru_cache(maxsize=256)
def _check_descriptor(d: Descriptor, store: bool) -> None:
    for violation in d.violations() or direction_violations(d, store):
        raise violation.error()
    for violation in box_bytes_violations(d.box_bytes):  # The driver lets some strided boxes through.
        raise violation.error()
    features = {
        "interleaved transfers": d.interleave_bytes,
        "wide im2col": getattr(d, "wide_mode", None),
        "the 8-byte flip": SWIZZLES[d.swizzle_bytes, d.swizzle_atom] is None,
    }
    for feature, used in features.items():
        if used:
            raise TmaError("not-modelled", d, f"the simulator does not model {feature}.", "Run this one on a GPU.")


def _integers(name: str, values: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        fix = "Give a sequence of integers, innermost first."
        raise TmaError("argument", values, f"{name} is {values!r}.", fix) from None


def _check_instruction(d: Descriptor, coords: tuple[int, ...], smem_offset: int, store: bool) -> tuple[int, ...]:
    can_gather = isinstance(d, TensorMap) and d.rank == 2
    counts = (d.rank, 1 + GATHERED_ROWS) if can_gather else (d.rank,)
    if len(coords) not in counts or not all(-(2**31) <= c < 2**31 for c in coords):
        fix = f"Give {d.rank} signed 32-bit integers, innermost first{', or a column and four rows' * can_gather}."
        raise TmaError("coordinates", coords, f"{coords} are not coordinates of this descriptor.", fix)
    if isinstance(d, TensorMap) and len(coords) > d.rank:
        for violation in four_row_violations(d):
            raise violation.error()
    kind = FORMATS[d.dtype]
    if coords[0] % kind.coordinate_step:
        problem = f"the box starts {coords[0] * kind.bits / 8:g} bytes into a row; "
        problem += f"the hardware traps unless that divides by {kind.coordinate_step * kind.bits // 8}."
        fix = f"Make coords[0] a multiple of {kind.coordinate_step}."
        raise TmaError("coordinate-alignment", coords[0], problem, fix)
    if store and min(coords) < 0:
        problem = f"a store at {coords} starts before the tensor, and the hardware traps."
        raise TmaError("store-coordinates", coords, problem, "Start stores at coordinates of 0 or more.")
    if smem_offset < 0 or smem_offset % SMEM_ALIGNMENT:
        problem = f"the box starts at shared address {smem_offset}; TMA needs a multiple of {SMEM_ALIGNMENT}."
        raise TmaError("smem-dst-not-128B-aligned", smem_offset, problem, "Align the buffer to 128 bytes.")
    return coords


def _check_offsets(d: Im2colMap, offsets: Sequence[int] | None) -> tuple[int, ...]:
    count = d.rank - 2
    offsets = (0,) * count if offsets is None else _integers("offsets", offsets)
    limit = 2 ** CORNER_BITS[count]
    if len(offsets) != count or not all(0 <= offset < limit for offset in offsets):
        fix = f"Give one for each of its {count} spatial dimensions, width first, from 0 to {limit - 1}."
        raise TmaError("im2col-offset", offsets, f"{offsets} are not im2col offsets of this descriptor.", fix)
    return offsets
