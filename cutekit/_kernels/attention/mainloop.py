"""What a math warpgroup does with one tile: 64 rows against every block of keys."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32

from cutekit._kernels.attention.config import WARP_ROWS, Config
from cutekit._kernels.attention.softmax import Softmax, Sums, row_of
from cutekit._kernels.attention.work import Work
from cutekit.device.mma import WGMMA_ROWS, wait_for_wgmma, wgmma
from cutekit.device.pipeline import Consumer
from cutekit.device.ptx import ELEMENT_BYTES, Registers, Value, fmax, loop, minimum, pack, select, when
from cutekit.device.sync import WARPGROUP, lane_index, named_barrier_arrive, named_barrier_sync, warp_index
from cutekit.device.tiles import MmaFragment, SharedTile, load_blocks

_TURN_BARRIERS = 2
_FRESH_COLUMNS = 128


class Consumers(NamedTuple):
    """The math warps' ends of the pipelines."""

    queries: Consumer
    keys: Consumer
    values: Consumer


@dataclass(frozen=True, eq=False)
class Turns:
    """Warpgroups issue their MMAs in rotation, so that the softmax of one runs beside the MMAs of another."""

    warpgroups: int
    own: Value

    def start(self) -> None:
        """Gives the first turn to warpgroup 0."""
        if self.warpgroups > 1:
            with when(self.own == self.warpgroups - 1):
                named_barrier_arrive(2 * WARPGROUP, _TURN_BARRIERS)

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        """Every warpgroup takes the same number of turns."""
        if self.warpgroups > 1:
            named_barrier_sync(2 * WARPGROUP, _TURN_BARRIERS + self.own)
        yield
        if self.warpgroups > 1:
            named_barrier_arrive(
                2 * WARPGROUP, _TURN_BARRIERS + select(self.own == self.warpgroups - 1, 0, self.own + 1)
            )

    def finish(self) -> None:
        """Uses up the turn that was passed on last."""
        if self.warpgroups > 1:
            with when(self.own == 0):
                named_barrier_sync(2 * WARPGROUP, _TURN_BARRIERS)


def lane_rows(config: Config) -> list[tuple[Value, Value]]:
    """The two rows that this lane holds, each as a head and a position within the tile."""
    first = warp_index() * WARP_ROWS + (lane_index() >> 2)
    return [(row & config.pack - 1, row >> config.pack.bit_length() - 1) for row in (first, first + 8)]


