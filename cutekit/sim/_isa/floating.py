"""Floating-point arithmetic, and conversions between all types."""

import functools
from collections.abc import Callable

import numpy as np

from cutekit.sim import _floats
from cutekit.sim._decode import Instruction, Step, instruction
from cutekit.sim._isa.elementwise import compute, test
from cutekit.sim._isa.integer import COMPARISONS
from cutekit.sim._values import ALL, FLOATS, S32, TYPES, U32, UNSIGNED, Array, Type, interleave

Function = Callable[..., Array]

# Each with its number of operands. The approximate instructions are rounded correctly here.
_ARITHMETIC: dict[str, tuple[int, Function]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "mul": (2, np.multiply),
    "div": (2, np.divide),
    "fma": (3, lambda a, b, c: a * b + c),
    "mad": (3, lambda a, b, c: a * b + c),
    "neg": (1, np.negative),
    "abs": (1, np.abs),
    "copysign": (2, lambda a, b: np.copysign(b, a)),
    "rcp": (1, np.reciprocal),
    "sqrt": (1, np.sqrt),
    "rsqrt": (1, lambda a: 1 / np.sqrt(a)),
    "ex2": (1, np.exp2),
    "lg2": (1, np.log2),
    "sin": (1, np.sin),
    "cos": (1, np.cos),
    "tanh": (1, np.tanh),
}
_CLASSES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
}


def _encoder(i: Instruction, kind: Type, rounding: str, flushes: bool) -> Function | None:
    """From results to bit patterns, if qualifiers clamp them or round them in an unusual way."""
    to_unit, relu, finite, name = i.take("sat"), i.take("relu"), bool(i.take("satfinite")), kind.element

    def encode(values: Array) -> Array:
        if to_unit:
            values = np.fmin(np.fmax(values, 0), 1)
        if relu:
            values = np.maximum(values, 0)
        return _floats.encode(_floats.flush(values, name) if flushes else values, name, rounding or "rn", finite)

    return encode if to_unit or relu or finite or flushes or rounding not in ("", "rn") else None


def _flushing(function: Function, kind: Type) -> Function:
    return lambda *args: function(*[_floats.flush(arg, kind.element) for arg in args])


def _widened(name: str, kind: Type, rounding: str) -> Function:
    """The operation with more bits, so that only the last rounding counts."""
    plain = _ARITHMETIC[name][1]
    if kind.element == "f64":
        return lambda a, *rest: plain(a.astype(np.longdouble), *rest)
    add = _add_near_ties if kind.element == "f32" and rounding == "rn" else _add_to_odd
    if rounding == "rm":  # Terms that cancel then give -0.
        add = lambda a, b: -_add_to_odd(-a, -b)  # noqa: E731
    sums: dict[str, Function] = {"add": add, "sub": lambda a, b: add(a, -b)}
    function = (lambda a, b, c: add(a * b, c)) if name in ("fma", "mad") else sums.get(name, plain)
    return lambda a, *rest: function(a.astype(np.float64), *rest)


