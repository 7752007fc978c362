"""What a profiled launch counts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cutekit.sim._ptx import Statement
from cutekit.sim._values import Array, members
from cutekit.views._wavefronts import warp_wavefronts

if TYPE_CHECKING:
    from cutekit.sim._isa.places import Place
    from cutekit.sim._program import Block
    from cutekit.sim._warp import Warp

SECTOR = 32  # bytes


class Counters:
    """Totals over all CTAs. Statements go by their index, and warps by their number in the CTA."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self.statements = statements
        self.blocks: dict[int, Counter[Block]] = defaultdict(Counter)  # how often each warp ran each block
        self.wavefronts: Counter[int] = Counter()
        self.ideal_wavefronts: Counter[int] = Counter()
        self.sectors: Counter[int] = Counter()
        self.ideal_sectors: Counter[int] = Counter()
        self.waits: Counter[tuple[int, int, str]] = Counter()  # nominal time, by warp, statement and what it awaits
        self.lifetimes: Counter[int] = Counter()

    def wait(self, w: "Warp", what: str, time: int) -> None:
        self.waits[w.index, w.at, what] += time

    def access(self, w: "Warp", found: Sequence["Place"], size: int, op: str) -> None:
        """`op` is one of those of `views.wavefronts`, "atomic" or "cp.async"."""
        for memory, rows, mask in found:
            offsets = np.broadcast_to(rows * size, mask.bit_count())
            if memory.is_global:
                self._count_sectors(w.at, offsets, size * len(offsets))
            elif memory is w.cta.shared:
                self._count_wavefronts(w.at, offsets, mask, size, op)

    def thread_copy(self, w: "Warp", sources: Array, lengths: Array, target: "Place", size: int) -> None:
        """One cp.async, whose lanes read `lengths` bytes each."""
        lanes = members(w.mask)
        self._count_sectors(w.at, sources[lanes][lengths[lanes] > 0], int(lengths[lanes].sum()))
        self.access(w, [target], size, "cp.async")

    def _count_sectors(self, at: int, offsets: Array, size: int) -> None:
        """Accesses are aligned and no wider than a sector, so none lies in two."""
        count = len(set((offsets // SECTOR).tolist()))
        self.sectors[at] += count
        self.ideal_sectors[at] += min(count, -(-size // SECTOR))

    def _count_wavefronts(self, at: int, offsets: Array, mask: int, size: int, op: str) -> None:
        addresses = dict(zip(members(mask).tolist(), offsets.tolist(), strict=True))
        actual, ideal = warp_wavefronts(addresses, size, op)
        self.wavefronts[at] += actual
        self.ideal_wavefronts[at] += ideal
