"""The tile scheduler: assigns a GEMM's output tiles to the clusters of a persistent grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32, Uint32, Uint64, cute

from cutekit.device.ptx import Value, loop, maximum, minimum, ptx, select
from cutekit.device.sync import Cluster

__all__ = ["FastDivmod", "NO_LAST_START", "Schedule", "TileOrigin", "TileScheduler", "Work"]

NO_LAST_START = 2**31 - 1


class FastDivmod(NamedTuple):
    """A run-time divisor, prepared on the host so that dividing a value under 2^31 takes one multiplication."""

    value: Value
    multiplier: Value
    shift: Value

    @classmethod
    def of(cls, value: int) -> "FastDivmod":
        """Prepares a positive divisor."""
        shift = (value - 1).bit_length()
        return cls(value, -(-(1 << 31 + shift) // value), shift)

    @classmethod
    def example(cls) -> "FastDivmod":
        """Values of the right types, to compile with."""
        return cls(Int32(0), Uint32(0), Uint32(0))

    def divmod(self, dividend: Value) -> tuple[Value, Value]:
        """The quotient and the remainder."""
        quotient = Int32(Uint32(Uint64(Uint32(dividend << 1)) * Uint64(self.multiplier) >> 32) >> self.shift)
        return quotient, dividend - quotient * self.value


class Schedule(NamedTuple):
    """The order of a product's work, as a kernel's argument. A tile here is what one cluster computes.

    The raster order cuts the output into panels, bands that are `panel` tiles thick, and walks them back and forth,
    so that the tiles in flight share operands in L2.
    The first `whole` tiles are one work item each. Every later tile is split along K into `splits` items, whose
    mainloop steps are interleaved, so that together they read long runs of memory.
    A CTA's part that would begin past `last_row` or `last_column` begins there, and so overlaps its neighbour's.
    """

    items: Value
    whole: Value
    splits: FastDivmod
    k_tiles: Value
    split_steps: Value
    longer_splits: Value  # how many splits have one step more than `split_steps`
    batch_tiles: FastDivmod
    inner_batches: FastDivmod
    panel_tiles: FastDivmod
    panel: FastDivmod
    last_panel: FastDivmod
    panel_count: Value
    panel_length: Value
    panel_axis: Value
    last_row: Value
    last_column: Value

    @classmethod
    def of(
        cls,
        tiles: tuple[int, int],
        k_tiles: int,
        batches: tuple[int, int] = (1, 1),
        panel: int = 8,
        panel_axis: int = 0,
        splits: int = 1,
        whole: int = 0,
        last_starts: Sequence[int] = (NO_LAST_START, NO_LAST_START),
    ) -> "Schedule":
        """The schedule for `tiles` along M and N in each of `batches` (inner, outer)."""
        total = tiles[0] * tiles[1] * batches[0] * batches[1]
        whole = total if splits == 1 else whole
        items = whole + (total - whole) * splits
        if not 1 <= splits <= k_tiles or not 0 < items < 2**30:
            raise ValueError(
                f"Cannot schedule {total} tiles of {k_tiles} K steps in {splits} splits. "
                "Use no more splits than K steps, and fewer than 2^30 pieces of work."
            )
        across, along = tiles[panel_axis], tiles[1 - panel_axis]
        panel = min(panel, across)
        count = -(-across // panel)
        divisors = across * along, batches[0], panel * along, panel, across - (count - 1) * panel
        k_fields = FastDivmod.of(splits), k_tiles, *divmod(k_tiles, splits)
        return cls._make(
            (items, whole, *k_fields, *map(FastDivmod.of, divisors), count, along, panel_axis, *last_starts)
        )

    @classmethod
    def example(cls) -> "Schedule":
        """Values of the right types, to compile with."""
        return cls._make(
            FastDivmod.example() if kind is FastDivmod else Int32(0) for kind in cls.__annotations__.values()
        )


@dataclass(frozen=True, eq=False)
class Work:
    """A work item: `steps` mainloop steps of tile number `tile`, which is all of them unless it is split along K."""

    item: Value
    tile: Value
    steps: Value
    first_step: Value
    step_stride: Value
    is_split: Value
    is_first: Value
    has_next: Value

    def step(self, index: Value) -> Value:
        """Which step along K comes at `index` in this item."""
        return self.first_step + index * self.step_stride


class TileOrigin(NamedTuple):
    """The first element of one CTA's part of a tile."""

    row: Value
    column: Value
    batch: tuple[Value, Value]


@dataclass(frozen=True, eq=False)
class TileScheduler:
    """Iterates over this CTA's `Work`. All CTAs of a cluster take the same steps, even past the matrix's edge.

    In a grid with more clusters than items, the first ones are idle.
    """

    schedule: Schedule
    tile: tuple[int, int]
    cluster: Cluster = Cluster()

    def __iter__(self) -> Iterator[Work]:
        s = self.schedule
        index, clusters = (x[0] // self.cluster.size for x in (cute.arch.block_idx(), cute.arch.grid_dim()))
        spare = maximum(clusters - s.items, 0)
        first = select(index < spare, s.items, index - spare)
        for item in loop(first, s.items, clusters):
            yield Work(*self._locate(item), item == first, item + clusters < s.items)

    def _locate(self, item: Value) -> tuple[Value, Value, Value, Value, Value, Value]:
        """The fields of an item's `Work` that do not depend on which CTA takes it."""
        s = self.schedule
        is_split = item >= s.whole
        split_tile, split = s.splits.divmod(select(is_split, item - s.whole, 0))
        steps = select(is_split, s.split_steps + Int32(split < s.longer_splits), s.k_tiles)
        tile, stride = minimum(item, s.whole) + split_tile, select(is_split, s.splits.value, 1)
        return item, tile, steps, split, stride, is_split

    def steps(self, work: Work, place: TileOrigin, depth: int) -> Iterator[tuple[Value, tuple[Value, Value]]]:
        """The coordinates of each mainloop step, along K and in the batch, for stages of that `depth`."""
        for index in loop(0, work.steps):
            yield work.step(index) * depth, place.batch

    def place(self, tile: Value, rank: Value | None = None) -> TileOrigin:
        """Where a tile is, for the CTA of that rank or else for this one."""
        s = self.schedule
        batch, index = s.batch_tiles.divmod(tile)
        outer_batch, inner_batch = s.inner_batches.divmod(batch)
        panel, index = s.panel_tiles.divmod(index)
        is_last = panel == s.panel_count - 1
        thickness = FastDivmod(*(select(is_last, a, b) for a, b in zip(s.last_panel, s.panel, strict=True)))
        along, across = thickness.divmod(index)
        across, along = panel * s.panel.value + across, select(panel & 1 == 0, along, s.panel_length - 1 - along)
        m, n = select(s.panel_axis == 0, across, along), select(s.panel_axis == 0, along, across)

        rank, (ctas_m, ctas_n) = self.cluster.rank() if rank is None else rank, self.cluster.shape
        row, column = (m * ctas_m + rank % ctas_m) * self.tile[0], (n * ctas_n + rank // ctas_m) * self.tile[1]
        row, column = minimum(row, s.last_row), minimum(column, s.last_column)
        # Left alone, the compiler moves this arithmetic to its first use, where it would hold up the epilogue.
        row, column, inner_batch, outer_batch = ptx("", updates=[row, column, inner_batch, outer_batch])
        return TileOrigin(row, column, (inner_batch, outer_batch))
