"""Hopper's menu of GEMM kernels, and the dozen of them that suit a product."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cutekit.gemm_sm90 import Config
from cutekit.ops.gemm._problem import Problem
from cutekit.ops.gemm.heuristics._common import Candidate, kernel_for
from cutekit.ops.gemm.heuristics._sm90_model import LIMITS, Kernels, estimate
from cutekit.runtime import Occupancy
from cutekit.runtime._occupancy import typical_occupancy

_DOWN, _ACROSS, _SQUARE = (2, 1), (1, 2), (2, 2)
_KERNELS_FOR_ALL_M = 12
_TYPICAL_M = np.array([8, 16, 32, 48, *(m << shift for shift in range(7) for m in (64, 80, 96, 112)), 8192, 16384])
_M_STEP, _PAGE = 16, 64  # `chooser` fills its table for this many steps of M at a time.
_NARROW = 64
_WORKSPACE_TOLL = 0.25  # µs that a workspace must save on the GPU, since it costs the host about 4 a call


def _tiles(rows: int, widths: Sequence[int], cluster: tuple[int, int] = (1, 1), **fields: int) -> list[Config]:
    teams = {} if fields.get("pingpong") or rows not in (64, 192) else {"warpgroups": rows // 64}
    return [Config((rows, width), cluster=cluster, **teams, **fields) for width in widths]  # type: ignore[arg-type]


# By the operands' bytes. Tiles are finer across than down, so the swapped ones are those that fit an odd M.
MENUS = {
    2: (
        *_tiles(128, (192, 208), _DOWN, pingpong=True),
        *_tiles(128, (128,), _ACROSS, pingpong=True),
        *_tiles(192, (128,), _ACROSS, pingpong=True),
        *_tiles(256, (128,), _ACROSS),
        *_tiles(192, (128, 160, 176), _DOWN),
        *_tiles(192, (96, 160, 192), _ACROSS),
        *_tiles(128, (80, 96, 112, 128, 144, 160, 176, 208, 224, 256), _DOWN),
        *_tiles(128, (112, 128, 192, 224), _ACROSS),
        *_tiles(128, (64,), (1, 4)),
        *_tiles(128, (112,), _SQUARE),
        *_tiles(128, (96,), (3, 1)),
        *_tiles(64, (96, 144), (3, 1), tile_k=128),
        *_tiles(64, (64, 80, 128, 144), _DOWN, tile_k=128),
        *_tiles(64, (128,), _ACROSS, tile_k=128),
        *_tiles(64, (128,), _SQUARE, tile_k=128),
        *_tiles(64, (48, 80, 112, 128), tile_k=128),
        *_tiles(128, (160,), _ACROSS, swap=True, pingpong=True),
        *_tiles(192, (112,), _ACROSS, swap=True, pingpong=True),
        *_tiles(192, (48, 80), _ACROSS, swap=True),
        *_tiles(128, (144,), _DOWN, swap=True),
        *_tiles(128, (48, 112), _ACROSS, swap=True),
        *_tiles(128, (80, 96), _SQUARE, swap=True),
        *_tiles(64, (80,), _DOWN, swap=True, tile_k=128),
        *_tiles(64, (48, 80), _ACROSS, swap=True, tile_k=128),
        *_tiles(64, (64,), _SQUARE, swap=True, tile_k=128),
        *_tiles(64, (16, 32, 64), swap=True, tile_k=128),
        *_tiles(128, (32,), swap=True, tile_k=128),
    ),
    1: (
        *_tiles(256, (128,), _ACROSS),
        *_tiles(192, (128,), _DOWN),
        *_tiles(192, (128,), _ACROSS),
        *_tiles(128, (64, 96, 128, 144, 160), _DOWN),
        *_tiles(128, (128, 192), _ACROSS),
        *_tiles(64, (64, 80, 128), _DOWN),
        *_tiles(64, (32, 48, 80, 96)),
        *_tiles(192, (80,), _ACROSS, swap=True),
        *_tiles(128, (160,), _DOWN, swap=True),
        *_tiles(128, (48, 80, 96, 160), _ACROSS, swap=True),
        *_tiles(64, (16, 32), swap=True),
    ),
}


def _ways(kernels: Kernels, m: np.ndarray, occupancy: Occupancy) -> tuple[np.ndarray, np.ndarray]:
    """The splits to try: none; two ways within a cluster; and a few through the workspace. An impossible one is 1."""
    tiles, slots = kernels.tiles(m), occupancy.clusters(kernels.ctas)
    most = np.clip(slots // np.where(tiles % slots, tiles % slots, slots), 1, np.maximum(1, kernels.steps // 4))
    within = [np.where((kernels.ctas == 1) & (tiles < slots), np.minimum(most, count), 1) for count in (2, 4)]
    splits = np.concatenate([np.ones_like(most), *within, most, np.ceil(most / 2), np.minimum(most, 4)], axis=-1)
    return splits, np.isin(np.arange(splits.shape[-1]), (1, 2))


def _dozen(problem: Problem, menu: tuple[Config, ...], occupancy: Occupancy) -> tuple[Config, ...]:
    """Greedily picks the kernels that together give the least geometric mean time over the typical values of M."""
    kernels, m = Kernels.of(problem, menu), _TYPICAL_M.astype(float)[:, None, None]
    times, _ = estimate(kernels, m, *_ways(kernels, m, occupancy), occupancy)
    logs, chosen = np.log(times.min(-1)), list[int]()
    best = np.full((len(logs), 1), np.inf)
    for _ in range(_KERNELS_FOR_ALL_M):
        totals = np.minimum(best, logs).sum(0)
        totals[chosen] = np.inf
        chosen.append(int(totals.argmin()))
        best = np.minimum(best, logs[:, chosen[-1], None])
    return tuple(menu[i] for i in chosen)


@functools.cache
def _oriented(size: int, transposed: bool, tall: bool, can_swap: bool) -> tuple[Config, ...]:
    """A narrow swapped tile lies along the shorter side. For any other, `swap` is relative to the output's major."""
    menu = (c for c in MENUS[size] if can_swap or _is_narrow(c) or not c.swap)
    return tuple(dataclasses.replace(c, swap=not tall if _is_narrow(c) else c.swap != transposed) for c in menu)


