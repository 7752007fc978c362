"""A GEMM's block scales: loaded from global memory into each pipeline stage, and applied to the accumulators."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from cutlass import Int32, Int64

from cutekit.device.epilogue import Batch, EpilogueArguments, Matrix
from cutekit.device.pipeline import BULK_WORDS, EmptyStage, Producer, Stage
from cutekit.device.ptx import Registers, Value, load_words, loop, maximum, minimum, ptx, select, when
from cutekit.device.scheduler import TileOrigin, Work
from cutekit.device.sync import WARP, lane_index, pdl_wait
from cutekit.device.tiles import Fragment

SCALE_BLOCK = 128


class Side(NamedTuple):
    """One operand's scales in a stage: a word for every `grain` of its `tile_rows`, which always share a scale.

    With `slack`, a tile may begin at any row. Its words are then copied from the 16-byte boundary before them.
    """

    scale_rows: int
    tile_rows: int
    grain: int
    slack: int = 0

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
        return -(-self.words // BULK_WORDS) * BULK_WORDS + self.slack


class ScaleSources(NamedTuple):
    """Each side's scales in global memory, indexed (group of rows, block of K).

    `gathered` maps a row of a tile to A's own, or to -1. `has_scales` is false for work that must not read any.
    `limit` is the number of rows in all groups together.
    """

    matrices: Sequence[Matrix]
    gathered: Callable[[Value, Batch], Value] | None = None
    has_scales: Callable[[Any], Value] | None = None
    limit: Value = None


@dataclass(frozen=True)
class BlockScales:
    """A stage holds A's words, then B's, and then the up projection's if B has two halves.

    A warp's sums cover `warp_columns` of each half. With `in_bulk`, aligned runs of scales take one copy each.
    """

    sides: tuple[Side, ...]
    warp_columns: int
    in_bulk: bool = True
    warps: ClassVar[int] = 1  # that call `load`

    @property
    def words(self) -> int:
        """Side words in a stage."""
        return self._first_word(len(self.sides))

    @property
    def is_outer_product(self) -> bool:
        """Whether each row and each column has a scale of its own."""
        return self.sides[0].scale_rows == self.sides[1].scale_rows == 1

    def _first_word(self, side: int) -> int:
        return sum(before.room for before in self.sides[:side])

    def shift(self, place: TileOrigin) -> Value:
        """How many words lie before the scale of the tile's first row. A grouped tile's row counts within a window."""
        return place.row + place.batch[0] & BULK_WORDS - 1 if self.sides[0].slack else 0

    def load(self, tiles: Any, producer: Producer, args: EpilogueArguments, sources: ScaleSources) -> None:
        """The scale-loading warp. It shares a warp scheduler with a math warp, so its loops issue few instructions."""
        pdl_wait()
        fine = [i for i, side in enumerate(self.sides) if side.scale_rows == 1]
        for work in tiles:
            place = tiles.place(work.tile)
            if not self.in_bulk:
                self._load_item(work, place, producer, args, sources, in_bulk=())
                continue
            is_one_run = functools.reduce(operator.and_, (self._is_one_run(i, place, args, sources) for i in fine))
            with when(is_one_run):
                self._load_item(work, place, producer, args, sources, in_bulk=fine)
            with when(~is_one_run):
                self._load_item(work, place, producer, args, sources, in_bulk=())

    def _is_one_run(self, which: int, place: TileOrigin, args: EpilogueArguments, sources: ScaleSources) -> Value:
        (first, rows), scales = _range(which, place, args), sources.matrices[which]
        side = self.sides[which]
        if side.slack:  # The copy may run on into the next group's scales, as long as there are any.
            first, rows = first - self.shift(place), rows + minimum(sources.limit - place.batch[0], 2 * side.tile_rows)
        start = scales.address_of(first, 0, place.batch)
        is_aligned = (start | scales.strides.column) & 4 * BULK_WORDS - 1 == 0
        return is_aligned & (scales.strides.row == 4) & (rows - first >= side.tile_rows + side.slack)

    def _load_item(
        self,
        work: Work,
        place: TileOrigin,
        producer: Producer,
        args: EpilogueArguments,
        sources: ScaleSources,
        in_bulk: Sequence[int],
    ) -> None:
        """One bulk copy a step fetches each side `in_bulk`. Lanes copy any other's words, and zeros past the edge."""
        starts, ends = zip(*(_range(i, place, args) for i in range(len(self.sides))), strict=True)
        if sources.has_scales:
            ends = tuple(select(sources.has_scales(work), end, 0) for end in ends)
        rows = [starts[i] + (0 if i in in_bulk else lane_index() * side.grain) for i, side in enumerate(self.sides)]
        picked, shift = None, self.shift(place)
        if 0 in in_bulk and self.sides[0].slack:
            rows[0], shift = rows[0] - shift, 0
        if sources.gathered:
            picked = [sources.gathered(rows[0] + at, place.batch) for at in range(0, self.sides[0].words, WARP)]
            rows[0] = 0
        addresses = [Registers(1, Int64, fill=None) for _ in self.sides]
        for address, row, side, scales in zip(addresses, rows, self.sides, sources.matrices, strict=True):
            address[0] = scales.address_of(row // side.scale_rows, work.first_step, place.batch)
        for _ in loop(0, work.steps):
            with producer.fill_words() as stage:
                for i, (side, address, scales) in enumerate(zip(self.sides, addresses, sources.matrices, strict=True)):
                    first_word = self._first_word(i) if i else shift
                    if i in in_bulk:
                        stage.load_words(first_word, address[0], side.words + side.slack)
                    elif picked and i == 0:
                        _load_picked(stage, address[0], scales.strides.row, picked)
                    else:
                        _load_each(stage, side, first_word, address[0], scales.strides.row, ends[i] - rows[i])
                    address[0] += scales.strides.column * Int64(work.step_stride)

    def read(
        self, stage: Stage, fragment: Fragment, origin: tuple[Value, Value], count: int, first: int = 0
    ) -> Iterator[Value]:
        """Loads the scales of `count` of a lane's sums, from number `first` on. Iterating multiplies them.

        The lane's very first sum is at `origin`, whose row includes the tile's `shift`.
        """
        (a_rows, b_rows, *_), offsets = (x.grain for x in self.sides), map(fragment.offset, range(first, first + count))
        places = [(down, *divmod(across, self.warp_columns)) for down, across in offsets]
        keys = [(down // a_rows, self._first_word(1 + half) + across // b_rows) for down, half, across in places]
        first_a, first_b = origin[0] // a_rows, origin[1] // b_rows
        a = {i: load_words("shared", stage.side_address(first_a + i), 1)[0] for i in sorted({i for i, _ in keys})}
        run, b = 2 if self.is_outer_product else 1, dict[int, Value]()
        for j in sorted({j for _, j in keys})[::run]:
            b |= enumerate(load_words("shared", stage.side_address(first_b + j), run), j)
        return (a[i] * b[j] for i, j in keys)


def _range(side: int, place: TileOrigin, args: EpilogueArguments) -> tuple[Value, Value]:
    """Where a side's rows start in this tile, and where they end in the matrix."""
    return (place.column, args.columns) if side else (place.row, args.rows)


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


def _load_picked(stage: EmptyStage, address: Value, stride: Value, rows: Sequence[Value]) -> None:
    """A's words, from this lane's `rows` of the column at `address`."""
    for at, row in enumerate(rows):
        (own,) = ptx("mad.wide.u32 $0, $1, $2, $3;", maximum(row, 0), Int32(stride), address, returns=[Int64])
        stage.load_word(at * WARP + lane_index(), own, row >= 0)
    stage.expect_words()
