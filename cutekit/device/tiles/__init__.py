"""Matrix tiles in global memory, shared memory and registers, and the copies between them."""

from cutekit.device.tiles._arithmetic import maximum, minimum, where
from cutekit.device.tiles._copy import check_operand, copy, wait_for_copies
from cutekit.device.tiles._fragment import Fragment, LayoutFragment, MmaFragment, RowFragment, VectorFragment
from cutekit.device.tiles._fragment_io import load_blocks, load_element, store_element
from cutekit.device.tiles._global import GlobalTensor, TensorType
from cutekit.device.tiles._layout import Step
from cutekit.device.tiles._registers import STRIP, RegisterTile
from cutekit.device.tiles._shared import SharedTile
from cutekit.device.tiles._transpose import transpose_fp8

__all__ = [
    "Fragment",
    "GlobalTensor",
    "LayoutFragment",
    "MmaFragment",
    "RegisterTile",
    "RowFragment",
    "STRIP",
    "SharedTile",
    "Step",
    "TensorType",
    "VectorFragment",
    "check_operand",
    "copy",
    "load_blocks",
    "load_element",
    "maximum",
    "minimum",
    "store_element",
    "transpose_fp8",
    "wait_for_copies",
    "where",
]
