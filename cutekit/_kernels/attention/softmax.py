"""Online softmax over one block of keys at a time, on the accumulators of Q·K. A lane has a part of two rows."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Float32

from cutekit.device.ptx import Registers, Value, exp2, fabs, fma, fmax, log2, ptx, reciprocal, select, warp_reduce, when

_ROW_LANES = 4
# Past this, the rounding of `scale * row max` would show, so the row max is subtracted before the scale is applied.
_LARGE_LOGIT = 2.0**16
# FP8 alone is narrow enough to lose the tail behind one strong key, so there a row max can also fall:
_LEAST_MEAN = 2.0**-6  # if a block's probabilities are on average subnormal in e4m3,
_MOST_FALL = 24  # by this many powers of two at a time,
_MOST_ROW_SUM = 2.0**30  # until earlier keys outweigh any tail.
_OUTLIER, _OUTLIER_GAIN = 8, 3  # A key that is 2^8 above a lane's best gets 2^3 more, to spare its own block's tail.


class _Range(NamedTuple):
    """A row's best key gets the probability `2^gain`. No `run` probabilities may add up to more than `limit`."""

    gain: int
    run: int
    limit: float


_RANGES = {
    "bfloat16": _Range(0, 64, 2.0**24),
    "float16": _Range(6, 64, 2.0**15.9),
    "float8_e4m3fn": _Range(5, 8, 448.0),  # A higher gain keeps smaller probabilities, but overflows far more often.
}


class Sums(NamedTuple):
    """Of a lane's probabilities in a block: the exponents' offsets, each row's sum, and the largest sum of a run."""

    offsets: list[Value]
    rows: list[Value]
    largest: Value


class RowTotal(NamedTuple):
    """A row's sum of `2^(scale * score)` is `2^(scale * row_max + log_sum)`. Kept apart, neither rounds the other."""

    row_max: Value
    log_sum: Value
    scale: Value

    def lse(self) -> Value:
        """The natural log-sum-exp."""
        return fma(self.row_max, self.scale * math.log(2), self.log_sum * math.log(2))


def row_of(index: int) -> int:
    """Which of a lane's two rows an accumulator is in."""
    return index >> 1 & 1


def tanh(x: Value) -> Value:
    """One instruction, as softcap needs it for every score."""
    return ptx("tanh.approx.f32 $0, $1;", x, returns=[Float32])[0]


def _fmin(a: Value, b: Value) -> Value:
    return ptx("min.f32 $0, $1, $2;", Float32(a), Float32(b), returns=[Float32])[0]


def _in_any_lane(condition: Value) -> Value:
    return ptx("vote.sync.any.pred $0, $1, 0xffffffff;", condition, returns=[Boolean])[0]


def _by_row(values: Sequence[Value]) -> list[list[Value]]:
    return [[value for i, value in enumerate(values) if row_of(i) == row] for row in (0, 1)]


def _sum(values: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, values)


