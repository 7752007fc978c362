"""Chooses how the quantising kernel's threads cover a tensor, and whether it takes one launch or two."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from cutekit._kernels.quantize.blocks import QuantizeBlocks
from cutekit._kernels.quantize.formats import ATOM_ROWS
from cutekit._kernels.quantize.kernel import VECTOR, Operands, Quantize, QuantizeParams, Tiling
from cutekit.device.epilogue import Strides
from cutekit.device.scheduler import FastDivmod
from cutekit.device.sync import MAX_WARPS, WARP
from cutekit.ops._call_path import ALIGNMENT, Launch
from cutekit.ops._tensors import HALF_TYPES, check_dense, dtype_name

_SOURCE_TYPES = (*HALF_TYPES, torch.float32)
_BLOCK_RUN = 16  # neighbouring elements in a thread, for which it works out one scale
MAX_EXTENT = 2**31 - 2**17  # The last tile reaches past the edge, and is indexed in 32 bits.
_SPLIT_THREADS = 256  # across a tile, where a group spans many
SQUARE = Tiling(1, warps=(4, 2), lanes_across=8, height=VECTOR, runs=1)
_TRANSPOSED = Operands("x", "q_t", "scale_t", "maxima_t", "q", "scale", "maxima", "tensor_scale")


class _Mode(NamedTuple):
    """An extent, and its stride in elements in the input, and then in each output and its scales."""

    extent: int
    strides: tuple[int, ...]


def check_source(x: Tensor) -> None:
    """Refuses what no kernel can quantise."""
    check_dense({"x": x}, required=["x"])
    if x.dtype not in _SOURCE_TYPES:
        raise TypeError(f"x is {x.dtype}. Convert it to one of {', '.join(map(str, _SOURCE_TYPES))}.")
    if x.dim() < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}. Pass (..., rows, columns); x[None] makes a vector one row.")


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
            return [each._replace(roles=roles) for each in _launches(x, outputs.q.dtype, granularity, modes, SQUARE)]
    first, second = (launches(*side, granularity) for side in sides)
    return first and second and first + [each._replace(roles=_TRANSPOSED) for each in second]


def with_rows(launch: Launch, rows: int) -> Launch:
    """The launch for a contiguous matrix with 1×128 scales, if it had that many rows."""
    first, kernel = launch.params, cast(Quantize, launch.kernel)
    (across, _, batches), (of_x, of_q, of_scale) = first.tiles, first.strides
    down = -(-rows // kernel.tiling.tile[0])
    strides, tiles = (of_x, of_q, of_scale._replace(column=4 * rows)), (across, FastDivmod.of(down), batches)
    return launch._replace(params=QuantizeParams(rows, first.columns, strides, tiles, across.value * down))


def square_params(x: Tensor, outputs: Sequence[Tensor]) -> QuantizeParams:
    """For `SQUARE` tiles of a matrix whose values and scales, and then those of its transpose, are `outputs`."""
    return _params(x, _modes(x.shape, [y.stride() for y in (x, *outputs)], fixed=2), SQUARE, (1, 4, 1, 4))


def block_launches(tensors: Operands, blocked: bool, rounds_up: bool, measures: bool) -> list[Launch] | None:
    """The same for a block-scaled format, whose kernel needs wide loads. NVFP4 `measures` the whole tensor first."""
    x, q, scale, given = tensors.x, tensors.q, tensors.scale, tensors.tensor_scale
    atom_rows = -(-x.shape[-2] // ATOM_ROWS)
    of_scales = (*scale.stride()[:-1], scale.shape[-1] // atom_rows, 0) if blocked else scale.stride()
    of_given = (0,) * x.dim() if given is None else (*given.expand(*x.shape[:-2], 1, 1).stride()[:-2], 0, 0)
    modes = _modes(x.shape, (x.stride(), q.stride(), of_scales, of_given), fixed=1 + (blocked or any(of_given)))
    along = _vector_mode(x, modes)
    if len(modes) > 4 or along is None:
        return None
    tiling = block_tiling(along, x.element_size(), blocked)
    options: dict[str, Any] = {"scale_type": dtype_name(scale.dtype), "blocked": blocked, "rounds_up": rounds_up}
    kernel = QuantizeBlocks(
        dtype_name(x.dtype), dtype_name(q.dtype), tiling, True, "apply" if measures else "both", **options
    )
    last = Launch(kernel, _params(x, modes, tiling, (1, 1, 4), ATOM_ROWS if blocked else 1))
    if not measures:
        return [last]
    whole: Any = launches(x, q.view(torch.float8_e4m3fn), scale, "tensor")
    return whole and [whole[0]._replace(kernel=dataclasses.replace(whole[0].kernel, phase="measure")), last]


def block_tiling(along: int, size: int, blocked: bool) -> Tiling:
    """A warp's scales lie close together in either layout, and a thread loads 128 bytes or more."""
    if along == 0:
        return Tiling(0, (2, 2), 4, ALIGNMENT // size, 1, _BLOCK_RUN)
    return Tiling(1, (4, 1), 8 if blocked else 16, 1, 8 // size, _BLOCK_RUN)


def _params(x: Tensor, modes: list[_Mode], tiling: Tiling, sizes: Sequence[int], row_step: int = 1) -> QuantizeParams:
    """`sizes` are those of the outputs' elements. The grid covers a whole number of `row_step` rows."""
    columns, rows, *batches = modes
    if max(rows.extent, columns.extent) > MAX_EXTENT:
        raise ValueError(f"x has shape {tuple(x.shape)}, and the limit on an extent is {MAX_EXTENT}. Split it.")
    covered = -(-rows.extent // row_step) * row_step
    counts = [-(-columns.extent // tiling.tile[1]), -(-covered // tiling.tile[0]), *(mode.extent for mode in batches)]
    in_bytes = tuple(
        Strides(*(mode.strides[i] * size for mode in (rows, columns, *batches)))
        for i, size in enumerate((x.element_size(), *sizes))
    )
    return QuantizeParams(
        rows.extent, columns.extent, in_bytes, tuple(map(FastDivmod.of, counts[:3])), math.prod(counts)
    )


def _launches(x: Tensor, dtype: Any, granularity: str, modes: list[_Mode], tiling: Tiling) -> list[Launch]:
    source, with_transpose = x.dtype, len(modes[0].strides) > 3
    params = _params(x, modes, tiling, (1, 4) * (1 + with_transpose))
    widest = max(count.value for count in params.tiles[: 1 + with_transpose])
    is_local = {"tensor": params.ctas == 1, "row": widest == 1}.get(granularity, True)
    phases: Any = ["both"] if is_local else ["measure", "apply"]
    by_row = granularity in ("row", "1x128")
    kernels = [
        Quantize(dtype_name(source), dtype_name(dtype), tiling, by_row, phase, with_transpose) for phase in phases
    ]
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
            and last.extent * mode.extent <= MAX_EXTENT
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
