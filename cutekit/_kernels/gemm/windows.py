"""Lets TMA clip a tile at the end of its group, which only the GPU knows.

Along the ragged mode, a group is addressed as the last rows of a window that is `FAR` long. The inner batch mode steps
by one row, and its coordinate is where the group ends. So a load gives zeros in place of the next group's rows, and a
store leaves them alone. A last mode takes the `FAR` rows off again by wrapping around 2^64, since the descriptor's
own address must be that of real memory.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cutlass import Int64

from cutekit.device.epilogue import Matrix
from cutekit.device.ptx import Value
from cutekit.device.tma import TmaTensor

FAR = 2**30
MAX_PITCH = 2**64 // FAR  # bytes from one row of a window to the next


class WindowedTensor(TmaTensor):
    """Takes the same four coordinates as any operand, and adds that of the last mode."""

    def __new_from_mlir_values__(self, values: list[Any]) -> TmaTensor:
        return dataclasses.replace(self, _descriptor=values[0])

    def load(self, address: Value, barrier: Value, origin: Sequence[Value], *options: Any, **named: Any) -> None:
        super().load(address, barrier, (*origin, FAR), *options, **named)

    def store(self, address: Value, origin: Sequence[Value], *options: Any, **named: Any) -> None:
        super().store(address, (*origin, FAR), *options, **named)


def windowed(matrix: Matrix) -> Matrix:
    """The same addressing for threads' own loads and stores. A matrix with no inner batch stride stays as it is."""
    return Matrix(matrix.address - Int64(FAR) * matrix.strides.inner_batch, matrix.strides)
