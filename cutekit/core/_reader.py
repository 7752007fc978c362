"""The grammar of layouts as C++ CuTe and CuTe DSL print them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NoReturn

from ._basis import MAX_DEPTH, Basis
from ._errors import LayoutError, brief
from ._layout import Layout
from ._swizzle import Swizzle, SwizzledLayout, Unit
from ._tuples import as_int, as_shape, show

_SWIZZLE = r"(?:Sw|S|Swizzle)\s*<"
_POINTER = (
    r"(?:sparse<\d+>_)?(?:([a-z]mem)_(?:sparse<\d+>_)?(?:ptr|subptr)?|(?:sub)?ptr)\[(\d{1,4})b\]\s*\((\(nil\)|[^()]*)\)"
)


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


@dataclass(frozen=True)
class Pasted:
    """All that one pasted line says: its layout and, where it has them, its label and its tensor's pointer."""

    layout: Any
    label: str = ""
    space: str | None = None
    element_bits: int | None = None
    origin: str | None = None
    dtype: str | None = None  # as the text spells it


class Unknowns:
    """The values supplied for what a text leaves open, which are taken from left to right."""

    ADVICE = (
        "'?' is an unknown: a value known only at run time. "
        "Give one for each '?', in order: unknowns=[...], or --unknown on the command line"
    )

    def __init__(self, values: Sequence[int]) -> None:
        if not isinstance(values, Iterable):
            raise LayoutError(f"unknowns is a list with one integer for each '?', not {brief(values)}")
        self.values, self.used = [as_int(value, "an unknown's value") for value in values], 0

    @property
    def left(self) -> int:
        return len(self.values) - self.used

    def take(self) -> int:
        self.used += 1
        return self.values[self.used - 1]


class Unreadable(Exception):
    """Why a text is not a layout, and where that shows."""

    def __init__(self, reason: str, position: int) -> None:
        self.reason, self.position = reason, position


