"""A tile cut into pieces, each of which has one stride in global memory and one in shared memory."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from cutekit import layouts as L
from cutekit._planner._inputs import DynamicLayout, Request, hardware_swizzle
from cutekit.core._tuples import IntTuple, leaves, product, show
from cutekit.tensormap import TmaError
from cutekit.tensormap._formats import format_of
from cutekit.tensormap._rules import STRIDE_LIMIT
from cutekit.tensormap._transfer import CHUNK

MAX_TILE_BYTES = 2**22


class Mode(NamedTuple):
    """A flat mode of the global tensor, in elements of the descriptor's type. None is known only at run time."""

    extent: int | None
    stride: int | None
    tile: int
    path: tuple[int, ...]  # its place in the global layout
    unit: int = 1  # above 1 for the outer part of a mode that was cut in two
    is_broadcast: bool = False  # whether its elements are one and the same in shared memory too

    @property
    def name(self) -> str:
        return "mode " + ".".join(map(str, self.path))

    @property
    def tiles(self) -> int | None:
        return self.extent and -(-self.extent // self.tile)

    @property
    def reach(self) -> int:
        """The offset of the last element."""
        return ((self.extent or 1) - 1) * (self.stride or 0)

    @property
    def is_ragged(self) -> bool:
        """Whether the last tile may overhang."""
        return self.tile > 1 and not self.is_broadcast and (self.extent is None or self.extent % self.tile > 0)


class Piece(NamedTuple):
    """`size` elements of the tile, `step` apart along a mode and `smem` bytes apart in shared memory."""

    size: int
    mode: int
    step: int
    smem: Any  # an int, or a Fraction with packed types


@dataclass(frozen=True)
class Tiling:
    """What has to be moved."""

    modes: tuple[Mode, ...]
    pieces: tuple[Piece, ...]  # in the order of shared memory; the first is contiguous in both memories
    dtype: str
    span: int
    atom: str
    multicast: int
    ratio: Fraction = Fraction(1)  # elements of `dtype` in one element of the tensor

    @functools.cached_property
    def itemsize(self) -> Any:
        return format_of(self.dtype).size

    @functools.cached_property
    def shared_itemsize(self) -> Any:
        return format_of(self.dtype).shared_size

    @functools.cached_property
    def is_static(self) -> bool:
        return all(None not in (mode.extent, mode.stride) for mode in self.modes)

    def needs_coordinate(self, index: int, outside_box: Sequence[Piece]) -> bool:
        """Whether instructions must say where they are along a mode, either to find its data or to be clipped."""
        mode = self.modes[index]
        if mode.extent != 1 and mode.stride != 0:
            return True
        repeated = any(piece.mode == index for piece in outside_box)
        return mode.is_ragged and (mode.tiles != 1 or repeated)

    def can_start_at(self, index: int, step: int) -> bool:
        """Whether a dimension can walk a mode in this step, which takes cutting the mode into whole parts."""
        return step == 1 or (self.is_static and (self.modes[index].extent or 0) % step == 0)

    def cut(self, cuts: Collection[tuple[int, int]]) -> tuple["Tiling", Callable[[Piece], Piece]]:
        """Cut modes at each (mode, step). Also returns what restates a piece in the new modes."""
        if all(step == 1 for _, step in cuts):
            return self, lambda piece: piece
        modes, starts = [], []
        for i, mode in enumerate(self.modes):
            units = sorted({1, *(step for index, step in cuts if index == i)})
            for unit, end in zip(units, [*units[1:], None], strict=True):
                extent, tile = (end or mode.extent or 0) // unit, (end or mode.tile) // unit
                modes.append(Mode(extent, (mode.stride or 0) * unit, tile, mode.path, unit))
                starts.append((i, unit))

        def renamed(piece: Piece) -> Piece:
            index = max(n for n, start in enumerate(starts) if start <= (piece.mode, piece.step))
            return piece._replace(mode=index, step=piece.step // starts[index][1])

        return dataclasses.replace(self, modes=tuple(modes), pieces=tuple(map(renamed, self.pieces))), renamed


def flatten_uneven_modes(request: Request) -> Request:
    """Merge the parts of each hierarchical mode whose tiles would otherwise straddle them."""
    if isinstance(request.gmem, DynamicLayout):
        return request
    modes = list(request.gmem)
    for i, (mode, tile) in enumerate(zip(modes, request.tile, strict=False)):
        if isinstance(tile, int) and _spread(mode.shape, tile) is None:
            modes[i] = L.coalesce(mode)
    return request._replace(gmem=L.Layout(tuple(m.shape for m in modes), tuple(m.stride for m in modes)))


def _spread(shape: IntTuple, tile: IntTuple) -> list[int] | None:
    """The tile's extent along each leaf of `shape`, or None if tiles are not boxes over the leaves."""
    if not isinstance(shape, tuple):
        return None if isinstance(tile, tuple) else [tile]
    if isinstance(tile, tuple):
        parts = [_spread(mode, tile[i] if i < len(tile) else 1) for i, mode in enumerate(shape)]
        fits = len(tile) <= len(shape) and None not in parts
        return [extent for part in parts for extent in part or ()] if fits else None
    extents, found = leaves(shape), []
    for i, extent in enumerate(extents[:-1]):
        found.append(min(extent, tile))
        if tile % found[-1] or (extent % found[-1] and math.prod(extents[i + 1 :]) > 1):
            return None
        tile //= found[-1]
    return [*found, tile] if extents else []


def _paths(shape: IntTuple) -> list[tuple[int, ...]]:
    if not isinstance(shape, tuple):
        return [()]
    return [(i, *path) for i, mode in enumerate(shape) for path in _paths(mode)]


def make_tiling(request: Request) -> Tiling:
    """Cut the tile into pieces, in the tensor's own type. Refuses what no descriptor can do."""
    gmem, swizzle = request.gmem, hardware_swizzle(request)
    tiles = _spread(gmem.shape, request.tile)
    if tiles is None:
        problem = f"a tile of {show(request.tile)} is not a box over the modes of {gmem}."
        fix = "Give at most one extent for each mode. A nested mode takes whole parts and then a divisor of the next, "
        raise TmaError("tile-shape", request.tile, problem, fix + "or a nested tile, which is clipped part by part.")
    modes = list(map(Mode, leaves(gmem.shape), leaves(gmem.stride), tiles, _paths(gmem.shape)))
    pieces = _pieces(request, modes)
    _check_contiguous(request, modes, pieces)
    for i, mode in enumerate(modes):
        if i == pieces[0].mode:
            modes[i] = mode._replace(stride=mode.stride and 1 if mode.extent != 1 else 1)
        elif mode.extent == 1:
            modes[i] = mode._replace(stride=harmless_stride(mode.stride or 0, request.dtype))
        if mode.tile > 1 and all(piece.mode != i for piece in pieces):
            modes[i] = modes[i]._replace(is_broadcast=True)
    return Tiling(tuple(modes), tuple(pieces), request.dtype, *swizzle, request.multicast)


def harmless_stride(stride: int, dtype: str) -> int:
    """A stride that the driver accepts for a mode of extent 1, where it is never used."""
    kind = format_of(dtype)
    return stride if stride * kind.size % kind.alignment == 0 and 0 <= stride * kind.size < STRIDE_LIMIT else 0


def _pieces(request: Request, modes: Sequence[Mode]) -> list[Piece]:
    smem, itemsize = request.smem_layout, request.format.shared_size
    if L.size(smem) != product(request.tile):
        problem = f"smem has {L.size(smem)} elements, but the tile {show(request.tile)} has {product(request.tile)}."
        raise TmaError("tile-shape", request.tile, problem, "Give one tile's layout, with any stages as its last mode.")
    if (size := max(L.size(smem), L.cosize(smem)) * itemsize) > MAX_TILE_BYTES:
        problem = f"the tile spans {size} bytes of shared memory; the planner stops at {MAX_TILE_BYTES}."
        raise TmaError("smem-size", size, problem, "Use a tile that fits in shared memory, which has 227 KiB.")
    try:
        by_mode = L.composition(smem, L.Layout(tuple(mode.tile for mode in modes)))
    except L.LayoutError:
        problem = f"the modes of {smem} do not line up with those of the tile {show(request.tile)}."
        raise TmaError("tile-shape", request.tile, problem, "Give smem the tile's shape.") from None
    pieces = []
    for i, part in enumerate(map(L.coalesce, by_mode)):
        step = 1
        for size, stride in zip(leaves(part.shape), leaves(part.stride), strict=True):
            # Elements that are one and the same in both memories need moving only once.
            if size > 1 and not (stride == 0 and (modes[i].stride == 0 or modes[i].extent == 1)):
                pieces.append(Piece(size, i, step, stride * itemsize))
            step *= size
    pieces.sort(key=lambda piece: piece.smem)
    if pieces and (pieces[0].smem <= 0 or overlaps([p.size for p in pieces], [p.smem // itemsize for p in pieces])):
        problem = f"{smem} puts different elements in the same place, or before its start."
        raise TmaError("smem-overlap", smem, problem, "Give each element a place of its own, with positive strides.")
    return pieces


def overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two coordinates have the same offset. Strides too tangled to decide quickly count as overlapping."""
    modes = sorted((abs(stride), extent) for extent, stride in zip(shape, strides, strict=True) if extent > 1)
    reach = 0
    for n, (stride, extent) in enumerate(modes):
        if stride <= reach:
            # Do the later steps of this mode meet its first? These views are never read.
            steps, extents = zip(*modes[: n + 1], strict=True)
            view = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), extents, steps)
            try:
                if np.shares_memory(view[..., :1], view[..., 1:], max_work=10**5):  # type: ignore[arg-type]
                    return True
            except np.exceptions.TooHardError:
                return True
        reach += (extent - 1) * stride
    return False


def _check_contiguous(request: Request, modes: Sequence[Mode], pieces: Sequence[Piece]) -> None:
    itemsize = request.format.shared_size
    if not pieces:
        problem = f"the tile has one element, of {itemsize} bytes; TMA moves rows of a multiple of {CHUNK}."
        raise TmaError("box-inner-bytes", itemsize, problem, "Use a larger tile.")
    first, mode = pieces[0], modes[pieces[0].mode]
    if first.smem != itemsize:
        problem = f"no mode of {request.smem_layout} is contiguous, and TMA moves contiguous rows."
        raise TmaError("inner-stride", first.smem // itemsize, problem, "Give one mode of smem a stride of 1.")
    stride = first.step * (1 if mode.stride is None or mode.extent == 1 else mode.stride)
    if stride != 1:
        raise not_contiguous(modes, mode, stride)


def not_contiguous(modes: Sequence[Mode], mode: Mode, stride: int) -> TmaError:
    problem = (
        f"shared memory is contiguous along {mode.name}, but there its neighbours are {stride} elements apart in "
        "global memory; TMA cannot transpose or gather."
    )
    others = [other.name for other in modes if other.stride == 1 and other.extent != 1]
    fix = f"Make smem contiguous along {others[0]}, as gmem is." if others else "Copy the tensor to contiguous rows."
    return TmaError("inner-stride", stride, problem, fix)


def recast(t: Tiling, dtype: str) -> Tiling | None:
    """The same tiling in elements of another type, or None where those would straddle the end of a row."""
    if dtype == t.dtype:
        return t
    ratio = Fraction(t.itemsize * 8, format_of(dtype).bits)
    first, inner = t.pieces[0], t.pieces[0].mode
    modes = recast_modes(t.modes, inner, ratio)
    if modes is None or first.size * ratio % 1 or first.size * ratio == 1:
        return None
    pieces = [p._replace(step=int(p.step * ratio)) if p.mode == inner else p for p in t.pieces[1:]]
    first = Piece(int(first.size * ratio), inner, 1, int(first.smem / ratio))
    return dataclasses.replace(t, modes=modes, pieces=(first, *pieces), dtype=dtype, ratio=ratio)


def recast_modes(modes: Sequence[Mode], inner: int, ratio: Fraction) -> tuple[Mode, ...] | None:
    """Scale the contiguous mode's extent and the other modes' strides."""
    found = []
    for i, mode in enumerate(modes):
        scaled = (mode.extent if i == inner else mode.stride) or 0
        if scaled * ratio % 1:
            return None
        if i == inner:
            found.append(mode._replace(extent=mode.extent and int(scaled * ratio), tile=int(mode.tile * ratio)))
        else:
            found.append(mode._replace(stride=mode.stride and int(scaled * ratio)))
    return tuple(found)
