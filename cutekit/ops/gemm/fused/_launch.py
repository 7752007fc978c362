"""The launch of a grouped, gated or quantising product. Each tensor is checked against the kernel's plan here."""

import operator
from typing import Any

from cutekit._kernels.gemm.base import GemmConfig, GemmParams, Prefetch
from cutekit._kernels.gemm.fused import FusedParams
from cutekit._kernels.gemm.groups import GroupSchedule
from cutekit._kernels.gemm.operands import FUSED_NAMES, UP_TWINS, FusedOperands
from cutekit._kernels.gemm.windows import FAR, MAX_PITCH
from cutekit._kernels.quantize.formats import ATOM_BYTES
from cutekit.device.epilogue import Strides
from cutekit.device.tma import EVICT_FIRST, EVICT_NORMAL, MapExtents
from cutekit.ops._call_path import Launch
from cutekit.ops.gemm._launch import Launcher, block_extents, kernel_strides, launch_of
from cutekit.ops.gemm._problem import View
from cutekit.ops.gemm.fused._problem import FusedProblem
from cutekit.ops.gemm.heuristics import kernel_for
from cutekit.runtime import Occupancy

_PANEL_ROWS = 2048
_COUNTER_BYTES = 16
_DYNAMIC_WAVES = 3  # With fewer, handing tiles out by a counter does not repay the launch that resets it.
_MAX_GATHERED = 2**31 - 1  # rows of `a`, and bytes from one to the next


def fused_launch(
    problem: FusedProblem,
    config: GemmConfig,
    given: FusedOperands,
    views: FusedOperands,
    has_counts: bool,
    occupancy: Occupancy,
) -> Launch:
    """`given` are the caller's tensors, and `views` the same split into halves."""
    if config.swap or config.splits > 1:
        raise ValueError(
            f"{config} cannot compute a grouped, gated or quantising product. Leave swap and splits unset."
        )
    kernel, strides = kernel_for(problem, config), kernel_strides(problem)
    if problem.ragged:
        params, workspace = _grouped_params(problem, kernel, given, has_counts, occupancy)
    else:
        params, workspace = Launcher(problem, kernel, occupancy).params(config, problem.m, problem.n)
    fused = FusedParams(params, strides.row_weights, strides.out_scale, *_gather_params(given, strides))
    launch = launch_of(problem, kernel, fused, workspace, swap=False)
    # The up half of a [gate | up] tensor has the whole tensor's address, and an offset.
    sources = {
        twin: name
        for name, twin in UP_TWINS.items()
        if getattr(given, twin) is None and getattr(views, twin) is not None
    }
    if not sources:
        return launch
    starts = [
        _start(getattr(views, name), getattr(given, sources[name])) if name in sources else 0 for name in FUSED_NAMES
    ]
    offsets = [tuple(map(operator.add, starts, moves)) for moves in launch.offsets or [[0] * len(starts)]]
    return launch._replace(roles=FUSED_NAMES._replace(**sources), offsets=offsets)


def _start(view: Any, whole: Any) -> int:
    return (view.storage_offset() - whole.storage_offset()) * whole.element_size()


def _gather_params(given: FusedOperands, strides: FusedOperands) -> tuple[Strides, int, int, int]:
    index, a = given.gather, given.a
    if index is None:
        return Strides(0, 0, 0, 0), 0, 0, 0
    row_bytes = a.shape[1] * a.element_size()
    if max(a.shape[0], row_bytes, strides.a.row, strides.scale_a.row) > _MAX_GATHERED:
        raise ValueError(
            f"a has shape {tuple(a.shape)} and strides {a.stride()}. To be gathered it needs fewer than 2^31 rows, "
            "under 2 GiB apart, and so does scale_a. Split it."
        )
    *group, row = (stride * index.element_size() for stride in index.stride())
    return Strides(row, 0, row, sum(group)), strides.a.row, a.shape[0], row_bytes


def _grouped_params(
    problem: FusedProblem, kernel: Any, given: FusedOperands, has_counts: bool, occupancy: Occupancy
) -> tuple[GemmParams, int]:
    cluster, groups, limit = kernel.cluster, problem.batches[1], problem.limit
    rows, columns = kernel.config.tile[0] * cluster.shape[0], kernel.out_columns * cluster.shape[1]
    tiles_m, tiles_n = -(-problem.m // rows), -(-problem.n // columns)
    # In all groups together: the most tiles along M that any offsets can give, and about how many there will be.
    most = tiles_m * groups if problem.ragged == "k" or has_counts else min(limit, tiles_m + groups - 1)
    usual = most if problem.ragged == "k" else min(most, problem.expected // rows + groups // 2)
    if most * tiles_n >= 2**30:
        raise ValueError(f"This product may have {most * tiles_n} tiles, and the limit is 2^30. Split it.")
    slots = int(occupancy.clusters(cluster.size, kernel.ctas_per_sm))
    panel = min(kernel.config.panel or max(1, _PANEL_ROWS // rows), tiles_m)
    k_tiles, clears = -(-problem.k // kernel.tile_k), given.out is None
    schedule = GroupSchedule(
        groups, limit, 4 * given.offsets.stride(0), int(has_counts), tiles_m, tiles_n, k_tiles, panel, int(clears)
    )
    extents = [_extents(problem, kernel, side) for side in range(3)]
    is_short = problem.ragged == "m" and 2 * problem.expected <= groups * rows  # Each weight is then read once.
    strides, atoms = kernel_strides(problem), 0
    if kernel.tmem_scales and not has_counts:
        atoms = given.blocks_a.numel() // (ATOM_BYTES * -(-problem.k // kernel.tmem_scales.atom_depth))
    params = GemmParams(
        FAR if problem.ragged == "m" else problem.m,
        problem.n,
        extents[0],
        extents[1],
        extents[2] or extents[0],
        strides.out,
        tuple(strides.terms),
        schedule,  # type: ignore[arg-type]
        ctas=(slots if clears else min(slots, most * tiles_n)) * cluster.size,
        cluster_splits=1,
        prefetch=(Prefetch(0, 1),) * 2,
        policies=(EVICT_NORMAL, EVICT_FIRST if is_short else EVICT_NORMAL),
        blocks=block_extents(problem, kernel, (1, groups), atoms),
    )
    return params, _COUNTER_BYTES if is_dynamic(usual * tiles_n / slots, is_short) else 0


def is_dynamic(waves: float, is_short: bool) -> bool:
    """Whether to hand out tiles by a counter. Short groups' tiles all cost the same, so they need none."""
    return waves >= _DYNAMIC_WAVES and not is_short


def _extents(problem: FusedProblem, kernel: Any, side: int) -> Any:
    """Of the descriptor of A, B or the output, or None if there is none. See `windows` for those that have one."""
    plan, name = kernel.plans[side], ("a", "b", "out")[side]
    if plan is None:
        return None
    view: View = getattr(problem.views, name)
    shape, strides = [*problem.extents(name), *problem.batches], list(view.strides)
    if kernel.windows[side]:
        if strides[2] * view.element_bytes >= MAX_PITCH:
            raise ValueError(f"The rows of {name} are {strides[2]} elements apart, which is too far. Pass a copy.")
        shape[problem.ragged == "k"] = FAR
        shape, strides = [*shape, FAR + 1], [*strides, MAX_PITCH // view.element_bytes - strides[2]]
    return MapExtents.of(plan.check(tuple(shape), tuple(strides), view.misalignment))
