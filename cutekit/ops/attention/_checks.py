"""Checks the arguments of `cutekit.attention` from their shapes and types alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.attention.operands import Operands
from cutekit.ops._tensors import common_device, dtype_name

HEAD_SIZES = (64, 128, 256)
OUT_TYPES = {torch.bfloat16: torch.bfloat16, torch.float16: torch.float16, torch.float8_e4m3fn: torch.bfloat16}
DESCALES = ("q_descale", "k_descale", "v_descale")
MAX_COUNT = 2**30  # The kernel counts rows and keys, and adds two such counts, in 32 bits.


class Problem(NamedTuple):
    """The sizes of a call. If lengths vary, `queries` and `keys` are totals over the batch."""

    dtype: torch.dtype
    varies: bool
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (self.heads, self.queries) if self.varies else (self.batch, self.heads, self.queries)


def check(inputs: Operands) -> Problem:
    """The sizes, or an error that says what is wrong."""
    common_device(inputs._asdict())
    q, k, v = inputs.q, inputs.k, inputs.v
    if q.dtype not in OUT_TYPES or not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v are {', '.join(dtype_name(x.dtype) for x in (q, k, v))}. "
            "Give all three one type: bfloat16, float16 or float8_e4m3fn."
        )
    varies = inputs.cu_seqlens_q is not None or inputs.cu_seqlens_k is not None
    _check_shapes(q, k, v, varies)
    batch = _sequences(inputs.cu_seqlens_q, inputs.cu_seqlens_k) if varies else q.shape[0]
    problem = Problem(q.dtype, varies, batch, q.shape[-3], k.shape[-3], q.shape[-2], k.shape[-2], q.shape[-1])
    for name in DESCALES:
        if (descale := getattr(inputs, name)) is not None:
            _check_descale(name, descale, problem)
    return problem


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, varies: bool) -> None:
    def refuse(way_out: str) -> ValueError:
        return ValueError(f"q is {tuple(q.shape)}, k is {tuple(k.shape)} and v is {tuple(v.shape)}. {way_out}")

    if not q.dim() == k.dim() == v.dim() == (3 if varies else 4):
        raise refuse("Pass (batch, sequence, heads, size), or (total, heads, size) together with cu_seqlens.")
    if k.shape != v.shape:
        raise refuse("Give k and v the same shape.")
    if q.shape[-1] != k.shape[-1] or q.shape[:-3] != k.shape[:-3]:
        raise refuse("Give them the same head size." if varies else "Give them the same batch and head size.")
    if q.shape[-1] not in HEAD_SIZES:
        raise ValueError(
            f"The head size is {q.shape[-1]}, and attention has kernels for 64, 128 and 256. "
            "Pad a smaller head with zeros, and pass the softmax_scale of its true size."
        )
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise refuse(
            f"The {q.shape[-2]} query heads must be a multiple of the {k.shape[-2]} KV heads. "
            "Heads come after the sequence; transpose(1, 2) converts from torch's order without a copy."
        )


def _sequences(query_starts: Tensor | None, key_starts: Tensor | None) -> int:
    if query_starts is None or key_starts is None:
        raise ValueError("Only one of cu_seqlens_q and cu_seqlens_k is given. Pass both; they may be one tensor.")
    for name, starts in (("cu_seqlens_q", query_starts), ("cu_seqlens_k", key_starts)):
        if starts.dtype != torch.int32:
            raise TypeError(f"{name} is {dtype_name(starts.dtype)}. Convert it with .int().")
    if query_starts.dim() != 1 or query_starts.shape != key_starts.shape or query_starts.shape[0] == 0:
        raise ValueError(
            f"cu_seqlens_q is {tuple(query_starts.shape)} and cu_seqlens_k is {tuple(key_starts.shape)}. "
            "Give each the shape (batch + 1,): every sequence's start, and then the end of the last."
        )
    return query_starts.shape[0] - 1


def _check_descale(name: str, descale: Tensor, problem: Problem) -> None:
    if descale.dtype != torch.float32:
        raise TypeError(f"{name} is {dtype_name(descale.dtype)}. Convert it with .float().")
    full = problem.batch, problem.kv_heads
    fits = descale.dim() == 2 and all(x == 1 or x == y for x, y in zip(descale.shape, full, strict=True))
    if descale.numel() != 1 and not fits:
        raise ValueError(f"{name} is {tuple(descale.shape)}. Pass one number, or (batch, KV heads), here {full}.")
