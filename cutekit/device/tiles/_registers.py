"""A matrix tile in the registers of one warp or of several."""

import copy
from collections.abc import Callable, Sequence

from cutekit.device.ptx import ELEMENT_BYTES, Registers, Value, pairs
from cutekit.device.ptx.pairs import Pair
from cutekit.device.sync import WARP, check_team, thread_index
from cutekit.device.tiles._shared import check_tile

Step = tuple[int, int]

STRIP = 16
MAX_TILE_REGISTERS = 224  # of a thread's 255


class RegisterTile:
    """A `shape` of `dtype` elements, all equal to `fill` at first, in the registers of `warps` warps.

    Warps form teams by their index: with `warps=4`, warps 0 to 3 hold one tile and warps 4 to 7 another. A team deals
    the rows among its warps in strips of 16. `warps=(down, across)` also cuts the columns into `across` parts.
    """

    def __init__(self, dtype: str, shape: tuple[int, int], warps: int | tuple[int, int] = 1, fill: Value = 0.0) -> None:
        check_tile(dtype, shape, 1)
        grid = warps if isinstance(warps, tuple) else (warps, 1)
        if len(grid) != 2 or not all(isinstance(n, int) and n > 0 for n in grid):
            raise ValueError(f"warps is {warps!r}. Pass a count or a pair (down, across).")
        check_team(grid[0] * grid[1])
        if shape[0] % (STRIP * grid[0]) or shape[1] % (8 * grid[1]):
            raise ValueError(
                f"{grid[0]}×{grid[1]} warps cannot share a {shape} tile. Use rows in steps of {STRIP * grid[0]} and "
                f"columns in steps of {8 * grid[1]}; copy pads a smaller matrix with zeros."
            )
        self.dtype, self.shape, self.warps, self.major = dtype, shape, grid, 1
        # This is the order of wgmma's accumulators, strip by strip.
        strips, columns = range(0, shape[0], STRIP * grid[0]), range(0, shape[1] // grid[1], 8)
        steps = [(strip + half, column) for strip in strips for column in columns for half in (0, 8)]
        if (count := len(steps) * max(1, ELEMENT_BYTES[dtype] // 2)) > MAX_TILE_REGISTERS:
            raise ValueError(
                f"A {shape} tile of {dtype} takes {count} registers in each thread of {grid[0] * grid[1]} warps, and "
                f"the limit is {MAX_TILE_REGISTERS}. Use more warps or a smaller tile."
            )
        self._index = {step: i for i, step in enumerate(steps)}
        self._registers = Registers(len(steps) * pairs.pair_registers(dtype), pairs.register_kind(dtype))
        self._registers.assign(list(pairs.encode([fill, fill], dtype)) * len(steps))
        self._unfinished: set[str] = set()  # shared with the transpose

    def __repr__(self) -> str:
        return f"RegisterTile({self.dtype!r}, {self.shape}, warps={self.warps})"

    @property
    def T(self) -> "RegisterTile":
        """The transpose, in the same registers. Elements move between lanes only when an operation needs them to."""
        view = copy.copy(self)
        view.shape, view.warps, view.major = self.shape[::-1], self.warps[::-1], 1 - self.major
        view._index = {step[::-1]: i for step, i in self._index.items()}
        return view

    def to(self, dtype: str) -> "RegisterTile":
        """A copy rounded to `dtype`. FP8 saturates, and keeps NaN."""
        if dtype != self.dtype:
            return self.map(lambda x: x, dtype=dtype)
        result = self._like(dtype)
        result._write(self._read(self._steps, self.major))
        return result

    def map(self, function: Callable[..., Value], *others: "RegisterTile", dtype: str | None = None) -> "RegisterTile":
        """A tile of `function(x, *ys)` at each element, of this tile's type unless `dtype` is given.

        The function gets a Float64 from a float64 tile, and a Float32 from any other.
        """
        for other in others:
            self._check_matches(other)
        result = self._like(dtype or self.dtype)
        inputs = [[pairs.decode(pair, x.dtype) for pair in x._read(self._steps, self.major)] for x in (self, *others)]
        result._write([pairs.encode(list(map(function, *xs)), result.dtype) for xs in zip(*inputs, strict=True)])
        return result

    def _like(self, dtype: str) -> "RegisterTile":
        return RegisterTile(dtype, self.shape, self.warps) if self.major == 1 else self.T._like(dtype).T

    def _check_matches(self, other: "RegisterTile") -> None:
        if not isinstance(other, RegisterTile):
            raise TypeError(f"A {type(other).__name__} is not a RegisterTile. Copy it into one first.")
        if other.shape != self.shape:
            raise ValueError(f"{self} and {other} differ in shape. Make them equal.")
        if other.warps != self.warps or other.major != self.major and self.warps != (1, 1):
            raise ValueError(
                f"{self} and {other} keep the same element in different warps. "
                "Give them the same warps and orientation, or copy one through a shared tile."
            )

    def _check_finished(self) -> None:
        if self._unfinished:
            raise ValueError(f"An mma(..., wait=False) may still be writing {self}. Call wait_for_mma on it first.")

    @property
    def _steps(self) -> list[Step]:
        """The corner of each 8×8 block that a warp holds, counted from its `_origin`."""
        return list(self._index)

    def _origin(self) -> tuple[Value, Value]:
        if self.major == 0:
            return self.T._origin()[::-1]
        (down, across), warp = self.warps, thread_index() // WARP
        row = warp % down * STRIP if down > 1 else 0
        return row, warp // down % across * (self.shape[1] // across) if across > 1 else 0

    def _read(self, steps: Sequence[Step], major: int) -> list[Pair]:
        """This lane's pair of each block, where pairs run along mode `major`."""
        self._check_finished()
        count = pairs.pair_registers(self.dtype)
        held: list[Pair] = [[self._registers[self._index[step] * count + i] for i in range(count)] for step in steps]
        return held if major == self.major else [pairs.transpose(pair, ELEMENT_BYTES[self.dtype]) for pair in held]

    def _write(self, held: Sequence[Pair]) -> None:
        self._check_finished()
        self._registers.assign([value for pair in held for value in pair])
