from types import SimpleNamespace

import pytest
import torch

from cutekit.runtime import DeviceError, _target


@pytest.mark.parametrize("torch_sees_it", [False, True])
def test_a_driver_that_is_too_old_is_named(monkeypatch, torch_sees_it):
    monkeypatch.setattr(_target, "_driver_cuda_version", lambda: 12040)
    monkeypatch.setattr(torch.version, "cuda", "12.4" if torch_sees_it else "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: torch_sees_it)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9, minor=0))
    with pytest.raises(DeviceError, match="supports CUDA 12.4.*580"):
        _target.target_for(torch.device("cuda", 98))
