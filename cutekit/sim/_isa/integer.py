"""Moves, integer arithmetic, comparisons and bit operations."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cutekit.sim._decode import Instruction, Step, instruction
from cutekit.sim._isa.carries import with_carry
from cutekit.sim._isa.elementwise import compute, test
from cutekit.sim._values import ALL, INTEGERS, PRED, TYPES, U32, UNSIGNED, Array, Type, interleave, select, spread
from cutekit.sim._warp import Warp

_WRAPPING: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "neg": operator.neg,
    "not": operator.invert,
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


def _unsigned(kind: Type) -> Type:
    return TYPES[f"u{kind.bits}"]


def _per_lane(i: Instruction, result: Type, kinds: list[Type], function: Callable[..., int]) -> Step:
    """For rare instructions that are simplest on Python ints."""

    def on_arrays(*arrays: Array) -> Array:
        values = map(function, *(array.tolist() for array in arrays))
        return np.array([value % 2**result.bits for value in values], UNSIGNED[result.bits])

    return compute(i, result, kinds, on_arrays, function)


@instruction("mov")
def move(i: Instruction) -> Step:
    kind = i.type()
    if i.names(1)[0] in _CLOCKS:
        time = i.target()
        return lambda w: w.regs.__setitem__(time, w.time)
    targets, count = i.targets(0), len(i.names(1))
    if targets[1:]:
        return _unpack(targets, i.source(1, kind), kind.bits // len(targets))
    if count > 1:
        return _pack(targets[0], i.sources(1, TYPES[f"b{kind.bits // count}"]), kind.bits)
    d, a = targets[0], i.source(1, kind)

    def step(w: Warp) -> None:
        w.regs[d] = w.regs[a]

    return step


def _unpack(targets: list[int], a: int, bits: int) -> Step:
    dtype, wrap = UNSIGNED[bits], 2**bits - 1

    def step(w: Warp) -> None:
        whole = w.regs[a]
        for k, d in enumerate(targets):
            w.regs[d] = whole >> k * bits & wrap if type(whole) is int else whole.view(dtype)[k :: len(targets)].copy()

    return step


def _pack(d: int, sources: list[int], bits: int) -> Step:
    width = bits // len(sources)
    dtype = UNSIGNED[width]

    def step(w: Warp) -> None:
        parts = [w.regs[a] for a in sources]
        if bits == 128:  # Only the answers of cluster launch control are this wide, and all lanes share those.
            parts = [w.same(part) for part in parts]
        if np.ndarray in map(type, parts):
            w.regs[d] = interleave([spread(part, dtype) for part in parts]).view(UNSIGNED[bits])
        else:
            w.regs[d] = sum(part << k * width for k, part in enumerate(parts))

    return step


@instruction("selp")
def _select(i: Instruction) -> Step:
    kind = i.type()
    d, a, b, (p, flip) = i.target(), i.source(1, kind), i.source(2, kind), i.predicate(3)

    def step(w: Warp) -> None:
        regs = w.regs
        regs[d] = select(regs[p] ^ flip, regs[a], regs[b], kind.bits)

    return step


@instruction("and", "or", "xor", "not", types=["pred"])
def _predicate_logic(i: Instruction) -> Step:
    i.type()
    d, (a, flip_a) = i.target(), i.predicate(1)
    b, flip_b = (i.read("1", PRED), 0) if i.name == "not" else i.predicate(2)
    function = _WRAPPING["xor" if i.name == "not" else i.name]

    def step(w: Warp) -> None:
        w.regs[d] = function(w.regs[a] ^ flip_a, w.regs[b] ^ flip_b)

    return step


@instruction(*_WRAPPING, types=INTEGERS)
def _wrapping(i: Instruction) -> Step:
    if "cc" in i.qualifiers:
        return with_carry(i)
    kind, function = _unsigned(i.type()), _WRAPPING[i.name]
    if i.name in ("neg", "not"):
        return compute(i, kind, [kind], function, function)
    d, a, b, wrap = i.target(), i.source(1, kind), i.source(2, kind), 2**kind.bits - 1

    def step(w: Warp) -> None:  # These are most of any kernel, and Python's operators serve ints and arrays alike.
        regs = w.regs
        value = function(regs[a], regs[b])
        regs[d] = value & wrap if type(value) is int else value

    return step


@instruction("mul", "mad", types=INTEGERS)
def _multiply(i: Instruction) -> Step:
    if "cc" in i.qualifiers:
        return with_carry(i)
    part, kind = i.need("lo", "hi", "wide"), i.type()
    kind = _unsigned(kind) if part == "lo" else kind
    wide = TYPES.get(f"{kind.name[0]}{2 * kind.bits}", kind)
    result, shift = wide if part == "wide" else kind, kind.bits * (part == "hi")
    kinds = [kind, kind, result][: 2 + (i.name == "mad")]

    def on_ints(a: Any, b: Any, c: Any = 0) -> Any:
        return (a * b >> shift) + c

    if part == "lo":
        return compute(i, result, kinds, lambda a, b, *c: sum(c, a * b), on_ints)
    if kind.bits == 64:
        return _per_lane(i, result, kinds, on_ints)
    return compute(i, result, kinds, lambda a, *rest: on_ints(a.astype(wide.dtype), *rest), on_ints)


@instruction("div", "rem", types=INTEGERS)
def _divide(i: Instruction) -> Step:
    kind = i.type()

    def remainder(a: int, b: int) -> int:
        return (a % abs(b) if a >= 0 else -(-a % abs(b))) if b else -1

    # Division by zero gives all ones, as on the hardware.
    ones = ~kind.dtype.type(0)
    if i.name == "rem":
        return compute(i, kind, [kind, kind], lambda a, b: np.where(b, np.fmod(a, b), ones), remainder)
    return compute(
        i,
        kind,
        [kind, kind],
        lambda a, b: np.where(b, (a - np.fmod(a, b)) // b, ones),
        lambda a, b: (a - remainder(a, b)) // b if b else -1,
    )


@instruction("min", "max", types=INTEGERS)
def _extreme(i: Instruction) -> Step:
    relu, kind = i.take("relu"), i.type()
    on_arrays, on_ints = (np.minimum, min) if i.name == "min" else (np.maximum, max)
    if relu:
        return compute(i, kind, [kind, kind], lambda a, b: np.maximum(on_arrays(a, b), 0))
    return compute(i, kind, [kind, kind], on_arrays, on_ints)


@instruction("abs", types=INTEGERS)
def _absolute(i: Instruction) -> Step:
    kind = i.type()
    return compute(i, kind, [kind], abs, abs)


@instruction("shl", "shr", types=INTEGERS)
def _shift(i: Instruction) -> Step:
    kind, function = i.type(), operator.lshift if i.name == "shl" else operator.rshift
    if i.names(2)[0].isdigit() and (count := i.constant(2)) < kind.bits:
        return compute(i, kind, [kind], lambda a: function(a, count), lambda a: function(a, count))
    # NumPy, like PTX, shifts everything out when the count passes the width.
    return compute(
        i,
        kind,
        [kind, U32],
        lambda a, n: function(a, np.minimum(n, 64).astype(a.dtype)),
        lambda a, n: function(a, min(n, 64)),
    )


@instruction("shf")
def _funnel(i: Instruction) -> Step:
    left, clamp, kind = i.need("l", "r") == "l", i.need("clamp", "wrap") == "clamp", i.type()

    def function(low: Array, high: Array, count: Array) -> Array:
        count = np.minimum(count, 32) if clamp else count & 31
        return (high.astype(np.uint64) << 32 | low) >> (32 - count if left else count)

    return compute(i, kind, [kind] * 3, function)


@instruction("setp", types=INTEGERS)
def _compare(i: Instruction) -> Step:
    name, kind = i.need(*COMPARISONS, *_UNSIGNED_COMPARISONS), i.type()
    return test(i, [kind, kind], COMPARISONS[_UNSIGNED_COMPARISONS.get(name, name)], on_ints=True)


@instruction("lop3")
def _lookup(i: Instruction) -> Step:
    kind, table = i.type(), i.constant(4)

    def function(a: Any, b: Any, c: Any) -> Any:
        result = a & 0
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return compute(i, kind, [kind] * 3, function, function)


_NIBBLES = np.arange(0, 16, 4, dtype=np.uint32)


@instruction("prmt")
def _permute(i: Instruction) -> Step:
    kind = i.type()

    def function(a: Array, b: Array, control: Array) -> Array:
        choice = control[:, None] >> _NIBBLES
        picked = ((b.astype(np.uint64) << 32 | a)[:, None] >> (choice & 7) * 8).astype(np.uint8)
        return np.where(choice & 8, (picked >> 7) * 255, picked).view(np.uint32).ravel()

    return compute(i, kind, [kind] * 3, function)


def _position(n: Array, like: Array) -> Array:
    """A bit field's start or length. Past 255 the 32-bit instructions wrap, and the 64-bit ones do not."""
    return (n & 255 if like.itemsize == 4 else np.minimum(n, 255)).astype(like.dtype)


