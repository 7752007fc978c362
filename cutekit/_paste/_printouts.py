"""Rebuilds MMA and copy atoms, tiled or not, from what C++ CuTe and the DSL print of them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from cutekit._algebra._atoms import CopyAtom, MmaAtom, copy_atom, tiled_copy, tiled_mma
from cutekit._algebra._structure import cosize
from cutekit._paste._scan import cleaned
from cutekit.core import Layout, LayoutError
from cutekit.core._reader import Reader, Unknowns, Unreadable
from cutekit.core._tuples import wrap

# Each field's names in C++ and in the DSL, in the order in which they are printed.
_NAMES = {
    "threads": ("ThrLayoutVMNK", "Thr Layout VMNK"),
    "permutation": ("PermutationMNK", "Permutation MNK"),
    "tiler": ("Tiler_MN", "Tiler MN"),
    "tiled": ("TiledLayout_TV", "TV Layout tiled"),
    "shape": ("Shape_MNK", "Shape MNK"),
    "a": ("LayoutA_TV", "TV Layout A"),
    "b": ("LayoutB_TV", "TV Layout B"),
    "c": ("LayoutC_TV", "TV Layout C"),
    "src": ("ValLayoutSrc", "TV Layout Src"),
    "dst": ("ValLayoutDst", "TV Layout Dst"),
    "ref": ("ValLayoutRef",),
}
_ORDER = list(_NAMES)
_MMA_FIELDS = {"threads", "permutation", "shape", "a", "b", "c"}
_FIELD = re.compile(
    r"\b(?:{})[ \t]{{0,20}}:".format("|".join(f"(?P<{key}>{'|'.join(names)})" for key, names in _NAMES.items()))
)


def find_atoms(text: str) -> list[MmaAtom | CopyAtom]:
    """Every whole TiledMMA, TiledCopy, MMA atom and copy atom that C++ CuTe or the DSL has printed in a text.

    Each can `draw` its thread-value pictures. Raises `LayoutError` if a printout's fields contradict each other.
    """
    atoms = []
    for atom in printouts(cleaned(text)):
        if isinstance(atom, LayoutError):
            raise atom
        atoms.append(atom)
    return atoms


def printouts(text: str) -> Iterator[MmaAtom | CopyAtom | LayoutError]:
    """The atoms of a cleaned text, or for one that makes no sense the reason."""
    for fields in _records(text):
        try:
            if {"a", "b", "c"} <= fields.keys():
                yield _mma(fields)
            elif {"src", "dst"} <= fields.keys():
                yield _copy(fields)
        except LayoutError as error:
            yield LayoutError(f"a printed atom cannot be rebuilt: {error}")


def _records(text: str) -> Iterator[dict[str, Any]]:
    fields: dict[str, Any] = {}
    last = ""
    for match in _FIELD.finditer(text):
        key = match.lastgroup or ""
        if last and (_ORDER.index(key) <= _ORDER.index(last) or (key in _MMA_FIELDS) != (last in _MMA_FIELDS)):
            yield fields
            fields = {}
        last = key
        try:
            fields[key] = Reader(text, match.end(), Unknowns(())).tiler()
        except Unreadable as fault:
            fields[key] = LayoutError(f"its {match[key]} is unreadable: {fault.reason}")
    yield fields


def _field(fields: dict[str, Any], key: str, rank: int | None = None) -> Any:
    """A field's value. With `rank`, it must be a layout of so many modes."""
    value = fields[key]
    if isinstance(value, LayoutError):
        raise value
    if rank and not (isinstance(value, Layout) and len(value) == rank):
        raise LayoutError(f"its {_NAMES[key][0]} is not a layout of {rank} modes")
    return value


def _mma(fields: dict[str, Any]) -> MmaAtom:
    a, b, c = (_field(fields, key, 2) for key in "abc")
    mk, nk, mn = map(cosize, (a, b, c))
    # Older versions of C++ CuTe do not print the shape.
    shape = _field(fields, "shape") if "shape" in fields else (m := max(math.isqrt(mk * mn // nk), 1), mn // m, mk // m)
    if len(wrap(shape)) != 3 or not all(type(extent) is int for extent in shape):
        raise LayoutError("its shape is not three integers")
    m, n, k = shape
    if (mk, nk, mn) != (m * k, n * k, m * n):
        raise LayoutError(f"its layouts do not cover the operands of a {m} x {n} x {k} product")
    atom = MmaAtom(f"MMA atom {m}x{n}x{k}", (m, n, k), a, b, c)
    if "threads" not in fields or "permutation" not in fields:
        return atom
    return tiled_mma(atom, _field(fields, "threads", 4), wrap(_field(fields, "permutation")))


def _copy(fields: dict[str, Any]) -> CopyAtom:
    atom = copy_atom(_field(fields, "src", 2), _field(fields, "dst", 2))
    if "tiler" not in fields or "tiled" not in fields:
        return atom
    reference = _field(fields, "ref", 2) if "ref" in fields else None
    return tiled_copy(atom, _field(fields, "tiled", 2), wrap(_field(fields, "tiler")), reference)
