"""e4m3 products with bfloat16 output, against `torch._scaled_mm` with promoted accumulation, and DeepGEMM."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import cutekit
from cutekit._bench._measure import OURS, Case, relative_error

SHAPES = [
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (8192, 14336, 4096),
    (8192, 4096, 14336),
    (2048, 2048, 2048),
    (16, 14336, 4096),
    (128, 4096, 14336),
]
DEEPSEEK_SHAPES = [
    (4096, 4096, 7168),
    (4096, 7168, 2048),
    (4096, 24576, 1536),
    (8192, 8192, 8192),
    (64, 7168, 16384),
    (128, 2112, 7168),
]
_BLOCK = 128


def operands(recipe: str, m: int, n: int, k: int) -> tuple[Tensor, ...]:
    """Random normal operands and their scales, in the strides that cuBLAS requires."""
    a, w = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))

    def scales(*shape: int) -> Tensor:
        return torch.rand(shape, device="cuda") + 0.5

    if recipe == "block":
        return a, w.T, scales(k // _BLOCK, m).T, scales(-(-n // _BLOCK), k // _BLOCK).T
    if recipe == "1x128":
        return a, w.T, scales(k // _BLOCK, m).T, scales(k // _BLOCK, n)
    return (a, w.T, scales(m, 1), scales(1, n)) if recipe == "row" else (a, w.T, scales(), scales())


def dequantized(x: Tensor, scale: Tensor) -> Tensor:
    """A matrix times its scales, in float64."""
    for dim, count in enumerate(scale.shape):
        if count not in (1, x.shape[dim]):
            scale = scale.repeat_interleave(_BLOCK, dim).narrow(dim, 0, x.shape[dim])
    return x.double() * scale


@functools.cache
def deep_gemm() -> Any:
    """The DeepGEMM module, with PDL switched on."""
    module = importlib.import_module("deep_gemm")
    module.set_pdl(True)
    return module


def _deep_gemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    out = a.new_empty(a.shape[0], b.shape[1], dtype=torch.bfloat16)
    deep_gemm().fp8_gemm_nt((a, scale_a), (b.T, scale_b.T), out, compiled_dims="nk")
    return out


def _cublas(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16)


def case(recipe: str, m: int, n: int, k: int, group: str | None = None, with_deep_gemm: bool = False) -> Case:
    """One product, with scales per "tensor", "row" or "block", or "1x128" on both operands."""
    return Case(
        group or f"fp8-{recipe}",
        f"{m}×{n}×{k}",
        flops=2 * m * n * k,
        bytes=m * k + n * k + 2 * m * n,
        make_inputs=lambda: operands(recipe, m, n, k),
        contenders={
            OURS: lambda a, b, sa, sb, **options: cutekit.gemm(a, b, scale_a=sa, scale_b=sb, **options),
            **({"DeepGEMM": _deep_gemm} if with_deep_gemm else {"cuBLAS": _cublas}),
        },
        error=lambda result, a, b, sa, sb: relative_error(result, dequantized(a, sa) @ dequantized(b, sb)),
        tolerance=3e-3,
    )


def cases(all_peers: bool) -> Iterator[Case]:
    """Every shape under every recipe. With `all_peers`, DeepSeek's shapes race DeepGEMM in place of cuBLAS."""
    yield from (case(recipe, *shape) for recipe in ("tensor", "row", "block") for shape in SHAPES)
    yield from (case("1x128", *shape) for shape in SHAPES[:5])
    yield from (case("block", *shape, "fp8-deepseek", all_peers) for shape in DEEPSEEK_SHAPES)
