"""`torch.ops.cutekit.attention` and its backward pass, through which autograd and torch.compile see a call."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.attention.backward.operands import BackwardOperands
from cutekit._kernels.attention.mask import UNLIMITED
from cutekit._kernels.attention.operands import Operands
from cutekit._kernels.attention.sequences import LengthTensors
from cutekit.ops._dispatcher import Args, Rules, TorchOperator
from cutekit.ops._tensors import FP8_TYPES, NO_FP8_GRADIENT
from cutekit.ops.attention._backward import BackwardOptions, gradients
from cutekit.ops.attention._call import ATTENTION, Options
from cutekit.ops.attention._checks import DESCALES, OUT_TYPES, Problem, check
from cutekit.ops.attention._choice import Hints, next_power

_LENGTHS = LengthTensors._fields


class Settings(NamedTuple):
    """The operator's arguments that are not tensors."""

    scale: float | None
    score_factor: float
    out_factor: float
    causal: bool
    longest_keys: int | None
    return_lse: bool
    window_left: int
    window_right: int
    softcap: float
    longest_queries: int | None
    deterministic: bool
    fast_accum: bool

    @classmethod
    def of(cls, args: Args) -> "Settings":
        """Picks them out of all its arguments."""
        return cls._make(getattr(args, name) for name in cls._fields)

    def numbers(self, q: Tensor) -> tuple[float, float, float]:
        """The kernels' factors of the scores and of the output, and softcap."""
        size = q.shape[-1] if q.dim() else 0  # The checks will refuse a q that has no head size.
        scale = max(size, 1) ** -0.5 if self.scale is None else self.scale
        return self.score_factor * scale, self.out_factor, self.softcap

    def options(self) -> Options:
        """What a prepared call depends on."""
        return _options(self)


@functools.lru_cache(maxsize=256)
def _options(settings: Settings) -> Options:
    """Bounds on lengths are rounded up to a power of two, so that one that grows seldom needs a new prepared call."""
    left, right = _side(settings.window_left), 0 if settings.causal else _side(settings.window_right)
    queries, keys = (x and next_power(x) for x in (settings.longest_queries, settings.longest_keys))
    return Options(Hints(left, right, settings.softcap > 0, queries, keys), settings.return_lse, settings.fast_accum)


def _side(keys: int) -> int:
    return UNLIMITED if keys < 0 else min(keys, UNLIMITED)


