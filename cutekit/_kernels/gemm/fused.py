"""What turns either architecture's GEMM into a grouped, gathering, gated or quantising one.

The warp roles stay the same. This supplies another scheduler, loads in pieces, and a first pass for the epilogue.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from cutlass import Float32, Int32, Int64, const_expr, cute

from cutekit._kernels.arguments import Arguments, example_arguments
from cutekit._kernels.gemm.base import GemmKernel, GemmParams, GemmSpec
from cutekit._kernels.gemm.fusion import FirstPass, Fusion, FusionArguments
from cutekit._kernels.gemm.gather import GATHER_WARPS, Gather, GatherArguments, GatheredOutput
from cutekit._kernels.gemm.groups import RING_BYTES, Groups, GroupSchedule, Ragged
from cutekit._kernels.gemm.operands import FusedOperands
from cutekit._kernels.gemm.scales import SCALE_BLOCK, BlockScales, ScaleSources
from cutekit._kernels.gemm.windows import WindowedTensor, windowed
from cutekit._kernels.quantize.formats import ATOM_ROWS
from cutekit.device.epilogue import EpilogueArguments, Matrix, Output, Staging, Strides, Terms, TileWriter
from cutekit.device.mma import WGMMA_ROWS
from cutekit.device.pipeline import BULK_WORDS, Load, Producer
from cutekit.device.ptx import ELEMENT_BYTES, TYPE_BYTES, SharedMemory, Value, loop, maximum, minimum, store_words, when
from cutekit.device.scheduler import TileOrigin, Work
from cutekit.device.sync import pdl_launch_dependents, pdl_wait
from cutekit.device.tiles import SharedTile
from cutekit.device.tma import MapExtents, TmaTensor

_LINE = 128  # bytes along K in one slab of a K-major tile
_SHORT_BOX = 16  # rows of A in one load, where a tile is a single block of rows


@dataclass(frozen=True)
class FusedSpec(GemmSpec):
    """In a gated product, `epilogue.activation` is the gate's."""

    ragged: Ragged | None = None
    gather: Gather | None = None
    fusion: Fusion | None = None


class FusedParams(NamedTuple):
    """The GEMM's params, the strides of the further operands, and the geometry of a gathered A."""

    gemm: Any
    row_weights: Strides
    out_scale: Strides
    gather: Strides
    pitch: Value
    source_rows: Value
    row_bytes: Value


class FusedTensors(NamedTuple):
    """The descriptors of a launch, and the other arguments that a plain GEMM does not have."""

    a: TmaTensor | None
    b: TmaTensor
    out: TmaTensor | None
    b_up: TmaTensor | None
    fusion: FusionArguments
    gather: GatherArguments
    offsets: Value
    counter: Value
    written: Matrix
    blocks: Sequence[TmaTensor]

    def prefetch_operands(self) -> None:
        """Starts fetching the descriptors that the load warp uses."""
        for tensor in filter(None, (self.a, self.b, self.b_up, *self.blocks)):
            tensor.prefetch_descriptor()


