"""Hands work items from a CTA's scheduler warp to its other warps, forward and backward."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from cutekit._kernels.attention.mask import Mask
from cutekit.device.pipeline import Consumer, Pipeline, Producer
from cutekit.device.ptx import (
    Registers,
    SharedMemory,
    Value,
    divide,
    load_words,
    ptx,
    select,
    store_words,
    when,
    while_loop,
)
from cutekit.device.sync import WARP, lane_index, named_barrier_arrive, named_barrier_sync

_NEXT_BARRIER = 1
_VECTOR = 4  # words in one store


@dataclass(frozen=True, eq=False)
class Work:
    """An item in memory. Fields are read where they are needed, since the mainloop has no spare register.

    `record` is the named tuple that lists them. Its first, `blocks`, is 0 once no work is left.
    """

    record: Any
    space: str
    address: Callable[[int], Value]

    def read(self, *names: str, kind: type = Int32) -> list[Value]:
        """The named fields."""
        return [load_words(self.space, self.address(self.record._fields.index(x)), 1, kind)[0] for x in names]

    def uniform(self, *names: str) -> list[Value]:
        """The same, in a form that the compiler knows to be equal in every lane."""
        return [cute.arch.make_warp_uniform(value) for value in self.read(*names)]

    def mask(self) -> Mask:
        """The record has its fields under the same names."""
        return Mask._make(self.read(*Mask._fields))

    def write(self, words: Sequence[Value]) -> None:
        """One lane sets the first fields."""
        with when(lane_index() == 0):
            for i in range(0, len(words), _VECTOR):
                store_words(self.space, self.address(i), words[i : i + _VECTOR])


def allocate_queue(memory: SharedMemory, record: Any, reading_warps: int) -> Pipeline:
    """Room for the item in progress and the next."""
    return Pipeline.for_writers(memory, 2, [], 1, reading_warps, len(record._fields))


def publish(producer: Producer, item: Any) -> None:
    """Passes an item on, and waits until the load warp asks for another."""
    with producer.write() as stage:
        Work(type(item), "shared", stage.side_address).write(item)
    named_barrier_sync(2 * WARP, _NEXT_BARRIER)


def publish_end(producer: Producer) -> None:
    """Ends every warp's `each_work`."""
    with producer.write() as stage:
        Work(None, "shared", stage.side_address).write([0] * _VECTOR)


def each_work(consumer: Consumer, record: Any) -> Iterator[tuple[Work, Value]]:
    """This CTA's items, each with its number of blocks."""
    more = Registers(1, Int32, fill=1)
    with while_loop(lambda: more[0] > 0):
        work = Work(record, "shared", consumer.wait().side_address)
        (blocks,) = work.uniform("blocks")
        more[0] = blocks
        with when(blocks > 0):
            yield work, blocks
        consumer.release()


def ask_for_work() -> None:
    """The load warp calls this once in each item, near its end. An earlier claim might leave another SM idle."""
    named_barrier_arrive(2 * WARP, _NEXT_BARRIER)


def next_item(item: Value, counter: Value) -> Value:
    """Claims an item from the counter. Without one, each wave runs through the CTAs the opposite way to the last."""
    ctas, claims = cute.arch.grid_dim()[0], (counter != 0) & (lane_index() == 0)
    (claimed,) = ptx("@$2 atom.relaxed.gpu.global.add.u32 $0, [$1], 1;", counter, claims, updates=[Int32(0)])
    mirrored = 2 * (divide(item, ctas)[0] + 1) * ctas - 1 - item
    return select(counter != 0, ctas + cute.arch.make_warp_uniform(claimed), mirrored)


def in_sections(item: Value, tiles: Value, units: Value, width: Value) -> tuple[Value, Value]:
    """An item's tile and unit, when units go in sections of `width`, and each section goes tile by tile."""
    section, item = divide(item, width * tiles)
    left = units - section * width
    tile, unit = divide(item, select(left < width, left, width))
    return tile, section * width + unit
