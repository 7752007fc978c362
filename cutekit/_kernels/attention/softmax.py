"""Online softmax over one block of keys at a time, on a warp's strip of the scores, in any fragment."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cutlass import Boolean, Float32

from cutekit.device.ptx import (
    Value,
    exp2,
    fma,
    fmax,
    load_words,
    log2,
    ptx,
    reciprocal,
    select,
    store_words,
    warp_reduce,
    when,
)
from cutekit.device.sync import WARP, sync_warp
from cutekit.device.tiles import RegisterTile, maximum, where

# Past this, the rounding of `scale * row max` would show, so the row max is subtracted before the scale is applied.
_LARGE_LOGIT = 2.0**16
# FP8 alone is narrow enough to lose the tail behind one strong key, so there a row max can also fall:
_LEAST_MEAN = 2.0**-6  # if a block's probabilities are on average subnormal in e4m3,
_MOST_FALL = 24  # by this many powers of two at a time,
_MOST_ROW_SUM = 2.0**30  # until earlier keys outweigh any tail.
# A key that is 2^8 above the best in a quarter of its block gets 2^3 more, to spare that block's tail.
_QUARTERS, _OUTLIER, _OUTLIER_GAIN = 4, 8, 3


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
    """Of a lane's probabilities in a block: each row's sum, and the largest sum of a run."""

    rows: RegisterTile
    largest: Value


class RowTotal(NamedTuple):
    """A row's sum of `2^(scale * score)` is `2^(scale * row_max + log_sum)`. Kept apart, neither rounds the other."""

    row_max: Value
    log_sum: Value
    scale: Value

    def lse(self) -> Value:
        """The natural log-sum-exp."""
        return fma(self.row_max, self.scale * math.log(2), self.log_sum * math.log(2))


def tanh(x: Value) -> Value:
    """One instruction, as softcap needs it for every score."""
    return ptx("tanh.approx.f32 $0, $1;", x, returns=[Float32])[0]


def _fmin(a: Value, b: Value) -> Value:
    return ptx("min.f32 $0, $1, $2;", Float32(a), Float32(b), returns=[Float32])[0]


def in_any_lane(*conditions: Value) -> Value:
    """Whether any of them holds anywhere in the warp."""
    either = functools.reduce(operator.or_, conditions)
    return ptx("vote.sync.any.pred $0, $1, 0xffffffff;", either, returns=[Boolean])[0]


def _sum(values: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, values)


def _largest(values: Sequence[Value]) -> Value:
    return fmax(*(functools.reduce(fmax, values[i::2]) for i in (0, 1)))


def own_rows(tile: RegisterTile) -> list[list[Value]]:
    """This lane's values of each of its rows."""
    rows: dict[int, list[Value]] = {}
    for (row, _), value in zip(tile.offsets, tile.values, strict=True):
        rows.setdefault(row, []).append(value)
    return list(rows.values())


