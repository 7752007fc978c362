"""A matrix tile spread over the registers of a warp."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from cutekit.device.ptx import Value, operands, pack, ptx, store_words
from cutekit.device.sync import lane_index
from cutekit.device.tiles._shared import SharedTile


class Fragment(Protocol):
    """How a warp holds `rows` rows of a tile, of any width. A thread's values come in order of column block."""

    @property
    def rows(self) -> int: ...

    def lane_origin(self, lane: Value) -> tuple[Value, Value]:
        """The row and column of a lane's first value."""

    def offset(self, index: Value) -> tuple[Value, Value]:
        """The row and column of value `index`, relative to the lane's first."""

    def write_words(self, tile: SharedTile, words: Sequence[Value]) -> None:
        """Stores the values for as many columns as the row-major `tile` has, as `pack` rounds them."""


@dataclass(frozen=True)
class MmaFragment:
    """The accumulators of wgmma and mma.sync: of each 16×8 block a lane has two neighbours in two rows, 8 apart."""

    rows: int = 16

    def lane_origin(self, lane: Value) -> tuple[Value, Value]:
        """The row and column of a lane's first value."""
        return lane >> 2, (lane & 3) * 2

    def offset(self, index: Value) -> tuple[Value, Value]:
        """The row and column of value `index`, relative to the lane's first."""
        return (index & 2) * 4, (index >> 2) * 8 + (index & 1)

    def write(self, tile: SharedTile, values: Sequence[Value]) -> None:
        """Rounds the float32 values for as many columns as the row-major `tile` has, and stores them in it."""
        self.write_words(tile, pack(values, tile.dtype))

    def write_words(self, tile: SharedTile, words: Sequence[Value]) -> None:
        """As `write`, for values that `pack` has already rounded. A tile of 16-bit elements may be column-major."""
        lane = lane_index()
        if tile.element_bytes == 2:
            row, column = (lane & 15, (lane >> 4) * 8) if tile.major == 1 else (lane & 8, (lane >> 4) * 8 + (lane & 7))
            text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * (tile.major == 0)}.shared.b16 [$0], {operands(1, 4)};"
            for i in range(0, len(words), 4):
                ptx(text, tile.address_of(row, column + i * 4), *words[i : i + 4])
            return
        row, column = self.lane_origin(lane)
        for i in range(0, len(words), 2):
            down, across = self.offset(i)
            store_words("shared", tile.address_of(row + down, column + across), words[i : i + 2])


@dataclass(frozen=True)
class RowFragment:
    """Sums as they lie in tensor memory: each lane has a row."""

    rows: int = 32

    def lane_origin(self, lane: Value) -> tuple[Value, Value]:
        """The row and column of a lane's first value."""
        return lane, 0

    def offset(self, index: Value) -> tuple[Value, Value]:
        """The row and column of value `index`, relative to the lane's first."""
        return 0, index

    def write(self, tile: SharedTile, values: Sequence[Value]) -> None:
        """Rounds the float32 values for as many columns as the row-major `tile` has, and stores them in it."""
        self.write_words(tile, pack(values, tile.dtype))

    def write_words(self, tile: SharedTile, words: Sequence[Value]) -> None:
        """As `write`, for values that `pack` has already rounded."""
        lane = lane_index()
        for i in range(0, len(words), 4):
            store_words("shared", tile.address_of(lane, i * 4 // tile.element_bytes), words[i : i + 4])
