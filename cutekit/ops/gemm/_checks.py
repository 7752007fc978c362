"""What `gemm` accepts. These checks read only shapes and types, so they also serve `torch.compile`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.gemm.fusion import GATES
from cutekit._kernels.gemm.operands import Operands
from cutekit._kernels.gemm.scales import SCALE_BLOCK
from cutekit.device.epilogue import ACTIVATIONS, Terms
from cutekit.ops._tensors import FP8_TYPES, HALF_TYPES, NARROW_TYPES, broadcasts, common_device
from cutekit.ops.gemm._block_scaled import check_shape, check_types, count_blocks

_OUTPUT_TYPES = (*HALF_TYPES, torch.float32)
_UNMIXED_TYPES = (*_OUTPUT_TYPES, torch.float64)
SCALES = ("scale_a", "scale_b")
_SCALE_TYPES = (torch.float32, *HALF_TYPES, torch.float8_e8m0fnu)
MAX_EXTENT = 2**31 - 2**12  # TMA's coordinates are int32, and the last cluster's tiles reach past the edge.


class Options(NamedTuple):
    """The arguments that are neither tensors nor passed to the kernel as numbers."""

    out_dtype: torch.dtype | None = None
    activation: Any = None
    fast_accum: bool = False
    config: Any = None
    alpha_power: int = 0  # as in `Epilogue`
    in_parts: bool = False  # `a` and `b` are the bfloat16 parts of float32 operands.


class Result(NamedTuple):
    """What the checks establish."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    scale_rows: tuple[int, int] | None  # of A and of B that share a block scale
    block_scale: str | None = None  # the type of the scales of MX or NVFP4


def check(inputs: Operands, out_dtype: torch.dtype | None, activation: Any, scales_any_type: bool = False) -> Result:
    """Raises unless the arguments make a product. Block scales are for FP8, unless `scales_any_type`."""
    a, b, out = inputs.a, inputs.b, inputs.out
    common_device(inputs._asdict())
    block_scale = check_types(a, b, inputs.blocks_a, inputs.blocks_b)
    shape, dtype = _product_shape(a, b), _output_type(a, b, out, out_dtype)
    if out is not None and tuple(out.shape) != shape:
        raise ValueError(
            f"out has shape {tuple(out.shape)}, but the product has shape {shape}. Pass one of that shape."
        )
    term_types = _UNMIXED_TYPES if dtype == torch.float64 else _OUTPUT_TYPES
    for name, term in ((name, getattr(inputs, name)) for name in Terms._fields if name not in SCALES):
        if term is not None and term.dtype not in term_types:
            raise TypeError(f"{name} is {term.dtype}. Convert it to one of {_names(term_types)}.")
        if term is not None and not broadcasts(term.shape, shape):
            raise ValueError(
                f"{name} has shape {tuple(term.shape)}, which does not broadcast to the product's {shape}. "
                f"Pass one of shape {shape[-1:]} or {shape}."
            )
    _check_activation(activation)
    scale_rows = _check_scales(inputs, shape)
    if scale_rows and a.dtype not in FP8_TYPES and not (scales_any_type and a.dtype in HALF_TYPES):
        raise TypeError(f"Block scales are for FP8 operands, and these are {a.dtype}. Quantise them first.")
    if block_scale:
        if scale_rows:
            raise ValueError("A second-level scale is a scalar, or has one number in each row or column. Pass such.")
        blocks = count_blocks(a, inputs.blocks_a)
        check_shape("scale_a", inputs.blocks_a, (shape[-2], blocks), shape[:-2])
        check_shape("scale_b", inputs.blocks_b, (blocks, shape[-1]), shape[:-2])
    return Result(shape, dtype, scale_rows, block_scale)


def _check_activation(activation: Any) -> None:
    if not (activation is None or callable(activation) or isinstance(activation, str) and activation in ACTIVATIONS):
        known = _names([*ACTIVATIONS, *GATES])
        raise ValueError(f"Unknown activation {activation!r}. Use one of {known}, or a DSL function.")
    module = getattr(activation, "__module__", None) or ""
    if isinstance(activation, torch.nn.Module) or module.partition(".")[0] == "torch":
        raise TypeError(
            f"activation is torch's {getattr(activation, '__name__', activation)}, which cannot run inside a kernel. "
            f"Pass its name, one of {', '.join(map(repr, ACTIVATIONS))}, or a DSL function."
        )


