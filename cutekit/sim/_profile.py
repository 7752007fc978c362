"""A profile by source line: shared wavefronts and global sectors against the ideal, and waits by warp role."""

import dataclasses
import html
import io
import json
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from cutekit.sim._counters import Counters
from cutekit.sim._errors import source_text
from cutekit.sim._ptx import BUFFER, Statement

if TYPE_CHECKING:
    from rich.console import RenderableType

    from cutekit.sim._launch import Launch

VERSION = 1  # of the JSON
_WORK = {
    "TMA loads": re.compile(r"cp\.async\.bulk\.(tensor\.\dd\.)?shared"),
    "loads": re.compile(r"cp\.async\.c[ag]|ld\.global"),
    "MMA": re.compile(r"wgmma\.mma|tcgen05\.mma|mma\."),
    "TMA stores": re.compile(r"cp\.(reduce\.)?async\.bulk\.(tensor\.\dd\.)?global"),
    "stores": re.compile(r"(st|red|atom)\.global"),
}
_SHOWN_WAITS, _SHOWN_SHARE = 5, 0.005  # of each role
_CODE_WIDTH = 60
_INDEX = re.compile(r"\[\d+\]|#\d+ ")


@dataclass(frozen=True)
class LineProfile:
    """Totals for one line, and one chain of `callers`. Without line information, `file` is empty and `line` is PTX's.

    `instructions` counts those of PTX, once for each warp.
    """

    file: str
    line: int
    callers: tuple[str, ...]
    code: str
    instructions: int = 0
    wavefronts: int = 0
    ideal_wavefronts: int = 0
    sectors: int = 0
    ideal_sectors: int = 0

    @property
    def label(self) -> str:
        own = f"{Path(self.file).name}:{self.line}" if self.file else f"PTX line {self.line}"
        return "\n  from ".join([own, *(Path(caller).name for caller in self.callers)])


@dataclass(frozen=True)
class RoleWait:
    """The share of a role's nominal time that its warps spend at one line, waiting for `what`."""

    line: LineProfile
    what: str
    share: float


@dataclass(frozen=True)
class Role:
    """Warps that do the same kinds of `work`, such as "TMA loads" or "MMA". `waits` come longest first."""

    warps: tuple[int, ...]
    work: tuple[str, ...]
    waits: tuple[RoleWait, ...]

    @property
    def label(self) -> str:
        starts = [warp for warp in self.warps if warp - 1 not in self.warps]
        ends = [warp for warp in self.warps if warp + 1 not in self.warps]
        runs = ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
        return f"warp{'s' * (len(self.warps) > 1)} {runs}" + f" ({', '.join(self.work)})" * bool(self.work)


@dataclass(frozen=True)
class KernelProfile:
    """All the launches of one kernel."""

    name: str
    launches: int
    lines: tuple[LineProfile, ...]
    roles: tuple[Role, ...]

    def total(self, field: str) -> int:
        """The sum over all lines of a field of `LineProfile`, such as "wavefronts"."""
        return sum(getattr(line, field) for line in self.lines)


class _Table(NamedTuple):
    """`marked` has the row and column of each count that is above its ideal."""

    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: range
    marked: set[tuple[int, int]]


