"""The layouts that NVIDIA's matrix and copy instructions impose, with the values that CuTe DSL gives them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from cutekit._algebra._atoms import CopyAtom, MmaAtom
from cutekit._algebra._tile import tile_to_shape
from cutekit.core import Layout, LayoutError, Swizzle, SwizzledLayout
from cutekit.core._errors import brief
from cutekit.core._tuples import as_int

from ._elements import bits_of

__all__ = [
    "CopyAtom",
    "MmaAtom",
    "SCALE_ATOM",
    "blocked_scales",
    "catalogue",
    "ldmatrix",
    "mma_sync",
    "smem_atom",
    "stmatrix",
    "tcgen05",
    "tmem_accumulator",
    "tmem_load",
    "tmem_scales",
    "tmem_store",
    "wgmma",
]

_LANE = 1 << 16  # A tensor-memory address is lane * 65536 + column.

# From (row, block of K) to a byte, for 128 × 4 scales of MX or NVFP4. Each 16 bytes go to one lane of tensor memory.
SCALE_ATOM = Layout(((32, 4), 4), ((16, 4), 1))


def _one_of(what: str, value: Any, allowed: Collection[Any]) -> None:
    if not any(type(value) is type(item) and value == item for item in allowed):
        if isinstance(allowed, range):
            choices = f"a multiple of {allowed.step} from {allowed.start} to {allowed[-1]}"
        else:
            choices = "one of " + ", ".join(map(repr, allowed))
        raise LayoutError(f"{what} must be {choices}, not {brief(value)}")


def _operand_bits(dtype: Any, widths: tuple[int, ...] = (8, 16, 32)) -> int:
    bits = bits_of(dtype)
    _one_of("the operand's width in bits", bits, widths)
    return bits


def _mode(*modes: tuple[int, int]) -> tuple[Any, Any]:
    """The shape and stride of some (extent, stride) modes, without those of extent 1."""
    kept = [mode for mode in modes if mode[0] > 1] or [(1, 0)]
    return kept[0] if len(kept) == 1 else tuple(zip(*kept, strict=True))  # type: ignore[return-value]


def _tv(threads: tuple[Any, Any], values: tuple[Any, Any]) -> Layout:
    return Layout(*zip(threads, values, strict=True))


def _fragment(rows: int, columns: int, run: int) -> Layout:
    """Registers over a tile: four lanes share a row in runs of `run`, and a warp has up to 16 rows, 8 at a time."""
    threads = _mode((4, run * rows), (8, 1), (rows // 16, 16))
    return _tv(threads, _mode((run, rows), (min(rows // 8, 2), 8), (columns // (4 * run), 4 * run * rows)))


def mma_sync(dtype: Any = "float16", k: int | None = None) -> MmaAtom:
    """A warp's `mma.sync.m16n8k*`, for operands of 8, 16 or 32 (TF32) bits. `k` spans 32 bytes, or if given, 16."""
    bits = _operand_bits(dtype)
    k = 256 // bits if k is None else k
    _one_of(f"k for {bits}-bit operands", k, (128 // bits, 256 // bits))
    run = 32 // bits
    return MmaAtom(
        f"mma.sync.m16n8k{k}.b{bits}", (16, 8, k), _fragment(16, k, run), _fragment(8, k, run), _fragment(16, 8, 2)
    )


def wgmma(n: int, dtype: Any = "float16", *, a_in_registers: bool = False) -> MmaAtom:
    """Hopper's `wgmma.m64n*k*`. An operand in shared memory belongs to all 128 threads at once."""
    bits = _operand_bits(dtype)
    _one_of("n", n, range(8, 257, 8))
    k = 256 // bits
    a, b = (Layout((128, (rows, k)), (0, (1, rows))) for rows in (64, n))
    name = f"wgmma.m64n{n}k{k}.b{bits}{'.rs' if a_in_registers else ''}"
    return MmaAtom(name, (64, n, k), _fragment(64, k, 32 // bits) if a_in_registers else a, b, _fragment(64, n, 2))


def _check_tcgen05(m: int, n: int, cta_group: int) -> None:
    _one_of("cta_group", cta_group, (1, 2))
    _one_of(f"m with cta_group={cta_group}", m, (64 * cta_group, 128 * cta_group))
    _one_of(f"n with cta_group={cta_group}", n, range(8 * cta_group, 257, 8 * cta_group))


def tcgen05(m: int, n: int, dtype: Any = "float16", *, cta_group: int = 1) -> MmaAtom:
    """Blackwell's `tcgen05.mma`. Its "threads" are the one or two CTAs, which each hold a share of the rows.

    With "e2m1" it is the block-scaled MMA of MXFP4 and NVFP4. That of MXFP8 has the layouts of FP8.
    """
    bits = _operand_bits(dtype, (4, 8, 16, 32))
    _check_tcgen05(m, n, cta_group)
    if bits == 4 and cta_group == 1:
        _one_of("m for FP4 in one CTA", m, (128,))
    k = 256 // bits
    a, b, c = (
        Layout((cta_group, (rows // cta_group, columns)), (rows // cta_group, (1, rows)))
        for rows, columns in ((m, k), (n, k), (m, n))
    )
    return MmaAtom(f"tcgen05.mma.m{m}n{n}k{k}.b{bits}.cta{cta_group}", (m, n, k), a, b, c)


def tmem_accumulator(m: int, n: int, *, cta_group: int = 1) -> Layout:
    """Where one CTA's share of a 32-bit `tcgen05.mma` accumulator lies: (row, column) to lane * 65536 + column."""
    _check_tcgen05(m, n, cta_group)
    if m // cta_group == 128:
        return Layout((128, n), (_LANE, 1))
    if cta_group == 1:  # Each warp's 32 lanes hold 16 rows.
        return Layout(((16, 4), n), ((_LANE, 32 * _LANE), 1))
    return Layout((64, (n // 2, 2)), (_LANE, (1, 64 * _LANE)))  # The upper 64 lanes hold the right half.


def _count_scale_atoms(rows: int, blocks: int) -> tuple[int, int]:
    return -(-as_int(rows, "rows", 1) // 128), -(-as_int(blocks, "blocks", 1) // 4)


def blocked_scales(rows: int, blocks: int) -> Layout:
    """The blocked layout of MX and NVFP4 scales: (row, block of K) to a byte. It is padded to whole `SCALE_ATOM`s."""
    down, across = _count_scale_atoms(rows, blocks)
    return tile_to_shape(SCALE_ATOM, (128 * down, 4 * across), (1, 0))


def tmem_scales(rows: int, blocks: int) -> Layout:
    """Where `tcgen05.mma` reads scales: (row, block of K, copy) to 4 * (lane * 65536 + column) + byte.

    `rows` are one CTA's of A, or all of B's, and are padded as in `blocked_scales`. Each 32 lanes have their own copy.
    """
    down, across = _count_scale_atoms(rows, blocks)
    if down > 2 or 4 * down * across > 512:
        raise LayoutError(
            f"tensor memory cannot hold {rows} x {blocks} scales; give up to 256 rows and 512 columns' worth"
        )
    modes = ((32, 4 * down), (4 * _LANE, 4)), _mode((4, 1), (across, 16 * down)), (4, 4 * 32 * _LANE)
    return Layout(*zip(*modes, strict=True))


def _matrix_copy(name: str, count: int, dtype: Any, transpose: bool) -> CopyAtom:
    """A load from shared memory, whose tile has one 16-byte row for each address."""
    bits = _operand_bits(dtype)
    _one_of("count", count, (1, 2, 4))
    run, row, rows, shape = 32 // bits, 128 // bits, 8 * count, "m8n8"
    if not transpose:
        registers = _tv((32, run), _mode((run, 1), (count, 8 * row)))
    elif bits == 16:
        registers = _tv(_mode((4, 16), (8, 1)), _mode((2, 8), (count, 64)))
    elif bits == 8 and name == "stmatrix":
        registers, shape = _tv(_mode((4, 32), (8, 1)), _mode((2, 16), (2, 8), (count, 128))), "m16n8"
    elif bits == 8 and count < 4:
        registers, shape, rows = _tv(_mode((4, 64), (8, 1)), _mode((4, 16), (2, 8), (count, 256))), "m16n16", 16 * count
    else:
        raise LayoutError(f"{name} cannot transpose {count} matrices of {bits}-bit elements")
    addresses = _tv(_mode((rows, row), (32 // rows, 0)), (row, 1))
    name = f"{name}.{shape}.x{count}{'.trans' if transpose else ''}.b{bits}"
    return CopyAtom(name, Layout((rows, row), (row, 1)), addresses, registers)


def ldmatrix(count: int = 4, dtype: Any = "float16", *, transpose: bool = False) -> CopyAtom:
    """`ldmatrix` of 1, 2 or 4 matrices. Transposing 8-bit elements is Blackwell's `m16n16`, of 1 or 2."""
    return _matrix_copy("ldmatrix", count, dtype, transpose)


def stmatrix(count: int = 4, dtype: Any = "float16", *, transpose: bool = False) -> CopyAtom:
    """`stmatrix` of 1, 2 or 4 matrices. Transposing 8-bit elements is Blackwell's `m16n8`."""
    load = _matrix_copy("stmatrix", count, dtype, transpose)
    return CopyAtom(load.name, load.tile, load.dst, load.src)


# The lanes of each shape, and the 32-bit columns of one repeat.
_TMEM_SHAPES = {"32x32b": (32, 1), "16x64b": (16, 2), "16x128b": (16, 4), "16x256b": (16, 8), "16x32bx2": (16, 2)}


def tmem_load(shape: str = "32x32b", repeat: int = 1) -> CopyAtom:
    """A warp's `tcgen05.ld` of 32-bit elements, over a tile of (lane, column)."""
    _one_of("the shape", shape, tuple(_TMEM_SHAPES))
    lanes, width = _TMEM_SHAPES[shape]
    _one_of(f"repeat for {shape}", repeat, [1 << k for k in range(8) if (lanes * width << k) <= 32 * 128])
    row = width * repeat
    threads, values = {
        "32x32b": ([(32, row)], [(repeat, 1)]),
        "16x64b": ([(2, 8 * row), (2, 1), (8, row)], [(repeat, 2)]),
        "16x128b": ([(4, 1), (8, row)], [(2, 8 * row), (repeat, 4)]),
        "16x256b": ([(4, 2), (8, row)], [(2, 1), (2, 8 * row), (repeat, 8)]),
        "16x32bx2": ([(16, row), (2, repeat)], [(repeat, 1)]),
    }[shape]
    whole, registers = Layout((32, lanes * row), (0, 1)), _tv(_mode(*threads), _mode(*values))
    return CopyAtom(f"tcgen05.ld.{shape}.x{repeat}", Layout((lanes, row), (row, 1)), whole, registers)


def tmem_store(shape: str = "32x32b", repeat: int = 1) -> CopyAtom:
    """A warp's `tcgen05.st`: `tmem_load` the other way round."""
    load = tmem_load(shape, repeat)
    return CopyAtom(load.name.replace(".ld.", ".st."), load.tile, load.dst, load.src)


def smem_atom(
    major: str = "K", swizzle_bytes: int = 128, dtype: Any = "float16", *, atom_bytes: int = 16
) -> SwizzledLayout:
    """The (MN, K) block from which `wgmma` and `tcgen05` operands are tiled, with `major` "K" or "MN" contiguous.

    `swizzle_bytes` is 0, 32, 64 or 128. `atom_bytes=32` is Blackwell's MN-major 128-byte swizzle of 32-byte pieces.
    """
    bits = bits_of(dtype)
    _one_of("major", major, ("K", "MN"))
    _one_of("swizzle_bytes", swizzle_bytes, (0, 32, 64, 128))
    _one_of("atom_bytes for this swizzle", atom_bytes, (16, 32) if (major, swizzle_bytes) == ("MN", 128) else (16,))
    run = 8 * max(swizzle_bytes, 16) // bits
    swizzle = Swizzle((swizzle_bytes // 32).bit_length(), 4, 3) if atom_bytes == 16 else Swizzle(2, 5, 2)
    layout = Layout((8, run), (run, 1)) if major == "K" else Layout((run, 8), (1, run))
    return SwizzledLayout(swizzle, layout, 0, "bytes", bits)


def catalogue() -> dict[str, Any]:
    """The common atoms by name. A name's `b4` to `b32` is the operands' width, which alone decides a layout."""
    widths, sizes = (8, 16, 32), (8, 16, 32, 64, 96, 128, 192, 256)
    groups = ((64, 1), (128, 1), (128, 2), (256, 2))
    atoms: list[MmaAtom | CopyAtom] = [mma_sync(bits, span // bits) for bits in widths for span in (128, 256)]
    atoms += [wgmma(n, bits, a_in_registers=rs) for bits in (8, 16) for n in sizes for rs in (False, True)]
    atoms += [tcgen05(m, n, bits, cta_group=group) for bits in widths for m, group in groups for n in (64, 128, 256)]
    atoms += [tcgen05(128 * group, n, 4, cta_group=group) for group in (1, 2) for n in (64, 128, 256)]
    for copy in (ldmatrix, stmatrix):
        atoms += [
            copy(count, bits, transpose=transpose)
            for bits in (8, 16)
            for transpose in (False, True)
            for count in (1, 2, 4)
            if (copy, bits, transpose, count) != (ldmatrix, 8, True, 4)
        ]
    atoms += [copy(shape, 1 << k) for copy in (tmem_load, tmem_store) for shape in _TMEM_SHAPES for k in (0, 2, 4)]
    found: dict[str, Any] = {atom.name: atom for atom in atoms}
    for m, group in groups:
        found |= {f"tmem.m{m}n{n}.cta{group}": tmem_accumulator(m, n, cta_group=group) for n in (64, 128, 256)}
    for bits in widths:
        for major in ("K", "MN"):
            found |= {f"smem.{major}.sw{span}.b{bits}": smem_atom(major, span, bits) for span in (0, 32, 64, 128)}
        found[f"smem.MN.sw128_32B.b{bits}"] = smem_atom("MN", 128, bits, atom_bytes=32)
    found |= {f"smem.K.sw{span}.b4": smem_atom("K", span, 4) for span in (0, 32, 64, 128)}
    found["scales.atom"] = SCALE_ATOM
    for rows in (128, 256):  # A stage of 128 bytes has 4 blocks of MXFP8, 8 of MXFP4 or 16 of NVFP4.
        for name, make in (("blocked", blocked_scales), ("tmem", tmem_scales)):
            found |= {f"scales.{name}.{rows}x{blocks}": make(rows, blocks) for blocks in (4, 8, 16)}
    return found
