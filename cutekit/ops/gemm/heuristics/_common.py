"""What the architectures' cost models share."""

import dataclasses
import functools
from typing import Any, NamedTuple

from cutekit._kernels.gemm.base import GemmConfig, GemmKernel, GemmSpec
from cutekit.ops.gemm._problem import Problem

STAGE_BYTES = 128  # along K
OVERLAP_STEP = 16  # A tile that overlaps its neighbour starts on a multiple of this, which keeps it aligned.


class Candidate(NamedTuple):
    """A configuration, the time that the cost model expects of it, and what that time is made of."""

    config: GemmConfig
    microseconds: float
    reason: str


def kernel_for(problem: Problem, config: GemmConfig) -> GemmKernel:
    """The kernel for a problem that is already transposed if `config` says so."""
    return _kernel(problem.spec(config.tile[1]), config)


@functools.cache
def _kernel(spec: GemmSpec, config: GemmConfig) -> GemmKernel:
    """Configs that differ only in run-time values share one kernel, and so its plans."""
    compiled = dataclasses.replace(config, swap=False, splits=1, reduce_in="workspace", panel=None)
    return config._kernel(spec) if config == compiled else _kernel(spec, compiled)


def is_padded(ctas: Any, splits: Any, shorter_side: Any, sm_count: int) -> Any:
    """Whether to pad the grid with idle CTAs, which spreads the busy ones over all GPCs and so uses their bandwidth."""
    return (splits == 1) & (2 * ctas > sm_count) & (ctas < 0.8 * sm_count) & (shorter_side < 256)


def count_steps(problem: Problem) -> int:
    """Stages of the default depth along K."""
    return -(-problem.k * problem.a.element_bytes // STAGE_BYTES)
