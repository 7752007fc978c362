"""The tensor cores: `mma` on tiles, and beneath it Hopper's wgmma and Blackwell's tcgen05 with its tensor memory."""

from cutekit.device.mma._accumulators import Accumulators
from cutekit.device.mma._block_scaled import SCALE_ATOM_COLUMNS, copy_scale_atom, tcgen05_scaled_mma
from cutekit.device.mma._tcgen05 import (
    Accumulator,
    check_mma_shape,
    commit,
    fence_after_sync,
    fence_before_sync,
    instruction_descriptor,
    tcgen05_mma,
    wait_for_tmem_writes,
)
from cutekit.device.mma._tiles import mma, torch_allows_tf32, wait_for_mma
from cutekit.device.mma._tmem import TMEM_COLUMNS, TensorMemory
from cutekit.device.mma._wgmma import WGMMA_ROWS, hold_schedule, wait_for_wgmma, wgmma

__all__ = [
    "Accumulator",
    "Accumulators",
    "SCALE_ATOM_COLUMNS",
    "TMEM_COLUMNS",
    "TensorMemory",
    "WGMMA_ROWS",
    "check_mma_shape",
    "commit",
    "copy_scale_atom",
    "fence_after_sync",
    "fence_before_sync",
    "hold_schedule",
    "instruction_descriptor",
    "mma",
    "tcgen05_mma",
    "tcgen05_scaled_mma",
    "torch_allows_tf32",
    "wait_for_mma",
    "wait_for_tmem_writes",
    "wait_for_wgmma",
    "wgmma",
]
