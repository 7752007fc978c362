"""A product's geometry as a kernel sees it: A is (M, K), B is (N, K), and batch dimensions are few."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from cutekit._kernels.gemm.base import GemmSpec, OperandSpec
from cutekit._kernels.gemm.operands import BLOCKS
from cutekit._kernels.gemm.tmem_scales import FP4_PAIRS
from cutekit.device.epilogue import Epilogue, Store, Term, Terms
from cutekit.device.ptx import TYPE_BYTES
from cutekit.ops._tensors import FP4_TYPE, dtype_name
from cutekit.ops.gemm._block_scaled import is_flat
from cutekit.ops.gemm._checks import MAX_EXTENT, SCALES, Options, Result

TMA_ALIGNMENT = 16
_MAX_SCATTERED_COLUMNS = 32  # A tile this narrow is stored faster straight from registers.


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
        dtype = FP4_PAIRS if tensor.dtype == FP4_TYPE else dtype_name(tensor.dtype)
        return cls(dtype, (row, column, *batches[::-1]), tensor.data_ptr() % TMA_ALIGNMENT)

    @property
    def element_bytes(self) -> int:
        """Bytes in one element."""
        return TYPE_BYTES.get(self.dtype, 1)  # It lacks only float8_e8m0fnu.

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
    """`views` has a `View` for each operand that is present, over the two modes that `modes` gives it."""

    m: int
    n: int
    k: int
    batches: tuple[int, ...]
    views: Any  # `Operands`
    scale_rows: tuple[int, int] | None  # of A and of B that share a block scale
    fast_accum: bool
    alpha_power: int
    activation: Any

    @classmethod
    def of(cls, tensors: Any, result: Result, options: Options) -> Any:
        """The product of checked tensors, among them `out`."""
        return cls.unmerged(tensors, result, options)._merged()

    @classmethod
    def unmerged(cls, tensors: Any, result: Result, options: Options) -> Any:
        """The same with the caller's batch dimensions."""
        (*batches, m, n), k = result.shape, tensors.a.shape[-1]
        if max(m, n, k) > MAX_EXTENT:
            raise ValueError(f"M, N and K are {m}, {n} and {k}, and the limit is {MAX_EXTENT}. Split the product.")
        blocks = {name: x for name in BLOCKS if (x := getattr(tensors, name, None)) is not None}
        flat = {name: x[..., None, :] for name, x in blocks.items() if is_flat(name, x, tensors.a, n)}
        tensors = tensors._replace(**flat)
        views = tensors._make(None if x is None else View.of(x, len(result.shape)) for x in tensors)
        settings = options.fast_accum, options.alpha_power, options.activation
        problem = cls(m, n, k, tuple(batches[::-1]), views, result.scale_rows, *settings)
        return problem._transposing("nk")  # The caller's B is (K, N).

    def modes(self, name: str) -> str:
        """The modes that an operand's rows and columns run along. Block scales lie as their operands do."""
        owners = {"scale_a": "a", "scale_b": "b"} if self.scale_rows else {}
        return {"a": "mk", "b": "nk", "blocks_a": "mk", "blocks_b": "nk"}.get(owners.get(name, name), "mn")

    def extents(self, name: str) -> tuple[int, int]:
        """The extents of those modes."""
        rows, columns = (getattr(self, mode) for mode in self.modes(name))
        return rows, columns

    @property
    def a(self) -> View:
        """A, which is (M, K)."""
        return self.views.a

    @property
    def b(self) -> View:
        """B, which is (N, K)."""
        return self.views.b

    @property
    def out(self) -> View:
        """The output, which is (M, N)."""
        return self.views.out

    @property
    def block_scale(self) -> str | None:
        """The type of the scales of MX or NVFP4. With FP4, K counts pairs of elements."""
        return self.views.blocks_a and self.views.blocks_a.dtype

    @property
    def batch_count(self) -> int:
        """Matrices in the batch."""
        return math.prod(self.batches)

    @property
    def least_splits(self) -> int:
        """Along K, of every tile, for accuracy's sake."""
        return 1

    def _present(self) -> dict[str, View]:
        return {name: view for name, view in self.views._asdict().items() if view is not None}

    def _transposing(self, modes: str) -> "Problem":
        changed = {name: view.transposed() for name, view in self._present().items() if self.modes(name) == modes}
        return dataclasses.replace(self, views=self.views._replace(**changed))

    def _merged(self) -> "Problem":
        """Folds batches into M, or into each other, wherever every tensor allows, and puts the largest first."""
        present = self._present()
        has_m = ["m" in self.modes(name) for name in present]
        runs = [(self.m, [view.strides[0] * has for view, has in zip(present.values(), has_m, strict=True)])]
        for mode, extent in enumerate(self.batches, 2):
            strides, (inner_extent, inner) = [view.strides[mode] for view in present.values()], runs[-1]
            follows = all(outer == inner_extent * step for outer, step in zip(strides, inner, strict=True))
            becomes_m = inner_extent == 1 and all(has or not step for has, step in zip(has_m, strides, strict=True))
            if extent == 1:
                continue
            is_padded = self.block_scale and len(runs) == 1  # Each matrix's blocked scales end in whole atoms.
            if (follows or becomes_m) and not is_padded and inner_extent * extent <= MAX_EXTENT:
                runs[-1] = inner_extent * extent, strides if becomes_m else inner
            else:
                runs.append((extent, strides))
        (m, rows), *batches = runs
        batches = sorted(batches, key=lambda run: -run[0]) + [(1, [0] * len(present))] * (2 - len(batches))
        for at, (name, view) in enumerate(present.items()):
            row = rows[at] if has_m[at] else view.strides[0]
            present[name] = view._replace(strides=(row, view.strides[1], *(strides[at] for _, strides in batches)))
        return dataclasses.replace(
            self, m=m, batches=tuple(n for n, _ in batches), views=self.views._replace(**present)
        )

    def transposed(self) -> "Problem":
        """The same product with the operands' roles exchanged, which computes the transposed output."""
        views = self._transposing("mn").views.swapped()
        scale_rows = self.scale_rows and (self.scale_rows[1], self.scale_rows[0])
        return dataclasses.replace(self, m=self.n, n=self.m, views=views, scale_rows=scale_rows)

    def majors(self) -> tuple[int | None, int | None]:
        """For A and B, the mode along which TMA can load it, or None if it must be repacked first."""
        choices = (1,) if self.a.element_bytes == 1 else (1, 0)
        a, b = (
            next((major for major in choices if view.suits_tma((rows, self.k), major)), None)
            for view, rows in ((self.a, self.m), (self.b, self.n))
        )
        return a, b

    def store(self, tile_columns: int) -> Store:
        """How the output is stored. A TMA store clips at 16 bytes, so it needs rows that end on such a boundary."""
        extents, major, size = (self.m, self.n), int(not self.out.is_column_major), self.out.element_bytes
        if tile_columns % 16 or not self.out.strides[1]:
            return "scatter"
        suits_tma = self.out.suits_tma(extents, major) and extents[major] * size % TMA_ALIGNMENT == 0
        if major == 1:
            return "tma" if suits_tma else "rows"
        return "columns" if suits_tma and size == 2 and tile_columns > _MAX_SCATTERED_COLUMNS else "scatter"

    def can_overlap_tiles(self) -> tuple[bool, bool]:
        """Along M and N. Not with `c`, which may be the output itself, nor where a block of rows shares a scale."""
        a, b = (self.views.c is None and rows == 1 and not self.block_scale for rows in self.scale_rows or (1, 1))
        return a, b

    def epilogue(self, store: Store) -> Epilogue:
        """Block scales are not among the epilogue's terms, since the mainloop applies them."""
        terms = {
            name: Term(view.dtype, bool(view.strides[0]), bool(view.strides[1]))
            for name, view in self.views.terms._asdict().items()
            if view is not None and self.modes(name) == "mn"
        }
        if c := terms.get("c"):  # It may be the output, which warps past the edge must not read while it is written.
            terms["c"] = Term(c.dtype, c.by_row or self.m == 1, c.by_column or self.n == 1)
        power = self.alpha_power
        # Sums of FP8 products lie too near 1 to bring an extreme product of scales back into range.
        has_factors = power + sum(name in terms for name in SCALES) > 1
        guard_range = power == 2 or has_factors and self.a.element_bytes in (2, 4)
        return Epilogue(self.out.dtype, store, power, Terms(**terms), self.activation, guard_range)

    def spec(self, tile_columns: int) -> GemmSpec:
        """What a kernel for this product is compiled from."""
        sides = zip((self.a, self.b), self.majors(), self.scale_rows or (None, None), strict=True)
        a, b = (
            OperandSpec(view.dtype, 1 if major is None else major, rows, self.block_scale)
            for view, major, rows in sides
        )
        promote = bool(self.scale_rows) or self.a.element_bytes == 1 and not (self.fast_accum or self.block_scale)
        return GemmSpec(a, b, self.epilogue(self.store(tile_columns)), promote)
