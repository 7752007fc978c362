"""Makes the DSL record, in the PTX, the Python behind each instruction and each buffer of shared memory.

PTX has room for one file and line. So the lines that called it follow the file's name, and a buffer gets a comment.
"""

import contextlib
import functools
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any
from unittest import mock

from cutekit.sim._ptx import BUFFER, CALLED_FROM

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_BUILDING_BLOCKS = os.path.join(_PACKAGE, "device", "")
_MAX_CALLERS = 6
# The DSL turns the body of each run-time `if` and loop into a function, whose caller is no call in the source.
_GENERATED = re.compile(r"(loop_body|(if|elif|while)_region|((ifexp_)?(then|else)|while_(before|after))_block)_\d+")
_TARGET = re.compile(r"\s*([\w.]+)\s*(?::[^=]+)?=[^=]")
_PLUMBING, _BLOCK, _CUTEKIT, _USER, _KERNEL_ENTRY = range(5)
_active = ContextVar("cutekit_source_lines", default=False)


@functools.cache
def _dsl_folder() -> str:
    import cutlass

    return os.path.dirname(cutlass.__file__) + os.sep


@functools.lru_cache(maxsize=8192)
def _classify(file: str, function: str) -> tuple[int, bool]:
    """Whose code it is, and whether the DSL generated it."""
    generated = bool(_GENERATED.fullmatch(function))
    if file.startswith(_dsl_folder()):
        return _KERNEL_ENTRY if function == "kernel_wrapper" else _PLUMBING, False
    if file in (__file__, contextlib.__file__, functools.__file__) or file.startswith("<frozen"):
        return _PLUMBING, False
    return _BLOCK if file.startswith(_BUILDING_BLOCKS) else _CUTEKIT if file.startswith(_PACKAGE) else _USER, generated


def _patches_the_dsl(frame: FrameType) -> bool:
    """Whether this is a method that a library has put on one of the DSL's classes, as QuACK does for indexing."""
    is_method = frame.f_code.co_argcount > 0 and frame.f_code.co_varnames[0] == "self"
    return is_method and type(frame.f_locals.get("self")).__module__.startswith("cutlass.cute.")


def _stack() -> list[tuple[str, int]]:
    """The lines of the kernel that is being traced, innermost first; none in host code.

    They are the user's own if there are any, and otherwise those of cutekit's kernel.
    """
    from cutlass._mlir_helpers import op

    if not op._ENABLE_FRAME_FILTERING:  # The DSL sets this for a compilation with line information.
        return []
    frames: list[tuple[int, str, int]] = []
    frame: FrameType | None = sys._getframe(1)
    inside_body = False
    while frame:
        owner, generated = _classify(frame.f_code.co_filename, frame.f_code.co_name)
        if owner == _KERNEL_ENTRY:
            best = max((owner for owner, _, _ in frames), default=_USER)
            return list(dict.fromkeys((file, line) for owner, file, line in frames if owner == best))
        if owner != _PLUMBING and not (owner == _USER and _patches_the_dsl(frame)):
            if not inside_body:
                frames.append((owner, frame.f_code.co_filename, frame.f_lineno))
            inside_body = generated
        frame = frame.f_back
    return []


def _location(given: Any = None) -> Any:
    from cutlass._mlir import ir

    if ir.Context.current is None or not (stack := _stack()):
        return given
    (file, line), *callers = stack
    if callers[_MAX_CALLERS:]:
        callers[_MAX_CALLERS - 1 :] = callers[-1:]
    return ir.Location.file(file + "".join(f"{CALLED_FROM}{path}:{number}" for path, number in callers), line, 0)


def _name_buffers(address: Callable[[], Any], parts: list[tuple[str, int, int]]) -> None:
    """Leaves a comment for each part, given as its name, size and offset. They take the name of the line's variable."""
    from cutlass._mlir.dialects import llvm

    if not (stack := _stack()):
        return
    target = _TARGET.match(linecache.getline(*stack[0]))
    base = address().ir_value()
    for part, size, offset in parts:
        name = ".".join(filter(None, (target and target[1], part))) or "buffer"
        text = f"// {BUFFER} $0, {offset}, {size}, {name.encode('ascii', 'replace').decode()}"
        llvm.inline_asm(None, [base], text, "r", has_side_effects=True)


def _after(owner: Any, name: str, note: Callable[..., None]) -> Any:
    """A patch that calls `note` with the result and the arguments of a function."""
    function = getattr(owner, name)

    def noting(*args: Any, **keywords: Any) -> Any:
        result = function(*args, **keywords)
        if _active.get():
            note(result, *args, **keywords)
        return result

    return mock.patch.object(owner, name, noting)


def _patches() -> Iterator[Any]:
    from cutlass import Int32, cute
    from cutlass._mlir.dialects import llvm
    from cutlass.memory import SmemAllocator

    from cutekit.device import SharedMemory, shared_address

    def allocated(
        pointer: Any, _: Any, layout: Any, dtype: Any, *__: Any, struct_fields: Any = None, **___: Any
    ) -> None:
        size = cute.cosize(layout) * dtype.width // 8
        _name_buffers(lambda: Int32(pointer.toint()), struct_fields or [("", size, 0)])

    def static(pointer: Any, element_type: Any, size_in_elems: int, *_: Any, **__: Any) -> None:
        _name_buffers(lambda: Int32(pointer.toint()), [("", size_in_elems * element_type.width // 8, 0)])

    def reserved(offset: int, _: Any, size: int, alignment: int = 0, name: str = "") -> None:
        _name_buffers(shared_address, [(name, size, offset)])

    def located(*args: Any, loc: Any = None, **keywords: Any) -> Any:
        return inline_asm(*args, loc=_location(loc) if _active.get() else loc, **keywords)

    inline_asm = llvm.inline_asm
    yield mock.patch.object(llvm, "inline_asm", located)
    yield _after(SmemAllocator, "_smem_alloca", allocated)
    yield _after(cute.arch, "alloc_smem", static)
    yield _after(SharedMemory, "allocate", reserved)


@contextlib.contextmanager
def source_lines() -> Iterator[None]:
    """Trace inside this, with `--generate-line-info`, and findings cite call stacks and name buffers."""
    from cutlass._mlir import ir
    from cutlass._mlir_helpers.op import loc_transform

    with contextlib.ExitStack() as stack:
        if not _active.get():
            stack.callback(_active.reset, _active.set(True))
            for patch in _patches():
                stack.enter_context(patch)
            stack.enter_context(loc_transform(_location))
            # An operation that is built with no help from the DSL gets its innermost line.
            for path in (_dsl_folder().rstrip(os.sep), _BUILDING_BLOCKS.rstrip(os.sep), contextlib.__file__, __file__):
                ir._globals.register_traceback_file_exclusion(path)
            stack.enter_context(ir.loc_tracebacks(max_depth=1))
        yield
