"""MXFP8, MXFP4 and NVFP4 in `gemm` and `grouped_gemm`, against float64 products of the decoded operands."""

import block_formats as formats
import pytest
import torch
from blackwell import PAIR, assert_fits, name, one_cluster
from block_formats import BLOCKS, E4M3, E5M2, E8M0, FP4, bits, operand, to_blocked
from groups import ends_of, gated_reference, grouped_reference, guarded, ranges
from products import error, normal

import cutekit
from cutekit import layouts
from cutekit.gemm_sm100 import Config
from cutekit.ops.gemm.fused import preview
from cutekit.views import atoms

pytestmark = pytest.mark.only("sm100")
slow = pytest.mark.slow
WIDE_PAIR, SQUARE = Config((128, 256), **PAIR), Config((128, 128))
SIZES = [3, 0, 290, 70, 0, 128]  # 9 of 500 rows are left over.


def assert_right(call, expected, inside=..., dtype=torch.float32):
    """`call` writes into NaN between guard bands. Its rows `inside` must be right, and nothing else may change."""
    out, memory = guarded(expected.shape, dtype, expected.device)
    call(out)
    result = out[inside].clone()
    worst = ((result - expected[inside]).norm(dim=-1) / expected[inside].norm(dim=-1).clamp(min=1e-9)).max()
    assert worst < (1e-4 if dtype == torch.float32 else 8e-3)
    out[inside] = torch.nan
    assert memory.isnan().all(), "wrote outside the output"
    return result


def check_dense(recipe, m, n, k, device, config=None, blocked=True, dtype=torch.float32):
    torch.manual_seed(m)
    (a, of_a, left), (w, of_w, right) = (
        operand(recipe, m, k, device=device),
        operand(recipe, n, k, device=device, dtype=E5M2),
    )
    scales = (
        {"scale_a": to_blocked(of_a), "scale_b": to_blocked(of_w)} if blocked else {"scale_a": of_a, "scale_b": of_w.T}
    )
    assert bool(cutekit.explain_gemm(a, w.T, **scales, config=config).repacked) == (not blocked or a.shape[1] % 16 != 0)
    return assert_right(lambda out: cutekit.gemm(a, w.T, **scales, out=out, config=config), left @ right.T, dtype=dtype)


QUICK = [("nvfp4", WIDE_PAIR), ("mxfp8", Config((128, 192))), ("mxfp4", Config((128, 64), swap=True))]
OTHERS = [
    *(Config((128, columns), **PAIR) for columns in (192, 128, 64)),
    *(SQUARE, Config((128, 64), cluster=(1, 2)), Config((128, 256)), Config((128, 256), epilogue_warps=8)),
    *(Config((128, 192), cluster=(2, 2), stages=2), Config((128, 256), cluster=(4, 2), pair=True)),
]
EVERY = [(recipe, config) for recipe in BLOCKS for config in (*(config for _, config in QUICK), *OTHERS)]


@pytest.mark.parametrize(
    ("recipe", "config"),
    [pytest.param(*case, marks=[] if case in QUICK else slow, id=f"{case[0]}-{name(case[1])}") for case in EVERY],
)
@pytest.mark.sample(2)
def test_ragged_edges_odd_tile_counts_and_wrapped_rings(device, recipe, config):
    """K ends inside an atom of scales. The tiles run along N, so some of 64 or 192 columns begin inside an atom too."""
    rows, columns = (extent * ctas for extent, ctas in zip(config.tile, config.cluster, strict=True))
    m, n, k = rows - 11, 2 * columns + 24, 288 if recipe == "mxfp8" else 544
    results = []
    for seed in range(3):
        with one_cluster(device, config, seed):
            results.append(check_dense(recipe, *((n, m) if config.swap else (m, n)), k, device, config))
            assert_fits(device, config)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_quantized_operands_with_second_level_scales(device):
    x, w = normal(20, 80, device=device), normal(136, 80, device=device) / 100
    (a, *of_a), (b, of_b, tensor_b) = formats.quantize(x, "nvfp4"), formats.quantize(w, "nvfp4")
    scales = {"scale_a": of_a, "scale_b": (of_b.T, tensor_b)}
    expected = formats.dequantize(a, *of_a) @ formats.dequantize(b, of_b, tensor_b).T
    result = cutekit.gemm(a, b.T, **scales)
    assert (
        result.dtype == torch.bfloat16
        and error(result, expected) < 3e-3
        and error(result, x.double() @ w.double().T) < 0.16
    )


