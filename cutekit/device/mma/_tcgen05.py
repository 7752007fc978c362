"""Blackwell's MMA, which one warp starts and which sums into tensor memory. A whole warp makes each call."""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Boolean, Float32, Int16, Int32

from cutekit.device.mma._wgmma import descriptor
from cutekit.device.ptx import Value, operands, ptx
from cutekit.device.sync import WARP, Cluster, elect_one
from cutekit.device.tiles import Fragment, MmaFragment, RowFragment, SharedTile

_LANES = 128
_K_BYTES = 32
_FORMATS = {
    "float16": ("f16", 0),
    "bfloat16": ("f16", 1),
    "float8_e4m3fn": ("f8f6f4", 0),
    "float8_e5m2": ("f8f6f4", 1),
}
_LOAD_SHAPES: dict[Fragment, tuple[str, int]] = {RowFragment(): ("32x32b", 1), MmaFragment(): ("16x256b", 8)}


@dataclass(frozen=True, eq=False)
class Accumulator:
    """A CTA's 64 or 128 rows of float32 sums, at an address in tensor memory.

    Warp `w` can read only quarter `w % 4` of the rows.
    """

    shape: tuple[int, int]
    address: Value

    def read(self, fragment: Fragment, row: Value, column: Value, width: int) -> list[Value]:
        """This lane's part of the strip at `row`, from `column` on. `width` is a power of two from 8 to 128."""
        if width not in (8, 16, 32, 64, 128) or fragment.rows * 4 > self.shape[0]:
            raise ValueError(
                f"A warp cannot read {fragment.rows}×{width} of {self.shape} sums. Use a power of two from 8 to 128 "
                "columns, and an MmaFragment if there are 64 rows."
            )
        (name, columns), count = _LOAD_SHAPES[fragment], width * fragment.rows // WARP
        lane = row * (_LANES // self.shape[0])  # 64 rows take the first half of each warp's lanes.
        return ptx(
            f"tcgen05.ld.sync.aligned.{name}.x{width // columns}.b32 {operands(0, count)}, [${count}];\n\t"
            "tcgen05.wait::ld.sync.aligned;",
            Int32(self.address + (lane << 16) + column),
            returns=[Float32] * count,
        )

    def write(self, fragment: Fragment, row: Value, column: Value, values: Sequence[Value]) -> None:
        """Starts the reverse of `read`. It has finished after `wait_for_tmem_writes`."""
        (name, columns), width = _LOAD_SHAPES[fragment], len(values) * WARP // fragment.rows
        address = Int32(self.address + (row * (_LANES // self.shape[0]) << 16) + column)
        text = f"tcgen05.st.sync.aligned.{name}.x{width // columns}.b32 [$0], {operands(1, len(values))};"
        ptx(text, address, *values)


def tcgen05_mma(
    sums: Accumulator,
    a: SharedTile | Accumulator,
    b: SharedTile,
    cluster: Cluster,
    accumulate: Value = True,
    row: int | None = None,
) -> None:
    """Starts `sums += a @ b.T`, or `=` without `accumulate`. A `Pipeline` tells other warps when it has finished.

    `a` is (M, K) and `b` is (N, K). In a pair the leader calls this for both CTAs, which have their tiles at the same
    addresses: each has its own `a` and `sums`, and half the rows of `b`. With `row`, `a` may be taller, and is read
    from that row on. `a` may instead be columns of tensor memory, to which warps have written words of `b`'s type.
    """
    if isinstance(a, Accumulator):
        used = SharedTile(b.dtype, (a.shape[0], a.shape[1] * 4 // b.element_bytes))
    else:
        used = a if row is None else SharedTile(a.dtype, (sums.shape[0], a.shape[1]), a.major)
    fields = instruction_descriptor(sums.shape, used, b, cluster.group)
    text = f"tcgen05.mma.cta_group::{cluster.group}.kind::{_FORMATS[b.dtype][0]} [$0], {{}}, $2, $3, $4;"
    with elect_one():
        for k in range(0, b.shape[1], _K_BYTES // b.element_bytes):
            if isinstance(a, Accumulator):
                form, left = "[$1]", Int32(a.address + k * b.element_bytes // 4)
            else:
                form, left = "$1", descriptor(a, row or 0, k, version=1)
            tiles = left, descriptor(b, 0, k, version=1)
            ptx(text.format(form), Int32(sums.address), *tiles, Int32(fields), Boolean(True if k else accumulate))


def instruction_descriptor(shape: tuple[int, int], a: SharedTile, b: SharedTile, group: int) -> int:
    """The word that gives an MMA its types, majors and shape. `shape` is each CTA's part of the sums."""
    (rows, columns), k = shape, a.shape[1]
    if not (a.element_bytes == b.element_bytes == 1 or a.dtype == b.dtype and a.element_bytes == 2):
        raise ValueError(
            f"tcgen05 cannot multiply {a.dtype} by {b.dtype}. Use two FP8 tiles, or two of one 16-bit type."
        )
    check_mma_shape(shape, group)
    if a.shape[0] != rows or b.shape != (columns // group, k) or k * a.element_bytes % _K_BYTES:
        raise ValueError(
            f"Tiles of {a.shape} and {b.shape} do not make {rows}×{columns} sums. "
            f"Use ({rows}, K) and ({columns // group}, K), with K in steps of {_K_BYTES} bytes."
        )
    types = 1 << 4 | _FORMATS[a.dtype][1] << 7 | _FORMATS[b.dtype][1] << 10  # The 1 asks for float32 sums.
    transposes = (1 - a.major) << 15 | (1 - b.major) << 16
    return types | transposes | columns // 8 << 17 | rows * group // 16 << 24


def check_mma_shape(shape: tuple[int, int], group: int) -> None:
    """Refuses sums that one CTA of a `group` cannot have."""
    rows, columns = shape
    if rows not in ((64, 128) if group == 1 else (128,)) or columns not in range(16 * group, 257, 16 * group):
        raise ValueError(
            f"{'A CTA' if group == 1 else 'Each CTA of a pair'} cannot compute a {rows}×{columns} tile. Use "
            f"{'64 or 128' if group == 1 else 128} rows, and up to 256 columns in steps of {16 * group}."
        )


def commit(barrier: Value, cluster: Cluster, mask: Value | None = None) -> None:
    """Arrives on a barrier once this warp's MMAs have finished: in this CTA or those in `mask`, and in their peers."""
    text = f"tcgen05.commit.cta_group::{cluster.group}.mbarrier::arrive::one.shared::cluster"
    if cluster.paired:  # Leaders have the even bits.
        mask = (Int32(1) << cluster.rank() if mask is None else mask) * 0b11
    with elect_one():
        if mask is None:
            ptx(f"{text}.b64 [$0];", barrier)
        else:
            ptx(f"{text}.multicast::cluster.b64 [$0], $1;", barrier, Int16(mask))


def wait_for_tmem_writes() -> None:
    """Waits for this warp's writes to tensor memory. Call it before they are signalled, read or overwritten."""
    ptx("tcgen05.wait::st.sync.aligned;")


def fence_before_sync() -> None:
    """Keeps this thread's earlier use of tensor memory ahead of its next signal."""
    ptx("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    """Keeps this thread's later MMAs and reads of tensor memory behind its last wait."""
    ptx("tcgen05.fence::after_thread_sync;")
