"""Checking a real tensor against a plan."""

from collections.abc import Iterator, Sequence
from typing import Any

from cutekit._planner._faults import COORDINATE_LIMIT, driver_faults, stride_faults
from cutekit._planner._inputs import DynamicLayout
from cutekit._planner._scheme import Scheme
from cutekit._planner._tiling import Mode, harmless_stride, not_contiguous, overlaps, recast_modes
from cutekit.core import Layout
from cutekit.core._tuples import leaves, show
from cutekit.tensormap import TensorMap, TmaError, Violation
from cutekit.tensormap._formats import format_of
from cutekit.tensormap._rules import address_violations, direction_violations
from cutekit.tensormap._transfer import CHUNK, Descriptor


def check_address(address: int, dtype: str) -> None:
    for violation in address_violations(address, format_of(dtype).alignment):
        raise violation.error()


def gpu_address(tensor: Any) -> int:
    if not getattr(tensor, "is_cuda", False):
        raise TmaError("device", tensor, "the tensor is not on a GPU.", 'Give a torch tensor on "cuda".')
    return tensor.data_ptr()


def check_matches(gmem: Layout | DynamicLayout, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    """Refuse a tensor that differs from `gmem` in anything that was known when planning."""
    extents, steps = leaves(gmem.shape), leaves(gmem.stride)
    problem = f"the plan is for {gmem}, but the tensor is {show(shape)}:{show(strides)}."
    if not len(shape) == len(strides) == len(extents):
        raise TmaError("rank", shape, problem, f"Give {len(extents)} extents and {len(extents)} strides.")
    if min(shape) < 1:
        raise TmaError("extent", min(shape), f"the shape {shape} is empty.", "Skip the launch for an empty tensor.")
    for i, (extent, step) in enumerate(zip(extents, steps, strict=True)):
        if extent not in (None, shape[i]):
            raise TmaError("layout-mismatch", shape[i], problem, f"Plan for this tensor, or leave extent {i} as None.")
        if step == 1 and strides[i] != 1 and shape[i] != 1:
            raise TmaError("inner-stride", strides[i], problem, f"Make mode {i} contiguous, or plan for this major.")
        if step not in (None, strides[i]) and shape[i] != 1:
            raise TmaError(
                "layout-mismatch", strides[i], problem, f"Plan for this tensor, or leave stride {i} as None."
            )


def descriptor_for(scheme: Scheme, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> TensorMap:
    """The descriptor of a tensor that matches the plan."""
    t = scheme.tiling
    modes = t.modes if t.is_static else _real_modes(scheme, dtype, shape, strides)
    descriptor = scheme.descriptor(modes)
    for violation in (*driver_faults(scheme, modes), *unreachable(descriptor)):
        raise violation.error()
    return descriptor


def _real_modes(scheme: Scheme, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Sequence[Mode]:
    t = scheme.tiling
    inner = t.pieces[0].mode
    modes = [
        mode._replace(extent=extent, stride=stride if extent > 1 else harmless_stride(stride, dtype))
        for mode, extent, stride in zip(t.modes, shape, strides, strict=True)
    ]
    if shape[inner] > 1 and strides[inner] != 1:
        raise not_contiguous(modes, modes[inner], strides[inner])
    if t.ratio == 1:
        return modes
    if recast := recast_modes(modes, inner, t.ratio):
        return recast
    for violation in stride_faults(modes[:inner] + modes[inner + 1 :], dtype):
        raise violation.error()
    problem = f"rows of {shape[inner]} elements are not a whole number of {t.dtype}, so they cannot be clipped."
    raise TmaError("oob-not-clipped", shape[inner], problem, "Plan without internal_dtype.")


def unreachable(d: Descriptor) -> Iterator[Violation]:
    """The driver takes extents up to 2^32, but coordinates are signed."""
    for i, extent in enumerate(d.global_dim):
        if extent > COORDINATE_LIMIT:
            problem = f"dimension {i} has extent {extent}, but an instruction's coordinates stop at 2^31 - 1."
            yield Violation("coordinates", extent, problem, "Split that mode in two.")


def store_faults(d: Descriptor, shape: Sequence[int], strides: Sequence[int]) -> Iterator[Violation]:
    """How a store through `d` would fail, or write where it should not."""
    yield from direction_violations(d, store=True)
    row = d.global_dim[0] * format_of(d.dtype).size
    if row % CHUNK:
        problem = (
            f"rows end after {row} bytes, but a store clips at multiples of {CHUNK}: it would overwrite the "
            f"{-row % CHUNK} bytes past each row's end."
        )
        fix = f"Store to rows of a multiple of {CHUNK} bytes, or declare the padding as part of the tensor."
        yield Violation("store-overrun", row, problem, fix)
    if overlaps(shape, strides):
        problem = f"elements of {show(tuple(shape))}:{show(tuple(strides))} share addresses, so stores would race."
        yield Violation(
            "store-overlap", tuple(strides), problem, "Store to a tensor that is not a broadcast or a window."
        )