class Reader:
    """A recursive-descent reader over one text. A tolerant one reads on past a `?` that has no value, and notes it."""

    def __init__(self, text: str, position: int, unknowns: Unknowns, tolerant: bool = False) -> None:
        self.text, self.position, self.unknowns, self.tolerant = text, position, unknowns, tolerant
        self.lacks_values = False

    def here(self) -> int:
        """Skip white space, and return where the next token starts."""
        while self.text[self.position : self.position + 1].isspace():
            self.position += 1
        return self.position

    def take(self, pattern: str) -> re.Match[str] | None:
        before = self.position
        match = _compiled(pattern).match(self.text, self.here())
        self.position = match.end() if match else before
        return match

    def need(self, pattern: str, what: str) -> re.Match[str]:
        return self.take(pattern) or self.expected(what)

    def expected(self, what: str) -> NoReturn:
        found = self.text[self.here() : self.position + 1]
        raise Unreadable(f"expected {what}, but {f'found {found!r}' if found else 'the text ends'}", self.position)

    @contextmanager
    def blame(self, position: int) -> Iterator[None]:
        """Point at `position` if a value turns out to be malformed."""
        try:
            yield
        except LayoutError as error:
            raise Unreadable(str(error), position) from None

    def integer(self) -> int:
        start = self.here()
        if unknown := self.take(r"\?(?:\{\s*(?:i\d+)?\s*(?:div\s*=\s*([1-9]\d{0,30}))?\s*\})?"):
            return self.supplied(int(unknown[1] or 1), start)
        digits = self.need(r"_?(-?\d+)", "an integer")[1]
        if len(digits) > 76:
            raise Unreadable("an integer may have at most 76 digits", start)
        return int(digits)

    def supplied(self, divisor: int, position: int) -> int:
        if not self.unknowns.left:
            if not self.tolerant:
                raise Unreadable(Unknowns.ADVICE, position)
            self.lacks_values = True
            return divisor
        value = self.unknowns.take()
        if value % divisor:
            raise Unreadable(f"this unknown is a multiple of {divisor}, but {value} was supplied", position)
        return value

    def extent(self) -> int:
        with self.blame(self.here()):
            return as_int(self.integer(), "an extent", 1)

    def stride(self) -> int | Basis:
        start = self.here()
        value: int | Fraction = self.integer()
        if self.take("/(?![/*])"):
            if not (denominator := self.integer()):
                raise Unreadable("this stride divides by zero", start)
            value = Fraction(value, denominator)
        path = []
        while self.take("@"):
            path.append(self.integer())
        if path:
            with self.blame(start):
                return Basis(value, tuple(reversed(path)))
        if value.denominator != 1:
            raise Unreadable("only a basis stride, such as 1/2@0, can be a fraction", start)
        return int(value)

    def tree(self, leaf: Callable[[], Any], level: int = 0) -> Any:
        if not self.take(r"\("):
            return leaf()
        if level == MAX_DEPTH:
            raise Unreadable(f"tuples may nest at most {MAX_DEPTH} deep", self.position - 1)
        items = []
        while not self.take(r"\)"):
            items.append(self.tree(leaf, level + 1))
            if len(items) == 1:
                self.take(r",(?=\s*\))")  # Python's (8,)
            if not self.take(r"(?=\))"):
                self.need(r",(?!\s*\))", "',' and another item, or ')'")
        return tuple(items)

    def plain(self, joint: str = ":") -> Layout:
        if not re.match(r"[-_(?\d]", self.text[self.here() : self.position + 1]):
            self.expected("a layout such as (4,8):(8,1)")
        with self.blame(self.here()):
            shape = as_shape(self.tree(self.extent))
        if self.here() == len(self.text):
            raise Unreadable(
                f"{show(shape)} is a shape with no stride; its column-major layout is {Layout(shape)}", self.position
            )
        self.need(joint, f"{joint!r} and a stride")
        start = self.here()
        stride = self.tree(self.stride)
        with self.blame(start):
            return Layout(shape, stride)

    def swizzle(self) -> tuple[Swizzle, Unit] | None:
        start = self.here()
        if not (head := self.take(_SWIZZLE)):
            return None
        numbers = []
        for closer in ",,>":
            numbers.append(self.integer())
            self.need(closer, f"{closer!r}")
        with self.blame(start):
            return Swizzle(*numbers), "elements" if head[0].startswith("Sw") else "unknown"

    def layout(self) -> Any:
        """A layout, swizzled or not, or a lone swizzle."""
        start = self.here()
        if not (head := self.swizzle()):
            return self.plain()
        swizzle, unit = head
        if not self.take("[o_]"):
            return swizzle
        offset, bits = 0, None
        if pointer := self.take(_POINTER):
            unit, bits = "bytes", int(pointer[2])
            offset = self.address(pointer, swizzle)
            self.need("o", "'o'")
        elif re.compile(r"(?:_?-?\d+|\?(?:\{[^{}]*\})?)\s*o").match(self.text, self.here()):
            offset = self.integer()
            self.need("o", "'o'")
        layout = self.plain()
        with self.blame(start):
            return SwizzledLayout(swizzle, layout, offset, unit, bits)

    def address(self, pointer: re.Match[str], swizzle: Swizzle) -> int:
        """A swizzled pointer's offset in elements."""
        bits, text = int(pointer[2]), pointer[3].strip()
        if text in ("unset", "(nil)", "0x…", "0x..."):
            return 0
        if not re.fullmatch(r"-?(0x)?[0-9a-fA-F]{1,70}", text) or not bits or int(text, 16) * 8 % bits:
            raise Unreadable(f"expected 'unset' or the address of a {bits}-bit element", pointer.start(3))
        # Of a real address, only the place within the swizzle's pattern matters. `str` writes offsets after an 'o'.
        is_real = self.text[pointer.start() - 1] == "_"
        return (int(text, 16) % swizzle.period if is_real else int(text, 16)) * 8 // bits

    def pointee(self) -> tuple[Pasted, Swizzle | None]:
        """The DSL's `f16, smem, align<1024>, S<3,4,3>`."""
        name = self.need(r"[a-z]+(\d{1,4})\w*", "an element type such as f16")
        self.need(",", "','")
        space = self.need(r"[a-z]+", "a memory space")[0]
        self.take(r",\s*align\s*<\s*\d+\s*>")
        head = self.swizzle() if self.take(rf",(?=\s*{_SWIZZLE})") else None
        return Pasted(None, "", space, int(name[1]), dtype=name[0]), head[0] if head else None

    def behind(self, pointer: Pasted, swizzle: Swizzle | None = None) -> Pasted:
        """The layout that follows a pointer, under that pointer's swizzle."""
        start = self.here()
        layout = self.layout()
        if isinstance(layout, Swizzle):
            self.expected("'o' and a layout")
        if swizzle:
            with self.blame(start):
                layout = SwizzledLayout(swizzle, layout, 0, "bytes", pointer.element_bits)
        elif isinstance(layout, SwizzledLayout) and layout.unit == "unknown":
            layout = replace(layout, unit="elements")  # In a tensor, only the pointer's swizzle acts on bytes.
        return replace(pointer, layout=layout)

    def origin(self) -> Pasted:
        """A coordinate tensor's first coordinate, kept as text since its unknowns do not concern the layout."""
        start = self.here()
        self.tree(lambda: self.need(r"_?-?\d+(?:/_?\d+)?|\?(?:\{[^{}]*\})?", "a coordinate"))
        return Pasted(None, origin=re.sub(r"[_\s]", "", self.text[start : self.position]))

    def tensor(self) -> Pasted:
        """A layout, with the pointer or first coordinate that may stand before it."""
        swizzle = None
        if pointer := self.take(_POINTER):
            found = Pasted(None, "", pointer[1], int(pointer[2]))
        elif opener := self.take(r"(ptr\s*<)|raw_ptr\(\s*0x[0-9a-fA-F]+\s*:"):
            found, swizzle = self.pointee()
            self.need(">" if opener[1] else r"\)", "the end of the pointer")
        elif self.take(r"ArithTuple|counting_iter|(?=[^:<o]*[)\d?}]\s*o\s*[-_(?\d])"):
            found = self.origin()
        else:
            layout = self.layout()
            bits = getattr(layout, "element_bits", None)
            return Pasted(layout, "", "smem" if bits else None, bits)
        self.need("o", "'o'")
        found = self.behind(found, swizzle)
        self.take(":")  # C++'s print_tensor ends its heading with a colon.
        return found

    def wrapped(self) -> Pasted:
        """A tensor or a layout, inside whatever the DSL prints around it."""
        closer = r'"\s*>'
        if self.take(r'!cute\.(?:composed_)?layout\s*<\s*"'):
            found = Pasted(self.layout())
        elif self.take(r"!cute\.memref\s*<"):
            pointer, swizzle = self.pointee()
            self.need(r',\s*"', "a quoted layout")
            found = self.behind(pointer, swizzle)
        elif self.take(r'!cute\.coord_tensor\s*<\s*"'):
            origin = self.origin()
            self.need(r'"\s*,\s*"', "a quoted layout")
            found = self.behind(origin)
        elif runtime := self.take(r"Tensor<0x[0-9a-fA-F]+@([a-z]+)\s+o"):
            found, closer = self.behind(Pasted(None, "", runtime[1])), ">"
        elif fake := self.take(r"FakeTensor<(\w+)\s*,"):
            found, closer = Pasted(self.plain(","), dtype=fake[1]), ">"
        elif self.take(r"tensor\s*<"):
            found, closer = self.tensor(), ">"
        else:
            return self.tensor()
        self.need(closer, "the closing '>'")
        return found

    def line(self) -> Pasted:
        quote = self.take("`+|[\"']")
        found = self.wrapped()
        if quote:
            self.need(quote[0], "the closing quote")
        self.finish()
        return found

    def tiler(self, level: int = 0) -> Any:
        """A layout, an extent, `_`, or a bracketed list of tilers."""
        start, used = self.here(), self.unknowns.used
        if self.take(r"_(?![-\d])|None"):
            return None
        try:
            return self.plain()
        except Unreadable:
            self.position, self.unknowns.used = start, used
            opener = self.take(r"[(\[<]") if level < MAX_DEPTH else None
        if not opener:
            return self.extent()
        items = [self.tiler(level + 1)]
        while self.take(","):
            items.append(self.tiler(level + 1))
        self.need(r"[)\]>]", "',' or a closing bracket")
        return tuple(items)

    def finish(self) -> None:
        if self.here() < len(self.text):
            self.expected("the end of the text after one layout")
        if self.unknowns.left:
            reason = f"{len(self.unknowns.values)} unknowns were supplied, but the text has {self.unknowns.used}"
            raise Unreadable(reason, len(self.text))
