"""Hopper's menu of GEMM kernels, and a model of what each costs on any shape.

The model works on arrays, with an axis each for M, for the kernel and for the way that K is split.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cutekit._gemm import GemmSpec
from cutekit.gemm_sm90 import Config
from cutekit.ops._cost import STAGE_BYTES, Candidate, count_steps
from cutekit.ops._gemm_problem import Problem

_DOWN, _ACROSS = (2, 1), (1, 2)
_KERNELS_FOR_ALL_M = 12
_TYPICAL_M = np.array([8, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384])
_NARROW = 64


def _tiles(rows: int, widths: Sequence[int], cluster: tuple[int, int] = (1, 1), **fields: int) -> list[Config]:
    teams = {} if fields.get("pingpong") or rows not in (64, 192) else {"warpgroups": rows // 64}
    return [Config((rows, width), cluster=cluster, **teams, **fields) for width in widths]  # type: ignore[arg-type]


# By the operands' bytes. Clusters of four would leave a tenth of the SMs idle, since each must fit in one GPC.
MENUS = {
    2: (
        *_tiles(128, (128, 144, 160, 176, 192, 208), _DOWN, pingpong=True),
        *_tiles(128, (128, 192), _ACROSS, pingpong=True),
        *_tiles(192, (128,), _ACROSS, pingpong=True),
        *_tiles(128, (64, 80, 96, 112, 224, 256), _DOWN),
        *_tiles(128, (64, 80, 96, 112, 128, 256), _ACROSS),
        *_tiles(256, (128, 144, 160), _ACROSS),
        *_tiles(192, (96, 192), _DOWN),
        *_tiles(192, (96, 160), _ACROSS),
        *_tiles(64, (64, 128)),
        *_tiles(64, (16, 32, 64), swap=True, tile_k=128),
    ),
    1: (
        *_tiles(256, (128,), _ACROSS),
        *_tiles(192, (128,), _ACROSS),
        *_tiles(128, (80, 96, 128, 160, 192, 208), _DOWN),
        *_tiles(128, (128,), _ACROSS),
        *_tiles(128, (64,)),
        *_tiles(64, (64, 128)),
        *_tiles(64, (16, 32, 64), swap=True),
    ),
}


class Rates(NamedTuple):
    """The model's constants, in microseconds. `benchmarks/fit_cost_model.py` fits them, here on an H100."""

    launch: float = 1.34
    mma: float = 2.05e-05  # for an element of a tile, through a stage
    operand_row: float = 3.45e-05  # for a row of a stage that the tensor cores read
    cooperation: float = 0.0365  # the share that a stage takes longer without ping-pong
    step: float = 0.00182  # for a stage
    promotion: float = 0.125  # for a block of FP8 sums that a lone warpgroup waits for
    block_scales: float = 0.055  # for a stage of a 128×128 tile, from ncu's cycle counts
    request: float = 0.00065  # for a line of L2 that one SM asks for
    delivery: float = 0.000907  # for a row of a stage that arrives in one SM
    line: float = 1.13e-05  # for a line that L2 serves, to any SM
    cold_line: float = 4.87e-08  # more for a line of the larger operand in a lone wave, which has only just arrived
    operand_byte: float = 2.65e-07  # from memory
    shallow: float = 0.0582  # the share more that takes in stages of one line
    output_byte: float = 1.98e-09
    tile: float = 0.00402
    store: float = 2.2e-05  # for an element of a tile
    panel: float = 0.0909  # for a staged piece of a warp's strip
    cluster_reduce: float = 2.09
    cluster_byte: float = 2.19e-05  # of a tile's partial sums
    workspace_reduce: float = 2.02
    workspace_byte: float = 5.37e-07  # of all partial sums
    memory_blend: float = 3.26
    blend: float = 3.26  # Limits that are close add a little, so the largest is taken as a norm of this order.


RATES = Rates()
_LIMITS = ("memory", "the tensor cores", "each SM's requests", "each SM's loads", "L2", "the stores")
_STORE_SLOWDOWN = {"tma": 1, "rows": 2, "scatter": 6}


class Kernels(NamedTuple):
    """What the model needs of each configuration, apart from the extents."""

    swap: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    ctas_m: np.ndarray
    ctas_n: np.ndarray
    pingpong: np.ndarray
    warpgroups: np.ndarray
    a_lines: np.ndarray  # of L2, for 128 bytes of a tile
    b_lines: np.ndarray
    store_slowdown: np.ndarray
    is_shallow: np.ndarray

    @classmethod
    def of(cls, problem: Problem, configs: Sequence[Config]) -> "Kernels":
        """Each field is a column, with a row for each configuration."""
        seen = problem, problem.transposed()
        majors, rows = [p.majors() for p in seen], []
        for c in configs:
            sides = zip((seen[c.swap].a, seen[c.swap].b), majors[c.swap], c.tile, strict=True)
            lines = [
                _lines(view.strides[major == 0] * view.element_bytes, major, extent) for view, major, extent in sides
            ]
            slowdown = _STORE_SLOWDOWN[seen[c.swap].store(c.tile[1])]
            rows.append((c.swap, *c.tile, *c.cluster, c.pingpong, c.warpgroups, *lines, slowdown, c.tile_k is None))
        return cls(*np.array(rows, float).T[..., None])


def _lines(pitch: int, major: int | None, extent: int) -> float:
    """A box's row is a request if it starts on a line, and often two if not. Narrow panels have short rows."""
    span = np.gcd(2 * extent, STAGE_BYTES) if major == 0 else STAGE_BYTES
    return STAGE_BYTES / span + 1 - min(np.gcd(pitch, STAGE_BYTES), span) / span


