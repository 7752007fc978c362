"""Prepares the implicit GEMM, for an image and a weight that TMA can load, and a channels-last output."""

import math
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.conv.kernel import ConvParams, conv_kernel
from cutekit._kernels.gemm.operands import Operands
from cutekit.device.scheduler import FastDivmod
from cutekit.device.tma import Im2colExtents, MapExtents
from cutekit.ops._call_path import Call, NewTensor, Operator
from cutekit.ops.gemm import heuristics
from cutekit.ops.gemm._checks import Options
from cutekit.ops.gemm._choice import describe
from cutekit.ops.gemm._launch import tma_launch
from cutekit.runtime import Target
from cutekit.tma import Convolution

_STEP = 64  # channels in a mainloop step of the usual depth


def _prepare(tensors: Operands, options: tuple[Convolution, Any, Any], target: Target) -> Call:
    (convolution, activation, config), x, weight = options, tensors.a, tensors.b
    (filters, channels), pixels = weight.shape[:2], (x.shape[0], *convolution.output_shape(x.shape[2:]))
    depth = -(-channels // _STEP) * _STEP
    # The product that the kernel computes, as if the image had been unfolded.
    a, b = (
        torch.empty(rows, convolution.taps * depth, dtype=x.dtype, device="meta")
        for rows in (math.prod(pixels), filters)
    )
    bias = (
        None
        if tensors.bias is None
        else torch.empty_strided(*NewTensor.like(tensors.bias)[:2], dtype=tensors.bias.dtype, device="meta")
    )
    problem, _ = describe(Operands(a, b.T, bias=bias), Options(activation=activation))
    if config is None:  # Of the whole menu, since the pixels must lie along a tile's rows.
        offered = (candidate.config for candidate in heuristics.candidates(problem, target, whole_menu=True))
        config = next(x for x in offered if not x.swap and depth % (x.tile_k or _STEP) == 0)
    launch = tma_launch(problem, config, target.occupancy)
    kernel = conv_kernel(launch.kernel, convolution.rank)
    image, taps = (load.plan for load in kernel.loads)
    extents = {
        "a": Im2colExtents.of(image.check(x, convolution=convolution), convolution),
        "b": MapExtents.of(taps.check((filters, channels, convolution.taps, 1), (*_weight_strides(weight), 0))),
    }
    params = ConvParams(*launch.params._replace(**extents), FastDivmod.of(depth // kernel.tile_k))
    out = torch.empty(*pixels, filters, dtype=x.dtype, device="meta").movedim(-1, 1)
    return Call([launch._replace(kernel=kernel, params=params)], {"out": NewTensor.like(out)})


def _weight_strides(weight: Tensor) -> tuple[int, ...]:
    """Between filters, channels and taps."""
    by_tap = weight.detach().flatten(2)
    return tuple(stride * (extent > 1) for extent, stride in zip(by_tap.shape, by_tap.stride(), strict=True))


IMPLICIT_GEMM = Operator(Operands, _prepare)  # Its options are the convolution, the activation and a config or None.
