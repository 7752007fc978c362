"""`cutekit.quantize` against its definition, bit for bit."""

import math

import pytest
import torch
from products import error

import cutekit

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
GROUPS = {"row": (1, None), "column": (None, 1), "1x128": (1, 128), "128x128": (128, 128), "tensor": (None, None)}
hopper = pytest.mark.only("sm90")


def uneven(*shape, device, dtype=torch.bfloat16):
    """Values whose magnitudes differ widely, so that a scale from the wrong group shows."""
    return (torch.randn(shape, device=device) * torch.randn(shape, device=device).mul(1.5).exp()).to(dtype)


def expected_scales(x, granularity, dtype):
    if granularity == "tensor":
        largest = x.abs().max()
    else:
        window = [size or extent for size, extent in zip(GROUPS[granularity], x.shape[-2:], strict=True)]
        padded = torch.nn.functional.pad(x.abs(), (0, -x.shape[-1] % window[1], 0, -x.shape[-2] % window[0]))
        largest = padded.unflatten(-1, (-1, window[1])).amax(-1).unflatten(-2, (-1, window[0])).amax(-2)
    return torch.where(largest == 0, 1, largest.double() / torch.finfo(dtype).max).float()


def spread(scale, x, granularity):
    for dim, size in zip((-2, -1), GROUPS[granularity], strict=True):
        scale = scale.repeat_interleave(size, dim).narrow(dim, 0, x.shape[dim]) if size else scale
    return scale


