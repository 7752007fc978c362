"""`cutekit.explain_gemm`: what a call would launch, and why."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cutekit import gemm_warps, tma
from cutekit._gemm import GemmConfig
from cutekit.ops import _gemm_choice, _gemm_warps
from cutekit.ops._gemm import as_matrices, gemm, normalize
from cutekit.ops._gemm_call import describe, repackers
from cutekit.ops._gemm_checks import Inputs
from cutekit.ops._gemm_launch import arguments, kernel_for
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
    tensors, alpha, _ = normalize(
        tuple(given[name] for name in (*Inputs._fields, "out")), given["alpha"], given["beta"]
    )
    tensors, _ = as_matrices(tensors)
    config, target = given["config"], target_for(a.device)
    options = given["out_dtype"], given["activation"], given["fast_accum"], config
    _gemm_choice.check_config(config, target)
    result, problem = describe(Inputs(*tensors[:-1]), tensors[-1], alpha, options)
    if 0 in result.shape:
        raise ValueError(f"The product has shape {result.shape}, so gemm launches nothing. Ask about a larger one.")
    if _gemm_warps.takes(problem, config):
        chosen, notes = _gemm_warps.explain(problem, config, target)
        return GemmChoice(chosen, {}, (), 0, notes)
    steps = repackers(problem, copies=False)
    repacked = tuple(name for name, step in zip("ab", steps, strict=False) if step)
    if steps:
        tensors = tuple(x if step is None else step(x) for x, step in zip(tensors, steps, strict=True))
        _, problem = describe(Inputs(*tensors[:-1]), tensors[-1], alpha, options)

    reasons = [f"M, N, K = {problem.m}, {problem.n}, {problem.k} in {problem.batch_count} batches on {target.name}"]
    reasons += [f"TMA cannot load {name} as it lies, so it is repacked first" for name in repacked]
    if config is None:
        best, *others = _gemm_choice.candidates(problem, target)
        config = best.config
        reasons.append(f"expected {best.microseconds:.1f} µs: {best.reason}")
        reasons += [f"not {other.config!r}: {other.microseconds:.1f} µs" for other in others[:_RUNNERS_UP]]
    elif config == _gemm_choice.AUTOTUNE:
        config = _gemm_choice.autotune(problem, tensors, target)
        reasons.append("the fastest when timed on this GPU")

    problem = problem.transposed() if config.swap else problem
    kernel = kernel_for(problem, config)
    shape, workspace_bytes = arguments(problem, config, kernel, target.sm_count)
    plans = dict(zip("ba" if config.swap else "ab", (load.plan for load in kernel.loads), strict=True))
    plans |= {"out": kernel.out_plan} if kernel.out_plan else {}
    reasons.append(f"{shape.ctas} CTAs of {kernel.threads} threads and {kernel.shared_bytes} bytes of shared memory")
    reasons.append(_STORES[kernel.spec.epilogue.store])
    reasons += [
        f"{name}: box {plan.box_dim}, {plan.swizzle_bytes}-byte swizzle" for name, plan in sorted(plans.items())
    ]
    reasons += [f"{workspace_bytes} bytes of workspace hold the splits' sums"] if workspace_bytes else []
    return GemmChoice(config, plans, repacked, workspace_bytes, tuple(reasons))
