"""Matrix tiles in shared memory, laid out as TMA writes them and as the tensor cores read them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from cutekit import layouts, tma
from cutekit.device.ptx import TYPE_BYTES, Value
from cutekit.device.tiles._types import DSL_TYPES, name_of

_SPANS = (128, 64, 32)


def check_tile(dtype: str, shape: tuple[int, int], major: int) -> None:
    """Refuses what no kind of tile can be."""
    if dtype not in TYPE_BYTES:
        raise TypeError(f"A tile cannot hold {dtype!r}. Use one of the names {', '.join(map(repr, TYPE_BYTES))}.")
    if not (isinstance(shape, tuple) and len(shape) == 2 and all(isinstance(n, int) and n > 0 for n in shape)):
        raise ValueError(f"A tile's shape cannot be {shape!r}. Pass a tuple of two positive Python integers.")
    if major not in (0, 1):
        raise ValueError(f"major is {major!r}. Pass 1 for a row-major tile or 0 for a column-major one.")


@dataclass(frozen=True, eq=False)
class SharedTile:
    """A `shape` of `dtype` elements whose mode `major` is contiguous.

    That mode is cut into slabs of `span` bytes, the widest swizzle that divides it, and the slabs follow each other.
    `address` is None until `at` gives the tile a place, which must be a multiple of `alignment`.
    In a ring, `slot` counts the tiles before this one.
    """

    dtype: str
    shape: tuple[int, int]
    major: int = 1
    address: Value = None
    slot: Value = 0

    def __post_init__(self) -> None:
        check_tile(self.dtype, self.shape, self.major)
        if self.shape[self.major] * self.element_bytes % _SPANS[-1] or self.shape[1 - self.major] % 8:
            raise ValueError(
                f"A {self.shape} tile of {self.dtype} with mode {self.major} contiguous has no swizzled layout. "
                f"Make that mode a multiple of {_SPANS[-1] // self.element_bytes} and the other a multiple of 8."
            )

    @classmethod
    def of(cls, plan: Any) -> "SharedTile":
        """The tile that `plan` moves."""
        for major in (1, 0):
            tile = cls(plan.dtype, tuple(plan.tile), major) if plan.tile[1 - major] % 8 == 0 else None
            if tile is not None and tile.layout == plan.smem:
                return tile
        raise ValueError(f"The tensor cores cannot read {plan.smem}. Make the plan with SharedTile(...).plan().")

    @property
    def T(self) -> "SharedTile":
        """The transpose, in the same memory."""
        return SharedTile(self.dtype, (self.shape[1], self.shape[0]), 1 - self.major, self.address, self.slot)

    @property
    def element_bytes(self) -> int:
        """Bytes in one element."""
        return TYPE_BYTES[self.dtype]

    @property
    def bytes(self) -> int:
        """Bytes in the tile."""
        return self.shape[0] * self.shape[1] * self.element_bytes

    @property
    def span(self) -> int:
        """Bytes in one row of a slab, which is also the width of the swizzle."""
        return next(span for span in _SPANS if self.shape[self.major] * self.element_bytes % span == 0)

    @property
    def slab_bytes(self) -> int:
        """Bytes from one slab to the next."""
        return self.span * self.shape[1 - self.major]

    panel_bytes = slab_bytes  # an older name

    @property
    def alignment(self) -> int:
        """The period of the swizzle."""
        return 8 * self.span

    @property
    def layout(self) -> Any:
        """The tile as a swizzled layout, in elements, with the swizzle on byte addresses."""
        width = self.span // self.element_bytes
        rows, slabs = self.shape[1 - self.major], self.shape[self.major] // width
        shape, stride = (rows, (width, slabs)), (width, (1, width * rows))
        plain = layouts.Layout(shape, stride) if self.major == 1 else layouts.Layout(shape[::-1], stride[::-1])
        swizzle = layouts.Swizzle(self.span.bit_length() - 5, 4, 3)
        return layouts.SwizzledLayout(swizzle, plain, 0, "bytes", 8 * self.element_bytes)

    def plan(self, batch_modes: int = 0, multicast: int = 1) -> Any:
        """The TMA plan between this tile and a matrix of the same major, of extents known only at run time."""
        stride = tuple(1 if mode == self.major else None for mode in range(2 + batch_modes))
        gmem = tma.DynamicLayout(shape=(None,) * len(stride), stride=stride)
        return tma.plan(gmem, self.layout, self.shape, dtype=self.dtype, multicast=multicast)

    def im2col_plan(self, spatial_rank: int, multicast: int = 1) -> Any:
        """The im2col plan for this tile of (output pixels, channels), for any image and any convolution."""
        gmem = tma.DynamicLayout(shape=(None,) * (2 + spatial_rank), stride=(None, 1, *[None] * spatial_rank))
        return tma.plan_im2col(gmem, self.layout, dtype=self.dtype, multicast=multicast)

    def gather_plan(self, multicast: int = 1) -> Any:
        """The plan between this tile and any rows of a row-major matrix. It needs Blackwell."""
        return tma.plan_gather(tma.DynamicLayout((None, None), (None, 1)), self.layout, self.dtype, multicast)

    def to_dsl(self) -> Any:
        """The same memory as a `cute.Tensor`, with the swizzle in its pointer, as `cute.copy` and MMAs take it."""
        if self.address is None:
            raise ValueError(f"This {self.shape} shared tile has no memory yet. Get it from block.allocate(tile).")
        kind, layout = DSL_TYPES[self.dtype], layouts.to_dsl(self.layout)
        pointer = cute.make_ptr(kind, self.address, cute.AddressSpace.smem, assumed_align=self.alignment)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, kind), layout.outer)

    @classmethod
    def from_dsl(cls, tensor: Any) -> "SharedTile":
        """The same memory as a `cute.Tensor` of two modes, which must be laid out as one of these tiles is."""
        if not isinstance(tensor, cute.Tensor) or tensor.memspace != cute.AddressSpace.smem or cute.rank(tensor) != 2:
            raise TypeError(f"{tensor} is no matrix in shared memory. Slice out one stage, as in sA[None, None, 0].")
        dtype, shape = name_of(tensor.element_type), (cute.size(tensor, [0]), cute.size(tensor, [1]))
        given = layouts.from_dsl(tensor)
        offsets = layouts.to_numpy(given)
        tile = cls(dtype, shape, int(offsets[0, 1] == 1))
        if (layouts.to_numpy(tile.layout) != offsets).any():
            raise ValueError(f"{given} is not a SharedTile's layout. Make the tensor with {tile.layout}.")
        if tensor.iterator.alignment < tile.alignment:
            raise ValueError(f"The swizzle of {given} repeats every {tile.alignment} bytes. Align the tensor to that.")
        return tile.at(Int32(tensor.iterator.toint()))

    def at(self, address: Value, slot: Value = 0) -> "SharedTile":
        """The same tile at a shared-memory address."""
        return dataclasses.replace(self, address=address, slot=slot)

    def unswizzled_offset(self, row: Value, column: Value) -> Value:
        """An element's byte offset before the swizzle, which is what a tensor-core descriptor holds."""
        across, along = (row, column) if self.major == 1 else (column, row)
        along = along * self.element_bytes
        if self.slab_bytes == self.bytes:
            return across * self.span + along
        return across * self.span + (along & self.span - 1) + (along >> self.span.bit_length() - 1) * self.slab_bytes

    def address_of(self, row: Value, column: Value) -> Value:
        """Where an element is."""
        offset = self.unswizzled_offset(row, column)
        return self.address + (offset ^ (offset >> 3 & self.span - 16))

    def address_near(self, origin: Sequence[Value], step: Sequence[int]) -> Value:
        """Where `origin + step` is. Steps that differ by whole periods of the swizzle share their arithmetic."""
        across, along = step if self.major == 1 else step[::-1]
        slabs, along = divmod(along, self.span // self.element_bytes)
        down, right = (across % 8, along) if self.major == 1 else (along, across % 8)
        skipped = across // 8 * self.alignment + slabs * self.slab_bytes
        return self.address_of(origin[0] + down, origin[1] + right) + skipped
