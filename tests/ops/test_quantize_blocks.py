"""`cutekit.quantize` to MXFP8, MXFP4 and NVFP4, against the formats' definitions, bit for bit."""

import math

import block_formats as formats
import pytest
import torch
from block_formats import BLOCKS, E5M2, bits

import cutekit

hopper, slow = pytest.mark.only("sm90"), pytest.mark.slow


def uneven(*shape, device, dtype=torch.bfloat16):
    """Rows and elements of widely different sizes, so that a scale from the wrong block shows."""
    sizes = torch.randn(shape, device=device) + torch.randn(*shape[:-1], 1, device=device)
    return (torch.randn(shape, device=device) * sizes.exp()).to(dtype)


def check(x, recipe, blocked=False, transpose=False, **options):
    q, scale, *second = cutekit.quantize(x, recipe, blocked=blocked, transpose=transpose, **options)
    wanted_q, wanted_scale, *wanted_second = formats.quantize(x.mT if transpose else x, recipe, **options)
    assert (q.dtype, scale.dtype) == (wanted_q.dtype, wanted_scale.dtype) and q.is_contiguous()
    assert [each.tolist() for each in second] == [torch.as_tensor(each).tolist() for each in wanted_second]
    assert torch.equal(bits(scale), bits(formats.to_blocked(wanted_scale) if blocked else wanted_scale))
    assert torch.equal(bits(q), bits(wanted_q))


@hopper
@pytest.mark.parametrize(("recipe", "blocked"), [("mxfp8", False), ("mxfp4", False), ("nvfp4", True)])
def test_every_recipe(device, recipe, blocked):
    check(uneven(2, 130, 544 + 16 * (recipe == "nvfp4"), device=device), recipe, blocked)


@pytest.mark.parametrize("rounding", [None, pytest.param("up", marks=slow)])
def test_every_bfloat16_value_as_fp4(device, rounding):
    """Sorted, each value sets a scale or nearly so. Beside a 7, each meets FP4's ties and its saturation."""
    values = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(torch.bfloat16).nan_to_num(0, 0, 0)
    small = values[(values.abs() < 8) & (values.abs() >= 2**-4)].view(-1, 16)
    check(torch.cat([values.view(-1, 32), torch.cat([small, small * 0 + 7], 1)]).view(-1, 512), "mxfp4", False, False,
          scale_rounding=rounding)  # fmt: skip


@slow
@pytest.mark.parametrize("recipe", BLOCKS)
@pytest.mark.parametrize(("dtype", "blocked"), [(torch.float16, True), (torch.float32, False)])
@pytest.mark.parametrize("transpose", [False, True])
def test_types_layouts_and_orientations(device, recipe, dtype, blocked, transpose):
    x = uneven(2, 136, 160, device=device, dtype=dtype)
    check(x.mT.contiguous() if transpose else x, recipe, blocked, transpose)


@slow
@hopper
def test_options(device):
    x = uneven(2, 32, 96, device=device)
    check(x, "mxfp8", dtype=E5M2, scale_rounding="up")
    check(x, "mxfp8", scale_rounding="up")
    check(x, "nvfp4", tensor_scale=1.0)
    check(x, "nvfp4", tensor_scale=torch.tensor([0.003, 0.07], device=device).view(2, 1, 1))
    check(x.repeat(1, 1, 2)[..., 1:-1:2][..., :64], "mxfp4")
    for recipe in BLOCKS:
        apart = *cutekit.quantize(x, recipe), *cutekit.quantize(x, recipe, transpose=True)
        for ours, theirs in zip(cutekit.quantize(x, recipe, transpose="both"), apart, strict=True):
            assert torch.equal(bits(ours.flatten()), bits(theirs.flatten()))


@hopper
@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4", pytest.param("nvfp4", marks=slow)])
def test_zeros_nan_and_infinity(device, recipe):
    x = torch.zeros(4, 64, dtype=torch.bfloat16, device=device)
    assert not formats.dequantize(*cutekit.quantize(x, recipe)).any()
    x.normal_()
    x[1, 7], x[2, 40] = math.nan, -math.inf
    spoilt = (~x.isfinite()).unflatten(1, (-1, BLOCKS[recipe])).any(2).repeat_interleave(BLOCKS[recipe], 1)
    options = {"tensor_scale": 1.0} if recipe == "nvfp4" else {}
    assert torch.equal(formats.dequantize(*cutekit.quantize(x, recipe, **options)).isnan(), spoilt)
    if recipe == "nvfp4":
        assert not any(formats.dequantize(*cutekit.quantize(row[None], recipe)).isfinite().any() for row in x[1:3])


@hopper
def test_empty_tensors(device):
    q, scale, tensor_scale = cutekit.quantize(torch.empty(0, 32, device=device), "nvfp4")
    assert (q.shape, scale.shape, tensor_scale.item()) == ((0, 16), (0, 2), 1)


@pytest.mark.parametrize(
    ("kind", "message", "recipe", "keywords"),
    [
        (ValueError, "rows have 48. Pad them with zeros to 64", "mxfp8", {"transpose": True}),
        (ValueError, "rows have 48", "mxfp4", {"transpose": "both"}),
        (TypeError, "For mxfp4 use torch.float4_e2m1fn_x2", "mxfp4", {"dtype": E5M2}),
        (ValueError, '"down" or "up"', "mxfp8", {"scale_rounding": "even"}),
        (ValueError, "to the nearest", "nvfp4", {"scale_rounding": "up"}),
        (ValueError, "mxfp4 has no tensor_scale", "mxfp4", {"tensor_scale": 1.0}),
        (ValueError, "positive number", "nvfp4", {"tensor_scale": 0}),
        (ValueError, r"shape \(48, 1\)", "nvfp4", {"tensor_scale": torch.ones(48, 1)}),
        (TypeError, "torch.float32", "nvfp4", {"tensor_scale": torch.ones(()).half()}),
        (ValueError, "not for 'row'", "row", {"blocked": True}),
    ],
)
def test_bad_input_is_refused(kind, message, recipe, keywords):
    with pytest.raises(kind, match=message):
        cutekit.quantize(torch.ones(48, 64), recipe, **keywords)


@pytest.mark.sm90
@pytest.mark.sm100
@pytest.mark.parametrize("recipe", BLOCKS)
def test_large_tensors_on_the_card(recipe):
    check(uneven(4099, 4128, device="cuda"), recipe, blocked=recipe == "nvfp4")
