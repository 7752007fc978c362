"""Random convolutions, and what their im2col tiles hold according to torch."""

import math
import random

import numpy as np
import torch

from cutekit import layouts as L
from cutekit import tma

TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def random_convolution(rng, rank):
    """A convolution within im2col's limits, and the extents of an image that it fits."""
    filter, dilation = ([rng.choice(choices) for _ in range(rank)] for choices in ((1, 2, 3, 3, 5), (1, 1, 2, 3)))
    stride = [rng.choice((1, 1, 2, 3, 8)) for _ in range(rank)]
    padding = [(rng.randrange(4), rng.randrange(4)) for _ in range(rank)]
    least = [max(1, (f - 1) * d + 1 - sum(p)) for f, d, p in zip(filter, dilation, padding, strict=True)]
    return tma.Convolution(filter, stride, padding, dilation), [n + rng.randrange((60, 14, 6)[rank - 1]) for n in least]


def channels_last(rng, batch, channels, image, dtype):
    """Noise without zeros, as (N, C, ...), and the bytes that hold it. Pixels and rows are padded."""
    step = 16 // dtype.itemsize
    shape = (batch, *image[:-1], image[-1] + rng.randrange(2), -(-channels // step) * step + step * rng.randrange(2))
    noise = torch.Generator().manual_seed(rng.getrandbits(32))
    memory = torch.randint(1, 256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8, generator=noise)
    return memory.view(dtype).view(shape)[..., : image[-1], :channels].movedim(-1, 1), memory


def random_plans(count, seed):
    """Each is a plan, its tensor, and that tensor's bytes."""
    rng = random.Random(seed)
    for _ in range(count):
        convolution, image = random_convolution(rng, rng.choice((1, 2, 2, 3)))
        size, span = rng.choice(list(TYPES)), rng.choice((16, 32, 64, 128, 128))
        pixels, width, panels = rng.choice((32, 64, 96, 128, 256, 320)), span // size, rng.choice((1, 1, 2))
        smem = L.Layout((pixels, (width, panels if pixels <= 256 else 1)), (width, (1, width * pixels)))
        smem = L.SwizzledLayout(L.Swizzle(span.bit_length() - 5, 4, 3), smem, 0, "bytes", 8 * size)
        x, memory = channels_last(rng, rng.randint(1, 3), rng.randint(1, 3 * width), image, TYPES[size])
        yield tma.plan_im2col(x, smem, convolution, multicast=rng.choice((1, 1, 2, 4))), x, memory.numpy()


def unfolded(x, c):
    """The (output pixels, channels, taps) that a convolution multiplies with its weight."""
    windows = torch.nn.functional.pad(x, [n for sides in c.padding[::-1] for n in sides])
    for axis, (extent, stride, dilation) in enumerate(zip(c.filter, c.stride, c.dilation, strict=True), 2):
        windows = windows.unfold(axis, (extent - 1) * dilation + 1, stride)[..., ::dilation]
    return windows.movedim(1, 1 + c.rank).reshape(-1, x.shape[1], c.taps)


def loaded(plan, x, tile, tap, buffer):
    """`buffer` after a tile has been loaded into it."""
    (rows, columns), matrix = plan.tile, unfolded(x, plan.convolution)[..., tap].numpy()
    part = matrix[tile[0] * rows :][:rows, tile[1] * columns :][:, :columns]
    result = buffer.copy()
    result.view(part.dtype)[L.to_numpy(plan.smem)] = np.pad(part, ((0, rows - len(part)), (0, columns - part.shape[1])))
    return result


def tiles_and_taps(plan, rng):
    """The last tile with the last tap, the first with the first, and one of each at random."""
    taps = plan.convolution.taps
    yield tuple(n - 1 for n in plan.grid), taps - 1
    yield (0, 0), 0
    yield tuple(map(rng.randrange, plan.grid)), rng.randrange(taps)
