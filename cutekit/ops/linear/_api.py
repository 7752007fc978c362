"""`cutekit.linear`, which is `cutekit.gemm` in the terms of `torch.nn.functional.linear`."""

from typing import Any

import torch
from torch import Tensor

from cutekit.ops._tensors import check_allocated, check_dense
from cutekit.ops.gemm import gemm

_AUTOCAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`. Under autocast it runs in autocast's type."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and 0 < weight.dim() <= 2):
        check_dense({"x": x, "weight": weight}, required=("x", "weight"))
        raise ValueError(f"weight has shape {tuple(weight.shape)}. Pass (out features, in features).")
    if torch._C._is_any_autocast_enabled():
        x, weight = autocast(x, weight)  # The epilogue reads a bias of any of these types as it is.
    try:
        transposed = weight.t()
    except RuntimeError:
        check_allocated("weight", weight)
        raise
    return gemm(x, transposed, bias=bias)


def autocast(*tensors: Tensor) -> tuple[Any, ...]:
    """The tensors as autocast would pass them to a matrix product."""
    kind = tensors[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(x.to(dtype) if x.dtype in _AUTOCAST_TYPES else x for x in tensors)
