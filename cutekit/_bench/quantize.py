"""Quantisation to e4m3 against a copy of as many bytes, so that the ratio is a share of the copy bandwidth."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import cutekit
from cutekit._bench._measure import OURS, Case, relative_error
from cutekit._bench.copies import same_bytes
from cutekit._kernels.gemm.scales import SCALE_BLOCK
from cutekit.ops._tensors import dtype_name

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


def cases(all_peers: bool) -> Iterator[Case]:
    yield from (case("quantize", *shape) for shape in _ONE_PASS)
    yield from (case("quantize-two-pass", *shape) for shape in _TWO_PASSES)
