"""What decides the code of a Blackwell kernel, and the shared and tensor memory that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from cutekit._kernels.attention.config import CONVERTED_STAGES, Config, Item, Memory, allocate_staging
from cutekit._kernels.attention.work import allocate_queue
from cutekit.device.mma import Accumulator, TensorMemory
from cutekit.device.pipeline import Load, Pipeline
from cutekit.device.ptx import ELEMENT_BYTES, SharedMemory, Value
from cutekit.device.sync import WARP, WARPGROUP, Cluster
from cutekit.device.tiles import SharedTile

GROUP_WARPS = WARPGROUP // WARP  # Each of them can reach a quarter of tensor memory's 128 rows.
_CLAIM_BARRIER = 2


class Handoff(NamedTuple):
    """The rings around one softmax warpgroup. Each has one stage, so that a thread waits on its own rows alone."""

    scores: Pipeline  # from the MMA warp, until they are in registers
    factors: Pipeline  # to the rescaling warps: one for each row and block, and a last that normalises the row
    probabilities: Pipeline  # to the MMA warp. The rescaling warps arrive too, once P·V may touch the output.


@dataclass(frozen=True, eq=False)
class BlackwellMemory(Memory):
    """There is a `Handoff` for each softmax warpgroup."""

    handoffs: tuple[Handoff, ...]
    tmem: TensorMemory

    @property
    def pipelines(self) -> list[Pipeline]:
        return [*super().pipelines, *(ring for handoff in self.handoffs for ring in handoff)]


class Columns(NamedTuple):
    """A softmax warpgroup's matrices in tensor memory. All warpgroups take turns with the same `scores`."""

    scores: Accumulator
    probabilities: Accumulator
    out: Accumulator


@dataclass(frozen=True)
class BlackwellConfig(Config):
    """Each of one or two warpgroups takes the softmax of 128 rows, with a thread for each."""

    warp_rows = WARP

    @property
    def converting_warps(self) -> int:
        return GROUP_WARPS * self.widens

    @property
    def _probability_columns(self) -> int:
        return self.block * ELEMENT_BYTES[self.dtype] // 4

    def columns(self, tmem: Value, group: Value) -> Columns:
        """The outputs come first in tensor memory, then the scores, and then the probabilities."""
        scores, width = tmem + self.warpgroups * self.value_size, self._probability_columns
        return Columns(
            Accumulator((WARPGROUP, self.block), scores),
            Accumulator((WARPGROUP, width), scores + self.block + group * width),
            Accumulator((WARPGROUP, self.value_size), tmem + group * self.value_size),
        )

    @cached_property
    def memory(self) -> BlackwellMemory:
        memory, writers = SharedMemory(), self.converting_warps // 2

        def ring(load: Load, wide: SharedTile) -> tuple[Pipeline, Pipeline | None]:
            if not self.widens:
                return Pipeline.allocate(memory, self.stages, [load], 1, tcgen05="reads"), None
            raw = Pipeline.allocate(memory, self.stages, [load], writers)
            return Pipeline.for_writers(memory, CONVERTED_STAGES, [wide], writers, 1, tcgen05="reads"), raw

        queries = Pipeline.allocate(memory, 1, [self.query_load], 1, tcgen05="reads")
        (keys, raw_keys), (values, raw_values) = map(ring, (self.key_load, self.value_load), self.wide_tiles)
        handoffs = tuple(
            Handoff(
                Pipeline.allocate(memory, 1, (), GROUP_WARPS, tcgen05="fills"),
                Pipeline.for_writers(memory, 1, [], GROUP_WARPS, GROUP_WARPS, side_words=WARPGROUP),
                Pipeline.for_writers(memory, 1, [], 2 * GROUP_WARPS, 1, tcgen05="reads"),
            )
            for _ in range(self.warpgroups)
        )
        readers = self.softmax_warps + GROUP_WARPS
        columns = self.block + self.warpgroups * (self._probability_columns + self.value_size)
        tmem = TensorMemory.allocate(memory, columns, readers, Cluster(), _CLAIM_BARRIER)
        work = allocate_queue(memory, Item, readers + 2 + self.converting_warps)
        row_max = memory.allocate(4 * self.rows)
        staging = allocate_staging(memory, self.out_dtype, self.value_size, GROUP_WARPS, WARP)
        size = max(memory.bytes, tmem.least_shared_bytes)
        return BlackwellMemory(
            work, queries, keys, values, raw_keys, raw_values, row_max, staging, size, handoffs, tmem
        )