def _product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    shapes = f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}"
    if a.dim() < 2 or b.dim() < 2:
        raise ValueError(f"{shapes}. Pass (..., M, K) and (..., K, N).")
    if a.shape[-1] != b.shape[-2]:
        hint = "pass b.mT" if a.shape[-1] == b.shape[-1] else "make them equal"
        raise ValueError(f"{shapes}, so their K extents are {a.shape[-1]} and {b.shape[-2]}. For a @ b, {hint}.")
    rank = max(a.dim(), b.dim())
    pairs = list(zip(*((1,) * (rank - x.dim()) + tuple(x.shape[:-2]) for x in (a, b)), strict=True))
    if any(x != y and x != 1 and y != 1 for x, y in pairs):  # torch.broadcast_shapes takes a second to import sympy.
        raise ValueError(f"{shapes}, whose batch dimensions do not broadcast. Make each pair equal, or one 1.")
    batch = [y if x == 1 else x for x, y in pairs]
    return (*batch, a.shape[-2], b.shape[-1])


def _output_type(a: Tensor, b: Tensor, out: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    is_fp8 = a.dtype in NARROW_TYPES and b.dtype in NARROW_TYPES
    if not is_fp8 and (a.dtype != b.dtype or a.dtype not in _UNMIXED_TYPES):
        raise TypeError(
            f"a is {a.dtype} and b is {b.dtype}. Convert both to one of {_names(_UNMIXED_TYPES)}, "
            f"or each to one of {_names(FP8_TYPES)}."
        )
    if out is not None and out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype} but out_dtype is {out_dtype}. Leave out_dtype unset.")
    dtype = out.dtype if out is not None else out_dtype or (torch.bfloat16 if is_fp8 else a.dtype)
    allowed = (torch.float64,) if a.dtype == torch.float64 else _OUTPUT_TYPES
    if dtype not in allowed:
        hint = ' For FP8 with scales, pass quantize="1x128".' * (dtype in FP8_TYPES)
        raise TypeError(f"The output cannot be {dtype!r}. For {a.dtype} operands use one of {_names(allowed)}.{hint}")
    return dtype


def _check_scales(inputs: Operands, shape: tuple[int, ...]) -> tuple[int, int] | None:
    """`Result.scale_rows`. Where a shape has two readings, they give the same product."""
    *batch, m, n = shape
    k_blocks, n_blocks = ((extent + SCALE_BLOCK - 1) // SCALE_BLOCK for extent in (inputs.a.shape[-1], n))
    scales = inputs.scale_a, inputs.scale_b
    for name, scale in zip(SCALES, scales, strict=True):
        if scale is not None and scale.dtype not in _SCALE_TYPES:
            hint = " If it holds UE8M0 exponents, pass its .view(torch.float8_e8m0fnu)." * (scale.dtype == torch.uint8)
            hint += " Only FP4 operands take NVFP4's scales." * (scale.dtype == torch.float8_e4m3fn)
            raise TypeError(f"{name} is {scale.dtype}. Convert it to one of {_names(_SCALE_TYPES)}.{hint}")

    def has(scale: Tensor | None, *matrix: int) -> bool:
        return scale is not None and tuple(scale.shape[-2:]) == matrix and broadcasts(scale.shape[:-2], batch)

    def is_scalar(scale: Tensor | None) -> bool:
        return scale is None or tuple(scale.shape) in ((), (1,)) or has(scale, 1, 1)

    if (is_scalar(scales[0]) or has(scales[0], m, 1)) and (is_scalar(scales[1]) or has(scales[1], 1, n)):
        return None
    for columns, sharing in ((n_blocks, SCALE_BLOCK), (n, 1)):
        if has(scales[0], m, k_blocks) and has(scales[1], k_blocks, columns):
            return 1, sharing
    given = " and ".join("a scalar" if scale is None else str(tuple(scale.shape)) for scale in scales)
    k, is_mx = inputs.a.shape[-1], any(x is not None and x.dtype == torch.float8_e8m0fnu for x in scales)
    mx = f" MXFP8 takes {(m, k // 32)} and {(k // 32, n)}, or flat blocked scales, and a K in steps of 32." * is_mx
    raise ValueError(
        f"scale_a and scale_b are {given}. For this product pass scalars; {(m, 1)} and {(1, n)} for rows and columns; "
        f"or {(m, k_blocks)} and {(k_blocks, n_blocks)} for blocks, with {(k_blocks, n)} for a scale in each column."
        + mx
    )


def _names(things: Any) -> str:
    return ", ".join(map(str, things))
