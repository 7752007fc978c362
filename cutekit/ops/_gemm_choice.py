"""Chooses a product's configuration: by a cost model, or on request by timing the model's best few."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutekit import gemm_warps
from cutekit._gemm import GemmConfig
from cutekit.ops import _cost_sm90, _cost_sm100
from cutekit.ops._cost import Candidate
from cutekit.ops._gemm_launch import Launch
from cutekit.ops._gemm_problem import Problem
from cutekit.runtime import Target
from cutekit.runtime._tune import fastest

AUTOTUNE = "autotune"
_TIMED = 8
_MODELS = {"sm_90a": _cost_sm90, "sm_100a": _cost_sm100}  # Each has a `Config`, and `candidates(problem, sm_count)`.


def check_config(config: Any, target: Target) -> None:
    """Refuses a `config` argument that is not for this target."""
    kind = _MODELS[target.arch].Config
    if not (config is None or config == AUTOTUNE or isinstance(config, kind | gemm_warps.Config)):
        raise TypeError(
            f'config is {config!r}. On {target.name} pass None, "{AUTOTUNE}" or a {kind.__module__}.Config.'
        )


def candidates(problem: Problem, target: Target) -> list[Candidate]:
    """The configurations worth considering, best first."""
    found = _MODELS[target.arch].candidates(problem, target.sm_count)
    return sorted(found, key=lambda candidate: candidate.microseconds)


def autotune(problem: Problem, tensors: Sequence[Tensor | None], target: Target) -> GemmConfig:
    """The fastest of the model's favourites, timed into a scratch output."""
    configs = [candidate.config for candidate in candidates(problem, target)[:_TIMED]]

    def runs() -> list[Any]:
        extents = problem.m, problem.n, *problem.batches
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(extents, problem.out.strides, strict=True))
        scratch = torch.empty(span * problem.out.element_bytes, dtype=torch.uint8, device=target.device)
        touched = [*tensors[:-1], scratch]
        addresses = [0 if x is None else x.data_ptr() for x in touched]
        launches = [Launch.bind(problem, config, target) for config in configs]
        return [lambda launch=launch: launch.start(touched, addresses, 1.0, 1.0) for launch in launches]

    activation = getattr(problem.activation, "__qualname__", problem.activation)
    return configs[fastest(f"{dataclasses.replace(problem, activation=activation)} {configs}", runs, target)]
