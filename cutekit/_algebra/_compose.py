"""Composition: CuTe's answer where that is right, and a counter-example where it is not."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cutekit.core import Basis, Layout, LayoutError, Swizzle, SwizzledLayout
from cutekit.core._layout import trusted
from cutekit.core._tuples import IntTuple, leaves, product, show

from ._arguments import Mode, Tiler, as_layout, as_plain, as_tiler, by_mode, concatenate, modes
from ._carries import cannot_carry, find_counter_example
from ._coalesce import merge


class _Axis:
    """The part of A that B indexes, and the modes of B that have been mapped through it so far."""

    __slots__ = ("inner", "last_stride", "pieces", "doubtful")

    def __init__(self, layout: Layout) -> None:
        flat = modes(layout) or [(1, 0)]
        if flat[-1][0] == 1:  # Indices past A's size follow its last mode, so even an extent of 1 must survive.
            flat[-1] = (2, flat[-1][1])
        self.inner = merge(flat)
        self.last_stride = self.inner.pop()[1]
        # For each mode of the result: its extent, its step through A's indices, and its step through B's.
        self.pieces: list[tuple[int, int, int]] = []
        self.doubtful = False

    def map(self, count: int, step: int, position: int) -> tuple[IntTuple, IntTuple]:
        """The shape and stride of A after `count:step`, a mode that starts at index `position` of B."""
        if not self.inner:
            return count, step * self.last_stride
        shape, stride = [], []
        rest = step
        self.doubtful |= step < 0
        for extent, distance in self.inner:
            if rest > extent and rest % extent:
                raise LayoutError(f"a step of {rest} neither fits in an extent of {extent} nor is a multiple of it")
            fit = -(-extent // abs(rest))
            if fit > 1 and count > 1:
                fit = min(fit, count)
                if count % fit:
                    raise LayoutError(
                        f"{count} elements do not split into runs of {fit}, all that an extent of {extent} holds"
                    )
                shape.append(fit)
                stride.append(rest * distance)
                self.pieces.append((fit, step, position))
                count, step, position = count // fit, step * fit, position * fit
                self.doubtful |= count > 1 and extent % rest != 0
            rest = -(-rest // extent) if rest > 0 else rest // extent
        if count > 1 or not shape:
            shape.append(count)
            stride.append(rest * self.last_stride)
            if count > 1:
                self.pieces.append((count, step, position))
        return (shape[0], stride[0]) if len(shape) == 1 else (tuple(shape), tuple(stride))

    def wrong_index(self, a: Layout, b: Layout, result: Layout) -> int | None:
        """An index of B at which `result` is not A after B."""
        boundaries, boundary = [], 1
        for extent, _ in self.inner:
            boundary *= extent
            boundaries.append(boundary)
        steps: list[Mode] = [piece[:2] for piece in self.pieces]
        if not self.doubtful and cannot_carry(boundaries, steps):
            return None

        def index(point: list[int]) -> int:
            return sum(digit * piece[2] for digit, piece in zip(point, self.pieces, strict=True))

        point = find_counter_example(boundaries, steps, lambda point: _differ(a, b, result, index(point)))
        return None if point is None else index(point)


def _nonzero(value: Any, path: tuple[int, ...] = ()) -> dict[tuple[int, ...], Any]:
    """A value by axis, so that coordinates compare equal whatever zeros pad them."""
    if type(value) is tuple:
        return {key: item for axis, part in enumerate(value) for key, item in _nonzero(part, (*path, axis)).items()}
    return {path: value} if value else {}


def _padded(coord: Any, shape: IntTuple) -> Any:
    """A coordinate with zeros for the modes of `shape` that it leaves out."""
    if type(coord) is tuple and type(shape) is tuple:
        return tuple(map(_padded, coord + (0,) * len(shape), shape))
    return leaves(coord)[0]


def _differ(a: Layout, b: Layout, result: Layout, index: int) -> bool:
    return _nonzero(result(index)) != _nonzero(a(_padded(b(index), a.shape)))


def _mode_at(layout: Layout, stride: Basis) -> Layout:
    if type(stride.value) is not int:
        raise LayoutError(f"the stride {stride} points between two elements")
    for axis in stride.path:
        if axis >= len(layout):
            raise LayoutError(f"the stride {stride} names mode {axis} of {layout}, which has rank {len(layout)}")
        layout = layout[axis]
    return layout


def _compose_modes(a: Layout, b: Layout) -> Layout:
    axes: dict[tuple[int, ...], _Axis] = {}
    position = 1

    def walk(shape: IntTuple, stride: IntTuple) -> tuple[IntTuple, IntTuple]:
        nonlocal position
        if type(shape) is tuple:
            parts = list(map(walk, shape, stride))
            return tuple([part[0] for part in parts]), tuple([part[1] for part in parts])
        start, position = position, position * shape
        if stride == 0:
            return shape, 0
        step, path = (stride, ()) if type(stride) is int else (stride.value, stride.path)
        if path not in axes or type(step) is not int:
            axes[path] = _Axis(_mode_at(a, stride) if path else a)
        return axes[path].map(shape, step, start)

    result = trusted(*walk(b.shape, b.stride))
    for axis in axes.values():
        if axis.pieces and (index := axis.wrong_index(a, b, result)) is not None:
            raise LayoutError(
                f"CuTe's answer {result} is wrong: at index {index} it gives {show(result(index))}, "
                f"but A(B({index})) = A({show(b(index))}) = {show(a(_padded(b(index), a.shape)))}"
            )
    return result


def compose(a: Layout, b: Tiler) -> Layout:
    """`composition` for arguments that are already checked."""
    if type(b) is tuple:
        return concatenate(by_mode(compose, a, b)[: len(b)])
    if b is None:
        return a
    if type(b) is int:
        b = trusted(b, 1)
    try:
        return _compose_modes(a, b)
    except LayoutError as error:
        raise LayoutError(
            f"cannot compose A = {a} with B = {b}: {error}. "
            f"Choose a B whose modes split the {product(a.shape)} indices of A evenly, at the ends of its modes"
        ) from None


def composition(a: Any, b: Tiler) -> Any:
    """The layout R with B's shape for which `R(c) == a(b(c))`. A tuple `b` composes mode by mode.

    `a` may be swizzled, or be a `Swizzle` on element offsets. Raises `LayoutError` where CuTe does not compile,
    and with a counter-example where CuTe's answer is wrong.
    """
    if type(a) is not Layout:
        if isinstance(a, Swizzle):
            return SwizzledLayout(a, as_plain(b, "composition"))
        a = as_layout(a)
        if isinstance(a, SwizzledLayout):
            return replace(a, layout=compose(a.layout, as_tiler(b)))
    return compose(a, b if type(b) is Layout else as_tiler(b))


def with_shape(layout: Any, *shape: IntTuple) -> Any:
    """The same values under another shape, index for index: `composition(layout, Layout(shape))`.

    As in C++, the shape may be one argument, or one argument for each mode.
    """
    return composition(layout, Layout(shape[0] if len(shape) == 1 else shape))
