"""The scales of MXFP8, MXFP4 and NVFP4, which TMA loads with each stage and the MMA warp copies to tensor memory.

In global memory they are in the blocked layout, whose modes are (atom, along K, along the rows, and two of batches).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutekit import layouts, tma
from cutekit._kernels.quantize.formats import ATOM_BYTES, ATOM_COLUMNS, ATOM_ROWS, BLOCK
from cutekit.device.epilogue import Batch
from cutekit.device.mma import SCALE_ATOM_COLUMNS, Accumulator, copy_scale_atom, tcgen05_scaled_mma
from cutekit.device.pipeline import EmptyStage, Load, Stage
from cutekit.device.ptx import Value
from cutekit.device.sync import Cluster
from cutekit.device.tiles import SharedTile
from cutekit.device.tma import TmaTensor

FP4_PAIRS = "uint8"  # TMA and shared memory see only the bytes of an FP4 operand.
STAGE_DEPTH = 128  # bytes of K
WIDTH_STEP = ATOM_ROWS // 2  # A tile may begin in the middle of an atom of B's scales.
ATOM_ELEMENTS = ATOM_BYTES // 2  # TMA moves them as 16-bit elements, since a box is at most 256 long.
_FIRST_LOAD = 2  # after A's and B's


@dataclass(frozen=True)
class TmemScales:
    """A stage has a load for A's scales, and one for those of each 128 of the tile's `width`."""

    scale_type: str
    is_fp4: bool
    width: int

    @property
    def atom_depth(self) -> int:
        """The bytes of an operand's row that one atom covers."""
        return ATOM_COLUMNS * BLOCK[self.scale_type] // (1 + self.is_fp4)

    @property
    def depth(self) -> int:
        """Atoms along K in a stage."""
        return STAGE_DEPTH // self.atom_depth

    @cached_property
    def plan(self) -> Any:
        """Of every load."""
        gmem = tma.DynamicLayout((ATOM_ELEMENTS, *[None] * 4), (1, *[None] * 4))
        tile = ATOM_ELEMENTS, self.depth
        return tma.plan(gmem, layouts.Layout(tile, (1, ATOM_ELEMENTS)), tile, dtype="uint16")

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        """Each CTA loads its own, since they are small."""
        room = SharedTile("uint8", (self.plan.bytes_per_tile // 32, 32))
        return (Load(self.plan, None, room),) * (1 + -(-self.width // ATOM_ROWS))

    @property
    def columns(self) -> int:
        """Of tensor memory."""
        return len(self.loads) * self.depth * SCALE_ATOM_COLUMNS

    def load(
        self, stage: EmptyStage, tensors: Sequence[TmaTensor], atom: Value, column: Value, k: Value, batch: Batch
    ) -> None:
        """`tensors` are A's scales, B's, and any up projection's. The tile begins at row `atom` of A's atoms."""
        first, across = column // ATOM_ROWS, range(len(self.loads) - 1)
        of_b = [(tensor, first) for tensor in tensors[1:]] if tensors[2:] else [(tensors[1], first + i) for i in across]
        for which, (tensor, row) in enumerate([(tensors[0], atom), *of_b], _FIRST_LOAD):
            stage.load(which, tensor, (0, k // self.atom_depth, row, *batch))

    def multiply(
        self, sums: Accumulator, stage: Stage, address: Value, column: Value, cluster: Cluster, accumulate: Value
    ) -> None:
        """Starts a stage's copies to `address` and its MMAs, for the tile that begins at `column`."""
        across, of_b = len(self.loads) - 1, address + self.depth * SCALE_ATOM_COLUMNS
        targets = [(address, 1), *((of_b + i * SCALE_ATOM_COLUMNS, across) for i in range(across))]
        for which, (first, stride) in enumerate(targets, _FIRST_LOAD):
            for k in range(self.depth):
                source = stage.tile(which).address + k * ATOM_BYTES
                copy_scale_atom(first + k * stride * SCALE_ATOM_COLUMNS, source, cluster)
        if self.width % ATOM_ROWS:  # A column of tensor memory has the scales of 32 of B's rows.
            of_b += (column & WIDTH_STEP) >> 5
        tcgen05_scaled_mma(sums, stage.tile(0), stage.tile(1), self.scale_type, (address, of_b), cluster, accumulate)
