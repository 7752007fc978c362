"""A stand-in for the CUDA runtime, which a kernel's real host code is linked to. It hands each launch to a device."""

import contextlib
import ctypes
import functools
import math
import re
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutekit.sim import _tensormap
from cutekit.sim._card import Card
from cutekit.sim._errors import Unsupported
from cutekit.sim._launch import Launch
from cutekit.sim._program import Program, program_of
from cutekit.sim._ptx import parse
from cutekit.tensormap import TensorMap
from cutekit.tensormap._formats import FORMAT_NAMES, INTERLEAVES, L2_PROMOTIONS, OOB_FILLS, SWIZZLES

_CONFIG = struct.Struct("<3I3IQQQI")  # cudaLaunchConfig_t
_ATTRIBUTE = struct.Struct("<I4x3I52x")  # cudaLaunchAttribute
_FATBIN = struct.Struct("<IHHQ")  # a magic number, a version, this header's size, and the size of the rest
_TRAILER = struct.Struct("<8sQ")  # after a fatbin: a mark, and the size of the compressed PTX that follows
_FATBIN_MAGIC, _PTX_MARK = 0xBA55ED50, b"cutekit1"
_COOPERATIVE, _CLUSTER_DIMENSION = 2, 4
_NO_DEVICE, _COOPERATIVE_LAUNCH_TOO_LARGE = 100, 720  # in cudaError_t
_ARGUMENTS = 12  # the most that any of these functions takes; reading more than were passed is harmless
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * _ARGUMENTS)
_NO_EFFECT = {
    "cudaFuncSetAttribute",
    "cudaKernelSetAttributeForDevice",
    "cudaSetDevice",
    "cudaDeviceSynchronize",
    "cudaStreamSynchronize",
    "cudaStreamWaitEvent",
    "cudaEventRecord",
    "cudaProfilerStart",
    "cudaProfilerStop",
    "cuda_dialect_assert_success",
    "cuda_dialect_print_on_error",
}
_LOW = 2**32 - 1  # The upper half of a register that passes an int is junk.

_handles: dict[Any, int] = {}  # a library's PTX, or a kernel's PTX and name, to its index in `_objects`
_objects: list[Any] = [None]
_thread = threading.local()


class Request(NamedTuple):
    """A launch that host code has asked for."""

    program: Program
    launch: Launch
    parameters: bytes


@dataclass
class _Call:
    card: Card
    run: Callable[[Request], None]
    ptx: str
    error: BaseException | None = None


@contextlib.contextmanager
def serving(card: Card, run: Callable[[Request], None], ptx: str = "") -> Iterator[None]:
    """Host code that this thread calls in the block sees `card`, and its launches go to `run`.

    `ptx` is for host code that does not carry its own. An error cannot pass through native frames, so the rest of the
    host code's calls are skipped, and the error is raised at the end of the block.
    """
    outer, call = getattr(_thread, "call", None), _Call(card, run, ptx)
    _thread.call = call
    try:
        yield
    finally:
        _thread.call = outer
    if call.error:
        raise call.error


def is_serving() -> bool:
    return getattr(_thread, "call", None) is not None


def require_arch(ptx: str, arch: str) -> None:
    if (target := re.search(r"\.target\s+(sm_\d+a)", ptx)) and target[1] != arch:
        raise ValueError(f"This kernel was compiled for {target[1]}, and the device is {arch}.")


def with_ptx(fatbin: bytes, ptx: str) -> bytes:
    """The fatbin with its PTX after it, where a real driver does not look. It then survives export and caching."""
    text = zlib.compress(ptx.encode(), 1)
    return fatbin[: _fatbin_size(fatbin)] + _TRAILER.pack(_PTX_MARK, len(text)) + text


def is_fatbin(data: bytes) -> bool:
    return len(data) >= _FATBIN.size and _FATBIN.unpack_from(data)[0] == _FATBIN_MAGIC


def _fatbin_size(data: bytes) -> int:
    return sum(_FATBIN.unpack_from(data)[2:])


def _ptx_after(address: int) -> str:
    header = ctypes.string_at(address, _FATBIN.size)
    if not is_fatbin(header):
        return ""
    at = address + _fatbin_size(header)
    mark, size = _TRAILER.unpack(ctypes.string_at(at, _TRAILER.size))
    return zlib.decompress(ctypes.string_at(at + _TRAILER.size, size)).decode() if mark == _PTX_MARK else ""


def address_of(symbol: str) -> int:
    """The address of the stand-in for one of the DSL runtime's functions."""
    # Objects are unloaded as late as interpreter exit, when Python can no longer be called: any harmless C will do.
    unloads = symbol == "cuda_dialect_unload_library_once"
    function = ctypes.CDLL(None).getpid if unloads else _callback(symbol.lstrip("_"))
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _callback(name: str) -> Any:
    def answer(*args: int) -> int:
        call = getattr(_thread, "call", None)
        try:
            if name in _NO_EFFECT:
                pass
            elif hasattr(_Loader, name):
                getattr(_Loader, name)(*args)
            elif not call:
                return _NO_DEVICE
            elif not hasattr(_Runtime, name):
                raise Unsupported(f"The host code calls {name}, which the simulator does not provide.")
            elif not call.error:
                return getattr(_Runtime(call), name)(*args) or 0
        except BaseException as error:
            if not call:
                return _NO_DEVICE
            call.error = call.error or error
        return 0

    return _CALLBACK(answer)


