"""Puts cutekit's kernels into torch models.

If `transformers` 5 is installed, importing this also registers "cutekit" as an attention and an experts implementation.
"""

from cutekit.nn._bridge import bridge
from cutekit.nn._convert import Report, convert, report
from cutekit.nn._fp8 import fp8_linear
from cutekit.nn._linear import Linear
from cutekit.nn._warmup import Product, warmup

__all__ = ["Linear", "Product", "Report", "convert", "fp8_linear", "report", "warmup"]

if bridge is not None:
    bridge.register()
