"""The tile scheduler of a grouped product, whose groups' sizes are known only on the GPU.

The load warp finds each tile and publishes it in a ring in shared memory, from which the other warps follow it.
Tiles differ in cost, so a large product hands them out through an atomic counter. That also starts the tiles that
share an operand at about the same time, so that they find it in L2.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from cutekit._kernels.gemm.windows import FAR
from cutekit._kernels.quantize.formats import ATOM_ROWS
from cutekit.device.epilogue import Batch, Matrix
from cutekit.device.mma import WGMMA_ROWS
from cutekit.device.pipeline import Pipeline
from cutekit.device.ptx import (
    Registers,
    SharedMemory,
    Value,
    divide,
    load_words,
    loop,
    maximum,
    minimum,
    ptx,
    select,
    shared_address,
    store_words,
    when,
    while_loop,
)
from cutekit.device.scheduler import TileOrigin, Work
from cutekit.device.sync import WARP, Cluster, elect_one, lane_index, map_to_cta, pdl_wait, sync_warp, wait_for_phase

Ragged = Literal["m", "k"]
RING_BYTES = 256
_RING_STAGES, _MESSAGE_WORDS = 4, 8
_CHUNKS_AHEAD = 4  # of 32 offsets each, loaded before they are needed
_CLAIM_STEPS = 4  # The next tile is claimed this many steps before the last load, which hides the atomic's latency.


class GroupSchedule(NamedTuple):
    """A grouped product's geometry, as a kernel's argument. A tile here is what one cluster computes."""

    groups: Value
    limit: Value  # the length of the ragged mode, to which every offset is clamped
    offset_stride: Value  # in bytes
    has_counts: Value  # 1 if each group starts at row 0 of a buffer of its own
    tiles_m: Value  # in each group, if K is ragged
    tiles_n: Value
    k_tiles: Value
    panel: Value  # tiles along M that take their turns before N advances
    clears: Value  # 1 to fill the output's rows outside all groups with zeros

    @classmethod
    def example(cls) -> "GroupSchedule":
        """Values of the right types, to compile with."""
        return cls._make(Int32(0) for _ in cls._fields)


class _Message(NamedTuple):
    """One CTA's part of a tile. `steps` is 0 after the last, and `start` to `end` is the range of the ragged mode."""

    row: Value
    column: Value
    end: Value
    group: Value
    steps: Value
    start: Value


@dataclass(frozen=True, eq=False)
class GroupWork(Work):
    """Its `tile` is already a `TileOrigin`. Only the load warp knows `atom`, the row of A's blocked scales."""

    start: Value = 0
    end: Value = 0
    atom: Value = None


@dataclass(frozen=True, eq=False)
class Groups:
    """What is known of the scheduler before tracing. With `whole_blocks`, K steps end where block scales do.

    With `has_atoms`, A's scales are blocked, and each group begins a new row of atoms.
    """

    ragged: Ragged
    tile: tuple[int, int, int]
    cluster: Cluster
    whole_blocks: bool
    ring: Pipeline
    mailbox: int  # the offset of two barriers and a word, through which a cluster's first CTA passes on its claims
    has_atoms: bool

    @classmethod
    def allocate(
        cls,
        memory: SharedMemory,
        ragged: Ragged,
        tile: tuple[int, int, int],
        cluster: Cluster,
        whole_blocks: bool,
        followers: int,
        has_atoms: bool = False,
    ) -> "Groups":
        """`followers` counts the warps that iterate over `follow()`."""
        ring = Pipeline.for_writers(memory, _RING_STAGES, (), 1, followers, _MESSAGE_WORDS)
        return cls(ragged, tile, cluster, whole_blocks, ring, memory.allocate(32), has_atoms)

    def initialize(self) -> None:
        """One warp calls this; then every thread calls `cluster.sync()`."""
        if self.cluster.size > 1:
            with elect_one():
                for offset, arrivals in ((0, 1), (8, self.cluster.size)):
                    ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", shared_address(self.mailbox + offset))
        self.ring.initialize()

    def follow(self, schedule: GroupSchedule) -> "GroupFollower":
        """The scheduler of every warp but the load warp."""
        return GroupFollower(self, schedule)

    def lead(self, schedule: GroupSchedule, offsets: Value, counter: Value) -> "GroupScheduler":
        """The load warp's. `counter` is the address of a zero, or 0 to deal the tiles out in turn."""
        pdl_wait()
        rows = self.tile[0] * self.cluster.shape[0] if self.ragged == "m" else None
        scan = Scan.start(rows, schedule, offsets, self.has_atoms)
        return GroupScheduler(self, schedule, scan, counter, Registers(2, Int32, 0))


