"""CuTe's layout algebra in pure Python: every answer is right, or refused with a `LayoutError` that says why.

Operations have CuTe's names, argument order and result nesting. Each takes a layout or its text. A tiler is a layout,
an extent, `None` (CuTe's `_`), or a tuple of tilers. See docs/layouts.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cutekit._algebra._coalesce import coalesce, coalesce_256, filter, filter_zeros
from cutekit._algebra._compose import composition, with_shape
from cutekit._algebra._convert import from_array, from_dsl, to_dsl, to_numpy
from cutekit._algebra._invert import (
    complement,
    left_inverse,
    max_common_layout,
    max_common_vector,
    nullspace,
    right_inverse,
)
from cutekit._algebra._recast import downcast, recast, upcast
from cutekit._algebra._structure import (
    append,
    compatible,
    congruent,
    coshape,
    cosize,
    crd2idx,
    depth,
    dice,
    flatten,
    get,
    group,
    idx2crd,
    make_identity_layout,
    make_layout,
    make_layout_like,
    make_ordered_layout,
    prepend,
    product_each,
    rank,
    replace,
    select,
    shape_div,
    shape_mod,
    size,
    slice_and_offset,
    take,
    unflatten,
    weakly_congruent,
    zip_modes,
)
from cutekit._algebra._tile import (
    blocked_product,
    flat_divide,
    flat_product,
    local_partition,
    local_tile,
    logical_divide,
    logical_product,
    raked_product,
    tile_to_shape,
    tiled_divide,
    tiled_product,
    zipped_divide,
    zipped_product,
)
from cutekit.core import Basis, E, Layout, LayoutError, Swizzle, SwizzledLayout, parse

if TYPE_CHECKING:
    from cutekit._algebra._atoms import CopyAtom, MmaAtom, TiledCopy, TiledMma
    from cutekit._paste._failures import diagnose
    from cutekit._paste._printouts import find_atoms
    from cutekit._paste._scan import Found, find_layouts

__all__ = [
    "Basis",
    "MmaAtom",
    "CopyAtom",
    "TiledMma",
    "TiledCopy",
    "Found",
    "find_layouts",
    "find_atoms",
    "diagnose",
    "with_shape",
    "take",
    "get",
    "replace",
    "unflatten",
    "zip_modes",
    "dice",
    "product_each",
    "congruent",
    "weakly_congruent",
    "shape_div",
    "shape_mod",
    "E",
    "Layout",
    "LayoutError",
    "Swizzle",
    "SwizzledLayout",
    "append",
    "blocked_product",
    "coalesce",
    "coalesce_256",
    "compatible",
    "complement",
    "composition",
    "coshape",
    "cosize",
    "crd2idx",
    "depth",
    "downcast",
    "filter",
    "filter_zeros",
    "flat_divide",
    "flat_product",
    "flatten",
    "from_array",
    "from_dsl",
    "group",
    "idx2crd",
    "left_inverse",
    "local_partition",
    "local_tile",
    "logical_divide",
    "logical_product",
    "make_identity_layout",
    "make_layout",
    "make_layout_like",
    "make_ordered_layout",
    "max_common_layout",
    "max_common_vector",
    "nullspace",
    "parse",
    "prepend",
    "raked_product",
    "rank",
    "recast",
    "right_inverse",
    "select",
    "size",
    "slice_and_offset",
    "tile_to_shape",
    "tiled_divide",
    "tiled_product",
    "to_dsl",
    "to_numpy",
    "upcast",
    "zipped_divide",
    "zipped_product",
]

# These would add half again to the time of the import, so they load when they are first used.
_LAZY = {
    **dict.fromkeys(("CopyAtom", "MmaAtom", "TiledCopy", "TiledMma"), "cutekit._algebra._atoms"),
    **dict.fromkeys(("Found", "find_layouts"), "cutekit._paste._scan"),
    "diagnose": "cutekit._paste._failures",
    "find_atoms": "cutekit._paste._printouts",
}

if not TYPE_CHECKING:  # A visible __getattr__ would make type checkers accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
