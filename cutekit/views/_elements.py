"""The width of an element, and where a layout puts it in shared memory."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from cutekit._algebra._arguments import LayoutLike, as_layout, as_offsets
from cutekit.core import Layout, LayoutError, SwizzledLayout
from cutekit.core._errors import brief
from cutekit.tensormap._formats import FORMATS, dtype_name

BANKS = 32
BANK_BITS = 32

_WIDTHS = (4, 8, 16, 32, 64, 128)


def bits_of(dtype: Any) -> int:
    """The width of a type given by name, as a torch, NumPy or DSL type, or as a number of bits."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").lower()
    if name == "float4":
        raise LayoutError(
            "'float4' is ambiguous: give dtype='float32' with access_bytes=16, or 'e2m1' for 4-bit floats"
        )
    match = re.fullmatch(r"(?:[bt]?float|u?int|complex|[bt]?f|fp|[ius])?(\d{1,3})(?:_?e\dm\d\w*)?", name)
    known = FORMATS.get(dtype_name(dtype))
    bits = known.shared_bits if known else int(match[1]) if match else 0
    if bits not in _WIDTHS:
        raise LayoutError(
            f"{brief(dtype)} is not an element type; give a name such as 'float16', or 4, 8, 16, 32, 64 or 128 bits"
        )
    return bits


def in_memory(layout: LayoutLike, dtype: Any) -> tuple[Layout | SwizzledLayout, int]:
    """A layout of element offsets whose swizzle has a known unit, and the width of its elements."""
    layout = as_layout(layout)
    own = getattr(layout, "element_bits", None)
    if dtype is None and own is None:
        raise LayoutError(f"banks depend on the element's width, which {layout} does not give; pass a dtype")
    bits = bits_of(own if dtype is None else dtype)
    if own not in (None, bits):
        raise LayoutError(f"{layout} has {own}-bit elements, but the dtype has {bits} bits")
    if isinstance(layout, Layout):
        return as_offsets(layout, "a bank"), bits
    if layout.unit == "unknown":
        if layout.swizzle.bits and bits != 8:
            raise LayoutError(
                f"the DSL's text does not say whether the swizzle of {layout} acts on bytes, as in its shared-memory "
                "atoms, or on elements. Say which: parse(text, unit='bytes', element_bits=...), or --unit on the "
                "command line"
            )
        layout = replace(layout, unit="elements")
    return layout, bits
