"""MXFP8, MXFP4 and NVFP4 by their definitions, in plain torch."""

import torch

E4M3, E5M2, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
BLOCKS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
FP4_SIZES = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def bits(x):
    return x.view(torch.uint8)


def encode(values, dtype):
    """The nearest value, with ties to the even code. It saturates."""
    if dtype != FP4:
        return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).float().to(dtype)
    codes = 8 * values.signbit()
    for below, (low, high) in enumerate(zip(FP4_SIZES, FP4_SIZES[1:], strict=False)):
        codes += values.abs() >= (low + high) / 2 if below % 2 else values.abs() > (low + high) / 2
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(FP4)


def decode(q):
    if q.dtype != FP4:
        return q.double()
    sizes = torch.tensor(FP4_SIZES, dtype=torch.float64, device=q.device)
    return torch.cat([sizes, -sizes])[torch.stack([bits(q) & 15, bits(q) >> 4], -1).flatten(-2).long()]


def quantize(x, recipe, dtype=None, scale_rounding=None, tensor_scale=None):
    """For finite values. MX follows the OCP specification's section 6.3, and NVFP4 takes torchao's float32 steps."""
    dtype, blocks = dtype or (E4M3 if recipe == "mxfp8" else FP4), x.float().unflatten(-1, (-1, BLOCKS[recipe]))
    largest, top = blocks.abs().amax(-1), 6.0 if dtype == FP4 else torch.finfo(dtype).max

    def divide(a, b):  # On a GPU, torch would multiply by the reciprocal of a number.
        return (torch.as_tensor(a).double() / torch.as_tensor(b, device=x.device).double()).float()

    if recipe == "nvfp4":
        tensor_scale = divide(largest.max(), 6 * 448) if tensor_scale is None else tensor_scale
        scale = divide(divide(largest, 6), tensor_scale).clamp(2**-6, 448).to(E4M3)
        factor = divide(divide(1, tensor_scale), scale.float())
        return encode((blocks * factor[..., None]).flatten(-2), FP4), scale, tensor_scale
    fraction, exponent = torch.frexp(largest.double())
    top_fraction, top_exponent = (part.item() for part in torch.frexp(torch.tensor(top)))
    exponent = exponent - top_exponent + (fraction > top_fraction) * (scale_rounding == "up")
    codes = torch.where(largest == 0, 0, (exponent + 127).clamp(min=0)).to(torch.uint8)
    return encode((blocks.double() / powers(codes)[..., None]).flatten(-2), dtype), codes.view(E8M0)


def powers(codes):
    table = [2.0 ** (code - 127) for code in range(255)] + [float("nan")]
    return torch.tensor(table, dtype=torch.float64, device=codes.device)[bits(codes).long()]


def dequantize(q, scale, tensor_scale=1.0):
    values, factors = decode(q), powers(scale) if scale.dtype == E8M0 else scale.double()
    return values * factors.repeat_interleave(32 if scale.dtype == E8M0 else 16, -1) * tensor_scale


def to_blocked(scale):
    """cuBLAS's layout of each (rows, K / block) matrix: tiles of 128 × 4, in which rows 32 apart are neighbours."""
    padded = torch.nn.functional.pad(bits(scale), (0, -scale.shape[-1] % 4, 0, -scale.shape[-2] % 128))
    tiles = padded.unflatten(-1, (-1, 4)).unflatten(-3, (-1, 4, 32))
    return tiles.transpose(-4, -2).flatten(-5).view(scale.dtype)


def operand(recipe, *shape, device, dtype=E4M3):
    """Codes of (..., rows, K), scales that differ from block to block, and the float64 values that they stand for."""
    q = encode(torch.randn(shape, device=device) * 2, dtype if recipe == "mxfp8" else FP4)
    scale = torch.exp2(torch.rand(*shape[:-1], shape[-1] // BLOCKS[recipe], device=device) * 4 - 4)
    scale = scale.to(E4M3 if recipe == "nvfp4" else E8M0)
    return q, scale, dequantize(q, scale)
