"""Prepares the forward pass's launch for tensors of one geometry."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.attention.combine import COMBINING_WARPS, Partials
from cutekit._kernels.attention.config import Config
from cutekit._kernels.attention.kernel import AttentionParams
from cutekit._kernels.attention.mask import UNLIMITED
from cutekit._kernels.attention.operands import Operands
from cutekit._kernels.attention.scheduler import Schedule
from cutekit._kernels.attention.sequences import slot_count
from cutekit._kernels.attention.splits import Splitting
from cutekit.device.ptx import ELEMENT_BYTES
from cutekit.device.tma import EVICT_FIRST, EVICT_NORMAL, MapExtents
from cutekit.ops._call_path import Call, Launch, NewTensor, Operator
from cutekit.ops.attention import _views
from cutekit.ops.attention._checks import DESCALES, MAX_COUNT, OUT_TYPES, Problem, check
from cutekit.ops.attention._choice import Choice, Hints, choose
from cutekit.ops.attention._tiles import kernel_of
from cutekit.runtime import Target

_SECTION_BYTES = 16 << 20  # of keys and values, which should stay in L2 while their tiles run
_COMBINING_CTAS = 4096  # Past this many, a warp of the combine kernel takes several rows.


class Options(NamedTuple):
    """The arguments that are not tensors or scales. `choice` overrides the estimate, for tests and tuning."""

    hints: Hints = Hints()
    return_lse: bool = False
    fast_accum: bool = True
    choice: Choice | None = None


def _prepare(inputs: Operands, options: Options, target: Target) -> Call:
    problem = check(inputs)
    new = _new_outputs(problem, options)
    is_empty = 0 in (inputs.q.numel(), problem.batch)
    if is_empty or 0 in (inputs.k.numel(), problem.keys):
        if not is_empty and options.return_lse and inputs.sinks is not None:
            return Call(substitute=_with_one_unused_key)
        return Call(new=new, fills={name: -math.inf if name == "lse" else 0 for name in new})
    if inputs.out is not None and not _views.is_loadable(inputs.out):
        raise ValueError(
            f"out has strides {inputs.out.stride()}, and TMA cannot store to it. Make its last dimension contiguous, "
            "and its address and other strides multiples of 16 bytes."
        )
    if problem.dtype.itemsize == 1 and not options.fast_accum:
        return Call(substitute=lambda x: x._replace(q=x.q.detach().to(torch.bfloat16)))
    if names := _views.to_repack(inputs, ("q", "k", "v")):
        return Call(substitute=functools.partial(_views.repacked, names=names))
    choice = options.choice or choose(problem, options.hints, target.sm_count, target.family)
    out = new["out"] if inputs.out is None else inputs.out
    launch = _launch(inputs._replace(out=out), problem, options.hints, choice, target.sm_count)
    can_resize = inputs.out is None and inputs.page_table is None
    return Call([launch], new, resize=_resizer(inputs, problem, options, target) if can_resize else None)


def _new_outputs(problem: Problem, options: Options) -> dict[str, NewTensor]:
    new = {"out": _views.new(problem.out_shape, OUT_TYPES[problem.dtype])}
    if options.return_lse:
        new["lse"] = _views.new(problem.lse_shape, torch.float32)
    return new


def _resizer(inputs: Operands, first: Problem, options: Options, target: Target) -> Callable[..., Call | None]:
    """`Call.resize`, for other lengths and strides, as a cache that grows has at each step."""
    # Meta tensors stand for the other operands, so that the cache keeps no memory alive.
    rest = [
        x if x is None else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in inputs[3:-2]
    ]

    decoding: list[tuple[Any, Call]] = []  # the last such call, with what `_decoding_key` gave for it

    def resize(q: Tensor, k: Tensor, v: Tensor) -> Call | None:
        queries, keys = q.shape[-3], k.shape[-3]
        if not (queries and 0 < keys == v.shape[-3] and _views.is_loadable(k) and _views.is_loadable(v)):
            return None
        for key, call in decoding:
            if key == _decoding_key(q, keys, options.hints, call.launches[0]):
                return Call([_with_cache(call.launches[0], first, k, v)], call.new)
        if not _views.is_loadable(q):
            return None
        problem = first._replace(queries=queries, keys=keys)
        new = _new_outputs(problem, options)
        choice = options.choice or choose(problem, options.hints, target.sm_count, target.family)
        tensors = Operands._make((q, k, v, *rest, new["out"], None))
        call = Call([_launch(tensors, problem, options.hints, choice, target.sm_count)], new)
        if not first.packed_keys and queries <= choice.config.positions and not choice.config.pretranspose:
            decoding[:] = [(_decoding_key(q, keys, options.hints, call.launches[0]), call)]
        return call

    return resize


def _decoding_key(q: Tensor, keys: int, hints: Hints, launch: Launch) -> tuple[Any, ...]:
    """With one tile of queries, all that the choice and the schedule depend on."""
    block = launch.kernel.config.block  # type: ignore[attr-defined]
    return q.shape, q.stride(), -(-keys // block), 2 * hints.left >= keys, keys < MAX_COUNT


def _with_cache(launch: Launch, p: Problem, k: Tensor, v: Tensor) -> Launch:
    """The same launch for other keys and values, as each step of decoding has."""
    params, plans = launch.params, launch.kernel.config.cache_plans  # type: ignore[attr-defined]
    of_k, at_k, _ = _mapped(plans[0], k.shape, k.stride(), p.batch, None, p.clips_keys)
    of_v, at_v, _ = _mapped(plans[1], v.shape, v.stride(), p.batch, None, p.clips_keys)
    schedule = params.schedule._replace(lengths=params.schedule.lengths._replace(keys=k.shape[-3]), k=at_k, v=at_v)
    return Launch(launch.kernel, params._replace(k=of_k, v=of_v, schedule=schedule), launch.workspace_bytes)


def _with_one_unused_key(inputs: Operands) -> Operands:
    """With no keys the log-sum-exp is still the sink's, which takes a launch, and TMA cannot map an empty tensor."""
    batch, device = check(inputs).batch, inputs.q.device
    k, v = (x.new_empty(batch, 1, *x.shape[-2:]) for x in (inputs.k.detach(), inputs.v.detach()))
    unused = torch.zeros(batch, dtype=torch.int32, device=device)
    return inputs._replace(k=k, v=v, cu_seqlens_k=None, page_table=None, seqused_k=unused)


