"""A plan for Blackwell's gather and scatter of four rows."""

import collections
import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from cutekit._planner import _explain, _tensor
from cutekit._planner._explain import Section
from cutekit._planner._inputs import Layouts, describe_tensor
from cutekit._planner._plan import tile_indices
from cutekit._planner._rows import RowPlan
from cutekit._planner._scheme import Instruction
from cutekit.core._errors import brief
from cutekit.core._tuples import show
from cutekit.tensormap import TensorMap, TmaError, Violation
from cutekit.tensormap._formats import format_of
from cutekit.tensormap._transfer import GATHERED_ROWS, SMEM_ALIGNMENT

_LISTED_INSTRUCTIONS = 8


class GatherPlan(RowPlan):
    """How to move any rows of a matrix to or from a tile. Make one with `plan_gather`."""

    __module__ = "cutekit.tma"

    def __init__(self, layouts: Layouts, multicast: int) -> None:
        if len(layouts.gmem.shape) != 2:
            problem = f"gmem has {len(layouts.gmem.shape)} modes, but only a matrix's rows can be gathered."
            raise TmaError("rank", layouts.gmem, problem, "Fold the other modes into the rows.")
        super().__init__(layouts, multicast, "columns")
        # Each instruction's first coordinates are its column and its first row, in the tile.
        self._groups = tuple(sorted(self._groups_of_four(), key=lambda group: group.smem_offset))
        if self._has_static_tensor:
            self.check(self.gmem.shape, self.gmem.stride)

    def _not_contiguous(self, stride: int) -> TmaError:
        problem = f"a row's elements are {stride} apart, and TMA gathers only contiguous rows."
        return TmaError("inner-stride", stride, problem, "Make the mode to gather along mode 0, and mode 1 contiguous.")

    def _groups_of_four(self) -> Iterator[Instruction]:
        columns, rows = self._matrix.box_dim
        pitch = max(int(columns * format_of(self.dtype).shared_size), self.swizzle_bytes)
        places: dict[tuple[int, int], dict[int, int]] = collections.defaultdict(dict)
        for (column, row), offset, cta in self._matrix.instructions():
            places[column, cta] |= {row + n: offset + n * pitch for n in range(rows)}
        for (column, cta), offsets in places.items():
            for row in sorted(offsets)[::GATHERED_ROWS]:
                if any(offsets.get(row + n) != offsets[row] + n * pitch for n in range(GATHERED_ROWS)):
                    problem = f"row {row} of the tile is not the first of four that follow each other in smem."
                    fix = f"Give the tile a multiple of {GATHERED_ROWS * self.multicast} rows, with no padding between."
                    raise TmaError("gather-rows", row, problem, fix)
                if offsets[row] % SMEM_ALIGNMENT:
                    problem = f"rows of {pitch} bytes put row {row} at byte {offsets[row]} of shared memory, and "
                    problem += f"each four must start on a multiple of {SMEM_ALIGNMENT}."
                    fix = f"Make the tile's rows a multiple of {SMEM_ALIGNMENT // GATHERED_ROWS} bytes."
                    raise TmaError("smem-dst-not-128B-aligned", offsets[row], problem, fix)
                yield Instruction((column, row), offsets[row], cta)

    def __repr__(self) -> str:
        return f"plan_gather({str(self.gmem)!r}, {str(self.smem)!r}, {self.dtype!r}, {self.multicast})"

    @property
    def box_dim(self) -> tuple[int, ...]:
        """The descriptor's box, which is one row. An instruction moves four."""
        return self._matrix.box_dim[0], 1

    @property
    def bytes_per_instruction(self) -> int:
        """The bytes in four boxes."""
        return GATHERED_ROWS * self._fields.box_bytes

    @property
    def _fields(self) -> TensorMap:
        return dataclasses.replace(self._matrix._fields, box_dim=self.box_dim)

    @property
    def descriptor(self) -> TensorMap:
        """The descriptor. A dynamic plan has none until `check` sees a tensor."""
        if not self._has_static_tensor:
            problem = f"the descriptor of {self.gmem} is known only at run time."
            raise TmaError("dynamic", self.gmem, problem, "Use plan.check(shape, strides, address).")
        return self.check(self.gmem.shape, self.gmem.stride)

    @property
    def warnings(self) -> list[Violation]:
        """What is legal but may not be meant, such as rows past whose end a scatter would write."""
        stores = (
            _tensor.store_faults(self.descriptor, self.gmem.shape, self.gmem.stride) if self._has_static_tensor else ()
        )
        return [*super().warnings, *stores]

    def instructions(self, rows: Sequence[int], column_tile: int = 0) -> list[Instruction]:
        """The instructions that move the matrix's `rows`, one for each row of the tile, in the order of shared memory.

        Each has five coordinates: a column and four rows. `column_tile` counts tiles along the rows.
        A row that the matrix lacks is gathered as zeros; a scatter drops one past the end, and traps at one below 0.
        """
        try:
            indices = list(map(operator.index, rows))
        except TypeError:
            indices = []
        if len(indices) != self.tile[0] or not all(-(2**31) <= row < 2**31 for row in indices):
            fix = f"Give {self.tile[0]} signed 32-bit integers, one for each row of the tile."
            raise TmaError("gather-rows", rows, f"rows is {brief(rows)}.", fix)
        start = self.tile[1] * tile_indices(column_tile, self._tiles(self.gmem.shape[1:], 1))[0]
        return [
            Instruction((start + column, *indices[row : row + GATHERED_ROWS]), offset, cta)
            for (column, row), offset, cta in self._groups
        ]

    def check(
        self, shape: Any, strides: Sequence[int] | None = None, address: int = 0, store: bool = False
    ) -> TensorMap:
        """As `Plan.check`."""
        shape, strides, address = describe_tensor(shape, strides, address, self.dtype)
        self._check_layout(shape, strides, store)
        return dataclasses.replace(self._matrix.check(shape, strides, address, store), box_dim=self.box_dim)

    def encode(self, tensor: Any, store: bool = False) -> Any:
        """As `Plan.encode`."""
        return self.check(tensor, store=store).encode(_tensor.gpu_address(tensor))

    def explain(self) -> str:
        """The descriptor, the instructions, any warnings, and where elements land. A notebook adds a picture."""
        picture = ["Where elements land", *_explain.landing_text(self._matrix)]
        return _explain.written(self._headline(), self._sections(), picture, self._repr_html_)

    def _repr_html_(self) -> str:
        from cutekit.views._tma import draw_landing, explanation_html

        pictures = {"Where elements land": [draw_landing(self._matrix)]}
        return explanation_html(self._headline(), self._sections(), pictures)

    def _headline(self) -> str:
        return f"TMA plan to gather or scatter {show(self.tile)} tiles of {self.dtype} {self.gmem}, with {self.smem}"

    def _sections(self) -> list[Section]:
        pitch = self.gmem.stride[0] and self.gmem.stride[0] * format_of(self.dtype).size
        descriptor = [
            ("dtype", self.dtype, ""),
            ("global_dim", _explain.shown(self.gmem.shape[::-1]), "columns and rows; past these a load brings zeros"),
            ("global_strides", _explain.shown((pitch,)), "in bytes"),
            ("box_dim", show(self.box_dim), "one row: the instruction names four, and each is a box of its own"),
            ("swizzle_bytes", str(self.swizzle_bytes), ""),
        ]
        instructions = [
            (
                f"instruction {n}",
                f"column + {column}, rows[{row}:{row + GATHERED_ROWS}], at byte {offset}"
                + f", from CTA {cta}" * (self.multicast > 1),
                "",
            )
            for n, ((column, row), offset, cta) in enumerate(self._groups[:_LISTED_INSTRUCTIONS])
        ]
        if len(self._groups) > _LISTED_INSTRUCTIONS:
            instructions.append(
                ("", f"and {len(self._groups) - _LISTED_INSTRUCTIONS} more: see plan.instructions()", "")
            )
        found = [
            Section("Descriptor", descriptor),
            Section("Each tile", list(_explain.each_tile(self))),
            Section("Instructions (.tile::gather4 and .tile::scatter4, which need Blackwell)", instructions),
            _explain.warning_section(self.warnings),
        ]
        return [section for section in found if section.rows]
