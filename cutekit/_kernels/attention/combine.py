"""Merges the results for parts of the keys, in a fixed order. A warp takes one row."""

import functools
import math

from cutlass import Int64

from cutekit._kernels.attention.config import Config
from cutekit._kernels.attention.softmax import LOWEST, normalizer
from cutekit._kernels.attention.work import Schedule
from cutekit.device.ptx import Registers, Value, exp2, fma, fmax, load_words, loop, pack, select, store_words, when
from cutekit.device.sync import WARP, lane_index

COMBINING_WARPS = 4
_IN_FLIGHT = 8


def combine_row(
    config: Config, schedule: Schedule, row: Value, parts: tuple[Value, Value], results: tuple[Value, Value]
) -> None:
    """`parts` and `results` are the addresses of an output and a log-sum-exp. `row` is an index into the latter."""
    lane, width = lane_index(), config.head_size // WARP
    vector = min(width, 4)

    def power(split: Value) -> Value:
        """The base-2 logarithm of a part's total weight."""
        exists = split < schedule.splits
        (log_sum,) = load_words("global", parts[1] + Int64(split * schedule.rows + row) * 4, 1, only_if=exists)
        return select(exists, log_sum * math.log2(math.e), -math.inf)

    def values(split: Value) -> list[Value]:
        address = parts[0] + (Int64(split * schedule.rows + row) * config.head_size + Int64(lane * width)) * 4
        exists = split < schedule.splits
        return [
            x for i in range(0, width, vector) for x in load_words("global", address + 4 * i, vector, only_if=exists)
        ]

    level, total, sums = Registers(1, fill=LOWEST), Registers(1, fill=0.0), Registers(width, fill=0.0)
    for first in loop(0, schedule.splits, _IN_FLIGHT):
        loaded = [(power(first + i), values(first + i)) for i in range(_IN_FLIGHT)]
        raised = functools.reduce(fmax, (x for x, _ in loaded), level[0])
        shrink, level[0] = exp2(level[0] - raised), raised
        total[0] *= shrink
        sums.assign([x * shrink for x in sums])
        for exponent, part in loaded:
            weight = exp2(exponent - raised)
            total[0] += weight
            sums.assign([fma(value, weight, x) for value, x in zip(part, sums, strict=True)])

    factor, log_sum = normalizer(level[0], total[0])
    heads = schedule.kv_heads * schedule.group
    rest, position = row // schedule.queries, row % schedule.queries
    out_row = (rest // heads * schedule.queries + position) * heads + rest % heads
    address = results[0] + (Int64(out_row) * config.head_size + Int64(lane * width)) * 2
    store_words("global", address, pack([x * factor for x in sums], config.out_dtype))
    with when((results[1] != 0) & (lane == 0)):
        store_words("global", results[1] + Int64(row) * 4, [log_sum])
