"""Address spaces. Global addresses are real ones: kernels work on the caller's CPU tensors in place."""

import bisect
import ctypes
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from cutekit.sim._errors import OutOfBounds
from cutekit.sim._history import History
from cutekit.sim._values import Array

POISON = 0xFF  # NaN in every floating-point format
SHARED_START = 1024  # The system keeps the first kibibyte of shared memory.
RANK_SHIFT = 24  # A shared address has its CTA's rank in the cluster above this bit.
WINDOW_SHIFT = 56  # A generic address has the number of its space above this bit.
WINDOWS = ("global", "shared::cluster", "local", "param")
MAX_FOLLOWED_BYTES = 2**28  # Larger buffers are neither checked for races nor copied for a second run.
UNLISTED = "If it is in a tensor that the kernel reaches through a pointer, list that in `tensors=`."
_CELLS = {size: np.dtype(f"V{size}") for size in (1, 2, 4, 8, 16, 32)}


class Memory:
    """Bytes whose valid offsets run from `start` to `end`. Shared memory also keeps a history, in `granule`s."""

    history: History | None = None
    granule = 16
    is_global = False
    unlisted = ""  # what to say of an address that is far outside
    pitch = 0  # in local memory, from one lane's bytes to the next one's

    def __init__(self, name: str, data: Array, start: int, end: int) -> None:
        self.name = name
        self.data = data
        self.start, self.end = start, end
        self.read_start, self.read_end = start, end
        self._cells: dict[int, Array] = {}

    @classmethod
    def poisoned(cls, name: str, start: int, end: int) -> "Memory":
        return cls(name, np.full(end + -end % 128, POISON, np.uint8), start, end)

    def cells(self, size: int) -> Array:
        """The memory as items of `size` bytes."""
        if size not in self._cells:
            self._cells[size] = self.data.view(_CELLS[size])
        return self._cells[size]

    def check(self, low: int, high: int, write: bool) -> None:
        """Raises unless the bytes from `low` up to `high` exist."""
        start, end = (self.start, self.end) if write else (self.read_start, self.read_end)
        if low < start or high > end:
            side = f"{self.start - low} bytes before" if low < start else f"{high - self.end} bytes past"
            far = self.unlisted and max(start - low, high - end) > end - start
            raise OutOfBounds(
                f"A {'write' if write else 'read'} reaches {side} {self.name}, which has {self.end - self.start} bytes."
                + f" {self.unlisted}" * bool(far)
            )


class _Mapped(Memory):
    """A buffer in global memory. It keeps what it held before the launch first wrote to it."""

    is_global = True
    is_written = False
    before: bytes | None = None

    def check(self, low: int, high: int, write: bool) -> None:
        super().check(low, high, write)
        if write and not self.is_written:
            self.is_written = True
            self.before = self.contents().tobytes() if self.end <= MAX_FOLLOWED_BYTES else None

    def contents(self) -> Array:
        return self.data[self.start : self.end]


class Buffer(NamedTuple):
    """The addresses that a tensor spans, and those of the allocation that it lies in."""

    name: str
    start: int
    end: int
    allocation: tuple[int, int]
    freed: bool = False  # The program has let go of it, but torch's allocator would keep its memory mapped.


class GlobalMemory:
    """The buffers of one launch.

    Reads may go on to the next multiple of 16 bytes within the allocation, as vector loads of unaligned rows do.
    """

    def __init__(self, buffers: Iterable[Buffer], unlisted: str = UNLISTED) -> None:
        self._unlisted = unlisted
        self.on_freed: Callable[[Buffer], None] = lambda _: None
        merged: list[Buffer] = []
        buffers = list(buffers)
        self._allocations = [range(*buffer.allocation) for buffer in buffers]
        for buffer in sorted((b for b in buffers if b.end > b.start), key=lambda b: b.start):
            last = merged[-1] if merged else None
            if last and (
                buffer.start < last.end or (buffer.start == last.end and buffer.allocation == last.allocation)
            ):
                merged[-1] = last._replace(end=max(last.end, buffer.end))
            else:
                merged.append(buffer)
        self._bases = [buffer.start & -32 for buffer in merged]
        self._buffers = merged
        self._memories: dict[int, _Mapped] = {}  # those that the launch has touched
        # An address between two buffers is blamed on the nearer one.
        self._borders = [(low.end + high.start) // 2 for low, high in zip(merged, merged[1:], strict=False)]

    def is_allocated(self, address: int) -> bool:
        """Whether there is memory at `address`, even if outside the tensors."""
        return any(address in allocation for allocation in self._allocations)

    def find(self, address: int) -> tuple[Memory, int]:
        """The memory nearest to `address`, and the address of its offset 0."""
        if not self._buffers:
            raise OutOfBounds(f"The kernel uses the address {address:#x}, and has no tensor. {self._unlisted}")
        index = bisect.bisect(self._borders, address)
        if index not in self._memories:
            self._memories[index] = _map(self._buffers[index], self._bases[index])
            self._memories[index].unlisted = self._unlisted
            if (buffer := self._buffers[index]).freed and buffer.start <= address < buffer.end:
                self.on_freed(buffer)
        return self._memories[index], self._bases[index]

    def written(self) -> dict[int, bytes]:
        """What the buffers that the launch has written hold now."""
        return {k: m.contents().tobytes() for k, m in self._memories.items() if m.before is not None}

    def redo(self, written: dict[int, bytes]) -> None:
        for k, data in written.items():
            self._memories[k].contents()[:] = np.frombuffer(data, np.uint8)

    def can_undo(self) -> bool:
        return all(memory.before is not None for memory in self._memories.values() if memory.is_written)

    def undo(self) -> None:
        """Puts back what the buffers held before the launch."""
        self.redo({k: memory.before for k, memory in self._memories.items() if memory.before is not None})


def _map(buffer: Buffer, base: int) -> _Mapped:
    size = buffer.end - base
    data = np.asarray(memoryview((ctypes.c_uint8 * (size + -size % 32)).from_address(base)))
    memory = _Mapped(buffer.name, data, buffer.start - base, size)
    memory.read_start = max(buffer.start & -16, buffer.allocation[0]) - base
    memory.read_end = min(buffer.end + -buffer.end % 16, buffer.allocation[1]) - base
    return memory
