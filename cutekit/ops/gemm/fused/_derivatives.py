"""The gradients of a grouped or gated product. `fused` is its torch operator, so they can be differentiated too."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekit._kernels.gemm.fusion import GATES
from cutekit._kernels.gemm.operands import UP_TWINS
from cutekit.ops._dispatcher import Args
from cutekit.ops.gemm import _derivatives as plain
from cutekit.ops.gemm._operator import _gemm

Fused = Callable[..., Sequence[Tensor]]
_ADDENDS = ("c", "bias")
_FUNCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def save(args: Args, pre: Tensor, pre_up: Tensor) -> dict[str, Tensor | None]:
    """Under vmap the call cannot tell that gradients are wanted, and the pre-activation is computed again."""
    saved = {name: getattr(args, name) for name in ("a", "b", "b_up", "offsets", "gather", "row_weights")}
    if args.keeps_pre:
        return saved | {"pre": pre, "pre_up": pre_up}
    if args.activation or args.row_weights is not None:
        saved |= {name: getattr(args, name) for addend in _ADDENDS for name in (addend, UP_TWINS[addend])}
    return saved


def backward(
    fused: Fused, saved: Args, needs: set[str], grad: Tensor | None, of_pre: Sequence[Any]
) -> dict[str, Tensor]:
    """The gradient of each operand that `needs` names. `of_pre` has any that arrived through the pre-activation."""
    if grad is None:
        grad = torch.zeros_like(saved.pre)
    halves, grads = _through_epilogue(fused, saved, needs, grad)
    halves = [x if more is None else x + more for x, more in zip(halves, of_pre, strict=False)]
    # An operand that is one [gate | up] tensor takes both halves' gradients side by side. `a` goes with `b`.
    paired = [name for name, twin in UP_TWINS.items() if twin in saved.likes]
    paired += ["a"] * ("b" in paired)
    if whole := needs & {"a", "b", *_ADDENDS} - {*paired}:
        grads |= _linear(fused, saved, whole, torch.cat(halves, -1) if halves[1:] else halves[0], {})
    for half, names in zip(halves, ({}, UP_TWINS), strict=False):
        wanted = {name for name in paired if names.get(name, name) in needs}
        for name, found in _linear(fused, saved, wanted, half, names).items():
            name = names.get(name, name)
            grads[name] = grads[name] + found if name in grads else found
    if "a" in grads and saved.gather is not None:
        grads["a"] = _scattered(grads["a"], saved.gather, saved.a.shape[0])
    return grads


def _through_epilogue(
    fused: Fused, saved: Args, needs: set[str], grad: Tensor
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """The gradient of each half of the pre-activation, and that of the row weights."""
    is_gated, activation, grads = saved.activation in GATES, GATES.get(saved.activation, saved.activation), {}
    if activation or "row_weights" in needs:
        pre, up = (saved.pre, saved.pre_up) if saved.keeps_pre else _again(fused, saved)
        activated = _FUNCTIONS[activation](pre) if is_gated or "row_weights" in needs else pre
    if "row_weights" in needs:
        summed = (grad * (activated * up if is_gated else activated)).sum(-1, dtype=torch.float32)
        grads["row_weights"] = summed.view(saved.row_weights.shape)
    if saved.row_weights is not None:
        grad = (grad * saved.row_weights.view(*grad.shape[:-1], 1)).to(grad.dtype)
    if not activation:
        return [grad], grads
    if is_gated:
        return [_slope(activation, grad * up, pre), grad * activated], grads
    return [_slope(activation, grad, pre)], grads


def _slope(activation: str, grad: Tensor, argument: Tensor) -> Tensor:
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, argument, 0)
    if activation == "silu" and not torch.is_grad_enabled():  # This is one kernel, but has no derivative of its own.
        return torch.ops.aten.silu_backward(grad, argument)
    return plain.SLOPES[activation](grad, argument)


def _again(fused: Fused, saved: Args) -> Sequence[Tensor]:
    arguments = {name: x for name, x in vars(saved).items() if name != "likes"}
    return fused(**arguments | {"keeps_pre": True})[2:]


def _linear(fused: Fused, saved: Args, needs: set[str], grad: Tensor, names: dict[str, str]) -> dict[str, Tensor]:
    """The gradients of `alpha * a @ b + beta * c + bias`, whose tensors `saved` has under `names`."""
    b = saved.b_up if names and saved.b_up is not None else saved.b
    likes = {name: saved.likes.get(names.get(name, name)) for name in _ADDENDS}
    part = SimpleNamespace(**vars(saved) | {"b": b, "likes": likes, "activation": None})
    if saved.form is None:
        return plain.backward(_gemm, part, needs, grad)
    is_ragged_k = saved.form == "k_counts" or b.dim() == 2
    by_rows, by_k = ("offsets",) * 2 if saved.form == "offsets" else ("counts", "k_counts")

    def product(left: Tensor, right: Tensor, form: str, alpha: float = saved.alpha, **options: Any) -> Tensor:
        operands = left.to(b.dtype), right.to(b.dtype), saved.offsets
        return fused(*operands, alpha=alpha, form=form, expected_rows=saved.expected_rows, **options)[0]

    grads = {}
    if "a" in needs:
        grads["a"] = product(b, grad.mT, by_rows).mT if is_ragged_k else product(grad, b.mT, by_rows)
    if "b" in needs and is_ragged_k:
        grads["b"] = product(saved.a.mT, grad, by_rows)
    elif "b" in needs:
        a = saved.a if saved.gather is None else _gathered(saved.a, saved.gather)
        is_k_major = b.stride(-2) == 1 and b.stride(-1) != 1
        grads["b"] = product(grad.mT, a, by_k).mT if is_k_major else product(a.mT, grad, by_k)
    if "bias" in needs and not is_ragged_k and len(likes["bias"][0]) == 3 and likes["bias"][0][1] != 1:
        raise NotImplementedError("A grouped product has no gradient for a bias that varies by row. Pass it as c.")
    if "bias" in needs:
        ones = b.new_ones(1).expand(*grad.shape[:-2], 1, grad.shape[-2])
        sums = grad if is_ragged_k else product(ones, grad, by_k, 1.0, out_dtype=torch.float32)
        shape, dtype = likes["bias"]
        grads["bias"] = plain.sum_to(sums, (shape[0], 1, shape[1]) if len(shape) == 2 else shape, dtype).view(shape)
    if "c" in needs:
        inside = grad if is_ragged_k else torch.where(_in_groups(saved, grad.shape[-2]), grad, 0)
        grads["c"] = plain.sum_to(inside, *likes["c"]) * saved.beta
    return grads


def _in_groups(saved: Args, rows: int) -> Tensor:
    """Whether each row of the result belongs to a group."""
    ends = saved.offsets[:, None, None] if saved.form == "counts" else F.pad(saved.offsets, (1, 0)).max()
    return torch.arange(rows, device=ends.device)[:, None] < ends


def _gathered(a: Tensor, index: Tensor) -> Tensor:
    """The rows that the kernel has multiplied, which are zeros for an index out of range."""
    return F.embedding(_or_spare(index, a.shape[0]), F.pad(a, (0, 0, 0, 1)))


def _scattered(grad: Tensor, index: Tensor, rows: int) -> Tensor:
    """Adds up the gradients of each row that was gathered, in float32 and in a fixed order."""
    summed = torch.ops.aten.embedding_dense_backward(grad.contiguous(), _or_spare(index, rows), rows + 1, rows, False)
    return summed[:rows]


def _or_spare(index: Tensor, rows: int) -> Tensor:
    """Sends each index that is out of range to a spare row after the last."""
    return torch.where((index >= 0) & (index < rows), index, rows)
