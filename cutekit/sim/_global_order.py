"""Races in global memory.

Within a cluster, its clocks say what comes first. Between clusters only flags do: each strong write to global memory
leaves a `_Release` at its address, and each strong read notes the latest one there. Those notes are searched only when
two clusters really touch the same bytes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cutekit.sim._advice import BULK, how_to_wait
from cutekit.sim._errors import Race
from cutekit.sim._memory import MAX_FOLLOWED_BYTES, Memory
from cutekit.sim._order import ACTOR_SHIFT, Actors, Clock, is_past, statement_of
from cutekit.sim._values import Array

if TYPE_CHECKING:
    from cutekit.sim._grid import Grid

READ, WRITE, ATOMIC = "read", "written", "updated atomically"
_CONFLICTS = {READ: (WRITE, ATOMIC), WRITE: (WRITE, READ, ATOMIC), ATOMIC: (WRITE, READ)}
_MAX_PENDING = 4096
_INDEX_BITS = 32
_BETWEEN_CTAS = (
    "CTAs run in no fixed order. Give each its own elements, use atomics for all accesses, or pass a flag: a release "
    "after the first access, and an acquire before the second."
)
_IN_A_CLUSTER = "Put a barrier between them (the cluster's, for two CTAs), use atomics, or give each its own elements."
_UNFENCED = (
    "A flag orders them, but nothing releases the write. Put cute.arch.fence_acq_rel_gpu() before the flag is set, or "
    "set it with sem='release' and scope='gpu'."
)


class _Release(NamedTuple):
    """A strong write to a flag: what was in its past, what of that a fence had covered, and the write before it."""

    actors: Actors
    clock: Clock
    fenced: Clock | None
    previous: "_Release | None"


class _Shadow:
    """For each cell of a buffer and each kind of access, the latest one. For those that may overlap, also the latest
    by another actor. An entry has the actor's number above the access's index in `GlobalOrder.events`."""

    def __init__(self, size: int) -> None:
        self.size, self.granule = size, 32
        self.tables: dict[str, list[Array]] = {}
        self.pending: list[tuple[Any, int, int]] = []  # reads, while nothing has been written
        self.is_written = False

    def width(self, size: int) -> int:
        """Cells in an access of `size` bytes, after making them small enough for it."""
        if size < self.granule:
            for tables in self.tables.values():
                tables[:] = [table.repeat(self.granule // size) for table in tables]
            self.granule = size
        return size // self.granule

    def enter(self, role: str, rows: Any, width: int, entry: int) -> None:
        if role not in self.tables:
            self.tables[role] = [np.zeros(self.size // self.granule, np.int64) for _ in range(1 + (role != WRITE))]
        latest, *other = (table.reshape(-1, width) for table in self.tables[role])
        if other and np.count_nonzero(old := latest.take(rows, 0)):
            other[0][rows] = np.where(old >> _INDEX_BITS == entry >> _INDEX_BITS, other[0].take(rows, 0), old)
        latest[rows] = entry

    def flush(self) -> None:
        for rows, size, entry in self.pending:
            self.enter(READ, rows, self.width(size), entry)
        self.pending.clear()


class GlobalOrder:
    """The accesses to global memory in one launch."""

    def __init__(self, grid: "Grid") -> None:
        self._grid = grid
        self._events: list[tuple[Actors, int]] = []
        self._numbers: dict[tuple[Actors, int], int] = {}
        self._shadows: dict[Memory, _Shadow] = {}
        self._flags: dict[tuple[Memory, int], _Release] = {}
        self._fenced: dict[Actors, Clock] = {}
        self._acquired: dict[Actors, list[tuple[int, _Release]]] = defaultdict(list)
        self._proofs: dict[tuple[Actors, int, str, Actors], int] = {}  # the acquire that put an event in the past

    def access(
        self,
        role: str,
        memory: Memory,
        rows: Any,
        size: int,
        actors: Actors,
        event: int,
        clock: Clock,
        changes: Callable[[], Array] | None = None,
    ) -> None:
        """Checks and records an access to `rows` of `size` bytes. `changes` says which of them a write alters."""
        if memory.end > MAX_FOLLOWED_BYTES:
            if role != READ:
                message = (
                    f"The kernel writes {memory.name}, which spans more than {MAX_FOLLOWED_BYTES >> 20} MiB. "
                    "So races in it, reads of unwritten shared memory and further seeds go unchecked."
                )
                actors.report("unchecked", message, "Simulate a smaller problem.", (role, event))
            return
        shadow = self._shadows.get(memory) or self._shadows.setdefault(memory, _Shadow(len(memory.data)))
        number = self._numbers.setdefault((actors, event >> ACTOR_SHIFT), len(self._numbers) + 1)
        entry = number << _INDEX_BITS | len(self._events)
        self._events.append((actors, event))
        if role == READ and not shadow.is_written:
            shadow.pending.append((rows, size, entry))
            if len(shadow.pending) > _MAX_PENDING:
                shadow.flush()
            return
        if not shadow.is_written:
            shadow.is_written = True
            shadow.flush()
        width = shadow.width(size)
        late = list(self._late(shadow, role, rows, width, entry, clock))
        if late and changes:
            # Storing the value that is there does no harm, and whoever reads it may have either store to thank.
            rows, changed = np.atleast_1d(rows), np.atleast_1d(changes())
            shadow.enter(WRITE, rows[~changed], width, 0)
            rows = rows[changed]
            late = list(self._late(shadow, role, rows, width, entry, clock))
        for row, earlier_role, earlier in late:
            self._report(memory, row * size, (role, actors, event), (earlier_role, *earlier), clock)
        shadow.enter(role, rows, width, entry)

    def fence(self, actors: Actors, clock: Clock) -> None:
        """A fence or release at the scope of the GPU, by a warp whose past is `clock`."""
        self._fenced[actors] = np.maximum(self._fenced.get(actors, clock), clock)

    def release(self, memory: Memory, offsets: list[int], actors: Actors, clock: Clock) -> None:
        fenced = self._fenced.get(actors)
        for offset in offsets:
            self._flags[memory, offset] = _Release(actors, clock, fenced, self._flags.get((memory, offset)))

    def acquire(self, memory: Memory, offsets: list[int], actors: Actors, event: int) -> None:
        acquired = self._acquired[actors]
        for offset in offsets:
            release = self._flags.get((memory, offset))
            if release and not (acquired and acquired[-1][1] is release and acquired[-1][0] == event):
                acquired.append((event, release))

    def _late(
        self, shadow: _Shadow, role: str, rows: Any, width: int, entry: int, clock: Clock
    ) -> Iterator[tuple[int, str, tuple[Actors, int]]]:
        """Each earlier access that conflicts with this one and is not in its past, with a row that they share."""
        actors = self._events[-1][0]
        for earlier_role in _CONFLICTS[role]:
            for table in shadow.tables.get(earlier_role, ()):
                entries = table.reshape(-1, width).take(rows, 0)
                if not np.count_nonzero(entries):
                    continue
                for other in sorted(set(entries.ravel().tolist())):
                    if other and other >> _INDEX_BITS != entry >> _INDEX_BITS:
                        earlier = self._events[other & 2**_INDEX_BITS - 1]
                        if not self._precedes(earlier_role, earlier[0], earlier[1], actors, clock):
                            first = int(np.argmax(entries.ravel() == other)) // width
                            yield int(np.atleast_1d(rows)[first]), earlier_role, earlier

    def _precedes(self, role: str, source: Actors, event: int, actors: Actors, clock: Clock) -> bool:
        """Whether an access in the cluster `source` is in the past of `clock`, which belongs to `actors`."""
        if source is actors and is_past(event, clock):
            return True
        key = source, event, role, actors
        if key in self._proofs and is_past(self._proofs[key], clock):
            return True
        needs_fence = role == WRITE and source.mechanism(event) != BULK  # A bulk store that is over needs none.
        seen: set[int] = set()
        for acquire, first in reversed(self._acquired.get(actors, ())):
            for release in self._reachable(first, seen) if is_past(acquire, clock) else ():
                covered = release.fenced if needs_fence else release.clock
                if release.actors is source and covered is not None and is_past(event, covered):
                    self._proofs[key] = acquire
                    return True
        return False

    def _reachable(self, first: _Release, seen: set[int]) -> Iterator[_Release]:
        """That write to a flag, those before it, and those that any of their writers had read."""
        stack: list[_Release | None] = [first]
        while stack:
            if (release := stack.pop()) and id(release) not in seen:
                seen.add(id(release))
                yield release
                acquired = self._acquired.get(release.actors, ())
                stack += [r for event, r in acquired if id(r) not in seen and is_past(event, release.clock)]
                stack.append(release.previous)

    def _report(
        self, memory: Memory, offset: int, now: tuple[str, Actors, int], other: tuple[str, Actors, int], clock: Clock
    ) -> None:
        (role, actors, event), (other_role, source, earlier) = now, other
        if self._grid.recurs("global-race", statement_of(event), statement_of(earlier)):
            return
        advice = _IN_A_CLUSTER if source is actors else _BETWEEN_CTAS
        if source is not actors and self._precedes(READ, source, earlier, actors, clock):
            advice = _UNFENCED
        elif BULK in (source.mechanism(earlier), actors.mechanism(event)):
            advice += f"\n{how_to_wait(BULK)} A wait with read=True does not cover its writes to global memory."
        message = f"Byte {offset - memory.start} of {memory.name} is {role} and {other_role}, in no fixed order."
        if role == other_role:
            message = f"Byte {offset - memory.start} of {memory.name} is written twice, in no fixed order."
        sites = [actors.site(role, event), source.site(other_role, earlier)]
        self._grid.found(Race(message, kind="global-race", advice=advice, sites=sites))
