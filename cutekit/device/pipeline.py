"""A ring of stages between a producer warp and consumer warps: tiles in shared memory, or Blackwell's accumulators.

One rule holds for every call here, as for every asynchronous operation in `cutekit.device`: a whole warp makes it,
converged, and when it returns it holds for every lane. The call elects a lane and synchronises the warp itself.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cutlass import Boolean, Int32, Int64, cute

from cutekit.device._refill import ring_at
from cutekit.device.mma import commit, fence_after_sync, fence_before_sync, wait_for_tmem_writes
from cutekit.device.ptx import Registers, SharedMemory, Value, loop, ptx, select, shared_address, when
from cutekit.device.sync import (
    Cluster,
    elect_one,
    fence_proxy_async,
    keep_in_register,
    lane_index,
    map_to_cta,
    sync_warp,
    wait_for_phase,
)
from cutekit.device.tiles import SharedTile
from cutekit.device.tma import EVICT_NORMAL, TmaTensor

__all__ = ["BULK_WORDS", "Consumer", "EmptyStage", "Load", "Pipeline", "Producer", "Stage"]

BULK_WORDS = 4  # A bulk copy starts and ends on a multiple of this many.
_BARRIER_BYTES = 8


@dataclass(frozen=True, eq=False)
class Load:
    """A tile that every stage receives by TMA. CTAs that differ only along cluster axis `shared_along` share it.

    If the plan's tile has more than two modes, `matrix` says how consumers see it.
    """

    plan: Any
    shared_along: int | None = None
    matrix: SharedTile | None = None


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Where the stages and their barriers are, and what each barrier waits for. Make it with `allocate`."""

    stages: int
    loads: tuple[Load, ...]
    consumer_warps: int
    cluster: Cluster
    side_words: int
    tile_offsets: tuple[int, ...]
    side_offset: int
    barrier_offset: int
    tiles: tuple[SharedTile, ...]
    full_arrivals: int
    tcgen05: Literal["reads", "fills"] | None = None
    _base: Value | None = None  # of shared memory, if it is pinned or moved

    @classmethod
    def allocate(
        cls,
        memory: SharedMemory,
        stages: int,
        loads: Sequence[Load],
        consumer_warps: int,
        cluster: Cluster = Cluster(),  # noqa: B008
        side_words: int = 0,
        tcgen05: Literal["reads", "fills"] | None = None,
    ) -> "Pipeline":
        """`consumer_warps` of each CTA read every stage. Another warp puts `side_words` words beside its tiles.

        `tcgen05` says that one side is Blackwell's MMA warp, whose signals then wait for its MMAs to finish. If it
        "reads", it is the only consumer. If it "fills", a stage has no loads, and its index names an accumulator.
        In a paired cluster only the leaders' MMA warps take part, each for both CTAs.
        """
        _check_tcgen05(tcgen05, bool(loads), consumer_warps, cluster, side_words)
        for load in loads:
            sharers = 1 if load.shared_along is None else cluster.sharers(load.shared_along)
            if load.plan.multicast != sharers:
                raise ValueError(
                    f"{sharers} CTAs share a tile that was planned for {load.plan.multicast}. "
                    f"Plan it with multicast={sharers}."
                )
        tiles = [load.matrix or SharedTile.of(load.plan) for load in loads]
        written = cls.for_writers(memory, stages, tiles, 1, consumer_warps, side_words)
        arrivals = 1 + bool(loads) if side_words else 1
        return replace(written, loads=tuple(loads), cluster=cluster, full_arrivals=arrivals, tcgen05=tcgen05)

    @classmethod
    def for_writers(
        cls,
        memory: SharedMemory,
        stages: int,
        tiles: Sequence[SharedTile],
        writer_warps: int,
        consumer_warps: int,
        side_words: int = 0,
        tcgen05: Literal["reads"] | None = None,
    ) -> "Pipeline":
        """A ring whose stages `writer_warps` warps fill with their own stores, in `Producer.write`.

        If `tcgen05` "reads" it, as in `allocate`, and it has no tiles, its stages stand for columns of tensor memory.
        """
        if tcgen05 not in (None, "reads") or tcgen05 and (consumer_warps != 1 or side_words):
            raise ValueError('Warps can write for tcgen05="reads", with one consumer warp and no side words.')
        if stages < 1 or consumer_warps < 1:
            raise ValueError(f"A pipeline needs a stage and a consumer; got {stages} and {consumer_warps} warps.")
        offsets = tuple(memory.allocate(stages * t.bytes, t.alignment, f"tile{k}") for k, t in enumerate(tiles))
        side = memory.allocate(4 * stages * side_words, name="words")
        barriers = memory.allocate(stages * _BARRIER_BYTES, name="full")
        memory.allocate(stages * _BARRIER_BYTES, _BARRIER_BYTES, "empty")
        places = offsets, side, barriers
        return cls(stages, (), consumer_warps, Cluster(), side_words, *places, tuple(tiles), writer_warps, tcgen05)

    def initialize(self) -> None:
        """One warp calls this; then every thread calls `cluster.sync()`."""
        empty_arrivals = self.consumer_warps * (self.cluster.group if self.tcgen05 == "fills" else self._senders())
        with elect_one():
            for stage in range(self.stages):
                ptx(f"mbarrier.init.shared::cta.b64 [$0], {self.full_arrivals};", self._full(stage))
                ptx(f"mbarrier.init.shared::cta.b64 [$0], {empty_arrivals};", self._empty(stage))
        ptx("fence.mbarrier_init.release.cluster;")

    def producer(self) -> "Producer":
        """The filling side, for one warp."""
        return Producer(self, _Position(self.stages))

    def consumer(self, *, pin: bool = False) -> "Consumer":
        """The reading side, for each consumer warp. `pin` spends two registers to spare a tight loop its S2Rs."""
        pipeline = replace(self, _base=cute.arch.make_warp_uniform(self._at(0))) if pin else self
        return Consumer(
            pipeline, _Position(self.stages), _Position(self.stages), keep_in_register(lane_index()) if pin else None
        )

    def moved(self, distance: Value) -> "Pipeline":
        """The like ring that lies `distance` bytes further on, which may be known only at run time."""
        return replace(self, _base=self._at(0) + distance)

    def _at(self, offset: int) -> Value:
        return shared_address(offset) if self._base is None else self._base + offset

    def _full(self, stage: Value) -> Value:
        return self._at(self.barrier_offset) + stage * _BARRIER_BYTES

    def _empty(self, stage: Value) -> Value:
        return self._full(stage) + self.stages * _BARRIER_BYTES

    def _shared_axes(self) -> list[int]:
        return [axis for axis in (0, 1) if any(x.shared_along == axis and x.plan.multicast > 1 for x in self.loads)]

    def _senders(self) -> int:
        """How many CTAs write into this one's stages, itself included. As many receive from it."""
        return 1 + sum(self.cluster.sharers(axis) - 1 for axis in self._shared_axes())

    def _sender_mask(self) -> Value:
        mask = 0
        for axis in self._shared_axes():
            mask = self.cluster.mask(axis) | mask
        return mask

    def _in_leader(self, barrier: Value) -> Value:
        """The MMA warp of a pair waits on its own barriers alone, so both CTAs signal those."""
        return map_to_cta(barrier, self.cluster.rank() & ~1) if self.cluster.paired else barrier


