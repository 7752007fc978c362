"""What decides an attention kernel's code, and the plans and shared memory that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from cutekit import layouts, tma
from cutekit.device.epilogue import Staging
from cutekit.device.mma import WGMMA_ROWS
from cutekit.device.pipeline import Load, Pipeline
from cutekit.device.ptx import ELEMENT_BYTES, SHARED_BYTES, SharedMemory
from cutekit.device.tiles import SharedTile

WARP_ROWS = 16
TRANSPOSING_WARPS = 2
WORK_WORDS = 16
_BARRIER_ROOM = 512


class Memory(NamedTuple):
    """`values` feeds the MMAs. If the kernel transposes V, it does so from `raw_values`; else that is None."""

    work: Pipeline
    queries: Pipeline
    keys: Pipeline
    values: Pipeline
    raw_values: Pipeline | None
    staging: Staging | None
    bytes: int


@dataclass(frozen=True)
class Config:
    """A tile is 64 rows for each of `warpgroups`, against `block` keys at a time.

    Its rows run through `pack` query heads of one KV head, and then through positions.
    """

    dtype: str
    head_size: int
    warpgroups: int = 2
    block: int = 128
    stages: int = 2
    overlap: bool = True  # A block's Q·K is issued with the last one's P·V, which takes registers for both.
    lead: int = 0  # Each lane first weighs this many scores, a multiple of 8: under P·V, or to need fewer registers.
    turns: bool = True  # Warpgroups issue their MMAs in a fixed rotation.
    query_registers: bool = False  # 16 bits only
    period: int = 1  # Blocks that FP8 MMAs sum by themselves: a power of two, and 1 without `overlap`.
    prepare: bool = False  # A kernel of its own transposes FP8 values beforehand.
    pack: int = 1
    split: bool = False  # The results are float32 ones for parts of the keys, which a second kernel combines.

    @property
    def is_fp8(self) -> bool:
        return ELEMENT_BYTES[self.dtype] == 1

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

    @cached_property
    def query_load(self) -> Load:
        tile = SharedTile(self.dtype, (self.rows, self.head_size))
        return Load(self._packed_plan(tile), matrix=tile)

    @cached_property
    def key_load(self) -> Load:
        """Over (position, size, KV head, batch), and a mode for packed sequences."""
        return Load(SharedTile(self.dtype, (self.block, self.head_size)).plan(batch_modes=3))

    @property
    def value_tile(self) -> SharedTile:
        """K's plan loads V too. P·V sums over keys, so it sees the same bytes as (size, position)."""
        return SharedTile(self.dtype, (self.head_size, self.block), major=0)

    @property
    def transposed_tile(self) -> SharedTile:
        """The only form in which FP8 MMAs can read a block of V."""
        return SharedTile(self.dtype, (self.head_size, self.block))

    @cached_property
    def prepared_plan(self) -> Any:
        """Over (size, position in a block, block)."""
        return self.transposed_tile.plan(batch_modes=1)

    @property
    def transposes(self) -> bool:
        """Whether the attention kernel itself transposes V."""
        return self.is_fp8 and not self.prepare

    @cached_property
    def out_plan(self) -> Any:
        staging = self.memory.staging
        return staging and self._packed_plan(staging.tile)

    def _packed_plan(self, tile: SharedTile) -> Any:
        """Over (head in its group, position, size, KV head, batch), so that TMA clips heads at their group's end."""
        (rows, columns), width = tile.shape, tile.span // tile.element_bytes
        shape = self.pack, rows // self.pack, (width, columns // width)
        plain = layouts.Layout(shape, (width, width * self.pack, (1, width * rows)))
        smem = layouts.SwizzledLayout(tile.layout.swizzle, plain, 0, "bytes", 8 * tile.element_bytes)
        gmem = tma.DynamicLayout(shape=(None,) * 5, stride=(None, None, 1, None, None))
        return tma.plan(gmem, smem, (*shape[:2], columns), dtype=tile.dtype)

    @cached_property
    def memory(self) -> Memory:
        memory, math = SharedMemory(), self.math_warps
        queries = Pipeline.allocate(memory, 1, [self.query_load], math)
        keys = Pipeline.allocate(memory, self.stages, [self.key_load], math)
        value_load = Load(self.prepared_plan) if self.prepare else Load(self.key_load.plan, matrix=self.value_tile)
        if self.transposes:
            raw_values = Pipeline.allocate(memory, self.stages, [value_load], TRANSPOSING_WARPS)
            values = Pipeline.for_writers(memory, 2, [self.transposed_tile], TRANSPOSING_WARPS, math)
        else:
            raw_values, values = None, Pipeline.allocate(memory, self.stages, [value_load], math)
        work = Pipeline.for_writers(memory, 2, [], 1, math + 1 + TRANSPOSING_WARPS * self.transposes, WORK_WORDS)
        staging = None
        if not self.split:
            tiles = [SharedTile(self.out_dtype, (WARP_ROWS, width)) for width in (256, 128, 64, 32)]
            room = SHARED_BYTES - memory.bytes - _BARRIER_ROOM
            tile = next((x for x in tiles if x.shape[1] <= self.head_size and math * x.bytes <= room), tiles[-1])
            staging = Staging.allocate(memory, tile, math, buffers=1)
        return Memory(work, queries, keys, values, raw_values, staging, memory.bytes)