def check(x, granularity, dtype=E4M3, transpose=False):
    q, scale = cutekit.quantize(x, granularity, dtype=dtype, transpose=transpose)
    x = x.mT if transpose else x
    assert q.dtype == dtype and (q.mT if granularity == "column" else q).is_contiguous()
    assert torch.equal(scale, expected_scales(x, granularity, dtype))
    expected = (x.double() / spread(scale, x, granularity)).float().to(dtype)
    assert torch.equal(q.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("granularity", GROUPS)
@pytest.mark.sample(2)
def test_every_granularity(device, granularity):
    check(uneven(136, 264, device=device), granularity)


@hopper
@pytest.mark.parametrize("granularity", ["row", "1x128", "128x128", "tensor"])
def test_transposed_float32_to_e5m2(device, granularity):
    check(uneven(2, 136, 40, device=device, dtype=torch.float32), granularity, E5M2, transpose=True)


@hopper
@pytest.mark.parametrize("granularity", GROUPS)
def test_odd_extents_and_steps(device, granularity):
    check(uneven(2, 40, 300, device=device, dtype=torch.float16)[:, 1:34, 3:265:2], granularity)


@hopper
@pytest.mark.parametrize("columns", [1, 8, 4104, 70_000])
def test_rows_of_any_length(device, columns):
    check(uneven(2, columns, device=device), "row")


@hopper
def test_batch_modes_that_do_not_merge(device):
    x = uneven(2, 3, 2, 2, 3, 264, device=device)
    check(x[0, :, :, 0].transpose(0, 2), "row")
    check(x.permute(4, 3, 2, 1, 0, 5), "1x128")
    check(x[0, 0, 0, 0].expand(2, 3, 264), "128x128")


@hopper
@pytest.mark.parametrize("granularity", ["row", "1x128", "128x128", "tensor"])
def test_zeros_nan_and_infinity(device, granularity):
    x = torch.zeros(136, 264, dtype=torch.bfloat16, device=device)
    q, scale = cutekit.quantize(x, granularity)
    assert not q.view(torch.uint8).any() and (scale == 1).all()

    x.normal_()[5, 7] = math.nan
    q, scale = cutekit.quantize(x, granularity)
    assert scale.isnan().sum() == 1
    assert torch.equal(q.float().isnan(), spread(scale, x, granularity).isnan().expand(x.shape))

    x[5, 7] = -math.inf
    q, scale = cutekit.quantize(x, granularity)
    restored = q.float() * spread(scale, x, granularity)
    assert q[5, 7].float() == -448 and restored[5, 7] == -math.inf and scale.isinf().sum() == 1
    assert torch.equal(restored.isfinite(), spread(scale, x, granularity).isfinite().expand(x.shape))


@hopper
def test_extreme_magnitudes(device):
    x = torch.randn(2, 264, device=device).clamp(-3, 3) * torch.tensor([[1e38], [1e-38]], device=device)
    q, scale = cutekit.quantize(x.bfloat16(), "row")
    for restored, row in zip(q.double() * scale, x.double(), strict=True):
        assert error(restored, row) < 0.04


@hopper
def test_empty_tensors(device):
    q, scale = cutekit.quantize(torch.empty(3, 0, device=device))
    assert q.shape == (3, 0) and scale.tolist() == [[1], [1], [1]]


@hopper
@pytest.mark.parametrize("recipe", [("tensor", "tensor"), ("row", "row"), ("1x128", "128x128")], ids="-".join)
def test_gemm_takes_the_results(device, recipe):
    x, w = (torch.randn(136, 264, dtype=torch.bfloat16, device=device) for _ in range(2))
    (a, scale_a), (b, scale_b) = cutekit.quantize(x, recipe[0]), cutekit.quantize(w, recipe[1])
    result = cutekit.gemm(a, b.T, scale_a=scale_a, scale_b=scale_b.t())
    assert error(result, x.double() @ w.double().T) < 0.045


@hopper
def test_torch_compile(device):
    def both(x):
        return *cutekit.quantize(x * 2, "1x128"), *cutekit.quantize(x, "column")

    x = uneven(136, 264, device=device)
    for got, wanted in zip(torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(x), strict=True):
        assert got.stride() == wanted.stride() and torch.equal(got.float(), wanted.float())


@pytest.mark.parametrize(
    ("kind", "message", "x", "keywords"),
    [
        (TypeError, "x is a list", [1.0], {}),
        (TypeError, "x is torch.float64", torch.ones(2, 2).double(), {}),
        (TypeError, "dtype is torch.int8", torch.ones(2, 2), {"dtype": torch.int8}),
        (ValueError, "'block'.*'1x128', '128x128'", torch.ones(2, 2), {"granularity": "block"}),
        (ValueError, r"x\[None\]", torch.ones(2), {}),
        (cutekit.runtime.DeviceError, "cutekit.sim", torch.ones(2, 2), {}),
    ],
)
def test_bad_input_is_refused(kind, message, x, keywords):
    with pytest.raises(kind, match=message):
        cutekit.quantize(x, **keywords)


@pytest.mark.sm90
@pytest.mark.parametrize("granularity", GROUPS)
def test_large_tensors_on_the_card(granularity):
    check(uneven(8352, 1368, device="cuda"), granularity)
    check(uneven(1001, 4099, device="cuda", dtype=torch.float32), granularity)


@pytest.mark.sm90
@pytest.mark.parametrize("granularity", ["tensor", "1x128"])
def test_a_graph_follows_its_input(granularity):
    x, graph = uneven(512, 1368, device="cuda"), torch.cuda.CUDAGraph()
    cutekit.quantize(x, granularity)
    with torch.cuda.graph(graph):
        _, scale = cutekit.quantize(x, granularity)
    for _ in range(2):
        x.mul_(0.25)
        graph.replay()
        assert torch.equal(scale, expected_scales(x, granularity, E4M3))


@pytest.mark.sm90
def test_more_than_two_to_the_31_elements():
    x = torch.randn(2**16 + 8, 2**15, dtype=torch.bfloat16, device="cuda")
    for granularity in ("row", "1x128"):
        (q, scale), (last_q, last_scale) = (cutekit.quantize(y, granularity) for y in (x, x[-8:]))
        assert torch.equal(q[-8:].float(), last_q.float()) and torch.equal(scale[-8:], last_scale)


@pytest.mark.only("sm90")
@pytest.mark.parametrize(
    "granularity", ["1x128", "128x128", *(pytest.param(x, marks=pytest.mark.slow) for x in ("row", "column", "tensor"))]
)
def test_both_orientations_match_a_call_for_each(device, granularity):
    x = torch.randn(2, 136, 264, device=device).bfloat16() * torch.rand(136, 1, device=device).bfloat16()
    for given in (x, x.mT, x[..., :131, :])[: 3 if granularity == "1x128" else 1]:
        expected = *cutekit.quantize(given, granularity), *cutekit.quantize(given, granularity, transpose=True)
        for ours, theirs in zip(cutekit.quantize(given, granularity, transpose="both"), expected, strict=True):
            assert ours.stride() == theirs.stride() and torch.equal(ours.float(), theirs.float())
