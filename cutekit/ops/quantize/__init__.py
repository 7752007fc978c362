"""`cutekit.quantize`."""

from cutekit.ops.quantize._api import quantize

__all__ = ["quantize"]
