"""A plan for tiled mode."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from cutekit._planner import _cute, _explain, _tensor
from cutekit._planner._faults import COORDINATE_LIMIT
from cutekit._planner._inputs import Request, describe_tensor
from cutekit._planner._repair import repair
from cutekit._planner._scheme import Instruction, moved
from cutekit._planner._stages import Stages
from cutekit._planner._tiling import flatten_uneven_modes, make_tiling, recast
from cutekit.core._errors import brief
from cutekit.core._tuples import IntTuple, leaves, product, show, unflatten
from cutekit.tensormap import TensorMap, TmaError, Violation
from cutekit.tensormap._transfer import SMEM_ALIGNMENT


class Plan:
    """How to move any tile of a tensor. Make one with `plan`. Plans are equal if their arguments are."""

    __module__ = "cutekit.tma"
    _stages = Stages()  # for plans that were pickled without any

    def __init__(self, request: Request, address: int | None = None, stages: Stages = Stages()) -> None:  # noqa: B008
        self._request, self._address, self._stages = request, address, stages
        planned = flatten_uneven_modes(request)
        plain = make_tiling(planned)
        tiling = recast(plain, request.internal_dtype) or plain
        steps = _cute.basis_steps(planned, tiling)
        scheme, fault = _cute.cute_scheme(tiling, steps["tma_gbasis"])
        if fault:
            repaired = repair(tiling)
            if repaired is None:
                raise fault.error()
            scheme, steps["tma_gbasis"] = repaired, _cute.tma_gbasis(repaired)
        steps["gmem_tma_basis_stride"] = _cute.basis_stride(planned, scheme)
        if not fault:
            steps |= _cute.partition_steps(planned, steps, tiling)
        self._scheme, self._steps, self._repaired = scheme, steps, fault
        self._plain, self._uncut = plain, tiling  # before the recast, and before the repair
        self._shape = planned.gmem.shape
        self._grid = unflatten((mode.tiles for mode in plain.modes), self._shape)
        _tensor.check_address(address or 0, request.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._request == other._request

    def __hash__(self) -> int:
        return hash(self._request)

    def __repr__(self) -> str:
        gmem, smem, tile, dtype, multicast, internal = self._request
        return f"plan({str(gmem)!r}, {str(smem)!r}, {tile}, {dtype!r}, {multicast}, {internal!r})"

    @property
    def gmem(self) -> Any:
        """The global layout: a `Layout` or a `DynamicLayout`."""
        return self._request.gmem

    @property
    def smem(self) -> Any:
        """The shared layout as it was given, less any mode of stages: a `Layout` or a `SwizzledLayout`."""
        return self._request.smem

    @property
    def stages(self) -> int:
        """How many pipeline stages the given shared layout had. The plan moves the tile of one."""
        return self._stages.tiles

    @property
    def tile(self) -> tuple[IntTuple, ...]:
        """The tile's shape."""
        return self._request.tile

    @property
    def dtype(self) -> str:
        """The name of the tensor's type."""
        return self._request.dtype

    @property
    def multicast(self) -> int:
        """How many CTAs receive each tile, and share the work of loading it."""
        return self._request.multicast

    @property
    def address(self) -> int | None:
        """The address of the array that was planned on, if one was."""
        return self._address

    @property
    def steps(self) -> Mapping[str, Any]:
        """Every intermediate, in order, under its name in C++ CuTe."""
        return MappingProxyType(self._steps)

    @property
    def repaired(self) -> Violation | None:
        """What is wrong with the descriptor of C++ CuTe, or None if this plan is the same as CuTe's."""
        return self._repaired

    @property
    def warnings(self) -> list[Violation]:
        """What is legal but may not be meant, such as rows past whose end a store would write."""
        return list(_explain.warnings(self))

    @property
    def descriptor(self) -> TensorMap:
        """The descriptor. A dynamic plan has none until `check` sees a tensor."""
        if not self._scheme.tiling.is_static:
            problem = f"the descriptor of {self.gmem} is known only at run time."
            raise TmaError("dynamic", self.gmem, problem, "Use plan.check(shape, strides, address).")
        return self._scheme.descriptor()

    @property
    def box_dim(self) -> tuple[int, ...]:
        """What one instruction moves, after the multicast split, innermost dimension first."""
        return self._scheme.box_dim

    @property
    def swizzle_bytes(self) -> int:
        """The swizzle's span: 0, 32, 64 or 128."""
        return self._scheme.tiling.span

    @property
    def bytes_per_instruction(self) -> int:
        """The bytes in the box, after the multicast split."""
        return int(math.prod(self.box_dim) * self._scheme.tiling.itemsize)

    @property
    def bytes_per_tile(self) -> int:
        """The bytes that reach each CTA, without the gaps of packed types, and so what its barrier must expect."""
        return self.bytes_per_instruction * self.multicast * math.prod(axis.size for axis in self._scheme.repeats)

    @property
    def smem_bytes(self) -> int:
        """The size of a tile's buffer, with its padding."""
        t = self._scheme.tiling
        end = math.ceil(t.shared_itemsize + sum((piece.size - 1) * piece.smem for piece in t.pieces))
        return end + -end % max(t.span, 1)

    @property
    def smem_alignment(self) -> int:
        """The alignment that a tile's buffer needs, for elements to land where `smem` says."""
        return max(SMEM_ALIGNMENT, self._request.swizzle.period)

    @property
    def grid(self) -> tuple[IntTuple, ...]:
        """The number of tiles along each mode of the tensor; None where that is known only at run time."""
        return self._grid

    @property
    def dim_modes(self) -> tuple[int, ...]:
        """For each dimension of the descriptor, the flattened mode of `gmem` that it walks.

        Dynamic plans always have this; a static plan that merges or cuts modes raises `TmaError`.
        """
        dims = self._scheme.dims
        if any(len(dim) > 1 for dim in dims) or len(self._scheme.tiling.modes) != len(leaves(self.gmem.shape)):
            problem = f"the dimensions {self._steps['tma_gbasis']} are not one for each mode."
            raise TmaError("merged-modes", self.gmem, problem, "Use plan.descriptor and plan.instructions.")
        return tuple(dim[0].mode for dim in dims)

    def instructions(self, tile_coord: Any = ()) -> list[Instruction]:
        """The instructions that move one tile, of all the multicast's CTAs, in the order of shared memory.

        `tile_coord` counts tiles along each mode of `gmem`, batch modes included. Those it leaves out are 0.
        """
        indices = tile_indices(tile_coord if isinstance(tile_coord, (tuple, list)) else (tile_coord,), self._grid)
        corner = self._scheme.corner([n * mode.tile for n, mode in zip(indices, self._plain.modes, strict=True)])
        found = [first._replace(coords=moved(first.coords, corner)) for first in self._scheme.instructions]
        if max(found[-1].coords) >= COORDINATE_LIMIT:
            problem = f"tile {tile_coord} is at {found[-1].coords}, but an instruction's coordinates stop at 2^31 - 1."
            raise TmaError("coordinates", found[-1].coords, problem, "Split that mode in two.")
        return found

    @property
    def _fields(self) -> TensorMap:
        """The descriptor, in which extents and strides that are known only at run time count as 1 and 0."""
        return self._scheme.descriptor()

    def _corner(self, origin: Sequence[Any]) -> list[Any]:
        """The coordinates of the tile whose first element is at `origin`, which may hold a kernel's run-time values."""
        return self._scheme.corner(_leaf_coordinates(tuple(origin), self._shape))

    def check(
        self, shape: Any, strides: Sequence[int] | None = None, address: int = 0, store: bool = False
    ) -> TensorMap:
        """The descriptor for a real tensor, or `TmaError` if the plan cannot move it.

        Give the flat shape, the strides in elements and the address, or in their place a torch or NumPy array.
        With `store`, also refuse a tensor outside which a store would write, or whose elements overlap.
        """
        shape, strides, address = describe_tensor(shape, strides, address, self.dtype)
        _tensor.check_address(address, self.dtype)
        return _checked(self, shape, strides, store)

    def encode(self, tensor: Any, store: bool = False) -> Any:
        """Check a torch tensor on the GPU against the plan, and return its `cuda.bindings.driver.CUtensorMap`."""
        return self.check(tensor, store=store).encode(_tensor.gpu_address(tensor))

    def explain(self) -> str:
        """Each step with its reason, the descriptor, the instructions and any warnings. A notebook adds a picture."""
        return _explain.explain(self)

    def _repr_html_(self) -> str:
        from cutekit.views._tma import plan_html

        return plan_html(self)


