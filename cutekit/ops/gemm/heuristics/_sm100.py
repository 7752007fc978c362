"""Blackwell's menu of GEMM kernels, and what each should cost.

Nothing here was measured. The rates come from the B200's data sheet; the constants marked so are assumptions.
"""

import dataclasses
import math
from collections.abc import Iterator

from cutekit._kernels.gemm.tmem_scales import WIDTH_STEP
from cutekit.device.sync import MAX_CLUSTER
from cutekit.gemm_sm100 import Config
from cutekit.ops.gemm._problem import Problem
from cutekit.ops.gemm.heuristics._common import STAGE_BYTES, Candidate, count_steps, kernel_for
from cutekit.runtime import Occupancy

# Each rate is for a microsecond.
_FLOPS_PER_SM = 2.25e9 / 148  # on 16-bit operands; FP8 doubles it, and so does the depth of a stage
_MEMORY_BYTES = 7.7e6
_L2_BYTES = 2.5 * _MEMORY_BYTES  # assumed: a little more than 256×256 tiles need at the peak rate
_SM_BYTES = 0.15e6  # assumed likewise, into or out of one SM
_START_MICROSECONDS = 2.5  # assumed, as are the next four
_REDUCE_MICROSECONDS = {"cluster": 1.0, "workspace": 2.5}
_SCATTER_SLOWDOWN = 4
_LONE_STORE_BYTES = 64  # what it costs to store one element by itself
_EXPOSED = 0.1  # the fraction of the other bounds' times that is added to the largest
_SPLITS = (1, 2, 4, 8, 16, 32, 64)

MENU = (
    # The widest tiles take the products of many waves, for which QuACK and CUTLASS use CLC by default.
    *(Config((128, columns), cluster=(2, 1), pair=True, clc=columns > 128) for columns in (256, 192, 128, 64)),
    Config((128, 128)),
    Config((128, 64), cluster=(1, 2)),
    Config((64, 64)),
    *(Config((128, columns), swap=True) for columns in (64, 32, 16)),
)


def candidates(problem: Problem, occupancy: Occupancy, whole_menu: bool = False) -> Iterator[Candidate]:
    """Each kernel of the menu that suits the problem, with each useful way to split K. There are under a dozen."""
    for listed in MENU:
        if problem.block_scale and (listed.tile[0] != 128 or listed.tile[1] % WIDTH_STEP):
            continue
        is_narrow = listed.swap
        # A narrow tile's columns run along the shorter side, and any other's along the output's contiguous one.
        config = dataclasses.replace(listed, swap=problem.m <= problem.n if is_narrow else problem.out.is_column_major)
        seen = problem.transposed() if config.swap else problem
        if is_narrow and seen.n > 2 * config.tile[1] or kernel_for(seen, config).may_spill:
            continue
        tiles, slots = _tiles_and_slots(seen, config, occupancy)
        for splits in _SPLITS:
            if splits == 1 or 0 < tiles % slots * splits <= slots and 2 * splits <= count_steps(problem):
                fits = 1 < splits <= MAX_CLUSTER and tiles <= occupancy.clusters(splits)
                in_cluster = config.cluster == (1, 1) and fits
                split = dataclasses.replace(config, splits=splits, reduce_in="cluster" if in_cluster else "workspace")
                yield _estimate(seen, split, occupancy)


def _tiles_and_slots(problem: Problem, config: Config, occupancy: Occupancy) -> tuple[int, int]:
    """Tiles of a whole cluster, in a problem already transposed if `config` says so, and how many run at once."""
    rows, columns = (extent * ctas for extent, ctas in zip(config.tile, config.cluster, strict=True))
    tiles = -(-problem.m // rows) * -(-problem.n // columns) * problem.batch_count
    return tiles, int(occupancy.clusters(math.prod(config.cluster)))


def _estimate(problem: Problem, config: Config, occupancy: Occupancy) -> Candidate:
    (rows, columns), (ctas_m, ctas_n), steps = config.tile, config.cluster, count_steps(problem)
    tiles, slots = _tiles_and_slots(problem, config, occupancy)
    waves, rest = divmod(tiles, slots)
    own_steps = waves * steps + bool(rest) * -(-steps // config.splits)
    operands = (problem.m + problem.n) * problem.k * problem.a.element_bytes
    out = problem.m * problem.n * problem.out.element_bytes
    slowdown = _SCATTER_SLOWDOWN if problem.store(columns) in ("columns", "scatter") else 1
    store = rows * columns * problem.out.element_bytes * slowdown / _SM_BYTES
    bounds = {
        "the tensor cores": own_steps * 128 * columns * STAGE_BYTES / _FLOPS_PER_SM,  # 64 rows take as long as 128.
        "each SM's loads": own_steps * (rows + columns // (1 + config.pair)) * STAGE_BYTES / _SM_BYTES,
        "each SM's stores": waves * store,
        "L2": tiles * steps * (rows * ctas_m + columns * ctas_n) * STAGE_BYTES / _L2_BYTES,
        "memory": (operands + out) * problem.batch_count / _MEMORY_BYTES,
    }
    bound = max(bounds, key=bounds.__getitem__)
    overlapped = sum(bounds.values()) - bounds[bound]
    microseconds = _START_MICROSECONDS + bounds[bound] + _EXPOSED * overlapped + store  # Nothing hides the last store.
    if config.splits > 1:
        elements = rest * ctas_m * ctas_n * rows * columns
        traffic = elements * (2 * 4 * config.splits + _LONE_STORE_BYTES)  # Each split's sums are written and read.
        microseconds += _REDUCE_MICROSECONDS[config.reduce_in] + traffic / _L2_BYTES
    return Candidate(config, microseconds, f"bound by {bound}, going by the data sheet")
