"""Tensors in global memory, with any strides, as threads address them."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Int32, Int64, Integer, Numeric, Uint32, Uint64, cute

from cutekit.device.ptx import TYPE_BYTES, Value, atomic_type, load_words, pairs, ptx, select, store_words
from cutekit.device.tiles._types import DSL_TYPES, name_of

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

    def __getitem__(self, index: Value) -> Any:
        """With an index for every mode, this loads the element. One out of range gives zero, or an empty tensor."""
        part, inside = self._index(index)
        if part.shape:
            return part
        stored = "uint8" if self.dtype == "bool" else self.dtype
        words = load_words("global", part.address, 1, pairs.register_kind(stored), inside, 8 * self.element_bytes)
        return pairs.as_value(pairs.decode(words, stored)[0], self.dtype)

    def __setitem__(self, index: Value, value: Value) -> None:
        """Each thread that runs this rounds and stores one element, unless it is out of range."""
        address, inside, word = self._element(index, value)
        store_words("global", address, [word], inside, 8 * self.element_bytes)

    def atomic_add(self, index: Value, value: Value) -> Value:
        """Each thread adds to a 32- or 64-bit element, and gets what was there before. This orders nothing else."""
        if self.element_bytes < 4:
            raise TypeError(f"atomic_add cannot take {self.dtype}. Use a wider tensor, or copy(..., reduce='add').")
        address, inside, word = self._element(index, value)
        text = f"@$3 atom.global.add.{atomic_type('add', self.dtype)} $0, [$1], $2;"
        return ptx(text, address, word, Boolean(inside), updates=[type(word)(0)])[0]

    def to_dsl(self) -> Any:
        """The same memory as a `cute.Tensor`, whose accesses are not checked against its shape."""
        size = self.element_bytes
        unit = self.alignment // size
        strides = (x // size if isinstance(x, int) else cute.assume(x // size, unit) for x in self.strides)
        pointer = cute.make_ptr(
            DSL_TYPES[self.dtype], self.address, cute.AddressSpace.gmem, assumed_align=self.alignment
        )
        return cute.make_tensor(pointer, cute.make_layout(self.shape, stride=tuple(strides)))

    @classmethod
    def from_dsl(cls, tensor: Any) -> "GlobalTensor":
        """The same memory as a `cute.Tensor` with flat modes. Its accesses are as wide as its type shows to be safe."""
        if not isinstance(tensor, cute.Tensor) or tensor.memspace == cute.AddressSpace.smem or cute.depth(tensor) != 1:
            raise TypeError(f"{tensor} is no tensor in global memory with flat modes. Pass one such as from_dlpack's.")
        dtype = name_of(tensor.element_type)
        size, strides = TYPE_BYTES[dtype], tensor.stride
        contiguous = next((i for i, x in enumerate(strides) if isinstance(x, int) and x == 1), None)
        lengths = [tensor.shape[i] if i == contiguous else x for i, x in enumerate(strides)]
        known = (size * (x if isinstance(x, int) else getattr(x, "divisibility", 1)) for x in lengths)
        alignment = size if contiguous is None else math.gcd(_WIDEST_ACCESS, tensor.iterator.alignment, *known)
        shape, steps = [Int32(x) for x in tensor.shape], [Int64(x) * size for x in strides]
        return TensorType(dtype, contiguous, max(size, alignment)).bind(Int64(tensor.iterator.toint()), shape, steps)

    def _index(self, index: Value) -> tuple["GlobalTensor", Value]:
        """The part that some leading indices select, and whether they are all in range."""
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) > len(self.shape) or not all(isinstance(i, int | Integer) for i in indices):
            raise TypeError(
                f"Cannot index a tensor of {len(self.shape)} modes with {[type(i).__name__ for i in indices]}. "
                "Pass at most an integer for each; choose a matrix's tile with copy(..., at=)."
            )
        if len(indices) == len(self.shape) and any(isinstance(i, int) and i < 0 for i in indices):
            raise IndexError(f"{index} is negative, and indices do not wrap. Count from x.shape instead.")
        address, alignment, inside = self.address, self.alignment, True
        for i, extent, stride in zip(indices, self.shape, self.strides, strict=False):
            is_wide = isinstance(i, Integer) and i.width == 64
            inside = (Uint64(Int64(i)) < Uint64(extent) if is_wide else Uint32(Int32(i)) < Uint32(extent)) & inside
            address = address + Int64(i) * stride
            alignment = self.element_bytes if isinstance(stride, int) and stride else alignment
        shape = tuple(select(inside, Int32(extent), 0) for extent in self.shape[len(indices) :])
        return GlobalTensor(self.dtype, address, shape, self.strides[len(indices) :], alignment), inside

    def _element(self, index: Value, value: Value) -> tuple[Value, Value, Value]:
        """An element's address, whether it is in range, and the register to store there."""
        part, inside = self._index(index)
        if part.shape or not isinstance(value, int | float | Numeric):
            raise TypeError(f"Give a number and all {len(self.shape)} indices, or store a whole tile with copy.")
        value, stored = pairs.as_value(value, self.dtype), "uint8" if self.dtype == "bool" else self.dtype
        return part.address, inside, pairs.encode([value, value], stored)[0]

    def _as_matrix(self, axis: int) -> "GlobalTensor":
        """A vector along `axis`, repeated along the other. A tensor of no modes is repeated along both."""
        shape, strides = (1, *self.shape, 1)[:2], (0, *self.strides, 0)[:2]
        matrix = dataclasses.replace(self, shape=shape, strides=strides)
        return matrix if axis == 1 else matrix.T

    __iter__ = None  # Python would otherwise iterate by indexing, for ever.

    @property
    def T(self) -> "GlobalTensor":
        """The last two modes exchanged."""
        if len(self.shape) < 2:
            return self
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
