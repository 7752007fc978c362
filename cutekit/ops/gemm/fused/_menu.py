"""The few kernels that a grouped, gated or quantising product chooses from, and what each should cost.

The menu depends on everything but the number of rows. Blackwell's was never timed, and borrows Hopper's rates.
"""

import math
from typing import Any, NamedTuple

from cutekit import gemm_sm90, gemm_sm100
from cutekit._kernels.gemm.base import GemmConfig
from cutekit.device.mma import WGMMA_ROWS
from cutekit.ops.gemm.fused._problem import FusedProblem
from cutekit.ops.gemm.heuristics import Candidate, kernel_for
from cutekit.runtime import Occupancy, Target

_DOWN, _ACROSS = (2, 1), (1, 2)
_Hopper = gemm_sm90.Config


class Rates(NamedTuple):
    """In microseconds, or fractions. A step is 128 bytes along K."""

    launch: float = 3.28
    mma: float = 2.36e-5  # for each accumulator in each step, at the power limit
    line: float = 2.46e-4  # added for each 128 bytes that an SM requests
    tile: float = 0.515  # for each tile
    store: float = 2.2e-5  # for each accumulator of a finished tile
    gate: float = 1e-4  # added to that for a dense product's gate, over the warpgroups that share the work
    pingpong: float = 0.0673  # fraction of those which ping-pong does not hide
    delivery: float = 1.61e-3  # for each 128 bytes that arrive in one SM
    memory: float = 3.15e-7  # for each byte of DRAM traffic
    shallow: float = 0.0543  # fraction by which DRAM is slower when a stage is only one step deep
    wide: float = 0.0217  # the same for each 128 columns of a tile, since wide tiles leave a longer tail
    blend: float = 4.66  # The time is a p-norm of the bounds, with this p.


RATES = Rates()


def menu(problem: FusedProblem, target: Target) -> list[GemmConfig]:
    """Every configuration that `candidates` can return for this product, with any number of rows."""
    listed = _hopper(problem) if target.family == "sm90" else _blackwell(problem)
    fitting, errors = [], []
    for config in listed:
        try:
            kernel = kernel_for(problem, config)
            fitting.append((kernel.shared_bytes and kernel.may_spill, config))
        except ValueError as error:  # Some tiles do not suit some epilogues or majors.
            errors.append(error)
    if not fitting:
        raise errors[0]
    return [config for spills, config in fitting if not spills] or [fitting[-1][1]]


def _hopper(problem: FusedProblem) -> list[GemmConfig]:
    spec = problem.spec(128 * problem.halves)
    shared = (1, 1) if problem.gather else _ACROSS if problem.ragged == "m" else _DOWN
    if problem.out.element_bytes == 1:  # A warp must hold 128 columns of the result.
        width = 128 * problem.halves
        return [_Hopper((128, 256), cluster=shared), _Hopper((64, width), warpgroups=1)]
    deep = None if spec.promote or spec.a.major == 0 else 256 // problem.a.element_bytes
    short = [_Hopper((64, columns), deep, warpgroups=1) for columns in (128, 64)]
    wide, square = (_Hopper((128, columns), cluster=shared) for columns in (256, 128))
    if spec.promote:
        return [wide, square, *short]
    pingpong = _Hopper((192, 128) if shared == _ACROSS else (128, 192), cluster=shared, pingpong=True)
    if problem.ragged is None:
        short.append(_Hopper((64, 224), warpgroups=1))
    return [wide, pingpong, square, *short]


def _blackwell(problem: FusedProblem) -> list[GemmConfig]:
    tiles = [(128, 128), (64, 128)] if problem.spec(128).promote else [(128, 256), (128, 128), (64, 128)]
    if problem.out.element_bytes == 1:
        tiles = [(rows, 128 * problem.halves) for rows in (128, 64)]
    is_large = problem.ragged is None and tiles[0][1] == 256
    pairs = [gemm_sm100.Config(tiles[0], cluster=_DOWN, pair=True, clc=is_large)] * (not problem.gather)
    return [*pairs, *map(gemm_sm100.Config, tiles)]


