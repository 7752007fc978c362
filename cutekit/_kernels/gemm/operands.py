"""The GEMM's operands, by name. The cache key, the kernels' arguments and the torch operator follow from this list."""

from typing import Any, NamedTuple

from cutekit.device.epilogue import Terms

_TWINS = {"a": "b", "b": "a", "scale_a": "scale_b", "scale_b": "scale_a"}
_TWINS |= {"blocks_a": "blocks_b", "blocks_b": "blocks_a"}
BLOCKS = ("blocks_a", "blocks_b", "blocks_b_up")  # the scales of MX and NVFP4, which the tensor cores apply


class Operands(NamedTuple):
    """One value for each tensor of a product: the tensor itself, its strides or its address. None if it is absent."""

    a: Any
    b: Any
    out: Any = None
    scale_a: Any = None
    scale_b: Any = None
    c: Any = None
    bias: Any = None
    blocks_a: Any = None
    blocks_b: Any = None

    @property
    def terms(self) -> Terms[Any]:
        """Those that the epilogue reads."""
        return Terms(*(getattr(self, name) for name in Terms._fields))

    def swapped(self) -> "Operands":
        """In the transposed product, A and B change places, and so do their scales."""
        return Operands(*(getattr(self, _TWINS.get(name, name)) for name in self._fields))


NAMES = Operands(*Operands._fields)


def without_blocks(values: Operands) -> tuple[Any, ...]:
    """The values that a kernel takes if it never has `BLOCKS`."""
    return tuple(value for name, value in zip(NAMES, values, strict=True) if name not in BLOCKS)


class FusedOperands(NamedTuple):
    """The same for a grouped, gated or quantising product. A plain one has its own shorter list, to save host time.

    In a gated product, the operands that run along N are the gate's, and each has a twin of the same strides for the
    up projection. `pre` receives the activation's argument. `offsets` has each group's end, or its count of rows.
    """

    a: Any
    b: Any
    out: Any = None
    scale_a: Any = None
    scale_b: Any = None
    c: Any = None
    bias: Any = None
    b_up: Any = None
    scale_b_up: Any = None
    c_up: Any = None
    bias_up: Any = None
    offsets: Any = None
    gather: Any = None
    row_weights: Any = None
    out_scale: Any = None
    pre: Any = None
    pre_up: Any = None
    blocks_b_up: Any = None
    blocks_a: Any = None
    blocks_b: Any = None

    @property
    def terms(self) -> Terms[Any]:
        """Those that the epilogue reads."""
        return Terms(*(getattr(self, name) for name in Terms._fields))

    @property
    def up_terms(self) -> Terms[Any]:
        """The same for the up projection."""
        return Terms(*(getattr(self, UP_TWINS.get(name, name)) for name in Terms._fields))


FUSED_NAMES = FusedOperands(*FusedOperands._fields)
UP_TWINS = {name: f"{name}_up" for name in Operands._fields if f"{name}_up" in FUSED_NAMES}
