"""Seeded random routings on the card, through every kernel of the menu, into poisoned outputs between guard bands."""

import random

import pytest
import torch
from groups import check_grouped, dequantized, ends_of, grouped_reference, guarded
from products import error, normal

import cutekit
from cutekit.ops.gemm.fused import _menu, preview

pytestmark = pytest.mark.sm90
E4M3 = torch.float8_e4m3fn
KINDS = ["plain", "n-major", "counts", "along K", "routed", "fp8 rows", "fp8 blocks", "fp8 routed", "fp8 to fp8"]


def sizes_of(rng):
    """Empty groups, single rows, sizes around a tile's, and one group with nearly everything."""
    groups, scale = rng.choice([1, 2, 7, 32, 33, 130, 260]), rng.choice([2, 40, 300])
    edges = [0, 0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257]
    sizes = [rng.choice(edges) if rng.random() < 0.4 else int(rng.expovariate(1 / scale)) for _ in range(groups)]
    sizes[rng.randrange(groups)] += rng.choice([0, 0, 2500])
    return sizes


def arguments(kind, rng):
    sizes, is_fp8 = sizes_of(rng), kind.startswith("fp8")
    groups, rows, dtype = len(sizes), sum(sizes) // 4 * 4 + rng.choice([4, 37]), E4M3 if is_fp8 else torch.bfloat16
    n, k = (
        (rng.choice([256, 768, 1280]), rng.choice([128, 400, 1024]))
        if is_fp8
        else (8 * rng.randint(5, 99) * 2, 8 * rng.randint(3, 99))
    )
    n = min(n, 256) if groups > 100 else n  # The reference holds all weights in float64.
    offsets = ends_of(sizes, "cuda")
    if rng.random() < 0.2:
        offsets[rng.randrange(groups)] = rng.choice([-7, 0, 2**31 - 1])
    if kind == "along K":
        return {"a": normal(rows, k, device="cuda").T, "b": normal(rows, n, device="cuda"), "offsets": offsets}
    b = (
        normal(groups, k, n, device="cuda")
        if kind == "n-major"
        else normal(groups, n, k, device="cuda", dtype=dtype).mT
    )
    if kind == "counts":
        return {"a": normal(groups, 300, k, device="cuda"), "b": b, "counts": torch.tensor(sizes, device="cuda").int()}
    found, is_routed = {"b": b, "offsets": offsets}, kind.endswith(("routed", "to fp8"))
    tokens = rows // 3 + 2 if is_routed else rows
    found["a"] = normal(tokens, k, device="cuda", dtype=dtype)
    if is_routed:
        found |= {
            "gather": torch.randint(-1, tokens + 1, (rows,), device="cuda"),
            "activation": "swiglu",
            "alpha": 0.05,
        }
        found["row_weights"] = torch.rand(rows, device="cuda")
    if is_fp8:
        blocks = (1, n) if kind == "fp8 rows" else (-(-k // 128), n // 128)
        found["scale_a"] = torch.rand(blocks[0], tokens, device="cuda").T + 0.5
        found["scale_b"] = torch.rand(groups, *blocks, device="cuda") + 0.5
    return found


def check_quantized(given, config):
    expected, inside = grouped_reference(**given)
    (q, around_q), (scale, around_scale) = (
        guarded(expected.shape, E4M3, "cuda"),
        guarded((len(expected), expected.shape[1] // 128), torch.float32, "cuda"),
    )
    cutekit.grouped_gemm(**given, quantize="1x128", out=(q, scale), config=config)
    result = dequantized(q, scale)[inside]
    assert error(result, expected[inside]) < 3.5e-2 if expected.any() else not result.any()
    assert around_q.float().isfinite().sum() == result.numel() == 128 * around_scale.isfinite().sum()


@pytest.mark.parametrize("choice", range(5))
@pytest.mark.parametrize("kind", KINDS)
def test_random_routings(kind, choice):
    rng, target = random.Random(f"{kind} {choice}"), cutekit.runtime.target_for(torch.device("cuda", 0))
    torch.manual_seed(choice)
    for _ in range(12):
        given, quantize = arguments(kind, rng), "1x128" if kind == "fp8 to fp8" else None
        menu = _menu.menu(preview(target, **given, quantize=quantize)[0].problem, target)
        config = menu[choice % len(menu)]
        if quantize:
            check_quantized(given, config)
            continue
        result = check_grouped(**given, config=config)
        fresh = cutekit.grouped_gemm(**given, config=config)
        inside = grouped_reference(**given)[1]
        assert torch.equal(fresh[inside], result) and not fresh[~inside].any()


def test_a_captured_graph_serves_any_routing():
    a, b, rng = normal(9000, 256, device="cuda"), normal(16, 2048, 256, device="cuda").mT, random.Random(0)
    offsets, graph = ends_of([500] * 16, "cuda"), torch.cuda.CUDAGraph()
    cutekit.grouped_gemm(a, b, offsets)
    with torch.cuda.graph(graph):
        results = [cutekit.grouped_gemm(a, b, offsets) for _ in range(3)]
    for _ in range(8):
        offsets.copy_(torch.tensor(sorted(rng.randint(0, 9000) for _ in range(16))))
        graph.replay()
        assert all(error(result, grouped_reference(a, b, offsets)[0]) < 3e-3 for result in results)
