"""float32 products, which use no FP64: large ones in bfloat16 parts, and the rest by plain FMAs."""

import math

import pytest
import torch
from products import check, error, reference, tf32_allowed

import cutekit
from cutekit import gemm_sm90, gemm_sm100, gemm_warps
from cutekit._kernels.gemm.operands import Operands
from cutekit.ops.gemm import _choice, _parts, heuristics
from cutekit.ops.gemm._checks import Options
from cutekit.runtime import Target, compile_kernel, target_for, use_target

META = torch.device("meta")
H100, B200 = Target(META, "sm_90a", 132, "H100"), Target(META, "sm_100a", 148, "B200")
hopper = pytest.mark.only("sm90")
both_ways = pytest.mark.parametrize("way", ["parts", "fma"])


def config(device, way="parts", **fields):
    if way == "fma":
        return gemm_warps.Config((16, 16), 64, stages=3)
    is_hopper = target_for(device).family == "sm90"
    return gemm_sm90.Config((64, 64), warpgroups=1, **fields) if is_hopper else gemm_sm100.Config((64, 64), **fields)


def pair(m, n, k, device):
    return torch.randn(m, k, device=device), torch.randn(k, n, device=device)


def selection(target, m, n, k, majors="kn", **given):
    a, b = pair(m, n, k, META)
    a, b = a.T.contiguous().T if majors[0] == "m" else a, b.T.contiguous().T if majors[1] == "k" else b
    tensors = Operands(a, b, **given)
    with use_target(target):
        chosen = _choice.select(tensors, Options(), target)
        return _choice.select(_parts.in_parts(tensors, False), chosen.in_parts, target) if chosen.in_parts else chosen


@pytest.mark.parametrize("splits", [1, 5])
@pytest.mark.sample(3)
def test_ragged_extents(device, splits):
    check(*pair(70, 100, 150, device), config=config(device, splits=splits))


@hopper
def test_the_parts_add_up_to_any_float32(device):
    x = torch.randint(-(2**31), 2**31, (16, 64), device=device).int().view(torch.float32).nan_to_num(0, 0, 0)
    x[0, :4], x[1] = torch.tensor([2**-149, -(2**-126) + 2**-149, torch.finfo().max, 0]), x[1].sin() * 2**-128
    parts = _parts._parts_of(x, True).double().view(16, 3, 64)
    assert torch.equal(parts[:, 0] + parts[:, 1] / 2**7 + parts[:, 2] / 2**16, x.double())
    assert (parts.abs().amax(1) <= x.double().abs().clamp(min=2**-125)).all()
    assert torch.equal(cutekit.gemm(x, torch.eye(64, device=device), config=config(device)), x)


@hopper
@both_ways
@pytest.mark.parametrize("scales", [(1e37, 1e-30), (1e-30, 3e37), (1e-38, 1e30), (1e30, 1e-40), (2e18, 1e18)], ids=str)
def test_huge_and_tiny_magnitudes(device, way, scales):
    a, b = (x.abs() * scale for x, scale in zip(pair(16, 16, 128, device), scales, strict=True))
    check(a, b, config=config(device, way))


@both_ways
def test_infinities_and_nan_go_where_ieee_puts_them(device, way):
    a, b = pair(16, 16, 128, device)
    a[0, 0], a[1, 0], a[2, 70], a[3, :2], b[0, 1], b[0, 2], b[0, 3] = (
        math.inf, -math.inf, math.nan, math.inf, 0, 1, -math.inf,
    )  # fmt: skip
    a[4, 5] = torch.tensor(0x7F800001).int().view(torch.float32)  # a NaN whose high half is an infinity's
    result, expected = cutekit.gemm(a, b, config=config(device, way)), (a.double()[..., None] * b.double()).sum(1)
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=1e-4, equal_nan=True)


