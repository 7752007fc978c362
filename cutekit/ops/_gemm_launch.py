"""Binds a problem to a kernel, checking each tensor against its plan, so that later calls only pass addresses."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from torch import Tensor

from cutekit._gemm import MAX_CLUSTER, GemmConfig, GemmKernel, GemmSpec, Prefetch, Shape
from cutekit.device._epilogue import Strides
from cutekit.device._scheduler import NO_LAST_START, Schedule
from cutekit.device._tma import EVICT_FIRST, EVICT_NORMAL, MapExtents
from cutekit.ops._cost import OVERLAP_STEP, count_slots, is_padded
from cutekit.ops._gemm_problem import Problem, View
from cutekit.runtime import Target

_STREAMED_PREFETCH_BYTES = 96 * 1024  # for each CTA
_SHARED_PREFETCH_STEPS = 4
_PANEL_ROWS = 2048


@functools.cache
def _kernel(spec: GemmSpec, config: GemmConfig) -> GemmKernel:
    return config._kernel(spec)


def kernel_for(problem: Problem, config: GemmConfig) -> GemmKernel:
    """The kernel for a problem that is already transposed if `config` says so."""
    compiled = dataclasses.replace(config, swap=False, splits=1, reduce_in="workspace", panel=None)
    return _kernel(problem.spec(config.tile[1]), compiled)


@dataclass(frozen=True)
class Launch:
    """All of a launch but its addresses, alpha and beta."""

    target: Target
    function: Callable[..., None]
    shape: Any
    swap: bool
    workspace_bytes: int
    outer_offsets: Sequence[tuple[int, ...]]  # for each batch beyond the kernel's two, each address's increment

    @classmethod
    def bind(cls, problem: Problem, config: GemmConfig, target: Target) -> "Launch":
        """Checks, compiles and loads, but launches nothing."""
        problem = problem.transposed() if config.swap else problem
        kernel = kernel_for(problem, config)
        shape, workspace_bytes = arguments(problem, config, kernel, target.sm_count)
        return cls(
            target, target.load(kernel), tvm_ffi.convert(shape), config.swap, workspace_bytes, outer_offsets(problem)
        )

    def start(self, tensors: Sequence[Tensor | None], addresses: Sequence[int], alpha: float, beta: float) -> None:
        """`addresses` are those of a, b, scale_a, scale_b, c, bias and out, and 0 for any that is absent."""
        a, b, scale_a, scale_b, c, bias, out = addresses
        if self.swap:
            a, b, scale_a, scale_b = b, a, scale_b, scale_a
        arguments = a, b, out, scale_a, scale_b, c, bias, alpha, beta, self.shape
        self.target.launch_with_workspace(self.function, tensors, arguments, self.workspace_bytes)
        for offsets in self.outer_offsets:
            moved = *map(sum, zip(arguments, offsets, strict=False)), alpha, beta, self.shape
            self.target.launch_with_workspace(self.function, tensors, moved, self.workspace_bytes)


def outer_offsets(problem: Problem) -> list[tuple[int, ...]]:
    """For each launch after the first, how far each address has moved along the batch modes that kernels lack."""
    steps = [byte_strides(view, len(problem.batches))[4:] for view in problem.views]
    return [
        tuple(sum(i * step for i, step in zip(index, strides, strict=True)) for strides in steps)
        for index in itertools.product(*map(range, problem.batches[2:]))
    ][1:]


def arguments(problem: Problem, config: GemmConfig, kernel: GemmKernel, sm_count: int) -> tuple[Shape, int]:
    """The kernel's `Shape`, and the bytes of workspace that it needs."""
    cluster = kernel.cluster
    extents = [tile * ctas for tile, ctas in zip(config.tile, cluster.shape, strict=True)]
    tiles = -(-problem.m // extents[0]), -(-problem.n // extents[1])
    batches, k_tiles = (problem.batches[0], problem.batches[1]), -(-problem.k // kernel.tile_k)
    slots = int(count_slots(cluster.size, sm_count * kernel.ctas_per_sm))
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
    out_strides, *term_strides = (Strides(*byte_strides(view, 2)[:4]) for view in (problem.out, *problem.terms))
    read_once = tiles[1] == 1 < tiles[0], tiles[0] == 1 < tiles[1]
    policies = [EVICT_FIRST if once else EVICT_NORMAL for once in read_once]
    ctas = schedule.items if in_cluster else min(schedule.items, slots) * cluster.size
    if is_padded(ctas, splits, min(problem.m, problem.n), sm_count):
        ctas = int(count_slots(cluster.size, sm_count)) * cluster.size
    shape = Shape(
        problem.m,
        problem.n,
        a,
        b,
        out,
        out_strides,
        tuple(term_strides),
        schedule,
        ctas=ctas,
        cluster_splits=splits if in_cluster else 1,
        prefetch=(_prefetch(kernel.loads[0].plan, tiles[1]), _prefetch(kernel.loads[1].plan, tiles[0])),
        policies=(policies[0], policies[1]),
    )
    return shape, 0 if in_cluster else (schedule.items - schedule.whole) * cluster.size * kernel.partials.bytes


def _last_starts(problem: Problem, config: GemmConfig) -> list[int]:
    """Tiles at the edge move back inside, since TMA takes longer to fill a row with zeros than to load one."""
    axes = zip((problem.m, problem.n), config.tile, problem.can_overlap_tiles(), strict=True)
    return [
        -(-(extent - tile) // OVERLAP_STEP) * OVERLAP_STEP if can_overlap and extent >= tile else NO_LAST_START
        for extent, tile, can_overlap in axes
    ]


def _prefetch(plan: Any, readers: int) -> Prefetch:
    """For an operand each of whose tiles is read by `readers` clusters."""
    if readers == 1:
        return Prefetch(min(12, _STREAMED_PREFETCH_BYTES // plan.bytes_per_tile), 1)
    return Prefetch(_SHARED_PREFETCH_STEPS, 1 << readers.bit_length() - 1)


def _extents(plan: Any, view: View, shape: tuple[int, ...], store: bool = False) -> MapExtents:
    return MapExtents.of(plan.check(shape, view.strides[:4], view.misalignment, store=store))


def byte_strides(view: View | None, batch_modes: int) -> list[int]:
    """A view's strides in bytes, or zeros if it is absent."""
    return [0] * (2 + batch_modes) if view is None else [stride * view.element_bytes for stride in view.strides]
