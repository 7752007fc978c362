"""Races between the lanes of one warp, which need not run in step between the instructions at which they meet."""

from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np

from cutekit.sim._order import stamp
from cutekit.sim._values import ALL, LANES, Array, members

if TYPE_CHECKING:
    from cutekit.sim._warp import Warp

ADVICE = "Lanes need not run in step. Put cute.arch.sync_warp() between the two accesses."
_MAX_PENDING = 256


class _Accesses:
    """Reads or writes of shared memory. They enter the table only when something is checked against them."""

    def __init__(self, role: str, cells: int) -> None:
        self.role = role
        self.pending: list[tuple[Any, int, int, int]] = []  # rows, their width, lanes, statement
        self.entered: list[tuple[Any, int]] = []
        self._size = cells
        self._table: Array | None = None  # for each cell, its last statement above a mask of its lanes

    def table(self) -> Array:
        if self._table is None:
            self._table = np.zeros(self._size, np.int64)
        for rows, width, mask, at in self.pending:
            cells = self._table.reshape(-1, width)
            if type(rows) is int:
                cells[rows] = at << LANES | mask
            elif len(set(rows.tolist())) == len(rows):
                cells[rows] = _bits(mask) + (at << LANES)
            else:
                cells[rows] = at << LANES
                np.bitwise_or.at(cells, rows, _bits(mask))
            self.entered.append((rows, width))
        self.pending.clear()
        if len(self.entered) > _MAX_PENDING:
            self.entered[:] = [(slice(None), 1)]
        return self._table

    def clear(self) -> None:
        if self._table is not None:
            for rows, width in self.entered:
                self._table.reshape(-1, width)[rows] = 0
        self.pending.clear()
        self.entered.clear()


class LaneOrder:
    """What the lanes of a warp have done in their CTA's shared memory since they last met."""

    def __init__(self, warp: "Warp") -> None:
        self._warp = warp
        cells = len(warp.cta.shared.data) // warp.cta.shared.granule
        self._reads, self._writes = _Accesses("read", cells), _Accesses("written", cells)
        self.is_empty = True
        self._copies: deque[tuple[int, tuple[Any, int, int, int]]] = deque(maxlen=_MAX_PENDING)  # with their ticks

    def meet(self) -> None:
        self._reads.clear()
        self._writes.clear()
        self.is_empty = True

    def read(self, rows: Any, width: int, mask: int) -> None:
        if self._writes.pending or self._writes.entered:
            self._check("read", self._writes, rows, width, mask)
        self._note(self._reads, rows, width, mask)

    def write(self, rows: Any, width: int, mask: int, old: Array, new: Array) -> None:
        """A store that changes nothing is harmless."""
        if not self.is_empty and old.tobytes() != new.tobytes():
            for earlier in (self._reads, self._writes):
                if earlier.pending or earlier.entered:
                    self._check("written", earlier, rows, width, mask)
        self._note(self._writes, rows, width, mask)

    def start_copy(self, tick: int, rows: Array, width: int, mask: int) -> None:
        """A cp.async counts as its lane's write from the wait that covers it."""
        self._copies.append((tick, (rows, width, mask, self._warp.at)))

    def finish_copies(self, tick: int) -> None:
        while self._copies and self._copies[0][0] <= tick:
            self._writes.pending.append(self._copies.popleft()[1])
            self.is_empty = False

    def hand_over_copies(self) -> None:
        """An mbarrier now says when the copies so far have landed, to every lane."""
        self._copies.clear()

    def check_copy(self, rows: Array, width: int) -> None:
        """For a bulk copy out of shared memory, which the running lanes issue."""
        if self._writes.pending or self._writes.entered:
            lanes = self._writes.table().reshape(-1, width).take(rows, 0)
            if np.count_nonzero(others := (lanes != 0) & (lanes & self._warp.mask == 0)):
                self._report("read", self._writes, rows, width, self._warp.mask, lanes, others)

    def _note(self, accesses: _Accesses, rows: Any, width: int, mask: int) -> None:
        self.is_empty = False
        accesses.pending.append((rows, width, mask, self._warp.at))
        if len(accesses.pending) > _MAX_PENDING:
            accesses.table()

    def _check(self, role: str, earlier: _Accesses, rows: Any, width: int, mask: int) -> None:
        lanes = earlier.table().reshape(-1, width).take(rows, 0)
        if not np.count_nonzero(lanes):
            return
        own = _bits(mask)
        # Lanes that stored to one place together stored one value, so each of them may rely on it.
        others = (lanes != 0) & (lanes & own == 0) if earlier is self._writes else lanes & ALL & ~own != 0
        if np.count_nonzero(others):
            self._report(role, earlier, rows, width, mask, lanes, others)

    def _report(
        self, role: str, earlier: _Accesses, rows: Any, width: int, mask: int, lanes: Array, bad: Array
    ) -> None:
        w = self._warp
        k, part = np.argwhere(bad)[0].tolist()
        entry = int(np.broadcast_to(lanes, bad.shape)[k, part])
        lane = int(members(mask)[k if len(bad) == mask.bit_count() else 0])
        other = int(members(entry & ALL & ~(1 << lane))[0])
        offset = ((rows if type(rows) is int else int(rows[k])) * width + part) * w.cta.shared.granule
        message = (
            f"{w.cta.place(offset)} is {role} by lane {lane}, with no sync since lane {other} {_past(earlier)} it."
        )
        w.cta.actors.report(
            "lane-race", message, ADVICE, (role, w.stamp()), (earlier.role, stamp(w.actor, 0, entry >> LANES))
        )


def _past(accesses: _Accesses) -> str:
    return "read" if accesses.role == "read" else "wrote"


def _bits(mask: int) -> Array:
    """A column with the bit of each lane in `mask`."""
    return (1 << members(mask))[:, None]
