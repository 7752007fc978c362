"""Correct kernels, in plain DSL and in `cutekit.kernel`, with bugs that can be switched on by name.

A comment such as `# @load` marks a line that a finding has to cite.
"""

# ruff: noqa: SIM102 (the outer conditions are compile-time ones)

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import cpasync, warpgroup
from cutlass.memory import SmemAllocator
from cutlass.utils import hopper_helpers

import cutekit
from cutekit import sim
from cutekit.device import RegisterTile, SharedTile, copy, loop, mma, wait_for_mma, when


@cute.jit
def mirrored(tile, thread):
    return tile[63 - thread]  # @mirror


@cute.kernel
def exchange_kernel(x, out, bug: Constexpr):
    """Threads swap values through shared memory, first across the CTA and then with the next lane."""
    thread, smem = cute.arch.thread_idx()[0], SmemAllocator()
    total = smem.allocate_tensor(Int32, cute.make_layout(1))
    tile = smem.allocate_tensor(Float32, cute.make_layout(64))  # @tile
    if const_expr(bug != "counter not zeroed"):
        if thread == 0:
            total[0] = 0
    if thread < 64 - 4 * int(bug == "tail not written"):
        tile[thread >> int(bug == "lanes store to one place")] = x[thread]  # @fill
    if const_expr(bug == "barrier in a branch"):
        if thread < 32:
            cute.arch.barrier(barrier_id=1, number_of_threads=64)  # @branch
    if const_expr(bug != "no barrier before the read"):
        cute.arch.sync_threads()
    value = mirrored(tile, thread - int(bug == "shared overrun"))
    if const_expr(bug != "no barrier before the reuse"):
        cute.arch.sync_threads()
    tile[thread] = value  # @reuse
    if const_expr(bug != "no sync_warp"):
        cute.arch.sync_warp()
    value = tile[thread ^ 1]  # @neighbour
    cute.arch.sync_threads()
    cute.arch.atomic_add(total.iterator, Int32(1))  # @count
    if const_expr(bug != "no barrier after atomics"):
        cute.arch.sync_threads()
    out[thread + int(bug == "global overrun")] = value + total[0]  # @result


@cute.jit
def exchange(x, out, bug: Constexpr):
    exchange_kernel(x, out, bug).launch(grid=(1, 1, 1), block=(64, 1, 1))


def run_exchange(gpu, bug):
    x, out = torch.arange(64.0), torch.zeros(64)
    gpu.run(exchange, x, out, bug)
    return out, x.flip(0).view(32, 2).flip(1).flatten() + 64


@cute.kernel
def total_kernel(x, parts, out, count, bug: Constexpr):
    """Each CTA leaves its part and counts itself. The last one adds them up."""
    cta = cute.arch.block_idx()[0]
    value = x[cta ^ int(bug == "neighbour updated in place")]  # @input
    x[cta] = value * 2  # @update
    parts[cta >> int(bug == "CTAs write one element")] = value  # @part
    if const_expr(bug == "sum without atomics"):
        out[1] += value  # @plain
    if const_expr(bug == "zeroed during atomics"):
        if cta == 0:
            out[2] = 1.0  # @zero
    cute.arch.atomic_add(out.iterator + 2, value)  # @add
    if const_expr(bug != "flag without a fence"):
        cute.arch.fence_acq_rel_gpu()
    if cute.arch.atomic_add(count.iterator, Int32(1), sem="acquire", scope="gpu") == 3:
        out[0] = parts[0] + parts[1] + parts[2] + parts[3]  # @gather
        count[0] = 0


@cute.jit
def total(x, parts, out, count, bug: Constexpr):
    total_kernel(x, parts, out, count, bug).launch(grid=(4, 1, 1), block=(1, 1, 1))


def run_total(gpu, bug):
    out = torch.zeros(3)
    gpu.run(total, torch.arange(1.0, 5), torch.zeros(4), out, torch.zeros(1).int(), bug)
    return out, torch.tensor([10.0, 0, 10])


@cute.kernel
def prefetch_kernel(x, out, bug: Constexpr):
    """Two rows come by cp.async, and the first is used while the second is in flight."""
    thread = cute.arch.thread_idx()[0]
    rows = SmemAllocator().allocate_tensor(Float32, cute.make_layout((1, 64, 2)), 16)
    atom = cute.make_copy_atom(cpasync.CopyG2SOp(), Float32, num_bits_per_copy=32)
    source = cute.make_tensor(x.iterator, rows.layout)
    for row in cutlass.range_constexpr(2):
        cute.copy(atom, source[None, thread, row], rows[None, thread, row])  # @cp.async
        cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(2 if const_expr(bug == "too many groups pending") else 1)
    if const_expr(bug != "no barrier after cp.async"):
        cute.arch.sync_threads()
    out[thread] = rows[0, 63 - thread, 0]  # @use
    cute.arch.cp_async_wait_group(0)


