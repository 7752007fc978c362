"""Thread-value layouts: which element of a tile each value of each thread is.

Their strides are coordinates, `1@0` for a step down and `1@1` for a step to the right, so that a layout gives an
element's row and column at once. A stride of 0 means that several threads hold the same element.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutekit import layouts
from cutekit.device.ptx import Value
from cutekit.device.sync import WARP, lane_index, thread_index
from cutekit.layouts import E, Layout

Step = tuple[int, int]


class Mode(NamedTuple):
    """One leaf of a layout: `extent` steps of `step` rows and columns."""

    extent: int
    step: Step


@functools.cache
def modes_of(layout: Layout) -> tuple[Mode, ...]:
    """The leaves of a layout of coordinates, coalesced."""
    flat = layouts.coalesce(layout)
    leaves: Any = zip(*(x if isinstance(x, tuple) else (x,) for x in (flat.shape, flat.stride)), strict=True)
    steps = ((n, (0, 0) if not s else (s.value, 0) if s.path == (0,) else (0, s.value)) for n, s in leaves)
    return tuple(Mode(*mode) for mode in steps if mode[0] > 1)


def layout_of(modes: Iterable[tuple[int, Step]]) -> Layout:
    """The reverse of `modes_of`."""
    kept = [(n, down * E(0) if down else right * E(1) if right else 0) for n, (down, right) in modes if n > 1]
    return Layout(*zip(*kept, strict=True)) if len(kept) > 1 else Layout(*(kept or [(1, 0)])[0])


def digits(modes: Sequence[Mode], index: Value, wraps: bool = False) -> Iterator[Value]:
    """An index's coordinate in each mode. Unless it `wraps`, the last mode takes whatever is left."""
    below = 1
    for number, (extent, _) in enumerate(modes, 1):
        digit = index if below == 1 else index // below if below & below - 1 else index >> below.bit_length() - 1
        if wraps or number < len(modes):
            digit = digit % extent if extent & extent - 1 else digit & extent - 1
        yield digit
        below *= extent


def evaluate(modes: Sequence[Mode], index: Value, wraps: bool = False) -> tuple[Value, Value]:
    """The row and column that a layout gives an index, which may be known only at run time."""
    terms = list(zip(digits(modes, index, wraps), modes, strict=True))
    row, column = (sum(digit * mode.step[axis] for digit, mode in terms if mode.step[axis]) for axis in (0, 1))
    return row, column


@dataclass(frozen=True)
class Distribution:
    """A tile's thread-value layout in three parts, whose coordinates add up: by lane, by warp and by value."""

    shape: tuple[int, int]
    lanes: tuple[Mode, ...]
    warps: tuple[Mode, ...]
    values: tuple[Mode, ...]

    @classmethod
    def of(cls, layout: Layout, shape: tuple[int, int]) -> "Distribution":
        """`layout` maps (thread, value) to a column-major index of `shape`, or to a coordinate."""
        if layouts.rank(layout) != 2 or layouts.size(layout, 0) % WARP:
            raise ValueError(f"{layout} is no thread-value layout of whole warps. Give it the modes (thread, value).")
        if "@" not in str(layout):
            layout = layouts.composition(layouts.make_identity_layout(shape), layout)
        by_warp = layouts.logical_divide(layout[0], WARP)
        made = cls(shape, modes_of(by_warp[0]), modes_of(by_warp[1]), modes_of(layout[1]))
        if not (made._covers(0) and made._covers(1)) or any(mode.step == (0, 0) for mode in made.values):
            raise ValueError(f"{layout} does not cover a {shape} tile exactly. Check the shape and the strides.")
        return made

    def _covers(self, axis: int) -> bool:
        reach = 1
        for step, extent in sorted((m.step[axis], m.extent) for m in self.lanes + self.warps + self.values):
            if step not in (0, reach):
                return False
            reach *= extent if step else 1
        return reach == self.shape[axis]

    @functools.cached_property
    def layout(self) -> Layout:
        """(thread, value) to a column-major index, as in the catalogue of atoms and in CuTe."""
        parts = layouts.make_layout(layout_of(self.lanes + self.warps), layout_of(self.values))
        return layouts.composition(Layout(self.shape, (1, self.shape[0])), parts)

    @functools.cached_property
    def T(self) -> "Distribution":
        """The same registers, seen as the transpose."""
        parts = (tuple(Mode(n, step[::-1]) for n, step in part) for part in (self.lanes, self.warps, self.values))
        return Distribution(self.shape[::-1], *parts)

    @functools.cached_property
    def offsets(self) -> list[Step]:
        """Where each of a thread's values is, from its first."""
        return [evaluate(self.values, index) for index in range(math.prod(mode.extent for mode in self.values))]

    @functools.cached_property
    def index(self) -> dict[Step, int]:
        """Which value is at each of the `offsets`."""
        return {offset: i for i, offset in enumerate(self.offsets)}

    @property
    def team(self) -> int:
        """The warps that hold the tile."""
        return math.prod(mode.extent for mode in self.warps)

    def reduced(self, axis: int) -> "Distribution":
        """One element along `axis`. Threads that differed only along it now hold copies."""
        shape = (1, self.shape[1]) if axis == 0 else (self.shape[0], 1)
        threads = (tuple(Mode(m.extent, (0, 0)) if m.step[axis] else m for m in x) for x in (self.lanes, self.warps))
        return Distribution(shape, *threads, tuple(mode for mode in self.values if not mode.step[axis]))  # type: ignore[call-arg]

    def warp_origin(self) -> tuple[Value, Value]:
        """Where this warp's first value is."""
        return evaluate(self.warps, thread_index() >> 5, wraps=True) if self.warps else (0, 0)

    def lane_origin(self) -> tuple[Value, Value]:
        """Where this lane's first value is, from its warp's."""
        return evaluate(self.lanes, lane_index())

    def origin(self) -> tuple[Value, Value]:
        """Where this thread's first value is."""
        warp, lane = self.warp_origin(), self.lane_origin()
        return warp[0] + lane[0], warp[1] + lane[1]

    def is_first_copy(self) -> Value:
        """Whether this is the one thread, of those that hold the same elements, that stores them."""
        first: Value = True
        for modes, index in ((self.lanes, lane_index()), (self.warps, thread_index() >> 5)):
            for digit, mode in zip(digits(modes, index, wraps=True), modes, strict=True):
                first = (digit == 0) & first if mode.step == (0, 0) else first
        return first

    def run_length(self, axis: int) -> int:
        """How many consecutive values are neighbours along `axis`, in runs that begin at multiples of that many."""
        if not self.values or self.values[0].step[axis] != 1:
            return 1
        return self.values[0].extent
