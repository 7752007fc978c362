"""`cutekit sim`."""

import contextlib
import importlib.util
import runpy
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from unittest import mock

import typer

from cutekit._architectures import NAMES

if TYPE_CHECKING:
    from cutekit.sim import Device

_FINDINGS, _SCHEDULE = "Findings", "The simulated GPU"
_OURS = (__file__, runpy.__file__, "<frozen runpy>")


def sim(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.", show_default=False)],
    args: Annotated[list[str] | None, typer.Argument(help="All that follows it goes to the program.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    arch: Annotated[str, typer.Option(help=f"One of {NAMES}.")] = "sm_90a",
    sm_count: Annotated[int, typer.Option(help="How many SMs it has.", rich_help_panel=_SCHEDULE)] = 4,
    seed: Annotated[int, typer.Option(help="Decides the order of warps.", rich_help_panel=_SCHEDULE)] = 0,
    seeds: Annotated[int, typer.Option(help="Run each launch in this many orders.", rich_help_panel=_SCHEDULE)] = 1,
    max_instructions: Annotated[
        int, typer.Option(help="A launch that runs more warp instructions counts as hung.", rich_help_panel=_SCHEDULE)
    ] = 50_000_000,
    suppress: Annotated[
        list[str] | None, typer.Option(metavar="KIND[:FILE[:LINE]]", help="Set these aside.", rich_help_panel=_FINDINGS)
    ] = None,
    suppressions: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A JSON file of those.", rich_help_panel=_FINDINGS)
    ] = None,
    fail_fast: Annotated[
        bool, typer.Option("--fail-fast", help="Raise the first error in the program.", rich_help_panel=_FINDINGS)
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.", rich_help_panel=_FINDINGS)] = False,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the findings there.", rich_help_panel=_FINDINGS)
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Show wavefronts, sectors and waits by line.")] = False,
    profile_json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write that profile there.")] = None,
) -> None:
    """Run a program that was written for a GPU on a simulated one, and report its kernels' faults.

    The exit status is the program's if that fails, 1 if a kernel has an error, and otherwise 0.
    """
    outputs = [path.resolve() if path else None for path in (json, profile_json)]  # The program may change folder.
    _check_paths(script, module, [path for path in outputs if path], suppressions)
    from cutekit import sim as simulator

    undo = contextlib.ExitStack()
    try:
        emulation = simulator.emulate(
            arch,
            sm_count=sm_count,
            seed=seed,
            seeds=seeds,
            max_instructions=max_instructions,
            suppress=[*(suppress or ()), *(simulator.read_suppressions(suppressions) if suppressions else ())],
            keep_going=not fail_fast,
            profile=profile or bool(profile_json),
        )
        gpu = undo.enter_context(emulation)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    try:
        status = _run(gpu, script, args or [], module)
    finally:
        undo.close()
        _show(gpu, profile, *outputs)
    raise typer.Exit(status or int(bool(gpu.report.findings if strict else gpu.report.errors)))


def _check_paths(script: str, module: bool, outputs: list[Path], suppressions: Path | None) -> None:
    if importlib.util.find_spec("cutlass") is None:
        raise typer.BadParameter("The simulator needs CuTe DSL, which is not installed, and exists only for Linux.")
    if not module and not Path(script).is_file():
        raise typer.BadParameter(f"There is no file {script}. Name a Python file, or a module after -m.")
    taken = {Path(path).resolve() for path in (script, suppressions) if path}
    for path in outputs:
        if not path.parent.is_dir():
            raise typer.BadParameter(f"Cannot write {path}: there is no folder {path.parent}.")
        if path in taken or path.suffix == ".py":
            raise typer.BadParameter(f"Writing JSON to {path} would overwrite another file. Name a new .json file.")
        taken.add(path)


def _run(gpu: "Device", script: str, args: list[str], module: bool) -> int:
    """Runs the program as `python` would, and returns its exit status."""
    from cutekit.sim import SimulationError

    folder = Path.cwd() if module else Path(script).resolve().parent
    try:
        with mock.patch.multiple(sys, argv=[script, *args], path=[str(folder), *sys.path]):
            if module:
                runpy.run_module(script, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(str(Path(script).absolute()), run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception as error:
        trace = traceback.TracebackException.from_exception(error)
        trace.stack[:] = [frame for frame in trace.stack if frame.filename not in _OURS]
        if isinstance(error, SimulationError):
            gpu.note_error(error)
            frames = [frame for frame in trace.stack if not _is_library(frame.filename)]
            print("The simulator stopped the program at\n", *traceback.format_list(frames), sep="", file=sys.stderr)
        else:
            print(*trace.format(), sep="", file=sys.stderr)
        return 1
    return 0


def _is_library(file: str) -> bool:
    import cutlass
    import torch

    folders = (Path(__file__).parent.parent, *(Path(package.__file__ or "").parent for package in (cutlass, torch)))
    return file.endswith("contextlib.py") or any(Path(file).is_relative_to(folder) for folder in folders)


def _show(gpu: "Device", profile: bool, json: Path | None, profile_json: Path | None) -> None:
    from rich.console import Console

    sys.stdout.flush()
    if profile and gpu.launches:
        Console(stderr=True).print(gpu.profile())
    for finding in gpu.report.errors + gpu.report.warnings:
        print(f"\n{finding}", file=sys.stderr)
    count = len(gpu.launches)
    print(f"\n{count} launch{'es' * (count != 1)} on a {gpu.name}: {gpu.report.summary()}", file=sys.stderr)
    if json:
        json.write_text(gpu.report.to_json(), "utf-8")
    if profile_json:
        profile_json.write_text(gpu.profile().to_json(), "utf-8")
