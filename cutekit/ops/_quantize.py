"""`cutekit.quantize`, and `torch.ops.cutekit.quantize`, through which `torch.compile` sees it."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import tvm_ffi
from torch import Tensor

from cutekit._gemm_scales import SCALE_BLOCK
from cutekit._quantize import VECTOR, Quantize, Shape, Tiling
from cutekit.device._epilogue import Strides
from cutekit.device._scheduler import Divisor
from cutekit.device._threads import MAX_WARPS, WARP
from cutekit.ops._copy import copy
from cutekit.ops._gemm_checks import FP8_TYPES, HALF_TYPES
from cutekit.ops._tensors import dtype_name
from cutekit.runtime import Target, target_for

_GRANULARITIES = ("tensor", "row", "column", "1x128", "128x128")
_SOURCE_TYPES = (*HALF_TYPES, torch.float32)
_MAX_EXTENT = 2**31 - 2**17  # The last tile reaches past the edge, and is indexed in 32 bits.
_ALIGNMENT = 16
_SPLIT_THREADS = 256  # across a tile, where a group spans many


def quantize(
    x: Tensor, granularity: str = "row", *, dtype: torch.dtype = torch.float8_e4m3fn, transpose: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns `(q, scale)`, where `q` is `x / scale` in FP8 and each scale maps its group's largest magnitude to FP8's.

    A group of zeros gets the scale 1. A NaN makes its group's scale and values NaN. An infinity becomes FP8's largest
    value with the scale 2^126, so that it is infinite again in float32. Autograd does not record the call.

    Args:
        x: (..., R, C) in float16, bfloat16 or float32, with any strides.
        granularity: what shares a float32 scale, and so the scales' shape: "tensor", (); "row", (..., R, 1); "column",
            (..., 1, C); "1x128", (..., R, ⌈C/128⌉); or "128x128", (..., ⌈R/128⌉, ⌈C/128⌉).
        dtype: torch.float8_e4m3fn or torch.float8_e5m2.
        transpose: quantises `x.mT` instead, in the same pass. `q` is contiguous either way, except that for "column"
            it is column-major, which is how `gemm` wants its second operand.
    """
    _check(x, granularity, dtype)
    x = x.detach() if x.requires_grad else x
    x = x.mT if transpose != (granularity == "column") else x
    traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or type(x) is not Tensor
    q, scale = (_operator if traced else _run)(x, "row" if granularity == "column" else granularity, dtype)
    return (q.mT, scale.mT) if granularity == "column" else (q, scale)


def _check(x: Tensor, granularity: str, dtype: torch.dtype) -> None:
    if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"x is a {x.layout if isinstance(x, Tensor) else type(x).__name__}. Pass a dense torch.Tensor.")
    if x.dtype not in _SOURCE_TYPES:
        raise TypeError(f"x is {x.dtype}. Convert it to one of {', '.join(map(str, _SOURCE_TYPES))}.")
    if dtype not in FP8_TYPES:
        raise TypeError(f"dtype is {dtype!r}. Use one of {', '.join(map(str, FP8_TYPES))}.")
    if granularity not in _GRANULARITIES:
        raise ValueError(f"granularity is {granularity!r}. Use one of {', '.join(map(repr, _GRANULARITIES))}.")
    if x.dim() < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}. Pass (..., rows, columns); x[None] makes a vector one row.")


def _outputs(x: Tensor, granularity: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """1×128 scales are column-major, since a GEMM reads those of neighbouring rows together."""
    *batch, rows, columns = x.shape
    down, across = ((extent + SCALE_BLOCK - 1) // SCALE_BLOCK for extent in (rows, columns))
    if granularity == "1x128":
        scale = x.new_empty((across, *batch, rows), dtype=torch.float32).movedim(0, -1)
    else:
        shape = () if granularity == "tensor" else (*batch, rows, 1) if granularity == "row" else (*batch, down, across)
        scale = x.new_empty(shape, dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype), scale


def _run(x: Tensor, granularity: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    target, (q, scale) = target_for(x.device), _outputs(x, granularity, dtype)
    if not x.numel():
        return q, scale.fill_(1)
    key = x.shape, x.stride(), x.dtype, x.data_ptr() % _ALIGNMENT == 0, scale.stride(), granularity, dtype, target
    job = _prepare(*key)
    if job is None:
        return _run(copy(x), granularity, dtype)
    maxima = torch.zeros_like(scale) if len(job.functions) > 1 else scale
    tensors = x, q, scale, maxima
    for function in job.functions:
        target.launch(function, tensors, *map(Tensor.data_ptr, tensors), job.shape)
    return q, scale


_operator = torch.library.custom_op("cutekit::quantize", _run, mutates_args=())
_operator.register_fake(_outputs)


class _Mode(NamedTuple):
    """An extent, and its stride in elements in the input, the output and the scales."""

    extent: int
    strides: tuple[int, ...]


class _Job(NamedTuple):
    functions: list[Callable[..., None]]
    shape: Any


@functools.lru_cache(maxsize=4096)
def _prepare(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    source: torch.dtype,
    is_aligned: bool,
    scale_strides: tuple[int, ...],
    granularity: str,
    dtype: torch.dtype,
    target: Target,
) -> _Job | None:
    """The launches, or None if the input has more batch modes than the kernel and must be made contiguous first."""
    modes = _modes(shape, strides, scale_strides, granularity)
    if len(modes) > 4:
        return None
    columns, rows, *batches = modes
    if max(rows.extent, columns.extent) > _MAX_EXTENT:
        raise ValueError(f"x has shape {tuple(shape)}, and the limit on an extent is {_MAX_EXTENT}. Split it.")
    along = _vector_mode(modes, source.itemsize) if is_aligned else None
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
    arguments = Shape(
        rows.extent, columns.extent, tuple(in_bytes), tuple(map(Divisor.of, counts[:3])), math.prod(counts)
    )
    return _Job([target.load(kernel) for kernel in kernels], tvm_ffi.convert(arguments))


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
        aligned = all(other.strides[0] * size % _ALIGNMENT == 0 for other in modes if other is not mode)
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
