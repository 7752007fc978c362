"""The rescaling warps, which own the output: they rescale it when a row max moves, and at last store it."""

from collections.abc import Iterator

from cutlass import Int64

from cutekit._kernels.attention.combine import Partials, Results, Row
from cutekit._kernels.attention.config import Item
from cutekit._kernels.attention.maps import Addressing
from cutekit._kernels.attention.sm100.config import GROUP_WARPS, BlackwellConfig
from cutekit._kernels.attention.softmax import in_any_lane
from cutekit._kernels.attention.work import Work, each_work
from cutekit.device.ptx import Value, load_words, loop, shared_address, store_words, when
from cutekit.device.sync import WARP, WARPGROUP, lane_index, pdl_wait, warp_index
from cutekit.device.tiles import RegisterTile, RowFragment, copy
from cutekit.device.tma import TmaTensor, wait_for_stores

_STEP = 32  # columns in registers at a time
_VECTOR = 4  # float32 values in one store


class Rescaler:
    """Each thread serves the same row of every softmax warpgroup. Every method is traced in line.

    Inside `probabilities.write()`, the last P·V has finished and the next cannot start, so the output is theirs.
    """

    def __init__(
        self, config: BlackwellConfig, out: tuple[TmaTensor, Addressing], results: Results, partials: Partials
    ) -> None:
        self.config, self.out, self.results, self.partials = config, out, results, partials
        memory, warp = config.memory, warp_index() & GROUP_WARPS - 1
        self.factors = [handoff.factors.consumer() for handoff in memory.handoffs]
        self.probabilities = [handoff.probabilities.producer() for handoff in memory.handoffs]
        self.staging = memory.staging.tile.at(shared_address(memory.staging.offset) + warp * memory.staging.tile.bytes)
        self.first_row, self.tmem = warp * WARP, memory.tmem.address()

    def run(self) -> None:
        """A tile's first block has nothing to rescale. It waits instead until the previous tile has been stored."""
        pdl_wait()
        for probabilities in self.probabilities:
            with probabilities.write():
                pass
        for work, blocks in each_work(self.config.memory.work.consumer(), Item):
            for _ in loop(1, blocks):
                for group, factor in self._each_output():
                    with when(in_any_lane(factor != 1.0)):
                        self._rescale(group, factor)
            (slot,) = work.uniform("slot")
            for group, factor in self._each_output():
                with when(slot < 0):
                    self._store_output(work, group, factor)
                with when(slot >= 0):
                    self._store_part(work, slot, group, factor)
        wait_for_stores()

    def _each_output(self) -> Iterator[tuple[int, Value]]:
        """Holds each warpgroup's output in turn, with the next factor for this thread's row of it."""
        for group, factors in enumerate(self.factors):
            (factor,) = load_words("shared", factors.wait().side_address(self.first_row + lane_index()), 1)
            factors.release()
            with self.probabilities[group].write():
                yield group, factor

    def _scaled(self, group: int, column: Value, factor: Value) -> list[Value]:
        out = self.config.columns(self.tmem, group).out
        return [x * factor for x in out.read(RowFragment(), self.first_row, column, _STEP)]

    def _rescale(self, group: int, factor: Value) -> None:
        out = self.config.columns(self.tmem, group).out
        for column in loop(0, self.config.value_size, _STEP):
            out.write(RowFragment(), self.first_row, column, self._scaled(group, column, factor))

    def _store_output(self, work: Work, group: int, factor: Value) -> None:
        (tensor, addressing), width = self.out, self.staging.shape[1]
        head, query, end, kv_head, batch = work.uniform("head", "query", "query_end", "kv_head", "batch")
        query += group * WARPGROUP + self.first_row >> self.config.pack.bit_length() - 1
        with when(query < end):
            for column in loop(0, self.config.value_size, width):
                wait_for_stores()
                for step in range(width // _STEP):
                    values = self._scaled(group, column + step * _STEP, factor)
                    copy(RegisterTile.of(values, RowFragment()), self.staging, at=(0, step))
                tensor.store(self.staging.address, addressing.group_origin(head, query, end, kv_head, batch, column))

    def _store_part(self, work: Work, slot: Value, group: int, factor: Value) -> None:
        index = group * WARPGROUP + self.first_row + lane_index()
        exists = Row.of(self.config, work, self.results.group, index).exists
        with when(in_any_lane(exists)):
            for column in loop(0, self.config.value_size, _STEP):
                values = self._scaled(group, column, factor)
                address = self.partials.values(slot, index) + Int64(4 * column)
                for i in range(0, _STEP, _VECTOR):
                    store_words("global", address + 4 * i, values[i : i + _VECTOR], only_if=exists)
