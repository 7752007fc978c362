"""Lesson 6: causal flash attention with GQA. The online softmax keeps the scores from ever leaving registers."""

import math

import torch

import cutekit
from cutekit.device import RegisterTile, SharedTile, loop, maximum, mma, wait_for_mma, when, where
from cutekit.device.sync import decrease_registers, increase_registers

BLOCK, SIZE, MATH_WARPS = 128, 128, 8  # queries or keys in a tile; the head size; two warpgroups of 64 rows
# Each tensor is seen as (position, feature, head, batch). A warp stores its own 16 rows.
PLANS = dict.fromkeys("qkv", SharedTile("bfloat16", (BLOCK, SIZE)).plan(batch_modes=2))
PLANS["out"] = SharedTile("bfloat16", (16, 64)).plan(batch_modes=2)


def online_softmax(scores, row_max, row_sum, scale):
    """Returns a block's weights, and the factor by which earlier ones shrink now that the row max has grown."""
    new_max = maximum(row_max, scores.max(axis=1) * scale)
    rescale = (row_max - new_max).exp2()
    weights = (scores * scale - new_max).exp2()  # `scale` includes log2(e), so this is one FMA and one ex2.
    row_max.assign(new_max)  # State that outlives an iteration is changed in place.
    row_sum.assign(row_sum * rescale + weights.sum(axis=1))
    return weights.to("bfloat16"), rescale


def attend_to_keys(query, keys, values, earlier_blocks, scale):
    """One tile of the output. The keys come last block first, so that only the first needs the causal mask."""
    scores, out = (RegisterTile("float32", (BLOCK, n), warps=MATH_WARPS) for n in (BLOCK, SIZE))
    row_max, row_sum = out.like(shape=(BLOCK, 1), fill=-math.inf), out.like(shape=(BLOCK, 1))
    mma(scores, query, keys.wait().tile(0).T, accumulate=False)
    keys.release()
    masked = where(scores.column_indices() <= scores.row_indices(), scores, -math.inf)
    weights, _ = online_softmax(masked, row_max, row_sum, scale)
    for _ in loop(0, earlier_blocks):
        # The next Q·K and the last P·V go out together. They keep the tensor cores busy for as long as the other
        # warpgroup needs for its softmax. P is an operand straight from the registers where it was made.
        mma(scores, query, keys.wait(uniform=True).tile(0).T, accumulate=False, wait=False)
        mma(out, weights, values.wait(uniform=True).tile(0))
        wait_for_mma(scores)
        values.release()
        keys.release()
        new_weights, rescale = online_softmax(scores, row_max, row_sum, scale)
        weights.assign(new_weights)
        out *= rescale
    mma(out, weights, values.wait().tile(0))
    values.release()
    return out * row_sum.reciprocal()


@cutekit.kernel(warps=MATH_WARPS + 4, plans=PLANS, blocks_per_sm=1)
def attend(block, q, k, v, out, scale):
    # Blocks start in the grid's order. Long tiles go first, so that short ones fill the gaps at the end.
    head, diagonal, batch = block.index[0], block.grid[1] - 1 - block.index[1], block.index[2]
    # K and V have rings of their own, since a tile of K is free long before its V is.
    queries, keys, values = (block.pipeline(stages, [x], MATH_WARPS) for stages, x in ((1, q), (2, k), (2, v)))

    with when(block.warp >= MATH_WARPS):
        decrease_registers(24)  # setmaxnreg moves a whole warpgroup's registers, so three idle warps join the producer.
        with when(block.warp == MATH_WARPS):
            kv_head, producers = head // (q.shape[2] // k.shape[2]), {k: keys.producer(), v: values.producer()}
            with queries.producer().fill() as stage:
                stage.load(0, q, (diagonal * BLOCK, 0, head, batch))
            for step in loop(0, diagonal + 1):
                for tensor, producer in producers.items():
                    with producer.fill() as stage:
                        stage.load(0, tensor, ((diagonal - step) * BLOCK, 0, kv_head, batch))

    with when(block.warp < MATH_WARPS):
        increase_registers(240)  # The scores, weights and output take 160, and the launch gave each thread 168.
        query = queries.consumer().wait().tile(0)
        result = attend_to_keys(query, keys.consumer(), values.consumer(), diagonal, scale)
        block.store(result, out, (diagonal * BLOCK, 0, head, batch))


def flash_attention(q, k, v):
    """Causal attention on bfloat16 tensors of (batch, length, heads, 128). k and v may have fewer heads."""
    batch, length, heads, size = q.shape
    if size != SIZE or k.shape != v.shape or k.shape != (batch, length, k.shape[2], SIZE) or heads % k.shape[2]:
        raise ValueError(f"Pass (batch, length, heads, {SIZE}) tensors, with q's heads a multiple of k's and v's.")
    out = q.new_empty(q.shape)
    tensors = (x.permute(1, 3, 2, 0) for x in (q, k, v, out))
    attend(*tensors, math.log2(math.e) / math.sqrt(SIZE), grid=(heads, -(-length // BLOCK), batch))
    return out


if __name__ == "__main__":
    with cutekit.sim.device("sm_90a"):  # On a GPU, drop this line and pass CUDA tensors.
        q, k, v = torch.randn(3, 1, 200, 1, SIZE, dtype=torch.bfloat16)
        exact = torch.nn.functional.scaled_dot_product_attention(
            *(x[:, :, 0].double() for x in (q, k, v)), is_causal=True
        )
        print("largest error:", (flash_attention(q, k, v)[:, :, 0] - exact).abs().max().item())
