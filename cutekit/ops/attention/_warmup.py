"""Lists the kernels that attention can need, so that they can be compiled ahead of time."""

import torch

from cutekit._kernels.attention.backward.kernel import BackwardKernel
from cutekit._kernels.attention.kernel import AttentionKernel
from cutekit.ops.attention._backward import backward_config
from cutekit.ops.attention._checks import check_sizes, check_types
from cutekit.ops.attention._choice import Variant, menu, page_rows
from cutekit.runtime import Kernel


def kernels_for(
    dtype: torch.dtype,
    head_size: int,
    heads: int,
    kv_heads: int,
    *,
    value_size: int | None = None,
    cache_dtype: torch.dtype | None = None,
    window: bool = False,
    softcap: bool = False,
    page_size: int | None = None,
    backward: bool = False,
) -> list[Kernel]:
    """Every attention kernel that such calls can use, for any batch, lengths, padding, sinks and scales.

    `dtype` is q's, and `cache_dtype` is k's and v's if it differs. `window` says that `window_size` has a left edge.
    """
    value_size, cache_dtype = value_size or head_size, cache_dtype or dtype
    check_types(dtype, cache_dtype, cache_dtype)
    check_sizes(head_size, value_size, heads, kv_heads)
    rows = page_rows(page_size or 0, has_padding=False)
    variant = Variant(dtype, cache_dtype, head_size, value_size, heads // kv_heads, rows, bool(window), bool(softcap))
    kernels: list[Kernel] = [AttentionKernel(config) for config, _ in menu(variant)]
    if backward and cache_dtype.itemsize == 2 and not page_size:
        kernels.append(BackwardKernel(backward_config(dtype, head_size, value_size, bool(softcap))))
    return kernels
