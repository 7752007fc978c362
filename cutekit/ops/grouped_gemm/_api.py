"""`cutekit.grouped_gemm`. It runs the GEMM's kernels, so its checks and launch are in `ops.gemm.fused`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.gemm.base import GemmConfig
from cutekit.ops.gemm import fused
from cutekit.ops.gemm._api import Halves
from cutekit.ops.gemm._block_scaled import separate_scales


def grouped_gemm(
    a: Tensor,
    b: Halves,
    offsets: Tensor | None = None,
    *,
    counts: Tensor | None = None,
    gather: Tensor | None = None,
    row_weights: Tensor | None = None,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    c: Halves | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Halves | None = None,
    activation: str | Callable[[Any], Any] | None = None,
    scale_a: Tensor | float | None = None,
    scale_b: Halves | float | None = None,
    fast_accum: bool = False,
    quantize: str | None = None,
    expected_rows: int | None = None,
    config: GemmConfig | None = None,
) -> Any:
    """One product for each group of rows, as a mixture of experts needs. Only the GPU reads the groups' sizes.

    | `a` | `b` | Groups | Result |
    |---|---|---|---|
    | (rows, K) | (groups, K, N) | `offsets` | (rows, N) |
    | (M, rows) | (rows, N) | `offsets` | (groups, M, N), as for a weight gradient |
    | (groups, capacity, K) | (groups, K, N) | `counts` | (groups, capacity, N) |

    Rows outside all groups are zeros in a new result, and are not written in `out`.

    Args:
        offsets: int32, the row at which each group ends. Each is clamped between the ones before it and the last row.
        counts: int32, the rows in use of each group's buffer.
        gather: int32 or int64, (rows,) or (groups, capacity): the row of a 2-D `a`, and of `scale_a`, that each row of
            the result is computed from. An index out of range gives a row of zeros in place of `a`'s.
        row_weights: a factor for each row of the result, applied after the activation.
        bias: (N,) or (groups, N).
        scale_b: as for `gemm`, after a first dimension of groups.
        expected_rows: the usual size of a group, if it is not the rows over the groups, or half the capacity. It
            guides the choice of a kernel.

    The other arguments, gates and `quantize` among them, are those of `cutekit.gemm`.
    """
    if (offsets is None) == (counts is None):
        raise TypeError("Pass either offsets, the end of each group, or counts, the rows in each group's own buffer.")
    blocks_a = blocks_b = None
    if scale_b is not None:
        scale_a, scale_b, blocks_a, blocks_b = separate_scales(a, b, scale_a, scale_b, has_groups=True)
    return fused.product(
        (a, b, out, scale_a, scale_b, c, bias, blocks_a, blocks_b),
        (offsets if counts is None else counts, gather, row_weights),
        alpha,
        beta,
        (out_dtype, activation, fast_accum, config, quantize),
        "offsets" if counts is None else "counts",
        expected_rows,
    )
