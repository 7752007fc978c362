"""Hopper's warpgroup MMA. All four warps of a warpgroup make each call."""

from cutlass import Float32, Int32, Int64, cute

from cutekit.device.ptx import PTX_TYPES, Registers, Value, operands, ptx
from cutekit.device.tiles import SharedTile

WGMMA_ROWS = 64
_K_BYTES = 32
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


def wgmma(sums: Registers, a: SharedTile | Registers, b: SharedTile, row: Value = 0, accumulate: Value = True) -> None:
    """Starts `sums += a[row : row + 64] @ b.T`, or `=` without `accumulate`, as a group for `wait_for_wgmma`.

    `a` is (M, K) and `b` is (N, K). `sums` has N / 2 float32 registers, an `MmaFragment` in each warp.
    `a` may instead be each warp's 16 rows in registers, packed in `b`'s type: four words for every 32 bytes of K.
    They must not change until the group has finished.
    """
    n, count, k_step = b.shape[0], len(sums), _K_BYTES // b.element_bytes
    a_tile = a if isinstance(a, SharedTile) else SharedTile(b.dtype, (WGMMA_ROWS, len(a) * k_step // 4))
    _check(sums, a_tile, b)
    name = f"wgmma.mma_async.sync.aligned.m64n{n}k{k_step}.f32.{PTX_TYPES[a_tile.dtype]}.{PTX_TYPES[b.dtype]}"
    transposes = "".join(f", {1 - x.major}" for x in (a, b) if isinstance(x, SharedTile) and x.element_bytes == 2)
    is_constant = isinstance(accumulate, bool)
    lines, inputs = ["wgmma.fence.sync.aligned;"], [] if is_constant else [accumulate]
    for step, k in enumerate(range(0, b.shape[1], k_step)):
        at, adds = count + len(inputs), 1 if k else int(accumulate) if is_constant else f"${count}"
        if isinstance(a, SharedTile):
            left, a_inputs = f"${at}", [descriptor(a, row, k)]
        else:
            left, a_inputs = operands(at, 4), [a[4 * step + i] for i in range(4)]
        lines.append(f"{name} {operands(0, count)}, {left}, ${at + len(a_inputs)}, {adds}, 1, 1{transposes};")
        inputs += [*a_inputs, descriptor(b, 0, k)]
    text = "\n\t".join([*lines, "wgmma.commit_group.sync.aligned;"])
    if accumulate is False:
        sums.assign(ptx(text, *inputs, returns=[Float32] * count))
    else:
        sums.assign(ptx(text, *inputs, updates=list(sums)))


def wait_for_wgmma(*finished: Registers, pending: int = 0) -> None:
    """Waits for all but the last `pending` groups. Name the sums to be read next, so that no read moves ahead."""
    ptx(f"wgmma.wait_group.sync.aligned {pending};")
    for sums in finished:
        sums.assign(ptx("", updates=list(sums)))


def hold_schedule() -> None:
    """Ends a basic block with a loop that never runs, so that ptxas cannot move a later wait ahead of earlier math."""
    text = "{ .reg .pred p; NEVER: setp.eq.u32 p, $0, 0; @p nanosleep.u32 1; @p bra.uni NEVER; }"
    ptx(text, cute.arch.grid_dim()[0])


def descriptor(tile: SharedTile, row: Value, k: int, version: int = 0) -> Value:
    """What the tensor cores read an operand through, from an element on. Blackwell's differs only in `version`, 1."""
    leading, stride = 16 if tile.major == 1 else tile.slab_bytes, 8 * tile.span  # between slabs; groups of 8 rows
    first = tile.address - tile.slot * tile.bytes  # All that differs from stage to stage is then one multiply-add.
    start = ((first + tile.unswizzled_offset(row, 0) & 0x3FFFF) >> 4) + tile.slot * (tile.bytes >> 4)
    low = start + ((leading >> 4 << 16) + (tile.unswizzled_offset(0, k) >> 4))
    high = stride >> 4 | version << 14 | _SWIZZLE_CODES[tile.span] << 30
    return ptx(f"mov.b64 $0, {{$1, {high}}};", Int32(low), returns=[Int64])[0]


def _check(sums: Registers, a: SharedTile, b: SharedTile) -> None:
    n, k = b.shape
    if not (a.element_bytes == b.element_bytes == 1 or a.dtype == b.dtype and a.element_bytes == 2):
        raise ValueError(f"wgmma cannot multiply {a.dtype} by {b.dtype}. Use two FP8 tiles, or two of one 16-bit type.")
    if a.element_bytes == 1 and (a.major, b.major) != (1, 1):
        raise ValueError("FP8 wgmma reads only tiles whose K is contiguous. Transpose the operand first.")
    if a.shape[1] != k or k * a.element_bytes % _K_BYTES or a.shape[0] % WGMMA_ROWS or n > 256:
        raise ValueError(
            f"wgmma cannot multiply {a.shape} by the transpose of {b.shape}. "
            f"Use M in steps of {WGMMA_ROWS}, N up to 256, and the same K in steps of {_K_BYTES} bytes."
        )
    if len(sums) != n // 2:
        raise ValueError(f"A product {n} wide fills {n // 2} registers, not {len(sums)}. Use Registers({n // 2}).")
