"""Building blocks for kernels in CuTe DSL.

Every asynchronous operation has the same scope: a whole converged warp calls it (a warpgroup, for wgmma), and when a
wait returns, it holds for every lane. Electing a lane, fences and warp synchronisation happen inside the call.

This package lists the blocks that most kernels need. Its modules, which are all public, hold the rest by subject:
`ptx`, `sync`, `tiles`, `tma`, `mma`, `pipeline`, `scheduler`, `epilogue` and `block`. The name `mma` here is the
function, so import from that module by its path: `from cutekit.device.mma import wgmma`.
"""

from cutlass import Constexpr

from cutekit.device.block import Block, open_block
from cutekit.device.mma import Accumulator, TensorMemory, mma, tcgen05_mma, wait_for_mma, wait_for_wgmma, wgmma
from cutekit.device.pipeline import Load, Pipeline
from cutekit.device.ptx import Registers, SharedMemory, loop, select, shared_address, when, while_loop
from cutekit.device.sync import (
    Barrier,
    Cluster,
    decrease_registers,
    increase_registers,
    lane_index,
    thread_index,
    warp_index,
)
from cutekit.device.tiles import (
    GlobalTensor,
    LayoutFragment,
    MmaFragment,
    RegisterTile,
    RowFragment,
    SharedTile,
    VectorFragment,
    copy,
    maximum,
    minimum,
    transpose_fp8,
    wait_for_copies,
    where,
)
from cutekit.device.tma import Im2colExtents, MapExtents, TmaTensor, wait_for_stores

__all__ = [
    "Accumulator",
    "Barrier",
    "Block",
    "Cluster",
    "Constexpr",
    "GlobalTensor",
    "Im2colExtents",
    "LayoutFragment",
    "Load",
    "MapExtents",
    "MmaFragment",
    "Pipeline",
    "RegisterTile",
    "Registers",
    "RowFragment",
    "SharedMemory",
    "SharedTile",
    "TensorMemory",
    "TmaTensor",
    "VectorFragment",
    "copy",
    "decrease_registers",
    "increase_registers",
    "lane_index",
    "loop",
    "maximum",
    "minimum",
    "mma",
    "open_block",
    "select",
    "shared_address",
    "tcgen05_mma",
    "thread_index",
    "transpose_fp8",
    "wait_for_copies",
    "wait_for_mma",
    "wait_for_stores",
    "wait_for_wgmma",
    "warp_index",
    "wgmma",
    "when",
    "where",
    "while_loop",
]
