"""The Hopper GEMM: a persistent grid in which one warp loads by TMA while warpgroups multiply and store."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from cutlass import Int64, const_expr, cute

from cutekit._kernels.gemm.base import GemmConfig, GemmKernel, GemmParams, GemmSpec, PartsSpec, Tensors
from cutekit._kernels.gemm.fused import FusedGemm, FusedSpec
from cutekit._kernels.gemm.mainloop import Mainloop
from cutekit._kernels.gemm.scale_products import ScaleProducts
from cutekit._kernels.gemm.scales import BlockScales
from cutekit.device.epilogue import DeferredStore, EpilogueArguments, Output, SplitKPartials, Staging
from cutekit.device.mma import WGMMA_ROWS
from cutekit.device.pipeline import Consumer, Pipeline
from cutekit.device.ptx import ELEMENT_BYTES, SHARED_BYTES, Registers, SharedMemory, Value, shared_address, when
from cutekit.device.scheduler import TileOrigin, Work
from cutekit.device.sync import (
    WARP,
    WARPGROUP,
    decrease_registers,
    increase_registers,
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
_BUDGETS_FOR_PRODUCTS = 72, 216  # `ScaleProducts` pass through the loading warp's registers.
_CONSUMERS_BARRIER = 1
_MAX_PROMOTED_COLUMNS = 208


@dataclass(frozen=True)
class Config(GemmConfig):
    """A Hopper configuration. `warpgroups` divide a tile's rows or, with `pingpong`, two take whole tiles in turn."""

    warpgroups: int = 2
    pingpong: bool = False

    def _kernel(self, spec: GemmSpec) -> GemmKernel:
        return _FusedHopperGemm(spec, self) if isinstance(spec, FusedSpec) else _HopperGemm(spec, self)


