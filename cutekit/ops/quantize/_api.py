"""`cutekit.quantize`, and `torch.ops.cutekit.quantize`."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from cutekit._kernels.gemm.scales import SCALE_BLOCK
from cutekit._kernels.quantize.kernel import Operands
from cutekit.ops._call_path import Call, Launch, NewTensor, Operator, last_extent, needs_dispatcher
from cutekit.ops._dispatcher import Args, Rules, TorchOperator
from cutekit.ops._tensors import FP8_TYPES, NO_FP8_GRADIENT
from cutekit.ops.copy import copy
from cutekit.ops.quantize._blocks import RECIPES, Options, quantize_blocks
from cutekit.ops.quantize._choice import MAX_EXTENT, check_source, launches, launches_for_both, with_rows
from cutekit.runtime import Target

_GRANULARITIES = ("tensor", "row", "column", "1x128", "128x128")
_ABSENT = (None,) * (len(Operands._fields) - 1)


def quantize(
    x: Tensor,
    granularity: str = "row",
    *,
    dtype: torch.dtype | None = None,
    transpose: bool | Literal["both"] = False,
    blocked: bool = False,
    scale_rounding: Literal["down", "up"] | None = None,
    tensor_scale: Tensor | float | None = None,
) -> Any:
    """Returns `(q, scale)`, where `q` is `x / scale` in FP8 and each scale maps its group's largest magnitude to FP8's.

    A group of zeros gets the scale 1. A NaN makes its group's scale and values NaN. An infinity makes its group's
    scale infinite, so that nothing computed from the group is finite. A backward pass through `q` raises.

    Args:
        x: (..., R, C) in float16, bfloat16 or float32, with any strides.
        granularity: what shares a float32 scale, and so the scales' shape: "tensor", (); "row", (..., R, 1); "column",
            (..., 1, C); "1x128", (..., R, ⌈C/128⌉); or "128x128", (..., ⌈R/128⌉, ⌈C/128⌉).
            Or a block-scaled format: "mxfp8" or "mxfp4", with (..., R, C/32) scales in float8_e8m0fnu; or "nvfp4",
            with (..., R, C/16) in float8_e4m3fn, which returns `(q, scale, tensor_scale)`. An FP4 `q` is
            (..., R, C/2) in float4_e2m1fn_x2. A block that holds a NaN or an infinity gets the scale NaN.
        dtype: for FP8, torch.float8_e4m3fn, which is the default, or torch.float8_e5m2.
        transpose: quantises `x.mT` instead, in the same pass. `q` is contiguous either way, except that for "column"
            it is column-major, which is how `gemm` wants its second operand. With "both", the result is
            `(q, scale, q_t, scale_t)`: that of `x` and then that of `x.mT`, as a backward pass needs them.
        blocked: gives each matrix's MX or NVFP4 scales flat, in the layout that cuBLAS and Blackwell's kernels read.
        scale_rounding: for MX scales. "down", the default, is the OCP specification's rule. "up" never saturates.
        tensor_scale: NVFP4's float32 second-level scale, if it is known, which saves a read of `x`.
    """
    if isinstance(transpose, str) and transpose != "both":
        raise ValueError(f'transpose is {transpose!r}. Pass False, True or "both".')
    if isinstance(granularity, str) and granularity in RECIPES:
        chosen = Options(granularity, RECIPES[granularity][0][0] if dtype is None else dtype, blocked, scale_rounding)
        return quantize_blocks(x, tensor_scale, chosen, transpose)
    if blocked or scale_rounding is not None or tensor_scale is not None:
        raise ValueError(
            f"blocked, scale_rounding and tensor_scale are not for {granularity!r}. "
            f"Leave them unset, or use one of {', '.join(map(repr, RECIPES))}."
        )
    dtype = FP8_TYPES[0] if dtype is None else dtype
    if isinstance(transpose, str):
        return _both(x, granularity, dtype)
    is_transposed = transpose != (granularity == "column")
    options = "row" if granularity == "column" else granularity, dtype
    done = None if is_transposed else QUANTIZE.repeat((x, *_ABSENT), (), options)
    if done is None:
        _check(x, granularity, dtype)
        tensors = Operands(x.mT if is_transposed else x)
        done = (x, *_quantize(tensors.x, *options)) if needs_dispatcher(tensors) else QUANTIZE.run(tensors, (), options)
    _, q, scale, *_ = done
    return (q.mT, scale.mT) if granularity == "column" else (q, scale)


def _both(x: Tensor, granularity: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
    if granularity == "column":
        q, scale, q_t, scale_t = _both(x, "row", dtype)
        return q_t.mT, scale_t.mT, q.mT, scale.mT
    done = QUANTIZE_BOTH.repeat((x, *_ABSENT), (), (granularity, dtype))
    if done is not None:
        return _of_both(done)
    _check(x, granularity, dtype)
    if needs_dispatcher([x]):
        return _quantize_both(x, granularity, dtype)
    return _of_both(QUANTIZE_BOTH.run(Operands(x), (), (granularity, dtype)))


def _of_both(done: Any) -> tuple[Tensor, ...]:
    _, q, scale, _, q_t, scale_t, *_ = done
    return q, scale, q_t, scale_t


def _check(x: Tensor, granularity: str, dtype: torch.dtype) -> None:
    check_source(x)
    if dtype not in FP8_TYPES:
        raise TypeError(f"dtype is {dtype!r}. Use one of {', '.join(map(str, FP8_TYPES))}.")
    if granularity not in _GRANULARITIES:
        known = ", ".join(map(repr, (*_GRANULARITIES, *RECIPES)))
        raise ValueError(f"granularity is {granularity!r}. Use one of {known}.")


def new_outputs(x: Tensor, granularity: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """1×128 scales are column-major, since a GEMM reads those of neighbouring rows together."""
    *batch, rows, columns = x.shape
    down, across = ((extent + SCALE_BLOCK - 1) // SCALE_BLOCK for extent in (rows, columns))
    if granularity == "1x128":
        scale = x.new_empty((across, *batch, rows), dtype=torch.float32).movedim(0, -1)
    else:
        shape = () if granularity == "tensor" else (*batch, rows, 1) if granularity == "row" else (*batch, down, across)
        scale = x.new_empty(shape, dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype), scale


def _prepare(tensors: Operands, options: tuple[str, torch.dtype], target: Target) -> Call:
    x = tensors.x
    _check(x, *options)
    q, scale = new_outputs(torch.empty(x.shape, device="meta"), *options)
    new = {"q": NewTensor.like(q), "scale": NewTensor.like(scale)}
    if not x.numel():
        return Call(new=new, fills={"scale": 1})
    found = launches(x, q, scale, options[0])
    if found is None:
        return Call(substitute=lambda given: Operands(copy(given.x.detach())))
    if len(found) == 1:
        return Call(found, new, resize=_resizer(x, found[0], options[1]) if options[0] == "1x128" else None)
    return Call(found, new | {"maxima": new["scale"]}, fills={"maxima": 0})


def _resizer(first: Tensor, launch: Launch, dtype: torch.dtype) -> Callable[[Tensor], Call | None] | None:
    """`Call.resize`, for a contiguous input with other rows."""
    columns = first.shape[-1]
    blocks = -(-columns // SCALE_BLOCK)

    def resize(x: Tensor) -> Call | None:
        rows = x.shape[:-1]
        if not (1 < (count := rows.numel()) <= MAX_EXTENT and x.is_contiguous()):
            return None
        scale = NewTensor((*rows, blocks), (*NewTensor.contiguous(rows, dtype).strides, count), torch.float32)
        return Call([with_rows(launch, count)], {"q": NewTensor.contiguous((*rows, columns), dtype), "scale": scale})

    return resize if first.is_contiguous() and first.numel() > columns > 1 else None


def _prepare_both(tensors: Operands, options: tuple[str, torch.dtype], target: Target) -> Call:
    x = tensors.x
    _check(x, *options)
    like = torch.empty(x.shape, device="meta")
    outputs = dict(
        zip(
            ("q", "scale", "q_t", "scale_t"),
            (*new_outputs(like, *options), *new_outputs(like.mT, *options)),
            strict=True,
        )
    )
    new = {name: NewTensor.like(output) for name, output in outputs.items()}
    if not x.numel():
        return Call(new=new, fills={"scale": 1, "scale_t": 1})
    found = launches_for_both(x, Operands(x, **outputs), options[0])
    if found is None:
        return Call(substitute=lambda given: Operands(copy(given.x.detach())))
    if options[0] not in ("tensor", "row"):
        return Call(found, new)
    return Call(found, new | {"maxima": new["scale"], "maxima_t": new["scale_t"]}, fills={"maxima": 0, "maxima_t": 0})


class _Quantize(Rules):
    schema = "quantize(Tensor x, str granularity, ScalarType dtype) -> (Tensor, Tensor)"

    def run(self, args: Args) -> tuple[Tensor, ...]:
        done = Operands(*QUANTIZE.run(Operands(args.x), (), (args.granularity, args.dtype)))
        return done.q, done.scale

    def fake(self, args: Args) -> tuple[Tensor, ...]:
        return new_outputs(args.x, args.granularity, args.dtype)

    def why_no_gradient(self, args: Args) -> str:
        return NO_FP8_GRADIENT

    def save(self, ctx: Any, args: Args, output: Any) -> Mapping[str, Tensor]:
        ctx.mark_non_differentiable(*output[1::2])
        return {}


class _QuantizeBoth(_Quantize):
    schema = "quantize_both(Tensor x, str granularity, ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor)"

    def run(self, args: Args) -> tuple[Tensor, ...]:
        return _of_both(QUANTIZE_BOTH.run(Operands(args.x), (), (args.granularity, args.dtype)))

    def fake(self, args: Args) -> tuple[Tensor, ...]:
        return *super().fake(args), *new_outputs(args.x.mT, args.granularity, args.dtype)


QUANTIZE, QUANTIZE_BOTH = Operator(Operands, _prepare, resizable={"x": last_extent}), Operator(Operands, _prepare_both)
_quantize, _quantize_both = TorchOperator(_Quantize()), TorchOperator(_QuantizeBoth())
