"""Whether a call may stop to compile a kernel, and the log line that says why it did."""

import logging
import os
from dataclasses import dataclass

_LOG = logging.getLogger("cutekit")


class CompilationForbidden(RuntimeError):
    """A call needs a kernel that is not in the cache, and compiling is switched off."""


@dataclass
class _Policy:
    is_allowed: bool | None = None  # None leaves it to the environment.
    is_warm: bool = False


POLICY = _Policy()


def allow_compilation(allowed: bool | None) -> None:
    """With False, a call whose kernel is not cached raises. None follows `$CUTEKIT_NO_COMPILE`, as at the start."""
    POLICY.is_allowed = allowed


def announce(kernel: object, arch: str) -> None:
    """Logs that `kernel` must be compiled, as a warning if that follows a warm-up. Raises if it may not be."""
    reason = f"{kernel!r} for {arch} is not in the cache"
    allowed = os.environ.get("CUTEKIT_NO_COMPILE", "") in ("", "0") if POLICY.is_allowed is None else POLICY.is_allowed
    if not allowed:
        raise CompilationForbidden(
            f"{reason}, and compiling is switched off. Cover this call in cutekit.warmup, or unset CUTEKIT_NO_COMPILE "
            "and call cutekit.runtime.allow_compilation(True)."
        )
    _LOG.log(logging.WARNING if POLICY.is_warm else logging.INFO, "cutekit compiles a kernel, since %s.", reason)
