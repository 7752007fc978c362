"""`torch.ops.cutekit.fused_gemm`, through which torch sees a grouped, gated or quantising product."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.gemm.operands import FUSED_NAMES, FusedOperands
from cutekit.ops._dispatcher import Args, Rules, TorchOperator
from cutekit.ops._tensors import NARROW_TYPES, NO_FP8_GRADIENT, row_elements
from cutekit.ops.gemm._derivatives import COVERED
from cutekit.ops.gemm._operator import NAMED, as_names, split_alpha
from cutekit.ops.gemm.fused import _derivatives
from cutekit.ops.gemm.fused._checks import FusedOptions, check_fused
from cutekit.ops.gemm.fused._choice import FUSED, new_outputs

OUTPUTS = ("out", "out_scale", "pre", "pre_up")
_INPUTS = tuple(name for name in FUSED_NAMES if name not in OUTPUTS)
_OPTIONS = tuple(name for name in FusedOptions._fields if name != "alpha_power")
# Saved programs call the operator by position, so any operand that is not listed here comes after these.
_FIRST_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? offsets=None, Tensor? scale_a=None, Tensor? scale_b=None, Tensor? c=None, "
    "Tensor? bias=None, Tensor? b_up=None, Tensor? scale_b_up=None, Tensor? c_up=None, Tensor? bias_up=None, "
    "Tensor? gather=None, Tensor? row_weights=None, float alpha=1., float beta=1., ScalarType? out_dtype=None, "
    "str? activation=None, bool fast_accum=False, str? config=None, str? form=None, str? quantize=None, "
    "bool keeps_pre=False, int? expected_rows=None"
)
_LATER_OPERANDS = FUSED_NAMES[FUSED_NAMES.index("pre_up") + 1 :]


def run(tensors: FusedOperands, alpha: float, beta: float, options: FusedOptions) -> list[Any]:
    """The `OUTPUTS` for real tensors, with None for those that the product does not have."""
    power, factor = split_alpha(alpha, None)
    done = FusedOperands(*FUSED.run(tensors, (factor, beta), tuple(options._replace(alpha_power=power))))
    return [getattr(done, name) for name in OUTPUTS]


def call(tensors: FusedOperands, alpha: float, beta: float, options: FusedOptions) -> Any:
    """The same as `run`, through the dispatcher. If gradients are recorded, it keeps the activation's argument."""
    dtype = check_fused(tensors, options).dtype
    inputs = {name: getattr(tensors, name) for name in _INPUTS}
    learns = [x is not None and x.requires_grad and x.dtype not in NARROW_TYPES for x in inputs.values()]
    keeps_pre = False
    if torch.is_grad_enabled() and any(learns):
        if tensors.out is not None:
            raise ValueError(
                "A product cannot record gradients when it is given out. Drop out, or use torch.no_grad()."
            )
        why_not = _why_no_gradient(tensors, options.activation, options.quantize)
        if why_not and why_not != NO_FP8_GRADIENT:  # As for a plain product, FP8 is refused only by a backward pass.
            raise ValueError(why_not)
        weighs = tensors.row_weights is not None and tensors.row_weights.requires_grad
        keeps_pre = not why_not and (options.activation is not None or weighs)
    activation, config = as_names(options.activation, options.config)
    named = options._replace(out_dtype=dtype, activation=activation, config=config, keeps_pre=keeps_pre)
    out, scale, *_ = _fused(**inputs, alpha=alpha, beta=beta, **{name: getattr(named, name) for name in _OPTIONS})
    if tensors.out is None:
        return out, scale
    return tensors.out.copy_(out), None if tensors.out_scale is None else tensors.out_scale.copy_(scale)


def _why_no_gradient(tensors: FusedOperands, activation: Any, quantize: str | None) -> str | None:
    if tensors.a.dtype in NARROW_TYPES or quantize:
        return NO_FP8_GRADIENT
    for name, x in tensors.terms._asdict().items():
        if x is not None and name not in COVERED:
            return f"A product has no gradient when it is given the tensor {name}. Detach the inputs."
    if callable(activation):
        return "A product has no gradient for a DSL function. Use a named activation, or detach the inputs."
    return None


def _operands(args: Args) -> FusedOperands:
    return FusedOperands._make(getattr(args, name, None) for name in FUSED_NAMES)


def _options(args: Args) -> FusedOptions:
    options = FusedOptions(**{name: getattr(args, name) for name in _OPTIONS})
    return options._replace(
        activation=NAMED.get(args.activation, args.activation), config=NAMED.get(args.config, args.config)
    )


def _or_empty(outputs: list[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0, dtype=torch.float32) if x is None else x for x in outputs)


class _FusedGemm(Rules):
    """It returns the `OUTPUTS`, and an empty tensor for each that the product does not have."""

    schema = (
        f"fused_gemm({_FIRST_ARGUMENTS}{''.join(f', Tensor? {name}=None' for name in _LATER_OPERANDS)}) "
        "-> (Tensor, Tensor, Tensor, Tensor)"
    )

    def run(self, args: Args) -> tuple[Tensor, ...]:
        return _or_empty(run(_operands(args), args.alpha, args.beta, _options(args)), args.a)

    def fake(self, args: Args) -> tuple[Tensor, ...]:
        options = _options(args)
        outputs = new_outputs(args.a, check_fused(_operands(args), options), options)
        return _or_empty(list(map(outputs.get, OUTPUTS)), args.a)

    def flops(self, args: Args) -> int:
        """Only the GPU knows the groups' sizes, so every row counts."""
        checked = check_fused(_operands(args), options := _options(args))
        shape = checked.shape[1:] if checked.ragged == "k" and args.form == "offsets" else checked.shape
        return 2 * math.prod(shape) * row_elements(args.a) * (1 + options.is_gated)

    def why_no_gradient(self, args: Args) -> str | None:
        return _why_no_gradient(_operands(args), NAMED.get(args.activation), args.quantize)

    def save(self, ctx: Any, args: Args, output: Any) -> Mapping[str, Tensor | None]:
        has = True, False, args.keeps_pre, args.keeps_pre and _options(args).is_gated
        ctx.mark_non_differentiable(*(x for x, is_real in zip(output, has, strict=True) if not is_real))
        return {} if ctx.why_not else _derivatives.save(args, *output[2:])

    def backward(self, saved: Args, needs: set[str], *grads: Any) -> Mapping[str, Tensor]:
        return _derivatives.backward(_fused, saved, needs, grads[0], grads[2:])


_fused = TorchOperator(_FusedGemm())
