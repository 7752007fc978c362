"""Im2col plans, against torch's idea of a convolution."""

import random
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
import torch
from convolutions import loaded, random_plans, tiles_and_taps, unfolded

from cutekit import tma

TILE = "Sw<3,4,3> o 0 o (32,64):(64,1)"
IMAGE = "(2,64,6,7):(2688,1,448,64)"
ANY_IMAGE = tma.DynamicLayout((None,) * 4, (None, 1, None, None))


def test_the_reference_is_what_torch_convolves():
    x, weight = torch.randn(2, 3, 9, 8, 7).double(), torch.randn(5, 3, 2, 3, 2).double()
    options = {"stride": (2, 1, 3), "padding": (1, 0, 2), "dilation": (3, 2, 1)}
    want, c = torch.conv3d(x, weight, **options), tma.Convolution(weight.shape[2:], **options)
    assert c.output_shape(x.shape[2:]) == want.shape[2:]
    torch.testing.assert_close(unfolded(x, c).flatten(1) @ weight.flatten(1).T, want.movedim(1, -1).reshape(-1, 5))


def test_random_plans_gather_what_unfold_does():
    rng = random.Random(0)
    for plan, x, memory in random_plans(200, 0):
        for tile, tap in tiles_and_taps(plan, rng):
            before = np.full(plan.smem_bytes, 0xEE, np.uint8)
            smem, instructions = before.copy(), plan.instructions(tile, tap)
            for coords, offset, _, offsets in instructions:
                tma.simulate_load(plan.descriptor, memory, smem, coords, offset, offsets)
            assert (smem == loaded(plan, x, tile, tap, before)).all(), (plan, tile, tap)
            assert plan.bytes_per_tile == len(instructions) * plan.descriptor.box_bytes
            assert {instruction.cta for instruction in instructions} == set(range(plan.multicast))


def test_torch_order_becomes_width_first():
    plan = tma.plan_im2col(IMAGE, TILE, (2, 3), stride=(2, 1), padding=((1, 0), 2), dilation=(1, 3))
    want = tma.Im2colMap(
        "float16", (64, 7, 6, 2), (128, 896, 5376), (-2, -1), (-4, -1), 64, 32,
        element_strides=(1, 1, 2, 1), swizzle_bytes=128,
    )  # fmt: skip
    assert plan.descriptor == want and plan.output_shape == (2, 3, 5) and plan.grid == (1, 1)
    assert plan.instructions(0, tap=5) == plan.instructions(0, tap=(1, 2)) == [((0, -2, -1, 0), 0, 0, (6, 1))]
    assert plan.pixels(0, 5)[[0, 5, 29, 30]].tolist() == [[0, 0, 4], [0, 2, 4], [1, 4, 8], [2, 0, 4]]


def test_same_padding_puts_the_odd_pixel_last_as_torch_does():
    assert tma.Convolution((4, 3), padding="same", dilation=(1, 2)).padding == ((1, 2), (2, 2))
    assert tma.Convolution(3, padding="valid") == tma.Convolution([3])