@dataclass(frozen=True)
class FusedGemm(GemmKernel):
    """Comes before an architecture's kernel among a class's bases. Any workspace is the scheduler's counter."""

    spec: FusedSpec
    can_split: ClassVar[bool] = False

    def __post_init__(self) -> None:
        columns, step = self.config.tile[1], self.halves * (SCALE_BLOCK if self.quantizes else 16)
        if columns % step:
            raise ValueError(f"This product cannot use a tile {columns} wide. Use a multiple of {step} columns.")
        if self.spec.gather and (self.config.cluster[1] > 1 or self.tile_k * TYPE_BYTES[self.spec.a.dtype] % _LINE):
            raise ValueError(
                "Each CTA gathers its own rows, 128 bytes at a time. Use a cluster of (n, 1), and no tile_k."
            )
        super().__post_init__()  # type: ignore[misc]

    @property
    def halves(self) -> int:
        return 2 if self.spec.fusion and self.spec.fusion.gated else 1

    @property
    def ragged(self) -> Ragged | None:
        return self.spec.ragged

    @property
    def gather_warps(self) -> int:
        return GATHER_WARPS if self.spec.gather else 0

    @property
    def scheduler_bytes(self) -> int:
        return RING_BYTES if self.ragged else super().scheduler_bytes

    @property
    def tile_k(self) -> int:
        """Promoted sums are 128 deep in any type."""
        return self.config.tile_k or (SCALE_BLOCK if self.spec.promote else super().tile_k)

    @property
    def scales(self) -> BlockScales | None:
        """Gathered scales, and those that only some groups along K may read, are loaded one by one."""
        scales = super().scales
        if scales is None or self.ragged is None:
            return scales
        if self.spec.gather or self.ragged == "k":
            return replace(scales, in_bulk=False)
        return replace(scales, sides=(scales.sides[0]._replace(slack=BULK_WORDS), *scales.sides[1:]))

    @property
    def windows(self) -> tuple[bool, bool, bool]:
        """Which of A, B and the output run along the ragged mode."""
        return self.ragged is not None, self.ragged == "k", self.ragged == "m"

    @property
    def box_rows(self) -> int:
        """Rows of A in one load. Those wholly past the last row are skipped, but a pair's CTAs must load alike."""
        rows = self.config.tile[0]
        if self.spec.a.major == 0 or self.ragged == "k" or self.cluster.paired:
            return rows
        return max(_SHORT_BOX, 8 * self.cluster.shape[1]) if rows == WGMMA_ROWS else WGMMA_ROWS if self.ragged else rows

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        """A K-major tile that is loaded in runs of rows is also loaded slab by slab."""
        tile = self.config.tile[0], self.config.tile[1] // self.cluster.group
        sides = (self.spec.a, self.spec.b), tile, (self.box_rows, min(tile[1], self.out_columns)), self.windows, (1, 0)
        loads = []
        for x, rows, box, has_window, axis in zip(*sides, strict=False):
            matrix = SharedTile(x.dtype, (rows, self.tile_k), x.major)
            depth = matrix.span // matrix.element_bytes if box < rows and x.major == 1 else self.tile_k
            piece = SharedTile(x.dtype, (box, depth), x.major)
            if piece.span != matrix.span:
                raise ValueError(f"An N-major b cannot fill half of a tile {rows} wide. Use 128 or 256 columns.")
            loads.append(Load(piece.plan(2 + has_window, self.cluster.sharers(axis)), axis, matrix))
        return tuple(loads)

    @cached_property
    def out_plan(self) -> Any:
        return self.out_tile.plan(2 + self.windows[2]) if self.spec.epilogue.uses_tma else None

    def arguments(self) -> tuple[Any, ...]:
        """Examples of the run-time arguments. The numbers are alpha and beta."""
        params, strides, count = super().arguments()[-2], Strides.example(), Int32(0)
        a, b, out = (MapExtents.example(plan or self.loads[0].plan) for plan in self.plans)
        params = params._replace(
            a=a, b=b, out=out, schedule=GroupSchedule.example() if self.ragged else params.schedule
        )
        fused = FusedParams(params, strides, strides, strides, count, count, count)
        return example_arguments(FusedOperands, (Float32(0), Float32(0)), fused)

    @property
    def plans(self) -> tuple[Any, Any, Any]:
        """Of A, B and the output."""
        return self.loads[0].plan, self.loads[1].plan, self.out_plan

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        at, (alpha, beta), params, workspace, stream = Arguments.of(FusedOperands, arguments)
        tensors = self._bind(at, params, workspace)
        terms = Terms(*map(self._matrix, at.terms, params.gemm.term_strides))
        args = EpilogueArguments(params.gemm.rows, params.gemm.columns, tensors.written, terms, alpha, beta)
        if const_expr(self.ragged is not None):  # noqa: SIM102  # The first is decided while tracing.
            if workspace != 0:
                self.reset_counter(workspace).launch(
                    grid=(1, 1, 1), block=(1, 1, 1), preferred_smem_carveout=100, use_pdl=True, stream=stream
                )
        self._launch(tensors, args, params.gemm, workspace, stream)

    @cute.kernel
    def reset_counter(self, counter: Int64) -> None:
        """The workspace comes with any contents."""
        pdl_launch_dependents()
        pdl_wait()
        store_words("global", counter, [Int32(0)])

    reset_counter.set_name_prefix("cutekit_gemm_reset_counter", remove_cutlass_symbol=True, keep_mangled_name=False)

    def _matrix(self, address: Value, strides: Strides) -> Matrix:
        return windowed(Matrix(address, strides)) if self.ragged == "m" else Matrix(address, strides)

    def _bind(self, at: FusedOperands, params: FusedParams, counter: Value) -> FusedTensors:
        gemm, fusion = params.gemm, self.spec.fusion or Fusion()

        def bind(side: int, address: Value) -> Any:
            plan, has_window, extents = self.plans[side], self.windows[side], (gemm.a, gemm.b, gemm.out)[side]
            return plan and (WindowedTensor if has_window else TmaTensor).bind(
                plan, address, extents, sparse=has_window
            )

        pre = (at.pre, at.pre_up)[: self.halves * fusion.keeps_pre]
        fused = FusionArguments(
            Terms(*map(self._matrix, at.up_terms, gemm.term_strides)),
            self._matrix(at.row_weights, params.row_weights),
            self._matrix(at.out_scale, params.out_scale),
            tuple(self._matrix(address, gemm.out_strides).address for address in pre),
            tuple(bind(2, address) for address in pre if self.out_plan),
        )
        index = self._matrix(at.gather, params.gather)
        gather = GatherArguments(index, at.a, params.pitch, params.source_rows, params.row_bytes)
        a, up = None if self.spec.gather else bind(0, at.a), bind(1, at.b_up) if fusion.gated else None
        written = self._matrix(at.out, gemm.out_strides)
        sources = (at.blocks_a, at.blocks_b, at.blocks_b_up)[: 1 + self.halves]
        blocks = self._bind_blocks(sources, (*gemm.blocks, *gemm.blocks[1:])[: len(sources)])
        return FusedTensors(a, bind(1, at.b), bind(2, at.out), up, fused, gather, at.offsets, counter, written, blocks)

    def allocate_scheduler(self, memory: SharedMemory, epilogue_warps: int, other_warps: int = 0) -> Any:
        if self.ragged is None:
            return super().allocate_scheduler(memory, epilogue_warps, other_warps)
        tile, has_scales = (self.config.tile[0], self.out_columns, self.tile_k), self.scales is not None
        followers = epilogue_warps + other_warps + has_scales + self.gather_warps
        return Groups.allocate(memory, self.ragged, tile, self.cluster, has_scales, followers, bool(self.tmem_scales))

    def scheduler(self, params: Any, shared: Any) -> Any:
        return shared.follow(params.schedule) if self.ragged else super().scheduler(params, shared)

    def open_writer(
        self, tensors: Any, args: EpilogueArguments, staging: Staging | None, warp: Value
    ) -> tuple[TileWriter, FirstPass | None]:
        epilogue, gather = self.spec.epilogue, self.spec.gather
        output = GatheredOutput(epilogue, args, gather, tensors.gather) if gather else Output(epilogue, args)
        writer = TileWriter.open(output, self.fragment, staging, tensors.out, warp)
        if self.spec.fusion is None:
            return writer, None
        first_pass = FirstPass(self.spec.fusion, tensors.fusion, writer)
        return first_pass.second_pass, first_pass

    def scale_sources(self, tiles: Any, tensors: Any, args: EpilogueArguments) -> ScaleSources:
        matrices: Any = (args.terms.scale_a, args.terms.scale_b, tensors.fusion.up_terms.scale_b)[: 1 + self.halves]
        gathered = functools.partial(self.spec.gather.source, tensors.gather) if self.spec.gather else None
        has_scales = (lambda work: work.start < work.end) if self.ragged == "k" else None
        return ScaleSources(matrices, gathered, has_scales, tiles.schedule.limit if self.ragged else None)

    def gather_rows(self, tiles: Any, producer: Producer, tensors: Any, warp: Value) -> None:
        assert self.spec.gather is not None
        self.spec.gather.load(tiles, producer, tensors.gather, warp, self.box_rows)

    def load_tiles(self, tiles: Any, producer: Producer, tensors: Any, params: GemmParams) -> None:
        """The load warp. In a grouped product it also runs the scheduler, and at the end clears the unused rows."""
        if self.ragged:
            tiles = tiles.groups.lead(params.schedule, tensors.offsets, tensors.counter)
        slabs = [self.tile_k // load.plan.tile[1] for load in self.loads]
        for work in tiles:
            place = tiles.place(work.tile)
            if not self.ragged:
                with when(work.is_first):
                    self._prefetch_b(tensors, place, work, params)
                    pdl_wait()
            boxes = self._boxes(place, params)
            pieces = boxes * slabs[0], max(1, self.halves // self.cluster.group) * slabs[1]
            for k, batch in tiles.steps(work, place, self.tile_k):
                with producer.fill((*pieces, *[1] * len(self.stage_loads[2:]))) as stage:
                    for tensor, column, row, along in self._pieces_of_b(tensors, place):
                        stage.load(1, tensor, (column, k + along, *batch), params.policies[1], (row, along))
                    for box, row in enumerate(range(0, self.config.tile[0] * (not self.spec.gather), self.box_rows)):
                        with when(box < boxes):
                            for along in range(0, self.tile_k, self.tile_k // slabs[0]):
                                origin = place.row + row, k + along, *batch
                                stage.load(0, tensors.a, origin, params.policies[0], (row, along))
                    if self.tmem_scales:
                        atom, own = (work.atom, (0, batch[1])) if self.ragged else (place.row // ATOM_ROWS, batch)
                        self.tmem_scales.load(stage, tensors.blocks, atom, place.column, k, own)
        if self.ragged == "m":
            tiles.clear(list(self._outputs(tensors, params)))
        producer.finish()

    def _boxes(self, place: TileOrigin, params: GemmParams) -> Value:
        """How many runs of rows TMA loads of this tile's A."""
        most, box = self.config.tile[0] // self.box_rows, self.box_rows
        if self.spec.gather or most == 1:
            return int(not self.spec.gather)
        return minimum(maximum(params.rows - place.row + box - 1, 0) // box, most)

    def _pieces_of_b(self, tensors: FusedTensors, place: TileOrigin) -> Iterator[tuple[Any, Value, int, int]]:
        """The tensor of each and its first row, and the row and column of the stage's tile at which it begins.

        In a pair, each CTA has half of the tile's columns, which in a gated product are the gate's or the up's.
        """
        (rows, depth), is_paired = self.loads[1].plan.tile, self.cluster.paired
        column = place.column + self.cluster.half() * rows if is_paired and self.halves == 1 else place.column
        for half, tensor in enumerate((tensors.b, tensors.b_up)[: self.halves]):
            with when(self.cluster.half() == half) if is_paired and self.halves == 2 else contextlib.nullcontext():
                for along in range(0, self.tile_k, depth):
                    yield tensor, column, 0 if is_paired else half * self.out_columns, along

    def _prefetch_b(self, tensors: FusedTensors, place: TileOrigin, work: Work, params: GemmParams) -> None:
        steps, sharers = params.prefetch[1]
        turn = place.row // (self.config.tile[0] * self.cluster.shape[0]) & sharers - 1
        for index in loop(turn, minimum(work.steps, steps), sharers):
            for tensor, column, _, along in self._pieces_of_b(tensors, place):
                tensor.prefetch((column, index * self.tile_k + along, *place.batch), self.cluster.part(0))

    def _outputs(self, tensors: FusedTensors, params: GemmParams) -> Iterator[tuple[Matrix, Value, int, int]]:
        """Each that the kernel writes, as `GroupScheduler.clear` takes them."""
        size = ELEMENT_BYTES[self.spec.epilogue.dtype]
        run = 16 // size if self.spec.epilogue.store == "tma" else 1
        for address in (tensors.written.address, *tensors.fusion.pre):
            yield Matrix(address, tensors.written.strides), params.columns, run, size
        if self.quantizes:
            yield tensors.fusion.out_scale, (params.columns + SCALE_BLOCK - 1) // SCALE_BLOCK, 1, 4
