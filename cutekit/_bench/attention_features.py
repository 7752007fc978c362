"""Attention in training, with windows, softcap, sinks and other head sizes, and decoding from a paged cache.

FlashAttention-4 is the only peer that has all of these. Without it, a variant or a paged case races cuDNN on the
nearest call that cuDNN takes: no window, softcap or sinks, or a dense cache of the mean length.
"""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import cutekit
from cutekit._bench._measure import OURS, Case, relative_error
from cutekit._bench.attention import Problem

_FLASH = "FlashAttention-4"
_CHECKED_ROWS = 64

TRAINING = [
    Problem(4, 4096, 32, 8, 128, True),
    Problem(1, 16384, 16, 16, 128, True),
    Problem(2, 8192, 16, 16, 128, False),
    Problem(8, 2048, 32, 32, 64, True),
]
VARIANTS: list[tuple[Problem, dict[str, int]]] = [
    (Problem(1, 16384, 32, 8, 128, True), {"window": 4095}),
    (Problem(2, 8192, 64, 8, 64, True), {"window": 127, "sinks": 1}),
    (Problem(2, 4096, 16, 8, 256, True), {"softcap": 50}),
    (Problem(2, 4096, 32, 32, 192, True), {"V of": 128}),
    (Problem(2, 4096, 32, 32, 96, True), {}),
]
PAGED = [  # each with its page size
    (Problem(64, 8192, 32, 8, 128, False, 1), 16),
    (Problem(256, 2048, 32, 8, 128, False, 1), 128),
    (Problem(4, 65536, 64, 8, 128, False, 1), 256),
    (Problem(1, 8192, 32, 8, 128, False, 1), 16),
]


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _qkv(shape: Problem, value_size: int) -> list[Tensor]:
    heads_and_sizes = (shape.heads, shape.size), (shape.kv_heads, shape.size), (shape.kv_heads, value_size)
    return [_normal(shape.batch, shape.keys, *x) for x in heads_and_sizes]


def _name(shape: Problem, *more: str) -> str:
    return ", ".join(
        [f"{shape.batch}, {shape.keys}, {shape.heads}/{shape.kv_heads}, {shape.size}", *filter(None, more)]
    )


def _cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def _flash(*tensors: Tensor, **options: Any) -> Tensor:
    from flash_attn.cute.interface import flash_attn_func, flash_attn_varlen_func

    return (flash_attn_varlen_func if "page_table" in options else flash_attn_func)(*tensors, **options)[0]


def _exact(
    q: Tensor, k: Tensor, v: Tensor, behind: Tensor | None, window: int = 0, softcap: int = 0, sinks: Any = None
) -> Tensor:
    """One sequence in float64. If it is causal, `behind` says how far each key lies behind each query."""
    q, k, v = (x.double() for x in (q, k, v))
    scores = torch.einsum("rhgd,khd->hgrk", q.unflatten(1, (k.shape[1], -1)), k) / math.sqrt(q.shape[-1])
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    if behind is not None:
        scores = scores.masked_fill((behind < 0) | (behind > (window or len(k))), -math.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks.double().view(k.shape[1], -1, 1, 1))
    return torch.einsum("hgrk,khd->rhgd", (scores - lse).exp(), v).flatten(1, 2)


def training_case(shape: Problem, all_peers: bool) -> Case:
    """Forward and backward together, which count as 3.5 forward passes."""

    def trained(forward: Callable[..., Any]) -> Callable[..., Any]:
        def step(*inputs: Tensor) -> tuple[Tensor, ...]:
            leaves = [x.detach().requires_grad_() for x in inputs[:3]]
            return torch.autograd.grad(forward(*leaves, causal=shape.causal), leaves, inputs[3])

        return step

    def error(grads: tuple[Tensor, ...], *inputs: Tensor) -> float:
        """The worst of the three, on the first GQA group of the last sequence."""
        group, positions = shape.heads // shape.kv_heads, torch.arange(shape.keys, device="cuda")
        *leaves, grad_out = (
            x[-1, :, :n].double().requires_grad_() for x, n in zip(inputs, (group, 1, 1, group), strict=True)
        )
        for rows in positions.split(2048):
            behind = rows[:, None] - positions if shape.causal else None
            _exact(leaves[0][rows], leaves[1], leaves[2], behind).backward(grad_out[rows].detach())
        pairs = zip(grads, leaves, strict=True)
        return max(relative_error(grad[-1, :, : x.shape[1]], x.grad) for grad, x in pairs if x.grad is not None)

    rows, key_rows = (shape.batch * shape.keys * n for n in (shape.heads, shape.kv_heads))
    return Case(
        "attention-training",
        _name(shape, "causal" * shape.causal),
        flops=3.5 * (2 if shape.causal else 4) * rows * shape.keys * shape.size,
        bytes=2 * 6 * (rows + key_rows) * shape.size,
        make_inputs=lambda: (*_qkv(shape, shape.size), _normal(shape.batch, shape.keys, shape.heads, shape.size)),
        contenders={OURS: trained(cutekit.attention), "cuDNN": trained(_cudnn)}
        | ({_FLASH: trained(_flash)} if all_peers else {}),
        error=error,
        tolerance=8e-3,
    )


