"""`cutekit.to_blocked`, and the same for the scales of rows that are grouped or gathered."""

import math

import torch
from torch import Tensor

from cutekit._kernels.gemm.groups import GroupSchedule
from cutekit._kernels.gemm.reblock import ATOMS_PER_CTA, Operands, Reblock, ReblockParams
from cutekit._kernels.quantize.formats import ATOM_BYTES, ATOM_COLUMNS, ATOM_ROWS, blocked_size
from cutekit.device.epilogue import Strides
from cutekit.device.scheduler import FastDivmod
from cutekit.ops._call_path import Call, Launch, NewTensor, Operator, needs_dispatcher
from cutekit.ops._dispatcher import Args, Rules, TorchOperator
from cutekit.ops._tensors import BLOCK_SCALE_TYPES, NO_FP8_GRADIENT, check_dense
from cutekit.ops.copy import copy
from cutekit.runtime import Target

ATOM_SHAPE = 32, 16  # as a matrix of bytes
_MAX_COUNT = 2**31 - 2**12


def to_blocked(scale: Tensor) -> Tensor:
    """The scales of MXFP8, MXFP4 or NVFP4 in the layout that cuBLAS and Blackwell's kernels read.

    `scale` is (..., rows, K / block) of float8_e8m0fnu or float8_e4m3fn, in any strides; for a weight, as checkpoints
    have it. Each matrix is padded with zeros to 128 rows and 4 columns, and comes out flat, as one last dimension.
    Pass the result to `gemm` as it is, for either operand.
    """
    _check(scale)
    return _to_blocked(scale) if needs_dispatcher([scale]) else reblocked(scale)


def reblocked(
    scale: Tensor,
    offsets: Tensor | None = None,
    gather: Tensor | None = None,
    matrix: tuple[int, int] | None = None,
    copies: bool = True,
) -> Tensor:
    """`to_blocked` of the rows in `gather`. With `offsets` each group is padded, and the result is (atoms, 32, 16).

    If `scale` is blocked already, `matrix` has its rows and columns. Without `copies` the result has no values.
    """
    tensors = Operands(scale.detach(), None, offsets, gather)
    return _REBLOCK.run(tensors, (), matrix)[1] if copies else scale.new_empty(_geometry(tensors, matrix)[0])


def _check(scale: Tensor) -> None:
    check_dense({"scale": scale}, required=["scale"])
    if scale.dtype not in BLOCK_SCALE_TYPES:
        raise TypeError(
            f"scale is {scale.dtype}. Pass float8_e8m0fnu for MX or float8_e4m3fn for NVFP4; view() a uint8 as that."
        )
    if scale.dim() < 2:
        raise ValueError(f"scale has shape {tuple(scale.shape)}. Pass (..., rows, K / block).")


def _geometry(tensors: Operands, matrix: tuple[int, int] | None) -> tuple[tuple[int, ...], int, int, int]:
    """The result's shape; the rows and columns of each of its matrices; and the rows of atoms that they take."""
    source = matrix or tensors.scale.shape
    *batch, rows = source[:-1] if tensors.gather is None else tensors.gather.shape
    if tensors.offsets is None:
        return (*batch, blocked_size(rows, source[-1])), rows, source[-1], (rows + ATOM_ROWS - 1) // ATOM_ROWS
    down = min(rows, rows // ATOM_ROWS + len(tensors.offsets))
    return (down * -(-source[-1] // ATOM_COLUMNS), *ATOM_SHAPE), rows, source[-1], down


def _prepare(tensors: Operands, matrix: tuple[int, int] | None, target: Target) -> Call:
    scale, offsets, index = tensors.scale, tensors.offsets, tensors.gather
    shape, rows, columns, down = _geometry(tensors, matrix)
    new = {"out": NewTensor.like(torch.empty(shape, dtype=scale.dtype, device="meta"))}
    if 0 in shape:
        return Call(new=new)
    atoms = -(-columns // ATOM_COLUMNS)
    batches = [mode for mode in zip(scale.shape[:-2], scale.stride(), strict=False) if mode[0] > 1]
    merges = all(outer[1] == math.prod(inner) for outer, inner in zip(batches, batches[1:], strict=False))
    if not merges or matrix and (scale.stride(-1) != 1 or scale.data_ptr() % 4):
        return Call(substitute=lambda given: given._replace(scale=copy(given.scale)))
    row, column = (atoms * ATOM_BYTES, 0) if matrix else scale.stride()[-2:]
    source = Strides(row, column, batches[-1][1] if batches else 0, 0)
    has_words = column == 1 and not (scale.data_ptr() | row | source.inner_batch | columns) % 4
    index_bytes = 0 if index is None else index.element_size()
    *outer, inner = (0,) if index is None else (stride * index_bytes for stride in index.stride())
    across = -(-atoms // ATOMS_PER_CTA)
    ctas, source_rows = math.prod(shape) // (atoms * ATOM_BYTES) * across, (matrix or scale.shape)[-2]
    if max(ctas, rows, source_rows, columns) > _MAX_COUNT:
        raise ValueError(f"scale has shape {tuple(scale.shape)}, which is too large to index in 32 bits. Split it.")
    groups, pitch = (0, 0) if offsets is None else (len(offsets), 4 * offsets.stride(0))
    params = ReblockParams(
        source,
        Strides(inner, 0, sum(outer), 0),
        source_rows,
        columns,
        GroupSchedule(groups, rows, pitch, has_counts=0, tiles_m=0, tiles_n=1, k_tiles=0, panel=0, clears=0),
        FastDivmod.of(across),
        FastDivmod.of(down),
        ctas,
    )
    kernel = Reblock("blocked" if matrix else "words" if has_words else "bytes", offsets is not None, index_bytes)
    return Call([Launch(kernel, params)], new)


class _ToBlocked(Rules):
    schema = "to_blocked(Tensor scale) -> Tensor"

    def run(self, args: Args) -> Tensor:
        return reblocked(args.scale)

    def fake(self, args: Args) -> Tensor:
        return args.scale.new_empty(_geometry(Operands(args.scale), None)[0])

    def why_no_gradient(self, args: Args) -> str:
        return NO_FP8_GRADIENT


_REBLOCK = Operator(Operands, _prepare)
_to_blocked = TorchOperator(_ToBlocked())
