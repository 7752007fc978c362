"""A plan for im2col mode: the tiles of the matrix that turns a convolution into a product."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cutekit._planner import _explain_im2col, _tensor
from cutekit._planner._convolution import Convolution
from cutekit._planner._faults import COORDINATE_LIMIT, stride_faults
from cutekit._planner._inputs import Layouts, describe_tensor
from cutekit._planner._plan import tile_indices
from cutekit._planner._rows import RowPlan
from cutekit._planner._tiling import Mode, harmless_stride
from cutekit.core._errors import brief
from cutekit.tensormap import Im2colMap, TensorMap, TmaError
from cutekit.tensormap._formats import format_of
from cutekit.tensormap._transfer import gathered_pixels

if TYPE_CHECKING:
    from cutekit.views import Picture


class Im2colInstruction(NamedTuple):
    """One im2col instruction of a tile."""

    coords: tuple[int, ...]  # the first channel, and the filter's base for the first pixel: (c, w, h, d, n)
    smem_offset: int  # in bytes from the start of the tile's buffer, before the swizzle
    cta: int  # the multicast rank that issues it
    offsets: tuple[int, ...]  # of the tap, width first


class Im2colPlan(RowPlan):
    """How to gather what one filter tap reads, for a tile of (output pixels, channels). Make one with `plan_im2col`.

    Output pixels are numbered as a channels-last output stores them: along the width first, and the batch last.
    """

    __module__ = "cutekit.tma"

    def __init__(self, layouts: Layouts, convolution: Convolution | None, multicast: int) -> None:
        if not 3 <= len(layouts.gmem.shape) <= 5:
            problem = f"gmem has {len(layouts.gmem.shape)} modes; im2col takes a batch, channels and 1 to 3 of space."
            raise TmaError("rank", layouts.gmem, problem, "Give it as (N, C, W), (N, C, H, W) or (N, C, D, H, W).")
        super().__init__(layouts, multicast, "channels")
        self._convolution = convolution
        if convolution is not None:
            _check_convolution(convolution, self.spatial_rank)
        if self._is_static:
            self.check(self.gmem.shape, self.gmem.stride)

    def _not_contiguous(self, stride: int) -> TmaError:
        problem = f"a pixel's channels, mode 1, are {stride} elements apart; im2col needs them contiguous."
        fix = "Give the modes as (N, C, ...), of a tensor stored channels last: x.movedim(1, -1).contiguous()"
        return TmaError("inner-stride", stride, problem, fix + ".movedim(-1, 1).")

    def _key(self) -> tuple[Any, ...]:
        return *super()._key(), self._convolution

    def __repr__(self) -> str:
        layouts = f"{str(self.gmem)!r}, {str(self.smem)!r}"
        return f"plan_im2col({layouts}, {self._convolution}, dtype={self.dtype!r}, multicast={self.multicast})"

    @property
    def convolution(self) -> Convolution | None:
        """The filter, stride, padding and dilation, or None if they are known only at run time."""
        return self._convolution

    @property
    def spatial_rank(self) -> int:
        """The number of spatial dimensions."""
        return len(self.gmem.shape) - 2

    @property
    def box_dim(self) -> tuple[int, ...]:
        """The channels and the pixels that one instruction moves, after the multicast split."""
        return self._matrix.box_dim

    @property
    def bytes_per_instruction(self) -> int:
        """The bytes in those."""
        return self._matrix.bytes_per_instruction

    @property
    def _fields(self) -> TensorMap:
        return self._matrix._fields

    @property
    def _is_static(self) -> bool:
        return self._has_static_tensor and self._convolution is not None

    def _static_convolution(self, what: str) -> Convolution:
        if self._convolution is None or not self._has_static_tensor:
            fix = "Plan with a real tensor and a filter, or use plan.check(tensor, convolution=...)."
            raise TmaError("dynamic", self.gmem, f"this plan's {what} known only at run time.", fix)
        return self._convolution

    @property
    def descriptor(self) -> Im2colMap:
        """The descriptor. A dynamic plan has none until `check` sees a tensor."""
        self._static_convolution("descriptor is")
        return self.check(self.gmem.shape, self.gmem.stride)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The batch, and the output's spatial extents. Their product is the number of output pixels."""
        return self.gmem.shape[0], *self._static_convolution("output is").output_shape(self.gmem.shape[2:])

    @property
    def grid(self) -> tuple[int | None, int | None]:
        """The number of tiles along the output pixels and the channels; None where that is known only at run time."""
        return self._tiles(self.output_shape if self._is_static else (None,), 0), self._tiles(self.gmem.shape[1:2], 1)

    def instructions(self, tile_coord: Any = (), tap: Any = 0) -> list[Im2colInstruction]:
        """The instructions that load one tile for one tap, of all the multicast's CTAs, in the order of shared memory.

        `tile_coord` counts tiles along the output pixels and the channels. `tap` is a number or an index in the filter.
        """
        convolution = self._static_convolution("instructions are")
        coord = tile_coord if isinstance(tile_coord, (tuple, list)) else (tile_coord,)
        offsets, outputs = convolution.offsets(tap), self.output_shape[:0:-1]
        sides = list(zip(outputs, convolution.stride[::-1], convolution.lower_corner, strict=True))
        found = []
        for (channel, pixel), offset, cta in self._matrix.instructions(tile_indices(coord, self.grid)):
            base = []
            for extent, stride, lower in sides:
                pixel, along = divmod(pixel, extent)
                base.append(lower + along * stride)
            found.append(Im2colInstruction((channel, *base, pixel), offset, cta, offsets))
        return found

    def pixels(self, tile: int = 0, tap: Any = 0) -> NDArray[np.int64]:
        """For each row of a tile, the (n, d, h, w) of the input pixel that it gathers. Those outside become zeros."""
        d, found = self.descriptor, np.zeros((self.tile[0], self.spatial_rank + 1), np.int64)
        for (coords, _, _, offsets), first in zip(
            self.instructions(tile, tap), self._matrix.instructions(), strict=True
        ):
            row = first.coords[1]
            found[row : row + d.pixels_per_column] = gathered_pixels(d, coords, offsets)[:, ::-1]
        return found

    def check(
        self,
        shape: Any,
        strides: Sequence[int] | None = None,
        address: int = 0,
        store: bool = False,
        *,
        convolution: Convolution | None = None,
    ) -> Im2colMap:
        """As `Plan.check`. A plan that was made without a filter needs the `convolution` too."""
        shape, strides, address = describe_tensor(shape, strides, address, self.dtype)
        _tensor.check_address(address, self.dtype)
        convolution = self._convolution if convolution is None else convolution
        if not isinstance(convolution, Convolution):
            fix = "Pass convolution=tma.Convolution(filter, stride, padding, dilation)."
            raise TmaError("argument", convolution, f"the convolution is {brief(convolution)}.", fix)
        if self._convolution not in (None, convolution):
            problem = f"the plan is for {self._convolution}, not for {convolution}."
            raise TmaError("layout-mismatch", convolution, problem, "Plan for this one, or without a filter.")
        return _checked(self, convolution, shape, strides, store)

    def encode(self, tensor: Any, store: bool = False, *, convolution: Convolution | None = None) -> Any:
        """As `Plan.encode`."""
        return self.check(tensor, store=store, convolution=convolution).encode(_tensor.gpu_address(tensor))

    def explain(self, tile: int = 0, tap: Any = 0) -> str:
        """The descriptor with its reasons, each tap's offsets, and a picture of the pixels that one load gathers."""
        return _explain_im2col.explain(self, tile, tap)

    def draw(self, tile: int = 0, tap: Any = 0) -> "Picture":
        """The input pixels that a tile gathers for a tap, each with its row in the tile."""
        from cutekit.views._tma import draw_pixels

        return draw_pixels(_explain_im2col.pixel_grid(self, tile, tap))

    def _repr_html_(self, tile: int = 0, tap: Any = 0) -> str:
        from cutekit.views._tma import draw_landing, explanation_html

        pictures = {"Which pixels a load gathers": [self.draw(tile, tap)]} if self._is_static else {}
        pictures["Where elements land"] = [draw_landing(self._matrix)]
        return explanation_html(_explain_im2col.headline(self), _explain_im2col.sections(self, tile, tap), pictures)


