"""Plans for Blackwell's gather, scatter and packed types, against their definitions."""

import random

import numpy as np
import pytest
import torch

from cutekit import layouts as L
from cutekit import tma

MATRIX = "(50,200):(208,1)"


@pytest.mark.parametrize(
    ("smem", "multicast"),
    [
        ("(4,32):(32,1)", 1),
        ("Sw<3,4,3> o 0 o (16,(128,2)):(128,(1,2048))", 2),
        ("Sw<2,4,3> o 0 o (520,64):(64,1)", 1),
        ("Sw<3,4,3> o 0 o (8,64):(128,1)", 1),
    ],
)
def test_rows_are_gathered_and_scattered(smem, multicast):
    plan, rng = tma.plan_gather(MATRIX, smem, "uint8", multicast), np.random.default_rng(0)
    (count, width), places = plan.tile, L.to_numpy(L.parse(smem))
    matrix, rows, tile = rng.integers(1, 256, (50, 208), np.uint8), rng.integers(0, 53, count), 199 // width
    shared, scattered = np.zeros(plan.smem_bytes, np.uint8), np.zeros_like(matrix)
    for coords, offset, _ in plan.instructions(rows, tile):
        tma.simulate_load(plan.descriptor, matrix.ravel(), shared, coords, offset)
        tma.simulate_store(plan.descriptor, scattered.ravel(), shared, coords, offset)
    columns = slice(tile * width, (tile + 1) * width)
    assert (shared[places] == np.pad(matrix[:, :200], ((0, 3), (0, 256)))[rows, columns]).all()
    want = np.zeros_like(matrix)
    want[rows[rows < 50], tile * width : 200] = matrix[rows[rows < 50], tile * width : 200]
    assert (scattered == want).all()
    assert plan.bytes_per_tile == count * width == len(plan.instructions(rows)) * plan.bytes_per_instruction
    assert "rows[0:4], at byte 0" in plan.explain() and "store-overrun" in plan._repr_html_()


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"smem": "(6,64):(64,1)"}, "gather-rows"),
        ({"smem": "(4,128):(256,1)"}, "gather-rows"),
        ({"multicast": 4}, "gather-rows"),
        ({"smem": "(8,8):(8,1)"}, "smem-dst-not-128B-aligned"),
        ({"gmem": "(64,64):(1,64)"}, "inner-stride"),
        ({"gmem": "(64,64,2):(64,1,4096)"}, "rank"),
        ({"gmem": "(64,63):(63,1)"}, "stride-alignment"),
    ],
)
def test_gathers_that_are_refused(change, rule):
    with pytest.raises(tma.TmaError, match=rf"^\[{rule}\]"):
        tma.plan_gather(**{"gmem": MATRIX, "smem": "(8,64):(64,1)"} | change)


def test_a_dynamic_gather_checks_each_matrix():
    plan = tma.plan_gather("(?,?):(?,1)", "(8,64):(64,1)")
    assert plan.check((9, 100), (104, 1)) == tma.TensorMap("float16", (100, 9), (208,), (64, 1))
    with pytest.raises(tma.TmaError, match="store-overrun"):
        plan.check((9, 100), (104, 1), store=True)
    with pytest.raises(tma.TmaError, match="8 signed"):
        plan.instructions([1, 2, 3, 4])


def values_of(memory, bits):
    return np.unpackbits(memory, bitorder="little").reshape(-1, bits) @ (1 << np.arange(bits))


@pytest.mark.parametrize(("dtype", "bits"), [("16u4_align8b", 4), ("16u4_align16b", 4), ("16u6_align16b", 6)])
def test_random_packed_plans_move_their_values(dtype, bits):
    rng, has_gaps = random.Random(0), dtype.endswith("16b")
    for _ in range(25):
        rows, columns = rng.randint(1, 40), 128 * rng.randint(1, 5) - (0 if has_gaps else 2 * rng.randrange(40))
        pitch, height, panels = 128 * rng.randint(5, 6), 8 * rng.randint(1, 3), rng.randint(1, 3)
        width, swizzle = (128 if has_gaps else 256), L.Swizzle(rng.choice((0, 3)), 4, 3)
        smem = L.Layout((height, (width, panels)), (width, (1, width * height)))
        smem = L.SwizzledLayout(swizzle, smem, 0, "bytes", 8 if has_gaps else 4)
        plan = tma.plan(L.Layout((rows, columns), (pitch, 1)), smem, dtype=dtype, multicast=rng.choice((1, 2)))
        gmem = np.frombuffer(rng.randbytes(rows * pitch * bits // 8), np.uint8)
        shared, (i, j) = np.zeros(plan.smem_bytes, np.uint8), map(rng.randrange, plan.grid)
        for coords, offset, _ in plan.instructions((i, j)):
            tma.simulate_load(plan.descriptor, gmem, shared, coords, offset)
        landed = values_of(shared.reshape(-1, 16)[:, : 2 * bits if has_gaps else 16].ravel(), bits)
        want = np.pad(values_of(gmem, bits).reshape(rows, pitch)[:, :columns], ((0, 24), (0, 768)))
        want = want[i * height :][:height, j * width * panels :][:, : width * panels]
        assert (landed[L.to_numpy(smem)] == want).all(), plan
        assert plan.bytes_per_tile == want.size * bits // 8 and "Hopper lacks" in plan.explain()


def test_an_array_of_bytes_holds_packed_values():
    x, smem = torch.zeros(10, 192, dtype=torch.uint8), "(8,128):(128,1)"
    unpacked = tma.plan(x.view(torch.float4_e2m1fn_x2), smem, dtype="float4_e2m1fn", internal_dtype="uint8")
    assert unpacked.check(x) == tma.TensorMap("16u4_align16b", (384, 10), (192,), (128, 8))
    assert tma.plan(x, smem, dtype="e3m2").check(x, store=True).global_dim == (256, 10)
    refusals = {
        "load-only": lambda: unpacked.check(x, store=True),
        "address-alignment": lambda: unpacked.check((10, 384), (384, 1), 16),
        "packed-extent": lambda: tma.plan(x[:, :128], smem, dtype="e3m2"),
        "packed-box": lambda: tma.plan(x, "(8,64):(64,1)", dtype="e3m2"),
        "stride-alignment": lambda: tma.plan("(8,128):(129,1)", smem, dtype="e2m1"),
        "dtype": lambda: tma.plan(x, smem, internal_dtype="e2m1"),
    }
    for rule, refused in refusals.items():
        with pytest.raises(tma.TmaError, match=rf"^\[{rule}\]"):
            refused()
