"""A user's kernel as a torch operator, for torch.compile, make_fx, vmap and tensor subclasses.

There is an operator for each pattern of tensors that are read and written, such as `cutekit::kernel_rrw`. Its first
argument is a text that names the kernel and its constants, which a graph can hold and a function cannot be.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cutekit.ops._dispatcher import Args, Rules, TorchOperator, _no_gradient

_NAMED: dict[str, Any] = {}
_NO_GRADIENT = (
    "A cutekit.kernel has no gradient or forward-mode derivative. "
    "Call it from a torch.autograd.Function that gives one, or pass it detached tensors."
)


def name_of(thing: Any, label: str) -> str:
    """A text by which `named` finds `thing` again in this process."""
    names = (f"{label} #{number}" for number in itertools.count())
    return next(name for name in names if _NAMED.setdefault(name, thing) == thing)


def named(name: str) -> Any:
    """The reverse of `name_of`."""
    if name not in _NAMED:
        raise LookupError(f"This graph calls the kernel {name}, which another process traced. Trace it again here.")
    return _NAMED[name]


class _Launch(Rules):
    def __init__(self, pattern: str) -> None:
        tensors = (f"Tensor{f'(a{i}!)' * (use == 'w')} tensor{i}" for i, use in enumerate(pattern))
        self.schema = f"kernel_{pattern}(str name, {', '.join(tensors)}, SymInt[] integers, float[] reals) -> ()"

    def run(self, args: Args) -> None:
        name, *tensors, integers, reals = vars(args).values()
        named(name)(tensors, integers, reals)

    def fake(self, args: Args) -> None:
        return None


@functools.cache
def _operator(pattern: str) -> Callable[..., None]:
    return TorchOperator(_Launch(pattern))


def dispatch(name: str, tensors: Sequence[Tensor], written: Sequence[bool], *numbers: Sequence[Any]) -> None:
    """Has torch call `named(name)(tensors, integers, reals)`."""
    has_tangent = forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    is_tracked = torch.is_grad_enabled() and torch._C._are_functorch_transforms_active()
    if (
        has_tangent
        or is_tracked
        and any(x.requires_grad and torch._C._functorch.is_gradtrackingtensor(x) for x in tensors)
    ):
        raise NotImplementedError(_NO_GRADIENT)
    with torch.no_grad():
        _operator("".join("rw"[is_written] for is_written in written))(name, *tensors, *numbers)
    for x in itertools.compress(tensors, written):
        if torch.is_grad_enabled() and (x if x._base is None else x._base).grad_fn is not None:
            _Overwritten.apply(x)


class _Overwritten(torch.autograd.Function):
    """Replaces the history of a tensor that a kernel has written to, since that no longer explains its values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _no_gradient(grad, list(grad.shape), grad.dtype, _NO_GRADIENT)
