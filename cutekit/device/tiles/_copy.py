"""Copies that threads make between global memory, shared tiles and register tiles."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64, Uint64

from cutekit.device.ptx import Value, check_reduction, load_words, ptx, select, store_words
from cutekit.device.sync import WARP, check_team, sync_warp, thread_index
from cutekit.device.tiles._fragment_io import load_blocks, store_blocks
from cutekit.device.tiles._global import GlobalTensor
from cutekit.device.tiles._registers import RegisterTile
from cutekit.device.tiles._shared import SharedTile
from cutekit.device.tiles._vector_io import load_runs, store_runs

Tile = GlobalTensor | SharedTile | RegisterTile

_LOADS_IN_FLIGHT = 32


def copy(source: Tile, target: Tile, at: Any = (0, 0), warps: int | None = None, *, reduce: str | None = None) -> None:
    """Copies a tile. `at` says which part of the larger side it is, counting in tiles of the smaller side's shape.

    Past the edge of a global matrix, loads give zeros and stores are dropped. A register tile on either side
    converts the type, and its own warps do the work. Between global and shared memory a team of `warps` warps does
    it, and a load is complete only after `wait_for_copies`. Other warps see shared writes after `block.sync()`.

    A register tile also goes to and from a vector, and `at` may then be one index. With `reduce`, which is "add",
    "max" or "min", each of its elements is combined atomically with the one in memory.
    """
    if isinstance(source, GlobalTensor) and len(source.shape) < 2 and isinstance(target, RegisterTile):
        source, at = _with_vector(source, target, at, False)
    if isinstance(target, GlobalTensor) and len(target.shape) < 2 and isinstance(source, RegisterTile):
        target, at = _with_vector(target, source, at, True)
    for side in (source, target):
        check_operand(side, Tile, "copy")
    if not (isinstance(at, tuple | list) and len(at) == 2 and all(isinstance(i, int | Int32 | Int64) for i in at)):
        raise TypeError(f"at is {at!r}. Pass the tile's row and column index, as two integers.")
    extents = (target if isinstance(source, GlobalTensor) else source).shape
    at = tuple(map(_narrow_index, at, extents))
    if reduce is not None:
        if not isinstance(source, RegisterTile) or isinstance(target, RegisterTile):
            raise TypeError("reduce takes a register tile to global or shared memory. Between tiles, use += instead.")
        check_reduction(reduce, target.dtype)
    if isinstance(source, RegisterTile) or isinstance(target, RegisterTile):
        if warps is not None:
            raise ValueError("A register tile is copied by the warps that hold it. Leave warps unset.")
        _copy_registers(source, target, at, reduce)
    elif isinstance(source, GlobalTensor) and isinstance(target, SharedTile):
        _load(*_pieces(source, target, at, warps))
    elif isinstance(source, SharedTile) and isinstance(target, GlobalTensor):
        _store(*_pieces(target, source, at, warps))
    else:
        raise TypeError(f"copy cannot go from one {type(source).__name__} to another. Go through a RegisterTile.")


def wait_for_copies(pending: int = 0) -> None:
    """Waits for this warp's part of all but its last `pending` copies from global to shared memory."""
    ptx(f"cp.async.wait_group {pending};")
    sync_warp()


def check_operand(x: Any, kinds: Any, operation: str) -> None:
    """Refuses what is not a matrix of one of those kinds, with a place in memory."""
    if hasattr(x, "prefetch_descriptor"):
        raise TypeError(
            f"{operation} cannot take a tensor with a plan. Move its tiles with load, store or block.store."
        )
    if not isinstance(x, kinds):
        names = " or ".join(kind.__name__ for kind in kinds.__args__)
        raise TypeError(f"{operation} cannot take a {type(x).__name__}. Pass a {names}.")
    if len(x.shape) != 2:
        raise ValueError(f"{operation} takes matrices, and this tensor has {len(x.shape)} modes. Index it: x[i].")
    if isinstance(x, SharedTile) and x.address is None:
        raise ValueError(f"This {x.shape} shared tile has no memory yet. Get it from block.allocate(tile).")


