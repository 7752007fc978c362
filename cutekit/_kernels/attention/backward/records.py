"""The workspace, which has a record for each block of queries of each head, and the kernels before and after.

A record holds each row's statistics, a flag for each dQ warp, and the block's dQ in float32. That is transposed, and in
the order of the accumulators that are added to it, so that every access is contiguous.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from cutekit._kernels.attention.backward.config import DQ_WARPS, BackwardConfig
from cutekit._kernels.attention.maps import Addressing
from cutekit._kernels.attention.sequences import Rows, Sequences, first_slot
from cutekit._kernels.attention.sinks import Sinks
from cutekit.device.mma import WGMMA_ROWS
from cutekit.device.ptx import (
    Registers,
    Value,
    divide,
    exp2,
    fma,
    load_words,
    pairs,
    select,
    shared_address,
    store_words,
    warp_reduce,
    when,
)
from cutekit.device.sync import WARP, WARPGROUP, lane_index, pdl_wait, sync_block, thread_index, warp_index
from cutekit.device.tiles import RegisterTile, copy
from cutekit.device.tma import TmaTensor, wait_for_stores

VECTOR = 4  # words in a lane's access
_FLAG_BYTES = 128
_ROW_LANES = 8  # These share a row of the output and its gradient, with 8 elements each.


@dataclass(frozen=True, eq=False)
class Records:
    """Record `slot * heads + head` is for a slot of `config.block` queries."""

    config: BackwardConfig
    address: Value

    @property
    def bytes(self) -> int:
        """Of one record."""
        return 4 * self.config.block * (2 + self.config.head_size) + _FLAG_BYTES

    def statistics(self, record: Value) -> Value:
        """Each row's `-lse` in base 2, and then each row's `-delta`, both in the order of `statistic_index`."""
        return self.address + Int64(record) * self.bytes

    def flag(self, record: Value, warp: Value) -> Value:
        """One more than the index of the last tile of keys that has added this warp's rows, if they go in order."""
        return self.statistics(record) + Int64(8 * self.config.block + 4 * warp)

    def sums(self, record: Value, warp: Value) -> Value:
        """A dQ warp's first accumulators. Each lane has `VECTOR` of them side by side."""
        share = 4 * self.config.block * self.config.head_size // DQ_WARPS
        return self.statistics(record) + Int64(8 * self.config.block + _FLAG_BYTES + warp * share)


def statistic_index(query: Value) -> Value:
    """Of each 16 queries, a math lane holds 2i, 2i + 1, 2i + 8 and 2i + 9. This puts those side by side."""
    return query & ~14 | (query & 6) << 1 | (query & 8) >> 2


class Block(NamedTuple):
    """The queries of this CTA's record, in a grid that has a CTA for each."""

    record: Value
    batch: Value
    head: Value
    queries: Rows
    position: Value

    @classmethod
    def of(cls, record: Value, sequences: Sequences, heads: Value, step: int) -> "Block":
        """`step` is the queries in a block."""
        (slot, head), is_packed = divide(record, heads), sequences.tensors.cu_seqlens_q != 0
        index = Registers(1, Int32, fill=divide(slot, sequences.slots_per_batch(step))[0])
        with when(is_packed):
            index[0] = sequences.query_owner(slot, step)
        batch, queries, _ = sequences[index[0]]
        return cls(record, batch, head, queries, (slot - first_query_slot(sequences, index[0], queries, step)) * step)


def first_query_slot(sequences: Sequences, index: Value, queries: Rows, step: int) -> Value:
    """Where a sequence's slots begin. One without queries may share another's."""
    unpacked = select((index < 0) | (index >= sequences.lengths.batch), 0, index * sequences.slots_per_batch(step))
    return select(sequences.tensors.cu_seqlens_q != 0, first_slot(index, queries.start, step), unpacked)


class Strided(NamedTuple):
    """A tensor's address, and its strides by batch, position and head, in bytes."""

    address: Value
    strides: Sequence[Value]

    def at(self, *indices: Value) -> Value:
        return self.address + sum(Int64(i) * stride for i, stride in zip(indices, self.strides, strict=True))


class Forward(NamedTuple):
    """What the statistics come from. `grad_lse` and `grad_sinks` have the strides of `lse`, or address 0."""

    out: Strided
    grad_out: Strided
    lse: Strided
    grad_lse: Value
    grad_sinks: Value
    sinks: Sinks
    value_size: Value


