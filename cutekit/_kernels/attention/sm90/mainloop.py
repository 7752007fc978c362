"""What a math warpgroup does with one tile: 64 rows against every block of keys."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32

from cutekit._kernels.attention.config import WARP_ROWS
from cutekit._kernels.attention.scores import TileMask
from cutekit._kernels.attention.sm90.config import HopperConfig
from cutekit._kernels.attention.softmax import OnlineSoftmax, Sums
from cutekit._kernels.attention.work import Work
from cutekit.device.mma import WGMMA_ROWS, wait_for_wgmma, wgmma
from cutekit.device.pipeline import Consumer
from cutekit.device.ptx import ELEMENT_BYTES, Registers, Value, loop, pack, select, shared_address, when
from cutekit.device.sync import WARPGROUP, named_barrier_arrive, named_barrier_sync, warp_index
from cutekit.device.tiles import RegisterTile, SharedTile, load_blocks

_PINGPONG_BARRIERS = 2
_PARTIAL_COLUMNS = 128


class Consumers(NamedTuple):
    """The math warps' ends of the pipelines."""

    queries: Consumer
    keys: Consumer
    values: Consumer


@dataclass(frozen=True, eq=False)
class PingPong:
    """Warpgroups issue their MMAs in rotation, so that the softmax of one runs beside the MMAs of another."""

    warpgroups: int
    own: Value

    def start(self) -> None:
        """Lets warpgroup 0 go first."""
        if self.warpgroups > 1:
            with when(self.own == self.warpgroups - 1):
                named_barrier_arrive(2 * WARPGROUP, _PINGPONG_BARRIERS)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Every warpgroup enters this equally often."""
        if self.warpgroups > 1:
            named_barrier_sync(2 * WARPGROUP, _PINGPONG_BARRIERS + self.own)
        yield
        if self.warpgroups > 1:
            named_barrier_arrive(
                2 * WARPGROUP, _PINGPONG_BARRIERS + select(self.own == self.warpgroups - 1, 0, self.own + 1)
            )

    def finish(self) -> None:
        """Consumes the last signal, so that no barrier is left half complete."""
        if self.warpgroups > 1:
            with when(self.own == 0):
                named_barrier_sync(2 * WARPGROUP, _PINGPONG_BARRIERS)


def _accumulator(columns: int) -> RegisterTile:
    """A warp's strip of a product, whose contents are undefined."""
    return RegisterTile.of(Registers(columns // 2, fill=None))


class Mainloop:
    """The registers of a tile in progress. Every method is traced in line."""

    def __init__(self, config: HopperConfig, operands: Consumers, pingpong: PingPong, work: Work) -> None:
        self.config, self.operands, self.pingpong = config, operands, pingpong
        (scale,) = work.read("scale", kind=Float32)
        self.mask = TileMask(config, work)
        self.scores = _accumulator(config.block)
        row_max = shared_address(config.memory.row_max_offset) + warp_index() * (4 * WARP_ROWS)
        self.softmax = OnlineSoftmax(self.scores, scale, config.dtype, row_max)
        self.probabilities = Registers(config.block * ELEMENT_BYTES[config.dtype] // 8, Int32, fill=None)
        self.out = _accumulator(config.value_size)

        # FP8 MMAs cut their sums off at 13 bits, which would lose a quarter of a long row. So they start a new partial
        # sum every `promote_every` blocks, and the last is promoted: added to `out` in float32.
        self.partial = _accumulator(min(config.value_size, _PARTIAL_COLUMNS))
        self.accumulate: Value = False
        if config.is_fp8 and not config.overlap and self.partial.shape == self.scores.shape:
            # The two can share registers. If ptxas could tell that this is false, it would keep them apart and spill.
            self.partial, self.accumulate = self.scores, self.mask.masked_blocks < 0

    def run(self, blocks: Value) -> None:
        """Leaves the sum of the values, weighted by the probabilities, in `out`."""
        config, (queries, keys, _) = self.config, self.operands
        query, row = self._query(queries.wait().tile(0)), self.pingpong.own * WGMMA_ROWS
        wgmma(self.scores.registers, query, keys.wait(uniform=True).tile(0), row, accumulate=False)
        self.out.assign(0.0)
        self._finish_scores(pending=0)
        self.mask.apply(self.scores, 0)
        self._exponentiate(self.softmax.start(self.scores))
        self.softmax.accept()
        for block in loop(1, blocks):
            key = keys.wait(uniform=True).tile(0)
            with self.pingpong.turn():
                if not config.overlap:
                    self._start_values(block - 1)
                    self._finish_values(block - 1)
                wgmma(self.scores.registers, query, key, row, self.accumulate)
                if config.overlap:
                    self._start_values(block - 1)
            self._finish_scores(pending=int(config.overlap))
            self._softmax(block)
        if not config.query_registers:
            queries.release()
        self._start_values(blocks - 1)
        self._finish_values(None)

    def _softmax(self, block: Value) -> None:
        """Turns a block's scores into probabilities, and meanwhile finishes the last block's P·V."""
        config, early = self.config, None
        if config.early:  # The branch in each mask keeps ptxas from moving this behind the wait for P·V.
            self.mask.apply(self.scores[:, : config.early], block)
            early = self._packed(*self.softmax.exponentiate(self.scores[:, : config.early]))
        self.mask.apply(self.scores[:, config.early :], block, config.early)
        if config.overlap:
            self._finish_values(block - 1)
        with self.softmax.out_of_range(self._exponentiate(early=early)) as falls:
            factors, offsets = self.softmax.update_max(self.scores, falls)
            self._rescale(factors)
            self._exponentiate(offsets)
        self.softmax.accept()

    def _query(self, tile: SharedTile) -> SharedTile | Registers:
        """Q in registers is read from shared memory once, and leaves room there for the next tile's."""
        if not self.config.query_registers:
            return tile
        steps = [(down, column) for column in range(0, tile.shape[1], 8) for down in (0, 8)]
        query = Registers(len(steps), Int32, fill=None)
        query.assign([word for (word,) in load_blocks(tile, (warp_index() * WARP_ROWS, 0), steps, major=1)])
        self.operands.queries.release()
        return query

    def _finish_scores(self, pending: int) -> None:
        wait_for_wgmma(self.scores.registers, pending=pending)
        self.operands.keys.release()

    def _exponentiate(self, offsets: RegisterTile | None = None, early: tuple[list[Value], Sums] | None = None) -> Sums:
        """Sets `probabilities`, of which the first may have been worked out `early`."""
        first, sums = early or ([], None)
        scores = self.scores[:, self.config.early if early else 0 :]
        rest, sums = self._packed(*self.softmax.exponentiate(scores, offsets, sums))
        # A plain copy would count as a write to the running MMA's operand, and ptxas would run all MMAs one by one.
        zero = self.mask.masked_blocks >> 31 if early else 0
        self.probabilities.assign([word | zero for word in first] + rest)
        return sums

    def _packed(self, probabilities: RegisterTile, sums: Sums) -> tuple[list[Value], Sums]:
        values = probabilities.values
        if self.config.is_fp8:  # A word takes four keys of one row, in the order that the transpose gives V.
            values = [values[first + i] for first in range(0, len(values), 8) for i in (0, 1, 4, 5, 2, 3, 6, 7)]
        return list(pack(values, self.config.dtype)), sums

    def _rescale(self, factors: RegisterTile) -> None:
        for sums in (self.out, self.partial) if self.config.promote_every > 1 else (self.out,):
            sums *= factors

    def _start_values(self, block: Value) -> None:
        """Starts P·V. If `partial` holds only some of its columns, all but the last of those are finished too."""
        value, every = self.operands.values.wait(uniform=True).tile(0), self.config.promote_every
        if not self.config.is_fp8:
            wgmma(self.out.registers, self.probabilities, value)
            return
        width = self.partial.shape[1]
        for column in range(0, self.config.value_size, width):
            if column:
                wait_for_wgmma(self.partial.registers)
                self._promote(column - width)
            slot = value.slot * (self.config.value_size // width)
            part = SharedTile(value.dtype, (width, value.shape[1])).at(value.address + column * value.span, slot)
            accumulate = self.accumulate if every == 1 else block & every - 1 != 0
            wgmma(self.partial.registers, self.probabilities, part, accumulate=accumulate)

    def _finish_values(self, block: Value | None) -> None:
        """`block` is None for the last one."""
        config = self.config
        wait_for_wgmma((self.partial if config.is_fp8 else self.out).registers)
        self.operands.values.release()
        if config.is_fp8:
            with when(block is None or config.promote_every == 1 or block + 1 & config.promote_every - 1 == 0):
                self._promote(config.value_size - self.partial.shape[1])

    def _promote(self, column: int) -> None:
        sums = self.out[:, column : column + self.partial.shape[1]]
        sums += self.partial
