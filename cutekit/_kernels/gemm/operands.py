"""The GEMM's operands, by name. The cache key, the kernels' arguments and the torch operator follow from this list."""

from typing import Any, NamedTuple

from cutekit.device.epilogue import Terms

_TWINS = {"a": "b", "b": "a", "scale_a": "scale_b", "scale_b": "scale_a"}


class Operands(NamedTuple):
    """One value for each tensor of a product: the tensor itself, its strides or its address. None if it is absent."""

    a: Any
    b: Any
    out: Any = None
    scale_a: Any = None
    scale_b: Any = None
    c: Any = None
    bias: Any = None

    @property
    def terms(self) -> Terms[Any]:
        """Those that the epilogue reads."""
        return Terms(*(getattr(self, name) for name in Terms._fields))

    def swapped(self) -> "Operands":
        """In the transposed product, A and B change places, and so do their scales."""
        return Operands(*(getattr(self, _TWINS.get(name, name)) for name in self._fields))


NAMES = Operands(*Operands._fields)
