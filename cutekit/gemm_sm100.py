"""The Blackwell GEMM: a persistent grid in which one warp loads, one multiplies into tensor memory, and others store.

It is compiled and simulated, and has never run on hardware.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from cutlass import Int32, Int64, const_expr, cute

from cutekit._kernels.gemm.base import GemmConfig, GemmKernel, GemmParams, GemmSpec, Tensors
from cutekit._kernels.gemm.clc import CLC_BYTES, Clc, ClcFollower
from cutekit._kernels.gemm.fused import FusedGemm, FusedSpec
from cutekit._kernels.gemm.parts import Passes
from cutekit._kernels.gemm.tmem_scales import STAGE_DEPTH, WIDTH_STEP
from cutekit.device.epilogue import EpilogueArguments, Staging, Strips
from cutekit.device.mma import TMEM_COLUMNS, Accumulator, TensorMemory, check_mma_shape, tcgen05_mma
from cutekit.device.pipeline import Consumer, Pipeline, Producer, Stage
from cutekit.device.ptx import (
    ELEMENT_BYTES,
    SHARED_BYTES,
    Registers,
    SharedMemory,
    Value,
    loop,
    select,
    shared_address,
    when,
)
from cutekit.device.scheduler import TileOrigin, Work
from cutekit.device.sync import (
    WARP,
    Cluster,
    decrease_registers,
    fence_proxy_async,
    increase_registers,
    lane_index,
    pdl_launch_dependents,
    pdl_wait,
    warp_index,
)
from cutekit.device.tiles import Fragment, MmaFragment, RowFragment, SharedTile

__all__ = ["Config"]

_MAX_STAGES = 16
_PROMOTED_ACCUMULATORS = 4
_SCALE_STAGES = 8
_MAX_TOTALS = 128  # registers a thread
_READ_COLUMNS = 16  # at a time, to promote; ptxas starts several reads ahead, and spills if they are wider
_BARRIER_BYTES = 256  # enough for all but the operands' ring
_TMEM_BARRIER = 1


@dataclass(frozen=True)
class Config(GemmConfig):
    """A Blackwell configuration. `tile` has 64 or 128 rows, and up to 256 columns in steps of 16.

    With `pair`, neighbours along M share each MMA and hold half of B each, so `Config((128, 256), cluster=(2, 1),
    pair=True)` computes 256×256 tiles. `epilogue_warps` is 4 or 8; by default 8 only for wide promoted FP8 tiles.
    With `clc`, cluster launch control hands out the tiles. Otherwise they are dealt to the clusters in turn.
    """

    pair: bool = False
    epilogue_warps: int | None = None
    clc: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("pair", "clc"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} is {getattr(self, name)!r}. Pass True or False.")
        if self.epilogue_warps not in (None, 4, 8):
            raise ValueError(f"epilogue_warps is {self.epilogue_warps!r}. Pass 4 or 8.")
        check_mma_shape(self.tile, Cluster(self.cluster, self.pair).group)

    def _kernel(self, spec: GemmSpec) -> GemmKernel:
        if spec.epilogue.store == "columns":  # That takes Hopper's fragments.
            spec = replace(spec, epilogue=replace(spec.epilogue, store="scatter"))
        return _FusedBlackwellGemm(spec, self) if isinstance(spec, FusedSpec) else _BlackwellGemm(spec, self)


class _Roles(NamedTuple):
    """Which warp does what. The epilogue's come first, in whole warpgroups, each of which can read all rows."""

    epilogue: int
    load: int
    mma: int
    scales: int
    gather: int


class _Memory(NamedTuple):
    operands: Pipeline
    accumulators: Pipeline
    scales: Pipeline | None
    tmem: TensorMemory
    staging: Staging | None
    scheduler: Any
    bytes: int


