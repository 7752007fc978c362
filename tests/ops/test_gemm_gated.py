import math

import block_formats
import pytest
import torch
from blackwell import PAIR, assert_fits, one_cluster
from groups import dequantized, ends_of, gated_reference, grouped_reference, guarded
from products import error, normal

import cutekit
from cutekit import gemm_sm90, gemm_sm100
from cutekit.ops.gemm.fused import _menu, preview
from cutekit.runtime import target_for

E4M3 = torch.float8_e4m3fn


def check_gated(a, b, **keywords):
    expected = gated_reference(a, b, **keywords)
    out, memory = guarded(expected.shape, torch.bfloat16, a.device)
    assert cutekit.gemm(a, b, out=out, **keywords) is out
    result = out.clone()
    assert error(result, expected) < 3e-3
    out.fill_(math.nan)
    assert memory.isnan().all(), "wrote outside the output"
    return result


def test_one_weight_and_two_give_the_same_bits(device):
    a, w, bias = normal(2, 20, 136, device=device), normal(176, 136, device=device), normal(176, device=device)
    whole = check_gated(a, w.T, bias=bias, activation="swiglu", alpha=0.1)
    up, gate = w[88:].clone(), w[:88].clone()
    assert torch.equal(whole, check_gated(a, (gate.T, up.T), bias=bias.chunk(2), activation="swiglu", alpha=0.1))
    assert not cutekit.explain_gemm(a, (gate.T, up.T), activation="swiglu").repacked
    # Halves with different strides are copied first.
    odd = up.T.contiguous()
    assert torch.equal(whole, check_gated(a, (gate.T, odd), bias=bias, activation="swiglu", alpha=0.1))
    row = cutekit.gemm(a[0, 0], w.T, bias=bias, activation="swiglu", alpha=0.1)
    assert row.shape == (88,) and error(row, whole[0, 0].double()) < 3e-3


@pytest.mark.only("sm90")
def test_a_wide_tile_with_n_contiguous(device):
    a, b = normal(270, 72, device=device), normal(72, 400, device=device)
    check_gated(a, b, activation="geglu", config=gemm_sm90.Config((128, 256), cluster=(2, 1)))


@pytest.mark.only("sm90")
def test_block_scales_that_straddle_the_halves(device):
    a, w = normal(20, 256, device=device, dtype=E4M3), normal(160, 256, device=device, dtype=E4M3)
    scale_a, scale_b = torch.rand(20, 2, device=device), torch.rand(2, 2, device=device).bfloat16()
    check_gated(a, w.T, scale_a=scale_a, scale_b=scale_b, activation="geglu_tanh", alpha=0.25)


@pytest.mark.only("sm90")
def test_float32(device):
    a, b = torch.randn(20, 24, device=device), torch.randn(24, 32, device=device)
    assert error(cutekit.gemm(a, b, activation="swiglu"), gated_reference(a, b, activation="swiglu")) < 2e-6


def assert_quantized(q, scale, expected):
    padded = torch.nn.functional.pad(expected, (0, -expected.shape[-1] % 128))
    largest = padded.unflatten(-1, (-1, 128)).abs().amax(-1)
    assert q.dtype == E4M3 and error(scale[largest > 0], largest[largest > 0] / 448) < 2e-3
    assert error(dequantized(q, scale), expected) < 3e-2


def test_a_quantised_result(device):
    a, w, bias = normal(40, 64, device=device), normal(144, 64, device=device), normal(144, device=device)
    bias[-1], w[-1] = 50, 0  # Its gain must not show in the columns past the edge, which also read that bias.
    a[:, 0], w[-1, 0] = 1, -50
    q, scale = cutekit.gemm(a, w.T, bias=bias, quantize="1x128")
    assert_quantized(q, scale, gated_reference(a, w.T, bias=bias))
    assert scale.stride() == (1, 40)


def test_experts_from_fp8_to_fp8(device):
    a, w = normal(200, 256, device=device, dtype=E4M3), normal(3, 512, 256, device=device, dtype=E4M3)
    arguments = {"offsets": ends_of([133, 0, 60], device), "activation": "swiglu", "alpha": 0.1}
    arguments |= {"scale_a": torch.rand(200, 2, device=device), "scale_b": torch.rand(3, 2, 4, device=device)}
    is_hopper = target_for(device).family == "sm90"
    config = gemm_sm90.Config((128, 256), cluster=(1, 2)) if is_hopper else gemm_sm100.Config((128, 256), **PAIR)
    q, scale = cutekit.grouped_gemm(a, w.mT, **arguments, quantize="1x128", config=config)
    assert_quantized(q, scale, grouped_reference(a, w.mT, **arguments)[0])
    assert not scale[193:].any() and not q[193:].float().any()


