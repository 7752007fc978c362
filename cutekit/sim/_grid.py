"""One run of a launch: the scheduler that runs its warps in a seeded random order, and what it finds."""

import math
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cutekit.sim._counters import Counters
from cutekit.sim._cta import Cluster, Cta, coordinates
from cutekit.sim._deadlock import deadlock
from cutekit.sim._errors import OutOfBounds, SimulationError, SimulationWarning, Site, Unsupported
from cutekit.sim._findings import Finding, Report
from cutekit.sim._global_order import GlobalOrder
from cutekit.sim._launch import Launch
from cutekit.sim._memory import SHARED_START, UNLISTED, Buffer, GlobalMemory, Memory
from cutekit.sim._names import SharedNames
from cutekit.sim._sync import Signal
from cutekit.sim._timeline import Span
from cutekit.sim._values import LANES
from cutekit.sim._warp import Warp

if TYPE_CHECKING:
    from cutekit.sim._program import Program

_SM_SHARED_BYTES, _SM_THREADS, _SM_CTAS, _SM_REGISTERS = 228 * 1024, 2048, 32, 65536
_PATIENCE = 10_000  # polls that change nothing, with nothing else to run, before that counts as a deadlock
SEED_SHIFT = 20  # A launch's seed is the device's, above the launch's number.


class Options(NamedTuple):
    seed: int
    sm_count: int
    check_races: bool
    timeline: bool
    max_instructions: int
    report: Report | None = None
    keep_going: bool = False  # Findings are then only collected, and one that is fatal ends just its launch.
    profile: bool = False
    seeds: int = 1
    unlisted: str = UNLISTED  # what to say of an address that is in no tensor


