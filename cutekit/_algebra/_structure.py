"""Making, measuring, slicing and regrouping layouts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cutekit.core import Layout, LayoutError, SwizzledLayout
from cutekit.core._basis import assemble, join_stride, split_stride
from cutekit.core._errors import brief
from cutekit.core._layout import check_axes, slice_layout, trusted
from cutekit.core._tuples import (
    IntTuple,
    as_int,
    checked,
    compact_strides,
    digits,
    leaves,
    nesting,
    product,
    show,
    wrap,
)
from cutekit.core._tuples import congruent as nested_alike
from cutekit.core._tuples import unflatten as nest

from ._arguments import LayoutLike, as_layout, as_plain, concatenate, modes, shape_of, under_swizzle


def _mode_of(shape: IntTuple, mode: int | tuple[int, ...]) -> IntTuple:
    for axis in leaves(checked(mode, lambda axis: as_int(axis, "a mode"))):
        if not -len(wrap(shape)) <= axis < len(wrap(shape)):
            raise LayoutError(f"the shape {show(shape)} has no mode {axis}")
        shape = wrap(shape)[axis]
    return shape


def size(value: Any, mode: int | tuple[int, ...] = ()) -> int:
    """The number of coordinates of a layout or shape, or of the mode at the path `mode`."""
    return product(_mode_of(shape_of(value), mode))


def rank(value: Any, mode: int | tuple[int, ...] = ()) -> int:
    """The number of top-level modes of a layout or shape."""
    return len(wrap(_mode_of(shape_of(value), mode)))


def depth(value: Any, mode: int | tuple[int, ...] = ()) -> int:
    """How deep the tuples of a layout or shape nest: 0 for `8:1`."""
    return nesting(_mode_of(shape_of(value), mode))


def coshape(layout: LayoutLike) -> IntTuple:
    """The span of a layout's values: a number, or with basis strides, one for each axis."""
    layout = as_layout(layout)
    plain = layout.layout if isinstance(layout, SwizzledLayout) else layout
    spans = assemble(split_stride((extent - 1) * abs(stride)) for extent, stride in modes(plain))
    return nest([int(span) + 1 for span in leaves(spans)], spans)


def cosize(layout: LayoutLike) -> int:
    """The span of a layout's offsets, from the least to the greatest. As in CuTe, a swizzle is left out."""
    return product(coshape(layout))


def compatible(a: Any, b: Any) -> bool:
    """Whether every coordinate of the layout or shape `a` is also one of `b`, and their sizes are equal."""
    a, b = shape_of(a), shape_of(b)
    if type(a) is tuple:
        return type(b) is tuple and len(a) == len(b) and all(map(compatible, a, b))
    return a == product(b)


def idx2crd(index: Any, shape: Any) -> IntTuple:
    """The fully nested coordinate of an index (or of a coarser coordinate) in a shape, first mode fastest."""
    shape = shape_of(shape)
    return nest(digits(index, shape), shape)


def crd2idx(coord: Any, shape: Any, stride: IntTuple | None = None) -> Any:
    """The offset of a coordinate in a layout, or in a shape with `stride`, which is column-major by default."""
    if isinstance(shape, (Layout, SwizzledLayout, str)):
        if stride is not None:
            raise LayoutError("give crd2idx a layout, or a shape and a stride, but not a layout and a stride")
        return as_layout(shape)(coord)
    return Layout(shape, stride)(coord)


def make_layout(*parts: Any) -> Layout:
    """The layout whose modes are the given layouts; or, given a shape and perhaps a stride, `Layout(shape, stride)`."""
    if len(parts) in (1, 2) and not isinstance(parts[0], (Layout, SwizzledLayout, str)):
        return Layout(*parts)
    joined = concatenate(as_plain(part, "make_layout") for part in parts)
    check_axes(joined.stride)
    return joined


def make_identity_layout(shape: IntTuple) -> Layout:
    """The layout that maps each coordinate of `shape` to itself."""

    def basis(part: IntTuple, path: tuple[int, ...]) -> IntTuple:
        if type(part) is tuple:
            return tuple(basis(item, (*path, axis)) for axis, item in enumerate(part))
        return join_stride(1, path)

    shape = shape_of(shape)
    return trusted(shape, basis(shape, ()))


