"""Evaluates layouts as C++ and Python source spell them, and as compilers print their types. No code is run."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutekit._paste._spellings import SPELLINGS, Name, Spelling, Unresolved
from cutekit.core import Layout, LayoutError, SwizzledLayout
from cutekit.core._basis import MAX_DEPTH
from cutekit.core._reader import Unknowns
from cutekit.core._tuples import MAX_BITS

_MAX_NESTING = 2 * MAX_DEPTH
_MAX_PARTS = 1024  # in one value, which a few definitions could otherwise double again and again
_BLANK = re.compile(
    r"(?:\s{1,400}|\\\n|(?://|#)[^\n]{0,400}$|/\*[^*]{0,400}\*/|(?:const|typename|struct|class|template)\b){0,40}",
    re.MULTILINE,
)
_INTEGER = re.compile(r"(?:\((?:unsigned |long )?(?:int|long)\))?(-?\d{1,76})(?:[uUlL]{1,3}|_c)?(?![\w.])", re.ASCII)
_NAME = re.compile(r"(?:::)?(?:(?:unsigned|long) ){0,3}[A-Za-z_]\w{0,99}(?:(?:::|\.)[A-Za-z_]\w{0,99}){0,8}", re.ASCII)
_KEYWORD = re.compile(r"(?:shape|stride|order|tiler|inner|offset|outer|trg_shape|atom)\s*=(?!=)")
_POINTER_MARKS = re.compile(r"(?:[*&] ?){1,3}(?=[,>)])")
_CLOSERS = {"(": ")", "<": ">", "{": "}", "[": "]"}
_PRECEDENCE: tuple[dict[str, Callable[[Any, Any], Any]], ...] = (
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": operator.floordiv, "%": operator.mod},
)
_KEYWORD_ORDER = ("shape", "atom", "inner", "offset", "outer", "trg_shape", "tiler", "stride", "order")


class NotSource(Exception):
    """The text here is no expression, or is cut short."""


class Term(NamedTuple):
    """An evaluated name, with its arguments."""

    value: Any
    end: int


@dataclass
class Source:
    """The expressions of one text. Each is evaluated once, however often it is asked for."""

    text: str
    unknowns: Unknowns

    def __post_init__(self) -> None:
        self.definitions: dict[str, Any] = {}
        self._spelling = Spelling(self.unknowns)
        self._is_python = "cute.make_" in self.text  # where // divides, instead of starting a comment
        self._terms: dict[int, Term | None] = {}

    def expression(self, at: int, nesting: int = 0, level: int = 0) -> Term:
        """Sums and products of terms."""
        if level == len(_PRECEDENCE):
            return self.term(at, nesting)
        value, end = self.expression(at, nesting, level + 1)
        while (sign := self.text[(after := self._after_spaces(end)) : after + 1]) in _PRECEDENCE[level]:
            pair = self.text[after : after + 2]
            if pair in ("/*", "->") or (pair == "//" and not self._is_python):
                break
            other, end = self.expression(after + 1 + (pair == "//"), nesting, level + 1)
            # C++ and Python divide negative numbers differently, so those are left as unknowns.
            is_known = type(value) is type(other) is int and max(abs(value), abs(other)) >> MAX_BITS == 0
            if is_known and (sign in "+-*" or value >= 0 < other):
                value = _PRECEDENCE[level][sign](value, other)
            else:
                value = Name(self._excerpt(at, end))
        return Term(value, end)

    def term(self, at: int, nesting: int = 0) -> Term:
        """An integer, a tuple, or a name with its template and call arguments."""
        at = self._skip(at)
        if at not in self._terms:
            self._terms[at] = None
            if nesting < _MAX_NESTING:
                self._terms[at] = self._evaluate(at, nesting + 1)
        if (term := self._terms[at]) is None:
            raise NotSource
        return term

    def _evaluate(self, at: int, nesting: int) -> Term:
        if integer := _INTEGER.match(self.text, at):
            return Term(int(integer[1]), integer.end())
        if self.text[at : at + 1] in ("(", "["):
            items, end = self._arguments(at, nesting)
            is_grouping = len(items) == 1 and not self.text[max(at, end - 20) : end - 1].rstrip().endswith(",")
            return Term(items[0] if is_grouping else _limited(tuple(items)), end)
        if not (name := _NAME.match(self.text, at)):
            raise NotSource
        end, lists = name.end(), []
        for openers in ("<", "({"):
            opener = self._after_spaces(end)
            if self.text[opener : opener + 1] in tuple(openers):
                items, end = self._arguments(opener, nesting)
                lists.append(items)
        if self.text[end : end + 1] == "[":  # such as x.shape[0], whose value no text gives
            end = self._arguments(end, nesting)[1]
            return Term(Name(self._excerpt(at, end)), end)
        arguments = next(filter(None, lists), [])
        value = self._apply(name[0], arguments, is_declaration="&" in self.text[at:end] and self.text[end - 1] == ")")
        marks = _POINTER_MARKS.match(self.text, self._skip(end))
        return Term(value, marks.end() if marks else end)

    def _apply(self, name: str, arguments: list[Any], is_declaration: bool) -> Any:
        short = re.split(r"::|\.", name)[-1]
        if not arguments and name in self.definitions:
            return self.definitions[name]
        if constant := re.fullmatch(r"_(m?)(\d{1,70})", short):
            return int(constant[2]) * (-1 if constant[1] else 1)
        if short in ("_", "Underscore", "None", "X"):
            return None
        if not arguments or short not in SPELLINGS or is_declaration:
            return _limited(Name(short if arguments else name, tuple(arguments)))
        return self.apply(short, arguments)

    def apply(self, name: str, arguments: list[Any]) -> Any:
        """The value of one of CuTe's names."""
        try:
            return _limited(self._spelling.apply(name, arguments))
        except LayoutError as error:
            return Unresolved(str(error))

    def _arguments(self, opener: int, nesting: int) -> tuple[list[Any], int]:
        closer, at = _CLOSERS[self.text[opener]], self._skip(opener + 1)
        items: list[tuple[int, Any]] = []
        while self.text[at : at + 1] != closer:
            keyword = _KEYWORD.match(self.text, at)
            value, end = self.expression(keyword.end() if keyword else at, nesting)
            items.append((_KEYWORD_ORDER.index(keyword[0].rstrip("= \t\n")) if keyword else -1, value))
            at = self._skip(end)
            if self.text[at : at + 1] == ",":
                at = self._skip(at + 1)
            elif self.text[at : at + 1] != closer:
                raise NotSource
        return [value for _, value in sorted(items, key=operator.itemgetter(0))], at + 1

    def _skip(self, at: int) -> int:
        return _BLANK.match(self.text, at).end()  # type: ignore[union-attr]

    def _after_spaces(self, at: int) -> int:
        ahead = self.text[at : at + 20]
        return at + len(ahead) - len(ahead.lstrip(" \t"))

    def _excerpt(self, start: int, end: int) -> str:
        return " ".join(self.text[start : min(end, start + 80)].split())


def _limited(value: Any) -> Any:
    for count, depth in enumerate(_depths(value, 0)):
        if count > _MAX_PARTS or depth > _MAX_NESTING:
            raise NotSource
    return value


def _depths(value: Any, depth: int) -> Iterator[int]:
    yield depth
    parts = value.arguments if isinstance(value, Name) else value if type(value) is tuple else ()
    for part in (value.shape,) if isinstance(value, (Layout, SwizzledLayout)) else parts:
        yield from _depths(part, depth + 1)
