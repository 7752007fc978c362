"""Compiled host functions that a simulated device can run, and a check of the tensors that they are called with."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cutekit.runtime import Artifact
from cutekit.runtime._compile import _TRACING, dump_folder
from cutekit.sim import _arguments, _dsl, _host
from cutekit.sim._link import link

_CONVERSIONS = {int: ("Int32", "Uint32"), float: ("Float32",), bool: ("Boolean",)}  # what plain numbers can pass for


class Linked(NamedTuple):
    """One of cutekit's kernels, which are called through TVM FFI."""

    call: Callable[..., object]
    ptx: str


@functools.lru_cache(maxsize=64)
def load_artifact(artifact: Artifact) -> Linked:
    import tvm_ffi

    engine = link(artifact.object_code, _host.address_of)
    address = engine.lookup(f"__tvm_ffi_{artifact.symbol}")
    return Linked(tvm_ffi.Function.__from_extern_c__(address, keep_alive_object=engine), artifact.ptx)


class Compiled:
    """Any `cute.jit` function. It is called with the same arguments, and passes over the compile-time ones."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], arch: str) -> None:
        from cutlass import cute

        args, kwargs = [_arguments.for_dsl(arg) for arg in args], {k: _arguments.for_dsl(v) for k, v in kwargs.items()}
        with _TRACING, _dsl.compiling_for(arch), dump_folder() as folder:
            options = f"--gpu-arch {arch} --keep-ptx --generate-line-info --enable-assertions --dump-dir {folder}"
            self._function = cute.compile(function, *args, options=options, **kwargs)
            self._function.to()
        self.arch: str = arch
        self.ptx: str = self._function.__ptx__ or ""
        self._runtime_names = set(self._function.execution_args.signature.parameters)
        parameters = self._function.execution_args.original_signature.parameters
        self._signature = inspect.Signature([p for name, p in parameters.items() if name != "self"])
        self._expected = {name: describe(value) for name, value in self._bind(args, kwargs).items()}

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = self._signature.bind_partial(*args, **kwargs).arguments
        return {name: value for name, value in given.items() if name in self._runtime_names}

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        given = {name: _arguments.for_dsl(value) for name, value in self._bind(args, kwargs).items()}
        for name, value in given.items():
            require_match(name, self._expected.get(name), value)
        self._function(**{name: real_stream(value) for name, value in given.items()})


def real_stream(value: Any) -> Any:
    """The default stream for a fake one, whose null pointer the host code would follow."""
    from cuda.bindings import driver
    from cutlass.runtime import _FakeStream

    return driver.CUstream(0) if isinstance(value, _FakeStream) else value


class Compiletime(NamedTuple):
    """What compiled code takes for granted about a tensor or a pointer. An extent or stride is None if dynamic."""

    dtype: Any
    shape: tuple[int | None, ...] = ()
    stride: tuple[int | None, ...] = ()


def describe(value: Any) -> Any:
    """A `Compiletime` for a tensor or a pointer, the type of a DSL number, a list for a tuple, and otherwise None."""
    import torch
    from cutlass import Numeric
    from cutlass.cute import runtime

    if isinstance(value, tuple | list):
        return [describe(part) for part in value]
    if isinstance(value, Numeric):
        return type(value)
    if isinstance(value, torch.Tensor):
        value = runtime.from_dlpack(value.detach()).mark_layout_dynamic()
    if type(value) is runtime._Pointer:
        return Compiletime(value.dtype)
    if type(value) is runtime._Tensor:
        shape = _static(value.shape, value.dynamic_shapes_mask)
        return Compiletime(value.element_type, shape, _static(value.stride, value.dynamic_strides_mask))
    if type(value) is runtime._FakeTensor:
        shape, stride = (tuple(n if type(n) is int else None for n in part) for part in (value.shape, value.stride))
        return Compiletime(value.element_type, shape, stride)
    return None


def _static(values: Iterable[int], dynamic: Iterable[int]) -> tuple[int | None, ...]:
    return tuple(None if flag else value for value, flag in zip(values, dynamic, strict=True))


def require_match(name: str, expected: Any, value: Any, converted: bool = True) -> None:
    """Raises if `value` is not the kind of argument that was compiled for. The DSL checks this only with TVM FFI."""
    if isinstance(expected, list) and isinstance(value, tuple | list):
        converted = converted and type(value) in (tuple, list)  # The DSL drops plain numbers that are in named tuples.
        for k, (wanted, part) in enumerate(zip(expected, value, strict=False)):
            is_plain = isinstance(wanted, type) and type(part) in _CONVERSIONS
            if is_plain and not (converted and wanted.__name__ in _CONVERSIONS[type(part)]):
                raise ValueError(f"`{name}[{k}]` was compiled for {wanted}. Pass {wanted}({part}), not a plain number.")
            require_match(f"{name}[{k}]", wanted, part, converted)
    elif isinstance(expected, Compiletime) and isinstance(given := describe(value), Compiletime):
        _require_same_tensor(name, expected, given, value)


def _require_same_tensor(name: str, expected: Compiletime, given: Compiletime, value: Any) -> None:
    advice = "A GPU would compute garbage in silence. Compile the function again for this tensor."
    if _differ(expected.dtype, given.dtype):
        raise ValueError(f"`{name}` was compiled for {expected.dtype}, and is called with {given.dtype}. {advice}")
    if not (expected.shape and given.shape):
        return
    shape = tuple(value.shape)
    stride = tuple(value.stride() if callable(value.stride) else value.stride)
    fits = len(shape) == len(expected.shape) and all(
        extent in (None, n) and (step in (None, s) or n <= 1)
        for extent, step, n, s in zip(expected.shape, expected.stride, shape, stride, strict=True)
    )
    if not fits:
        layout = f"{expected.shape}:{expected.stride}".replace("None", "?")
        raise ValueError(f"`{name}` was compiled for {layout}, and is called with {shape}:{stride}. {advice}")


def _differ(first: Any, second: Any) -> bool:
    """Bytes are the usual storage for types that torch lacks, and the sign of an integer does not move its bits."""
    if any(kind.is_integer and kind.width == 8 for kind in (first, second)) and max(first.width, second.width) == 8:
        return False
    if first.is_integer and second.is_integer:
        return bool(first.width != second.width)
    return first is not second and {first.__name__, second.__name__} != {"Float32", "TFloat32"}
