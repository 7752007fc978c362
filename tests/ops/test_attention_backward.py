"""Attention's gradients, against autograd through the float64 reference."""

import math

import pytest
import torch
from attention_reference import assert_gradients, ints, random_qkv, starts

import cutekit
from cutekit._kernels.attention.backward.kernel import BackwardKernel
from cutekit._kernels.attention.backward.operands import BackwardOperands
from cutekit.ops.attention._backward import TILES, BackwardOptions, gradients
from cutekit.runtime import compile_kernel

pytestmark = pytest.mark.only("sm90")
BF16 = torch.bfloat16


def name(config):
    return f"{config.head_size}-{config.value_size}{'-softcap' * config.softcap}"


@pytest.mark.parametrize(
    "config", [pytest.param(x, marks=[pytest.mark.slow] * (i not in (1, 6))) for i, x in enumerate(TILES)], ids=name
)
@pytest.mark.sample(2)
def test_every_kernel_is_right_and_keeps_its_tiles_in_registers(device, config):
    sizes = 1, config.block + 9, config.keys + 30, 1, 1, config.head_size, config.value_size
    assert_gradients(*random_qkv(device, BF16, *sizes), causal=True, softcap=2.0 * config.softcap)
    assert compile_kernel(BackwardKernel(config), "sm_90a").stack_bytes <= 32  # a few scalars


@pytest.mark.parametrize(("lengths", "window"), [((40, 300), (20, 0)), ((300, 140), (130, 9))], ids=str)
@pytest.mark.sample(2)
def test_windows_leave_some_keys_and_queries_without_a_gradient(device, lengths, window):
    assert_gradients(*random_qkv(device, BF16, 1, *lengths, 1, 1, 128), window_size=window)


def test_gqa_with_sinks_scales_and_a_gradient_through_lse(device):
    q, k, v = random_qkv(device, BF16, 1, 30, 20, 4, 2, 72, 104)
    sinks = torch.tensor([1.0, -math.inf, 4.0, 0.0], device=device)
    assert_gradients(
        q, k, v, through_lse=True, causal=True, sinks=sinks, softmax_scale=-0.2, k_descale=0.5, v_descale=3
    )


def test_packed_sequences_with_nan_around_them(device):
    q, k, v = random_qkv(device, BF16, None, 120, 200, 2, 1, 128)
    q[:3] = k[:3] = v[:3] = q[109:] = k[185:] = v[185:] = math.nan
    lengths = {"cu_seqlens_q": starts([70, 0, 5, 31], device, 3), "cu_seqlens_k": starts([140, 9, 0, 33], device, 3)}
    assert_gradients(q, k, v, through_lse=True, causal=True, sinks=torch.zeros(2, device=device), **lengths)


def test_padding_on_both_sides_gets_no_gradient(device):
    q, k, v = random_qkv(device, BF16, 2, 70, 150, 1, 1, 128)
    q[0, 20:] = k[0, :7] = v[0, :7] = k[0, 50:] = v[0, 50:] = math.nan
    lengths = {"seqused_q": [20, 70], "seqused_k": [50, 150], "leftpad_k": [7, 0]}
    assert_gradients(q, k, v, causal=True, **{key: ints(x, device) for key, x in lengths.items()})


def test_neither_the_order_of_dq_nor_the_parts_of_a_group_change_the_gradients(device):
    """The simulator turns torch's deterministic switch on, so only this reaches the unordered sums there."""
    q, k, v = random_qkv(device, BF16, 1, 70, 260, 2, 1, 128)
    out, lse = cutekit.attention(q, k, v, return_lse=True)
    tensors, numbers = BackwardOperands(q, k, v, out, lse, torch.randn_like(out)), (128**-0.5, 1.0, 0.0)
    ordered, free = (gradients(tensors, numbers, BackwardOptions(is_ordered=x, parts=1 + x)) for x in (True, False))
    for a, b in zip(ordered[:3], free, strict=False):
        assert (a - b).float().norm() < 4e-3 * a.float().norm()


def test_a_loss_of_lse_alone_and_of_a_sum(device):
    q, k, v = (x.requires_grad_() for x in random_qkv(device, BF16, 1, 9, 20, 1, 1, 128))
    out, lse = cutekit.attention(q, k, v, return_lse=True)
    grad_q, grad_v = torch.autograd.grad(lse.sum(), (q, v), retain_graph=True)
    expected = 128**-0.5 * cutekit.attention(q.detach(), k.detach(), k.detach()).float()
    assert not grad_v.any() and (grad_q - expected).norm() < 8e-3 * expected.norm()
    (grad_v,) = torch.autograd.grad(out.sum(), v, create_graph=True)
    assert grad_v.float().sum().item() == pytest.approx(9 * 128, rel=1e-2)
    with pytest.raises(NotImplementedError, match="gradient of its gradient"):
        grad_v.sum().backward()


def test_the_released_operator_has_gradients_without_return_lse(device):
    q, k, v = (x.requires_grad_() for x in random_qkv(device, BF16, 1, 9, 20, 1, 1, 128))
    out, _ = torch.ops.cutekit.attention(q, k, v, *[None] * 6, 1.0, 1.0, True, None, False)
    pairs = (torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (out, cutekit.attention(q, k, v, causal=True)))
    assert all(map(torch.equal, *pairs))


@pytest.mark.slow
def test_torch_compile_follows_packed_sequences_of_any_length(device):
    def loss(q, k, v, sinks, lengths):
        offsets = {"cu_seqlens_q": lengths, "cu_seqlens_k": lengths}
        out, lse = cutekit.attention(q, k, v, causal=True, sinks=sinks, return_lse=True, deterministic=True, **offsets)
        return out.float().sum() + lse.sum()

    compiled = torch.compile(loss, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for total in (20, 30):
        leaves = [*random_qkv(device, BF16, None, total, total, 1, 1, 128), torch.ones(1, device=device)]
        arguments = *(x.requires_grad_() for x in leaves), starts([9, total - 9], device)
        assert all(map(torch.equal, *(torch.autograd.grad(f(*arguments), leaves) for f in (compiled, loss))))


@pytest.mark.parametrize("sizes", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty_tensors(device, sizes):
    tensors = [x.requires_grad_() for x in random_qkv(device, BF16, *sizes, 4, 2, 64)]
    grads = torch.autograd.grad(cutekit.attention(*tensors).sum(), tensors)
    assert [x.shape for x in grads] == [x.shape for x in tensors] and not any(x.any() for x in grads)


@pytest.mark.sm90
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (700, 0)}], ids=str)
def test_deterministic_gradients_repeat_exactly_in_linear_memory(options):
    torch.manual_seed(0)
    tensors = [x.requires_grad_() for x in random_qkv("cuda", BF16, 2, 8192, 8192, 8, 2, 128)]
    weights = torch.randn_like(tensors[0])

    def grads(**more):
        return torch.autograd.grad(cutekit.attention(*tensors, **options, **more), tensors, weights)

    first = grads(deterministic=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert all(all(map(torch.equal, first, grads(deterministic=True))) for _ in range(5))
    assert torch.cuda.max_memory_allocated() - before < 7 * weights.nbytes
    assert all((a - b).float().norm() < 1e-3 * a.float().norm() for a, b in zip(first, grads(), strict=True))
    torch.use_deterministic_algorithms(True)
    try:
        assert all(map(torch.equal, first, grads()))
    finally:
        torch.use_deterministic_algorithms(False)
