"""Stand-ins for the functions of `cuda.bindings`. Any other one raises `Unsupported`, and none reaches a driver."""

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from cutekit.sim import _card
from cutekit.sim._card import Card
from cutekit.sim._emulation import graphs, memory
from cutekit.sim._emulation.patches import Patches
from cutekit.sim._emulation.torch_cuda import constant, handles, nothing
from cutekit.sim._errors import OutOfBounds, Unsupported

# Each function goes by its name without "cu" or "cuda", "Async" and "_v2", and returns what follows the status.
_NO_EFFECT = (
    *("Init", "SetDevice", "DeviceSynchronize", "CtxSynchronize", "CtxSetCurrent", "CtxPushCurrent", "CtxDestroy"),
    *("DevicePrimaryCtxRelease", "StreamSynchronize", "StreamQuery", "StreamDestroy", "StreamWaitEvent"),
    *("EventSynchronize", "EventQuery", "EventDestroy", "GraphDestroy", "GraphExecDestroy", "LibraryUnload"),
    *("FuncSetAttribute", "GetLastError", "PeekAtLastError", "ProfilerStart", "ProfilerStop"),
)


def _address(value: Any) -> int:
    """Host memory may be given as any buffer."""
    return int(value) if hasattr(value, "__int__") and not isinstance(value, np.ndarray) else _bytes(value).ctypes.data


def _bytes(value: Any) -> Any:
    return np.frombuffer(value, np.uint8)


def _require_allocated(address: int, size: int) -> int:
    if size and not any(buffer.start <= address <= buffer.end - size for buffer in memory.buffers()):
        raise OutOfBounds(
            f"The host copies or sets {size} bytes at {address:#x}, which no allocation on the GPU holds."
        )
    return address


class _Cuda:
    """The state behind handles."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._objects: dict[int, Any] = {}

    def new(self, kind: Callable[[int], Any], value: Any = None) -> Any:
        self._objects[handle := next(handles)] = value
        return kind(handle)

    def get(self, handle: Any) -> Any:
        return self._objects[int(handle)]

    def attribute(self, attribute: Any) -> int:
        if int(attribute) not in self._card.attributes():
            raise Unsupported(f"The program asks for the device attribute {attribute!r}, which the simulator lacks.")
        return self._card.attributes()[int(attribute)]

    def allocate(self, size: int, place: str = "cuda") -> int:
        storage = memory.allocate(size, place)
        self._objects[storage.data_ptr()] = storage
        return storage.data_ptr()

    def free(self, address: Any, *_: Any) -> None:
        self._objects.pop(int(address), None)

    def record(self, event: Any, *_: Any) -> None:
        self._objects[int(event)] = time.perf_counter()

    def copy(self, on_gpu: str, to: Any, source: Any, size: int, *_: Any) -> None:
        """`on_gpu` is as in "HtoD": which ends must lie in the GPU's memory."""
        for end, letter in ((source, on_gpu[0]), (to, on_gpu[-1])):
            if letter == "D":
                _require_allocated(int(end), size)
        graphs.submit(lambda: ctypes.memmove(_address(to), _address(source), size))

    def fill(self, width: int, address: Any, value: int, count: int, *_: Any) -> None:
        data = (value % 256**width).to_bytes(width, "little") * count
        at = _require_allocated(int(address), len(data))
        graphs.submit(lambda: ctypes.memmove(at, data, len(data)))

    def functions(self, stream: Any, event: Any, graph: Any, executable: Any, pointer: Any) -> dict[str, Any]:
        """Those that the driver and the runtime share. The arguments are the types of their handles."""
        kinds = ("HtoH", "HtoD", "DtoH", "DtoD", "??")
        functions: dict[str, Callable[..., Any]] = {
            "DriverGetVersion": constant(_card.DRIVER_VERSION),
            "MemGetInfo": constant((_card.MEMORY_BYTES, _card.MEMORY_BYTES)),
            "EventElapsedTime": lambda start, end: 1e3 * (self.get(end) - self.get(start)),
            "StreamBeginCapture": lambda *_: graphs.Graph().capture_begin(),
            "StreamEndCapture": lambda *_: self.new(graph, graphs.end_capture()),
            "GraphGetNodes": lambda handle, *_: ([], len(self.get(handle).nodes)),
            "GraphInstantiate": lambda handle, *_: self.new(executable, self.get(handle)),
            "GraphLaunch": lambda handle, *_: self.get(handle).replay(),
            "Memset": functools.partial(self.fill, 1),
        }
        functions |= {f"MemsetD{8 * width}": functools.partial(self.fill, width) for width in (1, 2, 4)}
        functions |= {f"Memcpy{kind}": functools.partial(self.copy, kind) for kind in kinds[1:4]}
        functions["Memcpy"] = lambda to, source, size, kind=4, *_: self.copy(
            kinds[int(kind) if isinstance(kind, int) else 4], to, source, size
        )
        for names, function in {
            ("StreamCreate", "StreamCreateWithFlags", "StreamCreateWithPriority"): lambda *_: self.new(stream),
            ("EventCreate", "EventCreateWithFlags"): lambda *_: self.new(event),
            ("EventRecord", "EventRecordWithFlags"): self.record,
            ("Malloc", "MallocManaged", "MemAlloc", "MemAllocManaged"): lambda size, *_: pointer(self.allocate(size)),
            ("MallocHost", "HostAlloc", "MemAllocHost", "MemHostAlloc"): lambda n, *_: self.allocate(n, "pinned"),
            ("Free", "FreeHost", "MemFree", "MemFreeHost"): self.free,
            _NO_EFFECT: nothing,
        }.items():
            functions |= dict.fromkeys(names, function)
        return functions


