"""A thread block as a kernel's function sees it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from cutlass import cute

from cutekit._architectures import family_of
from cutekit.device.mma import TMEM_COLUMNS, Accumulators
from cutekit.device.pipeline import Load, Pipeline
from cutekit.device.ptx import SharedMemory, Value, architecture, shared_address, when, whole_loops
from cutekit.device.sync import (
    Barrier,
    Cluster,
    block_of,
    fence_proxy_async,
    pdl_launch_dependents,
    pdl_wait,
    sync_block,
    sync_team,
    warp_index,
)
from cutekit.device.tiles import RegisterTile, SharedTile, copy
from cutekit.device.tma import TmaTensor, wait_for_stores

__all__ = ["Block", "open_block"]


class Block:
    """The first argument of a `cutekit.kernel`.

    `index` is this block's place in the `grid`, both of three coordinates, and `warp` is this one of its `warps`.
    `memory` adds up what the kernel allocates, which is how the launch knows it.
    """

    def __init__(self, warps: int, cluster: Cluster, memory: SharedMemory) -> None:
        self.warps, self.cluster, self.memory = warps, cluster, memory
        self.index, self.grid, self.warp = cute.arch.block_idx(), cute.arch.grid_dim(), warp_index()
        self._staging: dict[Any, int] = {}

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

    def store(self, tile: RegisterTile, tensor: TmaTensor, origin: Sequence[Value], reduce: str | None = None) -> None:
        """Rounds a register tile and stores it by TMA, with its first element at `origin`. All its warps call this.

        Each warp sends its own strips through two shared tiles of the tensor's plan, which must be as tall as a strip.
        No warp waits for another, and the last stores run on behind the call. `reduce` is that of `TmaTensor.store`.
        """
        if not (isinstance(tile, RegisterTile) and isinstance(tensor, TmaTensor)):
            raise TypeError("block.store takes a RegisterTile and a tensor with a plan. For any other, use copy.")
        staged, strips = SharedTile.of(tensor.plan), tile.strips()
        (height, width), shape = staged.shape, strips[0][1].shape
        if shape[0] % height or shape[1] % width:
            raise ValueError(
                f"A warp holds {tile} in strips of {shape}, which the plan's {staged.shape} tile does not divide. "
                f"Plan the tensor with a SharedTile of {shape[0]} rows, and columns that divide {shape[1]}."
            )
        warps = self.warps - self.warps % tile._spread.team
        if (key := (staged.bytes, staged.alignment, warps)) not in self._staging:
            self._staging[key] = self.memory.allocate(2 * warps * staged.bytes, staged.alignment, "staging")
        corners = [(down, right) for down in range(0, shape[0], height) for right in range(0, shape[1], width)]
        pieces = [(start, strip, corner) for start, strip in strips for corner in corners]
        for index, ((row, column), strip, (down, right)) in enumerate(pieces):
            buffer = (index + len(pieces)) % 2  # Every call ends with buffer 1, so the next knows which is free.
            rounded = strip[down : down + height, right : right + width].to(staged.dtype)
            shared = staged.at(shared_address(self._staging[key]) + (self.warp * 2 + buffer) * staged.bytes)
            wait_for_stores(pending=int(index > 0 or buffer == 0))
            copy(rounded, shared)
            tensor.store(shared, (origin[0] + row + down, origin[1] + column + right, *origin[2:]), reduce=reduce)

    def sync(self, warps: int | None = None) -> None:
        """Waits for every warp, or for this one's team of `warps`. They, TMA and `mma` then see its shared writes."""
        if warps is None or warps == self.warps:
            sync_block()
            return
        self._teams(warps)
        fence_proxy_async()
        sync_team(warps)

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
    if pdl:
        pdl_wait()
    columns = 1 << (TMEM_COLUMNS // max(1, blocks_per_sm)).bit_length() - 1
    accumulators = Accumulators(warps, memory, columns) if family_of(architecture()) == "sm100" else None
    if pdl:  # This comes after the claim of tensor memory, for which the next kernel would otherwise compete.
        pdl_launch_dependents()
    block = Block(warps, cluster, memory)
    with block_of(warps, memory, accumulators):
        with whole_loops():
            yield block
        if block._staging:
            wait_for_stores()
        if accumulators:
            accumulators.close(cluster)