def variant_case(shape: Problem, variant: dict[str, int], all_peers: bool) -> Case:
    """Only the scores that the mask leaves count as work."""
    window, softcap, value_size = variant.get("window", 0), variant.get("softcap", 0), variant.get("V of", shape.size)
    options: dict[str, Any] = {
        "causal": True,
        "softcap": float(softcap),
        "window_size": (window, 0) if window else (None, None),
    }

    def error(result: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> float:
        rows = torch.linspace(0, shape.keys - 1, _CHECKED_ROWS, device="cuda").long()
        behind = rows[:, None] - torch.arange(shape.keys, device="cuda")
        expected = _exact(q[-1, rows], k[-1], v[-1], behind, window, softcap, sinks)
        norms = expected.norm(dim=(1, 2), keepdim=True)
        return relative_error(result[-1, rows] / norms, expected / norms)

    contenders: dict[str, Callable[..., Any]] = {OURS: lambda *x: cutekit.attention(*x[:3], sinks=x[3], **options)}
    if all_peers:
        contenders[_FLASH] = lambda *x: _flash(*x[:3], learnable_sink=x[3], **options)
    if not (all_peers and (window or softcap)):
        contenders["cuDNN" + ", plain causal" * bool(window or softcap)] = lambda *x: _cudnn(x[0], x[1], x[2], True)
    seen = min(window + 1, shape.keys) if window else shape.keys
    scores, sizes = shape.batch * shape.heads * seen * (shape.keys - seen / 2), shape.size + value_size
    return Case(
        "attention-variants",
        _name(shape, *(name if name == "sinks" else f"{name} {n}" for name, n in variant.items())),
        flops=2 * scores * sizes,
        bytes=2 * shape.batch * shape.keys * (shape.heads + shape.kv_heads) * sizes,
        make_inputs=lambda: (*_qkv(shape, value_size), _normal(shape.heads) if "sinks" in variant else None),
        contenders=contenders,
        error=error,
        tolerance=5e-3,
    )


def paged_case(shape: Problem, page_size: int, all_peers: bool) -> Case:
    """One query for each sequence, over shuffled pages. Lengths are uniform, and only keys in use count as bytes."""
    rng, pages = random.Random(0), shape.keys // page_size
    lengths = [rng.randint(1, shape.keys) for _ in range(shape.batch)]

    def make_inputs() -> tuple[Tensor, ...]:
        pools = (_normal(shape.batch * pages, page_size, shape.kv_heads, shape.size) for _ in range(2))
        table = torch.randperm(shape.batch * pages, device="cuda").int().view(shape.batch, pages)
        return (
            _normal(shape.batch, 1, shape.heads, shape.size),
            *pools,
            table,
            torch.tensor(lengths, device="cuda").int(),
        )

    def error(result: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor, _: Tensor) -> float:
        def expected(i: int) -> Tensor:
            keys, values = (x[table[i].long()].flatten(0, 1)[: lengths[i]] for x in (k, v))
            return _exact(q[i], keys, values, None)

        return max(relative_error(result[i], expected(i)) for i in range(0, shape.batch, max(shape.batch // 8, 1)))

    def dense(q: Tensor, *pools: Tensor) -> Tensor:
        k, v = (x.view(shape.batch, shape.keys, *x.shape[2:])[:, : sum(lengths) // shape.batch] for x in pools[:2])
        return _cudnn(q, k, v, causal=False)

    def paged(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *x: function(*x[:3], page_table=x[3], seqused_k=x[4])

    return Case(
        "attention-paged",
        _name(shape, f"pages of {page_size}"),
        flops=4 * sum(lengths) * shape.heads * shape.size,
        bytes=4 * (sum(lengths) * shape.kv_heads + shape.batch * shape.heads) * shape.size,
        make_inputs=make_inputs,
        contenders={OURS: paged(cutekit.attention)}
        | ({_FLASH: paged(_flash)} if all_peers else {"cuDNN, dense": dense}),
        error=error,
        tolerance=5e-3,
    )


def cases(all_peers: bool) -> Iterator[Case]:
    """With `all_peers`, FlashAttention-4 runs too, and a ratio is against the fastest peer that does the same work."""
    yield from (training_case(shape, all_peers) for shape in TRAINING)
    yield from (variant_case(shape, variant, all_peers) for shape, variant in VARIANTS)
    yield from (paged_case(shape, page_size, all_peers) for shape, page_size in PAGED)
