"""What decides the code of a Hopper kernel, and the shared memory that follows from it."""

from dataclasses import dataclass
from functools import cached_property

from cutekit._kernels.attention.config import CONVERTED_STAGES, WARP_ROWS, Config, Item, Memory, allocate_staging
from cutekit._kernels.attention.work import allocate_queue
from cutekit.device.pipeline import Load, Pipeline
from cutekit.device.ptx import SharedMemory
from cutekit.device.tiles import SharedTile


@dataclass(frozen=True)
class HopperConfig(Config):
    """Each warpgroup has 64 rows, for which it does all the math."""

    overlap: bool = True  # A block's Q·K is issued with the last one's P·V, which takes registers for both.
    early: int = 0  # These columns, a multiple of 16, are exponentiated first: under P·V, or to save registers.
    pingpong: bool = True  # Warpgroups issue their MMAs in a fixed rotation.
    query_registers: bool = False  # 16 bits only
    promote_every: int = 1  # Blocks that FP8 MMAs sum by themselves: a power of two, and 1 without `overlap`.
    pretranspose: bool = False

    warp_rows = WARP_ROWS

    @property
    def transposes(self) -> bool:
        """FP8 wgmma can read V only once it is transposed."""
        return self.is_fp8 and not self.pretranspose

    @property
    def converting_warps(self) -> int:
        """Decoding from an FP8 cache is bound by the conversion, and has the registers for more warps."""
        return (
            4
            if self.widens and self.warpgroups == 1 and self.value_size < 256
            else 2 * (self.widens or self.transposes)
        )

    @cached_property
    def memory(self) -> Memory:
        memory, math, converters = SharedMemory(), self.softmax_warps, self.converting_warps

        def ring(load: Load, converted: SharedTile | None, warps: int) -> tuple[Pipeline, Pipeline | None]:
            loaded = Pipeline.allocate(memory, self.stages, [load], warps if converted else math)
            if converted is None:
                return loaded, None
            return Pipeline.for_writers(memory, CONVERTED_STAGES, [converted], warps, math), loaded

        queries = Pipeline.allocate(memory, 1, [self.query_load], math)
        wide_keys, wide_values = self.wide_tiles
        keys, raw_keys = ring(self.key_load, wide_keys if self.widens else None, converters // 2)
        if self.widens:
            values, raw_values = ring(self.value_load, wide_values, converters // 2)
        elif self.transposes:
            values, raw_values = ring(self.value_load, self.transposed_tile, converters)
        else:
            values, raw_values = ring(Load(self.transposed_plan) if self.pretranspose else self.value_load, None, 0)
        work = allocate_queue(memory, Item, math + 1 + converters)
        row_max = memory.allocate(4 * self.rows)
        staging = allocate_staging(memory, self.out_dtype, self.value_size, math)
        return Memory(work, queries, keys, values, raw_keys, raw_values, row_max, staging, memory.bytes)
