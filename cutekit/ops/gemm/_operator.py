"""`torch.ops.cutekit.gemm`, through which autograd, torch.func and torch.compile see a product."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.gemm.operands import BLOCKS, NAMES, Operands
from cutekit.device.epilogue import FLOAT32_RANGE
from cutekit.ops._dispatcher import Args, Rules, TorchOperator
from cutekit.ops._tensors import NARROW_TYPES, NO_FP8_GRADIENT, row_elements
from cutekit.ops.gemm import _derivatives
from cutekit.ops.gemm._block_scaled import is_flat
from cutekit.ops.gemm._checks import check
from cutekit.ops.gemm._choice import GEMM

NAMED: dict[str, Any] = {}  # An operator's arguments cannot hold functions or configs, so they hold their names.
_OUT = Operands._fields.index("out")
# Saved programs call the operator by position, so any operand that is not listed here comes after these.
_FIRST_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? scale_a=None, Tensor? scale_b=None, Tensor? c=None, Tensor? bias=None, "
    "float alpha=1., float beta=1., ScalarType? out_dtype=None, str? activation=None, bool fast_accum=False, "
    "str? config=None"
)
_LATER_OPERANDS = NAMES[NAMES.index("bias") + 1 :]


def split_alpha(alpha: float, dtype: torch.dtype | None) -> tuple[int, float]:
    """The epilogue's `alpha_power` and the number to pass to it, for operands of `dtype`."""
    if alpha and dtype is not torch.float64 and not FLOAT32_RANGE[0] <= abs(alpha) <= FLOAT32_RANGE[1]:
        return 2, math.copysign(math.sqrt(abs(alpha)), alpha)
    return int(alpha != 1.0), alpha


def run(tensors: Operands, alpha: float, beta: float, *options: Any) -> Tensor:
    """The product of real tensors. `options` are out_dtype, activation, fast_accum and config."""
    power, factor = split_alpha(alpha, tensors.a.dtype)
    return GEMM.run(tensors, (factor, beta), (*options, power))[_OUT]


def call(
    tensors: Operands, alpha: float, beta: float, out_dtype: Any, activation: Any, fast_accum: bool, config: Any
) -> Tensor:
    """The same as `run`, through the dispatcher."""
    result = check(tensors, out_dtype, activation)
    if torch.is_grad_enabled():
        _check_gradients(tensors, activation)
    activation, config = as_names(activation, config)
    inputs = {name: x for name, x in zip(NAMES, tensors, strict=True) if name != "out"}
    options = {"out_dtype": result.dtype, "activation": activation, "fast_accum": fast_accum, "config": config}
    product = _gemm(**inputs, alpha=alpha, beta=beta, **options)
    return product if tensors.out is None else tensors.out.copy_(product)


def as_names(activation: Any, config: Any) -> tuple[str | None, str | None]:
    """The strings under which `NAMED` holds a DSL function and a config."""
    if callable(activation):
        from cutekit.ops.gemm._names import name_function

        activation = name_function(activation, id(activation))
    if not (config is None or isinstance(config, str)):
        from cutekit.ops.gemm._names import name_config

        config = name_config(config)
    return activation, config


def _check_gradients(tensors: Operands, activation: Any) -> None:
    """Refuses at once what a backward pass would refuse later.

    FP8 operands are let through: they require a gradient whenever they were quantised from a parameter, in programs
    that never ask for one too. So does an `out` that such a product was written to before.
    """
    out, is_fp8 = tensors.out, tensors.a.dtype in NARROW_TYPES
    inputs = [x for name, x in zip(NAMES, tensors, strict=True) if name != "out" and x is not None]
    needs_gradient = any(x.requires_grad and x.dtype not in NARROW_TYPES for x in inputs)
    if out is not None and (needs_gradient or out.requires_grad and out.is_leaf):
        raise ValueError("gemm cannot record gradients when it is given out. Drop out, or use torch.no_grad().")
    if needs_gradient and not is_fp8 and (why_not := _why_no_gradient(tensors, activation)):
        raise ValueError(why_not)


def _why_no_gradient(tensors: Operands, activation: Any) -> str | None:
    if tensors.a.dtype in NARROW_TYPES:
        return NO_FP8_GRADIENT
    for name, x in zip(NAMES, tensors, strict=True):
        if x is not None and name not in (*_derivatives.COVERED, "out"):
            return f"gemm has no gradient when it is given the tensor {name}. Detach the inputs."
    if callable(activation):
        return "gemm has no gradient for a DSL function. Use a named activation, or detach the inputs."
    return None


def _operands(args: Args) -> Operands:
    return Operands._make(getattr(args, name, None) for name in NAMES)


class _Gemm(Rules):
    schema = f"gemm({_FIRST_ARGUMENTS}{''.join(f', Tensor? {name}=None' for name in _LATER_OPERANDS)}) -> Tensor"

    def run(self, args: Args) -> Tensor:
        activation, config = NAMED.get(args.activation, args.activation), NAMED.get(args.config, args.config)
        return run(_operands(args), args.alpha, args.beta, args.out_dtype, activation, args.fast_accum, config)

    def fake(self, args: Args) -> Tensor:
        result = check(_operands(args), args.out_dtype, None)
        return args.a.new_empty(result.shape, dtype=result.dtype)

    def flops(self, args: Args) -> int:
        return 2 * math.prod(check(_operands(args), args.out_dtype, None).shape) * row_elements(args.a)

    def why_no_gradient(self, args: Args) -> str | None:
        return _why_no_gradient(_operands(args), NAMED.get(args.activation))

    def save(self, ctx: Any, args: Args, output: Tensor) -> Mapping[str, Tensor | None]:
        return {} if ctx.why_not else _derivatives.save(args, output)

    def backward(self, saved: Args, needs: set[str], *grads: Any) -> Mapping[str, Tensor]:
        return _derivatives.backward(_gemm, saved, needs, grads[0])

    def jvp(self, saved: Args, tangents: Args) -> Tensor:
        return _derivatives.jvp(_gemm, saved, tangents)

    def vmap(self, call: Callable[..., Any], args: Args, batched: set[str], size: int) -> Tensor:
        """The mapped dimension becomes the product's outermost batch dimension, so that one launch does it all."""
        values = dict(vars(args))
        rank = max(values[name].dim() - (name in batched) for name in "ab")
        for name in batched:
            is_blocked = name in BLOCKS and is_flat(name, values[name], args.a, args.b.shape[-1])
            values[name] = values[name][(slice(None), *[None] * (rank + 1 - is_blocked - values[name].dim()))]
        if not batched & {"a", "b"}:
            values["a"] = args.a.expand(size, *[1] * (rank - args.a.dim()), *args.a.shape)
        return call(*values.values())


_gemm = TorchOperator(_Gemm())
