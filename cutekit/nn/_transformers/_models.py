"""Switches the models of `transformers` to cutekit's attention and experts, and says which it cannot."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.pytorch_utils import Conv1D as StockConv1D

from cutekit.nn._fp8 import fp8_linear
from cutekit.nn._transformers._attention import attention_forward
from cutekit.nn._transformers._experts import experts_forward, fused_gate, why_not_experts
from cutekit.nn._transformers._masks import make_mask
from cutekit.ops._tensors import HALF_TYPES
from cutekit.ops.attention import kernels_for
from cutekit.ops.linear import linear
from cutekit.runtime import Kernel, target_for

NAME = "cutekit"
_HEAD_SIZES = range(8, 257, 8)


class Conv1D(StockConv1D):
    """GPT-2's linear layer, whose weight is (in features, out features)."""

    fp8: str | None = None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.t()
        return linear(x, weight, self.bias) if self.fp8 is None else fp8_linear(x, weight, self.bias, self.fp8)


def register() -> None:
    """Makes the name known to `transformers`."""
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)
    for interface in (ExpertsInterface, FP8ExpertsInterface):
        interface.register(NAME, experts_forward)


def output_layers(model: Module) -> list[Module]:
    """The layers that give logits. FP8 would cost those too much accuracy."""
    return [head for part in _parts(model) if (head := part.get_output_embeddings()) is not None]


def convert(model: Module) -> None:
    """Switches each config whose attention, or whose experts, cutekit can run."""
    for part in _parts(model):
        if _why_not_attention(part) is None:
            part.config._attn_implementation_internal = NAME
    for module in model.modules():
        if _is_experts(module) and why_not_experts(module) is None:
            module.config._experts_implementation_internal = NAME  # type: ignore[union-attr]
            fused_gate(module)


def describe(module: Any, model: Module) -> tuple[bool, str] | None:
    """For an attention or experts module: whether it runs on cutekit, and as what or else why not."""
    if uses_cutekit_experts(module):
        return True, f"experts{f', fused as {gate}' if (gate := fused_gate(module)) else ''}"
    if _is_experts(module):
        return False, why_not_experts(module) or "convert has not been called on it"
    is_innermost = not any(_is_attention(child) for child in module.children())
    owners = (
        [part for part in _parts(model) if any(module is inner for inner in part.modules())]
        if _is_attention(module) and is_innermost
        else []
    )
    if not owners:
        return None
    if owners[-1].config._attn_implementation == NAME:
        return True, "attention"
    return False, _why_not_attention(owners[-1]) or "convert has not been called on it"


def uses_cutekit_experts(module: Any) -> bool:
    """Whether the module is a layer of experts that runs on cutekit."""
    return _is_experts(module) and module.config._experts_implementation == NAME


def attention_kernels(model: Module, dtype: torch.dtype | None, backward: bool, arch: str) -> list[Kernel]:
    """Every kernel that the model's attention can need on `arch`, for inputs of `dtype` or else of the model's type."""
    kernels = []
    for part in _parts(model):
        config = part.config.get_text_config()
        if config._attn_implementation != NAME:
            continue
        size, heads = _head_size(config), config.num_attention_heads
        sizes = size, heads, getattr(config, "num_key_value_heads", None) or heads
        options: dict[str, Any] = {"backward": backward, "value_size": getattr(config, "v_head_dim", None)}
        options["softcap"] = bool(getattr(config, "attn_logit_softcapping", None))
        for window in {False, getattr(config, "sliding_window", None) is not None}:
            kernels += kernels_for(dtype or part.dtype, *sizes, window=window, arch=arch, **options)
    return kernels


def _parts(model: Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _is_attention(module: Module) -> bool:
    return type(module).__name__.endswith("Attention")


def _is_experts(module: Module) -> bool:
    """`use_experts_implementation` gives a module these."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj", "config"))


def _head_size(config: Any) -> int:
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    return size or getattr(config, "hidden_size", 0) // getattr(config, "num_attention_heads", 1)


def _why_not_attention(part: Any) -> str | None:
    if not (part._supports_attention_backend and part._supports_flash_attn and part._can_set_attn_implementation()):
        return "the model does not support attention that takes no mask tensor"
    if part.dtype not in HALF_TYPES:
        return (
            f'attention needs 16 bits, and the model is {part.dtype}; under autocast, set_attn_implementation("{NAME}")'
        )
    if (size := _head_size(part.config.get_text_config())) not in _HEAD_SIZES:
        return f"its head size is {size}, and attention needs a multiple of 8 up to 256"
    if getattr(part.config, "attention_chunk_size", None):
        return "attention has no chunked masks"
    if part.training and part.device.type == "cuda" and target_for(part.device).family != "sm90":
        return "attention has no backward pass on Blackwell; for inference, call eval() before convert"
    return None
