"""A TMA plan in a notebook: its explanation as tables, and pictures of its instructions and of where elements land."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from cutekit._planner._explain import Section, headline, sections
from cutekit._planner._explain_im2col import Pixel, PixelGrid
from cutekit._planner._landing import ROW, Chunk, landing
from cutekit.core._tuples import show
from cutekit.views._picture import EMPTY, Cell, Picture, category, ramp

if TYPE_CHECKING:
    from cutekit.tma import Plan

_ROWS = 16
_INSTRUCTIONS = 64
_UNREAD = "#ffffff"
_CELL = '<td style="text-align:left;vertical-align:top">{}</td>'


def plan_html(plan: Plan) -> str:
    pictures = [draw_landing(plan), *([draw_instructions(plan)] if len(plan._scheme.instructions) > 1 else [])]
    return explanation_html(headline(plan), sections(plan), {"Where elements land": pictures})


def explanation_html(title: str, found: Iterable[Section], pictures: Mapping[str, Iterable[Picture]]) -> str:
    """Tables, and then pictures under their headings."""
    parts = [f"<p><b>{html.escape(title)}</b></p>"]
    for section in found:
        parts.append(f"<h4>{html.escape(section.title)}</h4><table>")
        for name, value, reason in section.rows:
            codes = [f'<code style="white-space:pre">{html.escape(text)}</code>' * bool(text) for text in (name, value)]
            parts.append(f"<tr>{''.join(map(_CELL.format, (*codes, html.escape(reason))))}</tr>")
        parts.append("</table>")
    for heading, drawn in pictures.items():
        parts += [f"<h4>{html.escape(heading)}</h4>", *(picture._repr_html_() for picture in drawn)]
    return f"<div>{''.join(parts)}</div>"


def draw_landing(plan: Plan) -> Picture:
    """The start of a tile's buffer, a cell for each 16 bytes."""

    def cell(address: int, chunk: Chunk | None) -> Cell:
        if chunk is None:
            return Cell("", EMPTY, f"byte {address}: padding, which TMA leaves alone")
        hover = f"byte {address}: from tile position {show(chunk.position)} on, by instruction {chunk.instruction}"
        return Cell(show(chunk.position), category(chunk.unswizzled % ROW // 16), hover)

    rows = landing(plan, _ROWS)
    cells = [[cell(ROW * r + 16 * c, chunk) for c, chunk in enumerate(row)] for r, row in enumerate(rows)]
    notes = (
        "Each cell names the tile position of its first element. Its colour is its column before the swizzle.",
        f"These are the first {min(ROW * len(rows), plan.smem_bytes)} of {plan.smem_bytes} bytes.",
    )
    return Picture(f"Shared memory, in rows of {ROW} bytes", cells, notes)


def draw_instructions(plan: Plan) -> Picture:
    """The boxes of the first tile, in the order of shared memory."""
    instructions = plan._scheme.instructions
    cells = [
        Cell(f"{show(coords)}\n@{offset}", category(cta), f"instruction {n}, issued by CTA {cta}")
        for n, (coords, offset, cta) in enumerate(instructions[:_INSTRUCTIONS])
    ]
    width = min(8, len(cells))
    cells += [Cell("", EMPTY, "")] * (-len(cells) % width)
    title = f"{min(len(instructions), _INSTRUCTIONS)} of the {len(instructions)} boxes of {show(plan.box_dim)}"
    note = "Each cell has a box's coordinates and its byte offset in shared memory. Its colour is the issuing CTA."
    return Picture(title, [cells[i : i + width] for i in range(0, len(cells), width)], (note,))


def draw_pixels(grid: PixelGrid) -> Picture:
    """The input's pixels, each with the row of the tile that gathers it."""

    def cell(pixel: Pixel) -> Cell:
        if pixel.row is None:
            return Cell(pixel.label, _UNREAD if pixel.exists else EMPTY, f"{pixel.place}: not gathered")
        if pixel.exists:
            return Cell(pixel.label, ramp(pixel.row / grid.tile_rows), f"{pixel.place}: row {pixel.row} of the tile")
        return Cell(pixel.label, EMPTY, f"{pixel.place}: outside the tensor, so row {pixel.row} of the tile is zero")

    cells = [list(map(cell, row)) for row in grid.pixels]
    return Picture(grid.title, cells, grid.notes, (grid.plane_rows, 0), (grid.row_names, grid.column_names))
