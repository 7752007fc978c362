"""Grids and cost models follow how many clusters the card holds."""

import pytest
import torch
from cuda.bindings import driver

import cutekit
from cutekit import gemm_sm90, sim
from cutekit.runtime import Target, _occupancy, _target, use_target

META = torch.device("meta")


def card(arch, sm_count, counts=None):
    target = Target(META, arch, sm_count, "a card")
    if counts:
        target.occupancy = target.occupancy._replace(counts=(counts, counts))
    return target


def explain(target, m, n, k, **keywords):
    a, w = (torch.empty(rows, k, dtype=torch.bfloat16, device=META) for rows in (m, n))
    with use_target(target):
        return cutekit.explain_gemm(a, w.T, **keywords)


def test_a_simulated_b200_holds_what_its_owners_report():
    with sim.device("sm_100a", sm_count=148) as gpu:
        assert gpu.occupancy.clusters([1, 2, 4, 6, 8]).tolist() == [148, 74, 33, 22, 15]


def test_splits_in_clusters_never_take_a_second_wave_on_a_b200():
    b200, roomy = card("sm_100a", 148), card("sm_100a", 148, (148, 74, 48, 36, 28, 24, 20, 18))
    assert any(x.startswith("128 CTAs") for x in explain(roomy, 16, 2048, 4096).reasons)
    assert explain(roomy, 16, 2048, 4096).config.reduce_in == "cluster"
    for n in range(128, 8193, 128):
        config = explain(b200, 16, n, 4096).config
        if config.reduce_in == "cluster":
            assert -(-n // config.tile[not config.swap]) <= b200.occupancy.clusters(config.splits), n


@pytest.mark.parametrize("fours", [28, 32])
def test_a_persistent_grid_is_as_many_clusters_as_fit(fours):
    h100 = card("sm_90a", 132, (132, 66, 39, fours, 24, 20, 17, 15))
    choice = explain(h100, 8192, 8192, 512, config=gemm_sm90.Config((128, 256), cluster=(2, 2)))
    assert any(reason.startswith(f"{4 * fours} CTAs") for reason in choice.reasons)


def test_the_driver_is_asked_once_and_a_refusal_is_reported(monkeypatch):
    asked, modes, ok = [], [], driver.CUresult.CUDA_SUCCESS

    def count(_, config):
        asked.append(size := config.attrs[0].value.clusterDim.x)
        return ok, 228 * 1024 // (config.sharedMemBytes + 1024) * 7 * (18 // size)

    for name in ("cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"):
        monkeypatch.setattr(driver, name, lambda *_: (ok, 1))
    monkeypatch.setattr(driver, "cuThreadExchangeStreamCaptureMode", lambda mode: (ok, modes.append(mode) or "before"))
    monkeypatch.setattr(driver, "cuOccupancyMaxActiveClusters", count)
    monkeypatch.setattr("cuda.bindings.runtime.cudaSetDevice", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    gpu = _target._Gpu(META, "sm_90a", 126, "a card")
    assert (gpu.occupancy.clusters(4), gpu.occupancy.clusters(8, ctas_per_sm=2), len(asked)) == (28, 28, 16)

    monkeypatch.setattr(driver, "cuModuleLoadData", lambda _: (driver.CUresult.CUDA_ERROR_JIT_COMPILER_NOT_FOUND, None))
    with pytest.warns(UserWarning, match="JIT_COMPILER_NOT_FOUND.*typical card"):
        assert _target._Gpu(META, "sm_90a", 132, "a card").occupancy.clusters(8) == 15
    assert modes[1::2] == ["before"] * 2


@pytest.mark.sm90
@pytest.mark.sm100
def test_the_driver_answers_during_a_graph_capture():
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    sm_count = torch.cuda.get_device_properties(x.device).multi_processor_count
    with torch.cuda.graph(graph):
        occupancy = _occupancy.ask_driver(sm_count)
        x += 1
    graph.replay()
    assert x.tolist() == [1] * 4
    assert occupancy.clusters(1) == sm_count and occupancy.clusters(1, ctas_per_sm=2) == 2 * sm_count
    assert 0.6 * sm_count <= 8 * occupancy.clusters(8) <= sm_count
