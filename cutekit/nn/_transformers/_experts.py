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
    """Sorts the tokens by expert without moving them. An index past the last expert adds nothing."""
    (tokens, top_k), name = top_k_index.shape, "gate_up_proj" if self.has_gate else "up_proj"
    (x,) = autocast(hidden_states)
    experts, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(len(self.down_proj), dtype=experts.dtype, device=experts.device)
    offsets, gate = torch.searchsorted(experts, numbers, right=True, out_int32=True), fused_gate(self)
    hidden = _project(self, name, x, offsets, gather=order // top_k, activation=gate)
    if gate is None:
        hidden = self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden)
    rows = _project(self, "down_proj", hidden, offsets, row_weights=top_k_weights.flatten()[order])
    places = torch.empty_like(order).scatter_(0, order, torch.arange(order.numel(), device=order.device))
    return rows[places].view(tokens, top_k, rows.shape[-1]).sum(1).to(hidden_states.dtype)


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
