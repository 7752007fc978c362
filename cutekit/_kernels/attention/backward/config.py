"""What decides a backward kernel's code, and the plans and shared memory that follow from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from cutekit._kernels.attention.config import allocate_staging
from cutekit._kernels.attention.work import allocate_queue
from cutekit.device.epilogue import Staging
from cutekit.device.mma import WGMMA_ROWS
from cutekit.device.pipeline import Load, Pipeline
from cutekit.device.ptx import SharedMemory, Value
from cutekit.device.tiles import SharedTile

MATH_WARPS, DQ_WARPS = 8, 4


class Item(NamedTuple):
    """What the scheduler tells the other warps of a tile of keys.

    A step is one block of queries of one head. Steps run through the heads first, and then backwards through blocks.
    """

    blocks: Value  # its steps
    masked_steps: Value  # See `Mask.masked_blocks`.
    clear_steps: Value
    heads: Value

    rows: Value  # These four are the transposed `Mask`, seen from the first key and the first block's first query.
    columns: Value
    low: Value
    high: Value

    key: Value
    key_end: Value  # of those in use
    kv_head: Value
    batch: Value

    query: Value  # of the first block
    query_end: Value
    head: Value  # the first
    record: Value  # of the first step

    grad_end: Value  # of the rows of dK and dV that the sequence owns
    grad_head: Value
    ticket: Value  # The tile's index if dQ is summed in order, and otherwise -1.
    free_steps: Value  # the first steps, whose blocks no earlier tile adds to


class Memory(NamedTuple):
    """A stage of `queries` has the block's row statistics as side words. `grad_scores` holds dS for the dQ warps."""

    work: Pipeline
    keys: Pipeline
    values: Pipeline
    queries: Pipeline
    grad_outs: Pipeline
    grad_scores: Pipeline
    staging: Staging
    bytes: int


@dataclass(frozen=True)
class BackwardConfig:
    """A tile is `keys` keys, against `block` queries at a time. TMA pads smaller heads with zeros.

    With 128 keys, each math warpgroup takes 64. With 64, both take them all, and each sums half of the columns.
    """

    dtype: str
    head_size: int
    value_size: int
    block: int
    keys: int = 128
    key_stages: int = 1
    query_stages: int = 3
    grad_stages: int = 2
    registers: tuple[int, int, int] = (208, 64, 32)  # for the math, dQ and other warps
    softcap: bool = False

    @property
    def splits_columns(self) -> bool:
        return self.keys == WGMMA_ROWS

    @property
    def summed_columns(self) -> tuple[int, int]:
        """A math warpgroup's columns of dK and of dV."""
        return self.head_size >> self.splits_columns, self.value_size >> self.splits_columns

    @cached_property
    def plans(self) -> dict[str, Any]:
        """By operand, over the modes of `Geometry.by_head`."""
        memory = self.memory
        rings = {"q": memory.queries, "k": memory.keys, "v": memory.values, "grad_out": memory.grad_outs}
        loads, strip = {name: ring.loads[0].plan for name, ring in rings.items()}, memory.staging.tile.plan(3)
        return loads | {"grad_q": loads["q"], "grad_k": strip, "grad_v": strip}

    @property
    def query_tile(self) -> SharedTile:
        return SharedTile(self.dtype, (self.block, self.head_size))

    @cached_property
    def memory(self) -> Memory:
        memory = SharedMemory()

        def ring(rows: int, columns: int, stages: int, warps: int = MATH_WARPS, words: int = 0) -> Pipeline:
            load = Load(SharedTile(self.dtype, (rows, columns)).plan(batch_modes=3))
            # The load warp brings the side words too, so there is no second warp to arrive.
            return replace(Pipeline.allocate(memory, stages, [load], warps, side_words=words), full_arrivals=1)

        keys = ring(self.keys, self.head_size, self.key_stages, MATH_WARPS + DQ_WARPS)
        values = ring(self.keys, self.value_size, 1)
        grad_outs = ring(self.block, self.value_size, self.grad_stages)
        scores, writers = SharedTile(self.dtype, (self.keys, self.block)), MATH_WARPS >> self.splits_columns
        grad_scores = Pipeline.for_writers(memory, 2, [scores], writers, DQ_WARPS)
        queries = ring(self.block, self.head_size, self.query_stages, words=2 * self.block)
        work = allocate_queue(memory, Item, MATH_WARPS + DQ_WARPS + 1)
        staging = allocate_staging(memory, self.dtype, 64, MATH_WARPS)
        return Memory(work, keys, values, queries, grad_outs, grad_scores, staging, memory.bytes)
