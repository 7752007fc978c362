"""A pipeline's release has a proxy fence exactly where ordinary loads read what TMA refills."""

import re

import pytest
import torch

import cutekit
from cutekit import sim
from cutekit.device import RegisterTile, SharedTile, _refill, copy, loop, mma, wait_for_mma, when

TILE = SharedTile("float16", (64, 16))
A = torch.randint(-3, 4, (64, 96), generator=torch.Generator().manual_seed(0)).half()


def squaring(reads):
    """`a @ a.T`, from stages that are read by "wgmma", by "loads", or by "both"."""

    @cutekit.kernel(warps=5, plans={"a": TILE.plan()})
    def square(block, a, out):
        ring = block.pipeline(2, [a], consumer_warps=4)
        with when(block.warp == 4):
            producer = ring.producer()
            for k in loop(0, 96, 16):
                with producer.fill() as stage:
                    stage.load(0, a, (0, k))
        with when(block.warp < 4):
            consumer, sums = ring.consumer(), RegisterTile("float32", (64, 64), warps=4)
            for k in loop(0, 96, 16):
                if reads == "loads":  # This release is traced before any load is.
                    with when(k > 0):
                        consumer.release()
                tile, left = consumer.wait().tile(0), RegisterTile("float16", (64, 16), warps=4)
                if reads != "wgmma":
                    copy(tile, left)
                right = RegisterTile("float16", (64, 16)) if reads == "loads" else tile
                if reads == "loads":  # With both operands in registers, this is mma.sync, which nothing waits for.
                    copy(tile, right)
                mma(sums, left if reads == "loads" else tile, right.T, wait=False)
                wait_for_mma(sums)
                if reads != "loads":
                    consumer.release()
            copy(sums, out, at=(0, 0))

    return square


@pytest.mark.only("sm90")
@pytest.mark.parametrize("reads", ["wgmma", "loads", "both"])
def test_the_product_is_right(device, reads):
    out = torch.zeros(64, 64, device=device)
    squaring(reads)(A.to(device), out, grid=1)
    assert torch.equal(out.cpu(), A.float() @ A.float().T)


@pytest.mark.parametrize(("reads", "order"), [("wgmma", ["wait_group"]), ("both", ["fence.proxy", "wait_group"])])
def test_a_fence_is_left_out_or_runs_behind_the_mma(reads, order):
    ptx = squaring(reads).compile(A, torch.zeros(64, 64)).ptx
    assert re.findall(r"fence\.proxy|wait_group", ptx) == order


def test_without_the_fence_the_simulator_objects(monkeypatch):
    monkeypatch.setattr(_refill.Ring, "fence", lambda self: None)
    with sim.device(), pytest.raises(sim.MissingFence, match="ring.tile0 .* refilled"):
        squaring("loads")(A, torch.zeros(64, 64), grid=1)
