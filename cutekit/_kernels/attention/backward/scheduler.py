"""The backward pass's scheduler warp, which claims tiles of keys in rising order and works out what each is."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32, cute

from cutekit._kernels.attention.backward.config import BackwardConfig, Item
from cutekit._kernels.attention.backward.records import first_query_slot
from cutekit._kernels.attention.mask import ceiling
from cutekit._kernels.attention.sequences import Lengths, Sequences, first_slot
from cutekit._kernels.attention.work import in_sections, next_item, publish, publish_end
from cutekit.device.ptx import Registers, Value, divide, maximum, minimum, select, when, while_loop
from cutekit.device.sync import pdl_wait


class BackwardSchedule(NamedTuple):
    """A call's geometry. A unit is what has one tile for each run of keys: (part of a GQA group, KV head, batch).

    It has no batch if keys are packed. Tiles that run together should share queries, for L2's sake, so a unit's tiles
    go one after another. Only the last `tail_units` go longest first, in runs of `tail_run` tiles, so that the SMs
    finish together.
    """

    items: Value
    units: Value
    tail_units: Value
    tail_run: Value
    heads: Value
    kv_heads: Value
    parts: Value
    is_ordered: Value  # whether tiles add to dQ in a fixed order
    lengths: Lengths

    @classmethod
    def example(cls) -> "BackwardSchedule":
        """Values of the right types, to compile with."""
        return cls._make([*[Int32(0)] * (len(cls._fields) - 1), Lengths.example()])


@dataclass(frozen=True, eq=False)
class BackwardScheduler:
    """Every method is traced in line."""

    config: BackwardConfig
    schedule: BackwardSchedule
    sequences: Sequences

    def run(self, counter: Value) -> None:
        """Publishes each of this CTA's items, and then the end."""
        s, step, producer = self.schedule, self.config.keys, self.config.memory.work.producer()
        is_packed, item = self.sequences.tensors.cu_seqlens_k != 0, Registers(1, Int32, fill=cute.arch.block_idx()[0])
        pdl_wait()
        with while_loop(lambda: item[0] < s.items):
            index = Registers(1, Int32, fill=0)
            with when(is_packed):
                index[0] = self.sequences.key_owner(divide(item[0], s.units)[0], step)
            keys = self.sequences[index[0]].keys
            own_item = item[0] - select(is_packed, first_slot(index[0], keys.start, step) * s.units, 0)
            tiles = ceiling(keys.count, step)
            with when((own_item >= 0) & (own_item < tiles * s.units)):
                tail = select(is_packed & (index[0] != s.lengths.batch - 1), 0, s.tail_units)
                publish(producer, self._describe(index[0], *self._tile_and_unit(own_item, tiles, tail)))
            item[0] = next_item(item[0], counter)
        publish_end(producer)

    def _tile_and_unit(self, item: Value, tiles: Value, tail: Value) -> tuple[Value, Value]:
        before = self.schedule.units - tail
        in_tail = item >= before * tiles
        first, run = select(in_tail, before, 0), select(in_tail, minimum(self.schedule.tail_run, tiles), tiles)
        unit, tile = in_sections(item - first * tiles, select(in_tail, tail, before), tiles, run)
        return tile, first + unit

    def _describe(self, index: Value, tile: Value, unit: Value) -> Item:
        s, config = self.schedule, self.config
        entry, grad_head = divide(unit, s.kv_heads * s.parts)
        batch, queries, keys = sequence = self.sequences[index + entry]
        heads, position = divide(s.heads, s.kv_heads * s.parts)[0], tile * config.keys

        mask = self.sequences.mask(sequence).transposed()
        begin, end = mask.seen_by_any(position, config.keys)
        stop, earlier = ceiling(end, config.block), mask.seen_by_any(maximum(position - config.keys, 0), config.keys)
        blocks, last = maximum(stop - divide(begin, config.block)[0], 1), maximum(stop - 1, 0)
        free_blocks = minimum(stop - select(tile > 0, ceiling(earlier.end, config.block), 0), blocks)
        mask = mask.seen_from(position, last * config.block)
        mask = mask._replace(columns=select(stop > 0, mask.columns, 0))  # An empty item has a block, to store zeros.
        masked, clear = mask.masked_blocks(config.keys, config.block, blocks)
        slot = first_query_slot(self.sequences, index + entry, queries, config.block) + last
        return Item(
            blocks * heads, masked * heads, minimum(clear, blocks) * heads, heads, *mask,
            keys.first + position, keys.end, divide(grad_head, s.parts)[0], batch,
            queries.start + last * config.block, queries.end, grad_head * heads, slot * s.heads + grad_head * heads,
            keys.start + keys.count, grad_head, select((s.is_ordered != 0) & (stop > 0), tile, -1), free_blocks * heads,
        )  # fmt: skip
