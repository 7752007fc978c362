"""A plan in words."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cutekit._planner import _tensor
from cutekit._planner._landing import ROW, landing
from cutekit._planner._scheme import Scheme
from cutekit._planner._tiling import Tiling
from cutekit.core._tuples import leaves, product, show, wrap
from cutekit.tensormap import Violation
from cutekit.tensormap._formats import format_of
from cutekit.tensormap._rules import MAX_BOX_EXTENT, MAX_RANK, direction_violations

if TYPE_CHECKING:
    from cutekit.tma import Plan

_SHARED_BYTES = 227 * 1024
_MANY_INSTRUCTIONS = 32
_LISTED_INSTRUCTIONS = 8
_WIDTH = 110

_REASONS = {
    "gtensor": "the tensor in global memory",
    "slayout": "where the tile's elements go in shared memory, before the swizzle",
    "smem_swizzle": "what the hardware then XORs into each byte address",
    "cta_v_map": "from a position in the tile to a coordinate in the tensor; 1@k is one step along mode k",
    "inv_smem_layout": "slayout read backwards: from an offset in shared memory to a position in the tile, "
    "for as long as shared memory has no gap",
    "sidx2gmode_full": "the two composed: walking through shared memory in order, which mode of the tensor advances, "
    "and by how much",
    "smem_rank": "how many of those modes advance by exactly 1, which is the only step that a box can take",
    "sidx2gmode": "those modes alone: the largest box that one instruction could move",
    "tile_gstride": "that box with the tensor's own strides, in elements of the descriptor's type",
    "tma_gstride": "the same, with modes that follow each other in global memory merged up to 256 elements; "
    "modes known only at run time never merge",
    "gbasis": "the tensor with coordinates in place of strides",
    "tile_gbasis": "the box in those coordinates",
    "tma_gbasis": "the descriptor's dimensions, innermost first: the box's extent along each, and the modes that it "
    "walks; a mode outside the tile has a box of 1",
    "gmem_tma_basis_stride": "the way back: for each mode of the tensor, which coordinate of the instruction it moves",
    "cta_tiler": "the tile's extent along each mode",
    "layout_v": "the tile positions that one box covers, in the order of shared memory",
    "layout_V": "that box repeated until it covers the tile: (box, instructions)",
    "layout_t": "where each CTA's part of a multicast box starts in shared memory",
    "layout_T": "the same, as a position in the tile",
    "layout_TV": "from (CTA, value) to a position in the tile: how CuTe's TiledCopy deals out the work",
}


class Section(NamedTuple):
    """A heading over rows of (name, value, reason), any of which may be empty."""

    title: str
    rows: list[tuple[str, str, str]]


class Explanation(str):
    """A plan's explanation. It is its own text, and in a notebook it shows as tables and a picture."""

    _html: Callable[[], str]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html()


def explain(plan: Plan) -> Explanation:
    return written(headline(plan), sections(plan), ["Where elements land", *landing_text(plan)], plan._repr_html_)


def written(title: str, found: Iterable[Section], picture: Iterable[str], html: Callable[[], str]) -> Explanation:
    """An explanation that ends in the lines of a picture."""
    lines = []
    for section in found:
        lines += ["", section.title]
        indent = max(len(name) for name, _, _ in section.rows)
        margin = " " * (indent + 4 if indent else 2)
        for name, value, reason in section.rows:
            body = [value] * bool(value) + textwrap.wrap(reason, _WIDTH - len(margin), break_on_hyphens=False)
            lines += [f"  {name}".ljust(len(margin)) + body[0], *(margin + line for line in body[1:])]
    text = Explanation("\n".join([title, *lines, "", *picture]))
    text._html = html
    return text


def headline(plan: Plan) -> str:
    return f"TMA plan for {show(plan.tile)} tiles of {plan.dtype} {plan.gmem}, into {plan.smem}"


def sections(plan: Plan) -> list[Section]:
    scheme = plan._scheme
    steps = [(name, str(plan.steps[name]), reason) for name, reason in _REASONS.items() if name in plan.steps]
    repair = [("", "", f"C++ CuTe's descriptor fails [{v.rule}]: {v.problem}") for v in [plan.repaired] if v]
    repair += [("", "", "So tma_gbasis above is not CuTe's, but the largest box that is right.")] * len(repair)
    found = [
        Section("Steps", steps),
        Section("Repair", repair),
        Section("Descriptor", list(_descriptor(plan))),
        Section("Why the box stops growing", [("", "", _why_it_stops(scheme))]),
        Section("Each tile", list(each_tile(plan))),
        Section("From a tile's coordinate to an instruction's", list(_coordinates(plan))),
        Section("In CuTe DSL", [("", "", _dsl_difference(plan))] if scheme.tiling.itemsize >= 1 else []),
        warning_section(plan.warnings),
    ]
    return [section for section in found if section.rows]


def warning_section(found: Iterable[Violation]) -> Section:
    return Section("Warnings", [(f"[{v.rule}]", "", f"{v.problem} {v.fix}") for v in found])


