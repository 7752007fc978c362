import math
from types import SimpleNamespace

import pytest
import torch

import cutekit
from cutekit.runtime import DeviceError, Target, _target, use_target


class NoLaunches(Target):
    def load(self, kernel):
        return None

    def launch(self, *_):
        pytest.fail("bad input reached a launch")


@pytest.fixture
def hopper():
    with use_target(NoLaunches(torch.device("cpu"), "sm_90a", 132, "a stand-in")):
        yield


def ones(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.ones(shape, device=device).to(dtype)


A, B, F32, E4M3 = ones(256, 384), ones(384, 512), torch.float32, torch.float8_e4m3fn
A8, B8 = A.to(E4M3), B.to(E4M3)
BAD = {
    "K extents are 384 and 512.*b.mT": (ValueError, A, B.T, {}),
    "batch dimensions": (ValueError, ones(2, 4, 8), ones(3, 8, 4), {}),
    r"Pass \(..., M, K\)": (ValueError, ones(), B, {}),
    "a is torch.bfloat16 and b is torch.float16": (TypeError, A, B.half(), {}),
    "a is torch.int32": (TypeError, A.int(), B.int(), {}),
    "a is torch.float8_e4m3fn and b is torch.bfloat16": (TypeError, A8, B, {}),
    "a is a ndarray": (TypeError, A.float().numpy(), B, {}),
    "b is a torch.sparse_coo": (TypeError, A, B.to_sparse(), {}),
    "b is on meta": (ValueError, A, B.to("meta"), {}),
    "bias is on meta": (ValueError, A, B, {"bias": ones(512, device="meta")}),
    r"out has shape \(512, 256\)": (ValueError, A, B, {"out": ones(512, 256)}),
    "out overlaps itself": (ValueError, A, B, {"out": ones(512).expand(256, 512)}),
    "out_dtype": (TypeError, A, B, {"out": ones(256, 512), "out_dtype": F32}),
    "output cannot be torch.int8": (TypeError, A, B, {"out_dtype": torch.int8}),
    r"bias has shape \(256,\)": (ValueError, A, B, {"bias": ones(256)}),
    "c is torch.int64": (TypeError, A, B, {"c": ones(256, 512).long()}),
    "alpha is a Tensor": (TypeError, A, B, {"alpha": ones()}),
    "Unknown activation 'tanh'": (ValueError, A, B, {"activation": "tanh"}),
    "Unknown activation": (ValueError, A, B, {"activation": ["relu"]}),
    "torch's relu.*Pass its name": (TypeError, A, B, {"activation": torch.relu}),
    "torch's gelu": (TypeError, A, B, {"activation": torch.nn.functional.gelu}),
    "torch's SiLU": (TypeError, A, B, {"activation": torch.nn.SiLU()}),
    "gemm_sm90.Config": (TypeError, A, B, {"config": "fast"}),
    "config is {": (TypeError, A, B, {"config": {"tile": (128, 128)}}),
    "limit is 2147479552": (ValueError, ones(1, 8).expand(2**31, 8), ones(8, 1), {}),
    "scale_a is torch.uint8.*UE8M0": (TypeError, A8, B8, {"scale_a": ones(256, 1, dtype=torch.uint8)}),
    r"\(256, 1\) and \(1, 512\).*\(256, 3\) and \(3, 4\)": (ValueError, A8, B8, {"scale_a": ones(256, dtype=F32)}),
    r"are \(256, 3\) and \(4, 3\)": (
        ValueError,
        A8,
        B8,
        {"scale_a": ones(256, 3, dtype=F32), "scale_b": ones(4, 3, dtype=F32)},
    ),
    r"are a scalar and \(512, 1\)": (ValueError, A8, B8, {"scale_b": ones(512, 1, dtype=F32)}),
    "Block scales are for FP8": (
        TypeError,
        A,
        B,
        {"scale_a": ones(256, 3, dtype=F32), "scale_b": ones(3, 4, dtype=F32)},
    ),
    "gradients when it is given out": (ValueError, A.clone().requires_grad_(), B, {"out": ones(256, 512)}),
    "no gradient for a DSL function": (ValueError, A.clone().requires_grad_(), B, {"activation": math.sqrt}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_before_any_launch(hopper, message):
    kind, a, b, keywords = BAD[message]
    with pytest.raises(kind, match=message):
        cutekit.gemm(a, b, **keywords)


@pytest.mark.parametrize("name", ["a", "b", "c", "bias"])
def test_out_may_not_overlap_an_input(hopper, name):
    memory = ones(512, 256)
    given = {"a": ones(256, 256), "b": ones(256, 256), name: memory[255] if name == "bias" else memory[8:264]}
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        cutekit.gemm(**given, out=memory[:256])


def test_cpu_tensors_are_told_of_the_simulator():
    with pytest.raises(DeviceError, match=r"on cpu.*cutekit\.sim"):
        cutekit.gemm(A, B)


def test_an_unsupported_gpu_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="A100", major=8, minor=0))
    with pytest.raises(DeviceError, match="A100 is sm80"):
        _target.target_for(torch.device("cuda", 99))


@pytest.mark.parametrize(("cuda", "message"), [(None, "built without CUDA"), ("13.0", "no NVIDIA driver")])
def test_the_reason_for_having_no_gpu_is_given(monkeypatch, cuda, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(DeviceError, match=message):
        cutekit.gemm(A, B)
