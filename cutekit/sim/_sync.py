"""Things that warps wait for: barriers of each kind, and queues of asynchronous operations."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cutekit.sim._errors import SimulationError
from cutekit.sim._order import COPY, Clock, join, stamp

if TYPE_CHECKING:
    from cutekit.sim._cta import Cta
    from cutekit.sim._grid import Grid
    from cutekit.sim._warp import Strand, Warp

_MAX_COUNT = 2**20 - 1


class Signal:
    """Something to sleep on. Sleepers that only poll are also woken when nothing else can run."""

    polled = False

    def __init__(self, grid: "Grid", reason: str = "") -> None:
        self.grid = grid
        self.sleepers: dict[Strand, Warp] = {}
        self._reason = reason

    def wake(self) -> None:
        self.grid.progress += 1
        for strand, warp in self.sleepers.items():
            warp.wake(strand)
        self.sleepers.clear()

    def explain(self) -> dict[str, Any]:
        """Fields of a `Wait`."""
        return {"reason": self._reason}


class MBarrier(Signal):
    """An mbarrier. It is also the actor of the copies that complete on it, and ticks once a phase."""

    polled = True

    def __init__(self, cta: "Cta", name: str) -> None:
        super().__init__(cta.grid)
        self.name = name
        self.cta = cta
        self.ticks = 0
        self.expecting = 0  # the stamp of the last statement that gave it bytes to expect
        self._actor = 0
        self._arriving = cta.actors.clock()
        self.clock = cta.actors.clock()  # as of the last completed phase

    def reset(self, count: int, event: int) -> None:
        if not 1 <= count <= _MAX_COUNT:
            raise SimulationError(f"{self.name} is given a count of {count}; it must be from 1 to {_MAX_COUNT}.")
        self.count = self.pending = count
        self.phase = self.expected = self.landed = 0
        self.initialised = event

    @property
    def actor(self) -> int:
        if not self._actor:
            self._actor = self.cta.actors.add(f"a copy that completes on {self.name} of {self.cta.name}", COPY)
        return self._actor

    def arrive(self, count: int, clock: Clock) -> None:
        if count > self.pending:
            raise SimulationError(
                f"{self.name} of {self.cta.name} gets too many arrivals in phase {self.phase}: {count} more, when "
                f"{self.pending} of its {self.count} are missing. Check its count, and how many lanes arrive."
            )
        self.pending -= count
        self._advance(clock)

    def expect(self, size: int, event: int) -> None:
        self.expected += size
        self.expecting = event

    def land(self, size: int, clock: Clock) -> None:
        self.landed += size
        self._advance(clock)

    def _advance(self, clock: Clock) -> None:
        join(self._arriving, clock)
        if self.pending or self.landed != self.expected:
            return
        self.phase += 1
        self.ticks += 1
        self.pending, self.expected, self.landed = self.count, 0, 0
        if self._actor:
            self._arriving[:, self._actor] = stamp(self._actor, self.ticks)
        self.clock = self._arriving.copy()
        self.wake()

    def explain(self) -> dict[str, Any]:
        missing = self.expected - self.landed
        parts = [f"{self.pending} of {self.count} arrivals missing"] * bool(self.pending)
        if missing:
            parts.append(f"{abs(missing)} bytes {'missing' if missing > 0 else 'too many'}")
            parts[-1] += f" ({self.expected} expected, {self.landed} landed)"
        reason = f"{self.name}, phase {self.phase} (parity {self.phase % 2}): {', '.join(parts)}"
        counts = {"missing_arrivals": self.pending, "missing_bytes": missing}
        return {"reason": reason, "barrier": self.name, "phase": self.phase, **counts}


class Round:
    """One use of a `Barrier`."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.warps = 0
        self.needed: int | None = None  # None for all that have not exited
        self.votes = self.voters = 0
        self.done = False


class Barrier(Signal):
    """A barrier that counts whole warps: one of a CTA's sixteen, or the cluster's."""

    def __init__(self, cta: "Cta", name: str, running: Callable[[], int]) -> None:
        super().__init__(cta.grid)
        self.name = name
        self.phase = 0
        self._running = running
        self._new_clock = cta.actors.clock
        self._round = Round(self._new_clock())

    def arrive(self, clock: Clock, needed: int | None = None) -> Round:
        current = self._round
        if current.warps and (needed or self._running()) != (current.needed or self._running()):
            raise SimulationError(
                f"Warps disagree on the size of {self.name}: {32 * (current.needed or self._running())} threads for "
                f"those that came first, and {32 * (needed or self._running())} for this one."
            )
        current.needed = needed
        current.warps += 1
        join(current.clock, clock)
        self.settle()
        return current

    def settle(self) -> None:
        """Ends the round if all are there. A warp that exits can bring that about too."""
        current = self._round
        if current.warps and current.warps >= (current.needed or self._running()):
            current.done = True
            self.phase += 1
            self._round = Round(self._new_clock())
            self.wake()

    def explain(self) -> dict[str, Any]:
        needed = 32 * (self._round.needed or self._running())
        missing = needed - 32 * self._round.warps
        reason = f"{self.name}, phase {self.phase}: {missing} of {needed} threads missing"
        return {"reason": reason, "barrier": self.name, "phase": self.phase, "missing_arrivals": missing}


class Queue:
    """Asynchronous operations that take effect in order, as late as the scheduler likes. It ticks once for each."""

    def __init__(self, cta: "Cta", name: str, mechanism: str) -> None:
        self._grid = cta.grid
        self.actor = cta.actors.add(name, mechanism)
        self.ends = [0]  # for each tick, the nominal time by which it is over
        self._groups: list[int] = []  # the tick at each commit
        self._effects: deque[tuple[int, Callable[[], None]]] = deque()

    @property
    def issued(self) -> int:
        return len(self.ends) - 1

    def next_stamp(self, statement: int) -> int:
        return stamp(self.actor, self.issued + 1, statement)

    def push(self, effect: Callable[[], None], end: int) -> None:
        self.ends.append(max(end, self.ends[-1]))
        self._effects.append((self.issued, effect))
        self._grid.later(self._land_one)

    def _land_one(self) -> None:
        if self._effects:
            self._effects.popleft()[1]()

    def land(self, tick: int) -> None:
        while self._effects and self._effects[0][0] <= tick:
            self._land_one()

    def commit(self) -> None:
        self._groups.append(self.issued)

    def tick_before(self, groups: int) -> int:
        """The last tick outside the latest `groups` committed groups."""
        return self._groups[-1 - groups] if len(self._groups) > groups else 0

    def publish(self, tick: int, clock: Clock) -> Clock:
        """Adds to `clock` that everything up to `tick` is over."""
        clock[:, self.actor] = max(stamp(self.actor, tick), clock[0, self.actor])
        clock[0, 0] = max(self.ends[tick], clock[0, 0])
        return clock
