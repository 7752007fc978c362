"""`cutekit.attention`."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.attention.operands import Operands
from cutekit.ops._call_path import needs_dispatcher
from cutekit.ops._tensors import as_number, check_dense
from cutekit.ops.attention._call import ATTENTION
from cutekit.ops.attention._operator import Settings, call


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    q_descale: Tensor | float | None = None,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
    window_size: Sequence[int | None] = (None, None),
    softcap: float | None = 0.0,
    sinks: Tensor | None = None,
    page_table: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    fast_accum: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns `softmax(softmax_scale * q @ k.T) @ v` for each head, with FlashAttention's conventions.

    Args:
        q, k, v: (batch, sequence, heads, size), or (total, heads, size) with `cu_seqlens`. All are bfloat16, float16
            or float8_e4m3fn, which gives bfloat16; or k and v alone are FP8. Sizes are multiples of 8 up to 256, and
            v may have its own. Query heads may share KV heads (GQA).
        causal: the last query sees every key, and each one before it sees one fewer. A query with no key gives zeros.
        softmax_scale: `size ** -0.5` by default.
        q_descale, k_descale, v_descale: factors of q, k and v: numbers, or float32 tensors of one element or of
            (batch, KV heads).
        cu_seqlens_q, cu_seqlens_k: int32 (batch + 1,), each sequence's start and then the end of the last.
        max_seqlen_q, max_seqlen_k: optional bounds on the lengths. They can change the speed, but never the keys seen.
        return_lse: also return the log-sum-exp of the scaled scores and the sink, as float32 (batch, heads, sequence)
            or (heads, total). It is -inf for a query with neither.
        window_size: the keys seen to the left and to the right of the diagonal. None or -1 is unlimited.
        softcap: if positive, each scaled score x becomes `softcap * tanh(x / softcap)`.
        sinks: (heads,), one more logit for each query head, which has no value.
        page_table: int32 (batch, pages). k and v are then (pool, page size, heads, size).
        seqused_q, seqused_k: int32 (batch,), where each sequence's queries and keys end. Later queries give zeros.
        leftpad_k: int32 (batch,), the keys to skip at the start. They count towards `seqused_k`.
        out: where to write the result.
        deterministic: sum the gradient of q in a fixed order, as under `torch.use_deterministic_algorithms`.
        fast_accum: False makes FP8 queries use the 16-bit tensor cores, whose sums are not cut short.
    """
    descales, factors = [], []
    for name, x in (("q_descale", q_descale), ("k_descale", k_descale), ("v_descale", v_descale)):
        is_number = x is not None and not isinstance(x, Tensor)
        descales.append(None if is_number else x)
        factors.append(_number(name, x) if is_number else 1.0)
    inputs = Operands._make(
        (q, k, v, cu_seqlens_q, cu_seqlens_k, *descales, sinks, page_table, seqused_q, seqused_k, leftpad_k, out, None)
    )
    bounds, scales = (max_seqlen_q, max_seqlen_k), (factors[0] * factors[1], factors[2])
    settings = settings_for(
        softmax_scale, causal, window_size, softcap, scales, bounds, return_lse, deterministic, fast_accum
    )
    is_ready = not torch.compiler.is_compiling() and type(q) is Tensor and not q.is_nested and q.dim()
    done = ATTENTION.repeat(inputs, settings.numbers(q), settings.options()) if is_ready else None
    if done is None:
        check_dense(inputs._asdict(), required=["q", "k", "v"])
        if needs_dispatcher(inputs):
            done = call(inputs, settings)
        else:
            done = ATTENTION.run(inputs, settings.numbers(q), settings.options())
    return (done[-2], done[-1]) if return_lse else done[-2]


def settings_for(
    scale: Any,
    causal: Any,
    window_size: Any,
    softcap: Any,
    factors: tuple[float, float] = (1.0, 1.0),
    bounds: tuple[Any, Any] = (None, None),
    return_lse: Any = False,
    deterministic: Any = False,
    fast_accum: Any = True,
) -> Settings:
    """Checks the arguments that are not tensors. `factors` are those of the scores and of the output."""
    return Settings(
        None if scale is None else _number("softmax_scale", scale),
        *factors, bool(causal), _bound("max_seqlen_k", bounds[1]), bool(return_lse),
        *_window(window_size), _softcap(softcap), _bound("max_seqlen_q", bounds[0]), bool(deterministic),
        bool(fast_accum),
    )  # fmt: skip


def _number(name: str, value: Any) -> float:
    if not -math.inf < as_number(name, value) < math.inf:
        raise ValueError(f"{name} is {value}. Pass a finite number.")
    return float(value)


def _bound(name: str, value: Any) -> Any:
    if value is None or isinstance(value, int | torch.SymInt):
        return value
    if not isinstance(value, Integral):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass an int, or leave it out.")
    return int(value)


def _softcap(value: Any) -> float:
    if value is None or type(value) is float and value == 0.0:
        return 0.0
    if (cap := _number("softcap", value)) and not 1e-20 <= cap <= 1e20:
        raise ValueError(f"softcap is {value}. Pass a positive number from 1e-20 to 1e20, or 0 for none.")
    return cap


def _window(window: Any) -> tuple[int, int]:
    """Each side's keys, with -1 for unlimited."""
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window_size is {window!r}. Pass (left, right), such as (1023, 0) for the last 1024 keys.")
    left, right = (-1 if side is None else _bound("A side of window_size", side) for side in window)
    if left < -1 or right < -1:
        raise ValueError(f"window_size is {window!r}. Each side is a count of keys, or None or -1 for unlimited.")
    return left, right
