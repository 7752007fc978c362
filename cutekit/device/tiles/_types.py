"""The DSL's name for each element type."""

from typing import Any

import cutlass

DSL_TYPES = {
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": cutlass.Float32,
    "float64": cutlass.Float64,
    "bool": cutlass.Boolean,
    "uint8": cutlass.Uint8,
    "int8": cutlass.Int8,
    "int16": cutlass.Int16,
    "int32": cutlass.Int32,
    "int64": cutlass.Int64,
}


def name_of(element_type: Any) -> str:
    """The name that tiles use for one of the DSL's types."""
    for name, kind in DSL_TYPES.items():
        if kind is element_type:
            return name
    raise TypeError(f"A tile cannot hold {element_type}. Recast the tensor to one of {', '.join(DSL_TYPES)}.")
