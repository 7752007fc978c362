"""What a math warpgroup does with one tile: 64 rows against every block of keys."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32, Uint32

from cutekit._kernels.attention.config import WARP_ROWS, Config
from cutekit._kernels.attention.softmax import OnlineSoftmax, Sums, row_of, tanh
from cutekit._kernels.attention.work import Work
from cutekit.device.mma import WGMMA_ROWS, wait_for_wgmma, wgmma
from cutekit.device.pipeline import Consumer
from cutekit.device.ptx import ELEMENT_BYTES, Registers, Value, divide, loop, pack, ptx, select, when
from cutekit.device.sync import WARPGROUP, lane_index, named_barrier_arrive, named_barrier_sync, warp_index
from cutekit.device.tiles import MmaFragment, SharedTile, load_blocks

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


class Mainloop:
    """The registers of a tile in progress. Every method is traced in line."""

    def __init__(self, config: Config, operands: Consumers, pingpong: PingPong, work: Work) -> None:
        self.config, self.operands, self.pingpong, self.work = config, operands, pingpong, work
        (scale,) = ptx("and.b32 $0, $1, 0x7fffffff;", *work.uniform("scale"), returns=[Float32])
        self.softmax = OnlineSoftmax.start(scale, config.dtype, config.block)
        (self.masked_blocks,) = work.uniform("masked_blocks")
        self.clear_blocks = work.uniform("clear_blocks")[0] if config.window else None
        self.scores = Registers(config.block // 2, fill=None)
        self.probabilities = Registers(config.block * ELEMENT_BYTES[config.dtype] // 8, Int32, fill=None)
        self.out = Registers(config.value_size // 2, fill=None)

        # FP8 MMAs cut their sums off at 13 bits, which would lose a quarter of a long row. So they start a new partial
        # sum every `promote_every` blocks, and the last is promoted: added to `out` in float32.
        self.partial = Registers(min(config.value_size, _PARTIAL_COLUMNS) // 2, fill=None)
        self.accumulate: Value = False
        if config.is_fp8 and not config.overlap and len(self.partial) == len(self.scores):
            # The two can share registers. If ptxas could tell that this is false, it would keep them apart and spill.
            self.partial, self.accumulate = self.scores, self.masked_blocks < 0

    def run(self, blocks: Value) -> None:
        """Leaves the sum of the values, weighted by the probabilities, in `out`."""
        config, (queries, keys, _) = self.config, self.operands
        query, row = self._query(queries.wait().tile(0)), self.pingpong.own * WGMMA_ROWS
        wgmma(self.scores, query, keys.wait(uniform=True).tile(0), row, accumulate=False)
        self.out.assign([0.0] * len(self.out))
        self._finish_scores(pending=0)
        self._mask(0, range(len(self.scores)))
        self._exponentiate(self.softmax.update_max(self.scores)[1])
        self.softmax.accept()
        for block in loop(1, blocks):
            key = keys.wait(uniform=True).tile(0)
            with self.pingpong.turn():
                if not config.overlap:
                    self._start_values(block - 1)
                    self._finish_values(block - 1)
                wgmma(self.scores, query, key, row, self.accumulate)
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
            self._mask(block, range(config.early))
            early = self._packed(*self.softmax.exponentiate(self.scores.part(0, config.early)))
        self._mask(block, range(config.early, len(self.scores)))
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
        wait_for_wgmma(self.scores, pending=pending)
        self.operands.keys.release()

    def _mask(self, block: Value, part: range) -> None:
        """Applies softcap and the mask to some of the scores."""
        config = self.config
        if config.softcap:
            (tanh_scale,) = self.work.read("tanh_scale", kind=Float32)
            for i in part:
                self.scores[i] = tanh(self.scores[i] * tanh_scale)
        with when(block < self.masked_blocks):
            with when(self.work.read("scale", kind=Float32)[0] < 0):  # Every block then counts as masked.
                for i in part:
                    self.scores[i] = -self.scores[i]
            self._hide(block, part, "end")
        if config.window:
            with when(Uint32(block - self.masked_blocks) >= Uint32(self.clear_blocks)):
                self._hide(block, part, "begin")

    def _hide(self, block: Value, part: range, edge: str) -> None:
        """Sets the scores beyond one edge of each row's span to -inf."""
        fragment, mask = MmaFragment(), self.work.mask()
        first_row, first_column = fragment.lane_origin(lane_index())
        positions = [divide(warp_index() * WARP_ROWS + first_row + down, self.config.pack)[0] for down in (0, 8)]
        edges = [getattr(mask.visible(x), edge) + block * self.config.block - first_column for x in positions]
        for i in part:
            limit, column = edges[row_of(i)], fragment.offset(i)[1]
            self.scores[i] = select(limit > column if edge == "end" else limit <= column, self.scores[i], -math.inf)

    def _exponentiate(self, offsets: list[Value] | None = None, early: tuple[list[Value], Sums] | None = None) -> Sums:
        """Sets `probabilities`, of which the first may have been worked out `early`."""
        first, sums = early or ([], None)
        scores = self.scores.part(self.config.early if early else 0, len(self.scores))
        rest, sums = self._packed(*self.softmax.exponentiate(scores, offsets, sums))
        # A plain copy would count as a write to the running MMA's operand, and ptxas would run all MMAs one by one.
        zero = self.masked_blocks >> 31 if early else 0
        self.probabilities.assign([word | zero for word in first] + rest)
        return sums

    def _packed(self, values: list[Value], sums: Sums) -> tuple[list[Value], Sums]:
        if self.config.is_fp8:  # A word takes four keys of one row, in the order that the transpose gives V.
            values = [values[first + i] for first in range(0, len(values), 8) for i in (0, 1, 4, 5, 2, 3, 6, 7)]
        return list(pack(values, self.config.dtype)), sums

    def _rescale(self, factors: Sequence[Value]) -> None:
        for sums in (self.out, self.partial) if self.config.promote_every > 1 else (self.out,):
            sums.assign([value * factors[row_of(i)] for i, value in enumerate(sums)])

    def _start_values(self, block: Value) -> None:
        """Starts P·V. If `partial` holds only some of its columns, all but the last of those are finished too."""
        value, every = self.operands.values.wait(uniform=True).tile(0), self.config.promote_every
        if not self.config.is_fp8:
            wgmma(self.out, self.probabilities, value)
            return
        width = 2 * len(self.partial)
        for column in range(0, self.config.value_size, width):
            if column:
                wait_for_wgmma(self.partial)
                self._promote(column - width)
            slot = value.slot * (self.config.value_size // width)
            part = SharedTile(value.dtype, (width, value.shape[1])).at(value.address + column * value.span, slot)
            accumulate = self.accumulate if every == 1 else block & every - 1 != 0
            wgmma(self.partial, self.probabilities, part, accumulate=accumulate)

    def _finish_values(self, block: Value | None) -> None:
        """`block` is None for the last one."""
        config = self.config
        wait_for_wgmma(self.partial if config.is_fp8 else self.out)
        self.operands.values.release()
        if config.is_fp8:
            with when(block is None or config.promote_every == 1 or block + 1 & config.promote_every - 1 == 0):
                self._promote(config.value_size - 2 * len(self.partial))

    def _promote(self, column: int) -> None:
        for i, part in enumerate(self.partial, column // 2):
            self.out[i] += part
