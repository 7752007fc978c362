"""`cutekit.gemm` and `cutekit.explain_gemm`."""

from cutekit.ops.gemm._api import gemm
from cutekit.ops.gemm._explain import explain_gemm

__all__ = ["explain_gemm", "gemm"]
