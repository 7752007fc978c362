"""Grouped products, against `torch._grouped_mm` and, with `all_peers`, DeepGEMM and QuACK."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cutekit
from cutekit._bench._measure import OURS, Case
from cutekit._bench.fp8 import deep_gemm, dequantized

# Experts, rows in all, N and K.
PREFILL = [(128, 65536, 1536, 2048), (128, 65536, 2048, 768), (8, 16384, 14336, 4096), (32, 16384, 4096, 7168)]
DECODE = [(128, 512, 1536, 2048), (32, 256, 7168, 2048)]
# Rows, columns, the cluster's two extents, and ping-pong.
QUACK_TILES = [(128, 256, 1, 2, False), (128, 256, 2, 1, False), (128, 192, 1, 2, True), (128, 128, 1, 1, True)]
_BLOCK = 128


class Inputs(NamedTuple):
    """`w` is (experts, N, K). `padded` has DeepGEMM's copy of `a` and its scales, and the group of each of its rows."""

    a: Tensor
    w: Tensor
    offsets: Tensor
    starts: Tensor
    scale_a: Tensor | None
    scale_w: Tensor | None
    padded: tuple[Any, ...]


def routing(experts: int, rows: int) -> Tensor:
    """The rows that each expert gets, in shares of softmax(0.6 · randn). It is the same on every call."""
    generator = torch.Generator().manual_seed(experts + rows)
    shares = torch.softmax(0.6 * torch.randn(experts, generator=generator), 0)
    return torch.multinomial(shares, rows, replacement=True, generator=generator).bincount(minlength=experts)


