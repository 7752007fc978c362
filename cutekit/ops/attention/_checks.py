"""Checks the arguments of `cutekit.attention` from their shapes and types alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.attention.operands import Operands
from cutekit._kernels.attention.sinks import SINK_TYPES
from cutekit.ops._tensors import common_device, dtype_name

MAX_HEAD_SIZE, HEAD_STEP = 256, 8
OUT_TYPES = {torch.bfloat16: torch.bfloat16, torch.float16: torch.float16, torch.float8_e4m3fn: torch.bfloat16}
DESCALES = ("q_descale", "k_descale", "v_descale")
PER_SEQUENCE = ("seqused_q", "seqused_k", "leftpad_k")
MAX_COUNT = 2**30  # The kernel counts rows and keys, and adds two such counts, in 32 bits.


class Problem(NamedTuple):
    """The sizes of a call. `queries` and `keys` are the rows of one batch entry or, if they are packed, of all."""

    dtype: torch.dtype
    cache_dtype: torch.dtype
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    packed_queries: bool = False
    packed_keys: bool = False
    page_size: int = 0  # 0 unless K and V are paged
    has_seqused_k: bool = False
    has_leftpad_k: bool = False

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def clips_keys(self) -> bool:
        """Whether K and V have rows that are not in use, which TMA must not load."""
        return bool(self.packed_keys or self.has_seqused_k or self.has_leftpad_k or self.page_size)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*(() if self.packed_queries else (self.batch,)), self.queries, self.heads, self.value_size)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (self.heads, self.queries) if self.packed_queries else (self.batch, self.heads, self.queries)


def check(inputs: Operands) -> Problem:
    """The sizes, or an error that says what is wrong."""
    common_device(inputs._asdict())
    q, k, v, table = inputs.q, inputs.k, inputs.v, inputs.page_table
    check_types(q.dtype, k.dtype, v.dtype)
    for name in ("cu_seqlens_q", "cu_seqlens_k", "page_table", *PER_SEQUENCE):
        if (x := getattr(inputs, name)) is not None and x.dtype != torch.int32:
            raise TypeError(f"{name} is {dtype_name(x.dtype)}. Convert it with .int().")
    _check_shapes(inputs)
    check_sizes(q.shape[-1], v.shape[-1], q.shape[-2], k.shape[-2])
    batch, keys = _batch(inputs), k.shape[-3] * (1 if table is None else table.shape[1])
    problem = Problem(
        q.dtype, k.dtype, batch, q.shape[-3], keys, q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1],
        q.dim() == 3, k.dim() == 3, 0 if table is None else k.shape[1],
        inputs.seqused_k is not None, inputs.leftpad_k is not None,
    )  # fmt: skip
    for name in DESCALES:
        if (descale := getattr(inputs, name)) is not None:
            _check_descale(name, descale, problem)
    if inputs.sinks is not None:
        _check_sinks(inputs.sinks, problem.heads)
    if (out := inputs.out) is not None and (out.shape != problem.out_shape or out.dtype != OUT_TYPES[q.dtype]):
        raise ValueError(
            f"out is {dtype_name(out.dtype)} {tuple(out.shape)}, and the result is {dtype_name(OUT_TYPES[q.dtype])} "
            f"{problem.out_shape}. Pass such a tensor, or leave out unset."
        )
    return problem


def check_types(q: torch.dtype, k: torch.dtype, v: torch.dtype) -> None:
    """Refuses types that have no kernel."""
    if q not in OUT_TYPES or k != v or k not in (q, torch.float8_e4m3fn):
        raise TypeError(
            f"q, k and v are {', '.join(map(dtype_name, (q, k, v)))}. Give all three one type: bfloat16, float16 or "
            "float8_e4m3fn. Under 16-bit queries, k and v may also both be float8_e4m3fn."
        )


def check_sizes(head_size: int, value_size: int, heads: int, kv_heads: int) -> None:
    """Refuses heads that have no kernel."""
    for name, size in (("head size", head_size), ("head size of v", value_size)):
        if not 0 < size <= MAX_HEAD_SIZE or size % HEAD_STEP:
            raise ValueError(
                f"The {name} is {size}, and attention takes multiples of {HEAD_STEP} up to {MAX_HEAD_SIZE}. "
                "Pad a smaller head with zeros, and pass the softmax_scale of its true size."
            )
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"The {heads} query heads must be a multiple of the {kv_heads} KV heads. "
            "Heads come after the sequence; transpose(1, 2) converts from torch's order without a copy."
        )


def _check_shapes(inputs: Operands) -> None:
    q, k, v, table = inputs.q, inputs.k, inputs.v, inputs.page_table

    def refuse(way_out: str) -> ValueError:
        return ValueError(f"q is {tuple(q.shape)}, k is {tuple(k.shape)} and v is {tuple(v.shape)}. {way_out}")

    packed = inputs.cu_seqlens_q is not None, inputs.cu_seqlens_k is not None
    if table is not None and (packed[1] or k.dim() != 4):
        raise refuse("With page_table, pass k and v as (pool, page size, heads, size), and their lengths as seqused_k.")
    if q.dim() == k.dim() == 3 and packed[0] != packed[1]:
        raise ValueError("Only one of cu_seqlens_q and cu_seqlens_k is given. Pass both; they may be one tensor.")
    if (q.dim(), k.dim(), v.dim()) != (4 - packed[0], 4 - packed[1], 4 - packed[1]):
        raise refuse("Pass (batch, sequence, heads, size), or (total, heads, size) together with cu_seqlens.")
    if k.shape[:-1] != v.shape[:-1]:
        raise refuse("Give k and v the same shape, apart from the head size.")
    if q.shape[-1] != k.shape[-1]:
        raise refuse("Give q and k the same head size.")
    if table is not None and table.dim() != 2:
        raise ValueError(f"page_table is {tuple(table.shape)}. Pass (batch, pages): each sequence's pages in order.")


def _batch(inputs: Operands) -> int:
    """The number of sequences, on which every tensor that has one must agree."""
    batches = []
    for name, x, starts in (("q", inputs.q, inputs.cu_seqlens_q), ("k", inputs.k, inputs.cu_seqlens_k)):
        if starts is None:
            is_paged = name == "k" and inputs.page_table is not None
            batches.append(("page_table", inputs.page_table.shape[0]) if is_paged else (name, x.shape[0]))
        elif starts.dim() != 1 or starts.shape[0] == 0:
            raise ValueError(
                f"cu_seqlens_{name} is {tuple(starts.shape)}. "
                "Give it the shape (batch + 1,): every sequence's start, and then the end of the last."
            )
        else:
            batches.append((f"cu_seqlens_{name}, as (batch + 1,),", starts.shape[0] - 1))
    (first, batch), (second, other) = batches
    if batch != other:
        raise ValueError(f"{first} has {batch} sequences and {second} has {other}. Give them the same batch.")
    for name in PER_SEQUENCE:
        if (x := getattr(inputs, name)) is not None and x.shape != (batch,):
            raise ValueError(f"{name} is {tuple(x.shape)}. Pass one length for each sequence, here ({batch},).")
    return batch


def _check_descale(name: str, descale: Tensor, problem: Problem) -> None:
    if descale.dtype != torch.float32:
        raise TypeError(f"{name} is {dtype_name(descale.dtype)}. Convert it with .float().")
    full = problem.batch, problem.kv_heads
    fits = descale.dim() == 2 and all(x == 1 or x == y for x, y in zip(descale.shape, full, strict=True))
    if descale.numel() != 1 and not fits:
        raise ValueError(f"{name} is {tuple(descale.shape)}. Pass one number, or (batch, KV heads), here {full}.")


def _check_sinks(sinks: Tensor, heads: int) -> None:
    if dtype_name(sinks.dtype) not in SINK_TYPES:
        raise TypeError(f"sinks is {dtype_name(sinks.dtype)}. Pass one of {', '.join(SINK_TYPES)}.")
    if sinks.shape != (heads,):
        raise ValueError(f"sinks is {tuple(sinks.shape)}. Pass one logit for each query head, here ({heads},).")
