"""Matrix tiles in global memory, shared memory and registers, and the copies between them."""

from cutekit.device.tiles._copy import check_operand, copy, wait_for_copies
from cutekit.device.tiles._fragment import Fragment, MmaFragment, RowFragment
from cutekit.device.tiles._fragment_io import load_blocks, load_element, store_element
from cutekit.device.tiles._global import GlobalTensor, TensorType
from cutekit.device.tiles._registers import STRIP, RegisterTile, Step
from cutekit.device.tiles._shared import SharedTile
from cutekit.device.tiles._transpose import transpose_fp8

__all__ = [
    "Fragment",
    "GlobalTensor",
    "MmaFragment",
    "RegisterTile",
    "RowFragment",
    "STRIP",
    "SharedTile",
    "Step",
    "TensorType",
    "check_operand",
    "copy",
    "load_blocks",
    "load_element",
    "store_element",
    "transpose_fp8",
    "wait_for_copies",
]