def _descriptor(plan: Plan) -> Iterator[tuple[str, str, str]]:
    scheme = plan._scheme
    d, firsts = scheme.descriptor(), [scheme.modes(dim)[0] for dim in scheme.dims]
    extents = [n if mode.extent else "?" for n, mode in zip(d.global_dim, firsts, strict=True)]
    strides = ["?" if mode.stride is None else n for n, mode in zip(d.global_strides, firsts[1:], strict=True)]
    walks = ("+".join(mode.name for mode in scheme.modes(dim)) for dim in scheme.dims)
    yield "dtype", d.dtype, ""
    yield "global_dim", show(tuple(extents)), f"along {', '.join(walks)}; past these a load brings zeros"
    yield "global_strides", show(tuple(strides)), "in bytes, from dimension 1 on"
    yield "box_dim", show(d.box_dim), f"one CTA's part of a multicast to {plan.multicast}" * (plan.multicast > 1)
    yield "swizzle_bytes", str(d.swizzle_bytes), ""


def _why_it_stops(scheme: Scheme) -> str:
    t = scheme.tiling
    outside = sorted(scheme.rest + scheme.shared, key=lambda piece: piece.smem)
    if not outside:
        return "It covers the whole tile" + (", before the multicast cuts it." if t.multicast > 1 else ".")
    piece, last = outside[0], max((p for dim in scheme.dims for p in dim), key=lambda p: p.smem)
    name, end = t.modes[piece.mode].name, last.size * last.smem
    if piece.smem != end:
        return f"Shared memory has a gap from byte {end} to byte {piece.smem}, and a box lands in one unbroken run."
    if piece.mode != last.mode and piece.step > 1:
        return (
            f"Next, shared memory goes back to {name} in steps of {piece.step}. A box walks each mode once, in steps "
            "of 1, so the rest takes more instructions."
        )
    if scheme.shared:
        return f"The rest of the tile has to be dealt out evenly to {t.multicast} CTAs."
    if piece.mode == last.mode and last in scheme.dims[0] and t.span:
        return f"A row of the box cannot be wider than the {t.span}-byte swizzle."
    if piece.mode == last.mode:
        return (
            f"A box has at most {MAX_BOX_EXTENT} elements along a dimension, and {last.size} is the longest that cuts "
            f"the tile's {last.size * piece.size} along {name} into equal boxes that TMA can place."
        )
    if piece.size > MAX_BOX_EXTENT:
        return f"The tile has {piece.size} along {name}, and no legal box of at most {MAX_BOX_EXTENT} divides that."
    return f"Taking in {name} would need more than TMA's {MAX_RANK} dimensions, or another pitch in shared memory."


def each_tile(plan: Any) -> Iterator[tuple[str, str, str]]:
    each = plan.bytes_per_tile // plan.bytes_per_instruction // plan.multicast
    senders = f" from each of {plan.multicast} CTAs, each landing in all of them" * (plan.multicast > 1)
    yield "instructions", f"{each} of {plan.bytes_per_instruction} bytes{senders}", ""
    yield "barrier bytes", str(plan.bytes_per_tile), "what each CTA's mbarrier must expect, at ragged edges too"
    yield "buffer", f"{plan.smem_bytes} bytes, aligned to {plan.smem_alignment}", ""
    if plan.stages > 1:
        yield "stages", str(plan.stages), "smem's last mode; the figures above are those of one stage"
    if (kind := format_of(plan.dtype)).has_gaps:
        reason = "smem counts a byte for each value, and the barrier does not count the gaps"
        yield "gaps", f"each 16 values fill the first {kind.chunk_bytes} of 16 bytes", reason


def _coordinates(plan: Plan) -> Iterator[tuple[str, str, str]]:
    modes = plan._plain.modes
    names = ["t" + ".".join(map(str, mode.path)) for mode in modes]
    steps = [plan._scheme.corner([mode.tile * (mode is moving) for mode in modes]) for moving in modes]
    sums = [
        " + ".join(f"{step}*{name}".removeprefix("1*") for name, step in zip(names, along, strict=True) if step)
        for along in zip(*steps, strict=True)
    ]
    yield f"tile ({', '.join(names)})", f"starts at ({', '.join(s or '0' for s in sums)})", "innermost dimension first"
    instructions = plan._scheme.instructions
    for n, (coords, offset, cta) in enumerate(instructions[:_LISTED_INSTRUCTIONS]):
        yield (
            f"instruction {n}",
            f"adds {show(coords)}, lands at byte {offset}" + f", from CTA {cta}" * (plan.multicast > 1),
            "",
        )
    if len(instructions) > _LISTED_INSTRUCTIONS:
        yield "", f"and {len(instructions) - _LISTED_INSTRUCTIONS} more: see plan.instructions()", ""


