"""CTAs, and the clusters that they run in."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cutekit.sim._errors import OutOfBounds, Race, SimulationError
from cutekit.sim._history import History
from cutekit.sim._memory import POISON, RANK_SHIFT, SHARED_START, Memory
from cutekit.sim._order import Actors, Clock, is_past, statement_of
from cutekit.sim._ptx import Source
from cutekit.sim._sync import Barrier, MBarrier, Signal
from cutekit.sim._tmem import TensorMemory
from cutekit.sim._values import ALL, LANES, Array
from cutekit.sim._warp import Warp

if TYPE_CHECKING:
    from cutekit.sim._grid import Grid

_MBARRIER_MARK = 0xFFFF_FFFF_FFBA_FFFF  # what an mbarrier's bytes hold, so that a store to them shows


class Cta:
    """A thread block."""

    def __init__(self, cluster: "Cluster", rank: int, index: tuple[int, ...]) -> None:
        self.cluster, self.rank, self.index = cluster, rank, index
        self.grid: Grid = cluster.grid
        self.actors: Actors = cluster.actors
        self.start_time: int = cluster.start_time
        self.name: str = f"CTA {index}"
        program = self.grid.program
        end = program.dynamic_start + self.grid.launch.shared_bytes
        self.shared: Memory = Memory.poisoned(f"the shared memory of {self.name}", SHARED_START, end)
        self.shared.granule = program.granule
        cells = len(self.shared.data) // program.granule
        checking = self.grid.options.check_races
        self.history = self.shared.history = History(cells, self.actors, self._place, checking, self._read_unwritten)
        self.swizzles = np.zeros(len(self.shared.data) // 16, np.int64)  # of each chunk, as TMA last wrote it
        self.has_bulk_stores: bool = False
        self.idle_bulk_wait: tuple[int, int] | None = None  # the stamp and lanes of a wait with no store to wait for
        self.mbarriers: dict[int, MBarrier] = {}
        self.barriers: dict[int, Barrier] = {}
        self.warpgroups: dict[int, Any] = {}  # each one's wgmmas
        self.registers_freed = Signal(self.grid, "registers that no other warp gives up with setmaxnreg.dec")
        self._busy_until: dict[str, int] = defaultdict(int)
        self.symbols = self._symbols()
        self.running = self.grid.warps_per_cta
        self.warps = [Warp(self, k) for k in range(self.running)]

    def place(self, offset: int) -> str:
        """The subject of a sentence about that byte of shared memory."""
        return f"{self.grid.names.byte(offset)} in {self.name}"

    def _place(self, cell: int) -> str:
        return self.place(cell * self.shared.granule)

    def _read_unwritten(self, cells: Array, event: int) -> None:
        grid, index = self.grid, statement_of(event)
        if index not in grid.unwritten_reads:
            grid.unwritten_reads[index] = self._place(int(cells[0])), self.actors.site("read", event)
        if grid.fills:
            self.shared.data.reshape(-1, self.shared.granule)[cells] = grid.fills.get(index, POISON)

    def _symbols(self) -> dict[str, int]:
        launch, program = self.grid.launch, self.grid.program
        vectors = {
            "ntid": launch.block,
            "ctaid": self.index,
            "nctaid": launch.grid,
            "clusterid": np.floor_divide(self.index, launch.cluster),
            "nclusterid": np.floor_divide(launch.grid, launch.cluster),
            "cluster_ctaid": np.mod(self.index, launch.cluster),
            "cluster_nctaid": launch.cluster,
        }
        size = math.prod(launch.cluster)
        symbols = {f"%{name}.{axis}": int(v[k]) for name, v in vectors.items() for k, axis in enumerate("xyz")}
        symbols |= {"%cluster_ctarank": self.rank, "%cluster_nctarank": size, "%is_explicit_cluster": ALL * (size > 1)}
        symbols |= {"%nsmid": self.grid.options.sm_count, "%dynamic_smem_size": launch.shared_bytes, "WARP_SZ": LANES}
        symbols["%smid"] = (self.cluster.seat * size + self.rank) % self.grid.options.sm_count
        for variable in program.entry.variables:
            if variable.name in program.offsets:
                rank = self.rank if variable.space == "shared" else 0
                symbols[variable.name] = rank << RANK_SHIFT | program.offsets[variable.name]
        return symbols | self.grid.variables

    @functools.cached_property
    def tmem(self) -> TensorMemory:
        return TensorMemory(self)

    def peer(self, rank: int) -> "Cta":
        """The CTA of that rank in this cluster, which must still be there."""
        ctas = self.cluster.ctas
        if rank >= len(ctas):
            raise OutOfBounds(f"An address or mask names CTA rank {rank}, but the cluster has {len(ctas)} CTAs.")
        ctas[rank].require_running()
        return ctas[rank]

    def require_running(self) -> None:
        if not self.running:
            raise OutOfBounds(
                f"The shared memory of {self.name} is used after it has exited. A CTA must stay until its peers and "
                "their copies are done with it: wait for their last arrivals, or end with a cluster barrier."
            )

    def barrier(self, number: int) -> Barrier:
        if number not in self.barriers:
            if number > 15:
                raise SimulationError(f"There is no barrier {number}; a CTA has barriers 0 to 15.")
            self.barriers[number] = Barrier(self, f"barrier {number}", lambda: self.running)
        return self.barriers[number]

    def init_mbarrier(self, offset: int, count: int, event: int) -> None:
        self.shared.check(offset, offset + 8, True)
        if offset % 8:
            raise SimulationError(f"An mbarrier at {offset:#x} is misaligned; it needs a multiple of 8 bytes.")
        self.shared.data.view(np.uint64)[offset // 8] = _MBARRIER_MARK
        self.history.define(np.unique(np.arange(offset, offset + 8) // self.shared.granule), 1)
        if offset not in self.mbarriers:
            source = self.grid.program.statements[statement_of(event)].source
            self.mbarriers[offset] = MBarrier(self, self.grid.names.mbarrier(offset, source))
        self.mbarriers[offset].reset(count, event)

    def mbarrier(self, offset: int, clock: Clock) -> MBarrier:
        """The mbarrier there, for someone who has seen `clock`."""
        barrier = self.mbarriers.get(offset)
        advice = "Initialise it first, then synchronise the CTA, or the cluster if peers use it."
        if not barrier:
            name = self.grid.names.mbarrier(offset, Source())
            raise Race(f"The {name} of {self.name} is used, but has not been initialised.", advice=advice)
        if self.shared.data.item(offset + 2) != _MBARRIER_MARK >> 16 & 0xFF:
            write = self.history.last_write((offset + 2) // self.shared.granule)
            raise SimulationError(
                f"The {barrier.name} of {self.name} has been invalidated or overwritten with data.",
                sites=[self.actors.site("written", write)] if self.actors.mechanism(write) else [],
            )
        if not is_past(barrier.initialised, clock) and self.grid.options.check_races:
            message = f"The {barrier.name} of {self.name} is used too early: nothing orders this after its init."
            self.actors.report(
                "race", message, advice, ("used", self.grid.warp.stamp()), ("initialised", barrier.initialised)
            )
        return barrier

    def occupy(self, unit: str, what: str, now: int, duration: int) -> int:
        """Books TMA or the tensor cores on the timeline, and returns the nominal time at which the work ends."""
        start = max(now, self._busy_until[unit])
        self._busy_until[unit] = start + duration
        self.grid.record(self, unit, "async", what, start, start + duration)
        return start + duration

    def retire(self, warp: Warp) -> None:
        self.grid.record(self, f"warp {warp.index}", "run", "", self.start_time, warp.time)
        if self.grid.counters:
            self.grid.counters.lifetimes[warp.index] += warp.time - self.start_time
        self.running -= 1
        self.cluster.running -= 1
        warp.register_limit = 0
        self.registers_freed.wake()
        for barrier in (*self.barriers.values(), self.cluster.barrier):
            barrier.settle()
        if not self.running:
            self._check_exit()
        if not self.cluster.running:
            self.grid.retire(self.cluster)

    def _check_exit(self) -> None:
        for warp in self.warps if self.grid.options.check_races else ():
            for queue in warp.bulk_queues:
                queue.check_awaited()
        if "tmem" in vars(self):
            self.tmem.check_freed()


class Cluster:
    """CTAs that start together and can reach each other's shared memory."""

    def __init__(self, grid: "Grid", corner: Sequence[int], seat: int, start_time: int) -> None:
        self.grid, self.seat, self.start_time = grid, seat, start_time
        shape = grid.launch.cluster
        self.running = math.prod(shape) * grid.warps_per_cta
        # Each warp, its queues, and the mbarriers that copies complete on.
        self.actors = Actors(4 * self.running + 128 * math.prod(shape), grid)
        self.report = self.actors.report
        self.flag_clock = self.actors.clock()  # what has been released through flags in memory
        indices = [tuple(map(sum, zip(corner, inner, strict=True))) for inner in coordinates(shape, (1, 1, 1))]
        self.ctas = [Cta(self, rank, index) for rank, index in enumerate(indices)]
        self.barrier = Barrier(self.ctas[0], "the cluster barrier", lambda: self.running)
        self.pairs: dict[int, Barrier] = {}  # where the two CTAs of a pair meet to allocate tensor memory


def coordinates(shape: Sequence[int], steps: Sequence[int]) -> list[tuple[int, ...]]:
    """Every point of a 3D grid, x first."""
    ranges = [range(0, extent, step) for extent, step in zip(shape, steps, strict=True)]
    return [point[::-1] for point in itertools.product(*reversed(ranges))]
