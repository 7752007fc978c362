"""The lessons in examples/, as they stand, each against the peer that it sets out to match."""

import dataclasses
import functools
import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cutekit._bench import attention, gemm
from cutekit._bench._measure import OURS, Case, relative_error
from cutekit._bench.copies import same_bytes

EXAMPLES = Path(__file__).parents[2] / "examples"
_NORM_SHAPE, _EPSILON, _CHECKED_ROWS = (32768, 8192), 1e-6, 512


@functools.cache
def _lesson(name: str) -> Callable[..., Tensor]:
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


def _with(case: Case, ours: Callable[..., Any]) -> Case:
    return dataclasses.replace(case, contenders={**case.contenders, OURS: ours})


def _rmsnorm() -> Case:
    rows, columns = _NORM_SHAPE
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")

    def reference(x: Tensor, weight: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x, (columns,), weight, _EPSILON)

    def error(result: Tensor, x: Tensor, weight: Tensor) -> float:
        some = slice(None, None, rows // _CHECKED_ROWS - 1)
        return relative_error(result[some], reference(x[some].double(), weight.double()))

    return Case(
        "lesson-rmsnorm",
        f"{rows}×{columns}",
        flops=0,
        bytes=4 * rows * columns,
        make_inputs=lambda: (normal(rows, columns), normal(columns)),
        contenders={
            OURS: lambda x, weight: _lesson("rmsnorm")(x, weight, _EPSILON),
            "a copy": same_bytes(4 * rows * columns),
            "F.rms_norm": reference,
        },
        error=error,
        tolerance=3e-3,
    )


def cases(all_peers: bool) -> Iterator[Case]:
    """With `all_peers`, FlashAttention-4 runs too. There are no cases where the lessons are missing."""
    if not (EXAMPLES / "flash_attention.py").is_file():
        print(
            "The lesson-* groups are left out: they time the files in examples/, which an installed wheel lacks. "
            "Run `python -m cutekit bench` at the root of a checkout.",
            file=sys.stderr,
        )
        return
    yield _rmsnorm()
    yield _with(gemm.case("lesson-gemm", 4096, 4096, 4096), lambda a, b: _lesson("pipelined_gemm")(a, b.T))
    causal = attention.case("lesson-attention", attention.Problem(4, 4096, 32, 8, 128, True), all_peers)
    yield _with(causal, lambda q, k, v: _lesson("flash_attention")(q, k, v))
    yield dataclasses.replace(
        _with(gemm.case("lesson-tiled-mma", 4096, 4096, 4096), lambda a, b: _lesson("tiled_mma")(a, b.T)),
        error=lambda result, a, b: relative_error(result, (a.double() @ b.double()).relu()),
    )
