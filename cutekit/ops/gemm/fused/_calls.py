"""From the public calls' arguments to a run: straight to the kernel, or through torch's dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.gemm.fusion import GATES
from cutekit._kernels.gemm.operands import BLOCKS, FUSED_NAMES, NAMES, FusedOperands
from cutekit.ops._call_path import needs_dispatcher
from cutekit.ops._tensors import as_number, check_dense
from cutekit.ops.gemm._block_scaled import separate_scales
from cutekit.ops.gemm._operator import split_alpha
from cutekit.ops.gemm.fused import _operator
from cutekit.ops.gemm.fused._checks import FusedOptions, split_halves
from cutekit.ops.gemm.fused._choice import FUSED, Selection, select
from cutekit.runtime import Target

_OUT, _OUT_SCALE = (FUSED_NAMES.index(name) for name in ("out", "out_scale"))
_OR_A_SCALE = ", or a float32 tensor as scale_a or scale_b"
_WIDE_TYPES = (torch.float32, torch.float64)


def is_fused(b: Any, activation: Any, quantize: Any) -> bool:
    """Whether a call of `gemm` is for this package."""
    return quantize is not None or type(activation) is str and activation in GATES or type(b) is tuple


def _two(name: str, given: Any) -> tuple[Any, Any]:
    if type(given) is not tuple:
        return given, None
    if len(given) != 2 or not all(isinstance(x, Tensor) for x in given):
        raise TypeError(
            f"{name} is a tuple of {[type(x).__name__ for x in given]}. Pass one tensor, or a pair of them."
        )
    return given


def _operands(operands: Sequence[Any], routing: Sequence[Any] = (None, None, None)) -> tuple[Any, ...]:
    """The `FusedOperands`, as a plain tuple, which is quicker to make. `routing` is offsets, gather and row weights."""
    a, b, out, scale_a, scale_b, c, bias, blocks_a, blocks_b, *later = operands
    (b, b_up), (scale_b, scale_b_up), (out, out_scale) = _two("b", b), _two("scale_b", scale_b), _two("out", out)
    (c, c_up), (bias, bias_up) = _two("c", c), _two("bias", bias)
    blocks_b, blocks_b_up = _two("scale_b", blocks_b)
    return (
        a,
        b,
        out,
        scale_a,
        scale_b,
        c,
        bias,
        b_up,
        scale_b_up,
        c_up,
        bias_up,
        *routing,
        out_scale,
        None,
        None,
        blocks_b_up,
        blocks_a,
        blocks_b,
        *later,
    )


def _normalize(given: tuple[Any, ...], alpha: Any, beta: Any, quantize: Any) -> tuple[FusedOperands, float, float]:
    """Folds scales that are Python numbers into alpha, and drops `c` if beta is 0."""
    alpha, beta = as_number("alpha", alpha, _OR_A_SCALE), as_number("beta", beta, _OR_A_SCALE)
    named = FusedOperands(*given)._asdict()
    for name in ("scale_a", "scale_b"):
        if named[name] is not None and not isinstance(named[name], Tensor):
            alpha, named[name] = alpha * as_number(name, named[name], _OR_A_SCALE), None
    if not beta:
        named["c"] = named["c_up"] = None
    check_dense(named, required=("a", "b"))
    if named["out"] is not None and (named["out_scale"] is None) != (quantize is None):
        raise TypeError("out must be a pair (q, scale) if quantize is given, and else one tensor.")
    return FusedOperands(**named), alpha, beta


def product(
    operands: tuple[Any, ...],
    routing: tuple[Any, Any, Any],
    alpha: Any,
    beta: Any,
    options: tuple[Any, ...],
    form: Any = None,
    expected_rows: Any = None,
) -> Any:
    """`operands` are in the order of `Operands`, as the caller has passed them.

    `options` are out_dtype, activation, fast_accum, config and quantize.
    """
    given, (*plain, quantize) = _operands(operands, routing), options
    if type(alpha) is type(beta) is float and (beta or operands[5] is None):
        power, factor = (0, alpha) if alpha == 1.0 else split_alpha(alpha, None)
        if done := FUSED.repeat(given, (factor, beta), (*plain, power, form, quantize, False, expected_rows)):
            return done[_OUT] if quantize is None else (done[_OUT], done[_OUT_SCALE])
    tensors, alpha, beta = _normalize(given, alpha, beta, quantize)
    named = FusedOptions(*plain, 0, form, quantize, False, expected_rows)  # type: ignore[call-arg]
    out, scale, *_ = (_operator.call if needs_dispatcher(tensors) else _operator.run)(tensors, alpha, beta, named)
    return out if quantize is None else (out, scale)


def dense(gemm: Callable[..., Any], operands: tuple[Any, ...], alpha: Any, beta: Any, options: tuple[Any, ...]) -> Any:
    """`gemm`'s own gated and quantising products. The arguments are as for `product`."""
    a, b, out, *terms = operands
    if isinstance(a, Tensor) and a.dim() == 1:
        row = None if out is None else tuple(x[..., None, :] for x in out) if type(out) is tuple else out[..., None, :]
        result = dense(gemm, (a[None], b, row, *terms), alpha, beta, options)
        squeezed = tuple(x.squeeze(-2) for x in result) if type(result) is tuple else result.squeeze(-2)
        return squeezed if out is None else out
    if isinstance(a, Tensor) and a.dtype in _WIDE_TYPES and options[-1] is None:
        return _in_two_products(gemm, *_normalize(_operands(operands), alpha, beta, None), options)
    return product(operands, (None, None, None), alpha, beta, options)


