"""Reading the planner's arguments."""

import operator
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cutekit._paste._scan import count_unknowns
from cutekit._planner._stages import Stages, split_stages
from cutekit.core import Layout, LayoutError, Swizzle, SwizzledLayout
from cutekit.core._errors import brief
from cutekit.core._layout import has_basis
from cutekit.core._notation import parse_tiler, read
from cutekit.core._reader import Pasted
from cutekit.core._tuples import IntTuple, as_int, as_shape, leaves, product, show, wrap
from cutekit.tensormap import TmaError
from cutekit.tensormap._formats import FORMATS, SWIZZLES, Format, dtype_name, format_of

MAX_MODES = 16
MAX_MULTICAST = 16
_UNKNOWN = re.compile(r"\?(?:\{[^{}]*\})?")


@dataclass(frozen=True)
class DynamicLayout:
    """A flat global layout in which `None` is an extent or a stride that is known only at run time."""

    shape: tuple[int | None, ...]
    stride: tuple[int | None, ...]

    def __post_init__(self) -> None:
        for field, what, minimum in (("shape", "an extent", 1), ("stride", "a stride", None)):
            values = getattr(self, field)
            values = values if isinstance(values, (tuple, list)) else (values,)
            flat = f"{what} of a dynamic layout, which is flat,"
            object.__setattr__(self, field, tuple(v if v is None else as_int(v, flat, minimum) for v in values))
        if len(self.shape) != len(self.stride):
            raise LayoutError(f"the shape {self.shape} and the stride {self.stride} must have the same length")

    def __str__(self) -> str:
        sides = (",".join("?" if v is None else str(v) for v in side) for side in (self.shape, self.stride))
        return ":".join(f"({side})" for side in sides)


class Request(NamedTuple):
    """The arguments of `plan`, checked and in one form."""

    gmem: Layout | DynamicLayout
    smem: Layout | SwizzledLayout
    tile: tuple[IntTuple, ...]
    dtype: str
    multicast: int
    internal_dtype: str

    @property
    def smem_layout(self) -> Layout:
        return self.smem.layout if isinstance(self.smem, SwizzledLayout) else self.smem

    @property
    def format(self) -> Format:
        return format_of(self.dtype)

    @property
    def swizzle(self) -> Swizzle:
        swizzled = isinstance(self.smem, SwizzledLayout) and self.smem.swizzle.bits
        return self.smem.swizzle if swizzled else Swizzle(0, 4, 3)  # type: ignore[union-attr]


class Layouts(NamedTuple):
    """The two sides of any plan, and the types of their elements."""

    gmem: Layout | DynamicLayout
    smem: Layout | SwizzledLayout
    dtype: str
    internal_dtype: str
    address: int | None  # if gmem was an array


def read_layouts(gmem: Any, smem: Any, dtype: object, internal_dtype: object) -> Layouts:
    """Reads the arguments that every mode has."""
    array = gmem if hasattr(gmem, "dtype") else None
    pasted = {"smem": _layout(smem, "smem")} | ({"gmem": _layout(gmem, "gmem")} if array is None else {})
    stated = [array.dtype] if array is not None else [side.dtype for side in reversed(pasted.values()) if side.dtype]
    given = dtype_name(next(iter(stated), "float16") if dtype is None else dtype)
    name, internal = _descriptor_types(given, internal_dtype)
    kind = format_of(name)
    for what, side in pasted.items():
        if side.element_bits not in (None, kind.bits, kind.shared_bits):
            problem = f"{what} says that its elements have {side.element_bits} bits, but dtype is {name}."
            raise TmaError("dtype", name, problem, "Give the tensor's dtype.")
    if dtype is None and len(names := {dtype_name(own) for own in stated}) > 1 and not kind.has_gaps:
        problem = f"the two tensors hold {' and '.join(sorted(names))}, and TMA does not convert."
        raise TmaError("dtype", name, problem, "Paste tensors of one type, or give the dtype to move them as.")
    if array is None:
        layout, address = pasted["gmem"].layout, None
    elif not _holds(array, name):
        problem = f"the array holds {dtype_name(array.dtype)}, but dtype is {name}."
        raise TmaError("dtype", dtype, problem, "Leave dtype out. To move it as another type, give internal_dtype.")
    else:
        shape, strides, address = describe_tensor(array, None, 0, name)
        layout = _array_layout(shape, strides)
    if isinstance(layout, Layout):
        layout = Layout(wrap(layout.shape), wrap(layout.stride))
    return Layouts(layout, pasted["smem"].layout, name, internal, address)