@cute.jit
def prefetch(x, out, bug: Constexpr):
    prefetch_kernel(x, out, bug).launch(grid=(1, 1, 1), block=(64, 1, 1))


def run_prefetch(gpu, bug):
    x, out = torch.arange(128.0), torch.zeros(64)
    gpu.run(prefetch, x, out, bug)
    return out, x[:64].flip(0)


@cute.struct
class RingStorage:
    full: cute.struct.MemRange[Int64, 2]
    empty: cute.struct.MemRange[Int64, 2]
    stages: cute.struct.Align[cute.struct.MemRange[Float32, 64], 128]
    staging: cute.struct.Align[cute.struct.MemRange[Float32, 32], 128]


def partition(atom, tensor, shared):
    return cpasync.tma_partition(atom, 0, cute.make_layout(1), shared, cute.zipped_divide(tensor, (32,)))


@cute.kernel
def ring_kernel(load, x, store, out, bug: Constexpr):
    """Warp 0 fills a ring by TMA. Warp 1 doubles each row of it, and stores that by TMA."""
    lane, warp = cute.arch.lane_idx(), cute.arch.make_warp_uniform(cute.arch.warp_idx())
    storage = SmemAllocator().allocate(RingStorage)  # @storage
    full, empty = storage.full.data_ptr(), storage.empty.data_ptr()
    stages, staging = storage.stages.get_tensor(cute.make_layout((32, 2))), storage.staging.get_tensor((32, 1))
    (to_stage, from_x), (from_staging, to_out) = partition(load, x, stages), partition(store, out, staging)
    arrivals = {"count too high": 33, "count too low": 31}.get(bug, 32)
    if cute.arch.thread_idx()[0] < 2:
        cute.arch.mbarrier_init(full + lane, 1)  # @init
        cute.arch.mbarrier_init(empty + lane, arrivals)
    cute.arch.mbarrier_init_fence()
    if const_expr(bug != "no barrier after init"):
        cute.arch.sync_threads()
    for row in range(4):
        stage, lap = row % 2, row // 2
        if warp == 0:
            cute.arch.mbarrier_wait(empty + stage, lap ^ 1)  # @await-empty
            with cute.arch.elect_one():
                size = 256 if const_expr(bug == "wrong byte count") else 128
                cute.arch.mbarrier_arrive_and_expect_tx(full + stage, size)  # @expect
            cute.copy(load, from_x[None, row], to_stage[None, stage], tma_bar_ptr=full + stage)  # @refill
        else:
            cute.arch.mbarrier_wait(full + stage, 0 if const_expr(bug == "phase never flips") else lap)  # @await-full
            if const_expr(bug == "released before the read"):
                cute.arch.mbarrier_arrive(empty + stage)
            value = stages[lane, stage]  # @read
            if const_expr(bug != "no fence before the refill"):
                cute.arch.fence_view_async_shared()
            if const_expr(bug != "released before the read"):
                cute.arch.mbarrier_arrive(empty + stage)  # @release
            staging[lane, 0] = 2 * value  # @stage
            if const_expr(bug != "no fence before the store"):
                cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            if lane == 0:
                cute.copy(store, from_staging[None, 0], to_out[None, row])  # @store
            if const_expr(bug != "store not committed"):
                cute.arch.cp_async_bulk_commit_group()
            waits = row < {"no wait for the store": 0, "exit with a store in flight": 3}.get(bug, 4)
            if waits & (lane == int(bug == "another lane waits")):
                cute.arch.cp_async_bulk_wait_group(0, read=True)  # @await-store
            cute.arch.sync_warp()


@cute.jit
def ring(x, out, bug: Constexpr):
    load, x = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), x, cute.make_layout(32), (32,))
    store, out = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), out, cute.make_layout(32), (32,))
    ring_kernel(load, x, store, out, bug).launch(grid=(1, 1, 1), block=(64, 1, 1))


def run_ring(gpu, bug):
    x, out = torch.arange(128.0), torch.zeros(128)
    gpu.run(ring, sim.tensor(x, 16), sim.tensor(out, 16), bug)
    return out, 2 * x


def operand_layout(swizzle):
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind[f"K_SW{swizzle}"], cutlass.Float16)
    return cute.tile_to_shape(atom, (64, 64), (0, 1))


