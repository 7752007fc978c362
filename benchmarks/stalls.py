"""Warms eight layers of Llama-3-8B from an empty cache, and then times calls on the host. Needs a GPU."""

import copy
import functools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import cutekit

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
COUNTS = random.Random(0).sample(range(1, 4097), 200)


def host_microseconds(call: Callable[..., object], *arguments: object, **keywords: object) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call(*arguments, **keywords)
    return 1e6 * (time.perf_counter() - start)


def compare(title: str, calls: dict[str, Callable[[], object]], rounds: int) -> None:
    """Each takes five turns in a row, as in a loop of its own."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name] += [host_microseconds(call) for _ in range(5)]
    print(f"{title}: {', '.join(f'{name} {statistics.median(x):.1f} µs' for name, x in times.items())}", flush=True)


def time_new(title: str, call: Callable[..., object], arguments: list[tuple[Any, ...]]) -> None:
    times = [host_microseconds(call, *each) for each in arguments]
    print(f"{title}: median {statistics.median(times):.0f} µs, mean {statistics.mean(times):.0f} µs", flush=True)


def as_checkpoint(model: Any) -> Any:
    model = copy.deepcopy(model)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight, layer.weight_scale_inv = map(torch.nn.Parameter, cutekit.quantize(layer.weight, "128x128"))
    return model


def decoding_step(model: Any, ids: torch.Tensor, with_cudnn: bool = False) -> Callable[[], object]:
    """With cuDNN's attention, which torch prefers, the stock step takes several times as long."""
    past = model(ids, logits_to_keep=1).past_key_values

    def step() -> None:
        torch.backends.cuda.enable_cudnn_sdp(with_cudnn)
        model(ids[:, :1], past_key_values=past)

    return step


@torch.no_grad()
def main() -> None:
    config = transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=8, **SIZES)
    with torch.device("cuda"):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    fp8 = as_checkpoint(stock)
    model, start = cutekit.nn.convert(copy.deepcopy(stock), verbose=False), time.perf_counter()
    kernels = cutekit.warmup(model, progress=False)
    print(f"{len(kernels)} kernels in {time.perf_counter() - start:.1f} s on {len(os.sched_getaffinity(0))} cores")
    models = {"cutekit": model, "cutekit in FP8": cutekit.nn.convert(fp8, verbose=False)}
    cutekit.warmup(models["cutekit in FP8"], progress=False)

    cutekit.runtime.allow_compilation(False)
    ids, x = torch.randint(1000, (1, 8192), device="cuda"), torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    for name, each in models.items():
        block, rows = each.model.layers[0], [(x[:m],) for m in COUNTS]
        block.mlp(x)  # torch's allocator then has the memory.
        time_new(f"{name}, a new M in a linear layer", block.self_attn.q_proj, rows)
        time_new(f"{name}, a new M in a gated MLP, which is two calls", block.mlp, rows)
        for m in COUNTS:
            each(ids[:, :m], logits_to_keep=1)
    q, cache = torch.randn(1, 1, 32, 128).to(x), torch.randn(1, 8192, 8, 128).to(x)
    time_new("a new length", cutekit.attention, [(q, cache[:, :n], cache[:, :n]) for n in range(1, 8193, 13)])

    # The prompts differ in length, so that neither converted model finds its lengths prepared by the other.
    steps = {name: decoding_step(each, ids[:, : 512 << i]) for i, (name, each) in enumerate(models.items())}
    steps["stock without cuDNN"] = decoding_step(stock, ids[:, :512])
    compare("an eager decoding step with a growing cache", steps, rounds=40)
    compare("the same with cuDNN", {"stock": decoding_step(stock, ids[:, :512], with_cudnn=True)}, rounds=4)
    layers = {name: each.model.layers[0].self_attn.q_proj for name, each in (models | {"stock": stock}).items()}
    compare("a linear layer on one row", {name: functools.partial(f, x[:1]) for name, f in layers.items()}, rounds=100)
    print("none of that compiled anything")

    cutekit.runtime.allow_compilation(True)
    experts = torch.randn(128, 768, 4096, dtype=x.dtype, device="cuda").mT
    inputs = [(x[:m], experts, torch.linspace(0, m, 128, device="cuda").int()) for m in COUNTS]
    for rows, _, offsets in inputs:  # This compiles. Under a grad mode of its own, it prepares none of the timed calls.
        with torch.enable_grad():
            cutekit.grouped_gemm(rows, experts, offsets)
    time_new("new rows in a grouped product", cutekit.grouped_gemm, inputs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["CUTEKIT_CACHE_DIR"]:
        main()
