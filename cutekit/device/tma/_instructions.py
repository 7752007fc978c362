"""The operands of a tile's instructions, for the multicast rank that issues them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cutlass import Int32, cute

from cutekit.device.ptx import Value, minimum, select
from cutekit.device.sync import lane_index
from cutekit.tensormap._transfer import GATHERED_ROWS
from cutekit.tma import GatherPlan, Instruction, Plan

_LANES = 32


class Operands(NamedTuple):
    """What differs between a tile's instructions."""

    smem_offset: Value
    coords: Sequence[Value]
    offsets: Sequence[Value] = ()  # of an im2col load


def issued_by(part: Value, first_tile: Iterable[Instruction], multicast: int) -> list[Operands]:
    """The instructions of multicast rank `part`, at the first tile."""
    by_rank = [[(i.smem_offset, *i.coords) for i in first_tile if i.cta == rank] for rank in range(multicast)]
    chosen = ([choose(part, values) for values in zip(*ranks, strict=True)] for ranks in zip(*by_rank, strict=True))
    return [Operands(offset, coords) for offset, *coords in chosen]


def tiled(plan: Plan, origin: Sequence[Value], part: Value) -> list[Operands]:
    corner = plan._corner(origin)
    return [
        Operands(offset, [Int32(start + c) for start, c in zip(corner, coords, strict=True)])
        for offset, coords, _ in issued_by(part, plan.instructions(), plan.multicast)
    ]


def four_rows(plan: GatherPlan, origin: Sequence[Any], part: Value) -> list[Operands]:
    """The whole warp calls this, since its lanes share the work of looking rows up."""
    rows, column = origin if len(origin) == 2 else (None, None)
    if not (callable(rows) or (isinstance(rows, (list, tuple)) and len(rows) == plan.tile[0])):
        raise ValueError(
            f"The origin of a gather or scatter is (rows, first column). rows is a list of {plan.tile[0]} values, "
            "or a function from a row of the tile to a row of the matrix."
        )
    ranks = [[group.coords[1] for group in plan._groups if group.cta == rank] for rank in range(plan.multicast)]
    shifts = [firsts[0] for firsts in ranks]  # Each rank's rows are those of rank 0, moved down by so many.
    if callable(rows):
        lookup = _shared_lookup(rows, choose(part, shifts), plan.tile[0])
    else:
        lookup = lambda row: choose(part, [Int32(rows[row + shift]) for shift in shifts])  # noqa: E731
    return [
        Operands(offset, [Int32(column + coords[0]), *(lookup(first + n) for n in range(GATHERED_ROWS))])
        for (offset, coords, _), first in zip(issued_by(part, plan._groups, plan.multicast), ranks[0], strict=True)
    ]


def _shared_lookup(row_of: Callable[[Value], Value], shift: Value, count: int) -> Callable[[int], Value]:
    """Each lane calls `row_of` for one row in 32, so that an index in global memory is read with coalesced loads."""
    looked_up: dict[int, Value] = {}

    def lookup(row: int) -> Value:
        block, lane = divmod(row, _LANES)
        if block not in looked_up:
            looked_up[block] = Int32(row_of(minimum(lane_index() + block * _LANES + shift, count - 1)))
        return cute.arch.shuffle_sync(looked_up[block], lane)

    return lookup


def choose(index: Value, values: Sequence[Value]) -> Value:
    """`values[index]`, for an index that may be known only at run time."""
    chosen: Value = values[0]
    for i, value in enumerate(values[1:], 1):
        if not (isinstance(value, int) and value == values[0]):
            chosen = select(index == i, value, chosen)
    return chosen
