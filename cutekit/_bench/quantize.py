"""Quantisation against a copy of as many bytes, so that the ratio is a share of the copy bandwidth."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import cutekit
from cutekit._bench._measure import OURS, Case, relative_error
from cutekit._bench.copies import same_bytes
from cutekit._kernels.gemm.scales import SCALE_BLOCK
from cutekit._kernels.quantize.formats import ATOM_COLUMNS
from cutekit.ops._tensors import FP4_TYPE, dtype_name
from cutekit.ops.quantize._gated import quantize_gated

# Rows, columns, type, granularity and whether to transpose.
_ONE_PASS = [
    (16384, 4096, torch.bfloat16, "row", False),
    (8192, 14336, torch.bfloat16, "row", False),
    (8192, 8192, torch.float32, "row", False),
    *(
        (8192, 8192, dtype, blocks, False)
        for blocks in ("1x128", "128x128")
        for dtype in (torch.bfloat16, torch.float32)
    ),
    *((8192, 8192, torch.bfloat16, blocks, True) for blocks in ("1x128", "128x128")),
]
_TWO_PASSES = [(8192, 8192, torch.bfloat16, "tensor", False), (8192, 8192, torch.bfloat16, "row", True)]
_FP4_SIZES = 0, 0.5, 1, 1.5, 2, 3, 4, 6
# The recipe, the input's type, and whether the scales are blocked and the input transposed.
_BLOCK_SCALED = [
    *((recipe, torch.bfloat16, blocked, False) for recipe in ("mxfp8", "mxfp4", "nvfp4") for blocked in (False, True)),
    ("mxfp8", torch.float32, True, False),
    ("mxfp8", torch.bfloat16, True, True),
]


def case(group: str, rows: int, columns: int, dtype: torch.dtype, granularity: str, transpose: bool) -> Case:
    """The bytes counted are one read of the input and one write of the FP8 values."""
    moved = rows * columns * (dtype.itemsize + 1)

    def error(result: tuple[Tensor, Tensor], x: Tensor) -> float:
        q, scale = result
        for dim, count in enumerate(scale.shape):
            scale = scale if count in (1, q.shape[dim]) else scale.repeat_interleave(SCALE_BLOCK, dim)
        return relative_error(q.float() * scale, (x.T if transpose else x).double())

    return Case(
        group,
        f"{rows}×{columns} {dtype_name(dtype)}, {granularity}{', transposed' * transpose}",
        flops=0,
        bytes=moved,
        make_inputs=lambda: (torch.randn(rows, columns, dtype=dtype, device="cuda"),),
        contenders={
            OURS: functools.partial(cutekit.quantize, granularity=granularity, transpose=transpose),
            "copy": same_bytes(moved),
        },
        error=error,
        tolerance=3e-2,
    )


def gate_case(side: int) -> Case:
    """The two gradients of SwiGLU, each quantised both ways, as FP8 training needs them."""
    moved = 10 * side * side

    def error(result: tuple[Tensor, ...], *inputs: Tensor) -> float:
        gate, up, grad = (x.double() for x in inputs)
        exact = torch.ops.aten.silu_backward(grad * up, gate), grad * torch.nn.functional.silu(gate)
        found = (
            q.float() * scale.repeat_interleave(SCALE_BLOCK, 1)
            for q, scale in zip(result[::2], result[1::2], strict=True)
        )
        return max(map(relative_error, found, (y for x in exact for y in (x, x.T))))

    return Case(
        "quantize",
        f"{side}×{side}, the gradients of a gate",
        flops=0,
        bytes=moved,
        make_inputs=lambda: tuple(torch.randn(side, side, dtype=torch.bfloat16, device="cuda") for _ in range(3)),
        contenders={OURS: functools.partial(quantize_gated, activation="silu"), "copy": same_bytes(moved)},
        error=error,
        tolerance=3e-2,
    )


def dequantized_blocks(q: Tensor, scale: Tensor) -> Tensor:
    """MXFP8, MXFP4 or NVFP4 times its plain scales, in float32, which is exact."""
    if q.dtype == FP4_TYPE:
        sizes, codes = torch.tensor(_FP4_SIZES, device=q.device), q.view(torch.uint8).int()
        q = torch.cat([sizes, -sizes])[torch.stack([codes & 15, codes >> 4], -1).flatten(-2)]
    return q.float() * scale.float().repeat_interleave(q.shape[-1] // scale.shape[-1], -1)


def block_case(
    recipe: str, dtype: torch.dtype, blocked: bool, transpose: bool, measures: bool = False, side: int = 8192
) -> Case:
    """Scales count among the bytes. NVFP4 is given its second-level scale, unless it `measures` it in a second read."""
    moved = int(
        side**2 * (dtype.itemsize + {"mxfp8": 1 + 1 / 32, "mxfp4": 1 / 2 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}[recipe])
    )
    given = torch.full((), 6 / (6 * 448), device="cuda") if recipe == "nvfp4" and not measures else None

    def error(result: tuple[Tensor, ...], x: Tensor) -> float:
        q, scale, *second_level = result
        factors = scale.float()
        if blocked:
            factors = factors.view(side // 128, -1, 32, 4, ATOM_COLUMNS).transpose(1, 3).reshape(side, -1)
        restored = dequantized_blocks(q, factors) * (second_level[0] if second_level else 1)
        return relative_error(restored, (x.T if transpose else x).double())

    return Case(
        "quantize-two-pass" if measures else "quantize-blocks",
        f"{side}² {dtype_name(dtype)}, {recipe}{', blocked' * blocked}{', transposed' * transpose}",
        flops=0,
        bytes=moved,
        make_inputs=lambda: (torch.randn(side, side, dtype=dtype, device="cuda"),),
        contenders={
            OURS: lambda x: cutekit.quantize(x, recipe, blocked=blocked, transpose=transpose, tensor_scale=given),
            "copy": same_bytes(moved),
        },
        error=error,
        tolerance=4e-2 if recipe == "mxfp8" else 0.13,
    )


def cases(all_peers: bool) -> Iterator[Case]:
    yield from (case("quantize", *shape) for shape in _ONE_PASS)
    yield from (case("quantize-two-pass", *shape) for shape in _TWO_PASSES)
    yield block_case("nvfp4", torch.bfloat16, True, False, measures=True)
    yield from (block_case(*options) for options in _BLOCK_SCALED)
