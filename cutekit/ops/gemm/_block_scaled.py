"""MXFP8, MXFP4 and NVFP4 products: telling their scales from others, checking them, and getting them blocked.

The caller's `scale_a` becomes the operand `blocks_a`. Any second-level scale stays in `scale_a`, for the epilogue.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from cutekit._kernels.quantize.formats import ATOM_COLUMNS, ATOM_ROWS, BLOCK, blocked_size
from cutekit.ops._call_path import ALIGNMENT
from cutekit.ops._tensors import BLOCK_SCALE_TYPES, FP4_TYPE, FP8_TYPES, broadcasts, dtype_name, row_elements
from cutekit.ops.copy import copy
from cutekit.ops.quantize._reblock import ATOM_SHAPE, reblocked
from cutekit.runtime import Target

_MX, _NV = BLOCK_SCALE_TYPES
_RECIPES = (
    "MXFP8 takes FP8 operands and float8_e8m0fnu scales, MXFP4 takes float4_e2m1fn_x2 and float8_e8m0fnu, "
    "and NVFP4 takes float4_e2m1fn_x2 and float8_e4m3fn."
)
ScaleLayout = Literal["plain", "blocked", "grouped"]


def separate_scales(a: Any, b: Any, scale_a: Any, scale_b: Any, has_groups: bool = False) -> tuple[Any, Any, Any, Any]:
    """`scale_a`, `scale_b`, `blocks_a` and `blocks_b`, from the caller's arguments. It takes any input."""
    if isinstance(scale_b, Tensor) and scale_b.dtype is torch.float32 and type(scale_a) is Tensor:
        return scale_a, scale_b, None, None
    is_halves = isinstance(scale_b, tuple | list) and len(scale_b) == 2 and not _has_two_levels(scale_b)
    (blocks_a, factor_a), *sides = map(_levels, (scale_a, *(scale_b if is_halves else [scale_b])))
    weight = b[0] if isinstance(b, tuple | list) and b else b
    blocks_a = _unfolded(blocks_a, a, is_b=False)
    sides = [(_unfolded(blocks, weight, is_b=True), factor) for blocks, factor in sides]
    blocks_b, factor_b = zip(*sides, strict=True) if is_halves else sides[0]
    factors = [factor_a, *(factor for _, factor in sides)]
    if all(x is None for x in factors) and not _is_block_scaled(a, weight, blocks_a, sides[0][0], has_groups):
        return scale_a, scale_b, None, None
    if is_halves and all(x is None for x in factor_b):
        factor_b = None
    return factor_a, factor_b, blocks_a, blocks_b


def _has_two_levels(scale: Any) -> bool:
    """Whether this is (block scales, second-level scale), and not a gate's and an up projection's."""
    if not (isinstance(scale, tuple | list) and len(scale) == 2):
        return False
    first, second = (isinstance(x, Tensor) and x.dtype in BLOCK_SCALE_TYPES for x in scale)
    return first and not second and not isinstance(scale[1], tuple | list)


def _levels(scale: Any) -> tuple[Any, Any]:
    return (scale[0], scale[1]) if _has_two_levels(scale) else (scale, None)


def _unfolded(scale: Any, operand: Any, is_b: bool) -> Any:
    """torchao folds blocked scales into a matrix of 32 × 16 for each atom, and transposes that along with a weight."""
    if not all(isinstance(x, Tensor) and x.dim() > 1 for x in (scale, operand)) or scale.dtype not in BLOCK_SCALE_TYPES:
        return scale
    operand, upright = (operand.mT, scale.mT) if is_b else (operand, scale)
    rows, blocks = operand.shape[-2], count_blocks(operand, scale)
    down, across = (rows + ATOM_ROWS - 1) // ATOM_ROWS, (blocks + ATOM_COLUMNS - 1) // ATOM_COLUMNS
    if tuple(upright.shape[-2:]) != (down * ATOM_SHAPE[0], across * ATOM_SHAPE[1]):
        return scale
    return upright.flatten(-2)


def _is_block_scaled(a: Any, b: Any, scale_a: Any, scale_b: Any, has_groups: bool) -> bool:
    """FP8's other recipes take float8_e8m0fnu too, so there the shape of `scale_b` decides."""
    if not all(isinstance(x, Tensor) and x.dim() for x in (a, b, scale_a, scale_b)):
        return False
    if a.dtype == FP4_TYPE or b.dtype == FP4_TYPE:
        return True
    if scale_b.dtype != _MX or a.dtype not in FP8_TYPES or a.shape[-1] % BLOCK[dtype_name(_MX)]:
        return False
    blocks, n = a.shape[-1] // BLOCK[dtype_name(_MX)], scale_b.shape[-1]
    if scale_b.dim() >= (b.dim() if has_groups else 2) and scale_b.shape[-2] == blocks:
        # One block in a row is a scale for each row, which every card can multiply.
        return blocks > 1 or scale_a.shape[-1] == blocked_size(a.shape[-2] if a.dim() > 1 else 1, 1)
    widths = (b.shape[-1], 2 * b.shape[-1]) if b.dim() > 1 else (1,)
    return n not in widths and any(n == blocked_size(width, blocks) for width in widths)


