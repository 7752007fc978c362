"""Times the kernels of grouped and gated products on an H100, and shows how well the cost model chooses among them.

python benchmarks/fit_fused_model.py time timings.jsonl   # on the GPU; adds a line for each product
python benchmarks/fit_fused_model.py fit timings.jsonl    # anywhere; prints rates for ops/gemm/fused/_menu.py

timings/fused_h100.jsonl is such a file.
"""

import dataclasses
import functools
import json
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import cutekit
from cutekit._bench import gated, grouped
from cutekit.gemm_sm90 import Config
from cutekit.ops.gemm.fused import _menu, preview
from cutekit.ops.gemm.heuristics import kernel_for
from cutekit.runtime import Target, compile_all
from cutekit.runtime._tune import capture, race

H100 = Target(torch.device("meta"), "sm_90a", 132, "H100")
ROTATED_BYTES, REPLAY_SECONDS, ROUNDS = 150e6, 2e-3, 7


class Product(NamedTuple):
    """A kind names its features, such as "fp8 routed", which gathers its rows and has a gate. N counts both halves."""

    kind: str
    experts: int
    rows: int
    n: int
    k: int


def products() -> Iterator[Product]:
    qwen = [(128, rows, 1536, 2048) for rows in (8, 2048, 8192, 32768)]
    others = [
        (128, 8, 2048, 768),
        (128, 16384, 2048, 768),
        (8, 128, 4096, 14336),
        (8, 1024, 7168, 4096),
        (64, 6144, 2816, 2048),
    ]
    for kind in ("plain", "fp8"):
        yield from (Product(kind, *shape) for shape in grouped.PREFILL + grouped.DECODE + qwen + others)
    for kind in ("routed", "fp8 routed"):
        yield from (Product(kind, *shape) for shape in [*qwen, *grouped.PREFILL[::2]])
    yield from (Product("gradient", *shape) for shape in grouped.PREFILL + qwen[2:])
    mlps = [
        (1, 3072, 1024),
        (128, 14336, 4096),
        (512, 11008, 4096),
        (256, 3072, 1024),
        (2048, 8192, 2048),
        (16, 8192, 2048),
    ]
    yield from (Product("gated", 1, m, 2 * n, k) for m, n, k in gated.SHAPES + mlps)


@functools.cache
def pool(dtype: torch.dtype, device: str) -> torch.Tensor:
    """Random normal data, of which every operand is a view."""
    return torch.randn(5 * 2**28, dtype=torch.bfloat16, device=device).to(dtype)


def arguments(product: Product, device: str, index: int = 0) -> dict[str, Any]:
    """One of the product's sets of inputs, which use different weights."""
    kind, experts, rows, n, k = product
    data = pool(torch.float8_e4m3fn if "fp8" in kind else torch.bfloat16, device)
    a, w = data[-rows * k :].view(rows, k), data[index * experts * n * k :][: experts * n * k].view(experts, n, k)
    if kind == "gated":
        return {"a": a, "b": w[0].T, "activation": "swiglu"}
    found = {"a": a, "b": w.mT, "offsets": grouped.routing(experts, rows).cumsum(0).to(device, torch.int32)}
    if kind == "gradient":
        return found | {"a": data[: rows * n].view(rows, n).T, "b": a}
    if "routed" in kind:
        found |= {
            "a": a[: rows // 8],
            "gather": torch.randint(rows // 8, (rows,), device=device),
            "activation": "swiglu",
        }
    if "fp8" in kind:
        found["scale_a"] = torch.rand(k // 128, len(found["a"]), device=device).T
        found["scale_b"] = torch.rand(experts, n // 128, k // 128, device=device).mT
    return found


def time_product(product: Product, contenders: dict[Any, Any]) -> dict[Any, float]:
    """Microseconds for each contender, which is called with the product's arguments."""
    kind, experts, rows, n, k = product
    size = min(experts, rows) * n * k * (1 if "fp8" in kind else 2)
    sets = [
        arguments(product, "cuda", i)
        for i in range(1 + min(int(ROTATED_BYTES // size), 2**30 // (experts * n * k) - 1))
    ]
    sets *= math.ceil(REPLAY_SECONDS / max(rows * n * k / 4e14, size / 3e12) / len(sets))

    def graph(call: Any) -> torch.cuda.CUDAGraph:
        def calls() -> None:
            for given in sets:
                call(**given)

        return capture(calls)

    seconds = race({name: graph(call) for name, call in contenders.items()}, ROUNDS)
    return {name: round(1e6 * total / len(sets), 2) for name, total in seconds.items()}


def problem_of(product: Product) -> Any:
    return preview(H100, **arguments(product, "meta"))[0].problem


def measure(path: str) -> None:
    problems = list(map(problem_of, products()))
    compile_all((kernel_for(x, config) for x in problems for config in _menu.menu(x, H100)), "sm_90a")
    for product in products():
        call = cutekit.gemm if product.kind == "gated" else cutekit.grouped_gemm
        configs = _menu.menu(problem_of(product), H100)
        times = time_product(product, {config: functools.partial(call, config=config) for config in configs})
        with open(path, "a") as file:
            print(json.dumps([product, [[dataclasses.asdict(config), t] for config, t in times.items()]]), file=file)
        torch.cuda.empty_cache()


def fit(path: str) -> None:
    """Least squares on the logarithms of the times, with more weight on a product's best and on their differences."""
    from scipy.optimize import least_squares

    timed = []
    with open(path) as file:
        for fields, rows in map(json.loads, file):
            configs = [Config(**{k: tuple(v) if type(v) is list else v for k, v in x.items()}) for x, _ in rows]
            timed.append((Product(*fields), problem_of(Product(*fields)), configs, np.array([t for _, t in rows])))

    def expected(problem: Any, configs: list[Config], rates: _menu.Rates) -> np.ndarray:
        return np.array([_menu.estimate(problem, config, H100.occupancy, rates).microseconds for config in configs])

    def residuals(logs: np.ndarray) -> np.ndarray:
        found = [0.01 * (logs - np.log(_menu.RATES))]
        for _, problem, configs, times in timed:
            errors, weights = (
                np.log(expected(problem, configs, _menu.Rates(*np.exp(logs))) / times),
                (times.min() / times) ** 3,
            )
            common = np.average(errors, weights=weights)
            found += [(errors - common) * weights, [0.3 * common]]
        return np.concatenate(found)

    fitted = _menu.Rates(*(float(f"{x:.3g}") for x in np.exp(least_squares(residuals, np.log(_menu.RATES)).x)))
    for label, rates in (("present", _menu.RATES), ("fitted", fitted)):
        losses = {}
        for product, problem, configs, times in timed:
            offered = np.isin(
                np.arange(len(configs)), [configs.index(x) for x in _menu.menu(problem, H100) if x in configs]
            )
            losses[product] = times[offered][expected(problem, configs, rates)[offered].argmin()] / times[offered].min()
        print(
            f"{label}: {rates}\n  its choices are {np.mean(list(losses.values())):.3f} of the menu's best. The worst:"
        )
        for product in sorted(losses, key=losses.__getitem__)[:-6:-1]:
            print(f"  {losses[product]:.3f} {product}")


if __name__ == "__main__":
    {"time": measure, "fit": fit}[sys.argv[1]](sys.argv[2])