def _in_two_products(gemm: Callable[..., Any], tensors: FusedOperands, alpha: float, beta: float, options: Any) -> Any:
    """float32 and float64 have a kernel that holds one tile of sums, so it computes each half by itself."""
    out_dtype, activation, _, config, _ = options
    named = FusedOptions(activation=activation)
    views, out, common = split_halves(tensors, named), tensors.out, {"alpha": alpha, "beta": beta, "config": config}
    gate = gemm(views.a, views.b, activation=named.elementwise, **views.terms._asdict(), **common)
    result = gate * gemm(views.a, views.b_up, **views.up_terms._asdict(), **common)
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}. Pass one of the product's, {tuple(result.shape)}.")
    return result.to(out_dtype or result.dtype) if out is None else out.copy_(result)


def preview(target: Target, a: Any, b: Any, offsets: Any = None, **keywords: Any) -> tuple[Selection, tuple[str, ...]]:
    """What a call with these arguments would launch, and the operands that it would first replace.

    It takes the keywords of `gemm` or `grouped_gemm`, on any device, and `keeps_pre` for a call that records gradients.
    """
    get, counts = keywords.get, keywords.get("counts")
    form = "counts" if counts is not None else "offsets" if offsets is not None else None
    routing = offsets if counts is None else counts, get("gather"), get("row_weights")
    scales = separate_scales(a, b, get("scale_a"), get("scale_b"), form is not None)
    named = keywords | dict(zip(("scale_a", "scale_b", *BLOCKS), scales, strict=False))
    given = _operands((a, b, *map(named.get, NAMES[2:])), routing)
    tensors, alpha, _ = _normalize(given, get("alpha", 1.0), get("beta", 1.0), get("quantize"))
    options = FusedOptions(**{name: keywords[name] for name in FusedOptions._fields if name in keywords})
    options, replaced = options._replace(alpha_power=split_alpha(alpha, None)[0], form=form), list[str]()  # type: ignore[arg-type]
    while stand_ins := (chosen := select(tensors, options, target)).stand_ins:
        tensors, replaced = stand_ins.replace(tensors, False), [*replaced, *stand_ins.names]
    return chosen, tuple(dict.fromkeys(replaced))
