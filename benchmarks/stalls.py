"""Warms a layer of Llama-3-8B from an empty cache, and then times what used to stall. Needs a GPU."""

import copy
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


@torch.no_grad()
def main() -> None:
    config = transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=1, **SIZES)
    with torch.device("cuda"):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model, start = cutekit.nn.convert(copy.deepcopy(stock), verbose=False), time.perf_counter()
    kernels = cutekit.warmup(model, progress=False)
    print(f"{len(kernels)} kernels in {time.perf_counter() - start:.1f} s on {len(os.sched_getaffinity(0))} cores")

    cutekit.runtime.allow_compilation(False)
    ids, counts = torch.randint(1000, (1, 8192), device="cuda"), random.Random(0).sample(range(1, 4097), 200)
    x, layer = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda"), model.model.layers[0].self_attn.q_proj
    print(f"a new M: {statistics.median(host_microseconds(layer, x[:m]) for m in counts):.0f} µs")
    for m in counts:
        model(ids[:, :m], logits_to_keep=1)
    q, cache = torch.randn(1, 1, 32, 128).to(x), torch.randn(1, 8192, 8, 128).to(x)
    times = [host_microseconds(cutekit.attention, q, cache[:, :n], cache[:, :n]) for n in range(1, 8193, 13)]
    print(f"a new length: {statistics.median(times):.0f} µs; neither compiled anything", flush=True)

    for name, each in (("cutekit", model), ("stock", stock)):
        past = each(ids[:, :512], logits_to_keep=1).past_key_values
        steps = [host_microseconds(each, ids[:, :1], past_key_values=past) for _ in range(30)]
        print(f"an eager decoding step of one layer, {name}: {statistics.median(steps):.0f} µs on the host", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["CUTEKIT_CACHE_DIR"]:
        main()
