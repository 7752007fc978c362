"""The kernels that a product could need with another number of rows, for `cutekit.warmup`."""

from typing import Any

from cutekit.ops.gemm import _choice, heuristics
from cutekit.ops.gemm._checks import Options
from cutekit.ops.gemm.fused import _choice as fused_choice
from cutekit.ops.gemm.fused import _menu as fused_menu
from cutekit.ops.gemm.fused._checks import FusedOptions
from cutekit.runtime import Kernel, Target


def other_kernels(operator: Any, tensors: Any, options: Any, target: Target, rows: int) -> list[Kernel]:
    """For a call of any operator in which `rows` could have been any number. Only the GEMMs have others.

    A single row has strides of its own, which no other count shares.
    """
    if operator is fused_choice.FUSED:
        fused = fused_choice.select(tensors, FusedOptions(*options), target)
        configs = fused_menu.menu(fused.problem, target) if fused.ranked and fused.problem.limit > 1 else []
        return [heuristics.kernel_for(fused.problem, config) for config in configs]
    if rows == 1 or operator is not _choice.GEMM:
        return []
    if not (chosen := _choice.select(tensors, Options(*options), target)).ranked:
        return []
    # The dozen kernels depend on K, and the rows are a weight gradient's K.
    problem, seen = chosen.problem, (chosen.problem, chosen.problem.transposed())
    ranked = heuristics.candidates(problem, target, whole_menu=True) if problem.k == rows else chosen.ranked
    return [heuristics.kernel_for(seen[x.config.swap], x.config) for x in ranked]
