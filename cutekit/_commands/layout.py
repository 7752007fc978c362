"""`cutekit layout`: say what a pasted layout means, and draw it."""

from __future__ import annotations

import difflib
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from cutekit import layouts as L
from cutekit._paste import _failures, _printouts, _scan
from cutekit.core._layout import has_basis
from cutekit.core._notation import MAX_LENGTH, parse_tiler, read, with_unit
from cutekit.core._reader import Pasted, Unknowns
from cutekit.core._tuples import leaves, show

if TYPE_CHECKING:
    from cutekit.views import Picture

Facts = list[tuple[str, object]]
_MAX_ATOMS = 8


class _Several(NamedTuple):
    """A list of layouts, and the atoms to draw under it."""

    facts: Facts
    atoms: list[Any]


def layout(
    text: Annotated[
        str | None, typer.Argument(help="A layout, or a log, error or source that holds some; - reads stdin.")
    ] = None,
    pick: Annotated[int | None, typer.Option(min=1, help="Of several layouts, the one to explain.")] = None,
    unknown: Annotated[list[int] | None, typer.Option(help="The value of a '?'. Repeat it, left to right.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The element type, such as float16, for banks.")] = None,
    unit: Annotated[str | None, typer.Option(help="What the DSL's S<B,M,S> acts on: bytes or elements.")] = None,
    tile: Annotated[str | None, typer.Option(help="Divide by a tiler, such as '(4,8)', and colour the tiles.")] = None,
    tv: Annotated[
        str | None, typer.Option(help="Read it as (thread, value) over this shape, such as '(16,8)'.")
    ] = None,
    banks: Annotated[
        bool, typer.Option("--banks", help="Draw banks, and count conflicts if thread i reads row i.")
    ] = False,
    atom: Annotated[str | None, typer.Option(help="Draw a hardware atom instead; 'list' names them.")] = None,
    rows: Annotated[int, typer.Option(min=1, max=256, help="Crop to this many rows.")] = 32,
    columns: Annotated[int, typer.Option(min=1, max=256, help="Crop to this many columns.")] = 64,
    svg: Annotated[Path | None, typer.Option(help="Also save the picture to this .svg file.")] = None,
) -> None:
    """Explain and draw the layouts in a pasted text."""
    from rich.console import Console

    if (text is None) == (atom is None):
        raise typer.BadParameter("give one layout's text in quotes, such as '(4,8):(8,1)', or --atom NAME")
    if sum((tile is not None, tv is not None, banks)) > 1:
        raise typer.BadParameter("--tile, --tv and --banks are different pictures; choose one")
    window = {"rows": rows, "columns": columns}
    is_for_one = tile is not None or tv is not None or banks
    try:
        found = _find_atom(atom) if atom is not None else _read(_text(text or ""), unknown or [], pick)
        if isinstance(found, Pasted):
            facts, pictures = _explain(_with_type(found, unit, dtype), tile, tv, banks, window)
        elif is_for_one and atom is not None:
            raise L.LayoutError(f"{atom} has its own pictures; --tile, --tv and --banks are for a single layout")
        elif is_for_one or (svg is not None and not found.atoms):
            listed = "\n".join(f"{name:<4} {_printable(str(value))}" for name, value in found.facts)
            raise L.LayoutError(f"the text has several layouts; choose one with --pick\n{listed}")
        else:
            facts, pictures = found.facts, [picture for each in found.atoms for picture in _draw(each, window)]
        if svg is not None:
            pictures[-1].save(svg)
    except (ValueError, OSError) as error:
        typer.echo(f"{type(error).__name__}: {error}", err=True)
        raise typer.Exit(1) from None
    for name, value in facts:
        typer.echo(_printable(f"{name:<10} {value}"))
    console = Console(width=None if sys.stdout.isatty() else 1 << 16)
    for picture in pictures:
        console.print()
        console.print(picture)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _text(argument: str) -> str:
    if argument != "-":
        return argument
    return typer.get_text_stream("stdin", encoding="utf-8", errors="replace").read(_scan.MAX_TEXT + 1)


