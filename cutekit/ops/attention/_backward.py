"""Prepares the backward pass's launch for tensors of one geometry."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.attention.backward.config import BackwardConfig
from cutekit._kernels.attention.backward.kernel import COUNTER_BYTES, BackwardKernel, BackwardParams, Mapped
from cutekit._kernels.attention.backward.operands import BackwardOperands
from cutekit._kernels.attention.backward.records import Records
from cutekit._kernels.attention.backward.scheduler import BackwardSchedule
from cutekit._kernels.attention.mask import UNLIMITED
from cutekit._kernels.attention.operands import Operands
from cutekit._kernels.attention.sequences import slot_count
from cutekit.ops._call_path import Call, Launch, Operator
from cutekit.ops._tensors import HALF_TYPES, NO_FP8_GRADIENT, common_device, dtype_name
from cutekit.ops.attention import _views
from cutekit.ops.attention._checks import MAX_COUNT, Problem, check
from cutekit.runtime import DeviceError, Target

# With 32 queries in a block, dQ needs fewer registers, and the rings more stages.
_NARROW: dict[str, Any] = {"query_stages": 4, "grad_stages": 3, "registers": (216, 48, 32)}
# The first that holds the heads is used. Softcap keeps one more tile in registers, so it takes fewer queries.
TILES = (
    BackwardConfig("bfloat16", 64, 64, 128, key_stages=2),
    BackwardConfig("bfloat16", 128, 128, 64),
    BackwardConfig("bfloat16", 192, 128, 32, **_NARROW),
    BackwardConfig("bfloat16", 256, 256, 32, keys=64, **_NARROW),
    BackwardConfig("bfloat16", 64, 64, 64, key_stages=2, query_stages=4, grad_stages=3, softcap=True),
    BackwardConfig("bfloat16", 128, 128, 32, **_NARROW, softcap=True),
    BackwardConfig("bfloat16", 256, 256, 32, keys=64, **_NARROW, softcap=True),
)
_TAIL_RUN = 4  # tiles of one unit that stay together in the tail, and share their queries in L2
_kernel = functools.cache(BackwardKernel)


class BackwardOptions(NamedTuple):
    """The arguments that are not tensors or scales. `parts` overrides the choice, for tests."""

    left: int = UNLIMITED
    right: int = UNLIMITED
    softcap: bool = False
    is_ordered: bool = False
    parts: int | None = None


def check_family(family: str) -> None:
    """Refuses a GPU that has no backward kernel."""
    if family != "sm90":
        raise DeviceError(
            "cutekit.attention has no backward pass on Blackwell, only on sm90 (H100, H200). To train here, use "
            'F.scaled_dot_product_attention, or call set_attn_implementation("sdpa") on a converted model.'
        )


def backward_config(dtype: torch.dtype, head_size: int, value_size: int, softcap: bool) -> BackwardConfig:
    """The one kernel for such heads."""
    tile = next(x for x in TILES if x.head_size >= head_size and x.value_size >= value_size and x.softcap == softcap)
    return dataclasses.replace(tile, dtype=dtype_name(dtype))


def gradients(tensors: BackwardOperands, numbers: Sequence[float], options: BackwardOptions) -> tuple[Tensor, ...]:
    """Of q, k, v and the sinks. The last is empty if there are none."""
    *_, grad_q, grad_k, grad_v, terms = BACKWARD.run(tensors, numbers, options)
    if grad_k.shape != tensors.k.shape:
        grad_k, grad_v = (x.unflatten(-2, (tensors.k.shape[-2], -1)).sum(-2) for x in (grad_k, grad_v))
    if terms is None:
        return grad_q, grad_k, grad_v, tensors.q.new_empty(0)
    return grad_q, grad_k, grad_v, terms.sum((0, 2) if terms.dim() == 3 else 1).to(tensors.sinks.dtype)


def _check(inputs: BackwardOperands) -> Problem:
    common_device(inputs._asdict())
    problem = check(Operands._make(getattr(inputs, name, None) for name in Operands._fields))
    if problem.cache_dtype not in HALF_TYPES:
        raise NotImplementedError(NO_FP8_GRADIENT)
    rows = problem.lse_shape, torch.float32
    expected = {"grad_out": (problem.out_shape, problem.dtype), "lse": rows, "grad_lse": rows}
    for name, (shape, dtype) in expected.items():
        if (x := getattr(inputs, name)) is not None and (x.shape, x.dtype) != (shape, dtype):
            raise ValueError(f"{name} is {dtype_name(x.dtype)} {tuple(x.shape)}. Pass {dtype_name(dtype)} {shape}.")
    if inputs.grad_lse is not None and inputs.sinks is not None and inputs.q.numel() and not inputs.k.numel():
        raise NotImplementedError("attention has no gradient through lse when k is empty. Give it one unused key.")
    return problem


def _prepare(inputs: BackwardOperands, options: BackwardOptions, target: Target) -> Call:
    p = _check(inputs)
    check_family(target.family)
    config = backward_config(p.dtype, p.head_size, p.value_size, options.softcap)
    is_empty = 0 in (inputs.q.numel(), inputs.k.numel(), p.batch)
    parts = 1 if is_empty else options.parts or _parts(p, config, options, target.sm_count)
    new = {"grad_q": _views.new(inputs.q.shape, p.dtype)}
    for name, size in (("grad_k", p.head_size), ("grad_v", p.value_size)):
        new[name] = _views.new((*inputs.k.shape[:-2], p.kv_heads * parts, size), p.dtype)
    if inputs.sinks is not None:
        new["grad_sinks"] = _views.new(p.lse_shape, torch.float32)
    if is_empty:
        return Call(new=new, fills=dict.fromkeys(new, 0))
    if names := _views.to_repack(inputs, ("q", "k", "v", "out", "grad_out")):
        return Call(substitute=functools.partial(_views.repacked, names=names))
    rows = [name for name in ("lse", "grad_lse") if getattr(inputs, name) is not None]
    if not all(getattr(inputs, name).is_contiguous() for name in rows):
        return Call(substitute=lambda x: x._replace(**{name: getattr(x, name).contiguous() for name in rows}))
    schedule = _schedule(inputs, p, config, options, parts, target.sm_count)
    fills = {"grad_k": 0, "grad_v": 0} if p.has_leftpad_k else {}  # No tile covers the left padding.
    return Call([_launch(inputs._replace(**new), p, _kernel(config), schedule, target)], new, fills=fills)


def _is_triangular(problem: Problem, options: BackwardOptions) -> bool:
    return options.right < UNLIMITED and 2 * options.left >= problem.keys


def _parts(problem: Problem, config: BackwardConfig, options: BackwardOptions, sm_count: int) -> int:
    """A tile takes a whole GQA group, unless the longest would then outlast an SM's share of the work."""
    tiles = math.ceil(problem.keys / config.keys) * problem.kv_heads * (1 if problem.packed_keys else problem.batch)
    needed = 0.9 * sm_count * (1 + _is_triangular(problem, options)) / tiles
    return next(n for n in range(1, problem.group + 1) if problem.group % n == 0 and n >= min(needed, problem.group))


