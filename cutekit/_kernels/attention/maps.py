"""How attention's tensors look to TMA: the extents that the host checks, and the coordinates that warps use.

TMA itself clips packed sequences, so it loads zeros in place of the next one's keys, which might be NaN, and stores
nothing over the next one's output. Each sequence is addressed as the last of `FAR` positions, in a batch mode that
steps by one row and so can end anywhere. A last mode takes those `FAR` rows off again, by wrapping around 2^64.
Starting the descriptor early would save that mode, but a load faults if there is no memory at its descriptor's address.
"""

from typing import NamedTuple

from cutekit.device.ptx import Value, select

FAR = 2**30
MAX_PITCH = 2**64 // FAR  # bytes from one packed row to the next

Modes = tuple[tuple[int, int], ...]  # extents, with their strides in elements


class Geometry(NamedTuple):
    """A tensor of (batch, rows, heads, size), or of packed (rows, heads, size)."""

    modes: Modes
    element_bytes: int

    def keys(self) -> Modes:
        """For K and V."""
        *batch, rows, heads, size = self.modes
        if batch:
            return rows, size, heads, *batch, (1, 0)
        return (FAR, rows[1]), size, heads, (rows[0] + 1, rows[1]), self._back()

    def queries(self, group: int) -> Modes:
        """Packed sequences have no mode left to end a group of heads, so a tile's spare rows hold the next group's."""
        *batch, rows, (heads, by_head), size = self.modes
        if batch:
            return (group, by_head), rows, size, (heads // group, group * by_head), *batch
        return (heads, by_head), (FAR, rows[1]), size, (rows[0] + 1, rows[1]), self._back()

    def output(self, group: int) -> Modes:
        """It is contiguous, so one mode can step through both KV heads and rows."""
        *batch, rows, (heads, by_head), size = self.modes
        if batch:
            return self.queries(group)
        ends = (rows[0] + 1) * (heads // group), group * by_head
        return (group, by_head), (FAR, rows[1]), size, ends, self._back()

    def _back(self) -> tuple[int, int]:
        return FAR + 1, MAX_PITCH // self.element_bytes - self.modes[0][1]


class Origins(NamedTuple):
    """The coordinates of a tile in each of those. If lengths vary, `batch` is the row at which the sequence ends."""

    varies: Value
    group: Value
    kv_heads: Value

    def first_position(self, length: Value) -> Value:
        """Where a sequence starts."""
        return select(self.varies, FAR - length, 0)

    def keys(self, position: Value, kv_head: Value, batch: Value) -> tuple[Value, ...]:
        return position, 0, kv_head, batch, select(self.varies, FAR, 0)

    def queries(self, head: Value, position: Value, kv_head: Value, batch: Value) -> tuple[Value, ...]:
        head = select(self.varies, kv_head * self.group + head, head)
        return head, position, 0, select(self.varies, batch, kv_head), select(self.varies, FAR, batch)

    def output(self, head: Value, position: Value, column: int, kv_head: Value, batch: Value) -> tuple[Value, ...]:
        kv_head = select(self.varies, batch * self.kv_heads + kv_head, kv_head)
        return head, position, column, kv_head, select(self.varies, FAR, batch)
