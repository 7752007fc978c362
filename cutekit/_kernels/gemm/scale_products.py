"""Hopper's block scales where each row and each column has its own, as in a weight gradient.

Each sum is then multiplied by its row's scale times its column's. Loading the columns' scales into every lane and
multiplying them out would take as long as the stage's MMAs. One more MMA, in TF32, gives all the products instead.
TF32 keeps 11 bits, so each scale is split into a head and a tail, and a product is good to 20 bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass import Float32, Int32, Int64

from cutekit._kernels.gemm.scales import BlockScales, ScaleSources
from cutekit.device.epilogue import EpilogueArguments, Matrix
from cutekit.device.pipeline import Producer, Stage
from cutekit.device.ptx import Registers, Value, load_words, loop, minimum, operands, ptx, select, store_words, when
from cutekit.device.sync import WARP, fence_proxy_async, lane_index, pdl_wait, warp_index

_TF32_BITS = -(1 << 13)
_PARTS = 4  # Along K, a row has (head, head, tail, tail), and a column (head, tail, head, tail).
_LOADS_IN_FLIGHT, _MOST_STEPS = 24, 8
# The high word of a descriptor: no swizzle, and 128 bytes between groups of 8 columns. The low word leaves the offset
# along K at 0, so the MMA reads each column's parts twice, and the rows have zeros for the second time.
_DESCRIPTOR = 8 * 4 * _PARTS >> 4


@dataclass(frozen=True)
class ScaleProducts(BlockScales):
    """A stage holds a word for each row, and then each column's parts as the B operand of an MMA."""

    warps: ClassVar[int] = 2

    @property
    def words(self) -> int:
        return self._first_word(1) + _PARTS * self.warp_columns

    def load(self, tiles: Any, producer: Producer, args: EpilogueArguments, sources: ScaleSources) -> None:
        """Two neighbouring warps take a side each. One alone could not keep up with the MMAs."""
        pdl_wait()
        for which, end in enumerate((args.rows, args.columns)):
            with when(warp_index() & 1 == which):
                self._load_side(which, tiles, producer, sources.matrices[which], end)

    def _load_side(self, which: int, tiles: Any, producer: Producer, scales: Matrix, end: Value) -> None:
        """The scales pass through registers, several steps' at a time, to cover the latency of a load.

        Past the matrix's edge or the last step, a lane loads the last scale again.
        """
        runs, store = range(0, self.sides[which].words, WARP), self._store_columns if which else self._store_rows
        steps = min(_MOST_STEPS, _LOADS_IN_FLIGHT // len(runs))
        for work in tiles:
            place, addresses = tiles.place(work.tile), Registers(len(runs), Int64, fill=None)
            rows = [minimum(place[which] + run + lane_index(), end - 1) for run in runs]
            addresses.assign([scales.address_of(row, work.first_step, place.batch) for row in rows])
            stride = scales.strides.column * Int64(work.step_stride)
            for first in loop(0, work.steps, steps):
                loaded = []
                for step in range(steps):
                    loaded.append([load_words("global", address, 1)[0] for address in addresses])
                    distance = select(first + step + 1 < work.steps, stride, 0)
                    addresses.assign([address + distance for address in addresses])
                for step, values in enumerate(loaded):
                    with when(first + step < work.steps), producer.fill_words() as stage:
                        store(stage, values)

    def _store_rows(self, stage: Stage, scales: Sequence[Value]) -> None:
        for i, scale in enumerate(scales):
            store_words("shared", stage.side_address(i * WARP + lane_index()), [scale])

    def _store_columns(self, stage: Stage, scales: Sequence[Value]) -> None:
        lane = lane_index()
        for column, scale in zip(range(0, self.warp_columns, WARP), scales, strict=True):
            address = stage.side_address(self._first_word(1) + _PARTS * (column + lane))
            in_tile = column + WARP <= self.warp_columns or lane < self.warp_columns - column
            head = _masked(scale, _TF32_BITS)  # Storing the scale itself would give each load four registers.
            store_words("shared", address, [head, scale - head] * 2, in_tile)
        fence_proxy_async()

    def row_bits(self) -> Value:
        """What `read_rows` takes off a scale in this lane: its head, to leave the tail, or nothing."""
        return select(lane_index() & 2 != 0, Int32(_TF32_BITS), 0)

    def read_rows(self, stage: Stage, row: Value, bits: Value) -> list[Value]:
        """This lane's part of the scales of its two rows, the first of which is `row`."""
        scales = [load_words("shared", stage.side_address(row + down), 1)[0] for down in (0, 8)]
        return [scale - _masked(scale, bits) for scale in scales]  # The MMA reads only the head of a whole one.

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


def _masked(scale: Value, bits: Value) -> Value:
    return (scale.bitcast(Int32) & bits).bitcast(Float32)
