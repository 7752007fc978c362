"""`pytest --cutekit-sim=sm_90a` runs tests that were written for a GPU on a simulated one.

Without that option, this module only declares options, and imports nothing else of cutekit.
"""

import argparse
import contextlib
import importlib.util
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from cutekit._architectures import NAMES


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("cutekit", "cutekit's GPU simulator").addoption
    add("--cutekit-sim", metavar="ARCH", help=f"simulate a GPU ({NAMES}), and fail tests on kernels' faults")
    add("--cutekit-sm-count", type=int, default=4, metavar="N", help="how many SMs it has")
    add("--cutekit-seed", type=int, default=0, metavar="N", help="decides the order of warps")
    add("--cutekit-seeds", type=int, default=1, metavar="N", help="run each launch in this many orders")
    add("--cutekit-max-instructions", type=int, default=50_000_000, metavar="N", help="a longer launch counts as hung")
    add("--cutekit-suppress", action="append", default=[], metavar="KIND[:FILE[:LINE]]", help="set findings aside")
    add("--cutekit-suppressions", metavar="FILE", help="a JSON file of suppressions")
    add("--cutekit-strict", action="store_true", help="fail on warnings too")
    add("--cutekit-json", metavar="FILE", help="write the findings there")
    add("--cutekit-profile", action="store_true", help="show each test's wavefronts, sectors and waits by line")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may ask for the GPU as it is imported."""
    _start(early_config, early_config.known_args_namespace)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.option)


def _start(config: pytest.Config, options: argparse.Namespace) -> None:
    if not options.cutekit_sim or config.pluginmanager.has_plugin("cutekit-simulation"):
        return
    if importlib.util.find_spec("cutlass") is None:
        raise pytest.UsageError("--cutekit-sim needs CuTe DSL, which is not installed, and exists only for Linux.")
    try:
        config.pluginmanager.register(_Simulation(config, options), "cutekit-simulation")
    except (ValueError, OSError) as error:
        raise pytest.UsageError(f"--cutekit-sim: {error}") from error


class _Simulation:
    """Findings travel on test reports, so that they reach the main process under pytest-xdist too."""

    def __init__(self, config: pytest.Config, options: argparse.Namespace) -> None:
        from cutekit import sim

        self._options, self._sim = options, sim
        self._json = Path(options.cutekit_json).resolve() if options.cutekit_json else None
        if self._json and (not self._json.parent.is_dir() or self._json.is_dir() or self._json.suffix == ".py"):
            raise ValueError(f"cannot write findings to {self._json}. Name a .json file in a folder that exists.")
        in_file = sim.read_suppressions(options.cutekit_suppressions) if options.cutekit_suppressions else []
        self._suppressions = [*options.cutekit_suppress, *in_file]
        emulation = sim.emulate(
            options.cutekit_sim,
            sm_count=options.cutekit_sm_count,
            seed=options.cutekit_seed,
            seeds=options.cutekit_seeds,
            max_instructions=options.cutekit_max_instructions,
            suppress=self._suppressions,
            keep_going=True,
            profile=options.cutekit_profile,
        )
        undo = contextlib.ExitStack()
        self._gpu = undo.enter_context(emulation)
        config.add_cleanup(undo.close)
        self._all, self._launches = sim.Report(), 0
        self._profiles: list[str] = []

    def pytest_report_header(self) -> str:
        return f"cutekit: a {self._gpu.name} with {self._gpu.sm_count} SMs, seed {self._options.cutekit_seed}"

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo and isinstance(call.excinfo.value, self._sim.SimulationError):
            self._gpu.note_error(call.excinfo.value)
        self._attach(report)
        if report.failed and not call.excinfo:  # pytest's own xfail looks for an exception.
            call.excinfo = pytest.ExceptionInfo.from_exc_info(_raised(self._sim.SimulationError(report.longrepr)))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        report = yield
        self._attach(report)
        return report

    def _attach(self, report: Any) -> None:
        """Moves what has been found since the last report to this one, and fails it if need be."""
        gpu, found = self._gpu, self._gpu.report
        if not (gpu.launches or found.findings):
            return
        profile = str(gpu.profile()) if self._options.cutekit_profile and gpu.launches else ""
        report.cutekit = {"findings": found.to_json(), "launches": len(gpu.launches), "profile": profile}
        gpu.report = self._sim.Report(self._suppressions)
        gpu.launches.clear()  # A launch's schedule depends on its number, and must not depend on earlier tests.
        if found.findings if self._options.cutekit_strict else found.errors:
            if report.failed:
                report.sections.append(("cutekit's findings", str(found)))
            else:
                report.outcome, report.longrepr = "failed", str(found)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if attached := getattr(report, "cutekit", None):
            found = self._sim.Report.from_json(attached["findings"])
            for finding in found.findings:
                self._all.add(finding)
            for finding in found.suppressed:
                self._all.add(finding, suppressed=True)
            self._launches += attached["launches"]
            self._profiles += [f"{report.nodeid}\n{attached['profile']}"] * bool(attached["profile"])

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._json and not hasattr(session.config, "workerinput"):
            self._json.write_text(self._all.to_json(), "utf-8")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("cutekit")
        for text in (*self._profiles, *self._all.warnings):
            terminalreporter.write_line(f"{text}\n")
        launches = f"{self._launches} launch{'es' * (self._launches != 1)}"
        terminalreporter.write_line(f"{launches} on a {self._gpu.name}: {self._all.summary()}")


def _raised(error: Exception) -> Any:
    try:
        raise error
    except Exception:
        return type(error), error, error.__traceback__
