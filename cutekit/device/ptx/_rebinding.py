"""Refuses Python assignments that a run-time loop or branch would lose.

The body of a `loop` or `when` is traced once, so `x = x + 1` in it changes the name once, whatever happens at run time.
That is harmless only if nothing reads the name afterwards, in a later iteration or behind the body.
"""

import bisect
import contextlib
import dis
import functools
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

from cutlass import Numeric

_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE")
_STORES = ("STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DEREF")
_NO_NEXT = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_", "RAISE_", "RERAISE")
_LONGEST_CONTAINER = 256

_abandoned: ContextVar[list[str] | None] = ContextVar("abandoned_loops", default=None)


class Tracked:
    """A value that counts how often it is read, so that it can be followed into lists, dicts and attributes."""

    _reads = 0


@contextlib.contextmanager
def watch_names(construct: str, condition: Any = None) -> Iterator[None]:
    """Goes around the body of a run-time construct, in whichever of the user's functions that is.

    A `while_loop` gives its `condition`. Its body is a `with` block, whose bytecode does not show that it repeats.
    """
    tested = getattr(getattr(condition, "__code__", None), "co_freevars", ())
    frames = [(frame, dict(frame.f_locals)) for frame in _user_frames()]
    starts = {frame: [frame.f_lasti] * (condition is not None) for frame, _ in frames}
    slots = [slot for frame, names in frames for slot in _slots(frame, names)] if construct != "when" else []
    reads = {id(x): x._reads for _, names in frames for x in names.values() if isinstance(x, Tracked)}
    try:
        yield
    except GeneratorExit:
        if (loops := _abandoned.get()) is not None:
            loops.append(next((f"{f.f_code.co_filename}:{f.f_lineno}" for f, _ in frames), "the kernel"))
        raise
    for frame, before in frames:
        after = frame.f_locals
        for name, old in before.items():
            if not _differs(old, after.get(name, old)):
                continue
            is_unused = old is None or isinstance(old, Tracked) and old._reads == reads[id(old)]
            places = frame.f_lasti, *starts[frame]
            if name in tested or any(_is_live(frame.f_code, at, name, is_unused) for at in places):
                raise _refusal(name, old, construct, frame)
    for frame, label, get, old, count in slots:
        if (new := get()) is not old and (old._reads > count if isinstance(old, Tracked) else isinstance(new, Numeric)):
            raise _refusal(label, old, construct, frame)


@contextlib.contextmanager
def whole_loops() -> Iterator[None]:
    """Goes around a kernel's function, and refuses it if it left a `loop` by `break` or `return`."""
    loops: list[str] = []
    token = _abandoned.set(loops)
    try:
        yield
    finally:
        _abandoned.reset(token)
    if loops:
        raise ValueError(
            f"A run-time loop was left by break or return near {loops[0]}, but its body must be traced to the end. "
            "Put the rest of the body under `with when(...):`, or use while_loop."
        )


def _refusal(name: str, old: Any, construct: str, frame: FrameType) -> ValueError:
    if isinstance(old, Tracked):
        fix = f"Change the tile in place: `{name}.assign(...)`, `{name} += ...` or `copy(..., {name})`."
    else:
        fix = "Keep it in `state = Registers(1, kind)`, made before, and assign to `state[0]`; or use select."
    return ValueError(
        f"`{name}` is rebound inside `{construct}` at {frame.f_code.co_filename}:{frame.f_lineno} and read afterwards. "
        f"The body is traced once, so the new value would not follow what happens at run time. {fix}"
    )


def _user_frames() -> Iterator[FrameType]:
    """The frames between here and the DSL's tracer, other than cutekit's own."""
    frame: FrameType | None = sys._getframe()
    while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]) != "cutlass":
        if package not in ("cutekit", "contextlib"):
            yield frame
        frame = frame.f_back


def _slots(frame: FrameType, names: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    """Places other than plain names that hold a tile or a number, each with a function that reads it again."""
    for name, x in names.items():
        if isinstance(x, Tracked):
            if name in frame.f_code.co_cellvars + frame.f_code.co_freevars:  # A nested function may rebind it.
                yield frame, name, functools.partial(lambda key: frame.f_locals.get(key), name), x, x._reads
            continue
        held = x if isinstance(x, list | dict) else getattr(x, "__dict__", None)
        if isinstance(x, Numeric) or not isinstance(held, list | dict) or len(held) > _LONGEST_CONTAINER:
            continue
        for key, old in _items(held).items():
            if isinstance(old, Tracked | Numeric | int | float):
                label = f"{name}[{key!r}]" if held is x else f"{name}.{key}"
                get = functools.partial(lambda held, key, old: _items(held).get(key, old), held, key, old)
                yield frame, label, get, old, getattr(old, "_reads", 0)


def _items(held: list[Any] | dict[Any, Any]) -> dict[Any, Any]:
    return dict(enumerate(held)) if isinstance(held, list) else held


def _differs(old: Any, new: Any) -> bool:
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return any(map(_differs, old, new))
    return new is not old and not (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> tuple[list[int], list[dis.Instruction]]:
    instructions = list(dis.get_instructions(code))
    return [instruction.offset for instruction in instructions], instructions


def _is_live(code: CodeType, offset: int, name: str, takes_assignments: bool) -> bool:
    """Whether some path through the bytecode from `offset` reads `name` before it assigns to it.

    With `takes_assignments`, no path skips an `if` that assigns to it. That allows `if flag: x = ...` and later
    `if flag: use(x)`, where `x` held a placeholder.
    """
    offsets, instructions = _instructions(code)
    pending, seen = [bisect.bisect_right(offsets, offset) - 1], set()
    while pending:
        if (index := pending.pop()) in seen or index == len(instructions):
            continue
        seen.add(index)
        instruction = instructions[index]
        if (access := _first_access(instruction, name)) in _LOADS:
            return True
        if access is None:
            if instruction.opcode in dis.hasjrel:
                target = offsets.index(instruction.argval)
                skipped = instructions[index:target] if takes_assignments and "_IF_" in instruction.opname else ()
                pending += [] if any(_first_access(x, name) in _STORES for x in skipped) else [target]
            pending += [] if instruction.opname.startswith(_NO_NEXT) else [index + 1]
    return False


def _first_access(instruction: dis.Instruction, name: str) -> str | None:
    """Since Python 3.13 one instruction may make two accesses, as STORE_FAST_LOAD_FAST does."""
    if not instruction.opname.startswith(_LOADS + _STORES) or instruction.opname == "LOAD_FAST_AND_CLEAR":
        return None
    words = instruction.opname.replace("_BORROW", "").split("_")
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return next(("_".join(words[2 * i : 2 * i + 2]) for i, found in enumerate(names) if found == name), None)
