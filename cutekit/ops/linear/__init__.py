"""`cutekit.linear`."""

from cutekit.ops.linear._api import linear

__all__ = ["linear"]
