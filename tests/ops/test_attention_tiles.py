"""Kernels and schedules that the simulator's small shapes would never be given."""

import dataclasses

import pytest
import torch
from attention_reference import FP8, assert_right, error, random_qkv, reference, starts

from cutekit._kernels.attention.kernel import AttentionKernel
from cutekit._kernels.attention.operands import Operands
from cutekit.ops.attention._call import ATTENTION, Options
from cutekit.ops.attention._checks import Problem
from cutekit.ops.attention._choice import TILES, Choice, choose
from cutekit.runtime import compile_kernel

pytestmark = pytest.mark.only("sm90")


def tile(dtype, size, is_small):
    return next(
        x for x in TILES if (getattr(torch, x.dtype), x.head_size, x.warpgroups == 1) == (dtype, size, is_small)
    )


def attend(choice, q, k, v, causal=False, cu_seqlens_q=None, cu_seqlens_k=None):
    inputs = Operands(q, k, v, cu_seqlens_q, cu_seqlens_k)
    done = Operands(*ATTENTION.run(inputs, (q.shape[-1] ** -0.5, 1.0), Options(causal, None, True, choice)))
    return done.out, done.lse


def name(config):
    return f"{config.dtype}-{config.head_size}-{config.rows}x{config.block}{'-prepared' * config.prepare}"


@pytest.mark.parametrize("config", TILES, ids=name)
def test_every_kernel_is_right_and_spills_nothing(device, config):
    sizes = 1, config.rows - 3, 2 * config.block + 41, 1, 1, config.head_size
    qkv = random_qkv(device, getattr(torch, config.dtype), *sizes)
    assert_right(attend(Choice(config), *qkv, causal=True), *qkv, causal=True)
    assert compile_kernel(AttentionKernel(config), "sm_90a").stack_bytes == 0


def test_warpgroups_keep_their_turns_from_tile_to_tile(device):
    qkv = random_qkv(device, torch.bfloat16, 1, 300, 300, 3, 3, 128)
    assert_right(attend(Choice(tile(torch.bfloat16, 128, False)), *qkv, causal=True), *qkv, causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_scores_that_keep_rising_rescale_the_output(device, dtype):
    """Blocks run from the last key to the first. Some steps here stay within the headroom, and some pass it."""
    q, k, v = random_qkv(device, torch.bfloat16, 1, 20, 640, 1, 1, 128)
    q[..., 0] = torch.linspace(-8, 24, 20).view(20, 1)
    k[..., 0] = torch.tensor([12.0, 11, 6, 4, -20]).repeat_interleave(128).view(640, 1)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    assert_right(attend(Choice(tile(dtype, 128, False)), q, k, v), q, k, v)


def test_prepared_values_of_variable_lengths_leave_out_the_padding(device):
    config = next(x for x in TILES if x.prepare and x.head_size == 128)
    q, k, v = random_qkv(device, torch.bfloat16, None, 90, 460, 2, 2, 128)
    k[:3] = v[:3] = k[452:] = v[452:] = torch.nan
    qkv = q.to(FP8), k.to(FP8), v.to(FP8)
    lengths = {"cu_seqlens_q": starts([40, 0, 5, 30], device, 3), "cu_seqlens_k": starts([300, 9, 0, 140], device, 3)}
    assert_right(attend(Choice(config), *qkv, causal=True, **lengths), *qkv, causal=True, **lengths)


def test_fp8_sums_do_not_drift(device):
    """Left in the tensor cores, each of these sums would be cut short 256 times."""
    q, k, v = random_qkv(device, torch.bfloat16, 1, 8, 8192, 1, 1, 64)
    q, k, v = q.to(FP8), k.to(FP8), v.abs().to(FP8)
    assert error(attend(Choice(tile(FP8, 64, True)), q, k, v)[0], reference(q, k, v)[0]) < 3e-3


def test_split_keys_with_packed_heads(device):
    """Three heads leave a pack of four one short, and some splits of the short sequences have no keys."""
    config = dataclasses.replace(tile(torch.bfloat16, 128, True), pack=4, split=True)
    qkv = random_qkv(device, torch.bfloat16, 1, 2, 1100, 3, 1, 128)
    assert_right(attend(Choice(config, 9), *qkv), *qkv)
    qkv = random_qkv(device, torch.bfloat16, None, 6, 170, 6, 2, 128)
    lengths = {"cu_seqlens_q": starts([2, 3], device), "cu_seqlens_k": starts([150, 1], device)}
    assert_right(attend(Choice(config, 2), *qkv, causal=True, **lengths), *qkv, causal=True, **lengths)


def test_decoding_packs_heads_and_fills_the_card():
    config, splits = choose(Problem(torch.bfloat16, False, 1, 1, 65536, 32, 8, 128), False, None, 132)
    assert (config.warpgroups, config.pack) == (1, 4) and 100 <= 8 * splits <= 132


@pytest.mark.parametrize(("length", "warpgroups"), [(1024, 1), (65536, 3)])
def test_fp8_tiles_grow_with_the_sequence(length, warpgroups):
    assert choose(Problem(FP8, False, 1, length, length, 6, 1, 128), True, None, 132).config.warpgroups == warpgroups


def test_long_prefill_is_neither_packed_nor_split():
    config, splits = choose(Problem(FP8, True, 3, 30000, 30000, 32, 8, 128), True, None, 132)
    assert config.prepare and (config.pack, splits) == (1, 1)
