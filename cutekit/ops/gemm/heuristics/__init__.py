"""The cost models that choose a GEMM's configuration. They ask each kernel about its registers and its stores."""

import dataclasses
from collections.abc import Callable
from typing import Any

from cutekit.ops.gemm._problem import Problem
from cutekit.ops.gemm.heuristics import _sm90, _sm100
from cutekit.ops.gemm.heuristics._common import OVERLAP_STEP, Candidate, is_padded, kernel_for
from cutekit.runtime import Target

__all__ = ["OVERLAP_STEP", "Candidate", "candidates", "chooser", "config_type", "is_padded", "kernel_for"]

_MODELS = {"sm90": _sm90, "sm100": _sm100}  # Each has a `Config`, and `candidates`.


def config_type(target: Target) -> Any:
    """The `Config` class of the target's architecture."""
    return _MODELS[target.family].Config


def candidates(problem: Problem, target: Target, whole_menu: bool = False) -> list[Candidate]:
    """The configurations worth considering, best first. Every M gets the same dozen kernels, or `whole_menu`."""
    found = _MODELS[target.family].candidates(problem, target.occupancy, whole_menu)
    return sorted(found, key=lambda candidate: candidate.microseconds)


def chooser(problem: Problem, target: Target) -> Callable[[int], Any]:
    """The best configuration for each M over 1, if the product is otherwise this one and has a row-major output."""
    if target.family == "sm90":
        return _sm90.chooser(problem, target.occupancy)
    return lambda m: candidates(dataclasses.replace(problem, m=m), target)[0].config
