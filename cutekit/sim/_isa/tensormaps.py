"""Instructions that change a TMA descriptor on the device."""

import numpy as np

from cutekit.sim import _tensormap
from cutekit.sim._decode import Instruction, Step, instruction
from cutekit.sim._isa import places
from cutekit.sim._values import ALL
from cutekit.sim._warp import Warp
from cutekit.tensormap._transfer import CHUNK

_CHUNKS = _tensormap.SIZE // CHUNK


def _locate(w: Warp, space: str, address: int, write: bool) -> places.Place:
    """The descriptor's 16-byte chunks."""
    memory, offset = places.span(w, space, address, _tensormap.SIZE, write, 64)
    return places.Place(memory, np.arange(_CHUNKS) + offset // CHUNK, 2**_CHUNKS - 1)


@instruction("tensormap.replace.tile")
def _replace(i: Instruction) -> Step:
    i.need("b1024")
    field, space, kind, address = i.need(*_tensormap.FIELDS), i.space(), i.type(), i.address(0)
    mode, value = i.constant(1) if i.operands[2:] else 0, i.source(len(i.operands) - 1, kind)

    def step(w: Warp) -> None:
        for (at, new), _ in w.distinct(address(w), w.regs[value]):
            place = _locate(w, space, at, True)
            data = _tensormap.replace(place.memory.cells(CHUNK).take(place.rows).tobytes(), field, mode, new)
            places.write(w, place, np.frombuffer(data, "V16"), together=True)

    return step


@instruction("tensormap.cp_fenceproxy")
def _publish(i: Instruction) -> Step:
    i.together()
    i.ignore("global", "shared::cta", "tensormap::generic", "release", "cta", "cluster", "gpu", "sys")
    target, source = i.address(0), i.address(1)

    def step(w: Warp) -> None:
        memory, rows, _ = _locate(w, "shared", w.same(source(w)) & ALL, False)
        w.cta.history.read(rows, CHUNK // memory.granule, w.stamp(), w.clock)
        places.write(w, _locate(w, "global", w.same(target(w)), True), memory.cells(CHUNK).take(rows), together=True)

    return step
