"""Stand-ins for `torch.cuda`. Work runs as it is submitted, so streams and events have nothing to order."""

import contextlib
import functools
import importlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from cutekit.sim import _card
from cutekit.sim._card import Card
from cutekit.sim._emulation import graphs, memory
from cutekit.sim._emulation.patches import Patches
from cutekit.sim._emulation.tensors import CPU, GPU, is_cuda

handles = itertools.count(0x1000, 0x10)  # for streams, events and the like
_Generator = torch.Generator
_NO_EFFECT = (
    *("init", "_lazy_init", "synchronize", "empty_cache", "ipc_collect", "set_sync_debug_mode", "_sleep"),
    *("manual_seed_all", "seed", "seed_all", "reset_peak_memory_stats", "reset_max_memory_allocated"),
    *("set_rng_state", "set_rng_state_all"),  # Random tensors come from the CPU's generator.
)


def nothing(*_: Any, **__: Any) -> None:
    pass


def constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


class Event:
    """Its times are those of the simulation on the CPU."""

    device = GPU
    wait = synchronize = nothing
    query = constant(True)

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cuda_event = next(handles)
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        if self._time is None or end._time is None:
            raise ValueError("Both events must be recorded before the time between them is asked for.")
        return 1e3 * (end._time - self._time)


class Stream:
    device, device_index, priority = GPU, 0, 0
    wait_stream = wait_event = synchronize = nothing
    query = constant(True)

    def __init__(self, *_: Any, handle: int | None = None, **__: Any) -> None:
        self.cuda_stream = self.stream_id = next(handles) if handle is None else handle

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.cuda_stream == other.cuda_stream

    def __hash__(self) -> int:
        return self.cuda_stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __enter__(self) -> "Stream":
        _streams.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _streams.pop()

    def is_capturing(self) -> bool:
        return graphs.is_capturing()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


_DEFAULT = Stream(handle=0)
_streams = [_DEFAULT]  # The last is the current one.


class _DeviceGuard(contextlib.nullcontext):
    def __init__(self, device: Any) -> None:
        super().__init__()
        if device is not None and device != -1:
            is_cuda(device)


class _GeneratorType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)

    def __call__(cls, device: Any = CPU) -> torch.Generator:
        return _Generator(CPU if is_cuda(device) else device)


@contextlib.contextmanager
def _graph(graph: graphs.Graph, pool: Any = None, stream: Stream | None = None, **_: Any) -> Iterator[None]:
    with stream or Stream():
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


def _properties(card: Card) -> SimpleNamespace:
    major, minor = card.capability
    return SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        multi_processor_count=card.sm_count,
        total_memory=_card.MEMORY_BYTES,
        L2_cache_size=_card.L2_BYTES,
        warp_size=32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=_card.SM_THREADS,
        regs_per_multiprocessor=_card.SM_REGISTERS,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=_card.CTA_SHARED_BYTES,
        shared_memory_per_multiprocessor=_card.SM_SHARED_BYTES,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=card.name,
        uuid="00000000-0000-0000-0000-000000000000",
    )


def _allocated(*_: Any) -> int:
    return sum(storage.nbytes() for storage in memory.storages())


def _for_cpu_too(original: Callable[..., None], *args: Any) -> None:
    """The operands are CPU tensors, so it is the CPU's autocast that casts them."""
    original(*args)
    if len(args) == 2 and args[0] == "cuda":
        original("cpu", args[1])


def _profile_cpu(original: Callable[..., None], profiler: Any, *args: Any, **kwargs: Any) -> None:
    original(profiler, *args, **kwargs | {"use_device": None, "use_cpu": True})


@functools.cache
def _say_not_compiled() -> None:
    logging.getLogger("cutekit").warning("torch.compile is skipped in the simulator: the function runs as it is.")


def _eager(model: Any = None, **_: Any) -> Any:
    """In place of `torch.compile`, whose code for a GPU cannot run here."""
    if model is None:
        return _eager
    if isinstance(model, torch.nn.Module):
        _say_not_compiled()
        return model

    @functools.wraps(model)
    def call(*args: Any, **kwargs: Any) -> Any:
        _say_not_compiled()
        return model(*args, **kwargs)

    return call


def _restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    """For `torch.load`."""
    return memory.aligned_copy(storage, "a loaded tensor") if location.startswith("cuda") else None


def install(patches: Patches, card: Card) -> None:
    # torch imports this on demand, and it would then keep the stand-ins in its tables for good.
    importlib.import_module("torch._dynamo")
    shared = {
        "is_available": constant(True),
        "device_count": constant(1),
        "current_stream": lambda *_, **__: _streams[-1],
        "set_stream": lambda stream: _streams.__setitem__(-1, stream),
        "synchronize": nothing,
        "empty_cache": nothing,
        "memory_allocated": _allocated,
        "memory_reserved": _allocated,
        "max_memory_allocated": _allocated,
        "max_memory_reserved": _allocated,
    }
    patches.set(torch.accelerator, **shared, current_accelerator=constant(torch.device("cuda")))
    patches.set(torch.accelerator, current_device_index=constant(0), set_device_index=is_cuda)
    patches.set(torch.cuda, **dict.fromkeys(_NO_EFFECT, nothing) | shared)
    patches.set(
        torch.cuda,
        is_initialized=constant(True),
        is_bf16_supported=constant(True),
        current_device=constant(0),
        set_device=is_cuda,
        device=_DeviceGuard,
        device_of=lambda _: contextlib.nullcontext(),
        get_device_name=constant(card.name),
        get_device_capability=constant(card.capability),
        get_device_properties=constant(_properties(card)),
        get_arch_list=constant([card.arch[:-1]]),
        mem_get_info=lambda *_: (_card.MEMORY_BYTES - _allocated(), _card.MEMORY_BYTES),
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *_: torch.get_rng_state(),
        Stream=Stream,
        ExternalStream=lambda handle, *_, **__: Stream(handle=int(handle)),
        default_stream=constant(_DEFAULT),
        stream=lambda stream: stream or contextlib.nullcontext(),
        Event=Event,
        CUDAGraph=graphs.Graph,
        graph=_graph,
        graph_pool_handle=constant((0, 0)),
        is_current_stream_capturing=graphs.is_capturing,
    )
    patches.set(torch.cuda.graphs, graph_pool_handle=torch.cuda.graph_pool_handle)
    patches.set(torch.cuda.nvtx, range_push=constant(0), range_pop=constant(0), mark=nothing)
    patches.set(torch.cuda.profiler, start=nothing, stop=nothing)
    patches.set(torch._C, _cuda_getDevice=constant(0), _cuda_getCurrentRawStream=lambda _: _streams[-1].cuda_stream)
    patches.set(torch, Generator=_GeneratorType("Generator", (), {}), compile=_eager)
    patches.set(torch.version, cuda=torch.version.cuda or f"{_card.DRIVER_VERSION // 1000}.0")
    restorers = [(0, nothing, _restore), *torch.serialization._package_registry]
    patches.set(torch.serialization, _package_registry=restorers)
    patches.wrap(torch.autograd.profiler.profile, "__init__", _profile_cpu)
    patches.wrap(torch, "set_autocast_enabled", _for_cpu_too)
    patches.wrap(torch, "set_autocast_dtype", _for_cpu_too)
    patches.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
    patches.callback(_streams.__setitem__, slice(None), [_DEFAULT])
    patches.callback(graphs.abandon_capture)
