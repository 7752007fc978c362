"""`cutekit check` survives whatever a kernel does, and its cases reach every kind of kernel."""

import functools
import importlib
import json
import os
import pkgutil
from pathlib import Path

import faulty_checks
import pytest
import torch
from typer.testing import CliRunner

import cutekit
from cutekit import sim
from cutekit._architectures import ARCHITECTURES
from cutekit._bench import checks
from cutekit._bench._isolation import ALONE, run_isolated
from cutekit.cli import app

ARCHS = ["sm_90a", "sm_100a"]


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, ["check", *arguments])


@pytest.fixture
def faulty(check, monkeypatch):
    monkeypatch.setattr("cutekit._commands.check._job", faulty_checks.job)
    return check


def report():
    return json.loads(Path("cutekit-check.json").read_text("utf-8"))


def test_a_check_that_raises_crashes_or_hangs_costs_only_its_own_result(faulty):
    result = faulty("--timeout", "5", "--jobs", "8")
    rows = report()["checks"]
    assert result.exit_code == 1 and "1 of 5 passed" in result.output
    assert [row["status"] for row in rows.values()] == ["ok", "failed", "crashed", "crashed", "hung", "skipped"]
    for text in ("1.50 of cuBLAS", "while compiling: RuntimeError: an illegal", "while timing: Killed", "status 3"):
        assert text in result.output
    assert "while running: no result in 5 s" in result.output
    assert "Traceback" in rows["raises"]["log"] and rows["crashes"]["log"] == "last words\n"
    with pytest.raises(ProcessLookupError):
        os.kill(rows["hangs"]["pid"], 0)


def test_timing_waits_until_every_other_check_rests(tmp_path):
    log = tmp_path / "log"
    jobs = {name: functools.partial(faulty_checks.takes_turns, log, name) for name in "abc"}
    assert list(run_isolated(jobs, 2, 60)) == [(name, {}) for name in "abc"]
    lines = log.read_text().splitlines()
    assert sorted(lines[:2]) == ["a together", "b together"]
    assert lines[2:] == ["a alone", "a done", "b alone", "b done", "c together", "c alone", "c done"]


def test_bad_arguments_overwrite_nothing(faulty):
    assert "no check 'fast'" in faulty("fast").output and "'sm_80'" in faulty("--simulate", "sm_80").output
    assert "cannot be written" in faulty("fine", "--out", "missing/report.json").output
    assert not os.listdir()
    Path("cutekit-check.json").write_text("mine")
    assert "--overwrite" in faulty("fine").output and Path("cutekit-check.json").read_text() == "mine"
    assert faulty("fine", "absent", "--overwrite").exit_code == 0 and list(report()["checks"]) == ["fine", "absent"]


def test_an_interrupted_run_reports_what_it_checked(faulty, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("cutekit._commands.check._line", interrupt)
    assert faulty("fine", "hangs", "--jobs", "1").exit_code != 0
    assert [row["status"] for row in report()["checks"].values()] == ["ok", "not run"]


@pytest.mark.parametrize(
    ("spoil", "status"), [(lambda x: x, "ok"), (lambda x: x * 1.001, "wrong"), (lambda x: x * torch.nan, "wrong")]
)
def test_a_wrong_result_is_reported(monkeypatch, spoil, status):
    monkeypatch.setattr(checks, "_checks", faulty_checks.spoiled(checks._checks, spoil))
    assert list(checks.run("float16-tiny", "sm_100a"))[-1]["status"] == status


@pytest.mark.parametrize("has_peer", [True, False])
def test_timing_leaves_out_a_peer_that_cannot_run(monkeypatch, has_peer):
    def missing(*_):
        raise RuntimeError("No available kernel")

    monkeypatch.setattr("cutekit._bench._measure._ROTATED_BYTES", 1)
    monkeypatch.setattr(checks, "_REPLAY_SECONDS", 1e-6)
    case = checks._checks(small=True)["float16-tiny"]()
    case.contenders["torch.bmm"] = torch.bmm if has_peer else missing
    with sim.emulate("sm_100a"):
        *steps, row = checks._race(case, case.make_inputs())
    assert steps[-2:] == [ALONE, {"stage": "timing"}] and row["peer"] == ("torch.bmm" if has_peer else None)
    assert ({"detail": "torch.bmm did not run: No available kernel"} in steps) != has_peer


def launched(arch, small):
    """The kernels of all the checks that `arch` has. Nothing is compiled."""
    found = set()
    with sim.emulate(arch, sm_count=4 if small else ARCHITECTURES[arch].sm_count) as gpu:
        gpu.load, gpu.launch = found.add, lambda *_: None
        for name, make in checks._checks(small).items():
            if checks._ONLY.get(name, gpu.family) == gpu.family:
                case = make()
                case.contenders["cutekit"](*case.make_inputs())
    return found


@pytest.mark.parametrize("small", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_checks_launch_every_class_of_kernel(small):
    kernels = set().union(*(launched(arch, small) for arch in ARCHS))
    names = [x.name for x in pkgutil.walk_packages(cutekit.__path__, "cutekit.")]
    modules = [importlib.import_module(x) for x in names if x.startswith(("cutekit._kernels", "cutekit.gemm_"))]
    kinds = {x for module in modules for x in vars(module).values() if isinstance(x, type) and hasattr(x, "arguments")}
    assert len(kinds) > 15 and not [x for x in kinds if not any(isinstance(kernel, x) for kernel in kernels)]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("arch", ARCHS)
def test_every_check_passes_in_the_simulator(check, arch):
    result = check("--simulate", arch, "--timeout", "900")
    assert result.exit_code == 0, result.output


def test_the_command_in_the_simulator(check):
    result = check("float16-tiny", "attention-backward", "--simulate", "sm_103a")
    rows = report()["checks"]
    assert result.exit_code == 0 and "1 of 1 passed" in result.output
    assert report()["gpu"]["arch"] == "sm_103a" and report()["versions"]["torch"]
    assert 0 < float(rows["float16-tiny"]["error"]) < rows["float16-tiny"]["limit"]
    assert "ElementGemm" in rows["float16-tiny"]["kernels"][0] and "microseconds" not in rows["float16-tiny"]
    assert rows["attention-backward"]["status"] == "skipped"


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="This machine has a GPU.")
def test_without_a_gpu_it_says_why(check):
    result = check()
    assert result.exit_code == 1 and "--simulate" in result.output and "DeviceError" in result.output
    assert not os.listdir()


@pytest.mark.sm90
@pytest.mark.sm100
def test_the_command_on_a_gpu(check):
    result = check("gemm-decode", "copy")
    assert result.exit_code == 0, result.output
    assert all(row["ratio"] > 0 for row in report()["checks"].values())