def _check_convolution(convolution: Convolution, rank: int) -> None:
    if convolution.rank != rank:
        problem = f"the filter {convolution.filter} has {convolution.rank} dimensions, but the image has {rank}."
        raise TmaError("rank", convolution.rank, problem, "Give one extent of the filter for each spatial mode.")
    for violation in convolution.violations():
        raise violation.error()


@functools.lru_cache(maxsize=4096)
def _checked(
    plan: Im2colPlan, convolution: Convolution, shape: tuple[int, ...], strides: tuple[int, ...], store: bool
) -> Im2colMap:
    plan._check_layout(shape, strides, store)
    _check_convolution(convolution, plan.spatial_rank)
    pixels = shape[0] * math.prod(convolution.output_shape(shape[2:]))
    if pixels + plan.tile[0] > COORDINATE_LIMIT:
        problem = f"the output has {pixels} pixels, but a kernel counts them up to 2^31 - 1."
        raise TmaError("coordinates", pixels, problem, "Split the batch.")
    modes = [
        Mode(shape[i], strides[i] if shape[i] > 1 else harmless_stride(strides[i], plan.dtype), 1, (i,))
        for i in (*range(len(shape) - 1, 1, -1), 0)
    ]
    for violation in (*stride_faults(modes[:1], plan.dtype, "pixel"), *stride_faults(modes[1:], plan.dtype)):
        raise violation.error()
    channels, pixels_per_column = plan.box_dim
    descriptor = Im2colMap(
        plan.dtype,
        (shape[1], *shape[:1:-1], shape[0]),
        tuple(int(mode.stride * format_of(plan.dtype).size) for mode in modes),
        convolution.lower_corner,
        convolution.upper_corner,
        channels,
        pixels_per_column,
        element_strides=(1, *convolution.stride[::-1], 1),
        swizzle_bytes=plan.swizzle_bytes,
        swizzle_atom=plan._fields.swizzle_atom,
    )
    stores = _tensor.store_faults(descriptor, shape, strides) if store else ()
    for violation in (*descriptor.violations(), *_tensor.unreachable(descriptor), *stores):
        raise violation.error()
    return descriptor
