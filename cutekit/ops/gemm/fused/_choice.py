"""Decides what a grouped, gated or quantising product launches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.gemm.operands import BLOCKS, UP_TWINS, FusedOperands
from cutekit._kernels.gemm.scales import SCALE_BLOCK
from cutekit.ops._call_path import Call, Launch, NewTensor, Operator
from cutekit.ops.copy import copy
from cutekit.ops.gemm import _block_scaled, heuristics
from cutekit.ops.gemm._problem import TMA_ALIGNMENT
from cutekit.ops.gemm._repack import narrow_scales, packed_copy, repacked, unready_blocks, zeros_for
from cutekit.ops.gemm.fused import _menu
from cutekit.ops.gemm.fused._checks import Checked, FusedOptions, check_fused, scale_shape, split_halves, straddles
from cutekit.ops.gemm.fused._launch import fused_launch
from cutekit.ops.gemm.fused._problem import FusedProblem
from cutekit.ops.gemm.fused._resize import RESIZABLE, resizer
from cutekit.ops.quantize._reblock import ATOM_SHAPE, reblocked
from cutekit.runtime import Target


class StandIns(NamedTuple):
    """`replace(tensors, copies)` puts others in place of `names`. Without `copies`, those need not have values."""

    names: tuple[str, ...]
    replace: Callable[[FusedOperands, bool], FusedOperands]


class Selection(NamedTuple):
    """There is no `launch` if the product is empty, or if some operands first need `stand_ins`."""

    problem: FusedProblem
    new: dict[str, NewTensor]
    stand_ins: StandIns | None = None
    config: Any = None
    launch: Launch | None = None
    ranked: Sequence[heuristics.Candidate] = ()


def new_outputs(like: Tensor, checked: Checked, options: FusedOptions) -> dict[str, Tensor]:
    """Empty outputs on the device of `like`. Scales are column-major, as `quantize` makes them."""
    names = ("out", "pre", "pre_up")[: 1 + options.keeps_pre * (1 + options.is_gated)]
    outputs = {name: like.new_empty(checked.shape, dtype=checked.dtype) for name in names}
    if options.quantize:
        *rows, blocks = scale_shape(checked.shape)
        outputs["out_scale"] = like.new_empty((blocks, *rows), dtype=torch.float32).movedim(0, -1)
    return outputs


def select(tensors: FusedOperands, options: FusedOptions, target: Target) -> Selection:
    """Nothing is compiled or launched."""
    checked, config, kind = check_fused(tensors, options), options.config, heuristics.config_type(target)
    _block_scaled.check_target(checked.result.block_scale, target)
    if not (config is None or isinstance(config, kind)):
        raise TypeError(
            f"config is {config!r}. For a grouped, gated or quantising product on {target.name}, "
            f"pass None or a {kind.__module__}.Config."
        )
    fresh = new_outputs(torch.empty(0, device="meta"), checked, options)
    fresh = {name: x for name, x in fresh.items() if getattr(tensors, name) is None}
    problem = FusedProblem.describe(checked, tensors._replace(**fresh), options)
    new = {name: NewTensor.like(x) for name, x in fresh.items()}
    if 0 in checked.result.shape:
        return Selection(problem, new)
    if stand_ins := _stand_ins(problem, tensors, checked, options):
        return Selection(problem, new, stand_ins)
    ranked = [] if config else _menu.candidates(problem, target)
    config = config or ranked[0].config
    launch = fused_launch(problem, config, tensors, checked.views, options.form != "offsets", target.occupancy)
    return Selection(problem, new, None, config, launch, ranked)


def _stand_ins(
    problem: FusedProblem, tensors: FusedOperands, checked: Checked, options: FusedOptions
) -> StandIns | None:
    """The first of the replacements that the kernels need. The call then starts again, and may find another."""
    has_blocks, views = bool(problem.scale_rows), problem.views
    if scales := narrow_scales(tensors, has_blocks):
        return StandIns(scales, lambda given, copies: repacked(given, scales, has_blocks, copies))
    if (
        problem.halves == 2
        and tensors.scale_b_up is None
        and tensors.scale_b is not None
        and straddles(tensors.scale_b, problem.n)
    ):
        return StandIns(("scale_b",), functools.partial(_scale_each_column, columns=2 * problem.n))
    if problem.ragged == "k" and problem.a.element_bytes == 1:
        return StandIns(("a", "b"), _widened)
    if not problem.k:
        return StandIns(("a", "b"), functools.partial(_zeros, problem=problem))
    if names := tuple(name for name, major in zip("ab", problem.majors(), strict=True) if major is None):
        return StandIns(names, functools.partial(_packed, names=names, problem=problem))
    layout = checked.rows_layout
    if layout and not (layout == "grouped" and _block_scaled.suits_tma(tensors.blocks_a, is_grouped=True)):
        return StandIns(("scale_a",), functools.partial(_blocked_rows, layout=layout, form=options.form))
    if names := unready_blocks(checked.views._replace(blocks_a=None) if layout else checked.views, problem.n):
        callers = tuple(dict.fromkeys(name.removesuffix("_up").replace("blocks", "scale") for name in names))
        return StandIns(callers, functools.partial(_blocked, names=names, options=options, n=problem.n))
    twins = ((name, getattr(views, name), getattr(views, twin)) for name, twin in UP_TWINS.items())
    if names := tuple(name for name, gate, up in twins if up and gate.strides != up.strides):
        both = [*names, *map(UP_TWINS.__getitem__, names)]
        return StandIns(names, lambda given, _: given._replace(**{x: getattr(given, x).contiguous() for x in both}))
    return None


def _blocked_rows(given: FusedOperands, copies: bool, layout: str, form: Any) -> FusedOperands:
    """`a`'s scales in the order of the result's rows, with each group beginning a new row of atoms."""
    scale = given.blocks_a
    if layout == "grouped":
        return given._replace(blocks_a=copy(scale.detach()) if copies else scale.new_empty(scale.shape))
    matrix = (given.a.shape[0], _block_scaled.count_blocks(given.a, scale)) if layout == "blocked" else None
    offsets = given.offsets if form == "offsets" else None
    blocked = reblocked(scale, offsets, given.gather, matrix, copies)
    return given._replace(blocks_a=blocked if form == "offsets" else blocked.view(len(blocked), -1, *ATOM_SHAPE))


def _blocked(given: FusedOperands, copies: bool, names: Sequence[str], options: FusedOptions, n: int) -> FusedOperands:
    views = split_halves(given, options)
    blocks = {name: getattr(views, name) for name in BLOCKS}
    return given._replace(**blocks | {x: _block_scaled.stand_in(x, blocks[x], given.a, n, copies) for x in names})


def _scale_each_column(given: FusedOperands, _: bool, columns: int) -> FusedOperands:
    return given._replace(scale_b=given.scale_b.repeat_interleave(SCALE_BLOCK, -1)[..., :columns])


def _widened(given: FusedOperands, _: bool) -> FusedOperands:
    """FP8 MMAs need K contiguous, and TMA cannot start such a row where a group does. bfloat16 holds FP8 exactly."""
    return given._replace(a=given.a.detach().bfloat16(), b=given.b.detach().bfloat16())


def _zeros(given: FusedOperands, _: bool, problem: FusedProblem) -> FusedOperands:
    """Operands with a K of 16, so that the epilogue runs on sums of zero."""

    def zeros(x: Tensor) -> Tensor:
        if problem.ragged != "k":
            return zeros_for(x)
        return x.new_zeros(x.shape[-2], 1).expand(*x.shape[:-1], TMA_ALIGNMENT)

    changed = {name: zeros(x.mT).mT for name in ("b", "b_up") if (x := getattr(given, name)) is not None}
    dropped = dict.fromkeys(("scale_a", "scale_b", "scale_b_up") if problem.scale_rows else ())
    return given._replace(a=zeros(given.a), **changed, **dropped, **dict.fromkeys(BLOCKS))


def _packed(given: FusedOperands, copies: bool, names: Sequence[str], problem: FusedProblem) -> FusedOperands:
    major, changed = {None: None, "m": 1, "k": 0}[problem.ragged], {}
    if "a" in names:
        changed["a"] = packed_copy(given.a.detach(), copies, major)
    if "b" in names and problem.halves == 2:  # The halves must come out with the same strides.
        halves = given.b.chunk(2, -1) if given.b_up is None else (given.b, given.b_up)
        changed["b"], changed["b_up"] = (packed_copy(x.detach().mT, copies, 1).mT for x in halves)
        if changed["b"].stride() != changed["b_up"].stride():  # Only one of them is broadcast over a batch.
            changed["b"], changed["b_up"] = (x.detach().contiguous() for x in halves)
    elif "b" in names:
        changed["b"] = packed_copy(given.b.detach().mT, copies, 0 if major == 0 else None).mT
    return given._replace(**changed)


def _prepare(tensors: FusedOperands, options: tuple[Any, ...], target: Target) -> Call:
    named = FusedOptions(*options)
    chosen = select(tensors, named, target)
    if stand_ins := chosen.stand_ins:
        return Call(substitute=lambda given: stand_ins.replace(given, True))
    if chosen.launch is None:  # There may be rows and no groups.
        return Call(new=chosen.new, fills=dict.fromkeys(chosen.new, 0))
    resize = resizer(chosen.problem, tensors, named, chosen.launch, chosen.new, target) if chosen.ranked else None
    return Call([chosen.launch], chosen.new, resize=resize)


# Its numbers are alpha and beta.
FUSED = Operator(FusedOperands, _prepare, outputs=["out", "out_scale"], in_place=["c"], resizable=RESIZABLE)
