"""The linear layer."""

from typing import Any

import torch
from torch import Tensor

from cutekit.nn._fp8 import checkpoint_linear, fp8_linear
from cutekit.ops._tensors import FP8_TYPES
from cutekit.ops.linear import linear
from cutekit.ops.linear._layer import Weights, run_layer


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on cutekit's GEMM. Set `fp8` to "tensor", "row" or "block" to multiply in FP8.

    If the weight is itself FP8, the layer must have a checkpoint's `weight_scale_inv`, for blocks of 128×128.
    """

    fp8: str | None = None

    def forward(self, input: Tensor) -> Tensor:
        weights, is_plain = weights_of(self), self.fp8 is None and not torch._C._is_any_autocast_enabled()
        if is_plain and (out := run_layer(input, weights)) is not None:
            return out
        weight, scale, bias = weights
        if scale is not None:
            return checkpoint_linear(input, weights)
        return linear(input, weight, bias) if self.fp8 is None else fp8_linear(input, weight, bias, self.fp8)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, cutekit{f', fp8={self.fp8!r}' if self.fp8 else ''}"


def weights_of(layer: Any) -> Weights:
    """The scales are None unless the weight is in FP8."""
    weight = _tensor(layer, "weight")
    return weight, _tensor(layer, "weight_scale_inv") if weight.dtype in FP8_TYPES else None, _tensor(layer, "bias")


def _tensor(layer: Any, name: str) -> Any:
    """A module looks among its parameters only after all else has failed, which takes a microsecond."""
    return layer._parameters[name] if name in layer._parameters else getattr(layer, name)
