"""Operators and elementwise math on register tiles. Types promote as in torch, and tiles broadcast."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import cutlass
from cutlass import Boolean, Float32, Float64, Int64, Numeric, cute

from cutekit.device import ptx
from cutekit.device.ptx import ELEMENT_BYTES, TYPE_BYTES, Value, pairs, select

if TYPE_CHECKING:
    from cutekit.device.tiles._registers import RegisterTile

_SCALARS = (int, float, Numeric)
_LOG2_E = math.log2(math.e)


def _scalar_type(x: Value) -> str:
    if isinstance(x, bool | Boolean):
        return "bool"
    if isinstance(x, int):
        return "int32" if -(2**31) <= x < 2**31 else "int64"
    return "float32" if isinstance(x, float | cutlass.Float) else "int64" if isinstance(x, Int64) else "int32"


def _promoted(operands: Sequence[Any]) -> str:
    """The widest of the tiles' types. A number changes that only if it is of a higher kind, or a wider integer."""
    types = {x.dtype for x in operands if isinstance(x, Arithmetic)}
    scalars = {_scalar_type(x) for x in operands if not isinstance(x, Arithmetic)}
    if floats := types & ELEMENT_BYTES.keys():
        return floats.pop() if len(floats) == 1 else "float64" if "float64" in floats else "float32"
    if "float32" in scalars:
        return "float32"
    integers = (types | scalars) - {"bool"}
    return (
        "bool"
        if not integers
        else integers.pop()
        if len(integers) == 1
        else "int64"
        if "int64" in integers
        else "int32"
    )


def _elementwise(function: Callable[..., Value], operands: Sequence[Any], dtype: str) -> "RegisterTile":
    first, *others = (x for x in operands if isinstance(x, Arithmetic))

    def apply(*elements: Value) -> Value:
        values = iter(elements)
        return function(*(next(values) if isinstance(x, Arithmetic) else x for x in operands))

    return first.map(apply, *others, dtype=dtype)


def _combine(function: Callable[..., Value], operands: Sequence[Any], kind: str = "any") -> Any:
    """`kind` is "any", "number" (bool counts as int32), "real", "integer", "bits" or "compare"."""
    if not all(isinstance(x, (Arithmetic, *_SCALARS)) for x in operands):
        return NotImplemented
    dtype = _promoted(operands)
    if kind in ("integer", "bits") and dtype in ELEMENT_BYTES:
        raise TypeError(f"This operator takes integer or bool tiles, not {dtype}. Convert with .to('int32') first.")
    if kind == "real" and dtype not in ELEMENT_BYTES:
        dtype = "float32"
    if kind in ("number", "integer") and dtype == "bool":
        dtype = "int32"

    def apply(*values: Value) -> Value:
        return function(*(pairs.as_value(x, dtype) for x in values))

    return _elementwise(apply, operands, "bool" if kind == "compare" else dtype)


def _binary(function: Callable[[Value, Value], Value], kind: str = "number") -> tuple[Any, Any, Any]:
    """The plain, the reflected and the in-place method."""

    def in_place(self: Any, other: Any) -> Any:
        if (result := _combine(function, (self, other), kind)) is NotImplemented:
            return result
        if result.dtype in ELEMENT_BYTES and self.dtype not in ELEMENT_BYTES:
            raise TypeError(f"{self} cannot hold a {result.dtype} result. Make it a floating tile.")
        return self.assign(result)

    return lambda a, b: _combine(function, (a, b), kind), lambda a, b: _combine(function, (b, a), kind), in_place


def _math(name: str, single: Callable[[Value], Value] | None = None, double: Any = None) -> Any:
    """A method that applies `single` to float32 elements and `double` to float64 ones, or else `cute.math`'s."""

    def apply(x: Value) -> Value:
        return ((double if isinstance(x, Float64) else single) or getattr(cute.math, name))(x)

    def method(self: Any) -> Any:
        return _combine(apply, (self,), "real")

    method.__name__, method.__doc__ = name, f"The {name} of each element."
    return method


def _approximate(instruction: str) -> Callable[[Value], Value]:
    return lambda x: ptx.ptx(f"{instruction}.f32 $0, $1;", x, returns=[Float32])[0]


def larger(a: Value, b: Value) -> Value:
    """The larger of two values of one type, or NaN if either is."""
    if isinstance(a, Float32):
        return ptx.ptx("max.NaN.f32 $0, $1, $2;", a, b, returns=[Float32])[0]
    return a | b if isinstance(a, Boolean) else select((a > b) | ~(a == a), a, b)


def smaller(a: Value, b: Value) -> Value:
    """The smaller of two values of one type, or NaN if either is."""
    if isinstance(a, Float32):
        return ptx.ptx("min.NaN.f32 $0, $1, $2;", a, b, returns=[Float32])[0]
    return a & b if isinstance(a, Boolean) else select((a < b) | ~(a == a), a, b)


def _absolute(x: Value) -> Value:
    return cute.math.absf(x) if isinstance(x, cutlass.Float) else select(x < 0, -x, x)


