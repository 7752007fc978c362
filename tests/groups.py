"""Routings, float64 references and guarded outputs for the tests of grouped and gated products."""

import math

import torch
from products import ACTIVATIONS, FP8_TOLERANCE, TOLERANCE, error, reference

import cutekit

GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
_GUARD = 4096


def ends_of(sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)


def ranges(offsets, limit):
    """Each group's rows, with the offsets clamped as the manual says."""
    ends = offsets.cpu().clamp(0, limit).cummax(0).values.tolist()
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _expanded(scale, shape):
    """Scales of blocks, rows or the whole, as one for each element."""
    for dim in (-2, -1) if scale.dim() > 1 else ():
        if scale.shape[dim] not in (1, shape[dim]):
            scale = scale.repeat_interleave(128, dim).narrow(dim, 0, shape[dim])
    return scale


def dequantized(x, scale):
    if isinstance(x, tuple):
        if isinstance(scale, tuple):
            return torch.cat([dequantized(*half) for half in zip(x, scale, strict=True)], -1)
        x = torch.cat([half.double() for half in x], -1)
    return x.double() if scale is None else x.double() * _expanded(scale.float().double(), x.shape)


def finished(a, b, activation=None, row_weights=None, c=None, bias=None, **keywords):
    """The whole epilogue, on float64 operands."""
    c, bias = (torch.cat(x, -1) if isinstance(x, tuple) else x for x in (c, bias))
    pre = reference(a, b, c=c, bias=bias, **keywords)
    if activation in GATES:
        gate, up = pre.chunk(2, -1)
        result = ACTIVATIONS[GATES[activation]](gate) * up
    else:
        result = ACTIVATIONS[activation](pre)
    return result if row_weights is None else result * row_weights.double()[..., None]


def gated_reference(a, b, scale_a=None, scale_b=None, **keywords):
    return finished(dequantized(a, scale_a), dequantized(b, scale_b), **keywords)


def grouped_reference(a, b, offsets=None, counts=None, gather=None, scale_a=None, scale_b=None, **keywords):
    """The result with zeros outside the groups, and which of its rows are inside."""
    a, b = dequantized(a, scale_a), dequantized(b, scale_b)
    if gather is not None:
        is_valid = (gather >= 0) & (gather < len(a))
        a = torch.where(is_valid[..., None], a[gather.clamp(0, len(a) - 1)], 0)
    by_group = {name: keywords.pop(name, None) for name in ("bias", "c", "row_weights")}
    bias, c, weights = (torch.cat(x, -1) if isinstance(x, tuple) else x for x in by_group.values())

    def one(g, left, right, rows):
        own = {"c": c, "row_weights": weights}
        own = {name: x[rows] for name, x in own.items() if x is not None}
        return finished(left, right, bias=bias if bias is None or bias.dim() < 2 else bias[g], **own, **keywords)

    if b.dim() == 2:
        result = torch.stack([one(g, a[:, k], b[k], g) for g, k in enumerate(ranges(offsets, len(b)))])
        return result, torch.ones(result.shape[:-1], dtype=torch.bool, device=a.device)
    if counts is None:
        places = ranges(offsets, len(a))
    else:
        places = [(g, slice(count)) for g, count in enumerate(counts.clamp(min=0).tolist())]
    width = b.shape[-1] // (2 if keywords.get("activation") in GATES else 1)
    result, inside = a.new_zeros(*a.shape[:-1], width), a.new_zeros(a.shape[:-1], dtype=torch.bool)
    for g, rows in enumerate(places):
        result[rows], inside[rows] = one(g, a[rows], b[g], rows), True
    return result, inside


def guarded(shape, dtype, device):
    """A tensor of NaN, and the memory around it."""
    memory = torch.full((math.prod(shape) + 2 * _GUARD,), math.nan, device=device).to(dtype)
    return memory[_GUARD:-_GUARD].view(shape), memory


def check_grouped(a, b, offsets=None, out_dtype=None, **keywords):
    """Runs the product into NaN between guard bands, and checks the groups' rows and that nothing else has changed."""
    expected, inside = grouped_reference(a, b, offsets, **keywords)
    is_fp8 = a.element_size() == 1
    dtype = out_dtype or (torch.bfloat16 if is_fp8 else a.dtype)
    out, memory = guarded(expected.shape, dtype, a.device)
    assert cutekit.grouped_gemm(a, b, offsets, out=out, **keywords) is out
    result = out[inside].clone()
    assert result.isfinite().all(), "a row of a group was not written, or has read a NaN"
    if expected.any():
        limit = (FP8_TOLERANCE if is_fp8 else TOLERANCE)[dtype] * (1 if result.numel() > 256 else 2)
        assert error(result, expected[inside]) <= limit
        worst = (result.double() - expected[inside]).norm(dim=-1).max()
        assert worst <= 0.05 * expected.norm(dim=-1).max(), "one row is wrong"
    else:
        assert not result.any()
    out[inside] = math.nan
    assert memory.isnan().all(), "wrote outside the groups"
    return result
