"""What CuTe's type and function names mean."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from cutekit._algebra import _coalesce, _compose, _invert, _structure, _tile
from cutekit.core import Basis, Layout, LayoutError, Swizzle, SwizzledLayout
from cutekit.core._basis import split_stride
from cutekit.core._reader import Pasted, Unknowns
from cutekit.core._tuples import leaves, show, unflatten

_RUN_TIME_TYPE = re.compile(r"(?:std::)?(?:(?:unsigned|long|int|short) ?)+|(?:std::)?(?:u?int\d\d|size|ptrdiff)_t")
_ELEMENT_BITS = {"half": 16, "half_t": 16, "__half": 16, "bfloat16_t": 16, "__nv_bfloat16": 16, "float": 32}
_ELEMENT_BITS |= {"tfloat32_t": 32, "double": 64, "float_e4m3_t": 8, "float_e5m2_t": 8, "float_e2m1_t": 4}
_ELEMENT_BITS |= {f"{sign}int{bits}_t": bits for sign in ("", "u") for bits in (8, 16, 32, 64)}
_SHARED_ATOMS = {
    f"Layout_{major}_{kind}_Atom": (major, bits)
    for major in ("K", "MN")
    for bits, kind in enumerate(("INTER", "SW32", "SW64", "SW128"))
}
_ALGEBRA: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(_coalesce.coalesce, _invert.complement, _invert.left_inverse, _invert.right_inverse, _tile.tile_to_shape),
        *(_tile.logical_divide, _tile.zipped_divide, _tile.tiled_divide, _tile.flat_divide, _tile.blocked_product),
        *(_tile.logical_product, _tile.zipped_product, _tile.tiled_product, _tile.flat_product, _tile.raked_product),
        *(_structure.make_ordered_layout, _structure.make_identity_layout),
    )
}


@dataclass(frozen=True)
class Name:
    """Something that the text mentions but does not define."""

    text: str
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Unresolved:
    """A layout that cannot be worked out. `printed` is its print notation, if it lacks only some integers."""

    problem: str
    printed: str = ""


class _Missing:
    """An integer for which no value was supplied."""

    def __init__(self, *names: str, suffix: str = "") -> None:
        self.names, self.suffix = names, suffix

    def __repr__(self) -> str:
        return "?" + self.suffix


@dataclass
class Spelling:
    """Applies names to their arguments. An integer that the text leaves open takes the next of `unknowns`."""

    unknowns: Unknowns
    _named: dict[str, Any] = field(default_factory=dict)

    def apply(self, name: str, arguments: list[Any]) -> Any:
        if name in _SHARED_ATOMS:
            return _shared_atom(name, arguments[0])
        if name in _ALGEBRA:
            return self._operation(name, _ALGEBRA[name], arguments)
        return _CONSTRUCTORS[name](self, arguments)

    def integers(self, tree: Any) -> Any:
        """The tree, with a value in place of each name."""
        if type(tree) is tuple:
            return tuple(map(self.integers, tree))
        if not isinstance(tree, Name):
            return tree
        if tree.text == "ScaledBasis" and tree.arguments:
            return self._basis([self.integers(tree.arguments[0]), *tree.arguments[1:]])
        is_type = _RUN_TIME_TYPE.fullmatch(tree.text) is not None
        if is_type or tree.arguments or tree.text not in self._named:
            self._named[tree.text] = self.unknowns.take() if self.unknowns.left else _Missing(tree.text)
        return self._named[tree.text]

    def _basis(self, arguments: list[Any]) -> Any:
        scale, *path = arguments
        if isinstance(scale, Name) or not all(type(axis) is int for axis in path):
            return Name("ScaledBasis", tuple(arguments)) if isinstance(scale, Name) else Name("a basis stride")
        if isinstance(scale, _Missing):
            return _Missing(*scale.names, suffix=scale.suffix + "".join(f"@{axis}" for axis in reversed(path)))
        value, inner = split_stride(scale)
        return Basis(value, (*path, *inner)) if path else scale

    def _layout(self, arguments: list[Any]) -> Any:
        shape, *rest = arguments
        if any(isinstance(part, (Layout, SwizzledLayout, Unresolved)) for part in arguments):
            return self._operation("make_layout", _structure.make_layout, arguments)
        if isinstance(shape, Name) and not _RUN_TIME_TYPE.fullmatch(shape.text):
            return Name("Layout", tuple(arguments))
        stride = rest[0] if rest else None
        order = stride.text.split("::")[-1] if isinstance(stride, Name) else ""
        is_generated = order in ("LayoutLeft", "GenColMajor", "LayoutRight", "GenRowMajor")
        if order and not is_generated and type(shape) is tuple:
            return Unresolved(f"its stride, {order}, is not defined in the text")
        shape, stride = self.integers(shape), None if is_generated else self.integers(stride)
        if names := _missing((shape, stride)):
            return Unresolved(_needs(names), "" if stride is None else f"{show(shape)}:{show(stride)}")
        if order in ("LayoutRight", "GenRowMajor"):
            return _structure.make_ordered_layout(shape, unflatten(range(len(leaves(shape)), 0, -1), shape))
        return Layout(shape, stride)

    def _swizzle(self, arguments: list[Any]) -> Any:
        if all(isinstance(argument, Name) for argument in arguments):  # a template's own parameters
            return Name("Swizzle", tuple(arguments))
        numbers = self.integers((*arguments, arguments[0]) if len(arguments) == 2 else tuple(arguments))
        if names := _missing(numbers):
            return Unresolved(_needs(names))
        if len(numbers) != 3:
            raise LayoutError(f"a swizzle has three numbers, not {len(numbers)}")
        return Swizzle(*numbers)

    def _composed(self, arguments: list[Any], unit: Any = "elements") -> Any:
        outer, *middle, inner = arguments if len(arguments) > 1 else (None, *arguments)
        if not isinstance(outer, Swizzle) or not isinstance(inner, Layout):
            return self._operation("composition", _compose.composition, arguments)
        offset = middle[0] if middle else 0
        if isinstance(offset, Name) and "_ptr_flag" in offset.text:
            return SwizzledLayout(outer, inner, 0, "bytes", (*offset.arguments[-1:], 1)[0])
        offset = self.integers(offset)
        return Unresolved(_needs(names)) if (names := _missing(offset)) else SwizzledLayout(outer, inner, offset, unit)

    def _tensor(self, arguments: list[Any]) -> Any:
        engine, layout = arguments[0], arguments[-1]
        if type(layout) is tuple and len(arguments) > 1:
            layout = self._layout(arguments[1:])
        if not isinstance(layout, (Layout, SwizzledLayout)):
            return layout if isinstance(layout, Unresolved) else Name("Tensor", tuple(arguments))
        parts = list(_parts(engine))
        names = [part.text.split("::")[-1] for part in parts if isinstance(part, Name)]
        dtype = next((name for name in names if name in _ELEMENT_BITS), None)
        space = next((space[1] for name in names if (space := re.fullmatch(r"(?:make_)?(.mem)_ptr", name))), None)
        if swizzle := next((part for part in parts if isinstance(part, Swizzle)), None):
            if dtype is None:
                return Unresolved(f"its pointer has the swizzle {swizzle}, on elements of a type of unknown width")
            layout = SwizzledLayout(swizzle, layout, 0, "bytes", _ELEMENT_BITS[dtype])  # type: ignore[arg-type]
        return Pasted(layout, "", space, _ELEMENT_BITS.get(dtype or ""), dtype=dtype)

    def _operation(self, name: str, function: Callable[..., Any], arguments: list[Any]) -> Any:
        for argument in leaves(tuple(arguments)):
            if isinstance(argument, Unresolved):
                return Unresolved(argument.problem)
        if undefined := [argument.text for argument in arguments if isinstance(argument, Name)]:
            if any(isinstance(argument, (Layout, SwizzledLayout, Swizzle)) for argument in leaves(tuple(arguments))):
                return Unresolved(f"this {name} needs {undefined[0]}, which the text does not define")
            return Name(name, tuple(arguments))
        values = self.integers(
            tuple(argument.layout if isinstance(argument, Pasted) else argument for argument in arguments)
        )
        if names := _missing(values):
            return Unresolved(_needs(names))
        try:
            return function(*values)
        except TypeError:
            raise LayoutError(f"{name} does not take these {len(values)} arguments") from None


def _missing(tree: Any) -> list[str]:
    return [name for leaf in leaves(tree) if isinstance(leaf, _Missing) for name in leaf.names]


def _needs(names: list[str]) -> str:
    names = [name for k, name in enumerate(names) if _RUN_TIME_TYPE.fullmatch(name) or name not in names[:k]]
    return (
        f"the text gives no value for {', '.join(names)}. "
        "Give one for each, in order: unknowns=[...], or --unknown on the command line"
    )


def _parts(value: Any) -> Iterator[Any]:
    yield value
    for argument in value.arguments if isinstance(value, Name) else ():
        yield from _parts(argument)


def _shared_atom(name: str, element: Any) -> Any:
    """The layouts that C++ offers for tensor-core operands in shared memory."""
    major, swizzle_bits = _SHARED_ATOMS[name]
    spelled = getattr(element, "text", str(element))
    if (bits := _ELEMENT_BITS.get(spelled.split("::")[-1])) is None:
        return Unresolved(f"{name} depends on the width of {spelled}, which the text does not give")
    run = (128 << swizzle_bits) // bits
    layout = Layout((8, run), (run, 1)) if major == "K" else Layout((run, 8), (1, run))
    return SwizzledLayout(Swizzle(swizzle_bits, 4, 3), layout, 0, "bytes", bits)


def _ratio(_: Spelling, arguments: list[Any]) -> Any:
    is_known = len(arguments) == 2 and all(type(n) is int and n for n in arguments)
    return Fraction(*arguments) if is_known else Name("a ratio")


_TUPLES = "tuple Shape Stride Step Coord Tile make_tuple make_shape make_stride make_step make_coord make_tile"
_CONSTRUCTORS: dict[str, Callable[[Spelling, list[Any]], Any]] = {
    **dict.fromkeys(_TUPLES.split(), lambda _, arguments: tuple(arguments)),
    **dict.fromkeys(("C", "Int", "constant", "integral_constant", "decltype"), lambda _, arguments: arguments[-1]),
    **dict.fromkeys(("Layout", "make_layout"), Spelling._layout),
    **dict.fromkeys(("Swizzle", "make_swizzle"), Spelling._swizzle),
    **dict.fromkeys(("ComposedLayout", "composition"), Spelling._composed),
    **dict.fromkeys(("Tensor", "make_tensor"), Spelling._tensor),
    "make_composed_layout": lambda spelling, arguments: spelling._composed(arguments, "unknown"),
    "ScaledBasis": Spelling._basis,
    "E": lambda spelling, path: spelling._basis([1, *path]),
    "R": _ratio,
}
SPELLINGS = {*_CONSTRUCTORS, *_ALGEBRA, *_SHARED_ATOMS}
# The names at which a layout, a swizzle or a tensor begins.
TYPES = ("Layout", "ComposedLayout", "Swizzle", "Tensor", *_SHARED_ATOMS)
FUNCTIONS = ("make_layout", "make_swizzle", "make_composed_layout", "make_tensor", "composition", *_ALGEBRA)