def _is_narrow(config: Config) -> bool:
    return config.swap and config.cluster == (1, 1) and config.tile[1] <= _NARROW


@functools.lru_cache(maxsize=256)
def _offered(problem: Problem, occupancy: Occupancy, whole_menu: bool) -> tuple[tuple[Config, ...], Kernels]:
    """The kernels that suit a problem whose M has been made a typical one, and what the model needs of them."""
    transposed = problem.out.is_column_major
    upright = problem.transposed() if transposed else problem
    # A wide swapped tile needs TMA to store it, and would have a block scale for each of its columns.
    can_swap = upright.store(tile_columns=128) == "tma" and problem.out.element_bytes == 2 and not problem.scale_rows
    size = 1 if problem.spec(128).promote else problem.a.element_bytes  # FP8's tiles leave room for promotion.
    oriented = _oriented(size, transposed, problem.n <= _NARROW, can_swap)
    seen = problem, problem.transposed()
    menu = tuple(c for c in oriented if not kernel_for(seen[c.swap], c).may_spill)
    menu = menu if whole_menu else _dozen(problem, menu, occupancy)
    return menu, Kernels.of(problem, menu)


@functools.cache
def _split(config: Config, splits: int, in_cluster: bool) -> Config:
    return dataclasses.replace(config, splits=splits, reduce_in="cluster" if in_cluster else "workspace")


def _offered_for(problem: Problem, occupancy: Occupancy, whole_menu: bool) -> tuple[tuple[Config, ...], Kernels]:
    # Along a column-major output, whether M ends on 16 bytes decides how it is stored.
    typical_m = int(_TYPICAL_M[-1]) + problem.out.is_column_major * bool(problem.m * problem.out.element_bytes % 16)
    typical_card = typical_occupancy("sm90", occupancy.sm_count)  # so that a cache warmed without a GPU serves any
    views = problem.views
    if scale := views.scale_a:  # Its pitch may follow M, and no kernel depends on it.
        views = views._replace(scale_a=scale._replace(strides=tuple(min(stride, 1) for stride in scale.strides)))
    return _offered(dataclasses.replace(problem, m=typical_m, views=views), typical_card, whole_menu)


def _costs(kernels: Kernels, m: np.ndarray, occupancy: Occupancy) -> tuple[np.ndarray, ...]:
    """Along the last two axes, for each kernel and way to split K: the time, its limit, and that way."""
    splits, in_cluster = _ways(kernels, m, occupancy)
    in_cluster = in_cluster & (splits > 1)
    times, limits = estimate(kernels, m, splits, in_cluster, occupancy)
    return times + _WORKSPACE_TOLL * ((splits > 1) & ~in_cluster), limits, splits, in_cluster


def _rounded(m: int) -> int:
    """Tiles come in steps of 16, so the model ranks them for M rounded up to that, which makes its choices a table."""
    return m if m == 1 else -(-m // _M_STEP) * _M_STEP


def candidates(problem: Problem, occupancy: Occupancy, whole_menu: bool = False) -> Iterator[Candidate]:
    """Each useful split of the dozen kernels that suit this N and K. They are the same for every M."""
    (menu, kernels), m = _offered_for(problem, occupancy, whole_menu), np.array(_rounded(problem.m), float)
    waves = (kernels.tiles(m) * kernels.ctas / occupancy.sm_count).ravel().tolist()
    for listed, count, *ways in zip(menu, waves, *(x.tolist() for x in _costs(kernels, m, occupancy)), strict=True):
        for time, limit, splits, in_cluster in dict.fromkeys(zip(*ways, strict=True)):
            reason = f"bound by {LIMITS[limit]}; its tiles make {count:.2f} waves"
            yield Candidate(_split(listed, int(splits), in_cluster), time, reason)


def chooser(problem: Problem, occupancy: Occupancy) -> Callable[[int], Config]:
    """The best of `candidates` for each M over 1, if the output is row-major. It works out many at a time."""
    menu, kernels = _offered_for(problem, occupancy, False)

    @functools.cache
    def page(index: int) -> list[Config]:
        m = _M_STEP * (np.arange(1.0, _PAGE + 1) + index * _PAGE)
        times, _, splits, in_cluster = _costs(kernels, m[:, None, None], occupancy)
        best = np.arange(_PAGE), *np.unravel_index(times.reshape(_PAGE, -1).argmin(1), times.shape[1:])
        chosen = best[1].tolist(), splits[best].astype(int).tolist(), in_cluster[best].tolist()
        return [_split(menu[i], *way) for i, *way in zip(*chosen, strict=True)]

    def choose(m: int) -> Config:
        index, place = divmod((m - 1) // _M_STEP, _PAGE)
        return page(index)[place]

    return choose