@dataclass(frozen=True)
class _BlackwellGemm(GemmKernel):
    config: Config

    def __post_init__(self) -> None:
        rows, columns = self.config.tile
        if self.warp_columns % (16 * self.halves):
            raise ValueError(
                f"{self.roles.epilogue} epilogue warps cannot divide {columns} columns. "
                f"Use columns in steps of {4 * self.roles.epilogue * self.halves}."
            )
        if self.totals > _MAX_TOTALS:
            raise ValueError(f"Promoting a {rows}×{columns} tile takes {self.totals} registers. Use 8 epilogue warps.")
        self._check_promotion()
        if self.tmem_scales and (rows != 128 or columns % (WIDTH_STEP * self.halves**2) or self.tile_k != STAGE_DEPTH):
            raise ValueError(
                f"An MX or NVFP4 product cannot use {self.config}. Leave tile_k unset, and use 128 rows by 64, 128, "
                "192 or 256 columns, or with a gate by 256."
            )

    @property
    def cluster(self) -> Cluster:
        return Cluster(self.config.cluster, self.config.pair)

    @property
    def roles(self) -> _Roles:
        rows, columns = self.config.tile
        is_wide = rows == 128 if self.quantizes else self.spec.promote and columns >= 128
        warps = self.config.epilogue_warps or (8 if is_wide else 4)
        return _Roles(warps, warps, warps + 1, warps + 2, warps + 2 + bool(self.spec.a.scale_rows))

    @property
    def warp_columns(self) -> int:
        """Columns of the tile that one epilogue warp takes, in its quarter of the rows or, to quantise, in 16."""
        return self.config.tile[1] if self.quantizes else self.config.tile[1] * 4 // self.roles.epilogue

    @property
    def totals(self) -> int:
        """Registers in which an epilogue thread adds up promoted sums."""
        return self.spec.promote * math.prod(self.config.tile) // (self.roles.epilogue * WARP)

    @property
    def overlap(self) -> int:
        """Columns that the two accumulators share, to leave room for scales. The epilogue reads those first."""
        return max(0, 2 * self.config.tile[1] + self.tmem_scales.columns - TMEM_COLUMNS) if self.tmem_scales else 0

    @property
    def may_spill(self) -> bool:
        """Promoting the widest tile leaves too few registers for a scale in each column, a whole `c` or more warps."""
        is_full = self.spec.promote and self.config.tile[1] == 256
        is_crowded = self.roles.epilogue == 8 and not self.uses_setmaxnreg
        return is_full and (self.spec.b.scale_rows == 1 or self.spec.epilogue.reads_matrix or is_crowded)

    @property
    def uses_setmaxnreg(self) -> bool:
        """setmaxnreg works on whole warpgroups, so idle warps then fill up the last one."""
        return self.roles.epilogue == 8 and self.roles.gather + self.gather_warps <= 12

    @property
    def threads(self) -> int:
        return WARP * (12 if self.uses_setmaxnreg else self.roles.gather + self.gather_warps)

    @property
    def fragment(self) -> Fragment:
        """A row for each lane, except with 64 rows, or with a whole `c`, whose loads would then be uncoalesced."""
        reads_rows = self.spec.epilogue.reads_matrix and self.spec.epilogue.store != "scatter"
        return MmaFragment() if self.config.tile[0] == 64 or reads_rows or self.quantizes else RowFragment()

    @cached_property
    def out_tile(self) -> SharedTile:
        """The staging tile: the widest that divides a warp's columns, or half that if it would cost a stage."""
        dtype = self.spec.epilogue.dtype
        widths = [span // ELEMENT_BYTES[dtype] for span in ((128,) if self.quantizes else (128, 64, 32))]
        own = self.warp_columns // self.halves
        tiles = [SharedTile(dtype, (self.fragment.rows, width)) for width in widths if own % width == 0]
        return max(tiles[:2], key=lambda tile: self._stages_beside(2 * self.roles.epilogue * tile.bytes))

    def _stages_beside(self, staging_bytes: int) -> int:
        room = SHARED_BYTES - staging_bytes - 4 * _SCALE_STAGES * self.scale_words - _BARRIER_BYTES
        room, stage = room - self.scheduler_bytes, self.stage_bytes + 16
        return min(room // stage, self.config.stages or _MAX_STAGES)

    @cached_property
    def memory(self) -> _Memory:
        memory, warps, columns = SharedMemory(), self.roles.epilogue, self.config.tile[1]
        staging = scales = None
        if self.spec.epilogue.store != "scatter":
            staging = Staging.allocate(memory, self.out_tile, warps, buffers=2)
        stages = self.config.stages or max(1, self._stages_beside(memory.bytes))
        operands = Pipeline.allocate(memory, stages, self.stage_loads, 1, self.cluster, tcgen05="reads")
        operands = replace(operands, full_arrivals=operands.full_arrivals + self.gather_warps)
        count = min(_PROMOTED_ACCUMULATORS, TMEM_COLUMNS // columns) if self.spec.promote else 2
        accumulators = Pipeline.allocate(memory, 1 if self.overlap else count, (), warps, self.cluster, tcgen05="fills")
        if self.scales:
            scales = Pipeline.allocate(memory, _SCALE_STAGES, (), warps, side_words=self.scale_words)
        used = count * columns - self.overlap + (self.tmem_scales.columns if self.tmem_scales else 0)
        tmem = TensorMemory.allocate(memory, used, warps, self.cluster, _TMEM_BARRIER)
        scheduler = self.allocate_scheduler(memory, warps, other_warps=1)
        size = max(memory.bytes, tmem.least_shared_bytes)
        return _Memory(operands, accumulators, scales, tmem, staging, scheduler, size)

    @property
    def shared_bytes(self) -> int:
        return self.memory.bytes

    @property
    def can_reduce_in_cluster(self) -> bool:
        operands = self.memory.operands
        fits = self.partials.bytes <= operands.side_offset - operands.tile_offsets[0]
        return self.can_split and self.cluster.size == 1 and fits and not self.config.clc

    @property
    def is_persistent(self) -> bool:
        return not self.config.clc

    @property
    def scheduler_bytes(self) -> int:
        return CLC_BYTES * self.config.clc

    def allocate_scheduler(self, memory: SharedMemory, epilogue_warps: int, other_warps: int = 0) -> Any:
        followers = epilogue_warps + other_warps + bool(self.scales)
        return Clc.allocate(memory, self.cluster, followers) if self.config.clc else None

    def scheduler(self, params: GemmParams, shared: Any) -> Any:
        tiles = super().scheduler(params, shared)
        return ClcFollower(tiles.schedule, tiles.tile, tiles.cluster, clc=shared) if self.config.clc else tiles

    @cute.kernel
    def kernel(self, tensors: Any, args: Any, params: Any, workspace: Int64) -> None:
        warp, roles = warp_index(), self.roles
        operands, accumulators = self.memory.operands, self.memory.accumulators
        tiles = self.scheduler(params, self.memory.scheduler)
        if warp == roles.load:
            self.initialize(tensors)
        self.cluster.sync()

        if warp >= roles.epilogue:  # A warpgroup's warps must all give up their registers in the same instruction.
            if const_expr(self.uses_setmaxnreg):
                decrease_registers(40)
            if warp == roles.load:
                own = tiles.lead() if const_expr(self.config.clc) else tiles
                self.load_tiles(own, operands.producer(), tensors, params)
            elif warp == roles.mma:
                self.multiply(tiles, operands.consumer(), accumulators.producer())
            else:
                self.help_to_load(tiles, tensors, args, warp)
        else:
            if const_expr(self.uses_setmaxnreg):
                increase_registers(232)
            self.store_tiles(tiles, accumulators.consumer(), tensors, args, params, workspace)

    kernel.set_name_prefix("cutekit_gemm_sm100", remove_cutlass_symbol=True, keep_mangled_name=False)

    def initialize(self, tensors: Tensors) -> None:
        """One warp sets up for all."""
        memory = self.memory
        tensors.prefetch_operands()
        if tensors.out is not None:
            tensors.out.prefetch_descriptor()
        for part in filter(None, (memory.operands, memory.accumulators, memory.scales, memory.scheduler, memory.tmem)):
            part.initialize()

    def multiply(self, tiles: Any, operands: Consumer, accumulators: Producer) -> None:
        """The MMA warp. It fills an accumulator for each item of work or, to have them promoted, for each stage."""
        pdl_wait()
        tmem = self.memory.tmem.claim()
        pdl_launch_dependents()

        def add_next_stage(sums: Accumulator, column: Value, accumulate: Value) -> None:
            stage = operands.wait()
            if self.gather_warps:  # The tensor cores see what cp.async wrote only after this.
                fence_proxy_async()
            if self.tmem_scales:
                scales = tmem + 2 * self.config.tile[1] - self.overlap
                self.tmem_scales.multiply(sums, stage, scales, column, self.cluster, accumulate)
            else:
                tcgen05_mma(sums, stage.tile(0), stage.tile(1), self.cluster, accumulate)
            operands.release()

        with when(self.cluster.half() == 0):
            turn = Registers(1, Int32, fill=0)
            for work in tiles:
                if self.spec.promote:
                    for _ in loop(0, work.steps):
                        with accumulators.fill() as slot:
                            add_next_stage(self._accumulator(tmem, slot), 0, accumulate=False)
                else:
                    column = tiles.place(work.tile).column if self.tmem_scales else 0
                    with accumulators.fill() as slot:
                        for k in loop(0, work.steps):
                            add_next_stage(self._accumulator(tmem, slot, turn[0]), column, accumulate=k > 0)
                    turn[0] ^= 1
            if self.overlap:  # The last one was released early, so one more round says that it has been read.
                with accumulators.fill():
                    pass
            accumulators.finish()
        if self.cluster.paired and self.memory.scheduler:
            with when(self.cluster.half() == 1):  # Its own scheduler waits for this warp too.
                for _ in tiles:
                    pass
        self.memory.tmem.free(tmem)

    def _accumulator(self, tmem: Value, slot: Stage, turn: Value = 0) -> Accumulator:
        """Two that overlap share one slot of the ring, and take it in `turn`."""
        index = turn if self.overlap else slot.index
        return Accumulator(self.config.tile, tmem + index * (self.config.tile[1] - self.overlap))

    def help_to_load(self, tiles: Any, tensors: Tensors, args: EpilogueArguments, warp: Value) -> None:
        """Block scales have a ring of their own, since they are needed after their operands have gone."""
        if self.scales and self.memory.scales:
            with when(warp == self.roles.scales):
                producer = self.memory.scales.producer()
                self.scales.load(tiles, producer, args, self.scale_sources(tiles, tensors, args))
                producer.finish()
        if self.gather_warps:
            with when((warp >= self.roles.gather) & (warp < self.roles.gather + self.gather_warps)):
                self.gather_rows(tiles, self.memory.operands.producer(), tensors, warp - self.roles.gather)

    def store_tiles(
        self,
        tiles: Any,
        accumulators: Consumer,
        tensors: Tensors,
        args: EpilogueArguments,
        params: GemmParams,
        workspace: Value,
    ) -> None:
        """The epilogue warps, which empty one accumulator while the MMA warp fills the next."""
        warp, own, quarter = warp_index(), self.warp_columns // self.halves, self.config.tile[0] // 4
        rows = [(warp & 3) * quarter + row for row in range(0, quarter, self.fragment.rows)]
        first = (warp >> 2) * own if self.roles.epilogue == 8 else 0
        if self.quantizes:  # A row's 128 columns must lie in one warp, so the warpgroups divide the rows instead.
            rows, first = [rows[0] + (warp >> 2) * self.fragment.rows], 0
        writer, first_pass = self.open_writer(tensors, args, self.memory.staging, warp)
        scales = self.memory.scales.consumer() if self.memory.scales else None
        tmem, turn = self.memory.tmem.address(), Registers(1, Int32, fill=0)
        pdl_wait()

        for work in tiles:
            place = tiles.place(work.tile)

            def prepare(column: Value, width: int, place: TileOrigin = place) -> tuple[Strips, Any]:
                where = [place.row + row for row in rows], place.column + column, width, place.batch
                return writer.prepare(*where), first_pass and first_pass.prepare(*where)

            if self.spec.promote:
                strips = prepare(first, own)
                totals = self._promote(work, accumulators, scales, tmem, rows, first, self.passes(params))
                self._put(totals, *strips, rows, first, work, params, workspace)
            else:
                sums, width = self._accumulator(tmem, accumulators.wait(), turn[0]), self.out_tile.shape[1]
                shared = -(-self.overlap // width) * width or own
                for at in loop(0, own, width):
                    column = first + (select(turn[0] == 0, own - width - at, at) if self.overlap else at)
                    strips = prepare(column, width)
                    values = [list(self._read(sums, row, column, width, width)) for row in rows]
                    with when(at == shared - width):
                        accumulators.release()
                    self._put(values, *strips, rows, column, work, params, workspace)
                turn[0] ^= 1
            if self.can_reduce_in_cluster:
                with when(params.cluster_splits > 1):
                    address = self._partials_address()
                    self._add_cluster_splits(address, self.roles.epilogue, place, writer.output, params.cluster_splits)
        if self.overlap:
            accumulators.wait()
            accumulators.release()
        writer.finish()

    def _read(self, sums: Accumulator, row: Value, first: Value, count: int, step: int) -> Iterator[Value]:
        """A strip's sums in `count` columns of each half, read `step` columns at a time as they are asked for."""
        columns = (half * self.out_columns + at for half in range(self.halves) for at in range(0, count, step))
        return (x for at in columns for x in sums.read(self.fragment, row, first + at, step))

    def _promote(
        self,
        work: Work,
        accumulators: Consumer,
        scales: Consumer | None,
        tmem: Value,
        rows: list[Value],
        first: Value,
        passes: Passes | None,
    ) -> list[list[Value]]:
        """Adds each stage's sums, times their block scales, in true float32."""
        totals = [Registers(self.totals // len(rows), fill=0.0) for _ in rows]
        for step in loop(0, work.steps):
            factors = [[passes.weight(work.step(step))] * len(totals[0]) if passes else []] * len(rows)
            if scales and self.scales:
                stage = scales.wait()
                down, across = self.fragment.lane_origin(lane_index())
                origins = [(row + down + self.scales.shift(work.tile), first + across) for row in rows]
                factors = [list(self.scales.read(stage, self.fragment, origin, len(totals[0]))) for origin in origins]
                scales.release()
            sums = self._accumulator(tmem, accumulators.wait())
            for row, registers, factor in zip(rows, totals, factors, strict=True):
                parts = self._read(sums, row, first, self.warp_columns // self.halves, _READ_COLUMNS)
                for i, part in enumerate(parts):
                    registers[i] += part * factor[i] if factor else part
            accumulators.release()
        return [list(registers) for registers in totals]

    def _put(
        self,
        sums: Sequence[Sequence[Value]],
        strips: Strips,
        fused: Any,
        rows: list[Value],
        column: Value,
        work: Work,
        params: GemmParams,
        workspace: Value,
    ) -> None:
        """Finishes and stores some columns of each strip, or saves them to be added to the other splits'."""
        with when(~work.is_split):
            for strip, values in enumerate(sums):
                strips.store(strip, fused.finish(strip, values) if fused else values)
        if not self.can_split:
            return
        with when(work.is_split & (params.cluster_splits == 1)):
            slot = self.workspace_slot(workspace, params.schedule, work.item, self.cluster.rank())
            for row, values in zip(rows, sums, strict=True):
                self.partials.write("global", slot, row, values, column)
        if self.can_reduce_in_cluster:
            with when(params.cluster_splits > 1):
                for row, values in zip(rows, sums, strict=True):
                    self.partials.write("shared", self._partials_address(), row, values, column)

    def _partials_address(self) -> Value:
        """Each CTA of a cluster of splits has one item, so once its MMAs have finished its stages are free."""
        return shared_address(self.memory.operands.tile_offsets[0])


@dataclass(frozen=True)
class _FusedBlackwellGemm(FusedGemm, _BlackwellGemm):
    """The same warps, with the scheduler, loads and first pass of a grouped or gated product."""

    spec: FusedSpec
    config: Config

    def __post_init__(self) -> None:
        if self.config.pair and self.spec.gather:
            raise ValueError("A pair of CTAs cannot gather its rows. Pass pair=False.")
        if self.config.clc and self.ragged:
            raise ValueError("Only the GPU knows a grouped product's tiles, so it cannot use CLC. Pass clc=False.")
        if self.quantizes and self.roles.epilogue * MmaFragment().rows != self.config.tile[0]:
            raise ValueError("To write FP8, each epilogue warp takes 16 whole rows. Leave epilogue_warps unset.")
        super().__post_init__()
