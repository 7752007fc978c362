"""Large float32 products, which the architecture's own kernel computes from bfloat16 parts of the operands."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.copy.operands import Operands as SourceAndOut
from cutekit._kernels.gemm.base import GemmConfig, GemmSpec, PartsSpec
from cutekit._kernels.gemm.parts import PARTS, PRODUCTS, RUN, Mode, SplitIntoParts, SplitParams
from cutekit.device.scheduler import FastDivmod
from cutekit.ops._call_path import Call, Launch, NewTensor, Operator
from cutekit.ops.gemm._problem import Problem
from cutekit.runtime import Target

_STEP = 64  # of K in a stage, which is also 128 bytes
_STEPS_IN_A_SUM = 256  # of one product. Rounding errors stay under 1e-6 in so many additions, even if all are alike.
_MAX_K, _MAX_ELEMENTS = 2**26, 2**32
# Roughly, on an H100, in microseconds:
_LAUNCHES = 6.0
_ELEMENT = 16 / 3e6  # to read an operand's element, write its parts and read those
_TENSOR_CORE_FMA, _PLAIN_FMA = len(PRODUCTS) / 275e6, 1 / 14e6
_PLAIN_DEPTH = 0.012  # for each step along K, however few the sums


@dataclass(frozen=True)
class PartsProblem(Problem):
    """`a` and `b` hold the parts, and `k` is the depth of all the products together."""

    @classmethod
    def of(cls, *arguments: Any) -> Any:
        problem = super().of(*arguments)
        return dataclasses.replace(problem, k=problem.k // PARTS * len(PRODUCTS))

    def extents(self, name: str) -> tuple[int, int]:
        rows, columns = super().extents(name)
        return rows, columns // len(PRODUCTS) * PARTS if name in ("a", "b") else columns

    @property
    def least_splits(self) -> int:
        return -(-self.k // (len(PRODUCTS) * _STEP * _STEPS_IN_A_SUM))

    def spec(self, tile_columns: int) -> GemmSpec:
        plain = super().spec(tile_columns)
        return PartsSpec(plain.a, plain.b, plain.epilogue, promote=True)


def takes(problem: Problem, config: Any, tf32: bool) -> bool:
    """Whether to split the operands. Otherwise `gemm_warps` reads them in place, which is quicker if they are thin."""
    if problem.a.dtype != "float32" or not problem.k:
        return False
    depth = _padded(problem.k, _STEP)
    sides = ((problem.a, problem.m), (problem.b, problem.n))
    elements = [_padded(rows, _STEP if rows > _STEP else 8) * depth * _matrices(problem, x) for x, rows in sides]
    fits = problem.k <= _MAX_K and max(elements) <= _MAX_ELEMENTS
    if isinstance(config, GemmConfig) and not fits:
        raise ValueError(f"{config} takes float32 operands of up to 2^32 elements and a K of 2^26. Leave config unset.")
    if not (config is None or isinstance(config, str)):
        return isinstance(config, GemmConfig)
    tiled = _padded(problem.m, 64) * _padded(problem.n, 16) * problem.batch_count
    in_parts = _LAUNCHES + sum(elements) * _ELEMENT + tiled * depth * _TENSOR_CORE_FMA
    in_place = problem.k * max(problem.m * problem.n * problem.batch_count * _PLAIN_FMA, _PLAIN_DEPTH)
    return fits and not tf32 and in_parts < in_place


def _matrices(problem: Problem, view: Any) -> int:
    count = 1
    for extent, stride in zip(problem.batches, view.strides[2:], strict=True):
        count *= extent if stride else 1
    return count


def _padded(extent: int, step: int) -> int:
    return -(-extent // step) * step


def in_parts(tensors: Any, copies: bool = True) -> Any:
    """The operands with `a` and `b` replaced by their parts. Without `copies`, those have no values."""
    return tensors._replace(a=_parts_of(tensors.a.detach(), copies), b=_parts_of(tensors.b.detach().mT, copies).mT)


def _parts_of(operand: Tensor, copies: bool) -> Tensor:
    """Of a (..., rows, K) operand. They keep its major, and its broadcasts over batches."""
    source = operand[tuple(slice(None if stride else 1) for stride in operand.stride()[:-2])]
    if copies:
        parts = _SPLIT.run((source, None), (), None)[1]
    else:
        new = _layout(source)[0]
        parts = source.new_empty_strided(new.shape, new.strides, dtype=new.dtype)
    return parts[..., : operand.shape[-2], :].expand(*operand.shape[:-1], -1)


def _layout(source: Tensor) -> tuple[NewTensor, bool]:
    """The parts' tensor, and whether its rows are contiguous. They are then padded too, for TMA."""
    *batches, rows, k = source.shape
    by_rows, depth = rows > 1 and 0 < source.stride(-2) < source.stride(-1), PARTS * _padded(k, _STEP)
    shape = (depth, _padded(rows, _STEP if rows > _STEP else 8)) if by_rows else (rows, depth)
    parts = torch.empty(*batches, *shape, dtype=torch.bfloat16, device="meta")
    return NewTensor.like(parts.mT if by_rows else parts), by_rows


def _prepare(tensors: SourceAndOut, options: None, target: Target) -> Call:
    source, (new, by_rows) = tensors.src, _layout(tensors.src)
    padded = [*new.shape[:-1], new.shape[-1] // PARTS]
    *batches, rows, k = zip(source.shape, padded, source.stride(), new.strides, strict=True)
    inner, *outer = [*((rows, k) if by_rows else (k, rows)), *(mode for mode in batches[::-1] if mode[0] > 1)]
    outer += [(1, 1, 0, 0)] * (3 - len(outer))
    modes, runs = list[Mode](), 1
    for extent, count, source_stride, target_stride in (inner, *outer):
        count //= 1 if modes else RUN
        modes.append(Mode(extent, FastDivmod.of(count), 4 * source_stride * (extent > 1), 2 * target_stride))
        runs *= count
    steps = source.data_ptr(), 4 * modes[0].extent, *(mode.source for mode in modes[1:])
    kernel = SplitIntoParts(len(modes), modes[0].source == 4 and not any(step % (4 * RUN) for step in steps))
    return Call([Launch(kernel, SplitParams(tuple(modes), runs, 2 * k[1] * k[3]))], {"out": new})


_SPLIT = Operator(SourceAndOut, _prepare, outputs=["out"])