def read_request(layouts: Layouts, tile: Any, multicast: int) -> tuple[Request, int | None, Stages]:
    """The request for one stage, the tensor's address if it has one, and the stages."""
    if not isinstance(multicast, (int, np.integer)) or not 1 <= multicast <= MAX_MULTICAST:
        problem = f"multicast is {brief(multicast)}."
        raise TmaError("multicast", multicast, problem, f"Give the number of CTAs, from 1 to {MAX_MULTICAST}.")
    gmem, tile = layouts.gmem, None if tile is None else _tile(tile)
    smem, stages = split_stages(layouts.smem, tile, gmem.shape)
    tile = tuple(map(product, wrap(smem.shape))) if tile is None else tile
    request = Request(gmem, smem, tile, layouts.dtype, int(multicast), layouts.internal_dtype)
    for what, shape in (("gmem", gmem.shape), ("smem", smem.shape), ("tile", request.tile)):
        if not 1 <= (count := len(leaves(shape))) <= MAX_MODES:
            raise TmaError("rank", count, f"{what} has {count} modes.", f"The planner takes 1 to {MAX_MODES}.")
        if "()" in show(shape):
            raise TmaError("rank", 0, f"{what}, of shape {show(shape)}, has an empty mode.", "Leave that mode out.")
    return request, layouts.address, stages


def describe_tensor(shape: Any, strides: Any, address: int, dtype: str) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """A tensor's shape, strides and address: those given, or without `strides` those of the array `shape`."""
    if strides is not None:
        return tuple(map(operator.index, shape)), tuple(map(operator.index, strides)), address
    array = shape
    shape, strides, address = describe_array(array)
    if not _holds(array, dtype):
        problem = f"the plan is for {dtype}, but the tensor holds {dtype_name(array.dtype)}."
        raise TmaError("dtype", dtype_name(array.dtype), problem, "Plan for this type.")
    size = format_of(dtype).size
    if size >= 1:
        return shape, strides, address
    # The array's bytes hold packed values, which lie end to end along its contiguous mode.
    inner = max(range(len(shape)), key=lambda i: (strides[i] == 1, shape[i] > 1, i), default=0)
    extents = [extent / size if i == inner else extent for i, extent in enumerate(shape)]
    steps = [stride if i == inner else stride / size for i, stride in enumerate(strides)]
    if any(n % 1 for n in (*extents, *steps)):
        problem = f"the bytes of {show(shape)}:{show(strides)} are not rows of whole {dtype} values."
        raise TmaError("packed-extent", shape, problem, "Make each row and each stride a multiple of 96 bytes.")
    return tuple(map(int, extents)), tuple(map(int, steps)), address


def _holds(array: Any, dtype: str) -> bool:
    """Whether an array holds that type. Any array of bytes can hold packed values."""
    own = dtype_name(array.dtype)
    return own == dtype or (own in FORMATS and FORMATS[own].bits == 8 > format_of(dtype).bits)


