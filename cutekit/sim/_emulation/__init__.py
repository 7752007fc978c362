"""Runs programs that were written for a GPU, unedited.

Their tensors stay on the CPU, and those that they put on "cuda" only seem to be there (`tensors.py`). Their kernels go
to a simulated device (`kernels.py`). The rest of CUDA gets stand-ins (`torch_cuda.py`, `bindings.py`, `graphs.py`).
"""

import contextlib
from collections.abc import Iterator
from typing import Unpack

from cutekit.runtime import use_target
from cutekit.sim._device import Device, Settings
from cutekit.sim._emulation import bindings, kernels, tensors, torch_cuda
from cutekit.sim._emulation.patches import Patches

_active: list[Device] = []
_installed: dict[Device, contextlib.ExitStack] = {}  # at most one


@contextlib.contextmanager
def emulate(arch: str = "sm_90a", **settings: Unpack[Settings]) -> Iterator[Device]:
    """Inside this block, "cuda" is a simulated GPU: for torch, for the DSL, and for cutekit's own calls.

    It takes the arguments of `device`, and blocks may nest. Afterwards all is as before, and tensors that were on
    "cuda" are CPU tensors.
    """
    gpu = kernels.EmulatedDevice(arch, **settings)
    with Patches() as patches:
        torch_cuda.install(patches, gpu.card)
        bindings.install(patches, gpu.card)
        kernels.install(patches, gpu)
        if not _active:
            tensors.install(patches)
        patches.enter_context(use_target(gpu, all_threads=True))
        _active.append(gpu)
        patches.callback(_active.pop)
        try:
            yield gpu
        finally:
            if _active[-1] is not gpu:  # `install` was called in the block, and its patches lie on top.
                uninstall()


def install(arch: str = "sm_90a", **settings: Unpack[Settings]) -> Device:
    """As `emulate`, but until `uninstall` or the next `install`. This suits the first cell of a notebook."""
    uninstall()
    undo = contextlib.ExitStack()
    gpu = undo.enter_context(emulate(arch, **settings))
    _installed[gpu] = undo
    return gpu


def uninstall() -> None:
    """Undoes `install`."""
    if _installed and _active[-1] not in _installed:
        raise RuntimeError("A block of sim.emulate has begun since sim.install. Leave that block first.")
    if _installed:
        _installed.popitem()[1].close()