def _narrow_index(index: Value, extent: Value) -> Value:
    """An index from an int64 tensor as an Int32. One that is too large becomes -1, which is out of range too."""
    if not isinstance(index, Int64):
        return index
    return select(Uint64(index) < Uint64(2**31 - 1) // Uint64(extent), Int32(index), -1)


def _with_vector(vector: GlobalTensor, tile: Any, at: Any, is_target: bool) -> tuple[GlobalTensor, Any]:
    """A vector is a column if the tile is one, and otherwise a row, which a load repeats in each of the tile's."""
    axis = int(tile.shape[1] > 1 or tile.shape[0] == 1)
    if is_target and (tile.shape[1 - axis] > 1 or not vector.shape and tile.shape != (1, 1)):
        raise ValueError(f"{tile} does not fit in a tensor of {len(vector.shape)} modes. Reduce it, or pass a matrix.")
    return vector._as_matrix(axis), at if isinstance(at, tuple | list) else (0, at) if axis else (at, 0)


def _copy_registers(source: Any, target: Any, at: Sequence[Value], reduce: str | None) -> None:
    if isinstance(source, RegisterTile) and isinstance(target, RegisterTile):
        if any(not isinstance(index, int) or index for index in at):
            raise ValueError("A copy between register tiles takes the whole of both. Leave at unset, and slice them.")
        target.assign(source)
        return
    memory, tile = (target, source) if isinstance(source, RegisterTile) else (source, target)
    if memory.dtype == "bool":  # It is a byte in memory, and a predicate in registers.
        memory, source = dataclasses.replace(memory, dtype="uint8"), source.to("bool") if source is tile else source
    memory, origin = _part(memory, tile, at)
    if isinstance(target, RegisterTile):
        if tile._has_blocks:
            held = load_blocks(memory, origin, tile._steps, tile.major)
        else:
            held = load_runs(memory, origin, tile._spread)
        target.assign(tile._like(memory.dtype)._hold(held))
        return
    held = source.to(memory.dtype)._pairs()
    if isinstance(target, SharedTile):
        sync_warp()
    if tile._has_blocks and not reduce:
        store_blocks(memory, origin, tile._steps, tile.major, held)
    else:
        store_runs(memory, origin, tile._spread, held, reduce)
    if isinstance(target, SharedTile):
        sync_warp()


def _part(memory: SharedTile | GlobalTensor, tile: RegisterTile, at: Sequence[Value]) -> tuple[Any, Sequence[Value]]:
    """The memory, and where this warp's blocks start in it."""
    corner = [index * extent for index, extent in zip(at, tile.shape, strict=True)]
    if isinstance(memory, GlobalTensor):
        return memory._from(corner), tile._origin()
    for start, extent, limit in zip(corner, tile.shape, memory.shape, strict=True):
        if not 0 <= (start if isinstance(start, int) else 0) <= limit - extent:
            raise ValueError(
                f"{tile} at {tuple(at)} reaches outside a shared tile of {memory.shape}. Use a larger one."
            )
    return memory, [start + offset for start, offset in zip(corner, tile._origin(), strict=True)]


_Piece = tuple[Value, Value, Value, Value]  # its shared address, whether it is in the tile, and the same for the matrix


def _pieces(matrix: GlobalTensor, tile: SharedTile, at: Sequence[Value], warps: Any) -> tuple[int, list[_Piece]]:
    """The bytes in a piece, and this thread's pieces. Neighbouring threads take neighbours in global memory."""
    if not isinstance(warps, int) or warps < 1:
        raise ValueError(
            f"warps is {warps!r}. Say how many warps share this copy between global and shared memory: "
            "block.warps if all of them call it, or 1 if each has its own tile."
        )
    check_team(warps)
    if matrix.dtype != tile.dtype:
        raise TypeError(f"The tensor is {matrix.dtype} and the tile {tile.dtype}. Convert through a RegisterTile.")
    matrix = matrix._from([index * extent for index, extent in zip(at, tile.shape, strict=True)])
    if (tile.major if matrix.major is None else matrix.major) == 0:
        matrix, tile = matrix.T, tile.T
    size = matrix.alignment if matrix.major == tile.major else tile.element_bytes
    return size, list(_walk(matrix, tile, size // tile.element_bytes, warps * WARP))


def _walk(matrix: GlobalTensor, tile: SharedTile, width: int, threads: int) -> Iterator[_Piece]:
    across = min(1 << (tile.shape[1] // width - 1).bit_length(), threads & -threads)
    thread, covered = thread_index() % threads, (threads // across, across * width)
    first = thread // across, thread % across * width
    for down in range(0, tile.shape[0], covered[0]):
        for right in range(0, tile.shape[1], covered[1]):
            in_tile: Value = True
            for mode, left in enumerate((tile.shape[0] - down, tile.shape[1] - right)):
                in_tile = (first[mode] < left) & in_tile if covered[mode] > left else in_tile
            address, inside = matrix._locate(first, (down, right))
            yield tile.address_near(first, (down, right)), in_tile, address, inside & in_tile


def _load(size: int, pieces: list[_Piece]) -> None:
    sync_warp()
    if size >= 4:
        text = f"@$1 cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B [$0], [$2], {size}, $3;"
        for shared, in_tile, address, inside in pieces:
            ptx(text, shared, Boolean(in_tile), address, ~Boolean(inside))
    else:
        for start in range(0, len(pieces), _LOADS_IN_FLIGHT):
            batch = pieces[start : start + _LOADS_IN_FLIGHT]
            values = [load_words("global", address, 1, Int32, inside, 8 * size) for _, _, address, inside in batch]
            for (shared, in_tile, _, _), value in zip(batch, values, strict=True):
                store_words("shared", shared, value, in_tile, 8 * size)
    ptx("cp.async.commit_group;")


def _store(size: int, pieces: list[_Piece]) -> None:
    count, bits = max(1, size // 4), min(32, 8 * size)
    for shared, in_tile, address, inside in pieces:
        store_words("global", address, load_words("shared", shared, count, Int32, in_tile, bits), inside, bits)
