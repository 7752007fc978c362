"""The kernel that turns a tensor into FP8 and scales. A CTA holds one tile in registers, so it reads it only once."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from cutekit._kernels.arguments import Arguments, example_arguments
from cutekit.device.epilogue import Matrix, Strides
from cutekit.device.ptx import (
    ELEMENT_BYTES,
    PTX_TYPES,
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

_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
VECTOR = 8  # elements
_SCALE_RANGE = 2.0**-126, 2.0**126  # within which a scale and its reciprocal are both normal numbers


class Operands(NamedTuple):
    """The tensors of a call, or their addresses. `maxima` holds each group's amax between two launches."""

    x: Any
    q: Any = None
    scale: Any = None
    maxima: Any = None


class QuantizeParams(NamedTuple):
    """The run-time geometry. Scales and maxima share strides, and are indexed by (row or tile row, tile column)."""

    rows: Value
    columns: Value
    strides: Sequence[Strides]  # of the input, the output and the scales
    tiles: Sequence[FastDivmod]  # across, down, and along the inner batch
    ctas: Value


@dataclass(frozen=True)
class Tiling:
    """Threads form a grid of `warps` (down, across), each of 32 / `lanes_across` by `lanes_across` lanes.

    A thread has `height` neighbouring rows, and in each `runs` runs of neighbouring columns. `along` is the mode of
    the input that it loads 16 bytes of at a time, and then a run is 8 columns; with None, a run is one column.
    """

    along: int | None
    warps: tuple[int, int]
    lanes_across: int
    height: int
    runs: int

    @property
    def run(self) -> int:
        """Columns in a run."""
        return 1 if self.along is None else VECTOR

    @property
    def threads(self) -> tuple[int, int]:
        """Threads down and across."""
        return self.warps[0] * WARP // self.lanes_across, self.warps[1] * self.lanes_across

    @property
    def tile(self) -> tuple[int, int]:
        """Rows and columns of a CTA."""
        return self.threads[0] * self.height, self.threads[1] * self.runs * self.run


