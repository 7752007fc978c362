"""The launch of a grouped, gated or quantising product. Each tensor is checked against the kernel's plan here."""

import operator
from typing import Any, NamedTuple

from cutekit._kernels.gemm.base import GemmConfig, GemmParams, Prefetch
from cutekit._kernels.gemm.fused import FusedParams
from cutekit._kernels.gemm.groups import GroupSchedule
from cutekit._kernels.gemm.operands import FUSED_NAMES, UP_TWINS, FusedOperands
from cutekit._kernels.gemm.windows import FAR, MAX_PITCH
from cutekit._kernels.quantize.formats import ATOM_BYTES
from cutekit.device.epilogue import Strides
from cutekit.device.tma import EVICT_FIRST, EVICT_NORMAL, MapExtents
from cutekit.ops._call_path import Launch
from cutekit.ops.gemm._launch import CheckedMap, Launcher, block_extents, kernel_strides, launch_of
from cutekit.ops.gemm._problem import View
from cutekit.ops.gemm.fused._problem import FusedProblem
from cutekit.ops.gemm.heuristics import kernel_for
from cutekit.runtime import Occupancy

_PANEL_ROWS = 2048
_COUNTER_BYTES = 16
_DYNAMIC_WAVES = 3  # With fewer, handing tiles out by a counter does not repay the launch that resets it.
MAX_GATHERED = 2**31 - 1  # rows of `a`, and bytes from one to the next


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
        launcher = GroupedLauncher(problem, kernel, Routing.of(given, has_counts), occupancy)
        params, workspace = launcher.params(problem.m, problem.expected)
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
    if max(a.shape[0], row_bytes, strides.a.row, strides.scale_a.row) > MAX_GATHERED:
        raise ValueError(
            f"a has shape {tuple(a.shape)} and strides {a.stride()}. To be gathered it needs fewer than 2^31 rows, "
            "under 2 GiB apart, and so does scale_a. Split it."
        )
    *group, row = (stride * index.element_size() for stride in index.stride())
    return Strides(row, 0, row, sum(group)), strides.a.row, a.shape[0], row_bytes


class Routing(NamedTuple):
    """What a grouped launch needs of the caller's tensors: the bytes between offsets, and those of `blocks_a`."""

    stride: int
    has_counts: bool
    clears: bool
    blocks_bytes: int

    @classmethod
    def of(cls, given: FusedOperands, has_counts: bool) -> "Routing":
        blocks_bytes = 0 if given.blocks_a is None else given.blocks_a.numel()
        return cls(4 * given.offsets.stride(0), has_counts, given.out is None, blocks_bytes)


class GroupedLauncher:
    """A grouped kernel's params for a problem, which is checked against its plans once, and for one with other rows."""

    def __init__(self, problem: FusedProblem, kernel: Any, routing: Routing, occupancy: Occupancy) -> None:
        self.kernel, self._problem, self._routing, cluster = kernel, problem, routing, kernel.cluster
        self._tile = kernel.config.tile[0] * cluster.shape[0], kernel.out_columns * cluster.shape[1]
        self._ctas, self._slots = cluster.size, int(occupancy.clusters(cluster.size, kernel.ctas_per_sm))
        self._k_tiles, strides, atoms = -(-problem.k // kernel.tile_k), kernel_strides(problem), 0
        self._strides = strides.out, tuple(strides.terms)
        self._maps = [_map(problem, kernel, side) for side, plan in enumerate(kernel.plans) if plan]
        if kernel.tmem_scales and not routing.has_counts:
            atoms = routing.blocks_bytes // (ATOM_BYTES * -(-problem.k // kernel.tmem_scales.atom_depth))
        self._blocks = block_extents(problem, kernel, (1, problem.batches[1]), atoms)

    def params(self, m: int, expected: int) -> tuple[GemmParams, int]:
        """The kernel's params, and the bytes of workspace that it needs."""
        problem, routing, slots, (rows, columns) = self._problem, self._routing, self._slots, self._tile
        groups, along_k = problem.batches[1], problem.ragged == "k"
        limit, tiles_m, tiles_n = problem.k if along_k else m, -(-m // rows), -(-problem.n // columns)
        # In all groups together: the most tiles along M that any offsets can give, and about how many there will be.
        most = tiles_m * groups if along_k or routing.has_counts else min(limit, tiles_m + groups - 1)
        usual = most if along_k else min(most, expected // rows + groups // 2)
        if most * tiles_n >= 2**30:
            raise ValueError(f"This product may have {most * tiles_n} tiles, and the limit is 2^30. Split it.")
        panel = min(self.kernel.config.panel or max(1, _PANEL_ROWS // rows), tiles_m)
        offsets = groups, limit, routing.stride, int(routing.has_counts)
        schedule = GroupSchedule(*offsets, tiles_m, tiles_n, self._k_tiles, panel, int(routing.clears))
        is_short = not along_k and 2 * expected <= groups * rows  # Each weight is then read once.
        a, b, *out = [each.with_extents(limit + 1) for each in self._maps]
        params = GemmParams(
            m if along_k else FAR,
            problem.n,
            a,
            b,
            out[0] if out else a,
            *self._strides,
            schedule,  # type: ignore[arg-type]
            ctas=(slots if routing.clears else min(slots, most * tiles_n)) * self._ctas,
            cluster_splits=1,
            prefetch=(Prefetch(0, 1),) * 2,
            policies=(EVICT_NORMAL, EVICT_FIRST if is_short else EVICT_NORMAL, EVICT_NORMAL),
            blocks=self._blocks,
        )
        return params, _COUNTER_BYTES if is_dynamic(usual * tiles_n / slots, is_short) else 0


def is_dynamic(waves: float, is_short: bool) -> bool:
    """Whether to hand out tiles by a counter. Short groups' tiles all cost the same, so they need none."""
    return waves >= _DYNAMIC_WAVES and not is_short


def _map(problem: FusedProblem, kernel: Any, side: int) -> CheckedMap:
    """The descriptor of A, B or the output, whose first batch mode is where a group ends. See `windows`."""
    plan, name = kernel.plans[side], ("a", "b", "out")[side]
    view: View = getattr(problem.views, name)
    shape, strides = [*problem.extents(name), *problem.batches], list(view.strides)
    if kernel.windows[side]:
        if strides[2] * view.element_bytes >= MAX_PITCH:
            raise ValueError(f"The rows of {name} are {strides[2]} elements apart, which is too far. Pass a copy.")
        shape[problem.ragged == "k"] = FAR
        shape, strides = [*shape, FAR + 1], [*strides, MAX_PITCH // view.element_bytes - strides[2]]
    descriptor = plan.check(tuple(shape), tuple(strides), view.misalignment)
    return CheckedMap(MapExtents.of(descriptor), [(plan._scheme.basis[2][0], 0)])
