"""Each of Blackwell's attention kernels, simulated in several orders of its warps with every check on."""

import contextlib
import dataclasses

import pytest
import torch
from attention_reference import FP8, assert_right, attend, ints, kernel_name, paged, random_qkv, starts

import cutekit
from cutekit import sim
from cutekit.ops.attention import kernels_for
from cutekit.ops.attention._choice import Choice
from cutekit.ops.attention._tiles import FAMILIES, kernel_of
from cutekit.runtime import DeviceError


def tiles(*quick):
    configs = FAMILIES["sm100"].tiles
    return [
        pytest.param(x, id=kernel_name(x), marks=[pytest.mark.slow] * (kernel_name(x) not in quick)) for x in configs
    ]


@contextlib.contextmanager
def checked(config, seeds):
    """Two SMs take several tiles each. Warnings count too."""
    torch.manual_seed(0)
    with sim.device("sm_100a", sm_count=2, seeds=seeds) as gpu:
        yield gpu
        assert gpu.build(kernel_of(config)).stack_bytes == 0
    assert any("sm100" in launch.name for launch in gpu.launches) and not gpu.report.findings


def typed(config, q, k, v):
    return q.to(getattr(torch, config.dtype)), *(x.to(getattr(torch, config.cache_dtype)) for x in (k, v))


def rising(q, k):
    """Blocks run from the last key to the first, and every other row's scores rise enough to move its row max."""
    q[..., 0] = 8 * (torch.arange(q.shape[-3]) % 2).view(-1, 1)
    k[..., 0] = torch.linspace(3, -3, k.shape[-3]).view(-1, 1) * q.shape[-1] ** 0.5


@pytest.mark.parametrize("config", tiles("bfloat16-128-256x128", "float8_e4m3fn-128-128x128"))
@pytest.mark.sample(2)
def test_every_kernel_on_ragged_tiles_whose_output_must_be_rescaled(config):
    with checked(config, seeds=3):
        sizes = config.rows + 5, 3 * config.block + 41, 2, 1, config.head_size, config.value_size
        q, k, v = random_qkv("cpu", torch.float32, 1, *sizes)
        rising(q, k)
        qkv = typed(config, q, k, v)
        assert_right(attend(Choice(config), *qkv, causal=True), *qkv, causal=True)


@pytest.mark.parametrize("plain", tiles("bfloat16-128-128x64-widens"))
def test_every_kernel_with_all_options_at_once(plain):
    """The long sequence is split, and the others are not."""
    dtype = plain.dtype if plain.is_fp8 else "float16"
    config = dataclasses.replace(plain, dtype=dtype, pack=4, page_rows=16, window=True, softcap=True)
    queries, keys = [config.positions - 3, 0, 2, 1], [5 * config.block + 7, 9, 40, 0]
    with checked(config, seeds=3) as gpu:
        sizes = 3, 1, config.head_size - 16, config.value_size - 16
        q = random_qkv("cpu", torch.float32, None, sum(queries) + 2, 1, *sizes)[0]
        q, k, v = typed(config, q, *random_qkv("cpu", torch.float32, len(keys), 1, keys[0], *sizes)[1:])
        k, v, table = paged(k, v, 48, keys)
        options = {"cu_seqlens_q": starts(queries, "cpu", 1), "seqused_k": ints(keys, "cpu"), "page_table": table}
        options |= {"window_size": (3 * config.block, 5), "softcap": 4.0, "sinks": torch.randn(3)}
        options |= {"k_descale": torch.rand(len(keys), 1) + 0.5, "v_descale": torch.tensor(0.25)}
        assert_right(attend(Choice(config, 4), q, k, v, **options), q, k, v, **options)
    assert any("combine" in launch.name for launch in gpu.launches)


def test_the_backward_pass_is_refused_before_any_launch():
    """The forward pass still runs, as a model's does outside no_grad."""
    q, k, v = random_qkv("cpu", torch.bfloat16, 1, 3, 9, 2, 1, 64)
    with sim.device("sm_100a") as gpu:
        out = cutekit.attention(q.requires_grad_(), k, v)
        gpu.launches.clear()
        with pytest.raises(DeviceError, match="no backward pass on Blackwell.*sdpa"):
            out.sum().backward()
    assert not gpu.launches and q.grad is None
    with pytest.raises(DeviceError, match="no backward pass on Blackwell"):
        kernels_for(torch.bfloat16, 64, 2, 1, backward=True, arch="sm_100a")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_a_b300_runs_the_same_kernels(dtype):
    qkv = random_qkv("cpu", dtype, 1, 70, 300, 2, 1, 128)
    with sim.device("sm_103a"):
        assert_right(cutekit.attention(*qkv, causal=True, return_lse=True), *qkv, causal=True)
