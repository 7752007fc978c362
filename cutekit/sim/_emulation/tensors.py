"""Makes CPU tensors seem to be on "cuda".

A function mode sees every call to torch. It turns a request for "cuda" into one for the CPU, and moves the results of
any call that had such a request, or an operand on the GPU, into the GPU's memory. torch turns a mode off while it
handles a call, so torch's own code sees plain CPU tensors. Where torch calls back into the user's code (backward
passes and custom operators), the mode is turned on again.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from cutekit.runtime._private import private
from cutekit.sim._emulation import memory, products
from cutekit.sim._emulation.patches import Patches

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_device = private("torch.utils._device")
_Tensor: Any = torch.Tensor
_ANSWERS = {  # what a tensor on the GPU says
    _Tensor.device.__get__: GPU,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    _Tensor.get_device: 0,
    _Tensor.record_stream: None,
}
_UNINITIALISED = {torch.empty, torch.empty_like, torch.empty_strided, _Tensor.new_empty, _Tensor.new_empty_strided}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
_NO_NEW_MEMORY = {
    *(getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad")),
    *(getattr(_Tensor, name) for name in ("size", "stride", "dim", "numel", "data_ptr", "element_size")),
    _Tensor.data.__set__,
    _Tensor.grad.__set__,
    torch.device,
}


def is_cuda(device: Any) -> bool:
    """Whether a `device` argument names the GPU. Raises if it names a second one."""
    if isinstance(device, bool) or not isinstance(device, str | int | torch.device):
        return False
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError(f"The simulator has one GPU, cuda:0, and no {device}.")
    return device.type == "cuda"


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _tensors_in(part)


class _Transfer(torch.autograd.Function):
    """A copy to or from the GPU, whose gradient goes the other way."""

    generate_vmap_rule = True

    @staticmethod
    def forward(source: torch.Tensor, to_gpu: bool) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            copy = source.clone()
        if to_gpu:
            memory.adopt(copy)
        return copy

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.to_gpu = inputs[1]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _Transfer.apply(tangents[0], ctx.to_gpu)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Transfer.apply(gradient, not ctx.to_gpu), None


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`Tensor.to`, whose device is its first argument, a keyword, or that of another tensor."""
    where = kwargs.get("device", kwargs.get("other", args[0] if args else None))
    if isinstance(where, torch.Tensor):
        to_gpu = memory.is_on_gpu(where)
    elif where is None or isinstance(where, torch.dtype):
        to_gpu = memory.is_on_gpu(tensor)
    elif to_gpu := is_cuda(where):
        args, kwargs = (args, {**kwargs, "device": CPU}) if "device" in kwargs else ((CPU, *args[1:]), kwargs)
    result = tensor.to(*args, **kwargs)
    if to_gpu != memory.is_on_gpu(tensor) and memory.storage_of(result) is not None:
        return _Transfer.apply(result, to_gpu)
    if to_gpu:
        memory.adopt(result)
    return result


def _cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:
    return _to(tensor, GPU if device is None else device, **kwargs)


