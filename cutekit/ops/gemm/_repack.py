"""Stand-ins for operands that TMA cannot load as they lie."""

from collections.abc import Sequence

from torch import Tensor

from cutekit._kernels.gemm.operands import Operands
from cutekit.ops.copy import copy
from cutekit.ops.gemm._problem import TMA_ALIGNMENT, Problem


def needs_repacking(problem: Problem) -> tuple[str, ...]:
    """The names of those operands."""
    return tuple(name for name, major in zip("ab", problem.majors(), strict=True) if major is None or not problem.k)


def repacked(tensors: Operands, names: Sequence[str], has_block_scales: bool, copies: bool = True) -> Operands:
    """The operands with stand-ins for `names`. Without `copies`, those have the right strides and no values."""
    a, b = tensors.a.detach(), tensors.b.detach().mT
    if a.shape[-1] == 0:
        dropped = {"scale_a": None, "scale_b": None} if has_block_scales else {}
        return tensors._replace(a=_zeros(a), b=_zeros(b).mT, **dropped)
    return tensors._replace(
        a=_packed(a, copies) if "a" in names else a, b=(_packed(b, copies) if "b" in names else b).mT
    )


def _zeros(operand: Tensor) -> Tensor:
    """Stands in for a (..., rows, 0) operand, so that the epilogue runs on sums of zero."""
    return operand.new_zeros(TMA_ALIGNMENT).expand(*operand.shape[:-1], TMA_ALIGNMENT)


def _packed(operand: Tensor, copies: bool) -> Tensor:
    """A copy of a (..., rows, K) operand that TMA can load. It keeps its broadcasts and, if it can, its major."""
    source = operand[tuple(slice(None if stride else 1) for stride in operand.stride()[:-1])]
    keeps_rows_contiguous = (
        operand.element_size() > 1 and source.shape[-2] > 1 and source.stride(-2) < source.stride(-1)
    )
    source = source.mT if keeps_rows_contiguous else source
    # Rows that start on a 128-byte line cost TMA the fewest requests.
    line, width = 128 // source.element_size(), source.shape[-1]
    step = line if width > line else TMA_ALIGNMENT // source.element_size()
    packed = source.new_empty((*source.shape[:-1], -(-width // step) * step))[..., :width]
    if copies:
        copy(source, packed)
    return (packed.mT if keeps_rows_contiguous else packed).expand(operand.shape)