def _norm(limits: np.ndarray, order: float) -> np.ndarray:
    largest = limits.max(0)
    return largest * ((limits / largest) ** order).sum(0) ** (1 / order)


def _count_tiles(problem: Problem, m: np.ndarray, kernels: Kernels) -> np.ndarray:
    down, across = np.where(kernels.swap, problem.n, m), np.where(kernels.swap, m, problem.n)
    cluster_rows, cluster_columns = kernels.rows * kernels.ctas_m, kernels.columns * kernels.ctas_n
    return np.ceil(down / cluster_rows) * np.ceil(across / cluster_columns) * problem.batch_count


def estimate(
    problem: Problem,
    m: np.ndarray,
    kernels: Kernels,
    splits: np.ndarray,
    in_cluster: np.ndarray,
    sm_count: int,
    rates: Rates = RATES,
) -> tuple[np.ndarray, np.ndarray]:
    """The expected microseconds if M were `m`, and the index of the limit that decides them."""
    _, rows, columns, ctas_m, ctas_n, pingpong, warpgroups, a_lines, b_lines, store_slowdown, is_shallow = kernels
    tiles, steps, size = _count_tiles(problem, m, kernels), count_steps(problem), problem.a.element_bytes
    waves, rest = np.divmod(tiles, np.where(ctas_m * ctas_n > 2, 120, sm_count) // (ctas_m * ctas_n))
    own_items, own_steps = waves + (rest > 0), waves * steps + (rest > 0) * np.ceil(steps / splits)

    step = rates.step + rates.mma * rows * columns + rates.operand_row * rows / 64 * (64 + columns)
    step = step * (1 + rates.cooperation * (1 - pingpong))
    if size == 1 and (problem.scale_rows or not problem.fast_accum):
        waits = rows / 64 / warpgroups**3  # Each warpgroup's blocks, less and less felt as others fill the gaps.
        step = step + rates.promotion * waits + rates.block_scales * bool(problem.scale_rows) * rows * columns / 128**2
    down, across = np.where(kernels.swap, problem.n, m), np.where(kernels.swap, m, problem.n)
    a_lines, b_lines = a_lines * np.minimum(rows, down) / ctas_n, b_lines * np.minimum(columns, across) / ctas_m
    a_is_larger = np.where(kernels.swap, problem.n > m, m > problem.n)
    cold_lines = np.where(a_is_larger, a_lines, b_lines) * (own_items == 1) * (m != problem.n)
    panels = rows / (64 * np.where(pingpong, 1, warpgroups)) * columns / np.gcd(columns.astype(int), 64)
    store = rates.tile + rates.store * rows * columns * store_slowdown + rates.panel * panels
    operands = (m + problem.n) * problem.k * size * rates.operand_byte
    out = m * problem.n * problem.out.element_bytes * rates.output_byte
    limits = np.stack(
        np.broadcast_arrays(
            (operands * (1 + rates.shallow * is_shallow) + out) * problem.batch_count,
            own_steps * step,
            own_steps * (a_lines + b_lines) * rates.request,
            own_steps * (rows + columns) * rates.delivery,
            tiles * ctas_m * ctas_n * steps * ((a_lines + b_lines) * rates.line + cold_lines * rates.cold_line),
            pingpong * (own_items - 1) * store / 2,
        )
    )
    total = rates.launch + _norm(np.stack([_norm(limits[1:], rates.blend), limits[0]]), rates.memory_blend)
    total += store * np.where(pingpong, splits == 1, own_items - (splits > 1))
    tile_bytes = rows * columns * 4
    through_cluster = rates.cluster_reduce + tile_bytes * rates.cluster_byte
    through_workspace = rates.workspace_reduce + rest * splits * ctas_m * ctas_n * tile_bytes * rates.workspace_byte
    return total + (splits > 1) * np.where(in_cluster, through_cluster, through_workspace), limits.argmax(0)


def _ways(problem: Problem, m: np.ndarray, kernels: Kernels, sm_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The splits to try: none; in two within a cluster; and a few through the workspace. An impossible one is 1."""
    tiles, ctas = _count_tiles(problem, m, kernels), kernels.ctas_m * kernels.ctas_n
    slots = np.where(ctas > 2, 120, sm_count) // ctas
    most = np.clip(slots // np.where(tiles % slots, tiles % slots, slots), 1, max(1, count_steps(problem) // 4))
    pair = np.where((ctas == 1) & (tiles < slots), np.minimum(most, 2), 1)
    splits = np.concatenate([np.ones_like(most), pair, most, np.ceil(most / 2), np.minimum(most, 4)], axis=-1)
    return splits, np.arange(splits.shape[-1]) == 1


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
    splits, in_cluster = _ways(problem, m, kernels, sm_count)
    times, limits = estimate(problem, m, kernels, splits, in_cluster, sm_count)
    tiles = _count_tiles(problem, m[0], kernels) * kernels.ctas_m * kernels.ctas_n
    for i in range(len(menu)) if whole_menu else _dozen(times[1:].min(-1)):
        ways = {(int(n), bool(n > 1 and in_cluster[j])): j for j, n in enumerate(splits[0, i])}
        for (count, is_in_cluster), j in ways.items():
            config = dataclasses.replace(menu[i], splits=count, reduce_in="cluster" if is_in_cluster else "workspace")
            reason = f"bound by {_LIMITS[limits[0, i, j]]}; its tiles make {tiles[i, 0] / sm_count:.2f} waves"
            yield Candidate(config, float(times[0, i, j]), reason)
