"""Whole kernels in plain DSL, whose counters `benchmarks/profile_counters.py` has recorded with Nsight Compute."""

import cutlass
import torch
from cutlass import Constexpr, Float16, Float32, const_expr, cute
from cutlass.cute.nvgpu import cpasync, warp
from cutlass.memory import SmemAllocator


@cute.kernel
def transpose_kernel(x, out, pitch: Constexpr):
    """By way of shared rows that are `pitch` apart, or directly if that is 0. Edges are ragged."""
    (across, down, _), (j, i, _) = cute.arch.thread_idx(), cute.arch.block_idx()
    tile = SmemAllocator().allocate_tensor(Float32, cute.make_layout((32, 32), stride=(pitch or 32, 1)))
    for step in cutlass.range_constexpr(0, 32, 8):
        row, column = 32 * i + down + step, 32 * j + across
        if (row < x.shape[0]) & (column < x.shape[1]):
            if const_expr(pitch):
                tile[down + step, across] = x[row, column]
            else:
                out[column, row] = x[row, column]
    if const_expr(pitch):
        cute.arch.sync_threads()
        for step in cutlass.range_constexpr(0, 32, 8):
            row, column = 32 * j + down + step, 32 * i + across
            if (row < out.shape[0]) & (column < out.shape[1]):
                out[row, column] = tile[across, down + step]


@cute.jit
def transpose(x, out, pitch: Constexpr):
    grid = cute.ceil_div(x.shape[1], 32), cute.ceil_div(x.shape[0], 32), 1
    transpose_kernel(x, out, pitch).launch(grid=grid, block=(32, 8, 1))


@cute.kernel
def gathered_sum_kernel(table, indices, out):
    """Sums of scattered elements, by a tree whose strides conflict and whose lanes drop out."""
    thread, cta = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    sums = SmemAllocator().allocate_tensor(Float32, cute.make_layout(256))
    sums[thread] = table[indices[cta, thread]]
    for level in cutlass.range_constexpr(8):
        cute.arch.sync_threads()
        first = thread << level + 1
        if first < 256:
            sums[first] += sums[first + (1 << level)]
    if thread == 0:
        out[cta] = sums[0]


@cute.jit
def gathered_sum(table, indices, out):
    gathered_sum_kernel(table, indices, out).launch(grid=(indices.shape[0], 1, 1), block=(256, 1, 1))


@cute.kernel
def simt_gemm_kernel(a, b, out):
    """`a.T @ b`, four by four a thread, with 16-byte accesses of which neighbouring lanes share some."""
    thread, smem = cute.arch.thread_idx()[0], SmemAllocator()
    layout = cute.make_layout((4, 16, 16))
    left, right = smem.allocate_tensor(Float32, layout, 16), smem.allocate_tensor(Float32, layout, 16)
    column, row = thread % 16, thread // 16
    sums = cute.make_rmem_tensor((4, 4), Float32)
    sums.fill(0.0)
    a, b = (cute.make_tensor(x.iterator, cute.make_layout((4, 16, x.shape[0]))) for x in (a, b))
    for start in cutlass.range(0, a.shape[2], 16, unroll=1):
        cute.autovec_copy(a[None, column, start + row], left[None, column, row])
        cute.autovec_copy(b[None, column, start + row], right[None, column, row])
        cute.arch.sync_threads()
        for k in cutlass.range_constexpr(16):
            x, y = left[None, row, k].load(), right[None, column, k].load()
            for i in cutlass.range_constexpr(4):
                sums[None, i].store(sums[None, i].load() + x[i] * y)
        cute.arch.sync_threads()
    for i in cutlass.range_constexpr(4):
        result = cute.make_tensor(out.iterator, cute.make_layout((4, 16, 64)))
        cute.autovec_copy(sums[None, i], result[None, column, 4 * row + i])


@cute.jit
def simt_gemm(a, b, out):
    simt_gemm_kernel(a, b, out).launch(grid=(1, 1, 1), block=(256, 1, 1))


@cute.kernel
def tensor_gemm_kernel(a, b, out, mma, copy, swizzle_bits: Constexpr):
    """`a @ b.T` by ldmatrix and mma.sync."""
    thread, smem = cute.arch.thread_idx()[0], SmemAllocator()
    layout = cute.make_composed_layout(
        cute.make_swizzle(swizzle_bits, 3, 3), 0, cute.make_layout((64, 64), stride=(64, 1))
    )
    tiles = smem.allocate_tensor(Float16, layout, 128), smem.allocate_tensor(Float16, layout, 128)
    own_copy, own = copy.get_slice(thread), mma.get_slice(thread)
    cute.copy(copy, own_copy.partition_S(a), own_copy.partition_D(tiles[0]))
    cute.copy(copy, own_copy.partition_S(b), own_copy.partition_D(tiles[1]))
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    cute.arch.sync_threads()
    atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(False, 4), Float16)
    left, right = mma.make_fragment_A(own.partition_A(tiles[0])), mma.make_fragment_B(own.partition_B(tiles[1]))
    load_a, load_b = cute.make_tiled_copy_A(atom, mma), cute.make_tiled_copy_B(atom, mma)
    cute.copy(load_a, load_a.get_slice(thread).partition_S(tiles[0]), load_a.get_slice(thread).retile(left))
    cute.copy(load_b, load_b.get_slice(thread).partition_S(tiles[1]), load_b.get_slice(thread).retile(right))
    result = own.partition_C(out)
    sums = mma.make_fragment_C(result)
    sums.fill(0.0)
    cute.gemm(mma, sums, left, right, sums)
    cute.autovec_copy(sums, result)


@cute.jit
def tensor_gemm(a, b, out, swizzle_bits: Constexpr, asynchronous: Constexpr):
    op = warp.MmaF16BF16Op(Float16, Float32, (16, 8, 16))
    mma = cute.make_tiled_mma(op, cute.make_layout((2, 2, 1)), permutation_mnk=(32, 32, 16))
    move = (
        cpasync.CopyG2SOp(cute.nvgpu.LoadCacheMode.GLOBAL) if const_expr(asynchronous) else cute.nvgpu.CopyUniversalOp()
    )
    atom = cute.make_copy_atom(move, Float16, num_bits_per_copy=128)
    copy = cute.make_tiled_copy_tv(atom, cute.make_layout((16, 8), stride=(8, 1)), cute.make_layout((1, 8)))
    tensor_gemm_kernel(a, b, out, mma, copy, swizzle_bits).launch(grid=(1, 1, 1), block=(128, 1, 1))


def integers(*shape, high=4):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(sum(shape) + high))


def cases():
    """For each name: the function, its tensors with the output last, its constants, and the right output."""
    x, table, indices = integers(100, 70).float(), integers(500).float(), integers(3, 256, high=500).int()
    a, b = integers(64, 64).float(), integers(64, 64, high=5).float()
    table = {
        "padded transpose": (transpose, [x], [33], x.T),
        "conflicted transpose": (transpose, [x], [32], x.T),
        "uncoalesced transpose": (transpose, [x], [0], x.T),
        "gather and tree sum": (gathered_sum, [table, indices], [], table[indices].sum(1)),
        "SIMT GEMM": (simt_gemm, [a, b], [], a.T @ b),
        "tensor-core GEMM, unswizzled": (tensor_gemm, [a.half(), b.half()], [0, False], a @ b.T),
        "tensor-core GEMM, swizzled, by cp.async": (tensor_gemm, [a.half(), b.half()], [3, True], a @ b.T),
    }
    return {
        name: (function, [*inputs, torch.zeros(want.shape)], constants, want)
        for name, (function, inputs, constants, want) in table.items()
    }
