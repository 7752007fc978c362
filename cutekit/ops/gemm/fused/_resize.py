"""The shortcut for a gated or grouped product that differs from an earlier one only in its rows."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

from torch import Tensor

from cutekit._kernels.gemm.base import GemmConfig
from cutekit._kernels.gemm.operands import FusedOperands
from cutekit._kernels.gemm.windows import FAR
from cutekit.device.epilogue import Strides
from cutekit.ops._call_path import Call, Launch, NewTensor
from cutekit.ops.gemm._checks import MAX_EXTENT
from cutekit.ops.gemm._launch import Launcher
from cutekit.ops.gemm._resize import WITH_ROWS, can_resize, has_usual_rows, scale_strides, with_scale
from cutekit.ops.gemm.fused import _menu
from cutekit.ops.gemm.fused._checks import FusedOptions
from cutekit.ops.gemm.fused._launch import MAX_GATHERED, GroupedLauncher, Routing
from cutekit.ops.gemm.fused._problem import FusedProblem
from cutekit.ops.gemm.heuristics import kernel_for
from cutekit.runtime import Target

Resize = Callable[..., Call | None]
RESIZABLE = WITH_ROWS | dict.fromkeys(("gather", "row_weights"), lambda shape: shape[1:])


def resizer(
    problem: FusedProblem,
    given: FusedOperands,
    options: FusedOptions,
    first: Launch,
    new: Mapping[str, NewTensor],
    target: Target,
) -> Resize | None:
    """`Call.resize`, which gives what `select` would. `first` and `new` are for the problem's own rows."""
    if options.quantize:
        return None
    if problem.ragged is None:
        return _dense(problem, first, new, target) if can_resize(problem, given) else None
    has_rows = any(x is not None and x.dim() > 2 for x in (given.bias, given.bias_up)) or given.c is not None
    is_usual = options.form == "offsets" and problem.ragged == "m" and options.expected_rows is None and not has_rows
    if is_usual and has_usual_rows(problem, given) and _are_alike(given.a, given.gather, given.row_weights):
        return _grouped(problem, Routing.of(given, has_counts=False), first, new, target)
    return None


def _chooser(problem: FusedProblem, field: str, target: Target) -> Callable[[int], GemmConfig]:
    """The best config for each value of that field of the problem."""
    menu = functools.cache(lambda: _menu.menu(problem, target))

    @functools.cache
    def choose(rows: int) -> GemmConfig:
        resized = dataclasses.replace(problem, **{field: rows})  # type: ignore[arg-type]
        return min(menu(), key=lambda config: _menu.estimate(resized, config, target.occupancy).microseconds)

    return choose


def _dense(problem: FusedProblem, first: Launch, new: Mapping[str, NewTensor], target: Target) -> Resize:
    choose = _chooser(problem, "m", target)
    launcher = functools.cache(lambda config: Launcher(problem, kernel_for(problem, config), target.occupancy))

    def resize(a: Tensor, scale_a: Tensor | None, *_routing: None) -> Call | None:
        rows = a.shape[:-1]
        strides = scale_strides(problem, scale_a, rows)
        if not (1 < (m := rows.numel()) <= MAX_EXTENT and a.is_contiguous() and strides):
            return None
        own = launcher(config := choose(_menu.nominal_rows(m)))
        gemm, workspace_bytes = own.params(config, m, problem.n)
        params = first.params._replace(gemm=with_scale(gemm, strides))
        launch = Launch(own.kernel, params, workspace_bytes, first.roles, first.offsets)
        return Call([launch], dict.fromkeys(new, NewTensor.contiguous((*rows, problem.n), new["out"].dtype)))

    return resize


def _are_alike(a: Tensor, gather: Tensor | None, row_weights: Tensor | None) -> bool:
    """Whether these agree on the rows, and have the strides that they would have with any other number."""
    rows = (a if gather is None else gather).shape[0]
    is_contiguous = all(x is None or x.is_contiguous() and x.shape[0] > 1 for x in (a, gather, row_weights))
    return is_contiguous and max(rows, a.shape[0]) <= FAR and (row_weights is None or row_weights.shape[0] == rows)


def _grouped(
    problem: FusedProblem, routing: Routing, first: Launch, new: Mapping[str, NewTensor], target: Target
) -> Resize:
    choose = _chooser(problem, "expected", target)

    @functools.cache
    def launcher(config: GemmConfig) -> GroupedLauncher:
        return GroupedLauncher(problem, kernel_for(problem, config), routing, target.occupancy)

    def resize(a: Tensor, scale_a: Tensor | None, gather: Tensor | None, row_weights: Tensor | None) -> Call | None:
        strides = scale_strides(problem, scale_a, a.shape[:-1])
        if not (strides and strides.row <= MAX_GATHERED and _are_alike(a, gather, row_weights)):
            return None
        if strides.row and gather is None:  # Its window moves with the rows.
            strides = Strides(strides.row, strides.column, strides.row, 0)
        rows = (a if gather is None else gather).shape[0]
        own = launcher(choose(_menu.nominal_total(rows)))
        gemm, workspace_bytes = own.params(rows, rows)
        params = first.params._replace(gemm=with_scale(gemm, strides), source_rows=0 if gather is None else a.shape[0])
        launch = Launch(own.kernel, params, workspace_bytes, first.roles, first.offsets)
        return Call([launch], dict.fromkeys(new, NewTensor.contiguous((rows, problem.n), new["out"].dtype)))

    return resize
