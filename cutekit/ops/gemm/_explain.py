"""`cutekit.explain_gemm`: what a call would launch, and why."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cutekit import gemm_warps, tma
from cutekit._kernels.gemm.base import GemmConfig
from cutekit._kernels.gemm.operands import BLOCKS, NAMES, Operands
from cutekit.ops.gemm import fused
from cutekit.ops.gemm._api import as_matrices, gemm, normalize
from cutekit.ops.gemm._block_scaled import separate_scales
from cutekit.ops.gemm._checks import SCALES, Options
from cutekit.ops.gemm._choice import AUTOTUNE, select
from cutekit.ops.gemm._operator import split_alpha
from cutekit.ops.gemm._parts import in_parts
from cutekit.ops.gemm._repack import repacked
from cutekit.runtime import target_for

_RUNNERS_UP = 3
_STORES = {
    "tma": "TMA stores the output",
    "columns": "warps transpose the output in shared memory, and TMA stores it",
    "rows": "the output's rows do not start and end on 16 bytes, so warps store them through shared memory",
    "scatter": "warps store the output straight from registers",
}


@dataclass(frozen=True, repr=False)
class GemmChoice:
    """`plans` has the TMA plans for "a", "b" and, if TMA stores it, "out". `repacked` names operands copied first."""

    config: GemmConfig | gemm_warps.Config
    plans: dict[str, tma.Plan]
    repacked: tuple[str, ...]
    workspace_bytes: int
    reasons: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join([repr(self.config), *(f"  {reason}" for reason in self.reasons)])


def explain_gemm(a: Tensor, b: Tensor, **keywords: Any) -> GemmChoice:
    """What `gemm(a, b, **keywords)` would do. Nothing is compiled or launched, unless `config` is "autotune"."""
    bound = inspect.signature(gemm).bind(a, b, **keywords)
    bound.apply_defaults()
    given = bound.arguments
    if fused.is_fused(b, given["activation"], given["quantize"]):
        return _explain_fused(given)
    scales = separate_scales(a, b, given["scale_a"], given["scale_b"])
    given.update(zip((*SCALES, *BLOCKS), scales, strict=False))
    tensors, alpha, _ = normalize(Operands._make(given[name] for name in NAMES), given["alpha"], given["beta"])
    tensors, target = as_matrices(tensors)[0], target_for(a.device)
    power = split_alpha(alpha, a.dtype)[0]
    options = Options(given["out_dtype"], given["activation"], given["fast_accum"], given["config"], power)
    chosen = select(tensors, options, target)
    repack: tuple[str, ...] = ()
    while chosen.repack:
        repack += chosen.repack
        tensors = repacked(tensors, chosen.repack, bool(chosen.problem.scale_rows), copies=False)
        chosen = select(tensors, options, target)
    problem = chosen.problem
    if is_split := chosen.in_parts:
        chosen = select(in_parts(tensors, copies=False), is_split, target)
    if chosen.launch is None:
        raise ValueError(f"The product has shape {chosen.out.shape}, so gemm launches nothing. Ask about a larger one.")

    reasons = [f"M, N, K = {problem.m}, {problem.n}, {problem.k} in {problem.batch_count} batches on {target.name}"]
    if isinstance(chosen.config, gemm_warps.Config):
        return GemmChoice(chosen.config, {}, (), 0, (*reasons, *_about_warps(chosen.launch)))
    reasons += [f"TMA cannot load {name} as it lies, so it is repacked first" for name in repack if name in "ab"]
    reasons += [f"{name} is converted to float32 first" for name in repack if name in SCALES]
    reasons += [f"scale_{name[-1]} is copied into the blocked layout first" for name in repack if name in BLOCKS]
    if is_split:
        repack += ("a", "b")
        reasons += ["a and b are first split into three bfloat16 parts each, and six products of those are added up"]
    reasons += ["the fastest when timed on this GPU"] if options.config == AUTOTUNE else _about_ranking(chosen)
    plans, notes = _about_tma(chosen.launch)
    return GemmChoice(chosen.config, plans, repack, chosen.launch.workspace_bytes, (*reasons, *notes))


def _explain_fused(given: dict[str, Any]) -> GemmChoice:
    target = target_for(given["a"].device)
    chosen, repack = fused.preview(target, **given)
    if chosen.launch is None:
        raise ValueError("The product is empty, so gemm launches nothing. Ask about a larger one.")
    problem, (plans, notes) = chosen.problem, _about_tma(chosen.launch._replace(params=chosen.launch.params.gemm))
    shape = f"M, N, K = {problem.m}, {problem.n}, {problem.k} in {problem.batch_count} batches on {target.name}"
    return GemmChoice(chosen.config, plans, repack, 0, (shape, *_about_ranking(chosen), *notes))


def _about_ranking(chosen: Any) -> list[str]:
    best = [f"expected {x.microseconds:.1f} µs: {x.reason}" for x in chosen.ranked[:1]]
    return best + [f"not {x.config!r}: {x.microseconds:.1f} µs" for x in chosen.ranked[1 : 1 + _RUNNERS_UP]]


def _about_tma(launch: Any) -> tuple[dict[str, tma.Plan], list[str]]:
    kernel, roles = launch.kernel, launch.roles or NAMES
    plans = dict(zip((roles.a, roles.b), (load.plan for load in kernel.loads), strict=True))
    plans |= {"out": kernel.out_plan} if kernel.out_plan else {}
    notes = [_about_grid(launch.params.ctas, kernel), _STORES[kernel.spec.epilogue.store]]
    notes += [f"{name}: box {plan.box_dim}, {plan.swizzle_bytes}-byte swizzle" for name, plan in sorted(plans.items())]
    notes += [f"{launch.workspace_bytes} bytes of workspace hold the splits' sums"] if launch.workspace_bytes else []
    return plans, notes


def _about_warps(launch: Any) -> list[str]:
    kernel = launch.kernel
    types = kernel.types.swapped() if launch.roles else kernel.types
    return [
        f"threads copy the operands as they lie, in pieces of this many bytes: a {types.a.alignment}, "
        f"b {types.b.alignment}",
        _about_grid(-(-launch.params.schedule.items // kernel.tiles_per_cta), kernel),
        f"{'TF32 products are' if kernel.tf32 else 'products are'} summed in {kernel.accumulator_type}",
    ]


def _about_grid(ctas: int, kernel: Any) -> str:
    return f"{ctas} CTAs of {kernel.threads} threads and {kernel.shared_bytes} bytes of shared memory"
