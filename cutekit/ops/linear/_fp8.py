"""A linear layer on FP8 weights with block scales, as one call that quantises the input and then multiplies.

Two calls, with the views between them, would cost the host twice as much as a 16-bit layer.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.gemm.operands import Operands as GemmOperands
from cutekit.ops._call_path import ALIGNMENT, Call, NewTensor, Operator, needs_dispatcher
from cutekit.ops.gemm._checks import Options
from cutekit.ops.gemm._choice import GEMM
from cutekit.ops.quantize._api import QUANTIZE
from cutekit.runtime import Target


class _Operands(NamedTuple):
    x: Any
    weight: Any
    weight_scale: Any
    bias: Any
    out: Any = None
    q: Any = None
    scale: Any = None
    absent: Any = None


_OUT = _Operands._fields.index("out")


def _naming(operands: Any, **names: str) -> Any:
    return operands(**dict.fromkeys(operands._fields, "absent") | names)


def _prepare(tensors: _Operands, _: None, target: Target) -> Call:
    x, weight, weight_scale, bias, *_absent = tensors
    first = QUANTIZE.prepare(QUANTIZE.operands(x.view(-1, x.shape[-1])), ("1x128", torch.float8_e4m3fn), target)
    q, scale = (target.empty(*first.new[name]) for name in ("q", "scale"))
    product = GemmOperands(q, weight.t(), scale_a=scale, scale_b=weight_scale.t(), bias=bias)
    second = GEMM.prepare(product, tuple(Options(x.dtype)), target)
    assert not (first.substitute or first.fills or second.substitute)
    quantizing = _naming(QUANTIZE.operands, x="x", q="q", scale="scale")
    multiplying = _naming(
        GemmOperands, a="q", b="weight", out="out", scale_a="scale", scale_b="weight_scale", bias="bias"
    )
    launches = [launch.within(quantizing) for launch in first.launches]
    launches += [launch.within(multiplying, (1.0, 1.0)) for launch in second.launches]
    return Call(launches, {**first.new, "out": NewTensor.contiguous((*x.shape[:-1], len(weight)), x.dtype)})


_FP8_LINEAR = Operator(_Operands, _prepare)


def direct_fp8_linear(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor | None:
    """`x @ weight.T + bias`, or None if torch must see the call or a tensor must be copied first."""
    tensors = x, weight, weight_scale, bias, None, None, None, None
    if done := _FP8_LINEAR.repeat(tensors, (), None):
        return done[_OUT]
    if needs_dispatcher(tensors) or weight_scale.dtype != torch.float32 or not x.dim() or weight.shape[-1] % ALIGNMENT:
        return None
    if all(each.numel() and each.is_contiguous() and each.data_ptr() % ALIGNMENT == 0 for each in (x, weight)):
        return _FP8_LINEAR.run(tensors, (), None)[_OUT]
    return None
