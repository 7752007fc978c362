"""The simulator against things that it was not written from: NVIDIA's own kernels, and a real card."""

import pytest
import torch

import cutekit
from cutekit import sim

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from NVIDIA's kernels

KERNELS = "cutlass.operators.providers.cutedsl.gemm.implementations"


def operand(rows, columns, dtype, column_major):
    values = torch.randn(1, rows, columns, generator=torch.Generator().manual_seed(rows)).to(dtype)
    return values.mT.contiguous().mT if column_major else values


def assert_multiplies(arch, gemm, last_arguments, dtype, column_majors, out_dtype=torch.float16):
    """On a ragged shape with several tiles a CTA, and enough of K to wrap the ring of stages."""
    a, b = operand(400, 592, dtype, column_majors[0]), operand(592, 272, dtype, column_majors[1])
    want, compiled = a.double() @ b.double(), None
    for seed in range(2):
        with sim.device(arch, seed=seed) as gpu:
            out = torch.empty(1, 400, 272, dtype=out_dtype)
            tensors = [sim.tensor(t, 16).mark_layout_dynamic(leading_dim=1 + (t.stride(2) == 1)) for t in (a, b, out)]
            compiled = compiled or gpu.compile(gemm, *tensors, *last_arguments)
            gpu.run(compiled, *tensors, *last_arguments)
        assert (out - want).norm() / want.norm() < 4e-4


def stream():
    from cuda.bindings import driver

    return driver.CUstream(0)


@pytest.mark.parametrize(
    ("two_ctas", "tile", "cluster", "scheduler", "dtype", "column_majors"),
    [
        pytest.param(False, (128, 128), (1, 1), "STATIC_PERSISTENT", torch.float16, (False, True), id="one CTA"),
        pytest.param(True, (256, 128), (2, 1), "STATIC_PERSISTENT", torch.bfloat16, (True, False), id="two CTAs"),
        pytest.param(False, (64, 128), (1, 2), "STATIC_PERSISTENT", torch.float32, (True, False), id="64 rows, tf32"),
        pytest.param(True, (128, 128), (2, 2), "CLC", torch.float8_e4m3fn, (False, True), id="128 rows of two, FP8"),
    ],
)
@pytest.mark.sample(3)
def test_nvidias_blackwell_gemm_is_right_unmodified(two_ctas, tile, cluster, scheduler, dtype, column_majors):
    nvidia = pytest.importorskip(f"{KERNELS}.sm100_persistent_impl")
    kind = nvidia.PersistentTileSchedulerType[scheduler]
    gemm = nvidia.PersistentDenseGemmKernel(nvidia.cutlass.Float32, two_ctas, tile, cluster, True, kind, lambda x: x)
    assert_multiplies("sm_100a", gemm, (stream(), 2), dtype, column_majors)


def test_nvidias_hopper_gemm_is_right_unmodified():
    nvidia = pytest.importorskip(f"{KERNELS}.sm90_static_persistent_impl")
    gemm = nvidia.Sm90StaticPersistentGemmKernel(nvidia.cutlass.Float32, (128, 128), (2, 1))
    assert_multiplies("sm_90a", gemm, (2, stream()), torch.float16, (True, True))


@pytest.fixture
def operators():
    """NVIDIA's operator library as its users call it, on a Blackwell that must have nothing to report."""
    torch.manual_seed(0)
    with sim.emulate("sm_100a", keep_going=True) as gpu:
        yield pytest.importorskip("cutlass.operators")
    assert gpu.launches and not gpu.report.errors, gpu.report


@pytest.mark.parametrize("recipe", ["NVFP4", pytest.param("MXFP8", marks=pytest.mark.slow)])
def test_nvidias_block_scaled_gemm_is_right_unmodified(operators, recipe):
    block, scale_type = (16, torch.float8_e4m3fn) if recipe == "NVFP4" else (32, torch.float8_e8m0fnu)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cuda")
    codes = torch.randint(16, (2, 256, 256), dtype=torch.uint8, device="cuda")
    values = torch.cat([sizes, -sizes])[codes.long()]
    scales = 2.0 ** torch.randint(-2, 3, (2, 256, 256 // block), device="cuda")
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.float4_e2m1fn_x2)
    stored = pairs if recipe == "NVFP4" else values.to(torch.float8_e4m3fn)
    tiles = scales.reshape(2, 2, 4, 32, -1, 4).permute(0, 1, 4, 3, 2, 5).reshape(2, -1).to(scale_type)
    layout = operators.ScaleMode[f"Blockwise1x{block}"], operators.ScaleSwizzleMode.Swizzle32x4x4
    a, b = (
        operators.ScaledOperand(stored[0], tiles[0], *layout),
        operators.ScaledOperand(stored[1].T, tiles[1], *layout),
    )
    out = torch.empty(256, 256, device="cuda")
    arguments = operators.GemmArguments(a, b, out, accumulator_type=torch.float32)
    operators.get_operators(arguments, target_sm="100a")[0].run(arguments)
    left, right = values * scales.repeat_interleave(block, -1)
    assert torch.equal(out, left @ right.T)


@pytest.mark.slow
def test_nvidias_grouped_gemm_is_right_unmodified(operators):
    a, b = (torch.randint(-2, 3, shape, device="cuda").half() for shape in ((768, 128), (2, 256, 128)))
    ends, out = torch.tensor([256, 768], dtype=torch.int32, device="cuda"), a.new_empty(768, 256)
    arguments = operators.IndexPtrGroupedGemmArguments(
        A=a, B=b.mT, out=out, accumulator_type=torch.float32, offsets=ends, offsets_along="m"
    )
    operators.get_operators(arguments, target_sm="100a")[0].run(arguments)
    assert torch.equal(out, torch.cat([a[:256] @ b[0].T, a[256:] @ b[1].T]))


@pytest.mark.sm90
@pytest.mark.parametrize(("m", "n", "k"), [(392, 520, 328), (8, 256, 2048)])
def test_our_gemm_gives_the_same_on_the_card_as_here(m, n, k):
    a, b = operand(m, k, torch.bfloat16, False)[0], operand(k, n, torch.bfloat16, True)[0]
    on_card = cutekit.gemm(a.cuda(), b.cuda(), out_dtype=torch.float32).cpu()
    with sim.device(sm_count=torch.cuda.get_device_properties(0).multi_processor_count):
        simulated = cutekit.gemm(a, b, out_dtype=torch.float32)
    difference = (simulated - on_card).norm() / on_card.norm()
    print(f"relative difference {difference:.1e}")
    assert difference < 2e-6
