"""Prepares attention's launch for tensors of one geometry."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.attention.config import Config
from cutekit._kernels.attention.kernel import AttentionKernel, AttentionParams
from cutekit._kernels.attention.maps import MAX_PITCH, Geometry, Modes
from cutekit._kernels.attention.operands import Operands
from cutekit._kernels.attention.work import Schedule
from cutekit.device.tma import MapExtents
from cutekit.ops._call_path import ALIGNMENT, Call, Launch, NewTensor, Operator
from cutekit.ops.attention._checks import DESCALES, MAX_COUNT, OUT_TYPES, Problem, check
from cutekit.ops.attention._choice import Choice, choose
from cutekit.ops.copy import copy
from cutekit.runtime import DeviceError, Target

_SECTION_BYTES = 16 << 20  # of keys and values, which should stay in L2 while their tiles run
_kernel = functools.cache(AttentionKernel)


class Options(NamedTuple):
    """The arguments that are not tensors or scales. `choice` overrides the estimate, for tests and tuning."""

    causal: bool = False
    longest_keys: int | None = None
    return_lse: bool = False
    choice: Choice | None = None


def _prepare(inputs: Operands, options: Options, target: Target) -> Call:
    problem = check(inputs)
    if target.arch != "sm_90a":
        raise DeviceError(
            f"cutekit.attention has a kernel for sm90 (H100, H200) only, and {target.name} is {target.arch}. "
            "Run it on a Hopper GPU, or use FlashAttention-4 on Blackwell."
        )
    out = torch.empty(inputs.q.shape, dtype=OUT_TYPES[problem.dtype], device="meta")
    new = {"out": NewTensor.like(out)}
    if options.return_lse:
        new["lse"] = NewTensor.like(torch.empty(problem.lse_shape, dtype=torch.float32, device="meta"))
    if 0 in (inputs.q.numel(), inputs.k.numel(), problem.batch):
        return Call(new=new, fills={name: -math.inf if name == "lse" else 0 for name in new})
    repack = [name for name in "qkv" if not _is_loadable(getattr(inputs, name))]
    if problem.varies:
        repack += [name for name in ("cu_seqlens_q", "cu_seqlens_k") if not getattr(inputs, name).is_contiguous()]
    if repack:
        return Call(substitute=lambda x: x._replace(**{name: copy(getattr(x, name).detach()) for name in repack}))

    config, splits = options.choice or choose(problem, options.causal, options.longest_keys, target.sm_count)
    kernel, schedule = _kernel(config), _schedule(inputs, problem, options.causal, config, splits)
    config = kernel.config  # the copy that already holds its plans
    group = problem.heads // problem.kv_heads
    q_map = _extents(config.query_load.plan, _geometry(inputs.q).queries(group))
    k_map, v_map = (_extents(config.key_load.plan, _geometry(x).keys()) for x in (inputs.k, inputs.v))
    out_map = q_map if config.split else _extents(config.out_plan, _geometry(out).output(group))
    blocks = config.prepare * schedule.key_slots * problem.kv_heads * (1 if problem.varies else problem.batch)
    prepared, block_bytes = k_map, problem.head_size * config.block
    if config.prepare:
        extents = problem.head_size, config.block, blocks
        prepared = MapExtents.of(config.prepared_plan.check(extents, (config.block, 1, block_bytes), store=True))
    partials_offset = blocks * block_bytes
    counter_offset = partials_offset + 4 * config.split * splits * schedule.rows * (problem.head_size + 1)
    has_counter = schedule.items > (1 if problem.varies else 2) * target.sm_count
    params = AttentionParams(
        q_map, k_map, v_map, out_map, prepared, schedule, min(schedule.items, target.sm_count),
        partials_offset, counter_offset if has_counter else -1,
    )  # fmt: skip
    return Call([Launch(kernel, params, counter_offset + 4 * has_counter)], new)


def _is_loadable(x: Tensor) -> bool:
    steps = [stride * x.element_size() for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    is_aligned = all(value % ALIGNMENT == 0 for value in (x.data_ptr(), *steps))
    return x.stride(-1) == 1 and is_aligned and (x.dim() == 4 or max(steps, default=0) <= MAX_PITCH)


def _geometry(x: Tensor) -> Geometry:
    """A mode of one element may have any stride, so one that TMA cannot take becomes 0."""
    size, usable = x.element_size(), range(0, MAX_PITCH, ALIGNMENT)
    modes = zip(x.shape, x.stride(), strict=True)
    return Geometry(tuple((n, step if n > 1 or step * size in usable else 0) for n, step in modes), size)


def _extents(plan: Any, modes: Modes) -> MapExtents:
    return MapExtents.of(plan.check(*zip(*modes, strict=True)))


def _schedule(inputs: Operands, problem: Problem, causal: bool, config: Config, splits: int) -> Schedule:
    group = problem.heads // problem.kv_heads
    chunks, rows = -(-group // config.pack), math.prod(problem.lse_shape)
    units = chunks * splits * problem.kv_heads * (1 if problem.varies else problem.batch)
    tiles, key_slots = (
        count // step + problem.batch + 2 if problem.varies else -(-count // step)
        for count, step in ((problem.queries, config.positions), (problem.keys, config.block))
    )
    if max(rows * splits, tiles * units, problem.keys) >= MAX_COUNT:
        raise ValueError(
            f"This call has {rows} query rows, {problem.keys} keys and {tiles * units} tiles, and attention counts up "
            "to 2^30 of each. Split the batch or the heads over several calls."
        )
    # Without a mask, tiles take equally long, and each KV head is best done at once.
    section_keys = causal * splits * _SECTION_BYTES // (2 * problem.head_size * problem.dtype.itemsize)
    strides = [
        x.stride(dim) if x is not None and x.dim() == 2 and x.shape[dim] > 1 else 0
        for x in (getattr(inputs, name) for name in DESCALES)
        for dim in (0, 1)
    ]
    return Schedule(
        tiles * units, units, problem.batch, problem.queries, problem.keys, problem.kv_heads, group, chunks, splits,
        int(causal), section_keys, problem.varies * (problem.batch + 1).bit_length(), rows, key_slots, tuple(strides),
    )  # fmt: skip


ATTENTION = Operator(Operands, _prepare)  # Its numbers are the factors of the scores and of the output.