class Arithmetic:
    """The operators of `RegisterTile`. `+=` and its like write into the tile's own registers."""

    dtype: str
    map: Callable[..., "RegisterTile"]

    __add__, __radd__, __iadd__ = _binary(operator.add)
    __sub__, __rsub__, __isub__ = _binary(operator.sub)
    __mul__, __rmul__, __imul__ = _binary(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _binary(operator.truediv, "real")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(operator.floordiv, "integer")
    __mod__, __rmod__, __imod__ = _binary(lambda a, b: a - a // b * b, "integer")
    __lshift__, __rlshift__, __ilshift__ = _binary(operator.lshift, "integer")
    __rshift__, __rrshift__, __irshift__ = _binary(operator.rshift, "integer")
    __and__, __rand__, __iand__ = _binary(operator.and_, "bits")
    __or__, __ror__, __ior__ = _binary(operator.or_, "bits")
    __xor__, __rxor__, __ixor__ = _binary(operator.xor, "bits")
    __lt__, __gt__, _ = _binary(operator.lt, "compare")
    __le__, __ge__, _ = _binary(operator.le, "compare")
    __eq__ = _binary(operator.eq, "compare")[0]
    __ne__ = _binary(lambda a, b: ~(a == b), "compare")[0]  # noqa: SIM201  # This one is true of a NaN.
    __hash__ = object.__hash__

    exp2 = _math("exp2", ptx.exp2)
    exp = _math("exp", lambda x: ptx.exp2(x * _LOG2_E))
    log2, log, sqrt, tanh, erf, sin, cos = map(_math, ("log2", "log", "sqrt", "tanh", "erf", "sin", "cos"))
    floor, ceil, round = _math("floor"), _math("ceil"), _math("roundeven")
    rsqrt = _math("rsqrt", _approximate("rsqrt.approx"))
    reciprocal = _math("reciprocal", _approximate("rcp.approx"), lambda x: 1.0 / x)
    sigmoid = _math(
        "sigmoid", lambda x: ptx.reciprocal(1.0 + ptx.exp2(x * -_LOG2_E)), lambda x: 1.0 / (1.0 + cute.math.exp(-x))
    )

    def __bool__(self) -> bool:
        if self.dtype == "bool":
            raise TypeError("A mask has a truth value for each element. Use where(mask, x, y), or & and | on masks.")
        return True

    def __neg__(self) -> "RegisterTile":
        return _combine(operator.neg, (self,), "number")

    def __invert__(self) -> "RegisterTile":
        return self ^ (True if self.dtype == "bool" else 255 if self.dtype == "uint8" else -1)

    def __pow__(self, exponent: Any) -> "RegisterTile":
        if isinstance(exponent, int) and 1 <= exponent <= 4:
            return _combine(lambda x: math.prod([x] * (exponent - 1), start=x), (self,), "number")
        return _combine(cute.math.pow, (self, exponent), "real")

    def abs(self) -> "RegisterTile":
        """The magnitude of each element."""
        return _combine(_absolute, (self,), "number")

    __abs__ = abs

    def clamp(self, low: Any = None, high: Any = None) -> "RegisterTile":
        """Each element limited to a range, whose ends are numbers, tiles or None."""
        raised = maximum(self, self if low is None else low)
        return raised if high is None else minimum(raised, high)


def _pick(function: Callable[[Value, Value], Value], a: Any, b: Any) -> Any:
    if not all(isinstance(x, (Arithmetic, *_SCALARS)) for x in (a, b)):
        raise TypeError(f"Cannot compare a {type(a).__name__} with a {type(b).__name__}. Pass tiles or numbers.")
    if isinstance(a, Arithmetic) or isinstance(b, Arithmetic):
        return _combine(function, (a, b))
    dtype = "float64" if isinstance(a, Float64) or isinstance(b, Float64) else _promoted((a, b))
    return function(pairs.as_value(a, dtype), pairs.as_value(b, dtype))


def maximum(a: Any, b: Any) -> Any:
    """The larger of two register tiles or numbers, element by element. A NaN wins."""
    return _pick(larger, a, b)


def minimum(a: Any, b: Any) -> Any:
    """The smaller of two register tiles or numbers, element by element. A NaN wins."""
    return _pick(smaller, a, b)


def where(mask: Any, if_true: Any, if_false: Any) -> Any:
    """`if_true` where `mask` holds and `if_false` elsewhere. Each is a register tile or a number."""
    operands = mask, if_true, if_false
    if not all(isinstance(x, (Arithmetic, *_SCALARS)) for x in operands):
        raise TypeError(f"where cannot take {[type(x).__name__ for x in operands]}. Pass register tiles or numbers.")
    if _promoted([mask]) != "bool":
        raise TypeError(f"The mask is {_promoted([mask])}. Pass a comparison, such as tile > 0.")
    if not any(isinstance(x, Arithmetic) for x in operands):
        return select(*operands)
    dtype = _promoted(operands[1:])
    return _elementwise(lambda m, *values: select(m, *(pairs.as_value(x, dtype) for x in values)), operands, dtype)


def accumulator_type(dtype: str) -> str:
    """The type in which elements of `dtype` are added up."""
    return dtype if TYPE_BYTES[dtype] >= 4 else "float32" if dtype in ELEMENT_BYTES else "int32"
