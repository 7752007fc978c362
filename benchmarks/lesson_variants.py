"""Times the alternatives behind the choices in examples/.

Run `python benchmarks/lesson_variants.py LESSON`, with gemm, attention or rmsnorm.
Each figure is the peer's time over the variant's.
"""

import functools
import math
import multiprocessing
import sys

import torch
from cutlass import cute

import cutekit
from cutekit.device import (
    Load,
    RegisterTile,
    SharedTile,
    VectorFragment,
    copy,
    decrease_registers,
    increase_registers,
    loop,
    maximum,
    mma,
    wait_for_mma,
    when,
    where,
)
from cutekit.device.sync import named_barrier_arrive, named_barrier_sync
from cutekit.runtime._tune import capture, race

BF16 = "bfloat16"


def gemm(rows=128, columns=256, cluster=(2, 1), panel=8, pdl=True, width=64, stages=4, overwrite=True):
    size = cluster[0] * cluster[1]
    a_plan = SharedTile(BF16, (rows, 64)).plan(multicast=cluster[1])
    w_plan = SharedTile(BF16, (columns, 64)).plan(multicast=cluster[0])

    def own_tiles(block, out):
        down, across = (-(-n // (t * c)) for n, t, c in zip(out.shape, (rows, columns), cluster, strict=True))
        for tile in loop(block.index[0] // size, down * across, block.grid[0] // size):
            first, rest = tile // (panel * across) * panel, tile % (panel * across)
            height = cutekit.device.minimum(panel, down - first)
            i, j = first + rest % height, rest // height
            yield (
                (i * cluster[0] + block.cluster.position(0)) * rows,
                (j * cluster[1] + block.cluster.position(1)) * columns,
            )

    plans = {"a": a_plan, "w": w_plan, "out": SharedTile(BF16, (16, width)).plan()}

    @cutekit.kernel(warps=9, plans=plans, cluster=cluster, pdl=pdl)
    def multiply(block, a, w, out):
        ring = block.pipeline(stages, [Load(a_plan, 1), Load(w_plan, 0)], consumer_warps=8)
        with when(block.warp == 8):
            producer = ring.producer()
            for row, column in own_tiles(block, out):
                for k in loop(0, a.shape[1], 64):
                    with producer.fill() as stage:
                        stage.load(0, a, (row, k))
                        stage.load(1, w, (column, k))
            producer.finish()
        with when(block.warp < 8):
            consumer, acc = ring.consumer(), RegisterTile("float32", (rows, columns), warps=8)
            for origin in own_tiles(block, out):
                if overwrite:
                    stage = consumer.wait()
                    mma(acc, stage.tile(0), stage.tile(1).T, wait=False, accumulate=False)
                else:
                    acc.assign(0.0)
                for k in loop(64 * overwrite, a.shape[1], 64):
                    stage = consumer.wait()
                    mma(acc, stage.tile(0), stage.tile(1).T, wait=False)
                    wait_for_mma(acc, pending=1)
                    with when(overwrite or k > 0):
                        consumer.release()
                wait_for_mma(acc)
                consumer.release()
                block.store(acc, out, origin)

    return multiply, lambda a, w, out: ((a, w, out), 132)


def attention(overlap=True, turns=True, heads_first=True, pdl=False, late_rescale=False, persistent=False, plain=False):
    tile = SharedTile(BF16, (128, 128))
    plans = dict.fromkeys("qkv", tile.plan(2)) | {"out": SharedTile(BF16, (16, 64)).plan(2)}

    def softmax(scores, row_max, row_sum, scale):
        new_max = maximum(row_max, scores.max(axis=1) * scale)
        rescale = (row_max - new_max).exp2()
        scores.assign((scores * scale - new_max).exp2())
        row_max.assign(new_max)
        row_sum.assign(row_sum * rescale + scores.sum(axis=1))
        return rescale

    def own_tiles(block, q):
        blocks, heads = (q.shape[0] + 127) // 128, q.shape[2]
        if not persistent:
            head, rank = block.index[:2] if heads_first else block.index[1::-1]
            yield blocks - 1 - rank, head, block.index[2]
            return
        for tile in loop(block.index[0], blocks * heads * q.shape[3], block.grid[0]):
            rank, batch = cute.arch.make_warp_uniform(tile // heads % blocks), tile // (heads * blocks)
            yield blocks - 1 - rank, tile % heads, batch

    @cutekit.kernel(warps=12, plans=plans, blocks_per_sm=1, pdl=pdl)
    def attend(block, q, k, v, out, scale):
        queries, keys, values = (block.pipeline(n, [x], 8) for n, x in ((1, q), (2, k), (2, v)))
        with when(block.warp >= 8):
            decrease_registers(40 if persistent else 24)
            with when(block.warp == 8):
                producers = queries.producer(), keys.producer(), values.producer()
                for last, head, batch in own_tiles(block, q):
                    with producers[0].fill() as stage:
                        stage.load(0, q, (last * 128, 0, head, batch))
                    for j in loop(0, last + 1):
                        for producer, tensor in zip(producers[1:], (k, v), strict=True):
                            with producer.fill() as stage:
                                stage.load(0, tensor, ((last - j) * 128, 0, head // (q.shape[2] // k.shape[2]), batch))
        with when(block.warp < 8):
            increase_registers(232 if persistent else 240)
            group, (asked, key, value) = block.warp // 4, (ring.consumer() for ring in (queries, keys, values))
            if turns:
                with when(group == 1):
                    named_barrier_arrive(256, 1)
            for last, head, batch in own_tiles(block, q):
                acc = attend_tile(asked, key, value, group, last, scale)
                block.store(acc, out, (last * 128, 0, head, batch))
            if turns:
                with when(group == 0):
                    named_barrier_sync(256, 1)

    def attend_tile(asked, key, value, group, last, scale):
        scores, acc = RegisterTile("float32", (128, 128), 8), RegisterTile("float32", (128, 128), 8)
        row_max, row_sum = acc.like(shape=(128, 1), fill=-math.inf), acc.like(shape=(128, 1))
        query = asked.wait().tile(0)
        if plain:  # Each block's Q·K, softmax and P·V in turn.
            for step in loop(0, last + 1):
                mma(scores, query, key.wait(uniform=True).tile(0).T, accumulate=False)
                key.release()
                with when(step == 0):
                    scores.assign(where(scores.column_indices() <= scores.row_indices(), scores, -math.inf))
                acc *= softmax(scores, row_max, row_sum, scale)
                mma(acc, scores.to(BF16), value.wait(uniform=True).tile(0))
                value.release()
            asked.release()
            return acc * row_sum.reciprocal()
        mma(scores, query, key.wait().tile(0).T, accumulate=False)
        key.release()
        scores.assign(where(scores.column_indices() <= scores.row_indices(), scores, -math.inf))
        rescale = softmax(scores, row_max, row_sum, scale)
        weights = scores.to(BF16)
        for _ in loop(0, last):
            key_tile = key.wait(uniform=True).tile(0)
            if turns:
                named_barrier_sync(256, 1 + group)
            mma(scores, query, key_tile.T, accumulate=False, wait=False)
            if late_rescale:
                acc *= rescale
            mma(acc, weights, value.wait(uniform=True).tile(0), wait=False)
            if turns:
                named_barrier_arrive(256, 2 - group)
            if not overlap:
                wait_for_mma(acc)
                value.release()
            wait_for_mma(scores)
            key.release()
            rescale.assign(softmax(scores, row_max, row_sum, scale))
            if overlap:
                wait_for_mma(acc)
                value.release()
            if not late_rescale:
                acc *= rescale
            weights.assign(scores)
        asked.release()
        if late_rescale:
            acc *= rescale
        mma(acc, weights, value.wait().tile(0))
        value.release()
        return acc * row_sum.reciprocal()

    def arguments(*tensors):
        batch, length, heads, _ = tensors[0].shape
        grid = (heads, -(-length // 128), batch) if heads_first else (-(-length // 128), heads, batch)
        scale = math.log2(math.e) / math.sqrt(128)
        return (*(x.permute(1, 3, 2, 0) for x in tensors), scale), 132 if persistent else grid

    return attend, arguments


def rmsnorm(warps=8, rows=1, pdl=False, early=False, blocks_per_sm=None):
    @cutekit.kernel(warps=warps * rows, pdl=pdl, blocks_per_sm=blocks_per_sm)
    def normalize(block, x, weight, out):
        row = RegisterTile(x.dtype, (rows, 8192), warps=(rows, warps), fragment=VectorFragment(8))
        gain = row.like(shape=(1, 8192))
        copy(x, row, at=(block.index[0], 0))
        if early:
            copy(weight, gain)
        wide = row.to("float32")
        factor = ((wide * wide).sum(axis=1) / x.shape[1] + 1e-6).rsqrt()
        if not early:
            copy(weight, gain)
        copy(wide * factor * gain, out, at=(block.index[0], 0))

    return normalize, lambda x, weight, out: ((x, weight, out), -(-len(x) // rows))


def flash(q, k, v, out):
    from flash_attn.cute.interface import flash_attn_func

    result = flash_attn_func(q, k, v, causal=True)
    return result[0] if isinstance(result, tuple) else result


ON_OFF = (True, False)
# Each lesson's function, its variants, its tensors' shapes, its peer, the reference if that differs, and calls a graph.
LESSONS = {
    "gemm": (
        gemm,
        [{}, {"pdl": False}, {"overwrite": False}, {"cluster": (1, 1), "panel": 16}, {"cluster": (1, 2), "panel": 16}]
        + [{"panel": 4}, {"panel": 16}, {"width": 32}, {"rows": 256, "columns": 128, "cluster": (1, 2)}],
        [(4096, 4096)] * 3,
        lambda a, w, out: a @ w.T,
        None,
        24,
    ),
    "attention": (
        attention,
        [{"overlap": x, "turns": y, "persistent": z} for x in ON_OFF for y in ON_OFF for z in ON_OFF]
        + [{"late_rescale": True, "turns": x, "persistent": y} for x in ON_OFF for y in ON_OFF]
        + [{"plain": True, "turns": False, "persistent": x} for x in ON_OFF]
        + [{"heads_first": False}, {"pdl": True}],
        [(4, 4096, heads, 128) for heads in (32, 8, 8, 32)],
        flash,
        None,
        4,
    ),
    "rmsnorm": (
        rmsnorm,
        [{"warps": warps, "early": early} for warps in (4, 8, 16) for early in ON_OFF] + [{"pdl": True}, {"rows": 2}],
        [(32768, 8192), (8192,), (32768, 8192)],
        lambda x, weight, out: cutekit.copy(x, out),
        lambda x, weight, out: torch.nn.functional.rms_norm(x, (8192,), weight, 1e-6),
        8,
    ),
}


def compile_variant(lesson, options):
    make, _, shapes, *_ = LESSONS[lesson]
    kernel, arguments = make(**options)
    return kernel.compile(*arguments(*(torch.empty(s, dtype=torch.bfloat16, device="meta") for s in shapes))[0])[1:3]


def launch(kernel, arguments, *tensors):
    given, grid = arguments(*tensors)
    kernel(*given, grid=grid)
    return tensors[-1]


def prepare(lesson):
    """A graph of the peer and of each variant, whose result is checked first."""
    make, variants, shapes, peer, reference, calls = LESSONS[lesson]
    with multiprocessing.get_context("fork").Pool(6) as pool:
        compiling = pool.starmap_async(compile_variant, [(lesson, options) for options in variants])
        inputs = [[torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in shapes] for _ in range(2)]
        expected = (reference or peer)(*inputs[0]).float()
        resources = compiling.get()
    contenders = {"peer": peer}
    for options, (registers, spills) in zip(variants, resources, strict=True):
        run = functools.partial(launch, *make(**options))
        inputs[0][-1].zero_()
        error = (run(*inputs[0]) - expected).norm() / expected.norm()
        contenders[f"{options}: {registers} registers, {spills} bytes spilled, error {error:.1e}"] = run
    graphs = {name: capture(lambda f=f: [f(*inputs[i % 2]) for i in range(calls)]) for name, f in contenders.items()}
    return graphs, calls, inputs


def report(graphs, calls, inputs):
    seconds = race(graphs, 20)
    print(torch.cuda.get_device_name())
    for name, total in seconds.items():
        print(f"{total / calls * 1e6:8.1f} µs  {seconds['peer'] / total:.3f}  {name}")


if __name__ == "__main__":
    report(*prepare(sys.argv[1]))
