"""Training a gated MLP with block scales. What lies between its products goes straight to FP8."""

from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.gemm.fusion import GATES
from cutekit.nn._fp8 import RECIPES, both_ways, product
from cutekit.ops.quantize._gated import quantize_gated

_RECIPE = RECIPES["block"]


def fp8_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: str) -> Tensor:
    """`x` is in 16 bits, and the others are the weights of layers with no bias."""
    return _Fp8Mlp.apply(x.reshape(-1, x.shape[-1]), gate, up, down, GATES[activation]).view(*x.shape[:-1], len(down))


class _Fp8Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: str) -> Tensor:
        of_x, of_gate, of_up, of_down, _ = ctx.needs_input_grad
        x8, x8_t = both_ways(x, _RECIPE.rows, (True, of_gate or of_up))
        gate8, gate8_t = both_ways(gate, _RECIPE.weights, (True, of_x))
        up8, up8_t = both_ways(up, _RECIPE.weights, (True, of_x))
        halves = product(x8, gate8, x.dtype), product(x8, up8, x.dtype)
        hidden = quantize_gated(*halves, None, activation)
        down8, down8_t = both_ways(down, _RECIPE.weights, (True, True))
        ctx.save_for_backward(*halves, *x8_t, *gate8_t, *up8_t, *down8_t, *(hidden[2:] if of_down else (None, None)))
        ctx.activation, ctx.types = activation, (x.dtype, gate.dtype, up.dtype, down.dtype)
        return product(hidden[:2], down8, x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (of_x, of_gate, of_up, of_down, _), saved, types = ctx.needs_input_grad, ctx.saved_tensors, ctx.types
        halves, x8_t, gate8_t, up8_t, down8_t, hidden8_t = (saved[i : i + 2] for i in range(0, len(saved), 2))
        grad8, grad8_t = both_ways(grad, _RECIPE.rows, (True, of_down))
        down = product(grad8_t, hidden8_t, types[3]) if of_down else None
        both = quantize_gated(halves[0], halves[1], product(grad8, down8_t, types[0]), ctx.activation)
        return (
            product(both[:2], gate8_t, types[0]) + product(both[4:6], up8_t, types[0]) if of_x else None,
            product(both[2:4], x8_t, types[1]) if of_gate else None,
            product(both[6:], x8_t, types[2]) if of_up else None,
            down,
            None,
        )
