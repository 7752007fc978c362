"""The arguments of the driver's `cuTensorMapEncode*` calls, as values."""

import math
import operator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from cutekit.tensormap import _encode, _rules
from cutekit.tensormap._error import TmaError, Violation
from cutekit.tensormap._formats import dtype_name, format_of


@dataclass(frozen=True)
class _Descriptor:
    """What tiled and im2col descriptors share."""

    dtype: str
    global_dim: tuple[int, ...]
    global_strides: tuple[int, ...]
    _: KW_ONLY
    element_strides: tuple[int, ...] = ()
    swizzle_bytes: int = 0
    oob_fill: str = "zero"
    interleave_bytes: int = 0
    swizzle_atom: str = "16B"
    l2_promotion_bytes: int = 128

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        self._freeze("global_dim", "global_strides", "element_strides")
        if not self.element_strides:
            object.__setattr__(self, "element_strides", (1,) * self.rank)

    def _freeze(self, *fields: str) -> None:
        for field in fields:
            value = getattr(self, field)
            try:
                object.__setattr__(self, field, tuple(map(operator.index, value)))
            except TypeError:
                problem = f"{field} is {value!r}."
                raise TmaError("argument", value, problem, "Give a sequence of integers, innermost first.") from None

    @property
    def rank(self) -> int:
        """The number of dimensions."""
        return len(self.global_dim)

    def _direction(self, store: bool | None) -> list[Violation]:
        return [] if store is None else list(_rules.direction_violations(self, store))


@dataclass(frozen=True)
class TensorMap(_Descriptor):
    """The arguments of `cuTensorMapEncodeTiled`, less the address. It holds illegal values too: see `violations`.

    Dimensions run from the innermost. `global_dim` and `box_dim` count elements; `global_strides` counts bytes and
    leaves out dimension 0, which is always contiguous. `element_strides` defaults to ones. `oob_fill` is "zero" or
    "nan". With `swizzle_bytes=128`, Blackwell also takes a `swizzle_atom` of "32B", "32B_flip_8B" or "64B".
    """

    box_dim: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._freeze("box_dim")

    @property
    def box_elements(self) -> tuple[int, ...]:
        """How many elements one instruction moves along each dimension, once element strides have skipped some."""
        steps = self.element_strides if self.interleave_bytes else (1, *self.element_strides[1:])
        return tuple(-(-box // step) for box, step in zip(self.box_dim, steps, strict=True))

    @property
    def box_bytes(self) -> int:
        """The bytes that one instruction moves, in bounds or not: what a load adds to its barrier."""
        return math.prod(self.box_elements) * format_of(self.dtype).bits // 8

    def violations(self, address: int = 0, *, arch: str | None = None, store: bool | None = None) -> list[Violation]:
        """The driver's rules that this breaks for a tensor at `address`; empty if the driver accepts it.

        With `arch="sm_90"`, features that only Blackwell has count as violations too. With `store` true or false,
        so do those that the hardware has only for the other direction.
        """
        return _rules.tiled_violations(self, address, arch) + self._direction(store)

    def encode(self, address: int) -> Any:
        """The `cuda.bindings.driver.CUtensorMap` for a tensor at a GPU address. Raises the first violation, if any."""
        return _encode.encode(self, address)


@dataclass(frozen=True)
class Im2colMap(_Descriptor):
    """The arguments of `cuTensorMapEncodeIm2col`, or with `wide_mode` ("W" or "W128") of its `Wide` variant.

    The corners have one offset for each spatial dimension, width first; a wide map has the width's alone.
    The other fields are those of `TensorMap`.
    """

    lower_corner: tuple[int, ...]
    upper_corner: tuple[int, ...]
    channels_per_pixel: int
    pixels_per_column: int
    wide_mode: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._freeze("lower_corner", "upper_corner")

    @property
    def box_bytes(self) -> int:
        """The bytes that one instruction moves, in bounds or not, without the halo of a wide load."""
        pixels = 128 if self.wide_mode == "W128" else self.pixels_per_column
        return pixels * self.channels_per_pixel * format_of(self.dtype).bits // 8

    def violations(self, address: int = 0, *, arch: str | None = None, store: bool | None = None) -> list[Violation]:
        """As `TensorMap.violations`."""
        return _rules.im2col_violations(self, address, arch) + self._direction(store)

    def encode(self, address: int) -> Any:
        """As `TensorMap.encode`."""
        return _encode.encode(self, address)
