"""Hopper's block scales where each row and each column has its own, as in a weight gradient.

Each sum is then multiplied by its row's scale times its column's. Loading the columns' scales into every lane and
multiplying them out would take as long as the stage's MMAs. One more MMA, in TF32, gives all the products instead.
TF32 keeps 11 bits, so each scale is split into a head and a tail, and a product is good to about 21 bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64

from cutekit._kernels.gemm.scales import BlockScales, ScaleSources, advanced
from cutekit.device.epilogue import EpilogueArguments
from cutekit.device.pipeline import Producer, Stage
from cutekit.device.ptx import Registers, Value, load_words, loop, operands, ptx, select, store_words, when
from cutekit.device.sync import WARP, fence_proxy_async, lane_index, pdl_wait

_TF32_BITS = -(1 << 13)
_PARTS = 4  # Along K, a row has (head, head, tail, tail), and a column (head, tail, head, tail).
_LOADS_IN_FLIGHT = 24
# The high word of a descriptor: no swizzle, and 128 bytes between groups of 8 columns. The low word leaves the offset
# along K at 0, so the MMA reads each column's parts twice, and the rows have zeros for the second time.
_DESCRIPTOR = 8 * 4 * _PARTS >> 4


@dataclass(frozen=True)
class ScaleProducts(BlockScales):
    """A stage holds a word for each row, and then each column's parts as the B operand of an MMA."""

    @property
    def words(self) -> int:
        return self._first_word(1) + _PARTS * self.warp_columns

    def load(self, tiles: Any, producer: Producer, args: EpilogueArguments, sources: ScaleSources) -> None:
        """The scales pass through this warp's registers, several steps' at a time, to cover the latency of a load."""
        pdl_wait()
        steps = _LOADS_IN_FLIGHT // sum(-(-side.words // WARP) for side in self.sides)
        for work in tiles:
            place, addresses = tiles.place(work.tile), Registers(2, Int64, fill=None)
            starts = place.row + lane_index(), place.column + lane_index()
            sides = list(zip(self.sides, sources.matrices, starts, (args.rows, args.columns), strict=True))
            addresses.assign([scales.address_of(start, work.first_step, place.batch) for _, scales, start, _ in sides])
            for first in loop(0, work.steps, steps):
                loaded = []
                for step in range(steps):
                    for i, (side, scales, start, end) in enumerate(sides):
                        left = select(first + step < work.steps, end - start, 0)
                        loaded.append(_load_strided(addresses[i], scales.strides.row, side.words, left))
                        addresses[i] = advanced(addresses[i], scales.strides.column * Int64(work.step_stride))
                for step in range(steps):
                    with when(first + step < work.steps), producer.fill_words() as stage:
                        self._store(stage, *loaded[2 * step : 2 * step + 2])

    def _store(self, stage: Stage, of_rows: Sequence[Value], of_columns: Sequence[Value]) -> None:
        lane = lane_index()
        for i, scale in enumerate(of_rows):
            store_words("shared", stage.side_address(i * WARP + lane), [scale])
        for column, scale in zip(range(0, self.warp_columns, WARP), of_columns, strict=True):
            address = stage.side_address(self._first_word(1) + _PARTS * (column + lane))
            in_tile = column + WARP <= self.warp_columns or lane < self.warp_columns - column
            store_words("shared", address, [scale, _without(scale, _TF32_BITS)] * 2, in_tile)
        fence_proxy_async()

    def row_bits(self) -> Value:
        """What `read_rows` takes off a scale in this lane: its head, to leave the tail, or nothing."""
        return select(lane_index() & 2 != 0, Int32(_TF32_BITS), 0)

    def read_rows(self, stage: Stage, row: Value, bits: Value) -> list[Value]:
        """This lane's part of the scales of its two rows, the first of which is `row`."""
        return [_without(load_words("shared", stage.side_address(row + down), 1)[0], bits) for down in (0, 8)]

    def multiply(self, products: Registers, stage: Stage, rows: Sequence[Value]) -> None:
        """Starts the MMA of `read_rows` by the stage's columns, as a group for `wait_for_wgmma`."""
        start = (stage.side_address(self._first_word(1)) & 0x3FFFF) >> 4
        (columns,), count = ptx(f"mov.b64 $0, {{$1, {_DESCRIPTOR}}};", start, returns=[Int64]), len(products)
        mma = f"wgmma.mma_async.sync.aligned.m64n{self.warp_columns}k8.f32.tf32.tf32"
        text = (
            f"wgmma.fence.sync.aligned;\n\t{mma} {operands(0, count)}, {operands(count, 4)}, ${count + 4}, 0, 1, 1;"
            "\n\twgmma.commit_group.sync.aligned;"
        )
        words = [x.bitcast(Int32) for x in rows]
        products.assign(ptx(text, *words, Int32(0), Int32(0), columns, returns=[Float32] * count))


def _without(scale: Value, bits: Value) -> Value:
    """The MMA itself ignores all but a number's head."""
    return scale - (scale.bitcast(Int32) & bits).bitcast(Float32)


def _load_strided(address: Value, stride: Value, count: int, left: Value) -> list[Value]:
    """Every 32nd of `count` scales from `address` on, and zeros once `left` have passed."""
    loaded = []
    for index in range(0, count, WARP):
        loaded += load_words("global", address, 1, Float32, index < left)
        address = advanced(address, stride * WARP)
    return loaded
