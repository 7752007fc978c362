"""What the Hopper and Blackwell GEMMs share: their arguments and launch, the load warp and the split-K reduction.

Here A is (M, K) and B is (N, K), each with two batch modes after those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

from cutlass import Float32, Int32, Int64, const_expr, cute

from cutekit._kernels.arguments import Arguments, example_arguments
from cutekit._kernels.gemm.operands import Operands
from cutekit._kernels.gemm.parts import Passes
from cutekit._kernels.gemm.scales import SCALE_BLOCK, BlockScales, ScaleSources, Side
from cutekit._kernels.gemm.tmem_scales import FP4_PAIRS, TmemScales
from cutekit._kernels.quantize.formats import ATOM_ROWS
from cutekit.device.epilogue import (
    Batch,
    Epilogue,
    EpilogueArguments,
    Matrix,
    Output,
    SplitKPartials,
    Staging,
    Strides,
    Terms,
    TileWriter,
)
from cutekit.device.pipeline import Load, Producer
from cutekit.device.ptx import TYPE_BYTES, SharedMemory, Value, loop, minimum, select, when
from cutekit.device.scheduler import Schedule, TileOrigin, TileScheduler, Work
from cutekit.device.sync import (
    MAX_CLUSTER,
    WARP,
    Cluster,
    cluster_arrive,
    cluster_wait,
    map_to_cta,
    pdl_launch_dependents,
    pdl_wait,
    warp_index,
)
from cutekit.device.tiles import Fragment, SharedTile
from cutekit.device.tma import MapExtents, TmaTensor

_BATCH_MODES = 2
_REDUCING_WARPS = 4
_FEW_SPLITS, _PATCHES_OF_FEW = 8, 4  # With few splits, a warp takes several patches to keep as many loads in flight,
_WARPS_AT_ONCE = 2048  # unless the card has room for a warp to each.


@dataclass(frozen=True)
class OperandSpec:
    """A or B. `major` is 1 if K is contiguous, else 0. With `scale_rows`, that many rows share a scale per 128 of K.

    `block_scale` is the type of its scales if it is in MX or NVFP4.
    """

    dtype: str
    major: int = 1
    scale_rows: int | None = None
    block_scale: str | None = None


@dataclass(frozen=True)
class GemmSpec:
    """All that a kernel must know of a product before it is compiled. `promote` adds FP8 sums in true float32."""

    a: OperandSpec
    b: OperandSpec
    epilogue: Epilogue
    promote: bool = False


@dataclass(frozen=True)
class PartsSpec(GemmSpec):
    """A float32 product, whose operands are bfloat16 `parts`."""


@dataclass(frozen=True)
class GemmConfig:
    """The choices that both architectures have.

    `tile` is one CTA's part of the output, and `tile_k` the depth of a stage (128 bytes by default). `cluster` CTAs
    along M and N share their operands. `stages` defaults to all that fit. With `swap`, the kernel computes the
    transposed product, so that the tile's second extent runs along M and can fit it closely.

    The rest need no recompilation. The tiles that do not fill a last wave are split along K into `splits` parts,
    added up through a global `workspace` or within a `cluster`. The raster order walks bands of tiles that are `panel`
    clusters thick.
    """

    tile: tuple[int, int]
    tile_k: int | None = None
    cluster: tuple[int, int] = (1, 1)
    stages: int | None = None
    swap: bool = False
    splits: int = 1
    reduce_in: Literal["workspace", "cluster"] = "workspace"
    panel: int | None = None

    def __post_init__(self) -> None:
        pairs = {"tile": self.tile, "cluster": self.cluster}
        for name, pair in pairs.items():
            if not (isinstance(pair, tuple) and len(pair) == 2 and all(isinstance(x, int) and x > 0 for x in pair)):
                raise ValueError(f"{name} is {pair!r}. Pass a tuple of two positive integers, along M and N.")
        for name in ("tile_k", "stages", "splits", "panel"):
            count = getattr(self, name)
            if not (isinstance(count, int) and count > 0 or count is None and name != "splits"):
                raise ValueError(f"{name} is {count!r}. Pass a positive integer.")
        if self.cluster[0] * self.cluster[1] > MAX_CLUSTER:
            raise ValueError(f"A cluster of {self.cluster} is too large. Use at most {MAX_CLUSTER} CTAs.")
        if self.reduce_in not in ("workspace", "cluster"):
            raise ValueError(f'reduce_in is {self.reduce_in!r}. Pass "workspace" or "cluster".')

    def _kernel(self, spec: GemmSpec) -> "GemmKernel":
        raise NotImplementedError


class Prefetch(NamedTuple):
    """Under PDL, an operand's first `steps` are prefetched to L2, by `sharers` clusters: a power of two."""

    steps: Value
    sharers: Value


