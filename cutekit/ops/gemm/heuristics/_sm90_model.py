"""What a Hopper GEMM kernel costs on any shape.

The model works on arrays, with an axis each for M, for the kernel and for the way that K is split.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cutekit._kernels.gemm.scale_products import ScaleProducts
from cutekit.gemm_sm90 import Config
from cutekit.ops.gemm._problem import Problem
from cutekit.ops.gemm.heuristics._common import (
    OVERLAP_STEP,
    STAGE_BYTES,
    count_steps,
    is_padded,
    kernel_for,
)
from cutekit.runtime import Occupancy

LIMITS = ("memory", "the tensor cores", "power", "each SM's requests", "each SM's loads", "L2", "the stores")
_STORE_SLOWDOWN = {"tma": 1, "columns": 1, "rows": 2, "scatter": 6}


class Rates(NamedTuple):
    """The model's constants, which `benchmarks/fit_cost_model.py` fits. Each is in microseconds or is a fraction."""

    launch: float = 1.31  # for every launch
    lengthwise: float = 0.479  # extra if clusters lie along the output's longer side, and so share the smaller operand
    mma: float = 2.09e-05  # for each accumulator, in each mainloop step
    power: float = 1.78e-05  # the same at the power limit, which all SMs share
    cooperation: float = 0.00708  # fraction by which a step is slower without ping-pong
    promotion: float = 0.0857  # for each 64 rows of FP8 accumulators that a lone warpgroup waits for and promotes
    block_scales: float = 0.00929  # for each step of a 128×128 tile whose columns straddle two block scales
    own_scales: float = 0.62  # fraction by which a step is slower if each row and each column has a scale
    scale_products: float = 0.33  # the same if an MMA multiplies those scales
    request: float = 0.000693  # for each L2 line that one SM requests
    empty_row: float = 0.00213  # for each row past the tensor's edge, which TMA fills with zeros
    neighbour: float = 0.654  # fraction by which requests are slower when both SMs of a TPC are busy
    delivery: float = 0.000863  # for each 128 bytes that arrive in one SM
    gpc_delivery: float = 0.000993  # the same when all the SMs of its GPC are busy
    readers: float = 0.0305  # fraction added to that for each doubling of the clusters that read the larger operand
    stage_row: float = 0.000748  # fraction added to both for each 128 bytes of a stage, since fewer large stages fit
    line: float = 9.98e-06  # for each line that L2 serves, to any SM
    operand_byte: float = 2.95e-07  # for each operand byte read from DRAM
    few_sms: float = 0.124  # fraction by which DRAM reads are slower when at most half of the SMs are busy
    shallow: float = 0.0553  # fraction by which they are slower when a stage is only 128 bytes deep along K
    shared: float = 0.367  # fraction of the larger operand that is read again for each doubling of its readers
    output_byte: float = 2.69e-07  # for each output byte of the last wave, whose store nothing hides
    store: float = 1.92e-05  # for each output element that a CTA stores
    transposing: float = 9.11e-06  # extra for each element that is stored by columns
    staging: float = 0.0566  # for each staging tile that a warp stores
    deferred: float = 0.402  # fraction of a store that is still exposed when it runs during the next tile's mainloop
    pingpong_staging: float = 0.106  # extra for a staging tile that is stored while the other warpgroup multiplies
    cluster_split: float = 0.771  # for each split that is reduced within a cluster
    cluster_byte: float = 7.53e-05  # for each byte of a tile's partial sums, in that reduction
    workspace: float = 1.06  # for the second kernel, which reduces splits through the workspace
    workspace_split: float = 0.00614  # for each split that it reduces
    workspace_tile_byte: float = 3.63e-05  # for each byte of one tile's partial sums
    workspace_byte: float = 3.35e-07  # for each byte of all partial sums
    lone_element: float = 2.67e-05  # for each element of a split tile whose rows are not contiguous in the output
    full_registers: float = 0.245  # if the GEMM holds all of an SM's registers, so that PDL cannot start the reduction
    memory_blend: float = 4.02  # The time is a p-norm of the DRAM bound and the rest, with this p.
    blend: float = 9.31  # The rest is a p-norm of the other bounds, so that those that are close add a little.


RATES = Rates()