class _Word(NamedTuple):
    """A register of the input, and the (row, column) of its elements, counted from the thread's first."""

    bits: Value
    places: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Quantize:
    """Each tile has a scale or, with `by_row`, each of its rows has.

    A scale that spans several tiles takes two launches: "measure" raises `maxima`, which start as zeros, and "apply"
    reads them. Otherwise one launch does "both".
    """

    source: str
    target: str
    tiling: Tiling
    by_row: bool
    phase: Literal["measure", "apply", "both"]

    def arguments(self) -> tuple[Any, ...]:
        """Examples of the run-time arguments."""
        count = Int32(0)
        params = QuantizeParams(count, count, (Strides.example(),) * 3, (FastDivmod.example(),) * 3, count)
        return example_arguments(Operands, (), params)

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        addresses, _, params, _, stream = Arguments.of(Operands, arguments)
        threads = self.tiling.threads[0] * self.tiling.threads[1]
        self.kernel(*addresses, params).launch(
            grid=(params.ctas, 1, 1),
            block=(threads, 1, 1),
            smem=4 * self.tiling.tile[0] * self.tiling.warps[1] if self.by_row else 4 * WARP,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, x: Int64, out: Int64, scales: Int64, maxima: Int64, params: Any) -> None:
        self._convert_tile(x, out, scales, maxima, params)

    kernel.set_name_prefix("cutekit_quantize", remove_cutlass_symbol=True, keep_mangled_name=False)

    def _convert_tile(self, x: Value, out: Value, scales: Value, maxima: Value, params: QuantizeParams) -> None:
        tiling, index = self.tiling, cute.arch.block_idx()[0]
        pdl_launch_dependents()
        # The second pass runs backwards, to start on what the first left in L2.
        index, tile_column = params.tiles[0].divmod(params.ctas - 1 - index if self.phase == "apply" else index)
        index, tile_row = params.tiles[1].divmod(index)
        batch, (down, across) = params.tiles[2].divmod(index)[::-1], self._thread()
        row = tile_row * tiling.tile[0] + down * tiling.height
        column = tile_column * tiling.tile[1] + across * tiling.run
        left = params.rows - row, params.columns - column
        pdl_wait()
        words = self._load(Matrix(x, params.strides[0]).address_of(row, column, batch), params.strides[0], left)

        groups = range(tiling.height if self.by_row else 1)
        first = Matrix(Int64(0), params.strides[2]).address_of(row if self.by_row else tile_row, tile_column, batch)
        offsets = [first + Int64(group) * params.strides[2].row for group in groups]
        exists = [left[0] > group if self.by_row else True for group in groups]
        leads = across == 0 if self.by_row else thread_index() == 0
        if self.phase == "apply":
            largest = [load_words("global", maxima + offsets[g], 1, only_if=exists[g])[0] for g in groups]
            leads &= (tile_column == 0) & (self.by_row or tile_row == 0)
        else:
            largest = self._across_threads(self._largest(words))
        if self.phase == "measure":
            for g in groups:  # As integers, magnitudes keep their order, and NaN comes last.
                bits = largest[g].bitcast(Int32)
                ptx("@$2 red.global.max.u32 [$0], $1;", maxima + offsets[g], bits, leads & exists[g])
            return
        factors = [self._scale(magnitude) for magnitude in largest]
        for g in groups:
            # An infinite scale makes all that is computed from this group infinite or NaN, as the input would.
            scale = select(largest[g] == math.inf, largest[g], factors[g])
            store_words("global", scales + offsets[g], [scale], leads & exists[g])
        start = Matrix(out, params.strides[1]).address_of(row, column, batch)
        self._store(words, factors, start, params.strides[1].row, left)

    def _thread(self) -> tuple[Value, Value]:
        """This thread's row and column in the grid of threads."""
        warp, lane = thread_index() // WARP, thread_index() % WARP
        warps, lanes = self.tiling.warps[1], self.tiling.lanes_across
        if self.tiling.along == 0:  # Neighbouring lanes load neighbouring bytes.
            lane_row, lane_column = lane % (WARP // lanes), lane // (WARP // lanes)
        else:
            lane_row, lane_column = lane // lanes, lane % lanes
        return warp // warps * (WARP // lanes) + lane_row, warp % warps * lanes + lane_column

    def _run_starts(self) -> list[tuple[int, int]]:
        step = self.tiling.threads[1] * self.tiling.run
        return [(row, run * step) for row in range(self.tiling.height) for run in range(self.tiling.runs)]

    def _load(self, start: Value, strides: Strides, left: tuple[Value, Value]) -> list[_Word]:
        """Zeros stand for what is past the edge. A vector is wholly inside or wholly outside."""
        size, along, words = ELEMENT_BYTES[self.source], self.tiling.along, list[_Word]()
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
            words += map(_Word, load_words("global", address, count, kind, inside, 8 * size * per_word), places[at:])
        return words

    def _largest(self, words: Sequence[_Word]) -> list[Value]:
        """This thread's largest magnitude in each group, or NaN. 16-bit elements are compared two at a time."""
        alike: dict[tuple[int, ...], list[Value]] = {}
        for word in words:
            alike.setdefault(tuple(row * self.by_row for row, _ in word.places), []).append(word.bits)
        candidates: dict[int, list[Value]] = {}
        for groups, registers in alike.items():
            for group, value in zip(groups, pairs.decode([_fold(registers, self.source)], self.source), strict=False):
                candidates.setdefault(group, []).append(value)
        return [fabs(_fold(candidates[g])) for g in sorted(candidates)]

    def _across_threads(self, largest: list[Value]) -> list[Value]:
        """The largest in each group, in every thread that has a part of it."""
        tiling = self.tiling
        lanes = tiling.lanes_across if self.by_row else WARP
        step = WARP // lanes if tiling.along == 0 else 1
        largest = [_across_lanes(value, lanes, step) for value in largest]
        warps = tiling.warps[1] if self.by_row else tiling.warps[0] * tiling.warps[1]
        if warps == 1:
            return largest
        down, across = self._thread() if self.by_row else (0, thread_index())
        slots = [shared_address(4 * warps * (group * tiling.threads[0] + down)) for group in range(len(largest))]
        for slot, value in zip(slots, largest, strict=True):
            store_words("shared", slot + 4 * (across // lanes), [value], across % lanes == 0)
        ptx("bar.sync 0;")
        count = min(4, warps & -warps)
        return [
            _fold([x for i in range(0, warps, count) for x in load_words("shared", slot + 4 * i, count)])
            for slot in slots
        ]

    def _scale(self, magnitude: Value) -> Value:
        scale = _divide(magnitude, Float32(_LARGEST[self.target]), Float32(1 / _LARGEST[self.target]))
        for bound, name in zip(_SCALE_RANGE, ("max", "min"), strict=True):
            scale = ptx(f"{name}.NaN.f32 $0, $1, $2;", scale, Float32(bound), returns=[Float32])[0]
        return select(magnitude == 0.0, 1.0, scale)

    def _store(self, words: Sequence[_Word], scales: Sequence[Value], start: Value, pitch: Value, left: Any) -> None:
        held = {place: (word.bits, i) for word in words for i, place in enumerate(word.places)}
        inverses, run = [reciprocal(scale) for scale in scales], self.tiling.run
        for row, column in self._run_starts():
            group = row * self.by_row
            values = [pairs.decode([bits], self.source)[i] for bits, i in (held[row, column + x] for x in range(run))]
            scaled = [_divide(value, scales[group], inverses[group]) for value in values]
            if run == 1:
                packed = pairs.encode(scaled * 2, self.target)
            else:
                halves = [pairs.encode(scaled[i : i + 2], self.target)[0] for i in range(0, run, 2)]
                packed = [pairs.permute(halves[i], halves[i + 1], 0x5410) for i in range(0, len(halves), 2)]
            inside = (left[0] > row) & (left[1] > column)
            store_words("global", start + Int64(row) * pitch + column, packed, inside, min(32, 8 * run))


def _fold(registers: Sequence[Value], dtype: str = "float32") -> Value:
    """The largest magnitude, with any sign, or NaN."""
    text = f"max.NaN.xorsign.abs.{PTX_TYPES[dtype]}{'x2' * (dtype != 'float32')} $0, $1, $2;"
    return functools.reduce(lambda x, y: ptx(text, x, y, returns=[type(x)])[0], registers)


def _across_lanes(magnitude: Value, lanes: int, step: int) -> Value:
    """The largest among `lanes` lanes that are `step` apart."""
    if lanes == WARP:
        text = "redux.sync.max.u32 $0, $1, 0xffffffff;"
        return ptx(text, magnitude.bitcast(Int32), returns=[Int32])[0].bitcast(Float32)
    return warp_reduce(lambda x, y: _fold([x, y]), magnitude, lanes, step)


def _divide(x: Value, divisor: Value, inverse: Value) -> Value:
    """`x / divisor`. One correction makes an exact quotient exact, so that ties round as after a true division.

    For an infinite `x` the remainder is NaN, which the `min` replaces.
    """
    text = (
        "{ .reg .f32 q, r; mul.rn.f32 q, $1, $3; neg.f32 r, $1; fma.rn.f32 r, q, $2, r; min.f32 r, r, 0f7F7FFFFF; "
        "neg.f32 r, r; fma.rn.f32 $0, r, $3, q; }"
    )
    return ptx(text, x, divisor, inverse, returns=[Float32])[0]
