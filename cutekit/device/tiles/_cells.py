"""The registers behind a tile and its views."""

from collections.abc import Sequence
from typing import Any

from cutlass._mlir import ir

from cutekit.device.ptx import Registers, Value


class Cells:
    """Values that become `Registers` once a loop or branch uses them. Most tiles never need that, and trace faster.

    `writing` and `reading` hold the products that have been started on these registers and not yet waited for.
    On Blackwell, `tensor_memory` has the place of each part that has been an accumulator.
    """

    def __init__(self, kind: type, values: Sequence[Value] | Registers) -> None:
        self.kind, self._values, self._home = kind, values, ir.InsertionPoint.current.block
        self.writing: dict[tuple[int, ...], Any] = {}
        self.reading: set[Any] = set()
        self.tensor_memory: dict[Any, Any] = {}
        self.tokens: dict[ir.Value, Any] = {}  # what has stood for each tile in the DSL's own loops and branches

    def read(self, indices: Sequence[int]) -> list[Value]:
        """The present values."""
        values = self._reach()
        return [values[index] for index in indices]

    def write(self, indices: Sequence[int], new: Sequence[Value]) -> None:
        """Replaces some values."""
        values = self._reach()
        for index, value in zip(indices, new, strict=True):
            values[index] = self.kind(value)

    def registers(self, indices: Sequence[int]) -> Registers:
        """Some of the values, as variables that stay tied to these."""
        self._reach()
        self._keep()
        assert isinstance(self._values, Registers)
        return self._values.pick(indices)

    def _keep(self) -> None:
        if not isinstance(self._values, Registers):
            registers = Registers(len(self._values), self.kind, fill=None)
            registers.assign(self._values)
            self._values = registers

    def _reach(self) -> Any:
        block, enclosing = ir.InsertionPoint.current.block, None
        while block != self._home:
            enclosing = block.owner.operation
            if enclosing.parent is None or not enclosing.attached:
                raise ValueError(
                    "This tile was made inside a `loop` or `when`, and does not exist outside it. Make the tile "
                    "before, and change it in place: `tile.assign(...)`, `tile += ...` or `copy(..., tile)`."
                )
            block = enclosing.block
        if enclosing is not None and not isinstance(self._values, Registers):
            with ir.InsertionPoint(enclosing):
                self._keep()
        return self._values
