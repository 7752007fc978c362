"""`cutekit sim` and `pytest --cutekit-sim`, on a program with a race."""

import json
import os
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from cutekit import sim
from cutekit.cli import app

pytest.importorskip("cutlass")

PROGRAM = """\
import sys

import cutlass
import torch
from cutlass import cute


@cute.kernel
def reverse_kernel(x, synchronised: cutlass.Constexpr):
    index = cute.arch.thread_idx()[0]
    staged = cute.make_tensor(cute.arch.alloc_smem(cutlass.Float32, 64), cute.make_layout(64))
    staged[index] = x[index]
    if cutlass.const_expr(synchronised):
        cute.arch.sync_threads()
    x[index] = staged[63 - index]


@cute.jit
def reverse(x, synchronised: cutlass.Constexpr):
    reverse_kernel(x, synchronised).launch(grid=(1, 1, 1), block=(64, 1, 1))


if __name__ == "__main__":
    x = torch.arange(64.0, device="cuda")
    reverse(x, "--racy" not in sys.argv)
    print(sys.argv[1:], torch.cuda.get_device_capability(), x[0].item())
"""
TESTS = """\
import pytest
import torch
from program import reverse

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("synchronised", [False, True, pytest.param(0, marks=pytest.mark.xfail(strict=True))])
def test_reverse(synchronised):
    assert torch.cuda.get_device_capability() == (10, 0)
    reverse(torch.arange(64.0, device="cuda"), synchronised)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def command(*args):
    argv, available = sys.argv, torch.cuda.is_available()
    result = CliRunner().invoke(app, ["sim", *args], env={"COLUMNS": "300"}, catch_exceptions=False)
    assert sys.argv is argv and torch.cuda.is_available() == available
    return result


def test_a_right_program_gets_its_arguments_and_a_profile(folder):
    result = command("--arch", "sm_100a", "--profile", "--profile-json", "p.json", "program.py", "--arch", "x", "-m")
    assert (result.exit_code, result.stdout) == (0, "['--arch', 'x', '-m'] (10, 0) 63.0\n")
    assert "program.py:12" in result.stderr
    assert result.stderr.endswith("1 launch on a simulated sm_100a: 0 errors, 0 warnings\n")
    assert json.loads((folder / "p.json").read_text())["version"] == 1


def test_a_race_fails_and_cites_both_lines(folder):
    result = command("--seeds", "3", "--json", "found.json", "program.py", "--racy")
    assert result.exit_code == 1 and "['--racy'] (9, 0)" in result.stdout
    assert "program.py:12" in result.stderr and "program.py:15" in result.stderr
    (race,) = sim.Report.from_json((folder / "found.json").read_text()).errors
    assert (race.kind, {site.line for site in race.sites}) == ("race", {12, 15}) and race.count >= 3


def test_lines_are_the_users_own_when_a_library_has_patched_the_dsl(folder, monkeypatch):
    from cutlass.cute.tensor import _Tensor

    load = _Tensor.__getitem__
    monkeypatch.setattr(_Tensor, "__getitem__", lambda self, *args, **keywords: load(self, *args, **keywords))
    command("--json", "found.json", "program.py", "--racy")
    (race,) = sim.Report.from_json((folder / "found.json").read_text()).errors
    assert {site.line for site in race.sites} == {12, 15}


def test_fail_fast_stops_the_program_at_its_launch():
    result = command("--fail-fast", "-m", "program", "--racy")
    assert (result.exit_code, result.stdout) == (1, "")
    assert 'program.py", line 25' in result.stderr and result.stderr.endswith("1 error, 0 warnings\n")


def test_suppressions_from_a_file(folder):
    (folder / "known.json").write_text('{"version": 1, "suppress": ["*:program.py:15"]}')
    result = command("--suppressions", "known.json", "program.py", "--racy")
    assert result.exit_code == 0 and "suppressed" in result.stderr


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [
        ("raise SystemExit(3)", 3, "0 launches"),
        ("raise SystemExit('no good')", 1, "no good"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("def", 1, "SyntaxError"),
        ("from cuda.bindings import driver; driver.cuMemAddressFree(0, 0)", 1, "[unsupported]: The program calls"),
    ],
)
def test_the_programs_own_failures(folder, text, status, said):
    (folder / "fails.py").write_text(text)
    result = command("fails.py")
    assert result.exit_code == status and said in result.stderr and "typer" not in result.stderr


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["missing.py"], "no file missing.py"),
        (["--arch", "sm_80", "program.py"], "sm_90a, sm_100a"),
        (["--seeds", "0", "program.py"], "at least 1"),
        (["--suppress", "rase", "program.py"], "names no kind"),
        (["--suppressions", "program.py", "program.py"], "not JSON"),
        (["--json", "program.py", "program.py"], "would overwrite"),
        (["--json", "nowhere/found.json", "program.py"], "no folder"),
    ],
)
def test_bad_options_run_nothing(folder, args, said):
    result = command(*args)
    assert (result.exit_code, result.stdout) == (2, "") and said in result.stderr
    assert (folder / "program.py").read_text() == PROGRAM


def python(*args):
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, env=environment)


def test_pytest_fails_the_test_whose_kernel_races(folder):
    (folder / "test_program.py").write_text(TESTS)
    (folder / "conftest.py").write_text("import torch\nassert torch.ones(1).cuda().is_cuda")
    result = python("-m", "pytest", "-p", "cutekit._pytest_plugin", "--cutekit-sim=sm_100a", "--cutekit-json=f.json")
    assert result.returncode == 1 and "1 failed, 1 passed, 1 xfailed" in result.stdout, result.stdout
    assert "FAILED test_program.py::test_reverse[False]" in result.stdout and "program.py:15" in result.stdout
    assert "3 launches on a simulated sm_100a" in result.stdout
    assert [finding.kind for finding in sim.Report.from_json((folder / "f.json").read_text()).errors] == ["race"]


def test_the_plugin_loads_nothing_when_it_is_off(folder):
    (folder / "test_off.py").write_text(
        "import sys\ndef test_off(): assert not {'torch', 'cutlass', 'numpy', 'cutekit.sim'} & set(sys.modules)"
    )
    assert python("-m", "pytest", "-p", "cutekit._pytest_plugin").returncode == 0


def test_the_package_runs_as_a_module():
    assert "--suppress" in python("-m", "cutekit", "sim", "--help").stdout
