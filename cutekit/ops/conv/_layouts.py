"""Puts images and weights into the memory formats that the convolution reads, with `cutekit.copy`."""

import math

import torch
from torch import Tensor

from cutekit.ops._call_path import ALIGNMENT
from cutekit.ops.copy import copy
from cutekit.tma import Convolution

_ALIGNED_ELEMENTS = ALIGNMENT // 2


def is_channels_last(x: Tensor) -> bool:
    """Whether the channels are the innermost mode. If both formats describe the strides, torch's default wins."""
    spatial = [stride for extent, stride in zip(x.shape[2:], x.stride()[2:], strict=True) if extent > 1]
    return x.shape[1] > 1 and len(spatial) > 0 and all(x.stride(1) < stride for stride in spatial)


def loadable(x: Tensor, taps_merge: bool = False) -> Tensor:
    """`x`, or else a channels-last copy whose pixels start on 16 bytes. A weight's taps must be evenly spaced too."""
    modes = [(extent, stride) for extent, stride in zip(x.shape, x.stride(), strict=True)]
    spatial = [mode for mode in modes[2:] if mode[0] > 1]
    is_aligned = all(stride % _ALIGNED_ELEMENTS == 0 for extent, stride in (modes[0], *spatial) if extent > 1)
    is_even = all(outer[1] == math.prod(inner) for outer, inner in zip(spatial, spatial[1:], strict=False))
    if x.stride(1) == 1 and is_aligned and x.data_ptr() % ALIGNMENT == 0 and (is_even or not taps_merge):
        return x
    return copy(x.detach(), _padded_rows(x, (x.shape[0], *x.shape[2:]), x.shape[1]).movedim(-1, 1))


def unfolded(x: Tensor, convolution: Convolution) -> Tensor:
    """The im2col matrix itself, as (batch, output pixels..., taps × channels)."""
    (batch, channels, *image), outputs = x.shape, convolution.output_shape(x.shape[2:])
    sides = list(zip(image, convolution.padding, strict=True))
    padded = x.new_zeros(batch, *(extent + sum(padding) for extent, padding in sides), channels)
    copy(x.detach().movedim(1, -1), padded[(slice(None), *(slice(before, before + n) for n, (before, _) in sides))])
    pitches = padded.stride()[1:-1]
    steps = [
        pitch * n
        for terms in (convolution.stride, convolution.dilation)
        for pitch, n in zip(pitches, terms, strict=True)
    ]
    windows = padded.as_strided((batch, *outputs, *convolution.filter, channels), (padded.stride(0), *steps, 1))
    matrix = _padded_rows(x, (batch, *outputs), convolution.taps * channels)
    copy(windows, matrix.unflatten(-1, (*convolution.filter, channels)))
    return matrix


def _padded_rows(like: Tensor, leading: tuple[int, ...], width: int) -> Tensor:
    pitch = -(-width // _ALIGNED_ELEMENTS) * _ALIGNED_ELEMENTS
    return torch.empty(*leading, pitch, dtype=like.dtype, device=like.device)[..., :width]
