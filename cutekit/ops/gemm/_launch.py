"""The launch of a TMA kernel for a problem. Each tensor is checked against the kernel's plan here."""

import itertools
from typing import Any

from cutekit._kernels.gemm.base import GemmConfig, GemmKernel, GemmParams, Prefetch
from cutekit._kernels.gemm.operands import NAMES
from cutekit.device.epilogue import Strides
from cutekit.device.pipeline import Load
from cutekit.device.scheduler import NO_LAST_START, Schedule
from cutekit.device.sync import MAX_CLUSTER
from cutekit.device.tma import EVICT_FIRST, EVICT_NORMAL, MapExtents
from cutekit.ops._call_path import Launch
from cutekit.ops.gemm._problem import Problem, View
from cutekit.ops.gemm.heuristics import OVERLAP_STEP, is_padded, kernel_for
from cutekit.runtime import Occupancy

_STREAMED_PREFETCH_BYTES = 96 * 1024  # for each CTA
_SHARED_PREFETCH_STEPS = 4
_PANEL_ROWS = 2048


def tma_launch(problem: Problem, config: GemmConfig, occupancy: Occupancy) -> Launch:
    """The launch of the architecture's own kernel. Nothing is compiled yet."""
    problem = problem.transposed() if config.swap else problem
    kernel = kernel_for(problem, config)
    return launch_of(problem, kernel, *gemm_params(problem, config, kernel, occupancy), swap=config.swap)


def launch_of(problem: Problem, kernel: Any, params: Any, workspace_bytes: int, swap: bool) -> Launch:
    """`problem` is the transposed one if `swap`. Kernels have two batch modes, so any others take more launches."""
    steps = [byte_strides(view, len(problem.batches))[4:] for view in problem.views]
    offsets = [
        tuple(sum(i * step for i, step in zip(index, strides, strict=True)) for strides in steps)
        for index in itertools.product(*map(range, problem.batches[2:]))
    ]
    return Launch(kernel, params, workspace_bytes, NAMES.swapped() if swap else None, offsets if offsets[1:] else ())


def kernel_strides(problem: Problem) -> Any:
    """Each operand's strides, as the kernels take them."""
    return problem.views._make(Strides(*byte_strides(view, 2)[:4]) for view in problem.views)


def gemm_params(
    problem: Problem, config: GemmConfig, kernel: GemmKernel, occupancy: Occupancy
) -> tuple[GemmParams, int]:
    """The kernel's params, and the bytes of workspace that it needs."""
    cluster = kernel.cluster
    extents = config.tile[0] * cluster.shape[0], kernel.out_columns * cluster.shape[1]
    tiles = -(-problem.m // extents[0]), -(-problem.n // extents[1])
    batches, k_tiles = (problem.batches[0], problem.batches[1]), -(-problem.k // kernel.tile_k)
    slots = int(occupancy.clusters(cluster.size, kernel.ctas_per_sm))
    splits = min(config.splits, k_tiles)
    in_cluster = config.reduce_in == "cluster" and splits > 1
    if in_cluster and (not kernel.can_reduce_in_cluster or splits > MAX_CLUSTER):
        raise ValueError(
            f"{config} cannot add its splits within a cluster. That takes at most {MAX_CLUSTER} splits, no multicast, "
            'no ping-pong, and stages that can hold the tile in float32. Use reduce_in="workspace".'
        )
    whole = 0 if in_cluster else tiles[0] * tiles[1] * batches[0] * batches[1] // slots * slots
    axis = int(problem.n < problem.m)  # Panels of the smaller operand stay in L2 while the larger one streams past.
    # Neighbours in the order should also share the operand that a cluster does not, which takes a thinner panel.
    panel = config.panel or max(1, _PANEL_ROWS // (extents[axis] * cluster.shape[axis]))
    schedule = Schedule.of(tiles, k_tiles, batches, panel, axis, splits, whole, _last_starts(problem, config))

    a = _extents(kernel.loads[0].plan, problem.a, (problem.m, problem.k, *batches))
    b = _extents(kernel.loads[1].plan, problem.b, (problem.n, problem.k, *batches))
    out = _extents(kernel.out_plan, problem.out, (problem.m, problem.n, *batches), store=True) if kernel.out_plan else a
    read_once = tiles[1] == 1 < tiles[0], tiles[0] == 1 < tiles[1]
    policies = [EVICT_FIRST if once else EVICT_NORMAL for once in read_once]
    ctas = schedule.items if in_cluster else min(schedule.items, slots) * cluster.size
    if is_padded(ctas, splits, min(problem.m, problem.n), occupancy.sm_count):
        ctas = int(occupancy.clusters(cluster.size)) * cluster.size
    strides = kernel_strides(problem)
    params = GemmParams(
        problem.m,
        problem.n,
        a,
        b,
        out,
        strides.out,
        tuple(strides.terms),
        schedule,
        ctas=ctas,
        cluster_splits=splits if in_cluster else 1,
        prefetch=(_prefetch(kernel.loads[0], tiles[1]), _prefetch(kernel.loads[1], tiles[0])),
        policies=(policies[0], policies[1]),
    )
    return params, 0 if in_cluster else (schedule.items - schedule.whole) * cluster.size * kernel.partials.bytes


def _last_starts(problem: Problem, config: GemmConfig) -> list[int]:
    """Tiles at the edge move back inside, since TMA takes longer to fill a row with zeros than to load one."""
    axes = zip((problem.m, problem.n), config.tile, problem.can_overlap_tiles(), strict=True)
    return [
        -(-(extent - tile) // OVERLAP_STEP) * OVERLAP_STEP if can_overlap and extent >= tile else NO_LAST_START
        for extent, tile, can_overlap in axes
    ]


def _prefetch(load: Load, readers: int) -> Prefetch:
    """For an operand each of whose tiles is read by `readers` clusters."""
    size = load.matrix.bytes if load.matrix else load.plan.bytes_per_tile
    if readers == 1:
        return Prefetch(min(12, _STREAMED_PREFETCH_BYTES // size), 1)
    return Prefetch(_SHARED_PREFETCH_STEPS, 1 << readers.bit_length() - 1)


def _extents(plan: Any, view: View, shape: tuple[int, ...], store: bool = False) -> MapExtents:
    return MapExtents.of(plan.check(shape, view.strides[:4], view.misalignment, store=store))


def byte_strides(view: View | None, batch_modes: int) -> list[int]:
    """A view's strides in bytes, or zeros if it is absent."""
    return [0] * (2 + batch_modes) if view is None else [stride * view.element_bytes for stride in view.strides]
