"""Chooses a copy's kernel from the strides and alignment of its two tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from cutekit import tma
from cutekit._kernels.copy.strided import CHUNK, CHUNK_BITS, Mode, Rows, StridedCopy
from cutekit._kernels.copy.tma import Tiles, TmaCopy
from cutekit.device.tma import MapExtents
from cutekit.ops._call_path import Launch
from cutekit.runtime import Kernel

_MAX_ELEMENTS = 2**30  # in one launch, so that the kernels can count in 32 bits
_COPY_TILES = ((2048, 1), (256, 8), (32, 64))  # 16 KiB of 8-byte elements
_MIN_FILL = 0.4  # of TMA's tiles; emptier ones move too few bytes for each CTA


def launches(src: Tensor, out: Tensor) -> list[Launch]:
    """The launches that copy `src` to `out`, which may be on the meta device to stand for a new tensor."""
    size, source, target = src.element_size(), src.data_ptr() % CHUNK, out.data_ptr() % CHUNK
    if source % size or target % size:
        raise ValueError(f"src and out must start on a multiple of their {size}-byte elements. View them as bytes.")
    modes = [Mode(n, a * size, b * size) for n, a, b in zip(src.shape, src.stride(), out.stride(), strict=True)]
    return [
        Launch(*_choose(part, size, source + offsets[0], target + offsets[1]), offsets=[offsets] * any(offsets))
        for part, *offsets in (_parts(_merged(modes), 0, 0) if src.numel() else ())
    ]


def _merged(modes: Sequence[Mode]) -> list[Mode]:
    """The modes in the target's order, innermost first, with those joined that follow each other in both tensors."""
    merged: list[Mode] = []
    for mode in sorted((mode for mode in modes if mode.extent > 1), key=lambda mode: mode.target):
        if merged and mode[1:] == tuple(merged[-1].extent * stride for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(extent=merged[-1].extent * mode.extent)
        else:
            merged.append(mode)
    return merged


def _parts(modes: list[Mode], source: int, target: int) -> Iterator[tuple[list[Mode], int, int]]:
    """Halves the longest mode until each part fits one launch. Gives each part's modes and byte offsets."""
    if math.prod(mode.extent for mode in modes) <= _MAX_ELEMENTS:
        yield modes, source, target
        return
    i, mode = max(enumerate(modes), key=lambda item: item[1].extent)
    cut = 1 << (mode.extent - 1).bit_length() - 1
    for start, extent in ((0, cut), (cut, mode.extent - cut)):
        part = [*modes[:i], mode._replace(extent=extent), *modes[i + 1 :]]
        yield from _parts(part, source + start * mode.source, target + start * mode.target)


def _padded(modes: list[Mode], rank: int) -> list[Mode]:
    return modes + [Mode(1, 0, 0)] * (rank - len(modes))


def _choose(modes: list[Mode], size: int, source: int, target: int) -> tuple[Kernel, Any]:
    """A kernel and its arguments. Only the alignment of the two addresses matters."""
    inner, *outer = modes or [Mode(1, size, size)]
    # Where the source runs along another mode than the target does, that mode comes second.
    across = min((mode for mode in outer if mode.source), key=lambda mode: mode.source, default=inner)
    transpose = across.source < inner.source
    if transpose:
        outer.remove(across)
        outer.insert(0, across)
    modes = [inner, *outer]
    return _with_tma(modes, size, source, target, transpose) or _with_threads(modes, size, target, transpose)


def _with_tma(modes: list[Mode], size: int, source: int, target: int, transpose: bool) -> tuple[Kernel, Any] | None:
    if len(modes) > 5 or modes[0].target != size or modes[transpose].source != size:
        return None
    # A broadcast's repeated reads can hit in L1, which TMA goes around.
    if _source_bytes(modes, size) < size * math.prod(mode.extent for mode in modes):
        return None
    modes = _padded(modes, 3 if len(modes) <= 3 else 5)
    if transpose:
        tiles: Sequence[tuple[int, int]] = [(min(128, 256 // size),) * 2]
    elif modes[0].extent * size % CHUNK or any((mode.source | mode.target) % CHUNK for mode in modes[1:]):
        return None
    else:  # Rows are only bytes, so one kernel serves every type.
        modes[0], size, tiles = Mode(modes[0].extent * size // 8, 8, 8), 8, _COPY_TILES
    shape, source_strides, target_strides = zip(*modes, strict=True)

    def counts(tile: tuple[int, int]) -> tuple[int, ...]:
        return -(-shape[0] // tile[0]), -(-shape[1] // tile[1]), *shape[2:]

    tile = min(tiles, key=lambda tile: math.prod(counts(tile)))
    if math.prod(shape) < _MIN_FILL * math.prod((*tile, *counts(tile))):
        return None
    kernel = TmaCopy(size, tile, len(modes), transpose)
    try:
        load = kernel.plans[0].check(shape, [stride // size for stride in source_strides], source)
        store = kernel.plans[1].check(shape, [stride // size for stride in target_strides], target, store=True)
    except tma.TmaError:
        return None
    return kernel, Tiles(MapExtents.of(load), MapExtents.of(store), counts(tile))


def _with_threads(modes: list[Mode], size: int, target: int, transpose: bool) -> tuple[Kernel, Any]:
    inner = modes[0]
    contiguous: Any = "neither" if inner.target != size else "both" if inner.source == size else "target"
    kernel = StridedCopy(size, max(2, len(modes) + len(modes) % 2), contiguous)
    rows = math.prod(mode.extent for mode in modes[1:])
    chunk = kernel.width * size
    # A row that starts off a chunk's boundary can reach into one chunk more.
    lead = chunk - size if any(mode.target % chunk for mode in modes[1:]) else target % chunk
    columns = -(-(lead + inner.extent * size) // chunk)

    def ctas(row_bits: int) -> tuple[int, int]:
        return -(-columns >> (CHUNK_BITS - row_bits)), -(-rows >> row_bits)

    # Of the CTA shapes that leave few threads idle, take the flattest, or for a transpose the nearest to 64 rows.
    fewest = min(math.prod(ctas(bits)) for bits in range(CHUNK_BITS + 1))
    good = [bits for bits in range(CHUNK_BITS + 1) if math.prod(ctas(bits)) <= 1.15 * fewest]
    row_bits = min(good, key=lambda bits: abs(bits - 6 * transpose))
    # In a transpose a warp goes down the rows, where the source is contiguous, and writes 32 bytes of each.
    run_bits = min(CHUNK_BITS - row_bits, 6 - chunk.bit_length() if transpose else CHUNK_BITS)
    across, down = ctas(row_bits)
    padded = tuple(_padded(modes, kernel.rank))
    target_bytes = size + sum((mode.extent - 1) * mode.target for mode in modes)
    return kernel, Rows(
        padded, rows, _source_bytes(modes, size), target_bytes, run_bits, row_bits, across, across * down
    )


def _source_bytes(modes: Sequence[Mode], size: int) -> int:
    return size + sum((mode.extent - 1) * mode.source for mode in modes)
