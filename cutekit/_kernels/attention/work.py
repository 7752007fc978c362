"""Deals out attention's tiles. One warp of each CTA works out what each is, and tells the others in shared memory.

Fixed and variable lengths, masks and descales differ only here, so they need no kernels of their own.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from cutekit._kernels.attention.config import WORK_WORDS, Config
from cutekit._kernels.attention.maps import Origins
from cutekit.device.pipeline import Consumer, Producer, Stage
from cutekit.device.ptx import (
    Registers,
    Value,
    divide,
    load_words,
    loop,
    maximum,
    minimum,
    ptx,
    select,
    store_words,
    when,
    while_loop,
)
from cutekit.device.sync import WARP, lane_index, named_barrier_arrive, named_barrier_sync, pdl_wait
from cutekit.device.tma import TmaTensor

_NEXT_BARRIER = 1
_TINY_SCALE = 1e-30  # stands in for 0, which would turn a masked score into NaN


class Schedule(NamedTuple):
    """A call's geometry. With variable lengths, `queries` and `keys` are totals.

    A unit is what has one tile for each run of positions: (chunk of packed heads, split, KV head, batch), without the
    batch if lengths vary. Units go in sections whose keys fit in L2, and each section starts with its longest tiles.
    """

    items: Value
    units: Value
    batch: Value
    queries: Value
    keys: Value
    kv_heads: Value
    group: Value
    chunks: Value
    splits: Value
    causal: Value
    section_keys: Value
    search_steps: Value  # to find a sequence by bisection; 0 if lengths are fixed
    rows: Value  # in the log-sum-exp
    key_slots: Value  # blocks of prepared values for each KV head
    descale_strides: Sequence[Value]  # in elements, by batch and by KV head, for Q, K and V

    @classmethod
    def example(cls) -> "Schedule":
        """Values of the right types, to compile with."""
        return cls._make([Int32(0)] * (len(cls._fields) - 1) + [(Int64(0),) * 6])

    @property
    def origins(self) -> Origins:
        """The coordinates of tiles in this call's tensors."""
        return Origins(self.search_steps > 0, self.group, self.kv_heads)


class Sources(NamedTuple):
    """What the scheduler reads besides the geometry. An address of 0 stands for an absent tensor."""

    query_starts: Value
    key_starts: Value
    descales: tuple[Value, Value, Value]
    counter: Value
    scale: Value
    out_scale: Value


class _Tile(NamedTuple):
    """One item, in fours that are read together. Key blocks run backwards, so the masked ones come first."""

    blocks: Value  # 0 ends the work
    masked_blocks: Value
    scale: Value  # from a score to a power of two
    out_scale: Value

    head: Value  # These four give the origin in Q and in the output.
    position: Value
    batch: Value
    kv_head: Value

    key: Value  # These two are the first block's origin.
    key_batch: Value
    key_limit: Value  # keys from there to the sequence's end
    diagonal: Value  # keys from there that the first position may see

    row: Value  # in the log-sum-exp
    heads_left: Value
    positions_left: Value
    value_block: Value  # the first one, if values are prepared


@dataclass(frozen=True, eq=False)
class Work:
    """An item in shared memory. Fields are read where they are needed, since the main loop has no spare register."""

    _stage: Stage

    def read(self, *names: str, kind: type = Int32) -> list[Value]:
        """The named fields of `_Tile`."""
        return [load_words("shared", self._stage.side_address(_Tile._fields.index(x)), 1, kind)[0] for x in names]

    def uniform(self, *names: str) -> list[Value]:
        """The same, in a form that the compiler knows to be equal in every lane."""
        return [cute.arch.make_warp_uniform(value) for value in self.read(*names)]


def each_work(consumer: Consumer) -> Iterator[tuple[Work, Value]]:
    """This CTA's items, each with its number of key blocks."""
    more = Registers(1, Int32, fill=1)
    with while_loop(lambda: more[0] > 0):
        work = Work(consumer.wait())
        (blocks,) = work.uniform("blocks")
        more[0] = blocks
        with when(blocks > 0):
            yield work, blocks
        consumer.release()


def ask_for_work() -> None:
    """The load warp calls this once in each item, near its end. An earlier claim might leave another SM idle."""
    named_barrier_arrive(2 * WARP, _NEXT_BARRIER)