@dataclass(frozen=True, eq=False)
class OnlineSoftmax:
    """A key's probability, before the division by the row sum, is `2^(scale * (score - row max) + gain)`.

    The row max is lazy. Any value gives the same result as long as the probabilities fit their type, so a block takes
    no maximum: its sums, which are needed anyway, show when the row max must move and the block be done again.
    """

    scale: Value
    block: int
    _range: _Range
    _can_fall: bool
    _row_max: Registers
    _row_sum: Registers
    _block_sum: Registers

    @classmethod
    def start(cls, scale: Value, dtype: str, block: int) -> "OnlineSoftmax":
        """`scale` is positive, and the probabilities will be rounded to `dtype`."""
        state = Registers(2, fill=-math.inf), Registers(2, fill=0.0), Registers(2, fill=None)
        return cls(scale, block, _RANGES[dtype], dtype == "float8_e4m3fn", *state)

    def update_max(self, scores: Registers, falls: Sequence[Value] = (False, False)) -> tuple[list[Value], list[Value]]:
        """Fits each row max to a block. Returns the factors that rescale earlier results, and the new offsets.

        In a row of large logits, it also subtracts the row max from `scores`.
        """
        factors, bases, offsets = [], [], []
        for row, values in enumerate(_by_row(list(scores))):
            old = self._row_max[row]
            lane_max = fmax(*(functools.reduce(fmax, values[i::2]) for i in (0, 1)))
            new = self._next_max(old, lane_max, falls[row])
            (old_base, old_offset), (base, offset) = self._split(old), self._split(new)
            # The bound matters only to a row that has had no key yet.
            factors.append(exp2(_fmin(fma(old_base - base, self.scale, offset - old_offset), _MOST_FALL + 1)))
            self._row_max[row], self._row_sum[row] = new, self._row_sum[row] * factors[row]
            bases.append(base)
            offsets.append(offset)
        with when(_in_any_lane((bases[0] != 0.0) | (bases[1] != 0.0))):
            scores.assign([score - bases[row_of(i)] for i, score in enumerate(scores)])
        return factors, offsets

    def _next_max(self, old: Value, lane_max: Value, falls: Value) -> Value:
        best = warp_reduce(fmax, lane_max, _ROW_LANES)
        if not self._can_fall:
            return fmax(old, best)
        step, is_small = reciprocal(self.scale), fabs(best * self.scale) < _LARGE_LOGIT
        is_outlier = is_small & (best - warp_reduce(_fmin, lane_max, _ROW_LANES) > _OUTLIER * step)
        floor = select(is_small & falls, old - _MOST_FALL * step, old)
        return fmax(floor, select(is_outlier, best - _OUTLIER_GAIN * step, best))

    def _split(self, row_max: Value) -> tuple[Value, Value]:
        """The exponent is `scale * (score - base) + offset`. The base is 0 unless the row's logits are large."""
        offset = self._offset(row_max)
        is_large = fabs(offset) > _LARGE_LOGIT
        return select(is_large & (row_max > -math.inf), row_max, 0.0), select(is_large, self._range.gain, offset)

    def _offset(self, row_max: Value) -> Value:
        return fma(row_max, -self.scale, self._range.gain)

    def exponentiate(
        self, scores: Registers, offsets: list[Value] | None = None, earlier: Sums | None = None
    ) -> tuple[list[Value], Sums]:
        """The probabilities of a part of a block, and their sums together with `earlier` parts'.

        Without the `offsets` of `update_max`, they hold only if `out_of_range` finds nothing.
        """
        offsets, run = (
            earlier.offsets if earlier else offsets or list(map(self._offset, self._row_max)),
            self._range.run,
        )
        probabilities = [exp2(fma(score, self.scale, offsets[row_of(i)])) for i, score in enumerate(scores)]
        runs = [[_sum(row[i : i + run]) for i in range(0, len(row), run)] for row in _by_row(probabilities)]
        rows, largest = [_sum(row) for row in runs], functools.reduce(fmax, runs[0] + runs[1])
        if earlier:
            rows, largest = [a + b for a, b in zip(earlier.rows, rows, strict=True)], fmax(earlier.largest, largest)
        self._block_sum.assign(rows)
        return probabilities, Sums(offsets, rows, largest)

    @contextlib.contextmanager
    def out_of_range(self, sums: Sums) -> Iterator[Sequence[Value]]:
        """Runs the block if any row max in the warp must move. It yields, for `update_max`, which ones may fall."""
        rises = (sums.largest > self._range.limit) | (fmax(*map(fabs, sums.offsets)) > _LARGE_LOGIT)
        if not self._can_fall:
            with when(_in_any_lane(rises)):
                yield False, False
            return
        least = _LEAST_MEAN * self.block
        with when(_in_any_lane(rises | (_fmin(*sums.rows) < least / _ROW_LANES))):
            blocks, totals = (
                [warp_reduce(operator.add, x, _ROW_LANES) for x in xs] for xs in (sums.rows, self._row_sum)
            )
            falls = [(x > 0.0) & (x < least) & (total < _MOST_ROW_SUM) for x, total in zip(blocks, totals, strict=True)]
            with when(_in_any_lane(rises | falls[0] | falls[1])):
                yield falls

    def accept(self) -> None:
        """Adds the latest block to the row sums."""
        self._row_sum.assign([a + b for a, b in zip(self._row_sum, self._block_sum, strict=True)])

    def finish(self) -> list[tuple[Value, RowTotal]]:
        """For each row, the factor that normalises it, and its total."""
        rows = []
        for row_max, lane_sum in zip(self._row_max, self._row_sum, strict=True):
            row_sum, (base, offset) = warp_reduce(operator.add, lane_sum, _ROW_LANES), self._split(row_max)
            log_sum = select(row_sum == 0.0, -math.inf, log2(row_sum) - fma(row_max - base, self.scale, offset))
            rows.append((normalizer(row_sum), RowTotal(row_max, log_sum, self.scale)))
        return rows


def normalizer(row_sum: Value) -> Value:
    """The reciprocal, or 0 for a row with no key."""
    return select(row_sum == 0.0, 0.0, reciprocal(row_sum))
