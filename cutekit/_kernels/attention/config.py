"""What decides a forward kernel's code, and the plans and shared memory that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from cutekit import layouts, tma
from cutekit._kernels.attention.work import allocate_queue
from cutekit.device.epilogue import Staging
from cutekit.device.mma import WGMMA_ROWS
from cutekit.device.pipeline import Load, Pipeline
from cutekit.device.ptx import ELEMENT_BYTES, SHARED_BYTES, SharedMemory, Value
from cutekit.device.tiles import SharedTile

FP8 = "float8_e4m3fn"
WARP_ROWS = 16
_CONVERTED_STAGES = 2
_ALIGNMENT = 1024  # the most that a tile needs


class Item(NamedTuple):
    """What the scheduler tells the other warps of a tile. Key blocks run backwards, so the diagonal comes first."""

    blocks: Value
    masked_blocks: Value  # See `Mask.masked_blocks`.
    clear_blocks: Value
    scale: Value  # from a score, or its tanh, to a power of two

    rows: Value  # These four are the `Mask`, seen from the tile's first query and its first block's first key.
    columns: Value
    low: Value
    high: Value

    head: Value  # in its GQA group
    kv_head: Value
    query: Value
    query_end: Value

    batch: Value
    key: Value  # of the first block
    key_end: Value
    value_block: Value  # the first one, if V is transposed beforehand

    out_scale: Value
    prescale: Value  # of a score: inside softcap's tanh, or else so that `scale` is positive and not tiny
    slot: Value  # for a part's results, or -1 if the tile's keys are not split
    parts: Value  # how many slots to combine from this one on, or 0 if it is not the tile's first


class Memory(NamedTuple):
    """`keys` and `values` feed the MMAs. If warps convert either, they read its `raw_` ring; else that is None."""

    work: Pipeline
    queries: Pipeline
    keys: Pipeline
    values: Pipeline
    raw_keys: Pipeline | None
    raw_values: Pipeline | None
    row_max_offset: int
    staging: Staging
    bytes: int


@dataclass(frozen=True)
class Config:
    """A tile is 64 rows for each of `warpgroups`, against `block` keys at a time. TMA pads smaller heads with zeros.

    Its rows run through `pack` query heads of one GQA group, and then through positions.
    """

    dtype: str
    head_size: int
    value_size: int
    warpgroups: int = 2
    block: int = 128
    stages: int = 2
    overlap: bool = True  # A block's Q·K is issued with the last one's P·V, which takes registers for both.
    early: int = 0  # These columns, a multiple of 16, are exponentiated first: under P·V, or to save registers.
    pingpong: bool = True  # Warpgroups issue their MMAs in a fixed rotation.
    query_registers: bool = False  # 16 bits only
    promote_every: int = 1  # Blocks that FP8 MMAs sum by themselves: a power of two, and 1 without `overlap`.
    pretranspose: bool = False  # A kernel of its own transposes FP8 values beforehand.
    widens: bool = False  # K and V are FP8, and warps convert them to the 16-bit `dtype`.
    pack: int = 1
    page_rows: int = 0  # If K and V are paged, the rows of one TMA box, which divide a page and a block.
    window: bool = False  # The mask has a left edge.
    softcap: bool = False

    @property
    def is_fp8(self) -> bool:
        return ELEMENT_BYTES[self.dtype] == 1

    @property
    def cache_dtype(self) -> str:
        return FP8 if self.widens else self.dtype

    @property
    def out_dtype(self) -> str:
        return "bfloat16" if self.is_fp8 else self.dtype

    @property
    def rows(self) -> int:
        return self.warpgroups * WGMMA_ROWS

    @property
    def positions(self) -> int:
        """Query positions in a tile."""
        return self.rows // self.pack

    @property
    def math_warps(self) -> int:
        return self.rows // WARP_ROWS

    @property
    def transposes(self) -> bool:
        """Whether the attention kernel itself transposes V."""
        return self.is_fp8 and not self.pretranspose

    @property
    def converting_warps(self) -> int:
        """Decoding from an FP8 cache is bound by the conversion, and has the registers for more warps."""
        return (
            4
            if self.widens and self.warpgroups == 1 and self.value_size < 256
            else 2 * (self.widens or self.transposes)
        )

    @property
    def can_split(self) -> bool:
        """Beside three math warpgroups, the scheduler has too few registers to plan splits."""
        return self.warpgroups < 3

    @property
    def key_step(self) -> int:
        """A tile's keys start at a multiple of this."""
        return self.block if self.pretranspose else self.page_rows or 1

    @cached_property
    def query_load(self) -> Load:
        tile = SharedTile(self.dtype, (self.rows, self.head_size))
        return Load(self._packed_plan(tile), matrix=tile)

    @cached_property
    def key_load(self) -> Load:
        """Over the modes of `Geometry.by_head`."""
        return Load(SharedTile(self.cache_dtype, (self.block, self.head_size)).plan(batch_modes=3))

    @cached_property
    def value_load(self) -> Load:
        """P·V sums over keys, so it sees the bytes of a block as (size, position)."""
        tile = SharedTile(self.cache_dtype, (self.block, self.value_size))
        return Load(
            self.key_load.plan if self.value_size == self.head_size else tile.plan(batch_modes=3), matrix=tile.T
        )

    @cached_property
    def cache_plans(self) -> tuple[Any, Any]:
        """The plans of K's and V's descriptors. If they are paged, each moves `page_rows` rows of one slab."""
        plans = self.key_load.plan, self.value_load.plan
        return (self._page_plan(plans[0]), self._page_plan(plans[1])) if self.page_rows else plans

    @property
    def transposed_tile(self) -> SharedTile:
        """The only form in which FP8 MMAs can read a block of V."""
        return SharedTile(self.dtype, (self.value_size, self.block))

    @cached_property
    def transposed_plan(self) -> Any:
        """Over (size, position in a block, block)."""
        return self.transposed_tile.plan(batch_modes=1)

    @cached_property
    def out_plan(self) -> Any:
        return self._packed_plan(self.memory.staging.tile)

    def _page_plan(self, block_plan: Any) -> Any:
        tile = SharedTile.of(block_plan)
        shape = self.page_rows, tile.span // tile.element_bytes
        gmem = tma.DynamicLayout(shape=(None,) * 5, stride=(None, 1, None, None, None))
        return tma.plan(gmem, _swizzled(tile, layouts.Layout(shape, (shape[1], 1))), shape, dtype=tile.dtype)

    def _packed_plan(self, tile: SharedTile) -> Any:
        """Over the modes of `Geometry.by_group`, so that TMA clips heads at their group's end."""
        (rows, columns), width = tile.shape, tile.span // tile.element_bytes
        shape = self.pack, rows // self.pack, (width, columns // width)
        smem = _swizzled(tile, layouts.Layout(shape, (width, width * self.pack, (1, width * rows))))
        gmem = tma.DynamicLayout(shape=(None,) * 5, stride=(None, None, 1, None, None))
        return tma.plan(gmem, smem, (*shape[:2], columns), dtype=tile.dtype)

    @cached_property
    def memory(self) -> Memory:
        memory, math, converters = SharedMemory(), self.math_warps, self.converting_warps

        def ring(load: Load, converted: SharedTile | None, warps: int) -> tuple[Pipeline, Pipeline | None]:
            loaded = Pipeline.allocate(memory, self.stages, [load], warps if converted else math)
            if converted is None:
                return loaded, None
            return Pipeline.for_writers(memory, _CONVERTED_STAGES, [converted], warps, math), loaded

        queries = Pipeline.allocate(memory, 1, [self.query_load], math)
        wide_keys, wide_values = (SharedTile(self.dtype, (self.block, x)) for x in (self.head_size, self.value_size))
        keys, raw_keys = ring(self.key_load, wide_keys if self.widens else None, converters // 2)
        if self.widens:
            values, raw_values = ring(self.value_load, wide_values.T, converters // 2)
        elif self.transposes:
            values, raw_values = ring(self.value_load, self.transposed_tile, converters)
        else:
            values, raw_values = ring(Load(self.transposed_plan) if self.pretranspose else self.value_load, None, 0)
        work = allocate_queue(memory, Item, math + 1 + converters)
        row_max = memory.allocate(4 * self.rows)
        staging = allocate_staging(memory, self.out_dtype, self.value_size, math)
        return Memory(work, queries, keys, values, raw_keys, raw_values, row_max, staging, memory.bytes)


def allocate_staging(memory: SharedMemory, dtype: str, columns: int, warps: int) -> Staging:
    """Each warp's buffer for storing its rows, as wide as the room that is left allows."""
    tiles = [SharedTile(dtype, (WARP_ROWS, width)) for width in (columns, 128, 64, 32) if columns % width == 0]
    room = (SHARED_BYTES - memory.bytes) // _ALIGNMENT * _ALIGNMENT
    tile = next((x for x in tiles if warps * x.bytes <= room), tiles[-1])
    return Staging.allocate(memory, tile, warps, buffers=1)


def _swizzled(tile: SharedTile, plain: Any) -> Any:
    return layouts.SwizzledLayout(tile.layout.swizzle, plain, 0, "bytes", 8 * tile.element_bytes)
