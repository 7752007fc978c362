"""The shortcut for a gated product that differs from an earlier one only in M."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from cutekit._kernels.gemm.base import GemmConfig
from cutekit.ops._call_path import Call, Launch, NewTensor
from cutekit.ops.gemm._checks import MAX_EXTENT
from cutekit.ops.gemm._launch import Launcher
from cutekit.ops.gemm.fused import _menu
from cutekit.ops.gemm.fused._problem import FusedProblem
from cutekit.ops.gemm.heuristics import kernel_for
from cutekit.runtime import Target


def resizer(problem: FusedProblem, first: Launch, dtype: torch.dtype, target: Target) -> Callable[..., Call | None]:
    """`Call.resize`, which gives what `select` would. `first` is the launch for the problem's own M."""
    menu, occupancy = functools.cache(lambda: _menu.menu(problem, target)), target.occupancy

    @functools.cache
    def launcher(config: GemmConfig) -> Launcher:
        return Launcher(problem, kernel_for(problem, config), occupancy)

    @functools.cache
    def choose(m: int) -> GemmConfig:
        resized = dataclasses.replace(problem, m=m)
        return min(menu(), key=lambda config: _menu.estimate(resized, config, occupancy).microseconds)

    def resize(a: torch.Tensor) -> Call | None:
        rows = a.shape[:-1]
        if not (1 < (m := rows.numel()) <= MAX_EXTENT and a.is_contiguous()):
            return None
        own = launcher(config := choose(_menu.nominal_rows(m)))
        gemm, workspace_bytes = own.params(config, m, problem.n)
        launch = Launch(own.kernel, first.params._replace(gemm=gemm), workspace_bytes, first.roles, first.offsets)
        return Call([launch], {"out": NewTensor.contiguous((*rows, problem.n), dtype)})

    return resize
