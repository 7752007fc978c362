"""What a math warpgroup does with one tile: 64 keys against every block of queries that sees them.

Everything is transposed, with a row for each key, so that P and dS are already the A operands of dV and dK.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cutlass import Int32, Uint32

from cutekit._kernels.attention.backward.config import BackwardConfig
from cutekit._kernels.attention.backward.records import VECTOR
from cutekit._kernels.attention.config import WARP_ROWS
from cutekit._kernels.attention.mask import lane_columns, span_in_lane
from cutekit._kernels.attention.sm90.mainloop import PingPong
from cutekit._kernels.attention.softmax import tanh
from cutekit._kernels.attention.work import Work
from cutekit.device.mma import WGMMA_ROWS, wait_for_wgmma, wgmma
from cutekit.device.pipeline import Consumer, Producer, Stage
from cutekit.device.ptx import Registers, Value, divide, exp2, fma, load_words, loop, select, when
from cutekit.device.sync import lane_index, warp_index
from cutekit.device.tiles import RegisterTile, SharedTile, copy

_CHUNK = 16  # queries whose statistics a lane loads at once


class Rings(NamedTuple):
    """The math warps' ends of the pipelines."""

    keys: Consumer
    values: Consumer
    queries: Consumer
    grad_outs: Consumer
    grad_scores: Producer


class Scales(NamedTuple):
    """The factors of the scores and of the output, softcap, and the two that follow from those for the exponent."""

    score: Value
    out: Value
    exponent: Value  # from a score, or its tanh, to a power of two
    tanh: Value

    @classmethod
    def of(cls, config: BackwardConfig, score: Value, out: Value, softcap: Value) -> "Scales":
        """From the call's numbers."""
        exponent, inner = (softcap, score / softcap) if config.softcap else (score, score)
        return cls(score, out, exponent * math.log2(math.e), inner)


def in_step(tile: SharedTile, changing: SharedTile) -> SharedTile:
    """The same tile, seeming to move with another. Else its descriptors would leave the loop, and fill registers."""
    zero = changing.slot >> 8
    return tile.at(tile.address + zero * tile.bytes, tile.slot + zero)


