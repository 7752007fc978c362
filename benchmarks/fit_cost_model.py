"""Fits the constants of Hopper's GEMM cost model to the timings in `timings/gemm_h100.csv`.

With no arguments it prints the constants that best explain those times. That needs SciPy, from the `dev` extra, and no
GPU. `measure FILE [SECONDS]` makes such a file on a GPU: it times the model's favourites, and cuBLAS, shape by shape.
"""

import csv
import functools
import itertools
import math
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cutekit._bench import fp8, gemm
from cutekit._kernels.gemm.operands import Operands
from cutekit.gemm_sm90 import Config
from cutekit.ops.gemm._checks import Options
from cutekit.ops.gemm._choice import describe
from cutekit.ops.gemm._launch import tma_launch
from cutekit.ops.gemm._problem import Problem
from cutekit.ops.gemm.heuristics import _sm90_model as model
from cutekit.ops.gemm.heuristics import kernel_for
from cutekit.ops.gemm.heuristics._sm90 import candidates
from cutekit.runtime import compile_all, target_for
from cutekit.runtime._occupancy import typical_occupancy
from cutekit.runtime._tune import capture, race

TIMINGS = Path(__file__).parent / "timings" / "gemm_h100.csv"
COLUMNS = "kind,m,n,k,rows,columns,tile_k,ctas_m,ctas_n,warpgroups,pingpong,swap,splits,in_cluster,microseconds"
H100 = typical_occupancy("sm90", 132)
FAVOURITES = 20
ROTATED_BYTES = 150e6
TUNED_WEIGHT = 10
PULL = 1.5  # towards the model's present constants, which holds those that the timings determine poorly


class Case(NamedTuple):
    """A kind is the operands' majors in bfloat16, or an FP8 recipe."""

    kind: str
    m: int
    n: int
    k: int


TUNED = [
    *(Case("nt", *shape[:3]) for group in ("large", "mid", "decode", "deep") for shape in gemm.SHAPES[group]),
    *(Case(kind, *shape) for kind in ("tensor", "block") for shape in fp8.SHAPES),
]


def cases() -> Iterator[Case]:
    """The benchmark's tuned groups, and then random shapes. `models` and `random` are left out, to test the fit."""
    yield from TUNED
    rng = random.Random(5)
    for kind in ("nt", "nt", "tensor", "nt", "nn", "nt", "block", "nt") * 100:
        m_step, n_step = rng.choice([1, 1, 4, 64]), rng.choice([64, 128, 256, 512] if kind in ("nt", "nn") else [128])
        m, n = (step * math.ceil(2 ** rng.uniform(*x) / step) for step, x in ((m_step, (3, 13)), (n_step, (9.3, 14.5))))
        k = 128 * round(2 ** rng.uniform(2, 7.5 if m * n < 2e7 else 6))
        yield Case(kind, m, n, k + (8 if kind == "nt" and rng.random() < 0.06 else 0))


@functools.cache
def pool(dtype: torch.dtype, device: str) -> torch.Tensor:
    """Random normal data, of which every operand is a view."""
    return torch.randn(2**29, dtype=torch.bfloat16, device=device).to(dtype)


