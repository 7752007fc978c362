"""Prints a register tile from inside a kernel."""

from typing import TYPE_CHECKING

from cutlass import cute

from cutekit.device.ptx import ELEMENT_BYTES, TYPE_BYTES, load_words, loop, pairs, store_words, when
from cutekit.device.sync import WARP, sync_team, thread_index
from cutekit.device.tiles._arithmetic import accumulator_type
from cutekit.device.tiles._reductions import team_scratch

if TYPE_CHECKING:
    from cutekit.device.tiles._registers import RegisterTile

_LINE = 16  # elements; a printf takes at most 32 arguments


def print_tile(tile: "RegisterTile", label: str) -> None:
    """Each row in turn goes through shared memory to one thread, so that the lines come out in order."""
    if not isinstance(label, str) or not label.isprintable() or set(label) & set("%{}"):
        raise ValueError(f"label is {label!r}. Pass one line of text without %, {{ or }}.")
    dtype, team, (rows, columns) = accumulator_type(tile.dtype), tile._spread.team, tile.shape
    size, kind, values = TYPE_BYTES[dtype], pairs.register_kind(dtype), tile.to(dtype).values
    scratch, (first_row, first_column) = team_scratch(team, columns * size, "Printing a tile"), tile.origin()
    is_first = tile._spread.is_first_copy()
    form = " %10.5g" if dtype in ELEMENT_BYTES else " %10lld" if size == 8 else " %10d"
    for row in loop(0, rows):
        for (down, right), value in zip(tile.offsets, values, strict=True):
            is_own = (first_row + down == row) & is_first
            store_words("shared", scratch + (first_column + right) * size, [value], is_own, 8 * size)
        sync_team(team)
        with when(thread_index() % (team * WARP) == 0):
            for start in range(0, columns, _LINE):
                line = range(start, min(start + _LINE, columns))
                elements = [load_words("shared", scratch + i * size, 1, kind, bits=8 * size)[0] for i in line]
                cute.printf(f"{label}[%d, {line.start}:{line.stop}]{form * len(line)}", row, *elements)
        sync_team(team)
