"""The forward pass's tiles, and what they cost.

`benchmarks/attention_tiles.py` measures and derives every figure for Hopper. Blackwell's are assumptions.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from cutekit._kernels.attention.config import FP8, Config
from cutekit._kernels.attention.kernel import AttentionKernel
from cutekit._kernels.attention.sm90.config import HopperConfig
from cutekit._kernels.attention.sm90.kernel import HopperAttention
from cutekit._kernels.attention.sm100.config import BlackwellConfig
from cutekit._kernels.attention.sm100.kernel import BlackwellAttention

_BF16 = "bfloat16"  # These tiles serve float16 too.


class Cost(NamedTuple):
    """Microseconds on a GPU whose every SM is busy."""

    block: float  # for one block of keys
    tile: float  # to start and to store a tile


# Its variants would spill.
FULL_OF_REGISTERS = HopperConfig(FP8, 128, 128, 3, stages=3, overlap=False, early=96, pretranspose=True)
TILES = {
    HopperConfig(_BF16, 64, 64, 3, stages=3): Cost(1.27, 2.6),
    HopperConfig(_BF16, 64, 64, 1, stages=4): Cost(0.73, 1.6),
    HopperConfig(_BF16, 96, 96, stages=3, early=32, query_registers=True): Cost(1.13, 2.4),
    HopperConfig(_BF16, 96, 96, 1, stages=4): Cost(0.91, 2.3),
    HopperConfig(_BF16, 128, 128, early=32, query_registers=True): Cost(1.28, 2.5),
    HopperConfig(_BF16, 128, 128, 1, stages=3): Cost(1.08, 1.8),
    HopperConfig(_BF16, 192, 128): Cost(1.58, 3.5),
    HopperConfig(_BF16, 192, 128, 1): Cost(1.24, 1.8),
    HopperConfig(_BF16, 256, 256, block=64): Cost(1.27, 4.2),
    HopperConfig(_BF16, 256, 256, 1, block=64): Cost(0.91, 2.4),
    HopperConfig(_BF16, 64, 64, stages=3, widens=True): Cost(1.57, 1.2),
    HopperConfig(_BF16, 64, 64, 1, stages=8, widens=True): Cost(0.96, 1.7),
    HopperConfig(_BF16, 128, 128, block=64, stages=4, widens=True): Cost(1.42, 1.6),
    HopperConfig(_BF16, 128, 128, 1, block=64, stages=8, widens=True): Cost(0.74, 1.8),
    HopperConfig(_BF16, 256, 256, block=32, stages=4, widens=True): Cost(1.52, 3.0),
    HopperConfig(_BF16, 256, 256, 1, block=32, stages=7, widens=True): Cost(1.0, 2.1),
    HopperConfig(FP8, 64, 64, 3, stages=3, pretranspose=True): Cost(1.18, 2.7),
    HopperConfig(FP8, 64, 64, 1, stages=4): Cost(0.67, 1.8),
    HopperConfig(FP8, 128, 128, promote_every=2): Cost(1.18, 2.3),
    HopperConfig(FP8, 128, 128, stages=3, promote_every=2, pretranspose=True): Cost(1.1, 2.6),
    FULL_OF_REGISTERS: Cost(1.5, 3.4),
    HopperConfig(FP8, 128, 128, 1, stages=4): Cost(0.84, 2.0),
    HopperConfig(FP8, 256, 256, overlap=False, pingpong=False, pretranspose=True): Cost(1.79, 3.2),
    HopperConfig(FP8, 256, 256, 1, overlap=False): Cost(1.35, 2.9),
}
KERNEL_MICROSECONDS = 2.0  # for one more launch
PART_MICROSECONDS = 0.06  # for the combine kernel to merge one more part
MEMORY_BYTES = 3e6  # in a microsecond

_BLACKWELL_TILES = (
    BlackwellConfig(_BF16, 64, 64, stages=4),
    BlackwellConfig(_BF16, 64, 64, 1, stages=4),
    BlackwellConfig(_BF16, 128, 128),
    BlackwellConfig(_BF16, 128, 128, 1),
    BlackwellConfig(_BF16, 192, 128, block=64),
    BlackwellConfig(_BF16, 192, 128, 1),
    BlackwellConfig(_BF16, 256, 256, 1, block=64),
    BlackwellConfig(_BF16, 64, 64, 1, stages=6, widens=True),
    BlackwellConfig(_BF16, 128, 128, 1, block=64, stages=6, widens=True),
    BlackwellConfig(_BF16, 256, 256, 1, block=32, stages=4, widens=True),
    BlackwellConfig(FP8, 64, 64, stages=4),
    BlackwellConfig(FP8, 64, 64, 1, stages=8),
    BlackwellConfig(FP8, 128, 128, stages=4),
    BlackwellConfig(FP8, 128, 128, 1, stages=4),
    BlackwellConfig(FP8, 256, 256, 1),
)


def _assumed_cost(config: BlackwellConfig) -> Cost:
    """In a cycle of 1.8 GHz, an SM does 4096 16-bit multiply-adds and 16 exponentials. A lone warpgroup also waits."""
    cycles_per_score = max((config.head_size + config.value_size) / (8192 if config.is_fp8 else 4096), 1 / 16)
    return Cost(config.rows * config.block * cycles_per_score * (1.4 if config.warpgroups == 1 else 1.1) / 1800, 2.0)


class Family(NamedTuple):
    """What the choice needs to know of an architecture."""

    tiles: Mapping[Any, Cost]
    memory_bytes: float


FAMILIES = {
    "sm90": Family(TILES, MEMORY_BYTES),
    "sm100": Family({x: _assumed_cost(x) for x in _BLACKWELL_TILES}, 7e6),
}


@functools.cache
def kernel_of(config: Config) -> AttentionKernel:
    """Equal configs share one kernel, whose own config holds their plans."""
    if isinstance(config, HopperConfig):
        return HopperAttention(config)
    assert isinstance(config, BlackwellConfig)
    return BlackwellAttention(config)
