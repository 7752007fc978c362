"""`cutekit.conv`, and `torch.ops.cutekit.conv`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.gemm.operands import Operands
from cutekit.device.epilogue import ACTIVATIONS
from cutekit.ops._call_path import needs_dispatcher
from cutekit.ops._dispatcher import Args, Rules, TorchOperator
from cutekit.ops._tensors import HALF_TYPES, check_allocated, check_dense, common_device
from cutekit.ops.conv._implicit import IMPLICIT_GEMM
from cutekit.ops.conv._layouts import is_channels_last, loadable, unfolded
from cutekit.ops.copy import copy
from cutekit.ops.gemm import gemm
from cutekit.runtime import target_for
from cutekit.tma import Convolution

_FEWEST_CHANNELS = 32  # With fewer, most of each 64-channel mainloop step would be zeros.
_NO_GRADIENT = "cutekit.conv has no gradient. Call it under torch.no_grad(), or train with torch's own convolution."
_convolution = functools.lru_cache(maxsize=1024)(Convolution)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    activation: str | None = None,
    groups: int = 1,
) -> Tensor:
    """`activation(F.conv1d(...))`, or conv2d or conv3d as the weight's rank says. Forward only, in 16 bits.

    Args:
        x, weight: (batch, channels, ...) and (filters, channels, ...), both float16 or bfloat16. The batch may be left
            out. Any strides will do, and channels last is the fast format. As in torch, the result is channels last
            if either is, and else contiguous.
        bias: (filters,), in float16, bfloat16 or float32.
        stride, padding, dilation: one number, or one for each spatial dimension. Padding may be "same" or "valid".
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        groups: only 1.
    """
    tensors = {"x": x, "weight": weight, "bias": bias}
    check_dense(tensors, required=("x", "weight"))
    if groups != 1:
        raise NotImplementedError(f"groups is {groups}, and cutekit.conv has no grouped kernel. Use torch's for those.")
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors.values()):
        raise NotImplementedError(_NO_GRADIENT)
    has_batch, is_named = x.dim() != weight.dim() - 1, isinstance(padding, str)
    x = x if has_batch else x[None]
    _check(x, weight, bias, activation)
    terms = _each("stride", stride), _each("padding", 0 if is_named else padding), _each("dilation", dilation)
    call = _conv if needs_dispatcher((x, weight, bias)) else _run
    result = call(x, weight, bias, *terms, padding if is_named else None, activation)
    return result if has_batch else result[0]


def _each(name: str, value: Any) -> list[int]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    if not all(hasattr(number, "__index__") for number in values):
        raise TypeError(f"{name} is {value!r}. Pass an integer, or one for each spatial dimension.")
    return values


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Any) -> None:
    common_device({"x": x, "weight": weight, "bias": bias})
    if x.dtype not in HALF_TYPES or weight.dtype != x.dtype:
        raise TypeError(f"x is {x.dtype} and weight is {weight.dtype}. Convert both to float16, or both to bfloat16.")
    if not 3 <= x.dim() == weight.dim() <= 5 or x.shape[1] != weight.shape[1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight has shape {tuple(weight.shape)}. Pass (batch, channels, ...) and "
            "(filters, channels, ...) with the same channels, and one to three spatial dimensions in both."
        )
    if bias is not None and (bias.shape != weight.shape[:1] or bias.dtype not in (*HALF_TYPES, torch.float32)):
        raise ValueError(
            f"bias is {bias.dtype} {tuple(bias.shape)}. Pass ({weight.shape[0]},) in float16, bfloat16 or float32."
        )
    if not (activation is None or isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"Unknown activation {activation!r}. Use one of {', '.join(map(repr, ACTIVATIONS))}.")


def _terms(weight: Tensor, stride: Any, padding: Any, dilation: Any, named_padding: str | None) -> Convolution:
    extents, stride, padding, dilation = (tuple(map(int, x)) for x in (weight.shape[2:], stride, padding, dilation))
    return _convolution(extents, stride, named_padding or padding, dilation)


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """`options` are the arguments of `_terms`, and then the activation."""
    convolution, activation = _terms(weight, *options[:-1]), options[-1]
    target_for(x.device)  # This refuses a device that has no kernels before anything is copied.
    for name, tensor in (("x", x), ("weight", weight)):
        check_allocated(name, tensor)
    if x.shape[1] >= _FEWEST_CHANNELS and x.numel() and weight.numel() and not convolution.violations():
        tensors = Operands(loadable(x), loadable(weight, taps_merge=True), bias=bias)
        out = Operands(*IMPLICIT_GEMM.run(tensors, (1.0, 1.0), (convolution, activation, None))).out
    else:
        by_tap = weight.detach().movedim(1, -1)
        matrix, filters = unfolded(x, convolution), (by_tap if by_tap.is_contiguous() else copy(by_tap)).flatten(1)
        bias = bias if bias is None else bias.detach()
        out = gemm(matrix, filters.T, bias=bias, activation=activation).movedim(-1, 1)
    return out if is_channels_last(x) or is_channels_last(weight) else copy(out)


class _Conv(Rules):
    schema = (
        "conv(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, str? named_padding, "
        "str? activation) -> Tensor"
    )

    def run(self, args: Args) -> Tensor:
        _check(args.x, args.weight, args.bias, args.activation)
        return _run(*vars(args).values())

    def fake(self, args: Args) -> Tensor:
        (batch, *pixels), filters = self._pixels(args), args.weight.shape[0]
        if is_channels_last(args.x) or is_channels_last(args.weight):
            return args.x.new_empty(batch, *pixels, filters).movedim(-1, 1)
        return args.x.new_empty(batch, filters, *pixels)

    def flops(self, args: Args) -> int:
        return 2 * math.prod(self._pixels(args)) * args.weight.numel()

    def why_no_gradient(self, args: Args) -> str:
        return _NO_GRADIENT

    def _pixels(self, args: Args) -> tuple[int, ...]:
        convolution = _terms(args.weight, args.stride, args.padding, args.dilation, args.named_padding)
        return args.x.shape[0], *convolution.output_shape(args.x.shape[2:])


_conv = TorchOperator(_Conv())
