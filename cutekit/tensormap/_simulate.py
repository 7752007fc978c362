"""What one TMA instruction does to memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cutekit.tensormap._error import TmaError
from cutekit.tensormap._transfer import _NAN_CHUNK, CHUNK, FAR, Descriptor, Transfer, transfer

Bytes = NDArray[np.uint8]
_LANES = np.arange(CHUNK)


def simulate_load(
    d: Descriptor,
    gmem: Bytes,
    smem: Bytes,
    coords: Sequence[int],
    smem_offset: int = 0,
    offsets: Sequence[int] | None = None,
) -> None:
    """Do to `smem` what one TMA load at `coords` would.

    Both memories are flat uint8 arrays. The tensor starts at `gmem[0]`; `smem[0]` is on a 1024-byte boundary and the
    box starts `smem_offset` bytes after it. Swizzles depend on the address, so give the offset rather than a slice.

    An `Im2colMap` takes the filter tap's `offsets`, width first. With a two-dimensional `TensorMap`, five coordinates
    are the column and the four rows of a gather. The gaps between packed values are left as they were.
    """
    t = transfer(d, coords, smem_offset, offsets=offsets)
    _check_memory(t, gmem, smem, smem)
    data = loaded_chunks(t, gmem, d.oob_fill)
    if d.dtype.startswith("tfloat32"):
        words = data.view("<u4")
        np.copyto(words, _to_tfloat32(words), where=t.lengths[:, None] > _LANES[::4])
    if t.width == CHUNK:
        _chunks(smem)[t.shared // CHUNK] = _chunks(data.ravel())
    else:
        smem[t.shared[:, None] + _LANES[: t.width]] = data


def simulate_store(d: Descriptor, gmem: Bytes, smem: Bytes, coords: Sequence[int], smem_offset: int = 0) -> None:
    """Do to `gmem` what one TMA store at `coords` would. The arguments are those of `simulate_load`.

    Like the hardware, it clips rows at a multiple of 16 bytes, so it can write up to 15 bytes past a row's end.
    A store of 6-bit values takes each from the low bits of a byte of its own.
    """
    t = transfer(d, coords, smem_offset, store=True)
    _check_memory(t, gmem, smem, gmem)
    inside = t.lengths > 0
    data = _chunks(smem).take(t.shared[inside] // CHUNK)
    if t.width == CHUNK:
        _chunks(gmem)[t.offsets[inside] // CHUNK] = data
    else:
        gmem[t.global_bytes()] = pack_six_bits(data.view(np.uint8))


def loaded_chunks(t: Transfer, gmem: Bytes, oob_fill: str) -> Bytes:
    """A row of `t.width` bytes for each chunk of a load from the tensor that starts at `gmem[0]`."""
    whole = t.lengths == CHUNK
    if whole.all():
        return _chunks(gmem).take(t.offsets // CHUNK).view(np.uint8).reshape(-1, CHUNK)
    data = np.zeros((len(whole), t.width), np.uint8)
    if oob_fill == "nan":
        data[:] = _NAN_CHUNK
    if whole.any():
        _chunks(data.ravel())[whole] = _chunks(gmem).take(t.offsets[whole] // CHUNK)
    short = np.flatnonzero(t.lengths % CHUNK)
    if len(short):
        length = t.lengths[short[0]]  # every row ends at the same extent
        data[short, :length] = gmem[t.offsets[short, None] + _LANES[:length]]
    return data


def pack_six_bits(values: Bytes) -> Bytes:
    """The low six bits of each byte, end to end, the earliest in the lowest bits."""
    bits = np.unpackbits(values.reshape(-1, 1), axis=1, count=6, bitorder="little")
    return np.packbits(bits, bitorder="little")


def _to_tfloat32(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Round to ten bits of fraction, ties to even. Every NaN becomes the same one."""
    rounded = words + 0xFFF + (words >> 13 & 1) & 0xFFFFE000
    return np.where(words & 0x7FFFFFFF > 0x7F800000, 0x7FFFE000, rounded)


def _check_memory(t: Transfer, gmem: Bytes, smem: Bytes, written: Bytes) -> None:
    reach = np.where(t.offsets < 0, FAR, t.offsets + t.lengths)
    ends = {"gmem": reach.max(where=t.lengths > 0, initial=0), "smem": t.shared.max() + CHUNK}
    for (name, end), memory in zip(ends.items(), (gmem, smem), strict=True):
        flat = isinstance(memory, np.ndarray) and memory.dtype == np.uint8 and memory.strides == (1,)
        if not flat or (memory is written and not memory.flags.writeable):
            problem = f"{name} is not a flat, contiguous{', writable' * (memory is written)} NumPy array of uint8."
            raise TmaError("argument", name, problem, "Pass array.reshape(-1).view(numpy.uint8) of a contiguous array.")
        if end > len(memory):
            problem = f"the transfer reaches byte {end} of {name}, which has {len(memory)}."
            raise TmaError(
                f"{name}-bounds", int(end), problem, "Pass a larger array, or check the extents and strides."
            )


def _chunks(memory: Bytes) -> NDArray[np.void]:
    return memory[: len(memory) // CHUNK * CHUNK].view(f"V{CHUNK}")
