"""ldmatrix and stmatrix. Lane 4g + q holds bytes 4q to 4q + 3 of row g of each matrix, unless that is transposed."""

from collections.abc import Callable

import numpy as np

from cutekit.sim._decode import Instruction, Step, instruction
from cutekit.sim._isa import places
from cutekit.sim._isa.fragments import widen
from cutekit.sim._values import LANES, U32, Array, stack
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


def _transposed(data: Array, dtype: type, side: int) -> Array:
    return data.view(dtype).reshape(-1, side, side).transpose(0, 2, 1).ravel()


@instruction("ldmatrix")
def _load(i: Instruction) -> Step:
    """Blackwell also loads bytes, which may come from packed 4- and 6-bit elements."""
    shape = i.need("m8n8", "m8n16", "m16n16")
    kind = i.need("b16") if shape == "m8n8" else i.need("b8", "b8x16")
    packed_bits = int(i.need("b4x16_p64", "b6x16_p32")[1]) if kind == "b8x16" else 0
    transposes = i.need("trans") if shape == "m16n16" else shape == "m8n8" and i.take("trans")
    dtype, side = (np.uint8, 16) if shape == "m16n16" else (np.uint16, 8)
    locate, targets = _rows(i, 1, side, False), i.targets()

    def step(w: Warp) -> None:
        memory, rows, _ = place = locate(w)
        if memory.history:
            memory.history.read(rows, 16 // memory.granule, w.stamp(), w.clock)
        if w.grid.counters:
            w.grid.counters.access(w, [place], 16, "ldmatrix")
        data = memory.cells(16).take(rows)
        data = widen(data.view(np.uint8), packed_bits) if packed_bits else data
        data = _transposed(data, dtype, side) if transposes else data
        for d, fragment in zip(targets, data.view(np.uint32).reshape(-1, LANES), strict=True):
            w.regs[d] = fragment

    return step


@instruction("stmatrix")
def _store(i: Instruction) -> Step:
    """Blackwell also stores bytes: those of lane 4g + q go to rows 2q and 2q + 1 of column g, then of column g + 8."""
    of_bytes = i.need("m8n8", "m16n8") == "m16n8"
    i.need("b8" if of_bytes else "b16")
    transposes = i.need("trans") if of_bytes else i.take("trans")
    locate, sources = _rows(i, 0, 8, True), i.sources(1)

    def step(w: Warp) -> None:
        data = stack([w.regs[a] for a in sources], U32.dtype).ravel()
        if of_bytes:
            data = data.view(np.uint8).reshape(-1, 8, 4, 2, 2).transpose(0, 2, 4, 3, 1).ravel()
        elif transposes:
            data = _transposed(data, np.uint16, 8)
        places.write(w, place := locate(w), data.view("V16"), together=True)
        if w.grid.counters:
            w.grid.counters.access(w, [place], 16, "stmatrix")

    return step
