"""Makes the DSL compile for the simulator: for its architecture, with lines and PTX kept, linked to the stand-in."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from cutekit.runtime._compile import _TRACING, dump_folder
from cutekit.sim import _host
from cutekit.sim._errors import Unsupported
from cutekit.sim._link import CUDA_SYMBOL, link, runtime_libraries
from cutekit.sim._source import source_lines

_PTX_PATH = re.compile(r"dump-ptx-path='([^']*)'")
_PASS = "cute-to-nvvm{"


@contextlib.contextmanager
def compiling_for(arch: str) -> Iterator[None]:
    """Functions that the DSL compiles or loads in this block can be called inside `_host.serving`."""
    from cutlass._mlir._mlir_libs._cutlass_ir import _execution_engine
    from cutlass.base_dsl.compiler import Compiler
    from cutlass.base_dsl.env_manager import EnvironmentVarManager
    from cutlass.base_dsl.export import ExternalBinaryModule
    from cutlass.cutlass_dsl.cuda_jit_executor import CudaDialectJitCompiledFunction as Function

    runtime_libraries()
    with contextlib.ExitStack() as undo:
        # Code from the DSL's disk cache would come without PTX.
        settings = {
            "arch": lambda _: arch,
            "lineinfo": lambda _: not _is_ours(),
            "disable_file_caching": lambda _: True,
        }
        for name, getter in settings.items():
            fixed = property(getter, functools.partial(_set_for_later, name))
            undo.enter_context(mock.patch.object(EnvironmentVarManager, name, fixed))
        if not hasattr(Compiler.compile, "__wrapped__"):
            for target, name, replacement in (
                (Compiler, "compile", _keeping_ptx(Compiler.compile)),
                (Compiler, "jit", _linking(Compiler.jit)),
                (Function, "_load_cuda_library", _loading(Function._load_cuda_library)),
                (_execution_engine, "BinaryExecutionEngine", _load),
                (ExternalBinaryModule.load_provider, "execution_engine_constructor", _load),
            ):
                undo.enter_context(mock.patch.object(target, name, replacement))
        undo.enter_context(source_lines())
        yield


def _is_ours() -> bool:
    """cutekit's own builds ask for the lines and PTX that they need, and a GPU may load them from the cache."""
    return bool(_TRACING._is_owned())  # type: ignore[attr-defined]


def _set_for_later(name: str, settings: Any, value: Any) -> None:
    vars(settings)["_arch" if name == "arch" else name] = value


def _load(object_code: bytes, libraries: Sequence[str], _use_jit_link: bool) -> Any:
    if not object_code:
        raise Unsupported(f"The simulator cannot load a shared library ({libraries[-1]}). Load its .o file instead.")
    return link(object_code, _host.address_of)


def _keeping_ptx(compile_module: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile_module)
    def compile_and_keep(compiler: Any, module: Any, pipeline: str, *args: Any, **kwargs: Any) -> Any:
        if _is_ours():
            return compile_module(compiler, module, pipeline, *args, **kwargs)
        with dump_folder() as folder:
            if not _PTX_PATH.search(pipeline):
                pipeline = pipeline.replace(_PASS, f"{_PASS}dump-ptx-path='{folder}/kernel' ")
            compiled = compile_module(compiler, module, pipeline, *args, **kwargs)
            stem, chip = _PTX_PATH.search(pipeline), re.search(r"cubin-chip=(\w+)", pipeline)
            if stem and chip and (path := Path(f"{stem[1]}.{chip[1]}.ptx")).exists():
                _embed(compiled, path.read_text("utf-8").rstrip("\0"))
        return compiled

    return compile_and_keep


def _embed(module: Any, ptx: str) -> None:
    from cutlass._mlir import ir

    for op in module.body.operations:
        attributes = op.attributes
        value = attributes["value"] if op.operation.name == "llvm.mlir.global" and "value" in attributes else None
        if isinstance(value, ir.StringAttr) and _host.is_fatbin(value.value_bytes):
            data = _host.with_ptx(value.value_bytes, ptx)
            attributes["value"] = ir.StringAttr.get(data)
            attributes["global_type"] = ir.TypeAttr.get(ir.Type.parse(f"!llvm.array<{len(data)} x i8>"))


def _loading(load_libraries: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    def load_without_driver(function: Any) -> list[Any]:
        function.num_devices = 1
        load_libraries(function)
        return []  # The DSL would hand the stand-in's handles to the real driver to unload.

    return load_without_driver


def _linking(make_engine: Callable[..., Any]) -> Callable[..., Any]:
    def make_linked_engine(compiler: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        engine = make_engine(compiler, module, *args, **kwargs)
        for op in module.body.operations:
            declared = op.operation.name == "llvm.func" and not len(op.regions[0].blocks)
            if declared and CUDA_SYMBOL.match(name := op.attributes["sym_name"].value):
                engine.raw_register_runtime(name, ctypes.c_void_p(_host.address_of(name)))
        return engine

    return make_linked_engine
