"""What the architectures' cost models share."""

from typing import Any, NamedTuple

import numpy as np

from cutekit._gemm import GemmConfig
from cutekit.ops._gemm_problem import Problem

STAGE_BYTES = 128  # along K
OVERLAP_STEP = 16  # A tile that overlaps its neighbour starts on a multiple of this, which keeps it aligned.


class Candidate(NamedTuple):
    """A configuration, the time that the cost model expects of it, and what that time is made of."""

    config: GemmConfig
    microseconds: float
    reason: str


def count_slots(size: Any, sm_count: int) -> Any:
    """Clusters of `size` CTAs that run at once. Each must fit in one GPC, so those beyond pairs leave SMs idle."""
    return np.maximum(1, (sm_count - (size > 2) * (sm_count // 11)) // size - (size == 3))


def is_padded(ctas: Any, splits: Any, shorter_side: Any, sm_count: int) -> Any:
    """Whether idle CTAs fill up the grid. Else these would crowd into few GPCs, whose bandwidth is what limits them."""
    return (splits == 1) & (2 * ctas > sm_count) & (ctas < 0.8 * sm_count) & (shorter_side < 256)


def count_steps(problem: Problem) -> int:
    """Stages of the default depth along K."""
    return -(-problem.k * problem.a.element_bytes // STAGE_BYTES)
