"""`cutekit.gemm`: its arguments in all the forms that callers pass them, and the choice of a way to run it."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from cutekit._gemm import GemmConfig
from cutekit.ops import _gemm_operator
from cutekit.ops._gemm_call import run
from cutekit.ops._gemm_checks import Inputs
from cutekit.ops._tensors import PLAIN_TYPES

_NAMES = (*Inputs._fields, "out")


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Tensor | None = None,
    activation: str | Callable[[Any], Any] | None = None,
    scale_a: Tensor | float | None = None,
    scale_b: Tensor | float | None = None,
    fast_accum: bool = False,
    config: GemmConfig | str | None = None,
) -> Tensor:
    """Returns `activation(alpha * a @ b + beta * c + bias)`, summed in float32 or wider and rounded once.

    Args:
        a, b: (..., M, K) and (..., K, N) as in `torch.matmul`, with any strides. float32 uses TF32 only if
            `torch.backends.cuda.matmul.fp32_precision` allows it.
        out: where to put the result. It may be `c` itself, but overlap no other input.
        out_dtype: float16, bfloat16 or float32, except that float64 operands give float64. The default is the
            operands' type, or bfloat16 for FP8.
        c, bias: anything that broadcasts to the result. With `beta=0`, `c` is not read.
        activation: "relu", "gelu", "gelu_tanh", "silu", or a DSL function from one Float32 to another.
        scale_a, scale_b: float32 factors of `a` and `b`: scalars; (M, 1) and (1, N); or, for FP8,
            (M, ⌈K/128⌉) and (⌈K/128⌉, ⌈N/128⌉).
        fast_accum: leaves FP8 sums in the tensor cores, which lose accuracy as K grows.
        config: None for the cost model's choice, "autotune", or a `cutekit.gemm_sm90.Config` or its sm100 twin.
    """
    tensors: tuple[Any, ...] = a, b, scale_a, scale_b, c, bias, out
    options = out_dtype, activation, fast_accum, config
    is_normal = type(alpha) is float and type(beta) is float and beta and a is not None and b is not None
    given = (a, b) if scale_a is scale_b is c is bias is out is None else tensors
    if is_normal and _are_plain(given) and a.ndim > 1 and b.ndim > 1:
        return run(tensors, alpha, beta, options)
    tensors, alpha, beta = normalize(tensors, alpha, beta)
    tensors, added = as_matrices(tensors)
    product = (run if _are_plain(tensors) else _gemm_operator.call)(tensors, alpha, beta, options)
    return out if out is not None else product.squeeze(added) if added else product


def _are_plain(tensors: tuple[Any, ...]) -> bool:
    """Whether a call can do without torch's dispatcher, which costs more than all the rest of it."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    for x in tensors:
        if x is not None and (
            type(x) not in PLAIN_TYPES or x.layout is not torch.strided or x.requires_grad and torch.is_grad_enabled()
        ):
            return False
    return True


def normalize(tensors: tuple[Any, ...], alpha: Any, beta: Any) -> tuple[tuple[Any, ...], float, float]:
    """Folds scales that are Python numbers into alpha, and drops `c` if beta is 0."""
    a, b, scale_a, scale_b, c, bias, out = tensors
    alpha, beta = _number("alpha", alpha), _number("beta", beta)
    if scale_a is not None and not isinstance(scale_a, Tensor):
        alpha, scale_a = alpha * _number("scale_a", scale_a), None
    if scale_b is not None and not isinstance(scale_b, Tensor):
        alpha, scale_b = alpha * _number("scale_b", scale_b), None
    tensors = a, b, scale_a, scale_b, c if beta else None, bias, out
    for name, x in zip(_NAMES, tensors, strict=True):
        if (x is not None or name in ("a", "b")) and not (isinstance(x, Tensor) and x.layout is torch.strided):
            kind = x.layout if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{name} is a {kind}. Pass a dense torch.Tensor.")
    return tensors, alpha, beta


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(
            f"{name} is a {type(value).__name__}. Pass a number, or a float32 tensor as scale_a or scale_b."
        )
    return float(value)


def as_matrices(tensors: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Makes a vector `a` one row and a vector `b` one column. Also returns the dimensions that the result gained."""
    a, b, scale_a, scale_b, *like_result = tensors
    added = (-1,) * (b.dim() == 1) + (-2,) * (a.dim() == 1)
    for dim in added:
        like_result = [x if x is None or x.dim() < -dim - 1 else x.unsqueeze(dim) for x in like_result]
    return (a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b, scale_a, scale_b, *like_result), added
