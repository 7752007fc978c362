"""The Hopper GEMM: a persistent grid in which one warp loads by TMA while warpgroups multiply and store."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, const_expr, cute

from cutekit._kernels.gemm.base import GemmConfig, GemmKernel, GemmParams, GemmSpec, Tensors
from cutekit.device.epilogue import DeferredStore, Output, SplitKPartials, Staging, TileWriter
from cutekit.device.mma import WGMMA_ROWS, wait_for_wgmma, wgmma
from cutekit.device.pipeline import Consumer, Pipeline, Stage
from cutekit.device.ptx import ELEMENT_BYTES, SHARED_BYTES, Registers, SharedMemory, Value, loop, shared_address, when
from cutekit.device.scheduler import TileOrigin, TileScheduler, Work
from cutekit.device.sync import (
    WARP,
    WARPGROUP,
    decrease_registers,
    increase_registers,
    keep_in_register,
    lane_index,
    named_barrier_arrive,
    named_barrier_sync,
    pdl_launch_dependents,
    pdl_wait,
    warp_index,
)
from cutekit.device.tiles import MmaFragment, SharedTile

__all__ = ["Config"]

_MAX_STAGES = 16
_HALF_AN_SM = 113 * 1024  # Two CTAs fit in 228 KiB, with 1 KiB reserved for each.
_SCRATCH_REGISTERS = 24
_CONSUMERS_BARRIER, _TURN_BARRIERS = 1, 2


@dataclass(frozen=True)
class Config(GemmConfig):
    """A Hopper configuration. `warpgroups` divide a tile's rows or, with `pingpong`, two take whole tiles in turn."""

    warpgroups: int = 2
    pingpong: bool = False

    def _kernel(self, spec: GemmSpec) -> GemmKernel:
        return _HopperGemm(spec, self)


class _Memory(NamedTuple):
    operands: Pipeline
    staging: Staging | None
    bytes: int


