"""The warpgroup that multiplies K by dS, and adds the product to dQ in the workspace.

It is apart from the math warpgroups, so that those never wait for global memory.
"""

from cutlass import Int32, Int64

from cutekit._kernels.attention.backward.config import DQ_WARPS, BackwardConfig, Item
from cutekit._kernels.attention.backward.mainloop import in_step
from cutekit._kernels.attention.backward.records import VECTOR, Records
from cutekit._kernels.attention.work import each_work
from cutekit.device.mma import WGMMA_ROWS, wait_for_wgmma, wgmma
from cutekit.device.pipeline import Consumer
from cutekit.device.ptx import (
    Registers,
    Value,
    divide,
    loop,
    operands,
    ptx,
    select,
    when,
)
from cutekit.device.sync import WARP, lane_index, pdl_wait, sync_warp, warp_index
from cutekit.device.tiles import SharedTile

_PIECE_COLUMNS = 64


class Cursor:
    """Follows a tile's steps: the head among the tile's, and the blocks gone by."""

    def __init__(self, heads: Value) -> None:
        self.heads, self._state = heads, Registers(2, Int32, fill=0)

    def next(self) -> tuple[Value, Value]:
        """This step's head and block. The next call gives the next step's."""
        head, block = self._state
        wraps = head + 1 == self.heads
        self._state.assign([select(wraps, 0, head + 1), select(wraps, block + 1, block)])
        return head, block


def sum_grad_q(records: Records, all_heads: Value) -> None:
    """Runs through this CTA's items."""
    config, memory, warp = records.config, records.config.memory, warp_index() & DQ_WARPS - 1
    keys, grad_scores = memory.keys.consumer(), memory.grad_scores.consumer()
    pdl_wait()
    for work, steps in each_work(memory.work.consumer(), Item):
        heads, first_record, ticket = work.uniform("heads", "record", "ticket")
        key, cursor = keys.wait(uniform=True).tile(0), Cursor(heads)
        for step in loop(0, steps):
            head, block = cursor.next()
            record = first_record + head - block * all_heads
            with when(ticket >= 0), when(step >= work.uniform("free_steps")[0]):
                _wait_for_ticket(records.flag(record, warp), ticket)
            _add_product(config, key, grad_scores, records.sums(record, warp))
            with when(ticket >= 0):
                _pass_ticket(records.flag(record, warp), ticket + 1)
        keys.release()


def _add_product(config: BackwardConfig, key: SharedTile, grad_scores: Consumer, address: Value) -> None:
    """dQ is transposed, and goes in pieces of at most 64×64, which is all that this warpgroup has registers for."""
    scores, width = grad_scores.wait(uniform=True).tile(0), min(config.block, _PIECE_COLUMNS)
    key = in_step(key, scores)
    piece, slabs = SharedTile(scores.dtype, (width, config.keys), major=0), config.block // width
    pieces = slabs * config.head_size // WGMMA_ROWS
    for index in loop(0, pieces):  # Unrolled, this would need a second set of accumulators.
        (strip, slab), sums = divide(index, slabs), Registers(width // 2, fill=None)
        b = piece.at(scores.address + slab * piece.bytes, scores.slot * slabs + slab)
        rows = SharedTile(key.dtype, (WGMMA_ROWS, config.keys), major=0)
        a = rows.at(key.address + strip * rows.bytes, key.slot * (key.bytes // rows.bytes) + strip)
        wgmma(sums, a, b, accumulate=False)
        wait_for_wgmma(sums)
        with when(index == pieces - 1):
            grad_scores.release()
        first, values = address + Int64(4 * (index * WARP * len(sums) + VECTOR * lane_index())), list(sums)
        for i in range(0, len(values), VECTOR):
            text = f"red.relaxed.gpu.global.add.v4.f32 [$0], {operands(1, VECTOR)};"
            ptx(text, first + 4 * WARP * i, *values[i : i + VECTOR])


def _wait_for_ticket(flag: Value, ticket: Value) -> None:
    """The tile before this one was claimed earlier, so it is running or done, and this cannot wait for ever."""
    poll = "ld.acquire.gpu.global.b32 seen, [$0]; setp.lt.s32 early, seen, $1; vote.sync.any.pred early, early, -1;"
    ptx(f"{{ .reg .b32 seen; .reg .pred early; AGAIN: {poll} @early bra.uni AGAIN; }}", flag, ticket)


def _pass_ticket(flag: Value, ticket: Value) -> None:
    sync_warp()
    ptx("@$2 st.release.gpu.global.b32 [$0], $1;", flag, ticket, lane_index() == 0)