@instruction("bfe")
def _extract(i: Instruction) -> Step:
    kind = i.type()

    def function(a: Array, start: Array, length: Array) -> Array:
        length = np.minimum(_position(length, a), kind.bits)
        spare = kind.bits - length
        return np.where(length, a >> _position(start, a) << spare >> spare, 0)

    return compute(i, kind, [kind, U32, U32], function)


@instruction("bfi")
def _insert(i: Instruction) -> Step:
    kind = i.type()

    def function(field: Array, base: Array, start: Array, length: Array) -> Array:
        start = _position(start, base)
        mask = (np.ones_like(base) << _position(length, base)) - 1 << start
        return base & ~mask | field << start & mask

    return compute(i, kind, [kind, kind, U32, U32], function)


@instruction("popc", "clz", "brev", "bfind")
def _scan_bits(i: Instruction) -> Step:
    as_shift, kind = i.take("shiftamt"), i.type()

    def highest(a: int) -> int:
        position = (~a if a < 0 else a).bit_length() - 1
        return kind.bits - 1 - position if as_shift and position >= 0 else position

    functions: dict[str, Callable[[int], int]] = {
        "popc": int.bit_count,
        "clz": lambda a: kind.bits - a.bit_length(),
        "brev": lambda a: int(f"{a:0{kind.bits}b}"[::-1], 2),
        "bfind": highest,
    }
    return _per_lane(i, kind if i.name == "brev" else U32, [kind], functions[i.name])


