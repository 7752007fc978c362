"""Hopper's menu of GEMM kernels, and the dozen of them that suit a product."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from cutekit._gemm import GemmSpec
from cutekit.gemm_sm90 import Config
from cutekit.ops._cost import Candidate, count_slots
from cutekit.ops._gemm_problem import Problem
from cutekit.ops._model_sm90 import LIMITS, Kernels, estimate

_DOWN, _ACROSS = (2, 1), (1, 2)
_KERNELS_FOR_ALL_M = 12
_TYPICAL_M = np.array([8, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384])
_NARROW = 64


def _tiles(rows: int, widths: Sequence[int], cluster: tuple[int, int] = (1, 1), **fields: int) -> list[Config]:
    teams = {} if fields.get("pingpong") or rows not in (64, 192) else {"warpgroups": rows // 64}
    return [Config((rows, width), cluster=cluster, **teams, **fields) for width in widths]  # type: ignore[arg-type]


# By the operands' bytes.
MENUS = {
    2: (
        *_tiles(128, (128, 192, 208), _DOWN, pingpong=True),
        *_tiles(128, (128,), _ACROSS, pingpong=True),
        *_tiles(192, (128,), _ACROSS, pingpong=True),
        *_tiles(256, (128,), _ACROSS),
        *_tiles(192, (128, 160), _DOWN),
        *_tiles(192, (96, 160, 192), _ACROSS),
        *_tiles(128, (80, 96, 112, 128, 144, 160, 176, 224, 256), _DOWN),
        *_tiles(128, (112, 128, 192), _ACROSS),
        *_tiles(128, (64,), (1, 4)),
        *_tiles(128, (64,), (2, 2)),
        *_tiles(128, (96,), (3, 1)),
        *_tiles(64, (96, 144), (3, 1), tile_k=128),
        *_tiles(64, (64, 80, 96, 128, 160), _DOWN, tile_k=128),
        *_tiles(64, (128,), _ACROSS, tile_k=128),
        *_tiles(64, (48, 80, 112, 128), tile_k=128),
        *_tiles(64, (16, 32, 64), swap=True, tile_k=128),
        *_tiles(128, (32,), swap=True, tile_k=128),
    ),
    1: (
        *_tiles(256, (128,), _ACROSS),
        *_tiles(192, (128,), _DOWN),
        *_tiles(192, (96, 128), _ACROSS),
        *_tiles(128, (64, 96, 128, 160, 192), _DOWN),
        *_tiles(128, (128,), _ACROSS),
        *_tiles(64, (64, 80, 128), _DOWN),
        *_tiles(64, (32, 48, 80, 96, 128)),
        *_tiles(64, (16, 32), swap=True),
    ),
}


def _ways(kernels: Kernels, m: np.ndarray, sm_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The splits to try: none; two ways within a cluster; and a few through the workspace. An impossible one is 1."""
    tiles, slots = kernels.tiles(m), count_slots(kernels.ctas, sm_count)
    most = np.clip(slots // np.where(tiles % slots, tiles % slots, slots), 1, np.maximum(1, kernels.steps // 4))
    within = [np.where((kernels.ctas == 1) & (tiles < slots), np.minimum(most, count), 1) for count in (2, 4)]
    splits = np.concatenate([np.ones_like(most), *within, most, np.ceil(most / 2), np.minimum(most, 4)], axis=-1)
    return splits, np.isin(np.arange(splits.shape[-1]), (1, 2))


def _dozen(times: np.ndarray) -> list[int]:
    """Greedily, the kernels that together are fastest over the typical M, each of which counts by its logarithm."""
    logs, chosen = np.log(times), list[int]()
    best = np.full((len(logs), 1), np.inf)
    for _ in range(_KERNELS_FOR_ALL_M):
        totals = np.minimum(best, logs).sum(0)
        totals[chosen] = np.inf
        chosen.append(int(totals.argmin()))
        best = np.minimum(best, logs[:, chosen[-1], None])
    return chosen


@functools.cache
def _oriented(size: int, transposed: bool, tall: bool) -> tuple[Config, ...]:
    """A narrow tile lies along the shorter side; any other keeps the output's rows contiguous."""
    return tuple(dataclasses.replace(c, swap=not tall if c.swap else transposed) for c in MENUS[size])


def _has_room(config: Config, spec: GemmSpec) -> bool:
    """Whether the sums leave the registers that this epilogue needs in order not to spill."""
    epilogue, team = spec.epilogue, 1 if config.pingpong else config.warpgroups
    sums = config.tile[0] * config.tile[1] // (128 * team)
    if epilogue.reads_matrix and config.tile[0] > 64 * team:
        return False  # The compiler would keep every column's address from one block of rows for the next.
    return sums + epilogue.registers <= (160 if config.warpgroups == 3 else 240)


def candidates(problem: Problem, sm_count: int, whole_menu: bool = False) -> Iterator[Candidate]:
    """Each useful split of the dozen kernels that suit this N and K. M has no say in those, so it compiles no more."""
    transposed = 0 < problem.out.strides[0] < problem.out.strides[1]
    spec = (problem.transposed() if transposed else problem).spec(tile_columns=128)
    menu = [c for c in _oriented(problem.a.element_bytes, transposed, problem.n <= _NARROW) if _has_room(c, spec)]
    kernels, m = Kernels.of(problem, menu), np.array([problem.m, *_TYPICAL_M], float)[:, None, None]
    splits, in_cluster = _ways(kernels, m, sm_count)
    times, limits = estimate(kernels, m, splits, in_cluster, sm_count)
    tiles = kernels.tiles(m[0]) * kernels.ctas
    for i in range(len(menu)) if whole_menu else _dozen(times[1:].min(-1)):
        ways = {(int(n), bool(n > 1 and in_cluster[j])): j for j, n in enumerate(splits[0, i])}
        for (count, is_in_cluster), j in ways.items():
            config = dataclasses.replace(menu[i], splits=count, reduce_in="cluster" if is_in_cluster else "workspace")
            reason = f"bound by {LIMITS[limits[0, i, j]]}; its tiles make {tiles[i, 0] / sm_count:.2f} waves"
            yield Candidate(config, float(times[0, i, j]), reason)
