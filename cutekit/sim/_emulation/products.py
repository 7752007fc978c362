"""What torch has only for CUDA, and programs use as their references. The matrix products add in float64."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cutekit.runtime._private import private
from cutekit.sim import _floats
from cutekit.sim._errors import Unsupported

_Tensor = torch.Tensor
_ROW_WISE, _BY_16, _BY_32 = 1, 2, 3  # in torch's ScalingType
_BLOCKS = {_BY_16: (1, 16), _BY_32: (1, 32), 4: (1, 128), 5: (128, 128)}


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


def _grouped(
    a: _Tensor, b: _Tensor, a_scales: Any, b_scales: Any, offs: _Tensor | None, dtype: torch.dtype | None
) -> _Tensor:
    """`offs` cuts a matrix operand's rows or columns into groups, or K if both are matrices."""
    ends = [] if offs is None else offs.tolist()
    cuts = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    along_k = a.ndim == b.ndim == 2

    def groups(operand: _Tensor, levels: Sequence[_Tensor], recipes: Sequence[int], swizzles: Sequence[int]) -> Any:
        if operand.ndim == 3:
            parts = [_values(matrix) for matrix in operand]
        else:
            values = _values(operand)
            parts = [values[:, cut] if along_k else values[cut] for cut in cuts]
        for scales, recipe in zip(levels, recipes, strict=True):
            parts = list(_scale_in_turn(parts, scales.flatten(), recipe, any(swizzles)))
        return parts

    products = [x @ y.T for x, y in zip(groups(a, *a_scales), groups(b.mT, *b_scales), strict=True)]
    if a.ndim == b.ndim:
        return torch.stack(products).to(dtype or torch.bfloat16)
    result = torch.cat(products, int(b.ndim == 2))
    padding = 0, b.shape[-1] - result.shape[1], 0, a.shape[-2] - result.shape[0]
    return torch.nn.functional.pad(result, padding, value=torch.nan).to(dtype or torch.bfloat16)


def _scale_in_turn(parts: list[_Tensor], scales: _Tensor, recipe: int, swizzled: bool) -> Iterator[_Tensor]:
    """Each group's scales follow those of the one before."""
    if recipe in _BLOCKS and not swizzled:
        raise Unsupported("The simulator's scaled_grouped_mm takes block scales only if they are swizzled.")
    for values in parts:
        rows, depth = values.shape
        if recipe in _BLOCKS:
            count = 512 * -(-rows // 128) * -(-depth // (4 * _BLOCKS[recipe][1]))
            yield _by_block(values, scales[:count], _BLOCKS[recipe], True) if count else values
        else:
            count = rows if recipe == _ROW_WISE else 1
            yield values * scales[:count, None]
        scales = scales[count:]


def _scaled_grouped_mm(
    input: _Tensor,
    mat2: _Tensor,
    scale_a: _Tensor,
    scale_b: _Tensor,
    offs: _Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> _Tensor:
    recipe = [_ROW_WISE if scale_a.dtype == torch.float32 else _BY_32]
    return _grouped(input, mat2, ([scale_a], recipe, [1]), ([scale_b], recipe, [1]), offs, out_dtype)


def _scaled_grouped_mm_v2(input: _Tensor, mat2: _Tensor, *args: Any) -> _Tensor:
    offs, bias, out_dtype = args[6:9]
    if bias is not None:
        raise Unsupported("The simulator's scaled_grouped_mm takes no bias.")
    return _grouped(input, mat2, args[:3], args[3:6], offs, out_dtype)


def _with_out_dtype(function: Callable[..., _Tensor], operands: int) -> Callable[..., _Tensor]:
    def call(*args: Any, out_dtype: torch.dtype | None = None, **kwargs: Any) -> _Tensor:
        dtype = args[operands] if args[operands:] and isinstance(args[operands], torch.dtype) else out_dtype
        if dtype is None:
            return function(*args, **kwargs)
        out = kwargs.pop("out", None)
        return _finish(function(*(operand.double() for operand in args[:operands]), **kwargs), None, dtype, out)

    return call


def _attention(*args: Any, **kwargs: Any) -> _Tensor:
    """A program may have allowed only backends that need a GPU."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return torch._C._nn.scaled_dot_product_attention(*args, **kwargs)


ON_CPU: dict[Any, Callable[..., _Tensor]] = {
    private("torch._C._nn.scaled_dot_product_attention"): _attention,
    private("torch._scaled_mm"): _scaled_mm,
    private("torch._scaled_mm_v2"): _scaled_mm_v2,
    private("torch._scaled_grouped_mm"): _scaled_grouped_mm,
    private("torch._scaled_grouped_mm_v2"): _scaled_grouped_mm_v2,
    **{function: _with_out_dtype(function, 2) for function in (torch.mm, torch.bmm)},
    **{function: _with_out_dtype(function, 3) for function in (torch.addmm, torch.baddbmm)},
}
