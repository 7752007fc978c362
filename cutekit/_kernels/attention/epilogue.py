"""Finishes a warp's rows, and stores them in the output or among one part's results."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cutlass import Float32, Int64

from cutekit._kernels.attention.combine import Partials, Results, Row, finish_row
from cutekit._kernels.attention.config import WARP_ROWS, Config
from cutekit._kernels.attention.maps import Addressing
from cutekit._kernels.attention.softmax import OnlineSoftmax, RowTotal, own_rows
from cutekit._kernels.attention.work import Work
from cutekit.device.epilogue import Staging
from cutekit.device.ptx import Value, shared_address, store_words, when
from cutekit.device.sync import warp_index
from cutekit.device.tiles import RegisterTile
from cutekit.device.tma import TmaTensor, wait_for_stores


def store_strip(
    staging: Staging, tensor: TmaTensor, strip: RegisterTile, origin: Callable[[int], Sequence[Value]]
) -> None:
    """Rounds a warp's accumulators and stores them by TMA. `origin` gives the coordinates of a column."""
    tile = staging.tile.at(shared_address(staging.offset) + warp_index() * staging.tile.bytes)
    for column in range(0, strip.shape[1], tile.shape[1]):
        wait_for_stores()
        strip.fragment.write(tile, strip[:, column : column + tile.shape[1]].values)
        tensor.store(tile.address, origin(column))


class Finished(NamedTuple):
    """A warp's rows after their last block. `indices` count within the tile."""

    factors: RegisterTile  # which normalise their sums
    totals: list[RowTotal]
    indices: list[Value]
    first_column: Value
    slot: Value


def finish_rows(config: Config, work: Work, softmax: OnlineSoftmax, strip: RegisterTile, results: Results) -> Finished:
    """Adds the sinks and stores the log-sum-exp, unless the keys are split: both then wait for the combine kernel."""
    factors, totals = softmax.finish()
    factors *= work.read("out_scale", kind=Float32)[0]
    slot = work.uniform("slot")[0] if config.can_split else -1
    indices, first_column = (strip.row_indices() + warp_index() * config.warp_rows).values, strip.origin()[1]
    with when((slot < 0) & ((results.lse != 0) | (results.sinks.address != 0))):
        rows = (Row.of(config, work, results.group, index) for index in indices)
        factors *= factors.with_values(
            [finish_row(results, *x, first_column == 0) for x in zip(rows, totals, strict=True)]
        )
    return Finished(factors, totals, indices, first_column, slot)


def store_tile(
    work: Work,
    softmax: OnlineSoftmax,
    sums: RegisterTile,
    out: tuple[TmaTensor, Addressing],
    results: Results,
    partials: Partials,
) -> None:
    """Normalises and stores sums that are in a math warp's registers."""
    config = partials.config
    factors, totals, indices, first_column, slot = finish_rows(config, work, softmax, sums, results)
    with when(slot < 0):
        _store_output(config, work, *out, sums * factors)
    if not config.can_split:
        return
    with when(slot >= 0):
        columns = [column for row, column in sums.offsets if row == 0]
        for index, total, values in zip(indices, totals, own_rows(sums * factors), strict=True):
            with when(Row.of(config, work, results.group, index).exists):
                store_words("global", partials.total(slot, index), total[:2], only_if=first_column == 0)
                address = partials.values(slot, index) + Int64(4 * first_column)
                for i in range(0, len(values), 2):
                    store_words("global", address + 4 * columns[i], values[i : i + 2])


def _store_output(config: Config, work: Work, out: TmaTensor, addressing: Addressing, values: RegisterTile) -> None:
    head, query, end, kv_head, batch = work.uniform("head", "query", "query_end", "kv_head", "batch")
    query += warp_index() * (WARP_ROWS // config.pack)
    store_strip(
        config.memory.staging,
        out,
        values,
        lambda column: addressing.group_origin(head, query, end, kv_head, batch, column),
    )