def operands(experts: int, rows: int, n: int, k: int, is_fp8: bool = False, device: str = "cuda") -> Inputs:
    """Random normal operands. DeepGEMM's groups are padded with zeros to 128 rows here, at no cost to it."""
    sizes, dtype = routing(experts, rows), torch.float8_e4m3fn if is_fp8 else torch.bfloat16
    a, w = (torch.randn(*shape, dtype=torch.bfloat16, device=device) for shape in ((rows, k), (experts, n, k)))
    starts, room = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)), -(-sizes // _BLOCK) * _BLOCK
    group = torch.repeat_interleave(sizes)
    places, total = (torch.arange(rows) + (room.cumsum(0) - room - starts[:-1])[group]).to(device), int(room.sum())

    def pad(x: Tensor, fill: int = 0) -> Tensor:
        return x.new_full((total, *x.shape[1:]), fill).index_copy_(0, places, x)

    scale_a = scale_w = None
    if is_fp8:
        scale_a = torch.rand(k // _BLOCK, rows, device=device).T + 0.5
        scale_w = torch.rand(experts, n // _BLOCK, k // _BLOCK, device=device) + 0.5
    padded = (
        pad(a).to(dtype),
        None if scale_a is None else pad(scale_a).T.contiguous().T,
        pad(group.to(device).int(), -1),
    )
    starts = starts.to(device).int()
    return Inputs(a.to(dtype), w.to(dtype), starts[1:].clone(), starts, scale_a, scale_w, padded)


def grouped_error(parts: Callable[[int, slice], tuple[Tensor, Tensor]], starts: Tensor) -> float:
    """The relative error over all groups. `parts` gives a group's result and its reference, from its rows."""
    bounds = starts.tolist()
    pairs = (parts(group, slice(*bounds[group : group + 2])) for group in range(len(bounds) - 1))
    squares = sum(torch.stack([(result - exact).square().sum(), exact.square().sum()]) for result, exact in pairs)
    return float((squares[0] / squares[1]).sqrt())  # type: ignore[index]


def _error(result: Tensor, *inputs: Any) -> float:
    x = Inputs(*inputs)

    def parts(group: int, rows: slice) -> tuple[Tensor, Tensor]:
        if x.scale_a is None or x.scale_w is None:
            return result[rows], x.a[rows].double() @ x.w[group].double().T
        a = x.a[rows].double() * x.scale_a[rows].repeat_interleave(_BLOCK, 1)
        return result[rows], a @ dequantized(x.w[group], x.scale_w[group]).T

    return grouped_error(parts, x.starts)


def _ours(*inputs: Any, **options: Any) -> Tensor:
    x = Inputs(*inputs)
    scale_b = None if x.scale_w is None else x.scale_w.mT
    return cutekit.grouped_gemm(x.a, x.w.mT, x.offsets, scale_a=x.scale_a, scale_b=scale_b, **options)


def _deep_gemm(*inputs: Any) -> Tensor:
    x = Inputs(*inputs)
    a, scale_a, groups = x.padded
    out = a.new_empty(len(a), x.w.shape[1], dtype=torch.bfloat16)
    if scale_a is None:
        deep_gemm().m_grouped_bf16_gemm_nt_contiguous(a, x.w, out, groups)
    else:
        deep_gemm().m_grouped_fp8_gemm_nt_contiguous((a, scale_a), (x.w, x.scale_w), out, groups)
    return out


def _quack(tile: tuple[Any, ...], a: Tensor, w: Tensor, _: Tensor, starts: Tensor, *rest: Any) -> Tensor:
    from quack.gemm import gemm

    out = a.new_empty(len(a), w.shape[1])
    gemm(a, w, out, None, None, *tile[:4], pingpong=tile[4], cu_seqlens_m=starts)
    return out


def _torch(a: Tensor, w: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    return torch._grouped_mm(a, w.mT, offsets)


def case(experts: int, rows: int, n: int, k: int, is_fp8: bool = False, all_peers: bool = False) -> Case:
    """torch has no grouped product with block scales, so without DeepGEMM the peer of FP8 is cutekit in bfloat16."""
    peers: dict[str, Callable[..., Any]] = {"DeepGEMM": _deep_gemm} if all_peers else {}
    if not is_fp8:
        peers |= {"torch": _torch} | {f"QuACK {x}": functools.partial(_quack, x) for x in QUACK_TILES if all_peers}
    elif not all_peers:
        wide = functools.cache(lambda: operands(experts, rows, n, k))
        peers = {"cutekit in bfloat16": lambda *_: _ours(*wide())}
    size = 1 if is_fp8 else 2
    return Case(
        "grouped-fp8" if is_fp8 else "grouped",
        f"{experts} experts, {rows}×{n}×{k}",
        flops=2 * rows * n * k,
        bytes=size * (int(routing(experts, rows).count_nonzero()) * n + rows) * k + 2 * rows * n,
        make_inputs=lambda: operands(experts, rows, n, k, is_fp8),
        contenders={OURS: _ours, **peers},
        error=_error,
        tolerance=3e-3,
    )


def _quack_gradient(tile: tuple[Any, ...], grad: Tensor, x: Tensor, _: Tensor, starts: Tensor) -> Tensor:
    from quack.gemm import gemm

    out = x.new_empty(len(starts) - 1, grad.shape[1], x.shape[1])
    gemm(grad.T, x.T, out, None, None, *tile[:4], pingpong=tile[4], cu_seqlens_k=starts)
    return out


def gradient_case(experts: int, rows: int, n: int, k: int, all_peers: bool = False) -> Case:
    """The weight gradient, in which the groups lie along K."""

    def make_inputs() -> tuple[Tensor, ...]:
        starts = torch.nn.functional.pad(routing(experts, rows).cumsum(0), (1, 0)).to("cuda", torch.int32)
        grad, x = (torch.randn(rows, width, dtype=torch.bfloat16, device="cuda") for width in (n, k))
        return grad, x, starts[1:].clone(), starts

    def error(result: Tensor, grad: Tensor, x: Tensor, _: Tensor, starts: Tensor) -> float:
        return grouped_error(lambda group, own: (result[group], grad[own].double().T @ x[own].double()), starts)

    return Case(
        "grouped-gradient",
        f"{experts} experts, {rows}×{n}×{k}",
        flops=2 * rows * n * k,
        bytes=2 * (rows * (n + k) + experts * n * k),
        make_inputs=make_inputs,
        contenders={
            OURS: lambda grad, x, offsets, _, **options: cutekit.grouped_gemm(grad.T, x, offsets, **options),
            "torch": lambda grad, x, offsets, _: torch._grouped_mm(grad.T, x, offsets),
            **{f"QuACK {x}": functools.partial(_quack_gradient, x) for x in QUACK_TILES[1:3] if all_peers},
        },
        error=error,
        tolerance=3e-3,
    )


def cases(all_peers: bool) -> Iterator[Case]:
    """Every shape in bfloat16 and in FP8 blocks, and the larger ones' weight gradients."""
    yield from (case(*shape, is_fp8, all_peers) for is_fp8 in (False, True) for shape in PREFILL + DECODE)
    yield from (gradient_case(*shape, all_peers) for shape in PREFILL)
