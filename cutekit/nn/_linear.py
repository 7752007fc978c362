"""The linear layer."""

import torch
from torch import Tensor

from cutekit.nn._fp8 import checkpoint_linear, fp8_linear
from cutekit.ops._tensors import FP8_TYPES
from cutekit.ops.linear import linear


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on cutekit's GEMM. Set `fp8` to "tensor", "row" or "block" to multiply in FP8.

    If the weight is itself FP8, the layer must have a checkpoint's `weight_scale_inv`, for blocks of 128×128.
    """

    fp8: str | None = None

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype in FP8_TYPES:
            return checkpoint_linear(input, weight, self.weight_scale_inv, self.bias)  # type: ignore[arg-type]
        return linear(input, weight, self.bias) if self.fp8 is None else fp8_linear(input, weight, self.bias, self.fp8)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, cutekit{f', fp8={self.fp8!r}' if self.fp8 else ''}"
