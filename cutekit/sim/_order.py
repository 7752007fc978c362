"""Which access comes before which, by vector clocks. A race is found whether or not this run lost it.

An actor is a warp, a queue of asynchronous operations, or an mbarrier (which stands for the copies that complete on
it). A stamp packs an actor, a tick of that actor, and a statement into one integer. A clock holds the latest stamp of
each actor of the cluster that is known to be in the past. It has two rows: what ordinary instructions may rely on, and
what TMA and the tensor cores may, which leaves out ordinary stores until a proxy fence.

There is no actor 0. Its place in a clock holds the nominal time that timelines show.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from cutekit.sim._errors import KINDS, Site, Unsupported
from cutekit.sim._values import Array

if TYPE_CHECKING:
    from cutekit.sim._grid import Grid

Clock: TypeAlias = Array
Cited: TypeAlias = tuple[str, int]  # what an access did, such as "read", and its stamp
Hint: TypeAlias = Callable[[int], tuple[str, list[Cited]]]
GENERIC, ASYNC = 0, 1
_STATEMENT_BITS, _TICK_BITS = 20, 28
ACTOR_SHIFT = _STATEMENT_BITS + _TICK_BITS
_ANY_STATEMENT = 2**_STATEMENT_BITS - 1
NEVER = 2**_TICK_BITS - 1  # the tick of a copy that is still in flight
WARP, COPY = "warp", "copy"  # mechanisms; those of queues are named after their instructions


def stamp(actor: int, tick: int, statement: int = _ANY_STATEMENT) -> int:
    return actor << ACTOR_SHIFT | tick << _STATEMENT_BITS | statement


def tick_of(event: int) -> int:
    return event >> _STATEMENT_BITS & NEVER


def statement_of(event: int) -> int:
    return event & _ANY_STATEMENT


def is_past(event: int, clock: Clock) -> bool:
    return bool(clock[GENERIC, event >> ACTOR_SHIFT] >= event)


def join(clock: Clock, other: Clock) -> None:
    np.maximum(clock, other, out=clock)


class Actors:
    """The actors of one cluster. Each has a name, and a mechanism, which decides how others must wait for it."""

    def __init__(self, capacity: int, grid: "Grid") -> None:
        self._capacity = capacity
        self.grid = grid
        self._names, self._mechanisms = [""], [""]
        self.hints: dict[int, Hint] = {}  # what an actor can add to a finding about one of its accesses
        self.barrier_stamps: dict[int, list[int]] = defaultdict(list)  # of each warp's named and cluster barriers

    def add(self, name: str, mechanism: str = WARP) -> int:
        if len(self._names) == self._capacity:
            raise Unsupported(f"The simulator follows at most {self._capacity} warps, queues and mbarriers here.")
        self._names.append(name)
        self._mechanisms.append(mechanism)
        return len(self._names) - 1

    def clock(self) -> Clock:
        return np.zeros((2, self._capacity), np.int64)

    def mechanism(self, event: int) -> str:
        return self._mechanisms[event >> ACTOR_SHIFT]

    def hint(self, event: int) -> tuple[str, list[Cited]]:
        hint = self.hints.get(event >> ACTOR_SHIFT)
        return hint(event) if hint else ("", [])

    def passed_barrier(self, event: int, clock: Clock) -> bool:
        """Whether the warp came to a named or cluster barrier after `event`, and that is in the past."""
        stamps = self.barrier_stamps[event >> ACTOR_SHIFT]
        index = bisect.bisect_left(stamps, event >> _STATEMENT_BITS << _STATEMENT_BITS)
        return index < len(stamps) and is_past(stamps[index], clock)

    def site(self, role: str, event: int) -> Site:
        return self.grid.program.statements[statement_of(event)].site(role, self._names[event >> ACTOR_SHIFT])

    def describe(self, event: int) -> str:
        return f"{self._names[event >> ACTOR_SHIFT]}\n    {self.site('', event).place}"

    def report(self, kind: str, message: str, advice: str, *cited: Cited) -> None:
        """Reports a finding after which the kernel could run on. Whether it does is for the launch's options."""
        if not self.grid.recurs(kind, *(statement_of(event) for _, event in cited)):
            sites = [self.site(*access) for access in cited]
            self.grid.found(KINDS[kind].error(message, kind=kind, advice=advice, sites=sites))
