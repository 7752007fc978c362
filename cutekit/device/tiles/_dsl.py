"""Tiles to and from `cute.Tensor`, so that a kernel written with `TiledMma` and `cute.copy` can use them."""

from typing import TYPE_CHECKING, Any

import cutlass
from cutlass import cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith

from cutekit import layouts
from cutekit.device.ptx import TYPE_BYTES, pairs
from cutekit.device.tiles._fragment import LayoutFragment
from cutekit.device.tiles._layout import Distribution, layout_of
from cutekit.device.tiles._types import DSL_TYPES, name_of

if TYPE_CHECKING:
    from cutekit.device.tiles._registers import RegisterTile

_AXES = {"a": (0, 2), "b": (1, 2), "c": (0, 1)}  # of M, N and K
_BITS = {1: cutlass.Uint8, 2: cutlass.Uint16}


def is_tracing() -> bool:
    """Whether the DSL is recording a function."""
    return ir.Context.current is not None


def token_of(tile: "RegisterTile") -> list[Any]:
    """What the DSL's own `for`, `while` and `if` carry for a tile, whose elements stay in its registers."""
    token = ir.Value(arith.ConstantOp(cutlass.Int32.mlir_type, 0).result)
    tile._cells.tokens[token] = tile
    return [token]


def check_same_tile(tile: "RegisterTile", carried: Any) -> None:
    """Refuses a finished loop or branch if a name did not hold this very tile on every path through it."""
    op = ir.Value(carried).owner
    if isinstance(op, ir.Block) or not len(op.regions):
        return
    from_end = [ir.Value(x) for x in op.results].index(ir.Value(carried)) - len(op.results)
    ends = [list(region.blocks[0].operations)[-1] for region in op.regions]
    for source in [*ends, *[op] * (op.operation.name != "scf.if")]:
        if tile._cells.tokens.get(ir.Value(list(source.operands)[from_end])) is not tile:
            raise ValueError(
                f"A name for {tile} is rebound inside a run-time loop or branch, which cannot carry the new tile out. "
                "Change it in place: `tile.assign(...)`, `tile += ...` or `copy(..., tile)`."
            )


def registers_to_dsl(tile: "RegisterTile", tiled_mma: Any, operand: str) -> Any:
    """See `RegisterTile.to_dsl`."""
    order, shape = range(len(tile.offsets)), len(tile.offsets)
    if tiled_mma is not None:
        spread, shape = _partition(tiled_mma, operand, tile.shape)
        if _threads(spread) != _threads(tile._spread):
            raise ValueError(
                f"This TiledMma holds its {operand} as {spread.layout}, and {tile} as {tile.layout}. "
                "Give both the same warps, or start from RegisterTile.from_dsl and use its like()."
            )
        order = [tile._spread.index[offset] for offset in spread.offsets]  # type: ignore[assignment]
    tensor = cute.make_rmem_tensor(shape, DSL_TYPES[tile.dtype])
    cells = _as_bits(tensor, tile.dtype)
    elements = [x for pair in tile._pairs() for x in pairs.split(pair, tile.dtype)]
    for i, source in enumerate(order):
        cells[i] = cells.element_type(elements[source])
    return tensor


def registers_from_dsl(tile_type: Any, tensor: Any, tiled_mma: Any, operand: str) -> "RegisterTile":
    """See `RegisterTile.from_dsl`. A tile whose threads are arranged as cutekit's own gets an `MmaFragment`."""
    if not isinstance(tensor, cute.Tensor) or tensor.memspace != cute.AddressSpace.rmem or cute.rank(tensor) != 3:
        raise TypeError(f"{tensor} is no fragment in registers. Pass one of modes (MMA, rows, columns).")
    _check(tiled_mma, operand)
    warps_along = (
        cute.size(tiled_mma.thr_layout_vmnk, [1 + axis]) * tiled_mma.shape_mnk[axis] for axis in _AXES[operand]
    )
    rows, columns = (cute.size(tensor, [1 + i]) * extent for i, extent in enumerate(warps_along))
    spread, dtype = _partition(tiled_mma, operand, (rows, columns))[0], name_of(tensor.element_type)
    if len(spread.offsets) != cute.size(tensor):
        raise ValueError(f"{tensor} is not this TiledMma's fragment of {operand}. Pass the operand that it belongs to.")
    grids = [(down, spread.team // down) for down in range(1, spread.team + 1) if spread.team % down == 0]
    for grid in (grid for grid in grids if rows % (16 * grid[0]) == columns % (8 * grid[1]) == 0):
        if _threads((tile := tile_type(dtype, spread.shape, grid))._spread) == _threads(spread):
            break
    else:
        tile = tile_type(dtype, spread.shape, fragment=LayoutFragment(spread.layout, spread.shape))
    cells, kind = _as_bits(tensor, dtype), pairs.register_kind(dtype)
    elements = [kind(cells[spread.index[offset]]) for offset in tile.offsets]
    return tile._hold([pairs.join(elements[i : i + 2], dtype) for i in range(0, len(elements), 2)])


def _as_bits(tensor: Any, dtype: str) -> Any:
    return tensor if pairs.pair_registers(dtype) == 2 else cute.recast_tensor(tensor, _BITS[TYPE_BYTES[dtype]])


def _threads(spread: Distribution) -> Any:
    return layouts.coalesce(layout_of(spread.lanes + spread.warps))


def _check(tiled_mma: Any, operand: str) -> None:
    if not isinstance(tiled_mma, cute.TiledMma) or operand not in _AXES:
        raise TypeError(f'Pass a cute.TiledMma and "a", "b" or "c", not {type(tiled_mma).__name__} and {operand!r}.')


def _partition(tiled_mma: Any, operand: str, shape: tuple[int, int]) -> tuple[Distribution, Any]:
    """How a `TiledMma` spreads a tile over its threads, and the shape of each one's fragment."""
    _check(tiled_mma, operand)
    block = tuple(tiled_mma.get_tile_size(axis) for axis in _AXES[operand])
    by_thread = layouts.from_dsl(getattr(tiled_mma, f"tv_layout_{operand.upper()}_tiled"))[0]
    own = getattr(tiled_mma.get_slice(0), f"partition_{operand.upper()}")(cute.make_identity_tensor(shape))
    threads = layouts.composition(layouts.make_identity_layout(block), by_thread)
    return Distribution.of(layouts.make_layout(threads, layouts.from_dsl(own.layout)), shape), own.shape
