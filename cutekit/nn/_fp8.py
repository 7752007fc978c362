"""Linear layers in FP8: training from 16-bit or float32 weights, and inference from a checkpoint's FP8 ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekit.ops._call_path import ALIGNMENT
from cutekit.ops._tensors import HALF_TYPES
from cutekit.ops.gemm import gemm
from cutekit.ops.linear._api import autocast
from cutekit.ops.linear._layer import Weights, run_layer
from cutekit.ops.quantize import quantize

_E4M3 = torch.float8_e4m3fn
_NEITHER = None, None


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
    if not records_gradients(x, weight, bias):
        return _multiply(x, RECIPES[recipe].rows, (*quantize(weight, RECIPES[recipe].weights), bias))
    return _Fp8Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias, recipe).view(*x.shape[:-1], weight.shape[0])


def records_gradients(*tensors: Tensor | None) -> bool:
    """Whether autograd will follow a call on these."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def checkpoint_linear(x: Tensor, weights: Weights, *gating: Any) -> Tensor:
    """A layer whose FP8 weight, times its scale for each 128×128 block, is the real one.

    `gating` makes it a gate, and is the up projection's weights and the activation.
    """
    if torch._C._is_any_autocast_enabled():
        (x,) = autocast(x)
    out = run_layer(x, weights, *gating)
    return _multiply(x, "1x128", weights, *gating) if out is None else out


def fp8_gate(x: Tensor, gate: Weights, up: Weights, activation: str, name: str) -> Tensor:
    """A gated product whose weights are quantised at each call. It has no gradient."""
    recipe = RECIPES[name]
    gate8, up8 = ((*quantize(weight, recipe.weights), bias) for weight, _, bias in (gate, up))
    return _multiply(x, recipe.rows, gate8, up8, activation)


def _multiply(x: Tensor, granularity: str, weights: Any, up: Any = None, activation: str | None = None) -> Tensor:
    """Quantises `x`, and multiplies it by FP8 weights."""
    (q, scale), (weight, of_weight, bias) = quantize(x.reshape(-1, x.shape[-1]), granularity), weights
    b, scale_b = weight.t(), of_weight.t()
    if up is not None:
        b, scale_b, bias = (b, up[0].t()), (scale_b, up[1].t()), None if bias is None else (bias, up[2])
    out = gemm(q, b, scale_a=scale, scale_b=scale_b, bias=bias, activation=activation, out_dtype=x.dtype)
    return out.view(*x.shape[:-1], weight.shape[0])


def product(left: Any, right: Any, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T`, where each is a quantised matrix and its scale."""
    (a, scale_a), (b, scale_b) = left, right
    return gemm(a, b.t(), scale_a=scale_a, scale_b=scale_b.t(), bias=bias, out_dtype=dtype)


def both_ways(x: Tensor, granularity: str, wanted: tuple[bool, bool], dtype: torch.dtype = _E4M3) -> tuple[Any, Any]:
    """`x` quantised and `x.T` quantised, or a pair of None for one that is not `wanted`."""
    if not wanted[1]:
        return quantize(x, granularity, dtype=dtype) if wanted[0] else _NEITHER, _NEITHER
    rows = x.shape[0]
    if rows % ALIGNMENT:  # Rows of zeros let TMA load the transpose, and any number of tokens use the same kernels.
        padded = torch.nn.functional.pad(x, (0, 0, 0, -rows % ALIGNMENT))
        plain, transposed = both_ways(padded, granularity, wanted, dtype)
        if wanted[0]:
            plain = plain[0][:rows], plain[1][:rows] if granularity in ("row", "1x128") else plain[1]
        return plain, (transposed[0][:, :rows], transposed[1])
    found = quantize(x, granularity, dtype=dtype, transpose="both" if wanted[0] else True)
    return found[:2] if wanted[0] else _NEITHER, found[-2:]


class _Fp8Linear(torch.autograd.Function):
    """FP8 MMAs need K contiguous in both operands, so each tensor is quantised once for each product that reads it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, name: str) -> Tensor:
        recipe, (x_needs_grad, weight_needs_grad, *_) = RECIPES[name], ctx.needs_input_grad
        x8, x8_t = both_ways(x, recipe.rows, (True, weight_needs_grad))
        weight8, weight8_t = both_ways(weight, recipe.weights, (True, x_needs_grad))
        ctx.save_for_backward(*x8_t, *weight8_t)
        ctx.recipe, ctx.types = name, (x.dtype, weight.dtype)
        return product(x8, weight8, x.dtype, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        recipe, needs, saved = RECIPES[ctx.recipe], ctx.needs_input_grad, ctx.saved_tensors
        grad8, grad8_t = both_ways(grad, recipe.rows, (needs[0], needs[1]), recipe.gradient_type)
        return (
            product(grad8, saved[2:], ctx.types[0]) if needs[0] else None,
            product(grad8_t, saved[:2], ctx.types[1]) if needs[1] else None,
            grad.sum(0, dtype=torch.float32 if grad.dtype in HALF_TYPES else None) if needs[2] else None,
            None,
        )
