"""`torch.ops.cutekit.quantize_gated` and its backward twin, which join the products of a gated MLP in FP8 training."""

from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.quantize.gated import GatedOperands, QuantizeGated
from cutekit._kernels.quantize.kernel import VECTOR
from cutekit.ops._call_path import ALIGNMENT, Call, Launch, NewTensor, Operator, needs_dispatcher
from cutekit.ops._dispatcher import Args, Rules, TorchOperator
from cutekit.ops._tensors import HALF_TYPES, dtype_name
from cutekit.ops.copy import copy
from cutekit.ops.quantize._api import new_outputs
from cutekit.ops.quantize._choice import SQUARE, square_params
from cutekit.runtime import Target

_E4M3 = torch.float8_e4m3fn
_INPUTS = 3
_ABSENT = (None,) * (len(GatedOperands._fields) - _INPUTS)


def quantize_gated(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> tuple[Tensor, ...]:
    """What `quantize(x, "1x128", transpose="both")` gives for `x = activation(gate) * up`.

    With `grad`, which is that of `x`, it gives the same for the gradient of `gate` and then for that of `up`.
    """
    if not needs_dispatcher((gate, up, grad)):
        outputs = _run(gate, up, grad, activation)
    else:
        outputs = _forward(gate, up, activation) if grad is None else _backward(gate, up, grad, activation)
    return tuple(x[:, : gate.shape[0]] if i % 4 == 2 else x for i, x in enumerate(outputs))


def _run(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> tuple[Tensor, ...]:
    return tuple(x for x in _GATED.run((gate, up, grad, *_ABSENT), (), activation)[_INPUTS:] if x is not None)


def _outputs(gate: Tensor, is_backward: bool) -> list[Tensor]:
    """The transposed rows are padded to 16 bytes, for the kernel's stores and then for TMA's loads."""
    rows, columns = gate.shape
    outputs = []
    for _ in range(1 + is_backward):
        padded = gate.new_empty((columns, (rows + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT), dtype=_E4M3)
        outputs += [*new_outputs(gate, "1x128", _E4M3), padded, new_outputs(gate.mT, "1x128", _E4M3)[1]]
    return outputs


def _prepare(tensors: GatedOperands, activation: str, target: Target) -> Call:
    gate, is_backward = tensors.gate, tensors.grad is not None
    inputs = tensors[: 2 + is_backward]
    is_alike = all((x.shape, x.dtype, x.device) == (gate.shape, gate.dtype, gate.device) for x in inputs)
    if not (is_alike and gate.dtype in HALF_TYPES and gate.dim() == 2 and gate.shape[1] % VECTOR == 0):
        found = ", ".join(f"{tuple(x.shape)} {x.dtype} on {x.device}" for x in inputs)
        raise ValueError(f"The inputs are {found}. Pass like 16-bit matrices, a multiple of {VECTOR} wide.")
    outputs = _outputs(torch.empty(gate.shape, device="meta"), is_backward)
    new = dict(zip(GatedOperands._fields[_INPUTS:], map(NewTensor.like, outputs), strict=False))
    if not gate.numel():
        return Call(new=new)
    if not all(x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0 for x in inputs):
        return Call(substitute=lambda given: GatedOperands(*(copy(x.detach()) for x in given[: 2 + is_backward])))
    options: dict[str, Any] = {"with_transpose": True, "activation": activation, "is_backward": is_backward}
    kernel = QuantizeGated(dtype_name(gate.dtype), dtype_name(_E4M3), SQUARE, True, "both", **options)
    return Call([Launch(kernel, square_params(gate, outputs[:4]))], new)


class _Forward(Rules):
    schema = f"quantize_gated(Tensor gate, Tensor up, str activation) -> ({', '.join(['Tensor'] * 4)})"

    def run(self, args: Args) -> tuple[Tensor, ...]:
        return _run(args.gate, args.up, getattr(args, "grad", None), args.activation)

    def fake(self, args: Args) -> tuple[Tensor, ...]:
        return tuple(_outputs(args.gate, hasattr(args, "grad")))


class _Backward(_Forward):
    schema = (
        f"quantize_gated_backward(Tensor gate, Tensor up, Tensor grad, str activation) -> ({', '.join(['Tensor'] * 8)})"
    )


_GATED = Operator(GatedOperands, _prepare)
_forward, _backward = TorchOperator(_Forward()), TorchOperator(_Backward())