@functools.lru_cache(maxsize=4096)
def _checked(plan: Plan, shape: tuple[int, ...], strides: tuple[int, ...], store: bool) -> TensorMap:
    _tensor.check_matches(plan.gmem, shape, strides)
    descriptor = _tensor.descriptor_for(plan._scheme, plan.dtype, shape, strides)
    if store and plan.multicast > 1:
        raise TmaError("multicast", plan.multicast, "a store cannot be multicast.", "Plan stores with multicast=1.")
    for violation in _tensor.store_faults(descriptor, shape, strides) if store else ():
        raise violation.error()
    return descriptor


def tile_indices(coord: Any, grid: IntTuple) -> list[int]:
    """The tile's index along each leaf of `grid`. One index for a nested mode runs through its first part fastest."""
    counts = leaves(grid)
    if isinstance(coord, (tuple, list)) and isinstance(grid, tuple) and len(coord) <= len(grid):
        return [n for i, mode in enumerate(grid) for n in tile_indices(coord[i] if i < len(coord) else 0, mode)]
    if not hasattr(coord, "__index__") or coord < 0 or (None not in counts and coord >= product(grid)):
        problem = f"{brief(coord)} is not among the {show(grid).replace('None', '?')} tiles of its mode."
        raise TmaError("tile-coordinate", coord, problem, "Count tiles, not elements, from 0.")
    return _leaf_coordinates(operator.index(coord), grid)


def _leaf_coordinates(coord: Any, shape: IntTuple) -> list[Any]:
    if isinstance(coord, (tuple, list)):
        if not isinstance(shape, tuple) or len(coord) != len(shape):
            problem = (
                f"a coordinate with {len(coord)} entries does not fit the shape {show(shape).replace('None', '?')}."
            )
            raise TmaError("tile-coordinate", len(coord), problem, "Give one entry for each mode.")
        return [leaf for part, mode in zip(coord, shape, strict=True) for leaf in _leaf_coordinates(part, mode)]
    found = []
    for extent in leaves(shape)[:-1]:
        found.append(coord % extent)
        coord = coord // extent
    return [*found, coord]
