"""Stand-ins for operands that the kernels cannot read as they lie."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.gemm.operands import BLOCKS, UP_TWINS
from cutekit.ops._tensors import FP4_TYPE
from cutekit.ops.copy import copy
from cutekit.ops.gemm import _block_scaled
from cutekit.ops.gemm._checks import SCALES
from cutekit.ops.gemm._problem import TMA_ALIGNMENT, Problem

_ALL_SCALES = (*SCALES, UP_TWINS["scale_b"])


def needs_repacking(problem: Problem) -> tuple[str, ...]:
    """The names of those of `a` and `b` that TMA cannot load."""
    return tuple(name for name, major in zip("ab", problem.majors(), strict=True) if major is None or not problem.k)


def unready_blocks(tensors: Any, n: int) -> tuple[str, ...]:
    """The names of the scales of MX or NVFP4 that must first be blocked or aligned."""
    return tuple(x for x in BLOCKS if not _block_scaled.is_ready(x, getattr(tensors, x, None), tensors.a, n))


def narrow_scales(tensors: Any, has_block_scales: bool) -> tuple[str, ...]:
    """The names of the scales that must first become float32. The epilogue reads 16-bit ones itself."""
    read = (torch.float32,) if has_block_scales else (torch.float32, torch.float16, torch.bfloat16)
    scales = ((name, getattr(tensors, name, None)) for name in _ALL_SCALES)
    return tuple(name for name, x in scales if x is not None and x.dtype not in read)


def repacked(tensors: Any, names: Sequence[str], has_block_scales: bool, copies: bool = True) -> Any:
    """The operands with stand-ins for `names`. Without `copies`, those have the right strides and no values."""
    if scales := [name for name in names if name in _ALL_SCALES]:
        return tensors._replace(**{name: getattr(tensors, name).detach().float() for name in scales})
    a, b = tensors.a.detach(), tensors.b.detach().mT
    if blocks := [name for name in names if name in BLOCKS]:
        return tensors._replace(
            **{x: _block_scaled.stand_in(x, getattr(tensors, x), a, b.shape[-2], copies) for x in blocks}
        )
    if a.shape[-1] == 0:
        dropped = {"scale_a": None, "scale_b": None} if has_block_scales else {}
        return tensors._replace(a=zeros_for(a), b=zeros_for(b).mT, blocks_a=None, blocks_b=None, **dropped)
    return tensors._replace(
        a=packed_copy(a, copies) if "a" in names else a, b=(packed_copy(b, copies) if "b" in names else b).mT
    )


def zeros_for(operand: Tensor) -> Tensor:
    """Stands in for a (..., rows, 0) operand, so that the epilogue runs on sums of zero."""
    dtype = torch.float8_e4m3fn if operand.dtype == FP4_TYPE else operand.dtype
    return operand.new_zeros(TMA_ALIGNMENT, dtype=dtype).expand(*operand.shape[:-1], TMA_ALIGNMENT)


def packed_copy(operand: Tensor, copies: bool, major: int | None = None) -> Tensor:
    """A copy of a (..., rows, K) operand that TMA can load. It keeps its broadcasts, and by default its major."""
    source = operand[tuple(slice(None if stride else 1) for stride in operand.stride()[:-1])]
    keeps_rows_contiguous = (
        operand.element_size() > 1 and source.shape[-2] > 1 and source.stride(-2) < source.stride(-1)
    )
    if major is not None:
        source, keeps_rows_contiguous = source.expand(*source.shape[:-2], *operand.shape[-2:]), major == 0
    source = source.mT if keeps_rows_contiguous else source
    # Rows that start on a 128-byte line cost TMA the fewest requests.
    line, width = 128 // source.element_size(), source.shape[-1]
    step = line if width > line else TMA_ALIGNMENT // source.element_size()
    dtype = torch.uint8 if source.dtype == FP4_TYPE else source.dtype  # Deterministic mode cannot fill FP4.
    packed = source.new_empty((*source.shape[:-1], -(-width // step) * step), dtype=dtype).view(source.dtype)[
        ..., :width
    ]
    if copies:
        copy(source, packed)
    return (packed.mT if keeps_rows_contiguous else packed).expand(operand.shape)
