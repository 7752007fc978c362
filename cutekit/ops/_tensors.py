"""Checks on torch tensors that every operation needs."""

import operator
from collections.abc import Mapping, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

HALF_TYPES = (torch.float16, torch.bfloat16)
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
FP4_TYPE = torch.float4_e2m1fn_x2
NARROW_TYPES = (*FP8_TYPES, FP4_TYPE)
BLOCK_SCALE_TYPES = (torch.float8_e8m0fnu, torch.float8_e4m3fn)  # of MX and of NVFP4
NO_FP8_GRADIENT = (
    "cutekit has no gradient through quantize or through FP8 operands or FP4 ones. "
    "To train, use cutekit.gemm on 16-bit operands. To keep a tensor frozen, quantise its detach()."
)
_OVERLAP_WORK = 100_000


def dtype_name(dtype: torch.dtype) -> str:
    """The name that plans and kernels use."""
    return str(dtype).removeprefix("torch.")


def row_elements(x: torch.Tensor) -> int:
    """The last extent, counting both elements of each FP4 pair."""
    return x.shape[-1] * (1 + (x.dtype == FP4_TYPE))


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    """Whether one shape broadcasts to another."""
    return len(shape) <= len(to) and all(x == y or x == 1 for x, y in zip(shape[::-1], to[::-1], strict=False))


def common_device(tensors: Mapping[str, torch.Tensor | None]) -> torch.device:
    """The one device that all the named tensors are on."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    first, device = next((name, tensor.device) for name, tensor in given.items())
    for name, tensor in given.items():
        if tensor.device != device:
            raise ValueError(f"{first} is on {device} but {name} is on {tensor.device}. Move them to one device.")
    return device


def check_dense(tensors: Mapping[str, Any], required: Sequence[str]) -> None:
    """Refuses any that is not a tensor with strides. Those that are not `required` may be None."""
    for name, x in tensors.items():
        if x is None and name not in required:
            continue
        if isinstance(x, torch.Tensor) and torch.compiler.is_compiling() and not x.is_nested:
            continue  # Sparse tensors are never traced, and reading `layout` would break a backward pass's graph.
        if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested:
            kind = type(x).__name__ if not isinstance(x, torch.Tensor) else "nested tensor" if x.is_nested else x.layout
            raise TypeError(f"{name} is a {kind}. Pass a dense torch.Tensor.")


def check_allocated(name: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor whose storage does not hold all its elements."""
    if tensor.is_meta or not tensor.numel():
        return
    storage = tensor.untyped_storage()
    held = storage.nbytes() if storage.data_ptr() else 0
    if held < (needed := tensor.storage_offset() * tensor.element_size() + span_bytes(tensor)):
        raise ValueError(
            f"{name} needs {needed} bytes of storage and has {held}. Its memory was freed or never allocated, as FSDP "
            "does to a sharded parameter. Make the call while the tensor holds its data."
        )


def as_number(name: str, value: Any, alternative: str = "") -> float:
    """A Python or NumPy number as a float."""
    if not isinstance(value, Real):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a number{alternative}.")
    return float(value)


def span_bytes(tensor: torch.Tensor) -> int:
    """Bytes from a tensor's first element to the end of its last."""
    strides = tensor.stride()
    last = sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def check_writable(name: str, tensor: torch.Tensor) -> None:
    """Refuses a view in which two elements might have one address."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)) if tensor.numel() else ():
        if size > 1 and stride <= reach:
            raise ValueError(
                f"{name} overlaps itself: shape {tuple(tensor.shape)} with strides {tensor.stride()}. "
                "Pass a tensor whose elements each have their own memory, such as its clone()."
            )
        reach += (size - 1) * stride


def overlaps(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether two views share a byte. Interleaved ones, such as two column ranges of a matrix, do not."""
    return bool(np.may_share_memory(_addresses(x), _addresses(y), max_work=_OVERLAP_WORK))  # type: ignore[arg-type]


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """An array with the tensor's addresses, for NumPy to reason about. It must never be read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or 1, True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
