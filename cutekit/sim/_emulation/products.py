"""The matrix products that torch has only for CUDA, which programs use as their references. They add in float64."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cutekit.sim import _floats

_Tensor = torch.Tensor
_BLOCKS = {2: (1, 16), 3: (1, 32), 4: (1, 128), 5: (128, 128)}  # by the numbers of torch's ScalingType


def _values(matrix: _Tensor) -> _Tensor:
    """Of a matrix of rows by K."""
    if matrix.dtype != torch.float4_e2m1fn_x2:
        return matrix.double()
    return torch.from_numpy(_floats.decode(matrix.view(torch.uint8).contiguous().numpy(), "e2m1")).double()


def _by_block(values: _Tensor, scales: _Tensor, block: tuple[int, int], swizzled: bool) -> _Tensor:
    """Swizzled scales come in tiles of 128 rows by 4, in which each 16 bytes are for rows that lie 32 apart."""
    (rows, depth), scales = values.shape, scales.double()
    if swizzled:
        tiles = scales.reshape(-(-rows // 128), -1, 32, 4, 4)
        scales = tiles.permute(0, 3, 2, 1, 4).reshape(128 * len(tiles), -1)
    return values * scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :depth]


def _finish(product: _Tensor, bias: _Tensor | None, dtype: torch.dtype, out: _Tensor | None) -> _Tensor:
    result = (product if bias is None else product + bias).to(dtype)
    return result if out is None else out.copy_(result)


def _scaled_mm(
    input: _Tensor,
    mat2: _Tensor,
    scale_a: _Tensor,
    scale_b: _Tensor,
    bias: _Tensor | None = None,
    scale_result: _Tensor | None = None,  # CUDA's ignores it too.
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    out: _Tensor | None = None,
) -> _Tensor:
    """The scales' types and shapes tell the recipe."""

    def scaled(values: _Tensor, scales: _Tensor, transposed: bool) -> _Tensor:
        if scales.dtype != torch.float32:
            return _by_block(values, scales, (1, 32 if scales.dtype == torch.float8_e8m0fnu else 16), True)
        scales = scales.T if transposed and scales.ndim == 2 else scales
        if scales.numel() == 1 or scales.shape == (len(values), 1):
            return values * scales
        return _by_block(values, scales, (1 if len(scales) == len(values) else 128, 128), False)

    product = scaled(_values(input), scale_a, False) @ scaled(_values(mat2.T), scale_b, True).T
    return _finish(product, bias, out_dtype or input.dtype, out)


def _scaled_mm_v2(input: _Tensor, mat2: _Tensor, *args: Any, out: _Tensor | None = None, **_: Any) -> _Tensor:
    """What `torch.nn.functional.scaled_mm` calls, with lists of scales, recipes and swizzles for each operand."""

    def scaled(values: _Tensor, levels: Sequence[_Tensor], recipes: Sequence[int], swizzles: Sequence[int]) -> _Tensor:
        for scales, recipe in zip(levels, recipes, strict=True):
            if recipe in _BLOCKS:
                block = _BLOCKS[recipe]
                values = _by_block(values, scales.T if block[0] > 1 else scales, block, any(swizzles))
            else:
                values = values * scales.reshape(-1, 1)
        return values

    bias, out_dtype = args[6:8]
    product = scaled(_values(input), *args[:3]) @ scaled(_values(mat2.T), *args[3:6]).T
    return _finish(product, bias, out_dtype or input.dtype, out)


def _with_out_dtype(function: Callable[..., _Tensor], operands: int) -> Callable[..., _Tensor]:
    def call(*args: Any, out_dtype: torch.dtype | None = None, **kwargs: Any) -> _Tensor:
        dtype = args[operands] if args[operands:] and isinstance(args[operands], torch.dtype) else out_dtype
        if dtype is None:
            return function(*args, **kwargs)
        out = kwargs.pop("out", None)
        return _finish(function(*(operand.double() for operand in args[:operands]), **kwargs), None, dtype, out)

    return call


ON_CPU: dict[Any, Callable[..., _Tensor]] = {
    torch._scaled_mm: _scaled_mm,
    torch._scaled_mm_v2: _scaled_mm_v2,
    **{function: _with_out_dtype(function, 2) for function in (torch.mm, torch.bmm)},
    **{function: _with_out_dtype(function, 3) for function in (torch.addmm, torch.baddbmm)},
}