class Grid:
    """Runs one launch. As many clusters are resident as fit; the next starts when one exits."""

    warp: Warp  # the one that is running

    def __init__(
        self, program: "Program", launch: Launch, parameters: bytes, buffers: Iterable[Buffer], options: Options
    ) -> None:
        self.program, self.launch, self.options = program, launch, options
        self.warps_per_cta = -(-math.prod(launch.block) // LANES)
        self.registers_per_thread = _SM_REGISTERS // (LANES * max(1, self.warps_per_cta)) & -8
        self.parameters = Memory.poisoned("the kernel's parameters", 0, len(parameters))
        self.parameters.data[: len(parameters)] = np.frombuffer(parameters, np.uint8)
        self._constants = {
            v.name: np.frombuffer(bytearray(v.data.ljust(v.size, b"\0")), np.uint8)
            for v in program.entry.variables
            if v.space in ("global", "const")
        }
        self.variables = {name: data.ctypes.data for name, data in self._constants.items()}
        own = [(name, at, at + len(self._constants[name])) for name, at in self.variables.items()]
        self.memory = GlobalMemory(
            [*buffers, *(Buffer(name, at, end, (at, end)) for name, at, end in own)], options.unlisted
        )
        self.memory.on_freed = self._use_freed
        self.random = random.Random(options.seed)
        self.flags = Signal(self, "a value in memory that nothing changes")
        self.flags.polled = True
        self.progress = self.instructions = 0
        self.unstarted: deque[tuple[int, ...]] = deque()
        self.counters = launch.counters = Counters(program.statements) if options.profile else None
        self.names = SharedNames()
        self.global_order = GlobalOrder(self) if options.check_races else None
        self.unwritten_reads: dict[int, tuple[str, Site]] = {}  # for each statement, the first place and read
        self.fills: dict[int, int] = {}  # the byte that a statement finds in what nobody wrote, if not the poison
        self._report = options.report or Report()
        self._seen: dict[tuple[object, ...], Finding] = {}
        self._raised: SimulationError | None = None
        self._latest: tuple[object, ...] | None = None
        self._clusters: list[Cluster] = []
        self._ready: list[Warp] = []
        self._effects: list[Callable[[], None]] = []

    def run(self) -> None:
        try:
            _check_launch(self.program, self.launch, self.options)
            self.unstarted.extend(coordinates(self.launch.grid, self.launch.cluster))
            with np.errstate(all="ignore"):  # Lanes that are switched off compute on anything.
                for seat in range(min(self._resident_clusters(), len(self.unstarted))):
                    self._start(seat, 0)
                self._run()
        except SimulationError as error:
            if error is not self._raised:
                self._fail(error)
            if isinstance(error, Unsupported) or not self.options.keep_going:
                raise
        finally:
            self.launch.instructions = self.instructions
            self._close_timeline()

    def _use_freed(self, buffer: Buffer) -> None:
        message = f"The kernel uses {buffer.name}, which has been freed. A newer tensor may have its memory."
        self.warp.report("freed-memory", message, "Keep a reference to each tensor whose address a kernel gets.")

    def recurs(self, *key: object) -> bool:
        """Whether a finding of this kind and these statements is known, in which case it is only counted.

        If not, pass it to `found` next.
        """
        if key in self._seen:
            self._seen[key].count += 1
            return True
        self._latest = key
        return False

    def racing_statements(self) -> set[object]:
        return {index for kind, *statements in self._seen if kind == "race" for index in statements}

    def found(self, error: SimulationError) -> None:
        """Takes a finding after which the kernel could run on."""
        error.found_at(error.sites[0])
        finding = Finding.of(error, self.launch.name, self.options.seed >> SEED_SHIFT)
        suppressed = self._report.is_suppressed(finding)
        kept = self._keep(finding, suppressed)
        if self._latest:
            self._seen[self._latest], self._latest = kept, None
        if suppressed or self.options.keep_going:
            return
        if finding.severity == "error":
            self.launch.failed, self._raised = True, error
            raise error
        if kept is finding:
            site = error.sites[0]
            warnings.warn_explicit(str(error), SimulationWarning, site.file or "PTX", site.line or site.ptx_line)

    def _keep(self, finding: Finding, suppressed: bool = False) -> Finding:
        kept = self._report.add(finding, suppressed)
        if not suppressed and not any(kept is known for known in self.launch.findings):
            self.launch.findings.append(kept)
        return kept

    def _fail(self, error: SimulationError) -> None:
        """Takes a finding that ends the launch, and which therefore cannot be suppressed."""
        self.launch.failed = True
        loads = [(place, site) for place, site in self.unwritten_reads.values() if "ld." in site.ptx]
        if isinstance(error, OutOfBounds) and loads and not error.advice:
            place, site = loads[0]
            error.advice = f"The address may be garbage. {place} was read at {site.location}, but never written."
        self._keep(Finding.of(error, self.launch.name, self.options.seed >> SEED_SHIFT))

    def _resident_clusters(self) -> int:
        shared = self.program.dynamic_start + self.launch.shared_bytes
        per_sm = min(_SM_SHARED_BYTES // shared, _SM_THREADS // (LANES * self.warps_per_cta), _SM_CTAS)
        return max(1, self.options.sm_count * per_sm // math.prod(self.launch.cluster))

    def _start(self, seat: int, time: int) -> None:
        cluster = Cluster(self, self.unstarted.popleft(), seat, time)
        self._clusters.append(cluster)
        for cta in cluster.ctas:
            for warp in cta.warps:
                self.schedule(warp)

    def retire(self, cluster: Cluster) -> None:
        self._clusters.remove(cluster)
        cluster.actors.hints.clear()
        if self.unstarted:
            self._start(cluster.seat, max(warp.time for cta in cluster.ctas for warp in cta.warps))

    def schedule(self, warp: Warp) -> None:
        if not warp.ready:
            warp.ready = True
            self._ready.append(warp)

    def later(self, effect: Callable[[], None]) -> None:
        """Lets an asynchronous effect land at some random later moment."""
        self._effects.append(effect)

    def record(self, cta: Cta, row: str, kind: str, label: str, start: int, end: int) -> None:
        if self.options.timeline:
            self.launch.spans.append(Span(cta.index, row, kind, label, start, end))

    def _run(self) -> None:
        ready, effects, draw = self._ready, self._effects, self.random.random
        haste = self.random.choice((0.0, 0.02, 0.3))  # at 0, effects land only once no warp can run
        progress = polls = 0
        while self._clusters or effects:
            if effects and (not ready or draw() < haste):
                effects.pop(int(draw() * len(effects)))()
            elif ready:
                self._turn(int(draw() * len(ready)))
            else:
                polls = polls if progress == self.progress else 0
                progress = self.progress
                pollers = [(w, s) for w in self._warps() for s in w.strands if s.asleep_on and s.asleep_on.polled]
                if not pollers or polls > max(_PATIENCE, 8 * len(pollers)):
                    raise deadlock("No warp can go on.", self._warps())
                polls += len(pollers)
                for warp, strand in pollers:
                    assert strand.asleep_on
                    del strand.asleep_on.sleepers[strand]
                    warp.wake(strand)

    def _turn(self, place: int) -> None:
        self.warp = warp = self._ready[place]
        try:
            runs_on = warp.run()
        except SimulationError as error:
            if warp.alive:
                error.found_at(warp.site())
            raise
        if not runs_on:
            warp.ready = False
            del self._ready[place]
        if self.instructions > self.options.max_instructions:
            raise deadlock(
                f"The kernel is still running after {self.options.max_instructions} instructions. "
                "If it is only large, raise max_instructions.",
                self._warps(),
            )

    def _warps(self) -> list[Warp]:
        return [warp for cluster in self._clusters for cta in cluster.ctas for warp in cta.warps if warp.alive]

    def _close_timeline(self) -> None:
        """Shows warps that never exited as stuck until a little after everything else."""
        stuck = self._warps() if self.options.timeline else []
        end = max([*(span.end for span in self.launch.spans), *(warp.time for warp in stuck)], default=0) * 9 // 8
        for warp in stuck:
            row = f"warp {warp.index}"
            self.record(warp.cta, row, "run", "", warp.cta.start_time, warp.time)
            self.record(warp.cta, row, "stuck", next(warp.waits()).reason, warp.time, end)


def _check_launch(program: "Program", launch: Launch, options: Options) -> None:
    """Refuses what the driver would, and what could never end in time."""
    shared = program.dynamic_start - SHARED_START + launch.shared_bytes
    required = (*program.entry.directives.get("reqntid", launch.block), 1, 1)[:3]
    most = math.prod(program.entry.directives.get("maxntid", (1024,)))
    rules = {
        "every extent must be at least 1": min(*launch.grid, *launch.block, *launch.cluster) >= 1,
        "a grid has at most 65535 CTAs along y and z": max(launch.grid[1:]) <= 65535,
        f"a CTA has at most {most} threads": math.prod(launch.block) <= most,
        f"the kernel was compiled for blocks of {required}": required == launch.block,
        f"it has more threads than max_instructions, which is {options.max_instructions}": (
            math.prod(launch.grid + launch.block) <= options.max_instructions
        ),
        "a cluster has at most 16 CTAs": math.prod(launch.cluster) <= 16,
        "the cluster must divide the grid": not any(
            n % max(c, 1) for n, c in zip(launch.grid, launch.cluster, strict=True)
        ),
        f"it needs {shared} bytes of shared memory, and a CTA can have {_SM_SHARED_BYTES - SHARED_START}": (
            shared <= _SM_SHARED_BYTES - SHARED_START
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise SimulationError(
                f"Cannot launch a grid of {launch.grid}, in blocks of {launch.block} and clusters of {launch.cluster}: "
                f"{rule}."
            )