def operands(case: Case, device: str, index: int = 0) -> Operands:
    """One of the case's sets of inputs, which do not overlap."""
    kind, m, n, k = case
    data = pool(torch.bfloat16 if kind in ("nt", "nn") else torch.float8_e4m3fn, device)
    a_size, b_size = (-(-rows * k // 512) * 512 for rows in (m, n))
    a, b = data[index * (a_size + b_size) :][: m * k].view(m, k), data[index * (a_size + b_size) + a_size :][: n * k]
    ones, pitch = pool(torch.float32, device), -(-m // 4) * 4
    scales = [ones[0], ones[0]] if kind == "tensor" else [None, None]
    if kind == "block":
        scales = [ones.as_strided((m, k // 128), (1, pitch)), ones.as_strided((k // 128, n // 128), (1, k // 128))]
    return Operands(a, b.view(k, n) if kind == "nn" else b.view(n, k).T, scale_a=scales[0], scale_b=scales[1])


def problem_of(case: Case) -> Problem:
    return describe(operands(case, "meta"), Options())[0]


def favourites(problem: Problem) -> list[Config]:
    ranked = sorted(candidates(problem, H100, whole_menu=True), key=lambda candidate: candidate.microseconds)
    return [candidate.config for candidate in ranked[:FAVOURITES]]


def time_case(case: Case, launches: dict[Config, Any]) -> dict[Config | None, float]:
    """Microseconds for each config and, in bfloat16, for cuBLAS under None."""
    first = operands(case, "cuda")
    size, out = first.a.nbytes + first.b.nbytes, torch.empty(case.m, case.n, dtype=torch.bfloat16, device="cuda")
    sets = [operands(case, "cuda", i)._replace(out=out) for i in range(1 + int(ROTATED_BYTES // size))]
    sets *= math.ceil(4e-4 / max(case.m * case.n * case.k / 4e14, size / 3e12, 5e-6) / len(sets))
    addresses = [[0 if x is None else x.data_ptr() for x in tensors] for tensors in sets]
    starts = {config: launch.load(target_for(out.device)) for config, launch in launches.items()}
    graphs: dict[Config | None, Any] = {
        config: capture(lambda start=start: [start(first, at, (1.0, 1.0)) for at in addresses])
        for config, start in starts.items()
    }
    if first.scale_a is None:
        graphs[None] = capture(lambda: [torch.mm(x.a, x.b, out=out) for x in sets])
    return {config: 1e6 * seconds / len(sets) for config, seconds in race(graphs, rounds=5).items()}


def measure(path: str, seconds: float) -> None:
    problems = {case: problem_of(case) for case in cases()}
    ranked = {case: favourites(problem) for case, problem in problems.items()}
    compile_all(
        (
            kernel_for(problems[case].transposed() if c.swap else problems[case], c)
            for case in ranked
            for c in ranked[case]
        ),
        "sm_90a",
    )
    end = time.monotonic() + seconds
    with open(path, "w") as file:
        print(COLUMNS, file=file)
        for case in itertools.takewhile(lambda _: time.monotonic() < end, ranked):
            launches = {config: tma_launch(problems[case], config, H100) for config in ranked[case]}
            for c, microseconds in time_case(case, launches).items():
                fields = c and (
                    *c.tile,
                    c.tile_k or 0,
                    *c.cluster,
                    c.warpgroups,
                    c.pingpong,
                    c.swap,
                    c.splits,
                    c.reduce_in == "cluster",
                )
                print(*case, *map(int, fields or [0] * 10), f"{microseconds:.2f}", sep=",", file=file, flush=True)


def read(path: Path) -> dict[Case, dict[Config, float]]:
    """cutekit's times. The rows with no tile are cuBLAS's."""
    found: dict[Case, dict[Config, float]] = {}
    for kind, *numbers, microseconds in list(csv.reader(path.read_text().splitlines()))[1:]:
        m, n, k, rows, columns, tile_k, ctas_m, ctas_n, warpgroups, pingpong, swap, splits, in_cluster = map(
            int, numbers
        )
        if rows:
            config = Config(
                (rows, columns), tile_k or None, (ctas_m, ctas_n), None, bool(swap), splits,
                "cluster" if in_cluster else "workspace", warpgroups=warpgroups, pingpong=bool(pingpong),
            )  # fmt: skip
            found.setdefault(Case(kind, m, n, k), {})[config] = float(microseconds)
    return found


def fit(timings: dict[Case, dict[Config, float]]) -> None:
    from scipy.optimize import least_squares

    columns, groups = [], []
    for index, (case, times_of) in enumerate(timings.items()):
        runs = [(case.m, c.splits, c.reduce_in == "cluster", microseconds) for c, microseconds in times_of.items()]
        columns.append(np.hstack([*model.Kernels.of(problem_of(case), list(times_of)), np.array(runs)]))
        groups += [index] * len(runs)
    *fields, m, splits, in_cluster, times = np.vstack(columns).T
    starts = np.flatnonzero(np.diff(groups, prepend=-1))

    def over_shape(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        return operation.reduceat(values, starts)[groups]

    def expect(logs: np.ndarray) -> np.ndarray:
        return model.estimate(model.Kernels(*fields), m, splits, in_cluster, H100, model.Rates(*np.exp(logs)))[0]

    def residuals(logs: np.ndarray) -> np.ndarray:
        """The clock differs from shape to shape, so what counts is the order within each, most among the fastest."""
        expected = expect(logs)
        errors = np.log(expected / times)
        weights = np.maximum(*(over_shape(np.minimum, x) / x for x in (times, expected))) ** 8
        offsets = over_shape(np.add, weights * errors) / over_shape(np.add, weights)
        return np.concatenate([emphasis * weights * (errors - offsets), 0.3 * offsets[starts], PULL * (logs - before)])

    before, emphasis = np.log(model.RATES), np.where(np.array(groups) < len(TUNED), TUNED_WEIGHT, 1)
    logs = least_squares(residuals, before, loss="soft_l1", f_scale=0.03).x
    print(*(f"{name} = {value:.3g}" for name, value in zip(model.Rates._fields, np.exp(logs), strict=True)), sep="\n")
    expected = expect(logs)
    lost = (times / over_shape(np.minimum, times))[expected == over_shape(np.minimum, expected)]
    print(f"On {len(timings)} shapes its choice takes {lost.mean():.3f} of the best time; {lost.max():.3f} at worst.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(sys.argv[2], float(sys.argv[3]) if sys.argv[3:] else math.inf)
    else:
        fit(read(Path(sys.argv[1]) if sys.argv[1:] else TIMINGS))
