"""Finds every layout in a text, in one pass from left to right."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cutekit._paste._source import NotSource, Source
from cutekit._paste._spellings import FUNCTIONS, TYPES, Name, Unresolved
from cutekit.core import Layout, LayoutError, Swizzle, SwizzledLayout
from cutekit.core._errors import brief
from cutekit.core._reader import Pasted, Reader, Unknowns, Unreadable
from cutekit.core._text import unescaped

MAX_TEXT = 2**20
_MOST_UNKNOWNS = 64
_MAX_HEAD = 400  # characters before a layout, for its label, pointer and swizzle

# What a quotation or a log puts before each line. It is blanked, since a layout may go on over several lines.
_MARGIN = re.compile(
    r"^(?:[ \t]{0,8}(?:>(?=[> ]{0,20} {0,200}[^\s>;,{)])|\[rank\d{1,5}\]:"
    r"|\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?Z?\]?(?= ))){1,8}",
    re.MULTILINE,
)
_EVENT = re.compile(
    r"(?<=[\d)?}])(?P<colon>[ \t]{0,8}:[ \t]{0,8})(?=_?-?[\d?]|\()"
    r"|(?<=\))(?P<wrapped>\s{0,200}:\s{0,200})(?=\()"
    r"|\b(?P<swizzle>Sw?[ ]?<)(?= ?\d)"
    rf"|\b(?P<source>(?:{'|'.join(TYPES)})[ ]{{0,8}}<|(?:{'|'.join(FUNCTIONS)})[ ]?\()"
    r"|\b(?P<name>[A-Za-z_]\w{0,99})[ \t]{0,40}=(?!=)",
    re.ASCII,
)
_HEAD = re.compile(
    r"!cute\.|\b(?:[Tt]ensor|ptr|S|Sw|Swizzle)\s?<|\b(?:[a-z]mem_(?:ptr)?|ptr|subptr)\[|\braw_ptr\(|ArithTuple"
)
_SWIZZLE_TRACE = re.compile(r"\bS(?:w|wizzle)? ?(?:<|\d ?, ?\d)|< ?\d+ ?, ?\d+ ?, ?-?\d+ ?>")
_JOINED = re.compile(r"\s{0,8}(?:[>)]\s{0,8})?(?:o\b|_|,\s?\")")  # after a swizzle that is part of something more
_SHAPE_CHARACTERS = frozenset("0123456789_,()?{}idv= \t\n")
_BEFORE_BARE = re.compile(
    r"(?:^[ \t]*(?:[-*+•] +|\d+[.)] +)?|[^\d:]: *|[=,;(|`'\"] *|\"\[|(?:\bo|[Ll]ayout) +)\Z", re.MULTILINE
)
_AFTER_BARE = re.compile(r"[ \t]{0,200}(?:$|[,;)|`'\"#>]|\]\"|//|/\*|o\s)", re.MULTILINE)
_NESTED = re.compile(r"\([( ]{0,80}[-_\d?)]")
_TIME_OR_PLACE = re.compile(r"\d:\d{1,9}:\d")  # as in 12:30:01 and kernel.cu:12:5:3
_BEGUN = re.compile(r"(?:\w{0,8}Layout ?<|make_layout\()[^\n;]{0,60}?\d[^\n;]{0,200}")
_GOES_ON = re.compile(r"_?[^\W_]|[./]\d|(?: : |:)_?-?[\d?(]")
_DECLARATION = re.compile(r"(?:^|[;{])[\w \t]*\Z", re.MULTILINE)
_END_OF_STATEMENT = re.compile(r"[ \t]{0,200}(?:$|;|#|//)", re.MULTILINE)
_LABEL = re.compile(
    r"(<?[^\W\d][\w .<>()\[\],-]*?)[\s`*\"']*(?::|=|->)\s*(?:decltype\(|const |[`'\"(]|\w+(?:::|\.))*\Z"
)


@dataclass(frozen=True)
class Found:
    """A layout in a text. If it is damaged, or has unknowns without values, `layout` is None and `problem` says why."""

    layout: Any  # a Layout, a SwizzledLayout or a Swizzle
    label: str
    line: int
    text: str  # in print notation, or else as the text has it
    problem: str | None = None
    space: str | None = None  # these four describe a tensor's pointer, or its first coordinate
    element_bits: int | None = None
    origin: str | None = None
    dtype: str | None = None
    _span: tuple[int, int] = field(default=(0, 0), repr=False, compare=False)
    _is_source: bool = field(default=False, repr=False, compare=False)

    def _pasted(self) -> Pasted:
        return Pasted(self.layout, self.label, self.space, self.element_bits, self.origin, self.dtype)


def find_layouts(text: str, unknowns: Sequence[int] = ()) -> list[Found]:
    """Every layout in a log, a compiler's error or a piece of C++ or Python source, in order.

    `unknowns` gives the values that the text lacks, from left to right: each `?`, each run-time `int` in a C++ type,
    and each name that is not defined. Layouts for which they do not suffice come with a `problem` instead.
    """
    return scan(cleaned(text), Unknowns(unknowns))


def cleaned(text: str) -> str:
    if not isinstance(text, str):
        raise LayoutError(f"expected a text, not {brief(text)}")
    if len(text) > MAX_TEXT:
        raise LayoutError(f"the text has more than the limit of {MAX_TEXT:,} characters. Paste the part that matters")
    return _MARGIN.sub(lambda margin: " " * len(margin[0]), unescaped(text))


def scan(text: str, unknowns: Unknowns) -> list[Found]:
    """`find_layouts` for a text that has been cleaned."""
    found = list(_Scanner(text, unknowns).run())
    if unknowns.left:
        raise LayoutError(f"{len(unknowns.values)} unknowns were supplied, but the text has {unknowns.used}")
    return found


def count_unknowns(text: str) -> int:
    """How many values the layouts that a text spells leave open."""
    unknowns = Unknowns([1] * _MOST_UNKNOWNS)
    list(_Scanner(cleaned(text), unknowns).run())
    return unknowns.used


class _Scanner:
    def __init__(self, text: str, unknowns: Unknowns) -> None:
        self.text, self.unknowns, self.source = text, unknowns, Source(text, unknowns)
        self.done = 0  # Nothing before this belongs to a layout that is still to be found.
        self.line, self.counted = 1, 0

    def run(self) -> Iterator[Found]:
        position = 0
        while event := _EVENT.search(self.text, position):
            found = None
            if event["name"]:
                found = self._definition(event["name"], event.start(), event.end())
            elif event["source"]:
                found = self._spelled(event.start())
            elif event["swizzle"]:
                found = self._lone_swizzle(event.start())
            else:
                found = self._printed(event.start(), event.end())
            if found:
                yield found
            position = max(event.end(), self.done)

    def _head(self, start: int) -> str:
        """What stands before `start`, back to the last layout."""
        return self.text[max(min(self.done, start), start - _MAX_HEAD) : start]

    def _found(self, value: Any, start: int, end: int, is_source: bool = False) -> Found:
        self.line += self.text.count("\n", self.counted, start)
        self.counted = max(self.counted, start)
        label = _label(self._head(start))
        if isinstance(value, Unresolved):
            text = value.printed or " ".join(self.text[start : min(end, start + _MAX_HEAD)].split())
            return Found(None, label, self.line, text, value.problem, _span=(start, end), _is_source=is_source)
        self.done = end
        p = value if isinstance(value, Pasted) else Pasted(value, element_bits=getattr(value, "element_bits", None))
        pointer = p.space, p.element_bits, p.origin, p.dtype
        return Found(p.layout, label, self.line, str(p.layout), None, *pointer, (start, end), is_source)

    def _definition(self, name: str, start: int, at: int) -> Found | None:
        """Notes `using name = ...;` and its like. A compiler's `[with Shape=..., Stride=...]` is a layout."""
        if _DECLARATION.search(self.text, max(start - 80, 0), start):
            self.source.definitions.pop(name, None)
            with contextlib.suppress(NotSource):
                value, end = self.source.expression(at)
                if _END_OF_STATEMENT.match(self.text, end):
                    self.source.definitions[name] = value
        if not name.endswith("Shape"):
            return None
        with contextlib.suppress(NotSource):
            shape, end = self.source.term(at)
            partner = f"{name.removesuffix('Shape')}Stride"
            between = re.compile(r"[,;] ?(\w{1,100}) ?=").match(self.text, end)
            if between and between[1] == partner and not isinstance(shape, Name):
                stride, end = self.source.term(between.end())
                found = self._found(self.source.apply("Layout", [shape, stride]), start, end, True)
                self.done = end
                return replace(found, label=f"{name}, {partner}")
        return None

    def _spelled(self, start: int) -> Found | None:
        try:
            value, end = self.source.term(start)
        except NotSource:
            problem = Unresolved("it is cut short, or has an expression that is more than arithmetic")
            return self._found(problem, start, begun.end(), True) if (begun := _BEGUN.match(self.text, start)) else None
        if not isinstance(value, (Layout, SwizzledLayout, Swizzle, Pasted, Unresolved)):
            return None
        if isinstance(value, Swizzle) and _JOINED.match(self.text, end):
            return None
        found = self._found(value, start, end, is_source=True)
        if isinstance(value, Unresolved) and value.printed:  # Any other may hold layouts that can be worked out.
            self.done = end
        return found

    def _lone_swizzle(self, start: int) -> Found | None:
        reader = Reader(self.text, start, Unknowns(()))
        with contextlib.suppress(Unreadable):
            if (head := reader.swizzle()) and not _JOINED.match(self.text, reader.position):
                return self._found(head[0], start, reader.position)
        return None

    def _printed(self, colon: int, stride: int) -> Found | None:
        """The layout around a colon, if it is not that of a label, a time or a line number."""
        joint, start = self.text[colon:stride], self._shape_start(colon)
        is_nested = self.text[colon - 1] == ")"
        is_certain = is_nested and joint in (":", " : ") and _NESTED.match(self.text, stride) is not None
        if start is None:
            problem = "its shape is damaged or cut short"
            return self._damaged(problem, colon - 1, stride) if is_certain else None
        if not is_nested and _TIME_OR_PLACE.match(self.text, max(start - 2, 0)):
            return None
        head, used = self._head(start), self.unknowns.used
        reader = Reader(self.text, start, self.unknowns, tolerant=True)
        try:
            pasted = Pasted(reader.plain())
            if _GOES_ON.match(self.text, reader.position):
                raise Unreadable("it goes on after its stride", reader.position)
        except Unreadable as fault:
            self.unknowns.used = used
            return self._damaged(fault.reason, start, max(fault.position, stride)) if is_certain else None
        end = reader.position
        if not (is_certain or self._is_plausible(start, joint, end, head)):
            self.unknowns.used = used
            return None
        if re.search(r"(?:\bo|\")\s*\Z", head[-20:]):
            if headed := self._with_head(start, end, head, used):
                pasted, start, end, reader = headed
            elif _SWIZZLE_TRACE.search(head.rsplit("\n", 1)[-1]):
                return self._damaged("the swizzle or pointer before it is damaged", start, end)
        elif (trace := _SWIZZLE_TRACE.search(line := head.rsplit("\n", 1)[-1])) and re.search(
            " o|>_", line[trace.start() :]
        ):
            return self._damaged("the swizzle before it is damaged", start, end)
        if reader.lacks_values:
            found = self._found(Unresolved(Unknowns.ADVICE), start, end)
            self.done = end
            return found
        return self._found(pasted, start, end)

    def _damaged(self, problem: str, start: int, end: int) -> Found:
        before = re.split(r"\s", self._head(start)[-60:])[-1]
        after = re.split(r"\s", self.text[end : end + 60])[0]
        found = self._found(Unresolved(problem), start - len(before), end + len(after))
        self.done = end
        return found

    def _shape_start(self, colon: int) -> int | None:
        if self.text[colon - 1] != ")":
            bare = re.search(r"(?:_?\d+|\?(?:\{[^{}]*\})?)\Z", self.text[max(self.done, colon - 80) : colon])
            return colon - len(bare[0]) if bare else None
        depth = 0
        for at in range(colon - 1, self.done - 1, -1):
            if self.text[at] not in _SHAPE_CHARACTERS:
                break
            depth += (self.text[at] == ")") - (self.text[at] == "(")
            if not depth:
                return at
        return None

    def _is_plausible(self, start: int, joint: str, end: int, head: str) -> bool:
        """Whether text that reads as a layout is one: `8:1` might be a time, and `(0): (1)` a label and its value."""
        text, before = self.text[start:end], self.text[start - 1 : start] if start else ""
        if before.isalnum() or before in ("_", "."):
            return False
        if text[0] == "(":
            return not self.text.startswith(" o ", end) or head.rstrip().endswith(" o")
        if "_" in text or "@" in text or "?" in text:
            return joint in (":", " : ")
        if joint != ":" or re.search(r"\b0\d", text):
            return False
        return bool(_BEFORE_BARE.search(self.text, max(start - 40, 0), start) and _AFTER_BARE.match(self.text, end))

    def _with_head(self, start: int, end: int, head: str, used: int) -> tuple[Pasted, int, int, Reader] | None:
        """The longest tensor or swizzled layout that ends in the layout from `start` to `end`."""
        used_after = self.unknowns.used
        for opener in list(_HEAD.finditer(head))[-6:]:
            if _SWIZZLE_TRACE.search(head[: opener.start()].rsplit("\n", 1)[-1]):
                break
            self.unknowns.used, first = used, start - len(head) + opener.start()
            reader = Reader(self.text, first, self.unknowns, tolerant=True)
            with contextlib.suppress(Unreadable):
                pasted = reader.wrapped()
                if reader.position >= end:
                    return pasted, first, first + len(self.text[first : reader.position].rstrip()), reader
        self.unknowns.used = used_after
        return None


def _label(head: str) -> str:
    """The name that a line gives to what follows it."""
    line = head[-120:].rstrip().rsplit("\n", 1)[-1]
    last = re.split(r"; |\[with |\]: |(?<=\w): (?=\w.*[:=])", line)[-1][-80:]
    label = _LABEL.search(last)
    return re.sub(r"^(?:(?:using|auto|static|constexpr|const|Tensor|Layout) +)+(?=\w)", "", label[1]) if label else ""
