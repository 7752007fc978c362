"""Turns torch's views into the kernels' descriptors and lengths, forward and backward."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.attention.maps import MAX_PITCH, Geometry, Modes
from cutekit._kernels.attention.sequences import Lengths, LengthTensors
from cutekit._kernels.attention.sinks import SINK_TYPES
from cutekit.device.ptx import ELEMENT_BYTES
from cutekit.device.tma import MapExtents
from cutekit.ops._call_path import ALIGNMENT, NewTensor
from cutekit.ops._tensors import dtype_name
from cutekit.ops.attention._checks import PER_SEQUENCE, Problem
from cutekit.ops.copy import copy
from cutekit.tma import TmaError

_VECTORS = ("cu_seqlens_q", "cu_seqlens_k", "sinks", "page_table")  # The kernels step through these by one element.


def is_loadable(x: Tensor) -> bool:
    """Whether TMA can address the view."""
    *steps, last = x.stride()
    if last != 1 or x.data_ptr() % ALIGNMENT:
        return False
    unit = ALIGNMENT // x.element_size()
    return not (math.gcd(*steps) % unit and any(n > 1 and step % unit for n, step in zip(x.shape, steps, strict=False)))


def to_repack(inputs: Any, matrices: tuple[str, ...]) -> list[str]:
    """The operands that the kernels cannot read in place."""
    vectors = [(name, x) for name in _VECTORS if (x := getattr(inputs, name, None)) is not None]
    strided = [name for name, x in vectors if x.shape[-1] > 1 and x.stride(-1) != 1]
    return [name for name in matrices if not is_loadable(getattr(inputs, name))] + strided


def repacked(inputs: Any, names: list[str]) -> Any:
    """The operands, with copies in place of the named ones. Rows are padded to a multiple of 16 bytes."""

    def aligned(x: Tensor) -> Tensor:
        padding = -x.shape[-1] % (ALIGNMENT // x.element_size())
        rows = torch.empty(*x.shape[:-1], x.shape[-1] + padding, dtype=x.dtype, device=x.device)
        return copy(x.detach(), rows[..., : x.shape[-1]])

    return inputs._replace(**{name: aligned(getattr(inputs, name)) for name in names})


def geometry(shape: tuple[int, ...], strides: tuple[int, ...], element_bytes: int, batch: int) -> Geometry:
    """A mode of one element may have any stride, so one that TMA cannot take becomes 0."""
    usable = range(0, MAX_PITCH, ALIGNMENT)
    modes = [
        (n, step if n > 1 or step * element_bytes in usable else 0) for n, step in zip(shape, strides, strict=True)
    ]
    return Geometry((*[(batch, 0)] * (len(modes) == 3), *modes), element_bytes)


def geometry_of(x: Any, batch: int) -> Geometry:
    """For a tensor, or a `NewTensor`."""
    return geometry(x.shape, x.stride() if isinstance(x, Tensor) else x.strides, x.dtype.itemsize, batch)


def extents(plan: Any, modes: Modes) -> MapExtents:
    """Checks a tensor against a plan.

    TMA's rules are alignments and upper limits. So what is checked is a larger tensor, rounded up to powers of two and
    no better aligned, and a cache that grows seldom pays for a new check.
    """
    larger = tuple([
        (1 << (n - 1).bit_length(), step if step < ALIGNMENT else (1 << (step - 1).bit_length()) + step % ALIGNMENT)
        for n, step in modes
    ])  # fmt: skip
    try:
        order, element_bytes = _checked(plan, larger)
    except TmaError:
        order, element_bytes = _checked(plan, modes)
    return MapExtents(tuple([modes[i][0] for i in order]), tuple([modes[i][1] * element_bytes for i in order[1:]]))


@functools.lru_cache(maxsize=1024)
def _checked(plan: Any, modes: Modes) -> tuple[tuple[int, ...], int]:
    plan.check(*zip(*modes, strict=True))
    return plan.dim_modes, ELEMENT_BYTES[plan.dtype]


def new(shape: tuple[int, ...], dtype: torch.dtype) -> NewTensor:
    """A contiguous output."""
    strides = [1]
    for extent in reversed(shape[1:]):
        strides.append(strides[-1] * max(extent, 1))
    return NewTensor(tuple(shape), tuple(reversed(strides)), dtype)


def sink_kind(sinks: Tensor | None) -> int:
    """The `kind` of `Sinks`."""
    return 0 if sinks is None else SINK_TYPES.index(dtype_name(sinks.dtype))


def lse_strides(problem: Problem) -> tuple[int, int, int]:
    """By batch, position and head."""
    return 0 if problem.packed_queries else problem.heads * problem.queries, 1, problem.queries


def lengths(inputs: Any, problem: Problem, left: int, right: int) -> Lengths:
    """What the kernels need to find each sequence."""
    on_gpu = any(getattr(inputs, name) is not None for name in LengthTensors._fields)
    given = (getattr(inputs, name) for name in PER_SEQUENCE)
    strides = (0 if x is None or problem.batch == 1 else x.stride(0) for x in given)
    steps = (problem.batch + 1).bit_length()
    return Lengths(problem.batch, problem.queries, problem.keys, left, right, int(on_gpu), steps, *strides)
