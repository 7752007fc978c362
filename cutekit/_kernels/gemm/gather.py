"""Rows of A that an index picks. Hopper's TMA cannot gather, so two warps copy them with `cp.async`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32, Uint64, cute

from cutekit._kernels.gemm.windows import FAR
from cutekit.device.epilogue import Batch, Matrix, Output, Terms
from cutekit.device.pipeline import EmptyStage, Producer
from cutekit.device.ptx import Value, load_bits, load_words, loop, maximum, minimum, ptx, select, when
from cutekit.device.scheduler import Work
from cutekit.device.sync import lane_index, pdl_wait

GATHER_WARPS = 2
_CHUNK, _LINE = 16, 128  # bytes that a lane copies, and that eight neighbouring lanes do
_ROWS = 8  # that the two warps copy with one instruction each
_SCALE_A = Terms._fields.index("scale_a")


class GatherArguments(NamedTuple):
    """The index, and the matrix whose rows it picks."""

    picks: Matrix
    address: Value
    pitch: Value
    rows: Value
    row_bytes: Value


@dataclass(frozen=True)
class Gather:
    """The index has `index_bytes` in an element. With `whole_chunks`, a row of A is a multiple of 16 bytes long."""

    index_bytes: int
    whole_chunks: bool

    def source(self, args: GatherArguments, row: Value, batch: Batch) -> Value:
        """The row of A that stands at a row of the window, or -1 past the group's end or for an index out of range."""
        address, count = args.picks.address_of(row, 0, batch), self.index_bytes // 4
        low, *high = load_words("global", address, count, Int32, only_if=row < FAR)
        is_valid = (row < FAR) & (Uint32(low) < Uint32(args.rows))
        return select(is_valid & (high[0] == 0) if high else is_valid, low, -1)

    def load(self, tiles: Iterable[Work], producer: Producer, args: GatherArguments, warp: Value, box: int) -> None:
        """One of the gathering warps. It skips each run of `box` rows that lies past the group's end."""
        pdl_wait()
        lane, (rows, depth) = lane_index(), producer.pipeline.tiles[0].shape
        own_row, chunk = warp * 4 + (lane >> 3), lane & 7
        step_bytes = depth * producer.pipeline.tiles[0].element_bytes
        for work in tiles:
            place = work.tile
            # The eight lanes that copy a row hold the sources of eight different instructions.
            firsts = (place.row + first + own_row + chunk * _ROWS for first in range(0, rows, 8 * _ROWS))
            sources = [self.source(args, row, place.batch) for row in firsts]
            for step in loop(0, work.steps):
                with producer.fill_words() as stage:
                    for first in range(0, rows, box):
                        with when(place.row + first < FAR):
                            for row in range(first, first + box, _ROWS):
                                source = cute.arch.shuffle_sync(sources[row // 64], lane & 24 | row // _ROWS % 8)
                                self._copy(stage, args, source, (own_row, chunk), row, step * step_bytes)
                    stage.expect_words()
        ptx("cp.async.wait_all;")

    def _copy(
        self, stage: EmptyStage, args: GatherArguments, source: Value, own: tuple[Value, Value], row: int, start: Value
    ) -> None:
        """This lane's 16 bytes of each 128 in one row of the stage. What is outside A becomes zeros."""
        tile = stage.tile(0)
        size, text = tile.element_bytes, "cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;"
        for line in range(0, tile.shape[1] * size, _LINE):
            at = start + line + own[1] * _CHUNK
            address = args.address + Int64(at) + Int64(Uint64(Uint32(source)) * Uint64(Uint32(args.pitch)))
            target = tile.address_near((own[0], own[1] * (_CHUNK // size)), (row, line // size))
            if self.whole_chunks:
                ptx(text, target, address, (source < 0) | (at >= args.row_bytes))
            else:
                ptx(text, target, address, select(source < 0, 0, maximum(minimum(args.row_bytes - at, _CHUNK), 0)))


@dataclass(frozen=True, eq=False)
class GatheredOutput(Output):
    """Reads a scale for each row of A through the index."""

    gather: Gather
    rows: GatherArguments

    def read(self, which: int, row: Value, column: Value, batch: Batch) -> Value:
        term, matrix = self.epilogue.terms[which], self.args.terms[which]
        if which != _SCALE_A or term is None or not term.by_row:
            return super().read(which, row, column, batch)
        source: Any = maximum(self.gather.source(self.rows, row, batch), 0)
        assert matrix is not None
        return load_bits("global", matrix.address_of(source, 0, batch), term.dtype)
