"""From a GEMM's accumulators to global memory: scales, bias, activation, split-K reduction and the store."""

from cutekit.device.epilogue._activations import ACTIVATIONS, activate, activate_with_slope
from cutekit.device.epilogue._deferred import DeferredStore
from cutekit.device.epilogue._split_k import SplitKPartials
from cutekit.device.epilogue._terms import (
    FLOAT32_RANGE,
    Batch,
    Epilogue,
    EpilogueArguments,
    Matrix,
    Output,
    Store,
    Strides,
    Sums,
    Term,
    Terms,
)
from cutekit.device.epilogue._writer import Staging, Strips, TileWriter

__all__ = [
    "ACTIVATIONS",
    "Batch",
    "DeferredStore",
    "Epilogue",
    "EpilogueArguments",
    "Matrix",
    "Output",
    "SplitKPartials",
    "Staging",
    "Store",
    "Strides",
    "Strips",
    "Sums",
    "Term",
    "Terms",
    "FLOAT32_RANGE",
    "TileWriter",
    "activate",
    "activate_with_slope",
]
