"""`cutekit.gemm`: its arguments in all the forms that callers pass them, and the choice of a way to run it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.gemm.base import GemmConfig
from cutekit._kernels.gemm.operands import BLOCKS, NAMES, Operands
from cutekit.ops._call_path import needs_dispatcher
from cutekit.ops._tensors import as_number, check_dense
from cutekit.ops.gemm import _operator, fused
from cutekit.ops.gemm._block_scaled import separate_scales
from cutekit.ops.gemm._checks import SCALES
from cutekit.ops.gemm._choice import GEMM

Halves = Tensor | tuple[Tensor, Tensor]
_OUT = Operands._fields.index("out")
_OR_A_SCALE = ", or a float32 tensor as scale_a or scale_b"


def gemm(
    a: Tensor,
    b: Halves,
    *,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    c: Halves | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Halves | None = None,
    activation: str | Callable[[Any], Any] | None = None,
    scale_a: Tensor | float | None = None,
    scale_b: Halves | float | None = None,
    fast_accum: bool = False,
    config: GemmConfig | str | None = None,
    quantize: str | None = None,
) -> Any:
    """Returns `activation(alpha * a @ b + beta * c + bias)`, summed in float32 or wider and rounded once.

    Args:
        a, b: (..., M, K) and (..., K, N) as in `torch.matmul`, with any strides. float32 uses TF32 only if
            `torch.backends.cuda.matmul.fp32_precision` allows it.
        out: where to put the result. It may be `c` itself, but overlap no other input.
        out_dtype: float16, bfloat16 or float32, except that float64 operands give float64. The default is the
            operands' type, or bfloat16 for FP8.
        c, bias: anything that broadcasts to the result. With `beta=0`, `c` is not read.
        activation: "relu", "gelu", "gelu_tanh", "silu", or a DSL function from one Float32 to another. With
            "swiglu", "geglu" or "geglu_tanh", `b`'s columns are [gate | up] and the result is half as wide; `b`, `c`,
            `bias` and `scale_b` may then each be a pair of tensors, `(gate, up)`.
        scale_a, scale_b: factors of `a` and `b`: scalars; (M, 1) and (1, N); or, for FP8, (M, ⌈K/128⌉) with
            (⌈K/128⌉, ⌈N/128⌉) or (⌈K/128⌉, N). On Blackwell, also MX's (M, K/32) and (K/32, N) in float8_e8m0fnu, or
            NVFP4's (M, K/16) and (K/16, N) in float8_e4m3fn; either may be flat, from `cutekit.to_blocked`, and may
            come in a pair with a second-level scale. FP4 operands are (M, K/2) and (K/2, N) in float4_e2m1fn_x2.
        fast_accum: leaves FP8 sums in the tensor cores, which lose accuracy as K grows.
        config: None for the cost model's choice, "autotune", or a `cutekit.gemm_sm90.Config` or its sm100 twin.
        quantize: "1x128" returns `(q, scale)` in FP8 instead, as `cutekit.quantize` would. `out` is then such a pair.
    """
    blocks_a = blocks_b = None
    if scale_b is not None:
        scale_a, scale_b, blocks_a, blocks_b = separate_scales(a, b, scale_a, scale_b)
    given = a, b, out, scale_a, scale_b, c, bias, blocks_a, blocks_b  # the `Operands`; a plain tuple is quicker to make
    if type(alpha) is type(beta) is float and (beta or c is None) and quantize is None:
        power, factor = (0, alpha) if alpha == 1.0 else _operator.split_alpha(alpha, getattr(a, "dtype", None))
        if done := GEMM.repeat(given, (factor, beta), (out_dtype, activation, fast_accum, config, power)):
            return done[_OUT]
    if fused.is_fused(b, activation, quantize):
        return fused.dense(gemm, given, alpha, beta, (out_dtype, activation, fast_accum, config, quantize))
    tensors, alpha, beta = normalize(Operands(*given), alpha, beta)
    tensors, added = as_matrices(tensors)
    call = _operator.call if needs_dispatcher(tensors) else _operator.run
    product = call(tensors, alpha, beta, out_dtype, activation, fast_accum, config)
    return out if out is not None else product.squeeze(added) if added else product


def normalize(tensors: Operands, alpha: Any, beta: Any) -> tuple[Operands, float, float]:
    """Folds scales that are Python numbers into alpha, and drops `c` if beta is 0."""
    alpha, beta = as_number("alpha", alpha, _OR_A_SCALE), as_number("beta", beta, _OR_A_SCALE)
    named = dict(zip(NAMES, tensors, strict=True))
    for name in SCALES:
        if named[name] is not None and not isinstance(named[name], Tensor):
            alpha, named[name] = alpha * as_number(name, named[name], _OR_A_SCALE), None
    if not beta:
        named["c"] = None
    check_dense(named, required=("a", "b"))
    return Operands(**named), alpha, beta


def as_matrices(tensors: Operands) -> tuple[Operands, tuple[int, ...]]:
    """Makes a vector `a` one row and a vector `b` one column. Also returns the dimensions that the result gained."""
    a, b = tensors.a, tensors.b
    added = (-1,) * (b.dim() == 1) + (-2,) * (a.dim() == 1)
    if not added:
        return tensors, added
    named = dict(zip(NAMES, tensors, strict=True))
    for dim in added:
        for name, x in list(named.items()):
            if name not in ("a", "b", *SCALES, *BLOCKS) and x is not None and x.dim() >= -dim - 1:
                named[name] = x.unsqueeze(dim)
    named["a"], named["b"] = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    return Operands(**named), added
