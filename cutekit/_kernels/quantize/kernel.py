"""The kernel that turns a tensor into FP8 and scales. A CTA holds one tile in registers, so it reads it only once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from cutekit._kernels.arguments import Arguments, example_arguments
from cutekit._kernels.quantize.scaling import divide_exactly, largest_magnitude, scale_for
from cutekit.device.epilogue import Matrix, Strides
from cutekit.device.ptx import (
    ELEMENT_BYTES,
    Value,
    fabs,
    load_words,
    pairs,
    ptx,
    reciprocal,
    select,
    shared_address,
    store_words,
    warp_reduce,
)
from cutekit.device.scheduler import FastDivmod
from cutekit.device.sync import WARP, pdl_launch_dependents, pdl_wait, thread_index

VECTOR = 8  # elements


class Operands(NamedTuple):
    """The tensors of a call, or their addresses. `maxima` holds each group's amax between two launches.

    The next three are the same for the transposed input, if one pass is to give both. The last is NVFP4's.
    """

    x: Any
    q: Any = None
    scale: Any = None
    maxima: Any = None
    q_t: Any = None
    scale_t: Any = None
    maxima_t: Any = None
    tensor_scale: Any = None


class QuantizeParams(NamedTuple):
    """The run-time geometry. Scales and maxima share strides, and are indexed by (row or tile row, tile column)."""

    rows: Value
    columns: Value
    strides: Sequence[Strides]  # of the input, and then of each output and its scales
    tiles: Sequence[FastDivmod]  # across, down, and along the inner batch
    ctas: Value


@dataclass(frozen=True)
class Tiling:
    """Threads form a grid of `warps` (down, across), each of 32 / `lanes_across` by `lanes_across` lanes.

    A thread has `height` neighbouring rows, and in each `runs` runs of neighbouring columns. `along` is the mode of
    the input that it loads 16 bytes of at a time, and then a run is `wide_run` columns; with None, it is one column.
    """

    along: int | None
    warps: tuple[int, int]
    lanes_across: int
    height: int
    runs: int
    wide_run: int = VECTOR

    @property
    def run(self) -> int:
        """Columns in a run."""
        return 1 if self.along is None else self.wide_run

    @property
    def threads(self) -> tuple[int, int]:
        """Threads down and across."""
        return self.warps[0] * WARP // self.lanes_across, self.warps[1] * self.lanes_across

    @property
    def tile(self) -> tuple[int, int]:
        """Rows and columns of a CTA."""
        return self.threads[0] * self.height, self.threads[1] * self.runs * self.run


class Word(NamedTuple):
    """A register of the input, and the (row, column) of its elements, counted from the thread's first."""

    bits: Value
    places: tuple[tuple[int, int], ...]


class Place(NamedTuple):
    """As (row, column): a CTA's tile, a thread's first element, and the extents that are left from there."""

    tile: tuple[Value, Value]
    first: tuple[Value, Value]
    left: tuple[Value, Value]
    batch: Any


