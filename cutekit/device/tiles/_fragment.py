"""Fragments: the thread-value layout of the block that a register tile repeats."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from cutekit import layouts
from cutekit.device.ptx import Value, operands, pack, ptx, store_words
from cutekit.device.sync import WARP, lane_index
from cutekit.device.tiles._layout import Distribution, Mode, evaluate, layout_of, modes_of
from cutekit.device.tiles._shared import SharedTile
from cutekit.layouts import Layout
from cutekit.views import atoms

TMEM_LANES = 128


class Fragment:
    """How threads hold a block of `shape`. `layout` maps (thread, value) to a column-major index of that block.

    A strip is as tall as the block and of any width. A thread's values of it come block by block.
    """

    rows: int

    @property
    def layout(self) -> Layout:
        """The thread-value layout of one block."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, int]:
        """The block's rows and columns."""
        raise NotImplementedError

    def lane_origin(self, lane: Value) -> tuple[Value, Value]:
        """The row and column of a lane's first value."""
        return evaluate(_block(self).lanes, lane)

    def offset(self, index: Value) -> tuple[Value, Value]:
        """The row and column of value `index` of a strip, relative to the lane's first."""
        return evaluate((*_block(self).values, Mode(2, (0, self.shape[1]))), index)

    def write(self, tile: SharedTile, values: Sequence[Value]) -> None:
        """Rounds the float32 values for as many columns as the row-major `tile` has, and stores them in it."""
        self.write_words(tile, pack(values, tile.dtype))

    def write_words(self, tile: SharedTile, words: Sequence[Value]) -> None:
        """As `write`, for values that `pack` has already rounded."""
        row, column = self.lane_origin(lane_index())
        strip = distribute(self, (self.shape[0], tile.shape[1]), (1, 1))
        run = min(4, strip.run_length(1) * tile.element_bytes // 4)
        if not run:
            raise ValueError(f"A lane of {self} has no whole word of {tile.dtype}. Copy from a RegisterTile instead.")
        for i in range(0, len(words), run):
            down, across = self.offset(i * 4 // tile.element_bytes)
            store_words("shared", tile.address_of(row + down, column + across), words[i : i + run])


@dataclass(frozen=True)
class MmaFragment(Fragment):
    """The accumulators of wgmma and mma.sync: of each 16×8 block a lane has two neighbours in two rows, 8 apart."""

    rows: int = 16

    @property
    def layout(self) -> Layout:
        """That of `mma.sync`'s accumulator."""
        return atoms.mma_sync().c

    @property
    def shape(self) -> tuple[int, int]:
        """16×8."""
        return self.rows, 8

    def write_words(self, tile: SharedTile, words: Sequence[Value]) -> None:
        """As `write`, for values that `pack` has already rounded. A tile of 16-bit elements may be column-major."""
        if tile.element_bytes != 2:
            super().write_words(tile, words)
            return
        row, column = evaluate(matrix_rows(tile.major, [self.offset(2 * i) for i in range(4)]), lane_index())
        text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * (tile.major == 0)}.shared.b16 [$0], {operands(1, 4)};"
        for i in range(0, len(words), 4):
            ptx(text, tile.address_of(row, column + i * 4), *words[i : i + 4])


@dataclass(frozen=True)
class RowFragment(Fragment):
    """Accumulators as they lie in tensor memory: each lane has a row."""

    rows: int = 32

    @property
    def layout(self) -> Layout:
        """That of `tcgen05.ld.32x32b`."""
        return atoms.tmem_load("32x32b").dst

    @property
    def shape(self) -> tuple[int, int]:
        """32×1."""
        return self.rows, 1


@dataclass(frozen=True)
class VectorFragment(Fragment):
    """For kernels that memory limits: each lane has `width` neighbours in a row, so that its accesses are wide.

    A warp covers `rows` rows, with `32 / rows` lanes side by side in each.
    """

    width: int = 8
    rows: int = 1

    def __post_init__(self) -> None:
        if not all(isinstance(n, int) and n in (1, 2, 4, 8, 16, 32) for n in (self.width, self.rows)):
            raise ValueError(f"{self} is malformed. Pass powers of two up to 32 as its width and rows.")

    @property
    def layout(self) -> Layout:
        """Lanes run along a row first."""
        return Layout(((WARP // self.rows, self.rows), self.width), ((self.width * self.rows, 1), self.rows))

    @property
    def shape(self) -> tuple[int, int]:
        """`rows` by `width * 32 / rows`."""
        return self.rows, self.width * WARP // self.rows


@dataclass(frozen=True)
class LayoutFragment(Fragment):
    """Any thread-value layout `tv` over a `block`, such as an atom's. `warps=` counts copies of it."""

    tv: Layout
    block: tuple[int, int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "tv", layouts.parse(self.tv) if isinstance(self.tv, str) else self.tv)
        object.__setattr__(self, "rows", self.block[0])
        _block(self)

    @property
    def layout(self) -> Layout:
        """`tv`."""
        return self.tv

    @property
    def shape(self) -> tuple[int, int]:
        """`block`."""
        return self.block


@functools.cache
def _block(fragment: Fragment) -> Distribution:
    return Distribution.of(fragment.layout, fragment.shape)


def matrix_rows(major: int, blocks: Sequence[tuple[int, int]]) -> tuple[Mode, ...]:
    """The layout from a lane to the row whose address it gives ldmatrix or stmatrix, counted from the first block's.

    Eight lanes serve each of 1, 2 or 4 blocks of 8×8. Four must form a parallelogram.
    """
    steps = [(block[0] - blocks[0][0], block[1] - blocks[0][1]) for block in blocks[1:3]]
    modes = [Mode(8, (1, 0) if major == 1 else (0, 1)), *(Mode(2, step) for step in steps)]
    if modes[1:] and modes[1].step == tuple(8 * n for n in modes[0].step):
        modes[:2] = [Mode(16, modes[0].step)]
    return tuple(modes)


@functools.cache
def distribute(fragment: Fragment, shape: tuple[int, int], grid: tuple[int, int], tmem: bool = False) -> Distribution:
    """The layout of a tile: `grid` warps deal out strips, and each repeats the fragment across and then down.

    Along an extent of 1, all hold the same elements. With `tmem`, warps take the rows that they can read of a
    128-row accumulator in tensor memory, where warp `w` reaches only rows `32 * (w % 4)` to the 31 after it.
    """
    block, (rows, columns), (down, across) = _block(fragment), fragment.shape, grid
    height, width = rows * down, columns * across
    for axis, least in enumerate((height, width)):
        if shape[axis] == 1 and least > 1:
            whole = (least, shape[1]) if axis == 0 else (shape[0], least)
            return distribute(fragment, whole, grid, tmem).reduced(axis)
    if shape[0] % height or shape[1] % width:
        raise ValueError(
            f"{down}×{across} warps cannot share a {shape} tile. Use rows in steps of {height} and columns in steps "
            f"of {width}, or 1 of either; copy pads a smaller matrix with zeros."
        )
    warps_down, strips = [(down, (rows, 0))], [(shape[0] // height, (height, 0))]
    if tmem and fragment == MmaFragment() and grid in ((4, 1), (8, 1)) and shape[0] % TMEM_LANES == 0:
        warps_down = [(4, (WARP, 0)), (down // 4, (rows, 0))]
        strips = [(8 // down, (rows, 0)), (shape[0] // TMEM_LANES, (TMEM_LANES, 0))]
    warps = [*block.warps, *warps_down, (across, (0, shape[1] // across))]
    values = [*block.values, (shape[1] // width, (0, columns)), *strips]
    return Distribution(shape, block.lanes, modes_of(layout_of(warps)), modes_of(layout_of(values)))
