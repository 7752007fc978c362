"""bfloat16 products against cuBLAS."""

import functools
import random
from collections.abc import Iterator

import torch
from torch import Tensor

import cutekit
from cutekit._bench._measure import OURS, Case, relative_error


def _random_shapes(count: int) -> Iterator[tuple[int, int, int]]:
    """Any M from 16 to 8192, with N and K in steps of 64 from 1024 to 16384, each uniform in its logarithm."""
    rng = random.Random(0)
    for _ in range(count):
        yield round(2 ** rng.uniform(4, 13)), 64 * round(2 ** rng.uniform(4, 8)), 64 * round(2 ** rng.uniform(4, 8))


# (M, N, K), as `a @ w.T` unless a form follows.
SHAPES: dict[str, list[tuple[int, int, int] | tuple[int, int, int, str]]] = {
    "large": [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 14336, 4096), (8192, 4096, 14336), (16384, 6144, 4096)],
    "mid": [(1024, 1024, 1024), (2048, 2048, 2048), (512, 4096, 4096), (1536, 5120, 5120), (3000, 3000, 3000)],
    "decode": [(1, 4096, 4096), (16, 14336, 4096), (32, 6144, 4096), (64, 4096, 14336), (128, 8192, 8192)],
    "deep": [(256, 256, 65536), (768, 768, 32768)],
    "unaligned": [(4096, 50257, 768), (4095, 4097, 4099), (4096, 50257, 768, "a @ b"), (4095, 4097, 4099, "a @ b")],
    # Layers of public models, forward and backward. The cost model is fitted on none of these.
    "models": [
        (2048, 11008, 4096),  # Llama 2 7B
        (2048, 4096, 11008),
        (8, 22016, 4096),
        (4096, 4096, 11008, "a @ b"),
        (11008, 4096, 4096, "a.T @ b"),
        (1024, 28672, 8192),  # Llama 3 70B
        (48, 10240, 8192),
        (256, 8192, 28672),
        (4, 128256, 4096),  # Llama 3 8B's vocabulary
        (3072, 18944, 3584),  # Qwen2 7B
        (384, 3584, 18944),
        (24, 4608, 3584),
        (4096, 7168, 2048),  # DeepSeek-V3
        (192, 24576, 1536),
        (8192, 2304, 768, "a @ b"),  # GPT-2
        (8192, 768, 3072, "a @ b"),
        (768, 3072, 8192, "a.T @ b"),
        (6144, 4096, 1024),  # BERT large
        (12608, 3072, 768),  # ViT-B/16 on 64 images
        (1500, 5120, 1280),  # Whisper large
    ],
    "random": [*_random_shapes(40)],  # Nor on these.
}
# Rows, columns, the cluster's two extents, and ping-pong.
_QUACK_TILES = [
    (128, 256, 2, 1, False),
    (128, 256, 1, 2, False),
    (256, 128, 1, 2, False),
    (256, 192, 1, 2, False),
    (128, 192, 2, 1, True),
    (128, 208, 2, 1, True),
    (128, 128, 2, 1, True),
]


def operands(m: int, n: int, k: int, form: str = "a @ w.T") -> tuple[Tensor, Tensor]:
    """Random normal (M, K) and (K, N) matrices, laid out as `form` says."""
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    return normal(k, m).T if form.startswith("a.T") else normal(m, k), normal(n, k).T if "w.T" in form else normal(k, n)


def case(group: str, m: int, n: int, k: int, form: str = "a @ w.T", *, with_quack: bool = False) -> Case:
    """One product."""
    quack = {f"QuACK {tile}": functools.partial(_quack, tile) for tile in _QUACK_TILES} if with_quack else {}
    return Case(
        group,
        f"{m}×{n}×{k} {form}",
        flops=2 * m * n * k,
        bytes=2 * (m * k + n * k + m * n),
        make_inputs=lambda: operands(m, n, k, form),
        contenders={OURS: cutekit.gemm, "cuBLAS": torch.mm, **quack},
        error=lambda result, a, b: relative_error(result, a.double() @ b.double()),
        tolerance=3e-3,
        for_information=tuple(quack),
    )


def cases(all_peers: bool) -> Iterator[Case]:
    """With `all_peers`, QuACK's tiles run too on the large shapes."""
    for group, shapes in SHAPES.items():
        for shape in shapes:
            yield case(group, *shape, with_quack=all_peers and group == "large")


def _quack(tile: tuple[int, int, int, int, bool], a: Tensor, b: Tensor) -> Tensor:
    from quack.gemm import gemm

    out = a.new_empty(a.shape[0], b.shape[1])
    gemm(a, b.T, out, None, None, *tile[:4], pingpong=tile[4])
    return out
