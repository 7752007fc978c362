"""The copy and the transpose through TMA: each CTA loads one tile and stores it.

There is no pipeline. An SM holds half a dozen CTAs or more, and their transfers overlap.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, cute

from cutekit import layouts, tma
from cutekit._kernels.arguments import Arguments, example_arguments
from cutekit._kernels.copy.operands import Operands
from cutekit.device.ptx import Value, load_words, shared_address, store_words, when
from cutekit.device.ptx.pairs import permute
from cutekit.device.sync import (
    WARP,
    Barrier,
    fence_proxy_async,
    named_barrier_sync,
    pdl_launch_dependents,
    pdl_wait,
    thread_index,
    warp_index,
)
from cutekit.device.tma import MapExtents, TmaTensor, wait_for_stores

_CHUNK = 16


class Tiles(NamedTuple):
    """Both tensors' descriptors, and the number of tiles along each mode."""

    source: MapExtents
    target: MapExtents
    counts: Sequence[Value]


@dataclass(frozen=True)
class TmaCopy:
    """Copies `rank` modes in tiles that span the first two. The target's mode 0 is contiguous.

    So is the source's, or with `transpose` its mode 1. The tile is then square, with 8 or 16 chunks of 16 bytes a row.
    """

    itemsize: int
    tile: tuple[int, int]
    rank: int
    transpose: bool

    @functools.cached_property
    def plans(self) -> tuple[tma.Plan, tma.Plan]:
        """The load's plan and the store's."""
        return self._plan(int(self.transpose)), self._plan(0)

    def _plan(self, major: int) -> tma.Plan:
        gmem = tma.DynamicLayout((None,) * self.rank, tuple(1 if i == major else None for i in range(self.rank)))
        smem = layouts.Layout(self.tile, (self.tile[1], 1) if major else (1, self.tile[0]))
        return tma.plan(gmem, smem, dtype=f"uint{8 * self.itemsize}")

    @property
    def _chunks(self) -> int:
        return self.tile[0] * self.itemsize // _CHUNK

    @property
    def _threads(self) -> int:
        return self._chunks**2 if self.transpose else WARP

    def arguments(self) -> tuple[Any, ...]:
        source, target = map(MapExtents.example, self.plans)
        return example_arguments(Operands, (), Tiles(source, target, (Int32(0),) * self.rank))

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        (source, target), _, tiles, _, stream = Arguments.of(Operands, arguments)
        load = TmaTensor.bind(self.plans[0], source, tiles.source)
        store = TmaTensor.bind(self.plans[1], target, tiles.target)
        self.kernel(load, store, tiles.counts).launch(
            grid=(math.prod(tiles.counts), 1, 1),
            block=(self._threads, 1, 1),
            smem=self.plans[0].smem_bytes + Barrier.BYTES,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, load: TmaTensor, store: TmaTensor, counts: Any) -> None:
        self._move_tile(load, store, self._origin(counts))

    def _origin(self, counts: Sequence[Value]) -> list[Value]:
        index, origin = cute.arch.block_idx()[0], []
        for count in counts[:-1]:
            origin.append(index % count)
            index = index // count
        origin.append(index)
        return [origin[0] * self.tile[0], origin[1] * self.tile[1], *origin[2:]]

    def _move_tile(self, load: TmaTensor, store: TmaTensor, origin: Sequence[Value]) -> None:
        buffer, barrier = shared_address(), Barrier(shared_address(load.plan.smem_bytes))
        is_first_warp = warp_index() == 0
        pdl_launch_dependents()
        with when(is_first_warp):
            barrier.initialize()
            pdl_wait()
            barrier.expect(load.plan)
            load.load(buffer, barrier.address, origin)
        named_barrier_sync(self._threads, 1)
        barrier.wait()
        if self.transpose:
            self._transpose_in_place(buffer)
        with when(is_first_warp):
            store.store(buffer, origin)
            wait_for_stores()

    def _transpose_in_place(self, buffer: Value) -> None:
        """Each thread takes a square block whose rows are one chunk, and puts it down on the diagonal's other side."""
        side, pitch = _CHUNK // self.itemsize, self._chunks * _CHUNK
        # Eight neighbouring threads work along a diagonal, so that both their loads and their stores cover all banks.
        thread = thread_index()
        column = thread & self._chunks - 1
        row = thread // self._chunks ^ thread & 7
        start = buffer + row * side * pitch + column * _CHUNK
        block = [load_words("shared", start + i * pitch, 4, Int32) for i in range(side)]
        named_barrier_sync(self._threads, 1)
        start = buffer + column * side * pitch + row * _CHUNK
        for i, words in enumerate(_transposed(block, self.itemsize)):
            store_words("shared", start + i * pitch, words)
        fence_proxy_async()
        named_barrier_sync(self._threads, 1)


def _transposed(block: list[list[Value]], itemsize: int) -> list[list[Value]]:
    """The transpose of a square of elements, given and returned as rows of four words."""
    if itemsize >= 4:
        n = itemsize // 4
        return [[word for row in block for word in row[j : j + n]] for j in range(0, 4, n)]
    # Zipping pairs of rows makes elements twice as wide: the even columns go to one square, the odd to another.
    pairs = list(zip(block[::2], block[1::2], strict=True))
    halves = [
        _transposed([[permute(x, y, bytes_) for x, y in zip(*pair, strict=True)] for pair in pairs], 2 * itemsize)
        for bytes_ in ((0x6240, 0x7351) if itemsize == 1 else (0x5410, 0x7632))
    ]
    return [row for rows in zip(*halves, strict=True) for row in rows]
