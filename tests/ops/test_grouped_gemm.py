import math

import pytest
import torch
from groups import check_grouped, ends_of, grouped_reference
from products import error, normal

import cutekit
from cutekit import gemm_sm90, gemm_sm100
from cutekit.runtime import Target

E4M3 = torch.float8_e4m3fn
SIZES = [3, 0, 150, 70, 0, 60]  # 17 of the 300 rows are left over.


def config_for(device, hopper, blackwell=(128, 128)):
    arch = cutekit.runtime.target_for(device).arch
    return hopper if arch == "sm_90a" else gemm_sm100.Config(blackwell, cluster=hopper.cluster)


def experts(device, groups=6, n=136, k=128, dtype=torch.bfloat16):
    return normal(groups, n, k, device=device, dtype=dtype).mT


def scales(*shape, device):
    return torch.rand(shape, device=device) + 0.5


SHORT = gemm_sm90.Config((64, 64), tile_k=128, warpgroups=1)
WIDE = gemm_sm90.Config((128, 256), cluster=(1, 2))


@pytest.mark.parametrize(
    "sizes", [SIZES, [0] * 6, [300, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1], [64, 128, 1, 63, 15, 17]], ids=str
)
def test_groups_of_any_size(device, sizes):
    config = config_for(device, WIDE)
    check_grouped(normal(300, 128, device=device), experts(device), ends_of(sizes, device), config=config)


@pytest.mark.only("sm90")
def test_more_groups_than_the_scheduler_reads_at_once(device):
    sizes = torch.zeros(200, dtype=torch.int32)
    sizes[[0, 31, 32, 100, 159, 160, 199]] = torch.tensor([1, 17, 2, 70, 5, 3, 2], dtype=torch.int32)
    offsets = ends_of(sizes.tolist(), device).repeat_interleave(2)[::2]
    check_grouped(normal(100, 64, device=device), experts(device, 200, 64, 64), offsets, config=SHORT)


@pytest.mark.only("sm90")
@pytest.mark.parametrize("offsets", [[-5, 40, 20, 10**9, 7, 90], [2**31 - 1] * 6, [-(2**31)] * 6], ids=str)
def test_bad_offsets_are_clamped(device, offsets):
    offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
    check_grouped(normal(100, 128, device=device), experts(device, n=64), offsets, config=SHORT)


@pytest.mark.only("sm90")
def test_a_nan_stays_in_its_group_and_unused_rows_become_zeros(device):
    a, b, offsets = normal(300, 128, device=device), experts(device), ends_of(SIZES, device)
    a[3:153], a[283:], b[[1, 2, 4]] = math.nan, math.nan, math.nan
    result = cutekit.grouped_gemm(a, b, offsets, config=WIDE)
    assert result[3:153].isnan().all() and not result[283:].any()
    others = [*range(3), *range(153, 283)]
    assert error(result[others], grouped_reference(a, b, offsets)[0][others]) < 3e-3


def test_tiles_handed_out_by_a_counter(device, monkeypatch):
    target = cutekit.runtime.target_for(device)
    monkeypatch.setattr(target, "occupancy", Target(device, target.arch, 4, "four SMs").occupancy)
    a, b, offsets = normal(500, 72, device=device), experts(device, k=72), ends_of([3, 0, 300, 70, 0, 127], device)
    config = config_for(device, WIDE)
    assert cutekit.ops.gemm.fused.preview(target, a, b, offsets, config=config)[0].launch.workspace_bytes
    check_grouped(a, b, offsets, config=config)


@pytest.mark.only("sm90")
def test_counts_of_fixed_buffers(device):
    a, b = normal(4, 140, 128, device=device), experts(device, 4)
    counts = torch.tensor([130, 0, 999, -3], dtype=torch.int32, device=device)
    a[0, 130:] = math.nan
    check_grouped(a, b, counts=counts, config=WIDE)
    expected = grouped_reference(a, b, counts=counts)[0]
    assert error(cutekit.grouped_gemm(a, b, counts=counts, config=WIDE), expected) < 3e-3


def test_groups_along_k(device):
    left, right = normal(300, 72, device=device), normal(300, 136, device=device)
    left[283:], right[283:] = math.nan, math.nan
    config = config_for(device, gemm_sm90.Config((128, 128), cluster=(2, 1), pingpong=True))
    result = check_grouped(left.T, right, ends_of(SIZES, device), config=config).view(6, 72, 136)
    assert not result[[1, 4]].any()
    check_grouped(left.T.contiguous(), right.T.contiguous().T, ends_of(SIZES, device), config=config)


