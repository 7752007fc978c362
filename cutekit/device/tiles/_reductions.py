"""Sums, maxima and minima of a register tile. Its layout says which values, lanes and warps lie along the axis."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cutlass import Int32

from cutekit.device.ptx import TYPE_BYTES, Value, load_words, pairs, ptx, shared_address, store_words
from cutekit.device.sync import current_block, sync_team, thread_index
from cutekit.device.tiles._arithmetic import accumulator_type, larger, smaller
from cutekit.device.tiles._layout import digits

if TYPE_CHECKING:
    from cutekit.device.tiles._registers import RegisterTile

Combine = Callable[[Value, Value], Value]
_COMBINE = {"sum": operator.add, "max": larger, "min": smaller}
_CHAINS = 4  # This many independent chains hide an instruction's latency and keep few values live.


def reduce(tile: "RegisterTile", name: str, axis: int | None) -> "RegisterTile":
    """Every thread that holds a part of a row or column gets its result, with the same bits."""
    if axis not in (None, 0, 1, -1, -2):
        raise ValueError(f"axis is {axis!r}. Pass 1 for each row's {name}, 0 for each column's, or None for one.")
    axes, combine, wide = (0, 1) if axis is None else (axis % 2,), _COMBINE[name], accumulator_type(tile.dtype)
    rows, columns = (1 if i in axes else extent for i, extent in enumerate(tile.shape))
    result = tile._like(wide if name == "sum" else tile.dtype, (rows, columns))

    groups: dict[tuple[int, int], list[Value]] = {offset: [] for offset in result.offsets}
    for (down, right), value in zip(tile.offsets, tile.values, strict=True):
        groups[down * (0 not in axes), right * (1 not in axes)].append(pairs.as_value(value, wide))
    totals = [_fold(combine, values) for values in groups.values()]

    below = 1
    for extent, step in tile._spread.lanes:
        for bit in range(extent.bit_length() - 1) if any(step[i] for i in axes) else ():
            totals = [combine(total, _exchange(total, below << bit)) for total in totals]
        below *= extent
    if any(mode.step[i] for mode in tile._spread.warps for i in axes):
        totals = _across_warps(tile, result._like(wide), axes, combine, totals)
    return result._from_values(totals)


def _fold(combine: Combine, values: Sequence[Value]) -> Value:
    chains = list(values[:_CHAINS])
    for i, value in enumerate(values[_CHAINS:]):
        chains[i % _CHAINS] = combine(chains[i % _CHAINS], value)
    while len(chains) > 1:
        chains = [*chains[2:], combine(*chains[:2])]
    return chains[0]


def _exchange(value: Value, mask: int) -> Value:
    """The value of the lane whose index differs in the bits of `mask`."""
    kind = type(value)
    if kind.width == 64:
        halves = (_exchange(half, mask) for half in ptx("mov.b64 {$0, $1}, $2;", value, returns=[Int32] * 2))
        return ptx("mov.b64 $0, {$1, $2};", *halves, returns=[kind])[0]
    return ptx(f"shfl.sync.bfly.b32 $0, $1, {mask}, 31, 0xffffffff;", value, returns=[kind])[0]


def _across_warps(
    tile: "RegisterTile", result: "RegisterTile", axes: Sequence[int], combine: Combine, totals: Sequence[Value]
) -> list[Value]:
    """Each warp leaves its totals in shared memory, and all combine them in the same order."""
    spread, size, warp = tile._spread, TYPE_BYTES[result.dtype], thread_index() >> 5
    own, parts, writes = 0, 1, True
    for modes, index in ((spread.lanes, thread_index()), (spread.warps, warp)):
        for digit, (extent, step) in zip(digits(modes, index, wraps=True), modes, strict=True):
            if modes is spread.warps and any(step[i] for i in axes):
                own, parts = own + digit * parts, parts * extent
            elif not any(step[i] for i in (0, 1) if i not in axes):
                writes = (digit == 0) & writes
    team_bytes = math.prod(result.shape) * parts * size
    start = team_scratch(spread.team, team_bytes, "A reduction across warps")
    start = start + sum(result.origin()) * parts * size
    places = [start + sum(offset) * parts * size for offset in result.offsets]
    for place, total in zip(places, totals, strict=True):
        store_words("shared", place + own * size, [total], writes, 8 * size)
    sync_team(spread.team)
    kind, run = type(totals[0]), math.gcd(parts, 16 // size)
    found = [
        [
            x
            for at in range(0, parts * size, run * size)
            for x in load_words("shared", place + at, run, kind, bits=8 * size)
        ]
        for place in places
    ]
    sync_team(spread.team)  # The next pass of a loop writes the same memory.
    return [_fold(combine, values) for values in found]


def team_scratch(warps: int, size: int, purpose: str) -> Value:
    """The address of `size` new bytes of shared memory for this team of `warps`."""
    block = current_block()
    if block.memory is None:
        raise ValueError(f"{purpose} needs shared memory. Use it in a cutekit.kernel, or inside open_block.")
    teams, size = block.warps // warps, -(-size // 16) * 16
    start = shared_address(block.memory.allocate(teams * size, name="scratch"))
    return start if teams == 1 else start + (thread_index() >> 5) // warps * size
