"""Chooses attention's kernel, and how far to split the keys, from an estimate of the time.

The kernel never depends on the number of keys, so a cache that grows never waits for a compilation.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import torch

from cutekit._kernels.attention.config import Config
from cutekit._kernels.attention.mask import UNLIMITED
from cutekit.ops._tensors import dtype_name
from cutekit.ops.attention._checks import Problem
from cutekit.ops.attention._tiles import (
    FAMILIES,
    FULL_OF_REGISTERS,
    KERNEL_MICROSECONDS,
    PART_MICROSECONDS,
    Cost,
)

_MAX_PACK = 16  # A warp's rows must be whole positions.
_MAX_PAGE_ROWS = 128
_MAX_SPLITS = 64
_TMA_ALIGNMENT = 128  # of a box in shared memory
_NOMINAL_KEYS = 1024  # Kernels are chosen as if there were this many, or as many as queries if that is more.
# With lengths on the GPU, a part is at most an SM's share of the work over this, by warpgroups in a tile.
_PARTS_PER_SM = {1: 4, 2: 2}
_LEAST_KEYS_IN_ONE_WAVE, _LEAST_KEYS = 256, 1024  # in a part


class Variant(NamedTuple):
    """All that the menu of kernels depends on."""

    dtype: torch.dtype
    cache_dtype: torch.dtype
    head_size: int
    value_size: int
    group: int
    page_rows: int
    window: bool
    softcap: bool
    family: str


class Hints(NamedTuple):
    """The options that bear on the choice. The lengths are the caller's bounds, if any."""

    left: int = UNLIMITED
    right: int = UNLIMITED
    softcap: bool = False
    longest_queries: int | None = None
    longest_keys: int | None = None


class Choice(NamedTuple):
    """A kernel, and the `target` and `least_blocks` of its `Splitting`."""

    config: Config
    target: int = 0
    least_blocks: int = 1