@dataclass(frozen=True, repr=False)
class Profile:
    """`print` it, give it to rich, or let a notebook show it."""

    kernels: tuple[KernelProfile, ...]

    @classmethod
    def of(cls, launches: Iterable["Launch"]) -> "Profile":
        """Adds up the launches of each kernel. They must have run with `profile=True`."""
        groups: dict[int, list[tuple[str, Counters]]] = defaultdict(list)
        for launch in launches:
            if not launch.counters:
                raise ValueError("This launch kept no profile. Run it in cutekit.sim.device(..., profile=True).")
            groups[id(launch.counters.statements)].append((launch.name, launch.counters))
        return cls(tuple(_summarise(group[0][0], [counters for _, counters in group]) for group in groups.values()))

    def to_json(self) -> str:
        """An object with `version` and `kernels`, which have the fields of `KernelProfile`."""
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)}, indent=2) + "\n"

    def _tables(self) -> Iterator[_Table]:
        for kernel in self.kernels:
            yield _traffic(kernel)
            if any(role.waits for role in kernel.roles):
                yield _waits(kernel)

    def __rich__(self) -> "RenderableType":
        from rich import box
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        parts: list[RenderableType] = []
        for title, header, rows, numeric, marked in self._tables():
            table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
            for k, name in enumerate(header):
                width = max(len(part) for row in [header, *rows] for part in row[k].split("\n"))
                whole = k in numeric or name == "line"  # On a narrow screen, only the other columns give way.
                side: Literal["left", "right"] = "right" if k in numeric else "left"
                table.add_column(name, justify=side, no_wrap=whole, min_width=width if whole else None)
            for i, row in enumerate(rows):
                table.add_row(*(Text(cell, "bold red" if (i, k) in marked else "") for k, cell in enumerate(row)))
            parts += [Text(title, "bold"), table]
        return Group(*parts)

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=120, force_jupyter=False, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).rstrip()

    def _repr_html_(self) -> str:
        parts = []
        for title, header, rows, numeric, marked in self._tables():
            parts.append(f"<p><b>{html.escape(title)}</b></p><table>")
            for i, row in enumerate([header, *rows], -1):
                tag = "th" if i < 0 else "td"
                parts.append("<tr>")
                for k, cell in enumerate(row):
                    style = f"white-space:pre;vertical-align:top;text-align:{'right' if k in numeric else 'left'}"
                    style += ";color:#d1342f;font-weight:bold" * ((i, k) in marked)
                    parts.append(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>')
                parts.append("</tr>")
            parts.append("</table>")
        return f"<div>{''.join(parts)}</div>"


def _line_of(statement: Statement) -> LineProfile:
    file, line, callers = statement.source
    if not file:
        return LineProfile("", statement.line, (), statement.site("", "").ptx)
    return LineProfile(file, line, callers, source_text(file, line))


def _summarise(name: str, launches: list[Counters]) -> KernelProfile:
    keys = [_line_of(statement) for statement in launches[0].statements]
    totals: dict[LineProfile, Counter[str]] = defaultdict(Counter)
    opcodes: dict[int, set[str]] = defaultdict(set)  # that each warp ran
    for counters in launches:
        for warp, blocks in counters.blocks.items():
            for block, count in blocks.items():
                for index, _ in [*block.steps, *filter(None, [block.last_step])]:
                    opcode = counters.statements[index].opcode
                    opcodes[warp].add(opcode)
                    totals[keys[index]]["instructions"] += count * (opcode != BUFFER)
        for field in ("wavefronts", "ideal_wavefronts", "sectors", "ideal_sectors"):
            for index, count in getattr(counters, field).items():
                totals[keys[index]][field] += count
    lines = {key: dataclasses.replace(key, **totals[key]) for key in dict.fromkeys(keys)}  # type: ignore[arg-type]
    teams: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for warp in sorted(opcodes):
        teams[tuple(work for work, pattern in _WORK.items() if any(map(pattern.match, opcodes[warp])))].append(warp)
    roles = (_role(warps, work, launches, [lines[key] for key in keys]) for work, warps in teams.items())
    ran = sorted((line for line in lines.values() if line.instructions), key=_in_source_order)
    return KernelProfile(name, len(launches), tuple(ran), tuple(roles))


def _in_source_order(line: LineProfile) -> list[tuple[str, int]]:
    callers = [caller.rpartition(":") for caller in reversed(line.callers)]
    return [(file, int(number)) for file, _, number in callers] + [(line.file, line.line)]


def _role(warps: list[int], work: tuple[str, ...], launches: list[Counters], lines: list[LineProfile]) -> Role:
    """The stages of a ring, which differ only in their index, count as one barrier."""
    waits: Counter[tuple[LineProfile, str]] = Counter()
    for counters in launches:
        for (warp, index, what), time in counters.waits.items():
            if warp in warps:
                waits[lines[index], _INDEX.sub("", what).partition(" (made at")[0]] += time
    life = max(sum(counters.lifetimes[warp] for counters in launches for warp in warps), waits.total(), 1)
    return Role(tuple(warps), work, tuple(RoleWait(*key, time / life) for key, time in waits.most_common()))


def _traffic(kernel: KernelProfile) -> _Table:
    fields = "wavefronts", "ideal_wavefronts", "sectors", "ideal_sectors"
    total = LineProfile("", 0, (), "", 0, *map(kernel.total, fields))
    rows: list[list[str]] = []
    marked = set()
    for line in [*(line for line in kernel.lines if line.wavefronts or line.sectors), total]:
        row = ["total" if line is total else line.label]
        for count, ideal in ((line.wavefronts, line.ideal_wavefronts), (line.sectors, line.ideal_sectors)):
            if count > ideal:
                marked.add((len(rows), len(row)))
            excess = f" ({count / ideal:.3g}x)" if count > ideal else ""
            row += [f"{count:,}{excess}", f"{ideal:,}"] if count else ["", ""]
        rows.append([*row, textwrap.shorten(line.code, _CODE_WIDTH, placeholder=" ...")])
    name = kernel.name.removeprefix("kernel_cutlass_")
    name = name[:40] + "..." * (len(name) > 40)
    launches = f"{kernel.launches} launch{'es' * (kernel.launches > 1)}"
    header = ["line", "shared\nwavefronts", "ideal", "global\nsectors", "ideal", "code"]
    title = f"{name}: {launches}, {kernel.total('instructions'):,} warp instructions"
    return _Table(title, header, rows, range(1, 5), marked)


def _waits(kernel: KernelProfile) -> _Table:
    rows = []
    for role in kernel.roles:
        rows.append([role.label, f"{sum(wait.share for wait in role.waits):.0%}", "", "in all"])
        shown = [wait for wait in role.waits[:_SHOWN_WAITS] if wait.share >= _SHOWN_SHARE]
        rows += [["", f"{wait.share:.0%}", wait.line.label, wait.what] for wait in shown]
    return _Table("Waits, as shares of nominal time", ["role", "waiting", "line", "for"], rows, range(1, 2), set())
