"""Lesson 5: a persistent GEMM, in which one warp fills a ring of stages by TMA while eight multiply.

The same source runs on both architectures. On Hopper `mma` is wgmma. On Blackwell it is tcgen05.mma, and the
accumulator stays in tensor memory from a tile's first product until the `wait_for_mma` that ends it.
"""

import torch

import cutekit
from cutekit.device import Load, RegisterTile, SharedTile, loop, minimum, mma, wait_for_mma, when

# A block loads (ROWS + COLUMNS) × DEPTH elements for ROWS × COLUMNS × DEPTH products, so it wants the largest tile
# whose accumulator fits in registers: this one takes 128 in each of 256 threads.
ROWS, COLUMNS, DEPTH, MATH_WARPS = 128, 256, 64, 8
STAGES = 4  # Three stages are on their way while one is multiplied, which hides the latency of L2 and DRAM.
CLUSTER = 2  # Two blocks, one above the other, need the same tile of w. Each loads half and multicasts it.
PANEL = 16  # The height, in clusters, of the bands that the raster order walks.

PLANS = {
    "a": SharedTile("bfloat16", (ROWS, DEPTH)).plan(),
    "w": SharedTile("bfloat16", (COLUMNS, DEPTH)).plan(multicast=CLUSTER),
    "out": SharedTile("bfloat16", (16, 64)).plan(),  # Each warp stores its own 16 rows, 128 bytes at a time.
}


def own_tiles(block, out):
    """The corners of this block's tiles. The tiles in flight at one time lie close together, and so share L2."""
    down = (out.shape[0] + CLUSTER * ROWS - 1) // (CLUSTER * ROWS)
    across = (out.shape[1] + COLUMNS - 1) // COLUMNS
    for tile in loop(block.index[0] // CLUSTER, down * across, block.grid[0] // CLUSTER):
        top, inside = tile // (PANEL * across) * PANEL, tile % (PANEL * across)
        height = minimum(PANEL, down - top)
        yield ((top + inside % height) * CLUSTER + block.cluster.rank()) * ROWS, inside // height * COLUMNS


@cutekit.kernel(warps=MATH_WARPS + 1, plans=PLANS, cluster=(CLUSTER, 1))
def multiply(block, a, w, out):
    # The pipeline takes each barrier's byte count from the plans, and its arrival count from the cluster.
    ring = block.pipeline(STAGES, [a, Load(w.plan, shared_along=0)], consumer_warps=MATH_WARPS)

    # The producer runs ahead across tiles, so the next tile's operands arrive during this tile's epilogue.
    with when(block.warp == MATH_WARPS):
        producer = ring.producer()
        for row, column in own_tiles(block, out):
            for k in loop(0, a.shape[1], DEPTH):
                with producer.fill() as stage:
                    stage.load(0, a, (row, k))  # TMA fills whatever lies past the edge with zeros.
                    stage.load(1, w, (column, k))
        producer.finish()  # The other block still signals this one's barriers, so it must not exit yet.

    with when(block.warp < MATH_WARPS):
        consumer = ring.consumer()
        accumulator = RegisterTile("float32", (ROWS, COLUMNS), warps=MATH_WARPS)
        for corner in own_tiles(block, out):
            stage = consumer.wait()
            mma(accumulator, stage.tile(0), stage.tile(1).T, wait=False, accumulate=False)  # This spares zeroing it.
            for _ in loop(DEPTH, a.shape[1], DEPTH):
                stage = consumer.wait()
                mma(accumulator, stage.tile(0), stage.tile(1).T, wait=False)
                # This product keeps the tensor cores busy while the stage of the one before goes back.
                wait_for_mma(accumulator, pending=1)
                consumer.release()
            wait_for_mma(accumulator)
            consumer.release()
            # Straight from registers, a store would fill half of each 32-byte sector. TMA writes whole lines.
            block.store(accumulator, out, corner)


def pipelined_gemm(a, w):
    """`a @ w.T` for bfloat16 matrices whose rows are a multiple of 16 bytes."""
    if a.shape[1] != w.shape[1]:
        raise ValueError(f"a has {a.shape[1]} columns and w has {w.shape[1]}. Pass (M, K) and (N, K).")
    out = a.new_empty(len(a), -(-len(w) // 8) * 8)  # A TMA store needs rows of a multiple of 16 bytes too.
    multiply(a, w, out, grid=cutekit.runtime.target_for(a.device).sm_count // CLUSTER * CLUSTER)
    return out[:, : len(w)]


if __name__ == "__main__":
    with cutekit.sim.device("sm_90a"):  # On a GPU, drop this line and pass CUDA tensors.
        a, w = torch.randn(2, 384, 320, dtype=torch.bfloat16)
        print("largest error:", (pipelined_gemm(a, w) - a.double() @ w.double().T).abs().max().item())
