"""`cutekit.grouped_gemm`."""

from cutekit.ops.grouped_gemm._api import grouped_gemm

__all__ = ["grouped_gemm"]
