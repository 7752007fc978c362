"""Transposes a tile of bytes within shared memory, since FP8 tensor cores read only operands whose K is contiguous."""

import itertools

from cutlass import Int32

from cutekit.device.ptx import Value, operands, ptx, select
from cutekit.device.sync import lane_index
from cutekit.device.tiles._shared import SharedTile

_ROWS, _COLUMNS = 16, 32  # what one ldmatrix of four 8×16-byte matrices holds
_AHEAD = 3  # Loads in flight. More would spill in a warp that has given up all but 40 registers.


def transpose_fp8(
    source: SharedTile, target: SharedTile, warp: Value = 0, warps: int = 1, *, accumulator_order: bool = False
) -> None:
    """Copies `source` to `target`, which has the same shape and the other major. No access has a bank conflict.

    `warps` warps (1, 2, 4 or 8) share the work, and this one is number `warp` among them. Before the tensor cores
    read `target`, each writer needs `fence_proxy_async` and then a barrier, as `Producer.write` gives.

    With `accumulator_order`, each 16 elements along `target`'s contiguous mode come as 0, 1, 8, 9, 2, 3, 10, 11, ...
    That is the order in which lanes hold accumulators, so those can be the other operand without a shuffle.
    """
    rows, columns = source.shape[1 - source.major], source.shape[source.major]
    if source.element_bytes != 1 or (target.dtype, target.shape) != (source.dtype, source.shape):
        raise ValueError(
            f"Cannot transpose {source.shape} of {source.dtype} into {target.shape} of {target.dtype}. "
            "Pass two tiles of one shape and one FP8 type."
        )
    if source.major == target.major:
        raise ValueError(f"Both tiles have mode {source.major} contiguous. Give the target major={1 - source.major}.")
    if warps not in (1, 2, 4, 8) or rows % (_ROWS * warps):
        raise ValueError(f"{warps} warps cannot share {rows} rows. Use 1, 2, 4 or 8, with 16 rows or more for each.")

    # ldmatrix.trans moves pairs of bytes, so a lane gets two rows of two columns from each matrix. A byte permute
    # then makes four rows of one column. Half the lanes take their odd column first, which spreads the banks.
    lane = lane_index()
    line, half, chunk = lane & 7, lane >> 3 & 1, (lane >> 4) * 16
    if accumulator_order:
        row, selector = lane & 15, Int32(0x6420)
    else:
        row, selector = (line >> 1) * 4 + (half ^ line >> 2) * 2 + (line & 1), select(lane & 2 == 0, 0x6420, 0x2064)
    selector = selector ^ (lane >> 4) * 0x1111
    load = _line_address(source, warp * _ROWS + row, chunk)
    store = _line_address(target, chunk + 2 * line + (half ^ line >> 2), warp * _ROWS)

    blocks = [(r, c) for r in range(0, rows, _ROWS * warps) for c in range(0, columns, _COLUMNS)]
    text = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {operands(0, 4)}, [$4];"
    loads = (ptx(text, _moved(source, load, r, c), returns=[Int32] * 4) for r, c in blocks)
    loaded = list(itertools.islice(loads, _AHEAD))
    for r, c in blocks:
        words = loaded.pop(0)
        permuted = [
            ptx("prmt.b32 $0, $1, $2, $3;", *pair, selector ^ odd, returns=[Int32])[0]
            for pair in (words[:2], words[2:])
            for odd in (0, 0x1111)
        ]
        ptx(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operands(1, 4)};", _moved(target, store, c, r), *permuted)
        loaded += itertools.islice(loads, 1)


def _line_address(tile: SharedTile, across: Value, along: Value) -> Value:
    return tile.address_of(*((across, along) if tile.major == 1 else (along, across)))


def _moved(tile: SharedTile, address: Value, across: int, along: int) -> Value:
    """A lane's address in another block. Groups of 8 lines keep the swizzle, so most of the move is a constant."""
    slab, within = divmod(along, tile.span)
    return (address ^ within) + (across * tile.span + slab * tile.slab_bytes)
