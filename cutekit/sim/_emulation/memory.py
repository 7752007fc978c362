"""The simulated GPU's memory: the storages of CPU tensors that carry a mark, each aligned as CUDA aligns it."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from cutekit.sim._memory import POISON, Buffer

ALIGNMENT = 512  # that of torch's CUDA allocator; cudaMalloc promises half of it
_CHUNK = 16
_PYTHON = torch._C.DispatchKey.Python  # Fake tensors and wrappers have it.
_names: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()  # all that kernels can reach


def storage_of(value: Any) -> torch.UntypedStorage | None:
    """None unless `value` is a dense tensor with memory of its own on the CPU."""
    if not isinstance(value, torch.Tensor):
        return None
    with torch._C.DisableTorchFunction():
        if value.is_cpu and torch._C._has_storage(value) and not torch._C._dispatch_keys(value).has(_PYTHON):
            return value.untyped_storage()
    return None


def place_of(value: Any) -> str:
    """One of "cuda", "pinned", and "" for anything else."""
    return getattr(storage_of(value), "_cutekit_place", "")


def is_on_gpu(value: Any) -> bool:
    return place_of(value) == "cuda"


def adopt(*tensors: Any, place: str = "cuda") -> None:
    """Moves new tensors to the GPU or to pinned memory, in place. Those that share memory still do afterwards."""
    moved: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    for tensor in tensors:
        storage: Any = storage_of(tensor)
        if storage is None or getattr(storage, "_cutekit_address", None) == storage.data_ptr():
            continue
        with torch._C.DisableTorchFunction():
            if storage not in moved:
                name = f"the {str(tensor.dtype).removeprefix('torch.')} tensor of shape {tuple(tensor.shape)}"
                moved[storage] = aligned_copy(storage, name, place)
            repoint(tensor, moved[storage])


def aligned_copy(storage: torch.UntypedStorage, name: str, place: str = "cuda") -> torch.UntypedStorage:
    copy: Any = torch.UntypedStorage(0)
    if size := storage.nbytes():
        # The spare bytes keep allocations apart, so that a small overrun lands in none.
        block = torch.UntypedStorage(size + 2 * ALIGNMENT)
        start = -block.data_ptr() % ALIGNMENT
        copy = block[start : start + size]
        with torch._C.DisableTorchFunction():
            as_bytes(copy).copy_(as_bytes(storage))  # A graph that is being captured sees this.
    copy._cutekit_place, copy._cutekit_address = place, copy.data_ptr()
    _names[copy] = name
    return copy


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Calls to torch in this block pass no mode."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def as_bytes(storage: Any) -> torch.Tensor:
    with unseen():
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def repoint(tensor: torch.Tensor, storage: Any) -> None:
    with unseen():
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        tensor.data = empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def poison(storage: torch.UntypedStorage) -> None:
    """Fills it with NaNs, so that output which no kernel wrote shows."""
    ctypes.memset(storage.data_ptr(), POISON, storage.nbytes())


def allocate(size: int, place: str = "cuda") -> torch.UntypedStorage:
    storage = aligned_copy(torch.UntypedStorage(size), f"the allocation of {size} bytes", place)
    poison(storage)
    return storage


def storages() -> list[torch.UntypedStorage]:
    return list(_names)


def buffers() -> list[Buffer]:
    """All that a kernel may touch. Vector loads may run on to the end of an allocation's last 16 bytes."""
    spans = [(name, storage.data_ptr(), storage.nbytes()) for storage, name in list(_names.items())]
    return [Buffer(f"{name} at {at:#x}", at, at + size, (at, at + size + -size % _CHUNK)) for name, at, size in spans]
