import contextlib
import dataclasses
import re

import pytest
import torch
from blackwell import PAIR, assert_fits, compiled, name, one_cluster
from products import check, normal, operands

import cutekit
from cutekit import sim
from cutekit.gemm_sm100 import Config
from cutekit.ops.gemm.heuristics._sm100 import MENU
from cutekit.runtime import target_for

pytestmark = pytest.mark.only("sm100")

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FIVE_SMALL_STAGES = Config((64, 64), stages=5, epilogue_warps=8)


def three_ragged_tiles(config):
    """M and N. The last tile is so short that the last CTAs of its cluster are wholly outside."""
    rows, columns = (extent * ctas for extent, ctas in zip(config.tile, config.cluster, strict=True))
    return (columns - 3, 2 * rows + 24) if config.swap else (2 * rows + 21, columns - 8)


def block_scales(m, n, k, device):
    shapes = {"scale_a": (m, -(-k // 128)), "scale_b": (-(-k // 128), -(-n // 128))}
    return {key: torch.exp2(torch.rand(shape, device=device) * 6 - 3) for key, shape in shapes.items()}


@pytest.mark.parametrize(
    "config",
    [
        *MENU,
        FIVE_SMALL_STAGES,
        Config((128, 48), cluster=(2, 2), stages=2),
        Config((128, 32), cluster=(4, 2), pair=True, stages=3),
        Config((64, 32), clc=True),
    ],
    ids=name,
)
def test_ragged_edges_odd_tile_counts_and_wrapped_rings(device, config):
    a, b = operands(*three_ragged_tiles(config), 296, device)  # 15 steps in all, more than any ring has stages
    results = []
    for seed in range(3):
        with one_cluster(device, config, seed):
            results.append(check(a, b, config=config))
            assert_fits(device, config)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("config", [config for config in MENU if config.tile[1] != 192], ids=name)
@pytest.mark.sample(4)
def test_block_scales_on_wrapped_rings(device, config):
    m, n = three_ragged_tiles(config)
    with one_cluster(device, config, seed=5):
        check(*operands(m, n, 528, device, E4M3, b_dtype=E5M2), **block_scales(m, n, 528, device), config=config)
        assert_fits(device, config)


def test_promotion_with_row_scales_c_and_unaligned_rows(device):
    terms = {"scale_a": (300, 1), "scale_b": (1, 201), "c": (300, 201)}
    terms = {key: normal(*shape, device=device, dtype=torch.float32) for key, shape in terms.items()}
    config = Config((128, 128), **PAIR)
    check(*operands(300, 201, 400, device, E5M2), **terms, config=config)
    assert_fits(device, config)


@pytest.mark.parametrize("majors", ["kn", "mk", "mn"])
@pytest.mark.parametrize(
    ("config", "dtype"),
    [(Config((128, 192), **PAIR), torch.bfloat16), (FIVE_SMALL_STAGES, torch.float16)],
    ids=["pair-bfloat16", "small-float16"],
)
@pytest.mark.sample(4)
def test_every_major(device, config, dtype, majors):
    check(*operands(136, 200, 136, device, dtype, majors), config=config)


@pytest.mark.parametrize(
    "config",
    [
        Config((128, 256), **PAIR, splits=3),
        Config((128, 128), splits=5, reduce_in="cluster"),
        Config((64, 64), splits=2, reduce_in="cluster"),
        Config((128, 16), swap=True, splits=11),
        Config((128, 16), swap=True, splits=3, reduce_in="cluster"),
    ],
    ids=name,
)
def test_split_k_is_right_and_repeats_bit_for_bit(device, config):
    a, b = operands(12 if config.swap else 70, 136, 712, device)
    assert torch.equal(check(a, b, config=config), cutekit.gemm(a, b, config=config))


@pytest.mark.parametrize("reduce_in", ["workspace", "cluster"])
def test_split_k_with_block_scales(device, reduce_in):
    config = Config((128, 128), splits=3, reduce_in=reduce_in)
    check(*operands(70, 136, 900, device, E4M3, b_dtype=E5M2), **block_scales(70, 136, 900, device), config=config)


def test_a_cluster_takes_whole_tiles_and_then_a_split_one(device):
    config = Config((128, 64), **PAIR, splits=2)
    a, b = operands(256 * (target_for(device).sm_count // 2 + 1), 56, 200, device)
    check(a, b, config=config)
    assert cutekit.explain_gemm(a, b, config=config).workspace_bytes == 2 * 256 * 64 * 4


@pytest.mark.parametrize("splits", [1, 3])
def test_clusters_take_over_those_that_have_not_started(device, splits):
    config = Config((64, 32), clc=True, splits=splits)
    a, b = operands(250, 150, 200, device)
    results = []
    for seed in range(3):
        with contextlib.nullcontext() if device.type == "cuda" else sim.device("sm_100a", seed=seed, sm_count=3):
            results.append(check(a, b, config=config))
            assert "try_cancel" in compiled(device, dataclasses.replace(config, splits=1))[1].ptx
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_orderings_that_the_simulator_cannot_see(device):
    """It ignores tcgen05's fences, and runs one kernel at a time."""
    check(*operands(8, 8, 8, device), config=MENU[0])
    text = compiled(device, MENU[0])[1].ptx
    steps = " ".join(re.findall(r"tcgen05\.(?:fence::|wait::)?\w+|griddepcontrol\.\w+|try_wait|mbarrier\.arrive", text))
    assert "griddepcontrol.wait tcgen05.alloc" in steps
    assert steps.index("tcgen05.alloc") < steps.index("launch_dependents")
    assert "try_wait tcgen05.fence::after_thread_sync tcgen05.mma" in steps
    assert "try_wait tcgen05.fence::after_thread_sync tcgen05.ld tcgen05.wait::ld" in steps
    assert "tcgen05.fence::before_thread_sync mbarrier.arrive" in steps


def choice(m, n, k, dtype=torch.bfloat16, **keywords):
    a, b = (torch.empty(k, dtype=dtype).expand(rows, k) for rows in (m, n))
    with sim.device("sm_100a", sm_count=148):
        return cutekit.explain_gemm(a, b.T, **keywords).config


def test_a_sweep_of_m_needs_at_most_a_dozen_kernels():
    configs = {choice(m, 4096, 4096) for m in (*range(1, 300, 7), *range(300, 8193, 197))}
    assert 4 <= len({dataclasses.replace(x, splits=1, reduce_in="workspace") for x in configs}) <= len(MENU) < 12


def test_the_model_picks_a_regime():
    assert choice(8192, 8192, 8192).tile == (128, 256) and choice(8192, 8192, 8192).pair
    assert choice(1, 4096, 4096).swap and choice(16, 14336, 4096, E4M3).swap
    assert choice(256, 256, 65536).splits >= 8
    assert choice(8192, 16, 4096).tile == (128, 16) and not choice(8192, 16, 4096).swap
    assert choice(2048, 2048, 2048, out=torch.empty(2048, 2048).T).swap


def test_the_model_avoids_the_widest_promoted_tile_where_it_would_spill():
    matrix, scales = torch.empty(2048, 2048), block_scales(2048, 2048, 2048, "cpu")
    assert choice(2048, 2048, 2048, E4M3, **scales).tile == (128, 256)
    assert choice(2048, 2048, 2048, E4M3, c=matrix).tile[1] < 256
    assert choice(2048, 2048, 2048, E4M3, **scales, out=matrix.T).tile[1] < 256


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tile": (256, 256)}, "64 or 128 rows"),
        ({"tile": (128, 24)}, "steps of 16"),
        ({"tile": (128, 48), **PAIR}, "steps of 32"),
        ({"tile": (64, 64), **PAIR}, "Use 128 rows"),
        ({"pair": True}, "first extent even"),
        ({"pair": 2}, "True or False"),
        ({"epilogue_warps": 6}, "4 or 8"),
    ],
    ids=str,
)
def test_malformed_configs_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Config(**{"tile": (128, 128), **fields})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Config((128, 256), stages=5), "shared memory"),
        (Config((128, 48), epilogue_warps=8), "cannot divide"),
        (Config((128, 256), epilogue_warps=4), "registers"),
        (Config((128, 128), tile_k=256), "every 128"),
        (Config((128, 128), **PAIR, splits=2, reduce_in="cluster"), "within a cluster"),
    ],
    ids=str,
)
def test_impossible_configs_are_refused(device, config, message):
    with pytest.raises(ValueError, match=message):
        cutekit.gemm(*operands(64, 256, 256, device, E4M3), **block_scales(64, 256, 256, device), config=config)
