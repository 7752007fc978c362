"""A grid of labelled cells, rendered as SVG for notebooks and files, or as text for terminals."""

from __future__ import annotations

import colorsys
import html
import os
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rich.text import Text

# Cells bring their own light fill and dark ink, and all other text takes the page's colour, so any theme works.
_INK = "#16191d"
EMPTY = "#d4d7dc"
_FONT = "ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace"
_CHARACTER = 6.7  # the width of one, in pixels, at the font size of 11
_LINE = 12


def _hex(hue: float, lightness: float, saturation: float) -> str:
    return "#" + "".join(f"{round(255 * part):02x}" for part in colorsys.hls_to_rgb(hue % 1, lightness, saturation))


def category(number: int) -> str:
    """One of 32 fills. Neighbouring numbers get distant hues, and each eight share a shade."""
    lightness, saturation = ((0.80, 0.85), (0.70, 0.60), (0.89, 0.90), (0.77, 0.35))[number // 8 % 4]
    return _hex((0.58, 0.08, 0.33, 0.92, 0.15, 0.73, 0.47, 0.0)[number % 8], lightness, saturation)


def ramp(fraction: float) -> str:
    """A fill from pale yellow at 0 to blue at 1."""
    return _hex(0.14 + 0.47 * fraction, 0.90 - 0.18 * fraction, 0.70)


class Cell(NamedTuple):
    """What one coordinate shows. A newline in the label makes a second line."""

    label: str
    fill: str
    hover: str


@dataclass(frozen=True, repr=False)
class Picture:
    """A drawn layout. A notebook shows it as SVG with hover text, `print` as a grid, and `rich.print` in colour."""

    title: str
    cells: Sequence[Sequence[Cell]]
    notes: tuple[str, ...] = ()
    # Heavier lines fall after every so many rows and columns; 0 draws none.
    blocks: tuple[int, int] = (0, 0)
    # What the margins call the rows and the columns, if not 0, 1, 2 and so on.
    names: tuple[Sequence[str], Sequence[str]] | None = None

    def svg(self) -> str:
        """A standalone SVG document, on a white background."""
        return self._svg(standalone=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `svg()` to a file whose name ends in .svg."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"a picture is saved as SVG, so its name must end in .svg, unlike {os.fspath(path)!r}")
        Path(path).write_text(self.svg(), encoding="utf-8")

    def text(self, width: int | None = None) -> str:
        """The grid as plain text, with as many columns as fit `width` characters: by default, the terminal's."""
        return self._text(width or shutil.get_terminal_size((120, 24)).columns).plain

    def __repr__(self) -> str:
        return self.text()

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Text]:
        yield self._text(options.max_width)

    def _repr_html_(self) -> str:
        return f'<div style="overflow-x:auto">{self._svg(standalone=False)}</div>'

    def _margins(self) -> tuple[Sequence[str], Sequence[str]]:
        return self.names or (list(map(str, range(len(self.cells)))), list(map(str, range(len(self.cells[0])))))

    def _text(self, width: int) -> Text:
        labels = [[cell.label.replace("\n", "") for cell in row] for row in self.cells]
        down, across = self._margins()
        margin, count = max(map(len, down)), len(across)
        pitch = 1 + max(*map(len, across), *(len(label) for row in labels for label in row))
        shown = max(1, min(count, (width - margin - 2) // pitch))
        text = Text(f"{self.title}\n{' ' * (margin + 2)}")
        text.append("".join(f"{column:>{pitch}}" for column in across[:shown]), "dim")
        for number, row in enumerate(self.cells):
            text.append(f"\n{down[number]:>{margin}} |", "dim")
            for cell, label in zip(row[:shown], labels[number], strict=False):
                text.append(f"{label:>{pitch}}", f"{_INK} on {cell.fill}")
        narrow = [f"Only the first {shown} columns fit this terminal."] if shown < count else []
        return text.append("".join(f"\n{note}" for note in (*self.notes, *narrow)))

    def _svg(self, standalone: bool) -> str:
        rows, columns = len(self.cells), len(self.cells[0])
        labels = [cell.label.split("\n") for row in self.cells for cell in row]
        down, across = self._margins()
        longest = max(*map(len, across), *(len(line) for label in labels for line in label))
        width, height = max(22, round(longest * _CHARACTER) + 7), 10 + _LINE * max(map(len, labels))
        left = 14 + round(max(map(len, down)) * _CHARACTER)
        span = min(max(columns * width, 560), 1000)
        title, notes = (
            [line for text in texts for line in textwrap.wrap(text, int(span / _CHARACTER))]
            for texts in ([self.title], self.notes)
        )
        top = 24 + 15 * len(title)
        bottom = top + rows * height
        size = left + max(columns * width, span) + 8, bottom + 8 + 15 * len(notes)
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{size[0]}" height="{size[1]}" font-family="{_FONT}" '
            f'font-size="11" fill="{_INK if standalone else "currentColor"}" style="max-width:none" role="img">',
            '<rect width="100%" height="100%" fill="#fff"/>' * standalone,
            *(_label(left, 15 + 15 * k, line, ' font-weight="bold"') for k, line in enumerate(title)),
            *(_label(left, bottom + 16 + 15 * k, line) for k, line in enumerate(notes)),
            f'<g transform="translate({left} {top})" text-anchor="middle"><g opacity=".7">',
            *(_label(column * width + width // 2, -5, across[column]) for column in range(columns)),
            *(_label(-5, row * height + height // 2 + 4, down[row], ' text-anchor="end"') for row in range(rows)),
            f'</g><g fill="{_INK}">',
            *self._svg_cells(width, height),
            "</g>",
            _rules(rows, columns, width, height, (1, 1), 'stroke-opacity=".2"'),
            _rules(rows, columns, width, height, self.blocks, 'stroke-opacity=".8" stroke-width="1.5"'),
            "</g></svg>",
        ]
        return "".join(parts)

    def _svg_cells(self, width: int, height: int) -> Iterator[str]:
        for row, cells in enumerate(self.cells):
            for column, cell in enumerate(cells):
                x, y = column * width, row * height
                lines = enumerate(cell.label.split("\n"))
                yield (
                    f"<g><title>{html.escape(cell.hover)}</title>"
                    f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{html.escape(cell.fill)}"/>'
                    f"{''.join(_label(x + width // 2, y + 15 + _LINE * k, line) for k, line in lines)}</g>"
                )


def _label(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}"{attributes}>{html.escape(text)}</text>'


def _rules(rows: int, columns: int, width: int, height: int, every: tuple[int, int], style: str) -> str:
    across = (f"M0 {row * height}h{columns * width}" for row in range(0, rows + 1, every[0] or rows))
    down = (f"M{column * width} 0v{rows * height}" for column in range(0, columns + 1, every[1] or columns))
    return f'<path d="{"".join((*across, *down))}" fill="none" stroke="{_INK}" {style} pointer-events="none"/>'
