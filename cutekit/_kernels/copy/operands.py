"""The copy's operands, by name."""

from typing import Any, NamedTuple


class Operands(NamedTuple):
    """The two tensors, or their addresses."""

    src: Any
    out: Any = None
