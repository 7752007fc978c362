"""A CTA's tensor memory: 128 lanes of 512 32-bit columns, who has allocated which, and the loads still in flight."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cutekit.sim._errors import OutOfBounds, SimulationError, TmemLeak
from cutekit.sim._history import History
from cutekit.sim._order import Clock, is_past, tick_of
from cutekit.sim._sync import Signal
from cutekit.sim._values import ALL, Array

if TYPE_CHECKING:
    from cutekit.sim._cta import Cta
    from cutekit.sim._warp import Warp

LANES, COLUMNS = 128, 512
BAND = 16  # Every access covers whole bands of this many lanes.
_AWAIT_LOADS = "Run tcgen05.wait::ld (cute.arch.fence_view_async_tmem_load) after the loads, before the release."
_MEET = "The same warp of both CTAs must run each dealloc, after a barrier and with none that only one has passed."


@dataclass(eq=False)
class Load:
    """A tcgen05.ld. `awaited` and `used` are its warp's stamps at the wait, and at the first use of its values."""

    warp: "Warp"
    event: int
    bands: slice
    columns: Array
    awaited: int = 0
    used: int = 0

    def note_use(self) -> None:
        self.used = self.warp.stamp()


class TensorMemory:
    """The history's rows are bands, each `COLUMNS` wide."""

    def __init__(self, cta: "Cta") -> None:
        self._cta, self._actors = cta, cta.actors
        self._name = f"tensor memory of {cta.name}"
        self._checking = cta.grid.options.check_races
        self.data = np.full((LANES, COLUMNS), ALL, np.uint32)
        self.history = History(LANES // BAND * COLUMNS, cta.actors, self._place, self._checking)
        self.freed = Signal(cta.grid, "free columns of tensor memory")
        self.may_allocate = True
        self.peer: TensorMemory | None = None  # if the two CTAs of a pair allocate together
        self._allocations: dict[int, tuple[int, int]] = {}  # first column -> count, and the stamp
        self._latest: tuple[int, int] | None = None  # the same for the last allocation, even if freed
        self._taken = np.zeros(COLUMNS, bool)
        self._unmet: deque[int] = deque()  # the stamps of paired deallocs that the peer has yet to match
        self._loads: dict[tuple[int, int, int, int], Load] = {}

    def _place(self, cell: int) -> str:
        band, column = divmod(cell, COLUMNS)
        return f"Column {column}, lane {band * BAND} of the {self._name}"

    def check_request(self, w: "Warp", count: int) -> None:
        if count not in (32, 64, 128, 256, 512):
            message = f"tcgen05.alloc asks for {count} columns; it takes a power of two from 32 to 512."
            raise SimulationError(message, kind="tmem-allocation")
        if not self.may_allocate:
            message = "tcgen05.alloc comes after tcgen05.relinquish_alloc_permit. Swap them."
            raise SimulationError(message, kind="tmem-allocation")
        if self._latest and count > self._latest[0]:
            message = f"tcgen05.alloc asks for {count} columns after {self._latest[0]}; a CTA's requests must not grow."
            advice = "Allocate the largest part first, or all columns at once."
            w.report("tmem-allocation", message, advice, ("allocated", self._latest[1]))

    def allocate(self, count: int, event: int) -> int | None:
        """The first column, or None if there is no room yet."""
        for first in range(0, COLUMNS, count):
            if not self._taken[first : first + count].any():
                self._taken[first : first + count] = True
                self._allocations[first] = self._latest = count, event
                self.data[:, first : first + count] = ALL
                return first
        return None

    def free(self, w: "Warp", first: int, count: int) -> None:
        if self._allocations.pop(first, (None,))[0] != count:
            message = f"tcgen05.dealloc frees {count} columns at {first:#x}, which no tcgen05.alloc gave."
            raise SimulationError(message, kind="tmem-allocation")
        self._taken[first : first + count] = False
        self.freed.wake()
        self.write(w, np.s_[:, first : first + count], w.stamp(), w.clock, frees=True)
        if self.peer:
            self._match(w, self.peer)

    def _match(self, w: "Warp", peer: "TensorMemory") -> None:
        """A paired dealloc may or may not wait for the peer's, so neither may depend on the other having ended."""
        if not peer._unmet:
            w.release()  # Whoever has seen the new tick has seen something that comes after this dealloc.
            self._unmet.append(w.stamp())
        elif is_past(other := peer._unmet.popleft(), w.clock):
            message = (
                f"The tcgen05.dealloc of {self._cta.name} can start only after that of {peer._cta.name} has ended. "
                "That one may wait for this one, and the pair then hangs."
            )
            w.report("unmatched-dealloc", message, _MEET, ("freed", other))

    def check(self, first: int, count: int) -> slice:
        """Those columns, which must be allocated."""
        if np.count_nonzero(self._taken[first : first + count]) < count:
            held = ", ".join(f"{at} to {at + n - 1}" for at, (n, _) in self._allocations.items()) or "none"
            raise OutOfBounds(f"Columns {first} to {first + count - 1} of the {self._name} are used; it holds {held}.")
        return slice(first, first + count)

    def check_freed(self) -> None:
        """At the CTA's exit. A pair is judged once both have exited."""
        if self.peer and self.peer._cta.running:
            return
        both = [self, self.peer] if self.peer else [self]
        for tmem in both:
            for event in tmem._unmet:
                message = f"The paired tcgen05.dealloc of {tmem._cta.name} never meets one in the other CTA."
                sites = [self._actors.site("freed", event)]
                raise TmemLeak(message, kind="unmatched-dealloc", advice=_MEET, sites=sites)
        for tmem in both:
            for count, event in tmem._allocations.values():
                raise TmemLeak(
                    f"{count} columns of the {tmem._name} are still allocated when it exits.",
                    advice="Free them with tcgen05.dealloc, once every warp has finished with them.",
                    sites=[self._actors.site("allocated", event)],
                )

    def load(self, w: "Warp", bands: slice, columns: Array) -> Load:
        self.history.read((bands, columns), COLUMNS, w.stamp(), w.clock)
        load = Load(w, w.stamp(), bands, columns)
        if self._checking:
            self._loads[w.index, w.at, bands.start, columns.item(0)] = load
        return load

    def await_loads(self, w: "Warp") -> list[Load]:
        """Ends the warp's loads, and returns them."""
        ended = {key: load for key, load in self._loads.items() if load.warp is w and not load.awaited}
        for key, load in ended.items():
            load.awaited = w.stamp()
            if tick_of(load.awaited) == tick_of(load.event):  # Nobody can have seen the load without its wait.
                del self._loads[key]
        return list(ended.values())

    def write(self, w: "Warp", rows: Any, event: int, clock: Clock, frees: bool = False) -> None:
        self.history.write(rows, COLUMNS, event, clock)
        if not self._loads:
            return
        written = np.zeros((LANES // BAND, COLUMNS), bool)
        written[rows] = True
        for key, load in list(self._loads.items()):
            if written[load.bands, load.columns].any():
                del self._loads[key]
                if is_past(load.event, clock) and not (load.awaited and is_past(load.awaited, clock)):
                    self._overtaken(w, load, clock, frees)

    def _has_warned(self) -> bool:
        """A kernel that never waits gets one warning, not one for each pair of lines."""
        return any(finding.kind == "tmem-load-unawaited" for finding in self._cta.grid.launch.findings)

    def _overtaken(self, w: "Warp", load: Load, clock: Clock, frees: bool) -> None:
        place = self._place(load.bands.start * COLUMNS + load.columns.item(0))
        message = f"{place} is {'freed' if frees else 'overwritten'} with no tcgen05.wait::ld since it was loaded."
        if not (load.used and is_past(load.used, clock)):
            message += " The load may still be in flight."
            w.report("tmem-load-in-flight", message, _AWAIT_LOADS, ("loaded", load.event))
        elif not (frees or load.warp is w or self._has_warned()):
            message += " Its values were used first, but the PTX manual does not let that stand in for the wait."
            w.report("tmem-load-unawaited", message, _AWAIT_LOADS, ("loaded", load.event))