def dsl_box(t: Tiling) -> tuple[int, ...]:
    """The extents above 1 of the box that `make_tiled_tma_atom` of DSL 4.8.1 picks, before any multicast split.

    It is CuTe's, except that a mode too long for a box or a swizzle is cut at a divisor, and the box ends there.
    """
    box: list[int] = []
    end, follows = t.itemsize, None
    for piece in t.pieces:
        if piece.step > 1 or piece.smem != end:
            break
        stride = t.modes[piece.mode].stride
        row_limit = t.span // t.itemsize if t.span else MAX_BOX_EXTENT
        limit = MAX_BOX_EXTENT if box else row_limit if t.span else row_limit * t.ratio
        size = max(n for n in range(1, int(limit) + 1) if piece.size % n == 0)
        if (
            t.is_static
            and stride
            and stride == follows
            and box[-1] * size <= (MAX_BOX_EXTENT if box[1:] else row_limit)
        ):
            box[-1] *= size
        else:
            box.append(size)
        end, follows = end * size, (stride or 0) * size
        if size < piece.size:
            break
    box[MAX_RANK - 1 :] = [math.prod(box[MAX_RANK - 1 :])]
    return tuple(size for size in box if size > 1)


def _dsl_difference(plan: Plan) -> str:
    scheme = plan._scheme
    sizes = (math.prod(piece.size for piece in dim) for dim in scheme.dims)
    own, dsl = tuple(size for size in sizes if size > 1), dsl_box(plan._uncut)
    if own != dsl:
        count = math.prod(piece.size for piece in plan._uncut.pieces) // math.prod(dsl)
        text = f"make_tiled_tma_atom would differ: a box of {show(dsl)}, and {count} of them to a tile."
    elif plan.repaired:
        text = "make_tiled_tma_atom would pick a box of the same extents, without this repair."
    else:
        text = "make_tiled_tma_atom picks the same box."
    if any(sum(piece.size > 1 for piece in dim) > 1 for dim in scheme.dims):
        text += " It merges modes only when their strides are static: given a tensor with a dynamic layout, its "
        text += "descriptor differs, with one dimension for each mode."
    return text + " It writes the descriptor's bits itself and checks none of them, so a bad tensor gives wrong data."


def warnings(plan: Plan) -> Iterator[Violation]:
    """What is legal, but may not be what was meant."""
    t, gmem = plan._scheme.tiling, plan.gmem
    if plan._stages.doubt:
        yield plan._stages.doubt
    yield from direction_violations(plan._fields, store=False)
    if t.is_static:
        yield from _tensor.unreachable(plan.descriptor)
        yield from _tensor.store_faults(plan.descriptor, leaves(gmem.shape), leaves(gmem.stride))
    if (count := plan.bytes_per_tile // plan.bytes_per_instruction) > _MANY_INSTRUCTIONS:
        problem = f"a tile takes {count} instructions of {plan.bytes_per_instruction} bytes, which is slow."
        yield Violation("many-instructions", count, problem, "Remove what stops the box from growing.")
    if plan.smem_bytes > _SHARED_BYTES:
        problem = f"the tile takes {plan.smem_bytes} bytes of shared memory, and a CTA has {_SHARED_BYTES}."
        yield Violation("smem-size", plan.smem_bytes, problem, "Use a smaller tile.")
    if t.dtype != (internal := plan._request.internal_dtype):
        problem = f"{internal} does not fit the rows and strides, so the descriptor names {t.dtype} instead."
        yield Violation("internal-dtype", internal, problem, "The same bytes move; leave internal_dtype out.")
    if t.itemsize < 1:
        yield Violation("architecture", t.dtype, f"Hopper lacks the packed type {t.dtype}.", "Run it on Blackwell.")
    if t.atom != "16B":
        problem = f"the swizzle {plan._request.swizzle} has {t.atom} atoms, which Hopper lacks."
        yield Violation("architecture", t.atom, problem, "Run it on Blackwell.")
    sizes: Sequence[int] = tuple(map(product, wrap(plan.smem.shape)))
    if len(sizes) == len(plan.tile) and sizes != tuple(map(product, plan.tile)):
        problem = f"smem's modes have sizes {show(sizes)}, unlike the tile, so elements are matched by their index."
        yield Violation("tile-shape", sizes, problem, "If that is not meant, give smem the tile's shape.")


def landing_text(plan: Plan) -> Iterator[str]:
    """The first rows of shared memory, with the tile position at which each 16-byte chunk starts."""
    rows = landing(plan, 8)
    cells = [["." if chunk is None else show(chunk.position) for chunk in row] for row in rows]
    width = max(len(cell) for row in cells for cell in row)
    yield "  the tile position of the first element in each 16 bytes of shared memory, after the swizzle"
    for n, row in enumerate(cells):
        yield f"  {ROW * n:>5}  " + " ".join(cell.ljust(width) for cell in row).rstrip()
    if plan.smem_bytes > ROW * len(rows):
        yield f"    ...  up to byte {plan.smem_bytes}"


def shown(values: Iterable[Any]) -> str:
    """A flat tuple in CuTe's notation, with ? for what is known only at run time."""
    return show(tuple("?" if value is None else value for value in values))
