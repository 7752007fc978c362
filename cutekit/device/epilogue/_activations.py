"""Elementwise functions of a float32, accurate to about 1e-7 of their argument, and their float64 twins."""

import math
from collections.abc import Callable

from cutlass import Float32, Float64, cute

from cutekit.device.ptx import Value, exp2, fabs, ptx, reciprocal, select

_LOG2_E = math.log2(math.e)
# Abramowitz and Stegun, formula 7.1.26: erfc(x) = t·polynomial(t)·exp(-x²), where t = 1 / (1 + px).
_ERFC_P = 0.3275911
_ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715 * _TANH_SCALE


def _relu(x: Value) -> Value:
    return ptx("max.NaN.f32 $0, $1, 0f00000000;", x, returns=[Float32])[0]


def _sigmoid(x: Value) -> Value:
    return reciprocal(1.0 + exp2(x * -_LOG2_E))


def _normal_cdf(x: Value) -> Value:
    t = reciprocal(1.0 + fabs(x) * (_ERFC_P / math.sqrt(2)))
    tail = 0.5 * _ERFC_POLYNOMIAL[0] * t
    for coefficient in _ERFC_POLYNOMIAL[1:]:
        tail = (tail + 0.5 * coefficient) * t
    tail = tail * _bell(x)
    return select(x > 0.0, 1.0 - tail, tail)


def _bell(x: Value) -> Value:
    return exp2(x * x * (-0.5 * _LOG2_E))


def _tanh_cdf(x: Value) -> Value:
    return _sigmoid(x * (_TANH_SCALE + x * x * _TANH_CUBIC))


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": _relu,
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_tanh": lambda x: x * _tanh_cdf(x),
    "silu": lambda x: x * _sigmoid(x),
}


def activate_with_slope(activation: str, x: Value) -> tuple[Value, Value]:
    """The value and the derivative of "silu", "gelu" or "gelu_tanh", each of which is `x` times a share of it."""
    if activation == "gelu":
        share, growth = _normal_cdf(x), _bell(x) * math.sqrt(0.5 / math.pi)
    elif activation == "gelu_tanh":
        share = _tanh_cdf(x)
        growth = share * (1.0 - share) * (_TANH_SCALE + x * x * (3 * _TANH_CUBIC))
    elif activation == "silu":
        share = _sigmoid(x)
        growth = share * (1.0 - share)
    else:
        raise ValueError(f'activation is {activation!r}. Use "silu", "gelu" or "gelu_tanh".')
    return x * share, share + x * growth


def _times_sigmoid(x: Value, argument: Value) -> Value:
    return x / (1.0 + cute.math.exp(-argument))


_DOUBLE_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": lambda x: select(x < 0.0, 0.0, x),
    "gelu": lambda x: x * (0.5 + 0.5 * cute.math.erf(x * Float64(math.sqrt(0.5)))),
    "gelu_tanh": lambda x: _times_sigmoid(x, x * (1.0 + x * x * Float64(0.044715)) * Float64(math.sqrt(8 / math.pi))),
    "silu": lambda x: _times_sigmoid(x, x),
}


def activate(activation: str | Callable[[Value], Value], x: Value) -> Value:
    """A named activation or a DSL function, in the precision of `x`."""
    kind, table = (Float64, _DOUBLE_ACTIVATIONS) if isinstance(x, Float64) else (Float32, ACTIVATIONS)
    if isinstance(activation, str):
        return kind(table[activation](x))
    try:
        return kind(activation(x))
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"The activation {activation!r} failed inside the kernel, where it gets one {kind.__name__} and cannot "
            f"call torch: {error}\nUse one of {', '.join(map(repr, table))}, or write it with operators and cute.math."
        ) from error