def _read(text: str, unknowns: list[int], pick: int | None) -> Pasted | _Several:
    """The text's one layout, or the one that was picked, or else all that it has."""
    clean = _scan.cleaned(text)
    try:
        occurrences = _scan.scan(clean, Unknowns(unknowns))
    except L.LayoutError:
        return read(text, unknowns)
    groups: dict[tuple[str, str | None], list[L.Found]] = {}
    for item in occurrences:
        groups.setdefault((item.text, item.problem), []).append(item)
    found = list(groups.values())
    if pick is not None and pick > max(len(found), 1):
        raise L.LayoutError(f"--pick is {pick}, but the text has {len(found)} different layouts")
    reasons = _failures.reasons(clean, occurrences)
    if len(found) < 2 and not reasons and len(text) <= MAX_LENGTH:
        return read(text, unknowns)
    if not found:
        raise L.LayoutError(f"found no layout, such as (4,8):(8,1), in these {len(text):,} characters of UTF-8")
    if pick is not None or (len(found) == 1 and not reasons):
        chosen = found[(pick or 1) - 1][0]
        if chosen.problem:
            raise L.LayoutError(f"cannot read {_printable(chosen.text)} at line {chosen.line}: {chosen.problem}")
        return chosen._pasted()
    facts: Facts = [(f"{number}.", _summary(group)) for number, group in enumerate(found, 1)]
    if not reasons and all(group[0].problem for group in found):
        raise L.LayoutError("\n".join(["no layout here can be read", *(_printable(str(fact)) for _, fact in facts)]))
    rebuilt = list(dict.fromkeys(_printouts.printouts(clean)))
    atoms = [atom for atom in rebuilt if not isinstance(atom, L.LayoutError)]
    facts += [("reason", reason) for reason in reasons]
    facts += [("problem", error) for error in rebuilt if isinstance(error, L.LayoutError)]
    if len(atoms) > _MAX_ATOMS:
        facts.append(("atoms", f"the first {_MAX_ATOMS} of {len(atoms)} are drawn"))
    return _Several([*facts, ("", "--pick N explains and draws one of these layouts.")], atoms[:_MAX_ATOMS])


def _summary(group: list[L.Found]) -> str:
    first, labels = group[0], list(dict.fromkeys(item.label for item in group if item.label))
    notes = [", ".join([*labels[:3], f"line {first.line}"]), first.problem]
    return f"{first.text}   [{'; '.join(filter(None, notes))}]"


