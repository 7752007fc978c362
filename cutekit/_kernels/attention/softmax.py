"""Softmax over one block of keys at a time, on the accumulators of Q·K. A lane has a part of two rows."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean

from cutekit.device.ptx import Registers, Value, exp2, fma, fmax, log2, ptx, reciprocal, select, warp_reduce

LOWEST = -1e38  # Finite, so that a row with no key yet gives weights of 0 and not NaN.
_ROW_LANES = 4


class _Range(NamedTuple):
    """Raising a level gives a row's best key the weight `2^gain`. No `run` weights may add up to more than `limit`."""

    gain: int
    run: int
    limit: float


_RANGES = {
    "bfloat16": _Range(0, 64, 2.0**24),
    "float16": _Range(0, 64, 2.0**15),
    "float8_e4m3fn": _Range(5, 8, 448.0),  # A higher gain keeps smaller weights, but outgrows e4m3 far more often.
}


class Sums(NamedTuple):
    """Of a lane's weights: each row's total, and the largest sum of a run."""

    totals: list[Value]
    peak: Value


def row_of(index: int) -> int:
    """Which of a lane's two rows an accumulator is in."""
    return index >> 1 & 1


def normalizer(level: Value, total: Value) -> tuple[Value, Value]:
    """What makes weights of `2^(score - level)` that add up to `total` sum to 1, and the log-sum-exp."""
    return select(total == 0.0, 0.0, reciprocal(total)), (level + log2(total)) * math.log(2)


def _by_row(values: Sequence[Value]) -> list[list[Value]]:
    return [[value for i, value in enumerate(values) if row_of(i) == row] for row in (0, 1)]


def _sum(values: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, values)


@dataclass(frozen=True, eq=False)
class Softmax:
    """A key's weight is `2^(scale * score - level)`.

    Any level gives the same result, as long as the weights fit their type. So a block needs no maximum: the sums of
    its weights, which are needed anyway, show when it must be weighed again at a higher level.
    """

    scale: Value
    _range: _Range
    _levels: Registers
    _totals: Registers
    _block_totals: Registers

    @classmethod
    def start(cls, scale: Value, dtype: str) -> "Softmax":
        """`scale` is positive, and the weights will be rounded to `dtype`."""
        return cls(scale, _RANGES[dtype], Registers(2, fill=LOWEST), Registers(2, fill=0.0), Registers(2))

    def raise_levels(self, scores: Registers) -> list[Value]:
        """Makes room for a block. Returns the factors by which all earlier weights in each row have shrunk."""
        factors = []
        for row, values in enumerate(_by_row(list(scores))):
            peak = fmax(*(functools.reduce(fmax, values[i::2]) for i in (0, 1)))
            level = fmax(self._levels[row], fma(warp_reduce(fmax, peak, _ROW_LANES), self.scale, -self._range.gain))
            factors.append(exp2(self._levels[row] - level))
            self._levels[row], self._totals[row] = level, self._totals[row] * factors[row]
        return factors

    def weigh(self, scores: Registers, earlier: Sums | None = None) -> tuple[list[Value], Sums]:
        """The weights of a part of a block at the present levels, and their sums together with `earlier` parts'."""
        offsets, run = [-level for level in self._levels], self._range.run
        weights = [exp2(fma(score, self.scale, offsets[row_of(i)])) for i, score in enumerate(scores)]
        runs = [[_sum(row[i : i + run]) for i in range(0, len(row), run)] for row in _by_row(weights)]
        totals, peak = [_sum(row) for row in runs], functools.reduce(fmax, runs[0] + runs[1])
        if earlier:
            totals, peak = [a + b for a, b in zip(earlier.totals, totals, strict=True)], fmax(earlier.peak, peak)
        self._block_totals.assign(totals)
        return weights, Sums(totals, peak)

    def outgrown(self, sums: Sums) -> Value:
        """Whether any weight in the warp may be too large for its type."""
        return ptx("vote.sync.any.pred $0, $1, 0xffffffff;", sums.peak > self._range.limit, returns=[Boolean])[0]

    def accept(self) -> None:
        """Counts the latest weights."""
        self._totals.assign([a + b for a, b in zip(self._totals, self._block_totals, strict=True)])

    def finish(self) -> list[tuple[Value, Value]]:
        """Each row's `normalizer`."""
        totals = [warp_reduce(operator.add, total, _ROW_LANES) for total in self._totals]
        return [normalizer(level, total) for level, total in zip(self._levels, totals, strict=True)]
