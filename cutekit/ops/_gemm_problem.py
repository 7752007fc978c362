"""A product's geometry as a kernel sees it: A is (M, K), B is (N, K), and batch dimensions are few."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from cutekit._gemm import GemmSpec, Operand
from cutekit._gemm_scales import SCALE_BLOCK
from cutekit.device._epilogue import Epilogue, Store, Term
from cutekit.device._memory import ELEMENT_BYTES
from cutekit.ops._gemm_checks import MAX_EXTENT, Inputs, Result
from cutekit.ops._tensors import dtype_name

TMA_ALIGNMENT = 16
_MAX_SCATTERED_COLUMNS = 32  # So few leave registers sooner than they would pass through shared memory.


class View(NamedTuple):
    """Strides in elements, for the two matrix modes and then the batches, innermost first; 0 for an extent of 1."""

    dtype: str
    strides: tuple[int, ...]
    misalignment: int

    @classmethod
    def of(cls, tensor: Tensor, rank: int) -> "View":
        """The tensor, broadcast to `rank` dimensions."""
        strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        *batches, row, column = [0] * (rank - tensor.dim()) + strides
        return cls(dtype_name(tensor.dtype), (row, column, *batches[::-1]), tensor.data_ptr() % TMA_ALIGNMENT)

    @property
    def element_bytes(self) -> int:
        """Bytes in one element."""
        return ELEMENT_BYTES[self.dtype]

    @property
    def is_column_major(self) -> bool:
        """Whether neighbours down a column are closer than those along a row."""
        return 0 < self.strides[0] < self.strides[1]

    def transposed(self) -> "View":
        """The matrix modes exchanged."""
        return self._replace(strides=(self.strides[1], self.strides[0], *self.strides[2:]))

    def suits_tma(self, extents: tuple[int, int], major: int) -> bool:
        """Whether TMA can address the view with that mode as its contiguous one."""
        others = (stride for mode, stride in enumerate(self.strides) if mode != major)
        aligned = not self.misalignment and all(stride * self.element_bytes % TMA_ALIGNMENT == 0 for stride in others)
        return aligned and (self.strides[major] == 1 or extents[major] == 1)


@dataclass(frozen=True)
class Problem:
    """`terms` are scale_a, scale_b, c and bias, each over (M, N), except that block scales are over (rows, K)."""

    m: int
    n: int
    k: int
    batches: tuple[int, ...]
    a: View
    b: View
    out: View
    terms: tuple[View | None, ...]
    scale_rows: tuple[int, int] | None
    fast_accum: bool
    has_alpha: bool
    activation: Any

    @classmethod
    def of(cls, inputs: Inputs, out: Tensor, result: Result, **options: Any) -> "Problem":
        """The product of checked tensors."""
        *batches, m, n = result.shape
        if max(m, n, inputs.a.shape[-1]) > MAX_EXTENT:
            raise ValueError(
                f"M, N and K are {m}, {n} and {inputs.a.shape[-1]}, and the limit is {MAX_EXTENT}. Split the product."
            )
        a, b, *terms = (None if x is None else View.of(x, len(result.shape)) for x in inputs)
        assert a is not None and b is not None
        if result.block_scaled and terms[1] is not None:
            terms[1] = terms[1].transposed()
        scale_rows = (1, SCALE_BLOCK) if result.block_scaled else None
        views = a, b.transposed(), View.of(out, len(result.shape)), tuple(terms)
        return cls(m, n, inputs.a.shape[-1], tuple(batches[::-1]), *views, scale_rows, **options)._merged()

    @property
    def batch_count(self) -> int:
        """Matrices in the batch."""
        return math.prod(self.batches)

    @property
    def views(self) -> tuple[View | None, ...]:
        """A, B, the output and the terms."""
        return self.a, self.b, self.out, *self.terms

    def _merged(self) -> "Problem":
        """Folds batches into M, or into each other, wherever every tensor allows, and puts the largest first."""
        lacks_m = {1, 4} if self.scale_rows else {1}  # B, and its block scales
        present = [(i, view) for i, view in enumerate(self.views) if view is not None]
        runs = [(self.m, [0 if i in lacks_m else view.strides[0] for i, view in present])]
        for mode, extent in enumerate(self.batches, 2):
            strides, (inner_extent, inner) = [view.strides[mode] for _, view in present], runs[-1]
            follows = all(outer == inner_extent * step for outer, step in zip(strides, inner, strict=True))
            becomes_m = inner_extent == 1 and not any(
                s for (i, _), s in zip(present, strides, strict=True) if i in lacks_m
            )
            if extent == 1:
                continue
            if (follows or becomes_m) and inner_extent * extent <= MAX_EXTENT:
                runs[-1] = inner_extent * extent, strides if becomes_m else inner
            else:
                runs.append((extent, strides))
        (m, rows), *batches = runs
        batches = sorted(batches, key=lambda run: -run[0]) + [(1, [0] * len(present))] * (2 - len(batches))
        views = list(self.views)
        for at, (i, view) in enumerate(present):
            row = view.strides[0] if i in lacks_m else rows[at]
            views[i] = view._replace(strides=(row, view.strides[1], *(strides[at] for _, strides in batches)))
        changes: dict[str, Any] = {"a": views[0], "b": views[1], "out": views[2], "terms": tuple(views[3:])}
        return dataclasses.replace(self, m=m, batches=tuple(extent for extent, _ in batches), **changes)

    def transposed(self) -> "Problem":
        """The same product with the operands' roles exchanged, which computes the transposed output."""
        scale_a, scale_b, c, bias = self.terms
        if not self.scale_rows:
            scale_a, scale_b = (view and view.transposed() for view in (scale_a, scale_b))
        terms = scale_b, scale_a, c and c.transposed(), bias and bias.transposed()
        scale_rows = self.scale_rows and (self.scale_rows[1], self.scale_rows[0])
        return dataclasses.replace(
            self, m=self.n, n=self.m, a=self.b, b=self.a, out=self.out.transposed(), terms=terms, scale_rows=scale_rows
        )

    def majors(self) -> tuple[int | None, int | None]:
        """For A and B, the mode along which TMA can load it, or None if it must be repacked first."""
        choices = (1,) if self.a.element_bytes == 1 else (1, 0)
        a, b = (
            next((major for major in choices if view.suits_tma((rows, self.k), major)), None)
            for view, rows in ((self.a, self.m), (self.b, self.n))
        )
        return a, b

    def store(self, tile_columns: int) -> Store:
        """The epilogue's way out. A TMA store clips at 16 bytes, so it needs rows that end on such a boundary."""
        extents, major, size = (self.m, self.n), int(not self.out.is_column_major), self.out.element_bytes
        if tile_columns % 16 or not self.out.strides[1]:
            return "scatter"
        suits_tma = self.out.suits_tma(extents, major) and extents[major] * size % TMA_ALIGNMENT == 0
        if major == 1:
            return "tma" if suits_tma else "rows"
        return "columns" if suits_tma and size == 2 and tile_columns > _MAX_SCATTERED_COLUMNS else "scatter"

    def can_overlap_tiles(self) -> tuple[bool, bool]:
        """Along M and N. Not with `c`, which may be the output itself, nor where a block of rows shares a scale."""
        a, b = (self.terms[2] is None and rows == 1 for rows in self.scale_rows or (1, 1))
        return a, b

    def epilogue_terms(self) -> tuple[Term | None, ...]:
        """What the epilogue reads. Block scales are not among that, since they apply while the sums are made."""
        views = (None, None, *self.terms[2:]) if self.scale_rows else self.terms
        return tuple(view and Term(view.dtype, bool(view.strides[0]), bool(view.strides[1])) for view in views)

    def spec(self, tile_columns: int) -> GemmSpec:
        """What a kernel for this product is compiled from."""
        sides = zip((self.a, self.b), self.majors(), self.scale_rows or (None, None), strict=True)
        a, b = (Operand(view.dtype, 1 if major is None else major, rows) for view, major, rows in sides)
        terms = self.epilogue_terms()
        epilogue = Epilogue(self.out.dtype, self.store(tile_columns), self.has_alpha, terms, self.activation)
        promote = self.a.element_bytes == 1 and (bool(self.scale_rows) or not self.fast_accum)
        return GemmSpec(a, b, epilogue, promote)
