"""Lesson 4: RMSNorm at the speed of a copy. Memory limits it, so each element is read once and written once."""

import torch

import cutekit
from cutekit.device import Constexpr, RegisterTile, VectorFragment, copy

WARPS = 8
# No tensor core will read this tile, so it can have the layout that memory likes best: a lane holds 8 neighbours,
# which is one 16-byte access of bfloat16, and a warp's access is 512 contiguous bytes.
FRAGMENT = VectorFragment(8)
STEP = WARPS * FRAGMENT.shape[1]


@cutekit.kernel(warps=WARPS)
def normalize(block, x, weight, out, eps, width: Constexpr):
    # The whole row stays in registers between the sum and the scaling. Registers cannot be indexed at run time,
    # so its width is a compile-time constant. Past the row's end a load gives zeros, which add nothing to the sum.
    row = RegisterTile("float32", (1, width), warps=(1, WARPS), fragment=FRAGMENT)
    copy(x, row, at=(block.index[0], 0))

    # The layout says who holds the row: the sum runs over each thread's values, then lanes, then warps.
    # Every thread gets the 1×1 result, so it broadcasts back for free.
    row *= ((row * row).sum(axis=1) / x.shape[1] + eps).rsqrt()

    if weight is not None:  # This `if` is Python's, so a call without a weight gets a kernel without these loads.
        gain = row.like()
        copy(weight, gain)
        row *= gain

    # Nothing here overlaps loads with stores. An SM holds several blocks, and they do that for each other.
    copy(row, out, at=(block.index[0], 0))


def rmsnorm(x, weight=None, eps=1e-6):
    """Normalises each row of a matrix of any floating type and strides, of up to 32768 columns."""
    if x.dim() != 2 or x.shape[1] > 32768 or weight is not None and weight.shape != x.shape[1:]:
        raise ValueError("Pass a matrix of up to 32768 columns, and a weight with an element for each.")
    out = x.new_empty(x.shape)
    normalize(x, weight, out, eps, width=max(1, (x.shape[1] + STEP - 1) // STEP) * STEP, grid=len(x))
    return out


if __name__ == "__main__":
    with cutekit.sim.device("sm_90a"):  # On a GPU, drop this line and pass CUDA tensors.
        x, weight = torch.randn(5, 3000, dtype=torch.bfloat16), torch.rand(3000, dtype=torch.bfloat16)
        expected = torch.nn.functional.rms_norm(x.double(), (3000,), weight.double(), 1e-6)
        print("largest error:", (rmsnorm(x, weight) - expected).abs().max().item())
