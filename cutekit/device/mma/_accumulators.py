"""How `mma` uses Blackwell's tensor cores: a register tile's accumulators move to tensor memory while products run.

The first product stores the tile there, later ones add to it, and `wait_for_mma` loads it back. The team's first warp
issues every MMA. The kernel claims tensor memory at its start and frees it at its end, if any product needs it.
"""

from collections.abc import Iterator

from cutlass import Boolean, Int32
from cutlass._mlir import ir

from cutekit.device.mma._tcgen05 import (
    Accumulator,
    commit,
    fence_after_sync,
    fence_before_sync,
    tcgen05_mma,
    wait_for_tmem_writes,
)
from cutekit.device.mma._tmem import TMEM_COLUMNS, TensorMemory
from cutekit.device.ptx import SHARED_BYTES, Registers, SharedMemory, Value, ptx, shared_address, when
from cutekit.device.sync import Cluster, elect_one, lane_index, sync_warp, thread_index, wait_for_phase, warp_index
from cutekit.device.tiles import MmaFragment, RegisterTile, RowFragment, SharedTile

_IN_FLIGHT = 4  # products, each with an mbarrier
_DRAINED, _FINISHED, _BARRIERS = _IN_FLIGHT, _IN_FLIGHT + 1, _IN_FLIGHT + 2
_BARRIER_BYTES = 8
_ONE_CTA = Cluster()


def mma_rows(c: RegisterTile) -> int:
    """The M of a tcgen05 MMA whose results `c`'s warps can each read their part of, or 0 if there is none."""
    (rows, columns), (down, across) = c.shape, c.warps
    if c.dtype != "float32" or down % 4 or across > 1 or columns % 16 or columns > 256 or rows == 1:
        return 0
    if c.fragment == MmaFragment():
        return 128 if down in (4, 8) and rows % 128 == 0 else 64
    return 128 if c.fragment == RowFragment() else 0


class Accumulators:
    """One kernel's tensor memory. Make it where the kernel starts, and `close` it where it ends."""

    def __init__(self, warps: int, memory: SharedMemory, columns: int = TMEM_COLUMNS) -> None:
        self.warps, self.memory, self.limit, self.columns = warps, memory, columns, 0
        self.base = Registers(1, Int32)
        self._anchor = thread_index().ir_value().owner
        self._reserved: list[Slot] = []
        self._shared: dict[object, Slot] = {}

    def at_start(self) -> ir.InsertionPoint:
        """Code that is traced in this context runs at the kernel's start."""
        return ir.InsertionPoint(self._anchor)

    def slot_of(self, c: RegisterTile) -> "Slot":
        """The place of a tile whose products outlast the calls that start them."""
        if (key := tuple(c._slots)) not in c._cells.tensor_memory:
            c._cells.tensor_memory[key] = Slot(self, c)
        return c._cells.tensor_memory[key]

    def shared_slot(self, c: RegisterTile) -> "Slot":
        """The place that all tiles like this one share, for products that are waited for at once."""
        if (key := (c.shape, c.warps, c.fragment)) not in self._shared:
            self._shared[key] = Slot(self, c)
        self._shared[key].tile = c
        return self._shared[key]

    def reserve(self, slot: "Slot") -> bool:
        """Gives a slot its columns and barriers, if there is room."""
        if slot in self._reserved:
            return True
        size = slot.teams * _BARRIERS * _BARRIER_BYTES
        if self.columns + slot.teams * slot.columns > self.limit or self.memory.bytes + size + 64 > SHARED_BYTES:
            return False
        slot.offset = self.memory.allocate(size, name="mma")
        with self.at_start():
            team = warp_index() // slot.warps if slot.teams > 1 else 0
            barriers = shared_address(slot.offset) + team * _BARRIERS * _BARRIER_BYTES
            slot.place.assign([self.columns + team * slot.columns, barriers])
        self.columns += slot.teams * slot.columns
        self._reserved.append(slot)
        return True

    def leave_to_kernel(self) -> None:
        """The kernel claims tensor memory itself, so `mma` must not."""
        if self.columns:
            raise ValueError("mma has taken this kernel's tensor memory. Call TensorMemory.allocate before any mma.")
        self.limit = 0

    def close(self, cluster: Cluster) -> None:
        """Adds the claim at the kernel's start, and frees the columns here."""
        columns, self.columns = self.columns, 0
        if not columns:
            return
        tmem = TensorMemory.allocate(self.memory, columns, self.warps - 1, _ONE_CTA, named_barrier=0)
        if cluster.size > 1:
            self.memory.bytes = max(self.memory.bytes, tmem.least_shared_bytes)
        with self.at_start():
            warp = warp_index()
            with when(warp == 0):
                for slot in self._reserved:
                    slot.initialize()
                self.base[0] = tmem.claim()
            with when(warp != 0):
                self.base[0] = tmem.address()
        for slot in self._reserved:
            slot.wait(0)
        fence_before_sync()
        ptx("bar.sync 0;")
        with when(warp == 0):
            tmem.free(self.base[0])


