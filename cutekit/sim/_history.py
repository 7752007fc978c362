"""Who last wrote and read each part of shared or tensor memory, which is how races in them are found."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cutekit.sim._advice import FENCE, how_to_order
from cutekit.sim._dataflow import may_outlast_release
from cutekit.sim._order import ACTOR_SHIFT, GENERIC, NEVER, WARP, Actors, Cited, Clock, is_past, stamp, statement_of
from cutekit.sim._values import Array

_UNWRITTEN = stamp(0, NEVER)  # It is in no clock's past, so the check for races finds it at no further cost.
_LOADS_IN_FLIGHT = (
    f"Run {FENCE} in the warp that reads, after its loads and before it releases the buffer. "
    "Without it, an mbarrier's arrive does not wait for the loads."
)
_LOADS_OVER = (
    "The loads are over by then, since a barrier or a store has waited for them. But the PTX manual still asks for "
    f"{FENCE} after them."
)


class History:
    """For each cell of a memory, its last write and each actor's last read and last atomic update.

    Accesses are given as `rows`, any NumPy index into the memory seen as rows of `width` cells. If `unwritten` is
    given, it is told the cells and the stamp of each read of what nobody has written.
    """

    def __init__(
        self,
        cells: int,
        actors: Actors,
        place: Callable[[int], str],
        checking: bool,
        unwritten: Callable[[Array, int], None] | None = None,
    ) -> None:
        self._actors = actors
        self._place = place
        self._checking = checking
        self._unwritten = unwritten
        self._writes = np.full(cells, _UNWRITTEN) if unwritten else np.zeros(cells, np.int64)
        self._reads: dict[int, Array] = {}
        self._latest_read: dict[int, int] = {}
        self._updates: dict[int, Array] = {}

    def read(self, rows: Any, width: int, event: int, clock: Clock, proxy: int = GENERIC) -> None:
        """Records a read, and reports it unless the writes that it sees are in the past."""
        self.check_read(rows, width, clock, proxy, event)
        actor = event >> ACTOR_SHIFT
        if actor not in self._reads:
            self._reads[actor] = np.zeros(len(self._writes), np.int64)
        self._reads[actor].reshape(-1, width)[rows] = self._latest_read[actor] = event

    def check_read(self, rows: Any, width: int, clock: Clock, proxy: int = GENERIC, event: int = 0) -> None:
        """`event` is the read's stamp, if it is not that of the running warp."""
        if not self._checking:
            return
        if self._updates:
            self._check_updates("read", rows, width, clock, event)
        self._check_writes_before_read(rows, width, clock, proxy, event)

    def _check_writes_before_read(self, rows: Any, width: int, clock: Clock, proxy: int, event: int) -> None:
        writes = _take(self._writes, rows, width)
        late = clock[proxy].take(writes >> ACTOR_SHIFT) < writes
        if not np.count_nonzero(late):
            return
        now = "read", event or self._actors.grid.warp.stamp()
        if self._unwritten and np.count_nonzero(fresh := writes == _UNWRITTEN):
            self._unwritten(self._cells(rows, width)[fresh], now[1])
            late &= ~fresh
        for cell, write in self._distinct(rows, width, writes, late, clock):
            if is_past(write, clock):
                message = f"{self._place(cell)} is read with no proxy fence since the write."
                advice = f"Run {FENCE} after the stores, before the barrier."
                self._actors.report("missing-fence", message, advice, now, ("written", write))
            else:
                self._race(
                    cell, "is read too early: nothing orders this read after the write.", now, ("written", write)
                )

    def write(self, rows: Any, width: int, event: int, clock: Clock, proxy: int = GENERIC) -> None:
        """Records a write, and reports it unless all other accesses are in the past."""
        self.check_write(rows, width, clock, proxy, event)
        self.mark(rows, width, event)

    def check_write(self, rows: Any, width: int, clock: Clock, proxy: int = GENERIC, event: int = 0) -> None:
        if self._updates:
            self._check_updates("written", rows, width, clock, event)
        self._check_accesses_before_write(rows, width, clock, proxy, event)

    def check_update(self, rows: Any, width: int, clock: Clock) -> None:
        """For an atomic operation, which races with every access but its own kind."""
        if self._checking:
            self._check_accesses_before_write(rows, width, clock, GENERIC, 0)
            self._check_writes_before_read(rows, width, clock, GENERIC, 0)
            self.define(rows, width)

    def mark_update(self, rows: Any, width: int, event: int) -> None:
        if self._checking:
            if event >> ACTOR_SHIFT not in self._updates:
                self._updates[event >> ACTOR_SHIFT] = np.zeros(len(self._writes), np.int64)
            self._updates[event >> ACTOR_SHIFT].reshape(-1, width)[rows] = event

    def _check_updates(self, role: str, rows: Any, width: int, clock: Clock, event: int) -> None:
        for actor, table in self._updates.items():
            updates = _take(table, rows, width)
            if np.count_nonzero(late := updates > clock[GENERIC, actor]):
                now = role, event or self._actors.grid.warp.stamp()
                for cell, update in self._distinct(rows, width, updates, late, clock):
                    problem = f"is {role} too early: nothing orders this after the atomic update."
                    self._race(cell, problem, now, ("updated", update))

    def _check_accesses_before_write(self, rows: Any, width: int, clock: Clock, proxy: int, event: int) -> None:
        for role, events, late in self._late(rows, width, clock, proxy):
            now = "written", event or self._actors.grid.warp.stamp()
            for cell, other in self._distinct(rows, width, events, late, clock):
                if not is_past(other, clock):
                    access = "read" if role == "read" else "write"
                    problem = f"is overwritten too early: nothing orders this write after the {access}."
                    self._race(cell, problem, now, (role, other))
                elif self._actors.mechanism(other) == WARP:
                    self._unfenced_refill(cell, now, other, clock)

    def is_free(self, rows: Any, width: int, clock: Clock) -> bool:
        """Whether an ordinary write is sure to race with nothing."""
        return not self._updates and not self._late(rows, width, clock, GENERIC)

    def mark(self, rows: Any, width: int, event: int) -> None:
        """Records a write without a check. With a stamp of 0, it races with nothing later either."""
        self._writes.reshape(-1, width)[rows] = event

    def define(self, rows: Any, width: int) -> None:
        """Notes that the cells have been written, by something that races with nothing."""
        writes = self._writes.reshape(-1, width)
        writes[rows] = np.where(writes[rows] == _UNWRITTEN, 0, writes[rows])

    def last_write(self, cell: int) -> int:
        return self._writes.item(cell)

    def _late(self, rows: Any, width: int, clock: Clock, proxy: int) -> list[tuple[str, Array, Array]]:
        """The accesses that are not in a write's past: what they did, their stamps, and which of those are late."""
        if not self._checking:
            return []
        found, past = [], clock[proxy]
        for actor, latest in self._latest_read.items():
            if latest > past[actor]:
                reads = _take(self._reads[actor], rows, width)
                if np.count_nonzero(late := reads > past[actor]):
                    found.append(("read", reads, late))
        writes = _take(self._writes, rows, width)
        late = clock[GENERIC].take(writes >> ACTOR_SHIFT) < writes
        if np.count_nonzero(late) and np.count_nonzero(late := late & (writes != _UNWRITTEN)):
            found.append(("written", writes, late))
        return found

    def _cells(self, rows: Any, width: int) -> Array:
        if isinstance(rows, np.ndarray | int):
            return np.add.outer(rows * width, np.arange(width))
        return np.arange(len(self._writes)).reshape(-1, width)[rows]

    def _distinct(self, rows: Any, width: int, events: Array, late: Array, clock: Clock) -> Iterator[tuple[int, int]]:
        """A cell and a stamp for each statement among the late accesses, those that are outright races first."""
        stamps, firsts = np.unique(events[late], return_index=True)
        found = {(is_past(e, clock), statement_of(e)): (k, e) for k, e in zip(firsts, stamps.tolist(), strict=True)}
        for _, (first, event) in sorted(found.items()):
            yield int(self._cells(rows, width)[late][first]), event

    def _race(self, cell: int, problem: str, now: Cited, other: Cited) -> None:
        actors = self._actors
        hint, more = actors.hint(other[1])
        advice = how_to_order(actors.mechanism(other[1]), actors.mechanism(now[1]), now[0] == other[0])
        actors.report("race", f"{self._place(cell)} {problem}", hint + advice, now, other, *more)

    def _unfenced_refill(self, cell: int, now: Cited, read: int, clock: Clock) -> None:
        message = f"{self._place(cell)} is refilled by a copy with no proxy fence since it was read."
        actors = self._actors
        if actors.passed_barrier(read, clock) or not may_outlast_release(actors.grid.program, statement_of(read)):
            actors.report("unfenced-refill", message, _LOADS_OVER, now, ("read", read))
        else:
            actors.report("missing-fence", message, _LOADS_IN_FLIGHT, now, ("read", read))


def _take(table: Array, rows: Any, width: int) -> Array:
    table = table.reshape(-1, width)
    return table.take(rows, 0) if type(rows) is np.ndarray else table[rows]
