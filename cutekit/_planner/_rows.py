"""What im2col and gather plans share: a tile whose rows come from scattered places in global memory."""

import abc
import operator
from typing import Any

from cutekit._planner import _tensor
from cutekit._planner._inputs import DynamicLayout, Layouts, read_request
from cutekit._planner._plan import Plan
from cutekit.core._tuples import leaves, product, show
from cutekit.tensormap import TmaError, Violation

_ANY_MATRIX = DynamicLayout((None, None), (None, None))


def _of_the_matrix(name: str) -> Any:
    return property(operator.attrgetter(f"_matrix.{name}"), doc=f"As `Plan.{name}`.")


class RowPlan(abc.ABC):
    """Rows land in shared memory just as those of a plain matrix do, so a tiled plan decides that side."""

    def __init__(self, layouts: Layouts, multicast: int, columns: str) -> None:
        gmem = layouts.gmem
        if leaves(gmem.shape) != list(gmem.shape):
            raise TmaError("rank", gmem, f"gmem, {gmem}, has nested modes.", "Flatten it.")
        request, address, stages = read_request(layouts._replace(gmem=_ANY_MATRIX), None, multicast)
        if len(request.tile) != 2:
            problem = f"smem's modes have sizes {show(request.tile)}, but a tile is a matrix."
            raise TmaError("tile-shape", request.tile, problem, f"Give smem a mode of rows, and then one of {columns}.")
        self._gmem, self._matrix = gmem, Plan(request, address, stages)
        if self._matrix.dim_modes[0] != 1:
            problem = f"smem is contiguous along mode 0, but TMA moves runs of {columns}, and cannot transpose them."
            raise TmaError("inner-stride", request.smem, problem, "Make smem contiguous along mode 1.")
        if len(gmem.stride) > 1 and (stride := gmem.stride[1]) is not None and stride != 1 and gmem.shape[1] != 1:
            raise self._not_contiguous(stride)

    @abc.abstractmethod
    def _not_contiguous(self, stride: int) -> TmaError:
        """The refusal of a tensor whose mode 1 has this stride."""

    def _key(self) -> tuple[Any, ...]:
        return type(self), self._gmem, self._matrix

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowPlan) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    @property
    def gmem(self) -> Any:
        """The global layout: a `Layout` or a `DynamicLayout`."""
        return self._gmem

    smem = _of_the_matrix("smem")
    stages = _of_the_matrix("stages")
    tile = _of_the_matrix("tile")
    dtype = _of_the_matrix("dtype")
    multicast = _of_the_matrix("multicast")
    address = _of_the_matrix("address")
    swizzle_bytes = _of_the_matrix("swizzle_bytes")
    bytes_per_tile = _of_the_matrix("bytes_per_tile")
    smem_bytes = _of_the_matrix("smem_bytes")
    smem_alignment = _of_the_matrix("smem_alignment")

    @property
    def warnings(self) -> list[Violation]:
        """What is legal but may not be meant."""
        return self._matrix.warnings

    @property
    def _has_static_tensor(self) -> bool:
        return None not in (*self._gmem.shape, *self._gmem.stride)

    def _check_layout(self, shape: tuple[int, ...], strides: tuple[int, ...], store: bool) -> None:
        if len(shape) == len(strides) == len(self._gmem.shape) and strides[1] != 1 and shape[1] > 1:
            raise self._not_contiguous(strides[1])
        _tensor.check_matches(self._gmem, shape, strides)
        if store and self.multicast > 1:
            raise TmaError("multicast", self.multicast, "a store cannot be multicast.", "Plan stores with multicast=1.")

    def _tiles(self, extents: tuple[int | None, ...], mode: int) -> int | None:
        """How many tiles cover the product of `extents`, along a mode of the tile."""
        return None if None in extents else -(-product(extents) // self.tile[mode])
