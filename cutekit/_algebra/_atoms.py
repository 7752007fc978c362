"""Matrix and copy instructions as thread-value layouts, alone or repeated over a tile."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from cutekit.core import Layout, LayoutError
from cutekit.core._errors import brief
from cutekit.core._tuples import product, wrap

from ._coalesce import coalesce
from ._compose import composition
from ._invert import complement, right_inverse
from ._structure import cosize, make_layout, size
from ._tile import logical_divide, zipped_divide

if TYPE_CHECKING:
    from cutekit.views import Picture

_OPERAND_AXES = {"a": (0, 2), "b": (1, 2), "c": (0, 1)}


@dataclass(frozen=True)
class MmaAtom:
    """One matrix instruction. `a`, `b` and `c` map (thread, value) to column-major indices of M×K, N×K and M×N."""

    name: str
    shape_mnk: tuple[int, int, int]
    a: Layout
    b: Layout
    c: Layout

    def draw(self, operand: str = "c", **window: int) -> Picture:
        """The thread-value picture of operand "a", "b" or "c"."""
        _check_operand(operand, tuple(_OPERAND_AXES))
        tile = tuple(self.shape_mnk[axis] for axis in _OPERAND_AXES[operand])
        return _picture(f"{self.name}, {operand.upper()}", getattr(self, operand), tile, window)

    def _repr_html_(self) -> str:
        return "".join(self.draw(operand, rows=16, columns=32)._repr_html_() for operand in "abc")


@dataclass(frozen=True)
class CopyAtom:
    """One copy instruction. `src` and `dst` map (thread, value) to the elements that `tile` numbers."""

    name: str
    tile: Layout
    src: Layout
    dst: Layout

    def draw(self, operand: str = "dst", **window: int) -> Picture:
        """The thread-value picture of "src" or "dst"."""
        _check_operand(operand, ("src", "dst"))
        return _picture(f"{self.name}, {operand}", getattr(self, operand), self.tile, window)

    def _repr_html_(self) -> str:
        return "".join(self.draw(operand, rows=32, columns=32)._repr_html_() for operand in ("src", "dst"))


@dataclass(frozen=True)
class TiledMma(MmaAtom):
    """CuTe's TiledMMA: `atom`, repeated over threads and values. `shape_mnk`, `a`, `b` and `c` are the whole tile's."""

    atom: MmaAtom
    threads: Layout  # from (the atom's thread, M, N, K) to a thread


@dataclass(frozen=True)
class TiledCopy(CopyAtom):
    """CuTe's TiledCopy: `atom`, repeated over threads and values. `tile`, `src` and `dst` are the whole copy's."""

    atom: CopyAtom


def _check_operand(operand: Any, allowed: tuple[str, ...]) -> None:
    if operand not in allowed:
        raise LayoutError(f"the operand must be one of {', '.join(map(repr, allowed))}, not {brief(operand)}")


def _picture(name: str, tv: Layout, tile: Any, window: dict[str, int]) -> Picture:
    from cutekit.views import draw_tv

    picture = draw_tv(tv, tile, **window)
    return replace(picture, title=f"{name}: {picture.title}")


def tiled_mma(atom: MmaAtom, threads: Layout, permutation: tuple[Any, ...]) -> TiledMma:
    """`permutation` has a tiler for M, N and K, or None where the tile is just what the threads cover."""
    if len(permutation) != 3 or any(type(tiler) is tuple for tiler in permutation):
        raise LayoutError("its permutation is not a layout, an extent or _ for each of M, N and K")
    counts = [size(threads, 1 + axis) for axis in range(3)]
    covered = [extent * count for extent, count in zip(atom.shape_mnk, counts, strict=True)]
    tilers = [extent if tiler is None else tiler for tiler, extent in zip(permutation, covered, strict=True)]
    m, n, k = shape = tuple(map(size, tilers))
    if size(threads, 0) != size(atom.c, 0) or any(map(int.__mod__, shape, covered)):
        raise LayoutError(f"the threads {threads} do not repeat its atom evenly over a tile of {m} x {n} x {k}")
    # From a thread to its (atom thread, M, N, K). Threads in the gaps of `threads` repeat the others.
    places = composition(Layout((size(threads), 1), (1, 0)), right_inverse(make_layout(threads, complement(threads))))

    def operand(name: str) -> Layout:
        axes = _OPERAND_AXES[name]
        permuted = logical_divide(Layout(tuple(shape[i] for i in axes)), tuple(tilers[i] for i in axes))
        one, others = zipped_divide(permuted, tuple(atom.shape_mnk[i] for i in axes))
        atom_threads, atom_values = composition(one, getattr(atom, name))
        by_threads, by_values = zipped_divide(others, tuple(counts[i] for i in axes))
        along = [by_threads[axes.index(i)] if i in axes else Layout(counts[i], 0) for i in range(3)]
        by_thread = composition(make_layout(atom_threads, *along), places)
        return make_layout(coalesce(by_thread), make_layout(atom_values, by_values))

    return TiledMma(f"TiledMMA {m}x{n}x{k}", (m, n, k), operand("a"), operand("b"), operand("c"), atom, threads)


def _run(tv: Layout) -> int:
    """How many neighbouring elements a thread's values begin with."""
    values = coalesce(tv[1])
    return wrap(values.shape)[0] if wrap(values.stride)[0] == 1 else 1


def copy_atom(src: Layout, dst: Layout) -> CopyAtom:
    """An atom whose tile has a row for each of the longest runs that one thread moves."""
    total = cosize(src)
    if cosize(dst) != total:
        raise LayoutError(f"its source has {total} elements, and its destination {cosize(dst)}")
    row = max((run for run in map(_run, (src, dst)) if run < total and total % run == 0), default=total)
    return CopyAtom("Copy atom", Layout((total // row, row), (row, 1)), src, dst)


def tiled_copy(atom: CopyAtom, tv: Layout, tiler: tuple[Any, ...], reference: Layout | None = None) -> TiledCopy:
    """`tv` says where the threads and values of the atom's `reference` side lie in the tile.

    The DSL does not print that side. It is tensor memory, which all threads address at once, or else the registers.
    """
    if reference is None:
        sides = (atom.src, atom.dst)
        shared = [side for side in sides if size(side, 0) > 1 == cosize(side[0])]
        reference = shared[0] if shared else min(sides, key=_run)
    if any(part is None or type(part) is tuple for part in tiler):
        raise LayoutError("its tiler is not a layout or an extent for each mode")
    shapes = [getattr(part, "shape", part) for part in tiler]
    wide = [shape for shape in shapes if product(shape) > 1]
    is_folded = len(wide) == 1 and type(wide[0]) is tuple
    tile = Layout(tuple(map(product, wide[0] if is_folded else shapes)))
    if cosize(tv) > size(tile) or size(tv, 0) % size(reference, 0) or size(tv, 1) % size(reference, 1):
        raise LayoutError(f"{tv} does not repeat its atom evenly over a tile of {size(tile)} elements")
    one, others = zipped_divide(tv, (size(reference, 0), size(reference, 1)))

    def side(layout: Layout) -> Layout:
        threads, values = composition(one, composition(right_inverse(reference), layout))
        return make_layout(
            coalesce(make_layout(threads, others[0])), make_layout(coalesce(values), coalesce(others[1]))
        )

    return TiledCopy("TiledCopy", tile, side(atom.src), side(atom.dst), atom)
