"""The simulated GPU's memory: the storages of CPU tensors that carry a mark, each aligned as CUDA aligns it."""

import contextlib
import ctypes
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from cutekit.runtime._private import private
from cutekit.sim._memory import POISON, Buffer

ALIGNMENT = 512  # that of torch's CUDA allocator; cudaMalloc promises half of it
_CHUNK = 16
_PYTHON = private("torch._C.DispatchKey.Python")  # Fake tensors and wrappers have it.
_names: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()  # all that kernels can reach
# torch's allocator keeps freed memory mapped, so a kernel that still uses it often works. These are the latest.
_freed: deque[tuple[torch.UntypedStorage, Buffer]] = deque()
_FREED_COUNT, _FREED_BYTES = 128, 2**28


def storage_of(value: Any) -> torch.UntypedStorage | None:
    """None unless `value` is a dense tensor with memory of its own on the CPU."""
    if not isinstance(value, torch.Tensor):
        return None
    with torch._C.DisableTorchFunction():
        value = _unwrapped(value)
        if value.is_cpu and torch._C._has_storage(value) and not torch._C._dispatch_keys(value).has(_PYTHON):
            return value.untyped_storage()
    return None


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The real tensor inside those of `torch.vmap` and `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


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
            tensor = _unwrapped(tensor)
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
        weakref.finalize(copy, _retire, block, _buffer(name, copy.data_ptr(), size)).atexit = False
        with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
            as_bytes(copy).copy_(as_bytes(storage))  # A graph that is being captured sees this.
    copy._cutekit_place, copy._cutekit_address = place, copy.data_ptr()
    _names[copy] = name
    return copy


def _retire(block: torch.UntypedStorage, buffer: Buffer) -> None:
    _freed.append((block, buffer._replace(freed=True)))
    while len(_freed) > _FREED_COUNT or sum(old.end - old.start for _, old in _freed.copy()) > _FREED_BYTES:
        _freed.popleft()


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Calls to torch in this block pass no mode."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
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


def _buffer(name: str, at: int, size: int) -> Buffer:
    """Vector loads may run on to the end of an allocation's last 16 bytes."""
    return Buffer(f"{name} at {at:#x}", at, at + size, (at, at + size + -size % _CHUNK))


def buffers() -> list[Buffer]:
    return [_buffer(name, storage.data_ptr(), storage.nbytes()) for storage, name in list(_names.items())]


def reachable() -> tuple[list[Buffer], object]:
    """All that a kernel may touch, and something that keeps its memory there."""
    kept, freed = storages(), _freed.copy()
    return list({buffer.start: buffer for buffer in (*buffers(), *(old for _, old in freed))}.values()), (kept, freed)


def forget_freed() -> None:
    _freed.clear()