def _schedule(
    inputs: BackwardOperands, p: Problem, config: BackwardConfig, options: BackwardOptions, parts: int, sm_count: int
) -> BackwardSchedule:
    units = parts * p.kv_heads * (1 if p.packed_keys else p.batch)
    tiles = slot_count(p.batch, p.keys, config.keys) if p.packed_keys else math.ceil(p.keys / config.keys)
    if max(math.prod(p.lse_shape), tiles * units, p.keys * (p.heads if p.packed_keys else 1)) >= MAX_COUNT:
        raise ValueError(
            "attention counts up to 2^30 query rows and keys. Split the batch or the heads over several calls."
        )
    mean_tiles = math.ceil(p.keys / config.keys / (p.batch if p.packed_keys else 1))
    tail = math.ceil(2 * sm_count / mean_tiles) if _is_triangular(p, options) else 0
    return BackwardSchedule(
        tiles * units, units, min(tail, units), _TAIL_RUN, p.heads, p.kv_heads, parts, int(options.is_ordered),
        _views.lengths(inputs, p, options.left, options.right),
    )  # fmt: skip


def _launch(tensors: Any, p: Problem, kernel: BackwardKernel, schedule: BackwardSchedule, target: Target) -> Launch:
    config = kernel.config  # the copy that already holds its plans
    geometries = {name: _views.geometry_of(getattr(tensors, name), p.batch) for name in (*Mapped._fields, "out")}
    queries, keys = p.packed_queries or tensors.seqused_q is not None, p.clips_keys
    clips = Mapped(queries, keys, keys, queries, p.packed_keys, p.packed_keys, p.packed_queries)
    modes, addressings = zip(
        *(geometries[x].by_head(y) for x, y in zip(Mapped._fields, clips, strict=True)), strict=True
    )
    slots = (
        slot_count(p.batch, p.queries, config.block) if p.packed_queries else p.batch * -(-p.queries // config.block)
    )
    params = BackwardParams._make([
        tuple(_views.extents(config.plans[name], x) for name, x in zip(Mapped._fields, modes, strict=True)),
        addressings, schedule, min(schedule.items, target.sm_count), slots * p.heads, p.value_size,
        _views.sink_kind(tensors.sinks),
        *(tuple(2 * stride for _, stride in geometries[name].modes[:3]) for name in ("out", "grad_out")),
        tuple(4 * stride for stride in _views.lse_strides(p)),
    ])  # fmt: skip
    return Launch(kernel, params, COUNTER_BYTES + slots * p.heads * Records(config, 0).bytes)


BACKWARD = Operator(BackwardOperands, _prepare)
