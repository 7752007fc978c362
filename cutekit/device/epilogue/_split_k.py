"""The partial sums of a tile split along K. They are added in a fixed order, so every run gives the same bits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Float32

from cutekit.device.epilogue._terms import Output, Sums, as_tile
from cutekit.device.ptx import Registers, Value, load_words, loop, minimum, store_words, when
from cutekit.device.scheduler import TileOrigin
from cutekit.device.sync import WARP, lane_index
from cutekit.device.tiles import Fragment

_BAND = 8  # columns
_RUN = 4  # neighbouring columns that a lane adds up
_LOADS_IN_FLIGHT = 16


@dataclass(frozen=True)
class SplitKPartials:
    """A tile of float32 sums in bands 8 columns wide, which fragments write and rows read in whole sectors.

    It is added up in patches, which give each lane of a warp four neighbours in a row.

    If `crossed`, the two elements of each pair are stored in reverse order. A pair is stored from an even register and
    the next, so this puts each running total in the other register bank than the accumulator that is added to it.
    """

    fragment: Fragment
    tile: tuple[int, int]
    crossed: bool = False

    @property
    def bytes(self) -> int:
        """Bytes in one split's tile."""
        return self.tile[0] * self.tile[1] * 4

    @property
    def patches(self) -> int:
        """Patches in the tile."""
        return self.tile[0] * self.tile[1] // (WARP * _RUN)

    def _offset(self, row: Value, column: Value) -> Value:
        return (((column >> 3) * self.tile[0] + row) * _BAND + (column & _BAND - 1)) * 4

    def write(self, space: str, address: Value, row: Value, sums: Sums, first_column: Value = 0) -> None:
        """Saves a warp's sums for the strip that begins at `row` of the tile at `address`."""
        tile = as_tile(sums, self.fragment)
        (lane_row, lane_column), values = tile.origin(), tile.values
        start = address + self._offset(row + lane_row, first_column + lane_column)
        run = _RUN if tile.offsets[_RUN - 1] == (0, _RUN - 1) else 2
        for i in range(0, len(values), run):
            words = [values[j ^ self.crossed] for j in range(i, i + run)]
            store_words(space, start + self._offset(*tile.offsets[i]), words)

    def reduce(
        self,
        space: str,
        address_of_split: Callable[[Value], Value],
        splits: Value,
        patches: Sequence[Value],
        output: Output,
        place: TileOrigin,
        loads_in_flight: int = _LOADS_IN_FLIGHT,
    ) -> None:
        """A warp adds up `patches` over all splits, finishes them and stores them. Any past the tile are ignored."""
        # A patch is wide for an output whose rows are contiguous, and tall for any other.
        bands = math.gcd(self.tile[1] // _BAND, 4) if output.epilogue.store in ("tma", "rows") else 1
        height, across, lane = WARP * _RUN // (bands * _BAND), self.tile[1] // (bands * _BAND), lane_index()
        lane_row, lane_column = (lane >> 1) % height, (lane >> 1) // height * _BAND + (lane & 1) * _RUN
        inside = (minimum(patch, self.patches - 1) for patch in patches)
        origins = [(p // across * height + lane_row, p % across * bands * _BAND + lane_column) for p in inside]

        totals = Registers(_RUN * len(patches), Float32, fill=0.0)
        offsets, together = [self._offset(*origin) for origin in origins], loads_in_flight // len(patches)
        for first in loop(0, splits, together):
            loaded = []
            for i in range(together):
                base, exists = address_of_split(minimum(first + i, splits - 1)), first + i < splits
                loaded.append([word for at in offsets for word in load_words(space, base + at, _RUN, only_if=exists)])
            totals.assign([sum(parts, total) for total, *parts in zip(totals, *loaded, strict=True)])

        for n, (patch, (row, column)) in enumerate(zip(patches, origins, strict=True)):
            with when(patch < self.patches):
                run = [totals[n * _RUN + i ^ self.crossed] for i in range(_RUN)]
                output.finish_and_store(run, place.row + row, place.column + column, place.batch)
