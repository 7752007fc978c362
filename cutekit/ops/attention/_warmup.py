"""Lists the kernels that attention can need, so that they can be compiled ahead of time."""

import torch

from cutekit._architectures import family_of
from cutekit._kernels.attention.backward.kernel import BackwardKernel
from cutekit.ops.attention._backward import backward_config, check_family
from cutekit.ops.attention._checks import check_sizes, check_types
from cutekit.ops.attention._choice import Variant, menu, page_rows
from cutekit.ops.attention._tiles import kernel_of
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
    arch: str = "sm_90a",
) -> list[Kernel]:
    """Every attention kernel that such calls can use on `arch`, for any batch, lengths, padding, sinks and scales.

    `dtype` is q's, and `cache_dtype` is k's and v's if it differs. `window` says that `window_size` has a left edge.
    """
    value_size, cache_dtype = value_size or head_size, cache_dtype or dtype
    check_types(dtype, cache_dtype, cache_dtype)
    check_sizes(head_size, value_size, heads, kv_heads)
    rows, family = page_rows(page_size or 0, has_padding=False), family_of(arch)
    variant = Variant(
        dtype, cache_dtype, head_size, value_size, heads // kv_heads, rows, bool(window), bool(softcap), family
    )
    kernels: list[Kernel] = [kernel_of(config) for config, _ in menu(variant)]
    if backward and cache_dtype.itemsize == 2 and not page_size:
        check_family(family)
        kernels.append(BackwardKernel(backward_config(dtype, head_size, value_size, bool(softcap))))
    return kernels
