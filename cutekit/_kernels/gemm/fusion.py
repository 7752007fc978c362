"""An epilogue in two passes, for a gate, a saved pre-activation, row weights or an FP8 result with scales.

The first pass turns accumulators into finished float32 values. The ordinary epilogue then only rounds and stores them.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32

from cutekit._kernels.gemm.scales import SCALE_BLOCK
from cutekit._kernels.quantize.scaling import largest_magnitude, scale_for
from cutekit.device.epilogue import Batch, Epilogue, Matrix, Output, Strips, Term, Terms, TileWriter, activate
from cutekit.device.ptx import ELEMENT_BYTES, Value, fabs, reciprocal, select, store_words, warp_reduce
from cutekit.device.sync import lane_index
from cutekit.device.tiles import MmaFragment, RegisterTile, SharedTile
from cutekit.device.tma import TmaTensor

GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Fusion:
    """`row_weights · activation(gate) · up`. If `gated`, a tile's columns are the gate's and then as many of up's."""

    gated: bool = False
    keeps_pre: bool = False
    row_weights: Term | None = None


class FusionArguments(NamedTuple):
    """The run-time side. `pre` has an address for each half, with the output's strides; `pre_maps`, if TMA stores."""

    up_terms: Terms[Matrix]
    row_weights: Matrix
    out_scale: Matrix
    pre: Sequence[Value]
    pre_maps: Sequence[TmaTensor]


@dataclass(frozen=True)
class _ByteFragment(MmaFragment):
    """Accumulators that are stored as FP8. A packed word has two neighbours in a row, and the two 8 rows below."""

    def write_words(self, tile: SharedTile, words: Sequence[Value]) -> None:
        origin = self.lane_origin(lane_index())
        for i, word in enumerate(words):
            for half in (0, 1):
                store_words("shared", tile.address_near(origin, (8 * half, 8 * i)), [word >> 16 * half], bits=16)


@dataclass(frozen=True, eq=False)
class FirstPass:
    """`whole` is the writer that would do the whole epilogue in one pass."""

    fusion: Fusion
    args: FusionArguments
    whole: TileWriter

    @property
    def quantizes(self) -> bool:
        """Whether the result is FP8, with a scale for every 128 columns of a row."""
        return ELEMENT_BYTES[self.whole.output.epilogue.dtype] == 1

    @property
    def second_pass(self) -> TileWriter:
        """The writer of the finished values."""
        writer = self._applying(Terms(), self.whole.output.args.terms)
        return dataclasses.replace(writer, fragment=_ByteFragment()) if self.quantizes else writer

    def prepare(self, rows: Sequence[Value], column: Value, width: int, batch: Batch) -> "FusedStrips":
        """As `TileWriter.prepare`. `column` and `width` are the output's."""
        output = self.whole.output
        linear = dataclasses.replace(output.epilogue, activation=None)
        halves = [
            dataclasses.replace(output, epilogue=linear, args=output.args._replace(terms=terms))
            for terms in (output.args.terms, self.args.up_terms)[: 1 + self.fusion.gated]
        ]
        writers = [dataclasses.replace(self.whole, output=half) for half in halves]
        weighing = self._applying(Terms(scale_a=self.fusion.row_weights), Terms(scale_a=self.args.row_weights))
        weights, *strips = (writer.prepare(rows, column, width, batch) for writer in (weighing, *writers))
        return FusedStrips(self, strips, weights, width)

    def pre_writer(self, half: int) -> TileWriter:
        """Stores a half of the pre-activation, through the output's staging buffers."""
        writer, maps = self.second_pass, self.args.pre_maps
        args = writer.output.args._replace(out=writer.output.args.out._replace(address=self.args.pre[half]))
        return dataclasses.replace(
            writer, output=Output(writer.output.epilogue, args), tensor=maps[half] if maps else None
        )

    def _applying(self, terms: Terms[Any], matrices: Terms[Any]) -> TileWriter:
        epilogue, args = self.whole.output.epilogue, self.whole.output.args
        output = Output(Epilogue(epilogue.dtype, epilogue.store, terms=terms), args._replace(terms=matrices))
        return dataclasses.replace(self.whole, output=output)


@dataclass(frozen=True, eq=False)
class FusedStrips:
    """A warp's part of one tile, in the first pass."""

    owner: FirstPass
    halves: Sequence[Strips]
    weights: Strips
    width: int

    def finish(self, strip: int, sums: Sequence[Value]) -> list[Value]:
        """The values to store for a strip's sums. It stores the pre-activation and the scales itself."""
        writer, results = self.owner.whole, list[Value]()
        tile, activation = RegisterTile.of(sums, writer.fragment), writer.output.epilogue.activation
        step = self.width if writer.staging is None else writer.staging.tile.shape[1]
        for column in range(0, self.width, step):
            starts = range(column, tile.shape[1], self.width)
            gate, *up = pre = [
                half.finish(strip, tile[:, at : at + step], column)
                for half, at in zip(self.halves, starts, strict=True)
            ]
            for half, part in enumerate(pre if self.owner.fusion.keeps_pre else ()):
                where = self.weights.rows, self.weights.column + column, step, self.weights.batch
                self.owner.pre_writer(half).prepare(*where).store(strip, part)
            result = gate if activation is None else gate.map(functools.partial(activate, activation))
            result = self.weights.finish(strip, result * up[0] if up else result, column)
            results += result.values
        if not self.owner.quantizes:
            return results
        whole, blocks = RegisterTile.of(results, writer.fragment), range(0, self.width, SCALE_BLOCK)
        return [x for at in blocks for x in self._scaled(strip, at, whole[:, at : at + SCALE_BLOCK])]

    def _scaled(self, strip: int, column: int, block: RegisterTile) -> list[Value]:
        """Divides 128 columns by their rows' scales, which it stores. Four neighbouring lanes hold each row."""
        output, (down, across), first = self.owner.whole.output, block.origin(), self.weights.column + column
        epilogue, held = output.epilogue, list(zip(block.offsets, block.values, strict=True))
        if epilogue.terms.bias or epilogue.terms.c or callable(epilogue.activation):  # Else zeros lie past the edge.
            left = output.args.columns - first - across
            held = [(offset, select(offset[1] < left, x, Float32(0))) for offset, x in held]
        inverses = {}
        for below in dict.fromkeys(offset[0] for offset, _ in held):
            own = largest_magnitude([x for offset, x in held if offset[0] == below])
            largest = fabs(warp_reduce(lambda x, y: largest_magnitude([x, y]), own, 4))
            scale, row = scale_for(largest, epilogue.dtype), self.weights.rows[strip] + down + below
            address = self.owner.args.out_scale.address_of(row, first // SCALE_BLOCK, self.weights.batch)
            leads = (across == 0) & (row < output.args.rows) & (first < output.args.columns)
            store_words("global", address, [select(largest == math.inf, largest, scale)], leads)
            inverses[below] = reciprocal(scale)
        return [x * inverses[offset[0]] for offset, x in held]
