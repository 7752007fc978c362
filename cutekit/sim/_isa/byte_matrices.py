"""Blackwell's ldmatrix and stmatrix of 8-bit elements, which may come from packed 4- and 6-bit ones."""

from collections.abc import Callable

import numpy as np

from cutekit.sim._decode import Instruction, Step, instruction
from cutekit.sim._isa import places
from cutekit.sim._isa.fragments import widen
from cutekit.sim._values import LANES, U32, stack
from cutekit.sim._warp import Warp


def _rows(i: Instruction, operand: int, per_matrix: int, writes: bool) -> Callable[[Warp], places.Place]:
    """A function that locates the 16-byte rows, one for each of the first lanes."""
    i.together()
    (count,) = i.numbers(r"x([124])") or [1]
    locate, rows = places.accessor(i, operand, i.space(), 16, writes), count * per_matrix
    if rows > LANES:
        raise i.unsupported(f"{i.name} of {count} matrices")

    def place_of(w: Warp) -> places.Place:
        w.require_all_lanes()
        place = locate(w, 2**rows - 1)[0]
        return place._replace(rows=np.full(rows, place.rows)) if type(place.rows) is int else place

    return place_of


@instruction("ldmatrix.sync.aligned.m16n16", "ldmatrix.sync.aligned.m8n16")
def _load(i: Instruction) -> Step:
    """Lane 4g + q gets bytes 4q to 4q + 3 of row g. Transposed, it gets those rows of column g, then of g + 8."""
    transposes = i.name.endswith("m16n16") and bool(i.need("trans"))
    bits = 8 if i.need("b8", "b8x16") == "b8" else int(i.need("b4x16_p64", "b6x16_p32")[1])
    locate, targets = _rows(i, 1, 16 if transposes else 8, False), i.targets()

    def step(w: Warp) -> None:
        memory, rows, _ = place = locate(w)
        if memory.history:
            memory.history.read(rows, 16 // memory.granule, w.stamp(), w.clock)
        if w.grid.counters:
            w.grid.counters.access(w, [place], 16, "ldmatrix")
        data = memory.cells(16).take(rows).view(np.uint8)
        data = widen(data, bits) if bits < 8 else data
        data = data.reshape(-1, 16, 16).transpose(0, 2, 1).ravel() if transposes else data
        for d, fragment in zip(targets, data.view(np.uint32).reshape(-1, LANES), strict=True):
            w.regs[d] = fragment

    return step


@instruction("stmatrix.sync.aligned.m16n8")
def _store(i: Instruction) -> Step:
    """The bytes of lane 4g + q go to rows 2q and 2q + 1 of column g, and then of column g + 8."""
    i.need("trans")
    i.need("b8")
    locate, sources = _rows(i, 0, 8, True), i.sources(1)

    def step(w: Warp) -> None:
        data = stack([w.regs[a] for a in sources], U32.dtype).view(np.uint8).reshape(-1, 8, 4, 2, 2)
        place = locate(w)
        places.write(w, place, data.transpose(0, 2, 4, 3, 1).ravel().view("V16"), together=True)
        if w.grid.counters:
            w.grid.counters.access(w, [place], 16, "stmatrix")

    return step
