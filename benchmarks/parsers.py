"""Shows that reading pasted text takes time linear in its length: `python -m benchmarks.parsers`.

Each kind of text, ordinary or made to be slow, is repeated up to a reader's limit and up to an eighth of that. Linear
time gives a growth of about 1: the cost of a character at the limit, over its cost in the shorter text.
"""

import contextlib
import sys
import time
from collections.abc import Callable
from pathlib import Path

from cutekit import layouts as L
from cutekit import tma
from cutekit._paste._scan import MAX_TEXT
from cutekit.core._notation import MAX_LENGTH
from cutekit.tensormap._dump import MAX_CHARACTERS

DATA = Path(__file__).parent.parent / "tests" / "data"
LOG = "2025-04-10 12:49:51 INFO [core.py:71] step 12: loss=0.5, shape=(4, 8)\n"
# A text is its first part, and then its second over and over.
LAYOUT_TEXTS = {
    "an ordinary log": ("", LOG),
    "printouts": ("", (DATA / "cpp_printouts.txt").read_text(encoding="utf-8")),
    "compiler errors": ("", (DATA / "cpp_errors.txt").read_text(encoding="utf-8")),
    "nothing but layouts": ("", "(4,8):(8,1) "),
    "open parentheses": ("", "("),
    "colons": ("", "1:"),
    "damaged layouts": ("", "(4):(4,"),
    "swizzles and pointers": ("", "Sw<3,4,3> o ptr[1b](1) o 4:_"),
    "open templates": ("", "Layout<Shape<_1,"),
    "one endless tuple": ("Layout<Shape<", "_1,"),
    "definitions": ("", ";a=b="),
    "definitions before comments": ("", ";a= //"),
    "open comments": ("", ";a=/*"),
    "spaces": ("4:1", " "),
    "one endless word": ("", "a"),
    "quotation marks": ("", "> "),
    "fields of atoms": ("", "Tiler_MN: ((((("),
    "failed compositions": ("", "unable to compute the following composition: '!cute.layout<\"4:1\">' o "),
}
DUMP_TEXTS = {
    "an ordinary log": ("", LOG),
    "dumps": ("", (DATA / "tma_dump.txt").read_text(encoding="utf-8")),
    "one line of fields": ("", "globalDim (1,2) "),
    "one endless list": ("globalDim (", "1,"),
    "messages": ("", "Failed to initialize the TMA descriptor 1 "),
    "open colours": ("", "\x1b[1;"),
    "spaces": ("dim", " "),
}


def everything(text: str) -> object:
    return L.find_layouts(text), L.find_atoms(text)


READERS: list[tuple[str, Callable[[str], object], int, dict[str, tuple[str, str]]]] = [
    ("parse", L.parse, MAX_LENGTH, LAYOUT_TEXTS),
    ("find_layouts and find_atoms", everything, MAX_TEXT, LAYOUT_TEXTS),
    ("tma.diagnose", tma.diagnose, MAX_CHARACTERS, DUMP_TEXTS),
]


def seconds(read: Callable[[str], object], parts: tuple[str, str], length: int) -> float:
    """CPU time, as the best of as many rounds as fit in a tenth of a second."""
    text, times = (parts[0] + parts[1] * (length // len(parts[1]) + 1))[:length], [0.0]
    while sum(times) < 0.1:
        start = time.process_time()
        with contextlib.suppress(L.LayoutError, tma.TmaError):
            read(text)
        times.append(time.process_time() - start)
    return min(times[1:])


def main(shrink: int = 1) -> None:
    """`shrink` divides each limit, for a quick look."""
    for name, read, limit, texts in READERS:
        length = max(limit // shrink, MAX_LENGTH)
        print(f"{name}, {length:,} characters\n  {'text':<30}{'seconds':>9}{'growth':>8}")
        for kind, parts in texts.items():
            short, long = (seconds(read, parts, n) for n in (length // 8, length))
            print(f"  {kind:<30}{long:>9.3f}{long / short / 8:>8.2f}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
