"""`cutekit.quantize` and `cutekit.to_blocked`."""

from cutekit.ops.quantize._api import quantize
from cutekit.ops.quantize._reblock import to_blocked

__all__ = ["quantize", "to_blocked"]
