"""Products that are grouped, gated or quantising. `cutekit.gemm` and `cutekit.grouped_gemm` both come here."""

from cutekit.ops.gemm.fused._calls import dense, is_fused, preview, product

__all__ = ["dense", "is_fused", "preview", "product"]
