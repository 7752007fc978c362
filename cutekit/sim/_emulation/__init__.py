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
_installed = contextlib.ExitStack()


@contextlib.contextmanager
def emulate(arch: str = "sm_90a", **settings: Unpack[Settings]) -> Iterator[Device]:
    """Inside this block, "cuda" is a simulated GPU: for torch, for the DSL, and for cutekit's own calls.

    It takes the arguments of `device`. Afterwards all is as before, and tensors that were on "cuda" are CPU tensors.
    """
    if _active:
        raise RuntimeError(
            f"A {_active[0].name} already stands in for the GPU. Leave that block, or call sim.uninstall(), first."
        )
    gpu = kernels.EmulatedDevice(arch, **settings)
    with Patches() as patches:
        _active.append(gpu)
        patches.callback(_active.clear)
        torch_cuda.install(patches, gpu.card)
        bindings.install(patches, gpu.card)
        kernels.install(patches, gpu)
        tensors.install(patches)
        patches.enter_context(use_target(gpu, all_threads=True))
        yield gpu


def install(arch: str = "sm_90a", **settings: Unpack[Settings]) -> Device:
    """As `emulate`, but until `uninstall` or the next `install`. This suits the first cell of a notebook."""
    uninstall()
    return _installed.enter_context(emulate(arch, **settings))


def uninstall() -> None:
    """Undoes `install`."""
    _installed.close()
