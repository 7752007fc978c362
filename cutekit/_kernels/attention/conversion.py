"""Brings FP8 keys and values into a form that the MMAs can read: transposed, or widened to 16 bits."""

from cutlass import Int16, Int32, cute

from cutekit._kernels.attention.config import Config, Item
from cutekit._kernels.attention.scheduler import Scheduler
from cutekit._kernels.attention.work import each_work
from cutekit.device.pipeline import Pipeline
from cutekit.device.ptx import Value, load_words, loop, pairs, ptx, shared_address, store_words, when
from cutekit.device.sync import (
    WARP,
    Barrier,
    fence_proxy_async,
    lane_index,
    named_barrier_sync,
    pdl_wait,
    warp_index,
)
from cutekit.device.tiles import SharedTile, transpose_fp8
from cutekit.device.tma import TmaTensor, wait_for_stores

PRETRANSPOSING_WARPS = 4
_BARRIER = 1
_CHUNK = 16  # FP8 elements in a lane's load
_STRIP = 16  # rows that a warp widens at a time


def convert_blocks(config: Config, warp: Value) -> None:
    """The converting warps of the attention kernel. If they widen, half of them take K and half take V."""
    memory, warps = config.memory, config.converting_warps

    def run(raw_ring: Pipeline | None, ring: Pipeline, warp: Value, warps: int) -> None:
        assert raw_ring is not None
        raw, converted = raw_ring.consumer(), ring.producer()
        for _, blocks in each_work(memory.work.consumer(), Item):
            for _ in loop(0, blocks):
                source = raw.wait().tile(0)
                with converted.write() as stage:
                    if config.widens:
                        _widen(source, stage.tile(0), warp, warps)
                    else:
                        transpose_fp8(source, stage.tile(0), warp, warps, accumulator_order=True)
                raw.release()

    if not config.widens:
        run(memory.raw_values, memory.values, warp, warps)
        return
    with when(warp < warps // 2):
        run(memory.raw_keys, memory.keys, warp, warps // 2)
    with when(warp >= warps // 2):
        run(memory.raw_values, memory.values, warp - warps // 2, warps // 2)


def _widen(source: SharedTile, target: SharedTile, warp: Value, warps: int) -> None:
    """Every e4m3 value is exact in both 16-bit types. Eight lanes in a row take eight rows, so no banks conflict."""
    source, target = (x if x.major == 1 else x.T for x in (source, target))
    lane, (rows, columns) = lane_index(), source.shape
    for strip in loop(warp * _STRIP, rows, warps * _STRIP):
        origin = strip + (lane & _STRIP - 1), (lane >> 4) * _CHUNK
        for start in range(0, columns, 8 * _CHUNK):
            steps = range(start, min(start + 8 * _CHUNK, columns), 2 * _CHUNK)
            loaded = [load_words("shared", source.address_near(origin, (0, x)), 4, Int32) for x in steps]
            for column, words in zip(steps, loaded, strict=True):
                for half in (0, 1):
                    wide = [x for word in words[2 * half : 2 * half + 2] for x in _widen_word(word, target.dtype)]
                    store_words("shared", target.address_near(origin, (0, column + 8 * half)), wide)


def _widen_word(word: Value, dtype: str) -> list[Value]:
    narrow = ptx("mov.b32 {$0, $1}, $2;", word, returns=[Int16] * 2)
    halves = [ptx("cvt.rn.f16x2.e4m3x2 $0, $1;", x, returns=[Int32])[0] for x in narrow]
    if dtype == "float16":
        return halves
    return [pairs.permute(low, high, 0x7632) for low, high in (pairs.decode([x], "float16") for x in halves)]


def pretranspose_bytes(config: Config) -> int:
    """The shared memory that a CTA of `pretranspose_block` needs."""
    return 2 * config.transposed_tile.bytes + Barrier.BYTES


def pretranspose_block(scheduler: Scheduler, v: TmaTensor, transposed: TmaTensor) -> None:
    """CTA i writes block i of the workspace, which pays when many tiles read it. Keys past the end become zeros."""
    config, warp, index = scheduler.config, warp_index(), cute.arch.block_idx()[0]
    target = config.transposed_tile.at(shared_address(config.transposed_tile.bytes))
    source = SharedTile(target.dtype, target.shape, major=0).at(shared_address())
    barrier = Barrier(shared_address(2 * target.bytes))
    with when(warp == 0):
        barrier.initialize()
        barrier.expect(v.plan)
        origin = scheduler.value_origin(index)
        pdl_wait()
        v.load(source.address, barrier.address, origin)
    named_barrier_sync(PRETRANSPOSING_WARPS * WARP, _BARRIER)
    barrier.wait()
    transpose_fp8(source, target, warp, PRETRANSPOSING_WARPS, accumulator_order=True)
    fence_proxy_async()
    named_barrier_sync(PRETRANSPOSING_WARPS * WARP, _BARRIER)
    with when(warp == 0):
        transposed.store(target.address, (0, 0, index))
        wait_for_stores()
