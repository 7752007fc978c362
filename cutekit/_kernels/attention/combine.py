"""The results for parts of a tile's keys, and the kernel that merges them in a fixed order."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from cutekit._kernels.attention.config import Config, Item
from cutekit._kernels.attention.sinks import Sinks, add_sink
from cutekit._kernels.attention.softmax import RowTotal, normalizer
from cutekit._kernels.attention.work import Work
from cutekit.device.ptx import (
    Registers,
    Value,
    divide,
    exp2,
    fma,
    fmax,
    load_words,
    log2,
    loop,
    minimum,
    pack,
    select,
    store_words,
    when,
)
from cutekit.device.sync import WARP, lane_index, warp_index

COMBINING_WARPS = 4
_HEADER_BYTES = 128  # before the slots, and before each slot's rows
_VECTOR = 4  # float32 values in a lane's load
_LOADS_IN_FLIGHT = 16
_LOWEST = -3.4e38  # Finite, so that a row with no key in any part gives no NaN.


class Results(NamedTuple):
    """Where rows go that TMA does not store. The strides are by batch, position and head, in elements."""

    out: Value
    lse: Value
    sinks: Sinks
    group: Value
    value_size: Value
    out_strides: Sequence[Value]
    lse_strides: Sequence[Value]


class Row(NamedTuple):
    """One row of a tile. It `exists` if it is in the output, and `is_used` unless it is padding."""

    batch: Value
    position: Value
    head: Value
    exists: Value
    is_used: Value

    @classmethod
    def of(cls, config: Config, work: Work, group: Value, row: Value) -> "Row":
        """Rows run through the packed heads first."""
        position, head = divide(row, config.pack)
        batch, first_head, kv_head, query, end, used = work.read(
            "batch", "head", "kv_head", "query", "query_end", "rows"
        )
        exists = (first_head + head < group) & (query + position < end)
        return cls(batch, query + position, kv_head * group + first_head + head, exists, exists & (position < used))

    def offset(self, strides: Sequence[Value]) -> Value:
        """In elements."""
        return sum(Int64(index) * stride for index, stride in zip(self[:3], strides, strict=True))


def finish_row(results: Results, row: Row, total: RowTotal, stores: Value) -> Value:
    """Adds the sink, has the lane that `stores` write the log-sum-exp, and returns the share that the keys keep."""
    state = Registers(2, fill=None)
    state.assign([1.0, total.lse()])
    with when(results.sinks.address != 0):
        state.assign(add_sink(state[1], results.sinks.read(row.head, row.is_used)))
    address = results.lse + row.offset(results.lse_strides) * 4
    store_words("global", address, [state[1]], only_if=stores & row.exists & (results.lse != 0))
    return state[0]


@dataclass(frozen=True, eq=False)
class Partials:
    """A count of slots, and then the slots. Each has its `Item`, and rows of float32 values and a `RowTotal`."""

    config: Config
    address: Value
    slot_rows: Value

    @property
    def _row_bytes(self) -> int:
        return 4 * (self.config.value_size + _VECTOR)

    def offset(self, slot: Value) -> Value:
        """The bytes before a slot. It takes Python integers too."""
        return _HEADER_BYTES + slot * (_HEADER_BYTES + self.slot_rows * self._row_bytes)

    def set_count(self, count: Value) -> None:
        """One warp of the grid calls this."""
        store_words("global", self.address, [count], only_if=lane_index() == 0)

    def item(self, slot: Value) -> Work:
        return Work(Item, "global", lambda word: self.address + Int64(self.offset(slot) + 4 * word))

    def values(self, slot: Value, row: Value) -> Value:
        """The address of a row's values."""
        return self.address + Int64(self.offset(slot) + _HEADER_BYTES + row * self._row_bytes)

    def total(self, slot: Value, row: Value) -> Value:
        """The address of its `RowTotal`."""
        return self.values(slot, row) + 4 * self.config.value_size


def combine_slot(partials: Partials, results: Results) -> None:
    """If this CTA's slot is a tile's first, each warp merges some of that tile's rows."""
    config, (slot, row_group, _) = partials.config, cute.arch.block_idx()
    with when(slot < load_words("global", partials.address, 1, Int32)[0]):
        work = partials.item(slot)
        parts, query, end = work.read("parts", "query", "query_end")
        rows = select(parts > 0, minimum(end - query, config.positions) * config.pack, 0)
        for index in loop(row_group * COMBINING_WARPS + warp_index(), rows, cute.arch.grid_dim()[1] * COMBINING_WARPS):
            row = Row.of(config, work, results.group, index)
            with when(row.exists):
                (scale,) = work.read("scale", kind=Float32)
                sums, row_sum, total = _merge(partials, slot, parts, index, scale)
                factor = normalizer(row_sum) * finish_row(results, row, total, lane_index() == 0)
                for i in range(0, len(sums), _VECTOR):
                    column = i * WARP + lane_index() * _VECTOR
                    words = pack([x * factor for x in sums[i : i + _VECTOR]], config.out_dtype)
                    address = results.out + (row.offset(results.out_strides) + Int64(column)) * 2
                    store_words("global", address, words, only_if=column < results.value_size)


def _merge(
    partials: Partials, slot: Value, parts: Value, row: Value, scale: Value
) -> tuple[list[Value], Value, RowTotal]:
    """Online softmax over the parts. Returns this lane's weighted sums, the sum of the weights, and the row's total."""
    size, lane = partials.config.value_size, lane_index()
    columns = [first + lane * _VECTOR for first in range(0, size, WARP * _VECTOR)]
    in_flight = _LOADS_IN_FLIGHT // len(columns)

    def load(part: Value) -> tuple[Value, Value, list[Value]]:
        exists, address = part < parts, partials.values(slot + part, row)
        row_max, log_sum = load_words("global", partials.total(slot + part, row), 2, only_if=exists)
        vectors = [load_words("global", address + Int64(x * 4), _VECTOR, only_if=exists & (x < size)) for x in columns]
        return select(exists, row_max, -math.inf), log_sum, [value for vector in vectors for value in vector]

    row_max, row_sum = Registers(1, fill=_LOWEST), Registers(1, fill=0.0)
    sums = Registers(_VECTOR * len(columns), fill=0.0)
    for first in loop(0, parts, in_flight):
        loaded = [load(first + i) for i in range(in_flight)]
        new_max = functools.reduce(fmax, (part_max for part_max, _, _ in loaded), row_max[0])
        rescale, row_max[0] = exp2((row_max[0] - new_max) * scale), new_max
        row_sum[0] *= rescale
        sums.assign([x * rescale for x in sums])
        for part_max, log_sum, values in loaded:
            weight = exp2(fma(part_max - new_max, scale, log_sum))
            row_sum[0] += weight
            sums.assign([fma(value, weight, x) for value, x in zip(values, sums, strict=True)])
    return list(sums), row_sum[0], RowTotal(row_max[0], log2(row_sum[0]), scale)
