"""QuACK's operators as their users call them, on "cuda". Each must be right, and draw no finding."""

import pytest
import torch
import torch.nn.functional as F

from cutekit import sim

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
slow = pytest.mark.slow
HOPPER, BLACKWELL = "sm_90a", "sm_100a"


@pytest.fixture
def gpu(request):
    torch.manual_seed(0)
    with sim.emulate(request.param, keep_going=True) as gpu:
        quack = pytest.importorskip("quack.cute_dsl_utils")
        for value in vars(quack).values():  # QuACK remembers the first GPU that it saw.
            getattr(value, "cache_clear", lambda: None)()
        yield gpu
    assert gpu.launches
    assert not gpu.report.findings, gpu.report


def on(*archs):
    return pytest.mark.parametrize("gpu", archs, indirect=True)


def normal(*shape, dtype=None):
    """QuACK keeps plans by shape and type, for the one GPU that it expects. So each architecture has its own type."""
    dtype = dtype or (torch.bfloat16 if torch.cuda.get_device_capability() == (9, 0) else torch.float16)
    return torch.randn(*shape, dtype=dtype, device="cuda")


def assert_near(got, want, tolerance=6e-3):
    assert got.is_cuda and (got.double() - want.double()).norm() <= tolerance * want.double().norm()


def assert_same_with_gradients(function, reference, *inputs, tolerance=8e-3):
    results = []
    for compute, dtype in ((function, None), (reference, torch.float64)):
        leaves = [x.to(dtype or x.dtype, copy=True).requires_grad_() for x in inputs]
        out = compute(*leaves)
        out.backward(torch.linspace(-1, 2, out.numel(), device="cuda").reshape(out.shape).to(out.dtype))
        results.append([out, *(leaf.grad for leaf in leaves)])
    for got, want in zip(*results, strict=True):
        assert_near(got, want, tolerance)


def gemms():
    return pytest.importorskip("quack.gemm_interface")


@on(HOPPER)
def test_rmsnorm(gpu):
    from quack import rmsnorm

    inputs = normal(9, 760), normal(760, dtype=torch.float32)
    assert_same_with_gradients(rmsnorm, lambda x, w: F.rms_norm(x, (760,), w, 1e-6), *inputs)


@on(BLACKWELL)
def test_softmax(gpu):
    from quack import softmax

    assert_same_with_gradients(softmax, lambda x: x.softmax(-1), normal(5, 520, dtype=torch.float32))


@slow
@on(HOPPER)
def test_softmax_across_a_cluster(gpu):
    from quack import softmax

    x = normal(1, 65536)
    assert_near(softmax(x), x.double().softmax(-1))
    assert gpu.launches[0].cluster != (1, 1, 1)


@slow
@on(HOPPER)
def test_layernorm(gpu):
    from quack.rmsnorm import layernorm_fwd

    x, w = normal(9, 512), normal(512, dtype=torch.float32)
    assert_near(layernorm_fwd(x, w), F.layer_norm(x.float(), (512,), w, eps=1e-6))


@slow
@on(HOPPER)
def test_cross_entropy(gpu):
    from quack import cross_entropy

    target = torch.randint(1000, (6,), device="cuda")
    functions = (lambda x, loss=loss: loss(x, target, reduction="none") for loss in (cross_entropy, F.cross_entropy))
    assert_same_with_gradients(*functions, normal(6, 1000))


@slow
@on(HOPPER)
def test_topk(gpu):
    from quack.topk import topk

    assert_same_with_gradients(lambda x: topk(x, 8)[0], lambda x: x.topk(8)[0], normal(8, 256, dtype=torch.float32))


@slow
@on(HOPPER)
def test_rotary(gpu):
    from quack.rotary import apply_rotary_emb

    angles = normal(16, 32, dtype=torch.float32)
    cos, sin = angles.cos(), angles.sin()

    def reference(x):
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos[:, None] - high * sin[:, None], high * cos[:, None] + low * sin[:, None]], -1)

    assert_same_with_gradients(lambda x: apply_rotary_emb(x, cos, sin), reference, normal(1, 16, 2, 64))


@slow
@on(HOPPER)
def test_hadamard(gpu):
    from quack.transform.hadamard import hadamard_transform

    matrix = torch.ones(1, 1, device="cuda")
    for _ in range(9):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]], device="cuda"), matrix)
    x = normal(4, 512)
    assert_near(hadamard_transform(x), x.float() @ matrix)


@slow
@on(HOPPER, BLACKWELL)
def test_gemm(gpu):
    a, b, bias = normal(264, 136), normal(200, 136).T, normal(200)
    assert_near(gemms().gemm(a, b, bias=bias, tuned=False), a.double() @ b.double() + bias)


@slow
@on(HOPPER, BLACKWELL)
def test_gemm_with_swiglu(gpu):
    a, b = normal(128, 64), normal(256, 64).T / 8
    _, out = gemms().gemm_act(a, b, activation="swiglu", tuned=False)
    product = a.double() @ b.double()
    assert_near(out, F.silu(product[:, ::2]) * product[:, 1::2])


@slow
@on(HOPPER, BLACKWELL)
def test_grouped_gemm_that_gathers_its_rows(gpu):
    a, b, rows = normal(100, 64), normal(2, 128, 64).mT, torch.randint(100, (200,), dtype=torch.int32, device="cuda")
    ends = torch.tensor([0, 70, 200], dtype=torch.int32, device="cuda")
    out = gemms().gemm(a, b, cu_seqlens_m=ends, A_idx=rows, tuned=False)
    assert_near(out, torch.cat([a[rows[:70]].double() @ b[0].double(), a[rows[70:]].double() @ b[1].double()]))


@slow
@on(HOPPER, BLACKWELL)
def test_split_k_gemm(gpu):
    a, b = normal(128, 512), normal(128, 512).T
    assert_near(gemms().gemm(a, b, split_k=2, tuned=False), a.double() @ b.double())


@slow
@on(BLACKWELL)
@pytest.mark.parametrize("recipe", ["mxfp8_e4m3", "mxfp6_e2m3_packed", "mxfp4", "nvfp4"])
def test_block_scaled_gemm(gpu, recipe):
    interface = gemms()
    sizes = 2.0 ** torch.randint(-3, 4, (2, 256, 8), device="cuda").repeat_interleave(32, -1)
    a, b = (interface.BlockScaledOperand.quantize((normal(256, 256) * size).bfloat16(), recipe) for size in sizes)
    want = a.dequantize(torch.float32).double() @ b.dequantize(torch.float32).double().T
    assert_near(interface.gemm(a, b.mT, tuned=False), want)