class Tile:
    """The registers of a tile in progress. Every method is traced in line."""

    def __init__(self, config: Config, operands: Consumers, turns: Turns, work: Work) -> None:
        self.config, self.operands, self.turns, self.work = config, operands, turns, work
        (scale,) = work.read("scale", kind=Float32)
        self.softmax = Softmax.start(fmax(scale, -scale), config.dtype)
        (self.masked_blocks,) = work.uniform("masked_blocks")
        self.scores = Registers(config.block // 2)
        self.weights = Registers(config.block * ELEMENT_BYTES[config.dtype] // 8, Int32)
        self.out = Registers(config.head_size // 2)

        # FP8 MMAs cut their sums off at 13 bits, which would lose a quarter of a long row. So they start afresh
        # every `period` blocks, and what they have summed is added to `out` in float32.
        self.fresh = Registers(min(config.head_size, _FRESH_COLUMNS) // 2)
        self.accumulate: Value = False
        if config.is_fp8 and not config.overlap and len(self.fresh) == len(self.scores):
            # The two can share registers. If ptxas could tell that this is false, it would keep them apart and spill.
            self.fresh, self.accumulate = self.scores, self.masked_blocks < 0

    def attend(self, blocks: Value) -> None:
        """Leaves the weighted sum of the values in `out`."""
        config, (queries, keys, _) = self.config, self.operands
        query, row = self._query(queries.wait().tile(0)), self.turns.own * WGMMA_ROWS
        wgmma(self.scores, query, keys.wait(uniform=True).tile(0), row, accumulate=False)
        self.out.assign([0.0] * len(self.out))
        self._finish_scores(pending=0)
        self._mask(0, range(len(self.scores)))
        self.softmax.raise_levels(self.scores)
        self._weigh()
        self.softmax.accept()
        for block in loop(1, blocks):
            key = keys.wait(uniform=True).tile(0)
            with self.turns.take():
                if not config.overlap:
                    self._start_values(block - 1)
                    self._finish_values(block - 1)
                wgmma(self.scores, query, key, row, self.accumulate)
                if config.overlap:
                    self._start_values(block - 1)
            self._finish_scores(pending=int(config.overlap))
            early = None
            if config.lead:  # The branch in each mask keeps ptxas from moving this behind the wait for P·V.
                self._mask(block, range(config.lead))
                early = self._packed_weights(self.scores.part(0, config.lead))
            self._mask(block, range(config.lead, len(self.scores)))
            if config.overlap:
                self._finish_values(block - 1)
            with when(self.softmax.outgrown(self._weigh(early))):
                self._rescale(self.softmax.raise_levels(self.scores))
                self._weigh()
            self.softmax.accept()
        if not config.query_registers:
            queries.release()
        self._start_values(blocks - 1)
        self._finish_values(None)

    def _query(self, tile: SharedTile) -> SharedTile | Registers:
        """Q in registers is read from shared memory once, and leaves room there for the next tile's."""
        if not self.config.query_registers:
            return tile
        steps = [(down, column) for column in range(0, tile.shape[1], 8) for down in (0, 8)]
        query = Registers(len(steps), Int32)
        query.assign([word for (word,) in load_blocks(tile, (warp_index() * WARP_ROWS, 0), steps, major=1)])
        self.operands.queries.release()
        return query

    def _finish_scores(self, pending: int) -> None:
        wait_for_wgmma(self.scores, pending=pending)
        self.operands.keys.release()

    def _mask(self, block: Value, part: range) -> None:
        with when(block < self.masked_blocks):
            with when(self.work.read("scale", kind=Float32)[0] < 0):  # Every block then counts as masked.
                for i in part:
                    self.scores[i] = -self.scores[i]
            key_limit, diagonal = self.work.read("key_limit", "diagonal")
            fragment = MmaFragment()
            moved = block * self.config.block - fragment.lane_origin(lane_index())[1]
            limits = [minimum(key_limit, diagonal + position) + moved for _, position in lane_rows(self.config)]
            for i in part:
                self.scores[i] = select(limits[row_of(i)] > fragment.offset(i)[1], self.scores[i], -math.inf)

    def _weigh(self, early: tuple[list[Value], Sums] | None = None) -> Sums:
        """Sets `weights`, of which the first `lead` may have been worked out `early`."""
        first, sums = early or ([], None)
        rest, sums = self._packed_weights(self.scores.part(self.config.lead if early else 0, len(self.scores)), sums)
        # A plain copy would count as a write to the running MMA's operand, and ptxas would run all MMAs one by one.
        zero = self.masked_blocks >> 31 if early else 0
        self.weights.assign([word | zero for word in first] + rest)
        return sums

    def _packed_weights(self, scores: Registers, earlier: Sums | None = None) -> tuple[list[Value], Sums]:
        weights, sums = self.softmax.weigh(scores, earlier)
        if self.config.is_fp8:  # A word takes four keys of one row, in the order that the transpose gives V.
            weights = [weights[first + i] for first in range(0, len(weights), 8) for i in (0, 1, 4, 5, 2, 3, 6, 7)]
        return list(pack(weights, self.config.dtype)), sums

    def _rescale(self, factors: Sequence[Value]) -> None:
        for sums in (self.out, self.fresh) if self.config.period > 1 else (self.out,):
            sums.assign([value * factors[row_of(i)] for i, value in enumerate(sums)])

    def _start_values(self, block: Value) -> None:
        """Starts P·V. If `fresh` holds only a part of it, all parts but the last are finished too."""
        value, period = self.operands.values.wait(uniform=True).tile(0), self.config.period
        if not self.config.is_fp8:
            wgmma(self.out, self.weights, value)
            return
        width = 2 * len(self.fresh)
        for column in range(0, self.config.head_size, width):
            if column:
                wait_for_wgmma(self.fresh)
                self._promote(column - width)
            slot = value.slot * (self.config.head_size // width)
            part = SharedTile(value.dtype, (width, value.shape[1])).at(value.address + column * value.span, slot)
            wgmma(
                self.fresh, self.weights, part, accumulate=self.accumulate if period == 1 else block & period - 1 != 0
            )

    def _finish_values(self, block: Value | None) -> None:
        """`block` is None for the last one."""
        config = self.config
        wait_for_wgmma(self.fresh if config.is_fp8 else self.out)
        self.operands.values.release()
        if config.is_fp8:
            with when(block is None or config.period == 1 or block + 1 & config.period - 1 == 0):
                self._promote(config.head_size - 2 * len(self.fresh))

    def _promote(self, column: int) -> None:
        for i, part in enumerate(self.fresh, column // 2):
            self.out[i] += part
