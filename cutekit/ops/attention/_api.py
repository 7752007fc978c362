"""`cutekit.attention`, and `torch.ops.cutekit.attention`."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.attention.operands import Operands
from cutekit.ops._call_path import needs_dispatcher
from cutekit.ops._dispatcher import Args, Rules, TorchOperator
from cutekit.ops._tensors import FP8_TYPES, NO_FP8_GRADIENT, as_number, check_dense
from cutekit.ops.attention._call import ATTENTION, Options
from cutekit.ops.attention._checks import OUT_TYPES, check

_NO_BACKWARD = "cutekit.attention has no backward pass. Call it under torch.no_grad(), or detach its inputs."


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
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns `softmax(softmax_scale * q @ k.T) @ v` for each head, in q's shape. Forward only, on Hopper.

    Args:
        q, k, v: (batch, sequence, heads, size), or (total, heads, size) with `cu_seqlens`. All are bfloat16, float16
            or float8_e4m3fn, which gives bfloat16. The size is 64, 128 or 256. Query heads may share KV heads.
        causal: the last query sees every key, and each one before it sees one fewer. A query with no key gives zeros.
        softmax_scale: `size ** -0.5` by default.
        q_descale, k_descale, v_descale: factors of q, k and v: numbers, or float32 tensors of one element or of
            (batch, KV heads).
        cu_seqlens_q, cu_seqlens_k: int32 (batch + 1,), each sequence's start and then the end of the last.
        max_seqlen_q, max_seqlen_k: optional bounds on those lengths. They can change the speed, and nothing else.
        return_lse: also return the log-sum-exp of the scaled scores, as float32 (batch, heads, sequence) or
            (heads, total). It is -inf for a query with no key.
    """
    descales, factors = [], []
    for name, x in (("q_descale", q_descale), ("k_descale", k_descale), ("v_descale", v_descale)):
        is_number = x is not None and not isinstance(x, Tensor)
        descales.append(None if is_number else x)
        factors.append(_number(name, x) if is_number else 1.0)
    inputs = Operands(q, k, v, cu_seqlens_q, cu_seqlens_k, *descales)
    scale = None if softmax_scale is None else _number("softmax_scale", softmax_scale)
    for name, bound in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if bound is not None and not isinstance(bound, int | torch.SymInt | Integral):
            raise TypeError(f"{name} is a {type(bound).__name__}. Pass an int, or leave it out.")

    options, score_factor = Options(bool(causal), max_seqlen_k, bool(return_lse)), factors[0] * factors[1]
    is_ready = not torch.compiler.is_compiling() and type(q) is Tensor and not q.is_nested and q.dim()
    done = ATTENTION.repeat(inputs, _numbers(q, scale, score_factor, factors[2]), options) if is_ready else None
    if done is None:
        check_dense(inputs._asdict(), required=["q", "k", "v"])
        if needs_dispatcher(inputs):
            _check_no_gradient(inputs)
            check(inputs)
            done = _attention(*inputs[:-2], scale, score_factor, factors[2], *options[:3])
        else:
            done = ATTENTION.run(inputs, _numbers(q, scale, score_factor, factors[2]), options)
    *_, out, lse = done
    return (out, lse) if return_lse else out


def _number(name: str, value: Any) -> float:
    if not -math.inf < as_number(name, value) < math.inf:
        raise ValueError(f"{name} is {value}. Pass a finite number.")
    return float(value)


def _numbers(q: Tensor, scale: float | None, score_factor: float, out_factor: float) -> tuple[float, float]:
    size = q.shape[-1] if q.dim() else 0  # The checks will refuse a q that has no head size.
    return score_factor * (max(size, 1) ** -0.5 if scale is None else scale), out_factor


def _check_no_gradient(inputs: Operands) -> None:
    """FP8 tensors require a gradient if they were quantised from one that does. Only a backward pass refuses those."""
    for name, x in inputs._asdict().items():
        if x is not None and x.requires_grad and torch.is_grad_enabled() and x.dtype not in FP8_TYPES:
            raise NotImplementedError(f"{name} requires a gradient, and {_NO_BACKWARD}")


def _operands(args: Args) -> Operands:
    return Operands(*(getattr(args, name, None) for name in Operands._fields))


class _Attention(Rules):
    schema = (
        "attention(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? q_descale, "
        "Tensor? k_descale, Tensor? v_descale, float? scale, float score_factor, float out_factor, bool causal, "
        "SymInt? longest_keys, bool return_lse) -> (Tensor, Tensor)"
    )

    def run(self, args: Args) -> tuple[Tensor, Tensor]:
        numbers = _numbers(args.q, args.scale, args.score_factor, args.out_factor)
        options = Options(args.causal, args.longest_keys, args.return_lse)
        done = Operands(*ATTENTION.run(_operands(args), numbers, options))
        return done.out, done.lse if args.return_lse else args.q.new_empty(0, dtype=torch.float32)

    def fake(self, args: Args) -> tuple[Tensor, Tensor]:
        q, lse_shape = args.q, check(_operands(args)).lse_shape if args.return_lse else 0
        return q.new_empty(q.shape, dtype=OUT_TYPES[q.dtype]), q.new_empty(lse_shape, dtype=torch.float32)

    def flops(self, args: Args) -> int:
        """As torch counts its own attention: masked scores count too. Packed sequences count as equally long."""
        p = check(_operands(args))
        pairs = p.queries * p.keys // max(p.batch, 1) if p.varies else p.batch * p.queries * p.keys
        return 4 * pairs * p.heads * p.head_size

    def why_no_gradient(self, args: Args) -> str:
        return NO_FP8_GRADIENT if args.q.dtype in FP8_TYPES else _NO_BACKWARD


_attention = TorchOperator(_Attention())
