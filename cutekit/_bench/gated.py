"""SwiGLU in bfloat16, against cuBLAS followed by a compiled gate and, with `all_peers`, QuACK's fused kernel."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import cutekit
from cutekit._bench._measure import OURS, Case, relative_error
from cutekit._bench.gemm import operands

SHAPES = [(8192, 14336, 4096), (4096, 3072, 1024), (32, 14336, 4096)]  # M, the output's width, and K
# Rows, columns, the cluster's two extents, and ping-pong.
QUACK_TILES = [(128, 256, 2, 1, False), (128, 192, 2, 1, True)]


def _gate(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


@functools.cache
def _compiled_gate() -> Callable[[Tensor], Tensor]:
    return torch.compile(_gate, dynamic=False)


def _quack(tile: tuple[Any, ...], a: Tensor, b: Tensor) -> Tensor:
    """It takes gate and up to be interleaved, which is the same work."""
    from quack.gemm_config import GemmConfig
    from quack.gemm_interface import gemm_act

    config = GemmConfig(
        tile_m=tile[0],
        tile_n=tile[1],
        cluster_m=tile[2],
        cluster_n=tile[3],
        pingpong=tile[4],
        is_dynamic_persistent=False,
    )
    return gemm_act(a, b, activation="swiglu", store_preact=False, config=config)[1]


def case(m: int, n: int, k: int, all_peers: bool = False) -> Case:
    """One product, whose weight is [gate | up]."""
    return Case(
        "swiglu",
        f"{m}×{n}×{k}",
        flops=4 * m * n * k,
        bytes=2 * (m * k + 2 * n * k + m * n),
        make_inputs=lambda: operands(m, 2 * n, k),
        contenders={
            OURS: functools.partial(cutekit.gemm, activation="swiglu"),
            "cuBLAS and a compiled gate": lambda a, b: _compiled_gate()(a @ b),
            **{f"QuACK {tile}": functools.partial(_quack, tile) for tile in QUACK_TILES if all_peers},
        },
        error=lambda result, a, b: relative_error(result, _gate(a.double() @ b.double())),
        tolerance=3e-3,
    )


def cases(all_peers: bool) -> Iterator[Case]:
    """Every shape."""
    return (case(*shape, all_peers) for shape in SHAPES)
