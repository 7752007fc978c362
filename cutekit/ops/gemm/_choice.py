"""Decides what a product launches. `gemm` and `explain_gemm` both ask `select`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cutekit import gemm_warps
from cutekit._kernels.gemm.base import GemmConfig
from cutekit._kernels.gemm.operands import NAMES, Operands
from cutekit.device.mma import torch_allows_tf32
from cutekit.ops._call_path import Call, Launch, NewTensor, Operator
from cutekit.ops._tensors import check_writable
from cutekit.ops.gemm import _parts, _warps, heuristics
from cutekit.ops.gemm._block_scaled import check_target
from cutekit.ops.gemm._checks import Options, check
from cutekit.ops.gemm._launch import tma_launch
from cutekit.ops.gemm._problem import Problem
from cutekit.ops.gemm._repack import narrow_scales, needs_repacking, repacked, unready_blocks
from cutekit.ops.gemm._resize import WITH_ROWS, can_resize, resizer
from cutekit.runtime import Target
from cutekit.runtime._tune import fastest

AUTOTUNE = "autotune"
_TIMED = 8


class Selection(NamedTuple):
    """There is no `launch` if the product is empty, or if the operands in `repack` must first be replaced.

    `ranked` has the cost model's candidates, best first, if it made the choice. With `in_parts`, the operands must
    first be split, and the call repeated with those options.
    """

    problem: Problem
    out: NewTensor
    repack: tuple[str, ...] = ()
    config: Any = None
    launch: Launch | None = None
    ranked: Sequence[heuristics.Candidate] = ()
    in_parts: Options | None = None


def describe(tensors: Operands, options: Options) -> tuple[Problem, NewTensor]:
    """Checks a call's arguments, and gives its geometry and its output's."""
    result = check(tensors, options.out_dtype, options.activation)
    out = torch.empty(result.shape, dtype=result.dtype, device="meta") if tensors.out is None else tensors.out
    check_writable("out", out)
    kind = _parts.PartsProblem if options.in_parts else Problem
    return kind.of(tensors._replace(out=out), result, options), NewTensor.like(out)


def select(tensors: Operands, options: Options, target: Target) -> Selection:
    """Nothing is compiled or launched, unless the config is "autotune"."""
    (problem, out), config, ranked = describe(tensors, options), options.config, []
    check_target(problem.block_scale, target)
    kind = heuristics.config_type(target)
    if not (config is None or config == AUTOTUNE or isinstance(config, kind | gemm_warps.Config)):
        raise TypeError(
            f'config is {config!r}. On {target.name} pass None, "{AUTOTUNE}" or a {kind.__module__}.Config.'
        )
    if 0 in out.shape:
        return Selection(problem, out)
    if scales := narrow_scales(tensors, bool(problem.scale_rows)):
        return Selection(problem, out, scales)
    if _parts.takes(problem, config, torch_allows_tf32()):
        return Selection(problem, out, in_parts=options._replace(out_dtype=out.dtype, in_parts=True))
    if _warps.takes(problem, config):
        return Selection(problem, out, (), *_warps.select(problem, config, target.sm_count, torch_allows_tf32()))
    if repack := needs_repacking(problem) or unready_blocks(tensors, problem.n):
        return Selection(problem, out, repack)
    if config == AUTOTUNE:
        config = _autotune(problem, tensors, out, target)
    elif config is None:
        ranked = heuristics.candidates(problem, target)
        config = ranked[0].config
    return Selection(problem, out, (), config, tma_launch(problem, config, target.occupancy), ranked)


def _autotune(problem: Problem, tensors: Operands, out: NewTensor, target: Target) -> GemmConfig:
    """The fastest of the model's favourites, timed into a scratch output."""
    configs = [candidate.config for candidate in heuristics.candidates(problem, target)[:_TIMED]]

    def runs() -> list[Any]:
        touched = tensors._replace(out=target.empty(*out))
        addresses = [0 if x is None else x.data_ptr() for x in touched]
        starts = [tma_launch(problem, config, target.occupancy).load(target, NAMES) for config in configs]
        return [functools.partial(start, touched, addresses, (1.0, 1.0)) for start in starts]

    activation = getattr(problem.activation, "__qualname__", problem.activation)
    return configs[fastest(f"{dataclasses.replace(problem, activation=activation)} {configs}", runs, target)]


def _prepare(tensors: Operands, options: tuple[Any, ...], target: Target) -> Call:
    tf32, chosen = torch_allows_tf32(), select(tensors, Options(*options), target)
    if chosen.repack:
        has_block_scales = bool(chosen.problem.scale_rows)
        return Call(substitute=functools.partial(repacked, names=chosen.repack, has_block_scales=has_block_scales))
    is_current = (lambda: torch_allows_tf32() == tf32) if tensors.a.dtype == torch.float32 else None
    if chosen.in_parts:
        return Call(substitute=_parts.in_parts, is_current=is_current, options=chosen.in_parts)
    is_ordinary = chosen.ranked and not is_current and not isinstance(chosen.problem, _parts.PartsProblem)
    resize = None
    if is_ordinary and can_resize(chosen.problem, tensors):
        resize = resizer(chosen.problem, chosen.out.dtype, target)
    return Call([chosen.launch] if chosen.launch else [], {"out": chosen.out}, is_current=is_current, resize=resize)


GEMM = Operator(Operands, _prepare, ["out"], in_place=["c"], resizable=WITH_ROWS)  # Its numbers are alpha and beta.
