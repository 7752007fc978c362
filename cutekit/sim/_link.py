"""Loads the DSL's host object code with its calls to CUDA sent to Python functions instead.

The DSL's loader takes an object file and shared libraries, and no addresses. So the object gets one more section, of
jumps to the Python functions, and its undefined CUDA symbols become definitions in that section.
"""

import ctypes
import functools
import platform
import re
import struct
from collections.abc import Callable
from typing import Any

from cutekit.sim._errors import Unsupported

_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_SYMBOL_TABLE, _CODE, _LOADED_AND_EXECUTABLE = 2, 1, 6
CUDA_SYMBOL = re.compile(r"_cu[A-Z]|_cuda|cuda_dialect_(?!get_error_name)")
# Each jumps to the address in the 8 bytes after it.
_JUMPS = {"x86_64": bytes.fromhex("ff25020000009090"), "aarch64": bytes.fromhex("5000005800021fd6")}


def link(object_code: bytes, resolve: Callable[[str], int]) -> Any:
    """An execution engine for `object_code`, whose CUDA functions are at the addresses that `resolve` gives."""
    return _engine_type()(_redirect(object_code, resolve), runtime_libraries(), True)


def _engine_type() -> Any:
    from cutlass.cute import export  # Its name for the class is one that `_dsl.compiling_for` leaves alone.

    return export._BinaryExecutionEngine


@functools.cache
def runtime_libraries() -> list[str]:
    """The DSL's libraries, made visible to all code. Without a GPU the DSL does not load them itself."""
    from cutlass import cute

    paths = cute.runtime.find_runtime_libraries(enable_tvm_ffi=True)
    for path in paths:
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    return paths


def _redirect(object_code: bytes, resolve: Callable[[str], int]) -> bytes:
    if platform.machine() not in _JUMPS:
        raise Unsupported(f"The simulator runs host code on {' and '.join(_JUMPS)}, not on {platform.machine()}.")
    elf = bytearray(object_code + bytes(-len(object_code) % 16))
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    headers = elf[table : table + count * _SECTION.size]
    sections = list(_SECTION.iter_unpack(headers))
    start, size, names_index = next(section[4:7] for section in sections if section[1] == _SYMBOL_TABLE)
    names = sections[names_index][4]
    jumps = b""
    for at in range(start, start + size, _SYMBOL.size):
        name_at, info, other, section, _, _ = _SYMBOL.unpack_from(elf, at)
        name = elf[names + name_at : elf.index(0, names + name_at)].decode()
        if not section and CUDA_SYMBOL.match(name):
            _SYMBOL.pack_into(elf, at, name_at, info, other, count, len(jumps), 0)
            jumps += _JUMPS[platform.machine()] + struct.pack("<Q", resolve(name))
    headers += _SECTION.pack(0, _CODE, _LOADED_AND_EXECUTABLE, 0, len(elf), len(jumps), 0, 0, 16, 0)
    struct.pack_into("<Q", elf, 0x28, len(elf) + len(jumps))
    struct.pack_into("<H", elf, 0x3C, count + 1)
    return bytes(elf + jumps + headers)