class OnlineSoftmax:
    """A key's probability, before the division by the row sum, is `2^(scale * (score - row max) + gain)`.

    The row max is lazy. Any value gives the same result as long as the probabilities fit their type, so a block takes
    no maximum: its sums, which are needed anyway, show when the row max must move and the block be done again.
    Sums are each lane's own share, until `finish`.
    """

    def __init__(self, scores: RegisterTile, scale: Value, dtype: str, row_max_address: Value) -> None:
        """`scale` is positive, and the probabilities will be rounded to `dtype`.

        The row max is seldom needed, so it is not given registers but a word of shared memory for each row.
        """
        self.scale, self._range, self._can_fall = scale, _RANGES[dtype], dtype == "float8_e4m3fn"
        (rows, self._block), self._address = scores.shape, row_max_address
        self._offsets, self._row_sum, self._block_sum = (scores.like(shape=(rows, 1)) for _ in range(3))
        self._row_lanes = WARP * len(self._row_sum.offsets) // rows

    def start(self, scores: RegisterTile) -> RegisterTile:
        """`update_max` for the first block, which returns only the offsets."""
        return self._move_max(self._row_sum.like(fill=-math.inf), scores, False)[1]

    def update_max(self, scores: RegisterTile, falls: Value) -> tuple[RegisterTile, RegisterTile]:
        """Fits each row max to a block. Returns the factors that rescale earlier results, and the new offsets.

        In a row of large logits, it also subtracts the row max from `scores`.
        """
        old = self._row_max()
        (old_base, old_offset), (base, offset) = self._split(old), self._move_max(old, scores, falls)
        # The bound matters only to a row that has had no key yet.
        shifts = (old_base - base).map(lambda x, y: _fmin(fma(x, self.scale, y), _MOST_FALL + 1), offset - old_offset)
        factors = shifts.exp2()
        self._row_sum *= factors
        return factors, offset

    def _move_max(self, old: RegisterTile, scores: RegisterTile, falls: Value) -> tuple[RegisterTile, RegisterTile]:
        new = self._falling_max(old, scores, falls) if self._can_fall else old.map(fmax, scores.max(axis=1))
        sync_warp()
        for address, value in zip(self._addresses(), new.values, strict=True):
            store_words("shared", address, [value], only_if=scores.origin()[1] == 0)
        sync_warp()
        (base, offset), plain = self._split(new), self._offset(new)
        self._offsets.assign(where(plain.abs() > _LARGE_LOGIT, math.inf, plain))  # Infinity is never in range.
        with when(in_any_lane(*(base != 0.0).values)):
            scores -= base
        return base, offset

    def _addresses(self) -> list[Value]:
        return [self._address + 4 * row for row in self._row_sum.row_indices().values]

    def _row_max(self) -> RegisterTile:
        return self._row_sum.with_values([load_words("shared", address, 1)[0] for address in self._addresses()])

    def _falling_max(self, old: RegisterTile, scores: RegisterTile, falls: Value) -> RegisterTile:
        rows, count = own_rows(scores), _QUARTERS // self._row_lanes
        quarters = [old.with_values([_largest(x[i::count]) for x in rows]) for i in range(count)]

        def over_quarters(combine: Callable[[Value, Value], Value]) -> RegisterTile:
            return self._across_lanes(combine, functools.reduce(lambda a, b: a.map(combine, b), quarters))

        best, step = over_quarters(fmax), reciprocal(self.scale)
        is_small = (best * self.scale).abs() < _LARGE_LOGIT
        is_outlier = is_small & (best - over_quarters(_fmin) > _OUTLIER * step)
        floor = where(is_small & falls, old - _MOST_FALL * step, old)
        return floor.map(fmax, where(is_outlier, best - _OUTLIER_GAIN * step, best))

    def _across_lanes(self, combine: Callable[[Value, Value], Value], shares: RegisterTile) -> RegisterTile:
        return shares.map(lambda x: warp_reduce(combine, x, self._row_lanes))

    def _split(self, row_max: RegisterTile) -> tuple[RegisterTile, RegisterTile]:
        """The exponent is `scale * (score - base) + offset`. The base is 0 unless the row's logits are large."""
        offset = self._offset(row_max)
        is_large = offset.abs() > _LARGE_LOGIT
        return where(is_large & (row_max > -math.inf), row_max, 0.0), where(is_large, self._range.gain, offset)

    def _offset(self, row_max: RegisterTile) -> RegisterTile:
        return row_max.map(lambda x: fma(x, -self.scale, self._range.gain))

    def exponentiate(
        self, scores: RegisterTile, offsets: RegisterTile | None = None, earlier: Sums | None = None
    ) -> tuple[RegisterTile, Sums]:
        """The probabilities of some of a block's columns, and their sums together with `earlier` columns'.

        Without the `offsets` of `update_max`, they hold only if `out_of_range` finds nothing.
        """
        offsets, run = offsets or self._offsets, self._range.run
        probabilities = scores.map(lambda x, offset: exp2(fma(x, self.scale, offset)), offsets)
        runs = [[_sum(row[i : i + run]) for i in range(0, len(row), run)] for row in own_rows(probabilities)]
        rows, largest = offsets.with_values([_sum(row) for row in runs]), functools.reduce(maximum, sum(runs, []))
        if earlier:
            rows, largest = earlier.rows + rows, maximum(earlier.largest, largest)
        self._block_sum.assign(rows)
        return probabilities, Sums(rows, largest)

    @contextlib.contextmanager
    def out_of_range(self, sums: Sums) -> Iterator[Value]:
        """Runs the block if any row max in the warp must move. It yields, for `update_max`, which ones may fall."""
        rises, least = ~(sums.largest <= self._range.limit), _LEAST_MEAN * self._block  # A NaN counts too.
        if not self._can_fall:
            with when(in_any_lane(rises)):
                yield False
            return
        with when(in_any_lane(rises, functools.reduce(_fmin, self._block_sum.values) < least / self._row_lanes)):
            block, total = (self._across_lanes(operator.add, x) for x in (self._block_sum, self._row_sum))
            falls = (block > 0.0) & (block < least) & (total < _MOST_ROW_SUM)
            with when(in_any_lane(rises, *falls.values)):
                yield falls

    def accept(self) -> None:
        """Adds the latest block to the row sums."""
        self._row_sum += self._block_sum

    def finish(self) -> tuple[RegisterTile, list[RowTotal]]:
        """The factors that normalise the rows, and the total of each of this lane's."""
        row_sum, row_max = self._across_lanes(operator.add, self._row_sum), self._row_max()
        base, offset = self._split(row_max)
        best = (row_max - base).map(lambda x, y: fma(x, self.scale, y), offset)
        log_sum = where(row_sum == 0.0, -math.inf, row_sum.map(log2) - best)
        totals = zip(row_max.values, log_sum.values, strict=True)
        return row_sum.map(normalizer), [RowTotal(*total, self.scale) for total in totals]


def normalizer(row_sum: Value) -> Value:
    """The reciprocal, or 0 for a row with no key."""
    return select(row_sum == 0.0, 0.0, reciprocal(row_sum))
