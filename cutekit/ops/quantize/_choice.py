"""Chooses how the quantising kernel's threads cover a tensor, and whether it takes one launch or two."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from cutekit._kernels.quantize.kernel import VECTOR, Operands, Quantize, QuantizeParams, Tiling
from cutekit.device.epilogue import Strides
from cutekit.device.scheduler import FastDivmod
from cutekit.device.sync import MAX_WARPS, WARP
from cutekit.ops._call_path import ALIGNMENT, Launch
from cutekit.ops._tensors import dtype_name

_MAX_EXTENT = 2**31 - 2**17  # The last tile reaches past the edge, and is indexed in 32 bits.
_SPLIT_THREADS = 256  # across a tile, where a group spans many
_SQUARE = Tiling(1, warps=(4, 2), lanes_across=8, height=VECTOR, runs=1)
_TRANSPOSED = Operands("x", "q_t", "scale_t", "maxima_t", "q", "scale", "maxima")


class _Mode(NamedTuple):
    """An extent, and its stride in elements in the input, and then in each output and its scales."""

    extent: int
    strides: tuple[int, ...]


def launches(x: Tensor, q: Tensor, scale: Tensor, granularity: str) -> list[Launch] | None:
    """The launches, or None if the input has more batch modes than the kernel and must be made contiguous first."""
    strides = x.stride(), _dense(x.shape), _scale_strides(scale, x.dim(), granularity)
    modes = _modes(x.shape, strides, fixed={"tensor": 0, "128x128": 2}.get(granularity, 1))
    if len(modes) > 4:
        return None
    return _launches(
        x, q.dtype, granularity, modes, _tiling(granularity, _vector_mode(x, modes), modes[0].extent, x.element_size())
    )


def launches_for_both(x: Tensor, outputs: Operands, granularity: str) -> list[Launch] | None:
    """The same for `x` and its transpose. They share a pass if both can move vectors, and else take one each."""
    sides = (x, outputs.q, outputs.scale), (x.mT, outputs.q_t, outputs.scale_t)
    for roles, (own, other) in ((None, sides), (_TRANSPOSED, sides[::-1])):
        # The other orientation's scales are indexed by its own rows and columns, so those are not exchanged here.
        strides = [
            own[0].stride(),
            *(
                s
                for y, _, scale in (own, other)
                for s in (_dense(y.shape), _scale_strides(scale, x.dim(), granularity))
            ),
        ]
        modes = _modes(own[0].shape, strides, fixed=2)
        if len(modes) == 4 and _vector_mode(x, modes) == 1 and modes[1].extent % VECTOR == 0:
            return [each._replace(roles=roles) for each in _launches(x, outputs.q.dtype, granularity, modes, _SQUARE)]
    first, second = (launches(*side, granularity) for side in sides)
    return first and second and first + [each._replace(roles=_TRANSPOSED) for each in second]


def _launches(x: Tensor, dtype: Any, granularity: str, modes: list[_Mode], tiling: Tiling) -> list[Launch]:
    (columns, rows, *batches), source, with_transpose = modes, x.dtype, len(modes[0].strides) > 3
    if max(rows.extent, columns.extent) > _MAX_EXTENT:
        raise ValueError(f"x has shape {tuple(x.shape)}, and the limit on an extent is {_MAX_EXTENT}. Split it.")
    counts = [
        -(-columns.extent // tiling.tile[1]),
        -(-rows.extent // tiling.tile[0]),
        *(mode.extent for mode in batches),
    ]
    is_local = {"tensor": math.prod(counts) == 1, "row": max(counts[: 1 + with_transpose]) == 1}.get(granularity, True)
    phases: Any = ["both"] if is_local else ["measure", "apply"]
    by_row = granularity in ("row", "1x128")
    kernels = [
        Quantize(dtype_name(source), dtype_name(dtype), tiling, by_row, phase, with_transpose) for phase in phases
    ]
    in_bytes = [
        Strides(*(mode.strides[i] * size for mode in (rows, columns, *batches)))
        for i, size in enumerate((source.itemsize, *(1, 4) * (1 + with_transpose)))
    ]
    params = QuantizeParams(
        rows.extent, columns.extent, tuple(in_bytes), tuple(map(FastDivmod.of, counts[:3])), math.prod(counts)
    )
    return [Launch(kernel, params) for kernel in kernels]


def _dense(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(shape[:0:-1], int.__mul__, initial=1))[::-1]


def _scale_strides(scale: Tensor, rank: int, granularity: str) -> tuple[int, ...]:
    return {"tensor": (0,) * rank, "row": (*scale.stride()[:-1], 0)}.get(granularity, scale.stride())


def _modes(shape: Sequence[int], strides: Sequence[Sequence[int]], fixed: int) -> list[_Mode]:
    """Columns, rows and at least two batch modes. Past the first `fixed`, neighbours join where strides allow."""
    given = [_Mode(extent, tuple(steps)) for extent, *steps in zip(shape, *strides, strict=True)][::-1]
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
    return modes + [_Mode(1, (0,) * len(strides))] * (4 - len(modes))


def _vector_mode(x: Tensor, modes: list[_Mode]) -> int | None:
    """1 if the input can be loaded in vectors along its rows, 0 if down its columns."""
    size = x.element_size()
    for along, mode in ((1, modes[0]), (0, modes[1])) if x.data_ptr() % ALIGNMENT == 0 else ():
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