@dataclass(frozen=True)
class Quantize:
    """Each tile has a scale or, with `by_row`, each of its rows has.

    A scale that spans several tiles takes two launches: "measure" raises `maxima`, which start as zeros, and "apply"
    reads them. Otherwise one launch does "both". `with_transpose` also quantises the transposed tile, from the same
    registers, for which each thread must hold 8×8 elements.
    """

    source: str
    target: str
    tiling: Tiling
    by_row: bool
    phase: Literal["measure", "apply", "both"]
    with_transpose: bool = False
    _is_transposed: bool = False  # Such a one only works on the registers of another.
    _operands: ClassVar[Any] = Operands
    _launch_options: ClassVar[dict[str, int]] = {}

    @property
    def _orientations(self) -> list["Quantize"]:
        if not self.with_transpose:
            return [self]
        tiling = Tiling(0, self.tiling.warps[::-1], WARP // self.tiling.lanes_across, VECTOR, 1)
        return [self, replace(self, tiling=tiling, with_transpose=False, _is_transposed=True)]

    @property
    def _shared_bytes(self) -> int:
        return 4 * self.tiling.tile[0] * self.tiling.warps[1] if self.by_row else 4 * WARP

    @property
    def _all_shared_bytes(self) -> int:
        return sum(each._shared_bytes for each in self._orientations)

    @property
    def _threads(self) -> int:
        return math.prod(self.tiling.threads)

    @property
    def _counts(self) -> tuple[int, int]:
        """How many addresses and how many strides the kernel takes."""
        return 1 + 3 * len(self._orientations), 1 + 2 * len(self._orientations)

    def _group(self, row: int, column: int) -> int:
        """Which of a thread's groups one of its elements is in."""
        return row * self.by_row

    def _row(self, index: Value) -> Value:
        """The row that stands at an index in the grid's order."""
        return index

    def arguments(self) -> tuple[Any, ...]:
        """Examples of the run-time arguments."""
        count = Int32(0)
        strides = (Strides.example(),) * self._counts[1]
        params = QuantizeParams(count, count, strides, (FastDivmod.example(),) * 3, count)
        return example_arguments(self._operands, (), params)

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        addresses, _, params, _, stream = Arguments.of(self._operands, arguments)
        self.kernel(addresses[: self._counts[0]], params).launch(
            grid=(params.ctas, 1, 1),
            block=(self._threads, 1, 1),
            smem=self._all_shared_bytes,
            use_pdl=True,
            stream=stream,
            **self._launch_options,
        )

    @cute.kernel
    def kernel(self, addresses: Any, params: Any) -> None:
        self._convert_tile(self._operands(*addresses), params)

    kernel.set_name_prefix("cutekit_quantize", remove_cutlass_symbol=True, keep_mangled_name=False)

    def _convert_tile(self, at: Operands, params: QuantizeParams) -> None:
        words, place = self._load_tile(at.x, params)
        self._convert_each_way(words, place, at[1:7], params)

    def _convert_each_way(self, words: Sequence[Word], place: Place, at: Sequence[Any], params: QuantizeParams) -> None:
        """`at` has the addresses of each orientation's values, scales and maxima."""
        self._convert(words, place, at[:3], params.strides[1:3], 0)
        for other in self._orientations[1:]:
            words = [Word(bits, tuple(where[::-1] for where in places)) for bits, places in words]
            place = Place(place.tile[::-1], place.first[::-1], place.left[::-1], place.batch)
            other._convert(words, place, at[3:], params.strides[3:], self._shared_bytes)

    def _load_tile(self, x: Value, params: QuantizeParams) -> tuple[list[Word], Place]:
        tiling, index = self.tiling, cute.arch.block_idx()[0]
        pdl_launch_dependents()
        # The second pass runs backwards, to start on what the first left in L2.
        index, tile_column = params.tiles[0].divmod(params.ctas - 1 - index if self.phase == "apply" else index)
        index, tile_row = params.tiles[1].divmod(index)
        batch, (down, across) = params.tiles[2].divmod(index)[::-1], self._thread()
        row = self._row(tile_row * tiling.tile[0] + down * tiling.height)
        column = tile_column * tiling.tile[1] + across * tiling.run
        left = params.rows - row, params.columns - column
        pdl_wait()
        words = self._load(Matrix(x, params.strides[0]).address_of(row, column, batch), params.strides[0], left)
        return words, Place((tile_row, tile_column), (row, column), left, batch)

    def _convert(
        self, words: Sequence[Word], place: Place, outputs: Sequence[Value], strides: Sequence[Strides], scratch: int
    ) -> None:
        """`outputs` are the addresses of the values, scales and maxima. `scratch` is an offset in shared memory."""
        tiling, (out, scales, maxima), ((tile_row, tile_column), (row, column), left, batch) = (
            self.tiling,
            outputs,
            place,
        )
        across = self._thread()[1]
        groups = range(tiling.height if self.by_row else 1)
        first = Matrix(Int64(0), strides[1]).address_of(row if self.by_row else tile_row, tile_column, batch)
        offsets = [first + Int64(group) * strides[1].row for group in groups]
        exists = [left[0] > group if self.by_row else True for group in groups]
        leads = across == 0 if self.by_row else thread_index() == 0
        if self.phase == "apply":
            largest = [load_words("global", maxima + offsets[g], 1, only_if=exists[g])[0] for g in groups]
            leads &= (tile_column == 0) & (self.by_row or tile_row == 0)
        else:
            largest = self._across_threads(self._largest(words), scratch)
        if self.phase == "measure":
            for g in groups:  # As integers, magnitudes keep their order, and NaN comes last.
                bits = largest[g].bitcast(Int32)
                ptx("@$2 red.global.max.u32 [$0], $1;", maxima + offsets[g], bits, leads & exists[g])
            return
        factors = [scale_for(magnitude, self.target) for magnitude in largest]
        for g in groups:
            # An infinite scale makes all that is computed from this group infinite or NaN, as the input would.
            scale = select(largest[g] == math.inf, largest[g], factors[g])
            store_words("global", scales + offsets[g], [scale], leads & exists[g])
        start = Matrix(out, strides[0]).address_of(row, column, batch)
        self._store(words, factors, start, strides[0].row, left)

    def _thread(self) -> tuple[Value, Value]:
        """This thread's row and column in the grid of threads."""
        warp, lane = thread_index() // WARP, thread_index() % WARP
        warps, lanes = self.tiling.warps[1], self.tiling.lanes_across
        if self.tiling.along == 0:  # Neighbouring lanes load neighbouring bytes.
            lane_row, lane_column = lane % (WARP // lanes), lane // (WARP // lanes)
        else:
            lane_row, lane_column = lane // lanes, lane % lanes
        down, across = warp // warps, warp % warps
        if self._is_transposed:
            down, across = warp % self.tiling.warps[0], warp // self.tiling.warps[0]
        return down * (WARP // lanes) + lane_row, across * lanes + lane_column

    def _run_starts(self) -> list[tuple[int, int]]:
        step = self.tiling.threads[1] * self.tiling.run
        return [(row, run * step) for row in range(self.tiling.height) for run in range(self.tiling.runs)]

    def _load(self, start: Value, strides: Strides, left: tuple[Value, Value]) -> list[Word]:
        """Zeros stand for what is past the edge. A vector is wholly inside or wholly outside."""
        size, along, words = ELEMENT_BYTES[self.source], self.tiling.along, list[Word]()
        steps = [size if mode == along else strides[mode] for mode in (0, 1)]
        count, per_word = (1, 1) if along is None else (4, 4 // size)
        elements = [(row, first + i) for row, first in self._run_starts() for i in range(self.tiling.run)]
        elements.sort(key=lambda place: place[::-1] if along == 0 else place)
        kind = pairs.register_kind(self.source)
        places = [tuple(elements[i : i + per_word]) for i in range(0, len(elements), per_word)]
        for at in range(0, len(places), count):
            row, column = places[at][0]
            address = start + Int64(row) * steps[0] + Int64(column) * steps[1]
            inside = (left[0] > row) & (left[1] > column)
            words += map(Word, load_words("global", address, count, kind, inside, 8 * size * per_word), places[at:])
        return words

    def _largest(self, words: Sequence[Word]) -> list[Value]:
        """This thread's largest magnitude in each group, or NaN. 16-bit elements are compared two at a time."""
        alike: dict[tuple[int, ...], list[Value]] = {}
        for word in words:
            alike.setdefault(tuple(self._group(*place) for place in word.places), []).append(word.bits)
        candidates: dict[int, list[Value]] = {}
        for groups, registers in alike.items():
            for group, value in zip(
                groups, pairs.decode([largest_magnitude(registers, self.source)], self.source), strict=False
            ):
                candidates.setdefault(group, []).append(value)
        return [fabs(largest_magnitude(candidates[g])) for g in sorted(candidates)]

    def _across_threads(self, largest: list[Value], scratch: int) -> list[Value]:
        """The largest in each group, in every thread that has a part of it."""
        tiling = self.tiling
        lanes = tiling.lanes_across if self.by_row else WARP
        step = WARP // lanes if tiling.along == 0 else 1
        largest = [across_lanes(value, lanes, step) for value in largest]
        warps = tiling.warps[1] if self.by_row else tiling.warps[0] * tiling.warps[1]
        if warps == 1:
            return largest
        down, across = self._thread() if self.by_row else (0, thread_index())
        slots = [
            shared_address(scratch + 4 * warps * (group * tiling.threads[0] + down)) for group in range(len(largest))
        ]
        for slot, value in zip(slots, largest, strict=True):
            store_words("shared", slot + 4 * (across // lanes), [value], across % lanes == 0)
        ptx("bar.sync 0;")
        count = min(4, warps & -warps)
        return [
            largest_magnitude([x for i in range(0, warps, count) for x in load_words("shared", slot + 4 * i, count)])
            for slot in slots
        ]

    def _store(self, words: Sequence[Word], scales: Sequence[Value], start: Value, pitch: Value, left: Any) -> None:
        held = {place: (word.bits, i) for word in words for i, place in enumerate(word.places)}
        inverses, run = [reciprocal(scale) for scale in scales], self.tiling.run
        for row, column in self._run_starts():
            group = row * self.by_row
            values = [pairs.decode([bits], self.source)[i] for bits, i in (held[row, column + x] for x in range(run))]
            scaled = [divide_exactly(value, scales[group], inverses[group]) for value in values]
            if run == 1:
                packed = pairs.encode(scaled * 2, self.target)
            else:
                halves = [pairs.encode(scaled[i : i + 2], self.target)[0] for i in range(0, run, 2)]
                packed = [pairs.permute(halves[i], halves[i + 1], 0x5410) for i in range(0, len(halves), 2)]
            inside = (left[0] > row) & (left[1] > column)
            store_words("global", start + Int64(row) * pitch + column, packed, inside, min(32, 8 * run))


def across_lanes(magnitude: Value, lanes: int, step: int) -> Value:
    """The largest among `lanes` lanes that are `step` apart."""
    if lanes == WARP:
        text = "redux.sync.max.u32 $0, $1, 0xffffffff;"
        return ptx(text, magnitude.bitcast(Int32), returns=[Int32])[0].bitcast(Float32)
    return warp_reduce(lambda x, y: largest_magnitude([x, y]), magnitude, lanes, step)