@pytest.mark.only("sm90")
def test_block_scales_along_a_ragged_k(device):
    left, right = normal(72, 300, device=device, dtype=E4M3), normal(64, 300, device=device, dtype=E4M3).T
    both = {"scale_a": scales(72, 3, device=device), "scale_b": scales(3, 64, device=device)}
    check_grouped(left, right, ends_of(SIZES, device), **both, config=gemm_sm90.Config((64, 64), warpgroups=1))


@pytest.mark.only("sm90")
def test_the_whole_epilogue_with_either_major_and_odd_extents(device):
    a, b = normal(77, 300, device=device).T, normal(6, 77, 45, device=device)
    terms = {"bias": normal(6, 45, device=device), "c": normal(300, 45, device=device), "alpha": 0.5, "beta": 2.0}
    config = gemm_sm90.Config((128, 64), cluster=(2, 1), pingpong=True)
    check_grouped(a, b, ends_of(SIZES, device), **terms, activation="gelu", config=config)


def test_block_scales_of_groups_that_start_anywhere(device):
    """They come in one copy from the 16-byte boundary before each tile, except at the end of the tensor."""
    a, b = normal(300, 256, device=device, dtype=E4M3), experts(device, n=256, k=256, dtype=E4M3)
    both = {"scale_a": scales(2, 300, device=device).T, "scale_b": scales(6, 2, 2, device=device)}
    both["scale_a"][283:] = math.nan
    check_grouped(a, b, ends_of(SIZES, device), **both, config=config_for(device, WIDE))


def test_an_expert_layer_in_fp8_blocks(device):
    """Its rows are gathered with their scales, gated and weighted."""
    a, index = normal(90, 256, device=device, dtype=E4M3), torch.randint(90, (300,), device=device)
    index[[5, 200]] = torch.tensor([90, -1], device=device)
    index[7] = 2**32 + 1
    check_grouped(
        a,
        experts(device, n=256, k=256, dtype=E4M3),
        ends_of(SIZES, device),
        gather=index,
        row_weights=torch.rand(300, device=device),
        scale_a=scales(2, 90, device=device).T,
        scale_b=scales(6, 2, 2, device=device),
        alpha=0.1,
        activation="swiglu",
        config=config_for(device, gemm_sm90.Config((128, 256))),
    )


@pytest.mark.only("sm90")
def test_gathered_rows_with_a_scale_each_and_a_ragged_k(device):
    a = normal(90, 208, device=device, dtype=E4M3)[:, :200]
    index = torch.randint(90, (6, 70), device=device, dtype=torch.int32)
    counts = torch.tensor([70, 0, 1, 17, 65, 3], dtype=torch.int32, device=device)
    b, both = (
        experts(device, n=64, k=208, dtype=E4M3)[:, :200],
        (scales(90, 1, device=device), scales(6, 1, 64, device=device)),
    )
    config = gemm_sm90.Config((64, 64), warpgroups=1)
    check_grouped(a, b, counts=counts, gather=index, scale_a=both[0], scale_b=both[1], config=config)
    vectors = {"scale_a": both[0][:, 0], "scale_b": both[1][:, 0]}
    results = [
        cutekit.grouped_gemm(a, b, counts=counts, gather=index, **x, config=config)
        for x in (vectors, dict(zip(vectors, both, strict=True)))
    ]
    assert torch.equal(*results)


@pytest.mark.only("sm90")
def test_empty_products(device):
    offsets, b = ends_of([2, 1], device), experts(device, 2, 64, 64)
    assert cutekit.grouped_gemm(normal(0, 64, device=device), b, offsets).shape == (0, 64)
    assert not cutekit.grouped_gemm(normal(5, 64, device=device), b[:0], offsets[:0]).any()
    check_grouped(normal(5, 0, device=device), experts(device, 2, 64, 0), offsets, config=SHORT)
    config = gemm_sm90.Config((128, 128), cluster=(2, 1), pingpong=True)
    check_grouped(normal(0, 64, device=device).T, normal(0, 64, device=device), offsets, config=config)


