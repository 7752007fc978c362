"""Turns a kernel into an artifact, from its configuration alone."""

import base64
import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import platform
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from cutekit.runtime import _cache, _traced
from cutekit.runtime._artifact import Artifact, resources
from cutekit.runtime._policy import announce

_PACKAGE = Path(__file__).parent.parent
_NOT_IN_KERNELS = {"_bench", "_commands", "_paste", "nn", "ops", "sim", "views"}
_SYMBOL = "cutekit_launch"
_TRACING = threading.RLock()  # The DSL keeps its tracing state in globals.
# A fork waits for the compilation in progress. Otherwise the child would inherit a held lock and half-traced state.
os.register_at_fork(before=_TRACING.acquire, after_in_parent=_TRACING.release, after_in_child=_TRACING.release)


class Kernel(Protocol):
    """A frozen dataclass whose fields decide all of its code.

    Its `__call__` is a `cute.jit` function that takes `arguments()` and then a stream, and launches the device code.
    """

    def arguments(self) -> tuple[Any, ...]:
        """Examples of the run-time arguments: DSL scalars, or named tuples of them. Addresses are `Int64`."""

    def __hash__(self) -> int: ...


@functools.cache
def compile_kernel(kernel: Kernel, arch: str, lines: bool = False) -> Artifact:
    """Compiles `kernel` for `arch`, such as "sm_90a", or takes it from the cache. Needs no GPU.

    Code from outside cutekit can change without notice, so a kernel that holds any is keyed by its traced IR if it
    calls `finish_tracing`, and is otherwise cached in memory only.
    `lines` adds line information to the PTX.
    """

    def build() -> bytes:
        announce(kernel, arch)
        return _encode(_build(kernel, arch, lines))

    def trace_and_build() -> bytes:
        payload = _encode(_build(kernel, arch, lines))  # This does not return if the traced IR is in the cache.
        announce(getattr(kernel, "function", kernel), arch)
        return payload

    with _TRACING:  # It also covers the entry's file lock, which a forked child must not inherit.
        if holds_outside_code(kernel):
            return _decode(_traced.read_or_build(f"{toolchain()} {arch}", lines, trace_and_build))
        return _decode(_cache.read_or_build(_key(kernel, arch, lines), build))


def is_cached(kernel: Kernel, arch: str) -> bool:
    """Whether the disk cache has one of cutekit's own kernels."""
    return _cache.read(_key(kernel, arch, False)) is not None


def _key(kernel: Kernel, arch: str, lines: bool) -> str:
    return f"{toolchain()} {arch} {type(kernel).__module__}.{kernel!r}" + f" lines in {_PACKAGE}" * lines


def holds_outside_code(kernel: Kernel) -> bool:
    """Whether any of the kernel's code is not cutekit's own."""
    return not all(module.partition(".")[0] in ("builtins", "cutekit") for module in _modules(kernel))


def _modules(value: Any) -> Iterator[str]:
    """The modules that define `value` and everything in it."""
    yield str(getattr(value, "__module__", type(value).__module__))
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    for part in value if isinstance(value, tuple) else ():
        yield from _modules(part)


@functools.cache
def toolchain() -> str:
    """A digest of everything besides the kernel's fields that its code depends on."""
    import cutlass
    import tvm_ffi

    sources = hashlib.sha256()
    for entry in sorted(_PACKAGE.iterdir()):
        if entry.name not in _NOT_IN_KERNELS:
            for path in [entry] if entry.suffix == ".py" else sorted(entry.rglob("*.py")):
                sources.update(path.read_bytes())
    versions = cutlass.__version__, tvm_ffi.__version__
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_"))
    sources.update(f"{versions} {settings} {_processor()}".encode())
    return sources.hexdigest()[:32]


def _processor() -> str:
    """Host code runs on any x86-64 processor. On others, it is built for this one's features."""
    if platform.machine() == "x86_64":
        return "x86-64"
    with open("/proc/cpuinfo") as cpu:
        return platform.machine() + next((line for line in cpu if line.startswith("Features")), "")


@contextlib.contextmanager
def dump_folder() -> Iterator[str]:
    """A temporary folder, by a path that needs no quoting. The DSL pastes it into its pass pipeline unescaped."""
    with tempfile.TemporaryDirectory() as folder:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            yield f"/proc/{os.getpid()}/fd/{descriptor}"
        finally:
            os.close(descriptor)


def _build(kernel: Kernel, arch: str, lines: bool = False) -> Artifact:
    from cutlass import cute

    with _TRACING, dump_folder() as folder:
        options = f"--enable-tvm-ffi --gpu-arch {arch} --keep-ptx --keep-cubin --dump-dir {folder}"
        options += " --generate-line-info" * lines
        compiled = cute.compile(
            kernel, *_unannotated(kernel.arguments()), cute.runtime.make_fake_stream(), options=options
        )
        host = Path(folder, "host.o")
        _target_any_x86(compiled.ir_module)
        compiled.export_to_c(str(host), _SYMBOL)
        ptx, cubin = (next(Path(folder).glob(pattern)) for pattern in ("*.ptx", "*.cubin"))
        return Artifact(_SYMBOL, arch, host.read_bytes(), ptx.read_text().rstrip("\0"), *resources(cubin.read_bytes()))


def _unannotated(value: Any) -> Any:
    """Importing QuACK or FlashAttention-4 makes the DSL go by named tuples' annotations, and not by their values."""
    if not isinstance(value, tuple):
        return value
    parts = map(_unannotated, value)
    return _unannotated_type(type(value))(*parts) if hasattr(value, "_fields") else tuple(parts)


@functools.cache
def _unannotated_type(kind: Any) -> Any:
    return type(kind.__name__, (kind,), {"__slots__": (), "__annotations__": dict.fromkeys(kind._fields, Any)})


def _target_any_x86(module: Any) -> None:
    """The DSL would build the host code for this very processor, AVX-512 and all, and the cache must serve others."""
    from cutlass._mlir import ir

    if platform.machine() != "x86_64":
        return
    with module.context:
        for function in (op for op in module.body.operations if op.operation.name == "llvm.func"):
            function.attributes["target_cpu"] = ir.StringAttr.get("x86-64")
            function.attributes["target_features"] = ir.Attribute.parse('#llvm.target_features<["+sse2"]>')


def _encode(artifact: Artifact) -> bytes:
    return json.dumps({**vars(artifact), "object_code": base64.b64encode(artifact.object_code).decode()}).encode()


def _decode(payload: bytes) -> Artifact:
    fields = json.loads(payload)
    return Artifact(**{**fields, "object_code": base64.b64decode(fields["object_code"])})
