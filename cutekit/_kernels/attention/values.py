"""Transposes FP8 values ahead of the attention kernel, which pays when many tiles read each block of them."""

from cutlass import cute

from cutekit._kernels.attention.config import Config
from cutekit._kernels.attention.work import Scheduler
from cutekit.device.ptx import shared_address, when
from cutekit.device.sync import WARP, Barrier, fence_proxy_async, named_barrier_sync, pdl_wait, warp_index
from cutekit.device.tiles import transpose_fp8
from cutekit.device.tma import TmaTensor, wait_for_stores

PREPARING_WARPS = 4
_BARRIER = 1


def shared_bytes(config: Config) -> int:
    """What a CTA of `transpose_block` needs."""
    return 2 * config.transposed_tile.bytes + Barrier.BYTES


def transpose_block(scheduler: Scheduler, v: TmaTensor, transposed: TmaTensor) -> None:
    """CTA i writes block i of the workspace. Keys past a sequence's end become zeros."""
    config, warp, index = scheduler.config, warp_index(), cute.arch.block_idx()[0]
    size = config.transposed_tile.bytes
    source, target = config.value_tile.at(shared_address()), config.transposed_tile.at(shared_address(size))
    barrier = Barrier(shared_address(2 * size))
    with when(warp == 0):
        barrier.initialize()
        barrier.expect(v.plan)
        origin = scheduler.value_origin(index)
        pdl_wait()
        v.load(source.address, barrier.address, origin)
    named_barrier_sync(PREPARING_WARPS * WARP, _BARRIER)
    barrier.wait()
    transpose_fp8(source, target, warp, PREPARING_WARPS, accumulator_order=True)
    fence_proxy_async()
    named_barrier_sync(PREPARING_WARPS * WARP, _BARRIER)
    with when(warp == 0):
        transposed.store(target.address, (0, 0, index))
        wait_for_stores()
