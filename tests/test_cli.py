import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from cutekit.cli import app


def test_the_light_modules_load_neither_torch_nor_the_dsl():
    code = (
        "import sys, cutekit, cutekit.cli, cutekit.layouts, cutekit.tma; print({'torch', 'cutlass'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_the_demo_without_a_gpu_simulates_both_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0
    for text in ("tma_gbasis", "not timed", "sm_90a: compiled", "sm_100a: compiled"):
        assert text in result.output


def test_bench_says_why_it_cannot_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(app, ["bench"])
    assert result.exit_code == 1 and "need a GPU" in result.output
    result = CliRunner().invoke(app, ["bench", "huge"])
    assert result.exit_code == 2 and "'huge'" in result.output


@pytest.mark.parametrize("stop", [KeyboardInterrupt, ArithmeticError])
def test_a_bench_that_stops_early_reports_what_it_measured(monkeypatch, stop):
    def measure(case, rounds):
        if case.name.startswith("768"):
            raise stop
        figures = {"tflops": 1, "tb_per_s": 1, "error": 0, "ratio": 1.5, "peer": "cuBLAS"}
        return {"group": case.group, "case": case.name, "microseconds": {"cutekit": 2, "cuBLAS": 3}, **figures}

    monkeypatch.setattr("cutekit._bench._measure.measure", measure)
    monkeypatch.setattr("cutekit.runtime._target.current_gpu", lambda: SimpleNamespace(name="a card"))
    result = CliRunner().invoke(app, ["bench", "deep", "--json"])
    report = json.loads(result.stdout)
    assert result.exit_code != 0 and len(report["cases"]) == 1
    assert report["not_measured"] == ["deep 768×768×32768 a @ w.T"]
    assert "Stopped at deep 768" in CliRunner().invoke(app, ["bench", "deep"]).stdout


@pytest.mark.sm90
@pytest.mark.sm100
def test_the_demo_and_bench_on_a_gpu():
    assert "cuBLAS" in CliRunner().invoke(app, ["demo"]).output
    assert "geometric mean" in CliRunner().invoke(app, ["bench", "deep", "--rounds", "1"]).output
    report = json.loads(CliRunner().invoke(app, ["bench", "deep", "--rounds", "1", "--json"]).stdout)
    assert report["gpu"] == torch.cuda.get_device_name()
    assert [set(row["microseconds"]) for row in report["cases"]] == [{"cutekit", "cuBLAS"}] * 2
