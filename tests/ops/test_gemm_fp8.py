import pytest
import torch
from products import check, error, normal, operands, reference

import cutekit

pytestmark = pytest.mark.slow_on("sm100")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def scales(*shape, device):
    """Spread widely, so that taking a neighbour's scale shows."""
    return torch.exp2(torch.rand(shape, device=device) * 6 - 3)


def block_scales(m, n, k, device):
    k_blocks, n_blocks = -(-k // 128), -(-n // 128)
    return {"scale_a": scales(m, k_blocks, device=device), "scale_b": scales(k_blocks, n_blocks, device=device)}


@pytest.mark.parametrize("types", [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)], ids=str)
@pytest.mark.sample(3)
def test_scales_per_tensor(device, types):
    a, b = operands(200, 264, 400, device, types[0], b_dtype=types[1])
    check(a, b, scale_a=scales(device=device), scale_b=0.5)


@pytest.mark.parametrize("shape", [(200, 264, 400), (9, 264, 2064)], ids=str)
def test_scales_per_row_in_any_strides_with_an_epilogue(device, shape):
    m, n, _ = shape
    scale_a, scale_b = scales(m, 3, device=device)[:, 1:2], scales(2 * n, 1, device=device)[::2].T
    a, b = operands(*shape, device, E4M3)
    check(
        a,
        b,
        scale_a=scale_a,
        scale_b=scale_b,
        bias=normal(n, device=device),
        activation="relu",
        out_dtype=torch.float32,
    )


@pytest.mark.parametrize(
    "shape",
    [(200, 264, 128), (200, 264, 256), (200, 128, 384), (200, 264, 640), (512, 136, 1368), (9, 264, 2000)],
    ids=str,
)
def test_scales_per_block(device, shape):
    check(*operands(*shape, device, E4M3), **block_scales(*shape, device))


def test_block_scales_in_any_strides(device):
    a, b = operands(200, 264, 400, device, E4M3)
    given = block_scales(200, 264, 400, device)
    transposed = {name: scale.T.contiguous().T for name, scale in given.items()}
    stepped = {name: scale.repeat_interleave(3, 1)[:, 1::3] for name, scale in given.items()}
    assert torch.equal(check(a, b, **transposed), check(a, b, **stepped))
    check(a, b, scale_a=given["scale_a"][:1].expand(200, 4), scale_b=given["scale_b"])


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(("pitch", "offset"), [(204, 0), (204, 1), (203, 0)])
@pytest.mark.sample(3)
def test_scales_that_are_contiguous_along_m_arrive_the_same_in_bulk(device, pitch, offset, splits):
    """Only the first tile, and only with the first layout, has a whole aligned run of them."""
    a, b = operands(200, 264, 640, device, E4M3)
    given = block_scales(200, 264, 640, device)
    config = type(cutekit.explain_gemm(a, b).config)((128, 128), splits=splits)
    along_m = torch.full((5, pitch), torch.nan, device=device).T[offset : offset + 200].copy_(given["scale_a"])
    in_bulk = check(a, b, scale_a=along_m, scale_b=given["scale_b"], config=config)
    assert torch.equal(in_bulk, check(a, b, **given, config=config))


@pytest.mark.slow_on("sm90", "sm100")
def test_a_thousand_and_one_blocks(device):
    shape = (3, 136, 1001 * 128) if device.type == "cpu" else (300, 392, 1001 * 128)
    check(*operands(*shape, device, E4M3), **block_scales(*shape, device))


def test_many_row_scales(device):
    a, b = operands(8352, 16, 32, device, E4M3)
    check(a, b, scale_a=scales(8352, 1, device=device), scale_b=scales(1, 16, device=device))


def test_batches_have_their_own_block_scales(device):
    a, b = normal(2, 136, 256, device=device, dtype=E4M3), normal(2, 264, 256, device=device, dtype=E4M3).mT
    scale_a, scale_b = scales(2, 136, 2, device=device), scales(2, 2, 3, device=device)
    check(a, b, scale_a=scale_a, scale_b=scale_b)
    check(a, b[0], scale_a=scale_a, scale_b=scale_b[0])
    check(a, b[0], scale_a=scale_a, scale_b=scale_b)


@pytest.mark.parametrize("majors", ["kn", "mk"])
def test_operands_in_any_major(device, majors):
    check(*operands(200, 264, 400, device, E4M3, majors), **block_scales(200, 264, 400, device))


def test_fast_accumulation_in_float16(device):
    check(*operands(200, 264, 256, device, E4M3), fast_accum=True, out_dtype=torch.float16)


@pytest.mark.sm90
def test_long_positive_sums_are_accurate_unless_opted_out():
    a, w = (torch.rand(2048, 16384, device="cuda").to(E4M3) for _ in range(2))
    expected = reference(a, w.T)
    assert error(cutekit.gemm(a, w.T, out_dtype=torch.float32), expected) < 1e-3
    assert error(cutekit.gemm(a, w.T, out_dtype=torch.float32, fast_accum=True), expected) > 1e-2


