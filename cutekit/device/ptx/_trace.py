"""What the blocks are traced with: inline PTX, run-time control flow in plain functions, and mutable registers."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm, scf

from cutekit.device.ptx._rebinding import watch_names

Value = Any  # a DSL scalar, or a Python number that stands for a constant one

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f", "f64": "d"}
_open_loops: dict[int, dict[Any, Callable[[], None] | None]] = {}


def ptx(text: str, *inputs: Value, returns: Sequence[type] = (), updates: Sequence[Value] = ()) -> list[Value]:
    """Emits inline PTX, in program order with all other such text.

    Operands are numbered from `$0`: `returns`, then `updates` (which are read and written), then `inputs`.
    The results are the returned values followed by the updated ones.
    """
    tied, read = [_ir_value(value) for value in updates], [_ir_value(value) for value in inputs]
    kinds = [*returns, *(type(cutlass.as_numeric(value)) for value in updates)]
    types = [kind.mlir_type for kind in kinds]  # type: ignore[attr-defined]
    constraints = [f"={_CONSTRAINTS[str(kind)]}" for kind in types]
    constraints += [_CONSTRAINTS[str(value.type)] for value in read]
    constraints += [*map(str, range(len(returns), len(kinds))), "~{memory}"]
    result_type = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    result = llvm.inline_asm(result_type, read + tied, text, ",".join(constraints), has_side_effects=True)
    if len(kinds) <= 1:
        return [kind(result) for kind in kinds]
    return [kind(llvm.extractvalue(types[i], result, [i])) for i, kind in enumerate(kinds)]


def architecture() -> str:
    """What is being compiled for, such as "sm_90a"."""
    return cutlass.cutlass_dsl.CuTeDSL._get_dsl().get_arch_enum().name


def operands(start: int, count: int) -> str:
    """A PTX vector of consecutive operands: `{$2, $3}`."""
    return "{" + ", ".join(f"${i}" for i in range(start, start + count)) + "}"


def _ir_value(value: Value) -> ir.Value:
    return cutlass.as_numeric(value).ir_value()


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    """`with when(x < n):` is a run-time `if`. Values leave the block in tiles, `Registers` or memory."""
    with ir.InsertionPoint(scf.IfOp(Boolean(condition).ir_value()).then_block), watch_names("when"):
        yield
        scf.yield_([])


def check_at_loop_end(key: Any, check: Callable[[], None] | None) -> None:
    """Has each enclosing loop call `check` where its next iteration begins, unless it has a check for `key` already."""
    for checks in _open_loops.values():
        checks.setdefault(key, check)


@contextlib.contextmanager
def _repeating() -> Iterator[None]:
    checks: dict[Any, Callable[[], None] | None] = {}
    _open_loops[id(checks)] = checks
    try:
        yield
    finally:
        del _open_loops[id(checks)]
    for check in filter(None, checks.values()):
        check()


def loop(start: Value, stop: Value, step: Value = 1) -> Iterator[Value]:
    """`for i in loop(0, n):` is a run-time loop that is never unrolled. Its body is traced once, to the end."""
    region = scf.ForOp(*(Int32(bound).ir_value() for bound in (start, stop, step)))
    region.attributes["loop_annotation"] = cutlass.cutlass_dsl.LoopUnroll(count=1)
    with ir.InsertionPoint(region.body), watch_names("loop"), _repeating():
        yield Int32(region.induction_variable)
        scf.yield_([])


@contextlib.contextmanager
def while_loop(condition: Callable[[], Value]) -> Iterator[None]:
    """`with while_loop(lambda: left[0] > 0):` is a run-time `while`. Its state lives in `Registers` or memory."""
    region = scf.WhileOp([], [])
    with ir.InsertionPoint(region.before.blocks.append()):
        scf.condition(Boolean(condition()).ir_value(), [])
    with ir.InsertionPoint(region.after.blocks.append()), watch_names("while_loop", condition), _repeating():
        yield
        scf.yield_([])


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    """One of two values of the same type, without a branch."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    kind = type(cutlass.as_numeric(if_false if isinstance(if_true, int | float) else if_true))
    return kind(cutlass.select_(condition, kind(if_true), kind(if_false)))


def minimum(a: Value, b: Value) -> Value:
    """The smaller of two integers."""
    return select(a < b, a, b)


def maximum(a: Value, b: Value) -> Value:
    """The larger of two integers."""
    return select(a < b, b, a)


def divide(dividend: Value, divisor: Value) -> tuple[Value, Value]:
    """The quotient and remainder of integers that are not negative."""
    quotient = Int32(Uint32(dividend) // Uint32(divisor))
    return quotient, dividend - quotient * divisor


@dataclass(frozen=True, init=False, eq=False)
class Registers:
    """A thread's own variables, which keep what is assigned to them inside loops and branches.

    Each is `fill` at first, or with `fill=None` undefined, for registers that an instruction overwrites.
    Indices are Python integers, since a run-time index would move the array to local memory.
    """

    kind: type
    _cells: tuple[ir.Value, ...]

    def __init__(self, count: int, kind: type = Float32, fill: Value | None = 0) -> None:
        base, element = cute.make_rmem_tensor(count, kind).iterator.llvm_ptr, kind.mlir_type  # type: ignore[attr-defined]
        cells = tuple(llvm.getelementptr(base.type, base, [], [i], element, "None") for i in range(count))
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "_cells", cells)
        if fill is not None:
            self.assign([kind(fill)] * count)

    def __len__(self) -> int:
        return len(self._cells)

    def __iter__(self) -> Iterator[Value]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: int) -> Value:
        return self.kind(llvm.load(self.kind.mlir_type, self._cells[index]))  # type: ignore[attr-defined]

    def __setitem__(self, index: int, value: Value) -> None:
        llvm.store(self.kind(value).ir_value(), self._cells[index])

    def part(self, start: int, stop: int) -> "Registers":
        """A run of these same registers."""
        return self.pick(range(len(self))[start:stop])

    def pick(self, indices: Sequence[int]) -> "Registers":
        """Some of these same registers."""
        part = copy.copy(self)
        object.__setattr__(part, "_cells", tuple(self._cells[index] for index in indices))
        return part

    def assign(self, values: Sequence[Value]) -> None:
        """Sets every register."""
        for index, value in zip(range(len(self)), values, strict=True):
            self[index] = value