@dataclass(frozen=True)
class _HopperGemm(GemmKernel):
    config: Config

    def __post_init__(self) -> None:
        config, (rows, columns) = self.config, self.config.tile
        if config.warpgroups not in ((2,) if config.pingpong else (1, 2, 3)):
            raise ValueError(f"{config} has {config.warpgroups} warpgroups. Use 1 to 3, or 2 for ping-pong.")
        if rows <= 0 or rows % (WGMMA_ROWS * self.team) or columns not in range(8, 257, 8):
            raise ValueError(
                f"wgmma cannot compute a {rows}×{columns} tile with {self.team} warpgroups. "
                f"Use rows in steps of {WGMMA_ROWS * self.team}, and up to 256 columns in steps of 8."
            )
        too_wide = config.warpgroups == 3 and columns > 192  # ptxas fits one wgmma in the registers held at launch.
        if too_wide or self.accumulator_registers + _SCRATCH_REGISTERS > self.register_budgets[1]:
            raise ValueError(
                f"The sums of a {rows}×{columns} tile take {self.accumulator_registers} registers. Use a smaller one."
            )
        self._check_promotion()

    @property
    def team(self) -> int:
        """Warpgroups that work on one tile."""
        return 1 if self.config.pingpong else self.config.warpgroups

    @property
    def blocks(self) -> int:
        """Blocks of 64 rows that each of them computes."""
        return self.config.tile[0] // (WGMMA_ROWS * self.team)

    @property
    def accumulator_registers(self) -> int:
        return (self.blocks + self.spec.promote) * self.config.tile[1] // 2

    @property
    def math_warps(self) -> int:
        return self.config.warpgroups * WARPGROUP // WARP

    @property
    def uses_setmaxnreg(self) -> bool:
        """setmaxnreg works on whole warpgroups, so idle warps then fill up the load warp's."""
        return self.config.warpgroups > 1 and self.accumulator_registers > 64

    @property
    def register_budgets(self) -> tuple[int, int]:
        """Registers a thread for the loading warps, which need more to fetch scales, and for the math warps."""
        if self.config.warpgroups == 2:
            return (40, 232) if self.scales or self.accumulator_registers < 192 else (24, 240)
        return (32, 160) if self.config.warpgroups == 3 else (255, 255)

    @property
    def spare_registers(self) -> int:
        """What a math thread has left beside its accumulators and the epilogue's needs. Below 0, it spills."""
        return self.register_budgets[1] - self.blocks * self.config.tile[1] // 2 - self.spec.epilogue.registers

    @property
    def may_spill(self) -> bool:
        """With a whole `c`, ptxas keeps every column's address live from one block of rows to the next."""
        return self.spare_registers < 0 or self.spec.epilogue.reads_matrix and self.blocks > 1

    @property
    def deferred_registers(self) -> int:
        """Registers that hold a finished tile during the next one's mainloop. Ping-pong hides stores without them."""
        epilogue, sums = self.spec.epilogue, self.blocks * self.config.tile[1] // 2
        if self.config.pingpong or not self.uses_setmaxnreg or not epilogue.uses_tma or epilogue.reads_matrix:
            return 0
        spare = max(0, self.spare_registers)
        if self.spec.promote:  # Promotion soon needs the registers, so hold only what the staging buffers cannot.
            staged = self._buffers(self.out_tile) * self.out_tile.bytes // (4 * WARP)
            return min(spare, sums * self.out_tile.element_bytes // 4 - staged)
        return spare

    @property
    def threads(self) -> int:
        return self.math_warps * WARP + (WARPGROUP if self.uses_setmaxnreg else WARP * (1 + bool(self.scales)))

    @property
    def ctas_per_sm(self) -> int:
        return (
            2 if self.shared_bytes <= _HALF_AN_SM and self.accumulator_registers * self.config.warpgroups <= 64 else 1
        )

    @property
    def fragment(self) -> MmaFragment:
        return MmaFragment()

    @property
    def partials(self) -> SplitKPartials:
        """The FMA that promotes with scales reads three registers, and takes 50% longer if two share a bank."""
        return SplitKPartials(self.fragment, self.config.tile, crossed=self.scales is not None)

    @cached_property
    def out_tile(self) -> SharedTile:
        """The staging tile: the widest that divides the CTA's tile, or half that if it would cost a pipeline stage."""
        dtype, columns = self.spec.epilogue.dtype, self.config.tile[1]
        widths = [span // ELEMENT_BYTES[dtype] for span in (128, 64, 32) if columns * ELEMENT_BYTES[dtype] % span == 0]
        if not widths:
            raise ValueError(f"Rows of {columns} {dtype} elements cannot be staged. Use a multiple of 16 columns.")
        major = int(self.spec.epilogue.store != "columns")
        tiles = [SharedTile(dtype, (self.fragment.rows, width), major) for width in widths[:2]]
        return max(tiles, key=lambda tile: self._stages_beside(self._buffers(tile) * self.math_warps * tile.bytes))

    def _buffers(self, out_tile: SharedTile) -> int:
        return min(2, self.blocks * self.config.tile[1] // out_tile.shape[1])

    def _stages_beside(self, other_bytes: int) -> int:
        stage = sum(load.plan.bytes_per_tile for load in self.loads) + 4 * self.scale_words + 16
        return min((SHARED_BYTES - other_bytes) // stage, self.config.stages or _MAX_STAGES)

    @cached_property
    def memory(self) -> _Memory:
        memory, staging = SharedMemory(), None
        if self.spec.epilogue.store != "scatter":
            staging = Staging.allocate(memory, self.out_tile, self.math_warps, self._buffers(self.out_tile))
        stages = self.config.stages or self._stages_beside(memory.bytes)
        if stages < 2:
            raise ValueError(
                f"{self.config} has {stages} stages, and the pipeline needs 2. Use more, or a smaller tile."
            )
        consumers = self.team * WARPGROUP // WARP
        operands = Pipeline.allocate(memory, stages, self.loads, consumers, self.cluster, self.scale_words)
        return _Memory(operands, staging, memory.bytes)

    @property
    def shared_bytes(self) -> int:
        return self.memory.bytes

    @property
    def can_reduce_in_cluster(self) -> bool:
        fits = self.partials.bytes <= self.memory.operands.side_offset
        return fits and self.cluster.size == 1 and not self.config.pingpong

    @cute.kernel
    def kernel(self, tensors: Any, args: Any, params: Any, workspace: Int64) -> None:
        warp, operands = warp_index(), self.memory.operands
        tiles = TileScheduler(params.schedule, self.config.tile, self.cluster)
        load_budget, math_budget = self.register_budgets
        if warp == self.math_warps:
            tensors.a.prefetch_descriptor()
            tensors.b.prefetch_descriptor()
            operands.initialize()
        self.cluster.sync()
        pdl_launch_dependents()

        if warp >= self.math_warps:
            if const_expr(self.uses_setmaxnreg):
                decrease_registers(load_budget)
            if warp == self.math_warps:
                self.load_tiles(tiles, operands.producer(), tensors, params)
            if const_expr(self.scales is not None):  # noqa: SIM102  # The first is decided while tracing.
                if warp == self.math_warps + 1:
                    self.scales.load(tiles, operands.producer(), args)  # type: ignore[union-attr]
        else:
            if const_expr(self.uses_setmaxnreg):
                increase_registers(math_budget)
            consumer = operands.consumer(pin=self.spec.promote)
            self.multiply_and_store(tiles, consumer, tensors, Output(self.spec.epilogue, args), params, workspace)

    kernel.set_name_prefix("cutekit_gemm_sm90", remove_cutlass_symbol=True, keep_mangled_name=False)

    def multiply_and_store(
        self,
        tiles: TileScheduler,
        consumer: Consumer,
        tensors: Tensors,
        output: Output,
        params: GemmParams,
        workspace: Value,
    ) -> None:
        """The math warpgroups."""
        warp = warp_index()
        first_row = 0 if self.team == 1 else (warp >> 2) * self.blocks * WGMMA_ROWS
        strip_rows = [first_row + block * WGMMA_ROWS + (warp & 3) * self.fragment.rows for block in range(self.blocks)]
        writer = TileWriter.open(output, self.fragment, self.memory.staging, tensors.out, warp)
        if tensors.out is not None:
            tensors.out.prefetch_descriptor()
        width, registers = self.config.tile[1], self.deferred_registers
        deferred = DeferredStore(writer, strip_rows, width, registers) if registers else None
        pdl_wait()

        for work in self._own_work(tiles, consumer):
            sums, first = [Registers(width // 2) for _ in range(self.blocks)], consumer.wait()
            # The first MMAs are issued before the tile's address arithmetic, which they then hide.
            self._start_stage(sums, first, first_row, accumulate=False)
            if deferred and self.spec.promote:  # Promotion needs its registers.
                deferred.store_all()
            place = tiles.place(work.tile)
            strips = writer.prepare([place.row + row for row in strip_rows], place.column, width, place.batch)
            if self.spec.promote:
                self._promoted_mainloop(sums, first, work, consumer, first_row, strip_rows[0])
            else:
                self._mainloop(sums, work, consumer, first_row, deferred)
            results = [list(values) for values in sums]
            with when(work.is_split & (params.cluster_splits == 1)):
                slot = self.workspace_slot(workspace, params.schedule, work.item, self.cluster.rank())
                for row, values in zip(strip_rows, results, strict=True):
                    self.partials.write("global", slot, row, values)
            if self.can_reduce_in_cluster:
                with when(params.cluster_splits > 1):
                    self._reduce_in_cluster(place, strip_rows, results, output, params.cluster_splits)
            if deferred:
                deferred.put(strips, place, results, ~work.is_split)
            else:
                with when(~work.is_split):
                    for block, values in enumerate(results):
                        strips.store(block, values)
        if deferred:
            deferred.store_all()
        writer.finish()

    def _own_work(self, tiles: TileScheduler, consumer: Consumer) -> Iterator[Work]:
        """All of this CTA's work, or in ping-pong every other item, each once the other warpgroup's MMAs are issued."""
        if not self.config.pingpong:
            yield from tiles
            return
        group, turn = warp_index() >> 2, Registers(1, Int32, fill=0)
        for work in tiles:
            with when(turn[0] != group):
                consumer.skip(work.steps)
            with when(turn[0] == group):
                with when(~work.is_first):
                    named_barrier_sync(2 * WARPGROUP, _TURN_BARRIERS + group)
                yield work
            turn[0] = turn[0] ^ 1

    def _pass_turn(self, work: Work) -> None:
        if self.config.pingpong:
            with when(work.has_next):
                named_barrier_arrive(2 * WARPGROUP, _TURN_BARRIERS + (warp_index() >> 2 ^ 1))

    def _start_stage(self, sums: list[Registers], stage: Stage, first_row: Value, accumulate: bool = True) -> None:
        for block, registers in enumerate(sums):
            wgmma(registers, stage.tile(0), stage.tile(1), first_row + block * WGMMA_ROWS, accumulate)

    def _mainloop(
        self, sums: list[Registers], work: Work, consumer: Consumer, first_row: Value, deferred: DeferredStore | None
    ) -> None:
        """One stage's MMAs stay in flight while the next stage's are issued, and a piece of the last tile is stored."""
        for _ in loop(1, work.steps):
            self._start_stage(sums, consumer.wait(), first_row)
            wait_for_wgmma(pending=self.blocks)
            consumer.release()
            if deferred:
                deferred.store_one()
        if deferred:
            deferred.store_all()
        self._pass_turn(work)
        wait_for_wgmma(*sums)
        consumer.release()

    def _promoted_mainloop(
        self, sums: list[Registers], first: Stage, work: Work, consumer: Consumer, first_row: Value, first_strip: Value
    ) -> None:
        """FP8 MMAs keep about 13 bits, so each stage's are added in float32, while other warpgroups' MMAs run."""
        fresh, ready = Registers(len(sums[0])), Registers(1, Boolean, fill=False)
        never = work.steps < 0  # A constant False would make ptxas give each block its own registers, and spill.

        # These are hoisted by hand. ptxas would recompute them at each step, while the tensor cores wait.
        first_row, (down, across) = cute.arch.make_warp_uniform(first_row), self.fragment.lane_origin(lane_index())
        own_row = keep_in_register(first_strip + down)

        def read_scales(stage: Stage, block: int) -> Iterator[Value] | None:
            origin = own_row + block * WGMMA_ROWS, across
            return self.scales.read(stage, self.fragment, origin, len(fresh)) if self.scales else None

        def scaled(parts: Registers, factors: Iterator[Value] | None) -> list[Value]:
            return [part * factor for part, factor in zip(parts, factors, strict=True)] if factors else list(parts)

        first_factors = [read_scales(first, block) for block in range(self.blocks)]
        wait_for_wgmma(*sums)
        consumer.release()
        for totals, factors in zip(sums, first_factors, strict=True):
            totals.assign(scaled(totals, factors))
        for _ in loop(1, work.steps):
            stage = consumer.wait(ready=ready[0])
            for block, totals in enumerate(sums):
                # Before the MMAs: a load issued among them waits for the tensor cores, and holds up those behind it.
                factors, row = read_scales(stage, block), first_row + block * WGMMA_ROWS
                wgmma(fresh, stage.tile(0), stage.tile(1), row, accumulate=never if block else False)
                if block == self.blocks - 1:
                    ready[0] = consumer.is_ready()
                wait_for_wgmma(fresh)
                if block == self.blocks - 1:
                    consumer.release()
                totals.assign([total + part for total, part in zip(totals, scaled(fresh, factors), strict=True)])
        self._pass_turn(work)

    def _reduce_in_cluster(
        self, place: TileOrigin, strip_rows: list[Value], sums: list[list[Value]], output: Output, splits: Value
    ) -> None:
        """Each CTA has one item, so its stages are free to hold its sums. Then each adds up a share of the tile."""
        named_barrier_sync(self.math_warps * WARP, _CONSUMERS_BARRIER)
        for row, values in zip(strip_rows, sums, strict=True):
            self.partials.write("shared", shared_address(), row, values)
        self._add_cluster_splits(shared_address(), self.math_warps, place, output, splits)