@pytest.mark.only("sm90")
@pytest.mark.parametrize("form", ["offsets", "counts", "along K"])
def test_gradients(device, form):
    groups, width, sizes = 3, 64, torch.tensor([9, 0, 14], dtype=torch.int32, device=device)
    rows = (groups, 16) if form == "counts" else (26,)
    tensors = {"a": normal(10, width, device=device), "b": experts(device, groups, 2 * width, width)}
    tensors |= {"bias": normal(groups, 2 * width, device=device), "row_weights": torch.rand(rows, device=device)}
    fixed = {"gather": torch.randint(10, rows, device=device), "activation": "swiglu", "alpha": 0.125}
    if form == "along K":
        tensors, fixed = {"a": normal(26, width, device=device).T, "b": normal(26, width, device=device)}, {}
    fixed |= {"counts": sizes} if form == "counts" else {"offsets": sizes.cumsum(0, dtype=torch.int32)}
    ours = {name: x.requires_grad_() for name, x in tensors.items()}
    exact = {name: x.detach().double().requires_grad_() for name, x in tensors.items()}
    result, expected = cutekit.grouped_gemm(**ours, **fixed), grouped_reference(**exact, **fixed)[0]
    grad = torch.randn_like(result)
    found = torch.autograd.grad(result, list(ours.values()), grad)
    for x, y in zip(found, torch.autograd.grad(expected, list(exact.values()), grad.double()), strict=True):
        assert error(x, y) < 1e-2
    assert form == "along K" or found[1].stride() == tensors["b"].stride()


@pytest.mark.only("sm90")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": torch.tensor([1, 2])}, "torch.int64. Pass torch.int32"),
        ({"offsets": torch.tensor([1], dtype=torch.int32)}, "b has 2 groups and offsets has 1"),
        ({"offsets": [1, 2]}, "offsets is a list"),
        ({"offsets": None}, "either offsets"),
        ({"a": torch.ones(2, 8, 16).bfloat16()}, r"\(groups, capacity, K\) and \(groups, K, N\) with counts"),
        ({"a": torch.ones(8, 24).bfloat16()}, "K extents are 24 and 16"),
        ({"a": torch.ones(8, 16), "b": torch.ones(2, 16, 32)}, "take float16, bfloat16 or FP8"),
        ({"b": torch.ones(16, 32).bfloat16(), "activation": "swiglu"}, "groups lie along K"),
        ({"gather": torch.ones(8)}, "gather is torch.float32"),
        ({"gather": torch.ones(5).int(), "scale_a": torch.ones(5, 1)}, "give it a's 8 rows"),
        ({"row_weights": torch.ones(7)}, r"one for each row: \(8,\)"),
        ({"bias": torch.ones(8, 32)}, "first dimension of the 2 groups"),
        ({"out": torch.ones(8, 16).bfloat16()}, r"pass \(8, 32\)"),
        ({"config": gemm_sm90.Config((128, 128), splits=2)}, "Leave swap and splits unset"),
        ({"config": "autotune"}, "pass None or a cutekit.gemm_sm90.Config"),
    ],
)
def test_bad_arguments_are_refused(device, change, message):
    arguments = {"a": normal(8, 16, device=device), "b": experts(device, 2, 32, 16), "offsets": ends_of([3, 5], device)}
    arguments |= {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in change.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        cutekit.grouped_gemm(**arguments)


@pytest.mark.only("sm90")
def test_one_menu_serves_every_number_of_rows(device):
    from cutekit.ops.gemm.fused import _menu, preview
    from cutekit.ops.gemm.heuristics import kernel_for

    target, b = cutekit.runtime.target_for(device), torch.empty(64, 1536, 2048, dtype=torch.bfloat16, device="meta").mT

    def arguments(rows):
        routing = {"gather": b.new_empty(rows, dtype=torch.int64), "row_weights": b.new_empty(rows)}
        return {
            "a": b.new_empty(max(1, rows // 8), 2048),
            "b": b,
            "offsets": b.new_empty(64, dtype=torch.int32),
            **routing,
        }

    problem = preview(target, **arguments(512), activation="swiglu")[0].problem
    listed = [kernel_for(problem, config) for config in _menu.menu(problem, target)]
    used = {preview(target, **arguments(8**n), activation="swiglu")[0].launch.kernel for n in range(7)}
    assert len(used) > 1 and used <= set(listed) and len(listed) <= 6
