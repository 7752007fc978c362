"""The kernels that the cost models choose among."""

import pytest
import torch
from products import check, operands

import cutekit
from cutekit._kernels.gemm.operands import Operands
from cutekit.ops.gemm._checks import Options
from cutekit.ops.gemm._choice import describe
from cutekit.ops.gemm._launch import tma_launch
from cutekit.ops.gemm.heuristics import _sm90, candidates, kernel_for
from cutekit.runtime import Target, compile_kernel, use_target

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
TARGETS = [Target(torch.device("meta"), "sm_90a", 132, "H100"), Target(torch.device("meta"), "sm_100a", 148, "B200")]
H100 = TARGETS[0].occupancy


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def problem(m, n, k, dtype=BF16, block_scaled=False, out=None, c=None, bias=None):
    blocks = -(-k // 128), -(-n // 128)
    scales = (
        (empty(m, blocks[0], dtype=torch.float32), empty(*blocks, dtype=torch.float32)) if block_scaled else (None,) * 2
    )
    tensors = Operands(empty(m, k, dtype=dtype), empty(n, k, dtype=dtype).T, out, *scales, c, bias)
    return describe(tensors, Options())[0]


def kernel(problem, config):
    return kernel_for(problem.transposed() if config.swap else problem, config)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.arch)
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (768, 3072), (50257, 768), (24, 1024)])
def test_a_sweep_of_m_needs_at_most_a_dozen_kernels(target, n, k):
    problems = [problem(m, n, k) for m in [*range(1, 140, 3), *range(140, 8193, 61)]]
    assert len({kernel(p, candidates(p, target)[0].config) for p in problems}) <= 12


@pytest.mark.parametrize("sm_count", [1, 4, 114, 132])
@pytest.mark.parametrize(
    "shape", [(1, 1, 16), (40, 300, 65536), (300, 40, 4096), (700, 900, 8192), (5000, 9000, 1024)], ids=str
)
def test_every_candidate_can_launch_within_the_stated_workspace(shape, sm_count):
    (m, n, _), card = shape, Target(torch.device("meta"), "sm_90a", sm_count, "any").occupancy
    for p in (problem(*shape), problem(*shape, out=empty(n, m).T), problem(*shape, E4M3, block_scaled=True)):
        for config, microseconds, _ in _sm90.candidates(p, card):
            workspace = tma_launch(p, config, card).workspace_bytes
            assert microseconds > 0 and workspace <= max(sm_count, 2) * 192 * 192 * 4


@pytest.mark.parametrize(
    ("size", "config"),
    [
        pytest.param(size, config, marks=[pytest.mark.slow] * (config.tile[0] * config.tile[1] < 128 * 256))
        for size, menu in _sm90.MENUS.items()
        for config in menu
    ],
    ids=str,
)
@pytest.mark.sample(2)
def test_no_hopper_kernel_spills(size, config):
    takes_block_scales = _sm90._is_narrow(config) or not config.swap
    p = problem(512, 512, 512) if size == 2 else problem(512, 512, 512, E4M3, block_scaled=takes_block_scales)
    assert compile_kernel(kernel(p, config), "sm_90a").stack_bytes == 0


@pytest.mark.parametrize("adds", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_weight_gradient_multiplies_its_scales_in_an_mma_and_does_not_spill(adds):
    a, scale, total = (
        empty(4096, 8192, dtype=E4M3),
        empty(64, 4096, dtype=torch.float32),
        empty(4096, 4096, dtype=torch.float32),
    )
    p = describe(Operands(a, a.T, total if adds else None, scale.T, scale, total if adds else None), Options())[0]
    compiled = compile_kernel(kernel(p, candidates(p, TARGETS[0])[0].config), "sm_90a")
    assert ".tf32" in compiled.ptx and compiled.stack_bytes == 0


@pytest.mark.parametrize("config", _sm90.MENUS[2], ids=str)
def test_every_hopper_kernel_can_load_operands_that_are_contiguous_along_m_and_n(config):
    loads = kernel(describe(Operands(empty(512, 512).T, empty(512, 512)), Options())[0], config).loads
    assert [load.plan.bytes_per_tile for load in loads] == [2 * x * (config.tile_k or 64) for x in config.tile]


@pytest.mark.sm90
@pytest.mark.parametrize("config", _sm90.MENUS[2], ids=str)
def test_every_hopper_kernel_is_right_on_the_card(config):
    check(*operands(3000, 2904, 424, "cuda", majors="mn"), config=config)


@pytest.mark.sm90
@pytest.mark.parametrize("config", _sm90.MENUS[1], ids=str)
def test_every_hopper_fp8_kernel_is_right_on_the_card(config):
    scale_a, scale_b = (torch.rand(shape, device="cuda") + 0.5 for shape in ((3001, 1), (1, 2904)))
    check(*operands(3001, 2904, 424, "cuda", E4M3), scale_a=scale_a, scale_b=scale_b, config=config)


@pytest.mark.parametrize(
    "given",
    [{"c": empty(512, 512)}, {"bias": empty(512)}, {"out": empty(512, 513)[:, :512]}],
    ids=lambda x: next(iter(x)),
)
def test_the_largest_tile_offered_for_an_epilogue_does_not_spill(given):
    p = problem(512, 512, 512, **given)
    offered = [kernel(p, candidate.config) for candidate in _sm90.candidates(p, H100, whole_menu=True)]
    assert compile_kernel(max(offered, key=lambda k: k.accumulator_registers), "sm_90a").stack_bytes == 0


@pytest.mark.parametrize(
    ("shape", "cluster", "ctas"),
    [
        ((40, 48 * 72), (1, 1), 132),
        ((40, 48 * 66), (1, 1), 66),
        ((192, 48 * 99), (3, 1), 117),
        ((64, 16384), (1, 4), 120),
    ],
    ids=str,
)
def test_a_grid_is_padded_or_cut_to_what_the_gpcs_hold(shape, cluster, ctas):
    p, config = problem(*shape, 4096), _sm90.Config((64, 48), warpgroups=1, cluster=cluster)
    assert tma_launch(p, config, H100).params.ctas == ctas


def test_wide_tiles_are_swapped_only_if_tma_can_store_them_and_no_block_scales_apply():
    def stores(p):
        offered = [candidate.config for candidate in _sm90.candidates(p, H100, whole_menu=True)]
        return {kernel(p, config).spec.epilogue.store for config in offered if config.tile[1] > 64}

    shape = 328, 5888, 1024
    assert stores(problem(*shape)) == stores(problem(*shape, out=empty(5888, 328).T)) == {"tma", "columns"}
    assert stores(problem(*shape, out=empty(328, 5888, dtype=torch.float32))) == {"tma"}
    assert stores(problem(*shape, E4M3, block_scaled=True)) == {"tma"}
    assert stores(problem(328, 5889, 1024)) == {"rows"}


def test_the_choice_follows_the_regime():
    with use_target(TARGETS[0]):
        large, decode, deep = (
            cutekit.explain_gemm(empty(m, k), empty(n, k).T)
            for m, n, k in [(4096, 4096, 4096), (8, 4096, 4096), (256, 256, 65536)]
        )
    assert large.config.cluster != (1, 1) and large.workspace_bytes == 0
    assert decode.config.swap and decode.workspace_bytes == 0
    assert deep.config.splits > 8 and deep.workspace_bytes > 0