class Slot:
    """The columns and barriers of one tile, for each team that holds it.

    Only the issuing warp waits for single products. The others meet it twice in a run of products: it starts once all
    have finished with the columns (`_DRAINED`), and they load the results once the last is done (`_FINISHED`).
    """

    def __init__(self, owner: Accumulators, tile: RegisterTile) -> None:
        self.owner, self.tile, self.rows, self.warps, self.offset = owner, tile, mma_rows(tile), tile.warps[0], 0
        self.teams, self.columns = owner.warps // self.warps, tile.shape[0] // self.rows * tile.shape[1]
        with owner.at_start():
            self.place = Registers(2, Int32)  # the first column, and the address of the first barrier
            self._resident, self._issued, self._runs = Registers(1, Boolean), Registers(1, Int32), Registers(1, Int32)
            self._issues = warp_index() % self.warps == 0

    def initialize(self) -> None:
        """One warp sets up the barriers of all teams."""
        with elect_one():
            for index in range(self.teams * _BARRIERS):
                count = self.warps if index % _BARRIERS == _DRAINED else 1
                ptx(
                    f"mbarrier.init.shared::cta.b64 [$0], {count};",
                    shared_address(self.offset + index * _BARRIER_BYTES),
                )
        ptx("fence.mbarrier_init.release.cluster;")

    def multiply(self, a: SharedTile, b: SharedTile, accumulate: Value) -> None:
        """Starts `tile += a @ b.T`."""
        with when(~self._resident[0]):
            if accumulate is not False:
                with when(accumulate):
                    for accumulator, row, column, part in self._parts():
                        accumulator.write(part.fragment, row, column, part._cells.read(part._slots))
                    wait_for_tmem_writes()
            fence_before_sync()
            sync_warp()
            ptx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", self._barrier(_DRAINED), lane_index() == 0)
            with when(self._issues):
                wait_for_phase(self._barrier(_DRAINED), self._runs[0] & 1)
        self._resident[0] = True
        self.wait(_IN_FLIGHT - 1)
        with when(self._issues):
            fence_after_sync()
            for row in range(0, self.tile.shape[0], self.rows):
                tcgen05_mma(self._accumulator(row), a, b, _ONE_CTA, accumulate, row)
            commit(self._barrier(self._issued[0] & _IN_FLIGHT - 1), _ONE_CTA)
        self._issued[0] += 1

    def wait(self, pending: int) -> None:
        """The issuing warp waits for all but the last `pending` products. A new barrier counts as having had one."""
        if pending < _IN_FLIGHT:
            with when(self._issues & self._resident[0]):
                last = self._issued[0] - 1 - pending
                wait_for_phase(self._barrier(last & _IN_FLIGHT - 1), last >> _IN_FLIGHT.bit_length() - 1 & 1)

    def drain(self) -> None:
        """Waits for every product, and brings the tile back to its registers."""
        with when(self._resident[0]):
            with when(self._issues):
                commit(self._barrier(_FINISHED), _ONE_CTA)
            wait_for_phase(self._barrier(_FINISHED), self._runs[0] & 1)
            fence_after_sync()
            for accumulator, row, column, part in self._parts():
                part._cells.write(part._slots, accumulator.read(part.fragment, row, column, part.shape[1]))
            self._runs[0] += 1
        self._resident[0] = False

    def _barrier(self, index: Value) -> Value:
        return self.place[1] + index * _BARRIER_BYTES

    def _accumulator(self, row: Value) -> Accumulator:
        """That of the MMA which computes a row."""
        width = self.tile.shape[1]
        return Accumulator((self.rows, width), self.owner.base[0] + self.place[0] + row // self.rows * width)

    def _parts(self) -> Iterator[tuple[Accumulator, Value, int, RegisterTile]]:
        """This warp's strips, in pieces that one instruction moves, each with its place in its accumulator."""
        for (row, _), strip in self.tile.strips():
            column = 0
            while left := strip.shape[1] - column:
                width = min(64, 1 << left.bit_length() - 1)
                yield self._accumulator(row), row % self.rows, column, strip[:, column : column + width]
                column += width