def preprocess(records: Records, block: Block, forward: Forward) -> None:
    """A warpgroup clears a record, and works out each row's delta: out · grad_out, less the gradient of its lse."""
    config, thread, queries = records.config, thread_index(), block.queries
    rows = [first + (thread >> 3) for first in range(0, config.block, WARPGROUP // _ROW_LANES)]
    columns = [first + (thread & 7) * 8 for first in range(0, config.value_size, 8 * _ROW_LANES)]

    def load(tensor: Strided, row: Value) -> list[Value]:
        address = tensor.at(block.batch, queries.start + block.position + row, block.head)
        inside = [(block.position + row < queries.used) & (x < forward.value_size) for x in columns]
        vectors = (
            load_words("global", address + Int64(2 * x), VECTOR, Int32, y) for x, y in zip(columns, inside, strict=True)
        )
        return [word for vector in vectors for word in vector]

    pdl_wait()
    loaded = [(load(forward.out, row), load(forward.grad_out, row)) for row in rows]
    own_row = (thread & 7) * (WARPGROUP // _ROW_LANES) + (thread >> 3)  # The lanes of a row take one result each.
    own = _Row.load(block, forward, own_row, own_row < config.block)
    for offset in range(0, 4 * config.block * config.head_size, 4 * VECTOR * WARPGROUP):
        store_words(
            "global", records.sums(block.record, 0) + Int64(offset + 4 * VECTOR * thread), [Float32(0)] * VECTOR
        )
    store_words("global", records.flag(block.record, thread), [Int32(0)], only_if=thread < DQ_WARPS)
    delta: Value = Float32(0)
    for i, (outs, grads) in enumerate(loaded):
        total: Value = 0.0
        for out, grad in zip(outs, grads, strict=True):
            for a, b in zip(pairs.decode([out], config.dtype), pairs.decode([grad], config.dtype), strict=True):
                total = fma(a, b, total)
        delta = select(thread & 7 == i, warp_reduce(operator.add, total, _ROW_LANES), delta)
    with when(own_row < config.block):
        own.store(records.statistics(block.record) + Int64(4 * statistic_index(own_row)), config.block, forward, delta)


class _Row(NamedTuple):
    offset: Value  # in `lse`, in bytes
    exists: Value
    lse: Value  # -inf if the row is padding or has no key
    grad_lse: Value
    sink: Value

    @classmethod
    def load(cls, block: Block, forward: Forward, row: Value, wanted: Value) -> "_Row":
        position, queries = block.position + row, block.queries
        offset = forward.lse.at(block.batch, queries.start + position, block.head) - forward.lse.address
        is_used = wanted & (position < queries.used)
        (lse,) = load_words("global", forward.lse.address + offset, 1, only_if=is_used)
        (grad,) = load_words("global", forward.grad_lse + offset, 1, only_if=is_used & (forward.grad_lse != 0))
        sink = forward.sinks.read(block.head, forward.sinks.address != 0)
        return cls(offset, position < queries.count, select(is_used, lse, -math.inf), grad, sink)

    def store(self, address: Value, block: int, forward: Forward, product: Value) -> None:
        """An empty row gets an exponent of -inf, so its probabilities are 0 with no mask."""
        is_empty = self.lse == -math.inf
        negative_delta = select(is_empty, 0.0, self.grad_lse - product)
        store_words("global", address, [select(is_empty, -math.inf, self.lse * -math.log2(math.e))])
        store_words("global", address + 4 * block, [negative_delta])
        term = select(is_empty, 0.0, exp2((self.sink - self.lse) * math.log2(math.e)) * negative_delta)
        store_words("global", forward.grad_sinks + self.offset, [term], only_if=self.exists & (forward.grad_sinks != 0))


def postprocess(records: Records, block: Block, grad_q: tuple[TmaTensor, Addressing], scale: Value) -> None:
    """A warpgroup scales and rounds a record's dQ, transposes it through shared memory, and stores it."""
    config, warp, count = records.config, warp_index(), records.config.block // 2
    tile, address = config.query_tile.at(shared_address()), records.sums(block.record, warp) + Int64(16 * lane_index())
    pdl_wait()
    offsets = range(0, count * config.head_size // WGMMA_ROWS, VECTOR)
    sums = [x for i in offsets for x in load_words("global", address + 4 * WARP * i, VECTOR)]
    for strip, first in enumerate(range(0, len(sums), count)):
        copy(RegisterTile.of(sums[first : first + count]) * scale, tile.T, at=(strip * DQ_WARPS + warp, 0))
    sync_block()
    with when(warp == 0):
        start, end = block.queries.start, block.queries.start + block.queries.count
        grad_q[0].store(tile.address, grad_q[1].origin(start + block.position, end, block.head, block.batch))
        wait_for_stores()
