"""Keeps a finished tile in registers, rounded, so that a warp can store it during the next tile's mainloop."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from cutekit.device.epilogue._terms import Sums
from cutekit.device.epilogue._writer import Strips, TileWriter
from cutekit.device.ptx import Registers, Value, select, when
from cutekit.device.scheduler import TileOrigin
from cutekit.device.sync import WARP


class DeferredStore:
    """Holds as many staging tiles as fit in `registers`. The warp's strips begin at `rows` of a tile `width` wide."""

    def __init__(self, writer: TileWriter, rows: Sequence[Value], width: int, registers: int) -> None:
        assert writer.staging is not None
        tile = writer.staging.tile
        words, kind = tile.bytes // (4 * WARP), Float32 if tile.dtype == "float32" else Int32
        pieces = [(strip, column) for strip in range(len(rows)) for column in range(0, width, tile.shape[1])]
        at_once = max(0, len(pieces) - registers // words)
        self._writer, self._rows, self._at_once = writer, rows, pieces[:at_once]
        self._held = {piece: Registers(words, kind, fill=0) for piece in pieces[at_once:]}
        self._place, self._left = Registers(4, Int32, fill=0), Registers(1, Int32, fill=0)

    def put(self, strips: Strips, place: TileOrigin, sums: Sequence[Sums], wanted: Value) -> None:
        """Takes a tile, if it is `wanted`, and stores what there is no room for. Nothing may still be held."""
        with when(wanted):
            for strip, column in self._at_once:
                words = strips.piece(strip, sums[strip], column)
                self._writer.store(words, strips.rows[strip], place.column + column, place.batch)
        # These are assigned unconditionally. Otherwise their old values would stay live through the whole mainloop.
        for (strip, column), held in self._held.items():
            held.assign(strips.piece(strip, sums[strip], column))
        self._place.assign([place.row, place.column, *place.batch])
        self._left[0] = select(wanted, len(self._held), 0)

    def store_one(self) -> None:
        """Stores the next piece, if there is one."""
        left = self._left[0]
        with when(left > 0):
            for index, piece in enumerate(self._held):
                with when(left == len(self._held) - index):
                    self._store(*piece)
            self._left[0] = left - 1

    def store_all(self) -> None:
        """Stores every piece that is still held."""
        left = self._left[0]
        with when(left > 0):
            for index, piece in enumerate(self._held):
                with when(left >= len(self._held) - index):
                    self._store(*piece)
        self._left[0] = 0

    def _store(self, strip: int, column: int) -> None:
        row, first_column, inner, outer = self._place
        words = list(self._held[strip, column])
        self._writer.store(words, row + self._rows[strip], first_column + column, (inner, outer))
