"""`cutekit sim`."""

import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer


def sim(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    args: Annotated[list[str] | None, typer.Argument()] = None,
    arch: str = "sm_90a",
) -> None:
    """Run a program that was written for a GPU on a simulated one, and report its kernels' faults."""
    from cutekit.sim import emulate

    sys.argv = [str(script), *(args or [])]
    sys.path.insert(0, str(script.resolve().parent))
    with emulate(arch):
        runpy.run_path(str(script), run_name="__main__")