def _check_tcgen05(
    tcgen05: str | None, has_loads: bool, consumer_warps: int, cluster: Cluster, side_words: int
) -> None:
    if tcgen05 not in (None, "reads", "fills") or cluster.paired and tcgen05 is None:
        raise ValueError(f'tcgen05 is {tcgen05!r}. Pass "reads" or "fills", or None with a cluster that is not paired.')
    if tcgen05 and (side_words or has_loads != (tcgen05 == "reads") or has_loads and consumer_warps != 1):
        raise ValueError(
            "A pipeline that tcgen05 reads has loads and one consumer warp, and one that it fills has no loads. "
            "Neither has side words: give those a pipeline of their own."
        )


@dataclass(frozen=True, eq=False)
class _Position:
    """A stage, and the parity of the lap that the ring is on."""

    stages: int
    state: Registers = field(default_factory=lambda: Registers(2, Int32, fill=0))

    def advance(self) -> None:
        stage, lap = self.state
        wraps = stage == self.stages - 1
        self.state.assign([select(wraps, 0, stage + 1), select(wraps, lap ^ 1, lap)])

    def skip(self, count: Value) -> None:
        stage, lap = self.state
        self.state.assign([(stage + count) % self.stages, lap ^ (stage + count) // self.stages & 1])


@dataclass(frozen=True, eq=False)
class Stage:
    """One slot of the ring."""

    pipeline: Pipeline
    index: Value

    def tile(self, which: int) -> SharedTile:
        """The tile of `loads[which]`."""
        pipeline, tile = self.pipeline, self.pipeline.tiles[which]
        address = pipeline._at(pipeline.tile_offsets[which]) + self.index * tile.bytes
        if pipeline.loads:
            ring_at(pipeline.barrier_offset).tile_addresses.append(address.ir_value())
        return tile.at(address, self.index)

    def side_address(self, word: Value) -> Value:
        """Where a side word is."""
        address = self.pipeline._at(self.pipeline.side_offset) + (self.index * self.pipeline.side_words + word) * 4
        ring_at(self.pipeline.barrier_offset).word_addresses.append(address.ir_value())
        return address


@dataclass(frozen=True, eq=False)
class EmptyStage(Stage):
    """A stage that the producer is filling."""

    _loaded: list[int] = field(default_factory=list)

    def load(
        self,
        which: int,
        tensor: TmaTensor,
        origin: Sequence[Value],
        policy: Value = EVICT_NORMAL,
        at: tuple[Value, Value] | None = None,
    ) -> None:
        """Starts loading the tile of `loads[which]`, whose first element is at `origin` in the tensor.

        If the plan moves only a piece of the load's `matrix`, `at` is the row and column where this piece goes.
        """
        pipeline, load, cluster = self.pipeline, self.pipeline.loads[which], self.pipeline.cluster
        if tensor.plan is not load.plan and tensor.plan != load.plan:
            raise ValueError(f"Load {which} has another plan than this tensor. Bind the tensor to the pipeline's plan.")
        self._loaded.append(which)
        axis = load.shared_along
        part, mask = (0, 0) if axis is None else (cluster.part(axis), cluster.mask(axis))
        address, full = self.tile(which).address, pipeline._in_leader(pipeline._full(self.index))
        address = address if at is None else address + self.tile(which).unswizzled_offset(*at)
        tensor.load(address, full, origin, part, mask, policy, cluster.paired)

    def barrier_for(self, which: int) -> Value:
        """The barrier for a tile that the caller loads in pieces, whose bytes must add up to that of `loads[which]`."""
        self._loaded.append(which)
        return self.pipeline._full(self.index)

    def load_word(self, word: Value, address: Value, exists: Value = True) -> None:
        """Each lane that calls this starts copying four bytes into a side word, or zeroes it if not `exists`."""
        size = Int32(select(exists, 4, 0))
        ptx("cp.async.ca.shared.global [$0], [$1], 4, $2;", self.side_address(word), Int64(address), size)

    def expect_words(self) -> None:
        """Each lane that has called `load_word` calls this once it has started them all."""
        ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", self.pipeline._full(self.index))

    def load_words(self, word: Value, address: Value, count: int) -> None:
        """Starts copying a run of side words, which begins and ends on 16 bytes in both memories."""
        full = self.pipeline._full(self.index)
        ring_at(self.pipeline.barrier_offset).copies_words = True
        text = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], {4 * count}, [$2];"
        with elect_one():
            ptx(f"mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$0], {4 * count};", full)
            ptx(text, self.side_address(word), Int64(address), full)


@dataclass(frozen=True, eq=False)
class Producer:
    """Fills stages in order."""

    pipeline: Pipeline
    _next: _Position

    @contextlib.contextmanager
    def fill(self, pieces: Sequence[Value] | None = None) -> Iterator[EmptyStage]:
        """Waits for a free stage. The block starts each of its loads once; consumers see it when they all land.

        With `pieces`, it starts each load that many times instead, which may be a run-time number, and is not checked.
        If tcgen05 fills the stage, the block starts MMAs, and consumers see it when those finish.
        """
        stage, cluster = EmptyStage(self.pipeline, self._wait_until_free()), self.pipeline.cluster
        full = self.pipeline._full(stage.index)
        if self.pipeline.tcgen05 == "fills":
            fence_after_sync()
            yield stage
            commit(full, cluster)
            return
        counted = zip(self.pipeline.loads, pieces or [1] * len(self.pipeline.loads), strict=True)
        expected = cluster.group * sum(load.plan.bytes_per_tile * count for load, count in counted)
        with when(cluster.half() == 0), elect_one():
            ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", full, Int32(expected))
        yield stage
        if pieces is None and sorted(stage._loaded) != list(range(len(self.pipeline.loads))):
            raise ValueError(
                f"This stage started loads {stage._loaded} of {len(self.pipeline.loads)}, so its barrier would count "
                "the wrong bytes and hang. Call stage.load once for each."
            )

    @contextlib.contextmanager
    def fill_words(self) -> Iterator[EmptyStage]:
        """Waits for a free stage. The block loads only side words."""
        stage = EmptyStage(self.pipeline, self._wait_until_free())
        yield stage
        sync_warp()
        ptx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", self.pipeline._full(stage.index), lane_index() == 0)

    @contextlib.contextmanager
    def write(self) -> Iterator[Stage]:
        """Waits for a free stage. Consumers, and their tensor cores, see it once every writer has left the block."""
        if self.pipeline.loads:
            raise ValueError("TMA fills this pipeline's stages. Use fill, or make it with Pipeline.for_writers.")
        stage = Stage(self.pipeline, self._wait_until_free())
        writes_tmem = self.pipeline.tcgen05 and not self.pipeline.tiles
        if writes_tmem:
            fence_after_sync()
        yield stage
        if writes_tmem:
            wait_for_tmem_writes()
            fence_before_sync()
        if self.pipeline.tiles:
            fence_proxy_async()
        sync_warp()
        ptx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", self.pipeline._full(stage.index), lane_index() == 0)

    def finish(self) -> None:
        """Call this last: it keeps the CTA alive until others have stopped signalling its barriers.

        If tcgen05 fills the stages, all of them have then been read, in both CTAs of a pair.
        """
        if self.pipeline._senders() > 1 or self.pipeline.tcgen05 or not self.pipeline.loads:
            for _ in loop(0, self.pipeline.stages):
                self._wait_until_free()

    def wait_for_room(self) -> Value:
        """Waits until the next stage is free, and returns its index without taking it."""
        stage, lap = self._next.state
        wait_for_phase(self.pipeline._empty(stage), lap ^ 1)  # A new barrier counts its phase "-1" as complete.
        return stage

    def _wait_until_free(self) -> Value:
        stage = self.wait_for_room()
        self._next.advance()
        return stage


@dataclass(frozen=True, eq=False)
class Consumer:
    """Reads stages in order. It may hold several, and releases the oldest first."""

    pipeline: Pipeline
    _next: _Position
    _oldest: _Position
    _lane: Value | None

    def is_ready(self) -> Value:
        """Whether the next stage is full already. Ask while MMAs run, and pass the answer to `wait`."""
        stage, lap = self._next.state
        text = "mbarrier.test_wait.parity.shared::cta.b64 $0, [$1], $2;"
        return ptx(text, self.pipeline._full(stage), lap, returns=[Boolean])[0]

    def wait(self, *, uniform: bool = False, ready: Value | None = None) -> Stage:
        """Waits until the next stage is full, unless it is known to be `ready`.

        `uniform` keeps its index in a uniform register. Use it if SASS shows an R2UR before each MMA.
        """
        stage, lap = self._next.state
        stage = cute.arch.make_warp_uniform(stage) if uniform else stage
        with when(ready is None or ~ready):
            wait_for_phase(self.pipeline._full(stage), lap)
        if self.pipeline.tcgen05:
            fence_after_sync()
        self._next.advance()
        return Stage(self.pipeline, stage)

    def release(self) -> None:
        """Hands the oldest stage back to every producer that writes to it. This warp's MMAs on it must have finished.

        Ordinary loads need not have: if the kernel has any from these stages, a proxy fence comes first.
        If tcgen05 reads the stage, it goes back once the MMAs started so far have finished.
        """
        pipeline, lane = self.pipeline, lane_index() if self._lane is None else self._lane
        empty = pipeline._empty(self._oldest.state[0])
        ring_at(pipeline.barrier_offset).fence()
        if pipeline.tcgen05 == "reads":
            commit(empty, pipeline.cluster, pipeline._sender_mask() if pipeline._senders() > 1 else None)
        else:
            if pipeline.tcgen05:
                fence_before_sync()
            sync_warp()
            self._arrive(empty, lane)
        self._oldest.advance()

    def _arrive(self, empty: Value, lane: Value) -> None:
        pipeline = self.pipeline
        if pipeline._senders() == 1:
            space = "cluster" if pipeline.cluster.paired else "cta"
            ptx(f"@$1 mbarrier.arrive.shared::{space}.b64 _, [$0];", pipeline._in_leader(empty), lane == 0)
        else:
            with when(pipeline._sender_mask() >> lane & 1 != 0):
                remote = "mapa.shared::cluster.u32 remote, $0, $1; mbarrier.arrive.shared::cluster.b64 _, [remote];"
                ptx(f"{{ .reg .b32 remote; {remote} }}", empty, lane)

    def skip(self, count: Value) -> None:
        """Passes over stages that other warps consume. None may be held."""
        self._next.skip(count)
        self._oldest.skip(count)
