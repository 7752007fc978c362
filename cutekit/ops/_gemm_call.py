"""Runs a product on real tensors. All that depends only on their geometry is worked out once and remembered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutekit._gemm import GemmConfig
from cutekit.ops import _gemm_choice, _gemm_warps
from cutekit.ops._gemm_checks import Inputs, Result, check
from cutekit.ops._gemm_launch import Launch
from cutekit.ops._gemm_problem import TMA_ALIGNMENT, Problem
from cutekit.ops._tensors import check_writable, overlaps, span_bytes
from cutekit.runtime import Target, target_for

_MAX_REMEMBERED = 16384
_calls: dict[tuple[Any, ...], "_Call"] = {}

Options = tuple[torch.dtype | None, Any, bool, GemmConfig | str | None]  # out_dtype, activation, fast_accum, config


@dataclass(frozen=True)
class _Call:
    """`launch` is None if the product is empty or `repack` must first make operands that TMA can load."""

    shape: tuple[int, ...]  # of a new output
    strides: tuple[int, ...]
    dtype: torch.dtype
    spans: tuple[int, ...]
    repack: tuple[Callable[[Tensor], Tensor | None] | None, ...]
    launch: Callable[..., None] | None


def run(tensors: tuple[Any, ...], alpha: float, beta: float, options: Options) -> Tensor:
    """`tensors` are `Inputs` and then `out`, which may be None."""
    a, b, scale_a, scale_b, c, bias, out = tensors
    target, at_a, at_b = target_for(a.device), a.data_ptr(), b.data_ptr()
    addresses = [at_a, at_b, 0, 0, 0, 0, 0]
    key: tuple[Any, ...] = (
        target, options, alpha != 1.0, a.shape, a.stride(), a.dtype, at_a % TMA_ALIGNMENT,
        b.shape, b.stride(), b.dtype, b.device, at_b % TMA_ALIGNMENT,
    )  # fmt: skip
    if not scale_a is scale_b is c is bias is out is None:
        for i in range(2, len(tensors)):
            if (x := tensors[i]) is not None:
                addresses[i] = at = x.data_ptr()
                key += i, x.shape, x.stride(), x.dtype, x.device, at % TMA_ALIGNMENT
    try:
        call = _calls.get(key)
    except TypeError:  # An option is unhashable, which the checks will explain.
        call = None
    if call is None:
        call = _prepare(tensors, alpha, options, target)
        if len(_calls) >= _MAX_REMEMBERED:
            _calls.clear()
        _calls[key] = call

    if out is None:
        out = target.empty(call.shape, call.strides, call.dtype)
        tensors, addresses[6] = (a, b, scale_a, scale_b, c, bias, out), out.data_ptr()
    else:
        _check_apart(tensors, addresses, call.spans)
        torch.autograd.graph.increment_version(out)
    if call.launch is not None:
        call.launch(tensors, addresses, alpha, beta)
    elif call.repack:
        repacked = (x if repack is None else repack(x) for x, repack in zip(tensors, call.repack, strict=True))
        run(tuple(repacked), alpha, beta, options)
    return out


def describe(inputs: Inputs, out: Tensor | None, alpha: float, options: Options) -> tuple[Result, Problem]:
    """Checks a call's arguments and gives its geometry."""
    out_dtype, activation, fast_accum, _ = options
    result = check(inputs, out, out_dtype, activation)
    if out is None:
        out = torch.empty(result.shape, dtype=result.dtype, device="meta")
    check_writable("out", out)
    return result, Problem.of(inputs, out, result, fast_accum=fast_accum, has_alpha=alpha != 1.0, activation=activation)


def _prepare(tensors: tuple[Any, ...], alpha: float, options: Options, target: Target) -> _Call:
    inputs, config = Inputs(*tensors[:-1]), options[-1]
    checked, problem = describe(inputs, tensors[-1], alpha, options)
    result = tuple(checked.shape), torch.empty(checked.shape, device="meta").stride(), checked.dtype
    _gemm_choice.check_config(config, target)
    spans = tuple(0 if x is None else span_bytes(x) for x in tensors)
    if 0 in checked.shape:
        return _Call(*result, spans, (), None)
    if _gemm_warps.takes(problem, config):
        return _Call(*result, spans, (), _gemm_warps.bind(problem, config, target))
    if steps := repackers(problem):
        return _Call(*result, spans, steps, None)
    if config == _gemm_choice.AUTOTUNE:
        config = _gemm_choice.autotune(problem, tensors, target)
    if not isinstance(config, GemmConfig):
        config = _gemm_choice.candidates(problem, target)[0].config
    return _Call(*result, spans, (), Launch.bind(problem, config, target).start)


def repackers(problem: Problem, copies: bool = True) -> tuple[Callable[[Tensor], Tensor | None] | None, ...]:
    """For each tensor, None or what makes its stand-in; or () if TMA can load both operands as they are."""
    if problem.k == 0:
        drop = (lambda _: None) if problem.scale_rows else None
        return _zeros, lambda b: _zeros(b.mT).mT, drop, drop, None, None, None
    a_major, b_major = problem.majors()
    a = (lambda a: _packed(a, copies)) if a_major is None else None
    b = (lambda b: _packed(b.mT, copies).mT) if b_major is None else None
    return (a, b, None, None, None, None, None) if a or b else ()


def _zeros(operand: Tensor) -> Tensor:
    """Stands in for a (..., rows, 0) operand, so that the epilogue runs on sums of zero."""
    return operand.new_zeros(TMA_ALIGNMENT).expand(*operand.shape[:-1], TMA_ALIGNMENT)


def _packed(operand: Tensor, copies: bool) -> Tensor:
    """A copy of a (..., rows, K) operand that TMA can load. It keeps its broadcasts and, if it can, its major."""
    from cutekit.ops._copy import copy

    source = operand[tuple(slice(None if stride else 1) for stride in operand.stride()[:-1])]
    keeps_rows_contiguous = (
        operand.element_size() > 1 and source.shape[-2] > 1 and source.stride(-2) < source.stride(-1)
    )
    source = source.mT if keeps_rows_contiguous else source
    # Rows that start on a 128-byte line cost TMA the fewest requests.
    line, width = 128 // source.element_size(), source.shape[-1]
    step = line if width > line else TMA_ALIGNMENT // source.element_size()
    packed = source.new_empty((*source.shape[:-1], -(-width // step) * step))[..., :width]
    if copies:
        copy(source, packed)
    return (packed.mT if keeps_rows_contiguous else packed).expand(operand.shape)


def _check_apart(tensors: tuple[Any, ...], addresses: list[int], spans: tuple[int, ...]) -> None:
    out, start, end = tensors[-1], addresses[-1], addresses[-1] + spans[-1]
    for name, x, address, span in zip(Inputs._fields, tensors, addresses, spans, strict=False):
        if address < end and start < address + span:
            is_out = name == "c" and (address, x.shape, x.stride(), x.dtype) == (
                start,
                out.shape,
                out.stride(),
                out.dtype,
            )
            if not is_out and overlaps(x, out):
                raise ValueError(
                    f"out overlaps {name}, which would be overwritten while it is still being read. "
                    "Pass a separate out; only c may be the very same view."
                )