@pytest.mark.only("sm90")
def test_the_backward_pass_multiplies_no_more_than_it_must(device):
    tensors = [normal(*shape, device=device).requires_grad_() for shape in ((24, 64), (40, 64), (40, 64))]
    exact = [x.detach().double().requires_grad_() for x in tensors]
    result = cutekit.gemm(tensors[0], (tensors[1].T, tensors[2].T), activation="swiglu", alpha=0.125)
    expected = gated_reference(exact[0], (exact[1].T, exact[2].T), activation="swiglu", alpha=0.125)
    grad = torch.randn_like(result)
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        found = torch.autograd.grad(result, tensors, grad)
    assert counter.get_total_flops() == 4 * 2 * 24 * 40 * 64
    for x, y in zip(found, torch.autograd.grad(expected, exact, grad.double()), strict=True):
        assert x.is_contiguous() and error(x, y) < 1e-2


@pytest.mark.only("sm90")
def test_bad_arguments_are_refused(device):
    a, b = normal(8, 16, device=device), normal(16, 32, device=device)
    for arguments, message in [
        ({"b": b[:, :31]}, r"needs \(..., K, 2N\)"),
        ({"b": (b, b[:, :16])}, "Make them alike"),
        ({"b": (b, b), "activation": "silu"}, "only a gate takes"),
        ({"b": (b, None)}, "or a pair of them"),
        ({"bias": b[0, :16]}, r"does not cover the 32 columns"),
        ({"quantize": "row"}, 'Pass "1x128"'),
        ({"quantize": "1x128", "b": b[:, :16]}, "cannot be 8 wide"),
        ({"quantize": "1x128", "out": a.to(E4M3)}, "must be a pair"),
        ({"out": a}, "out overlaps a"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            cutekit.gemm(**{"a": a, "b": b, "activation": "swiglu"} | arguments)


@pytest.mark.slow
@pytest.mark.only("sm100")
@pytest.mark.parametrize("quantize", [None, "1x128"])
@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("form", ["dense", "grouped", "gathered"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_every_blackwell_kernel_is_right_and_does_not_spill(device, dtype, form, activation, quantize):
    a, w = normal(300, 384, device=device, dtype=dtype), normal(2, 512, 384, device=device, dtype=dtype)
    given = {"activation": activation, "alpha": 0.1}
    if dtype == E4M3:
        given |= {"scale_a": torch.rand(300, 3, device=device), "scale_b": torch.rand(2, 3, 4, device=device)}
    if form == "dense":
        given |= {"b": w[0].T, "activation": activation or (None if quantize else "geglu")}
        given |= {"scale_b": given["scale_b"][0]} if dtype == E4M3 else {}
        call, expected = cutekit.gemm, gated_reference(a, **given)
    else:
        given |= {"b": w.mT, "offsets": ends_of([281, 19], device)}
        given |= {"gather": torch.randperm(300, device=device)} if form == "gathered" else {}
        call, expected = cutekit.grouped_gemm, grouped_reference(a, **given)[0]
    target = target_for(device)
    for seed, config in enumerate(_menu.menu(preview(target, a, **given, quantize=quantize)[0].problem, target)):
        with one_cluster(device, config, seed):
            result = call(a, **given, quantize=quantize, config=config)
            assert_fits(device, config)
        if quantize:
            assert_quantized(*result, expected)
        else:
            assert error(result, expected) < 3e-3


@pytest.mark.slow
@pytest.mark.only("sm100")
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_mxfp8_operands_give_a_quantised_result(device, activation):
    (a, of_a), (w, of_w) = (block_formats.quantize(normal(rows, 256, device=device), "mxfp8") for rows in (530, 512))
    exact = block_formats.dequantize(a, of_a), block_formats.dequantize(w, of_w).T
    result = cutekit.gemm(a, w.T, scale_a=of_a, scale_b=of_w.T, alpha=0.1, activation=activation, quantize="1x128")
    assert_quantized(*result, gated_reference(*exact, alpha=0.1, activation=activation))
