"""A layer's product in eager inference, as one call on the tensors as the layer holds them.

It launches what `cutekit.gemm` would, and before that `cutekit.quantize` if the weights are in FP8. Making those calls,
and the views between them, would cost the host more than torch's own layer does.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.gemm.scales import SCALE_BLOCK
from cutekit.ops._call_path import ALIGNMENT, Call, Launch, NewTensor, Operator, last_extent, needs_dispatcher
from cutekit.ops._tensors import FP8_TYPES, HALF_TYPES
from cutekit.ops.gemm._checks import Options
from cutekit.ops.gemm._choice import GEMM
from cutekit.ops.gemm.fused._checks import FusedOptions
from cutekit.ops.gemm.fused._choice import FUSED
from cutekit.ops.quantize._api import QUANTIZE
from cutekit.runtime import Target

Weights = tuple[Tensor, Tensor | None, Tensor | None]  # the weight, its scales for blocks of 128×128, and the bias


class _Operands(NamedTuple):
    """The names are the GEMM's. `q` is the input in FP8, whose scales lie behind it."""

    x: Any
    b: Any
    scale_b: Any
    bias: Any
    b_up: Any = None
    scale_b_up: Any = None
    bias_up: Any = None
    out: Any = None
    q: Any = None
    scale_a: Any = None
    absent: Any = None


_OUT = _Operands._fields.index("out")
_NO_WEIGHTS, _REST = (None,) * 3, (None,) * len(_Operands._fields[_OUT:])
_ALPHA_AND_BETA = 1.0, 1.0


def run_layer(x: Tensor, weights: Weights, up: Any = _NO_WEIGHTS, activation: str | None = None) -> Tensor | None:
    """`x @ weight.T + bias`, or a gated product. None if torch must see the call, or if it is not the usual kind."""
    if torch.is_grad_enabled() and weights[0].requires_grad:
        return None
    tensors = x, *weights, *up, *_REST
    if done := _LAYER.repeat(tensors, (), activation):
        return done[_OUT]
    if torch.compiler.is_compiling() or not _is_usual(_Operands(*tensors)):
        return None
    return _LAYER.run(tensors, (), activation)[_OUT]


def _is_usual(tensors: _Operands) -> bool:
    """Whether the product is valid, and needs no tensor to be copied first."""
    x, weight, scale, bias = tensors[:4]
    given = [each for each in tensors if each is not None]
    if not all(isinstance(each, Tensor) and each.layout is torch.strided and not each.is_nested for each in given):
        return False
    if x is None or x.dtype not in HALF_TYPES or x.dim() < 2 or weight.dim() != 2 or needs_dispatcher(given):
        return False
    if tensors.b_up is not None and not are_alike(tensors[1:4], tensors[4:7]):
        return False
    if weight.dtype in FP8_TYPES:
        blocks = tuple(-(-extent // SCALE_BLOCK) for extent in weight.shape)
        has_type = scale is not None and (scale.shape, scale.dtype) == (blocks, torch.float32)
    else:
        has_type = scale is None and weight.dtype == x.dtype
    fits = x.shape[-1] == weight.shape[1] and x.shape[-1] % ALIGNMENT == 0 and (bias is None or bias.dim() == 1)
    is_aligned = all(each is None or each.data_ptr() % ALIGNMENT == 0 for each in (x, weight, tensors.b_up))
    return has_type and fits and is_aligned and all(each.numel() and each.is_contiguous() for each in given)


def are_alike(gate: Sequence[Tensor | None], up: Sequence[Tensor | None]) -> bool:
    """Whether one kernel can read both layers' weights."""
    gates, ups = ([x if x is None else (x.shape, x.dtype) for x in weights] for weights in (gate, up))
    return gates == ups


@functools.cache
def _roles(operands: Any, roles: Any, **names: str) -> Any:
    """This operator's operand for each of a kernel's places, which `roles` gives another operator's names."""
    own = [names.get(role, role) for role in roles or operands._fields]
    return operands._make(name if name in _Operands._fields else "absent" for name in own)


def _within(call: Call, operator: Operator, numbers: Sequence[float], **names: str) -> list[Launch]:
    return [x._replace(roles=_roles(operator.operands, x.roles, **names), numbers=numbers) for x in call.launches]


def _quantized(call: Call, new_tensor: Callable[..., Tensor]) -> list[Tensor]:
    return [new_tensor(*call.new[name]) for name in ("q", "scale")]


def _joined(operator: Operator, quantizing: Call | None, multiplying: Call) -> Call:
    if quantizing is None:
        return Call(_within(multiplying, operator, _ALPHA_AND_BETA, a="x"), multiplying.new)
    launches = _within(quantizing, QUANTIZE, (), scale="scale_a")
    launches += _within(multiplying, operator, _ALPHA_AND_BETA, a="q")
    values, scales = (math.prod(quantizing.new[name].shape) for name in ("q", "scale"))
    both = NewTensor((values + 4 * scales,), (1,), torch.uint8)
    return Call(launches, {"q": both, **multiplying.new}, parts={"scale_a": ("q", values)})


def _prepare(tensors: _Operands, activation: str | None, target: Target) -> Call:
    operator, options = (FUSED, FusedOptions) if activation else (GEMM, Options)
    given = {name: x.t() for name, x in zip(_Operands._fields[1:], tensors[1:], strict=True) if x is not None}
    a, first = tensors.x, None
    if tensors.scale_b is not None:
        first = QUANTIZE.prepare(QUANTIZE.operands(a), ("1x128", torch.float8_e4m3fn), target)
        a, given["scale_a"] = _quantized(first, target.empty)
    second = operator.prepare(operator.operands(a, **given), tuple(options(tensors.x.dtype, activation)), target)
    steps = [step for step in (first, second) if step]
    assert not any(step.substitute or step.fills for step in steps)
    resizers = [step.resize for step in steps]
    resize = functools.partial(_resize, operator, resizers) if all(resizers) else None
    return dataclasses.replace(_joined(operator, first, second), resize=resize)


def _resize(operator: Operator, resizers: Sequence[Any], x: Tensor) -> Call | None:
    first, inputs = None, [x, None]
    if resizers[1:]:
        if not (first := resizers[0](x)):
            return None
        inputs[:] = _quantized(
            first, lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        )
    second = resizers[-1](*inputs)
    return second and _joined(operator, first, second)


_LAYER = Operator(_Operands, _prepare, resizable={"x": last_extent})
