"""The arguments that every operator's kernel takes, which follow from the operator's named operands.

They are an address for each operand, or 0 if it is absent; the numbers that change from call to call; the `params`,
which depend only on the tensors' shapes and strides; the workspace's address; and the stream.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Int64

from cutekit.device.ptx import Value


class Arguments(NamedTuple):
    """A launch's arguments by name. `addresses` is the operator's named tuple of operands."""

    addresses: Any
    numbers: tuple[Value, ...]
    params: Any
    workspace: Value
    stream: Any

    @classmethod
    def of(cls, operands: Any, arguments: Sequence[Any]) -> "Arguments":
        """Names the flat arguments of a kernel's `__call__`."""
        count = len(operands._fields)
        return cls(operands(*arguments[:count]), tuple(arguments[count:-3]), *arguments[-3:])


def example_arguments(operands: Any, numbers: Sequence[Value], params: Any) -> tuple[Any, ...]:
    """What a kernel's `arguments()` returns, given examples of its numbers and params."""
    return *(Int64(0) for _ in operands._fields), *numbers, params, Int64(0)
