"""Warms eight layers of Llama-3-8B from an empty cache, and then times calls on the host. Needs a GPU."""

import copy
import functools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import transformers

import cutekit

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def host_microseconds(call: Callable[..., object], *arguments: object, **keywords: object) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call(*arguments, **keywords)
    return 1e6 * (time.perf_counter() - start)


def compare(title: str, calls: dict[str, Callable[[], object]]) -> None:
    rounds = [list(map(host_microseconds, calls.values())) for _ in range(60)]
    medians = (f"{name} {statistics.median(times):.1f} µs" for name, *times in zip(calls, *rounds, strict=True))
    print(f"{title}: {', '.join(medians)}", flush=True)


@torch.no_grad()
def main() -> None:
    config = transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=8, **SIZES)
    with torch.device("cuda"):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model, start = cutekit.nn.convert(copy.deepcopy(stock), verbose=False), time.perf_counter()
    kernels = cutekit.warmup(model, progress=False)
    print(f"{len(kernels)} kernels in {time.perf_counter() - start:.1f} s on {len(os.sched_getaffinity(0))} cores")

    cutekit.runtime.allow_compilation(False)
    ids, counts = torch.randint(1000, (1, 8192), device="cuda"), random.Random(0).sample(range(1, 4097), 200)
    x, block = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda"), model.model.layers[0]
    for name, layer in (("a linear layer", block.self_attn.q_proj), ("a gated MLP, which is two calls", block.mlp)):
        print(f"a new M in {name}: {statistics.median(host_microseconds(layer, x[:m]) for m in counts):.0f} µs")
    for m in counts:
        model(ids[:, :m], logits_to_keep=1)
    q, cache = torch.randn(1, 1, 32, 128).to(x), torch.randn(1, 8192, 8, 128).to(x)
    times = [host_microseconds(cutekit.attention, q, cache[:, :n], cache[:, :n]) for n in range(1, 8193, 13)]
    print(f"a new length: {statistics.median(times):.0f} µs; neither compiled anything", flush=True)

    steps = {}
    for name, each in (("cutekit", model), ("stock", stock)):
        past = each(ids[:, :512], logits_to_keep=1).past_key_values
        steps[name] = functools.partial(each, ids[:, :1], past_key_values=past)
    compare("an eager decoding step with a growing cache", steps)

    cutekit.runtime.allow_compilation(True)
    plain, fp8 = stock.model.layers[0].self_attn.q_proj, copy.deepcopy(block.self_attn.q_proj)
    weight, fp8.weight_scale_inv = cutekit.quantize(plain.weight, "128x128")
    fp8.weight = torch.nn.Parameter(weight, requires_grad=False)
    layers = {"cutekit": block.self_attn.q_proj, "cutekit in FP8": fp8, "stock": plain}
    compare("a linear layer on one row", {name: functools.partial(each, x[:1]) for name, each in layers.items()})
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            weight, layer.weight_scale_inv = cutekit.quantize(layer.weight, "128x128")
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    compare("that decoding step with FP8 weights in cutekit's", steps)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["CUTEKIT_CACHE_DIR"]:
        main()
