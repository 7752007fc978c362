"""Blackwell's block-scaled MMA, which multiplies by 8-bit scales from tensor memory. A whole warp makes each call.

An operand is a K-major tile of FP8, or of "uint8" for pairs of FP4. Scales come in atoms of 128 rows by 4 blocks of K.
"""

from cutlass import Boolean, Int32, Int64

from cutekit.device.mma._tcgen05 import Accumulator, check_mma_shape
from cutekit.device.mma._wgmma import descriptor
from cutekit.device.ptx import Value, ptx
from cutekit.device.sync import Cluster, elect_one
from cutekit.device.tiles import SharedTile

SCALE_ATOM_COLUMNS = 4  # of tensor memory, each with the four scales of 32 rows
_K_BYTES = 32
_ELEMENT_CODES = {"float8_e4m3fn": 0, "float8_e5m2": 1, "uint8": 1}
# By whether the operands are FP4, and the scales' type: the instruction, and the scales in a row that it reads.
_KINDS = {
    (False, "float8_e8m0fnu"): ("mxf8f6f4.block_scale.block32", 1),
    (True, "float8_e8m0fnu"): ("mxf4nvf4.block_scale.block32", 2),
    (True, "float8_e4m3fn"): ("mxf4nvf4.block_scale.block16", 4),
}
_UNSWIZZLED = 128 >> 4 | 1 << 14  # a descriptor's high word: groups of 8 rows lie 128 bytes apart


def copy_scale_atom(address: Value, source: Value, cluster: Cluster) -> None:
    """Starts copying an atom's 512 bytes from shared memory to `SCALE_ATOM_COLUMNS` of each quarter of tensor memory.

    It runs in order with this warp's MMAs. In a pair the leader calls this, and each CTA copies its own atom.
    """
    (matrix,) = ptx(f"mov.b64 $0, {{$1, {_UNSWIZZLED}}};", Int32((source & 0x3FFFF) >> 4), returns=[Int64])
    with elect_one():
        ptx(f"tcgen05.cp.cta_group::{cluster.group}.32x128b.warpx4 [$0], $1;", Int32(address), matrix)


def tcgen05_scaled_mma(
    sums: Accumulator,
    a: SharedTile,
    b: SharedTile,
    scale_type: str,
    scales: tuple[Value, Value],
    cluster: Cluster,
    accumulate: Value = True,
) -> None:
    """As `tcgen05_mma`, for MXFP8, MXFP4 or NVFP4. `scales` are the addresses of A's and B's in tensor memory.

    A's atoms follow each other along K. B's run along N first, and both CTAs of a pair hold those of the whole of N.
    """
    if (kind := _KINDS.get((a.dtype == "uint8", scale_type))) is None:
        raise ValueError(f"tcgen05 cannot scale {a.dtype} by {scale_type}. Use float8_e8m0fnu, or for FP4 also e4m3.")
    text = f"tcgen05.mma.cta_group::{cluster.group}.kind::{kind[0]} [$0], $1, $2, $3, [$4], [$5], $6;"
    strides = SCALE_ATOM_COLUMNS, SCALE_ATOM_COLUMNS * -(-sums.shape[1] // 128)
    with elect_one():
        for k in range(0, a.shape[1], _K_BYTES):
            atom, byte = divmod(k // _K_BYTES * kind[1], 4)
            fields = _instruction_descriptor(sums.shape, a, b, cluster.group, scale_type) | byte << 29 | byte << 4
            tiles = descriptor(a, 0, k, version=1), descriptor(b, 0, k, version=1)
            places = (Int32(first + atom * stride) for first, stride in zip(scales, strides, strict=True))
            ptx(text, Int32(sums.address), *tiles, Int32(fields), *places, Boolean(True if k else accumulate))


def _instruction_descriptor(shape: tuple[int, int], a: SharedTile, b: SharedTile, group: int, scale_type: str) -> int:
    rows, columns = shape
    if not {a.dtype, b.dtype} <= _ELEMENT_CODES.keys() or (a.dtype == "uint8") != (b.dtype == "uint8"):
        raise ValueError(f"tcgen05 cannot scale {a.dtype} times {b.dtype}. Use two FP8 tiles, or two of uint8 for FP4.")
    check_mma_shape(shape, group)
    if rows != 128 or a.shape[0] != rows or b.shape != (columns // group, a.shape[1]) or not a.major == b.major == 1:
        raise ValueError(
            f"Tiles of {a.shape} and {b.shape} do not make {rows}×{columns} block-scaled sums. "
            f"Use 128 rows, and K-major tiles of (128, K) and ({columns // group}, K)."
        )
    types = _ELEMENT_CODES[a.dtype] << 7 | _ELEMENT_CODES[b.dtype] << 10 | (scale_type == "float8_e8m0fnu") << 23
    return types | columns // 8 << 17 | group << 27
