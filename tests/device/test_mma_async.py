"""Products that run on behind `mma`: by wgmma on Hopper, and from the same source by tcgen05 on Blackwell."""

import pytest
import torch
from products import error

import cutekit
from cutekit.device import (
    MmaFragment,
    RegisterTile,
    RowFragment,
    SharedTile,
    copy,
    loop,
    mma,
    wait_for_copies,
    wait_for_mma,
)


def staged(block, matrix, shape, major=1):
    tile = block.allocate(SharedTile(matrix.dtype, shape, major))
    copy(matrix, tile, warps=block.warps)
    wait_for_copies()
    block.sync()
    return tile


def small(*shape, device, dtype=torch.float16):
    return torch.randint(-2, 3, shape, device=device).to(dtype)


@pytest.mark.only("sm100")
@pytest.mark.parametrize(
    ("rows", "warps", "fragment"),
    [(64, 4, MmaFragment()), (256, 4, MmaFragment()), (128, 8, MmaFragment()), (128, 4, RowFragment())],
    ids=str,
)
def test_runs_of_products_stay_in_tensor_memory(device, rows, warps, fragment):
    @cutekit.kernel(warps=8)
    def repeat(block, a, b, out, count):
        left, right = staged(block, a, (rows, 32)), staged(block, b, (32, 48))
        acc = RegisterTile("float32", (rows, 48), warps, fill=1.0, fragment=fragment)
        for run in loop(0, 3):
            for i in loop(0, count * run):  # The first run is empty, and the last outlasts the ring of barriers.
                mma(acc, left, right, wait=False, accumulate=(run != 1) | (i > 0))
            wait_for_mma(acc)
            acc += acc.row_indices()
        copy(acc, out[block.warp // warps])

    a, b, out = small(rows, 32, device=device), small(32, 48, device=device), torch.empty(8 // warps, rows, 48)
    repeat(a, b, out := out.to(device), 3, grid=1)
    expected = 9 * a.float() @ b.float() + 2 * torch.arange(rows, device=device)[:, None]
    assert torch.equal(out, expected.expand_as(out))


def test_a_product_from_registers_runs_behind_a_wait(device):
    @cutekit.kernel(warps=4)
    def chain(block, x, out):
        tile = staged(block, x, (64, 64))
        first, second = RegisterTile("float32", (64, 64), 4), RegisterTile("float32", (64, 64), 4)
        mma(first, tile, tile)
        rounded = first.to("float16")
        mma(first, tile, tile.T, wait=False, accumulate=False)
        mma(second, rounded, tile, wait=False)
        wait_for_mma(first)
        first *= 2
        wait_for_mma(second)
        copy(first + second, out)

    x, out = small(64, 64, device=device), torch.empty(64, 64, device=device)
    chain(x, out, grid=1)
    y = x.float()
    assert torch.equal(out, 2 * y @ y.T + y @ y @ y)
    ptx = chain.compile(x, out, arch=(arch := cutekit.runtime.target_for(device).arch)).ptx
    if arch == "sm_90a":
        assert "mma.sync" not in ptx and "wgmma.wait_group.sync.aligned 1" in ptx
    else:
        assert "tcgen05.mma" in ptx


@pytest.mark.only("sm100")
def test_fp8_and_what_tensor_memory_has_no_room_for(device):
    @cutekit.kernel(warps=4, blocks_per_sm=4)  # Each block then has 128 columns.
    def products(block, a, b, out):
        left, right = staged(block, a, (64, 32)), staged(block, b, (32, 32), major=0)
        narrow = RegisterTile("float32", (64, 32), 4, fill=1.0)
        mma(narrow, left, right)
        mma(narrow, left, right)
        wide = RegisterTile("float32", (64, 128), 4)
        mma(wide, left, staged(block, a, (128, 32)).T)
        copy(narrow + wide[:, 32:64], out)

    a, b = (small(rows, 32, device=device, dtype=torch.float8_e4m3fn) for rows in (64, 32))
    out = torch.empty(64, 32, device=device)
    products(a, b, out, grid=1)
    assert error(out, 1 + 2 * a.double() @ b.double() + a.double() @ a.double()[32:].T) == 0
    ptx = products.compile(a, b, out, arch="sm_100a").ptx
    assert "kind::f8f6f4" in ptx and "mma.sync" in ptx


def test_an_operand_in_use_cannot_change():
    @cutekit.kernel(warps=4)
    def overwrite(block, x):
        a, c = RegisterTile("float16", (64, 64), 4), RegisterTile("float32", (64, 64), 4)
        mma(c, a, staged(block, x, (64, 64)), wait=False)
        a += 1

    with pytest.raises(ValueError, match="may still be reading"):
        overwrite.compile(torch.empty(64, 64, dtype=torch.float16))


@pytest.mark.only("sm90")
def test_staged_stores_of_odd_and_even_counts(device):
    @cutekit.kernel(warps=2, plans={"out": SharedTile("float32", (16, 8)).plan()})
    def add_twice(block, x, out):
        tile = RegisterTile("float16", (32, 24), warps=2)
        copy(x, tile)
        for i in loop(0, 2):
            block.store(tile * (i + 1), out, (0, 0), reduce="add")
            block.store(tile[:, 8:], out, (0, 8), reduce="add")

    x, out = small(30, 20, device=device), torch.zeros(30, 20, device=device)
    add_twice(x, out, grid=1)
    assert torch.equal(out, x * torch.tensor([3.0] * 8 + [5.0] * 12, device=device))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_tile_cannot_change_under_the_previous_iterations_product(arch):
    @cutekit.kernel(warps=4)
    def decay(block, x):
        tile, c = block.allocate(SharedTile("float16", (64, 64))), RegisterTile("float32", (64, 64), 4)
        for _ in loop(0, 3):
            c *= 0.5
            mma(c, tile, tile, wait=False)
        wait_for_mma(c)

    with pytest.raises(ValueError, match="Call wait_for_mma"):
        decay.compile(torch.empty(1), arch=arch)


def test_a_wait_at_the_top_of_a_loop_covers_the_product_at_its_bottom(device):
    @cutekit.kernel(warps=4)
    def decay(block, x, out):
        tile, c = staged(block, x, (64, 16)), RegisterTile("float32", (64, 64), 4)
        for _ in loop(0, 3):
            wait_for_mma(c)
            c *= 0.5
            mma(c, tile, tile.T, wait=False)
        wait_for_mma(c)
        copy(c, out)

    x, out = small(64, 16, device=device), torch.empty(64, 64, device=device)
    decay(x, out, grid=1)
    assert torch.equal(out, 1.75 * x.float() @ x.float().T)