class _Sequence(NamedTuple):
    index: Value  # 0 if lengths are fixed; else from 1, since the rows before the first sequence count as one
    query_start: Value
    queries: Value
    key_start: Value
    keys: Value


@dataclass(frozen=True, eq=False)
class Scheduler:
    """The warp that claims items and describes them."""

    config: Config
    schedule: Schedule
    sources: Sources

    def run(self, q: TmaTensor) -> None:
        """Publishes each of this CTA's items, and then an empty one."""
        producer = self.config.memory.work.producer()
        item = Registers(1, Int32, fill=cute.arch.block_idx()[0])
        with while_loop(lambda: item[0] < self.schedule.items):
            s, positions = self.schedule, self.config.positions
            backwards = s.items - 1 - item[0]
            sequence = self._sequence(self.sources.query_starts, s.queries, positions, divide(backwards, s.units)[0])
            own_item = backwards - _first_slot(sequence.index, sequence.query_start, positions) * s.units
            tiles = _ceiling(sequence.queries, positions)
            with when(own_item < tiles * s.units):
                tile = self._describe(sequence, *self._tile_and_unit(own_item, tiles, sequence.keys), q)
                self._publish(producer, tile)
                named_barrier_sync(2 * WARP, _NEXT_BARRIER)
            item[0] = self._after(item[0])
        self._publish(producer, [0] * 4)

    def _after(self, item: Value) -> Value:
        """Without a counter there are two waves at most, and the CTA with the shortest tile takes the next longest."""
        ctas, counter = cute.arch.grid_dim()[0], self.sources.counter
        claims = (counter != 0) & (lane_index() == 0)
        (claimed,) = ptx("@$2 atom.relaxed.gpu.global.add.u32 $0, [$1], 1;", counter, claims, updates=[Int32(0)])
        mirrored = select(item < ctas, 2 * ctas - 1 - item, self.schedule.items)
        return select(counter != 0, ctas + cute.arch.make_warp_uniform(claimed), mirrored)

    def _publish(self, producer: Producer, words: Any) -> None:
        assert len(words) <= WORK_WORDS
        with producer.write() as stage, when(lane_index() == 0):
            for i in range(0, len(words), 4):
                store_words("shared", stage.side_address(i), words[i : i + 4])

    def value_origin(self, block: Value) -> tuple[Value, ...]:
        """Where in V a block of the prepared values comes from."""
        s, step = self.schedule, self.config.block
        rest, slot = divide(block, s.key_slots)
        batch, kv_head = divide(rest, s.kv_heads)
        sequence = self._sequence(self.sources.key_starts, s.keys, step, slot)
        key = (slot - _first_slot(sequence.index, sequence.key_start, step)) * step
        key_batch = select(s.search_steps > 0, sequence.key_start + sequence.keys, batch)
        return s.origins.keys(s.origins.first_position(sequence.keys) + key, kv_head, key_batch)

    def _sequence(self, starts: Value, total: Value, step: int, slot: Value) -> _Sequence:
        """The sequence that owns a slot of `step` rows, among `total` that `starts` divides.

        The rows before the first sequence and after the last count as two more, without keys, so they get zeros.
        """
        s = self.schedule
        found = Registers(len(_Sequence._fields), Int32)
        found.assign(_Sequence(0, 0, s.queries, 0, s.keys))
        with when(s.search_steps > 0):
            pdl_wait()
            index = Registers(1, Int32, fill=0)
            for done in loop(0, s.search_steps):
                probe = minimum(index[0] + (Int32(1) << s.search_steps - 1 - done), s.batch + 1)
                index[0] = select(_first_slot(probe, self._start(starts, probe, total), step) <= slot, probe, index[0])
            i = index[0]
            query_start, query_end = (self._start(self.sources.query_starts, x, s.queries) for x in (i, i + 1))
            key_start, key_end = (self._start(self.sources.key_starts, x, s.keys) for x in (i, i + 1))
            keys = select((i > 0) & (i <= s.batch), maximum(key_end - key_start, 0), 0)
            found.assign(_Sequence(i, query_start, maximum(query_end - query_start, 0), key_start, keys))
        return _Sequence(*found)

    def _start(self, starts: Value, index: Value, total: Value) -> Value:
        """Where a sequence starts, counting the two extra ones. Whatever `starts` holds, this lies in the tensor."""
        is_given = (index > 0) & (index <= self.schedule.batch + 1)
        (given,) = load_words("global", starts + Int64(index - 1) * 4, 1, Int32, is_given)
        return select(index > self.schedule.batch + 1, total, minimum(maximum(given, 0), total))

    def _describe(self, sequence: _Sequence, tile: Value, unit: Value, q: TmaTensor) -> _Tile:
        s, config = self.schedule, self.config
        rest, chunk = divide(unit, s.chunks)
        rest, split = divide(rest, s.splits) if config.split else (rest, 0)
        batch, kv_head = divide(rest, s.kv_heads)
        head, position = chunk * config.pack, tile * config.positions

        origins = s.origins
        query_batch = select(origins.varies, sequence.query_start + sequence.queries, batch)
        key_batch = select(origins.varies, sequence.key_start + sequence.keys, batch)
        query_position = origins.first_position(sequence.queries) + position
        q.prefetch(origins.queries(head, query_position, kv_head, query_batch))

        lead = select(s.causal != 0, sequence.keys - sequence.queries, sequence.keys)
        seen = minimum(position + config.positions + lead, sequence.keys)
        total = _ceiling(maximum(seen, 0), config.block)
        begin, end = (divide(total * x, s.splits)[0] for x in (split, split + 1)) if config.split else (0, total)
        blocks, key = maximum(end - begin, 1), maximum(end - 1, 0) * config.block
        key_limit, diagonal = select(end > begin, sequence.keys - key, 0), position + lead + 1 - key
        masked = _ceiling(maximum(config.block - minimum(key_limit, diagonal), 0), config.block)
        slot = _first_slot(sequence.index, sequence.key_start, config.block) + maximum(end - 1, 0)
        value_block = (batch * s.kv_heads + kv_head) * s.key_slots + slot

        pdl_wait()
        scale, out_scale = self._scales(batch + minimum(maximum(sequence.index - 1, 0), s.batch - 1), kv_head)
        row = ((batch * s.kv_heads + kv_head) * s.group + head) * s.queries + sequence.query_start + position
        return _Tile(
            blocks, select(scale < 0, blocks, masked), scale, out_scale,
            head, query_position, query_batch, kv_head,
            origins.first_position(sequence.keys) + key, key_batch, key_limit, diagonal,
            split * s.rows + row, s.group - head, sequence.queries - position, value_block,
        )  # fmt: skip

    def _tile_and_unit(self, item: Value, tiles: Value, keys: Value) -> tuple[Value, Value]:
        """Items are claimed from the last down, so the last section to run is a whole one, and ends on short tiles."""
        s = self.schedule
        width = minimum(maximum(divide(s.section_keys, maximum(keys, 1))[0], 1), s.units)
        width = minimum(width * s.chunks, s.units)
        section, item = divide(item, width * tiles)
        tile, unit = divide(item, minimum(width, s.units - section * width))
        return tile, section * width + unit

    def _scales(self, batch: Value, kv_head: Value) -> tuple[Value, Value]:
        factors, strides = [], self.schedule.descale_strides
        for base, by_batch, by_head in zip(self.sources.descales, strides[::2], strides[1::2], strict=True):
            address = base + (Int64(batch) * by_batch + Int64(kv_head) * by_head) * 4
            factors += ptx("@$2 ld.global.f32 $0, [$1];", address, base != 0, updates=[Float32(1)])
        scale = self.sources.scale * math.log2(math.e) * factors[0] * factors[1]
        is_tiny = (scale < _TINY_SCALE) & (scale > -_TINY_SCALE)
        return select(is_tiny, _TINY_SCALE, scale), self.sources.out_scale * factors[2]


def _first_slot(index: Value, start: Value, step: int) -> Value:
    """Gives each sequence a run of slots of `step` rows, with one to spare at most, and needs no prefix sum."""
    return divide(start, step)[0] + index


def _ceiling(dividend: Value, divisor: int) -> Value:
    return divide(dividend + (divisor - 1), divisor)[0]
