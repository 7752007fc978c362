"""Tiles inside a plain `cute.kernel`, with the DSL's own control flow, tensors and `TiledMma`."""

import cutlass
import pytest
import torch
from cutlass import cute
from cutlass.cute.nvgpu import warp
from cutlass.cute.runtime import from_dlpack

import cutekit
from cutekit import layouts, sim
from cutekit.device import (
    Cluster,
    GlobalTensor,
    RegisterTile,
    SharedMemory,
    SharedTile,
    copy,
    mma,
    open_block,
    wait_for_copies,
)

TILE = SharedTile("float16", (64, 64))


def tiled(atoms):
    return cute.make_tiled_mma(warp.MmaF16BF16Op(cutlass.Float16, cutlass.Float32, (16, 8, 16)), atoms)


@cute.kernel
def native(x: cute.Tensor, out: cute.Tensor, count: cutlass.Int32):
    layout = layouts.to_dsl(TILE.layout)
    sX = cutlass.utils.SmemAllocator().allocate_tensor(cutlass.Float16, layout.outer, 1024, layout.inner)
    shared = SharedTile.from_dsl(sX)
    copy(GlobalTensor.from_dsl(x), shared, warps=4)
    wait_for_copies()
    cute.arch.fence_view_async_shared()
    cute.arch.sync_threads()
    acc, extra = RegisterTile("float32", (64, 64), warps=4), RegisterTile("float32", (64, 1), warps=4)
    for i in range(count):
        mma(acc, shared, shared)
        extra += 1.0
        if i == 1:
            acc *= 2.0
            extra.assign(extra * 10.0)
    tiled_mma = tiled((4, 1, 1))
    own = tiled_mma.get_slice(cute.arch.thread_idx()[0])
    cute.autovec_copy((acc + extra).to_dsl(tiled_mma), own.partition_C(out))


@cute.jit
def launch(x: cute.Tensor, out: cute.Tensor, count: cutlass.Int32):
    native(x, out, count).launch(grid=(1, 1, 1), block=(128, 1, 1))


def test_a_plain_kernel_adopts_tiles():
    x, out = torch.randint(-2, 3, (64, 64)).half(), torch.empty(64, 64)
    with sim.device() as gpu:
        gpu.run(launch, from_dlpack(x, assumed_align=16), from_dlpack(out, assumed_align=16), 3)
    assert torch.equal(out, 5 * x.float() @ x.float() + 21)


@pytest.mark.only("sm90")
@pytest.mark.parametrize("atoms", [(4, 1, 1), (2, 2, 1)], ids=str)
def test_fragments_keep_their_elements_and_can_be_reduced(device, atoms):
    @cutekit.kernel(warps=4)
    def center(block, x, out):
        tiled_mma = tiled(atoms)
        own = tiled_mma.get_slice(cute.arch.thread_idx()[0])
        source, target = (own.partition_A(cute.local_tile(t.to_dsl(), (64, 32), (0, 0))) for t in (x, out))
        fragment = tiled_mma.make_fragment_A(source)
        cute.autovec_copy(source, fragment)
        tile = RegisterTile.from_dsl(fragment, tiled_mma, "a")
        cute.autovec_copy((tile - tile.max(axis=0)).to_dsl(tiled_mma, "a"), target)

    x, out = torch.randn(64, 32, device=device).half(), torch.empty(64, 32, device=device).half()
    versions = x._version, out._version + 1
    center(x, out, grid=1)
    assert torch.equal(out, x - x.amax(0)) and (x._version, out._version) == versions


def unswizzled(block, x):
    SharedTile.from_dsl(
        cutlass.utils.SmemAllocator().allocate_tensor(cutlass.Float16, cute.make_layout((64, 64)), 1024)
    )


@cute.jit
def rebound_in_a_loop(block, x):
    acc = RegisterTile("float32", (16, 8))
    for _ in range(x.shape[0]):
        acc = acc + 1.0
        copy(acc, x)


@cute.jit
def rebound_in_a_branch(block, x):
    acc, other = RegisterTile("float32", (16, 8)), RegisterTile("float32", (16, 8), fill=1.0)
    if x.shape[0] > 8:
        acc = other
    copy(acc, x)


MISUSES = {
    "is rebound inside": rebound_in_a_loop,
    "Change it in place": rebound_in_a_branch,
    "not a SharedTile's layout": unswizzled,
    "no matrix in shared memory": lambda block, x: SharedTile.from_dsl(x.to_dsl()),
    "Give both the same warps": lambda block, x: RegisterTile("float32", (64, 64), 4).to_dsl(tiled((2, 2, 1))),
    "no fragment in registers": lambda block, x: RegisterTile.from_dsl(x.to_dsl(), tiled((4, 1, 1))),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_fails_while_tracing(message):
    with pytest.raises((TypeError, ValueError), match=message):
        cutekit.kernel(warps=4)(MISUSES[message]).compile(torch.empty(64, 64, dtype=torch.float16))


@cute.kernel
def opened(x: cute.Tensor, out: cute.Tensor):
    with open_block(4, Cluster(), SharedMemory()) as block:
        shared, acc = block.allocate(TILE), RegisterTile("float32", (64, 64), warps=4)
        copy(GlobalTensor.from_dsl(x), shared, warps=4)
        wait_for_copies()
        block.sync()
        mma(acc, shared, shared)
        copy(acc.sum(axis=0), GlobalTensor.from_dsl(out))


@cute.jit
def launch_opened(x: cute.Tensor, out: cute.Tensor):
    opened(x, out).launch(grid=(1, 1, 1), block=(128, 1, 1), smem=16384)


def test_a_plain_kernel_opens_a_block():
    x, out = torch.randint(-2, 3, (64, 64)).half(), torch.empty(64)
    with sim.device("sm_100a") as gpu:
        tensors = from_dlpack(x, assumed_align=16), from_dlpack(out).mark_layout_dynamic()
        gpu.run(compiled := gpu.compile(launch_opened, *tensors), *tensors)
    assert torch.equal(out, (x.float() @ x.float()).sum(0)) and "tcgen05.mma" in compiled.ptx
