"""A float32 product of shared tiles without the tensor cores, so with float32's own range and rounding."""

import itertools
import math
from collections.abc import Sequence

from cutekit.device.ptx import Registers, Value, fabs, load_words, loop, ptx, select
from cutekit.device.tiles import RegisterTile, SharedTile

_PIECE = 32  # of K, which is summed apart
_WORDS = 4  # in the widest load


class FmaSums:
    """Adds products into `totals`, which begin as zeros.

    If `is_long`, what is rounded off as a piece joins the totals begins the next piece's sum, as in Kahan's method.
    The error then does not grow with K.
    """

    def __init__(self, totals: RegisterTile, is_long: bool) -> None:
        self._tile, self._totals = totals, totals.registers
        self._lost = Registers(len(self._totals), fill=0.0) if is_long else None

    def add(self, a: SharedTile, b: SharedTile) -> None:
        """`totals += a @ b.T`."""
        depth = math.gcd(a.shape[1], _PIECE)
        if depth == a.shape[1] and self._lost is None:
            self._totals.assign(self._piece(list(self._totals), a, b, 0, depth))
            return
        for first in loop(0, a.shape[1], depth):
            piece = self._piece(list(self._lost or [0.0] * len(self._totals)), a, b, first, depth)
            for i, value in enumerate(piece):
                before = self._totals[i]
                self._totals[i] = after = before + value
                if self._lost:
                    self._lost[i] = select(fabs(after) < math.inf, value - (after - before), 0.0)

    def _piece(self, sums: list[Value], a: SharedTile, b: SharedTile, first: Value, depth: int) -> list[Value]:
        offsets, origin, count = self._tile.offsets, self._tile.origin(), len(sums)
        rows, columns = (sorted(set(side)) for side in zip(*offsets, strict=True))
        places = [(count + rows.index(row), count + len(rows) + columns.index(column)) for row, column in offsets]
        text = "\n\t".join(f"fma.rn.f32 ${i}, ${left}, ${right}, ${i};" for i, (left, right) in enumerate(places))
        for k in range(0, depth, _WORDS):
            left, right = _load(a, (origin[0], first), rows, k), _load(b, (origin[1], first), columns, k)
            for x, y in zip(left, right, strict=True):
                sums = ptx(text, *x, *y, updates=sums)
        return sums


def _load(tile: SharedTile, origin: tuple[Value, Value], rows: list[int], k: int) -> list[Sequence[Value]]:
    """For each of the next few steps along K, the thread's element in each of its rows."""

    def words(row: int, column: int, count: int) -> list[Value]:
        return load_words("shared", tile.address_near(origin, (row, column)), count)

    if tile.major == 1:
        return list(zip(*(words(row, k, _WORDS) for row in rows), strict=True))
    width = 2 if rows[1:2] == [1] else 1
    return [list(itertools.chain(*(words(row, k + i, width) for row in rows[::width]))) for i in range(_WORDS)]
