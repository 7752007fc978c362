"""Runs compiled Hopper and Blackwell kernels on the CPU, and reports their hangs, races and stray accesses."""

from cutekit.sim._arguments import tensor
from cutekit.sim._device import Device, device
from cutekit.sim._emulation import emulate, install, uninstall
from cutekit.sim._errors import (
    Deadlock,
    MissingFence,
    OutOfBounds,
    Race,
    SimulationError,
    SimulationWarning,
    Site,
    TmemLeak,
    Unsupported,
    Wait,
)
from cutekit.sim._findings import Finding, Report, read_suppressions
from cutekit.sim._launch import Launch
from cutekit.sim._profile import Profile
from cutekit.sim._timeline import Span, Timeline

__all__ = [
    "Deadlock",
    "Device",
    "Finding",
    "Launch",
    "MissingFence",
    "OutOfBounds",
    "Profile",
    "Race",
    "Report",
    "SimulationError",
    "SimulationWarning",
    "Site",
    "Span",
    "Timeline",
    "TmemLeak",
    "Unsupported",
    "Wait",
    "device",
    "emulate",
    "install",
    "read_suppressions",
    "tensor",
    "uninstall",
]
