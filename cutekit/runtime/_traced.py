"""The disk cache for kernels that hold code from outside cutekit.

No digest of source files can cover a function's closures, globals and helpers. Its traced IR covers them all, so such
a kernel is traced in every process, and the cache spares it the compiler's passes and ptxas.
"""

import hashlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from cutekit.runtime import _cache


@dataclass
class _Build:
    settings: str
    lines: bool
    is_wanted: bool = False
    key: str | None = None

    def look_up(self, _dsl: Any, module: Any, _name: str) -> None:
        if self.is_wanted:
            text = module.operation.get_asm(enable_debug_info=self.lines, print_generic_op_form=True)
            self.key = f"{self.settings} {self.lines} {hashlib.sha256(text.encode()).hexdigest()}"
            if (payload := _cache.read(self.key)) is not None:
                raise _Found(payload)


class _Found(BaseException):
    """Ends a compilation whose result is on disk. The DSL would report an `Exception` as the user's error."""


_current: ContextVar[_Build | None] = ContextVar("cutekit_build", default=None)


def read_or_build(settings: str, lines: bool, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, which is kept on disk if the kernel calls `finish_tracing`."""
    from cutlass.cutlass_dsl import CuTeDSL

    current = _Build(settings, lines)
    token = _current.set(current)
    try:
        # A scoped hook runs after all others, so it sees the IR exactly as the compiler will.
        with CuTeDSL._get_dsl().trace_finalize_hooks(current.look_up):
            payload = build()
    except _Found as found:
        return found.args[0]
    finally:
        _current.reset(token)
    return payload if current.key is None else _cache.read_or_build(current.key, lambda: payload)


def finish_tracing() -> None:
    """A kernel's host function calls this last. The compilation then ends if the same IR has been compiled before."""
    if (current := _current.get()) is not None:
        current.is_wanted = True
