"""The TMA descriptor: its fields, the driver's rules for them, and what one transfer does.

Users reach all of this through `cutekit.tma`.
"""

from cutekit.tensormap._descriptor import Im2colMap, TensorMap
from cutekit.tensormap._dump import Diagnosis, diagnose
from cutekit.tensormap._error import TmaError, Violation
from cutekit.tensormap._simulate import simulate_load, simulate_store

__all__ = [
    "Diagnosis",
    "Im2colMap",
    "TensorMap",
    "TmaError",
    "Violation",
    "diagnose",
    "simulate_load",
    "simulate_store",
]