def _pin(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    if memory.place_of(tensor) != "pinned":
        memory.adopt(tensor := tensor.clone(), place="pinned")
    return tensor


def _resize(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    place, storage = memory.place_of(tensor), memory.storage_of(tensor)
    wanted = torch.empty(0, device="meta").resize_(*args, **kwargs).numel() + tensor.storage_offset()
    if place and storage is not None and wanted * tensor.element_size() > storage.nbytes():
        memory.repoint(tensor, storage.clone())  # An aligned storage cannot grow.
    tensor.resize_(*args, **kwargs)
    if place:
        memory.adopt(tensor, place=place)
    return tensor


def _repr(tensor: torch.Tensor, **kwargs: Any) -> str:
    text = torch._tensor_str._str(tensor, **kwargs)
    if not memory.is_on_gpu(tensor):
        return text
    at = text.rfind("]") + 1 or min(text.find(mark) % len(text) for mark in ",)")
    return f"{text[:at]}, device='{GPU}'{text[at:]}"


def _numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
    if memory.is_on_gpu(tensor) and not force:
        raise TypeError(f"NumPy cannot view a tensor on {GPU}. Copy it with Tensor.cpu() first.")
    return tensor.numpy(force=force)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    _Tensor.to: _to,
    _Tensor.cuda: _cuda,
    _Tensor.cpu: lambda tensor, **kwargs: _to(tensor, CPU, **kwargs),
    _Tensor.type_as: _to,
    _Tensor.pin_memory: _pin,
    _Tensor.is_pinned: lambda tensor, *_: memory.place_of(tensor) == "pinned",
    _Tensor.resize_: _resize,
    _Tensor.__repr__: _repr,
    _Tensor.numpy: _numpy,
    _Tensor.__array__: lambda tensor, dtype=None: np.asarray(_numpy(tensor), dtype),
}


class Mode(TorchFunctionMode):
    def __init__(self, patches: Patches) -> None:
        super().__init__()
        self._patches = patches
        self._operators: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ANSWERS and memory.is_on_gpu(args[0]):
            return _ANSWERS[func]
        if func in _NO_NEW_MEMORY or func in _ANSWERS:
            return func(*args, **kwargs)
        if func in _HANDLERS:
            return _HANDLERS[func](*args, **kwargs)
        operands = list(_tensors_in((args, list(kwargs.values()))))
        place, kwargs = _destination(func, operands, kwargs)
        if not place:
            return _apart_from_gpu(func(*args, **kwargs)) if func in _FROM_DATA else func(*args, **kwargs)
        if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            self._route(func)
        staying = [memory.storage_of(operand) for operand in operands if not memory.is_on_gpu(operand)]
        result = products.ON_CPU.get(func, func)(*args, **kwargs)
        if func in _FROM_DATA and not any(result is operand and memory.is_on_gpu(result) for operand in operands):
            result = result.clone() if func is not torch.tensor else result  # It may share the data's memory.
        new = [tensor for tensor in _tensors_in(result) if memory.storage_of(tensor) not in staying]
        memory.adopt(*new, place=place)
        if func in _UNINITIALISED and (storage := memory.storage_of(result)) is not None:
            memory.poison(storage)
        return result

    def _route(self, operator: Any) -> None:
        """Sends a custom operator's CPU calls to the Python function that it has for CUDA."""
        if operator in self._operators:
            return
        self._operators.add(operator)
        if isinstance(operator, torch._ops.OpOverloadPacket):
            for name in operator.overloads():
                self._route(getattr(operator, name))
            return
        name = operator.name()
        keys = ("CUDA", "CompositeExplicitAutograd")
        in_python = any(f"{name.replace('::', '/')}/{key}" in torch.library._impls for key in keys)
        if operator.namespace == "aten" or not in_python:
            return
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            return

        def run(*args: Any, **kwargs: Any) -> Any:
            with torch._C._EnableTorchFunction(), self:
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)

        library = torch.library.Library(operator.namespace, "IMPL")
        self._patches.callback(library._destroy)
        library.impl(name, run, "CPU")


def _destination(func: Any, operands: list[torch.Tensor], kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Where a call's new tensors belong, and its keywords for the CPU."""
    device = kwargs.get("device")
    if device is None and _device.CURRENT_DEVICE and func in _device._device_constructors():
        device = _device.CURRENT_DEVICE
    if is_cuda(device):
        return "cuda", {**kwargs, "device": CPU}
    if kwargs.get("pin_memory"):
        return "pinned", {**kwargs, "pin_memory": False}
    return "cuda" if device is None and any(map(memory.is_on_gpu, operands)) else "", kwargs


def _apart_from_gpu(tensor: torch.Tensor) -> torch.Tensor:
    return _to(tensor, CPU) if memory.is_on_gpu(tensor) else tensor


def install(patches: Patches) -> None:
    mode = Mode(patches)
    backward_on_gpu = threading.local()

    def run_backward(original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        before = getattr(backward_on_gpu, "value", False)
        backward_on_gpu.value = any(map(memory.is_on_gpu, outputs))
        try:
            with mode:
                return original(outputs, *args, **kwargs)
        finally:
            backward_on_gpu.value = before

    def apply_backward(original: Callable[..., Any], ctx: Any, *gradients: Any) -> Any:
        # Gradients that torch's C++ computed have passed no mode.
        if getattr(backward_on_gpu, "value", False) and ctx._forward_cls is not _Transfer:
            memory.adopt(*_tensors_in(gradients))
        return original(ctx, *gradients)

    def start_thread(original: Callable[..., Any], thread: threading.Thread) -> None:
        run = thread.run

        def run_emulated() -> None:
            with mode:
                run()

        thread.run = run_emulated  # type: ignore[method-assign]
        original(thread)

    patches.wrap(torch.autograd, "_engine_run_backward", run_backward)
    for name in {"apply", "apply_boxed"} & set(vars(torch.autograd.function.BackwardCFunction)):
        patches.wrap(torch.autograd.function.BackwardCFunction, name, apply_backward)
    # Checkpointing compares a tensor that it saved inside one of torch's calls with one that it looks at outside.
    checks = {"default": lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}}
    patches.set(checkpoint, _allowed_determinism_checks_to_fns=checkpoint._allowed_determinism_checks_to_fns | checks)
    patches.wrap(threading.Thread, "start", start_thread)
    patches.enter_context(mode)
