"""A thread block as a kernel's function sees it."""

import contextlib
from collections.abc import Iterator, Sequence

from cutlass import cute

from cutekit.device.pipeline import Load, Pipeline
from cutekit.device.ptx import SharedMemory, shared_address, when
from cutekit.device.sync import (
    WARP,
    Barrier,
    Cluster,
    block_of,
    fence_proxy_async,
    named_barrier_sync,
    pdl_launch_dependents,
    pdl_wait,
    sync_block,
    warp_index,
)
from cutekit.device.tiles import SharedTile
from cutekit.device.tma import TmaTensor

__all__ = ["Block", "open_block"]

_NAMED_BARRIERS = 15


class Block:
    """The first argument of a `cutekit.kernel`.

    `index` is this block's place in the `grid`, both of three coordinates, and `warp` is this one of its `warps`.
    `memory` adds up what the kernel allocates, which is how the launch knows it.
    """

    def __init__(self, warps: int, cluster: Cluster, memory: SharedMemory) -> None:
        self.warps, self.cluster, self.memory = warps, cluster, memory
        self.index, self.grid, self.warp = cute.arch.block_idx(), cute.arch.grid_dim(), warp_index()

    def allocate(self, tile: SharedTile, warps: int | None = None) -> SharedTile:
        """`tile` in memory of its own. With `warps`, each team of that many warps gets a separate one."""
        teams = 1 if warps is None else self._teams(warps)
        start = shared_address(self.memory.allocate(teams * tile.bytes, tile.alignment))
        return tile.at(start if teams == 1 else start + self.warp // warps * tile.bytes)

    def barrier(self) -> Barrier:
        """A barrier for TMA loads, ready for use. Every warp calls this."""
        barrier = Barrier(shared_address(self.memory.allocate(Barrier.BYTES, Barrier.BYTES)))
        with when(self.warp == 0):
            barrier.initialize()
        self.cluster.sync()
        return barrier

    def pipeline(self, stages: int, loads: Sequence[TmaTensor | Load], consumer_warps: int) -> Pipeline:
        """A ring of `stages`, each with a tile for every load, ready for use. Every warp calls this."""
        if consumer_warps > self.warps:
            raise ValueError(f"The block has {self.warps} warps, so {consumer_warps} cannot consume. Use fewer.")
        if not all(isinstance(x, TmaTensor | Load) for x in loads):
            raise TypeError("A pipeline loads by TMA. Give each of its tensors a plan: cutekit.kernel(plans=...).")
        described = [x if isinstance(x, Load) else Load(x.plan) for x in loads]
        pipeline = Pipeline.allocate(self.memory, stages, described, consumer_warps, self.cluster)
        with when(self.warp == 0):
            pipeline.initialize()
        self.cluster.sync()
        return pipeline

    def sync(self, warps: int | None = None) -> None:
        """Waits for every warp, or for this one's team of `warps`. They, TMA and `mma` then see its shared writes."""
        if warps is None or warps == self.warps:
            sync_block()
            return
        if self._teams(warps) > _NAMED_BARRIERS:
            raise ValueError(f"Only {_NAMED_BARRIERS} teams can wait apart. Use teams of more than {warps} warps.")
        fence_proxy_async()
        named_barrier_sync(warps * WARP, 1 + self.warp // warps)

    def _teams(self, warps: int) -> int:
        """Warps left over, such as a producer, belong to no team."""
        if not isinstance(warps, int) or not 1 <= warps <= self.warps:
            raise ValueError(f"A block of {self.warps} warps has no team of {warps!r}. Pass 1 to {self.warps}.")
        return self.warps // warps


@contextlib.contextmanager
def open_block(
    warps: int, cluster: Cluster, memory: SharedMemory, blocks_per_sm: int = 0, pdl: bool = False
) -> Iterator[Block]:
    """The start and the end of a kernel, around the code that is traced with its `Block`."""
    with block_of(warps):
        if pdl:
            pdl_wait()
            pdl_launch_dependents()
        yield Block(warps, cluster, memory)
