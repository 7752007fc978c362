"""`cutekit bench`."""

import importlib
import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table

from cutekit._bench import GROUPS


def bench(
    groups: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(GROUPS)}. All by default.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Graph replays for each contender.")] = 30,
    all_peers: Annotated[
        bool, typer.Option(help="Also time QuACK and FlashAttention-4, which must be installed.")
    ] = False,
) -> None:
    """Check the kernels on this GPU, and time them beside cuBLAS and other peers."""
    groups = groups or list(GROUPS)
    if unknown := [group for group in groups if group not in GROUPS]:
        raise typer.BadParameter(f"There is no group {unknown[0]!r}. Choose from {', '.join(GROUPS)}.")
    import torch

    from cutekit._bench._measure import measure, summarize
    from cutekit.runtime import DeviceError
    from cutekit.runtime._target import current_gpu

    errors = Console(stderr=True, markup=False)
    try:
        target = current_gpu()
    except DeviceError as error:
        errors.print(f"Benchmarks need a GPU. {error}")
        raise typer.Exit(1) from None
    suites = [importlib.import_module(f"cutekit._bench.{name}") for name in dict.fromkeys(map(GROUPS.get, groups))]
    cases = [case for suite in suites for case in suite.cases(all_peers) if case.group in groups]
    rows: list[dict[str, Any]] = []
    try:
        for case in track(cases, f"Timing on {target.name}", console=errors):
            rows.append(measure(case, rounds))
    finally:  # After Ctrl-C or a wrong result, what was measured is still worth having.
        setting = {"gpu": target.name, "torch": torch.__version__, "rounds": rounds}
        missing = [f"{case.group} {case.name}" for case in cases[len(rows) :]]
        _show({**setting, "groups": summarize(rows), "cases": rows, "not_measured": missing}, as_json)


def _show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=1, ensure_ascii=False))
        return
    for group in report["groups"]:
        Console(markup=False).print(table(report, group))
    if missing := report["not_measured"]:
        print(f"Stopped at {missing[0]}, with {len(missing)} not measured. Means leave those out.")


def table(report: dict[str, Any], group: str) -> Table:
    """One group of a report."""
    summary = report["groups"][group]
    title = f"{group} on {report['gpu']}: {summary['mean']:.2f}× in geometric mean, {summary['worst']:.2f}× at worst"
    shown = Table("case", "µs", "TFLOP/s", "TB/s", "error", "peer", "peer ÷ cutekit", title=title, box=None)
    for row in report["cases"]:
        if row["group"] == group:
            times = dict(row["microseconds"])
            ours, peer = times.pop("cutekit"), times.pop(row["peer"])
            rates = (f"{row['tflops']:.0f}", f"{row['tb_per_s']:.2f}") if row["tb_per_s"] else ("", "")
            figures = f"{ours:.1f}", *rates, f"{row['error']:.0e}"
            shown.add_row(row["case"], *figures, row["peer"], f"{peer / ours:.2f}")
            if times:
                other = min(times, key=times.__getitem__)
                shown.add_row(*[""] * 5, other, f"{times[other] / ours:.2f}")
    return shown
