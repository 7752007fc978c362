"""Reads one pasted layout, under whatever label it has."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ._errors import LayoutError, brief
from ._reader import _SWIZZLE, Pasted, Reader, Unknowns, Unreadable
from ._swizzle import SwizzledLayout, Unit
from ._text import plain

MAX_LENGTH = 10_000
_MAX_LABEL = 300

# Parts of a label that look like notation: [rank 0], size(0), kernel.cu:12 and 12:30:01.
_LABEL_PARTS = re.compile(r"\[(?!\d+b\])[^\[\]]*\]|(?<=[^\W\d])\([^()]*\)|\.[a-z]+:\d+(?::\d+)?|\d\d:\d\d:\d\d")
_IN_A_TUPLE = re.compile(r", ?[\d_(]")
_NOTATION = re.compile(
    rf"\b{_SWIZZLE}|\[\d+b\]|(?:[Tt]ensor|\bptr)<|!cute|\so\s|[\d?)}}]\s*:[\s(]*[-_]*[\d?)]|[\d?]@\d"
)


def _starts(text: str) -> Iterator[int]:
    """Where the layout may begin: at the start, or after something that can only be a label.

    A label never swallows part of a damaged layout, which would then be read as a different one.
    """
    yield 0
    indent = len(text) - len(text.lstrip())
    head = _LABEL_PARTS.sub(lambda part: "x" * len(part[0]), text[: indent + _MAX_LABEL])
    for separator in re.finditer(r"\s*(?:[:=]|->)\s*|\s+", head):
        label = head[: separator.start()]
        if _NOTATION.search(label + separator[0]):
            return
        field = re.split("[:=]", label)[-1]
        last_word = "".join(field.split()[-1:])
        is_named = re.match(r"\d?[^\d]*[^\W\d_]", last_word) is not None
        # As in "thread 0: ", but not "A 4:2:1" or "A (4,2) : (1,4) : (1,1)".
        is_numbered = re.fullmatch(r".*[^\W\d_].* #?\d+", field) is not None and separator[0].startswith(": ")
        if (is_named or is_numbered) and label.count("(") == label.count(")"):
            yield separator.end()


def _plain_text(text: str) -> str:
    if not isinstance(text, str):
        raise LayoutError(f"expected a layout's text, not {brief(text)}")
    if len(text) > MAX_LENGTH:
        raise LayoutError(f"the text has {len(text):,} characters; the limit is {MAX_LENGTH:,}. Paste one layout")
    if text.count("\0") > len(text) // 4:
        raise LayoutError("cannot read a layout at column 1: the text is UTF-16 or binary. Save it as UTF-8")
    return plain(text).rstrip().removesuffix(";").rstrip()


def _error(text: str, fault: Unreadable) -> LayoutError:
    before, after = text[: fault.position].split("\n"), text[fault.position :].split("\n")[0]
    place = f"line {len(before)}, " * ("\n" in text) + f"column {len(before[-1]) + 1}"
    left = before[-1][-60:]
    excerpt = "".join(character if character.isprintable() else " " for character in left + after[:40])
    return LayoutError(f"cannot read a layout at {place}: {fault.reason}\n  {excerpt}\n  {' ' * len(left)}^")


def read(text: str, unknowns: Sequence[int] = ()) -> Pasted:
    """Read one pasted layout, keeping its label and what the text says of a tensor's pointer."""
    line, values = _plain_text(text), Unknowns(unknowns).values
    faults = []
    for start in _starts(line):
        try:
            pasted, label = Reader(line, start, Unknowns(values)).line(), line[:start]
            if not _spells_a_layout(label):
                return replace(pasted, label=label.strip().rstrip(":= \t"))
        except Unreadable as fault:
            faults.append(fault)
    return _only_layout(text, values, _error(line, max(faults, key=lambda fault: fault.position)))


def _spells_a_layout(label: str) -> bool:
    if "<" not in label and "(" not in label:
        return False
    from cutekit._paste._scan import find_layouts

    return any(not found.problem for found in find_layouts(label))


def _only_layout(text: str, unknowns: Sequence[int], error: LayoutError) -> Pasted:
    """The one layout in a text that has more than that. `error` says why the text as a whole is none."""
    from cutekit._paste._scan import cleaned, scan

    text = cleaned(text)
    try:
        found = scan(text, Unknowns(unknowns))
    except LayoutError:
        raise error from None
    for item in found:
        if item.problem:
            reason = f"it is {item.text}, and {item.problem}" if "?" in item.text else item.problem
            raise _error(text, Unreadable(reason, item._span[0])) if item._is_source else error
    different = [item for item in found if item.layout != found[0].layout]
    if different:
        reason = f"the text has {len(found)} layouts. Paste one, or get them all from find_layouts"
        raise _error(text, Unreadable(reason, different[0]._span[0]))
    if not found or _IN_A_TUPLE.match(text, found[0]._span[1]) or re.search(r"[\d_)], ?$", text[: found[0]._span[0]]):
        raise error
    return found[0]._pasted()


def parse_tiler(text: str) -> Any:
    """Read a tiler: `4:2`, `8`, or a list such as `(8,16)`, `8x16` or `[4:2, _, 8]`, where `_` leaves a mode alone."""
    reader = Reader(_plain_text(text), 0, Unknowns(()))
    try:
        parts = [reader.tiler()]
        while reader.take("[,x]"):
            parts.append(reader.tiler())
        reader.finish()
    except Unreadable as fault:
        raise _error(reader.text, fault) from None
    return parts[0] if len(parts) == 1 else tuple(parts)


def parse(text: str, unknowns: Sequence[int] = (), *, unit: Unit | None = None, element_bits: int | None = None) -> Any:
    """Read a `Layout`, a `SwizzledLayout` or a `Swizzle` as C++ CuTe or the DSL prints it, with or without a label.

    The text may also spell one layout as source or a compiler does, or hold one among other things.
    Of a tensor it returns the layout. `unknowns` gives the value of each `?`, from left to right. `unit` says what
    the DSL's `S<3,4,3> o 0 o ...` acts on, "elements" or "bytes"; the latter needs `element_bits`.
    """
    return with_unit(read(text, unknowns).layout, unit, element_bits)


def with_unit(layout: Any, unit: Unit | None, element_bits: int | None) -> Any:
    """Tells a swizzle that was read from the DSL's text what it acts on."""
    if unit not in (None, "elements", "bytes"):
        raise LayoutError(f"a swizzle's unit is 'elements' or 'bytes', not {brief(unit)}")
    if unit is None or not isinstance(layout, SwizzledLayout):
        return layout
    if layout.unit == "unknown":
        return replace(layout, unit=unit, element_bits=element_bits if unit == "bytes" else None)
    if layout.unit != unit:
        raise LayoutError(f"unit={unit!r} contradicts the text, whose swizzle acts on {layout.unit}")
    return layout