@pytest.mark.parametrize("recipe", ["nvfp4", pytest.param("mxfp8", marks=slow)])
def test_blocked_scales_in_torchaos_shapes_cost_no_copy(device, recipe):
    """With NVFP4 the weight's are square, so that only the rule says which way round they are."""
    a, of_a, left = operand(recipe, 20, 256, device=device)
    w, of_w, right = operand(recipe, 136, 256, device=device, dtype=E5M2)
    scales = {"scale_a": to_blocked(of_a).view(32, -1), "scale_b": to_blocked(of_w).view(64, -1).T}
    assert not cutekit.explain_gemm(a, w.T, **scales).repacked
    assert_right(lambda out: cutekit.gemm(a, w.T, **scales, out=out, config=WIDE_PAIR), left @ right.T)


@slow
@pytest.mark.parametrize("recipe", BLOCKS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 64), (7, 300, 4128), (300, 9, 96), (400, 391, 160)])
def test_the_models_choice_on_plain_scales(device, recipe, m, n, k):
    check_dense(recipe, m, n, k, device, blocked=False, dtype=torch.bfloat16)


@slow
@pytest.mark.parametrize(
    "config", [Config((128, 256), **PAIR, splits=3), Config((128, 128), splits=3, reduce_in="cluster")], ids=name
)
def test_split_k(device, config):
    check_dense("nvfp4", 70, 264, 1808, device, config)


@slow
@pytest.mark.parametrize("blocked", [False, True])
def test_batches_strides_and_the_whole_epilogue(device, blocked):
    (a, of_a, left), (w, of_w, right) = (
        operand("mxfp4", 2, 3, 2, 5, 64, device=device),
        operand("mxfp4", 3, 1, 40, 64, device=device),
    )
    a, of_a, left = (x.transpose(0, 2) for x in (a, of_a, left))
    b, by_row, bias = bits(w).mT.contiguous().view(FP4), torch.rand(5, 1, device=device), normal(40, device=device)
    of_a, of_b = (to_blocked(of_a), to_blocked(of_w)) if blocked else (of_a, of_w.mT.contiguous())
    if blocked:  # TMA cannot load these as they lie.
        of_b = torch.cat([bits(of_b)[..., :1], bits(of_b)], -1)[..., 1:].view(E8M0)
    keywords = {"scale_a": (of_a, by_row), "scale_b": (of_b, 0.5), "bias": bias, "activation": "relu"}
    assert_right(lambda out: cutekit.gemm(a, b, **keywords, out=out), (left @ right.mT * by_row / 2 + bias).relu())
    shared = {"scale_a": of_a, "scale_b": of_b[0, 0]}
    assert_right(lambda out: cutekit.gemm(a, b[0, 0], **shared, out=out), left @ right[0, 0].T)


@slow
def test_empty_products_and_nan_scales(device):
    (a, of_a, _), (w, of_w, _) = operand("mxfp4", 9, 64, device=device), operand("mxfp4", 16, 64, device=device)
    assert cutekit.gemm(a[:0], w.T, scale_a=of_a[:0], scale_b=of_w.T).shape == (0, 16)
    assert not cutekit.gemm(a[:, :0], w.T[:0], scale_a=of_a[:, :0], scale_b=of_w.T[:0]).any()
    bits(of_a)[3, 1] = 255
    assert cutekit.gemm(a, w.T, scale_a=of_a, scale_b=of_w.T).isnan().sum(1).tolist() == [0, 0, 0, 16, 0, 0, 0, 0, 0]


