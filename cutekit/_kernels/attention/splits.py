"""Splits the keys of long sequences by their real lengths, so that every SM has work.

Each scheduler warp makes the same plan from the lengths on the GPU, with a lane for each of 32 sequences at a time.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32

from cutekit._kernels.attention.config import Config
from cutekit._kernels.attention.mask import ceiling
from cutekit._kernels.attention.sequences import Sequences
from cutekit.device.ptx import Registers, Value, loop, maximum, minimum, ptx, select, warp_reduce, when, while_loop
from cutekit.device.sync import WARP, lane_index


class Splitting(NamedTuple):
    """A part has at most 1/`target` of all the call's key blocks, unless that is under `least_blocks`.

    The parts of split tiles then number `2 * target` at most. Each has a slot of `slot_rows` rows in the workspace.
    """

    target: Value  # 0 if no tile is split
    least_blocks: Value
    slot_rows: Value


class Place(NamedTuple):
    """An item's sequence, its index among that sequence's items, and how that sequence's tiles are split."""

    index: Value
    item: Value  # -1 after the last sequence
    splits: Value
    first_slot: Value


@dataclass(frozen=True, eq=False)
class SplitPlan:
    """Walks through the sequences as a CTA's items rise. A sequence has `units` tiles for each run of positions."""

    config: Config
    sequences: Sequences
    units: Value
    _part_blocks: Registers
    _passed: Registers  # the sequences that the walk has left behind, and their items and slots

    @classmethod
    def make(cls, config: Config, sequences: Sequences, units: Value, splitting: Splitting) -> "SplitPlan":
        """Adds up the work, which decides how long a part may be."""
        first = select(sequences.tensors.cu_seqlens_q != 0, Int32(-1), 0)
        plan = cls(config, sequences, units, Registers(1, Int32, fill=1), Registers(3, Int32, fill=0))
        plan._passed[0] = first
        with when(splitting.target > 0):
            total = Registers(1, fill=0.0)
            for index in loop(first, plan._stop(), WARP):
                tiles, blocks = plan._size(index + lane_index())
                total[0] += Float32(tiles) * Float32(blocks)
            share = warp_reduce(lambda a, b: a + b, total[0], WARP) / Float32(splitting.target)
            plan._part_blocks[0] = maximum(Int32(share) + 1, splitting.least_blocks)
        return plan

    @property
    def slots_passed(self) -> Value:
        """Once `find` has run past the last sequence, the slots in use."""
        return self._passed[2]

    def find(self, item: Value) -> Place:
        """`item` is no smaller than at the last call."""
        found = Registers(len(Place._fields), Int32, fill=-1)
        with while_loop(lambda: (found[1] < 0) & (self._passed[0] < self._stop())):
            first, items_before, slots_before = self._passed
            tiles, blocks = self._size(first + lane_index())
            splits = maximum(ceiling(blocks, self._part_blocks[0]), 1)
            items, slots = tiles * splits, select(splits > 1, tiles * splits, 0)
            item_end, slot_end = items_before + _prefix_sum(items), slots_before + _prefix_sum(slots)
            owner = _count_lanes(item_end <= item)
            with when(owner < WARP):
                own = (_from_lane(x, owner) for x in (item_end - 1 - item, splits, slot_end - slots))
                found.assign([first + owner, *own])
            with when(owner == WARP):
                self._passed.assign([first + WARP, _from_lane(item_end, WARP - 1), _from_lane(slot_end, WARP - 1)])
        return Place(*found)

    def _stop(self) -> Value:
        return self.sequences.lengths.batch + select(self.sequences.tensors.cu_seqlens_q != 0, Int32(1), 0)

    def _size(self, index: Value) -> tuple[Value, Value]:
        """A sequence's tiles, and the key blocks of the longest, to within one."""
        sequence, lengths, positions = self.sequences[index], self.sequences.lengths, self.config.positions
        keys = sequence.keys.used
        window = minimum(minimum(lengths.left, keys) + minimum(lengths.right, keys), keys) + positions
        return ceiling(sequence.queries.count, positions) * self.units, ceiling(
            minimum(window, keys), self.config.block
        )


def _prefix_sum(value: Value) -> Value:
    """The sum over this lane and those before it."""
    for distance in (1, 2, 4, 8, 16):
        (lower,) = ptx(f"shfl.sync.up.b32 $0, $1, {distance}, 0, 0xffffffff;", value, returns=[Int32])
        value += select(lane_index() >= distance, lower, 0)
    return value


def _count_lanes(condition: Value) -> Value:
    return ptx("vote.sync.ballot.b32 $0, $1, 0xffffffff; popc.b32 $0, $0;", condition, returns=[Int32])[0]


def _from_lane(value: Value, lane: Value) -> Value:
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", value, Int32(lane), returns=[Int32])[0]
