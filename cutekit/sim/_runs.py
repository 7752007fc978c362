"""Runs a launch as often as its checks need: once for each seed, and again if it reads what nobody wrote.

Many correct kernels read shared memory that nobody wrote, and then mask the values. So such a read is a finding only if
it matters: if the same schedule, with other bytes in that memory, leaves another result.
"""

import contextlib
import dataclasses
import io
from collections.abc import Iterable
from typing import TYPE_CHECKING

from cutekit.sim._errors import SimulationError, Site
from cutekit.sim._findings import Report
from cutekit.sim._grid import SEED_SHIFT, Grid, Options
from cutekit.sim._launch import Launch
from cutekit.sim._memory import Buffer

if TYPE_CHECKING:
    from cutekit.sim._program import Program

_FILLS = (0x00, 0x7B)  # zero, and a large number in every format; memory starts as NaN
_MAX_LINES = 8  # that are tried one by one
_ADVICE = "Write it first, as by zeroing the buffer, or keep the value out of the result with a select: 0 * NaN is NaN."


def simulate(
    program: "Program", launch: Launch, parameters: bytes, buffers: Iterable[Buffer], options: Options
) -> None:
    """Runs a launch. Memory, output and the record in `launch` are those of the first seed."""
    buffers = list(buffers)
    first = Grid(program, launch, parameters, buffers, options)
    _run(first, parameters, buffers)
    result = first.memory.written() if options.seeds > 1 else {}
    for extra in range(1, options.seeds if first.memory.can_undo() else 1):
        trial = options._replace(seed=options.seed + (extra << SEED_SHIFT), timeline=False, profile=False)
        grid = Grid(program, dataclasses.replace(launch, failed=False), parameters, buffers, trial)
        first.memory.undo()
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                _run(grid, parameters, buffers)
        finally:
            grid.memory.undo()
            first.memory.redo(result)


def _run(grid: Grid, parameters: bytes, buffers: list[Buffer]) -> None:
    grid.run()
    if grid.launch.failed or not grid.unwritten_reads or not grid.memory.can_undo():
        return
    racing = grid.racing_statements()  # A read that comes too early may well come before any write.
    lines: dict[object, list[int]] = {}
    for index, (_, site) in grid.unwritten_reads.items():
        if index not in racing:
            lines.setdefault((site.location, site.callers), []).append(index)
    groups = list(lines.values())
    if not groups or not _matters(grid, parameters, buffers, [index for group in groups for index in group]):
        return
    tried = groups[:_MAX_LINES] if groups[1:] else []
    guilty = [[group] for group in tried if _matters(grid, parameters, buffers, group)]
    for together in guilty or [groups[len(tried) :] or groups]:
        _report(grid, [grid.unwritten_reads[group[0]] for group in together])


def _matters(grid: Grid, parameters: bytes, buffers: list[Buffer], statements: list[int]) -> bool:
    """Whether the launch ends otherwise when those statements find other bytes in what nobody wrote."""
    result = grid.memory.written()
    quiet = grid.options._replace(report=Report(), keep_going=True, timeline=False, profile=False)
    for fill in _FILLS:
        launch = dataclasses.replace(grid.launch, findings=[])
        again = Grid(grid.program, launch, parameters, buffers, quiet)
        again.fills = dict.fromkeys(statements, fill)
        grid.memory.undo()
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                again.run()
            differs = launch.failed or again.memory.written() != result
        finally:
            again.memory.undo()
            grid.memory.redo(result)
        if differs:
            return True
    return False


def _report(grid: Grid, reads: list[tuple[str, Site]]) -> None:
    message = f"{reads[0][0]} is read, but nothing has written it, and the kernel's result depends on what is there."
    grid.found(SimulationError(message, kind="unwritten-read", advice=_ADVICE, sites=[site for _, site in reads]))
