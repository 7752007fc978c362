"""Telling a shared layout's pipeline stages from the modes of its tile."""

from typing import NamedTuple

from cutekit import layouts as L
from cutekit.core._tuples import IntTuple, leaves, product, show, wrap
from cutekit.tensormap import Violation


class Stages(NamedTuple):
    """How many tiles a shared layout holds, and a warning if its last mode could be read another way."""

    tiles: int = 1
    doubt: Violation | None = None


def split_stages(
    smem: L.Layout | L.SwizzledLayout, tile: tuple[IntTuple, ...] | None, gmem_shape: IntTuple
) -> tuple[L.Layout | L.SwizzledLayout, Stages]:
    """The layout of one stage. Kernels append the stages to a tile's modes, each stage after the one before."""
    plain = smem.layout if isinstance(smem, L.SwizzledLayout) else smem
    if len(plain) < 2:
        return smem, Stages()
    first, last = smem[:-1], plain[-1]
    count, flat = L.size(last), L.coalesce(last)
    if count > 1 and (isinstance(flat.stride, tuple) or flat.stride < L.cosize(plain[:-1])):
        return smem, Stages()
    if tile is not None:
        is_staged = count > 1 and L.size(first) == product(tile)
        return (first, Stages(count)) if is_staged else (smem, Stages())
    if len(plain) < 3:
        return smem, Stages()
    if len(plain) > len(gmem_shape):
        return first, Stages(count)
    if count == 1:
        return smem, Stages()
    sizes, mode = tuple(map(product, smem.shape)), len(plain) - 1
    extents = leaves(gmem_shape[mode])
    # tile_to_shape, with which kernels add their stages, gives that mode the shape (1,stages).
    if wrap(last.shape) == (1, count) or (None not in extents and product(gmem_shape[mode]) < count):
        problem = f"smem's last mode was read as {count} pipeline stages, so the plan moves the tile of one stage."
        fix = f"If a tile really spans {count} along mode {mode} of gmem, give tile={show(sizes)}."
        return first, Stages(count, Violation("stages", count, problem, fix))
    problem = f"smem's last mode was read as {count} along mode {mode} of gmem, so bytes_per_tile counts all {count}."
    fix = f"If they are pipeline stages, give tile={show(sizes[:-1])}. If not, tile={show(sizes)} ends this warning."
    return smem, Stages(1, Violation("stages", count, problem, fix))