def candidates(problem: FusedProblem, target: Target) -> list[Candidate]:
    """The menu with each entry's expected time, best first."""
    found = (estimate(problem, config, target.occupancy) for config in menu(problem, target))
    return sorted(found, key=lambda candidate: candidate.microseconds)


def nominal_rows(m: int) -> int:
    """M as the estimate sees it, so that neighbouring M share a choice. Every tile's rows are a multiple of 64."""
    step = 16 if m <= WGMMA_ROWS else WGMMA_ROWS
    return -(-m // step) * step


def nominal_total(rows: int) -> int:
    """The same for the rows of all groups together, which it rounds to four bits."""
    step = 1 << max(rows.bit_length() - 4, 0)
    return (rows + step // 2) // step * step


def _groups(problem: FusedProblem, rows: int) -> tuple[float, float, float, float]:
    """Products with work to do; and in each, its tiles along M, the rows that they multiply, and its K."""
    if problem.ragged is None:
        tiles = -(-problem.m // rows)
        return problem.batch_count, tiles, tiles * rows, problem.k
    groups, total = problem.batches[1], max(1, nominal_total(problem.expected))
    if problem.ragged == "k":
        tiles = -(-problem.m // rows)
        return groups, tiles, tiles * rows, total / groups + WGMMA_ROWS / 2
    busy = min(total, groups * -math.expm1(-total / groups))
    each = total / busy  # The sizes vary, so on average half of the last tile or block is empty.
    return busy, max(1.0, each / rows + 0.5), WGMMA_ROWS * max(1.0, each / WGMMA_ROWS + 0.5), problem.k


def estimate(problem: FusedProblem, config: Any, occupancy: Occupancy, rates: Rates = RATES) -> Candidate:
    """The expected time of one configuration."""
    (rows, columns), (ctas_m, ctas_n), size = config.tile, config.cluster, problem.a.element_bytes
    products, tiles_m, multiplied, depth = _groups(problem, rows * ctas_m)
    width, steps = problem.n * problem.halves, max(1.0, depth * size / 128)
    tiles = products * tiles_m * -(-width // (columns * ctas_n))
    slots = int(occupancy.clusters(ctas_m * ctas_n))
    is_even = problem.ragged is None or problem.ragged == "m" and tiles_m == 1
    waves = math.ceil(tiles / slots) if is_even else max(1.0, tiles / slots + 0.5)
    real_rows = nominal_total(problem.expected) / products if problem.ragged == "m" else nominal_rows(problem.m)
    own_rows = multiplied / tiles_m / ctas_m
    loaded = min(own_rows, max(16, real_rows)) if rows == WGMMA_ROWS else own_rows
    mma = own_rows * columns * rates.mma
    requests = (loaded / ctas_n + columns / ctas_m) * rates.line
    is_hidden = getattr(config, "pingpong", False) and waves >= 2
    has_gate = problem.halves == 2 and problem.ragged is None and isinstance(config, _Hopper)
    finish = rates.store + (rates.gate / config.warpgroups if has_gate else 0)
    store = loaded * columns * finish * (rates.pingpong if is_hidden else 1)
    moved = products * ((width + real_rows) * depth * size + real_rows * problem.n * problem.out.element_bytes)
    slowdown = 1 + rates.shallow * (config.tile_k is None) + rates.wide * columns / 128
    bounds = {
        "the tensor cores": waves * (steps * (mma + requests) + store + rates.tile),
        "each SM's loads": waves * steps * (loaded + columns) * rates.delivery,
        "memory": moved * rates.memory * slowdown,
    }
    total = rates.launch + sum(time**rates.blend for time in bounds.values()) ** (1 / rates.blend)
    reason = f"bound by {max(bounds, key=bounds.__getitem__)}; its tiles make {tiles / slots:.2f} waves"
    return Candidate(config, total, reason)
