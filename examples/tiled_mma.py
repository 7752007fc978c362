"""Lesson 7: a CuTe DSL kernel adopts cutekit's plan and pipeline, and keeps its own `TiledMma` and `cute.copy`.

The plan replaces `make_tiled_tma_atom` and `tma_partition`, and checks every tensor at its call. The pipeline replaces
the barriers, their byte counts and their phases. The product itself stays as it was.
"""

import cutlass
import torch
from cutlass import cute
from cutlass.cute.nvgpu import warp

import cutekit
from cutekit.device import RegisterTile, SharedTile, copy, maximum

ROWS, COLUMNS, DEPTH, STAGES, MATH_WARPS = 128, 128, 64, 3, 4
PLANS = {"a": SharedTile("bfloat16", (ROWS, DEPTH)).plan(), "w": SharedTile("bfloat16", (COLUMNS, DEPTH)).plan()}


def load_fragment(make_tiled_copy, tiled_mma, shared, fragment):
    """Plain CuTe: ldmatrix from a swizzled shared tensor into an MMA's operand."""
    atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(transpose=False, num_matrices=4), cutlass.BFloat16)
    tiled_copy = make_tiled_copy(atom, tiled_mma)
    own = tiled_copy.get_slice(cute.arch.thread_idx()[0])
    cute.copy(tiled_copy, own.partition_S(shared), own.retile(fragment))


def add_product(tiled_mma, accumulator, sA, sB):
    """Plain CuTe: `accumulator += sA @ sB.T`. mma.sync runs on Hopper and Blackwell alike."""
    own = tiled_mma.get_slice(cute.arch.thread_idx()[0])
    rA, rB = tiled_mma.make_fragment_A(own.partition_A(sA)), tiled_mma.make_fragment_B(own.partition_B(sB))
    load_fragment(cute.make_tiled_copy_A, tiled_mma, sA, rA)  # (MMA, MMA_M, MMA_K)
    load_fragment(cute.make_tiled_copy_B, tiled_mma, sB, rB)  # (MMA, MMA_N, MMA_K)
    cute.gemm(tiled_mma, accumulator, rA, rB, accumulator)


@cutekit.kernel(warps=MATH_WARPS + 1, plans=PLANS)
@cute.jit  # With this, `if` and `for` on run-time values are the DSL's own, as in any of its kernels.
def multiply(block, a, w, out):
    i, j, _ = block.index
    ring = block.pipeline(STAGES, [a, w], consumer_warps=MATH_WARPS)

    if block.warp == MATH_WARPS:
        producer = ring.producer()
        for k in range(0, a.shape[1], DEPTH):
            with producer.fill() as empty:
                empty.load(0, a, (i * ROWS, k))
                empty.load(1, w, (j * COLUMNS, k))
    else:
        op = warp.MmaF16BF16Op(cutlass.BFloat16, cutlass.Float32, (16, 8, 16))
        tiled_mma = cute.make_tiled_mma(op, (2, 2, 1), permutation_mnk=(32, 32, 16))
        accumulator = cute.make_rmem_tensor(tiled_mma.partition_shape_C((ROWS, COLUMNS)), cutlass.Float32)
        accumulator.fill(0.0)
        consumer = ring.consumer()
        for _ in range(0, a.shape[1], DEPTH):
            stage = consumer.wait()
            # A shared tile becomes a cute.Tensor over the same memory, with the swizzle that TMA wrote it in.
            add_product(tiled_mma, accumulator, stage.tile(0).to_dsl(), stage.tile(1).to_dsl())
            consumer.release()  # It fences the ldmatrix loads against the TMA load that will overwrite them.

        # Coming back, the tile takes its layout from the TiledMma. So the store needs no predicates written by hand.
        result = RegisterTile.from_dsl(accumulator, tiled_mma)
        copy(maximum(result, 0.0), out, at=(i, j))


def tiled_mma(a, w):
    """`relu(a @ w.T)` for bfloat16 matrices whose rows are a multiple of 16 bytes."""
    if a.shape[1] != w.shape[1]:
        raise ValueError(f"a has {a.shape[1]} columns and w has {w.shape[1]}. Pass (M, K) and (N, K).")
    out = a.new_empty(len(a), len(w))
    multiply(a, w, out, grid=(-(-len(a) // ROWS), -(-len(w) // COLUMNS)))
    return out


if __name__ == "__main__":
    with cutekit.sim.device("sm_90a"):  # On a GPU, drop this line and pass CUDA tensors.
        a, w = torch.randn(2, 200, 136, dtype=torch.bfloat16)
        print("largest error:", (tiled_mma(a, w) - (a.double() @ w.double().T).relu()).abs().max().item())
