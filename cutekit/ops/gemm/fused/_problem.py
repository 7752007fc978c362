"""The geometry of a grouped, gated or quantising product, as a kernel sees it."""

import dataclasses
from dataclasses import dataclass

from cutekit._kernels.gemm.base import GemmSpec
from cutekit._kernels.gemm.fused import FusedSpec
from cutekit._kernels.gemm.fusion import Fusion
from cutekit._kernels.gemm.gather import Gather
from cutekit._kernels.gemm.groups import Ragged
from cutekit._kernels.gemm.operands import FusedOperands
from cutekit.device.epilogue import Epilogue, Store, Term
from cutekit.ops.gemm._checks import Options
from cutekit.ops.gemm._problem import TMA_ALIGNMENT, Problem
from cutekit.ops.gemm.fused._checks import Checked, FusedOptions

_GATHERED = ("a", "scale_a")


@dataclass(frozen=True)
class FusedProblem(Problem):
    """N is the output's width. If it is `ragged`, the batches are where a group ends and which group it is.

    `expected` is how long the cost model takes that mode to be, in all the groups together.
    """

    ragged: Ragged | None = None
    gather: Gather | None = None
    expected: int = 0

    @classmethod
    def describe(cls, checked: Checked, outputs: FusedOperands, options: FusedOptions) -> "FusedProblem":
        """`outputs` has every tensor that the kernel writes, among them those that are yet to be allocated."""
        written = {name: getattr(outputs, name) for name in ("out", "out_scale", "pre", "pre_up")}
        tensors, index = checked.views._replace(offsets=None, gather=None, **written), checked.views.gather
        if checked.rows_layout:  # Only the atoms of gathered buffers, which have four dimensions, begin with groups.
            tensors = tensors._replace(blocks_a=tensors.blocks_a.flatten(tensors.blocks_a.dim() // 4))
        plain = Options(None, options.elementwise, options.fast_accum, None, options.alpha_power)
        if checked.ragged is None:
            return cls.of(tensors, checked.result, plain)
        gather = None
        if index is not None:
            gather = Gather(index.element_size(), tensors.a.shape[-1] * tensors.a.element_size() % TMA_ALIGNMENT == 0)
        problem = dataclasses.replace(
            cls.unmerged(tensors, checked.result, plain), ragged=checked.ragged, gather=gather
        )
        (groups,), limit, windowed = problem.batches, problem.limit, {}
        for name, view in problem._present().items():
            row, column, group = view.strides
            windowed[name] = view._replace(strides=(row, column, problem._window_stride(name, row, column), group))
        each = options.expected_rows
        expected = limit if options.form == "offsets" else limit * groups // 2
        expected = expected if each is None else min(each, limit) * groups
        views = problem.views._replace(**windowed)
        return dataclasses.replace(problem, views=views, batches=(limit + 1, groups), expected=expected)

    def _window_stride(self, name: str, row: int, column: int) -> int:
        if self.ragged == "k":
            return column if name in "ab" else 0
        return row if "m" in self.modes(name) and not (self.gather and name in _GATHERED) else 0

    @property
    def limit(self) -> int:
        """The extent of the ragged mode."""
        return self.k if self.ragged == "k" else self.m

    @property
    def halves(self) -> int:
        """2 for a gated product, and else 1."""
        return 1 if self.views.b_up is None else 2

    def modes(self, name: str) -> str:
        return super().modes(name.removesuffix("_up"))

    def majors(self) -> tuple[int | None, int | None]:
        """A group may begin anywhere along the ragged mode, so that cannot be the contiguous one."""
        a, b = super().majors()
        if self.ragged == "k":
            a, b = (0 if x.suits_tma((rows, self.k), 0) else None for x, rows in ((self.a, self.m), (self.b, self.n)))
        elif self.ragged and a != 1:
            a = None
        up = self.views.b_up
        return a, b if up is None or (up.strides, up.misalignment) == (self.b.strides, 0) else None

    def can_overlap_tiles(self) -> tuple[bool, bool]:
        return False, False

    def store(self, tile_columns: int) -> Store:
        store = super().store(tile_columns // self.halves)
        if self.out.element_bytes == 1 and store != "tma":
            raise ValueError("A quantised out must have contiguous rows that start on 16 bytes. Pass a contiguous one.")
        return store

    def epilogue(self, store: Store) -> Epilogue:
        """Terms that may vary by row are always read so, since a single row would otherwise need another kernel."""
        epilogue, terms = super().epilogue(store), {}
        for name in ("scale_a", "c"):
            if term := getattr(epilogue.terms, name):
                terms[name] = dataclasses.replace(term, by_row=True)
        return dataclasses.replace(epilogue, terms=epilogue.terms._replace(**terms))

    def spec(self, tile_columns: int) -> GemmSpec:
        views, plain = self.views, super().spec(tile_columns)
        weights = views.row_weights and Term(views.row_weights.dtype, by_row=True, by_column=False)
        fusion = Fusion(self.halves == 2, views.pre is not None, weights)
        has_fusion = fusion != Fusion() or views.out_scale is not None
        fields = plain.a, plain.b, plain.epilogue, plain.promote
        return FusedSpec(*fields, self.ragged, self.gather, fusion if has_fusion else None)