def call(inputs: Operands, settings: Settings) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, through the dispatcher."""
    check(inputs)
    tensors = {name: x for name, x in inputs._asdict().items() if name not in ("out", "lse")}
    # FP8 tensors require a gradient if they were quantised from one that does. Only a backward pass refuses those.
    is_recorded = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad and x.dtype not in FP8_TYPES for x in tensors.values()
    )
    if is_recorded and (why_not := _why_no_gradient(inputs)):
        raise NotImplementedError(why_not)
    if inputs.out is not None and (
        is_recorded or torch.is_grad_enabled() and inputs.out.requires_grad and inputs.out.is_leaf
    ):
        raise ValueError("attention cannot record gradients when it is given out. Drop out, or use torch.no_grad().")
    out, lse = _attention(**tensors, **settings._replace(return_lse=settings.return_lse or is_recorded)._asdict())
    return out if inputs.out is None else inputs.out.copy_(out), lse


def _why_no_gradient(inputs: Operands) -> str | None:
    if inputs.k.dtype in FP8_TYPES:
        return NO_FP8_GRADIENT
    for name in ("page_table", *DESCALES):
        if getattr(inputs, name) is not None:
            return f"attention has no gradient when it is given the tensor {name}. Detach the inputs, or use no_grad()."
    return None


def _operands(args: Args) -> Operands:
    return Operands._make(getattr(args, name, None) for name in Operands._fields)


def _score_count(p: Problem) -> int:
    """As torch counts its own attention: masked scores count too. Packed sequences count as equally long."""
    queries = p.queries * (1 if p.packed_queries else p.batch)
    return p.heads * queries * p.keys // (max(p.batch, 1) if p.packed_keys else 1)


class _Attention(Rules):
    # Saved programs call the operator by position, so new arguments go at the end.
    schema = (
        "attention(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? q_descale, "
        "Tensor? k_descale, Tensor? v_descale, float? scale, float score_factor, float out_factor, bool causal, "
        "SymInt? longest_keys, bool return_lse, Tensor? sinks=None, Tensor? page_table=None, Tensor? seqused_q=None, "
        "Tensor? seqused_k=None, Tensor? leftpad_k=None, SymInt window_left=-1, SymInt window_right=-1, "
        "float softcap=0., SymInt? longest_queries=None, bool deterministic=False, bool fast_accum=True) "
        "-> (Tensor, Tensor)"
    )

    def run(self, args: Args) -> tuple[Tensor, Tensor]:
        settings = Settings.of(args)
        *_, out, lse = ATTENTION.run(_operands(args), settings.numbers(args.q), settings.options())
        return out, lse if args.return_lse else args.q.new_empty(0, dtype=torch.float32)

    def fake(self, args: Args) -> tuple[Tensor, Tensor]:
        q, problem = args.q, check(_operands(args))
        out = q.new_empty(problem.out_shape, dtype=OUT_TYPES[q.dtype])
        return out, q.new_empty(problem.lse_shape if args.return_lse else 0, dtype=torch.float32)

    def flops(self, args: Args) -> int:
        problem = check(_operands(args))
        return 2 * _score_count(problem) * (problem.head_size + problem.value_size)

    def why_no_gradient(self, args: Args) -> str | None:
        return _why_no_gradient(_operands(args))

    def save(self, ctx: Any, args: Args, output: tuple[Tensor, Tensor]) -> Mapping[str, Tensor | None]:
        if not args.return_lse:
            ctx.mark_non_differentiable(output[1])
        given = {name: getattr(args, name) for name in ("q", "k", "v", "sinks", *_LENGTHS)}
        return {} if ctx.why_not else given | {"out": output[0], "lse": output[1]}

    def backward(self, saved: Args, needs: set[str], *grads: Tensor | None) -> Mapping[str, Tensor]:
        inputs, settings = _operands(saved)._replace(out=None, lse=None), Settings.of(saved)
        lse = saved.lse if saved.return_lse else call(inputs, settings._replace(return_lse=True))[1]
        grad_out = torch.zeros_like(saved.out) if grads[0] is None else grads[0]
        found = _attention_backward(
            saved.q, saved.k, saved.v, saved.out, lse, grad_out, grads[1] if saved.return_lse else None, saved.sinks,
            *(getattr(saved, name) for name in _LENGTHS), *settings.numbers(saved.q), saved.window_left,
            0 if saved.causal else saved.window_right, saved.deterministic,
        )  # fmt: skip
        return {name: grad for name, grad in zip(("q", "k", "v", "sinks"), found, strict=True) if name in needs}


class _AttentionBackward(Rules):
    schema = (
        "attention_backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, "
        f"Tensor? sinks, {''.join(f'Tensor? {name}, ' for name in _LENGTHS)}float scale, float out_factor, "
        "float softcap, SymInt window_left, SymInt window_right, bool deterministic) "
        "-> (Tensor, Tensor, Tensor, Tensor)"
    )

    def run(self, args: Args) -> tuple[Tensor, ...]:
        is_ordered = args.deterministic or torch.are_deterministic_algorithms_enabled()
        options = BackwardOptions(_side(args.window_left), _side(args.window_right), args.softcap > 0, is_ordered)
        tensors = BackwardOperands._make(getattr(args, name, None) for name in BackwardOperands._fields)
        return gradients(tensors, (args.scale, args.out_factor, args.softcap), options)

    def fake(self, args: Args) -> tuple[Tensor, ...]:
        sinks = args.q.new_empty(0) if args.sinks is None else args.sinks
        return tuple(x.new_empty(x.shape) for x in (args.q, args.k, args.v, sinks))

    def flops(self, args: Args) -> int:
        problem = check(_operands(args))
        return 2 * _score_count(problem) * (3 * problem.head_size + 2 * problem.value_size)

    def why_no_gradient(self, args: Args) -> str:
        return "cutekit.attention has no gradient of its gradient. Use create_graph=False."


_attention, _attention_backward = TorchOperator(_Attention()), TorchOperator(_AttentionBackward())
