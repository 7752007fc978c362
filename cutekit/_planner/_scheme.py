"""A choice of box, and the descriptor and instructions that follow from it."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from cutekit._planner._tiling import Mode, Piece, Tiling
from cutekit.tensormap._descriptor import TensorMap

# The pieces that one descriptor dimension walks, fastest first. A mode that it addresses but that lies outside the box
# is a piece of size 1.
Dimension = tuple[Piece, ...]


class Axis(NamedTuple):
    """A run of `size` instructions, each `coords` and `smem_offset` bytes on from the one before."""

    size: int
    coords: tuple[int, ...]
    smem_offset: int


class Instruction(NamedTuple):
    """One TMA instruction of a tile."""

    coords: tuple[int, ...]  # of the box's corner, innermost dimension first
    smem_offset: int  # in bytes from the start of the tile's buffer, before the swizzle
    cta: int  # the multicast rank that issues it


def span(modes: Sequence[Mode]) -> tuple[int, int]:
    """The extent and stride of a dimension that addresses all of `modes`. Unknown ones count as 1 and 0."""
    if len(modes) == 1:
        return modes[0].extent or 1, modes[0].stride or 0
    stride = math.gcd(*(mode.stride or 0 for mode in modes))
    if stride == 0:
        return modes[-1].extent or 1, 0
    return 1 + sum(mode.reach for mode in modes) // stride, stride


def whole_bytes(stride: int | Fraction) -> int:
    """A stride for a descriptor. One that ends inside a byte becomes odd, so that it still breaks the rules."""
    return int(stride) | bool(stride % 1)


@dataclass(frozen=True)
class Scheme:
    """A way to move a tile, right or wrong."""

    tiling: Tiling
    dims: tuple[Dimension, ...]
    rest: tuple[Piece, ...]  # the pieces outside the box, which repeat the instruction
    shared: tuple[Piece, ...] = ()  # the pieces outside the box that are dealt out to the CTAs of a multicast
    split: tuple[int, ...] = ()  # or, as in CuTe, into how many parts the multicast cuts each dimension

    def modes(self, dim: Dimension) -> list[Mode]:
        return [self.tiling.modes[piece.mode] for piece in dim]

    @functools.cached_property
    def box_dim(self) -> tuple[int, ...]:
        sizes = (math.prod(piece.size for piece in dim) for dim in self.dims)
        return tuple(size // parts for size, parts in itertools.zip_longest(sizes, self.split, fillvalue=1))

    def descriptor(self, modes: Sequence[Mode] | None = None) -> TensorMap:
        """The descriptor, with the extents and strides of `modes` if they are given."""
        t = self.tiling
        extents, strides = zip(*(span([(modes or t.modes)[p.mode] for p in dim]) for dim in self.dims), strict=True)
        byte_strides = tuple(whole_bytes(stride * t.itemsize) for stride in strides[1:])
        return TensorMap(t.dtype, extents, byte_strides, self.box_dim, swizzle_bytes=t.span, swizzle_atom=t.atom)

    def needs_coordinate(self, index: int) -> bool:
        """Whether instructions must say where they are along a mode, either to find the data or to be clipped."""
        return self.tiling.needs_coordinate(index, self.rest + self.shared)

    @functools.cached_property
    def basis(self) -> dict[int, tuple[int, int]]:
        """For each mode that needs a coordinate: its dimension, and how far one step of the mode moves along that."""
        basis = {}
        for d, dim in enumerate(self.dims):
            stride = span(self.modes(dim))[1]
            for piece, mode in zip(dim, self.modes(dim), strict=True):
                if self.needs_coordinate(piece.mode):
                    basis[piece.mode] = (d, (mode.stride or 0) // stride if len(dim) > 1 and stride else 1)
        return basis

    def _coords(self, mode: int, steps: int) -> tuple[int, ...]:
        d, scale = self.basis.get(mode, (0, 0))
        return tuple(steps * scale * (i == d) for i in range(len(self.dims)))

    def _axes(self, pieces: Sequence[Piece]) -> tuple[Axis, ...]:
        return tuple(Axis(p.size, self._coords(p.mode, p.step), p.smem) for p in pieces)

    @functools.cached_property
    def tile_steps(self) -> tuple[tuple[int, ...], ...]:
        """For each mode, how far the coordinates move from one tile to the next."""
        still = self._coords(0, 0)
        return tuple(still if m.tiles == 1 else self._coords(i, m.tile) for i, m in enumerate(self.tiling.modes))

    def corner(self, origin: Sequence[Any]) -> list[Any]:
        """The coordinates of the tile that starts at `origin`, which has an integer or a DSL value for each leaf."""
        t = self.tiling
        coords: list[Any] = [0] * len(self.dims)
        # Of a mode that was cut, a tile spans all but the last part.
        last_parts = {mode.path: i for i, mode in enumerate(t.modes)}.values()
        for i, start in zip(last_parts, origin, strict=True):
            d, scale = self.basis.get(i, (0, 0))
            factor = Fraction(t.ratio if t.modes[i].path == t.modes[t.pieces[0].mode].path else 1, t.modes[i].unit)
            whole = start if factor.denominator == 1 else start // factor.denominator
            coords[d] = coords[d] + whole * (factor.numerator * scale)
        return coords

    @functools.cached_property
    def repeats(self) -> tuple[Axis, ...]:
        """The instructions of one CTA."""
        return self._axes(self.rest)

    @functools.cached_property
    def ctas(self) -> tuple[Axis, ...]:
        """How one CTA's instructions differ from the next's."""
        axes = list(self._axes(self.shared))
        for d, parts in enumerate(self.split):
            if parts > 1:
                coords = tuple(box * (i == d) for i, box in enumerate(self.box_dim))
                axes.append(Axis(parts, coords, self.box_dim[d] * self.dims[d][0].smem))
        return tuple(axes)

    @functools.cached_property
    def instructions(self) -> tuple[Instruction, ...]:
        """Those of the first tile, in the order of shared memory."""
        found = [Instruction(self._coords(0, 0), 0, 0)]
        for n, axis in enumerate(self.ctas + self.repeats):
            ranks = len(found) if n < len(self.ctas) else 0
            found = [
                Instruction(moved(coords, axis.coords, i), int(offset + i * axis.smem_offset), cta + i * ranks)
                for i in range(axis.size)
                for coords, offset, cta in found
            ]
        return tuple(sorted(found, key=lambda instruction: instruction.smem_offset))


def moved(coords: Sequence[int], step: Sequence[int], times: int = 1) -> tuple[int, ...]:
    return tuple(c + times * s for c, s in zip(coords, step, strict=True))
