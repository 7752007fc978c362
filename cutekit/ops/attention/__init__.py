"""`cutekit.attention`."""

from cutekit.ops.attention._api import attention
from cutekit.ops.attention._warmup import kernels_for

__all__ = ["attention", "kernels_for"]
