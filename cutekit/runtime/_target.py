"""Where kernels run: a GPU, or whatever stands in for one."""

import contextlib
import ctypes
import functools
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from cutekit._architectures import ARCHITECTURES, family_of
from cutekit.runtime._artifact import Artifact
from cutekit.runtime._compile import _TRACING, Kernel, compile_kernel
from cutekit.runtime._occupancy import Occupancy, ask_driver, typical_occupancy
from cutekit.runtime._private import private

_CUDA_VERSION = 13000
_empty_on_current_gpu = private("torch._C._dynamo.guards._empty_strided_cuda", otherwise=False)
_override: ContextVar["Target | None"] = ContextVar("cutekit_target")
_override_everywhere: list["Target | None"] = [None]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.devices: set[int] = set()


_thread = _ThreadState()


class DeviceError(RuntimeError):
    """The tensors are not on a GPU that cutekit has kernels for."""


class Target:
    """One GPU. A stand-in, such as the simulator, overrides `link` and `launch`."""

    simulated = False

    def __init__(self, device: torch.device, arch: str, sm_count: int, name: str) -> None:
        self.device = device
        self.arch = arch
        self.family = family_of(arch)
        self.sm_count = sm_count
        self.name = name
        self._index = device.index if device.type == "cuda" else None
        self._functions: dict[Kernel, Callable[..., None]] = {}

    @functools.cached_property
    def occupancy(self) -> Occupancy:
        """How many clusters run at once. A GPU's driver is asked, once; a stand-in answers as a typical card."""
        return typical_occupancy(self.family, self.sm_count)

    def load(self, kernel: Kernel) -> Callable[..., None]:
        """The kernel's host function, compiled and linked on first use."""
        if kernel not in self._functions:
            with _TRACING:
                if kernel not in self._functions:
                    self._functions[kernel] = self.link(self.build(kernel))
        return self._functions[kernel]

    def foresee(self, operator: Any, tensors: Any, options: Any) -> None:
        """Told of each new call before its kernels are loaded. A stand-in that only collects kernels uses this."""

    def build(self, kernel: Kernel) -> Artifact:
        """The kernel, compiled for this target."""
        return compile_kernel(kernel, self.arch)

    def link(self, artifact: Artifact) -> Callable[..., None]:
        """Brings the artifact's host code into this process."""
        from cutlass import cute

        with tempfile.NamedTemporaryFile(suffix=".o") as file:
            file.write(artifact.object_code)
            file.flush()
            return cute.runtime.load_module(file.name, enable_tvm_ffi=True)[artifact.symbol]

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """`torch.empty_strided` on this device. On the current GPU it skips the dispatcher, as compiled graphs do."""
        if _empty_on_current_gpu and self._index is not None and torch._C._cuda_getDevice() == self._index:
            return _empty_on_current_gpu(shape, strides, dtype)
        if dtype is torch.float4_e2m1fn_x2:  # In deterministic mode torch would fill it, which it cannot do.
            return self.empty(shape, strides, torch.uint8).view(dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def launch(self, function: Callable[..., None], tensors: Sequence[torch.Tensor | None], *args: Any) -> None:
        """Calls a loaded function on this device's current stream. `tensors` holds all that the kernel may touch."""
        index: Any = self._index
        stream = torch._C._cuda_getCurrentRawStream(index)
        if torch._C._cuda_getDevice() == index and index in _thread.devices:
            function(*args, stream)
            return
        from cuda.bindings import runtime

        with torch.cuda.device(index):
            runtime.cudaSetDevice(index)  # Encoding a tensor map needs a context, and a new thread has none yet.
            _thread.devices.add(index)
            function(*args, stream)

    def launch_with_workspace(
        self, function: Callable[..., None], tensors: Sequence[torch.Tensor | None], args: tuple[Any, ...], size: int
    ) -> None:
        """As `launch`, with the address of `size` bytes of scratch memory after `args`, or 0 if there are none.

        torch's allocator keeps that memory apart from other streams', and inside a graph's pool.
        """
        index: Any = self._index
        if index in _thread.devices and torch._C._cuda_getDevice() == index:  # Making no tensor saves a microsecond.
            stream = torch._C._cuda_getCurrentRawStream(index)
            address = size and torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
            try:
                function(*args, address, stream)
            finally:
                if address:
                    torch._C._cuda_cudaCachingAllocator_raw_delete(address)
            return
        scratch = torch.empty(size, dtype=torch.uint8, device=self.device) if size else None
        self.launch(function, (*tensors, scratch), *args, 0 if scratch is None else scratch.data_ptr())


class _Gpu(Target):
    @functools.cached_property
    def occupancy(self) -> Occupancy:
        from cuda.bindings import runtime

        try:
            with torch.cuda.device(self._index):
                runtime.cudaSetDevice(self._index)  # A new thread has no context yet.
                return ask_driver(self.sm_count)
        except OSError as error:  # as where the driver's PTX compiler is missing or switched off
            cause = f"The driver did not say how many clusters fit on {self.name}: {error}."
            warnings.warn(f"{cause} cutekit assumes a typical card, so some products may be slower.", stacklevel=1)
            return typical_occupancy(self.family, self.sm_count)


@contextlib.contextmanager
def use_target(target: Target, all_threads: bool = False) -> Iterator[Target]:
    """Sends this thread's calls on tensors of `target.device` to `target`, or every thread's that has no other."""
    with contextlib.ExitStack() as undo:
        if all_threads:
            _override_everywhere.append(target)
            undo.callback(_override_everywhere.remove, target)
        else:
            undo.callback(_override.reset, _override.set(target))
        yield target


def overriding_target() -> Target | None:
    """The target that `use_target` has set for this thread."""
    return _override.get(_override_everywhere[-1])


def target_for(device: torch.device) -> Target:
    """The target that runs kernels on tensors of `device`. Raises `DeviceError` if there is none."""
    target = overriding_target()
    return target if target is not None and target.device == device else _gpu(device)


def current_gpu() -> Target:
    """The target of torch's current CUDA device."""
    if not torch.cuda.is_available():
        raise DeviceError(_why_no_gpu())
    return target_for(torch.device("cuda", torch.cuda.current_device()))


@functools.cache
def _gpu(device: torch.device) -> Target:
    if device.type != "cuda" or not torch.cuda.is_available():
        way_out = 'Move them with .to("cuda").' if torch.cuda.is_available() else _why_no_gpu()
        raise DeviceError(
            f"cutekit's kernels run on a CUDA GPU, and these tensors are on {device}. {way_out} "
            'To simulate a kernel on CPU tensors, call it inside `with cutekit.sim.device("sm_90a"):`.'
        )
    if device.index is None:
        raise DeviceError("Name the GPU by its index, as in torch.device('cuda', 0).")
    card = torch.cuda.get_device_properties(device)
    if (arch := f"sm_{card.major}{card.minor}a") not in ARCHITECTURES:
        known = ", ".join(f"sm{name[3:-1]} ({x.cards})" for name, x in ARCHITECTURES.items())
        raise DeviceError(
            f"{card.name} is sm{card.major}{card.minor}; cutekit has kernels for {known}. "
            "Use one of those, or simulate the kernel on CPU tensors with cutekit.sim."
        )
    if unmet := _unmet_requirements():
        raise DeviceError(unmet)
    return _Gpu(device, arch, card.multi_processor_count, card.name)


def _why_no_gpu() -> str:
    return _unmet_requirements() or "torch finds no NVIDIA driver or GPU; check that nvidia-smi lists one."


def _unmet_requirements() -> str:
    """What is wrong with the driver and with torch's build. A CUDA 12 build runs on a driver that is too old too."""
    causes, driver, build = [], _driver_cuda_version(), torch.version.cuda
    if 0 < driver < _CUDA_VERSION:
        causes.append(
            f"The NVIDIA driver supports CUDA {driver // 1000}.{driver % 1000 // 10}, and cutekit needs CUDA 13. "
            "Update the driver to 580 or later."
        )
    if build is None:
        causes.append(f"torch {torch.__version__} was built without CUDA; install a CUDA 13 build.")
    elif int(build.split(".")[0]) < _CUDA_VERSION // 1000:
        causes.append(
            f"torch {torch.__version__} was built for CUDA {build}, so it requires a cuda-bindings older than the 13 "
            "that cutekit's kernels need. Install a CUDA 13 build of torch, and then cutekit again."
        )
    return " ".join(causes)


def _driver_cuda_version() -> int:
    """As 1000 × major + 10 × minor, or 0 if there is no driver."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value
