"""The GEMM's derivatives, in reverse and forward mode. `gemm` is the torch operator, so they can be differentiated."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutekit.ops._dispatcher import Args

COVERED = ("a", "b", "c", "bias")
_FLOAT16_TOP = 15  # A gradient is scaled to lie under 2 to this power before it is rounded to float16.
SLOPES = {
    "gelu": lambda grad, x: torch.ops.aten.gelu_backward(grad, x),
    "gelu_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    "silu": lambda grad, x: grad * torch.sigmoid(x) * (1 + x * torch.sigmoid(-x)),
}
Gemm = Callable[..., Tensor]


def save(args: Args, output: Tensor) -> dict[str, Tensor | None]:
    """relu's slope follows from its output. Any other activation's argument is computed again."""
    saved = {"a": args.a, "b": args.b}
    if args.activation == "relu":
        return saved | {"output": output}
    return saved | {"c": args.c, "bias": args.bias} if args.activation else saved


def _through_activation(gemm: Gemm, saved: Args, change: Tensor) -> Tensor:
    if not saved.activation:
        return change
    if saved.activation == "relu":
        return torch.ops.aten.threshold_backward(change, saved.output.to(change.dtype), 0)
    argument = gemm(saved.a, saved.b, None, None, saved.c, saved.bias, saved.alpha, saved.beta, change.dtype)
    return SLOPES[saved.activation](change, argument)


def backward(gemm: Gemm, saved: Args, needs: set[str], grad: Tensor) -> dict[str, Tensor]:
    """The gradient of each operand that `needs` names."""
    grad, grads = _through_activation(gemm, saved, grad), {}
    if "a" in needs:
        grads["a"] = _product_like(gemm, saved.a, grad, saved.b.mT, saved.alpha)
    if "b" in needs:
        grads["b"] = _product_like(gemm, saved.b, saved.a.mT, grad, saved.alpha)
    for name, factor in (("c", saved.beta), ("bias", 1.0)):
        if name in needs:
            summed = sum_to(grad, *saved.likes[name])
            grads[name] = summed if factor == 1.0 else summed * factor
    return grads


def sum_to(grad: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    """Sums over the dimensions that an addend was broadcast along, in a type as wide as the addend's."""
    extra, dtype = grad.dim() - len(shape), torch.promote_types(grad.dtype, dtype)
    dims = [dim for dim in range(grad.dim()) if dim < extra or shape[dim - extra] == 1]
    return grad.sum(dims, keepdim=True, dtype=dtype).view(shape) if dims else grad.to(dtype)


def _product_like(gemm: Gemm, like: Tensor, left: Tensor, right: Tensor, alpha: float) -> Tensor:
    """`alpha * left @ right`, summed over the batches that `like` was broadcast along, and laid out as it is."""
    if like.dim() == 2 and left.dim() > 2:  # One longer K sums the batches in float32.
        left, right = left.mT.flatten(0, -2).mT, right.flatten(0, -2)
    if like.stride(-2) == 1 and like.stride(-1) != 1:
        return _product(gemm, right.mT, left.mT, like.dtype, alpha).mT.sum_to_size(like.shape)
    return _product(gemm, left, right, like.dtype, alpha).sum_to_size(like.shape)


def _product(gemm: Gemm, left: Tensor, right: Tensor, dtype: torch.dtype, alpha: float) -> Tensor:
    """A product in `dtype`, of an operand and a gradient that may have a wider range."""
    if dtype != torch.float16 or left.dtype == right.dtype or not left.shape[-1]:
        return gemm(left.to(dtype), right.to(dtype), alpha=alpha)
    if left.dtype == dtype:
        return _product(gemm, right.mT, left.mT, dtype, alpha).mT
    # float16 has a narrow range, so each row is first scaled into it by a power of two, which is exact.
    largest = left.detach().abs().amax(-1, keepdim=True).float()
    scale = torch.exp2((largest.log2().floor() + 1 - _FLOAT16_TOP).clamp(-126, 126))
    return gemm((left / scale).to(dtype), right, alpha=alpha, out_dtype=torch.float32) * scale


def jvp(gemm: Gemm, saved: Args, tangents: Args) -> Tensor:
    """The output's tangent, summed in float32 or wider and rounded once."""
    a, b = saved.a, saved.b
    wide = torch.promote_types(a.dtype, torch.float32)
    total = a.new_zeros((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), dtype=wide)
    for left, right in ((tangents.a, b), (a, tangents.b)):
        if left is not None and right is not None:
            total = gemm(left, right, c=total, alpha=saved.alpha, out_dtype=wide)
    for addend, factor in ((tangents.c, saved.beta), (tangents.bias, 1.0)):
        if addend is not None:
            total = total + factor * addend.to(wide)
    return _through_activation(gemm, saved, total).to(saved.out_dtype or a.dtype)
