"""To and from NumPy, torch and CuTe DSL, none of which is imported until it is needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cutekit.core import Basis, Layout, LayoutError, SwizzledLayout, parse
from cutekit.core._errors import brief
from cutekit.core._swizzle import Unit
from cutekit.core._tuples import leaves, unflatten

from ._arguments import LayoutLike, as_layout

if TYPE_CHECKING:
    import numpy as np


def to_numpy(layout: LayoutLike) -> np.ndarray:
    """All of a layout's values, with one axis for each top-level mode: `to_numpy(a)[i, j] == a(i, j)`.

    With basis strides, a further last axis holds the flattened coordinate.
    """
    return as_layout(layout).__array__()


def from_array(array: Any) -> Layout:
    """The layout of a torch tensor or a NumPy array, in elements from its first."""
    if hasattr(array, "is_sparse"):
        if str(array.layout) != "torch.strided" or array.is_nested:
            raise LayoutError("a sparse or nested tensor has no strides")
        strides = tuple(array.stride())
    elif hasattr(array, "strides") and hasattr(array, "itemsize"):
        if not array.itemsize or any(step % array.itemsize for step in array.strides):
            raise LayoutError(f"the byte strides {array.strides} are not whole {array.itemsize}-byte elements")
        strides = tuple(step // array.itemsize for step in array.strides)
    else:
        raise LayoutError(f"expected a torch tensor or a NumPy array, not {brief(array)}")
    if 0 in array.shape:
        raise LayoutError(f"an empty array, of shape {tuple(array.shape)}, has no layout")
    return Layout(tuple(array.shape), strides)


def from_dsl(
    value: Any, unknowns: Sequence[int] = (), *, unit: Unit | None = None, element_bits: int | None = None
) -> Any:
    """The layout of a DSL layout, composed layout, swizzle or tensor. The other arguments are those of `parse`.

    Of an MMA or copy atom, tiled or not, it returns an `MmaAtom`, a `CopyAtom`, a `TiledMma` or a `TiledCopy`.
    """
    if not type(value).__module__.startswith("cutlass."):
        raise LayoutError(f"expected a layout, a tensor or an atom of CuTe DSL, not {brief(value)}")
    if hasattr(type(value), "thr_id"):
        from cutekit._paste._printouts import find_atoms

        return find_atoms(str(value))[0]
    # A run-time tensor's `repr` keeps the sizes that its `str` hides. Traced values print their type under `str`.
    text = repr(value) if type(value).__module__.endswith(".runtime") else str(value)
    return parse(text, unknowns, unit=unit, element_bits=element_bits)


def to_dsl(layout: LayoutLike) -> Any:
    """The DSL's layout or composed layout. Call it while tracing, as inside a `@cute.jit` function.

    A swizzle keeps its numbers and loses its unit, as in the DSL's own shared-memory atoms: pass one in bytes on to a
    pointer, or take `.in_elements()` first for a layout that the DSL will evaluate.
    """
    from cutlass import cute
    from cutlass._mlir import ir

    layout = as_layout(layout)
    if ir.Context.current is None:
        raise LayoutError("the DSL's layouts exist only while it traces; call to_dsl inside a @cute.jit function")
    if isinstance(layout, SwizzledLayout):
        if layout.unit == "bytes" and layout.offset:
            raise LayoutError(f"the DSL would add the offset of {layout} in the wrong unit; pass `.in_elements()`")
        swizzle = cute.make_swizzle(layout.swizzle.bits, layout.swizzle.base, layout.swizzle.shift)
        return cute.make_composed_layout(swizzle, layout.offset, to_dsl(layout.layout))

    def convert(stride: Any) -> Any:
        if not isinstance(stride, Basis):
            return stride
        value = stride.value if type(stride.value) is int else cute.core.Ratio(*stride.value.as_integer_ratio())
        return cute.ScaledBasis(value, list(stride.path))

    return cute.make_layout(layout.shape, stride=unflatten(map(convert, leaves(layout.stride)), layout.shape))
