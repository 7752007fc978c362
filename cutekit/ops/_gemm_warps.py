"""Which products `cutekit.gemm_warps` computes, and in what tiles."""

import functools
from collections.abc import Callable
from typing import Any

import tvm_ffi

from cutekit.device._epilogue import Epilogue, Strides
from cutekit.device._global import TensorType
from cutekit.device._mma import torch_allows_tf32
from cutekit.device._register_tile import STRIP
from cutekit.device._scheduler import Schedule
from cutekit.gemm_warps import Config, ElementGemm, Shape, WarpGemm
from cutekit.ops._gemm_launch import Launch, byte_strides, outer_offsets
from cutekit.ops._gemm_problem import Problem, View
from cutekit.runtime import Target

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
        if problem.scale_rows:
            raise ValueError("cutekit.gemm_warps has no block scales. Leave config unset.")
        return True
    if config is not None and not isinstance(config, str):
        if is_wide:
            raise TypeError(f"{config} cannot multiply {problem.a.dtype}. Pass None or a cutekit.gemm_warps.Config.")
        return False
    return is_wide or problem.batch_count > 1 and max(problem.m, problem.n, problem.k) <= _SMALL


def oriented(problem: Problem) -> tuple[Problem, bool]:
    """The product whose output runs along its rows, and whether that is the transposed one."""
    return (problem.transposed(), True) if problem.out.is_column_major else (problem, False)


def choose(problem: Problem, sm_count: int) -> Config:
    """The tiles for an `oriented` product."""
    m, n, k, size = problem.m, problem.n, problem.k, problem.a.element_bytes
    if 0 < k <= _ELEMENT_K and m * n * (k + _ELEMENT_SETUP) <= _TILE_COST and m * n * problem.batch_count < 2**30:
        return Config((1, 1), k, teams=16)
    for most in (_SMALL, 64, 32, 16)[size >= 4 :]:
        rows, columns = (-(-extent // -(-extent // most)) for extent in (m, n))
        tile = _padded(rows, size, is_contiguous=problem.a.strides[0] == 1), _padded(columns, size)
        if -(-m // tile[0]) * -(-n // tile[1]) * problem.batch_count >= sm_count:
            break
    warps = (2, 2) if size == 8 and tile == (64, 64) else (tile[0] // STRIP, 1)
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
    """A tile's extent. Rows of several 32-byte panels would put each copy's pieces in the same banks."""
    width = max(32, extent * size)
    if is_contiguous:
        width = 1 << (width - 1).bit_length() if width <= 128 else -(-width // 64) * 64
    return -(-width // (step * size)) * step


def kernel_for(problem: Problem, config: Config, tf32: bool) -> WarpGemm:
    """The kernel for an `oriented` product."""
    m, n, k = problem.m, problem.n, problem.k

    def type_of(view: View | None, *extents: int) -> Any:
        if view is None:
            return None
        # Only a matrix mode counts as contiguous, so the batches' strides go into the address.
        address = functools.reduce(int.__or__, byte_strides(view, 0)[2:], view.misalignment)
        return TensorType.of(view.dtype, extents, view.strides[:2], address)

    one_step = k <= config.tile_k
    if not one_step and config.stages < 2:
        raise ValueError(f"K is {k}, which takes {config} several steps. Use 2 stages or more.")
    by_element = config.tile == (1, 1)
    if by_element and not k == config.tile_k <= _ELEMENT_K:
        raise ValueError(f"K is {k}, which {config} cannot take. A (1, 1) tile needs tile_k = K ≤ {_ELEMENT_K}.")
    return (ElementGemm if by_element else WarpGemm)(
        config,
        (type_of(problem.a, m, k), type_of(problem.b, n, k), *(type_of(view, m, n) for view in problem.views[2:])),
        Epilogue(problem.out.dtype, "scatter", problem.has_alpha, problem.epilogue_terms(), problem.activation),
        one_tile=m <= config.tile[0] and n <= config.tile[1],
        one_step=one_step,
        tf32=tf32 and problem.a.dtype == "float32" and not by_element,
        promote=problem.a.dtype == "float64" and k > _LONG_K,
    )


def arguments(problem: Problem, config: Config) -> Shape:
    """The kernel's `Shape` for an `oriented` product."""
    tiles = -(-problem.m // config.tile[0]), -(-problem.n // config.tile[1])
    strides = tuple(Strides(*byte_strides(view, 2)[:4]) for view in problem.views)
    # Elements go row by row, which is one panel as wide as the matrix.
    panel = problem.n if config.tile == (1, 1) else _PANEL
    schedule = Schedule.of(tiles, 1, (problem.batches[0], problem.batches[1]), panel, panel_axis=1)
    return Shape(problem.m, problem.n, problem.k, strides, schedule)


def bind(problem: Problem, config: Any, target: Target) -> Callable[..., None]:
    """What launches the product. For float32 it reads torch's TF32 setting at each call."""
    problem, swap = oriented(problem)
    config = config if isinstance(config, Config) else choose(problem, target.sm_count)

    @functools.cache
    def launch(tf32: bool) -> Launch:
        function = target.load(kernel_for(problem, config, tf32))
        return Launch(target, function, tvm_ffi.convert(arguments(problem, config)), swap, 0, outer_offsets(problem))

    if problem.a.dtype == "float32":
        return lambda *args: launch(torch_allows_tf32()).start(*args)
    return launch(False).start


def explain(problem: Problem, config: Any, target: Target) -> tuple[Config, tuple[str, ...]]:
    """The configuration that `bind` would use, and a few lines about it."""
    summary = f"M, N, K = {problem.m}, {problem.n}, {problem.k} in {problem.batch_count} batches on {target.name}"
    problem, swap = oriented(problem)
    config = config if isinstance(config, Config) else choose(problem, target.sm_count)
    kernel = kernel_for(problem, config, torch_allows_tf32())
    ctas = -(-arguments(problem, config).schedule.items // kernel.tiles_per_cta)
    widths = [f"{name} {x.alignment}" for name, x in zip("ba" if swap else "ab", kernel.types, strict=False)]
    return config, (
        summary,
        f"threads copy the operands as they lie, in pieces of this many bytes: {', '.join(sorted(widths))}",
        f"{ctas} CTAs of {kernel.threads} threads and {kernel.shared_bytes} bytes of shared memory",
        f"{'TF32 products are' if kernel.tf32 else 'products are'} summed in {kernel.sum_type}",
    )