def _add_to_odd(a: Array, b: Array) -> Array:
    """A float64 sum whose last bit is set if it is inexact, which is all that a second rounding needs to know."""
    total = a + b
    part = total - a
    lost = (a - (total - part)) + (b - part)
    moves = (np.abs(lost) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(moves, np.nextafter(total, lost * np.inf), total)


def _add_near_ties(a: Array, b: Array) -> Array:
    """Cheaper: rounding to the nearest float32 goes wrong only if the float64 sum lies halfway between two."""
    total = a + b
    return _add_to_odd(a, b) if 2**28 in (total.view(np.uint32)[::2] & 2**29 - 1).tolist() else total


@instruction(*_ARITHMETIC, types=FLOATS)
def _arithmetic(i: Instruction) -> Step:
    i.ignore("approx", "full")
    rounding, flushes, kind = i.take(*_floats.ROUNDINGS), bool(i.take("ftz")), i.type()
    count, function = _ARITHMETIC[i.name]
    narrow = FLOATS.get(i.take("f16", "bf16"), kind)  # Blackwell takes all operands but the last in 16 bits.
    if count == 3 or rounding not in ("", "rn"):
        function = _widened(i.name, kind, rounding)
    if flushes and i.name != "ex2":  # That gives 1 for a subnormal number either way.
        function = _flushing(function, kind)
    return compute(i, kind, [narrow] * (count - 1) + [kind], function, encode=_encoder(i, kind, rounding, flushes))


@instruction("min", "max", types=FLOATS)
def _extreme(i: Instruction) -> Step:
    keeps_nan, flushes, by_size, xor_sign = i.take("NaN"), i.take("ftz"), i.take("abs"), i.take("xorsign")
    kind = i.type()
    pick = {"min": (np.fmin, np.minimum), "max": (np.fmax, np.maximum)}[i.name][bool(keeps_nan)]

    def function(*args: Array) -> Array:
        values = [np.abs(arg) for arg in args] if by_size else args
        result = functools.reduce(pick, values)
        if np.count_nonzero(result) < len(result):  # NumPy takes the two zeros for equal; PTX does not.
            zero = -0.0 if i.name == "min" else 0.0
            for value in values:
                result[(result == 0) & (value == 0) & (np.signbit(value) == np.signbit(zero))] = zero
        return np.where(np.signbit(args[0]) ^ np.signbit(args[1]), -result, result) if xor_sign else result

    return compute(i, kind, [kind] * (len(i.operands) - 1), _flushing(function, kind) if flushes else function)


def _comparison(i: Instruction) -> tuple[Function, Type]:
    name = i.need(*COMPARISONS, *(f"{name}u" for name in COMPARISONS), "num", "nan")
    flushes, kind = i.take("ftz"), FLOATS[i.qualifiers.pop()]

    def holds(a: Array, b: Array) -> Array:
        if name in COMPARISONS and name != "ne":
            return COMPARISONS[name](a, b)
        unordered = np.isnan(a) | np.isnan(b)
        if name in ("num", "nan"):
            return unordered == (name == "nan")
        return (a != b) & ~unordered if name == "ne" else COMPARISONS[name[:2]](a, b) | unordered

    return _flushing(holds, kind) if flushes else holds, kind


@instruction("setp", types=FLOATS)
def _compare(i: Instruction) -> Step:
    holds, kind = _comparison(i)
    if kind.packed == 1:
        return test(i, [kind, kind], holds)
    # `p|q` get the comparisons of the low and the high halves.
    targets, halves = i.names(0), []
    for half, target in enumerate(targets):
        i.operands = [target, *i.operands[1:]]
        halves.append(test(i, [kind, kind], lambda a, b, half=half: holds(a, b)[half::2]))
    return lambda w: [step(w) for step in halves]


@instruction("set", types=FLOATS)
def _compare_to_value(i: Instruction) -> Step:
    holds, kind = _comparison(i)
    result = i.type()
    if result.is_float:
        return compute(i, result, [kind, kind], lambda a, b: holds(a, b).astype(np.float32))
    ones = np.dtype(f"i{result.bits // kind.packed // 8}")
    return compute(i, result, [kind, kind], lambda a, b: (-holds(a, b).astype(ones)).view(result.dtype))


@instruction("testp")
def _classify(i: Instruction) -> Step:
    holds = _CLASSES[i.need(*_CLASSES)]
    return test(i, [i.type()], holds)


@instruction("cvt")
def _convert(i: Instruction) -> Step:
    if i.take("rs"):
        return _round_stochastically(i)
    if i.take("scaled::n2::ue8m0"):
        return _widen_and_scale(i)
    to_integer = _floats.ROUNDINGS.get(i.take("rni", "rzi", "rmi", "rpi")[:2])
    rounding, flushes = i.take(*_floats.ROUNDINGS), bool(i.take("ftz"))
    result, source = i.type(), i.type()
    if not result.is_float:
        saturates = i.take("sat") or source.is_float
        if not saturates:
            # The short cut holds unless a register is wider than its type.
            fits = i.slots.bits[i.source(1, source)] == source.bits and i.slots.bits[i.target()] == result.bits
            return compute(i, result, [source], lambda a: a, (lambda a: a) if fits else None)
        return compute(i, result, [source], lambda a: _saturate(to_integer(a) if to_integer else a, result))

    def function(a: Array, low: Array | None = None) -> Array:
        if low is not None:  # The first operand goes to the high half.
            a = interleave((low, a))
        elif not source.is_float:
            a = a.astype(np.longdouble if source.bits == 64 else np.float64)
        if flushes and source.name == "f32":
            a = _floats.flush(a, "f32")
        return to_integer(a) if to_integer else a

    encode = _encoder(i, result, rounding, flushes and result.name == "f32")
    return compute(i, result, [source] * (result.packed // source.packed), function, encode=encode)


def _round_stochastically(i: Instruction) -> Step:
    """Random bits are added to those that rounding drops, and a carry rounds away from zero."""
    result, _ = FLOATS[i.need("f16x2", "bf16x2")], i.need("f32")
    dropped = 2 ** (23 - _floats.FORMATS[result.element].fraction_bits) - 1

    def function(high: Array, low: Array, random: Array) -> Array:
        patterns = interleave((low, high))
        moved = (patterns + (random.view(np.uint16) & dropped) & ALL - dropped).view(np.float32)
        return np.where(np.isfinite(patterns.view(np.float32)), moved, patterns.view(np.float32))

    return compute(i, result, [U32] * 3, function, encode=_encoder(i, result, "", False))


def _widen_and_scale(i: Instruction) -> Step:
    """s2f6 is a signed byte that counts 64ths."""
    i.need("rn")
    result, source = FLOATS[i.need("bf16x2")], i.need("e2m1x2", "s2f6x2")

    def function(pair: Array, scales: Array) -> Array:
        values = _floats.decode(pair, "e2m1") if source == "e2m1x2" else pair.view(np.int8) / 64
        return values * _floats.decode(scales, "ue8m0").astype(np.float64)

    kinds = [TYPES["u8" if source == "e2m1x2" else "u16"], TYPES["u16"]]
    return compute(i, result, kinds, function, encode=_encoder(i, result, "", False))


@instruction("cvt.pack.sat")
def _pack_saturated(i: Instruction) -> Step:
    """The first operand goes above the second, and a third fills what they leave of the 32 bits."""
    name = i.qualifiers.pop(0)
    i.ignore("s32", "b32")
    bits = int(name[1:])
    low = -(2 ** (bits - 1)) * (name[0] == "s")

    def function(a: Array, b: Array, rest: Array | int = 0) -> Array:
        a, b = (x.clip(low, low + 2**bits - 1).astype(np.int64) % 2**bits for x in (a, b))
        return (np.asarray(rest, np.int64) << bits | a) << bits | b

    return compute(i, U32, [S32, S32, U32][: len(i.operands) - 1], function)


def _saturate(values: Array, kind: Type) -> Array:
    limits = np.iinfo(kind.dtype)
    clipped = np.clip(values.astype(np.longdouble), np.longdouble(limits.min), np.longdouble(limits.max))
    for_nan = 2 ** (kind.bits - 1) * (kind.bits == 64 or values.itemsize == 8)
    return np.where(np.isnan(clipped), UNSIGNED[kind.bits].type(for_nan).view(kind.dtype), clipped.astype(kind.dtype))
