"""Kernels and schedules that the simulator's small shapes would never be given."""

import dataclasses
import itertools
import json
import runpy
from pathlib import Path

import pytest
import torch
from attention_reference import FP8, assert_right, attend, error, ints, kernel_name, random_qkv, reference, starts

from cutekit.device.tma import MapExtents
from cutekit.ops.attention import _tiles, _views, kernels_for
from cutekit.ops.attention._checks import Problem
from cutekit.ops.attention._choice import Choice, Hints, choose
from cutekit.ops.attention._tiles import FAMILIES, TILES, kernel_of
from cutekit.runtime import compile_kernel, target_for

pytestmark = pytest.mark.slow_on("sm100")


def tile(device, dtype, size, is_small):
    tiles = FAMILIES["sm90" if device is None else target_for(device).family].tiles
    return next(
        x for x in tiles if (getattr(torch, x.dtype), x.head_size, x.warpgroups == 1) == (dtype, size, is_small)
    )


def is_slow(config):
    """The other tests reach the same code."""
    return config.widens or config.head_size in (96, 192)


@pytest.mark.only("sm90")
@pytest.mark.parametrize(
    "config", [pytest.param(x, marks=[pytest.mark.slow] * is_slow(x)) for x in TILES], ids=kernel_name
)
@pytest.mark.sample(3)
def test_every_kernel_is_right_and_keeps_its_tiles_in_registers(device, config):
    sizes = 1, config.rows - 3, 2 * config.block + 41, 1, 1, config.head_size, config.value_size
    q, k, v = random_qkv(device, getattr(torch, config.dtype), *sizes)
    qkv = q, *(x.to(getattr(torch, config.cache_dtype)) for x in (k, v))
    assert_right(attend(Choice(config), *qkv, causal=True), *qkv, causal=True)
    assert compile_kernel(kernel_of(config), "sm_90a").stack_bytes <= 32  # a few scalars


