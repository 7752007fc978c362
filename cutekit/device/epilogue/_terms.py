"""The epilogue's arithmetic: scales, addends, an activation and rounding, applied to each accumulator."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from cutlass import Float32, Int16, Int64

from cutekit.device.epilogue._activations import activate
from cutekit.device.ptx import (
    ELEMENT_BYTES,
    Value,
    fabs,
    load_bits,
    load_words,
    minimum,
    narrow,
    pack,
    select,
    store_bits,
    store_words,
    when,
    widen,
)
from cutekit.device.tiles import Fragment, RegisterTile

T = TypeVar("T")
Batch = tuple[Value, Value]
Store = Literal["tma", "columns", "rows", "scatter"]
FLOAT32_RANGE = 2.0**-126, 2.0**127  # Magnitudes in this range keep float32's full precision.
Sums = RegisterTile | Sequence[Value]  # A warp's strip of accumulators, or each lane's values of it.


def as_tile(sums: Sums, fragment: Fragment) -> RegisterTile:
    """A strip of accumulators as a tile of one warp."""
    return sums if isinstance(sums, RegisterTile) else RegisterTile.of(sums, fragment)


class Strides(NamedTuple):
    """Bytes from one row, column, inner batch and outer batch of a matrix to the next; 0 where it is broadcast."""

    row: Value
    column: Value
    inner_batch: Value
    outer_batch: Value

    @classmethod
    def example(cls) -> "Strides":
        """Values of the right types, to compile with."""
        return cls(*[Int64(0)] * 4)


class Matrix(NamedTuple):
    """Batched matrices in global memory, with any strides."""

    address: Value
    strides: Strides

    def address_of(self, row: Value, column: Value, batch: Batch) -> Value:
        """Where an element is."""
        s = self.strides
        start = self.address + Int64(batch[0]) * s.inner_batch + Int64(batch[1]) * s.outer_batch
        return start + Int64(row) * s.row + Int64(column) * s.column


@dataclass(frozen=True)
class Term:
    """A tensor that the epilogue reads, and whether it varies from row to row and from column to column."""

    dtype: str
    by_row: bool
    by_column: bool


class Terms(NamedTuple, Generic[T]):
    """One value for each tensor that the epilogue can read, or None where it is absent."""

    scale_a: T | None = None
    scale_b: T | None = None
    c: T | None = None
    bias: T | None = None


@dataclass(frozen=True)
class Epilogue:
    """`activation(alpha · scale_a · scale_b · accumulator + beta · c + bias)`, rounded to `dtype`.

    `store` says how the output is written: "tma"; "columns", by TMA too, for a column-major output of 16-bit elements;
    "rows", through shared memory, for any row-major strides; "scatter", straight from registers, for any strides.

    `alpha_power` is 0 to ignore alpha, or 2 for an alpha outside float32's range, which is then passed as its signed
    square root. With `guard_range`, factors whose product would leave that range are applied one after another.
    """

    dtype: str
    store: Store = "tma"
    alpha_power: int = 0
    terms: Terms[Term] = Terms()
    activation: str | Callable[[Value], Value] | None = None
    guard_range: bool = False

    @property
    def uses_tma(self) -> bool:
        """Whether TMA stores the output."""
        return self.store in ("tma", "columns")

    @property
    def reads_matrix(self) -> bool:
        """Whether some term has a value of its own for every element."""
        return any(term and term.by_row and term.by_column for term in self.terms)

    @property
    def registers(self) -> int:
        """Registers that a thread needs beside its accumulators in order not to spill."""
        return 64 if self.reads_matrix else 48 if any(self.terms) or not self.uses_tma else 32

    def apply(self, accumulator: Value, alpha: Value, beta: Value, values: Sequence[Value | None]) -> Value:
        """The unrounded result for one accumulator, given the value of each of the `Terms` at its element."""
        terms = Terms(*values)
        alphas = [alpha, fabs(alpha)] if self.alpha_power == 2 else [alpha] * self.alpha_power
        result = self._scale(accumulator, [x for x in (*alphas, terms.scale_a, terms.scale_b) if x is not None])
        if terms.c is not None:
            result = result + beta * terms.c
        if terms.bias is not None:
            result = result + terms.bias
        return result if self.activation is None else activate(self.activation, result)

    def _scale(self, accumulator: Value, factors: list[Value]) -> Value:
        if not factors:
            return accumulator
        product = functools.reduce(operator.mul, factors)
        if not self.guard_range or len(factors) == 1:
            return accumulator * product
        is_in_range = (fabs(product) >= FLOAT32_RANGE[0]) & (fabs(product) <= FLOAT32_RANGE[1])
        return select(is_in_range, accumulator * product, functools.reduce(operator.mul, factors, accumulator))


class EpilogueArguments(NamedTuple):
    """The run-time side of an `Epilogue`."""

    rows: Value
    columns: Value
    out: Matrix
    terms: Terms[Matrix]
    alpha: Value
    beta: Value


@dataclass(frozen=True, eq=False)
class Output:
    """An epilogue with its arguments, inside a kernel."""

    epilogue: Epilogue
    args: EpilogueArguments

    def read(self, which: int, row: Value, column: Value, batch: Batch) -> Value:
        """The bits of `terms[which]` at an element, or at the nearest one inside the matrix.

        A whole matrix may be the output itself, whose edge another warp may be writing, so it has zeros outside.
        """
        term = self.epilogue.terms[which]
        matrix = self.args.terms[which]
        assert term is not None and matrix is not None
        if term.by_row and term.by_column:
            inside, bits = (row < self.args.rows) & (column < self.args.columns), 8 * ELEMENT_BYTES[term.dtype]
            kind = Int16 if bits == 16 else Float32
            return load_words("global", matrix.address_of(row, column, batch), 1, kind, inside, bits)[0]
        row = minimum(row, self.args.rows - 1) if term.by_row else 0
        column = minimum(column, self.args.columns - 1) if term.by_column else 0
        return load_bits("global", matrix.address_of(row, column, batch), term.dtype)

    def finish(self, total: Value, terms: Sequence[Value | None]) -> Value:
        """The float32 result for one accumulator, given the values of the terms at its element."""
        return self.epilogue.apply(total, self.args.alpha, self.args.beta, terms)

    def store(self, result: Value, row: Value, column: Value, batch: Batch) -> None:
        """Rounds and stores one result, unless it is outside the matrix."""
        inside = (row < self.args.rows) & (column < self.args.columns)
        store_bits(self.args.out.address_of(row, column, batch), narrow(result, self.epilogue.dtype), inside)

    def finish_and_store(self, totals: Sequence[Value], row: Value, column: Value, batch: Batch) -> None:
        """All of the epilogue for four neighbours in a row, from a column that is a multiple of four."""
        kinds, columns = list(enumerate(self.epilogue.terms)), [column + i for i in range(len(totals))]
        bits = [[term and self.read(which, row, at, batch) for which, term in kinds] for at in columns]
        values = ([term and widen(element[which], term.dtype) for which, term in kinds] for element in bits)
        results = list(map(self.finish, totals, values))
        if self.epilogue.store == "tma":  # Its rows start and end on 16 bytes.
            with when((row < self.args.rows) & (column < self.args.columns)):
                store_words("global", self.args.out.address_of(row, column, batch), pack(results, self.epilogue.dtype))
        else:
            for result, at in zip(results, columns, strict=True):
                self.store(result, row, at, batch)
