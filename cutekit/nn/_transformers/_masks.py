"""Turns the masks of `transformers` into lengths, which stay on the GPU. A mask that lengths cannot express raises."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WAY_OUT = 'Use attn_implementation="sdpa" for this input.'


class Mask(NamedTuple):
    """Arguments of `cutekit.attention`. With `cu_seqlens`, the batch is read as one run of packed sequences."""

    causal: bool
    window_size: tuple[int | None, int | None] = (None, None)
    leftpad_k: Tensor | None = None
    seqused_k: Tensor | None = None
    seqused_q: Tensor | None = None
    cu_seqlens: Tensor | None = None

    @property
    def ndim(self) -> int:
        """`transformers` passes on a mask of four dimensions as one that is ready."""
        return 4


def refuse(problem: str) -> NotImplementedError:
    """The error for an input that cutekit's attention cannot honour."""
    return NotImplementedError(f"cutekit's attention cannot honour {problem}. {_WAY_OUT}")


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    local_size: int | None = None,
    **keywords: Any,
) -> Mask:
    """Called once in each forward pass, for each kind of layer. Offsets are the first query's and key's positions."""
    if isinstance(attention_mask, Mask):  # `generate` has made it already.
        return attention_mask
    if keywords.get("use_vmap"):
        raise refuse("a model's own and_mask_function or or_mask_function")
    if local_size is not None and local_size == getattr(keywords.get("config"), "attention_chunk_size", None):
        raise refuse("chunked attention")
    causal, device = "allow_is_bidirectional_skip" not in keywords, keywords["device"]
    mask = Mask(causal, (None, None) if local_size is None else (local_size - 1, 0) if causal else (local_size,) * 2)

    # Any mask that has been laid over the causal one shows beside the diagonal.
    if causal and q_length > 1 and not keywords.get("allow_is_causal_skip", True):
        batch, later = torch.arange(batch_size, device=device)[:, None], torch.arange(1, q_length, device=device)
        head, later = batch.new_zeros(()), later[None] + q_offset
        _require(~mask_function(batch, head, later - 1, later).any(), "blocks of tokens that see later ones")
        if attention_mask is None and not isinstance(q_offset, Tensor) and q_length == kv_length and local_size != 1:
            continues = mask_function(batch, head, later, later - 1).expand(batch_size, -1)
            return Mask(*mask[:2], cu_seqlens=_starts(continues))

    end = q_offset + q_length - kv_offset if causal else kv_length  # A static cache has unused keys beyond this.
    if attention_mask is not None:
        return _padded(mask, attention_mask[:, kv_offset : kv_offset + kv_length], end, q_length)
    if isinstance(end, Tensor) or end != kv_length:
        return Mask(*mask[:2], seqused_k=torch.zeros(batch_size, dtype=torch.int32, device=device).add_(end))
    return mask


def _starts(continues: Tensor) -> Tensor:
    """`cu_seqlens`, from whether each token but a row's first belongs to the sequence of the one before."""
    is_start = torch.nn.functional.pad(~continues, (1, 0), value=True).flatten()
    later = is_start[1:].nonzero().flatten() + 1
    return torch.cat([later.new_zeros(1), later, later.new_full((1,), is_start.numel())]).int()


def _padded(mask: Mask, is_token: Tensor, end: Any, q_length: int) -> Mask:
    """Each row's tokens must be one run, with any padding on its left and right."""
    positions = torch.arange(is_token.shape[1], dtype=torch.int32, device=is_token.device)
    is_token = is_token.bool() & (positions < end)
    stop = ((positions + 1) * is_token).amax(1)
    first = stop - is_token.sum(1, dtype=torch.int32)
    _require(
        (is_token | (positions < first[:, None]) | (positions >= stop[:, None])).all(),
        "padding between tokens, which generating from right-padded prompts gives: pad those on the left",
    )
    # Where a query's position matters, those on the padding at the right are left out, to keep the diagonal in place.
    has_diagonal = mask.causal or mask.window_size[0] is not None
    used = (stop + (q_length - end)).clamp(min=0).int() if has_diagonal else None
    return Mask(*mask[:2], first, stop, used)  # torch 2.11 cannot return a `_replace`d tuple from a compiled frame.


def _require(condition: Tensor, problem: str) -> None:
    """Compiled or captured code cannot wait for the answer, so there a failure is an assertion on the device."""
    if torch.compiler.is_compiling() or condition.is_cuda and torch.cuda.is_current_stream_capturing():
        torch._assert_async(condition, f"cutekit's attention cannot honour {problem}.")
    elif not condition:
        raise refuse(problem)
