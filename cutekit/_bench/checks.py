"""The cases of `cutekit check`: one or more for each kind of kernel, at a size for a GPU or one for the simulator."""

import contextlib
import dataclasses
import platform
from collections.abc import Callable, Iterator
from importlib.metadata import distributions
from typing import Any, TypeVar

import torch
from torch import Tensor

import cutekit
from cutekit import sim
from cutekit._bench import (
    attention,
    attention_features,
    batched,
    block_scaled,
    conv,
    copies,
    fp8,
    gated,
    gemm,
    grouped,
    quantize,
)
from cutekit._bench._isolation import ALONE, Fields
from cutekit._bench._measure import OURS, Case, relative_error, time_case
from cutekit._bench.attention import Problem
from cutekit.runtime._target import _driver_cuda_version, current_gpu

_PACKAGES = ("cutekit-dsl", "torch", "nvidia-cutlass-dsl", "apache-tvm-ffi", "cuda-bindings")
_ROUNDS, _REPLAY_SECONDS = 9, 2e-3
_Size = TypeVar("_Size")
# The checks that one family of GPUs alone has a kernel for.
_ONLY = {"attention-backward": "sm90"} | dict.fromkeys(("mxfp8", "mxfp4", "nvfp4", "grouped-mxfp8"), "sm100")


def _checks(small: bool) -> dict[str, Callable[[], Case]]:
    def size(on_gpu: _Size, simulated: _Size) -> _Size:
        return simulated if small else on_gpu

    cube, experts = size((4096, 4096, 4096), (256, 256, 256)), size((8, 8192, 2048, 2048), (3, 200, 128, 256))
    causal = size(Problem(2, 4096, 16, 4, 128, True), Problem(2, 200, 2, 1, 128, True))
    decode = size(Problem(8, 8192, 32, 8, 128, False, 1), Problem(2, 512, 4, 1, 128, False, 1))
    narrow_heads, side = causal._replace(size=64), size(8192, 256)
    return {
        "gemm": lambda: gemm.case("gemm", *cube),
        "gemm-decode": lambda: gemm.case("gemm", *size((16, 2048, 4096), (16, 128, 1024))),
        "gemm-deep": lambda: gemm.case("gemm", *size((256, 256, 65536), (64, 64, 2048))),
        "gemm-unaligned": lambda: gemm.case("gemm", *size((2047, 2049, 2051), (135, 137, 139)), "a.T @ b"),
        "gemm-epilogue": lambda: _epilogue_case(*size((4096, 4096, 1024), (136, 264, 128))),
        "fp8-row": lambda: fp8.case("row", *cube),
        "fp8-block": lambda: fp8.case("block", *cube),
        "fp8-gradient": lambda: fp8.case("1x128", *size((4096, 4096, 4096), (512, 512, 256))),
        "mxfp8": lambda: block_scaled.case("mxfp8", *cube),
        "mxfp4": lambda: block_scaled.case("mxfp4", *cube),
        "nvfp4": lambda: block_scaled.case("nvfp4", *cube),
        "float32": lambda: batched.case("float32", 1, *size((2048, 2048, 2048), (64, 64, 1024)), torch.float32),
        "float32-batched": lambda: batched.case("batched", size(32768, 8), 16, 16, 16, torch.float32),
        "float16-batched": lambda: batched.case("batched", size(16384, 8), 24, 40, 56, torch.float16),
        "float16-tiny": lambda: batched.case("batched", size(32768, 40), 3, 3, 3, torch.float16),
        "float64": lambda: batched.case("float64", 1, *size((512, 512, 512), (40, 40, 200)), torch.float64),
        "swiglu": lambda: gated.case(*size((4096, 3072, 1024), (136, 128, 128)), compiles_gate=False),
        "grouped": lambda: grouped.case(*experts),
        "grouped-fp8": lambda: grouped.case(*experts, is_fp8=True),
        "grouped-mxfp8": lambda: block_scaled.grouped_case("mxfp8", *experts),
        "grouped-gather": lambda: _gather_case(*experts),
        "grouped-gradient": lambda: grouped.gradient_case(*experts),
        "attention": lambda: attention.case("attention", causal, False),
        "attention-decode": lambda: attention.case("attention", decode, False),
        "attention-fp8": lambda: attention.case("attention-fp8-varlen", causal, False),
        "attention-fp8-cache": lambda: _fp8_cache_case(decode),
        "attention-window": lambda: attention_features.variant_case(narrow_heads, {"window": 127, "sinks": 1}, False),
        "attention-paged": lambda: attention_features.paged_case(decode, 16, False),
        "attention-backward": lambda: attention_features.training_case(causal, False),
        "conv": lambda: conv.case(*size((32, 256, 256, (28, 28), 1), (1, 64, 64, (12, 12), 1))),
        "quantize-fp8": lambda: quantize.case("quantize", side, side, torch.bfloat16, "1x128", False),
        "quantize-gate": lambda: quantize.gate_case(side),
        "quantize-mxfp8": lambda: quantize.block_case("mxfp8", torch.bfloat16, True, False, side=side),
        "quantize-nvfp4": lambda: quantize.block_case("nvfp4", torch.bfloat16, True, False, side=side),
        "copy": lambda: copies.case(f"{side}² transposed", side, side, None, side),
        "copy-unaligned": lambda: copies.case(f"{side}×{side - 1} into padded rows", side, side - 1, side - 1, side),
    }


