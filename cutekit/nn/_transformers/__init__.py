"""The bridge to `transformers`, through its interfaces for attention, masks and experts."""

from cutekit.nn._transformers._models import (
    Conv1D,
    StockConv1D,
    attention_kernels,
    convert,
    describe,
    output_layers,
    register,
    uses_cutekit_experts,
)

__all__ = [
    "Conv1D",
    "StockConv1D",
    "attention_kernels",
    "convert",
    "describe",
    "output_layers",
    "register",
    "uses_cutekit_experts",
]
