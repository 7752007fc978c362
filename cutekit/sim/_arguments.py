"""Tensors as arguments: which memory they span, and how to pass CPU tensors off as a GPU's."""

import ctypes
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from cutekit.sim._memory import Buffer

_DEVICE_TYPE_OFFSET, _CUDA = 8, 2  # in a DLTensor


def tensor(source: torch.Tensor, assumed_align: int | None = None) -> Any:
    """What `cute.runtime.from_dlpack` would give if `source`, a CPU tensor, were on a GPU.

    `from_dlpack` works in the simulator too, but its pointers are generic, so the PTX differs a little from a GPU's.
    """
    from cutlass.cute.runtime import from_dlpack

    _require_cpu(source)
    result = from_dlpack(OnGpu(source), assumed_align=assumed_align)
    result._simulated = source
    return result


class OnGpu:
    """A CPU tensor whose DLPack capsule says that it is on a GPU."""

    def __init__(self, source: torch.Tensor) -> None:
        self._source = source

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, 0

    def __dlpack__(self, **_: object) -> object:
        with torch._C.DisableTorchFunction():
            capsule = self._source.detach().__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(address + _DEVICE_TYPE_OFFSET).value = _CUDA
        return capsule


def for_dsl(argument: Any) -> Any:
    """A torch tensor as the DSL would adapt it on a GPU, and anything else as it is."""
    if isinstance(argument, np.ndarray):
        raise ValueError("The simulator takes torch tensors. Pass torch.from_numpy(array), which shares its memory.")
    return tensor(argument).mark_layout_dynamic() if isinstance(argument, torch.Tensor) else argument


def buffers(value: Any) -> Iterator[Buffer]:
    """The memory of every tensor in `value`, which may nest them in tuples, lists and dataclasses."""
    value = getattr(value, "_simulated", value)
    if isinstance(value, torch.Tensor):
        _require_cpu(value)
        storage = value.untyped_storage()
        allocation = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        yield _buffer(value.data_ptr(), value.shape, value.stride(), 8 * value.element_size(), value.dtype, allocation)
    elif hasattr(value, "load_dltensor"):  # a cute.Tensor from `from_dlpack`
        value.load_dltensor()
        if str(value.memspace) != "generic":
            raise ValueError("The simulator works on CPU tensors, and this cute.Tensor is on a GPU.")
        yield _buffer(value.data_ptr, value.shape, value.stride, value.element_type.width, value.element_type, None)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from buffers([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, tuple | list):
        for part in value:
            yield from buffers(part)


def _buffer(start: int, shape: Any, strides: Any, bits: int, dtype: object, allocation: Any) -> Buffer:
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    end = start + -(-span * bits // 8)
    name = f"the {str(dtype).removeprefix('torch.')} tensor of shape {tuple(shape)} at {start:#x}"
    return Buffer(name, start, end, allocation or (start, end))


def _require_cpu(source: torch.Tensor) -> None:
    with torch._C.DisableTorchFunction():  # Under `emulate`, a tensor may only seem to be on a GPU.
        device = source.device
    if device.type != "cpu":
        raise ValueError(f"The simulator works on CPU tensors, and this one is on {device}. Pass tensor.cpu().")