class _Load(NamedTuple):
    """A batch as the estimate sees it: the mean lengths, and the longest keys."""

    batch: int
    kv_heads: int
    group: int
    queries: int
    keys: int
    most_keys: int
    left: int
    right: int
    memory_bytes: float  # that the GPU reads in a microsecond

    def tiles(self, config: Config) -> int:
        return -(-self.group // config.pack) * -(-self.queries // config.positions) * self.kv_heads * self.batch

    def blocks(self, config: Config, keys: float) -> int:
        """For a tile that could reach this many keys without a window."""
        return math.ceil(min(keys, self.left + self.right + config.positions + config.key_step - 1) / config.block)


def page_rows(page_size: int, has_padding: bool) -> int:
    """The rows that one TMA box takes from a page. After left padding, a block may start at any row."""
    return page_size and (1 if has_padding else math.gcd(page_size, _MAX_PAGE_ROWS))


@functools.cache
def menu(variant: Variant) -> list[tuple[Config, Cost]]:
    """The kernels for a variant, from the smallest tiles that hold its heads."""
    is_fp8, widens = variant.dtype.itemsize == 1, variant.dtype != variant.cache_dtype
    is_plain = not (variant.window or variant.softcap)

    def serves(tile: Config) -> bool:
        row_bytes = math.gcd(tile.head_size * variant.cache_dtype.itemsize, _TMA_ALIGNMENT)
        return (
            (tile.is_fp8, tile.widens) == (is_fp8, widens)
            and tile.head_size >= variant.head_size
            and tile.value_size >= variant.value_size
            and not (variant.page_rows and (tile.pretranspose or variant.page_rows * row_bytes % _TMA_ALIGNMENT))
            and (is_plain or tile is not FULL_OF_REGISTERS)
        )

    costs = FAMILIES[variant.family].tiles
    tiles = list(filter(serves, costs))
    smallest, found = min(tile.head_size for tile in tiles), []
    for tile in (x for x in tiles if x.head_size == smallest):
        rows = variant.page_rows and math.gcd(variant.page_rows, tile.block)
        fields = {"dtype": dtype_name(variant.dtype), "window": variant.window, "softcap": variant.softcap}
        # Packing a GQA group fills the rows that few queries would leave empty, and narrows a window's tiles.
        for pack in sorted({1, 1 if tile is FULL_OF_REGISTERS else min(next_power(variant.group), _MAX_PACK)}):
            found.append((dataclasses.replace(tile, pack=pack, page_rows=rows, **fields), costs[tile]))
    return found


def next_power(n: int) -> int:
    """The smallest power of two that is no less."""
    return 1 << max(n - 1, 0).bit_length()


def choose(problem: Problem, hints: Hints, sm_count: int, family: str = "sm90") -> Choice:
    """Lengths that are on the GPU count by their means, and by the caller's bounds."""
    p, rows = problem, page_rows(problem.page_size, problem.has_leftpad_k)
    variant = Variant(
        p.dtype, p.cache_dtype, p.head_size, p.value_size, p.group, rows, hints.left < UNLIMITED, hints.softcap, family
    )
    queries = -(-p.queries // p.batch) if p.packed_queries else p.queries
    keys = -(-p.keys // p.batch) if p.packed_keys else p.keys
    is_cache = p.has_seqused_k or p.has_leftpad_k
    most_keys = min(max(hints.longest_keys or keys, keys if p.packed_keys and not is_cache else 1), p.keys)
    lengths = queries, min(keys, most_keys), most_keys, hints.left, hints.right
    load = _Load(p.batch, p.kv_heads, p.group, *lengths, FAMILIES[family].memory_bytes)

    nominal = max(queries, _NOMINAL_KEYS)
    most_queries = min(max(hints.longest_queries or queries, queries), p.queries) if p.packed_queries else queries
    is_mixed = p.has_seqused_k and most_queries > 4 * queries
    may_pretranspose = not is_cache and p.packed_queries == p.packed_keys
    nominal_load = load._replace(keys=nominal, most_keys=nominal)
    config, cost = _kernel(variant, nominal_load, most_queries, is_mixed, may_pretranspose, sm_count)
    if not config.can_split:
        return Choice(config)
    tiles, blocks = load.tiles(config), load.blocks(config, most_keys)
    if p.has_seqused_k or p.packed_keys and most_keys >= 2 * queries:
        spare = tiles if most_queries > queries else 0  # Uneven sequences leave more tiles partly empty.
        return _split_on_gpu(config, tiles + spare, blocks, load, sm_count)
    least = -(-blocks // _best_splits(config, cost, load, sm_count)[1])
    return Choice(config, tiles * blocks // least + 1, least) if least < blocks else Choice(config)


@functools.lru_cache(maxsize=4096)
def _kernel(
    variant: Variant, load: _Load, most_queries: int, is_mixed: bool, may_pretranspose: bool, sm_count: int
) -> tuple[Config, Cost]:
    choices = [(config, cost) for config, cost in menu(variant) if may_pretranspose or not config.pretranspose]
    pack = max(config.pack for config, _ in choices)
    smallest = next(x for x in choices if (x[0].warpgroups, x[0].pack) == (1, pack))
    if most_queries <= smallest[0].positions:  # Decoding has one kernel, whatever the batch.
        return smallest
    if is_mixed:  # Prefill is mixed with decoding, whose keys may need splitting.
        return max((x for x in choices if x[0].can_split and x[0].pack == pack), key=lambda x: x[0].rows)
    times = [_best_splits(*choice, load, sm_count)[0] for choice in choices]
    near_best = [choice for choice, time in zip(choices, times, strict=True) if time <= 1.02 * min(times)]
    return min(near_best, key=lambda x: (x[0].pack, times[choices.index(x)]))  # Packing must earn its kernel.


def _best_splits(config: Config, cost: Cost, load: _Load, sm_count: int) -> tuple[float, int]:
    """The least time in microseconds, and the number of parts that gives it."""
    tiles, most = load.tiles(config), load.blocks(config, load.most_keys)
    hidden = max(min(load.queries, load.keys) - config.positions - load.right, 0) / 2  # by a causal mask, on average
    mean = load.blocks(config, load.keys - hidden)
    value_bytes = load.batch * load.keys * load.kv_heads * config.value_size
    before = config.pretranspose * (KERNEL_MICROSECONDS + 2 * value_bytes / load.memory_bytes)
    part_bytes = 4 * load.batch * load.queries * load.kv_heads * load.group * config.value_size
    cache_bytes = load.batch * load.kv_heads * mean * _block_bytes(config)

    def time(splits: int) -> float:
        waves = tiles * splits / sm_count
        waves = math.ceil(waves) if mean > 0.9 * most else waves
        math_time = max(-(-most // splits) * cost.block + cost.tile, (mean / splits * cost.block + cost.tile) * waves)
        combining = KERNEL_MICROSECONDS + splits * (2 * part_bytes / load.memory_bytes + PART_MICROSECONDS)
        overlapped = (math_time**4 + (cache_bytes / load.memory_bytes) ** 4) ** 0.25  # The overlap is not perfect.
        return before + overlapped + (splits > 1) * combining

    limit = max(min(most, _MAX_SPLITS, 4 * sm_count // tiles), 1) if config.can_split else 1
    whole_waves = {1, *(min(max(waves * sm_count // tiles, 1), limit) for waves in (0.5, 1, 2, 3, 4))}
    return min((time(int(splits)), int(splits)) for splits in whole_waves)


def _block_bytes(config: Config) -> int:
    return config.block * (config.head_size + config.value_size) * (1 if config.is_fp8 or config.widens else 2)


def _split_on_gpu(config: Config, tiles: int, blocks: int, load: _Load, sm_count: int) -> Choice:
    """Few tiles are split into one wave of parts. Many are split only as far as evens out the SMs' work."""
    if 2 * tiles <= sm_count:
        target, least = min(sm_count - tiles, _MAX_SPLITS * tiles), _LEAST_KEYS_IN_ONE_WAVE // config.block
    else:
        target, least = _PARTS_PER_SM[config.warpgroups] * sm_count, _LEAST_KEYS // config.block
    is_prefill = load.queries >= _LEAST_KEYS and tiles >= 2 * sm_count
    return Choice(config) if blocks <= least or is_prefill else Choice(config, target, least)
