"""Encodes a plan's descriptor in the host function, from values that may be known only at run time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64
from cutlass._mlir.dialects import llvm
from cutlass.experimental.cuda import tensor_map as dsl_maps

from cutekit.device.ptx import Value, select
from cutekit.tensormap._encode import IM2COL_BIT, LARGE_TENSOR_BIT, SMALL_TENSOR_BYTES, im2col_word
from cutekit.tensormap._formats import SWIZZLES, format_of
from cutekit.tma import Convolution, Im2colMap, Im2colPlan, TensorMap

_FLAGS_WORD, _BOX_WORD = 1, 7


class MapExtents(NamedTuple):
    """The part of a descriptor that is known only at run time, as a kernel's argument."""

    global_dim: Sequence[Value]
    global_strides: Sequence[Value]

    @classmethod
    def of(cls, descriptor: TensorMap) -> "MapExtents":
        """The values for a launch, from what `plan.check` returned."""
        return cls(tuple(descriptor.global_dim), tuple(descriptor.global_strides))

    @classmethod
    def example(cls, plan: Any) -> "MapExtents":
        """Values of the right types, to compile with."""
        rank = len(plan.box_dim)
        return cls((Int64(0),) * rank, (Int64(0),) * (rank - 1))

    def typed(self) -> "MapExtents":
        """The same values as the DSL's integers, which a function needs unless it was compiled for TVM FFI."""
        return MapExtents(*(tuple(map(Int64, values)) for values in self))


class Im2colExtents(NamedTuple):
    """`MapExtents` for an im2col plan: the image and the convolution, so that one kernel serves any. Width first."""

    global_dim: Sequence[Value]
    global_strides: Sequence[Value]
    lower_corner: Sequence[Value]
    upper_corner: Sequence[Value]
    stride: Sequence[Value]
    filter: Sequence[Value]
    dilation: Sequence[Value]

    @classmethod
    def of(cls, descriptor: Im2colMap, convolution: Convolution) -> "Im2colExtents":
        """The values for a launch, from what `plan.check` returned for this convolution."""
        d, c = descriptor, convolution
        walk = d.lower_corner, d.upper_corner, d.element_strides[1:-1]
        if walk != (c.lower_corner, c.upper_corner, c.stride[::-1]):
            raise ValueError(f"{d} is not a descriptor for {c}. Pass what plan.check returned for that convolution.")
        return cls(d.global_dim, d.global_strides, *walk, c.filter[::-1], c.dilation[::-1])

    @classmethod
    def example(cls, plan: Im2colPlan) -> "Im2colExtents":
        """Values of the right types, to compile with."""
        rank = plan.spatial_rank
        return cls((Int64(0),) * (rank + 2), (Int64(0),) * (rank + 1), *[(Int32(0),) * rank] * 5)

    def typed(self) -> "Im2colExtents":
        """As `MapExtents.typed`."""
        tensor = MapExtents(self.global_dim, self.global_strides).typed()
        return Im2colExtents(*tensor, *(tuple(map(Int32, values)) for values in self[2:]))


def extents_for(plan: Any, extents: Any) -> Any:
    """The given extents, which must be of the plan's kind, or else those of a static plan."""
    kind = Im2colExtents if isinstance(plan, Im2colPlan) else MapExtents
    if extents is None:
        descriptor = plan.descriptor
        return MapExtents.of(descriptor) if kind is MapExtents else Im2colExtents.of(descriptor, plan.convolution)
    if hasattr(extents, "filter") != (kind is Im2colExtents):
        raise TypeError(f"{plan} needs {kind.__name__}, not {type(extents).__name__}.")
    return extents


def encode(plan: Any, address: Value, extents: Any, sparse: Value) -> Any:
    """The descriptor, as the value that a kernel takes.

    The DSL can ask the driver only for tiled descriptors. An im2col one differs in a flag and in the word of the box.
    """
    fields, is_im2col = plan._fields, isinstance(plan, Im2colPlan)
    kind = format_of(fields.dtype)
    descriptor = dsl_maps.create_tensor_map_tiled(
        address,
        # This only sizes the DSL's own checks; the format below is what gets encoded.
        {4: cutlass.Float4E2M1FN, 6: cutlass.Float6E3M2FN}.get(kind.bits, cutlass.Uint8),
        extents.global_dim,
        [stride // 16 for stride in extents.global_strides],
        (plan.box_dim[0], *[1] * len(extents.global_strides)) if is_im2col else plan.box_dim,
        traversal_strides=(1, *extents.stride, 1) if is_im2col else None,
        swizzle=dsl_maps.TensorMapSwizzle(list(SWIZZLES).index((fields.swizzle_bytes, fields.swizzle_atom))),
        l2_promotion=dsl_maps.TensorMapL2Promotion.l2_128b,
        tma_format=dsl_maps.TensorMapDataType(kind.code),
    )
    steps = zip(extents.global_dim[1:], extents.global_strides, strict=True)
    reach = sum((extent - 1) * stride for extent, stride in steps)
    # This bit promises 128 KiB of memory, and drivers up to 13.1 set it for less too.
    is_small = sparse | (reach < SMALL_TENSOR_BYTES)
    _rewrite(descriptor, _FLAGS_WORD, lambda word: select(is_small, word & ~LARGE_TENSOR_BIT, word))
    if is_im2col:
        lower, upper = (list(map(Int64, corner)) for corner in (extents.lower_corner, extents.upper_corner))
        _rewrite(descriptor, _FLAGS_WORD, lambda word: word | IM2COL_BIT)
        _rewrite(descriptor, _BOX_WORD, lambda _: im2col_word(lower, upper, Int64(plan.box_dim[1])))
    return descriptor.value


def _rewrite(descriptor: Any, index: int, change: Callable[[Value], Value]) -> None:
    """Changes one of the descriptor's 64-bit words."""
    base = descriptor.get_ptr().llvm_ptr
    address = llvm.getelementptr(base.type, base, [], [index], Int64.mlir_type, "None")
    llvm.store(Int64(change(Int64(llvm.load(Int64.mlir_type, address)))).ir_value(), address)
