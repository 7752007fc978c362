"""Whether a scheme is legal and moves exactly its tile, at every tile of the tensor.

Everything is decided from extents and strides, so the cost does not depend on the tensor's size.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from fractions import Fraction

from cutekit._planner._scheme import Dimension, Scheme, span
from cutekit._planner._tiling import Mode, Tiling
from cutekit.tensormap._error import Violation
from cutekit.tensormap._formats import format_of
from cutekit.tensormap._transfer import CHUNK, SMEM_ALIGNMENT

COORDINATE_LIMIT = 2**31


def faults(scheme: Scheme) -> Iterator[Violation]:
    """What is wrong with a scheme, the most basic fault first."""
    yield from driver_faults(scheme, scheme.tiling.modes)
    yield from _narrow_rows(scheme)
    yield from _misaligned_starts(scheme)
    for dim in scheme.dims:
        yield from shared_dimension_faults(scheme.tiling, dim)


def driver_faults(scheme: Scheme, modes: Sequence[Mode]) -> Iterator[Violation]:
    """The descriptor's violations, in terms of the layouts rather than of fields that the user never chose."""
    t = scheme.tiling
    for violation in scheme.descriptor(modes).violations():
        if violation.rule in ("stride-alignment", "stride-range"):
            outer = [modes[piece.mode] for dim in scheme.dims[1:] for piece in dim]
            yield next(stride_faults(outer, t.dtype), violation)
        else:
            fix = {
                "box-extent": "Use a tile of at most 256 along that mode, or one that cuts into equal boxes that are "
                "each a multiple of 128 bytes.",
                "box-inner-bytes": f"Make the tile's contiguous mode a multiple of {CHUNK} bytes.",
                "packed-box": "Make the tile's contiguous mode a multiple of 128 values, each with a byte of smem.",
                "swizzle-span": f"Tile shared memory from atoms with rows of {t.span} bytes, as tile_to_shape does.",
            }
            yield dataclasses.replace(violation, fix=fix.get(violation.rule, violation.fix))


def stride_faults(modes: Sequence[Mode], dtype: str, row: str = "row") -> Iterator[Violation]:
    kind = format_of(dtype)
    multiple = Fraction(kind.alignment, kind.size).numerator
    for mode in modes:
        elements = mode.stride or 0
        stride = elements * kind.size
        if stride < 0:
            problem = f"{mode.name} has a stride of {stride} bytes; TMA cannot walk backwards."
            yield Violation("stride-range", stride, problem, "Plan on the unflipped tensor, or copy this view first.")
        elif stride % kind.alignment:
            problem = f"{row}s along {mode.name} are {stride} bytes apart; TMA needs a multiple of {kind.alignment}."
            fix = f"Pad each {row} to {elements + -elements % multiple} {dtype} elements."
            yield Violation("stride-alignment", stride, problem, fix)


def _narrow_rows(scheme: Scheme) -> Iterator[Violation]:
    row, swizzle = scheme.box_dim[0] * scheme.tiling.shared_itemsize, scheme.tiling.span
    pitches = [dim[0].smem for dim, box in zip(scheme.dims[1:], scheme.box_dim[1:], strict=True) if box > 1]
    if row < swizzle and pitches and pitches[0] != swizzle:
        problem = (
            f"the box's rows are {row} bytes, but under a {swizzle}-byte swizzle the hardware gives each row "
            f"{swizzle} bytes of shared memory, so they would land in the wrong places and overrun the buffer."
        )
        narrower = {32: "Sw<1,4,3>", 64: "Sw<2,4,3>"}.get(row, "no swizzle")
        fix = f"Use {narrower}, or make the tile's rows {swizzle} bytes."
        yield Violation("inner-box-narrower-than-swizzle", row, problem, fix)


def _misaligned_starts(scheme: Scheme) -> Iterator[Violation]:
    axes = scheme.ctas + scheme.repeats
    for axis in axes:
        if axis.smem_offset % SMEM_ALIGNMENT:
            problem = (
                f"the tile needs several instructions, and one would start at byte {axis.smem_offset} of shared "
                f"memory; TMA needs a multiple of {SMEM_ALIGNMENT}."
            )
            fix = "Space the boxes by a multiple of 128 bytes. Against bank conflicts, swizzle instead of padding."
            if axis in scheme.ctas:
                fix = "Use a larger tile, or multicast to fewer CTAs."
            yield Violation("smem-dst-not-128B-aligned", axis.smem_offset, problem, fix)
    kind = format_of(scheme.tiling.dtype)
    multiple = kind.coordinate_step * kind.size
    for step in (*(axis.coords for axis in axes), *scheme.tile_steps):
        if (start := step[0] * kind.size) % multiple:
            problem = f"some boxes would start {start} bytes into dimension 0; TMA needs a multiple of {multiple}."
            fix = f"Pad the tensor's strides to multiples of {multiple} bytes."
            yield Violation("coordinate-alignment", start, problem, fix)


def shared_dimension_faults(t: Tiling, dim: Dimension) -> Iterator[Violation]:
    """What goes wrong when several modes share one dimension, which has one stride and one bound for them all."""
    if len(dim) == 1:
        return
    modes = [t.modes[piece.mode] for piece in dim]
    names = " and ".join(mode.name for mode in modes)
    fewer = "Merge or slice away modes, so that at most five are left."
    if not t.is_static:
        yield Violation("rank", len(t.modes), f"{names} would share a dimension, but are not known yet.", fewer)
        return
    extent, stride = span(modes)
    box = 1
    for piece, mode in zip(dim, modes, strict=True):
        if piece.size > 1 and mode.stride != box * stride:
            problem = f"{names} would share a dimension, whose one stride cannot walk the box along {mode.name}."
            yield Violation("rank", len(t.modes), problem, fewer)
        box *= piece.size
    if extent > COORDINATE_LIMIT or (stride == 0 and box > extent):
        problem = f"{names} would share a dimension of extent {extent}, in which not every element can be reached."
        yield Violation("extent", extent, problem, fewer)
    for mode in modes:
        # The first coordinate past the mode's end must be past the dimension's end too.
        if mode.is_ragged and (mode.extent or 0) * (mode.stride or 0) <= (extent - 1) * stride:
            yield not_clipped(mode, f"it shares a dimension with others ({names})")


def not_clipped(mode: Mode, because: str) -> Violation:
    problem = (
        f"a tile of {mode.tile} overhangs {mode.name}, of extent {mode.extent or '?'}, and would not be clipped there "
        f"since {because}: loads would bring other elements instead of zeros, and stores would overwrite them."
    )
    return Violation("oob-not-clipped", mode.extent, problem, "Use a tile that divides the mode, or fewer modes.")
