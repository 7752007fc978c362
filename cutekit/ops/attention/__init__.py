"""`cutekit.attention`."""

from cutekit.ops.attention._api import attention

__all__ = ["attention"]
