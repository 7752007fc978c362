"""Tensors in global memory, with any strides, as threads address them."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Int32, Int64, Uint32

from cutekit.device.ptx import TYPE_BYTES, Value, select

_WIDEST_ACCESS = 16


@dataclass(frozen=True)
class TensorType:
    """What a kernel is compiled for: a type, the mode that is contiguous if any is, and the widest safe access.

    `alignment` divides the address, the other modes' strides and the contiguous mode's length, all in bytes.
    """

    dtype: str
    contiguous: int | None
    alignment: int

    @classmethod
    def of(cls, dtype: str, shape: Sequence[int], strides: Sequence[int], address: int) -> "TensorType":
        """The type of a real tensor, whose strides are in elements."""
        size, modes = TYPE_BYTES[dtype], [mode for mode, extent in enumerate(shape) if extent > 1]
        contiguous = next((mode for mode in reversed(modes) if strides[mode] == 1), None)
        if contiguous is None:
            return cls(dtype, None, size)
        lengths = (size * (shape[mode] if mode == contiguous else strides[mode]) for mode in modes)
        return cls(dtype, contiguous, math.gcd(_WIDEST_ACCESS, address, *lengths))

    def bind(self, address: Value, shape: Sequence[Value], strides: Sequence[Value]) -> "GlobalTensor":
        """The tensor inside a kernel, from its run-time address, extents and strides in bytes."""
        known = (TYPE_BYTES[self.dtype] if mode == self.contiguous else x for mode, x in enumerate(strides))
        return GlobalTensor(self.dtype, address, tuple(shape), tuple(known), self.alignment)


@dataclass(frozen=True, eq=False)
class GlobalTensor:
    """A tensor that `copy` reads and writes within its `shape`. `x[i]` indexes the first mode, and `x.T` transposes.

    `strides` are in bytes. A stride that is the Python integer 0 repeats the tensor without end along that mode.
    """

    dtype: str
    address: Value
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    alignment: int

    def __getitem__(self, index: Value) -> "GlobalTensor":
        """An index out of range gives an empty tensor."""
        first, *rest = index if isinstance(index, tuple) else (index,)
        if len(self.shape) <= 2 or not isinstance(first, int | Int32):
            raise TypeError(
                f"Cannot index a tensor of {len(self.shape)} modes with a {type(first).__name__}. Only the modes "
                "before the last two take an index, which is an Int32; choose a matrix's tile with copy(..., at=)."
            )
        inside = Uint32(Int32(first)) < Uint32(self.shape[0])
        part = GlobalTensor(
            self.dtype,
            self.address + Int64(first) * self.strides[0],
            tuple(select(inside, Int32(extent), 0) for extent in self.shape[1:]),
            self.strides[1:],
            self.element_bytes if isinstance(self.strides[0], int) and self.strides[0] else self.alignment,
        )
        return part[tuple(rest)] if rest else part

    __iter__ = None  # Python would otherwise iterate by indexing, for ever.

    @property
    def T(self) -> "GlobalTensor":
        """The last two modes exchanged."""
        shape, strides = ((*x[:-2], *x[:-3:-1]) for x in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)

    @property
    def element_bytes(self) -> int:
        """Bytes in one element."""
        return TYPE_BYTES[self.dtype]

    @property
    def major(self) -> int | None:
        """Which of the last two modes is known to be contiguous: 0, 1 or None."""
        return next((mode for mode in (1, 0) if isinstance(x := self.strides[mode - 2], int) and x), None)

    def _repeats(self, mode: int) -> bool:
        return isinstance(self.strides[mode], int) and not self.strides[mode]

    def _from(self, corner: Sequence[Value]) -> "GlobalTensor":
        """The rest of a matrix from an element on; nothing, if that is before the first."""
        address, shape = self.address, list(self.shape)
        for mode, start in enumerate(corner):
            if not self._repeats(mode):
                address = address + Int64(start) * self.strides[mode]
                shape[mode] = select(start < 0, 0, Int32(shape[mode] - start))
        return dataclasses.replace(self, address=address, shape=tuple(shape))

    def _locate(self, origin: Sequence[Value], step: Sequence[int]) -> tuple[Value, Value]:
        """The address of a matrix's element `origin + step`, and whether it is inside."""
        modes = [mode for mode in (0, 1) if not self._repeats(mode)]
        address, inside = self.address, True
        for mode in modes:
            address = address + Int64(origin[mode]) * self.strides[mode]
        for mode in modes:
            address = address + Int64(step[mode]) * self.strides[mode]
            inside = (self.shape[mode] - origin[mode] > step[mode]) & inside
        return address, inside