def _give_handle(at: int, value: Any) -> None:
    if value not in _handles:
        _handles[value] = len(_objects)
        _objects.append(value)
    ctypes.c_uint64.from_address(at).value = _handles[value]


def _read(address: int, kind: Any, count: int) -> tuple[int, ...]:
    return tuple((kind * count).from_address(address))


class _Loader:
    """The CUDA functions that load kernels, under their own names. They may be called with no device at hand."""

    @staticmethod
    def cuda_dialect_init_library_once(library: int, init: int, load_to_device: int, *_: int) -> None:
        if not ctypes.c_uint64.from_address(library).value:
            ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(init)(library)
            ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(load_to_device)(library, 0)

    @staticmethod
    def cudaLibraryLoadData(library: int, data: int, *_: int) -> None:
        _give_handle(library, _ptx_after(data))

    @staticmethod
    def cudaLibraryGetKernel(kernel: int, library: int, name: int, *_: int) -> None:
        _give_handle(kernel, (_objects[library], ctypes.string_at(name).decode()))

    @staticmethod
    def cudaGetDevice(result: int, *_: int) -> None:
        ctypes.c_int.from_address(result).value = 0

    cuKernelGetAttribute = cudaGetDevice  # Only static shared memory is asked for, to set a limit that is ignored.
    cuDeviceGet = cudaGetDevice

    @staticmethod
    def cudaDeviceGetAttribute(result: int, attribute: int, *_: int) -> None:
        # Loading asks only for limits that all architectures share.
        known = (_thread.call.card if is_serving() else Card("sm_90a", 1)).attributes()
        if attribute & _LOW not in known:
            raise Unsupported(f"The host code asks for device attribute {attribute & _LOW}, which the simulator lacks.")
        ctypes.c_int.from_address(result).value = known[attribute & _LOW]


class _Runtime:
    """The other CUDA functions that host code calls, under their own names."""

    def __init__(self, call: _Call) -> None:
        self._call, self._card = call, call.card

    def cudaGetDeviceCount(self, result: int, *_: int) -> None:
        ctypes.c_int.from_address(result).value = 1

    def cudaOccupancyMaxActiveBlocksPerMultiprocessor(self, result: int, kernel: int, *rest: int) -> None:
        ctypes.c_int.from_address(result).value = self._ctas_per_sm(self._program(kernel), rest[0] & _LOW, rest[1])

    def cuTensorMapEncodeTiled(self, result: int, dtype: int, rank: int, address: int, *rest: int) -> None:
        extents, strides, box, steps = rest[:4]
        rank &= _LOW
        interleave, swizzle, promotion, fill = (value & _LOW for value in rest[4:])
        swizzle_bytes, swizzle_atom = list(SWIZZLES)[swizzle]
        descriptor = TensorMap(
            FORMAT_NAMES[dtype & _LOW],
            _read(extents, ctypes.c_uint64, rank),
            _read(strides, ctypes.c_uint64, rank - 1),
            _read(box, ctypes.c_uint32, rank),
            element_strides=_read(steps, ctypes.c_uint32, rank),
            swizzle_bytes=swizzle_bytes,
            swizzle_atom=swizzle_atom,
            oob_fill=OOB_FILLS[fill],
            interleave_bytes=INTERLEAVES[interleave],
            l2_promotion_bytes=L2_PROMOTIONS[promotion],
        )
        ctypes.memmove(result, _tensormap.encode(descriptor, address, self._card.arch), _tensormap.SIZE)

    def cudaLaunchKernelEx(self, config: int, kernel: int, arguments: int, *_: int) -> int:
        *shape, shared_bytes, _stream, attributes, count = _CONFIG.unpack(ctypes.string_at(config, _CONFIG.size))
        program = self._program(kernel)
        given = ctypes.string_at(attributes, count * _ATTRIBUTE.size)
        settings = {kind: tuple(values) for kind, *values in _ATTRIBUTE.iter_unpack(given)}
        cluster = settings.get(_CLUSTER_DIMENSION, program.cluster)
        launch = Launch(program.entry.name, tuple(shape[:3]), tuple(shape[3:]), cluster, shared_bytes)
        resident = self._card.sm_count * self._ctas_per_sm(program, math.prod(launch.block), shared_bytes)
        if settings.get(_COOPERATIVE, (0,))[0] and math.prod(launch.grid) > resident:
            return _COOPERATIVE_LAUNCH_TOO_LARGE  # Programs try such a launch, and expect the driver's answer.
        pointers = _read(arguments, ctypes.c_uint64, len(program.parameters))
        values = [ctypes.string_at(at, p.size) for at, p in zip(pointers, program.parameters, strict=True)]
        self._call.run(Request(program, launch, program.pack(values)))
        return 0

    def _program(self, kernel: int) -> Program:
        ptx, name = _objects[kernel]
        if not (ptx := self._call.ptx or ptx):
            raise Unsupported(
                f"{name} was compiled outside the simulator, so its PTX was not kept. Compile it again here; "
                "if it came from a library's cache of kernels, point that cache at an empty folder."
            )
        require_arch(ptx, self._card.arch)
        return program_of(parse(ptx)[name])

    def _ctas_per_sm(self, program: Program, threads: int, dynamic_bytes: int) -> int:
        static = sum(variable.size for variable in program.entry.variables if variable.space == "shared")
        return self._card.ctas_per_sm(max(threads, 1), static + dynamic_bytes)