@hopper
def test_strides_batches_and_the_whole_epilogue(device):
    a = torch.randn(2, 1, 141, 70, device=device)[..., 1::2, 1:].mT
    b = torch.randn(3, 37, 141, device=device)[..., :70].mT
    terms = {"c": torch.randn(2, 3, 69, 37, device=device), "bias": torch.randn(37, device=device).half()}
    scales = {"scale_a": torch.rand(69, 1, device=device), "scale_b": torch.rand((), device=device)}
    check(a, b, alpha=0.3, beta=-0.7, activation="gelu", config=config(device), **terms, **scales)


@hopper
def test_a_long_sum_of_like_terms_does_not_drift(device):
    a, b = torch.full((1, 2**14), 0.1, device=device), torch.full((2**14, 16), 0.7, device=device)
    check(a, b, config=config(device, "fma"))


@pytest.mark.parametrize("target", [H100, B200], ids=lambda target: target.arch)
def test_what_is_split_and_how(target):
    for shape in [(1024, 1024, 1024), (4096, 4096, 4096), (64, 64, 65536), (1, 1, 2**20)]:
        assert selection(target, *shape).launch.kernel.spec.a.dtype == "bfloat16"
    for shape in [(1, 4096, 4096), (200, 200, 200), (8192, 8192, 8), (1, 1, 2**27)]:
        assert isinstance(selection(target, *shape).config, gemm_warps.Config)
    with tf32_allowed():
        assert selection(target, 4096, 4096, 4096).launch.kernel.tf32
    schedule = selection(target, 8192, 8192, 2**16).launch.params.schedule
    assert schedule.whole == 0 and schedule.split_steps <= 6 * 256


@hopper
def test_neither_kernel_uses_fp64(device):
    for way in ("parts", "fma"):
        a, b = pair(16, 16, 128, META)
        chosen = _choice.select(Operands(a, b), Options(config=config(device, way)), H100)
        if chosen.in_parts:
            chosen = _choice.select(_parts.in_parts(Operands(a, b), False), chosen.in_parts, H100)
        assert "f64" not in compile_kernel(chosen.launch.kernel, "sm_90a").ptx


@hopper
def test_the_call_follows_torchs_tf32_setting_and_explains_itself(device):
    a, b = pair(16, 16, 1500, device)
    choice = cutekit.explain_gemm(a, b)
    assert choice.repacked == ("a", "b") and "M, N, K = 16, 16, 1500" in repr(choice) and "parts" in repr(choice)
    assert torch.equal(cutekit.gemm(a, b), cutekit.gemm(a, b, config=choice.config))
    with tf32_allowed():
        assert error(cutekit.gemm(a, b), reference(a, b)) > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("majors", ["kn", "mk"])
@pytest.mark.parametrize("target", [H100, B200], ids=lambda target: target.arch)
def test_every_offered_kernel_is_right_and_does_not_spill(target, majors):
    problem = selection(target, 2048, 2048, 2048, majors).problem
    configs = {x.config for x in heuristics.candidates(problem, target) if x.config.splits == 1}
    a, b = pair(264, 200, 100, "cpu")
    a, b = (a, b) if majors == "kn" else (a.T.contiguous().T, b.T.contiguous().T)
    for config in configs:
        kernel = heuristics.kernel_for(problem.transposed() if config.swap else problem, config)
        assert not compile_kernel(kernel, target.arch).stack_bytes, config
        with cutekit.sim.device(target.arch):
            check(a, b, config=config)


@pytest.mark.slow
def test_sums_past_one_run_are_split(device):
    check(*(x.abs() for x in pair(16, 16, 2**14 + 70, device)), config=config(device))


@pytest.mark.sm90
@pytest.mark.sm100
@pytest.mark.parametrize("k", [2**14, 2**20])
def test_long_sums_on_the_card(k):
    a, b = pair(64, 64, k, "cuda")
    for x, y in ((a, b), (a.abs(), b.abs()), (torch.full_like(a, 0.1), torch.full_like(b, 0.7))):
        check(x, y, config=config(a.device))
