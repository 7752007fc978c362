"""The forward pass's scheduler warp, which claims tiles and works out what each is.

Batches of every kind, masks and descales differ only here, so they need no kernels of their own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from cutekit._kernels.attention.combine import Partials
from cutekit._kernels.attention.config import Config, Item
from cutekit._kernels.attention.maps import Addressing
from cutekit._kernels.attention.mask import ceiling
from cutekit._kernels.attention.sequences import Lengths, LengthTensors, Sequences, first_slot
from cutekit._kernels.attention.splits import Place, SplitPlan, Splitting
from cutekit._kernels.attention.work import in_sections, next_item, publish, publish_end
from cutekit.device.pipeline import Producer
from cutekit.device.ptx import Registers, Value, divide, fabs, maximum, minimum, ptx, select, when, while_loop
from cutekit.device.sync import pdl_wait
from cutekit.device.tma import TmaTensor

_TINY_SCALE = 1e-30  # A smaller one is applied before the mask, since 0 would turn a masked score into NaN.
_LOG2_E = math.log2(math.e)


class Schedule(NamedTuple):
    """A call's geometry.

    A unit is what has one tile for each run of positions: (chunk of packed heads, KV head), and the batch too unless
    queries are packed or keys split. Units go in sections whose keys fit in L2, each from its longest tiles down.
    """

    items: Value  # If keys are split, only a bound.
    units: Value
    kv_heads: Value
    group: Value
    chunks: Value
    section_keys: Value
    key_slots: Value  # blocks of transposed values for each KV head
    lengths: Lengths
    splitting: Splitting
    q: Addressing
    k: Addressing
    v: Addressing
    out: Addressing
    descale_strides: Sequence[Value]  # in elements, by batch and by KV head, for Q, K and V

    @classmethod
    def example(cls) -> "Schedule":
        """Values of the right types, to compile with."""
        zero, addressings = Int32(0), [Addressing.example()] * 4
        return cls._make([*[zero] * 7, Lengths.example(), Splitting(zero, zero, zero), *addressings, (Int64(0),) * 6])


class Sources(NamedTuple):
    """What the scheduler reads besides the geometry. An address of 0 stands for an absent tensor."""

    lengths: LengthTensors
    descales: tuple[Value, Value, Value]
    counter: Value
    scale: Value
    out_scale: Value
    softcap: Value


@dataclass(frozen=True, eq=False)
class Scheduler:
    """Every method is traced in line."""

    config: Config
    schedule: Schedule
    sources: Sources

    @property
    def sequences(self) -> Sequences:
        return Sequences(self.schedule.lengths, self.sources.lengths)

    def run(self, q: TmaTensor, partials: Partials) -> None:
        """Publishes each of this CTA's items, and then the end."""
        s, config, producer = self.schedule, self.config, self.config.memory.work.producer()
        plan = SplitPlan.make(config, self.sequences, s.units, s.splitting) if config.can_split else None
        item = Registers(1, Int32, fill=cute.arch.block_idx()[0])
        with while_loop(lambda: item[0] < s.items):
            place = self._place(item[0], plan)
            with when(place.item >= 0):
                self._describe_and_publish(place, producer, q, partials)
            pdl_wait()
            item[0] = next_item(item[0], self.sources.counter)
            if plan:
                item[0] = select(place.item < 0, s.items, item[0])
        publish_end(producer)
        if plan:
            with when((s.splitting.target > 0) & (cute.arch.block_idx()[0] == 0)):
                plan.find(s.items)
                pdl_wait()
                partials.set_count(plan.slots_passed)

    def value_origin(self, block: Value) -> tuple[Value, ...]:
        """Where in V a block of the transposed values comes from."""
        s, step, is_packed = self.schedule, self.config.block, self.sources.lengths.cu_seqlens_k != 0
        rest, slot = divide(block, s.key_slots)
        batch, kv_head = divide(rest, s.kv_heads)
        index = Registers(1, Int32, fill=batch)
        with when(is_packed):
            index[0] = self.sequences.key_owner(slot, step)
        batch, _, keys = self.sequences[index[0]]
        key = (slot - select(is_packed, first_slot(index[0], keys.start, step), 0)) * step
        return s.v.origin(keys.first + key, keys.end, kv_head, batch)

    def _place(self, item: Value, plan: SplitPlan | None) -> Place:
        """Items count down within a sequence, so the last section to run is a whole one, and ends on short tiles.

        For a packed sequence that is not split, `item` still counts from the call's first slot.
        """
        s, place = self.schedule, Registers(len(Place._fields), Int32, fill=None)
        place.assign(Place(0, s.items - 1 - item, 1, -1))
        with when((self.sources.lengths.cu_seqlens_q != 0) & (s.splitting.target == 0)):
            place[0] = self.sequences.query_owner(divide(place[1], s.units)[0], self.config.positions)
        if plan:
            with when(s.splitting.target > 0):
                place.assign(plan.find(item))
        return Place(*place)

    def _describe_and_publish(self, place: Place, producer: Producer, q: TmaTensor, partials: Partials) -> None:
        s, config = self.schedule, self.config
        _, queries, keys = self.sequences[place.index]
        in_slots = (self.sources.lengths.cu_seqlens_q != 0) & (s.splitting.target == 0)
        item = place.item - select(in_slots, first_slot(place.index, queries.start, config.positions) * s.units, 0)
        splits = place.splits if config.can_split else 1
        tiles, units = ceiling(queries.count, config.positions), s.units * splits
        with when((item >= 0) & (item < tiles * units)):
            width = minimum(maximum(divide(s.section_keys, maximum(keys.count, 1))[0], 1), units)
            tile, unit = in_sections(item, tiles, units, minimum(width * s.chunks, units))
            unit, split = divide(unit, splits) if config.can_split else (unit, 0)
            slot = select(splits > 1, place.first_slot + (tile * s.units + unit) * splits + split, -1)
            described = self._describe(place.index, tile, unit, (split, splits, slot), q)
            if config.can_split:
                with when(slot >= 0):
                    partials.item(slot).write(described)
            publish(producer, described)

    def _describe(self, index: Value, tile: Value, unit: Value, part: tuple[Value, Value, Value], q: TmaTensor) -> Item:
        s, config, (split, splits, slot) = self.schedule, self.config, part
        rest, chunk = divide(unit, s.chunks)
        entry, kv_head = divide(rest, s.kv_heads)
        batch, queries, keys = sequence = self.sequences[index + entry]
        head, position = chunk * config.pack, tile * config.positions
        query, query_end = queries.start + position, queries.start + queries.count
        q.prefetch(s.q.group_origin(head, query, query_end, kv_head, batch))

        mask = self.sequences.mask(sequence)
        begin, end = mask.seen_by_any(position, config.positions)
        begin -= divide(begin, config.key_step)[1]
        total = ceiling(end - begin, config.block)
        first, stop = _share(total, split, splits) if config.can_split else (0, total)
        blocks, key = maximum(stop - first, 1), begin + maximum(stop - 1, 0) * config.block
        mask = mask.seen_from(position, key)
        mask = mask._replace(columns=select(stop > first, mask.columns, 0))  # An item has a block even if it is empty.
        masked, clear = mask.masked_blocks(minimum(query_end - query, config.positions), config.block, blocks)

        is_packed = self.sources.lengths.cu_seqlens_k != 0
        slots_before = select(is_packed, first_slot(index, keys.start, config.block), batch * s.kv_heads * s.key_slots)
        value_block = slots_before + kv_head * s.key_slots + divide(key, config.block)[0]
        pdl_wait()
        scale, prescale, out_scale = self._scales(batch, kv_head)
        masked = masked if config.softcap else select(prescale != 1.0, blocks, masked)
        return Item(
            blocks, masked, clear, scale, *mask, head, kv_head, query, query_end,
            batch, keys.first + key, keys.end, value_block if config.pretranspose else 0,
            out_scale, prescale, slot, select(split == 0, splits, 0),
        )  # fmt: skip

    def _scales(self, batch: Value, kv_head: Value) -> tuple[Value, Value, Value]:
        """An item's `scale`, `prescale` and `out_scale`."""
        factors, strides, sources = [], self.schedule.descale_strides, self.sources
        for base, by_batch, by_head in zip(sources.descales, strides[::2], strides[1::2], strict=True):
            address = base + (Int64(batch) * by_batch + Int64(kv_head) * by_head) * 4
            factors += ptx("@$2 ld.global.f32 $0, [$1];", address, base != 0, updates=[Float32(1)])
        scale, out_scale = sources.scale * factors[0] * factors[1], sources.out_scale * factors[2]
        if self.config.softcap:
            return sources.softcap * _LOG2_E, scale / sources.softcap, out_scale
        is_tiny = fabs(scale) < _TINY_SCALE
        prescale = select(is_tiny, scale, select(scale < 0, Float32(-1), 1.0))
        return select(is_tiny, 1.0, fabs(scale)) * _LOG2_E, prescale, out_scale


def _share(total: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    """The first and the end of one of `parts` runs of `total` blocks, whose lengths differ by one at most."""
    least, longer = divide(total, parts)
    return part * least + minimum(part, longer), (part + 1) * least + minimum(part + 1, longer)
