"""Pictures of layouts, bank conflicts, and the catalogue of hardware atoms. See docs/views.md."""

from . import atoms
from ._banks import BankConflicts, bank_conflicts, suggest_swizzle
from ._draw import draw, draw_banks, draw_tiling, draw_tv
from ._picture import Picture
from ._wavefronts import wavefronts

__all__ = [
    "BankConflicts",
    "Picture",
    "atoms",
    "bank_conflicts",
    "draw",
    "draw_banks",
    "draw_tiling",
    "draw_tv",
    "suggest_swizzle",
    "wavefronts",
]
