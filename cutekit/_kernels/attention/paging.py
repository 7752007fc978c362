"""Loads a block of a paged KV cache, as one TMA box for each run of `page_rows` rows.

TMA does the guarding: rows past the sequence's end, and pages outside the pool, arrive as zeros and are never read.
"""

from typing import NamedTuple

from cutlass import Int32, Int64, cute

from cutekit._kernels.attention.config import Config
from cutekit._kernels.attention.maps import Addressing
from cutekit.device.pipeline import Producer
from cutekit.device.ptx import Value, divide, load_words, loop, maximum, minimum
from cutekit.device.sync import WARP, lane_index
from cutekit.device.tma import TmaTensor


class PageTable(NamedTuple):
    """The page numbers of each sequence, `stride` apart."""

    address: Value
    stride: Value
    page_size: Value


class Block(NamedTuple):
    """The keys from `key` on, of a sequence that ends at `end`."""

    key: Value
    end: Value
    kv_head: Value
    batch: Value


def load_pages(
    config: Config,
    producer: Producer,
    source: tuple[TmaTensor, Addressing],
    table: PageTable,
    block: Block,
    policy: Value,
) -> None:
    """Fills the next stage. Each lane looks up one box, and then the warp issues them in turn."""
    (tensor, addressing), rows = source, config.page_rows
    boxes, (key, end, kv_head, batch) = config.block // rows, block

    def look_up(first: int) -> tuple[Value, Value]:
        """This lane's page, and its box's row in it."""
        own_key = key + (first + lane_index()) * rows
        index, row = divide(own_key, table.page_size)
        address = table.address + (Int64(batch) * Int64(table.stride) + Int64(index)) * 4
        return load_words("global", address, 1, Int32, own_key < end)[0], row

    pages, page_rows = look_up(0)  # The wait for a free stage hides its latency.
    with producer.fill() as stage:
        tile, barrier = stage.tile(0), stage.barrier_for(0)
        for first in range(0, boxes, WARP):
            if first:
                pages, page_rows = look_up(first)
            for box in loop(first, min(first + WARP, boxes)):
                page, row = (
                    cute.arch.make_warp_uniform(cute.arch.shuffle_sync(x, box - first)) for x in (pages, page_rows)
                )
                used = minimum(maximum(end - key - box * rows, 0), rows)
                for slab in range(tile.bytes // tile.slab_bytes):
                    origin = addressing.origin(row, row + used, kv_head, page, slab * tile.span // tile.element_bytes)
                    address = tile.address + box * (rows * tile.span) + slab * tile.slab_bytes
                    tensor.load(address, barrier, origin, policy=policy)
