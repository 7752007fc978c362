"""An im2col plan in words, and the picture of the pixels that a load gathers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cutekit._planner._explain import Explanation, Section, each_tile, landing_text, shown, warning_section, written
from cutekit.core._tuples import show
from cutekit.tensormap._formats import format_of

if TYPE_CHECKING:
    from cutekit._planner._im2col import Im2colPlan

_LISTED_TAPS, _LISTED_INSTRUCTIONS = 27, 8
_PLANES, _ROWS, _COLUMNS = 4, 16, 24  # the most that the picture shows

Rows = Iterator[tuple[str, str, str]]


class Pixel(NamedTuple):
    """A place in the padded input."""

    place: str
    exists: bool
    row: int | None  # of the tile, if that gathers it

    @property
    def label(self) -> str:
        if self.row is None:
            return "." * self.exists
        return str(self.row) if self.exists else f"({self.row})"


class PixelGrid(NamedTuple):
    """Parts of the input's planes, one under another."""

    title: str
    pixels: list[list[Pixel]]
    row_names: list[str]
    column_names: list[str]
    plane_rows: int
    tile_rows: int
    notes: tuple[str, ...]


def explain(plan: Im2colPlan, tile: int, tap: Any) -> Explanation:
    pictures = ["Where elements land", *landing_text(plan._matrix)]
    if plan._is_static:
        pictures = ["Which pixels a load gathers", *_text(pixel_grid(plan, tile, tap)), "", *pictures]
    return written(headline(plan), sections(plan, tile, tap), pictures, functools.partial(plan._repr_html_, tile, tap))


def headline(plan: Im2colPlan) -> str:
    pixels, channels = plan.tile
    return f"TMA im2col plan for {pixels} pixels by {channels} channels of {plan.dtype} {plan.gmem}, into {plan.smem}"


def sections(plan: Im2colPlan, tile: int, tap: Any) -> list[Section]:
    found = [
        Section("Convolution", list(_convolution(plan))),
        Section("Descriptor", list(_descriptor(plan))),
        Section("Traversal", [("", "", _traversal(plan))]),
        Section("Each tap's offsets, width first", list(_taps(plan))),
        Section("Each tile, for each tap", list(each_tile(plan))),
        Section(f"Instructions of tile {tile}, for tap {tap}", list(_instructions(plan, tile, tap))),
        warning_section(plan.warnings),
    ]
    return [section for section in found if section.rows]


def _letters(plan: Im2colPlan) -> str:
    """The spatial dimensions, in the descriptor's order."""
    return "whd"[: plan.spatial_rank]


def _convolution(plan: Im2colPlan) -> Rows:
    c = plan.convolution
    if c is None:
        yield "filter", "?", "like its stride, padding and dilation, it is known only at run time"
        return
    yield "filter", show(c.filter), f"along {', '.join(_letters(plan)[::-1].upper())}: {c.taps} taps"
    yield "stride", show(c.stride), ""
    yield "padding", show(c.padding), "before and after, along each"
    yield "dilation", show(c.dilation), ""
    if plan._is_static:
        counts = f"the batch and the spatial extents: {plan.grid[0]} tiles of pixels by {plan.grid[1]} of channels"
        yield "output", show(plan.output_shape), counts


def _descriptor(plan: Im2colPlan) -> Rows:
    c, size = plan.convolution, format_of(plan.dtype).size
    shape, stride = ((side[1], *side[:1:-1], side[0]) for side in (plan.gmem.shape, plan.gmem.stride))
    strides = plan.descriptor.global_strides if plan._is_static else tuple(step and step * size for step in stride[1:])
    unknown = (None,) * plan.spatial_rank
    lower, upper, steps = (c.lower_corner, c.upper_corner, c.stride[::-1]) if c else (unknown,) * 3
    split = f"one CTA's part of a multicast to {plan.multicast}" * (plan.multicast > 1)
    yield "dtype", plan.dtype, ""
    yield "global_dim", shown(shape), f"along C, {', '.join(_letters(plan).upper())}, N; past these a load brings zeros"
    yield "global_strides", shown(strides), "in bytes, from W on"
    yield "lower_corner", shown(lower), "-padding: where the filter's base starts, from the first pixel"
    yield "upper_corner", shown(upper), "padding - (filter - 1) * dilation: how far it goes, from the last pixel"
    yield "element_strides", shown((1, *steps, 1)), "the convolution's stride"
    yield "channels_per_pixel", str(plan.box_dim[0]), ""
    yield "pixels_per_column", str(plan.box_dim[1]), split
    yield "swizzle_bytes", str(plan.swizzle_bytes), ""


