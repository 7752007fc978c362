"""`cutekit.conv`."""

from cutekit.ops.conv._api import conv

__all__ = ["conv"]
