"""`cutekit check`."""

import functools
import importlib
import json
import os
import time
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from cutekit._architectures import ARCHITECTURES, NAMES
from cutekit._bench._isolation import Fields, run_isolated

_MOST_AT_ONCE = 32
_START_SECONDS = 120


def check(
    names: Annotated[list[str] | None, typer.Argument(help="Checks to run, by name. All by default.")] = None,
    out: Annotated[Path, typer.Option(help="Where the report goes.")] = Path("cutekit-check.json"),
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")] = False,
    timeout: Annotated[int, typer.Option(min=1, max=86400, help="Seconds until a check counts as hung.")] = 120,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes at once. By default, two a core.")] = None,
    simulate: Annotated[
        str | None, typer.Option(metavar="ARCH", help=f"Check small cases in the simulator, as one of {NAMES}.")
    ] = None,
) -> None:
    """Check every kind of kernel on this GPU against float64, time it beside torch, and write a report."""
    if simulate not in (None, *ARCHITECTURES):
        raise typer.BadParameter(f"--simulate is {simulate!r}. Use one of {NAMES}.")
    if os.path.lexists(out) and not overwrite:
        raise typer.BadParameter(f"{out} exists. Pass --overwrite to replace it, or --out for another file.")
    start = time.monotonic()
    probe = {"": functools.partial(_job, "describe", simulate)}
    report = dict(run_isolated(probe, 1, max(timeout, _START_SECONDS)))[""]
    if "status" in report:
        _stop(f"{report['detail']}\nNothing was checked. Without a GPU, try --simulate sm_100a.")
    has_kernel, card = report.pop("checks"), report["gpu"]
    if unknown := [name for name in names or () if name not in has_kernel]:
        raise typer.BadParameter(f"There is no check {unknown[0]!r}. Choose from {', '.join(has_kernel)}.")
    try:
        out.open("a" if overwrite else "x").close()
    except OSError as error:
        _stop(f"The report cannot be written: {error}. Pass another file as --out.")

    skipped = {"status": "skipped", "detail": f"{card['arch']} has no such kernel"}
    rows = {name: {"status": "not run"} if has_kernel[name] else skipped for name in names or has_kernel}
    todo = {name: functools.partial(_job, "run", name, simulate) for name in rows if has_kernel[name]}
    print(f"Compiling and checking {len(todo)} kinds of kernel on {card['name']}.", flush=True)
    print(f"{'check':21}{'result':9}{'error':>8}{'µs':>9}  peer ÷ cutekit", flush=True)
    try:
        at_once = jobs or min(_MOST_AT_ONCE, 2 * len(os.sched_getaffinity(0)))
        for name, row in run_isolated(todo, at_once, timeout):
            rows[name] = row
            print(_line(name, row), flush=True)
    finally:  # After Ctrl-C, what was checked is still worth sending.
        report |= {"seconds": round(time.monotonic() - start, 1), "checks": rows}
        out.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    for name in (name for name in rows if name not in todo):
        print(_line(name, rows[name]))
    passed = sum(row["status"] == "ok" for row in rows.values())
    print(f"{passed} of {len(todo)} passed in {report['seconds']:.0f} s. The report is in {out}.")
    if passed < len(todo):
        raise typer.Exit(1)


def _job(function: str, *arguments: Any) -> Any:
    """Only the checks' own processes import the kernels."""
    return getattr(importlib.import_module("cutekit._bench.checks"), function)(*arguments)


def _stop(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(1)


def _line(name: str, row: Fields) -> str:
    ours = f"{row['microseconds']['cutekit']:.1f}" if "microseconds" in row else ""
    note = f"{row['ratio']:.2f} of {row['peer']}" if row.get("peer") else row.get("detail", "").partition("\n")[0]
    stage = f"while {row.get('stage', 'starting')}: " * ("log" in row)
    return f"{name:21}{row['status']:9}{row.get('error', ''):>8}{ours:>9}  {stage}{note}".rstrip()
