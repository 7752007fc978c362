"""Which keys each query sees. Every variant's key ranges and masks come from here, forward and backward."""

from typing import NamedTuple

from cutekit.device.ptx import Value, divide, maximum, minimum, select
from cutekit.device.tiles import RegisterTile

UNLIMITED = 2**30 - 1  # a side of a window that hides nothing


class Span(NamedTuple):
    """The columns from `begin` up to `end`. It is empty unless `begin < end`."""

    begin: Value
    end: Value


class Mask(NamedTuple):
    """A band in a matrix of scores: row i sees columns `i + low` up to `i + high`, among `rows` and `columns`."""

    rows: Value
    columns: Value
    low: Value
    high: Value

    @classmethod
    def of(cls, queries: Value, keys: Value, left: Value, right: Value) -> "Mask":
        """A window around the diagonal through the last query and the last key. A causal mask has `right` 0."""
        diagonal = keys - queries
        return cls(queries, keys, maximum(diagonal - left, -queries), minimum(diagonal + right + 1, keys))

    def transposed(self) -> "Mask":
        """The same with a row for each key, which is how the backward pass holds scores."""
        return Mask(self.columns, self.rows, 1 - self.high, 1 - self.low)

    def seen_from(self, row: Value, column: Value) -> "Mask":
        """The same in the coordinates of a tile that starts there."""
        shift = row - column
        return Mask(self.rows - row, self.columns - column, self.low + shift, self.high + shift)

    def visible(self, row: Value) -> Span:
        """What one row sees. The span may begin before column 0."""
        return Span(row + self.low, select(row < self.rows, minimum(row + self.high, self.columns), -UNLIMITED))

    def seen_by_any(self, row: Value, count: int) -> Span:
        """The columns that a tile of `count` rows must load. If there are none, the span is (0, 0)."""
        begin, end = maximum(row + self.low, 0), self.visible(minimum(row + count, self.rows) - 1).end
        is_empty = (row >= self.rows) | (begin >= end)
        return Span(select(is_empty, 0, begin), select(is_empty, 0, end))

    def masked_blocks(self, count: Value, block: int, blocks: Value) -> tuple[Value, Value]:
        """For the first `count` rows, and blocks that run backwards from the one at column 0.

        Returns how many blocks need the mask before the first that does not, and how many then do not.
        """
        begin, end = self.visible(count - 1).begin, select(count <= self.rows, self.visible(0).end, -UNLIMITED)
        leading = minimum(ceiling(maximum(block - end, 0), block), blocks)
        return leading, maximum(divide(maximum(block - begin, 0), block)[0] - leading, 0)


def span_in_lane(mask: Mask, rows: RegisterTile, moved: Value) -> Span:
    """What each of a column of `rows` sees of a block that lies `moved` columns before column 0, in `lane_columns`."""
    shift = moved - rows.like(shape=(1, rows.fragment.shape[1]), fill=0).origin()[1]
    spans = [mask.visible(row) for row in rows.values]
    return Span._make(rows.with_values([edge + shift for edge in edges]) for edges in zip(*spans, strict=True))


def lane_columns(tile: RegisterTile) -> RegisterTile:
    """A row of column indices that count from each lane's first, so that they are constants in the code."""
    row = tile.like("int32", (1, tile.shape[1]), fill=0)
    return row.with_values([column for _, column in row.offsets])


def ceiling(dividend: Value, divisor: Value) -> Value:
    """The quotient rounded up, of integers that are not negative."""
    return divide(dividend + (divisor - 1), divisor)[0]
