"""Small batched, float32 and float64 products through `cutekit.gemm`."""

import math
import random

import pytest
import torch
from products import TOLERANCE, check, error, normal, reference, tf32_allowed

import cutekit
from cutekit.gemm_warps import Config

F16, BF16, F32, F64, E4M3 = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn
hopper = pytest.mark.only("sm90")


def batches(batch, m, n, k, dtype, device, majors="kn"):
    """Operands at the start of longer, NaN-filled buffers."""

    def matrices(rows, is_k_major):
        memory = torch.full((batch + 1, *((rows, k) if is_k_major else (k, rows))), math.nan, dtype=F64, device=device)
        memory[:batch].normal_()
        return memory.to(dtype)[:batch] if is_k_major else memory.to(dtype)[:batch].mT

    return matrices(m, majors[0] == "k"), matrices(n, majors[1] == "k").mT


@pytest.mark.parametrize(
    "case", [(16, 16, 16, F16), (64, 64, 64, BF16), (24, 40, 56, F16), (16, 16, 16, F32), (9, 20, 30, F64)], ids=str
)
@pytest.mark.sample(3)
def test_small_batches(device, case):
    a, b = batches(5, *case, device)
    assert isinstance(cutekit.explain_gemm(a, b).config, Config)
    check(a, b)


@hopper
@pytest.mark.parametrize(
    ("case", "majors"),
    [
        ((1, 1, 1, F32), "kn"),
        ((3, 4, 5, F16), "mk"),
        ((2, 3, 3, F64), "kn"),
        ((4, 4, 4, E4M3), "kn"),
        ((17, 33, 9, F16), "kn"),
        ((1, 50, 100, BF16), "kk"),
        ((128, 96, 128, BF16), "mk"),
        ((20, 36, 50, E4M3), "kn"),
        ((35, 1, 18, F32), "mk"),
        ((20, 24, 18, F64), "mk"),
    ],
    ids=str,
)
@pytest.mark.sample(3)
def test_any_extents_and_majors(device, case, majors):
    check(*batches(5, *case, device, majors))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.sample(3)
def test_wide_types_in_many_tiles_and_steps(device, dtype):
    a, b = batches(1, 70, 100, 200, dtype, device)
    check(a[0], b[0])


@hopper
def test_views_and_outer_dimensions(device):
    a = normal(2, 1, 2, 1, 41, 50, device=device)[..., 1::2, 1:49:2]
    b = normal(2, 1, 2, 24, 30, device=device)
    check(a, b, frame_shape=(2, 2, 2, 2, 33, 23), view=lambda frame: frame[..., 1:31, 2:22].mT)


@hopper
@pytest.mark.parametrize(
    ("dtype", "activation", "size"),
    [(F16, "relu", 24), (F32, "gelu", 3), (F64, "gelu", 12), (F64, "gelu_tanh", 3), (F64, "silu", 3), (F64, "relu", 3)],
    ids=str,
)
def test_the_whole_epilogue(device, dtype, activation, size):
    c, bias = torch.randn(5, size, size, dtype=dtype, device=device), normal(size, device=device)
    scales = {"scale_a": torch.rand(5, size, 1, device=device), "scale_b": torch.rand((), device=device)}
    check(
        *batches(5, size, size, size, dtype, device),
        c=c,
        alpha=0.3,
        beta=-0.7,
        bias=bias,
        activation=activation,
        **scales,
    )


@hopper
def test_c_may_be_the_output_and_k_may_be_zero(device):
    (a, b), c = batches(5, 16, 16, 16, F32, device), torch.randn(5, 16, 16, device=device)
    expected = reference(a, b, c=c)
    assert error(cutekit.gemm(a, b, c=c, out=c), expected) < TOLERANCE[F32]
    assert torch.equal(cutekit.gemm(a[..., :0], b[:, :0], c=c), c)


@hopper
def test_float32_is_exact_where_it_can_be(device):
    a, _ = batches(5, 16, 16, 16, F32, device)
    assert torch.equal(cutekit.gemm(a, torch.eye(16, device=device).repeat(5, 1, 1)), a)
    a[0, 0, 0] = math.inf
    result = cutekit.gemm(a, torch.ones_like(a))
    assert (result[0, 0] == math.inf).all() and result[:, 1:].isfinite().all()


@hopper
def test_tf32_follows_torch_from_call_to_call(device):
    a, b = batches(5, 16, 16, 16, F32, device)
    assert error(cutekit.gemm(a, b), reference(a, b)) < 2e-7
    with tf32_allowed():
        assert 1e-4 < error(cutekit.gemm(a, b), reference(a, b)) < 5e-4


@hopper
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_long_sums_of_positive_numbers(device, dtype):
    a, b = (x.abs() for x in batches(1, 8, 8, 4200, dtype, device))
    check(a, b)


@hopper
def test_float64_gradients(device):
    a, b = (torch.randn(2, 3, 3, dtype=F64, device=device, requires_grad=True) for _ in range(2))
    ours, theirs = (torch.autograd.grad(product(a, b).square().sum(), (a, b)) for product in (cutekit.gemm, torch.bmm))
    torch.testing.assert_close(ours, theirs, rtol=1e-13, atol=1e-13)


@hopper
@pytest.mark.parametrize(
    ("kind", "message", "dtype", "keywords"),
    [
        (TypeError, "For torch.float64 operands use", F64, {"out_dtype": F32}),
        (TypeError, "bias is torch.float64", F32, {"bias": torch.ones(16, dtype=F64)}),
        (TypeError, "cannot multiply float64", F64, {"config": cutekit.gemm_sm90.Config((128, 128))}),
        (ValueError, "Use 2 stages", F32, {"config": Config((16, 16), 8)}),
        (ValueError, "tile_k = K", F32, {"config": Config((1, 1), 32)}),
        (ValueError, "cannot share", F32, {"config": Config((16, 16), 16, (2, 1))}),
        (ValueError, "shared memory", F64, {"config": Config((16, 16), 1024)}),
    ],
)
def test_bad_input_is_refused(device, kind, message, dtype, keywords):
    keywords = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in keywords.items()}
    with pytest.raises(kind, match=message):
        cutekit.gemm(*batches(2, 16, 16, 16, dtype, device), **keywords)


@pytest.mark.sm90
@pytest.mark.parametrize("seed", range(15))
def test_random_batches_on_the_card(seed):
    pick = random.Random(seed)
    extents = [pick.choice([pick.randint(1, 8), pick.randint(1, 128), 8 * pick.randint(1, 16)]) for _ in range(3)]
    dtype, majors = [F16, BF16, F32, F64, E4M3][seed % 5], pick.choice(["kn", "kk", "mk", "mn"])
    check(*batches(pick.choice([70, 1001]), *extents, dtype, "cuda", majors))


@pytest.mark.sm90
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("shape", [(2048, 2048, 2048), (1001, 1003, 1005), (128, 128, 65536)], ids=str)
def test_large_wide_products_on_the_card(dtype, shape):
    a, b = batches(1, *shape, dtype, "cuda", "kk")
    check(a, b)
    check(a.abs(), b.abs())
