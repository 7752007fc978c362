"""The shortcut for a product that differs from an earlier one only in M, as each new batch of a linear layer does."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from cutekit._kernels.gemm.base import GemmConfig
from cutekit._kernels.gemm.operands import NAMES
from cutekit.ops._call_path import Call, Launch, NewTensor
from cutekit.ops.gemm import heuristics
from cutekit.ops.gemm._checks import MAX_EXTENT
from cutekit.ops.gemm._launch import Launcher
from cutekit.ops.gemm._problem import Problem
from cutekit.runtime import Target

_SWAPPED = NAMES.swapped()


def can_resize(problem: Problem, tensors: Any) -> bool:
    """Whether only `a` has M rows. No check of such a product depends on M."""
    terms = *tensors.terms, *getattr(tensors, "up_terms", ())
    has_rows = any(x is not None and math.prod(x.shape[:-1]) > 1 for x in terms)
    is_matrix = min(problem.m, problem.n) > 1  # A single row or column has strides of its own.
    is_plain = not (has_rows or problem.block_scale) and tensors.out is None and problem.batch_count == 1
    return is_plain and is_matrix and tensors.b.dim() == 2 and tensors.a.is_contiguous()


def resizer(problem: Problem, dtype: torch.dtype, target: Target) -> Callable[..., Call | None]:
    """`Call.resize`, which gives what `select` would."""
    choose = heuristics.chooser(problem, target)

    @functools.cache
    def launcher(config: GemmConfig) -> Launcher:
        seen = problem.transposed() if config.swap else problem
        return Launcher(seen, heuristics.kernel_for(seen, config), target.occupancy)

    def resize(a: torch.Tensor) -> Call | None:
        rows = a.shape[:-1]
        if not (1 < (m := rows.numel()) <= MAX_EXTENT and a.is_contiguous()):
            return None
        own = launcher(config := choose(m))
        params = own.params(config, problem.n, m) if config.swap else own.params(config, m, problem.n)
        launch = Launch(own.kernel, *params, _SWAPPED if config.swap else None)
        return Call([launch], {"out": NewTensor.contiguous((*rows, problem.n), dtype)})

    return resize
