import dataclasses

import pytest
import torch
from products import check, error, normal, operands, reference

import cutekit
from cutekit.gemm_sm90 import Config
from cutekit.runtime import target_for

pytestmark = pytest.mark.only("sm90")

CONFIGS = [
    Config((128, 256), cluster=(2, 1)),
    Config((256, 128), cluster=(1, 2)),
    Config((128, 128), cluster=(2, 2), stages=3),
    Config((128, 208), cluster=(2, 1), pingpong=True),
    Config((192, 192), warpgroups=3),
    Config((128, 96), cluster=(3, 1)),
    Config((128, 64), cluster=(1, 4)),
    Config((64, 64), warpgroups=1, tile_k=128, stages=2),
    Config((128, 8), swap=True, stages=5),
]


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.sample(2)
def test_ragged_edges_odd_tile_counts_and_wrapped_rings(device, config):
    m, n = (20, 392) if config.swap else (392, 520)
    check(*operands(m, n, 424, device), config=config)
    check(*operands(3, 8, 8, device), config=config)


@pytest.mark.parametrize("majors", ["kk", "kn", "mk", "mn"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.sample(3)
def test_every_major_and_type(device, dtype, majors):
    check(*operands(264, 200, 136, device, dtype, majors), config=Config((128, 128), cluster=(2, 1)))


@pytest.mark.parametrize("columns", [48, 96])
def test_narrow_swizzles_along_n(device, columns):
    check(*operands(130, 200, 136, device, majors="mn"), config=Config((128, columns), cluster=(2, 1)))


@pytest.mark.parametrize(
    "config",
    [
        Config((128, 256), cluster=(2, 1), splits=3),
        Config((128, 208), cluster=(2, 1), pingpong=True, splits=2),
        Config((128, 8), swap=True, stages=5, splits=11),
        Config((128, 8), swap=True, stages=5, splits=3, reduce_in="cluster"),
        Config((128, 128), splits=5, reduce_in="cluster"),
    ],
    ids=str,
)
@pytest.mark.sample(2)
def test_split_k_is_right_and_repeats_bit_for_bit(device, config):
    a, b = operands(12 if config.swap else 136, 264, 776, device)
    first = check(a, b, config=config)
    assert all(torch.equal(first, cutekit.gemm(a, b, config=config)) for _ in range(2 if device.type == "cpu" else 50))


def test_only_the_last_wave_is_split(device):
    config = Config((128, 128), splits=2)
    a, b = operands(128 * (target_for(device).sm_count + 1), 72, 200, device)
    check(a, b, config=config)
    assert cutekit.explain_gemm(a, b, config=config).workspace_bytes == 2 * 128 * 128 * 4


@pytest.mark.parametrize("k", [40, 200, 712])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.sample(2)
def test_tiles_wait_to_be_stored_under_the_next_ones(device, out_dtype, k):
    """Each CTA has two whole tiles or more, with fewer steps than pieces to store or more, and some a split one."""
    a, b = operands(128 * (2 * target_for(device).sm_count + 1) - 20, 184, k, device)
    check(a, b, out_dtype=out_dtype, config=Config((128, 192), splits=2))


@pytest.mark.parametrize(
    "config",
    [
        Config((128, 176), cluster=(2, 1), swap=True, splits=2),
        Config((128, 128), cluster=(1, 2), pingpong=True, swap=True),
        Config((64, 96), warpgroups=1, swap=True, splits=3, reduce_in="cluster"),
    ],
    ids=str,
)
@pytest.mark.sample(3)
def test_tma_stores_a_swapped_tile_inside_its_view(device, config):
    n = config.tile[0] * (target_for(device).sm_count + 1) - 24
    a, b = operands(333, n, 200, device)
    options = {"bias": normal(n, device=device), "activation": "relu", "config": config}
    check(a, b, lambda frame: frame[3:-2, 8 : 8 + n], (338, n + 24), **options)
    assert "out" in cutekit.explain_gemm(a, b, **options).plans


def test_tma_stores_column_major_batches_with_c(device):
    a, b, c = (normal(2, 3, *shape, device=device, dtype=torch.float16) for shape in ((136, 40), (40, 88), (136, 88)))
    options = {"c": c, "beta": 0.5, "config": Config((128, 80))}
    check(a, b, lambda frame: frame[:, :3, :88, :136].mT, (2, 4, 90, 144), **options)
    assert "out" in cutekit.explain_gemm(a, b, out=c.mT.contiguous().mT, **options).plans


@pytest.mark.parametrize(("n", "out_dtype"), [(203, torch.bfloat16), (200, torch.float32)], ids=str)
def test_a_swapped_tile_that_tma_cannot_store_is_scattered(device, n, out_dtype):
    config = Config((128, 80), swap=True)
    check(*operands(90, n, 72, device), lambda frame: frame[:, :n], (90, 208), out_dtype, config=config)


def test_an_edge_tile_that_is_split_overlaps_a_whole_one_and_repeats_bit_for_bit(device):
    a, b = operands(128 * target_for(device).sm_count + 40, 128, 776, device)
    first = check(a, b, out_dtype=torch.float32, config=Config((128, 128), splits=3))
    for _ in range(1 if device.type == "cpu" else 50):
        assert torch.equal(first, cutekit.gemm(a, b, out_dtype=torch.float32, config=Config((128, 128), splits=3)))


@pytest.mark.parametrize("m", [1, 136])
def test_an_edge_tile_adds_to_the_output_only_once(device, m):
    a, b = operands(m, 128 * target_for(device).sm_count + 24, 40, device)
    c = normal(m, b.shape[1], device=device)
    expected = reference(a, b, c)
    assert error(cutekit.gemm(a, b, c=c, out=c, config=Config((128, 128))), expected) < 3e-3


def test_many_tiles_split_in_a_few_parts(device):
    """So many that each warp of the reduction takes several patches."""
    check(*operands(640, 392, 136, device), config=Config((128, 128), splits=2))


@pytest.mark.parametrize("cluster", [(1, 1), (1, 2)], ids=str)
def test_idle_ctas_that_pad_a_grid_write_nothing(device, cluster):
    ctas = -(-target_for(device).sm_count * 5 // 8)
    check(*operands(40, 48 * ctas - 8, 200, device), config=Config((64, 48), warpgroups=1, cluster=cluster))


@pytest.mark.parametrize("panel", [1, 2, 3, 9])
@pytest.mark.parametrize("shape", [(320, 200), (200, 320)])
def test_every_panel_order_covers_each_tile(device, shape, panel):
    check(*operands(*shape, 16, device), config=Config((64, 64), warpgroups=1, tile_k=128, stages=2, panel=panel))


def test_new_extents_and_run_time_settings_compile_nothing(device):
    config, target = Config((128, 128)), target_for(device)
    check(*operands(128, 128, 64, device), config=config)
    loaded = len(target._functions)
    check(*operands(77, 264, 1000, device), config=dataclasses.replace(config, splits=2, panel=3))
    check(normal(3, 40, 24, device=device), normal(3, 16, 24, device=device).mT, config=config)
    assert len(target._functions) == loaded


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Config((100, 128)), "steps of 128"),
        (Config((128, 260)), "256 columns"),
        (Config((256, 256)), "registers"),
        (Config((192, 256), warpgroups=3), "registers"),
        (Config((128, 128), warpgroups=1, pingpong=True), "ping-pong"),
        (Config((128, 256), stages=5), "shared memory"),
        (Config((128, 256), stages=1), "needs 2"),
        (Config((128, 128), cluster=(2, 1), splits=2, reduce_in="cluster"), "within a cluster"),
    ],
    ids=str,
)
def test_impossible_configs_are_refused(device, config, message):
    with pytest.raises(ValueError, match=message):
        cutekit.gemm(*operands(64, 64, 256, device), config=config)


@pytest.mark.parametrize("fields", [{"tile": 128}, {"splits": 0}, {"cluster": (4, 4)}, {"reduce_in": "l2"}], ids=str)
def test_malformed_configs_are_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Config(**{"tile": (128, 128), **fields})
