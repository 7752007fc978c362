"""A convolution's own terms, and the im2col corners and offsets that follow from them."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cutekit.core._errors import brief
from cutekit.tensormap import TmaError, Violation
from cutekit.tensormap._rules import CORNER_BITS, MAX_ELEMENT_STRIDE

_DIMENSIONS = ("depth", "height", "width")


@dataclass(frozen=True, init=False)
class Convolution:
    """How a filter of 1 to 3 dimensions slides over an image, in torch's terms and order: depth, height, width.

    `stride`, `padding` and `dilation` are one number, or one for each dimension. An entry of `padding` may also be a
    pair (before, after), and `padding` itself "same" or "valid". What is meant for TMA comes width first instead.
    """

    filter: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]

    def __init__(self, filter: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> None:
        rank = len(filter) if isinstance(filter, (tuple, list)) else 1
        if rank not in CORNER_BITS:
            problem = f"the filter {brief(filter)} has {rank} dimensions; im2col takes 1 to 3."
            raise TmaError("rank", rank, problem, "Give its spatial extents alone, without the channels.")
        for name, value in (("filter", filter), ("stride", stride), ("dilation", dilation)):
            object.__setattr__(self, name, tuple(_integer(name, n, 1) for n in _each(name, value, rank)))
        object.__setattr__(self, "padding", self._sides(padding))

    def _sides(self, padding: Any) -> tuple[tuple[int, ...], ...]:
        if not isinstance(padding, str):
            pairs = (_each("a dimension's padding", sides, 2) for sides in _each("padding", padding, self.rank))
            return tuple(tuple(_integer("padding", n, 0) for n in pair) for pair in pairs)
        if padding == "valid":
            return ((0, 0),) * self.rank
        if padding != "same" or max(self.stride) > 1:
            fix = 'Give numbers, "valid", or with a stride of 1 "same".'
            raise TmaError("argument", padding, f"padding is {brief(padding)}, with stride {self.stride}.", fix)
        return tuple((reach // 2, reach - reach // 2) for reach in self._reach)

    @property
    def rank(self) -> int:
        """The number of spatial dimensions."""
        return len(self.filter)

    @property
    def taps(self) -> int:
        """The number of positions in the filter. They are numbered along the width first, as a weight stores them."""
        return math.prod(self.filter)

    @property
    def _reach(self) -> tuple[int, ...]:
        """How far the last tap is from the first, along each dimension."""
        return tuple((extent - 1) * step for extent, step in zip(self.filter, self.dilation, strict=True))

    @property
    def lower_corner(self) -> tuple[int, ...]:
        """Where the filter's base starts, from the image's first pixel. Width first."""
        return tuple(-before for before, _ in reversed(self.padding))

    @property
    def upper_corner(self) -> tuple[int, ...]:
        """How far the filter's base may go, from the image's last pixel. Width first."""
        return tuple(after - reach for (_, after), reach in zip(self.padding, self._reach, strict=True))[::-1]

    def tap_index(self, tap: Any) -> tuple[int, ...]:
        """A tap's position in the filter, from its number or from that position itself."""
        if hasattr(tap, "__index__") and 0 <= tap < self.taps:
            steps = [*itertools.accumulate(self.filter[:0:-1], operator.mul, initial=1)][::-1]
            return tuple(operator.index(tap) // step % n for step, n in zip(steps, self.filter, strict=True))
        is_position = isinstance(tap, (tuple, list)) and len(tap) == self.rank
        if is_position and all(hasattr(i, "__index__") and 0 <= i < n for i, n in zip(tap, self.filter, strict=True)):
            return tuple(map(operator.index, tap))
        fix = f"Give a number from 0 to {self.taps - 1}, or an index along each of its {self.rank} dimensions."
        raise TmaError("im2col-tap", tap, f"{brief(tap)} is not a tap of a filter of {self.filter}.", fix)

    def offsets(self, tap: Any) -> tuple[int, ...]:
        """The im2col offsets of a tap. Width first."""
        return tuple(map(operator.mul, self.tap_index(tap), self.dilation))[::-1]

    def output_shape(self, image: Sequence[int]) -> tuple[int, ...]:
        """The output's spatial extents, for those of an input. Raises `TmaError` if the filter does not fit."""
        if len(image) != self.rank:
            problem = f"the filter {self.filter} has {self.rank} dimensions, but the image has {len(image)}."
            raise TmaError("rank", len(image), problem, "Give one extent of the filter for each spatial mode.")
        found = []
        for name, extent, sides, reach, stride in zip(
            self._names, image, self.padding, self._reach, self.stride, strict=True
        ):
            if (padded := extent + sum(sides)) <= reach:
                problem = f"the filter spans {reach + 1} pixels of the {name}, and the padded image has {padded}."
                raise TmaError(
                    "im2col-area", padded, problem, "Pad the image more, or use a smaller filter or dilation."
                )
            found.append((padded - reach - 1) // stride + 1)
        return tuple(found)

    @property
    def _names(self) -> tuple[str, ...]:
        return _DIMENSIONS[-self.rank :]

    def violations(self) -> list[Violation]:
        """The limits of im2col mode that this exceeds, whatever the image."""
        return list(self._violations())

    def _violations(self) -> Iterator[Violation]:
        limit = 2 ** (CORNER_BITS[self.rank] - 1)
        with_rank = f"with {self.rank} spatial dimension{'s' * (self.rank > 1)}"
        for name, stride, (before, after), reach in zip(
            self._names, self.stride, self.padding, self._reach, strict=True
        ):
            if stride > MAX_ELEMENT_STRIDE:
                problem = f"the stride along the {name} is {stride}; TMA steps by at most {MAX_ELEMENT_STRIDE}."
                fix = "Describe each tap's pixels as a strided view of the image, and plan that in tiled mode."
                yield Violation("element-stride", stride, problem, fix)
            if before > limit:
                problem = f"the {name} is padded by {before}; {with_rank}, the lower corner reaches only to {-limit}."
                yield Violation("im2col-corner", -before, problem, "Pad the tensor itself by the rest.")
            if not -limit <= after - reach < limit:
                problem = (
                    f"along the {name}, the upper corner is {after - reach}: the padding of {after}, less the {reach} "
                    f"from the first tap to the last. It must be {-limit} to {limit - 1} {with_rank}."
                )
                fix = (
                    "Pad the tensor itself by the rest." if after > reach else "Run the filter as several smaller ones."
                )
                yield Violation("im2col-corner", after - reach, problem, fix)
            if reach >= 2 * limit:
                problem = (
                    f"the last tap is {reach} pixels along the {name}; {with_rank}, offsets stop at {2 * limit - 1}."
                )
                yield Violation("im2col-offset", reach, problem, "Run the filter as several smaller ones.")


def _each(name: str, value: Any, count: int) -> Sequence[Any]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, count):
        raise TmaError("argument", value, f"{name} is {brief(value)}.", f"Give one number, or {count}.")
    return values * (count // len(values))


def _integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not minimum <= value < 2**31:
        raise TmaError("argument", value, f"{name} has {brief(value)}.", f"Give integers from {minimum} to 2^31 - 1.")
    return operator.index(value)
