"""Fits the constants of Hopper's cost model.

`measure FILE` times the model's favourites on random shapes, on a GPU. `fit FILE...` prints the constants that best
explain those times, and needs SciPy.
"""

import dataclasses
import json
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cutekit
from cutekit._kernels.gemm.operands import Operands
from cutekit.gemm_sm90 import Config
from cutekit.ops.gemm._checks import Options
from cutekit.ops.gemm._choice import describe
from cutekit.ops.gemm._problem import Problem
from cutekit.ops.gemm.heuristics import _sm90_model as model
from cutekit.ops.gemm.heuristics._sm90 import candidates
from cutekit.runtime._tune import capture, race

SM_COUNT = 132
FAVOURITES = 30


def shapes() -> Iterator[tuple[str, int, int, int]]:
    """A kind is the operands' majors in bfloat16, or an FP8 recipe."""
    rng = random.Random(5)
    for kind in ("nt",) * 420 + ("nn",) * 80 + ("tensor",) * 130 + ("block",) * 60:
        m_step, n_step = rng.choice([1, 1, 4, 64]), rng.choice([64, 128, 256, 512] if kind in ("nt", "nn") else [128])
        m, n = (step * math.ceil(2 ** rng.uniform(*x) / step) for step, x in ((m_step, (3, 13)), (n_step, (9.3, 14.5))))
        k = 128 * round(2 ** rng.uniform(2, 7.5 if m * n < 2e7 else 6))
        yield kind, m, n, k + (8 if kind == "nt" and rng.random() < 0.06 else 0)


def operands(kind: str, m: int, n: int, k: int, device: str) -> tuple[Any, ...]:
    """a, b, scale_a and scale_b."""
    dtype = torch.bfloat16 if kind in ("nt", "nn") else torch.float8_e4m3fn
    a, b = (torch.randn(shape, device=device).to(dtype) for shape in ((m, k), (k, n) if kind == "nn" else (n, k)))
    scale_shapes = {"tensor": [(), ()], "row": [(m, 1), (1, n)], "block": [(m, k // 128), (k // 128, n // 128)]}
    scales = [torch.ones(shape, device=device) for shape in scale_shapes.get(kind, ())] or [None, None]
    return a, b if kind == "nn" else b.T, *scales


def problem_of(kind: str, *shape: int) -> Problem:
    a, b, scale_a, scale_b = operands(kind, *shape, "meta")
    return describe(Operands(a, b, scale_a=scale_a, scale_b=scale_b), Options())[0]


def favourites(problem: Problem) -> list[Config]:
    ranked = sorted(candidates(problem, SM_COUNT, whole_menu=True), key=lambda candidate: candidate.microseconds)
    return [candidate.config for candidate in ranked[:FAVOURITES]]


def measure(kind: str, m: int, n: int, k: int) -> dict[str, Any]:
    sets = [operands(kind, m, n, k, "cuda")]
    size = sets[0][0].nbytes + sets[0][1].nbytes
    sets += [operands(kind, m, n, k, "cuda") for _ in range(int(150e6 // size))]
    sets *= math.ceil(6e-4 / max(m * n * k / 4e14, size / 3e12, 5e-6) / len(sets))

    def graph(config: Config) -> torch.cuda.CUDAGraph:
        def calls() -> None:
            for a, b, scale_a, scale_b in sets:
                cutekit.gemm(a, b, scale_a=scale_a, scale_b=scale_b, config=config)

        return capture(calls)

    seconds = race({config: graph(config) for config in favourites(problem_of(kind, m, n, k))}, rounds=7)
    torch.cuda.empty_cache()
    times = [(dataclasses.asdict(config), 1e6 * total / len(sets)) for config, total in seconds.items()]
    return {"kind": kind, "shape": (m, n, k), "times": times}


def fit(rows: list[dict[str, Any]]) -> None:
    from scipy.optimize import least_squares

    columns, groups = [], []
    for index, row in enumerate(rows):
        configs = [Config(**{k: tuple(v) if isinstance(v, list) else v for k, v in c.items()}) for c, _ in row["times"]]
        runs = [(row["shape"][0], c["splits"], c["reduce_in"] == "cluster", time) for c, time in row["times"]]
        kernels = model.Kernels.of(problem_of(row["kind"], *row["shape"]), configs)
        columns.append(np.hstack([*kernels, np.array(runs)]))
        groups += [index] * len(configs)
    *fields, m, splits, in_cluster, times = np.vstack(columns).T
    starts = np.flatnonzero(np.diff(groups, prepend=-1))

    def over_shape(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        return operation.reduceat(values, starts)[groups]

    def expect(logs: np.ndarray) -> np.ndarray:
        return model.estimate(model.Kernels(*fields), m, splits, in_cluster, SM_COUNT, model.Rates(*np.exp(logs)))[0]

    def residuals(logs: np.ndarray) -> np.ndarray:
        """The clock differs from shape to shape, so what counts is the order within each, most among the fastest."""
        expected = expect(logs)
        errors = np.log(expected / times)
        weights = np.maximum(*(over_shape(np.minimum, x) / x for x in (times, expected))) ** 8
        offsets = over_shape(np.add, weights * errors) / over_shape(np.add, weights)
        return np.concatenate([weights * (errors - offsets), 0.3 * offsets[starts], 0.02 * (logs - before)])

    before = np.log(model.RATES)
    logs = least_squares(residuals, before, loss="soft_l1", f_scale=0.03).x
    print(*(f"{name} = {value:.3g}" for name, value in zip(model.Rates._fields, np.exp(logs), strict=True)), sep="\n")
    expected = expect(logs)
    lost = (times / over_shape(np.minimum, times))[expected == over_shape(np.minimum, expected)]
    print(f"On {len(rows)} shapes its choice takes {lost.mean():.3f} of the best time, and {lost.max():.3f} at worst.")


if __name__ == "__main__":
    action, *paths = sys.argv[1:]
    if action == "measure":
        with open(paths[0], "w") as file:
            for shape in shapes():
                print(json.dumps(measure(*shape)), file=file, flush=True)
    else:
        fit([json.loads(line) for path in paths for line in Path(path).read_text().splitlines()])
