"""`quantize` to MXFP8, MXFP4 and NVFP4, and `torch.ops.cutekit.quantize_blocks`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.quantize.formats import BLOCK, blocked_size
from cutekit._kernels.quantize.kernel import Operands
from cutekit.ops._call_path import Call, NewTensor, Operator, needs_dispatcher
from cutekit.ops._dispatcher import Args, Rules, TorchOperator
from cutekit.ops._tensors import (
    FP4_TYPE,
    FP8_TYPES,
    NO_FP8_GRADIENT,
    as_number,
    broadcasts,
    check_dense,
    common_device,
    dtype_name,
)
from cutekit.ops.copy import copy
from cutekit.ops.quantize._choice import block_launches, check_source
from cutekit.runtime import Target

# Each recipe's element types, of which the first is the default, and its type of scale.
RECIPES = {
    "mxfp8": (FP8_TYPES, torch.float8_e8m0fnu),
    "mxfp4": ((FP4_TYPE,), torch.float8_e8m0fnu),
    "nvfp4": ((FP4_TYPE,), torch.float8_e4m3fn),
}
_BETWEEN = (None,) * (len(Operands._fields) - 2)


class Options(NamedTuple):
    """The arguments of `quantize` that are not tensors."""

    recipe: str
    dtype: torch.dtype
    blocked: bool
    scale_rounding: str | None


def quantize_blocks(x: Tensor, tensor_scale: Any, options: Options, transpose: Any) -> tuple[Tensor, ...]:
    """`(q, scale)`, and for NVFP4 `tensor_scale` after them."""
    count = 2 + (options.recipe == "nvfp4")
    if transpose is False and (done := QUANTIZE_BLOCKS.repeat((x, *_BETWEEN, tensor_scale), (), options)):
        return (done[1], done[2], done[-1])[:count]
    check_source(x)
    if tensor_scale is not None and not isinstance(tensor_scale, Tensor):
        number = as_number("tensor_scale", tensor_scale, ", or a float32 tensor")
        if not 0 < number < float("inf"):
            raise ValueError(f"tensor_scale is {number}. Pass a positive number, or None to have it measured.")
        tensor_scale = torch.full((), number, dtype=torch.float32, device=x.device)
    if transpose == "both":
        _check(x.mT, tensor_scale, options)
        first = quantize_blocks(x, tensor_scale, options, False)
        return *first, *quantize_blocks(x.mT, first[2] if count == 3 else None, options, False)
    x = x.mT if transpose else x
    _check(x, tensor_scale, options)
    if needs_dispatcher([x, tensor_scale]):
        q, scale, measured = _quantize_blocks(x, tensor_scale, *options)
    else:
        _, q, scale, *_, measured = QUANTIZE_BLOCKS.run(Operands(x, tensor_scale=tensor_scale), (), options)
    return (q, scale, measured if tensor_scale is None else tensor_scale)[:count]


def _check(x: Tensor, tensor_scale: Tensor | None, options: Options) -> None:
    recipe, (types, scale_type) = options.recipe, RECIPES[options.recipe]
    if options.dtype not in types:
        raise TypeError(f"dtype is {options.dtype!r}. For {recipe} use {' or '.join(map(str, types))}.")
    if not isinstance(options.blocked, bool):
        raise TypeError(f"blocked is {options.blocked!r}. Pass True or False.")
    if x.shape[-1] % (block := BLOCK[dtype_name(scale_type)]):
        raise ValueError(
            f"{recipe} has a scale for each {block} elements of a row, and these rows have {x.shape[-1]}. "
            f"Pad them with zeros to {-(-x.shape[-1] // block) * block}."
        )
    if options.scale_rounding not in ((None,) if recipe == "nvfp4" else (None, "down", "up")):
        advice = "nvfp4 rounds its scales to the nearest, so leave it unset" * (recipe == "nvfp4")
        advice = advice or 'Pass "down" or "up"'
        raise ValueError(f"scale_rounding is {options.scale_rounding!r}. {advice}.")
    if tensor_scale is None:
        return
    if recipe != "nvfp4":
        raise ValueError(f'{recipe} has no tensor_scale. Leave it unset, or use "nvfp4".')
    check_dense({"tensor_scale": tensor_scale}, required=())
    common_device({"x": x, "tensor_scale": tensor_scale})
    if tensor_scale.dtype != torch.float32:
        raise TypeError(f"tensor_scale is {tensor_scale.dtype}. Convert it to torch.float32.")
    most = (*x.shape[:-2], 1, 1)
    if not broadcasts(tensor_scale.shape, most):
        raise ValueError(
            f"tensor_scale has shape {tuple(tensor_scale.shape)}. Pass one element, or {most} for one in each matrix."
        )


def _outputs(x: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    (*batch, rows, columns), scale_type = x.shape, RECIPES[options.recipe][1]
    blocks = columns // BLOCK[dtype_name(scale_type)]
    matrix = (blocked_size(rows, blocks),) if options.blocked else (rows, blocks)
    q = x.new_empty((*batch, rows, columns // (1 + (options.dtype == FP4_TYPE))), dtype=options.dtype)
    return q, x.new_empty((*batch, *matrix), dtype=scale_type)


def _prepare(tensors: Operands, options: Options, target: Target) -> Call:
    x = tensors.x
    check_source(x)
    _check(x, tensors.tensor_scale, options)
    q, scale = _outputs(torch.empty(x.shape, device="meta"), options)
    new = {"q": NewTensor.like(q), "scale": NewTensor.like(scale)}
    measures = options.recipe == "nvfp4" and tensors.tensor_scale is None
    new |= dict.fromkeys(("maxima", "tensor_scale")[: 2 * measures], NewTensor((), (), torch.float32))
    if not x.numel():
        return Call(new=new, fills={"tensor_scale": 1} if measures else {})
    found = block_launches(
        tensors._replace(q=q, scale=scale), options.blocked, options.scale_rounding == "up", measures
    )
    if found is None:
        return Call(substitute=lambda given: given._replace(x=copy(given.x.detach())))
    return Call(found, new, fills={"maxima": 0} if measures else {})


def _options(args: Args) -> Options:
    return Options(*(getattr(args, name) for name in Options._fields))


class _QuantizeBlocks(Rules):
    """The last output is NVFP4's second-level scale if it was measured, and is otherwise empty."""

    schema = (
        "quantize_blocks(Tensor x, Tensor? tensor_scale, str recipe, ScalarType dtype, bool blocked, "
        "str? scale_rounding) -> (Tensor, Tensor, Tensor)"
    )

    def run(self, args: Args) -> tuple[Tensor, ...]:
        done = Operands(*QUANTIZE_BLOCKS.run(Operands(args.x, tensor_scale=args.tensor_scale), (), _options(args)))
        is_measured = done.maxima is not None
        return done.q, done.scale, done.tensor_scale if is_measured else args.x.new_empty(0, dtype=torch.float32)

    def fake(self, args: Args) -> tuple[Tensor, ...]:
        is_measured = args.recipe == "nvfp4" and args.tensor_scale is None
        return *_outputs(args.x, _options(args)), args.x.new_empty(() if is_measured else 0, dtype=torch.float32)

    def why_no_gradient(self, args: Args) -> str:
        return NO_FP8_GRADIENT

    def save(self, ctx: Any, args: Args, output: Any) -> Mapping[str, Tensor]:
        ctx.mark_non_differentiable(*output[1:])
        return {}


QUANTIZE_BLOCKS = Operator(Operands, _prepare)
_quantize_blocks = TorchOperator(_QuantizeBlocks())
