"""`cutekit.copy`, and its two torch operators."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cutekit._kernels.copy.operands import Operands
from cutekit.ops._call_path import Call, NewTensor, Operator, needs_dispatcher
from cutekit.ops._dispatcher import Args, Rules, TorchOperator
from cutekit.ops._tensors import common_device
from cutekit.ops.copy._choice import launches
from cutekit.runtime import Target


def copy(src: Tensor, out: Tensor | None = None) -> Tensor:
    """Copies `src` into `out`, bit for bit, and returns `out`, which by default is a new contiguous tensor.

    Both may be any view of one shape and of one type of 1, 2, 4 or 8 bytes, so `copy(x.T)` transposes. No byte
    outside `out` is written. Views that TMA can address go through it, and the rest through wide loads and stores.
    Autograd records a copy into a new tensor. A copy into `out` takes the values alone, as from `src.detach()`.
    """
    if done := COPY.repeat((src, out), (), None):
        return done[1]
    _check(src, out)
    if not needs_dispatcher((src, out)):
        return COPY.run((src, out), (), None)[1]
    if out is None:
        return _copy(src)
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in (src, out)):
        raise NotImplementedError("A copy into out would drop the tangent of forward-mode AD. Leave out unset.")
    _copy_into(src.detach(), out)
    return out


def _check(src: Tensor, out: Tensor | None) -> None:
    _check_kind("src", src)
    if src.element_size() > 8:
        raise ValueError(f"copy takes types of up to 8 bytes, not {src.dtype}. Copy torch.view_as_real(src) instead.")
    if out is None:
        return
    _check_kind("out", out)
    if out.shape != src.shape or out.dtype != src.dtype:
        raise ValueError(
            f"src is {src.dtype} {tuple(src.shape)} but out is {out.dtype} {tuple(out.shape)}. "
            "copy neither converts nor broadcasts: use src.to(...) or src.expand(...) first."
        )
    common_device({"src": src, "out": out})
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires grad, but autograd does not record a copy into out. Pass out.detach().")


def _check_kind(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}.")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError(f"{name} is sparse, quantized or nested. Pass a plain, strided tensor.")
    if not torch.compiler.is_compiling() and (tensor.is_conj() or tensor.is_neg()):
        raise ValueError(f"{name} is lazily conjugated or negated. Call resolve_conj() or resolve_neg() on it first.")


def _prepare(tensors: Operands, options: None, target: Target) -> Call:
    src, out = tensors
    _check(src.detach(), out if out is None else out.detach())
    out = torch.empty(src.shape, dtype=src.dtype, device="meta") if out is None else out
    return Call(launches(src, out), new={"out": NewTensor.like(out)})


class _Copy(Rules):
    schema = "copy(Tensor src) -> Tensor"

    def run(self, args: Args) -> Tensor:
        return COPY.run((args.src, None), (), None)[1]

    def fake(self, args: Args) -> Tensor:
        return args.src.new_empty(args.src.shape)

    def why_no_gradient(self, args: Args) -> None:
        return None

    def backward(self, saved: Args, needs: set[str], *grads: Any) -> Mapping[str, Tensor]:
        return {"src": grads[0]}

    def jvp(self, saved: Args, tangents: Args) -> Tensor:
        return _copy(tangents.src)

    def vmap(self, call: Callable[..., Any], args: Args, batched: set[str], size: int) -> Tensor:
        return call(args.src)


class _CopyInto(Rules):
    schema = "copy_into(Tensor src, Tensor(a!) out) -> ()"

    def run(self, args: Args) -> None:
        COPY.run((args.src, args.out), (), None)

    def fake(self, args: Args) -> None:
        return None

    def vmap(self, call: Callable[..., Any], args: Args, batched: set[str], size: int) -> None:
        call(args.src.expand_as(args.out), args.out)


COPY = Operator(Operands, _prepare, outputs=["out"], in_place=["src"])
_copy, _copy_into = TorchOperator(_Copy()), TorchOperator(_CopyInto())
