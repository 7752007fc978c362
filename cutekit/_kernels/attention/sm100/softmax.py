"""The softmax warps, which turn scores into probabilities. Each thread has a row, so none needs another's values."""

from cutlass import Float32

from cutekit._kernels.attention.combine import Partials, Results, Row
from cutekit._kernels.attention.config import Item
from cutekit._kernels.attention.epilogue import finish_rows
from cutekit._kernels.attention.scores import TileMask
from cutekit._kernels.attention.sm100.config import GROUP_WARPS, BlackwellConfig
from cutekit._kernels.attention.softmax import OnlineSoftmax, Sums
from cutekit._kernels.attention.work import Work, each_work
from cutekit.device.mma import wait_for_tmem_writes
from cutekit.device.pipeline import Pipeline
from cutekit.device.ptx import Registers, Value, loop, pack, shared_address, store_words, when
from cutekit.device.sync import WARP, WARPGROUP, pdl_wait, thread_index, warp_index
from cutekit.device.tiles import RegisterTile, RowFragment

_STEP = 32  # keys that move between registers and tensor memory at a time


class SoftmaxWarp:
    """Every method is traced in line, once for both warpgroups."""

    def __init__(self, config: BlackwellConfig, results: Results, partials: Partials) -> None:
        self.config, self.results, self.partials = config, results, partials
        memory, warp = config.memory, warp_index()
        group, self.first_row = warp >> 2 if config.warpgroups > 1 else 0, (warp & GROUP_WARPS - 1) * WARP
        ready, factors, probabilities = (_own(group, *rings) for rings in zip(*memory.handoffs, strict=True))
        self.ready, self.factors, self.probabilities = ready.consumer(), factors.producer(), probabilities.producer()
        self.row_max = shared_address(memory.row_max_offset) + warp * (4 * WARP)
        self.scores = RegisterTile.of(Registers(config.block, fill=None), RowFragment())
        self.columns = config.columns(memory.tmem.address(), group)

    def run(self) -> None:
        """Takes each of the CTA's tiles."""
        pdl_wait()
        for work, blocks in each_work(self.config.memory.work.consumer(), Item):
            mask, (scale,) = TileMask(self.config, work), work.read("scale", kind=Float32)
            softmax = OnlineSoftmax(self.scores, scale, self.config.dtype, self.row_max)
            self._read_scores(mask, 0)
            offsets = softmax.start(self.scores)
            with self.probabilities.write():
                self._exponentiate(softmax, offsets)
            softmax.accept()
            for block in loop(1, blocks):
                self._read_scores(mask, block)
                self._next_block(softmax)
            self._finish(work, softmax)

    def _read_scores(self, mask: TileMask, block: Value) -> None:
        self.ready.wait()
        for column in range(0, self.config.block, _STEP):
            part = self.scores[:, column : column + _STEP]
            part.assign(part.with_values(self.columns.scores.read(RowFragment(), self.first_row, column, _STEP)))
        self.ready.release()
        mask.apply(self.scores, block)

    def _next_block(self, softmax: OnlineSoftmax) -> None:
        factors = self.scores.like(shape=(WARP, 1), fill=1.0)
        with self.probabilities.write():
            with softmax.out_of_range(self._exponentiate(softmax)) as falls:
                moved, offsets = softmax.update_max(self.scores, falls)
                factors.assign(moved)
                wait_for_tmem_writes()
                self._exponentiate(softmax, offsets)
            self._send(factors)
        softmax.accept()

    def _exponentiate(self, softmax: OnlineSoftmax, offsets: RegisterTile | None = None) -> Sums:
        """Writes the probabilities as they come. The registers keep the scores, in case the block is done again."""
        sums = None
        for step, column in enumerate(range(0, self.config.block, _STEP)):
            probabilities, sums = softmax.exponentiate(self.scores[:, column : column + _STEP], offsets, sums)
            words = pack(probabilities.values, self.config.dtype)
            self.columns.probabilities.write(RowFragment(), self.first_row, step * len(words), words)
        assert sums is not None
        return sums

    def _send(self, factors: RegisterTile) -> None:
        with self.factors.write() as stage:
            store_words("shared", stage.side_address(thread_index() & WARPGROUP - 1), factors.values)

    def _finish(self, work: Work, softmax: OnlineSoftmax) -> None:
        factors, (total,), (index,), _, slot = finish_rows(self.config, work, softmax, self.scores, self.results)
        self._send(factors)
        with when(slot >= 0):
            exists = Row.of(self.config, work, self.results.group, index).exists
            store_words("global", self.partials.total(slot, index), total[:2], only_if=exists)


def _own(group: Value, first: Pipeline, second: Pipeline | None = None) -> Pipeline:
    """This warpgroup's ring."""
    return first if second is None else first.moved((second.barrier_offset - first.barrier_offset) * group)
