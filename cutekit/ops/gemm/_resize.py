"""The shortcut for a product that differs from an earlier one only in M, as each new batch of a linear layer does."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.gemm.base import GemmConfig, GemmParams
from cutekit._kernels.gemm.operands import NAMES
from cutekit.device.epilogue import Strides
from cutekit.ops._call_path import Call, Launch, NewTensor, last_extent
from cutekit.ops.gemm import heuristics
from cutekit.ops.gemm._checks import MAX_EXTENT
from cutekit.ops.gemm._launch import Launcher
from cutekit.ops.gemm._problem import Problem
from cutekit.runtime import Target

_SWAPPED = NAMES.swapped()
_CONSTANT = Strides(0, 0, 0, 0)
WITH_ROWS = dict.fromkeys(("a", "scale_a"), last_extent)


def can_resize(problem: Problem, tensors: Any) -> bool:
    """Whether only `a` and its scales have M rows. No check of such a product depends on M."""
    addends = [getattr(tensors, name, None) for name in ("c", "bias", "c_up", "bias_up")]
    has_rows = any(x is not None and math.prod(x.shape[:-1]) > 1 for x in addends)
    is_plain = not has_rows and problem.batch_count == 1 and tensors.b.dim() == 2
    return is_plain and has_usual_rows(problem, tensors)


def has_usual_rows(problem: Problem, tensors: Any) -> bool:
    """What a grouped product's shortcut needs too. A single row or column has strides of its own."""
    a, scale = tensors.a, tensors.scale_a
    is_usual = min(problem.m, problem.n) > 1 and not problem.block_scale and tensors.out is None and a.is_contiguous()
    return is_usual and scale_strides(problem, scale, a.shape[:-1]) is not None


def scale_strides(problem: Problem, scale: Tensor | None, rows: torch.Size) -> Strides | None:
    """Those of a `scale_a` for these rows of `a`, or None unless it is of the same kind as the problem's."""
    if scale is None or not problem.views.scale_a.strides[0]:
        return _CONSTANT if scale is None or scale.numel() == 1 else None
    if scale.shape[:-1] != rows:
        return None
    try:
        row, column = (scale if len(rows) == 1 else scale.view(rows.numel(), -1)).stride()
    except RuntimeError:  # Its batches do not follow each other as the rows of `a` do.
        return None
    size = scale.element_size()
    return Strides(row * size, column * size * (scale.shape[-1] > 1), 0, 0) if row else None


def with_scale(params: GemmParams, strides: Strides, swap: bool = False, has_blocks: bool = False) -> GemmParams:
    """The params with those strides for `scale_a`, which is a transposed product's `scale_b`."""
    if strides is _CONSTANT:
        return params
    own = Strides(strides.column, strides.row, 0, 0) if swap and not has_blocks else strides
    return params._replace(term_strides=(*params.term_strides[:swap], own, *params.term_strides[swap + 1 :]))


def resizer(problem: Problem, dtype: torch.dtype, target: Target) -> Callable[..., Call | None]:
    """`Call.resize`, which gives what `select` would."""
    choose = heuristics.chooser(problem, target)

    @functools.cache
    def launcher(config: GemmConfig) -> Launcher:
        seen = problem.transposed() if config.swap else problem
        return Launcher(seen, heuristics.kernel_for(seen, config), target.occupancy)

    def resize(a: Tensor, scale_a: Tensor | None) -> Call | None:
        rows = a.shape[:-1]
        strides = scale_strides(problem, scale_a, rows)
        if not (1 < (m := rows.numel()) <= MAX_EXTENT and a.is_contiguous() and strides):
            return None
        own = launcher(config := choose(m))
        params, workspace = own.params(config, problem.n, m) if config.swap else own.params(config, m, problem.n)
        params = with_scale(params, strides, config.swap, bool(problem.scale_rows))
        launch = Launch(own.kernel, params, workspace, _SWAPPED if config.swap else None)
        return Call([launch], {"out": NewTensor.contiguous((*rows, problem.n), dtype)})

    return resize
