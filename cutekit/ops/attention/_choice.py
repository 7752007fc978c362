"""Chooses attention's tile, and how many parts to split the keys in, from an estimate of the time."""

import dataclasses
import math
from typing import NamedTuple

from cutekit._kernels.attention.config import Config
from cutekit.ops._tensors import dtype_name
from cutekit.ops.attention._checks import Problem

_FP8 = "float8_e4m3fn"
_FULL_OF_REGISTERS = Config(_FP8, 128, warpgroups=3, overlap=False, lead=48, prepare=True, stages=3)  # Packs spill.
# Each kernel, and the microseconds that it takes for one block of keys. Those in bfloat16 serve float16 too.
TILES = {
    Config("bfloat16", 64, warpgroups=3, stages=3): 1.35,
    Config("bfloat16", 64, warpgroups=1, stages=4): 0.6,
    Config("bfloat16", 128, lead=16, query_registers=True): 1.4,
    Config("bfloat16", 128, warpgroups=1, stages=3): 0.85,
    Config("bfloat16", 256, block=64): 1.35,
    Config("bfloat16", 256, warpgroups=1, block=64): 0.85,
    Config(_FP8, 64, warpgroups=3, prepare=True, stages=3): 1.2,
    Config(_FP8, 64, warpgroups=1, stages=4): 0.55,
    Config(_FP8, 128, period=2): 1.05,
    Config(_FP8, 128, lead=16, period=2, prepare=True, stages=3): 0.95,
    _FULL_OF_REGISTERS: 1.38,
    Config(_FP8, 128, warpgroups=1, stages=4): 0.7,
    Config(_FP8, 256, overlap=False, turns=False, prepare=True): 1.7,
    Config(_FP8, 256, warpgroups=1, overlap=False): 1.3,
}
_PACKS = (1, 2, 4, 8, 16)
_MAX_SPLITS = 128
_TILE_MICROSECONDS = 1.0  # to start and to store a tile
_KERNEL_MICROSECONDS = 3.0  # for one more launch
_L2_BYTES, _MEMORY_BYTES = 6.5e6, 3e6  # in a microsecond


class Choice(NamedTuple):
    """A kernel, and the number of parts into which each tile's keys are split."""

    config: Config
    splits: int = 1


def choose(problem: Problem, causal: bool, longest_keys: int | None, sm_count: int) -> Choice:
    """Variable lengths are on the GPU, so this goes by their means, and by the caller's bound if there is one."""
    queries, keys = (math.ceil(x / problem.batch) if problem.varies else x for x in (problem.queries, problem.keys))
    most_keys = min(max(longest_keys or keys, keys), problem.keys)
    mean_keys = keys - causal * min(queries, keys) / 2
    group, dtype = problem.heads // problem.kv_heads, dtype_name(problem.dtype)
    out_bytes = 4 * problem.batch * queries * problem.heads * problem.head_size
    estimates = []
    for tile, block_time in TILES.items():
        if (tile.head_size, tile.is_fp8) != (problem.head_size, dtype == _FP8):
            continue
        # Packing heads fills the rows that few queries would leave empty. Each pack is a kernel of its own.
        packs = (1,) if tile is _FULL_OF_REGISTERS else _PACKS
        counts = {pack: math.ceil(group / pack) * math.ceil(queries * pack / tile.rows) for pack in packs}
        pack = next(pack for pack in packs if counts[pack] <= 1.05 * min(counts.values()))
        tiles, most = counts[pack] * problem.kv_heads * problem.batch, math.ceil(most_keys / tile.block)
        loading = tiles * mean_keys * 2 * problem.head_size * problem.dtype.itemsize / _L2_BYTES
        value_bytes = problem.batch * (keys + problem.varies * tile.block) * problem.kv_heads * problem.head_size
        preparing = tile.prepare * (_KERNEL_MICROSECONDS + 2 * value_bytes / _MEMORY_BYTES)
        mean_blocks = math.ceil(min(keys, mean_keys + causal * tile.rows / pack) / tile.block)  # with the diagonal's
        for splits in range(1, max(1, min(most, _MAX_SPLITS, 4 * sm_count // tiles)) + 1):
            longest = math.ceil(most / splits) * block_time + _TILE_MICROSECONDS
            mean = mean_blocks / splits * block_time + _TILE_MICROSECONDS
            waves = tiles * splits / sm_count
            computing = max(longest, mean * (math.ceil(waves) if mean_keys > 0.9 * most_keys else waves))
            time = preparing + (computing**4 + loading**4) ** 0.25  # The two overlap, but not perfectly.
            if splits > 1:
                time += _KERNEL_MICROSECONDS + splits * (2 * out_bytes / _MEMORY_BYTES + 1 / 16)
            estimates.append((time, tile, pack, splits))
    _, tile, pack, splits = min(estimates, key=lambda estimate: estimate[0])
    return Choice(dataclasses.replace(tile, dtype=dtype, pack=pack, split=splits > 1), splits)
