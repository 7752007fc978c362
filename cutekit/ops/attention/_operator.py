"""`torch.ops.cutekit.attention`, through which autograd, torch.func and torch.compile see a call."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cutekit._kernels.attention.mask import UNLIMITED
from cutekit._kernels.attention.operands import Operands
from cutekit.ops._dispatcher import Args, Rules, TorchOperator
from cutekit.ops._tensors import FP8_TYPES, NO_FP8_GRADIENT
from cutekit.ops.attention._call import ATTENTION, Options
from cutekit.ops.attention._checks import OUT_TYPES, Problem, check
from cutekit.ops.attention._choice import Hints, next_power

_NO_BACKWARD = "cutekit.attention has no backward pass. Call it under torch.no_grad(), or detach its inputs."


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
    sides = settings.window_left, 0 if settings.causal else settings.window_right
    left, right = (UNLIMITED if side < 0 else min(side, UNLIMITED) for side in sides)
    queries, keys = (x and next_power(x) for x in (settings.longest_queries, settings.longest_keys))
    return Options(Hints(left, right, settings.softcap > 0, queries, keys), settings.return_lse, settings.fast_accum)


def call(inputs: Operands, settings: Settings) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, through the dispatcher."""
    for name, x in inputs._asdict().items():
        if x is not None and x.requires_grad and torch.is_grad_enabled() and x.dtype not in FP8_TYPES:
            raise NotImplementedError(f"{name} requires a gradient, and {_NO_BACKWARD}")
    check(inputs)
    tensors = {name: x for name, x in inputs._asdict().items() if name not in ("out", "lse")}
    out, lse = _attention(**tensors, **settings._asdict())
    return out if inputs.out is None else inputs.out.copy_(out), lse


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

    def why_no_gradient(self, args: Args) -> str:
        return NO_FP8_GRADIENT if args.k.dtype in FP8_TYPES else _NO_BACKWARD


_attention = TorchOperator(_Attention())