@cute.kernel
def square_kernel(load, a, out, tiled_mma, bug: Constexpr):
    """`a @ a.T` by one wgmma a step."""
    thread, smem = cute.arch.thread_idx()[0], SmemAllocator()
    written, read = operand_layout(128), operand_layout(64 if const_expr(bug == "swizzles differ") else 128)
    tile = smem.allocate_tensor(cutlass.Float16, written.outer, 1024, written.inner)
    loaded = smem.allocate_array(Int64, 1)
    if thread == 0:
        cute.arch.mbarrier_init(loaded, 1)
        cute.arch.mbarrier_arrive_and_expect_tx(loaded, 64 * 64 * 2)
    cute.arch.sync_threads()
    shared, source = cpasync.tma_partition(
        load, 0, cute.make_layout(1), cute.group_modes(tile, 0, 2), cute.group_modes(a, 0, 2)
    )
    if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0:
        cute.copy(load, source, shared, tma_bar_ptr=loaded)  # @load
    if const_expr(bug != "no wait for the load"):
        cute.arch.mbarrier_wait(loaded, 0)
    operand, own = cute.make_tensor(cute.recast_ptr(tile.iterator, read.inner), read.outer), tiled_mma.get_slice(thread)
    left = tiled_mma.make_fragment_A(own.partition_A(operand))
    right = tiled_mma.make_fragment_B(own.partition_B(operand))
    result = own.partition_C(out)
    sums = cute.make_rmem_tensor(result.shape, Float32)
    sums.fill(0.0)
    tiled_mma.set(warpgroup.Field.ACCUMULATE, True)
    if const_expr(bug != "no wgmma.fence"):
        warpgroup.fence()
    cute.gemm(tiled_mma, sums, left, right, sums)  # @wgmma
    warpgroup.commit_group()
    warpgroup.wait_group(int(bug == "accumulators read early"))
    result.store(sums.load())  # @epilogue
    warpgroup.wait_group(0)


@cute.jit
def square(a, out, bug: Constexpr):
    half, k_major = cutlass.Float16, cute.nvgpu.OperandMajorMode.K
    tiled_mma = hopper_helpers.make_trivial_tiled_mma(half, half, k_major, k_major, Float32, (1, 1, 1), (64, 64))
    load, a = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), a, operand_layout(128), (64, 64))
    square_kernel(load, a, out, tiled_mma, bug).launch(grid=(1, 1, 1), block=(128, 1, 1))


def small_integers(*shape):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(0)).half()


def run_square(gpu, bug):
    a, out = small_integers(64, 64), torch.zeros(64, 64)
    gpu.run(square, sim.tensor(a, 16), sim.tensor(out, 16), bug)
    return out, a.float() @ a.float().T


TILE = SharedTile("float16", (64, 16))


def run_blocks(gpu, bug):
    """`a @ a.T` again, from cutekit's building blocks."""

    @cutekit.kernel(warps=5, plans={"a": TILE.plan()})
    def multiply(block, a, out):
        ring = block.pipeline(2, [a], consumer_warps=4)  # @pipeline
        staging = block.allocate(SharedTile("float32", (64, 64)))
        with when(block.warp == 4):
            producer = ring.producer()
            for k in loop(0, 48 if bug == "trip counts differ" else 64, 16):
                with producer.fill() as stage:
                    stage.load(0, a, (0, k))  # @stage-load
        with when(block.warp < 4):
            consumer, sums = ring.consumer(), RegisterTile("float32", (64, 64), warps=4)
            for _ in loop(0, 64, 16):
                tile = consumer.wait().tile(0)  # @stage-wait
                mma(sums, tile, tile.T, wait=False)  # @mma
                wait_for_mma(sums, pending=int(bug == "released under a running MMA"))
                consumer.release()
            wait_for_mma(sums)
            copy(sums, staging)  # @spill
            if bug != "no block.sync":
                block.sync(4)
            copy(staging.T, transposed := RegisterTile("float32", (64, 64), warps=4))  # @reload
            copy(transposed, out, at=(0, 0))

    a, out = small_integers(64, 64), torch.zeros(64, 64)
    multiply(a, out, grid=1)
    return out, a.float() @ a.float().T


@cute.kernel
def swap_kernel(x, out, bug: Constexpr):
    """The two CTAs of a cluster read each other's shared memory."""
    rank = cute.arch.block_idx_in_cluster()
    own = SmemAllocator().allocate_tensor(Float32, cute.make_layout(1))
    own[0] = x[rank]  # @own
    if const_expr(bug != "no cluster barrier"):
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    address = cute.arch.map_dsmem_ptr(own.iterator, rank ^ 1).toint().ir_value()
    text = "ld.shared::cluster.f32 $0, [$1];"
    out[rank] = Float32(llvm.inline_asm(Float32.mlir_type, [address], text, "=f,r", has_side_effects=True))  # @peer
    if const_expr(bug != "peer exits early"):
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()


@cute.jit
def swap(x, out, bug: Constexpr):
    swap_kernel(x, out, bug).launch(grid=(2, 1, 1), block=(1, 1, 1), cluster=(2, 1, 1))


def run_swap(gpu, bug):
    x, out = torch.tensor([1.0, 2]), torch.zeros(2)
    gpu.run(swap, x, out, bug)
    return out, x.flip(0)
