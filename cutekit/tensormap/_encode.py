"""Asking the driver for the 128 bytes that the hardware reads."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cutekit.tensormap._error import TmaError
from cutekit.tensormap._formats import FORMATS, INTERLEAVES, L2_PROMOTIONS, OOB_FILLS, SWIZZLES
from cutekit.tensormap._rules import CORNER_BITS

if TYPE_CHECKING:
    from cutekit.tensormap._descriptor import Im2colMap, TensorMap

_LAST_DRIVER_WITH_SMALL_TENSOR_FAULT = 13010
SMALL_TENSOR_BYTES = 128 * 1024
LARGE_TENSOR_BIT = 1 << 21  # in a descriptor's second word
IM2COL_BIT = 1  # there too


def im2col_word(lower: Sequence[Any], upper: Sequence[Any], pixels: int) -> Any:
    """The eighth 64-bit word of an im2col descriptor. The corners hold integers, or the DSL's 64-bit values."""
    bits = CORNER_BITS[len(lower)]
    lower_half, upper_half = (sum((c & 2**bits - 1) << bits * k for k, c in enumerate(x)) for x in (lower, upper))
    return lower_half | upper_half << 16 | pixels - 1 << 32


def ask_driver(d: TensorMap | Im2colMap, address: int) -> tuple[Any, Any]:
    """The status and the result of the descriptor's `cuTensorMapEncode*` call, with nothing checked first."""
    from cuda.bindings import driver

    tensor = (
        driver.CUtensorMapDataType(FORMATS[d.dtype].code),
        d.rank,
        address,
        [driver.cuuint64_t(extent) for extent in d.global_dim],
        # The driver refuses a null list, even the empty one of a single dimension.
        [driver.cuuint64_t(stride) for stride in (*d.global_strides, 0)],
    )
    traversal = (
        [driver.cuuint32_t(step) for step in d.element_strides],
        driver.CUtensorMapInterleave(INTERLEAVES.index(d.interleave_bytes)),
    )
    options = (
        driver.CUtensorMapSwizzle(list(SWIZZLES).index((d.swizzle_bytes, d.swizzle_atom))),
        driver.CUtensorMapL2promotion(L2_PROMOTIONS.index(d.l2_promotion_bytes)),
        driver.CUtensorMapFloatOOBfill(OOB_FILLS.index(d.oob_fill)),
    )
    if hasattr(d, "box_dim"):
        box = [driver.cuuint32_t(extent) for extent in d.box_dim]
        return driver.cuTensorMapEncodeTiled(*tensor, box, *traversal, *options)
    column = d.channels_per_pixel, d.pixels_per_column
    if d.wide_mode:
        mode = driver.CUtensorMapIm2ColWideMode(("W", "W128").index(d.wide_mode))
        corners = *d.lower_corner, *d.upper_corner
        return driver.cuTensorMapEncodeIm2colWide(*tensor, *corners, *column, *traversal, mode, *options)
    return driver.cuTensorMapEncodeIm2col(
        *tensor, list(d.lower_corner), list(d.upper_corner), *column, *traversal, *options
    )


def encode(d: TensorMap | Im2colMap, address: int) -> Any:
    for violation in d.violations(address):
        raise violation.error()
    try:
        from cuda.bindings import driver

        status, encoded = ask_driver(d, address)
    except (ImportError, RuntimeError) as error:
        fix = "Encode on a machine with an NVIDIA driver and cuda-python. Planning and simulating need neither."
        raise TmaError("driver", error, f"the CUDA driver cannot be loaded ({error}).", fix) from error
    if status != driver.CUresult.CUDA_SUCCESS:
        fix = "Pass a GPU tensor's address, from a thread with a CUDA context, and look for an earlier failed kernel."
        raise TmaError("driver", status, f"the descriptor is legal, but the driver returned {status.name}.", fix)
    last_row = sum((extent - 1) * stride for extent, stride in zip(d.global_dim[1:], d.global_strides, strict=True))
    size = last_row + d.global_dim[0] * FORMATS[d.dtype].bits // 8
    if size < SMALL_TENSOR_BYTES and driver.cuDriverGetVersion()[1] <= _LAST_DRIVER_WITH_SMALL_TENSOR_FAULT:
        # CUTLASS clears this bit for small tensors, to work round a fault in these drivers.
        (ctypes.c_uint64 * 2).from_address(encoded.getPtr())[1] &= ~LARGE_TENSOR_BIT
    return encoded
