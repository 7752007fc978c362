"""How attention's tensors look to TMA: the extents that the host checks, and the coordinates that warps use.

TMA itself clips a sequence whose end is known only on the GPU. So it loads zeros in place of the rows after it, which
might be NaN, and stores nothing over them. Such a sequence is addressed as the last of `FAR` positions. The mode of
heads also steps through rows, which puts the sequence's end anywhere, and a last mode takes those `FAR` rows off again
by wrapping around 2^64. Starting the descriptor early would save that mode, but a load faults if there is no memory at
its descriptor's address.
"""

import math
from typing import NamedTuple

from cutlass import Int32

from cutekit.device.ptx import Value, select

FAR = 2**30
MAX_PITCH = 2**64 // FAR  # bytes from one clipped row to the next
_LEAST_STRIDE_BYTES = 16

Modes = tuple[tuple[int, int], ...]  # extents, with their strides in elements


class Addressing(NamedTuple):
    """Turns a place in a tensor into TMA coordinates. If it `clips`, rows from `end` on lie outside the tensor."""

    clips: Value
    head_step: Value
    row_step: Value

    @classmethod
    def example(cls) -> "Addressing":
        """Values of the right types, to compile with."""
        return cls(Int32(0), Int32(0), Int32(0))

    def origin(self, row: Value, end: Value, head: Value, batch: Value, column: Value = 0) -> tuple[Value, ...]:
        """For a tile of one head."""
        clips = self.clips != 0
        position = select(clips, FAR - end + row, row)
        return position, column, head * self.head_step + end * self.row_step, batch, select(clips, FAR, 0)

    def group_origin(
        self, head: Value, row: Value, end: Value, kv_head: Value, batch: Value, column: Value = 0
    ) -> tuple[Value, ...]:
        """For a tile that packs the heads of one GQA group, from `head` in that group."""
        position, _, place, _, _ = self.origin(row, end, kv_head, batch)
        return head, position, column, place, select(self.clips != 0, FAR, batch)


class Geometry(NamedTuple):
    """The modes of a (batch, rows, heads, size) tensor. Packed sequences have a batch mode of stride 0."""

    modes: Modes
    element_bytes: int

    def by_head(self, clips: bool) -> tuple[Modes, Addressing]:
        """The modes that `Addressing.origin` counts in."""
        batch, rows, heads, size = self.modes
        if not clips:
            return (rows, size, heads, batch, (1, 0)), Addressing(0, 1, 0)
        places, addressing = self._places(heads)
        return ((FAR, rows[1]), size, places, batch, self._back()), addressing

    def by_group(self, group: int, clips: bool) -> tuple[Modes, Addressing]:
        """The modes that `Addressing.group_origin` counts in. Only packed sequences can be clipped."""
        batch, rows, (heads, by_head), size = self.modes
        groups = heads // group, group * by_head * (heads > group)
        if not clips:
            return ((group, by_head), rows, size, groups, batch), Addressing(0, 1, 0)
        places, addressing = self._places(groups)
        return ((group, by_head), (FAR, rows[1]), size, places, self._back()), addressing

    def _places(self, heads: tuple[int, int]) -> tuple[tuple[int, int], Addressing]:
        """One mode that reaches every row of every head."""
        rows, by_row = self.modes[1]
        unit = math.gcd(by_row, heads[1]) or _LEAST_STRIDE_BYTES // self.element_bytes
        addressing = Addressing(1, heads[1] // unit, by_row // unit)
        return ((heads[0] - 1) * addressing.head_step + rows * addressing.row_step + 1, unit), addressing

    def _back(self) -> tuple[int, int]:
        by_row = self.modes[1][1]
        return FAR + 1, by_row and MAX_PITCH // self.element_bytes - by_row