def _launch(tensors: Operands, problem: Problem, hints: Hints, choice: Choice, sm_count: int) -> Launch:
    kernel, p = kernel_of(choice.config), problem
    config = kernel.config  # the copy that already holds its plans
    q, k, v, out = tensors.q, tensors.k, tensors.v, tensors.out
    by_group, by_head = (p.batch, p.group, p.packed_queries), (p.batch, None, p.clips_keys)
    maps, addressings, steps = zip(
        _mapped(config.query_load.plan, q.shape, q.stride(), *by_group),
        _mapped(config.cache_plans[0], k.shape, k.stride(), *by_head),
        _mapped(config.cache_plans[1], v.shape, v.stride(), *by_head),
        _mapped(config.out_plan, out.shape, out.stride() if isinstance(out, Tensor) else out.strides, *by_group),
        strict=True,
    )
    schedule = _schedule(tensors, p, hints, choice, addressings)

    blocks = config.pretranspose * schedule.key_slots * p.kv_heads * (1 if p.packed_keys else p.batch)
    slots, slot_rows = 2 * schedule.splitting.target, schedule.splitting.slot_rows
    partials_offset = blocks * config.value_size * config.block
    counter_offset = partials_offset + (slots and Partials(config, 0, slot_rows).offset(slots))
    has_counter = _needs_counter(schedule, p, config, sm_count)
    row_groups = min(-(-slot_rows // COMBINING_WARPS), max(_COMBINING_CTAS // max(slots, 1), 1))
    is_read_once = schedule.chunks == 1 and not p.packed_queries and p.queries <= config.positions
    params = AttentionParams._make([
        *maps, _transposed_extents(config, blocks) if blocks else maps[0], schedule,
        min(schedule.items, sm_count), (slots, row_groups), p.value_size,
        _views.sink_kind(tensors.sinks),
        p.page_size, tensors.page_table.stride(0) if p.page_size and p.batch > 1 else 0,
        EVICT_FIRST if is_read_once else EVICT_NORMAL,
        steps[3], _views.lse_strides(p),
        partials_offset, counter_offset if has_counter else -1,
    ])  # fmt: skip
    return Launch(kernel, params, counter_offset + 4 * has_counter)


@functools.lru_cache(maxsize=256)
def _mapped(plan: Any, shape: Any, strides: Any, batch: int, group: int | None, clips: bool) -> tuple[Any, ...]:
    """A tensor's extents, its addressing, and its strides by batch, position and head. K and V have no `group`."""
    geometry = _views.geometry(shape, strides, ELEMENT_BYTES[plan.dtype], batch)
    modes, addressing = geometry.by_head(clips) if group is None else geometry.by_group(group, clips)
    return _views.extents(plan, modes), addressing, tuple([stride for _, stride in geometry.modes[:3]])


def _transposed_extents(config: Config, blocks: int) -> MapExtents:
    shape, strides = (config.value_size, config.block, blocks), (config.block, 1, config.value_size * config.block)
    return MapExtents.of(config.transposed_plan.check(shape, strides, store=True))


def _needs_counter(schedule: Schedule, problem: Problem, config: Config, sm_count: int) -> bool:
    """Items are dealt out in a fixed order if there is one wave of them, or two whose lengths the host knows."""
    if schedule.splitting.target:
        tiles = -(-problem.queries // config.positions) * (1 if problem.packed_queries else problem.batch)
        items = schedule.splitting.target + (tiles + problem.packed_queries * (problem.batch - 1)) * schedule.units
    else:
        items = schedule.items
    return items > (1 if schedule.lengths.on_gpu else 2) * sm_count


def _schedule(tensors: Any, problem: Problem, hints: Hints, choice: Choice, addressings: Any) -> Schedule:
    p, (config, target, least_blocks) = problem, choice
    chunks, rows = -(-p.group // config.pack), math.prod(p.lse_shape)
    units = chunks * p.kv_heads
    tiles = slot_count(p.batch, p.queries, config.positions) if p.packed_queries else -(-p.queries // config.positions)
    items = tiles * units * (1 if p.packed_queries else p.batch)
    if max(rows, items, p.keys * (p.kv_heads if p.packed_keys else 1)) >= MAX_COUNT:
        raise ValueError(
            f"This call has {rows} query rows, {p.keys} keys and {items} tiles, and attention counts up "
            "to 2^30 of each. Split the batch or the heads over several calls."
        )
    if p.packed_queries and items * p.batch >= MAX_COUNT:  # Overlapping offsets could then overflow the plan's sums.
        target = 0
    # Without a causal mask, tiles take equally long, and each KV head is best done at once.
    is_uneven = hints.right < UNLIMITED and 2 * hints.left >= p.keys
    section_keys = is_uneven * _SECTION_BYTES // ((p.head_size + p.value_size) * p.cache_dtype.itemsize)
    key_slots = slot_count(p.batch, p.keys, config.block) if p.packed_keys else -(-p.keys // config.block)
    strides = [
        x.stride(dim) if x is not None and x.dim() == 2 and x.shape[dim] > 1 else 0
        for x in (getattr(tensors, name) for name in DESCALES)
        for dim in (0, 1)
    ]
    return Schedule._make([
        items + 2 * target, units * (1 if p.packed_queries or target else p.batch), p.kv_heads, p.group, chunks,
        section_keys, key_slots, _views.lengths(tensors, p, hints.left, hints.right),
        Splitting(target, least_blocks, min(config.rows, config.pack * p.queries)), *addressings, tuple(strides),
    ])  # fmt: skip


_RESIZABLE = dict.fromkeys("qkv", lambda shape: (shape[:-3], shape[-2:]))
ATTENTION = Operator(Operands, _prepare, outputs=["out"], resizable=_RESIZABLE)
