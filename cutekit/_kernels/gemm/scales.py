"""A GEMM's block scales: loaded from global memory into each pipeline stage, and applied to the accumulators."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int64

from cutekit.device.epilogue import EpilogueArguments
from cutekit.device.pipeline import BULK_WORDS, EmptyStage, Producer, Stage
from cutekit.device.ptx import Registers, Value, load_words, loop, ptx, when
from cutekit.device.scheduler import TileOrigin, TileScheduler, Work
from cutekit.device.sync import WARP, lane_index, pdl_wait
from cutekit.device.tiles import Fragment

SCALE_BLOCK = 128


class Side(NamedTuple):
    """One operand's scales in a stage: a word for every `grain` of its `tile_rows`, which always share a scale."""

    scale_rows: int
    tile_rows: int
    grain: int

    @classmethod
    def of(cls, scale_rows: int, tile_rows: int, warp_rows: int) -> "Side":
        """`scale_rows` share a scale, and a warp's part of the tile begins at a multiple of `warp_rows`."""
        return cls(scale_rows, tile_rows, math.gcd(scale_rows, warp_rows))

    @property
    def words(self) -> int:
        """Words in a stage."""
        return self.tile_rows // self.grain

    @property
    def room(self) -> int:
        """The same, padded so that a bulk copy can begin behind them."""
        return -(-self.words // BULK_WORDS) * BULK_WORDS


@dataclass(frozen=True)
class BlockScales:
    """A stage holds A's words and then B's. In global memory they are indexed (group of rows, block of K)."""

    sides: tuple[Side, Side]

    @property
    def words(self) -> int:
        """Side words in a stage."""
        return self.sides[0].room + self.sides[1].room

    def load(self, tiles: TileScheduler, producer: Producer, args: EpilogueArguments) -> None:
        """The scale-loading warp. It shares a warp scheduler with a math warp, so its loops issue few instructions."""
        pdl_wait()
        fine = min((0, 1), key=lambda which: self.sides[which].scale_rows)
        side, scales = self.sides[fine], _scale_matrices(args)[fine]
        for work in tiles:
            place = tiles.place(work.tile)
            first, rows = (place.row, place.column)[fine], (args.rows, args.columns)[fine]
            start = scales.address_of(first, 0, place.batch)
            is_aligned = (start | scales.strides.column) & 4 * BULK_WORDS - 1 == 0
            is_one_run = is_aligned & (scales.strides.row == 4) & (rows - first >= side.tile_rows)
            with when(is_one_run):
                self._load_item(work, place, producer, args, in_bulk=fine)
            with when(~is_one_run):
                self._load_item(work, place, producer, args, in_bulk=None)

    def _load_item(
        self, work: Work, place: TileOrigin, producer: Producer, args: EpilogueArguments, in_bulk: int | None
    ) -> None:
        """One bulk copy a step fetches the side `in_bulk`. Lanes copy any other's words, and zeros past the edge."""
        starts, ends = (place.row, place.column), (args.rows, args.columns)
        rows = [starts[i] + (0 if i == in_bulk else lane_index() * side.grain) for i, side in enumerate(self.sides)]
        addresses, matrices = [Registers(1, Int64) for _ in self.sides], _scale_matrices(args)
        for address, row, side, scales in zip(addresses, rows, self.sides, matrices, strict=True):
            address[0] = scales.address_of(row // side.scale_rows, work.first_step, place.batch)
        for _ in loop(0, work.steps):
            with producer.fill_words() as stage:
                for i, (side, address, scales) in enumerate(zip(self.sides, addresses, matrices, strict=True)):
                    first_word = i * self.sides[0].room
                    if i == in_bulk:
                        stage.load_words(first_word, address[0], side.words)
                    else:
                        _load_each(stage, side, first_word, address[0], scales.strides.row, ends[i] - rows[i])
                    address[0] += scales.strides.column * Int64(work.step_stride)

    def read(self, stage: Stage, fragment: Fragment, origin: tuple[Value, Value], count: int) -> Iterator[Value]:
        """Loads the scales of a lane's `count` sums, the first of which is at `origin`. Iterating multiplies them."""
        a_rows, b_rows = (side.grain for side in self.sides)
        keys = [(down // a_rows, across // b_rows) for down, across in map(fragment.offset, range(count))]
        first_a, first_b = origin[0] // a_rows, self.sides[0].room + origin[1] // b_rows
        a = {i: load_words("shared", stage.side_address(first_a + i), 1)[0] for i in sorted({i for i, _ in keys})}
        b = {j: load_words("shared", stage.side_address(first_b + j), 1)[0] for j in sorted({j for _, j in keys})}
        return (a[i] * b[j] for i, j in keys)


def _scale_matrices(args: EpilogueArguments) -> tuple[Any, Any]:
    return args.terms.scale_a, args.terms.scale_b


def _load_each(stage: EmptyStage, side: Side, first_word: int, address: Value, stride: Value, rows_left: Value) -> None:
    """`address` and `rows_left` are those of this lane's first word."""
    lane = lane_index()
    with when(side.words >= WARP or lane < side.words):
        for at in range(0, side.words, WARP):
            with when(at == 0 or at + WARP <= side.words or lane < side.words - at):
                stage.load_word(first_word + at + lane, address, at * side.grain < rows_left)
            # A running address, hidden from the compiler, which would keep each one in registers and spill.
            (address,) = ptx("add.s64 $0, $0, $1;", stride * WARP, updates=[address])
        stage.expect_words()