class BackwardMainloop:
    """The registers of a tile in progress. Every method is traced in line.

    A step has two phases. Each issues two products, and does the first one's elementwise work under the second: dS
    under dV, and the next step's P under dK. P and dS take turns in `operand`, since there are no registers for both.
    """

    def __init__(self, config: BackwardConfig, rings: Rings, pingpong: PingPong, work: Work, scales: Scales) -> None:
        self.pingpong = pingpong
        self.config, self.rings, self.work, self.scales = config, rings, work, scales
        self.group = warp_index() >> 2
        self.row = 0 if config.splits_columns else self.group * WGMMA_ROWS
        self.masked_steps, self.clear_steps = work.uniform("masked_steps", "clear_steps")
        self.grad_k, self.grad_v = (Registers(columns // 2, fill=0.0) for columns in config.summed_columns)
        self.scores = RegisterTile.of(Registers(config.block // 2, fill=None))  # S, P, dP and dS in turn
        # This is false, which ptxas cannot tell. So it keeps all four in one place, and does not spill.
        self.accumulate = self.masked_steps < 0
        self.operand = self.scores.like(config.dtype)
        self.slopes = self.scores.like() if config.softcap else None  # of tanh
        self.stage = Registers(1, Int32, fill=None)  # of the step's queries

    def run(self, steps: Value) -> None:
        """Leaves dK and dV, before their scales, in `grad_k` and `grad_v`."""
        rings = self.rings
        value, key = (ring.wait(uniform=True).tile(0) for ring in (rings.values, rings.keys))
        stage = rings.queries.wait(uniform=True)
        self._start_scores(key, stage)
        wait_for_wgmma(self.scores.registers)
        self._softmax(0, stage)
        self.operand.assign(self.scores)
        for step in loop(1, steps):
            self._differentiate(value)
            stage = rings.queries.wait(uniform=True)
            with self.pingpong.turn():
                self._start_scores(key, stage)
                self._pass_on()
                self._start_grad_k()
            wait_for_wgmma(self.scores.registers, pending=1)
            self._softmax(step, stage)
            self._finish_grad_k()
            self.operand.assign(self.scores)
        rings.keys.release()
        self._differentiate(value)
        rings.values.release()
        self._start_grad_k()
        self._pass_on()
        self._finish_grad_k()

    def _queries(self) -> Stage:
        return Stage(self.rings.queries.pipeline, self.stage[0])

    def _start_scores(self, key: SharedTile, stage: Stage) -> None:
        wgmma(self.scores.registers, in_step(key, stage.tile(0)), stage.tile(0), self.row, self.accumulate)

    def _start_grad_k(self) -> None:
        wgmma(self.grad_k, self.operand.registers, self._own_columns(self._queries().tile(0)))

    def _finish_grad_k(self) -> None:
        wait_for_wgmma(self.grad_k)
        self.rings.queries.release()

    def _own_columns(self, tile: SharedTile) -> SharedTile:
        """The B operand for this warpgroup's columns of a product that sums over queries."""
        if not self.config.splits_columns:
            return tile.T
        half = SharedTile(tile.dtype, (tile.shape[1] // 2, tile.shape[0]), major=0)
        return half.at(tile.address + self.group * half.bytes, 2 * tile.slot)

    def _chunks(self, first_word: int) -> Iterator[tuple[tuple[slice, slice], RegisterTile]]:
        """Each run of columns, with a row of its queries' statistics."""
        stage = self._queries()
        for first in range(0, self.config.block, _CHUNK):
            words = load_words("shared", stage.side_address(first_word + first + (lane_index() & 3) * VECTOR), VECTOR)
            yield (slice(None), slice(first, first + _CHUNK)), self.scores.like(shape=(1, _CHUNK)).with_values(words)

    def _softmax(self, step: Value, stage: Stage) -> None:
        """Recomputes P from S and the log-sum-exp."""
        scales, scores, self.stage[0] = self.scales, self.scores, stage.index
        if self.slopes is not None:
            scores.assign(scores.map(lambda x: tanh(x * scales.tanh)))
            self.slopes.assign(scores.map(lambda t: fma(-t, t, 1.0)))
        for columns, offsets in self._chunks(0):
            scores[columns] = scores[columns].map(lambda x, offset: exp2(fma(x, scales.exponent, offset)), offsets)
        with when(Uint32(step - self.masked_steps) >= Uint32(self.clear_steps)):
            self._mask(step)

    def _mask(self, step: Value) -> None:
        """Zeroes what is hidden, which may have overflowed, since it is no part of the log-sum-exp."""
        mask, scores = self.work.mask(), self.scores
        rows = scores.row_indices() + ((warp_index() & 3) * WARP_ROWS + self.row)
        moved = divide(step, self.work.read("heads")[0])[0] * self.config.block
        begin, end = span_in_lane(mask, rows, moved)
        width = end.map(lambda e, b: select(e > b, e - b, 0), begin)
        scores.assign(
            scores.map(lambda p, x, b, w: select(Uint32(x - b) < Uint32(w), p, 0.0), lane_columns(scores), begin, width)
        )

    def _differentiate(self, value: SharedTile) -> None:
        """The first phase: dP and dV, and from dP, dS."""
        scores, grad_outs = self.scores, self.rings.grad_outs
        grad_out = grad_outs.wait(uniform=True).tile(0)
        with self.pingpong.turn():
            wgmma(scores.registers, in_step(value, grad_out), grad_out, self.row, self.accumulate)
            wgmma(self.grad_v, self.operand.registers, self._own_columns(grad_out))
        wait_for_wgmma(scores.registers, pending=1)
        for columns, deltas in self._chunks(self.config.block):
            grads = scores[columns].map(lambda grad, delta: fma(grad, self.scales.out, delta), deltas)
            scores[columns] = grads * self.operand[columns]
        if self.slopes is not None:
            scores *= self.slopes
        wait_for_wgmma(self.grad_v)
        grad_outs.release()
        self.operand.assign(scores)

    def _pass_on(self) -> None:
        """Gives dS to the dQ warps."""
        with when(not self.config.splits_columns or self.group == 0), self.rings.grad_scores.write() as stage:
            copy(self.operand, stage.tile(0), at=(warp_index(), 0))
