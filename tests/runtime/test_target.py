from types import SimpleNamespace

import pytest
import torch
from products import check, operands

from cutekit import sim
from cutekit.runtime import DeviceError, _target


@pytest.mark.parametrize("torch_sees_it", [False, True])
def test_a_driver_that_is_too_old_is_named(monkeypatch, torch_sees_it):
    monkeypatch.setattr(_target, "_driver_cuda_version", lambda: 12040)
    monkeypatch.setattr(torch.version, "cuda", "12.4" if torch_sees_it else "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: torch_sees_it)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9, minor=0))
    with pytest.raises(DeviceError, match="supports CUDA 12.4.*580"):
        _target.target_for(torch.device("cuda", 98))


def pretend(monkeypatch, major, minor, build="13.0"):
    monkeypatch.setattr(torch.version, "cuda", build)
    card = SimpleNamespace(major=major, minor=minor, multi_processor_count=148, name="A card")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    return _target._gpu.__wrapped__(torch.device("cuda", 98))


def test_a_b300_runs_the_kernels_of_a_b200(monkeypatch):
    target = pretend(monkeypatch, 10, 3)
    assert (target.arch, target.family) == ("sm_103a", "sm100")
    with pytest.raises(DeviceError, match=r"is sm120.*sm103 \(B300\)"):
        pretend(monkeypatch, 12, 0)


@pytest.mark.parametrize(("build", "cause"), [("12.8", "built for CUDA 12.8.*cuda-bindings"), (None, "without CUDA")])
def test_a_build_of_torch_for_another_cuda_is_named(monkeypatch, build, cause):
    with pytest.raises(DeviceError, match=cause):
        pretend(monkeypatch, 9, 0, build)


def test_a_simulated_b300_multiplies():
    with sim.device("sm_103a") as gpu:
        check(*operands(136, 72, 200, "cpu"))
    assert "gemm_sm100" in gpu.launches[0].name