@dataclass(frozen=True, eq=False)
class GroupFollower:
    """Iterates over this CTA's `Work`, as a `TileScheduler` does. It cannot look ahead: `has_next` is always true."""

    groups: Groups
    schedule: GroupSchedule

    def __iter__(self) -> Iterator[Work]:
        consumer, state = self.groups.ring.consumer(), Registers(2, Boolean, fill=True)
        with while_loop(lambda: state[0]):
            stage = consumer.wait()
            words = [word for at in (0, 4) for word in load_words("shared", stage.side_address(at), 4, Int32)]
            message = _Message(*map(cute.arch.make_warp_uniform, words[: len(_Message._fields)]))
            consumer.release()
            state[0] = message.steps > 0
            with when(message.steps > 0):
                yield self._work(message, state[1])
            state[1] = False

    def place(self, tile: TileOrigin) -> TileOrigin:
        """Where a tile is. Its batch is (the end of its rows, its group), as `windows` describes."""
        return tile

    def _work(self, m: _Message, is_first: Value, atom: Value = None) -> GroupWork:
        first_step: Value = 0
        if self.groups.ragged == "k" and self.groups.whole_blocks:
            first_step = minimum(m.start // self.groups.tile[2], self.schedule.k_tiles - 1)
        place = TileOrigin(m.row, m.column, (m.end, m.group))
        return GroupWork(0, place, m.steps, first_step, 1, Boolean(False), is_first, True, m.start, m.end, atom)


@dataclass(frozen=True, eq=False)
class GroupScheduler(GroupFollower):
    """Finds the work, and publishes it."""

    scan: "Scan"
    counter: Value
    _claim: Registers  # the counter's last value, in lane 0 of the first CTA; and the mailbox's phase

    def __iter__(self) -> Iterator[Work]:
        index, clusters = (x[0] // self.groups.cluster.size for x in (cute.arch.block_idx(), cute.arch.grid_dim()))
        producer, item = self.groups.ring.producer(), Registers(1, Int32, fill=index)
        with while_loop(lambda: item[0] >= 0):
            message, atom = self._find(item[0])
            with producer.write() as stage:
                for at, words in ((0, message[:4]), (4, (*message[4:], Int32(0), Int32(0)))):
                    store_words("shared", stage.side_address(at), words, lane_index() == 0)
            with when(message.steps > 0):
                yield self._work(message, False, atom)
                with when(self.counter != 0):
                    item[0] = self._share_claim()
            item[0] = select(message.steps > 0, item[0] + clusters, -1)
        if self.groups.cluster.size > 1:
            with when(self.groups.cluster.rank() == 0):  # It must outlive the others' last arrivals.
                wait_for_phase(shared_address(self.groups.mailbox + 8), self._claim[1] ^ 1)

    def steps(self, work: GroupWork, place: TileOrigin, depth: int) -> Iterator[tuple[Value, Batch]]:
        """The coordinates of each mainloop step, along K and in the batch."""
        claims = (self.counter != 0) & (lane_index() == 0) & (self.groups.cluster.rank() == 0)
        claim_at = maximum(work.steps - _CLAIM_STEPS, 0)
        for index in loop(0, work.steps):
            # ptxas would share an `add` among the lanes with a shuffle, which waits for the result at once.
            text = "@$2 atom.relaxed.gpu.global.inc.u32 $0, [$1], 0x7fffffff;"
            (self._claim[0],) = ptx(text, self.counter, claims & (index == claim_at), updates=[self._claim[0]])
            if self.groups.ragged == "m":
                yield index * depth, place.batch
            else:
                k = work.step(index) * depth if self.groups.whole_blocks else work.start + index * depth
                end = minimum(work.end, k + depth)
                yield FAR - (end - maximum(work.start, k)), (end, place.batch[1])

    def _share_claim(self) -> Value:
        """The claimed number, in every lane of every CTA of the cluster."""
        claim, size, lane = _from_lane(self._claim[0], 0), self.groups.cluster.size, lane_index()
        if size == 1:
            return claim
        full, empty, word = (shared_address(self.groups.mailbox + offset) for offset in (0, 8, 16))
        phase = self._claim[1]
        ptx("@$1 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], 4;", full, lane == 0)
        with when(self.groups.cluster.rank() == 0):
            wait_for_phase(empty, phase ^ 1)
            with when(lane < size):
                text = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];"
                ptx(text, map_to_cta(word, lane), claim, map_to_cta(full, lane))
        wait_for_phase(full, phase)
        claim = cute.arch.make_warp_uniform(load_words("shared", word, 1, Int32)[0])
        sync_warp()
        # An arrival does not wait for earlier loads, so this one is made to depend on the value, which is never -1.
        ptx("@$1 mbarrier.arrive.shared::cluster.b64 _, [$0];", map_to_cta(empty, 0), (lane == 0) & (claim != -1))
        self._claim[1] = phase ^ 1
        return claim

    def _find(self, item: Value) -> tuple[_Message, Value]:
        s, (rows, columns, depth), cluster = self.schedule, self.groups.tile, self.groups.cluster
        exists, group, start, end, index = self.scan.locate(item)
        panel, index = divide(index, s.panel * s.tiles_n)
        n, m = divide(index, maximum(minimum(s.panel, self.scan.tiles_m(start, end) - panel * s.panel), 1))
        m, column = panel * s.panel + m, (n * cluster.shape[1] + cluster.position(1)) * columns
        if self.groups.ragged == "k":
            span = end - (start & -depth if self.groups.whole_blocks else start)
            steps = maximum((span + depth - 1) // depth, 1)  # An empty group multiplies zeros.
            row = (m * cluster.shape[0] + cluster.position(0)) * rows
            return _Message(row, column, end, group, select(exists, steps, 0), start), None
        atom = None
        if self.groups.has_atoms:
            atom = self.scan.first_atom(group, start, end) + m * cluster.shape[0] + cluster.position(0)
        start, share = start + m * rows * cluster.shape[0], rows
        if cluster.shape[0] > 1:
            if not self.groups.has_atoms:  # The cluster's CTAs share a short last tile evenly.
                step = WGMMA_ROWS * cluster.shape[0]
                share = minimum((end - start + step - 1) // step * WGMMA_ROWS, rows)
            start = minimum(start + cluster.position(0) * share, end)
        end = minimum(start + share, end)
        return _Message(FAR - (end - start), column, end, group, select(exists, s.k_tiles, 0), start), atom

    def clear(self, outputs: list[tuple[Matrix, Value, int, int]]) -> None:
        """Zeroes the rows outside all groups, of each (matrix, columns, elements in a store, bytes in an element)."""
        s, ctas, last_end = self.schedule, cute.arch.grid_dim()[0], self.scan.last_end()
        buffers = select(s.has_counts == 1, s.groups, 1) * s.clears
        sharers = maximum(divide(ctas, maximum(buffers, 1))[0], 1)
        for share in loop(cute.arch.block_idx()[0], buffers * sharers, ctas):
            group, turn = divide(share, sharers)
            used = select(s.has_counts == 1, self.scan.clamped(self.scan.load(group)), last_end)
            for row in loop(used + turn, s.limit, sharers):
                for matrix, columns, run, size in outputs:
                    for column in loop(lane_index() * run, columns, WARP * run):
                        zeros = [Int32(0)] * max(1, run * size // 4)
                        store_words(
                            "global", matrix.address_of(FAR, column, (row, group)), zeros, bits=min(32, 8 * run * size)
                        )


@dataclass(frozen=True, eq=False)
class Scan:
    """Walks the groups 32 at a time, with one in each lane. It only moves forward, as a CTA's items do.

    An offset is clamped between the largest before it and the limit, so groups never overlap or leave the tensor.
    """

    rows: int | None  # of a tile, or None if the groups lie along K
    schedule: GroupSchedule
    offsets: Value
    _first: Registers  # the group in lane 0
    _own: Registers  # this lane's group's start and end, and the count of all items up to its last
    _ahead: Registers
    _atoms: Registers | None  # the rows of atoms in all groups up to this lane's, each padded to whole ones

    @classmethod
    def start(cls, rows: int | None, schedule: GroupSchedule, offsets: Value, has_atoms: bool = False) -> "Scan":
        ahead, atoms = Registers(_CHUNKS_AHEAD, Int32, fill=0), Registers(1, Int32, fill=0) if has_atoms else None
        scan = cls(rows, schedule, offsets, Registers(1, Int32, fill=-WARP), Registers(3, Int32, fill=0), ahead, atoms)
        ahead.assign([scan.load(lane_index() + WARP * chunk) for chunk in range(_CHUNKS_AHEAD)])
        return scan

    def load(self, group: Value) -> Value:
        address = self.offsets + Int64(group) * Int64(self.schedule.offset_stride)
        return load_words("global", address, 1, Int32, only_if=group < self.schedule.groups)[0]

    def clamped(self, offset: Value) -> Value:
        return minimum(maximum(offset, 0), self.schedule.limit)

    def tiles_m(self, start: Value, end: Value) -> Value:
        return self.schedule.tiles_m if self.rows is None else (end - start + self.rows - 1) // self.rows

    def first_atom(self, group: Value, start: Value, end: Value) -> Value:
        """The row of atoms at which the group that `locate` has just found begins. Each buffer has its own atoms."""
        assert self._atoms is not None
        behind = _from_lane(self._atoms[0], minimum(group - self._first[0], WARP - 1))
        return select(self.schedule.has_counts == 1, 0, behind - _count_atoms(start, end))

    def last_end(self) -> Value:
        """Where the last group ends, once `locate` has found nothing."""
        return _from_lane(self._own[1], WARP - 1)

    def locate(self, item: Value) -> tuple[Value, Value, Value, Value, Value]:
        """Whether the item exists; its group; the group's start and end; and the item's index in the group."""
        s, own = self.schedule, self._own
        with while_loop(lambda: (item >= _from_lane(own[2], WARP - 1)) & (self._first[0] + WARP < s.groups)):
            self._advance()
        passed = ptx("vote.sync.ballot.b32 $0, $1, 0xffffffff;", own[2] <= item, returns=[Int32])[0]
        lane = ptx("popc.b32 $0, $1;", passed, returns=[Int32])[0]
        start, end, items = (_from_lane(x, minimum(lane, WARP - 1)) for x in own)
        return lane < WARP, self._first[0] + lane, start, end, item - items + self.tiles_m(start, end) * s.tiles_n

    def _advance(self) -> None:
        s, lane, (offset, *later) = self.schedule, lane_index(), self._ahead
        self._first[0] += WARP
        group, last_end, end = self._first[0] + lane, self.last_end(), self.clamped(offset)
        self._ahead.assign([*later, self.load(group + WARP * _CHUNKS_AHEAD)])
        rising = maximum(end, last_end)
        for bit in range(5):
            rising = maximum(rising, _from_below(rising, 1 << bit))
        start = select(s.has_counts == 1, 0, select(lane == 0, last_end, _from_below(rising, 1)))
        end = select(s.has_counts == 1, end, rising)
        items = _running_sum(select(group < s.groups, self.tiles_m(start, end) * s.tiles_n, 0), lane)
        self._own.assign([start, end, items + _from_lane(self._own[2], WARP - 1)])
        if self._atoms is not None:
            self._atoms[0] = _running_sum(_count_atoms(start, end), lane) + _from_lane(self._atoms[0], WARP - 1)


def _count_atoms(start: Value, end: Value) -> Value:
    return (end - start + ATOM_ROWS - 1) // ATOM_ROWS


def _running_sum(value: Value, lane: Value) -> Value:
    for bit in range(5):
        value += select(lane >= 1 << bit, _from_below(value, 1 << bit), 0)
    return value


def _from_lane(value: Value, lane: Value) -> Value:
    return cute.arch.shuffle_sync(value, lane)


def _from_below(value: Value, distance: int) -> Value:
    """The value of the lane that far below, or this lane's own if there is none."""
    return ptx(f"shfl.sync.up.b32 $0, $1, {distance}, 0, 0xffffffff;", value, returns=[Int32])[0]
