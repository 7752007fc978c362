"""The search for a right scheme where CuTe's is wrong.

A box is a run of shared memory, so it is made of the tile's first pieces. The freedom lies in where it stops, in which
pieces share a dimension, in cutting a mode in two so that the box can enter it in the middle, and in which dimensions
address the modes outside the box.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from cutekit._planner._faults import faults, shared_dimension_faults
from cutekit._planner._scheme import Dimension, Scheme
from cutekit._planner._tiling import Piece, Tiling
from cutekit.tensormap._rules import MAX_BOX_EXTENT, MAX_RANK
from cutekit.tensormap._transfer import CHUNK

_Box = tuple[tuple[Dimension, ...], tuple[Piece, ...]]  # the dimensions, and the pieces left over
_MAX_BOXES = 4096  # only tiles of a dozen contiguous modes have more


def repair(t: Tiling) -> Scheme | None:
    """The right scheme with the largest box, and then the fewest cuts and shared dimensions."""

    def cost(box: _Box) -> tuple[int, int, int]:
        pieces = [piece for dim in box[0] for piece in dim]
        return -_size(tuple(pieces)), sum(piece.step > 1 for piece in pieces), len(pieces) - len(box[0])

    for dims, rest in sorted(itertools.islice(_boxes(t, (), t.pieces), _MAX_BOXES), key=cost):
        scheme = _complete(t, dims, rest)
        if scheme and not any(faults(scheme)):
            return scheme
    return None


def _size(pieces: tuple[Piece, ...]) -> int:
    return math.prod(piece.size for piece in pieces)


def _divide(piece: Piece, n: int) -> tuple[Piece, tuple[Piece, ...]]:
    """The first `n` steps of a piece, and what repeats them."""
    outer = Piece(piece.size // n, piece.mode, piece.step * n, piece.smem * n)
    return piece._replace(size=n), (outer,) if outer.size > 1 else ()


def _boxes(t: Tiling, dims: tuple[Dimension, ...], rest: tuple[Piece, ...]) -> Iterator[_Box]:
    """Every way to grow the box `dims` with the pieces `rest`."""
    if not rest or not t.can_start_at(rest[0].mode, rest[0].step):
        return
    piece = rest[0]
    packed = dims[-1][-1].size * dims[-1][-1].smem if dims else t.shared_itemsize
    starts: list[tuple[tuple[Dimension, ...], Dimension]] = []
    if len(dims) < MAX_RANK and piece.smem == (max(packed, t.span) if len(dims) == 1 else packed):
        starts.append((dims, ()))
    if dims and piece.smem == packed and t.is_static and _follows(t, dims[-1][-1], piece):
        starts.append((dims[:-1], dims[-1]))
    for before, dim in starts:
        limit = t.span // t.shared_itemsize if t.span and not before else MAX_BOX_EXTENT
        sizes = [n for n in range(limit // _size(dim), 1, -1) if piece.size % n == 0]
        whole_chunks = [n for n in sizes if before or _size(dim) * n * t.shared_itemsize % CHUNK == 0]
        for n in sizes:
            inner, outer = _divide(piece, n)
            grown = (*before, (*dim, inner)), outer + rest[1:]
            if n in whole_chunks:
                yield grown
            # Going on into the rest of the same piece only helps when the piece is too long for one dimension.
            if not outer or (piece.size not in sizes and n in whole_chunks):
                yield from _boxes(t, *grown)


def _follows(t: Tiling, first: Piece, second: Piece) -> bool:
    """Whether `second` takes up in global memory where `first` ends."""
    strides = [(t.modes[piece.mode].stride or 0) * piece.step for piece in (first, second)]
    return first.mode != second.mode and 0 < strides[0] * first.size == strides[1]


def _complete(t: Tiling, dims: tuple[Dimension, ...], rest: tuple[Piece, ...]) -> Scheme | None:
    """Deal the instructions out to the multicast's CTAs, and find a dimension for every mode that needs one."""
    if _size(rest) % t.multicast:
        return None
    t, renamed = t.cut({(piece.mode, piece.step) for dim in dims for piece in dim})
    dims = tuple(tuple(map(renamed, dim)) for dim in dims)
    rest = tuple(map(renamed, rest))
    placed = {piece.mode for dim in dims for piece in dim}
    missing = [i for i in range(len(t.modes)) if i not in placed and t.needs_coordinate(i, rest)]
    # Ragged modes choose first, since few dimensions can clip them.
    for i in sorted(missing, key=lambda i: not t.modes[i].is_ragged):
        outside = Piece(1, i, 1, 0)
        if len(dims) < MAX_RANK:
            dims += ((outside,),)
            continue
        hosts = [d for d, dim in enumerate(dims) if not any(shared_dimension_faults(t, (*dim, outside)))]
        if not hosts or (t.modes[i].stride or 0) < 0:
            return None
        dims = tuple((*dim, outside) if d == hosts[-1] else dim for d, dim in enumerate(dims))
    return _deal(Scheme(t, dims, rest))


def _deal(scheme: Scheme) -> Scheme:
    ctas = scheme.tiling.multicast
    shared: tuple[Piece, ...] = ()
    rest: tuple[Piece, ...] = ()
    for piece in scheme.rest:
        inner, outer = _divide(piece, math.gcd(piece.size, ctas))
        ctas //= inner.size
        shared += (inner,) if inner.size > 1 else ()
        rest += outer
    return dataclasses.replace(scheme, rest=rest, shared=shared)
