"""The profile, against what Nsight Compute recorded on an H100 (see benchmarks/profile_counters.py)."""

import functools
import json
import xml.etree.ElementTree
from pathlib import Path

import ptx_kernels
import pytest
import torch

import cutekit
from cutekit import sim

kernels = pytest.importorskip("profiled_kernels")
RECORDED = json.loads((Path(__file__).parents[1] / "data/ncu_counters.json").read_text())
FIELDS = "wavefronts", "ideal_wavefronts", "sectors", "ideal_sectors"
SPLIT_BY_PTXAS = "gather and tree sum"


@functools.cache
def profile(name):
    function, tensors, constants, want = kernels.cases()[name]
    with sim.device(profile=True) as gpu:
        gpu.run(function, *(sim.tensor(x, 16) for x in tensors), *constants)
    assert torch.equal(tensors[-1], want)
    return gpu.launches[0].profile()


def totals(name):
    return {field: profile(name).kernels[0].total(field) for field in FIELDS}


@pytest.mark.parametrize("name", [name for name in RECORDED["kernels"] if name != SPLIT_BY_PTXAS])
def test_whole_kernels_equal_nsight_compute(name):
    assert totals(name) == RECORDED["kernels"][name]


def test_a_load_that_ptxas_splits_counts_as_the_ptx_has_it():
    """The tree's second level loads 16 bytes and uses 8. That takes 24 wavefronts, as does each of SASS's two LDS."""
    ours, theirs = totals(SPLIT_BY_PTXAS), RECORDED["kernels"][SPLIT_BY_PTXAS]
    assert [theirs[field] - ours[field] for field in FIELDS] == [24, 2 * 6 - 24, 0, 0]


def test_single_accesses_with_idle_lanes_equal_nsight_compute():
    accesses = [a for a in RECORDED["accesses"] if a["wavefronts"] or a["sectors"]]  # It missed those of cp.async.cg.
    ptx, table, _ = ptx_kernels.accesses_kernel(accesses)
    memory = torch.zeros(2048 + 64).int()
    with sim.device(profile=True, check_races=False) as gpu:
        gpu.run_ptx(ptx, table, memory[-memory.data_ptr() % 256 // 4 :], shared_bytes=ptx_kernels.SHARED_BYTES)
    lines = [line for line in gpu.profile().kernels[0].lines if line.wavefronts or line.sectors]
    measured = [line for line in lines[:-1] if "[%d0+" not in line.code]
    assert len(accesses) == 792
    assert [[getattr(line, f) for f in FIELDS] for line in measured] == [[a[f] for f in FIELDS] for a in accesses]


def worst(name, field):
    line = max(profile(name).kernels[0].lines, key=lambda x: getattr(x, field) - getattr(x, f"ideal_{field}"))
    assert line.file == kernels.__file__
    return line.code, getattr(line, field) / getattr(line, f"ideal_{field}")


def test_each_slow_transpose_shows_its_own_line():
    assert totals("padded transpose")["wavefronts"] == totals("padded transpose")["ideal_wavefronts"]
    assert worst("conflicted transpose", "wavefronts") == ("out[row, column] = tile[across, down + step]", 25)
    assert worst("uncoalesced transpose", "sectors") == ("out[column, row] = x[row, column]", 4.5)


def test_the_terminal_the_notebook_and_json_show_the_same_counts():
    found = profile("conflicted transpose")
    (row,) = (row for row in str(found).splitlines() if "7,000 (25x)" in row)
    assert row.split()[0].startswith("profiled_kernels.py:") and "280" in row.split()
    marked = [
        cell.text
        for cell in xml.etree.ElementTree.fromstring(found._repr_html_()).iter("td")
        if "bold" in cell.get("style")
    ]
    assert "7,000 (25x)" in marked and "280" not in marked
    data = json.loads(found.to_json())
    assert data["version"] == 1 and 7000 in [line["wavefronts"] for line in data["kernels"][0]["lines"]]


def test_source_text_stays_text(tmp_path):
    source = tmp_path / "k.py"
    source.write_text("x[i] = '<script>[/bold]'\n")
    ptx = ptx_kernels.kernel(".loc 1 1 0\nst.global.b32 [%out], 1;") + f'\n.file 1 "{source}"'
    with sim.device(profile=True) as gpu:
        for _ in range(2):
            ptx_kernels.run(torch.device("cpu"), ptx, torch.ones(1), torch.ones(1))
    assert "x[i] = '<script>[/bold]'" in str(gpu.profile()) and "<script>" not in gpu.profile()._repr_html_()
    assert [(kernel.launches, kernel.total("sectors")) for kernel in gpu.profile().kernels] == [(2, 2)]


def test_waits_are_by_role():
    bugs = pytest.importorskip("planted_bugs")
    with sim.device(profile=True) as gpu:
        bugs.run_ring(gpu, "")
    producer, consumer = gpu.profile().kernels[0].roles
    assert (producer.label, consumer.label) == ("warp 0 (TMA loads)", "warp 1 (TMA stores)")
    assert producer.waits[0].what == "mbarrier storage.empty" and producer.waits[0].line.code.endswith("@await-empty")
    assert consumer.waits[0].what == "mbarrier storage.full" and 0.5 < consumer.waits[0].share < 1


def test_our_own_kernels_have_lines_too():
    x = torch.ones(64, 64)
    with sim.device(profile=True) as gpu:
        cutekit.copy(x.T[:63, :61], torch.empty(63, 61))
    assert {Path(line.file).parent.name for line in gpu.profile().kernels[0].lines if line.sectors} == {"copy"}


def test_a_profile_has_to_be_asked_for():
    with sim.device() as gpu:
        ptx_kernels.run(torch.device("cpu"), ptx_kernels.kernel(""), torch.ones(1), torch.ones(1))
    with pytest.raises(ValueError, match="profile=True"):
        gpu.launches[0].profile()
