"""Takes accumulators through the epilogue to global memory. Each warp works alone, so none waits for another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64

from cutekit.device.epilogue._terms import Batch, Output, Sums, as_tile
from cutekit.device.ptx import (
    Registers,
    SharedMemory,
    Value,
    load_bits,
    pack,
    select,
    shared_address,
    store_bits,
    widen,
)
from cutekit.device.sync import WARP, lane_index, shuffle, sync_warp
from cutekit.device.tiles import Fragment, RegisterTile, SharedTile
from cutekit.device.tma import EVICT_NORMAL, TmaTensor, wait_for_stores


@dataclass(frozen=True, eq=False)
class Staging:
    """Each storing warp's own ring of `buffers` tiles in shared memory."""

    tile: SharedTile
    buffers: int
    offset: int

    @classmethod
    def allocate(cls, memory: SharedMemory, tile: SharedTile, warps: int, buffers: int) -> "Staging":
        """`tile` has the output's major, and is as tall as a fragment and at most 128 bytes wide."""
        return cls(tile, buffers, memory.allocate(warps * buffers * tile.bytes, tile.alignment))


@dataclass(frozen=True, eq=False)
class TileWriter:
    """Stores a warp's part of each tile. `staging` is None for a "scatter" store, and `tensor` unless TMA stores."""

    output: Output
    fragment: Fragment
    staging: Staging | None
    tensor: TmaTensor | None
    warp: Value
    _buffer: Registers
    policy: Value = EVICT_NORMAL  # of TMA's stores, in L2

    @classmethod
    def open(
        cls, output: Output, fragment: Fragment, staging: Staging | None, tensor: TmaTensor | None, warp: Value
    ) -> "TileWriter":
        """`warp` counts among the storing warps."""
        return cls(output, fragment, staging, tensor, warp, Registers(1, Int32, fill=0))

    def prepare(self, rows: Sequence[Value], column: Value, width: int, batch: Batch) -> "Strips":
        """Starts on the strips that begin at `rows`. Call it before the MMAs, which then hide its loads."""
        lane = lane_index()
        by_row = RegisterTile("float32", (self.fragment.rows, 1), fragment=self.fragment)
        lane_row, downs = by_row.origin()[0], [down for down, _ in by_row.offsets]
        early: dict[tuple[int, Any], Value] = {}
        for which, term in enumerate(self.output.epilogue.terms):
            if term is None or term.by_row and term.by_column:
                continue
            if term.by_row:
                places = {(s, d): (row + lane_row + d, 0) for s, row in enumerate(rows) for d in downs}
            else:  # The warp holds one copy of the row, and lanes shuffle out what they need.
                places = {x: (0, column + x + lane) for x in range(0, width if term.by_column else 1, WARP)}  # type: ignore[misc]
            early |= {(which, key): self.output.read(which, *place, batch) for key, place in places.items()}
        return Strips(self, tuple(rows), column, batch, early)

    def finish(self) -> None:
        """Call this last: shared memory must outlive the stores that read it."""
        if self.tensor is not None:
            wait_for_stores()

    def store(self, words: Sequence[Value], row: Value, column: Value, batch: Batch) -> None:
        """Stores a `Strips.piece` that begins at an element of the output."""
        assert self.staging is not None
        buffers, index = self.staging.buffers, self._buffer[0]
        self._buffer[0] = select(index == buffers - 1, 0, index + 1)
        tile = self.staging.tile
        tile = tile.at(shared_address(self.staging.offset) + (self.warp * buffers + index) * tile.bytes)
        if self.tensor is not None:
            wait_for_stores(pending=buffers - 1)
            self.fragment.write_words(tile, words)
            self.tensor.store(tile.address, (row, column, *batch), self.policy)
        else:
            sync_warp()
            self.fragment.write_words(tile, words)
            sync_warp()
            self._copy_rows(tile, row, column, batch)

    def _copy_rows(self, tile: SharedTile, row: Value, column: Value, batch: Batch) -> None:
        """Neighbouring lanes store neighbouring elements, which needs no alignment and still fills whole sectors."""
        args, (height, width) = self.output.args, tile.shape
        lanes_across = min(width, WARP)
        lane_row, lane_column = lane_index() // lanes_across, lane_index() % lanes_across
        downs = range(0, height, WARP // lanes_across)
        rows_left = args.rows - row - lane_row
        for x in range(0, width, lanes_across):
            places = (tile.address_of(lane_row + down, lane_column + x) for down in downs)
            elements = [load_bits("shared", place, tile.dtype) for place in places]
            address = args.out.address_of(row + lane_row, column + lane_column + x, batch)
            rows_here = select(column + lane_column + x < args.columns, rows_left, 0)
            for down, bits in zip(downs, elements, strict=True):
                store_bits(address + Int64(down) * args.out.strides.row, bits, down < rows_here)


@dataclass(frozen=True, eq=False)
class Strips:
    """A warp's part of one output tile: strips as tall as a fragment, all in the same columns."""

    writer: TileWriter
    rows: tuple[Value, ...]
    column: Value
    batch: Batch
    _early: dict[tuple[int, Any], Value]

    def store(self, strip: int, sums: Sums) -> None:
        """Finishes and stores a strip's accumulators, in whole staging tiles."""
        writer, tile = self.writer, as_tile(sums, self.writer.fragment)
        if writer.staging is None:
            width = max(2, writer.fragment.shape[1])
            for column in range(0, tile.shape[1], width):
                results = self.finish(strip, tile[:, column : column + width], column)
                for result, place in zip(results.values, self._elements(strip, results, column), strict=True):
                    writer.output.store(result, *place, self.batch)
            return
        for column in range(0, tile.shape[1], writer.staging.tile.shape[1]):
            writer.store(self.piece(strip, tile, column), self.rows[strip], self.column + column, self.batch)

    def piece(self, strip: int, sums: Sums, column: int) -> list[Value]:
        """Of a strip's accumulators, one staging tile from `column` on, finished and packed."""
        assert self.writer.staging is not None
        staged = self.writer.staging.tile
        part = as_tile(sums, self.writer.fragment)[:, column : column + staged.shape[1]]
        return pack(self.finish(strip, part, column).values, staged.dtype)

    def finish(self, strip: int, sums: RegisterTile, column: int = 0) -> RegisterTile:
        """The epilogue's float32 results for the part of a strip's accumulators that begins at `column`."""
        output = self.writer.output
        terms = output.epilogue.terms
        tiles = [self._term(which, strip, sums, column) for which, term in enumerate(terms) if term]

        def finish(total: Value, *present: Value) -> Value:
            values = iter(present)
            return output.finish(total, [term and next(values) for term in terms])

        return sums.map(finish, *tiles)

    def _elements(self, strip: int, tile: RegisterTile, column: int) -> Iterator[tuple[Value, Value]]:
        """Where in the output each of a lane's values of the tile belongs."""
        lane_row, lane_column = tile.origin()
        for down, across in tile.offsets:
            yield self.rows[strip] + lane_row + down, self.column + lane_column + (column + across)

    def _term(self, which: int, strip: int, sums: RegisterTile, column: int) -> RegisterTile:
        """A term beside those accumulators: a whole tile, or a row, a column or one element, which broadcast."""
        output = self.writer.output
        term = output.epilogue.terms[which]
        assert term is not None
        tile = sums.like(shape=(sums.shape[0] if term.by_row else 1, sums.shape[1] if term.by_column else 1))
        if term.by_row and term.by_column:
            loaded = [output.read(which, *place, self.batch) for place in self._elements(strip, tile, column)]
        elif not term.by_column:
            loaded = [self._early[which, (strip, down) if term.by_row else 0] for down, _ in tile.offsets]
        else:
            columns, (_, lane_column) = [column + across for _, across in tile.offsets], tile.origin()
            held = {x: widen(self._early[which, x], term.dtype) for x in dict.fromkeys(c - c % WARP for c in columns)}
            return tile.with_values([shuffle(held[c - c % WARP], lane_column + c % WARP) for c in columns])
        return tile.with_values([widen(bits, term.dtype) for bits in loaded])
