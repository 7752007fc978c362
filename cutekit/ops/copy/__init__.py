"""`cutekit.copy`."""

from cutekit.ops.copy._api import copy

__all__ = ["copy"]
