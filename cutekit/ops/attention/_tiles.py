"""The forward pass's tiles, and what they cost. `benchmarks/attention_tiles.py` measures and derives every figure."""

from typing import NamedTuple

from cutekit._kernels.attention.config import FP8, Config

_BF16 = "bfloat16"  # These tiles serve float16 too.


class Cost(NamedTuple):
    """Microseconds on an H100 whose every SM is busy."""

    block: float  # for one block of keys
    tile: float  # to start and to store a tile


FULL_OF_REGISTERS = Config(FP8, 128, 128, 3, stages=3, overlap=False, early=96, pretranspose=True)  # Variants spill.
TILES = {
    Config(_BF16, 64, 64, 3, stages=3): Cost(1.27, 2.6),
    Config(_BF16, 64, 64, 1, stages=4): Cost(0.73, 1.6),
    Config(_BF16, 96, 96, stages=3, early=32, query_registers=True): Cost(1.13, 2.4),
    Config(_BF16, 96, 96, 1, stages=4): Cost(0.91, 2.3),
    Config(_BF16, 128, 128, early=32, query_registers=True): Cost(1.28, 2.5),
    Config(_BF16, 128, 128, 1, stages=3): Cost(1.08, 1.8),
    Config(_BF16, 192, 128): Cost(1.58, 3.5),
    Config(_BF16, 192, 128, 1): Cost(1.24, 1.8),
    Config(_BF16, 256, 256, block=64): Cost(1.27, 4.2),
    Config(_BF16, 256, 256, 1, block=64): Cost(0.91, 2.4),
    Config(_BF16, 64, 64, stages=3, widens=True): Cost(1.57, 1.2),
    Config(_BF16, 64, 64, 1, stages=8, widens=True): Cost(0.96, 1.7),
    Config(_BF16, 128, 128, block=64, stages=4, widens=True): Cost(1.42, 1.6),
    Config(_BF16, 128, 128, 1, block=64, stages=8, widens=True): Cost(0.74, 1.8),
    Config(_BF16, 256, 256, block=32, stages=4, widens=True): Cost(1.52, 3.0),
    Config(_BF16, 256, 256, 1, block=32, stages=7, widens=True): Cost(1.0, 2.1),
    Config(FP8, 64, 64, 3, stages=3, pretranspose=True): Cost(1.18, 2.7),
    Config(FP8, 64, 64, 1, stages=4): Cost(0.67, 1.8),
    Config(FP8, 128, 128, promote_every=2): Cost(1.18, 2.3),
    Config(FP8, 128, 128, stages=3, promote_every=2, pretranspose=True): Cost(1.1, 2.6),
    FULL_OF_REGISTERS: Cost(1.5, 3.4),
    Config(FP8, 128, 128, 1, stages=4): Cost(0.84, 2.0),
    Config(FP8, 256, 256, overlap=False, pingpong=False, pretranspose=True): Cost(1.79, 3.2),
    Config(FP8, 256, 256, 1, overlap=False): Cost(1.35, 2.9),
}
KERNEL_MICROSECONDS = 2.0  # for one more launch
PART_MICROSECONDS = 0.06  # for the combine kernel to merge one more part
MEMORY_BYTES = 3e6  # in a microsecond
