"""`cutekit.kernel`."""

from cutekit.ops.kernel._api import kernel

__all__ = ["kernel"]
