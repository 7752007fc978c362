"""Stores what a math warp has summed: its 16 rows of the output, or of one part's results."""

from collections.abc import Callable, Sequence

from cutlass import Float32, Int64

from cutekit._kernels.attention.combine import Partials, Results, Row, finish_row
from cutekit._kernels.attention.config import WARP_ROWS, Config
from cutekit._kernels.attention.maps import Addressing
from cutekit._kernels.attention.softmax import OnlineSoftmax, row_of
from cutekit._kernels.attention.work import Work
from cutekit.device.epilogue import Staging
from cutekit.device.ptx import Registers, Value, shared_address, store_words, when
from cutekit.device.sync import lane_index, warp_index
from cutekit.device.tiles import MmaFragment
from cutekit.device.tma import TmaTensor, wait_for_stores


def store_strip(
    staging: Staging, tensor: TmaTensor, values: Sequence[Value], origin: Callable[[int], Sequence[Value]]
) -> None:
    """Rounds a warp's accumulators and stores them by TMA. `origin` gives the coordinates of a column."""
    tile = staging.tile.at(shared_address(staging.offset) + warp_index() * staging.tile.bytes)
    for column in range(0, 2 * len(values), tile.shape[1]):
        wait_for_stores()
        MmaFragment().write(tile, values[column // 2 : (column + tile.shape[1]) // 2])
        tensor.store(tile.address, origin(column))


def store_tile(
    work: Work,
    softmax: OnlineSoftmax,
    sums: Registers,
    out: tuple[TmaTensor, Addressing],
    results: Results,
    partials: Partials,
) -> None:
    """Normalises the sums. Sinks and the log-sum-exp wait for the combine kernel if the keys are split."""
    config, lane = partials.config, lane_index()
    (out_scale,), finished = work.read("out_scale", kind=Float32), softmax.finish()
    slot = work.uniform("slot")[0] if config.can_split else -1
    indices = [warp_index() * WARP_ROWS + (lane >> 2) + 8 * row for row in (0, 1)]
    factors = Registers(2, fill=None)
    factors.assign([factor * out_scale for factor, _ in finished])
    with when((slot < 0) & ((results.lse != 0) | (results.sinks.address != 0))):
        for row, (index, (_, total)) in enumerate(zip(indices, finished, strict=True)):
            factors[row] *= finish_row(results, Row.of(config, work, results.group, index), total, lane & 3 == 0)
    values = [value * factors[row_of(i)] for i, value in enumerate(sums)]
    with when(slot < 0):
        _store_output(config, work, *out, values)
    if not config.can_split:
        return
    with when(slot >= 0):
        for row, (index, (_, total)) in enumerate(zip(indices, finished, strict=True)):
            with when(Row.of(config, work, results.group, index).exists):
                store_words("global", partials.total(slot, index), total[:2], only_if=lane & 3 == 0)
                address = partials.values(slot, index) + Int64((lane & 3) * 8)
                for i in range(2 * row, len(values), 4):
                    store_words("global", address + i // 4 * 32, values[i : i + 2])


def _store_output(config: Config, work: Work, out: TmaTensor, addressing: Addressing, values: list[Value]) -> None:
    head, query, end, kv_head, batch = work.uniform("head", "query", "query_end", "kv_head", "batch")
    query += warp_index() * (WARP_ROWS // config.pack)
    store_strip(
        config.memory.staging,
        out,
        values,
        lambda column: addressing.group_origin(head, query, end, kv_head, batch, column),
    )