def _with_type(pasted: Pasted, unit: Any, dtype: str | None) -> Pasted:
    from cutekit.views._elements import bits_of

    bits = pasted.element_bits if dtype is None else bits_of(dtype)
    if pasted.element_bits not in (None, bits):
        raise L.LayoutError(f"the text has {pasted.element_bits}-bit elements, but --dtype {dtype} has {bits} bits")
    if unit == "bytes" and bits is None:
        raise L.LayoutError("--unit bytes needs the element type too: add --dtype")
    value = with_unit(pasted.layout, unit, bits)
    if isinstance(value, L.Swizzle):  # Show one period of it, a row for each value of the bits that it reads.
        width = 1 << (value.base + max(value.shift, value.bits))
        value = L.SwizzledLayout(value, L.Layout((max(value.period // width, 1), width), (width, 1)))
    return replace(pasted, layout=value, element_bits=bits)


def _find_atom(name: str) -> Pasted | _Several:
    from cutekit.views.atoms import catalogue

    atoms = catalogue()
    if name == "list":
        typer.echo("\n".join(atoms))
        raise typer.Exit
    if name not in atoms:
        near = ", ".join(difflib.get_close_matches(name[:100], atoms, cutoff=0))
        raise L.LayoutError(f"there is no atom {name!r}. The nearest are {near}; --atom list names them all")
    found = atoms[name]
    if isinstance(found, (L.Layout, L.SwizzledLayout)):
        return Pasted(found, name, element_bits=getattr(found, "element_bits", None))
    return _Several([], [found])


def _draw(atom: Any, window: dict[str, int]) -> list[Picture]:
    return [atom.draw(operand, **window) for operand in ("abc" if isinstance(atom, L.MmaAtom) else ("src", "dst"))]


def _explain(
    pasted: Pasted, tile: str | None, tv: str | None, banks: bool, window: dict[str, int]
) -> tuple[Facts, list[Picture]]:
    from cutekit import views

    value, facts = pasted.layout, _describe(pasted)
    if tile is not None:
        tiler = parse_tiler(tile)
        return [*facts, ("divided", L.zipped_divide(value, tiler))], [views.draw_tiling(value, tiler, **window)]
    if tv is not None:
        return facts, [views.draw_tv(value, parse_tiler(tv), **window)]
    if not banks:
        return facts, [views.draw(value, **window)]
    bits = pasted.element_bits
    conflicts = views.bank_conflicts(value, dtype=bits)
    facts.append(("banks", f"if thread i accesses row i: {conflicts}"))
    if not conflicts.conflict_free:
        try:
            facts.append(("remedy", views.suggest_swizzle(value, dtype=bits)))
        except L.LayoutError as error:
            facts.append(("remedy", error))
    return facts, [views.draw_banks(value, bits, **window)]


def _describe(pasted: Pasted) -> Facts:
    value = pasted.layout
    plain = getattr(value, "layout", value)
    elements = f"{pasted.element_bits}-bit" if pasted.element_bits else None
    facts: Facts = [
        ("label", pasted.label),
        ("layout", value),
        ("elements", ", ".join(filter(None, (elements, pasted.space and f"in {pasted.space}")))),
        ("origin", pasted.origin),
        ("size", f"{L.size(value)}" + f" = {' x '.join(str(L.size(mode)) for mode in value)}" * (len(value) > 1)),
        ("nesting", f"rank {L.rank(value)}, depth {L.depth(value)}"),
        ("coshape", show(L.coshape(plain))) if has_basis(plain) else ("cosize", L.cosize(plain)),
        ("coalesced", L.coalesce(plain)),
        ("values", _coverage(plain)),
        ("swizzle", plain is not value and _swizzle(value)),
    ]
    return [(name, fact) for name, fact in facts if fact or name == "layout"]


def _coverage(plain: L.Layout) -> str:
    """What the values are like, as far as the modes show it."""
    if has_basis(plain):
        return "coordinates: a stride n@k moves n along axis k"
    copies, distinct = L.size(L.nullspace(plain)), L.filter(plain)
    repeats = f"; stride 0 repeats each {copies} times" * (copies > 1)
    reach = 0
    for stride, extent in sorted(zip(map(abs, leaves(distinct.stride)), leaves(distinct.shape), strict=True)):
        if 0 < stride <= reach:
            verb = "overlap" if L.size(distinct) > L.cosize(distinct) else "interleave, and may overlap"
            return f"offsets whose modes {verb}{repeats}"
        reach += (extent - 1) * stride
    gaps = L.cosize(distinct) - L.size(distinct)
    return f"distinct offsets, with {f'{gaps} unused between them' if gaps else 'no gaps'}{repeats}"


def _swizzle(value: L.SwizzledLayout) -> str:
    swizzle = value.swizzle
    if not swizzle.bits:
        return "changes nothing"
    source, target = swizzle.base + max(swizzle.shift, 0), swizzle.base - min(swizzle.shift, 0)
    subject = {
        "bytes": "each byte address",
        "elements": "each element offset",
        "unknown": "each offset, in a unit that the text omits: see --unit",
    }[value.unit]
    last = swizzle.bits - 1
    return f"XORs bits {source}-{source + last} into bits {target}-{target + last} of {subject}"
