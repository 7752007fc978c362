"""Products in MXFP8, MXFP4 and NVFP4, which only Blackwell has. `cutekit check` runs these."""

import torch
from torch import Tensor

import cutekit
from cutekit._bench import grouped
from cutekit._bench._measure import OURS, Case, relative_error
from cutekit._bench.quantize import dequantized_blocks


def _operand(recipe: str, *shape: int) -> tuple[Tensor, Tensor, Tensor]:
    """Random values, and their scales in the plain and in the blocked layout."""
    q, scale = cutekit.quantize(torch.randn(shape, dtype=torch.bfloat16, device="cuda"), recipe)[:2]
    return q, scale, cutekit.to_blocked(scale)


def case(recipe: str, m: int, n: int, k: int) -> Case:
    """Against `torch._scaled_mm`. Both sides are given blocked scales."""

    def error(result: Tensor, *inputs: Tensor) -> float:
        a, w = (dequantized_blocks(*inputs[i : i + 2]).double() for i in (0, 3))
        return relative_error(result, a @ w.T)

    return Case(
        recipe,
        f"{m}×{n}×{k}",
        flops=2 * m * n * k,
        bytes=(m + n) * k * (1 if recipe == "mxfp8" else 0.5) + 2 * m * n,
        make_inputs=lambda: (*_operand(recipe, m, k), *_operand(recipe, n, k)),
        contenders={
            OURS: lambda a, _a, of_a, w, _w, of_w: cutekit.gemm(a, w.T, scale_a=of_a, scale_b=of_w),
            "cuBLAS": lambda a, _a, of_a, w, _w, of_w: torch._scaled_mm(a, w.T, of_a, of_w, out_dtype=torch.bfloat16),
        },
        error=error,
        tolerance=3e-3,
    )


def grouped_case(recipe: str, experts: int, rows: int, n: int, k: int) -> Case:
    """The rows' scales are plain, so each call also blocks them. The peer multiplies as many values in bfloat16."""
    plain = grouped.case(experts, rows, n, k)

    def make_inputs() -> tuple[Tensor, ...]:
        (a, of_a, _), (w, of_w, blocked) = _operand(recipe, rows, k), _operand(recipe, experts, n, k)
        exact = dequantized_blocks(a, of_a).bfloat16(), dequantized_blocks(w, of_w).bfloat16()
        return a, of_a, w, blocked, *exact, *plain.make_inputs()[2:]

    def ours(a: Tensor, of_a: Tensor, w: Tensor, of_w: Tensor, *wide: Tensor) -> Tensor:
        return cutekit.grouped_gemm(a, w.mT, grouped.Inputs._make(wide).offsets, scale_a=of_a, scale_b=of_w)

    return Case(
        f"grouped-{recipe}",
        plain.name,
        flops=plain.flops,
        bytes=plain.bytes / 2,
        make_inputs=make_inputs,
        contenders={OURS: ours, "torch in bfloat16": lambda *inputs: plain.contenders["torch"](*inputs[4:])},
        error=lambda result, *inputs: plain.error(result, *inputs[4:]),
        tolerance=3e-3,
    )
