"""A matrix tile in the registers of one warp or of several."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cutekit import views
from cutekit.device.ptx import TYPE_BYTES, Registers, Tracked, Value, check_at_loop_end, pairs
from cutekit.device.ptx.pairs import Pair
from cutekit.device.sync import check_team, current_block
from cutekit.device.tiles import _dsl, _reductions
from cutekit.device.tiles._arithmetic import Arithmetic
from cutekit.device.tiles._cells import Cells
from cutekit.device.tiles._fragment import Fragment, MmaFragment, distribute
from cutekit.device.tiles._layout import Step
from cutekit.device.tiles._print import print_tile
from cutekit.device.tiles._shared import check_tile
from cutekit.layouts import Layout

STRIP = 16
MAX_TILE_REGISTERS = 224  # of a thread's 255
_MMA = MmaFragment()


class RegisterTile(Arithmetic, Tracked):
    """A `shape` of `dtype` elements, all equal to `fill` at first, in the registers of `warps` warps.

    Warps form teams by their index: with `warps=4`, warps 0 to 3 hold one tile and warps 4 to 7 another. A team deals
    the rows among its warps in strips as tall as the `fragment`. `warps=(down, across)` also cuts the columns into
    `across` parts. A tile of one row or one column is held by every thread that needs it, so it broadcasts for free.

    Outside a kernel, a tile has no registers, and still has its `layout` and its picture.
    """

    def __init__(
        self,
        dtype: str,
        shape: tuple[int, int],
        warps: int | tuple[int, int] = 1,
        fill: Value = 0.0,
        fragment: Fragment = _MMA,
    ) -> None:
        grid = warps if isinstance(warps, tuple) else (warps, 1)
        if len(grid) != 2 or not all(isinstance(n, int) and n > 0 for n in grid):
            raise ValueError(f"warps is {warps!r}. Pass a count or a pair (down, across).")
        if not isinstance(fragment, Fragment):
            raise TypeError(f"fragment is {fragment!r}. Pass one such as MmaFragment() or VectorFragment(8).")
        self.warps, self.fragment, self.major = grid, fragment, 1
        self._in_tmem_order = current_block().uses_tensor_memory
        self._describe(dtype, shape)
        if _dsl.is_tracing():
            self._hold([pairs.encode([fill, fill], dtype)] * self._pair_count)

    def _describe(self, dtype: str, shape: tuple[int, int]) -> None:
        check_tile(dtype, shape, 1)
        turn = slice(None, None, 1 if self.major == 1 else -1)
        spread = distribute(self.fragment, shape[turn], self.warps[turn], self._in_tmem_order)
        self.dtype, self.shape, self._spread = dtype, shape, spread if self.major == 1 else spread.T
        check_team(spread.team)
        if (count := self._pair_count * max(1, TYPE_BYTES[dtype] // 2)) > MAX_TILE_REGISTERS:
            raise ValueError(
                f"A {shape} tile of {dtype} takes {count} registers in each thread of {spread.team} warps, and the "
                f"limit is {MAX_TILE_REGISTERS}. Use more warps, a smaller tile or, for few rows, a VectorFragment."
            )

    def _hold(self, held: Sequence[Pair]) -> "RegisterTile":
        words = [word for pair in held for word in pair][: self._register_count]
        self._cells, self._slots = Cells(pairs.register_kind(self.dtype), words), list(range(len(words)))
        return self

    def _like(self, dtype: str, shape: tuple[int, int] | None = None) -> "RegisterTile":
        """A tile of the same warps and fragment, which must then be given registers."""
        tile = copy.copy(self)
        tile._describe(dtype, shape or self.shape)
        return tile

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ("_cells", "_slots"):
                raise ValueError(f"{self} was made outside a kernel, so it has no registers. Use its like() inside.")
            raise AttributeError(f"A RegisterTile has no {name}. For any other function of its elements, use map.")

    def __repr__(self) -> str:
        fragment = "" if self.fragment == _MMA else f", fragment={self.fragment}"
        return f"RegisterTile({self.dtype!r}, {self.shape}, warps={self.warps}{fragment}){'.T' * (1 - self.major)}"

    @classmethod
    def of(cls, values: Sequence[Value] | Registers, fragment: Fragment = _MMA) -> "RegisterTile":
        """One warp's float32 strip, from each lane's values in the fragment's order. `Registers` stay tied to it."""
        tile = cls("float32", (1, 1), fragment=fragment)
        per_block = len(distribute(fragment, fragment.shape, (1, 1)).offsets)
        if not len(values) or len(values) % per_block:
            raise ValueError(f"{len(values)} values are no strip of {fragment}. Pass a multiple of {per_block}.")
        tile._describe("float32", (fragment.shape[0], len(values) // per_block * fragment.shape[1]))
        tile._cells = Cells(tile._cells.kind, values if isinstance(values, Registers) else list(values))
        tile._slots = list(range(len(values)))
        return tile

    def like(self, dtype: str | None = None, shape: tuple[int, int] | None = None, fill: Value = 0.0) -> "RegisterTile":
        """A new tile that can be combined with this one: it has the same warps, fragment and orientation."""
        tile = copy.copy(self)
        tile._in_tmem_order = current_block().uses_tensor_memory
        tile._describe(dtype or self.dtype, shape or self.shape)
        return tile._hold([pairs.encode([fill, fill], tile.dtype)] * tile._pair_count)

    # The layout

    @property
    def layout(self) -> Layout:
        """The thread-value layout: (thread of the team, value) to a column-major index of the tile."""
        return self._spread.layout

    @property
    def offsets(self) -> list[Step]:
        """The row and column of each of a thread's `values`, counted from its `origin()`."""
        return self._spread.offsets

    def origin(self) -> tuple[Value, Value]:
        """The row and column of this thread's first value."""
        return self._spread.origin()

    def draw(self, **window: int) -> Any:
        """The picture of which thread holds each element. `rows` and `columns` limit how much is shown."""
        return views.draw_tv(self.layout, self.shape, **window)

    def _repr_html_(self) -> str:
        return self.draw(rows=32, columns=32)._repr_html_()

    def row_indices(self) -> "RegisterTile":
        """An int32 column of 0, 1, 2, ..., for masks."""
        return self._indices(0)

    def column_indices(self) -> "RegisterTile":
        """An int32 row of 0, 1, 2, ..., for masks."""
        return self._indices(1)

    def _indices(self, axis: int) -> "RegisterTile":
        tile = self._like("int32", (self.shape[0], 1) if axis == 0 else (1, self.shape[1]))
        first = tile.origin()[axis]
        return tile._from_values([first + offset[axis] for offset in tile.offsets])

    # Views

    @property
    def T(self) -> "RegisterTile":
        """The transpose, in the same registers. Elements move between lanes only when an operation needs them to."""
        view = copy.copy(self)
        view.shape, view.warps, view.major = self.shape[::-1], self.warps[::-1], 1 - self.major
        view._spread = self._spread.T
        return view

    def __getitem__(self, key: slice | tuple[slice, slice]) -> "RegisterTile":
        """`tile[:, 64:128]` is a view of the same registers. Every thread must keep the elements that it has."""
        keys = key if isinstance(key, tuple) else (key, slice(None))
        bounds = [n for part in keys if isinstance(part, slice) for n in (part.start, part.stop, part.step)]
        if len(keys) != 2 or len(bounds) != 6 or not all(isinstance(n, int | None) for n in bounds):
            raise TypeError(f"A tile cannot be indexed with {key!r}. Use slices of Python integers: tile[:, 8:16].")
        rows, columns = (range(*part.indices(extent)) for part, extent in zip(keys, self.shape, strict=True))
        view = self._like(self.dtype, (len(rows), len(columns)))
        same_threads = (view._spread.lanes, view._spread.warps) == (self._spread.lanes, self._spread.warps)
        if not (same_threads and rows.step == columns.step == 1 and view._take(self, (rows.start, columns.start))):
            raise ValueError(
                f"Rows {rows.start}:{rows.stop} and columns {columns.start}:{columns.stop} of {self} would have to "
                "move between threads. Cut where its fragments repeat, or copy the part through a shared tile."
            )
        return view

    def __setitem__(self, key: slice | tuple[slice, slice], value: Any) -> None:
        self[key].assign(value)

    __iter__: Any = None  # Python would otherwise iterate by indexing.

    def _take(self, whole: "RegisterTile", corner: Step) -> bool:
        """Makes this a view of the values of `whole` from `corner` on, if those fill whole registers."""
        found = [whole._spread.index.get((corner[0] + down, corner[1] + right), -1) for down, right in self.offsets]
        per_register = 3 - pairs.pair_registers(self.dtype)
        if -1 in found or per_register == 2 and len(found) < len(whole.offsets) and not _are_pairs(found):
            return False
        self._cells, self._slots = whole._cells, [whole._slots[i // per_register] for i in found[::per_register]]
        return True

    def strips(self) -> list[tuple[tuple[Value, Value], "RegisterTile"]]:
        """This warp's own parts, as views that are tiles of one warp, each after its first row and column."""
        if self.major == 0:
            return [(corner[::-1], strip.T) for corner, strip in self.T.strips()]
        (row, column), height, found = self._spread.warp_origin(), self.fragment.shape[0], []
        for top in sorted({down - down % height for down, _ in self.offsets}):
            strip = copy.copy(self)
            strip.warps = (1, 1)
            strip._describe(self.dtype, (min(height, self.shape[0]), max(1, self.shape[1] // self.warps[1])))
            if not strip._take(self, (top, 0)):
                raise ValueError(f"The strips of {self} share registers. Convert it to float32 first.")
            found.append(((row + top, column), strip))
        return found

    # Elements

    @property
    def values(self) -> list[Value]:
        """This thread's elements in the order of `offsets`: Float32 or Float64, Int32 or Int64, or Boolean."""
        return self._decoded(self._pairs())

    @property
    def registers(self) -> Registers:
        """The registers themselves, as `wgmma` takes them. Types of up to 16 bits have two elements in each."""
        self._reads += 1
        return self._cells.registers(self._slots)

    def with_values(self, values: Sequence[Value], dtype: str | None = None) -> "RegisterTile":
        """A new tile of this layout, from each thread's elements in the order of `offsets`."""
        if len(values) != len(self.offsets):
            raise ValueError(f"A thread holds {len(self.offsets)} values of {self}, not {len(values)}.")
        return self._like(dtype or self.dtype)._from_values(values)

    def to(self, dtype: str) -> "RegisterTile":
        """A copy rounded to `dtype`. FP8 saturates, and keeps NaN."""
        if dtype != self.dtype:
            return self.map(lambda x: x, dtype=dtype)
        return self._like(dtype)._hold(self._pairs())

    def map(self, function: Callable[..., Value], *others: "RegisterTile", dtype: str | None = None) -> "RegisterTile":
        """A tile of `function(x, *ys)` at each element, of this tile's type unless `dtype` is given.

        The function gets a Float64 from a float64 tile and a Float32 from any other floating one. Tiles broadcast.
        """
        result = self._broadcast(others)._like(dtype or self.dtype)
        inputs = [x._values_for(result) for x in (self, *others)]
        held = (list(map(function, *(values[i : i + 2] for values in inputs))) for i in range(0, len(inputs[0]), 2))
        return result._hold([pairs.encode((both * 2)[:2], result.dtype) for both in held])

    def assign(self, value: Any) -> "RegisterTile":
        """Overwrites this tile with a number or a tile, which is how a value leaves a `loop` or a `when`."""
        if not isinstance(value, RegisterTile):
            value = self.like(fill=value)
        if self._broadcast([value]).shape != self.shape:
            raise ValueError(f"{value} does not fit in {self}. Reduce it, or make the target as large.")
        if value.major != self.major:
            value = self._like(value.dtype)._hold(value._read(self._steps, self.major))
        elif value.shape != self.shape:
            value = self._like(self.dtype)._from_values(value._values_for(self))
        self._write(value.to(self.dtype)._pairs())
        return self

    def sum(self, axis: int | None = None) -> "RegisterTile":
        """The sums along `axis`, or of all, in a tile that broadcasts back. They are at least 32 bits wide."""
        return _reductions.reduce(self, "sum", axis)

    def max(self, axis: int | None = None) -> "RegisterTile":
        """The maxima along `axis`, or of all, in a tile that broadcasts back. A NaN wins."""
        return _reductions.reduce(self, "max", axis)

    def min(self, axis: int | None = None) -> "RegisterTile":
        """The minima along `axis`, or of all, in a tile that broadcasts back. A NaN wins."""
        return _reductions.reduce(self, "min", axis)

    def item(self) -> Value:
        """The one element of a 1×1 tile, which every thread has."""
        if self.shape != (1, 1):
            raise ValueError(f"{self} has more than one element. Reduce it first, as with tile.sum().")
        return self.values[0]

    def print(self, label: str = "tile") -> None:
        """Prints the tile row by row when the kernel runs. All its warps call this."""
        print_tile(self, label)

    def to_dsl(self, tiled_mma: Any = None, operand: str = "c") -> Any:
        """A copy as a `cute.Tensor` of registers: `tiled_mma`'s fragment of "a", "b" or "c", or else the `values`."""
        return _dsl.registers_to_dsl(self, tiled_mma, operand)

    @classmethod
    def from_dsl(cls, tensor: Any, tiled_mma: Any, operand: str = "c") -> "RegisterTile":
        """A copy of a `cute.Tensor` of registers that is `tiled_mma`'s fragment of "a", "b" (as N×K) or "c"."""
        return _dsl.registers_from_dsl(cls, tensor, tiled_mma, operand)

    def __extract_mlir_values__(self) -> list[Any]:
        return _dsl.token_of(self)

    def __new_from_mlir_values__(self, values: list[Any]) -> "RegisterTile":
        _dsl.check_same_tile(self, values[0])
        return self

    # What the operations are built on

    @property
    def _pair_count(self) -> int:
        return (len(self.offsets) + 1) // 2

    @property
    def _register_count(self) -> int:
        return self._pair_count if pairs.pair_registers(self.dtype) == 1 else len(self.offsets)

    @property
    def _has_blocks(self) -> bool:
        """Whether each pair is a lane's part of an 8×8 block, as ldmatrix, movmatrix and mma.sync need."""
        return self.fragment == _MMA and 1 not in self.shape

    @property
    def _steps(self) -> list[Step]:
        """The corner of each 8×8 block that a warp holds, counted from its `_origin`."""
        return self.offsets[::2]

    def _origin(self) -> tuple[Value, Value]:
        return self._spread.warp_origin()

    def _broadcast(self, others: Sequence["RegisterTile"]) -> "RegisterTile":
        """A tile without registers, of the shape that this one and the others broadcast to."""
        shape = self.shape
        for other in others:
            if not isinstance(other, RegisterTile):
                raise TypeError(f"A {type(other).__name__} is not a RegisterTile. Copy it into one first.")
            if any(1 not in extents and extents[0] != extents[1] for extents in zip(shape, other.shape, strict=True)):
                raise ValueError(f"{self} and {other} differ in shape. Make each extent equal, or 1 in one of them.")
            shape = max(shape[0], other.shape[0]), max(shape[1], other.shape[1])
            can_turn = self.warps == (1, 1) and other._has_blocks
            if (
                (other.warps, other.fragment) != (self.warps, self.fragment)
                or other.major != self.major
                and not can_turn
            ):
                raise ValueError(
                    f"{self} and {other} keep the same element in different warps or lanes. Give them the same warps, "
                    "fragment and orientation, as tile.like() does, or copy one through a shared tile."
                )
        return self._like("bool", shape)

    def _values_for(self, target: "RegisterTile") -> list[Value]:
        """This tile's element at each of the target's."""
        if self.major != target.major:
            return self._decoded(self._read(target._steps, target.major))
        values, index = self.values, self._spread.index
        return [
            values[index[down * (self.shape[0] > 1), right * (self.shape[1] > 1)]] for down, right in target.offsets
        ]

    def _from_values(self, values: Sequence[Value]) -> "RegisterTile":
        return self._hold(
            [pairs.encode([*values[i : i + 2], values[i]][:2], self.dtype) for i in range(0, len(values), 2)]
        )

    def _decoded(self, held: Sequence[Pair]) -> list[Value]:
        return [value for pair in held for value in pairs.decode(pair, self.dtype)][: len(self.offsets)]

    def _overlaps(self, slots: Sequence[int]) -> bool:
        return not set(slots).isdisjoint(self._slots)

    def _check_finished(self) -> None:
        """Refuses a use of the tile while a product runs, even one that the loop's previous iteration started."""
        self._check_idle()
        check_at_loop_end(self._cells, self._check_idle)

    def _check_idle(self) -> None:
        if any(self._overlaps(slots) for slots in self._cells.writing):
            raise ValueError(f"An mma(..., wait=False) may still be writing {self}. Call wait_for_mma on it first.")

    def _pairs(self) -> list[Pair]:
        """Consecutive values, two by two. A last odd one may be alone."""
        self._check_finished()
        self._reads += 1
        words, count = self._cells.read(self._slots), pairs.pair_registers(self.dtype)
        return [words[i : i + count] for i in range(0, len(words), count)]

    def _read(self, steps: Sequence[Step], major: int) -> list[Pair]:
        """This lane's pair of each 8×8 block, where pairs run along mode `major`."""
        own = self._pairs()
        held = [own[self._spread.index[step] // 2] for step in steps]
        return held if major == self.major else [pairs.transpose(pair, self.dtype) for pair in held]

    def _write(self, held: Sequence[Pair]) -> None:
        self._check_finished()
        if any(self._overlaps(slots) for _, slots in self._cells.reading):
            raise ValueError(f"An mma(..., wait=False) may still be reading {self}. Call wait_for_mma on its c first.")
        self._cells.write(self._slots, [word for pair in held for word in pair][: len(self._slots)])


def _are_pairs(indices: Sequence[int]) -> bool:
    return all(i % 2 == 0 for i in indices[::2]) and [i + 1 for i in indices[::2]] == indices[1::2]
