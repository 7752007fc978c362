"""The launch of a TMA kernel for a problem. Each tensor is checked against the kernel's plan here."""

import itertools
from typing import Any, NamedTuple

from cutekit._kernels.gemm.base import GemmConfig, GemmKernel, GemmParams, Prefetch
from cutekit._kernels.gemm.operands import NAMES
from cutekit._kernels.gemm.tmem_scales import ATOM_ELEMENTS
from cutekit._kernels.quantize.formats import ATOM_ROWS
from cutekit.device.epilogue import Strides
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
_STREAMED_OUTPUT_BYTES = 64 << 20  # An output that Hopper's L2 cannot hold would only push the operands out.


def tma_launch(problem: Problem, config: GemmConfig, occupancy: Occupancy) -> Launch:
    """The launch of the architecture's own kernel. Nothing is compiled yet."""
    problem = problem.transposed() if config.swap else problem
    kernel = kernel_for(problem, config)
    params, workspace_bytes = Launcher(problem, kernel, occupancy).params(config, problem.m, problem.n)
    return launch_of(problem, kernel, params, workspace_bytes, config.swap)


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


def block_extents(problem: Problem, kernel: GemmKernel, batches: tuple[int, int], atoms: int = 0) -> tuple[Any, ...]:
    """The descriptors of any blocked scales. `atoms` counts A's rows of them, if that does not follow from M."""
    if (scales := kernel.tmem_scales) is None:
        return ()
    across, found = -(-problem.k // scales.atom_depth), []
    downs = atoms or -(-problem.m // ATOM_ROWS), -(-problem.n // ATOM_ROWS)
    for view, down in zip((problem.views.blocks_a, problem.views.blocks_b), downs, strict=True):
        steps = (stride // 2 * (extent > 1) for stride, extent in zip(view.strides[2:4], batches, strict=True))
        strides = 1, ATOM_ELEMENTS, ATOM_ELEMENTS * across, *steps
        found.append(scales.plan.check((ATOM_ELEMENTS, across, down, *batches), strides, view.misalignment))
    return tuple(map(MapExtents.of, found))


class Launcher:
    """A kernel's params for a problem, which is checked against its plans once, and for one with another M or N."""

    def __init__(self, problem: Problem, kernel: GemmKernel, occupancy: Occupancy) -> None:
        self.kernel, self._cluster, self._sm_count = kernel, kernel.cluster, occupancy.sm_count
        size, self._tile = self._cluster.size, (kernel.config.tile[0], kernel.out_columns)
        self._slots, self._padded_slots = (int(occupancy.clusters(size, ctas)) for ctas in (kernel.ctas_per_sm, 1))
        self._batches, self._k_tiles = (problem.batches[0], problem.batches[1]), -(-problem.k // kernel.tile_k)
        self._can_overlap, self._partial_bytes = problem.can_overlap_tiles(), kernel.partials.bytes
        self._can_reduce_in_cluster, self._least_splits = kernel.can_reduce_in_cluster, problem.least_splits
        self._tile_bytes = [load.matrix.bytes if load.matrix else load.plan.bytes_per_tile for load in kernel.loads]
        self._is_persistent, strides = kernel.is_persistent, kernel_strides(problem)
        self._strides = strides.out, tuple(strides.terms)
        plans = zip(("a", "b", "out"), (*(load.plan for load in kernel.loads[:2]), kernel.out_plan), strict=True)
        self._maps = [CheckedMap.checked(problem, name, plan) for name, plan in plans if plan]
        self._out_bytes = problem.out.element_bytes * problem.batch_count
        self._blocks = block_extents(problem, kernel, self._batches)

    def params(self, config: GemmConfig, m: int, n: int) -> tuple[GemmParams, int]:
        """The kernel's params, and the bytes of workspace that it needs."""
        shape, size, slots, batches = self._cluster.shape, self._cluster.size, self._slots, self._batches
        extents = self._tile[0] * shape[0], self._tile[1] * shape[1]
        tiles = -(-m // extents[0]), -(-n // extents[1])
        splits = min(max(config.splits, self._least_splits), self._k_tiles)
        in_cluster = config.reduce_in == "cluster" and 1 < splits <= config.splits
        if in_cluster and (not self._can_reduce_in_cluster or splits > MAX_CLUSTER):
            raise ValueError(
                f"{config} cannot add its splits within a cluster. That takes at most {MAX_CLUSTER} splits, no "
                'multicast, ping-pong or CLC, and stages that can hold the tile in float32. Use reduce_in="workspace".'
            )
        splits_all = in_cluster or self._least_splits > 1
        whole = 0 if splits_all else tiles[0] * tiles[1] * batches[0] * batches[1] // slots * slots
        axis = int(n < m)  # Panels of the smaller operand stay in L2 while the larger one streams past.
        # Neighbours in the order should also share the operand that a cluster does not, which takes a thinner panel.
        panel = config.panel or max(1, _PANEL_ROWS // (extents[axis] * shape[axis]))
        last_starts = list(map(_last_start, (m, n), config.tile, self._can_overlap))
        schedule = Schedule.of(tiles, self._k_tiles, batches, panel, axis, splits, whole, last_starts)

        ctas = schedule.items if in_cluster else min(schedule.items, slots) * size
        if not self._is_persistent:
            ctas = schedule.items * size
        elif is_padded(ctas, splits, min(m, n), self._sm_count):
            ctas = self._padded_slots * size
        is_large = m * n * self._out_bytes >= _STREAMED_OUTPUT_BYTES
        a, b, *out = [each.with_extents(m, n) for each in self._maps]
        params = GemmParams(
            m,
            n,
            a,
            b,
            out[0] if out else a,
            *self._strides,
            schedule,
            ctas=ctas,
            cluster_splits=splits if in_cluster else 1,
            prefetch=(_prefetch(self._tile_bytes[0], tiles[1]), _prefetch(self._tile_bytes[1], tiles[0])),
            policies=(_policy(*tiles), _policy(*tiles[::-1]), EVICT_FIRST if is_large else EVICT_NORMAL),
            blocks=self._blocks,
        )
        return params, 0 if in_cluster else (schedule.items - schedule.whole) * size * self._partial_bytes


class CheckedMap(NamedTuple):
    """An operand's checked descriptor. `places` pairs each dimension that may change with a place in `with_extents`."""

    extents: MapExtents
    places: list[tuple[int, int]]

    @classmethod
    def checked(cls, problem: Problem, name: str, plan: Any) -> "CheckedMap":
        """One whose M and N may change."""
        view, shape = getattr(problem.views, name), (*problem.extents(name), *problem.batches[:2])
        descriptor = plan.check(shape, view.strides[:4], view.misalignment, store=name == "out")
        modes = enumerate(problem.modes(name))
        return cls(MapExtents.of(descriptor), [(plan._scheme.basis[i][0], "mn".index(x)) for i, x in modes if x != "k"])

    def with_extents(self, *extents: int) -> MapExtents:
        dims = list(self.extents.global_dim)
        for dim, axis in self.places:
            dims[dim] = extents[axis]
        return MapExtents(tuple(dims), self.extents.global_strides)


def _last_start(extent: int, tile: int, can_overlap: bool) -> int:
    """Tiles at the edge move back inside, since TMA takes longer to fill a row with zeros than to load one."""
    return -(-(extent - tile) // OVERLAP_STEP) * OVERLAP_STEP if can_overlap and extent >= tile else NO_LAST_START


def _policy(tiles: int, readers: int) -> int:
    return EVICT_FIRST if readers == 1 < tiles else EVICT_NORMAL


def _prefetch(tile_bytes: int, readers: int) -> Prefetch:
    """For an operand each of whose tiles is read by `readers` clusters."""
    if readers == 1:
        return Prefetch(min(12, _STREAMED_PREFETCH_BYTES // tile_bytes), 1)
    return Prefetch(_SHARED_PREFETCH_STEPS, 1 << readers.bit_length() - 1)


def byte_strides(view: View | None, batch_modes: int) -> list[int]:
    """A view's strides in bytes, or zeros if it is absent."""
    return [0] * (2 + batch_modes) if view is None else [stride * view.element_bytes for stride in view.strides]
