"""Two layers of public models with random bfloat16 weights, converted against stock, both under `torch.compile`."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import cutekit
from cutekit._bench._measure import OURS, Case, relative_error
from cutekit.nn._bridge import bridge

_COMMON = {"num_hidden_layers": 2, "vocab_size": 8192, "num_attention_heads": 32, "head_dim": 128}
MODELS: dict[str, dict[str, Any]] = {
    "Llama-3-8B": {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8},
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_key_value_heads": 4,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    },
}  # fmt: skip
TOKENS = 2, 4096
CACHED_TOKENS = 1024
_SetUp = tuple[str, str]  # the names that `transformers` has for a way to run attention, and experts


def _cudnn_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **_: Any) -> Any:
    """While compiling, `transformers` would build a mask and take a slow kernel, which would flatter cutekit."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2), None


def _models(name: str, fp8: str | None, set_ups: list[_SetUp]) -> list[Any]:
    """The converted model, and the stock one in each set-up. They share their weights."""
    import transformers

    transformers.AttentionInterface.register("cudnn_causal", _cudnn_attention)
    config = transformers.AutoConfig.for_model(**_COMMON, **MODELS[name])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    stock = [copy.deepcopy(model, {id(x): x for x in model.parameters()}) for _ in set_ups]
    for each, (attention, experts) in zip(stock, set_ups, strict=True):
        each.set_attn_implementation(attention)
        if experts:
            each.set_experts_implementation(experts)
    torch.compiler.reset()
    return [cutekit.nn.convert(model, fp8, verbose=False), *stock]


def _set_ups(name: str, batch: int | None) -> list[_SetUp]:
    """Those that may be the fastest. `batched_mm` copies an expert's weights for each token, which suits only a few."""
    experts = ["grouped_mm", *["batched_mm"] * (batch == 1)] if "num_experts" in MODELS[name] else [""]
    return list(itertools.product(["sdpa", "eager"] if batch else ["cudnn_causal"], experts))


def _whole_sequences(model: Any, ids: Tensor, trains: bool) -> Callable[[], Tensor]:
    compiled, mask = torch.compile(model, dynamic=False), torch.ones_like(ids)

    def step() -> Tensor:
        with torch.set_grad_enabled(trains):
            result = compiled(ids, attention_mask=mask, labels=ids if trains else None, use_cache=False)
        if trains:
            torch.autograd.grad(result.loss, list(model.parameters()))
        return result.logits.detach()

    return step


def _one_token(model: Any, ids: Tensor) -> Callable[[], Tensor]:
    import transformers

    compiled, cache = torch.compile(model, dynamic=False), transformers.StaticCache(model.config, 2 * CACHED_TOKENS)
    with torch.no_grad():
        for part in ids.split(128, 1):  # All at once, eager attention's scores would take 17 GB.
            model(part, past_key_values=cache, logits_to_keep=1)
    last = ids[:, -1:].contiguous()

    @torch.no_grad()
    def step() -> Tensor:
        torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)  # Each step redoes the last token.
        return compiled(last, past_key_values=cache).logits

    return step


def case(group: str, name: str, fp8: str | None = None, batch: int | None = None) -> Case:
    """Prefill, a training step, or with `batch` a decoding step. The error is that of the logits against stock's."""
    set_ups = _set_ups(name, batch)
    names = [OURS, *(" ".join(["transformers", *set_up]).strip() for set_up in set_ups)]

    def steps() -> tuple[Any, ...]:
        ids = torch.randint(_COMMON["vocab_size"], (batch, CACHED_TOKENS) if batch else TOKENS, device="cuda")
        make = _one_token if batch else functools.partial(_whole_sequences, trains="train" in group)
        return tuple(make(model, ids) for model in _models(name, fp8, set_ups))

    return Case(
        group,
        f"{name}, batch {batch}" if batch else name,
        flops=0,
        bytes=0,
        make_inputs=steps,
        contenders={name: functools.partial(lambda i, *steps: steps[i](), i) for i, name in enumerate(names)},
        error=lambda logits, ours, stock, *_: relative_error(logits, stock().double()),
        tolerance=0.3 if fp8 else 0.1,  # Random layers magnify rounding, and it changes some tokens' experts.
        rotates=False,
    )


def cases(all_peers: bool) -> Iterator[Case]:
    """None without `transformers`."""
    if bridge is None:
        return
    for name in MODELS:
        yield from (case("model-prefill", name), case("model-train", name))
        yield from (case(f"model-decode-{batch}", name, batch=batch) for batch in (1, 32))
    yield case("model-train-fp8", "Llama-3-8B", "block")
