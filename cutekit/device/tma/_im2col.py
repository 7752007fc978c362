"""From an output pixel and a filter tap to the coordinates and offsets of an im2col instruction."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Int16, Int32, Int64, Uint32, Uint64

from cutekit.device.ptx import Value, divide
from cutekit.device.tma._descriptor import Im2colExtents
from cutekit.device.tma._instructions import Operands, issued_by
from cutekit.tma import Im2colPlan

# A tap's number times a filter's extent stays far below 2^30, which makes the reciprocal exact.
_RECIPROCAL_BITS = 30


class Walk(NamedTuple):
    """What a kernel needs to know of one spatial dimension."""

    outputs: Value
    stride: Value
    lower_corner: Value
    filter: Value
    reciprocal: Value  # of `filter`, rounded up
    dilation: Value


class FirstPixel(NamedTuple):
    """Where in the image a tile's instructions start, from `TmaTensor.locate`."""

    instructions: Sequence[Operands]  # whose first coordinate counts channels from the tile's first


def walks(extents: Im2colExtents) -> tuple[Walk, ...]:
    """Width first. The host works these out once for each launch."""
    found = []
    for extent, lower, upper, stride, filter, dilation in zip(extents.global_dim[1:-1], *extents[2:], strict=True):
        outputs = (Int64(extent) - 1 + Int64(upper) - Int64(lower)) // Int64(stride) + 1
        reciprocal = (2**_RECIPROCAL_BITS - 1 + Int32(filter)) // Int32(filter)
        found.append(Walk(*map(Int32, (outputs, stride, lower, filter, reciprocal, dilation))))
    return tuple(found)


def locate(plan: Im2colPlan, dimensions: Sequence[Walk], pixel: Value, part: Value) -> FirstPixel:
    found = []
    for offset, (channel, row), _ in issued_by(part, plan._matrix.instructions(), plan.multicast):
        rest, base = Int32(pixel + row), []
        for walk in dimensions:
            rest, along = divide(rest, walk.outputs)
            base.append(walk.lower_corner + along * walk.stride)
        found.append(Operands(offset, [channel, *base, rest]))
    return FirstPixel(found)


def instructions(
    plan: Im2colPlan, dimensions: Sequence[Walk], origin: Sequence[Any], part: Value, store: bool
) -> list[Operands]:
    if len(origin) != 3 - store:
        wanted = (
            "store is (first pixel, first channel)" if store else "load is (first output pixel, first channel, tap)"
        )
        raise ValueError(f"The origin of an im2col {wanted}, but this one has {len(origin)} entries.")
    start = origin[0] if isinstance(origin[0], FirstPixel) else locate(plan, dimensions, origin[0], part)
    offsets = () if store else _offsets(dimensions, origin[2])
    return [
        Operands(offset, [Int32(origin[1] + channel), *base], offsets)
        for offset, (channel, *base), _ in start.instructions
    ]


def _offsets(dimensions: Sequence[Walk], tap: Any) -> list[Value]:
    """A tap is a number, or an index along each dimension in torch's order."""
    if isinstance(tap, (tuple, list)):
        if len(tap) != len(dimensions):
            raise ValueError(f"A tap of this filter has {len(dimensions)} indices, not {len(tap)}. Or give its number.")
        indices = list(tap[::-1])
    else:
        indices, rest = [], Int32(tap)
        for walk in dimensions[:-1]:
            quotient = Int32(Uint64(Uint32(rest)) * Uint64(Uint32(walk.reciprocal)) >> _RECIPROCAL_BITS)
            indices.append(rest - quotient * walk.filter)
            rest = quotient
        indices.append(rest)
    return [Int16(index * walk.dilation) for index, walk in zip(indices, dimensions, strict=True)]