class GemmParams(NamedTuple):
    """The arguments that stay the same from call to call on tensors of one geometry."""

    rows: Value
    columns: Value
    a: MapExtents
    b: MapExtents
    out: MapExtents
    out_strides: Strides
    term_strides: Sequence[Strides]  # of each of the epilogue's `Terms`
    schedule: Schedule
    ctas: Value
    cluster_splits: Value  # CTAs that add their sums within a cluster, or 1
    prefetch: tuple[Prefetch, Prefetch]
    policies: tuple[Value, Value, Value]  # L2 eviction, for A, B and the output
    blocks: Sequence[MapExtents] = ()  # of A's and B's scales in MX or NVFP4


class Tensors(NamedTuple):
    """The descriptors of a launch. `out` is None unless TMA stores the output."""

    a: TmaTensor
    b: TmaTensor
    out: TmaTensor | None
    blocks: Sequence[TmaTensor] = ()

    def prefetch_operands(self) -> None:
        """Starts fetching the descriptors that the load warp uses."""
        for tensor in (self.a, self.b, *self.blocks):
            tensor.prefetch_descriptor()


@dataclass(frozen=True)
class GemmKernel:
    """A GEMM without its warp roles. A subclass adds `kernel`, and the properties that raise here."""

    spec: GemmSpec
    config: Any
    can_split: ClassVar[bool] = True

    def _check_promotion(self) -> None:
        kind, depth = ("float32", 64) if isinstance(self.spec, PartsSpec) else ("FP8", SCALE_BLOCK)
        if self.spec.promote and self.tile_k != depth:
            raise ValueError(f"{kind} sums are promoted every {depth} of K. Leave tile_k unset.")

    def passes(self, params: GemmParams) -> Passes | None:
        """In a float32 product, which parts each step multiplies."""
        return Passes.of(params.schedule.k_tiles) if isinstance(self.spec, PartsSpec) else None

    def _depth(self, step: Value, side: int, params: GemmParams) -> Value:
        """Where along K a step's tile of A or B begins."""
        passes = self.passes(params)
        return (passes.source(step, side) if passes else step) * self.tile_k

    @property
    def threads(self) -> int:
        """Threads in a CTA."""
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        """Shared memory in a CTA."""
        raise NotImplementedError

    @property
    def fragment(self) -> Fragment:
        """How the epilogue's warps hold their accumulators."""
        raise NotImplementedError

    @property
    def out_tile(self) -> SharedTile:
        """What a warp stores at a time."""
        raise NotImplementedError

    @property
    def may_spill(self) -> bool:
        """Whether the accumulators leave too few registers for this epilogue. Cost models pass over such a kernel."""
        raise NotImplementedError

    @property
    def ctas_per_sm(self) -> int:
        """How many CTAs must fit on one SM."""
        return 1

    @property
    def is_persistent(self) -> bool:
        """Whether the grid has only the clusters that run at once. Otherwise it has one for each work item."""
        return True

    @property
    def quantizes(self) -> bool:
        """Whether the output is FP8."""
        return TYPE_BYTES[self.spec.epilogue.dtype] == 1

    @property
    def can_reduce_in_cluster(self) -> bool:
        """Whether the kernel can run as a cluster of K splits."""
        return False

    @property
    def cluster(self) -> Cluster:
        """The CTAs that share operands."""
        return Cluster(self.config.cluster)

    @property
    def tile_k(self) -> int:
        """The depth of a stage."""
        return self.config.tile_k or 128 // TYPE_BYTES[self.spec.a.dtype]

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        """A's and B's plans. CTAs side by side along N share A's tile, and those along M share B's, or half of it."""
        cluster, (height, width) = self.cluster, self.config.tile
        return tuple(
            Load(SharedTile(x.dtype, (rows, self.tile_k), x.major).plan(_BATCH_MODES, cluster.sharers(axis)), axis)
            for x, rows, axis in zip((self.spec.a, self.spec.b), (height, width // cluster.group), (1, 0), strict=True)
        )

    @cached_property
    def tmem_scales(self) -> TmemScales | None:
        """How the scales of MX or NVFP4 reach the tensor cores, if there are any."""
        a = self.spec.a
        return TmemScales(a.block_scale, a.dtype == FP4_PAIRS, self.config.tile[1]) if a.block_scale else None

    @property
    def stage_loads(self) -> tuple[Load, ...]:
        """All that TMA brings to a pipeline stage."""
        return *self.loads, *(self.tmem_scales.loads if self.tmem_scales else ())

    @property
    def stage_bytes(self) -> int:
        """Bytes of those."""
        return sum(load.matrix.bytes if load.matrix else load.plan.bytes_per_tile for load in self.stage_loads)

    @cached_property
    def out_plan(self) -> Any:
        """The output's plan, if TMA stores it."""
        return self.out_tile.plan(_BATCH_MODES) if self.spec.epilogue.uses_tma else None

    @property
    def partials(self) -> SplitKPartials:
        """How a split tile's sums are kept."""
        return SplitKPartials(self.fragment, self.config.tile)

    @property
    def halves(self) -> int:
        """2 if a tile's columns are a gate's and then an up projection's, and else 1."""
        return 1

    @property
    def out_columns(self) -> int:
        """Columns of the output that one CTA's tile gives."""
        return self.config.tile[1] // self.halves

    @property
    def warp_columns(self) -> int:
        """Columns of the tile whose accumulators one warp holds."""
        return self.config.tile[1]

    @property
    def ragged(self) -> str | None:
        """In a grouped product, the mode that is cut into groups."""
        return None

    @property
    def gather_warps(self) -> int:
        """Warps that copy A's rows, if TMA does not."""
        return 0

    @property
    def scheduler_bytes(self) -> int:
        """The most shared memory that `allocate_scheduler` takes."""
        return 0

    @property
    def scales(self) -> BlockScales | None:
        """How block scales are loaded and applied, if there are any."""
        (a, b), rows, own = (self.spec.a.scale_rows, self.spec.b.scale_rows), self.config.tile[0], self.warp_columns
        if not (a and b):
            return None
        sides = Side.of(a, rows, rows), *[Side.of(b, self.out_columns, own // self.halves)] * self.halves
        return BlockScales(sides, own // self.halves)

    @property
    def scale_words(self) -> int:
        """32-bit words of block scales in each pipeline stage."""
        return self.scales.words if self.scales else 0

    def arguments(self) -> tuple[Any, ...]:
        """Examples of the run-time arguments. The numbers are alpha and beta."""
        extents, strides = MapExtents.example(self.loads[0].plan), Strides.example()
        count = Int32(0)
        params = GemmParams(
            count, count, extents, extents, extents, strides, (strides,) * len(Terms._fields), Schedule.example(),
            count, count, (Prefetch(count, count),) * 2, (Int64(0),) * 3,
            (MapExtents.example(self.tmem_scales.plan),) * 2 if self.tmem_scales else (),
        )  # fmt: skip
        return example_arguments(Operands, (Float32(0), Float32(0)), params)

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        at, (alpha, beta), params, workspace, stream = Arguments.of(Operands, arguments)
        tensors = Tensors(
            TmaTensor.bind(self.loads[0].plan, at.a, params.a),
            TmaTensor.bind(self.loads[1].plan, at.b, params.b),
            TmaTensor.bind(self.out_plan, at.out, params.out) if const_expr(self.out_plan is not None) else None,
            self._bind_blocks((at.blocks_a, at.blocks_b), params.blocks),
        )
        out, terms = Matrix(at.out, params.out_strides), Terms(*map(Matrix, at.terms, params.term_strides))
        args = EpilogueArguments(params.rows, params.columns, out, terms, alpha, beta)
        self._launch(tensors, args, params, workspace, stream)
        schedule = params.schedule
        if (schedule.whole < schedule.items) & (params.cluster_splits == 1):
            split_tiles = (schedule.items - schedule.whole) // schedule.splits.value
            patches = split_tiles * self.cluster.size * self.partials.patches
            per_warp = select((schedule.splits.value <= _FEW_SPLITS) & (patches > _WARPS_AT_ONCE), _PATCHES_OF_FEW, 1)
            per_cta = _REDUCING_WARPS * per_warp
            self.reduce_split_k(args, schedule, workspace, per_warp).launch(
                grid=(split_tiles, self.cluster.size, (self.partials.patches + per_cta - 1) // per_cta),
                block=(_REDUCING_WARPS * WARP, 1, 1),
                min_blocks_per_mp=4,  # At a higher occupancy, ptxas serialises the loads to save registers.
                preferred_smem_carveout=100,  # as for the kernels on either side, so that they can share an SM
                use_pdl=True,
                stream=stream,
            )

    def _bind_blocks(self, addresses: Sequence[Value], extents: Sequence[MapExtents]) -> tuple[TmaTensor, ...]:
        if self.tmem_scales is None:
            return ()
        return tuple(TmaTensor.bind(self.tmem_scales.plan, *pair) for pair in zip(addresses, extents, strict=True))

    def _launch(self, tensors: Any, args: EpilogueArguments, params: Any, workspace: Value, stream: Any) -> None:
        self.kernel(tensors, args, params, workspace).launch(  # type: ignore[attr-defined]
            grid=(params.ctas, 1, 1),
            block=(self.threads, 1, 1),
            cluster=(params.cluster_splits if self.can_reduce_in_cluster else self.cluster.size, 1, 1),
            smem=self.shared_bytes,
            min_blocks_per_mp=self.ctas_per_sm,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    def allocate_scheduler(self, memory: SharedMemory, epilogue_warps: int, other_warps: int = 0) -> Any:
        """What the scheduler keeps in shared memory, if anything. The subclass has `other_warps` that follow it."""
        return None

    def scheduler(self, params: GemmParams, shared: Any) -> Any:
        """What the warps iterate over. `shared` is what `allocate_scheduler` returned."""
        return TileScheduler(params.schedule, (self.config.tile[0], self.out_columns), self.cluster)

    def open_writer(
        self, tensors: Tensors, args: EpilogueArguments, staging: Staging | None, warp: Value
    ) -> tuple[TileWriter, Any]:
        """An epilogue warp's writer, and the `FirstPass` that its sums go through before that, if any."""
        return TileWriter.open(Output(self.spec.epilogue, args), self.fragment, staging, tensors.out, warp), None

    def scale_sources(self, tiles: Any, tensors: Tensors, args: EpilogueArguments) -> ScaleSources:
        """Where the block scales are."""
        return ScaleSources((args.terms.scale_a, args.terms.scale_b))  # type: ignore[arg-type]

    def gather_rows(self, tiles: Any, producer: Producer, tensors: Tensors, warp: Value) -> None:
        """One of the `gather_warps`."""
        raise NotImplementedError

    def load_tiles(self, tiles: TileScheduler, producer: Producer, tensors: Tensors, params: GemmParams) -> None:
        """The load warp."""
        for work in tiles:
            row, column, batch = tiles.place(work.tile)
            starts = row, column + self.cluster.half() * self.loads[1].plan.tile[0]
            with when(work.is_first):
                self._prefetch(tensors, starts, batch, work, params)
                pdl_wait()
            for index in loop(0, work.steps):
                k = work.step(index)
                with producer.fill() as stage:
                    for side, tensor in enumerate((tensors.a, tensors.b)):
                        at = starts[side], self._depth(k, side, params), *batch
                        stage.load(side, tensor, at, params.policies[side])
                    if self.tmem_scales:
                        self.tmem_scales.load(stage, tensors.blocks, row // ATOM_ROWS, column, k * self.tile_k, batch)
        producer.finish()

    def _prefetch(
        self, tensors: Tensors, starts: tuple[Value, Value], batch: Batch, work: Work, params: GemmParams
    ) -> None:
        """L2 is coherent, so this is safe even while the previous kernel is still writing these tiles."""
        for side, (tensor, (steps, sharers)) in enumerate(zip((tensors.a, tensors.b), params.prefetch, strict=True)):
            other = 1 - side
            turn = starts[other] // (self.config.tile[other] * self.cluster.shape[other]) & sharers - 1
            for index in loop(turn, minimum(work.steps, steps), sharers):
                at = starts[side], self._depth(work.step(index), side, params), *batch
                tensor.prefetch(at, self.cluster.part(other))

    def _add_cluster_splits(self, address: Value, warps: int, place: TileOrigin, output: Output, splits: Value) -> None:
        """Each CTA's first `warps` have written its partial sums at `address`. Each adds up a share of the tile."""
        cluster_arrive()
        cluster_wait()
        step = splits * warps
        for first in loop(warp_index() * splits + cute.arch.block_idx_in_cluster(), self.partials.patches, 4 * step):
            patches = [first + i * step for i in range(4)]
            self.partials.reduce(
                "shared::cluster", lambda rank: map_to_cta(address, rank), splits, patches, output, place, 8
            )
        cluster_arrive()
        cluster_wait()

    def workspace_slot(self, workspace: Value, schedule: Schedule, item: Value, rank: Value) -> Value:
        """Where the CTA of that rank saves its partial sums for an item."""
        return workspace + Int64((item - schedule.whole) * self.cluster.size + rank) * self.partials.bytes

    @cute.kernel
    def reduce_split_k(self, args: Any, schedule: Any, workspace: Int64, per_warp: Int32) -> None:
        """A kernel of its own, so that no CTA ever waits for one that may not be running."""
        pdl_launch_dependents()
        tile, rank, part = cute.arch.block_idx()
        item = schedule.whole + tile * schedule.splits.value
        place = TileScheduler(schedule, self.config.tile, self.cluster).place(schedule.whole + tile, rank)
        first, output = (part * _REDUCING_WARPS + warp_index()) * per_warp, Output(self.spec.epilogue, args)
        pdl_wait()
        self._add_workspace_splits(schedule, workspace, item, rank, first, per_warp, output, place)

    def _add_workspace_splits(
        self,
        schedule: Schedule,
        workspace: Value,
        item: Value,
        rank: Value,
        first: Value,
        patches: Value,
        output: Output,
        place: TileOrigin,
    ) -> None:
        for count in (1, _PATCHES_OF_FEW):
            with when(patches == count):
                self.partials.reduce(
                    "global",
                    lambda split: self.workspace_slot(workspace, schedule, item + split, rank),
                    schedule.splits.value,
                    [first + i for i in range(count)],
                    output,
                    place,
                )

    reduce_split_k.set_name_prefix("cutekit_gemm_add_splits", remove_cutlass_symbol=True, keep_mangled_name=False)
