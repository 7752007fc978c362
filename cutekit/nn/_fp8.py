"""Linear layers in FP8: training from 16-bit or float32 weights, and inference from a checkpoint's FP8 ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekit.ops._tensors import HALF_TYPES
from cutekit.ops.gemm import gemm
from cutekit.ops.linear._api import autocast
from cutekit.ops.linear._fp8 import direct_fp8_linear
from cutekit.ops.quantize import quantize

_E4M3 = torch.float8_e4m3fn


class _Recipe(NamedTuple):
    """The granularities of activations and gradients, and of weights; and the gradients' type."""

    rows: str
    weights: str
    gradient_type: torch.dtype = _E4M3


# One scale for a whole gradient leaves it a wide range to cover, which takes e5m2.
RECIPES = {
    "tensor": _Recipe("tensor", "tensor", torch.float8_e5m2),
    "row": _Recipe("row", "row"),
    "block": _Recipe("1x128", "128x128"),
}


def check_recipe(recipe: Any) -> None:
    """Refuses what is not the name of an FP8 recipe."""
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ValueError(f"The FP8 recipe is {recipe!r}. Use one of {', '.join(map(repr, RECIPES))}.")


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, recipe: str = "block") -> Tensor:
    """`cutekit.linear` with all three products of training in FP8. `recipe` is "tensor", "row" or "block"."""
    check_recipe(recipe)
    (x,) = autocast(x)
    rows, tensors = x.reshape(-1, x.shape[-1]), (x, weight, bias)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        out = _Fp8Linear.apply(rows, weight, bias, recipe)
    else:
        out = _product(quantize(rows, RECIPES[recipe].rows), quantize(weight, RECIPES[recipe].weights), x.dtype, bias)
    return out.view(*x.shape[:-1], weight.shape[0])


def checkpoint_linear(x: Tensor, weight: Tensor, weight_scale_inv: Tensor, bias: Tensor | None) -> Tensor:
    """A layer whose FP8 `weight`, times `weight_scale_inv` for each 128×128 block, is the real one."""
    if torch._C._is_any_autocast_enabled():
        (x,) = autocast(x)
    if (out := direct_fp8_linear(x, weight, weight_scale_inv, bias)) is not None:
        return out
    rows = quantize(x.reshape(-1, x.shape[-1]), "1x128")
    return _product(rows, (weight, weight_scale_inv), x.dtype, bias).view(*x.shape[:-1], weight.shape[0])


def _product(left: Any, right: Any, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T`, where each is a quantised matrix and its scale."""
    (a, scale_a), (b, scale_b) = left, right
    return gemm(a, b.t(), scale_a=scale_a, scale_b=scale_b.t(), bias=bias, out_dtype=dtype)


def _both_ways(x: Tensor, granularity: str, wanted: tuple[bool, bool], dtype: torch.dtype = _E4M3) -> tuple[Any, Any]:
    """`x` quantised and `x.T` quantised, or a pair of None for one that is not `wanted`."""
    if all(wanted):
        both = quantize(x, granularity, dtype=dtype, transpose="both")
        return both[:2], both[2:]
    plain, transposed = (
        quantize(x, granularity, dtype=dtype, transpose=bool(i)) if wanted[i] else (None, None) for i in (0, 1)
    )
    return plain, transposed


class _Fp8Linear(torch.autograd.Function):
    """FP8 MMAs need K contiguous in both operands, so each tensor is quantised once for each product that reads it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, name: str) -> Tensor:
        recipe, (x_needs_grad, weight_needs_grad, *_) = RECIPES[name], ctx.needs_input_grad
        x8, x8_t = _both_ways(x, recipe.rows, (True, weight_needs_grad))
        weight8, weight8_t = _both_ways(weight, recipe.weights, (True, x_needs_grad))
        ctx.save_for_backward(*x8_t, *weight8_t)
        ctx.name, ctx.types = name, (x.dtype, weight.dtype)
        return _product(x8, weight8, x.dtype, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        recipe, needs, saved = RECIPES[ctx.name], ctx.needs_input_grad, ctx.saved_tensors
        grad8, grad8_t = _both_ways(grad, recipe.rows, (needs[0], needs[1]), recipe.gradient_type)
        return (
            _product(grad8, saved[2:], ctx.types[0]) if needs[0] else None,
            _product(grad8_t, saved[:2], ctx.types[1]) if needs[1] else None,
            grad.sum(0, dtype=torch.float32 if grad.dtype in HALF_TYPES else None) if needs[2] else None,
            None,
        )
