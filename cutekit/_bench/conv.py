"""bfloat16 convolutions, channels last, with 3-wide filters and a padding of 1, against cuDNN."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

import cutekit
from cutekit._bench._measure import OURS, Case, relative_error

# The batch, the channels in and out, the image's extents and the stride.
SHAPES = [
    (128, 256, 256, (28, 28), 1),
    (8, 512, 512, (128, 128), 1),
    (128, 128, 256, (56, 56), 2),
    (1, 256, 256, (16, 64, 64), 1),
]


def case(batch: int, channels: int, filters: int, image: tuple[int, ...], stride: int) -> Case:
    """One convolution. cuDNN times its algorithms on the first call, and keeps the fastest."""
    pixels, window = batch * math.prod(n // stride for n in image), (3,) * len(image)
    convolve = torch.conv2d if len(image) == 2 else torch.conv3d

    def normal(*shape: int) -> Tensor:
        return torch.randn(*shape, channels, dtype=torch.bfloat16, device="cuda").movedim(-1, 1)

    def cudnn(x: Tensor, weight: Tensor) -> Tensor:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return convolve(x, weight, stride=stride, padding=1)

    def error(result: Tensor, x: Tensor, weight: Tensor) -> float:
        return relative_error(result[-1:], convolve(x[-1:].double(), weight.double(), stride=stride, padding=1))

    return Case(
        "conv",
        f"{batch}, {channels} to {filters}, {'×'.join(map(str, image))}, stride {stride}",
        flops=2 * pixels * filters * channels * math.prod(window),
        bytes=2 * (batch * math.prod(image) * channels + pixels * filters),
        make_inputs=lambda: (normal(batch, *image), normal(filters, *window)),
        contenders={OURS: lambda x, weight: cutekit.conv(x, weight, stride=stride, padding=1), "cuDNN": cudnn},
        error=error,
        tolerance=3e-3,
    )


def cases(all_peers: bool) -> Iterator[Case]:
    """Every shape."""
    return (case(*shape) for shape in SHAPES)
