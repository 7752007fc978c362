"""The architectures that kernels are compiled for. Those of one family run the same kernels."""

from typing import NamedTuple


class Architecture(NamedTuple):
    """`sm_count` is that of the first of its `cards`."""

    family: str
    cards: str
    sm_count: int


ARCHITECTURES = {
    "sm_90a": Architecture("sm90", "H100, H200", 132),
    "sm_100a": Architecture("sm100", "B200", 148),
    "sm_103a": Architecture("sm100", "B300", 148),
}
NAMES = ", ".join(ARCHITECTURES)


def family_of(arch: str) -> str:
    """Which kernels it runs: "sm90" for Hopper's, or "sm100" for Blackwell's."""
    if arch not in ARCHITECTURES:
        raise ValueError(f"arch is {arch!r}. Use one of {NAMES}.")
    return ARCHITECTURES[arch].family
