"""Chooses how the quantising kernel's threads cover a tensor, and whether it takes one launch or two."""

import itertools
import math
from typing import Any, NamedTuple

from torch import Tensor

from cutekit._kernels.quantize.kernel import VECTOR, Quantize, QuantizeParams, Tiling
from cutekit.device.epilogue import Strides
from cutekit.device.scheduler import FastDivmod
from cutekit.device.sync import MAX_WARPS, WARP
from cutekit.ops._call_path import ALIGNMENT, Launch
from cutekit.ops._tensors import dtype_name

_MAX_EXTENT = 2**31 - 2**17  # The last tile reaches past the edge, and is indexed in 32 bits.
_SPLIT_THREADS = 256  # across a tile, where a group spans many


class _Mode(NamedTuple):
    """An extent, and its stride in elements in the input, the output and the scales."""

    extent: int
    strides: tuple[int, ...]


def launches(x: Tensor, q: Tensor, scale: Tensor, granularity: str) -> list[Launch] | None:
    """The launches, or None if the input has more batch modes than the kernel and must be made contiguous first."""
    shape, source, dtype = x.shape, x.dtype, q.dtype
    modes = _modes(shape, x.stride(), scale.stride(), granularity)
    if len(modes) > 4:
        return None
    columns, rows, *batches = modes
    if max(rows.extent, columns.extent) > _MAX_EXTENT:
        raise ValueError(f"x has shape {tuple(shape)}, and the limit on an extent is {_MAX_EXTENT}. Split it.")
    along = _vector_mode(modes, source.itemsize) if x.data_ptr() % ALIGNMENT == 0 else None
    tiling = _tiling(granularity, along, columns.extent, source.itemsize)
    counts = [
        -(-columns.extent // tiling.tile[1]),
        -(-rows.extent // tiling.tile[0]),
        *(mode.extent for mode in batches),
    ]
    is_local = {"tensor": math.prod(counts) == 1, "row": counts[0] == 1}.get(granularity, True)
    phases: Any = ["both"] if is_local else ["measure", "apply"]
    by_row = granularity in ("row", "1x128")
    kernels = [Quantize(dtype_name(source), dtype_name(dtype), tiling, by_row, phase) for phase in phases]
    in_bytes = [
        Strides(*(mode.strides[i] * size for mode in (rows, columns, *batches)))
        for i, size in enumerate((source.itemsize, 1, 4))
    ]
    params = QuantizeParams(
        rows.extent, columns.extent, tuple(in_bytes), tuple(map(FastDivmod.of, counts[:3])), math.prod(counts)
    )
    return [Launch(kernel, params) for kernel in kernels]


def _modes(shape: tuple[int, ...], strides: tuple[int, ...], scales: tuple[int, ...], granularity: str) -> list[_Mode]:
    """Columns, rows and at least two batch modes, with neighbours joined wherever tensors and groups allow."""
    dense = list(itertools.accumulate(shape[:0:-1], int.__mul__, initial=1))[::-1]
    scales = {"tensor": (0,) * len(shape), "row": (*scales[:-1], 0)}.get(granularity, scales)
    given = [_Mode(extent, tuple(steps)) for extent, *steps in zip(shape, strides, dense, scales, strict=True)][::-1]
    fixed = {"tensor": 0, "128x128": 2}.get(granularity, 1)
    modes = given[:fixed]
    for mode in given[fixed:]:
        last = modes[-1] if len(modes) > fixed else None
        if (
            last
            and mode.strides == tuple(last.extent * s for s in last.strides)
            and last.extent * mode.extent <= _MAX_EXTENT
        ):
            modes[-1] = last._replace(extent=last.extent * mode.extent)
        elif mode.extent > 1 or not modes:
            modes.append(mode)
    return modes + [_Mode(1, (0, 0, 0))] * (4 - len(modes))


def _vector_mode(modes: list[_Mode], size: int) -> int | None:
    """1 if the input can be loaded in vectors along its rows, 0 if down its columns."""
    for along, mode in ((1, modes[0]), (0, modes[1])):
        aligned = all(other.strides[0] * size % ALIGNMENT == 0 for other in modes if other is not mode)
        if aligned and mode.strides[0] == 1 and mode.extent % VECTOR == modes[0].extent % VECTOR == 0:
            return along
    return None


def _tiling(granularity: str, along: int | None, columns: int, size: int) -> Tiling:
    """A tile is one group wide wherever registers can hold that, and a thread loads about 64 bytes."""
    if along == 0:
        return Tiling(0, warps=(4, 2), lanes_across=8, height=VECTOR, runs=1)
    if granularity == "128x128":
        return Tiling(1, (8, 1), 16, 8, 1) if along else Tiling(None, (16, 1), WARP, 8, 4)
    if granularity == "1x128":
        return Tiling(1, (4, 1), 8, 2, 2) if along else Tiling(None, (4, 1), WARP, 4, 4)
    usual = 8 // size if along else 16  # runs in a thread; a long row can have twice as many
    runs = -(-columns // (VECTOR if along else 1))
    if runs > 2 * usual * MAX_WARPS * WARP or granularity == "tensor":
        runs = min(runs, _SPLIT_THREADS * usual)
    lanes = min(WARP, _power_of_two(runs))
    across = min(MAX_WARPS, _power_of_two(-(-runs // (usual * WARP))))
    each = -(-runs // (lanes * across))
    return Tiling(along, (max(1, 4 // across), across), lanes, max(1, usual // each), each)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