class _Memory(NamedTuple):
    operands: Pipeline
    staging: Staging | None
    scheduler: Any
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
    def promoted_columns(self) -> int | None:
        """Columns that are multiplied and then promoted at a time. The widest tiles take two turns."""
        columns = self.config.tile[1]
        halves = 2 if columns > _MAX_PROMOTED_COLUMNS and columns % 16 == 0 else 1
        return columns // halves if self.spec.promote else None

    @property
    def accumulator_registers(self) -> int:
        return (self.blocks * self.config.tile[1] + (self.promoted_columns or 0)) // 2

    @property
    def scales(self) -> BlockScales | None:
        """An MMA multiplies the scales if its result fits in registers, and a step is long enough to load them."""
        scales, (rows, columns) = super().scales, self.config.tile
        if not (scales and scales.is_outer_product and self.can_split and rows > WGMMA_ROWS):
            return scales
        needed = self.accumulator_registers + columns // 2 + _SCRATCH_REGISTERS
        has_room = self.config.warpgroups == 2 and needed <= _BUDGETS_FOR_PRODUCTS[1]
        return ScaleProducts(scales.sides, columns) if has_room else scales

    @property
    def scale_warps(self) -> int:
        return self.scales.warps if self.scales else 0

    @property
    def math_warps(self) -> int:
        return self.config.warpgroups * WARPGROUP // WARP

    @property
    def uses_setmaxnreg(self) -> bool:
        """setmaxnreg works on whole warpgroups, so idle warps then fill up the load warp's."""
        return self.config.warpgroups > 1 and self.accumulator_registers > 64

    @property
    def register_budgets(self) -> tuple[int, int]:
        """Registers a thread for the loading warps, which need more for scales or groups, and for the math warps."""
        if isinstance(self.scales, ScaleProducts):
            return _BUDGETS_FOR_PRODUCTS
        if self.config.warpgroups == 2:
            return (40, 232) if self.scales or self.ragged or self.accumulator_registers < 192 else (24, 240)
        return (32, 160) if self.config.warpgroups == 3 else (255, 255)

    @property
    def spare_registers(self) -> int:
        """What a math thread has left beside its accumulators and the epilogue's needs. Below 0, it spills."""
        return self.register_budgets[1] - self.blocks * self.config.tile[1] // 2 - self.spec.epilogue.registers

    @property
    def may_spill(self) -> bool:
        """With a whole `c`, ptxas keeps every column's address live from one block of rows to the next."""
        if type(self.scales) is BlockScales and self.scales.is_outer_product:
            # A lane then holds a scale for each two of its fresh sums.
            needed = self.accumulator_registers + (self.promoted_columns or 0) // 4 + _SCRATCH_REGISTERS
            if needed > self.register_budgets[1]:
                return True
        return self.spare_registers < 0 or self.spec.epilogue.reads_matrix and self.blocks > 1

    @property
    def deferred_registers(self) -> int:
        """Registers that hold a finished tile during the next one's mainloop. Ping-pong hides stores without them."""
        epilogue, sums = self.spec.epilogue, self.blocks * self.out_columns // 2
        if self.config.pingpong or not self.uses_setmaxnreg or not epilogue.uses_tma or epilogue.reads_matrix:
            return 0
        spare = max(0, self.spare_registers)
        if self.spec.promote:  # Promotion soon needs the registers, so hold only what the staging buffers cannot.
            staged = self._buffers(self.out_tile) * self.out_tile.bytes // (4 * WARP)
            return min(spare, max(0, sums * self.out_tile.element_bytes // 4 - staged))
        return spare

    @property
    def threads(self) -> int:
        loading = 1 + self.scale_warps + self.gather_warps
        return self.math_warps * WARP + (WARPGROUP if self.uses_setmaxnreg else WARP * loading)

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
        crossed = self.scales is not None or isinstance(self.spec, PartsSpec)
        return SplitKPartials(self.fragment, self.config.tile, crossed=crossed)

    @cached_property
    def out_tile(self) -> SharedTile:
        """The staging tile: the widest that divides the CTA's tile, or half that if it would cost a pipeline stage."""
        dtype, columns = self.spec.epilogue.dtype, self.out_columns
        widths = [span // ELEMENT_BYTES[dtype] for span in (128, 64, 32) if columns * ELEMENT_BYTES[dtype] % span == 0]
        if not widths:
            raise ValueError(f"Rows of {columns} {dtype} elements cannot be staged. Use a multiple of 16 columns.")
        major = int(self.spec.epilogue.store != "columns")
        tiles = [SharedTile(dtype, (self.fragment.rows, width), major) for width in widths[:2]]
        return max(tiles, key=lambda tile: self._stages_beside(self._buffers(tile) * self.math_warps * tile.bytes))

    def _buffers(self, out_tile: SharedTile) -> int:
        return min(2, self.blocks * self.config.tile[1] // out_tile.shape[1])

    def _stages_beside(self, other_bytes: int) -> int:
        stage = self.stage_bytes + 4 * self.scale_words + 16
        return min((SHARED_BYTES - self.scheduler_bytes - other_bytes) // stage, self.config.stages or _MAX_STAGES)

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
        operands = replace(operands, full_arrivals=1 + self.scale_warps + self.gather_warps)
        return _Memory(operands, staging, self.allocate_scheduler(memory, self.math_warps), memory.bytes)

    @property
    def shared_bytes(self) -> int:
        return self.memory.bytes

    @property
    def can_reduce_in_cluster(self) -> bool:
        fits = self.partials.bytes <= self.memory.operands.side_offset
        return self.can_split and fits and self.cluster.size == 1 and not self.config.pingpong

    @cute.kernel
    def kernel(self, tensors: Any, args: Any, params: Any, workspace: Int64) -> None:
        warp, operands = warp_index(), self.memory.operands
        tiles = self.scheduler(params, self.memory.scheduler)
        load_budget, math_budget = self.register_budgets
        if warp == self.math_warps:
            tensors.prefetch_operands()
            operands.initialize()
            if const_expr(self.memory.scheduler is not None):
                self.memory.scheduler.initialize()
        self.cluster.sync()
        pdl_launch_dependents()

        if warp >= self.math_warps:
            if const_expr(self.uses_setmaxnreg):
                decrease_registers(load_budget)
            if warp == self.math_warps:
                self.load_tiles(tiles, operands.producer(), tensors, params)
            self.help_to_load(tiles, tensors, args, warp - self.math_warps - 1)
        else:
            if const_expr(self.uses_setmaxnreg):
                increase_registers(math_budget)
            self.multiply_and_store(tiles, operands.consumer(pin=self.spec.promote), tensors, args, params, workspace)

    kernel.set_name_prefix("cutekit_gemm_sm90", remove_cutlass_symbol=True, keep_mangled_name=False)

    def help_to_load(self, tiles: Any, tensors: Tensors, args: EpilogueArguments, helper: Value) -> None:
        """The warps after the load warp: any for block scales, and then any that gather."""
        if self.scales:
            with when(helper == 0 if self.scale_warps == 1 else (helper >= 0) & (helper < self.scale_warps)):
                self.scales.load(tiles, self.memory.operands.producer(), args, self.scale_sources(tiles, tensors, args))
        if self.gather_warps:
            own = helper - self.scale_warps
            with when((own >= 0) & (own < self.gather_warps)):
                self.gather_rows(tiles, self.memory.operands.producer(), tensors, own)

    def multiply_and_store(
        self,
        tiles: Any,
        consumer: Consumer,
        tensors: Tensors,
        args: EpilogueArguments,
        params: GemmParams,
        workspace: Value,
    ) -> None:
        """The math warpgroups. Where a group may end within a tile, they take its blocks of rows in turn."""
        warp, skips, width = warp_index(), self.ragged == "m", self.out_columns
        team_step, block_step = (1, self.team) if skips else (self.blocks, 1)
        first_row = 0 if self.team == 1 else (warp >> 2) * team_step * WGMMA_ROWS
        rows = [first_row + i * block_step * WGMMA_ROWS + (warp & 3) * self.fragment.rows for i in range(self.blocks)]
        writer, first_pass = self.open_writer(tensors, args, self.memory.staging, warp)
        writer = replace(writer, policy=params.policies[2])
        if tensors.out is not None:
            tensors.out.prefetch_descriptor()
        deferred = DeferredStore(writer, rows, width, self.deferred_registers) if self.deferred_registers else None
        mainloop = Mainloop(
            consumer, first_row, rows[0], block_step * WGMMA_ROWS, self.config.pingpong, self.promoted_columns,
            self.scales, is_gathered=self.gather_warps > 0, deferred=deferred, can_split=self.can_split,
            passes=self.passes(params),
        )  # fmt: skip
        pdl_wait()

        for work in mainloop.own_work(tiles, knows_next=self.ragged is None):
            sums = [Registers(self.config.tile[1] // 2, fill=None) for _ in range(self.blocks)]
            # The first MMAs are issued before the tile's address arithmetic, which they then hide.
            first = None if skips else mainloop.start(sums)
            place = tiles.place(work.tile)
            where = [place.row + row for row in rows], place.column, width, place.batch
            strips, fused = writer.prepare(*where), first_pass and first_pass.prepare(*where)
            if first is None:
                is_wanted = mainloop.run_blocks(sums, work, args.rows - place.row) > 0
            else:
                mainloop.finish(sums, first, work)
            results = [fused.finish(i, list(values)) if fused else list(values) for i, values in enumerate(sums)]
            if self.can_split:
                self._save_split(work, place, rows, results, writer.output, params, workspace)
            if not skips:
                is_wanted = ~work.is_split
            if deferred:
                deferred.put(strips, place, results, is_wanted)
            else:
                with when(is_wanted):
                    for block, values in enumerate(results):
                        strips.store(block, values)
        if deferred:
            deferred.store_all()
        writer.finish()

    def _save_split(
        self,
        work: Work,
        place: TileOrigin,
        strip_rows: list[Value],
        sums: list[list[Value]],
        output: Output,
        params: GemmParams,
        workspace: Value,
    ) -> None:
        """Hands on the sums of a tile that is split along K."""
        with when(work.is_split & (params.cluster_splits == 1)):
            slot = self.workspace_slot(workspace, params.schedule, work.item, self.cluster.rank())
            for row, values in zip(strip_rows, sums, strict=True):
                self.partials.write("global", slot, row, values)
        if self.can_reduce_in_cluster:
            with when(params.cluster_splits > 1):
                self._reduce_in_cluster(place, strip_rows, sums, output, params.cluster_splits)

    def _reduce_in_cluster(
        self, place: TileOrigin, strip_rows: list[Value], sums: list[list[Value]], output: Output, splits: Value
    ) -> None:
        """Each CTA has one item, so its stages are free to hold its sums. Then each adds up a share of the tile."""
        named_barrier_sync(self.math_warps * WARP, _CONSUMERS_BARRIER)
        for row, values in zip(strip_rows, sums, strict=True):
            self.partials.write("shared", shared_address(), row, values)
        self._add_cluster_splits(shared_address(), self.math_warps, place, output, splits)


@dataclass(frozen=True)
class _FusedHopperGemm(FusedGemm, _HopperGemm):
    """The same warps, with the scheduler, loads and first pass of a grouped or gated product."""

    spec: FusedSpec
    config: Config
