"""Attention forward, on plain batches. The peers run in bfloat16 throughout, since neither has FP8 on Hopper."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import cutekit
from cutekit._bench._measure import OURS, Case, relative_error

_CHECKED_ROWS = 64


class Problem(NamedTuple):
    """`queries` is None if there are as many as keys."""

    batch: int
    keys: int
    heads: int
    kv_heads: int
    size: int
    causal: bool
    queries: int | None = None


SHAPES = [
    *(Problem(1, length, 6, 1, 128, True) for length in (1024, 4096, 16384, 65536)),
    Problem(4, 4096, 32, 8, 128, True),
    Problem(2, 8192, 16, 16, 128, False),
    Problem(4, 4096, 32, 32, 64, False),
]
# The problems on which AMD's Composable Kernel reports its FP8 attention.
PREFILL_SHAPES = [
    *(Problem(1, 1024 << doublings, 6, 1, 128, True) for doublings in range(8)),
    Problem(1, 65536, 16, 1, 128, True),
    Problem(1, 37200, 40, 40, 128, False),
]
DECODE_SHAPES = [Problem(batch, keys, 32, 8, 128, False, 1) for batch, keys in ((1, 4096), (1, 65536), (64, 4096))]


def operands(shape: Problem, fp8: bool) -> tuple[Tensor, ...]:
    """Random normal q, k and v. For FP8, their e4m3 forms, descales and sequence starts follow."""
    sizes = [(shape.queries or shape.keys, shape.heads), *[(shape.keys, shape.kv_heads)] * 2]
    plain = [torch.randn(shape.batch, *size, shape.size, dtype=torch.bfloat16, device="cuda") for size in sizes]
    if not fp8:
        return tuple(plain)
    descales = [x.abs().max().float() / torch.finfo(torch.float8_e4m3fn).max for x in plain]
    quantized = [(x.float() / descale).to(torch.float8_e4m3fn) for x, descale in zip(plain, descales, strict=True)]
    starts = torch.arange(shape.batch + 1, dtype=torch.int32, device="cuda") * shape.keys
    return *plain, *quantized, *descales, starts


def error(shape: Problem, result: Tensor, *inputs: Tensor) -> float:
    """Against float64, on rows from all along the last sequence."""
    q, k, v = (x[-1].double() for x in inputs[3:6] or inputs)
    if descales := inputs[6:9]:
        q, k, v = q * descales[0], k * descales[1], v * descales[2]
    rows = torch.linspace(0, len(q) - 1, _CHECKED_ROWS, device=q.device).long()
    scores = torch.einsum("rhgd,khd->hgrk", q[rows].unflatten(1, (shape.kv_heads, -1)), k) / math.sqrt(shape.size)
    if shape.causal:
        scores.masked_fill_(torch.arange(len(k), device=q.device) > rows[:, None] + len(k) - len(q), -math.inf)
    expected = torch.einsum("hgrk,khd->rhgd", scores.softmax(-1), v).flatten(1, 2)
    # Early rows average few keys, and would outweigh the rest.
    norms = expected.norm(dim=(1, 2), keepdim=True)
    return relative_error(result.view(inputs[0].shape)[-1, rows] / norms, expected / norms)


def case(group: str, shape: Problem, all_peers: bool) -> Case:
    """One problem. The group's name says whether it is in FP8, and whether it goes through `cu_seqlens`."""
    fp8, causal, queries = "fp8" in group, shape.causal, shape.queries or shape.keys

    def ours(*inputs: Tensor) -> Any:
        if not fp8:
            return cutekit.attention(*inputs, causal=causal)
        options: dict[str, Any] = dict(zip(("q_descale", "k_descale", "v_descale"), inputs[6:9], strict=True))
        if "varlen" not in group:
            return cutekit.attention(*inputs[3:6], causal=causal, **options)
        packed = (x.flatten(0, 1) for x in inputs[3:6])
        return cutekit.attention(*packed, causal=causal, cu_seqlens_q=inputs[9], cu_seqlens_k=inputs[9], **options)

    def cudnn(*inputs: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in inputs[:3])
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    def flash(*inputs: Tensor) -> Any:
        from flash_attn.cute.interface import flash_attn_func

        return flash_attn_func(*inputs[:3], causal=causal)

    lengths = f"{queries} of {shape.keys}" if shape.queries else shape.keys
    rows, key_rows = shape.batch * queries * shape.heads, shape.batch * shape.keys * shape.kv_heads
    return Case(
        group,
        f"{shape.batch}, {lengths}, {shape.heads}/{shape.kv_heads}, {shape.size}{', causal' * causal}",
        flops=(2 if causal else 4) * rows * shape.keys * shape.size,
        bytes=((rows + 2 * key_rows) * (1 if fp8 else 2) + 2 * rows) * shape.size,
        make_inputs=lambda: operands(shape, fp8),
        contenders={OURS: ours, "cuDNN": cudnn, **({"FlashAttention-4": flash} if all_peers else {})},
        error=lambda result, *inputs: error(shape, result, *inputs),
        tolerance=4e-2 if fp8 else 5e-3,
    )


def cases(all_peers: bool) -> Iterator[Case]:
    """With `all_peers`, FlashAttention-4 runs too, and a ratio is against the faster peer."""
    groups = {
        "attention": SHAPES,
        "attention-decode": DECODE_SHAPES,
        "attention-fp8": [shape for shape in SHAPES if shape.keys >= 8192],
        "attention-fp8-prefill": PREFILL_SHAPES,
        "attention-fp8-varlen": PREFILL_SHAPES,
    }
    return (case(group, shape, all_peers) for group, shapes in groups.items() for shape in shapes)
