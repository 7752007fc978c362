"""A warp: its registers, its groups of diverged lanes, and its place in the order of events."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cutekit.sim._errors import SimulationError, Site, Unsupported, Wait
from cutekit.sim._lane_order import LaneOrder
from cutekit.sim._memory import POISON, Memory
from cutekit.sim._order import ASYNC, GENERIC, Cited, Clock, join, stamp
from cutekit.sim._sync import Queue, Round, Signal
from cutekit.sim._unfilled import Unfilled
from cutekit.sim._values import ALL, LANE_IDS, LANES, Value, collapse, lanes_with, members, select

if TYPE_CHECKING:
    from cutekit.sim._bulk import BulkQueue
    from cutekit.sim._cta import Cta
    from cutekit.sim._program import Block


@dataclass(eq=False)
class Strand:
    """Lanes of one warp that are at the same place."""

    block: "Block"
    mask: int
    suspended: Iterator[Signal] | None = None  # the block's last step, if that has yielded
    asleep_on: Signal | None = None


class Warp:
    """32 threads. Steps find the lanes that run them in `mask`, and the index of their statement in `at`."""

    def __init__(self, cta: "Cta", index: int) -> None:
        self.cta, self.grid, self.index = cta, cta.grid, index
        self.name = f"warp {index} of {cta.name}"
        program = self.grid.program
        self.alive = self.mask = 2 ** min(LANES, math.prod(self.grid.launch.block) - LANES * index) - 1
        self.strands = [Strand(program.start, self.alive)]
        self.regs: list[Value] = program.slots.initial.copy()
        for name, slot in program.slots.symbols.items():
            self.regs[slot] = self._symbol(name)
        self.at = 0
        self.ready = False  # whether the scheduler lists it
        self.pace = self.grid.random.choice((2, 8, 64, 512))  # blocks a turn, so that some warps run far ahead
        self.time = cta.start_time
        self.actor = cta.actors.add(self.name)
        self.clock = cta.actors.clock()
        self._ticks = 0
        self._tick()
        self.polls: dict[int, object] = {}  # what each polling statement saw last
        self.cluster_round: Round | None = None
        self.register_limit = self.grid.registers_per_thread
        self.queues: dict[str, Queue] = {}
        self.bulk_queues: list[BulkQueue] = []
        self.lane_order = LaneOrder(self)
        self.unfilled = Unfilled()

    @functools.cached_property
    def local(self) -> Memory:
        """The local memory of all lanes, one after another."""
        size = self.grid.program.local_bytes
        pitch = size + -size % 32
        memory = Memory("the thread's local memory", np.full(LANES * pitch, POISON, np.uint8), 0, size)
        memory.pitch = pitch
        return memory

    def queue(self, kind: str) -> Queue:
        if kind not in self.queues:
            self.queues[kind] = Queue(self.cta, f"a {kind} of {self.name}", kind)
        return self.queues[kind]

    def _symbol(self, name: str) -> Value:
        if name in self.cta.symbols:
            return self.cta.symbols[name]
        thread = LANE_IDS + LANES * self.index
        x, y, _ = self.grid.launch.block
        lane_bit = 1 << LANE_IDS
        specials: dict[str, Callable[[], Value]] = {
            "%tid.x": lambda: collapse(thread % x),
            "%tid.y": lambda: collapse(thread // x % y),
            "%tid.z": lambda: collapse(thread // (x * y)),
            "%laneid": lambda: LANE_IDS,
            "%warpid": lambda: self.index,
            "%lanemask_eq": lambda: lane_bit,
            "%lanemask_lt": lambda: lane_bit - 1,
            "%lanemask_le": lambda: lane_bit - 1 | lane_bit,
            "%lanemask_gt": lambda: ~(lane_bit - 1 | lane_bit),
            "%lanemask_ge": lambda: ~(lane_bit - 1),
            "_": lambda: 0,
        }
        if name not in specials:
            raise Unsupported(f"The simulator does not know the register or variable {name}.")
        return specials[name]()

    # For steps

    def one(self, value: Value) -> int:
        """The value in the first running lane."""
        return value if type(value) is int else value.item((self.mask & -self.mask).bit_length() - 1)

    def each(self, *values: Value) -> list[tuple[int, ...]]:
        """The values in each running lane."""
        if np.ndarray not in map(type, values):
            return [values] * self.mask.bit_count()
        lanes = members(self.mask)
        return list(zip(*([v] * len(lanes) if type(v) is int else v[lanes].tolist() for v in values), strict=True))

    def distinct(self, *values: Value) -> Iterable[tuple[tuple[int, ...], int]]:
        """The different values among running lanes, each with the number of lanes that have it."""
        if np.ndarray not in map(type, values):
            return [(values, self.mask.bit_count())]
        return Counter(self.each(*values)).items()

    def same(self, value: Value) -> int:
        """A value on which the running lanes must agree."""
        if type(value) is not int and len(set(self.each(value))) > 1:
            raise SimulationError("The lanes of a warp give this instruction different values; they must agree.")
        return self.one(value)

    def require_all_lanes(self) -> None:
        if self.mask != ALL:
            raise SimulationError(f"This instruction needs all 32 lanes, and only {self.mask:#010x} have not exited.")

    def stamp(self) -> int:
        return stamp(self.actor, self._ticks, self.at)

    def site(self) -> Site:
        return self.grid.program.statements[self.at].site("run", self.name)

    def report(self, kind: str, message: str, advice: str, *others: Cited) -> None:
        """Reports a finding in the running statement, after which the kernel could run on. `kind` is in `KINDS`."""
        self.cta.actors.report(kind, message, advice, ("run", self.stamp()), *others)

    def _tick(self) -> None:
        self._ticks += 1
        self.clock[GENERIC, self.actor] = stamp(self.actor, self._ticks)

    def release(self) -> Clock:
        """A clock with all that this warp has done or seen so far."""
        self.clock[GENERIC, 0] = self.time
        released = self.clock.copy()
        self._tick()
        return released

    def acquire(self, clock: Clock, what: str) -> None:
        join(self.clock, clock)
        if not self.lane_order.is_empty:
            self.lane_order.meet()
        now = self.clock.item(0)
        if now > self.time:
            self.grid.record(self.cta, f"warp {self.index}", "wait", what, self.time, now)
            if self.grid.counters:
                self.grid.counters.wait(self, what, now - self.time)
            self.time = now

    def fence_proxy(self) -> None:
        self.clock[ASYNC] = self.clock[GENERIC]
        self._tick()

    def located(self, effect: Callable[[], None]) -> Callable[[], None]:
        """The same effect, but its errors name the statement that is running now."""
        statement = self.grid.program.statements[self.at]

        def land() -> None:
            try:
                effect()
            except SimulationError as error:
                error.found_at(statement.site("issued", self.name))
                raise

        return land

    def polls_again(self, seen: object) -> bool:
        """Whether this statement saw the same last time, in which case the warp is spinning and may as well sleep."""
        again = self.polls.get(self.at) == seen
        self.polls[self.at] = seen
        return again

    # For the scheduler

    def run(self) -> bool:
        """Runs for one turn, and says whether it could run on."""
        strands = self.strands
        for _ in range(self.pace):
            if len(strands) == 1:
                strand = strands[0]
                if strand.asleep_on:
                    return False
                self._advance(strand)
            elif not (strands and self._advance_diverged()):
                return False
        return True

    def wake(self, strand: Strand) -> None:
        strand.asleep_on = None
        self.grid.schedule(self)

    def _advance(self, strand: Strand) -> None:
        """Runs the rest of the strand's block, and moves it to the next unless it has to wait."""
        block = strand.block
        self.mask = mask = strand.mask
        if not strand.suspended:
            if block.lanes is not None and not self.lane_order.is_empty:
                self.lane_order.meet()
            for self.at, step in block.steps:  # noqa: B020 (steps and error reports read `at`)
                step(self)
            if self.unfilled.bits and self.unfilled.bits & block.touches:
                self.unfilled.check(self, block)
            if self.grid.counters:
                self.grid.counters.blocks[self.index][block] += 1
            self.time += len(block.steps) + 1
            self.grid.instructions += len(block.steps) + 1
        if block.last_step:
            self.at, step = block.last_step
            strand.suspended = strand.suspended or step(self)
            if signal := next(strand.suspended, None):
                strand.asleep_on = signal
                signal.sleepers[strand] = self
                return
            strand.suspended = None
        if block.guard:
            taken = (self.regs[block.guard[0]] ^ block.guard[1]) & mask
            strand.block = block.exits[taken == mask]
            if taken and taken != mask:
                self._split(strand, taken, block.exits[1])
        elif block.selector is not None:
            selector = self.regs[block.selector]
            first, *others = {choice for (choice,) in self.each(selector)}
            strand.block = block.exits[first]
            for choice in others:
                self._split(strand, lanes_with(selector, choice) & mask, block.exits[choice])
        elif block.exits:
            strand.block = block.exits[0]
        else:
            self.strands.remove(strand)
            self.alive &= ~mask
            if not self.alive:
                self.cta.retire(self)

    def _split(self, strand: Strand, lanes: int, block: "Block") -> None:
        strand.mask &= ~lanes
        self.strands.append(Strand(block, lanes))

    def _advance_diverged(self) -> bool:
        """Advances the hindmost strand that can run, and keeps the registers that the other lanes still need."""
        strand = self._hindmost()
        if not strand:
            return False
        needed = 0
        for other in self.strands:
            if other is not strand:
                needed |= other.block.live | (other.block.writes if other.suspended else 0)
        regs, mask, bits = self.regs, strand.mask, self.grid.program.slots.bits
        kept = [(slot, regs[slot]) for slot in _slots_in(needed & strand.block.writes)]
        self._advance(strand)
        for slot, old in kept:
            regs[slot] = select(mask, regs[slot], old, bits[slot])
        self._reconverge()
        return True

    def _hindmost(self) -> Strand | None:
        best = None
        for strand in self.strands:
            if (not best or strand.block.order < best.block.order) and not (strand.asleep_on or self._absent(strand)):
                best = strand
        return best

    def _absent(self, strand: Strand) -> int:
        """The lanes that must join this strand before it starts its block."""
        if strand.block.lanes is None or strand.suspended:
            return 0
        wanted = self.regs[strand.block.lanes]
        if type(wanted) is not int:
            wanted = int(np.bitwise_or.reduce(wanted[members(strand.mask)]))
        return wanted & self.alive & ~strand.mask

    def _reconverge(self) -> None:
        at: dict[Block, Strand] = {}
        for strand in self.strands[:]:
            if not strand.suspended and (first := at.setdefault(strand.block, strand)) is not strand:
                first.mask |= strand.mask
                self.strands.remove(strand)

    def waits(self) -> Iterator[Wait]:
        """Why each strand cannot run."""
        for strand in self.strands:
            block = strand.block
            fields: dict[str, Any] = {"reason": "nothing: it is still running"}
            if strand.asleep_on:
                fields = strand.asleep_on.explain()
            elif absent := self._absent(strand):
                fields = {"reason": f"its lanes {absent:#010x}, which took another branch"}
            statements = self.grid.program.statements
            index = block.last_step[0] if block.last_step and strand.asleep_on else block.first
            site = statements[min(index, len(statements) - 1)].site("awaited", self.name)
            yield Wait(self.cta.index, self.index, site.place, **fields, site=site)


@functools.lru_cache(maxsize=1024)
def _slots_in(bit_set: int) -> list[int]:
    return [slot for slot, bit in enumerate(reversed(f"{bit_set:b}")) if bit == "1"]