def _traversal(plan: Im2colPlan) -> str:
    ranges = [letter.upper() for letter in _letters(plan)]
    if plan._is_static:
        d = plan.descriptor
        walks = zip(ranges, d.lower_corner, d.element_strides[1:], plan.output_shape[:0:-1], strict=False)
        ranges = [f"{name} from {low} to {low + (n - 1) * step} by {step}" for name, low, step, n in walks]
    return (
        f"The filter's base walks {', then '.join(ranges)}, then N, one step for each output pixel. An instruction "
        f"takes {plan.box_dim[1]} steps from its coordinates, across the ends of rows and images, and adds the tap's "
        "offsets to each. A pixel that is then in the padding, or past the batch, arrives as zeros."
    )


def _taps(plan: Im2colPlan) -> Rows:
    if (c := plan.convolution) is None:
        return
    for tap in range(min(c.taps, _LISTED_TAPS)):
        yield f"tap {tap} at {show(c.tap_index(tap))}", show(c.offsets(tap)), ""
    if c.taps > _LISTED_TAPS:
        yield "", f"and {c.taps - _LISTED_TAPS} more: the index in the filter, times the dilation", ""


def _instructions(plan: Im2colPlan, tile: int, tap: Any) -> Rows:
    instructions = plan.instructions(tile, tap) if plan._is_static else []
    for n, (coords, offset, cta, offsets) in enumerate(instructions[:_LISTED_INSTRUCTIONS]):
        text = f"(c,{','.join(_letters(plan))},n) = {show(coords)}, offsets {show(offsets)}, lands at byte {offset}"
        yield f"instruction {n}", text + f", from CTA {cta}" * (plan.multicast > 1), ""
    if len(instructions) > _LISTED_INSTRUCTIONS:
        yield "", f"and {len(instructions) - _LISTED_INSTRUCTIONS} more: see plan.instructions()", ""


def pixel_grid(plan: Im2colPlan, tile: int, tap: Any) -> PixelGrid:
    """The part of the padded input in which a tile's first pixels lie."""
    c = plan._static_convolution("pixels are")
    rows = {tuple(pixel): row for row, pixel in enumerate(plan.pixels(tile, tap).tolist())}
    extents, letters = (plan.gmem.shape[0], *plan.gmem.shape[2:]), "n" + _letters(plan)[::-1]
    first = next(iter(rows))
    columns = _window(first[-1], extents[-1], c.padding[-1], _COLUMNS)
    if c.rank == 1:
        lines, plane_rows = list(dict.fromkeys(pixel[:-1] for pixel in rows))[:_ROWS], 0
    else:
        planes = list(dict.fromkeys(pixel[:-2] for pixel in rows))[:_PLANES]
        starts = (next(pixel[-2] for pixel in rows if pixel[:-2] == plane) for plane in planes)
        windows = [_window(start, extents[-2], c.padding[-2], _ROWS) for start in starts]
        lines = [(*plane, h) for plane, window in zip(planes, windows, strict=True) for h in window]
        plane_rows = len(windows[0])

    def named(place: Sequence[int]) -> str:
        return " ".join(f"{letter}={n}" for letter, n in zip(letters, place, strict=False))

    def pixel(place: tuple[int, ...]) -> Pixel:
        exists = all(0 <= n < extent for n, extent in zip(place, extents, strict=True))
        return Pixel(named(place), exists, rows.get(place))

    pixels = [[pixel((*line, w)) for w in columns] for line in lines]
    drawn = sum(cell.row is not None for cell in itertools.chain(*pixels))
    notes = [
        "A number is the row of the tile that gathers this pixel. In parentheses, it is padding and becomes zeros."
    ]
    notes += [f"The tile's other {len(rows) - drawn} rows lie outside this picture."] * (drawn < len(rows))
    title = f"Tile {tile}, tap {show(c.tap_index(tap))}; W runs across"
    return PixelGrid(title, pixels, list(map(named, lines)), list(map(str, columns)), plane_rows, len(rows), (*notes,))


def _window(start: int, extent: int, padding: tuple[int, int], most: int) -> range:
    """At most `most` positions of a padded dimension, from just before `start` if not all of them fit."""
    low, high = -padding[0], extent + padding[1]
    first = max(low, min(start - 2, high - most))
    return range(first, min(first + most, high))


def _text(grid: PixelGrid) -> Iterator[str]:
    labels = [grid.column_names, *([pixel.label for pixel in row] for row in grid.pixels)]
    width, margin = 1 + max(map(len, itertools.chain(*labels))), max(map(len, grid.row_names))
    yield f"  {grid.title}"
    for n, (name, row) in enumerate(zip(["", *grid.row_names], labels, strict=True)):
        if n > 1 and grid.plane_rows and (n - 1) % grid.plane_rows == 0:
            yield ""
        yield f"  {name:<{margin}} {'|' if n else ' '}{''.join(label.rjust(width) for label in row)}".rstrip()
    yield from (f"  {note}" for note in grid.notes)