def _parts_like(shape: IntTuple, profile: IntTuple) -> list[IntTuple]:
    if type(profile) is not tuple:
        return [shape]
    if len(wrap(shape)) != len(profile):
        raise LayoutError(f"the order {show(profile)} needs one item for each mode of {show(shape)}")
    return [part for mode, item in zip(wrap(shape), profile, strict=True) for part in _parts_like(mode, item)]


def make_ordered_layout(shape: IntTuple, order: IntTuple) -> Layout:
    """The compact layout whose strides ascend as `order` does: `(1, 0)` is row-major. Ties go from left to right."""
    shape, order = shape_of(shape), checked(order, lambda item: as_int(item, "an order"))
    parts, ranks = _parts_like(shape, order), leaves(order)
    strides, start = {}, 1
    for k in sorted(range(len(parts)), key=ranks.__getitem__):
        strides[k] = compact_strides(parts[k], start)
        start *= product(parts[k])
    return trusted(shape, nest(leaves(tuple(strides[k] for k in range(len(parts)))), shape))


def make_layout_like(layout: LayoutLike) -> Layout:
    """The compact layout with the same shape and order of strides. Strides of 0 stay 0."""
    layout = as_layout(layout)
    flat = modes(layout.layout if isinstance(layout, SwizzledLayout) else layout)
    keys = [(path, abs(value)) for value, path in (split_stride(stride) for _, stride in flat)]
    extents = tuple(1 if stride == 0 else extent for extent, stride in flat)
    compact = make_ordered_layout(extents, tuple(map(sorted(keys).index, keys)))
    return trusted(layout.shape, nest(compact.stride, layout.shape))


def flatten(value: Any) -> Any:
    """A layout or a tuple, without its inner parentheses."""
    if isinstance(value, (Layout, SwizzledLayout, str)):
        return _flatten_layout(value)
    tree = checked(value, lambda leaf: leaf)
    return tuple(leaves(tree)) if type(tree) is tuple else tree


@under_swizzle
def _flatten_layout(layout: Any) -> Any:
    return trusted(flatten(layout.shape), flatten(layout.stride))


@under_swizzle
def group(layout: Any, begin: int, end: int | None = None) -> Any:
    """Gather the modes from `begin` up to `end` into one."""
    parts = list(layout)
    begin, end = as_int(begin, "begin"), len(parts) if end is None else as_int(end, "end")
    if not 0 <= begin < end <= len(parts):
        raise LayoutError(f"cannot group modes {begin} up to {end} of {layout}, which has rank {len(parts)}")
    return concatenate([*parts[:begin], concatenate(parts[begin:end]), *parts[end:]])


@under_swizzle
def select(layout: Any, mode: Any) -> Any:
    """The layout of the modes listed in `mode`, in that order: `select(a, (1, 0))` transposes."""
    chosen = leaves(checked(mode, lambda axis: as_int(axis, "a mode")))
    return concatenate(trusted(_mode_of(layout.shape, axis), wrap(layout.stride)[axis]) for axis in chosen)


@under_swizzle
def append(layout: Any, mode: LayoutLike) -> Any:
    """Add a last mode."""
    return make_layout(*layout, as_plain(mode, "append"))


@under_swizzle
def prepend(layout: Any, mode: LayoutLike) -> Any:
    """Add a first mode."""
    return make_layout(as_plain(mode, "prepend"), *layout)


@under_swizzle
def take(layout: Any, begin: int, end: int) -> Any:
    """The modes from `begin` up to `end`."""
    begin, end = as_int(begin, "begin"), as_int(end, "end")
    if not 0 <= begin < end <= len(layout):
        raise LayoutError(f"cannot take modes {begin} up to {end} of {layout}, which has rank {len(layout)}")
    return layout[begin:end]


def get(layout: LayoutLike, mode: int | tuple[int, ...]) -> Any:
    """The mode at a path, as C++'s `layout<1,0>(a)` and `get<1,0>(a)`: `get(a, (1, 0))` is `a[1][0]`."""
    layout = as_layout(layout)
    _mode_of(layout.shape, mode)
    for axis in leaves(checked(mode, int)):
        layout = layout[axis]
    return layout