def test_warpgroups_keep_their_order_from_tile_to_tile(device):
    qkv = random_qkv(device, torch.bfloat16, 1, 300, 300, 3, 3, 128)
    assert_right(attend(Choice(tile(device, torch.bfloat16, 128, False)), *qkv, causal=True), *qkv, causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_scores_that_keep_rising_rescale_the_output(device, dtype):
    """Blocks run from the last key to the first. Some steps here stay within the headroom, and some pass it."""
    q, k, v = random_qkv(device, torch.bfloat16, 1, 20, 640, 1, 1, 128)
    q[..., 0] = torch.linspace(-8, 24, 20).view(20, 1)
    k[..., 0] = torch.tensor([12.0, 11, 6, 4, -20]).repeat_interleave(128).view(640, 1)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    assert_right(attend(Choice(tile(device, dtype, 128, False)), q, k, v), q, k, v)


@pytest.mark.only("sm90")
def test_pretransposed_values_of_variable_lengths_leave_out_the_padding(device):
    config = next(x for x in TILES if x.pretranspose and x.head_size == 128)
    q, k, v = random_qkv(device, torch.bfloat16, None, 90, 460, 2, 2, 128)
    k[:3] = v[:3] = k[452:] = v[452:] = torch.nan
    qkv = q.to(FP8), k.to(FP8), v.to(FP8)
    lengths = {"cu_seqlens_q": starts([40, 0, 5, 30], device, 3), "cu_seqlens_k": starts([300, 9, 0, 140], device, 3)}
    assert_right(attend(Choice(config), *qkv, causal=True, **lengths), *qkv, causal=True, **lengths)


def test_fp8_sums_do_not_drift(device):
    """Left in the tensor cores, each of these sums would be cut short 256 times."""
    q, k, v = random_qkv(device, torch.bfloat16, 1, 8, 8192, 1, 1, 64)
    q, k, v = q.to(FP8), k.to(FP8), v.abs().to(FP8)
    assert error(attend(Choice(tile(device, FP8, 64, True)), q, k, v)[0], reference(q, k, v)[0]) < 3e-3


def test_split_keys_with_packed_heads(device):
    """Three heads leave a pack of four one short, and some splits of the short sequences have no keys."""
    config = dataclasses.replace(tile(device, torch.bfloat16, 128, True), pack=4)
    qkv = random_qkv(device, torch.bfloat16, 1, 2, 1100, 3, 1, 128)
    assert_right(attend(Choice(config, 10), *qkv), *qkv)
    qkv = random_qkv(device, torch.bfloat16, None, 6, 170, 6, 2, 128)
    lengths = {"cu_seqlens_q": starts([2, 3], device), "cu_seqlens_k": starts([150, 1], device)}
    assert_right(attend(Choice(config, 8), *qkv, causal=True, **lengths), *qkv, causal=True, **lengths)


@pytest.mark.parametrize("is_small", [pytest.param(False, marks=pytest.mark.slow), True])
def test_splits_follow_the_lengths_of_more_sequences_than_a_warp_has_lanes(device, is_small):
    lengths = [1] * 33 + [0, 700, 3, 390]
    q, k, v = random_qkv(device, torch.bfloat16, len(lengths), 1, 700, 1, 1, 128)
    tensors = {"seqused_k": ints(lengths, device), "sinks": torch.ones(1, device=device)}
    assert_right(
        attend(Choice(tile(device, torch.bfloat16, 128, is_small), 40), q, k, v, **tensors), q, k, v, **tensors
    )


@pytest.mark.parametrize("target", [0, 8])
@pytest.mark.parametrize("entry", [30000.0, 1e17, -25000.0])
def test_tied_large_logits_give_the_mean(device, entry, target):
    """The ties fall two in one block and one in another, which a split gives to different parts."""
    q, k, v = random_qkv(device, torch.bfloat16, 1, 2, 400, 1, 1, 128)
    q[:], k[:] = abs(entry), entry - abs(entry) / 2
    for key, value in ((5, 1), (7, 2), (300, 6)):
        k[:, key], v[:, key] = entry, value
    out, lse = attend(Choice(tile(device, torch.bfloat16, 128, True), target), q, k, v)
    assert (out == 3).all()
    torch.testing.assert_close(lse.double(), reference(q, k, v)[1], rtol=1e-6, atol=0)


@pytest.mark.parametrize(("is_small", "strong"), [(True, 0), (True, 2047), (False, 1000)])
def test_fp8_keeps_the_tail_behind_a_strong_key(device, is_small, strong):
    """The strong key has no value, as with real attention sinks, so the tail is the whole result."""
    q, k, v = random_qkv(device, torch.bfloat16, 1, 8, 2048, 1, 1, 128)
    q[..., 0], k[..., 0], k[:, strong], v = 8, 0, 0, v.abs()
    k[:, strong, :, 0], v[:, strong] = 16, 0
    qkv = q.to(FP8), k.to(FP8), v.to(FP8)
    assert error(attend(Choice(tile(device, FP8, 128, is_small)), *qkv)[0], reference(*qkv)[0]) < 2e-2


def problem(dtype, batch, queries, keys, heads, kv_heads, **others):
    return Problem(dtype, dtype, batch, queries, keys, heads, kv_heads, 128, 128, **others)


def test_decoding_packs_heads_and_fills_the_card():
    config, _, part_blocks = choose(problem(torch.bfloat16, 1, 1, 65536, 32, 8), Hints(), 132)
    assert (config.warpgroups, config.pack) == (1, 4) and 60 <= 8 * 65536 // config.block // part_blocks <= 132


@pytest.mark.parametrize(("length", "warpgroups"), [(1024, 1), (65536, 3)])
def test_fp8_tiles_grow_with_the_sequence(length, warpgroups):
    assert choose(problem(FP8, 1, length, length, 6, 1), Hints(right=0), 132).config.warpgroups == warpgroups


def test_long_prefill_is_neither_packed_nor_split():
    packed = problem(FP8, 3, 30000, 30000, 32, 8, packed_queries=True, packed_keys=True)
    config, target, _ = choose(packed, Hints(right=0), 132)
    assert config.pretranspose and (config.pack, target) == (1, 0)


def test_max_seqlen_q_reveals_a_prefill_among_decodes():
    mixed = problem(torch.bfloat16, 200, 1200, 8192, 32, 8, packed_queries=True, page_size=16, has_seqused_k=True)
    assert [choose(mixed, Hints(longest_queries=x), 132).config.warpgroups for x in (None, 1024)] == [1, 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("is_cache", [False, True])
@pytest.mark.parametrize(("arch", "family"), [("sm_90a", "sm90"), ("sm_100a", "sm100")])
def test_the_kernel_is_one_of_those_listed_and_never_depends_on_the_keys(dtype, is_cache, arch, family):
    listed = {kernel.config for kernel in kernels_for(dtype, 128, 32, 8, arch=arch)}
    for batch, queries in itertools.product((1, 7, 200), (1, 5, 17, 300, 5000)):
        problems = (
            problem(dtype, batch, queries, keys, 32, 8, has_seqused_k=is_cache) for keys in (1, 521, 9000, 10**6)
        )
        chosen = {choose(x, Hints(right=0), 132, family).config for x in problems}
        assert len(chosen) == 1 and chosen <= listed


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("shape", [(3, 521, 6, 72), (1, 1, 1, 128), (2, 2**29 + 1, 1, 8)], ids=str)
def test_descriptors_are_those_that_the_plans_give(shape, clips):
    config = dataclasses.replace(tile(None, torch.bfloat16, 128, True), pack=2, page_rows=1)
    view = _views.geometry_of(_views.new(shape, torch.bfloat16), shape[0])
    by_head, by_group = view.by_head(clips)[0], view.by_group(shape[2], clips)[0]
    for plan, modes in ((config.key_load.plan, by_head), (config.cache_plans[0], by_head), (config.out_plan, by_group)):
        assert _views.extents(plan, modes) == MapExtents.of(plan.check(*zip(*modes, strict=True)))


def test_the_costs_are_those_that_the_timings_give():
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "attention_tiles.py"))
    derived = script["derive"](json.loads(script["TIMINGS"].read_text()))
    assert derived == {name: getattr(_tiles, name) for name in derived} and len(derived) == 4
