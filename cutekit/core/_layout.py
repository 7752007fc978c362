"""`Layout`, the function from coordinates to offsets that everything else is built on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from ._basis import Basis, assemble, split_stride
from ._errors import LayoutError
from ._tuples import (
    IntTuple,
    as_int,
    as_shape,
    checked,
    compact_strides,
    congruent,
    digits,
    leaves,
    show,
    wrap,
)


class Displayed:
    """What plain and swizzled layouts share: a picture in a notebook, an array of values, and C++'s methods."""

    __slots__ = ()

    def _repr_html_(self: Any) -> str:
        from cutekit.views import draw

        return draw(self)._repr_html_()

    def with_shape(self, *shape: IntTuple) -> Any:
        """`layouts.with_shape`, as the method that it is in C++."""
        from cutekit._algebra._compose import with_shape

        return with_shape(self, *shape)

    def compose(self, *tilers: Any) -> Any:
        """`layouts.composition`, as the method that it is in C++. Several arguments compose mode by mode."""
        from cutekit._algebra._compose import composition

        return composition(self, tilers[0] if len(tilers) == 1 else tilers)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        from ._arrays import table

        return table(self).astype(dtype or "int64", copy=False)


class Layout(Displayed):
    """A shape and a stride, nested alike. Immutable and hashable.

    Without a stride the layout is compact and column-major. `layout(3, 5)` evaluates it at a coordinate,
    `layout(7)` at an index, and `layout(None, 5)` slices it. `layout[1]` is its second mode.
    NumPy arrays in a coordinate evaluate it at many points at once.
    """

    __slots__ = ("shape", "stride")
    __module__ = "cutekit.layouts"
    __match_args__ = ("shape", "stride")

    shape: IntTuple
    stride: IntTuple

    def __init__(self, shape: IntTuple, stride: IntTuple | None = None) -> None:
        shape = as_shape(shape)
        if stride is None:
            stride = compact_strides(shape)
        else:
            stride = checked(stride, _as_stride)
            if not congruent(shape, stride):
                raise LayoutError(f"the shape {show(shape)} and the stride {show(stride)} must be nested alike")
            check_axes(stride)
        _set_shape(self, shape)
        _set_stride(self, stride)

    def __call__(self, *coord: Any) -> Any:
        """The offset of a coordinate or index, or with `None` in the coordinate, the modes that it keeps.

        As in CuTe, nothing is checked against the extents: past its size a layout continues along its last mode.
        """
        return self._at(coord[0] if len(coord) == 1 else coord, 0)

    def _at(self, point: Any, offset: int) -> Any:
        if type(point) is not int:
            if has_none(point):
                return slice_layout(self, point)[0]
            if any(getattr(position, "ndim", 0) for position in _positions(point)):
                from ._arrays import evaluate

                return evaluate(self, point, offset)
        terms = list(zip(digits(point, self.shape), leaves(self.stride), strict=True))
        if any(type(stride) is Basis for _, stride in terms):
            return assemble(split_stride(digit * stride) for digit, stride in terms)
        return offset + sum([digit * stride for digit, stride in terms])

    def __len__(self) -> int:
        return len(wrap(self.shape))

    def __iter__(self) -> Iterator[Layout]:
        return map(trusted, wrap(self.shape), wrap(self.stride))

    def __getitem__(self, mode: int | slice) -> Layout:
        try:
            return trusted(wrap(self.shape)[mode], wrap(self.stride)[mode])
        except IndexError:
            raise IndexError(f"{self} has rank {len(self)}, so it has no mode {mode}") from None
        except TypeError:
            raise TypeError("layout[i] is mode i; to evaluate a layout, call it: layout(i, j)") from None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self.shape == other.shape and self.stride == other.stride

    def __hash__(self) -> int:
        return hash((self.shape, self.stride))

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.shape, self.stride)

    def __str__(self) -> str:
        return f"{show(self.shape)}:{show(self.stride)}"

    __repr__ = __str__

    if not TYPE_CHECKING:  # A visible __setattr__ would make type checkers accept any attribute.

        def __setattr__(self, name: str, value: object = None) -> NoReturn:
            raise AttributeError("a Layout is immutable; make a new one")

        __delattr__ = __setattr__


_set_shape = Layout.__dict__["shape"].__set__
_set_stride = Layout.__dict__["stride"].__set__


def trusted(shape: IntTuple, stride: IntTuple) -> Layout:
    """A layout from parts that are known to be well formed, which skips the cost of checking them."""
    layout = object.__new__(Layout)
    _set_shape(layout, shape)
    _set_stride(layout, stride)
    return layout


def _as_stride(stride: Any) -> int | Basis:
    if type(stride) is Basis:
        return stride if stride.value else 0
    return as_int(stride, "a stride")


def check_axes(stride: IntTuple) -> None:
    """Refuse strides that cannot be added up, such as 4 and 1@0."""
    by_path = {split_stride(step)[1]: step for step in leaves(stride) if step != 0}
    for path, step in by_path.items():
        for length in range(len(path)):
            if path[:length] in by_path:
                raise LayoutError(
                    f"the strides {by_path[path[:length]]} and {step} cannot be added: "
                    "one is a number where the other is a coordinate"
                )


def has_basis(layout: Layout) -> bool:
    """Whether the layout's values are coordinates."""
    return Basis in map(type, leaves(layout.stride))


def has_none(coord: Any) -> bool:
    """Whether a coordinate asks for a slice."""
    return any(position is None for position in _positions(coord))


def _positions(coord: Any) -> list[Any]:
    return leaves(checked(coord, lambda position: position))


def slice_layout(layout: Layout, coord: Any) -> tuple[Layout, Any]:
    """The modes at the `None`s of `coord`, and the offset of the rest."""
    offset = layout(
        checked(coord, lambda position: 0 if position is None else as_int(position, "a slice's coordinate"))
    )
    if coord is None:
        return layout, offset
    kept = _kept_modes(layout, coord)
    return trusted(tuple(mode.shape for mode in kept), tuple(mode.stride for mode in kept)), offset


def _kept_modes(layout: Layout, coord: Any) -> list[Layout]:
    if isinstance(coord, (tuple, list)):
        return [kept for mode, part in zip(layout, coord, strict=True) for kept in _kept_modes(mode, part)]
    return [layout] if coord is None else []
