"""Sends the launches of the DSL's functions, however they are called, to the simulated device."""

import copy
import dataclasses
import os
import sys
from collections.abc import Callable
from typing import Any, Unpack

from cutekit.runtime import cache_dir
from cutekit.sim import _dsl, _functions, _host
from cutekit.sim._arguments import OnGpu
from cutekit.sim._device import Device, Settings
from cutekit.sim._emulation import graphs, memory
from cutekit.sim._emulation.patches import Patches
from cutekit.sim._emulation.tensors import GPU
from cutekit.sim._memory import Buffer

_UNLISTED = 'If it is in a tensor that is on the CPU, move that to "cuda"; if in one that was freed, keep it alive.'


class EmulatedDevice(Device):
    """A simulated GPU that stands in for cuda:0."""

    def __init__(self, arch: str, **settings: Unpack[Settings]) -> None:
        super().__init__(arch, **settings)
        self.device = GPU
        self._options = self._options._replace(unlisted=_UNLISTED)

    def _execute(self, request: _host.Request, buffers: list[Buffer]) -> None:
        """cutekit's calls name their tensors. Other kernels may reach any allocation through a pointer."""
        execute = super()._execute

        def work() -> None:
            launch = dataclasses.replace(request.launch, spans=[], findings=[])  # A graph may run it again.
            reachable, _keep_alive = (buffers, None) if buffers else memory.reachable()
            execute(request._replace(launch=launch), reachable)

        graphs.submit(work)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls host code."""
        if _host.is_serving():
            return function(*args, **kwargs)
        with self._serving(()):
            return function(*args, **kwargs)

    def call_through_ffi(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.call(function, *_for_ffi(args), **{name: _for_ffi(value) for name, value in kwargs.items()})


def _for_ffi(value: Any) -> Any:
    """TVM FFI reads a torch tensor's device in C++, so it gets one of its own tensors instead."""
    import tvm_ffi

    if memory.is_on_gpu(value):
        return tvm_ffi.from_dlpack(OnGpu(value))
    if isinstance(value, tuple | list):
        parts = [_for_ffi(part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _for_ffi(getattr(value, field.name)))
    return value


def _wrap_tensor(original: Callable[..., None], self: Any, tensor: Any, *args: Any, **kwargs: Any) -> None:
    if not memory.is_on_gpu(tensor):
        return original(self, tensor, *args, **kwargs)
    if tensor.requires_grad and not kwargs.get("enable_tvm_ffi"):
        raise BufferError("from_dlpack cannot take a tensor that requires a gradient. Pass tensor.detach().")
    original(self, OnGpu(tensor), *args, **kwargs)
    self._simulated = tensor


def _remember_arguments(original: Callable[..., None], self: Any, args: Any, kwargs: Any) -> None:
    original(self, args, kwargs)
    if args or kwargs:
        self._compiletime = [_functions.describe(value) for value in self.get_rectified_args(args, kwargs)]


def _check_arguments(original: Callable[..., Any], self: Any, args: Any, kwargs: Any) -> Any:
    args = tuple(map(_functions.real_stream, args))
    kwargs = {name: _functions.real_stream(value) for name, value in kwargs.items()}
    result = original(self, args, kwargs)
    if expected := getattr(self, "_compiletime", None):
        given = self.get_rectified_args(args[: len(expected)], kwargs)
        for name, compiletime, value in zip(self._meta.all_names, expected, given, strict=True):
            _functions.require_match(name, compiletime, value)
    return result


def _benchmark_once(original: Callable[..., float], *args: Any, **kwargs: Any) -> float:
    """Its times mean nothing here, and each launch takes seconds."""
    once = {"warmup_iterations": 0, "iterations": 1, "workspace_count": 1, "stream": None}
    return original(*args, **kwargs | once | {"use_cuda_graphs": False, "use_cupti": False})


def _tune_once(original: Callable[..., float], *args: Any, **kwargs: Any) -> float:
    return original(*args, **kwargs | {"warmup_iterations": 0, "iterations": 1})


def _separate_quack_cache(patches: Patches, arch: str) -> None:
    """QuACK keeps compiled kernels on disk, and those that it built for a real GPU carry no PTX."""
    folder, before = str(cache_dir() / f"quack-simulated-{arch}"), os.environ.get("QUACK_CACHE_DIR")

    def point_at(path: str | None) -> None:
        if module := sys.modules.get("quack.cache"):
            module.CACHE_DIR = path  # type: ignore[attr-defined]

    patches.callback(point_at, getattr(sys.modules.get("quack.cache"), "CACHE_DIR", before))
    patches.callback(lambda: os.environ.update(QUACK_CACHE_DIR=before) if before else os.environ.pop("QUACK_CACHE_DIR"))
    os.environ["QUACK_CACHE_DIR"] = folder
    point_at(folder)


def install(patches: Patches, gpu: EmulatedDevice) -> None:
    import cutlass.testing
    from cutlass import cute, utils
    from cutlass.base_dsl.export import ExternalBinaryModule
    from cutlass.base_dsl.jit_executor import ExecutionArgs, JitExecutor
    from cutlass.cutlass_dsl import CuTeDSL, tvm_ffi_provider

    def load_function(original: Callable[..., Any], module: Any, name: str) -> Any:
        function = original(module, name)
        return _Loaded(function) if module.enable_tvm_ffi else function

    def most_clusters(_: Any, cluster_size: int, stream: Any = None) -> int:
        return int(gpu.occupancy.clusters(cluster_size)) if cluster_size <= 8 else max(1, gpu.sm_count // cluster_size)

    patches.enter_context(_dsl.compiling_for(gpu.arch))
    patches.callback(CuTeDSL._get_dsl().jit_cache.clear)  # It holds functions that are linked to one side or the other.
    CuTeDSL._get_dsl().jit_cache.clear()
    patches.wrap(JitExecutor, "run_compiled_program", gpu.call)
    patches.wrap(tvm_ffi_provider.TVMFFIJitCompiledFunction, "__call__", gpu.call_through_ffi)
    patches.wrap(tvm_ffi_provider.TVMFFIJitCompiledFunctionWithKwargs, "__call__", gpu.call_through_ffi)
    patches.wrap(ExternalBinaryModule, "__getattr__", load_function)
    patches.set(_Loaded, call=gpu.call_through_ffi)
    patches.wrap(cute.runtime._Tensor, "__init__", _wrap_tensor)
    patches.wrap(ExecutionArgs, "record_arg_specs_from_compile_args", _remember_arguments)
    patches.wrap(ExecutionArgs, "generate_execution_args", _check_arguments)
    patches.set(utils.HardwareInfo, get_max_active_clusters=most_clusters)
    for module in (cutlass.testing, cute.testing):
        patches.wrap(module, "benchmark", _benchmark_once)
    patches.wrap(cutlass.testing, "_benchmark_for_autotune", _tune_once)
    _separate_quack_cache(patches, gpu.arch)
    patches.callback(memory.forget_freed)


class _Loaded:
    """A TVM FFI function from an object file. Libraries keep these, so it asks for the device at each call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @staticmethod
    def call(*_: Any) -> Any:
        raise RuntimeError("This function was loaded for the simulator, which no longer stands in for the GPU.")

    def __call__(self, *args: Any) -> Any:
        return self.call(self._function, *args)