@under_swizzle
def replace(layout: Any, index: int, mode: LayoutLike) -> Any:
    """Put another mode in the place of mode `index`."""
    parts = list(layout)
    _mode_of(layout.shape, as_int(index, "a mode"))
    parts[index] = as_plain(mode, "replace")
    return make_layout(*parts)


@under_swizzle
def unflatten(layout: Any, profile: IntTuple) -> Any:
    """Nest a layout's modes as the leaves of `profile` are nested: the inverse of `flatten`."""
    profile = checked(profile, lambda leaf: leaf)
    if len(leaves(profile)) != len(layout):
        raise LayoutError(
            f"{layout} has {len(layout)} modes, but {show(profile)} has places for {len(leaves(profile))}"
        )
    return trusted(nest(wrap(layout.shape), profile), nest(wrap(layout.stride), profile))


@under_swizzle
def zip_modes(layout: Any) -> Any:
    """CuTe's `zip`, which swaps the two outer levels of nesting: `((a,b),(x,y))` becomes `((a,x),(b,y))`."""
    if len({len(mode) for mode in layout}) != 1:
        raise LayoutError(f"the modes of {layout} must all have the same rank to be zipped")
    return concatenate(map(concatenate, zip(*layout, strict=True)))


def dice(coord: Any, layout: LayoutLike) -> Any:
    """The modes at which `coord` has no `None`: those that a slice leaves out."""
    return slice_and_offset(checked(coord, lambda position: 0 if position is None else None), layout)[0]


def product_each(shape: Any) -> IntTuple:
    """The size of each top-level mode of a layout or shape."""
    return tuple(map(product, wrap(shape_of(shape))))


def congruent(a: Any, b: Any) -> bool:
    """Whether two tuples, or the shapes of two layouts, are nested alike."""
    return nested_alike(_profile(a), _profile(b))


def weakly_congruent(a: Any, b: Any) -> bool:
    """Whether `b` is nested as `a` is, or deeper, so that `a` has the form of one of its coordinates."""
    a, b = _profile(a), _profile(b)
    return type(a) is not tuple or (type(b) is tuple and len(a) == len(b) and all(map(weakly_congruent, a, b)))


def _profile(value: Any) -> IntTuple:
    is_layout = isinstance(value, (Layout, SwizzledLayout, str))
    return shape_of(value) if is_layout else checked(value, lambda leaf: 0)


def shape_div(shape: Any, divisor: int) -> IntTuple:
    """What is left of a shape when only every `divisor`-th index is kept: `shape_div((6,2), 3)` is `(2,2)`."""
    return _use_up(shape, divisor, lambda extent, rest: -(-extent // rest))


def shape_mod(shape: Any, count: int) -> IntTuple:
    """What is left of a shape when only the first `count` indices are kept: `shape_mod((6,2), 3)` is `(3,1)`."""
    return _use_up(shape, count, min)


def _use_up(shape: Any, number: int, left: Callable[[int, int], int]) -> IntTuple:
    shape, rest, extents = shape_of(shape), as_int(number, "a shape's divisor", 1), []
    for extent in leaves(shape):
        if extent % rest and rest % extent:
            raise LayoutError(
                f"{number} does not split {show(shape)} evenly: neither {rest} nor {extent} divides the other"
            )
        extents.append(left(extent, rest))
        rest = -(-rest // extent)
    return nest(extents, shape)


def slice_and_offset(coord: Any, layout: LayoutLike) -> tuple[Any, Any]:
    """The modes at the `None`s of `coord`, and the offset of the rest.

    A swizzled slice keeps the offset inside, under the swizzle, and so comes with 0.
    """
    if isinstance(coord, (Layout, SwizzledLayout, str)):
        raise LayoutError(f"slice_and_offset takes the coordinate first, as CuTe does, not {brief(coord)}")
    layout = as_layout(layout)
    if isinstance(layout, Layout):
        return slice_layout(layout, coord)
    kept, offset = slice_layout(layout.layout, coord)
    return SwizzledLayout(layout.swizzle, kept, layout.offset + offset, layout.unit, layout.element_bits), 0
