"""Compiling kernels without a GPU, keeping them on disk, and launching them."""

from cutekit.runtime._artifact import Artifact
from cutekit.runtime._cache import cache_dir
from cutekit.runtime._compile import Kernel, compile_kernel
from cutekit.runtime._occupancy import Occupancy
from cutekit.runtime._parallel import compile_all
from cutekit.runtime._policy import CompilationForbidden, allow_compilation
from cutekit.runtime._target import DeviceError, Target, target_for, use_target

__all__ = [
    "Artifact",
    "CompilationForbidden",
    "DeviceError",
    "Kernel",
    "Occupancy",
    "Target",
    "allow_compilation",
    "cache_dir",
    "compile_all",
    "compile_kernel",
    "target_for",
    "use_target",
]