def describe_array(array: Any) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The shape, the strides in elements and the address of a torch or NumPy array."""
    if str(getattr(array, "layout", None)) == "torch.strided":
        return tuple(array.shape), tuple(array.stride()), array.data_ptr()
    if not isinstance(array, np.ndarray):
        raise TmaError(
            "argument", array, f"{brief(array)} is not an array.", "Give a dense torch tensor or a NumPy array."
        )
    if any(stride % array.itemsize and extent > 1 for extent, stride in zip(array.shape, array.strides, strict=True)):
        problem = f"the array's byte strides {array.strides} are not whole elements."
        raise TmaError("stride-alignment", array.strides, problem, "Copy it to a contiguous array.")
    return array.shape, tuple(stride // array.itemsize for stride in array.strides), array.ctypes.data


def _array_layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    if 0 in shape:
        raise TmaError("extent", 0, f"the array's shape {shape} is empty.", "Skip the launch for an empty tensor.")
    return Layout(shape, strides)


def _descriptor_types(name: str, internal_dtype: object) -> tuple[str, str]:
    """The tensor's type and the descriptor's. As in CuTe, packed values moved as bytes get a byte each."""
    internal = name if internal_dtype is None else dtype_name(internal_dtype)
    own, wanted = format_of(name), format_of(internal)
    if own.bits < 8 and wanted.shared_bits == 8 and wanted.bits in (8, own.bits):
        return (f"16u{own.bits}_align16b",) * 2
    if internal != name and min(own.bits, wanted.bits) < 8:
        fix = "Give the packed type as dtype. Its layouts count single values, and an array of bytes may hold them."
        raise TmaError("dtype", internal, f"{name} cannot be moved as {internal}.", fix)
    return name, internal


def _layout(layout: Any, what: str) -> Pasted:
    if not isinstance(layout, str):
        pasted = Pasted(layout, element_bits=getattr(layout, "element_bits", None))
    elif what == "smem":
        pasted = read(layout)
    else:
        # Source has `int` or a name where a printout has `?`.
        names = 0 if "?" in layout else count_unknowns(layout)
        pasted, other = (read(_UNKNOWN.sub(str(value), layout), [value] * names) for value in (2, 3))
        if isinstance(pasted.layout, Layout):
            pasted = replace(pasted, layout=_with_unknowns(pasted.layout, other.layout))
    plain = isinstance(pasted.layout, Layout) and not has_basis(pasted.layout)
    if not plain and not isinstance(pasted.layout, DynamicLayout if what == "gmem" else SwizzledLayout):
        fix = "Give a layout with integer strides, or its text. Only gmem may be an array, and only smem be swizzled."
        raise TmaError("argument", pasted.layout, f"{what} cannot be {brief(pasted.layout)}.", fix)
    return pasted


def _with_unknowns(first: Layout, second: Layout) -> Layout | DynamicLayout:
    """Two readings of a text, with different values for `?`, differ just where the text has one."""
    if first == second:
        return first
    if leaves(first.shape) != list(wrap(first.shape)):
        problem = "a layout with run-time values must be flat, and this one is nested."
        raise TmaError("argument", "gmem", problem, "Drop the inner parentheses, or fill in each '?'.")
    shape, stride = (
        tuple(a if a == b else None for a, b in zip(wrap(one), wrap(other), strict=True))
        for one, other in ((first.shape, second.shape), (first.stride, second.stride))
    )
    return DynamicLayout(shape, stride)


def _tile(tile: Any) -> tuple[IntTuple, ...]:
    if isinstance(tile, str):
        tile = parse_tiler(tile if tile.lstrip()[:1] in "([<" else f"({tile})")
    return wrap(as_shape(tile))


def hardware_swizzle(request: Request) -> tuple[int, str]:
    """The descriptor's `swizzle_bytes` and `swizzle_atom`."""
    swizzle = request.swizzle
    if offset := getattr(request.smem, "offset", 0):
        problem = f"smem starts {offset} elements into its swizzle's pattern."
        raise TmaError("smem-offset", offset, problem, "Plan with an offset of 0, on a buffer aligned to the pattern.")
    known = {Swizzle(*numbers): fields for fields, numbers in SWIZZLES.items() if numbers}
    if swizzle in known:
        return known[swizzle]
    fix = f"Use one of {', '.join(map(str, list(known)[1:4]))}, or on Blackwell Sw<2,5,2> or Sw<1,6,1>."
    in_bytes = (swizzle.bits, swizzle.base + request.format.shared_bits.bit_length() - 4, swizzle.shift)
    if in_bytes in SWIZZLES.values():
        fix = f"If it was meant for {request.dtype} elements, the same swizzle in bytes is {Swizzle(*in_bytes)}."
    raise TmaError("swizzle-unsupported", swizzle, f"TMA cannot apply {swizzle} to byte addresses.", fix)
