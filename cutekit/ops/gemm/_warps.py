"""Which products `cutekit.gemm_warps` computes, and in what tiles."""

import functools
from typing import Any

from cutekit._kernels.gemm.operands import NAMES, Operands, without_blocks
from cutekit.device.scheduler import Schedule
from cutekit.device.tiles import STRIP, TensorType
from cutekit.gemm_warps import Config, ElementGemm, WarpGemm, WarpGemmParams
from cutekit.ops._call_path import Launch
from cutekit.ops.gemm._launch import byte_strides, kernel_strides, launch_of
from cutekit.ops.gemm._problem import Problem

_SMALL = 128
_CTA_BYTES = 6 * 1024
_WARP_SUM_BYTES = 4096  # counted in the operands' type; the sums then take at most 64 registers
_ELEMENT_K = 16
_ELEMENT_SETUP, _TILE_COST = 9, 600  # the instructions of an element and of a tile, in steps along K
_PANEL = 16
_WHOLE_K_BYTES = 64 * 1024  # of operands, which leaves room for three CTAs on an SM
_LONG_K = 4096  # A plain float64 sum of this many terms is off by 2e-15, and that grows as the square root.


def takes(problem: Problem, config: Any) -> bool:
    """Whether the product is for this kernel rather than for the architecture's own."""
    is_wide = problem.a.element_bytes >= 4
    if isinstance(config, Config):
        if problem.scale_rows or problem.block_scale:
            raise ValueError("cutekit.gemm_warps has no block scales. Leave config unset.")
        return True
    if config is not None and not isinstance(config, str):
        if problem.a.dtype == "float64":
            raise TypeError(f"{config} cannot multiply {problem.a.dtype}. Pass None or a cutekit.gemm_warps.Config.")
        return False
    is_small = problem.batch_count > 1 and max(problem.m, problem.n, problem.k) <= _SMALL
    return is_wide or is_small and not problem.block_scale


def select(problem: Problem, config: Any, sm_count: int, tf32: bool) -> tuple[Config, Launch]:
    """The caller's config or else the best one, and its launch. The kernel's output always runs along its rows."""
    swap = problem.out.is_column_major
    problem = problem.transposed() if swap else problem
    config = config if isinstance(config, Config) else _choose(problem, sm_count, tf32 and problem.a.dtype == "float32")
    return config, launch_of(problem, _kernel(problem, config, tf32), _params(problem, config), 0, swap)


def _choose(problem: Problem, sm_count: int, tf32: bool) -> Config:
    m, n, k, size = problem.m, problem.n, problem.k, problem.a.element_bytes
    if 0 < k <= _ELEMENT_K and m * n * (k + _ELEMENT_SETUP) <= _TILE_COST and m * n * problem.batch_count < 2**30:
        return Config((1, 1), k, teams=16)
    for most in (_SMALL, 64, 32, 16)[size >= 4 :]:
        rows, columns = (-(-extent // -(-extent // most)) for extent in (m, n))
        tile = _padded(rows, size, is_contiguous=problem.a.strides[0] == 1), _padded(columns, size)
        if -(-m // tile[0]) * -(-n // tile[1]) * problem.batch_count >= sm_count:
            break
    warps = (2, 2) if size >= 4 and not tf32 and tile == (64, 64) else (tile[0] // STRIP, 1)
    depth = _padded(k, size, step=8)
    if k > _SMALL or sum(tile) * depth * size > _WHOLE_K_BYTES:
        return Config(tile, (128 if sum(tile) > 64 else 256) // size, warps, stages=3)
    # An H100 starts 825 CTAs a microsecond, so each must move several kilobytes to keep memory busy.
    moved = (rows * k + columns * k + rows * columns) * size
    suits_one_warp = moved < _CTA_BYTES and tile[0] * tile[1] * max(size, 2) <= _WARP_SUM_BYTES
    if tile[0] > STRIP and not suits_one_warp:
        return Config(tile, depth, warps)
    held = max(sum(tile) * depth * size, 2 * tile[0] * tile[1])
    teams = next((n for n in (4, 8) if n * moved >= _CTA_BYTES), 16)
    return Config(tile, depth, teams=max(1, min(teams, _WHOLE_K_BYTES // 2 // held)))


def _padded(extent: int, size: int, step: int = STRIP, is_contiguous: bool = True) -> int:
    """A tile's extent. Rows of several 32-byte slabs would put each copy's pieces in the same banks."""
    width = max(32, extent * size)
    if is_contiguous:
        width = 1 << (width - 1).bit_length() if width <= 128 else -(-width // 64) * 64
    return -(-width // (step * size)) * step


def _kernel(problem: Problem, config: Config, tf32: bool) -> WarpGemm:
    m, n, k = problem.m, problem.n, problem.k

    def type_of(name: str) -> TensorType | None:
        if (view := getattr(problem.views, name)) is None:
            return None
        # Only a matrix mode counts as contiguous, so the batches' strides go into the address.
        address = functools.reduce(int.__or__, byte_strides(view, 0)[2:], view.misalignment)
        return TensorType.of(view.dtype, problem.extents(name), view.strides[:2], address)

    one_step = k <= config.tile_k
    if not one_step and config.stages < 2:
        raise ValueError(f"K is {k}, which takes {config} several steps. Use 2 stages or more.")
    by_element = config.tile == (1, 1)
    if by_element and not k == config.tile_k <= _ELEMENT_K:
        raise ValueError(f"K is {k}, which {config} cannot take. A (1, 1) tile needs tile_k = K ≤ {_ELEMENT_K}.")
    return (ElementGemm if by_element else WarpGemm)(
        config,
        Operands._make(map(type_of, NAMES)),
        problem.epilogue("scatter"),
        one_tile=m <= config.tile[0] and n <= config.tile[1],
        one_step=one_step,
        tf32=tf32 and problem.a.dtype == "float32" and not by_element,
        promote=problem.a.dtype == "float64" and k > _LONG_K,
    )


def _params(problem: Problem, config: Config) -> WarpGemmParams:
    tiles = -(-problem.m // config.tile[0]), -(-problem.n // config.tile[1])
    # Elements go row by row, which is one panel as wide as the matrix.
    panel = problem.n if config.tile == (1, 1) else _PANEL
    schedule = Schedule.of(tiles, 1, (problem.batches[0], problem.batches[1]), panel, panel_axis=1)
    return WarpGemmParams(problem.m, problem.n, problem.k, without_blocks(kernel_strides(problem)), schedule)