@slow
@pytest.mark.parametrize("config", [WIDE_PAIR, Config((128, 256))], ids=name)
@pytest.mark.parametrize("form", ["plain", "blocked", "pair"])
def test_gates(device, config, form):
    n = 256 if form == "blocked" else 200
    (a, of_a, left), (w, of_w, right) = (
        operand("nvfp4", 300, 288, device=device),
        operand("nvfp4", 2 * n, 288, device=device),
    )
    b, of_b = w.T, to_blocked(of_w) if form == "blocked" else of_w.T
    if form == "pair":
        factors = torch.tensor([0.5, 3], device=device)
        b, of_b = (w[:n].T, w[n:].T), tuple(zip(map(to_blocked, of_w.chunk(2)), factors, strict=True))
        right = right * factors.repeat_interleave(n)[:, None]
    keywords = {"scale_a": of_a, "scale_b": of_b, "activation": "swiglu", "config": config}
    with one_cluster(device, config):
        assert_right(
            lambda out: cutekit.gemm(a, b, **keywords, out=out), gated_reference(left, right.T, activation="swiglu")
        )
        assert_fits(device, config)


def blocked_by_group(scale, offsets):
    """As torch._scaled_grouped_mm takes the scales of rows."""
    parts = [bits(to_blocked(scale[rows])) for rows in ranges(offsets, len(scale))]
    return torch.cat(parts).view(-1, -(-scale.shape[1] // 4) * 4).view(scale.dtype)


@pytest.mark.parametrize(
    ("recipe", "config", "layout"),
    [
        ("mxfp8", WIDE_PAIR, "plain"),
        pytest.param("nvfp4", SQUARE, "by group", marks=slow),
        pytest.param("mxfp4", Config((128, 192), cluster=(2, 2)), "whole", marks=slow),
        pytest.param("nvfp4", None, "plain", marks=slow),
    ],
    ids=lambda x: name(x) if isinstance(x, Config) else x,
)
def test_groups_that_start_anywhere(device, recipe, config, layout):
    (a, of_a, left), (w, of_w, right) = (
        operand(recipe, 500, 160, device=device),
        operand(recipe, 6, 264, 160, device=device),
    )
    offsets, factors = ends_of(SIZES, device), torch.rand(6, device=device)
    bits(of_a)[491:] = bits(of_w)[1] = 255 if recipe != "nvfp4" else 127  # NaN
    of_a = {"plain": of_a, "whole": to_blocked(of_a), "by group": blocked_by_group(of_a, offsets)}[layout]
    keywords = {"scale_a": of_a, "scale_b": (to_blocked(of_w), factors), "config": config}
    expected = grouped_reference(left, right.mT * factors[:, None, None], offsets)
    chosen, replaced = preview(cutekit.runtime.target_for(device), a, w.mT, offsets, **keywords)
    assert replaced == (() if layout == "by group" else ("scale_a",))
    keywords["config"] = chosen.config  # A smaller GPU might choose another.
    for seed in range(3):
        with one_cluster(device, chosen.config, seed):
            assert_right(lambda out: cutekit.grouped_gemm(a, w.mT, offsets, **keywords, out=out), *expected)
            assert_fits(device, chosen.config)


@slow
def test_more_groups_than_the_scheduler_reads_at_once(device):
    sizes = torch.zeros(70, dtype=torch.int32)
    sizes[[0, 31, 32, 40, 69]] = torch.tensor([1, 130, 2, 70, 5], dtype=torch.int32)
    (a, of_a, left), (w, of_w, right) = (
        operand("mxfp8", 208, 64, device=device),
        operand("mxfp8", 70, 16, 64, device=device),
    )
    offsets = ends_of(sizes.tolist(), device)
    result = cutekit.grouped_gemm(
        a, w.mT, offsets, scale_a=of_a, scale_b=of_w.mT, config=WIDE_PAIR, out_dtype=torch.float32
    )
    assert error(result, grouped_reference(left, right.mT, offsets)[0]) < 1e-5


@slow
@pytest.mark.parametrize("blocked", [False, True])
@pytest.mark.parametrize("form", ["offsets", "counts", "counts without gather"])
def test_an_expert_layer(device, form, blocked):
    """Its rows are gathered with their scales, gated and weighted."""
    rows = (500,) if form == "offsets" else (6, 140)
    source = rows if form == "counts without gather" else (200,)
    (a, of_a, left), (w, of_w, right) = (
        operand("mxfp4", *source, 96, device=device),
        operand("mxfp4", 6, 256, 96, device=device),
    )
    routing = (
        {"offsets": ends_of(SIZES, device)}
        if form == "offsets"
        else {"counts": torch.tensor(SIZES, device=device).int()}
    )
    routing |= {"row_weights": torch.rand(rows, device=device), "activation": "geglu"}
    if source != rows:
        routing["gather"] = torch.randint(-2, 202, rows, device=device)
    of_a, of_b = (to_blocked(of_a), to_blocked(of_w)) if blocked else (of_a, of_w.mT)
    expected = grouped_reference(left, right.mT, **routing)
    assert_right(lambda out: cutekit.grouped_gemm(a, w.mT, scale_a=of_a, scale_b=of_b, **routing, out=out), *expected)


@pytest.mark.only("sm90")
@pytest.mark.parametrize("columns", [5, pytest.param(40, marks=slow)])
def test_to_blocked(device, columns):
    scale = torch.randint(256, (2, 3, 130, columns), device=device, dtype=torch.uint8).view(E8M0)
    for given in (scale, scale[0].mT, scale[:, 0, :0]):
        assert torch.equal(bits(cutekit.to_blocked(given)), bits(to_blocked(given)))
    places = layouts.to_numpy(atoms.blocked_scales(130, columns))[:130, :columns]
    assert torch.equal(bits(cutekit.to_blocked(scale)).cpu()[..., places], bits(scale).cpu())


@pytest.mark.only("sm90")
@pytest.mark.parametrize("recipe", BLOCKS)
def test_hopper_refuses_with_the_recipe_to_use(device, recipe):
    (a, of_a, _), (w, of_w, _) = operand(recipe, 8, 64, device=device), operand(recipe, 2, 16, 64, device=device)
    with pytest.raises(NotImplementedError, match=r'need Blackwell.*quantize\(x, "1x128"\)'):
        cutekit.gemm(a, w.mT, scale_a=of_a, scale_b=of_w.mT)
    with pytest.raises(NotImplementedError, match="need Blackwell"):
        cutekit.grouped_gemm(a, w.mT, ends_of([3, 5], device), scale_a=to_blocked(of_a), scale_b=to_blocked(of_w))


def test_bad_arguments_are_refused(device):
    (a, of_a, _), (w, of_w, _) = operand("mxfp4", 8, 128, device=device), operand("mxfp4", 144, 128, device=device)
    fp8 = torch.zeros(144, 128, device=device).to(E4M3)
    for change, message in [
        ({"scale_a": None, "scale_b": None}, "block scales are None and None. MXFP8 takes"),
        ({"scale_b": bits(of_w).T}, r"view\(\) a checkpoint's uint8"),
        ({"scale_b": bits(of_w).view(E4M3).T}, "float8_e8m0fnu and torch.float8_e4m3fn"),
        ({"a": fp8[:8]}, "a and b are torch.float8_e4m3fn and torch.float4"),
        ({"a": a[:, :24], "b": w.T[:24]}, "K is 48"),
        ({"scale_b": of_w}, r"pass \(4, 144\), or \(1024,\) in the blocked layout. If these are plain, pass their .mT"),
        ({"scale_a": to_blocked(of_a).view(128, 4)}, r"pass their flatten\(\)"),
        ({"a": fp8[:8], "b": fp8.T, "scale_b": of_w}, r"MXFP8 takes \(8, 4\) and \(4, 144\)"),
        ({"scale_b": to_blocked(of_w), "activation": "swiglu"}, "begins at column 72"),
        ({"config": Config((64, 64))}, "use 128 rows by 64, 128, 192 or 256"),
        ({"config": SQUARE, "activation": "swiglu"}, "with a gate by 256"),
        ({"offsets": ends_of([32, 32], device)}, "cannot lie along K"),
    ]:
        arguments = {"a": a, "b": w.T, "scale_a": of_a, "scale_b": of_w.T} | change
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
            (cutekit.grouped_gemm if "offsets" in change else cutekit.gemm)(**arguments)