class Kernels(NamedTuple):
    """What the model needs of a problem and of each configuration, apart from M and the splits."""

    n: np.ndarray
    steps: np.ndarray
    batches: np.ndarray
    out_bytes: np.ndarray  # in an element
    promotes: np.ndarray
    has_block_scales: np.ndarray
    swap: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    ctas_m: np.ndarray
    ctas_n: np.ndarray
    pingpong: np.ndarray
    warpgroups: np.ndarray
    a_lines: np.ndarray  # of L2, for 128 bytes of a tile
    b_lines: np.ndarray
    a_overlaps: np.ndarray
    b_overlaps: np.ndarray
    store_slowdown: np.ndarray
    by_columns: np.ndarray
    is_shallow: np.ndarray
    defers_store: np.ndarray
    uses_setmaxnreg: np.ndarray
    has_own_scales: np.ndarray
    has_scale_products: np.ndarray

    @classmethod
    def of(cls, problem: Problem, configs: Sequence[Config]) -> "Kernels":
        """Each field is a column, with a row for each configuration."""
        seen, spec = (problem, problem.transposed()), problem.spec(tile_columns=128)
        extents = problem.n, count_steps(problem), problem.batch_count, problem.out.element_bytes
        common = *extents, spec.promote, bool(problem.scale_rows)
        majors, rows = [p.majors() for p in seen], []
        for c in configs:
            sides = zip((seen[c.swap].a, seen[c.swap].b), majors[c.swap], c.tile, strict=True)
            lines = [_lines(x.strides[major == 0] * x.element_bytes, major, extent) for x, major, extent in sides]
            kernel: Any = kernel_for(seen[c.swap], c)
            store = _STORE_SLOWDOWN[kernel.spec.epilogue.store], kernel.spec.epilogue.store == "columns"
            registers = not spec.promote and kernel.deferred_registers > 0, kernel.uses_setmaxnreg
            overlaps = seen[c.swap].can_overlap_tiles()
            shape = c.swap, *c.tile, *c.cluster, c.pingpong, c.warpgroups
            scales = problem.scale_rows == (1, 1), isinstance(kernel.scales, ScaleProducts)
            rows.append((*common, *shape, *lines, *overlaps, *store, c.tile_k is None, *registers, *scales))
        return cls(*np.array(rows, float).T[..., None])

    @property
    def ctas(self) -> np.ndarray:
        """CTAs in a cluster."""
        return self.ctas_m * self.ctas_n

    def extents(self, m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The output's extents along a tile's rows and columns."""
        return np.where(self.swap, self.n, m), np.where(self.swap, m, self.n)

    def grid(self, m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same in tiles of a whole cluster."""
        down, across = self.extents(m)
        return np.ceil(down / (self.rows * self.ctas_m)), np.ceil(across / (self.columns * self.ctas_n))

    def tiles(self, m: np.ndarray) -> np.ndarray:
        """All tiles of a whole cluster."""
        return np.multiply(*self.grid(m)) * self.batches


def _lines(pitch: int, major: int | None, extent: int) -> float:
    """A box's row is a request if it starts on a line, and often two if not. Narrow slabs have short rows."""
    span = np.gcd(2 * extent, STAGE_BYTES) if major == 0 else STAGE_BYTES
    return STAGE_BYTES / span + 1 - min(np.gcd(pitch, STAGE_BYTES), span) / span


def _norm(limits: np.ndarray, order: float) -> np.ndarray:
    largest = limits.max(0)
    return largest * ((limits / largest) ** order).sum(0) ** (1 / order)


def _requests(k: Kernels, m: np.ndarray, items: np.ndarray, rates: Rates) -> tuple[np.ndarray, np.ndarray]:
    """For a step: the lines that an average CTA asks for, and the time that one at the edge takes to ask."""
    sides = (
        (k.rows, k.ctas_m, k.ctas_n, k.a_lines, k.a_overlaps),
        (k.columns, k.ctas_n, k.ctas_m, k.b_lines, k.b_overlaps),
    )
    lines = time = np.zeros(())
    for (tile, ctas, sharers, per_row, overlaps), extent, count in zip(sides, k.extents(m), k.grid(m), strict=True):
        part, covered = tile / sharers, tile * ctas * count
        past = np.where(overlaps * (extent >= tile), -extent % OVERLAP_STEP, covered - extent)
        empty = np.minimum(past, part) / np.minimum(items, count)
        lines = lines + part * per_row * (1 - past / covered)
        time = time + (part - empty) * per_row * rates.request + empty * rates.empty_row
    return lines, time


def _mma_step(k: Kernels, rates: Rates) -> np.ndarray:
    area = k.rows * k.columns
    waits = k.rows / 64 / k.warpgroups**3  # Other warpgroups' MMAs hide most of one's wait.
    scales = k.has_block_scales * (128 % k.columns > 0) * area / 128**2 * rates.block_scales
    slowdown = 1 + rates.cooperation * (1 - k.pingpong)
    slowdown = slowdown + k.has_own_scales * np.where(k.has_scale_products, rates.scale_products, rates.own_scales)
    return rates.mma * area * slowdown + k.promotes * rates.promotion * waits + scales


def estimate(
    k: Kernels, m: np.ndarray, splits: np.ndarray, in_cluster: np.ndarray, occupancy: Occupancy, rates: Rates = RATES
) -> tuple[np.ndarray, np.ndarray]:
    """The expected microseconds if M were `m`, and the index of the limit that decides them."""
    tiles, slots, area = k.tiles(m), occupancy.clusters(k.ctas), k.rows * k.columns
    waves, rest = np.divmod(tiles, slots)
    last_waves = np.ceil(np.where(in_cluster, rest / occupancy.clusters(splits), rest * splits / slots))
    items, own_steps = waves + last_waves, waves * k.steps + last_waves * np.ceil(k.steps / splits)
    busy, all_steps = np.minimum(tiles * splits, slots) * k.ctas, tiles * k.ctas * k.steps
    is_paired = 2 * busy > occupancy.sm_count
    is_crowded = is_paired & (k.ctas <= 2) & ~is_padded(busy, splits, np.minimum(m, k.n), occupancy.sm_count)
    gpc_share = np.where(is_crowded, 1, busy / occupancy.sm_count)

    lines, requests = _requests(k, m, items, rates)
    is_tall = np.greater_equal(*k.extents(m))
    stage_rows = (k.rows + k.columns) * (2 - k.is_shallow)
    readers, is_lengthwise = np.where(is_tall, *k.grid(m)[::-1]), np.where(is_tall, k.ctas_m, k.ctas_n) > 1
    delivery = np.maximum(rates.delivery, rates.gpc_delivery * gpc_share * (1 + rates.readers * np.log2(readers)))
    delivery = delivery * (1 + rates.stage_row * stage_rows)
    streamed = (m + k.n) * (1 + rates.shallow * k.is_shallow) + abs(m - k.n) * rates.shared * np.log2(readers)
    pieces = k.rows / (64 * np.where(k.pingpong, 1, k.warpgroups)) * k.columns / np.gcd(k.columns.astype(int), 64)
    store = (rates.store * k.store_slowdown + rates.transposing * k.by_columns) * area + rates.staging * pieces
    limits = np.stack(
        np.broadcast_arrays(
            streamed * k.steps * STAGE_BYTES * k.batches * rates.operand_byte * (1 + rates.few_sms * ~is_paired),
            own_steps * _mma_step(k, rates),
            all_steps / occupancy.sm_count * area * rates.power,
            own_steps * requests * (1 + rates.neighbour * is_paired),
            own_steps * (k.rows + k.columns) * delivery,
            all_steps * lines * rates.line * gpc_share * occupancy.sm_count / busy,
            k.pingpong * (items - 1) * (store + rates.pingpong_staging * pieces),
        )
    )
    total = _norm(np.stack([_norm(limits[1:], rates.blend), limits[0]]), rates.memory_blend)
    total += rates.launch + rates.lengthwise * is_lengthwise

    shown = np.where(k.defers_store, rates.deferred, 1)
    total += (1 - k.pingpong) * (items - 1) * store * shown
    whole = store + area * busy * k.out_bytes * rates.output_byte
    through_cluster = splits * rates.cluster_split + 4 * area * rates.cluster_byte
    through_workspace = (
        rates.workspace
        + splits * rates.workspace_split
        + 4 * area * (rates.workspace_tile_byte + rest * splits * k.ctas * rates.workspace_byte)
        + rates.full_registers * k.uses_setmaxnreg
    )
    lone = k.by_columns * area * rest * k.ctas / occupancy.sm_count * rates.lone_element
    total += np.where(splits == 1, whole, np.where(in_cluster, through_cluster, through_workspace) + lone)
    return total, limits.argmax(0)
