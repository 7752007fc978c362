"""A thread's loads and stores of a register tile of any layout, in runs as long as that and the memory allow."""

import math
from collections.abc import Iterator, Sequence

from cutekit.device.ptx import Value, load_words, pairs, reduce_words, store_words
from cutekit.device.ptx.pairs import Pair
from cutekit.device.tiles._fragment_io import Memory, locate, space_of
from cutekit.device.tiles._layout import Distribution

_WIDEST_ACCESS = 16


def load_runs(source: Memory, origin: Sequence[Value], spread: Distribution) -> list[Pair]:
    """This thread's values, in pairs. `origin` is where its warp's begin. Zeros lie outside a global matrix."""
    run, size, kind = _run(source, spread, _WIDEST_ACCESS), source.element_bytes, pairs.register_kind(source.dtype)
    count, bits = _words(run, size)
    places = _places(source, origin, spread, run)
    words = [x for address, inside in places for x in load_words(space_of(source), address, count, kind, inside, bits)]
    if size >= 4 or run == 1:
        return [pairs.join([*words[i : i + 2], words[i]][:2], source.dtype) for i in range(0, len(words), 2)]
    if size == 1 and run > 2:
        words = [pairs.permute(word, 0, selector) for word in words for selector in (0x4410, 0x4432)]
    return [[word] for word in words]


def store_runs(
    target: Memory, origin: Sequence[Value], spread: Distribution, held: Sequence[Pair], reduce: str | None = None
) -> None:
    """The reverse of `load_runs`, or an atomic update. Of the threads that hold an element, one stores it."""
    size, space = target.element_bytes, space_of(target)
    widest = _WIDEST_ACCESS if reduce in (None, "add") else size
    if reduce and (target.dtype, space) != ("float32", "global"):
        widest = max(4, size)
    run = _run(target, spread, widest)
    count, bits = _words(run, size)
    words = [word for pair in held for word in (pairs.split(pair, target.dtype) if run == 1 else pair)]
    if size == 1 and run > 2:
        words = [pairs.permute(words[i], words[i + 1], 0x5410) for i in range(0, len(words), 2)]
    is_first = spread.is_first_copy()
    for i, (address, inside) in enumerate(_places(target, origin, spread, run)):
        part, wanted = words[i * count : (i + 1) * count], inside if is_first is True else is_first & inside
        if reduce:
            reduce_words(space, address, part, reduce, target.dtype, wanted, run)
        else:
            store_words(space, address, part, wanted, bits)


def _run(memory: Memory, spread: Distribution, widest: int) -> int:
    if memory.major is None:
        return 1
    return math.gcd(spread.run_length(memory.major), min(widest, memory.alignment) // memory.element_bytes)


def _words(run: int, size: int) -> tuple[int, int]:
    """The registers in one access, and the bits of each."""
    bits = 64 if size == 8 else min(32, 8 * size * run)
    return 8 * size * run // bits, bits


def _places(memory: Memory, origin: Sequence[Value], spread: Distribution, run: int) -> Iterator[tuple[Value, Value]]:
    first = [start + offset for start, offset in zip(origin, spread.lane_origin(), strict=True)]
    return (locate(memory, first, step) for step in spread.offsets[::run])
