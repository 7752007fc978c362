"""`experts_implementation="cutekit"`."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe
from transformers.integrations.finegrained_fp8 import FP8Experts

from cutekit._kernels.gemm.scales import SCALE_BLOCK
from cutekit.nn._gated import gate_named
from cutekit.ops._tensors import FP8_TYPES, HALF_TYPES
from cutekit.ops.grouped_gemm import grouped_gemm
from cutekit.ops.linear._api import autocast
from cutekit.ops.quantize import quantize


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Sorts the tokens by expert. An index past the last expert adds nothing."""
    (x,), name = autocast(hidden_states), "gate_up_proj" if self.has_gate else "up_proj"
    experts, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(len(self.down_proj), dtype=experts.dtype, device=experts.device)
    offsets, gate = torch.searchsorted(experts, numbers, right=True, out_int32=True), fused_gate(self)
    tokens, weights = order // top_k_index.shape[1], top_k_weights.flatten()[order]
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    places = places.view(top_k_index.shape)

    # The weight gradient needs a sorted copy of the tokens. Otherwise the GEMM gathers them as it loads.
    trains = torch.is_grad_enabled() and (x.requires_grad or self.down_proj.requires_grad)
    x, gather = (_Spread.apply(x, tokens, places), None) if trains else (x, tokens)
    # Weighing the narrower result makes the weights' gradient cheaper, but would not weigh a later bias.
    early, late = (weights, None) if gate and not self.has_bias else (None, weights)
    hidden = _project(self, name, x, offsets, gather=gather, activation=gate, row_weights=early)
    if gate is None:
        hidden = self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden)
    rows = _project(self, "down_proj", hidden, offsets, row_weights=late)
    return _Collect.apply(rows, tokens, places).to(hidden_states.dtype)


class _Spread(torch.autograd.Function):
    """Gives each row its token. This and `_Collect` are each other's gradients, so neither needs atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x[tokens]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[ctx.saved_tensors[0]].sum(1), None, None


class _Collect(torch.autograd.Function):
    """Adds up each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return rows[places].sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[ctx.saved_tensors[0]], None, None


def _project(experts: Any, name: str, x: Tensor, offsets: Tensor, **options: Any) -> Tensor:
    (weight,), bias = autocast(getattr(experts, name)), getattr(experts, f"{name}_bias") if experts.has_bias else None
    if weight.element_size() == 1:
        if why_not := why_not_experts(experts):
            raise NotImplementedError(f"cutekit cannot run this layer: {why_not}. Use another experts_implementation.")
        options |= {"out_dtype": x.dtype, "scale_b": getattr(experts, f"{name}_scale_inv").mT}
        x, options["scale_a"] = quantize(x, "1x128")
    return grouped_gemm(x, weight if experts.is_transposed else weight.mT, offsets, bias=bias, **options)


def why_not_experts(experts: Any) -> str | None:
    """What keeps `convert` from switching these experts."""
    dtype = experts.down_proj.dtype
    if not (dtype in FP8_TYPES and isinstance(experts, FP8Experts)):
        return None if dtype in HALF_TYPES else f"experts are converted in 16 bits or FP8, and these are {dtype}"
    if tuple(experts.block_size or ()) != (SCALE_BLOCK, SCALE_BLOCK) or experts.activation_scheme == "static":
        return "FP8 experts need scales for 128×128 blocks, and no fixed activation scale"
    return None


def fused_gate(experts: Any) -> str | None:
    """The gated epilogue that does what these experts' own gate does, if there is one. It is worked out once."""
    if not hasattr(experts, "_cutekit_gate"):
        is_plain = type(experts)._apply_gate is moe._default_apply_gate
        is_plain |= type(experts) is FP8Experts and experts.swiglu_alpha is None and experts.limit is None
        is_usual = is_plain and experts.has_gate and experts.is_concatenated
        experts._cutekit_gate = gate_named(experts.act_fn) if is_usual else None
    return experts._cutekit_gate
