"""All of attention's options together, drawn from seeds, against float64.

A seed fixes what decides the kernels, so that they compile once. Each of its calls then draws everything else.
"""

import math
import random

import pytest
import torch
from attention_reference import FP8, assert_gradients, assert_right, ints, paged, starts

import cutekit
from cutekit.runtime import target_for

TYPES = [(torch.bfloat16,) * 2] * 3 + [(torch.float16,) * 2] * 2 + [(FP8, FP8)] * 2
TYPES += [(torch.bfloat16, FP8), (torch.float16, FP8)]
SIZES = [(8, 40, 64), (72, 96), (104, 128), (136, 192), (200, 256)]


def draw_model(seed):
    rng = random.Random(seed)
    size = rng.choice(SIZES[seed % len(SIZES)])
    return {
        "types": TYPES[seed % len(TYPES)],
        "sizes": (size, rng.choice([size, size, min(size, 128), 8 * rng.randint(1, 32)])),
        "group": rng.choice([1, 2, 3, 4, 8, 20]),
        "page_size": rng.choice([0, 0, 0, 0, 0, 1, 6, 16, 48, 256]),
        "window": rng.random() < 0.4,
        "softcap": rng.choice([0, 0, 1.5, 30.0]),
    }


def draw_rows(rng, device, counts, is_packed, shape):
    """Random rows for sequences of `counts`, their offsets if they are packed, and a view of each sequence."""
    if not is_packed:
        rows = torch.randn(len(counts), shape[0], max(*counts, 1), shape[1], device=device).transpose(1, 2)
        rows = rows.contiguous() if rng.random() < 0.5 else rows
        return rows, None, list(rows)
    offsets = starts(counts, device, first=3)
    rows = torch.randn(sum(counts) + 5, *shape, device=device)
    rows[:3] = rows[-2:] = math.nan
    return rows, offsets, list(rows[3:-2].split(counts))


def draw_call(model, rng, device, scale):
    """Lengths reach about `scale` times 100. Every row that is not in use holds NaN."""
    batch, kv_heads, page_size = rng.choice([1, 2, 3, 5] + [40] * (scale > 5)), rng.randint(1, 2), model["page_size"]
    longest = [rng.choice(x) * scale // (4 if batch > 5 else 1) or 1 for x in ([0, 0, 1, 10, 40], [3, 30, 100])]
    packed_q, heads = rng.random() < 0.4, kv_heads * model["group"]
    packed_k = packed_q and not page_size and rng.random() < 0.6
    queries, keys = (
        [rng.choice([0, 1, n, rng.randint(1, n), rng.randint(1, n)]) for _ in range(batch)] for n in longest
    )
    q, query_starts, own_q = draw_rows(rng, device, queries, packed_q, (heads, model["sizes"][0]))
    k, key_starts, own_k = draw_rows(rng, device, keys, packed_k, (kv_heads, model["sizes"][0]))
    v, _, own_v = draw_rows(rng, device, keys, packed_k, (kv_heads, model["sizes"][1]))
    options = {"cu_seqlens_q": query_starts, "cu_seqlens_k": key_starts, **draw_options(model, rng, device, heads)}
    if rng.random() < 0.3:
        used = [rng.randint(0, len(x)) for x in own_q]
        options["seqused_q"] = ints(used, device)
        for x, n in zip(own_q, used, strict=True):
            x[n:] = math.nan
    ends, pads = [len(x) for x in own_k], [0] * batch
    if page_size or rng.random() < 0.5:
        ends = [rng.choice([n, n, rng.randint(0, n)]) for n in keys]
        options["seqused_k"] = ints(ends, device)
    if page_size in (0, 1) and rng.random() < 0.3:
        pads = [rng.randint(0, n) for n in ends]
        options["leftpad_k"] = ints(pads, device)
    for x, pad, end in zip(own_k + own_v, pads * 2, ends * 2, strict=True):
        x[:pad] = x[end:] = math.nan
    if page_size:
        k, v, options["page_table"] = paged(k, v, page_size, ends)
    if model["types"][1] == FP8:
        options |= {f"{x}_descale": torch.rand(batch, kv_heads, device=device) + 0.25 for x in "kv"}
    return q.to(model["types"][0]), k.to(model["types"][1]), v.to(model["types"][1]), options


def draw_options(model, rng, device, heads):
    sinks = torch.randn(heads, device=device).mul(3).to(rng.choice([torch.float32, torch.bfloat16]))
    return {
        "causal": rng.random() < 0.5,
        "window_size": (rng.choice([0, 5, 127, 300]) if model["window"] else None, rng.choice([None, None, 0, 70])),
        "softcap": model["softcap"],
        "sinks": sinks if rng.random() < 0.3 else None,
        "softmax_scale": rng.choice([None, None, 0.05, -0.1]),
        "max_seqlen_q": rng.choice([None, 1, 4096]),
        "max_seqlen_k": rng.choice([None, None, 1, 10**6]),
        "deterministic": rng.random() < 0.5,
    }


def fuzz(seed, calls, device, scale):
    model = draw_model(seed)
    for call in range(calls):
        print(f"seed {seed}, call {call}: {model}")
        rng = random.Random(1000 * seed + call)
        torch.manual_seed(1000 * seed + call)
        q, k, v, options = draw_call(model, rng, device, scale)
        if model["page_size"] or k.dtype == FP8 or target_for(q.device).family != "sm90":
            assert_right(cutekit.attention(q, k, v, return_lse=True, **options), q, k, v, **options)
        else:
            assert_gradients(q, k, v, through_lse=rng.random() < 0.5, **options)


@pytest.mark.sm90
@pytest.mark.sm100
@pytest.mark.parametrize("seed", range(30))
def test_on_the_card(seed):
    fuzz(seed, 12, "cuda", scale=30)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(9))
def test_on_short_sequences(device, seed):
    fuzz(seed, 3, device, scale=3)