def count_blocks(a: Tensor, scale: Tensor) -> int:
    """Scales in a row of `a`."""
    return row_elements(a) // BLOCK[dtype_name(scale.dtype)]


def is_flat(name: str, scale: Tensor, a: Tensor, n: int) -> bool:
    """Whether checked scales are blocked. `n` is the width of the operand, if they are `b`'s."""
    return scale.dim() < 2 or scale.shape[-1] != (count_blocks(a, scale) if name == "blocks_a" else n)


def check_types(a: Tensor, b: Tensor, blocks_a: Tensor | None, blocks_b: Tensor | None) -> str | None:
    """The name of the block scales' type, or None if the product has none."""
    if blocks_a is None and blocks_b is None and a.dtype != FP4_TYPE and b.dtype != FP4_TYPE:
        return None
    types = [None if x is None else x.dtype for x in (blocks_a, blocks_b)]
    is_fp4, is_fp8 = a.dtype == b.dtype == FP4_TYPE, a.dtype in FP8_TYPES and b.dtype in FP8_TYPES
    if types[0] != types[1] or not (is_fp4 and types[0] == _NV or (is_fp4 or is_fp8) and types[0] == _MX):
        hint = " view() a checkpoint's uint8 as the type that it holds." * (torch.uint8 in (a.dtype, b.dtype, *types))
        raise TypeError(
            f"a and b are {a.dtype} and {b.dtype}, and their block scales are {types[0]} and {types[1]}. "
            f"{_RECIPES}{hint}"
        )
    name, k = dtype_name(blocks_a.dtype), row_elements(a)  # type: ignore[union-attr]
    if k % BLOCK[name]:
        raise ValueError(f"K is {k}, and each {BLOCK[name]} of it share a scale. Pad a and b with zeros along K.")
    return name


def check_shape(name: str, scale: Tensor, plain: tuple[int, int], batch: Sequence[int], also: str = "") -> None:
    """Refuses scales that are neither `plain` nor blocked. `name` is the caller's."""
    size = blocked_size(*(plain if name == "scale_a" else plain[::-1]))
    for matrix in (plain, (size,)):
        if tuple(scale.shape[-len(matrix) :]) == matrix and broadcasts(scale.shape[: -len(matrix)], batch):
            return
    hint = " If these are blocked, pass their flatten()." * (scale.numel() == size and scale.is_contiguous())
    hint = " If these are plain, pass their .mT." if tuple(scale.shape[-2:]) == plain[::-1] else hint
    raise ValueError(
        f"{name} has shape {tuple(scale.shape)}. After any batch dimensions, pass {plain}, or {(size,)} in the "
        f"blocked layout{also}.{hint}"
    )


def layout_of_rows(scale: Tensor, a: Tensor, rows: int) -> ScaleLayout:
    """Checks the scales of a 2-D `a`, whose `rows` after any gather are in groups that end at offsets."""
    blocks = count_blocks(a, scale)
    across = (blocks + ATOM_COLUMNS - 1) // ATOM_COLUMNS
    shape, least = tuple(scale.shape), blocked_size(rows, blocks)
    as_matrix = len(shape) == 2 and shape[1] == across * ATOM_COLUMNS and shape[0] % ATOM_ROWS == 0
    as_atoms = len(shape) == 3 and shape[1:] == ATOM_SHAPE and shape[0] % max(across, 1) == 0
    if shape != (a.shape[0], blocks) and (as_matrix or as_atoms) and scale.numel() >= least:
        return "grouped"
    also = f"; or with each group padded to {ATOM_ROWS} rows and blocked, (padded rows, {across * ATOM_COLUMNS})"
    check_shape("scale_a", scale, (a.shape[0], blocks), (), also)
    return "plain" if scale.dim() == 2 else "blocked"


def check_target(scale_type: str | None, target: Target) -> None:
    """Refuses block scales where the tensor cores have none."""
    if scale_type and target.family != "sm100":
        raise NotImplementedError(
            f"MXFP8, MXFP4 and NVFP4 products need Blackwell's tensor cores, which {target.name} lacks. Use FP8 with "
            'float32 block scales instead: cutekit.quantize(x, "1x128") for a, and quantize(w, "128x128") for b.'
        )


def suits_tma(scale: Tensor, is_grouped: bool = False) -> bool:
    """Whether the kernel can load blocked scales as they lie."""
    steps = (stride for size, stride in zip(scale.shape[:-1], scale.stride(), strict=False) if size > 1)
    is_dense = scale.is_contiguous() if is_grouped else scale.stride(-1) == 1 and not any(x % ALIGNMENT for x in steps)
    return is_dense and scale.data_ptr() % ALIGNMENT == 0


def is_ready(name: str, scale: Tensor | None, a: Tensor, n: int) -> bool:
    """Whether an operand's scales need no stand-in."""
    return scale is None or is_flat(name, scale, a, n) and suits_tma(scale)


def stand_in(name: str, scale: Tensor, a: Tensor, n: int, copies: bool) -> Tensor:
    """The same scales, blocked and aligned. Without `copies` they have no values."""
    if is_flat(name, scale, a, n):
        return copy(scale.detach()) if copies else scale.new_empty(scale.shape)
    return reblocked(scale if name == "blocks_a" else scale.mT, copies=copies)
