"""`experts_implementation="cutekit"`."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from cutekit.nn._gated import gate_named
from cutekit.ops.grouped_gemm import grouped_gemm
from cutekit.ops.linear._api import autocast


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Sorts the tokens by expert without moving them. An index past the last expert adds nothing."""
    (tokens, top_k), name = top_k_index.shape, "gate_up_proj" if self.has_gate else "up_proj"
    x, first, second = autocast(hidden_states, getattr(self, name), self.down_proj)
    first, second = (first, second) if self.is_transposed else (first.mT, second.mT)
    first_bias, second_bias = (getattr(self, f"{name}_bias"), self.down_proj_bias) if self.has_bias else (None, None)

    experts, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(first.shape[0], dtype=experts.dtype, device=experts.device)
    offsets, gate = torch.searchsorted(experts, numbers, right=True, out_int32=True), fused_gate(self)
    hidden = grouped_gemm(x, first, offsets, gather=order // top_k, bias=first_bias, activation=gate)
    if gate is None:
        hidden = self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden)
    rows = grouped_gemm(hidden, second, offsets, bias=second_bias, row_weights=top_k_weights.flatten()[order])
    places = torch.empty_like(order).scatter_(0, order, torch.arange(order.numel(), device=order.device))
    return rows[places].view(tokens, top_k, rows.shape[-1]).sum(1).to(hidden_states.dtype)


def fused_gate(experts: Any) -> str | None:
    """The gated epilogue that does what these experts' own gate does, if there is one. It is worked out once."""
    if not hasattr(experts, "_cutekit_gate"):
        is_usual = experts.has_gate and experts.is_concatenated and type(experts)._apply_gate is moe._default_apply_gate
        experts._cutekit_gate = gate_named(experts.act_fn) if is_usual else None
    return experts._cutekit_gate