def test_a_dynamic_plan_checks_any_image_and_convolution():
    dynamic = tma.plan_im2col(ANY_IMAGE, TILE, dtype="bf16", multicast=2)
    x = torch.zeros(3, 24, 9, 11, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    c = tma.Convolution((3, 5), 2, 1)
    assert dynamic.check(x, convolution=c) == tma.plan_im2col(x, TILE, c, multicast=2).descriptor
    assert dynamic.grid == (None, None) and dynamic.box_dim == (64, 16) and "?" in dynamic.explain()
    assert dynamic == tma.plan_im2col("(?,?,?,?):(?,1,?,?)", TILE, dtype=torch.bfloat16, multicast=2)
    refusals = {
        "argument": lambda: dynamic.check(x),
        "dynamic": dynamic.instructions,
        "inner-stride": lambda: dynamic.check(x.contiguous(), convolution=c),
        "dtype": lambda: dynamic.check(x.half(), convolution=c),
        "rank": lambda: dynamic.check(x, convolution=tma.Convolution(3)),
        "address-alignment": lambda: dynamic.check(x[:, 1:], convolution=c),
        "coordinates": lambda: dynamic.check((2**20, 8, 256, 256), (0, 1, 0, 0), convolution=c),
        "layout-mismatch": lambda: tma.plan_im2col(x, TILE, 3).check(x, convolution=c),
        "im2col-store": lambda: tma.plan_im2col(x, TILE, c).check(x, store=True),
    }
    for rule, refused in refusals.items():
        with pytest.raises(tma.TmaError, match=rf"^\[{rule}\]"):
            refused()


@pytest.mark.parametrize(
    ("change", "rule", "words"),
    [
        ({"gmem": "(2,64,6,7):(2688,42,7,1)"}, "inner-stride", "channels last"),
        ({"gmem": "(2,3,6,7):(126,1,21,3)"}, "stride-alignment", "Pad each pixel to 8 float16"),
        ({"gmem": "(42,64):(64,1)"}, "rank", "(N, C, H, W)"),
        ({"smem": "(64,64):(1,64)"}, "inner-stride", "cannot transpose"),
        ({"smem": "64:1"}, "tile-shape", "matrix"),
        ({"smem": "Sw<3,4,3> o 0 o (32,32):(32,1)"}, "inner-box-narrower-than-swizzle", "Sw<2,4,3>"),
        ({"multicast": 3}, "multicast-split", "3"),
        ({"filter": (3, 3, 3)}, "rank", "image has 2"),
        ({"filter": (3, 8)}, "im2col-area", "8 pixels of the width"),
        ({"filter": 0}, "argument", "filter"),
        ({"filter": None, "stride": 2}, "argument", "filter"),
        ({"stride": (9, 1)}, "element-stride", "height is 9"),
        ({"stride": (1, 1, 1)}, "argument", "one number, or 2"),
        ({"stride": 2, "padding": "same"}, "argument", "stride of 1"),
        ({"padding": -1}, "argument", "from 0"),
        ({"padding": 129}, "im2col-corner", "-128"),
        ({"dilation": 65}, "im2col-corner", "upper corner is -130"),
        ({"dilation": 128, "padding": 128}, "im2col-offset", "stop at 255"),
    ],
)
def test_refusals(change, rule, words):
    with pytest.raises(tma.TmaError) as refusal:
        tma.plan_im2col(**{"gmem": IMAGE, "smem": TILE, "filter": 3} | change)
    assert refusal.value.rule == rule and words in str(refusal.value)


@pytest.mark.parametrize("arguments", [(2, 0), ((0, 1), 0), (0, 9), (0, (0, 3)), (0, -1)])
def test_tiles_and_taps_must_exist(arguments):
    with pytest.raises(tma.TmaError, match=r"tile-coordinate|im2col-tap"):
        tma.plan_im2col(IMAGE, TILE, 3).instructions(*arguments)


def test_the_explanation_draws_the_gathered_pixels():
    plan = tma.plan_im2col(IMAGE, TILE, 3, padding=1)
    lines = [" ".join(line.split()) for line in plan.explain(tile=1).splitlines()]
    assert {"n=0 h=3 | . . . 0 1 2 .", "n=0 h=4 | (3) 4 5 6 7 8 9 .", "tap 5 at (1,2) (2,1)"} <= set(lines)
    assert "n=1 h=0 w=-1: outside the tensor, so row 17 of the tile is zero" in plan.explain(tile=1)._repr_html_()


def test_every_plan_can_be_drawn():
    for plan, _, _ in random_plans(15, 1):
        tile, tap = plan.grid[0] - 1, plan.convolution.taps // 2
        assert "Which pixels" in plan.explain(tile, tap)
        assert "row 0 of the tile" in "".join(ElementTree.fromstring(plan.draw(tile, tap).svg()).itertext())
