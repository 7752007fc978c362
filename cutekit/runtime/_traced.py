"""The disk cache for kernels that hold code from outside cutekit.

No digest of source files can cover a function's closures, globals and helpers. Its traced IR covers them all, so such
a kernel is traced in every process, and the cache spares it the compiler's passes and ptxas.
"""

import hashlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from cutekit.runtime import _cache


@dataclass
class _Build:
    settings: str
    lines: bool
    key: str | None = None


class _Found(BaseException):
    """Ends a compilation whose result is on disk. The DSL would report an `Exception` as the user's error."""


_current: ContextVar[_Build | None] = ContextVar("cutekit_build", default=None)


def read_or_build(settings: str, lines: bool, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, which is kept on disk if the kernel calls `finish_tracing`."""
    current = _Build(settings, lines)
    token = _current.set(current)
    try:
        payload = build()
    except _Found as found:
        return found.args[0]
    finally:
        _current.reset(token)
    return payload if current.key is None else _cache.read_or_build(current.key, lambda: payload)


def finish_tracing() -> None:
    """A kernel's host function calls this last. It does not return if the same IR has been compiled before."""
    from cutlass._mlir import ir

    if (current := _current.get()) is None:
        return
    module = ir.InsertionPoint.current.block.owner.operation
    while module.parent is not None:
        module = module.parent
    text = module.get_asm(enable_debug_info=current.lines, print_generic_op_form=True, assume_verified=True)
    current.key = f"{current.settings} {current.lines} {hashlib.sha256(text.encode()).hexdigest()}"
    if (payload := _cache.read(current.key)) is not None:
        raise _Found(payload)
