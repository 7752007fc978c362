"""Layout algebra, checked TMA plans, and the GPU kernels that they drive."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cutekit.nn import warmup
    from cutekit.ops.attention import attention
    from cutekit.ops.conv import conv
    from cutekit.ops.copy import copy
    from cutekit.ops.gemm import explain_gemm, gemm
    from cutekit.ops.grouped_gemm import grouped_gemm
    from cutekit.ops.kernel import kernel
    from cutekit.ops.linear import linear
    from cutekit.ops.quantize import quantize, to_blocked

__all__ = [
    "attention",
    "conv",
    "copy",
    "explain_gemm",
    "gemm",
    "grouped_gemm",
    "kernel",
    "linear",
    "quantize",
    "to_blocked",
    "warmup",
]

# Loaded on first use, so that `import cutekit` needs neither torch nor the DSL.
_CALLS = {
    "attention": "ops.attention",
    "conv": "ops.conv",
    "copy": "ops.copy",
    "explain_gemm": "ops.gemm",
    "gemm": "ops.gemm",
    "grouped_gemm": "ops.grouped_gemm",
    "kernel": "ops.kernel",
    "linear": "ops.linear",
    "quantize": "ops.quantize",
    "to_blocked": "ops.quantize",
    "warmup": "nn",
}
_MODULES = ("device", "gemm_sm90", "gemm_sm100", "gemm_warps", "layouts", "nn", "runtime", "sim", "tma", "views")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"cutekit.{name}")
    if name not in _CALLS:
        raise AttributeError(f"module 'cutekit' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"cutekit.{_CALLS[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*_CALLS, *_MODULES])