def _epilogue_case(m: int, n: int, k: int) -> Case:
    """A product with a residual, a bias and an activation."""

    def stock(a: Tensor, b: Tensor, c: Tensor, bias: Tensor) -> Tensor:
        return torch.nn.functional.gelu(torch.addmm(bias, a, b, alpha=k**-0.5) + c)

    return dataclasses.replace(
        gemm.case("gemm", m, n, k),
        make_inputs=lambda: (*gemm.operands(m, n, k), gemm.operands(m, 1, n)[0], gemm.operands(1, 1, n)[0][0]),
        contenders={
            OURS: lambda a, b, c, bias: cutekit.gemm(a, b, alpha=k**-0.5, c=c, bias=bias, activation="gelu"),
            "cuBLAS and an eager epilogue": stock,
        },
        error=lambda result, *inputs: relative_error(result, stock(*(x.double() for x in inputs))),
    )


def _gather_case(experts: int, rows: int, n: int, k: int) -> Case:
    """A grouped product whose rows come in a random order."""
    plain = grouped.case(experts, rows, n, k)
    return dataclasses.replace(
        plain,
        make_inputs=lambda: (torch.randperm(rows, device="cuda"), *plain.make_inputs()),
        contenders={
            OURS: lambda order, *inputs: plain.contenders[OURS](*inputs, gather=order),
            "torch": lambda order, a, *rest: plain.contenders["torch"](a[order], *rest),
        },
        error=lambda result, order, a, *rest: plain.error(result, a[order], *rest),
    )


def _fp8_cache_case(shape: Problem) -> Case:
    """bfloat16 queries on FP8 keys and values. The peer reads a bfloat16 cache."""
    plain = attention.case("attention", shape, False)

    def make_inputs() -> tuple[Tensor, ...]:
        q, *cache = plain.make_inputs()
        return q, *cache, *(x.to(torch.float8_e4m3fn) for x in cache)

    return dataclasses.replace(
        plain,
        bytes=plain.bytes / 2,
        make_inputs=make_inputs,
        contenders=plain.contenders | {OURS: lambda q, _k, _v, *cache: cutekit.attention(q, *cache)},
        error=lambda result, q, _k, _v, *cache: plain.error(result, q, *cache),
    )


def _gpu(simulated: str | None) -> contextlib.AbstractContextManager[Any]:
    return sim.emulate(simulated) if simulated else contextlib.nullcontext()


def describe(simulated: str | None) -> Iterator[Fields]:
    """The versions and the card, and for each check whether the card has its kernel."""
    installed = {name: next((x.version for x in distributions(name=name)), None) for name in _PACKAGES}
    versions = {"python": platform.python_version(), **installed}
    driver = _driver_cuda_version()
    yield {"versions": versions | {"torch's CUDA": torch.version.cuda, "the driver's CUDA": driver or None}}
    with _gpu(simulated):
        gpu = current_gpu()
        one, two = (dict(enumerate(counts, 1)) for counts in gpu.occupancy.counts)
        card = {"name": gpu.name, "arch": gpu.arch, "sm_count": gpu.sm_count}
        yield {"gpu": card | {"clusters_by_size": one, "clusters_by_size_at_two_ctas_an_sm": two}}
        yield {"checks": {name: _ONLY.get(name, gpu.family) == gpu.family for name in _checks(small=True)}}


def run(name: str, simulated: str | None) -> Iterator[Fields | str]:
    """One check. "stage" says what it was doing, should it go no further."""
    with _gpu(simulated):
        yield {"stage": "making inputs"}
        torch.manual_seed(0)
        case = _checks(small=bool(simulated))[name]()
        inputs = case.make_inputs()
        yield {"case": case.name, "stage": "compiling and launching"}
        result = case.contenders[OURS](*inputs)
        yield {"kernels": list(map(repr, current_gpu()._functions)), "stage": "running"}
        torch.cuda.synchronize()
        yield {"stage": "comparing"}
        error = case.error(result, *inputs)
        yield {"error": f"{error:.1e}", "limit": case.tolerance}
    if not error <= case.tolerance:
        yield {"status": "wrong", "detail": f"the limit is {case.tolerance}"}
        return
    if not simulated:
        yield from _race(case, inputs)
    yield {"status": "ok", "stage": "done"}


def _race(case: Case, inputs: tuple[Any, ...]) -> Iterator[Fields | str]:
    """A peer that this card or this torch cannot run is left out."""
    if tunes_itself := case.group == "conv":  # cuDNN times its algorithms in the first call.
        yield ALONE
    yield {"stage": "starting the peer"}
    contenders = {OURS: case.contenders[OURS]}
    for peer in case.contenders.keys() - {OURS, *case.for_information}:
        try:
            case.contenders[peer](*inputs)
            contenders[peer] = case.contenders[peer]
        except (RuntimeError, ValueError, AttributeError) as error:
            yield {"detail": f"{peer} did not run: {error}"}
    torch.cuda.synchronize()
    if not tunes_itself:
        yield ALONE
    yield {"stage": "timing"}
    row = time_case(dataclasses.replace(case, contenders=contenders), inputs, _ROUNDS, _REPLAY_SECONDS)
    yield {key: value for key, value in row.items() if key != "group"}
