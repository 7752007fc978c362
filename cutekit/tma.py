"""From layouts to a checked TMA descriptor, and the instructions that move a tile with it. See docs/tma.md."""

from typing import Any

from cutekit._planner._convolution import Convolution
from cutekit._planner._gather import GatherPlan
from cutekit._planner._im2col import Im2colInstruction, Im2colPlan
from cutekit._planner._inputs import DynamicLayout, read_layouts, read_request
from cutekit._planner._plan import Plan
from cutekit._planner._scheme import Instruction
from cutekit.core._tuples import leaves
from cutekit.tensormap import (
    Diagnosis,
    Im2colMap,
    TensorMap,
    TmaError,
    Violation,
    diagnose,
    simulate_load,
    simulate_store,
)

__all__ = [
    "Convolution",
    "Diagnosis",
    "DynamicLayout",
    "GatherPlan",
    "Im2colInstruction",
    "Im2colMap",
    "Im2colPlan",
    "Instruction",
    "Plan",
    "TensorMap",
    "TmaError",
    "Violation",
    "diagnose",
    "plan",
    "plan_gather",
    "plan_im2col",
    "simulate_load",
    "simulate_store",
]


def plan(
    gmem: Any, smem: Any, tile: Any = None, dtype: object = None, multicast: int = 1, internal_dtype: object = None
) -> Plan:
    """Plan the TMA transfers between tiles of `gmem` and a buffer laid out as `smem`.

    `gmem` is a `Layout`, a `DynamicLayout`, the text of either, or a torch or NumPy array. `smem` is a layout in
    elements or its text; its swizzle acts on byte addresses, as in hardware. `tile` defaults to the sizes of `smem`'s
    modes, less a last one of pipeline stages, and the modes of `gmem` that it leaves out are batch modes. `dtype`
    defaults to that of the array or of a pasted tensor, or else to float16. `multicast` CTAs share the loading of each
    tile, and `internal_dtype` is the type that the descriptor names.

    The plan is that of C++ CuTe's `make_tma_copy` wherever that one is right. Where it is not, the plan is another
    that is right, or `TmaError` says why there is none.
    """
    return Plan(*read_request(read_layouts(gmem, smem, dtype, internal_dtype), tile, multicast))


def plan_im2col(
    gmem: Any,
    smem: Any,
    filter: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    dtype: object = None,
    multicast: int = 1,
) -> Im2colPlan:
    """Plan the loads that gather a convolution's input, one filter tap at a time, into tiles laid out as `smem`.

    `gmem` has torch's modes, (N, C, W), (N, C, H, W) or (N, C, D, H, W), with the channels contiguous. `smem` is a
    tile of (output pixels, channels). `filter`, `stride`, `padding` and `dilation` are those of `Convolution`, or
    `filter` is one; a single extent stands for each dimension. Without a filter, the convolution is known only at run
    time, and `check` takes it. The other arguments are those of `plan`.
    """
    layouts = read_layouts(gmem, smem, dtype, None)
    if filter is not None and not isinstance(filter, Convolution):
        rank = max(len(leaves(layouts.gmem.shape)) - 2, 1)
        filter = Convolution((filter,) * rank if hasattr(filter, "__index__") else filter, stride, padding, dilation)
    elif (stride, padding, dilation) != (1, 0, 1):
        problem = "stride, padding and dilation go with a filter's extents, which were not given."
        raise TmaError("argument", filter, problem, "Give the extents as `filter`, or put all four in a Convolution.")
    return Im2colPlan(layouts, filter, multicast)


def plan_gather(gmem: Any, smem: Any, dtype: object = None, multicast: int = 1) -> GatherPlan:
    """Plan Blackwell's transfers between any rows of a matrix and a tile laid out as `smem`, four rows at a time.

    Loads gather and stores scatter. The arguments are those of `plan`; the matrix's rows must be contiguous.
    """
    return GatherPlan(read_layouts(gmem, smem, dtype, None), multicast)
