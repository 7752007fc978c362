"""What decides a forward kernel's code, and the plans and shared memory that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from cutekit import layouts, tma
from cutekit.device.epilogue import Staging
from cutekit.device.pipeline import Load, Pipeline
from cutekit.device.ptx import ELEMENT_BYTES, SHARED_BYTES, SharedMemory, Value
from cutekit.device.tiles import SharedTile

FP8 = "float8_e4m3fn"
WARP_ROWS = 16  # of a wgmma
CONVERTED_STAGES = 2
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


@dataclass(frozen=True, eq=False)
class Memory:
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

    @property
    def pipelines(self) -> list[Pipeline]:
        return list(filter(None, (self.work, self.queries, self.keys, self.values, self.raw_keys, self.raw_values)))


@dataclass(frozen=True)
class Config:
    """A tile has rows for each of `warpgroups`, against `block` keys at a time. TMA pads smaller heads with zeros.

    Its rows run through `pack` query heads of one GQA group, and then through positions. Each architecture has a
    subclass. The warps that take the softmax come first in a CTA, and each has `warp_rows` rows.
    """

    dtype: str
    head_size: int
    value_size: int
    warpgroups: int = 2
    block: int = 128
    stages: int = 2
    widens: bool = False  # K and V are FP8, and warps convert them to the 16-bit `dtype`.
    pack: int = 1
    page_rows: int = 0  # If K and V are paged, the rows of one TMA box, which divide a page and a block.
    window: bool = False  # The mask has a left edge.
    softcap: bool = False

    warp_rows: ClassVar[int]
    pretranspose = False  # whether a kernel of its own transposes FP8 values beforehand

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
        return self.softmax_warps * self.warp_rows

    @property
    def positions(self) -> int:
        """Query positions in a tile."""
        return self.rows // self.pack

    @property
    def softmax_warps(self) -> int:
        return 4 * self.warpgroups

    @property
    def transposes(self) -> bool:
        """Whether the attention kernel itself transposes V."""
        return False

    @property
    def converting_warps(self) -> int:
        """Those that widen or transpose FP8."""
        raise NotImplementedError

    @property
    def memory(self) -> Memory:
        raise NotImplementedError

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

    @property
    def wide_tiles(self) -> tuple[SharedTile, SharedTile]:
        """A block of K and one of V after they are widened, as the MMAs see them."""
        keys, values = (SharedTile(self.dtype, (self.block, x)) for x in (self.head_size, self.value_size))
        return keys, values.T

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


def allocate_staging(memory: SharedMemory, dtype: str, columns: int, warps: int, rows: int = WARP_ROWS) -> Staging:
    """Each warp's buffer for storing its rows, as wide as the room that is left allows."""
    tiles = [SharedTile(dtype, (rows, width)) for width in (columns, 128, 64, 32) if columns % width == 0]
    room = (SHARED_BYTES - memory.bytes) // _ALIGNMENT * _ALIGNMENT
    tile = next((x for x in tiles if warps * x.bytes <= room), tiles[-1])
    return Staging.allocate(memory, tile, warps, buffers=1)


def _swizzled(tile: SharedTile, plain: Any) -> Any:
    return layouts.SwizzledLayout(tile.layout.swizzle, plain, 0, "bytes", 8 * tile.element_bytes)