@instruction("dp4a", "dp2a")
def _dot(i: Instruction) -> Step:
    """dp2a multiplies two 16-bit elements by the low or the high two bytes."""
    count, first, signs = int(i.name[2]), 2 * (i.take("lo", "hi") == "hi"), (i.type().name[0], i.type().name[0])
    a_type, b_type = TYPES[f"{signs[0]}{32 // count}"].dtype, TYPES[f"{signs[1]}8"].dtype

    def function(a: Array, b: Array, c: Array) -> Array:
        wide = a.view(a_type).reshape(-1, count).astype(np.int64)
        return (wide * b.view(b_type).reshape(-1, 4)[:, first : first + count]).sum(1) + c

    return compute(i, U32, [U32] * 3, function)


@instruction("mul24", "mad24")
def _multiply_24_bits(i: Instruction) -> Step:
    shift, kind = 16 * (i.need("lo", "hi") == "hi"), i.type()
    return _per_lane(
        i,
        kind,
        [kind] * (2 + (i.name == "mad24")),
        lambda a, b, c=0: (_low_bits(a, 24, kind) * _low_bits(b, 24, kind) >> shift) + c,
    )


@instruction("szext")
def _extend(i: Instruction) -> Step:
    clamp, kind = i.need("clamp", "wrap") == "clamp", i.type()
    return _per_lane(i, kind, [kind, U32], lambda a, bits: _low_bits(a, min(bits, 32) if clamp else bits % 32, kind))


def _low_bits(value: int, bits: int, kind: Type) -> int:
    value %= 2**bits
    return value - 2**bits * (kind.signed and 2 * value >= 2**bits > 1)


@instruction("sad")
def _add_distance(i: Instruction) -> Step:
    kind = i.type()
    return _per_lane(i, kind, [kind] * 3, lambda a, b, c: abs(a - b) + c)


@instruction("bmsk")
def _bit_mask(i: Instruction) -> Step:
    clamp, kind = i.need("clamp", "wrap") == "clamp", i.type()
    limit: Callable[[int], int] = (lambda n: min(n, 32)) if clamp else (lambda n: n % 32)
    return _per_lane(i, kind, [kind, kind], lambda start, length: 2 ** limit(length) - 1 << limit(start) & ALL)
