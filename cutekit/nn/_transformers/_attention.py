"""`attn_implementation="cutekit"`."""

from typing import Any

import torch
from torch import Tensor

from cutekit.nn._transformers._masks import Mask, refuse
from cutekit.ops.attention import attention
from cutekit.ops.attention._layer import run_layer
from cutekit.ops.linear._api import autocast

_UNSUPPORTED = ("position_bias", "head_mask", "alibi_slopes", "score_mod", "block_indices", "indices", "cache")


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, sequence, size), caches included, and reads them in place."""
    if dropout:
        raise NotImplementedError(
            f"cutekit's attention has no dropout, and this model trains with {dropout}. Set attention_dropout "
            '(attn_pdrop in GPT-2) to 0 in its config, or use attn_implementation="sdpa".'
        )
    for name, given in keywords.items():
        if given is not None and name in _UNSUPPORTED:
            raise refuse(name)
    mask = _mask_of(module, keywords) if attention_mask is None else attention_mask
    if not isinstance(mask, Mask):
        raise refuse("a mask that is given as a tensor of four dimensions")
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast(query, key, value)
    starts = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if is_batched := starts[0] is None and mask.cu_seqlens is None:
        lengths = mask.seqused_q, mask.seqused_k, mask.leftpad_k
        out: Any = run_layer(query, key, value, s_aux, lengths, scaling, mask.causal, mask.window_size, softcap)
        if out is not None:
            return out, None

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options: dict[str, Any] = {"softmax_scale": scaling, "softcap": softcap or 0.0, "sinks": s_aux}
    options |= {"causal": mask.causal, "window_size": mask.window_size}
    if is_batched:
        return attention(
            q, k, v, leftpad_k=mask.leftpad_k, seqused_k=mask.seqused_k, seqused_q=mask.seqused_q, **options
        ), None  # type: ignore[return-value]
    if mask.seqused_k is not None:
        raise refuse("cu_seq_lens_q together with a padding mask or a static cache")
    starts_q, starts_k = (mask.cu_seqlens if x is None else x.to(q.device).int() for x in starts)
    out = attention(*(x.flatten(0, 1) for x in (q, k, v)), cu_seqlens_q=starts_q, cu_seqlens_k=starts_k, **options)
    return out.unflatten(0, q.shape[:2]), None


def _mask_of(module: Any, keywords: dict[str, Any]) -> Mask:
    """For a model that makes no mask."""
    causal = getattr(module, "is_causal", True) if keywords.get("is_causal") is None else keywords["is_causal"]
    if (window := keywords.get("sliding_window")) is None:
        return Mask(causal)
    return Mask(causal, (window - 1, 0 if causal else window - 1))