@pytest.mark.parametrize("columns", [192, 208])
@pytest.mark.sample(2)
def test_tiles_that_straddle_blocks_of_scales(device, columns):
    a, b = operands(136, 648, 256, device, E4M3)
    kind = type(cutekit.explain_gemm(a, b).config)
    columns = 96 if columns == 208 and kind is cutekit.gemm_sm100.Config else columns
    check(a, b, **block_scales(136, 648, 256, device), config=kind((128, columns)))


@pytest.mark.sm90
@pytest.mark.parametrize("tile", [(256, 128), (128, 192), (128, 64)], ids=str)
@pytest.mark.parametrize("per_block", [False, True])
def test_an_element_has_the_same_bits_anywhere_in_a_tile(per_block, tile):
    """Tiles that overlap at an edge both write it."""
    a, b = operands(1024, 768, 640, "cuda", E4M3)
    scale_a, scale_b = block_scales(1024, 768, 640, "cuda").values()
    if not per_block:
        scale_a, scale_b = scale_a[:, :1], scales(1, 768, device="cuda")
    bias, config = normal(768, device="cuda"), cutekit.gemm_sm90.Config(tile)

    def product(row, column):
        given = {"scale_a": scale_a[row:], "scale_b": scale_b[:, column:], "bias": bias[column:], "config": config}
        return cutekit.gemm(a[row:], b[:, column:], alpha=0.3, activation="gelu", out_dtype=torch.float32, **given)

    for shift in (16, 80, 144):
        column = 0 if per_block else shift
        assert torch.equal(product(shift, column), product(0, 0)[shift:, column:])


def test_a_scale_for_each_row_of_both_operands_adds_into_float32(device):
    """This is the weight gradient of FP8 training."""
    a, b = operands(136, 200, 400, device, E4M3)
    both = {"scale_a": scales(4, 136, device=device).T, "scale_b": scales(4, 200, device=device)}
    total = torch.randn(136, 200, device=device)
    expected = reference(a, b, c=total, **both)
    assert error(cutekit.gemm(a, b, c=total, out=total, **both), expected) < 1e-3


@pytest.mark.only("sm90")
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("tile", [(128, 128), (128, 80), (256, 64), (128, 160), (64, 128)], ids=str)
@pytest.mark.sample(10)
def test_a_product_of_two_scales_keeps_20_bits(device, tile, splits):
    """The sums are small integers, so any error is the scales'. Both lie in any strides, beside NaNs."""
    m, n, blocks = 264, 168, 11
    a, b = (torch.randint(2, (rows, 128 * blocks), device=device).to(E4M3) for rows in (m, n))
    of_a, of_b = (torch.full((rows + 200, 2 * blocks), torch.nan, device=device) for rows in (m, n))
    both = {"scale_a": of_a[1 : m + 1, :blocks], "scale_b": of_b.T.contiguous()[::2, 1 : n + 1]}
    for scale, size in zip(both.values(), (1e-30, -1e25), strict=True):
        scale.copy_(size * scales(*scale.shape, device=device))
    config = cutekit.gemm_sm90.Config(tile, splits=splits, warpgroups=1 + (tile[0] > 64))
    out, expected = cutekit.gemm(a, b.T, out_dtype=torch.float32, config=config, **both), reference(a, b.T, **both)
    assert (out / expected - 1).abs().max() < 2**-20


@pytest.mark.slow
@pytest.mark.only("sm90")
@pytest.mark.parametrize(
    "options",
    [{"pingpong": True}, {"cluster": (2, 2)}, {"swap": True}, {"stages": 2}, {"splits": 3, "reduce_in": "cluster"}],
    ids=str,
)
def test_products_of_scales_under_any_config(device, options):
    a, b = normal(2, 264, 1200, device=device, dtype=E4M3), normal(2, 136, 1200, device=device, dtype=E4M3).mT
    both = {"scale_a": scales(2, 264, 10, device=device), "scale_b": scales(2, 10, 136, device=device)}
    check(a, b, **both, bias=normal(136, device=device), config=cutekit.gemm_sm90.Config((128, 64), **options))


@pytest.mark.only("sm90")
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.sample(2)
def test_a_scale_that_is_not_finite_spoils_only_its_own_row_or_column(device, bad):
    a, b = operands(136, 136, 256, device, E4M3)
    scale_a, scale_b = scales(136, 2, device=device), scales(2, 136, device=device)
    scale_a[5, 1], scale_b[0, 70], scale_a[9], config = bad, bad, 0, cutekit.gemm_sm90.Config((128, 128))
    out = cutekit.gemm(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=torch.float32, config=config)
    index = torch.arange(136, device=device)
    assert torch.equal(out.isfinite(), (index[:, None] != 5) & (index != 70)) and not out[9, :70].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e8m0fnu], ids=str)
@pytest.mark.sample(2)
def test_scales_as_checkpoints_hold_them(device, dtype):
    a, b = operands(200, 264, 400, device, E4M3)
    narrow = {name: x.to(dtype) for name, x in block_scales(200, 264, 400, device).items()}
    wide = {name: x.float() for name, x in narrow.items()}
    assert torch.equal(cutekit.gemm(a, b, **narrow), check(a, b, **wide))
    row = scales(200, 1, device=device).to(dtype)
    assert error(cutekit.gemm(a, b, scale_a=row), reference(a, b, scale_a=row.float())) < 3e-3
