"""Applies softcap and a tile's mask to a warp's strip of the scores, in any fragment."""

import math

from cutlass import Float32, Uint32

from cutekit._kernels.attention.config import Config
from cutekit._kernels.attention.mask import Span, lane_columns, span_in_lane
from cutekit._kernels.attention.softmax import tanh
from cutekit._kernels.attention.work import Work
from cutekit.device.ptx import Value, select, when
from cutekit.device.sync import warp_index
from cutekit.device.tiles import RegisterTile


class TileMask:
    """Which of an item's blocks need its mask. The others pay only for a branch."""

    def __init__(self, config: Config, work: Work) -> None:
        self.config, self.work = config, work
        (self.masked_blocks,) = work.uniform("masked_blocks")
        self.clear_blocks = work.uniform("clear_blocks")[0] if config.window else None

    def apply(self, scores: RegisterTile, block: Value, start: int = 0) -> None:
        """Changes `scores`, which are a block's columns from `start` on."""
        config = self.config
        if config.softcap:
            (prescale,) = self.work.read("prescale", kind=Float32)
            scores.assign(scores.map(lambda x: tanh(x * prescale)))

        def span() -> Span:
            positions = scores.row_indices() + warp_index() * config.warp_rows >> config.pack.bit_length() - 1
            return span_in_lane(self.work.mask(), positions, block * config.block - start)

        with when(block < self.masked_blocks):
            if not config.softcap:
                (prescale,) = self.work.read("prescale", kind=Float32)
                with when(prescale != 1.0):  # Every block then counts as masked.
                    scores *= prescale
            scores.assign(scores.map(lambda x, i, end: select(i < end, x, -math.inf), lane_columns(scores), span().end))
        if config.window:
            with when(Uint32(block - self.masked_blocks) >= Uint32(self.clear_blocks)):
                columns, begin = lane_columns(scores), span().begin
                scores.assign(scores.map(lambda x, i, begin: select(i >= begin, x, -math.inf), columns, begin))
