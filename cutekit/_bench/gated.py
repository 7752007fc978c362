"""SwiGLU in bfloat16, against cuBLAS followed by a compiled gate."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import cutekit
from cutekit._bench._measure import OURS, Case, relative_error
from cutekit._bench.gemm import operands

SHAPES = [(8192, 14336, 4096), (4096, 3072, 1024), (32, 14336, 4096)]  # M, the output's width, and K


def _gate(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


@functools.cache
def _compiled_gate() -> Callable[[Tensor], Tensor]:
    return torch.compile(_gate, dynamic=False)


def case(m: int, n: int, k: int, compiles_gate: bool = True) -> Case:
    """One product, whose weight is [gate | up]."""
    peer, gate = ("a compiled gate", _compiled_gate) if compiles_gate else ("an eager gate", lambda: _gate)
    return Case(
        "swiglu",
        f"{m}×{n}×{k}",
        flops=4 * m * n * k,
        bytes=2 * (m * k + 2 * n * k + m * n),
        make_inputs=lambda: operands(m, 2 * n, k),
        contenders={
            OURS: functools.partial(cutekit.gemm, activation="swiglu"),
            f"cuBLAS and {peer}": lambda a, b: gate()(a @ b),
        },
        error=lambda result, a, b: relative_error(result, _gate(a.double() @ b.double())),
        tolerance=3e-3,
    )


def cases(all_peers: bool) -> Iterator[Case]:
    """Every shape. QuACK 0.6.5 has a fused gate too, but it raises a TypeError under DSL 4.8.1."""
    return (case(*shape) for shape in SHAPES)