def _stand_in(name: str, function: Callable[..., Any] | None, success: Any) -> Callable[..., tuple[Any, ...]]:
    def call(*args: Any) -> tuple[Any, ...]:
        if function is None:
            raise Unsupported(f"The program calls {name}, which the simulator does not provide.")
        result = function(*args)
        return (success,) if result is None else (success, *result) if isinstance(result, tuple) else (success, result)

    return call


def install(patches: Patches, card: Card) -> None:
    from cuda.bindings import driver, runtime

    cuda = _Cuda(card)
    of_driver = cuda.functions(driver.CUstream, driver.CUevent, driver.CUgraph, driver.CUgraphExec, driver.CUdeviceptr)
    of_driver |= dict.fromkeys(("DeviceGet", "CtxGetDevice"), constant(driver.CUdevice(0)))
    context = constant(driver.CUcontext(next(handles)))
    of_driver |= dict.fromkeys(("CtxGetCurrent", "CtxCreate", "CtxPopCurrent", "DevicePrimaryCtxRetain"), context)
    of_driver |= {
        "DeviceGetCount": constant(1),
        "DeviceGetName": constant(card.name.encode() + b"\0"),
        "DeviceTotalMem": constant(_card.MEMORY_BYTES),
        "DeviceGetAttribute": lambda attribute, _device: cuda.attribute(attribute),
    }
    types = runtime.cudaStream_t, runtime.cudaEvent_t, runtime.cudaGraph_t, runtime.cudaGraphExec_t, int
    of_runtime = cuda.functions(*types) | {
        "GetDeviceCount": constant(1),
        "GetDevice": constant(0),
        "RuntimeGetVersion": constant(_card.DRIVER_VERSION),
        "DeviceGetAttribute": lambda attribute, _device: cuda.attribute(attribute),
    }
    for module, prefix, functions, success in (
        (driver, "cu", of_driver, driver.CUresult.CUDA_SUCCESS),
        (runtime, "cuda", of_runtime, runtime.cudaError_t.cudaSuccess),
    ):
        functions |= dict.fromkeys(("GetErrorName", "GetErrorString"), lambda error: error.name.encode())
        stand_ins = {
            name: _stand_in(name, functions.get(name[len(prefix) :].split("_")[0].removesuffix("Async")), success)
            for name, value in vars(module).items()
            if name.startswith(prefix) and callable(value) and not isinstance(value, type)
        }
        patches.callback(vars(module).update, {name: getattr(module, name) for name in stand_ins})
        vars(module).update(stand_ins)
