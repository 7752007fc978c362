"""From the addresses in a warp's lanes to checked places in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cutekit.sim._cta import Cta
from cutekit.sim._decode import Instruction
from cutekit.sim._errors import OutOfBounds, SimulationError
from cutekit.sim._global_order import READ, WRITE
from cutekit.sim._memory import RANK_SHIFT, WINDOW_SHIFT, WINDOWS, Memory
from cutekit.sim._order import statement_of
from cutekit.sim._sync import MBarrier
from cutekit.sim._values import ALL, LANES, Array, Value, mask_of, members
from cutekit.sim._warp import Warp
from cutekit.tensormap._formats import SWIZZLES
from cutekit.tensormap._transfer import CHUNK

_SWIZZLE_CODES = {swizzle: code << 32 for code, swizzle in enumerate(SWIZZLES, 1)}


class Place(NamedTuple):
    """The part of an access that falls in one memory."""

    memory: Memory
    rows: Any  # offsets in units of the access size: an int for all lanes, or an array with one for each of `mask`
    mask: int


def shared_cta(w: Warp, space: str, address: int) -> tuple[Cta, int]:
    """The CTA that owns a shared address, and the offset there."""
    if space == "generic":
        if address >> WINDOW_SHIFT != WINDOWS.index("shared::cluster"):
            raise OutOfBounds(f"The generic address {address:#x} is not in shared memory.")
        address %= 2**WINDOW_SHIFT
    rank, offset = divmod(address, 2**RANK_SHIFT)
    if rank == w.cta.rank:
        return w.cta, offset
    if space == "shared":
        raise OutOfBounds(
            f"The address {address:#x} is not in this CTA's shared memory. A peer's needs .shared::cluster."
        )
    return w.cta.peer(rank), offset


def mbarrier(w: Warp, space: str, address: int) -> MBarrier:
    cta, offset = shared_cta(w, space, address)
    return cta.mbarrier(offset, w.clock)


def memory_at(w: Warp, space: str, address: int) -> tuple[Memory, int]:
    """The memory that an address points into, and the address of its offset 0."""
    base = 0
    if space == "generic":
        window = address >> WINDOW_SHIFT
        space, base = (WINDOWS[window], window << WINDOW_SHIFT) if window < len(WINDOWS) else ("global", 0)
    if space == "global":
        return w.grid.memory.find(address)
    if space in ("param", "local"):
        return w.grid.parameters if space == "param" else w.local, base
    cta, offset = shared_cta(w, space, address - base)
    return cta.shared, address - offset


def span(w: Warp, space: str, address: int, size: int, write: bool, alignment: int) -> tuple[Memory, int]:
    """The memory and offset of `size` bytes."""
    memory, base = memory_at(w, space, address)
    _check_alignment(address, alignment)
    memory.check(address - base, address - base + size, write)
    return memory, address - base


def locate(w: Warp, space: str, address: Value, size: int, write: bool, mask: int) -> list[Place]:
    """Where the lanes of `mask` access `size` bytes each."""
    if type(address) is int:
        memory, offset = span(w, space, address, size, write, size)
        return [Place(memory, _own(memory, offset // size, size, mask), mask)]
    addresses = address if mask == ALL else address.take(members(mask))
    listed = addresses.tolist()
    low, high = min(listed), max(listed)
    memory, base = memory_at(w, space, low)
    if high - base >= memory.end and memory_at(w, space, high)[0] is not memory:
        first = mask & mask_of(address <= max(a for a in listed if memory_at(w, space, a)[0] is memory))
        return locate(w, space, address, size, write, first) + locate(w, space, address, size, write, mask & ~first)
    memory.check(low - base, high - base + size, write)
    offsets = (addresses - base).astype(np.intp)
    if np.count_nonzero(offsets & size - 1):
        _check_alignment(next(a for a in listed if a % size), size)
    return [Place(memory, _own(memory, offsets // size, size, mask), mask)]


def _own(memory: Memory, rows: Any, size: int, mask: int) -> Any:
    """In local memory, each lane has its own part."""
    return rows + members(mask) * (memory.pitch // size) if memory.pitch else rows


def _check_alignment(address: int, alignment: int) -> None:
    if address % alignment:
        raise SimulationError(f"The address {address:#x} is misaligned: this access needs a multiple of {alignment}.")


def note_read(w: Warp, place: Place, size: int) -> None:
    memory, rows, mask = place
    if history := memory.history:
        history.read(rows, size // memory.granule, w.stamp(), w.clock)
        if memory is w.cta.shared and w.grid.options.check_races:
            w.lane_order.read(rows, size // memory.granule, mask)
    else:
        note_global_read(w, memory, rows, size)


def note_global_read(w: Warp, memory: Memory, rows: Any, size: int) -> None:
    if memory.is_global and (order := w.grid.global_order):
        order.access(READ, memory, rows, size, w.cta.actors, w.stamp(), w.clock)


def write(w: Warp, place: Place, items: Array, checked: bool = True, together: bool = False) -> None:
    """Stores one item for each of the place's rows. `together` says that the warp does so as a whole."""
    memory, rows, mask = place
    cells = memory.cells(items.itemsize)
    items = items.view(cells.dtype)
    checked = checked and w.grid.options.check_races
    last = items[-1] if type(rows) is int else items
    if not checked:
        if memory.history:
            memory.history.define(rows, cells.itemsize // memory.granule)
    elif memory.history:
        _note_shared_write(w, place, cells, last, together)
    elif memory.is_global and (order := w.grid.global_order):
        order.access(WRITE, memory, rows, cells.itemsize, w.cta.actors, w.stamp(), w.clock, lambda: cells[rows] != last)
    cells[rows] = last
    w.grid.progress += 1
    if checked and mask & mask - 1:
        stored = last.tobytes() * len(items) if type(rows) is int else cells.take(rows).tobytes()
        if stored != items.tobytes():
            _report_collision(w, place, cells, items)


def _note_shared_write(w: Warp, place: Place, cells: Array, items: Any, together: bool) -> None:
    memory, rows, mask = place
    history, width = memory.history, cells.itemsize // memory.granule
    assert history
    if memory is w.cta.shared and not together:
        w.lane_order.write(rows, width, mask, cells.take(rows), items)
    if history.is_free(rows, width, w.clock):
        history.mark(rows, width, w.stamp())
        return
    # Warps that store the same value do no harm, and whoever reads it may have either of them to thank.
    changed = np.atleast_1d(rows)[np.atleast_1d(cells[rows] != items)]
    history.mark(np.setdiff1d(rows, changed), width, 0)
    if len(changed):
        history.write(changed, width, w.stamp(), w.clock)


def _report_collision(w: Warp, place: Place, cells: Array, items: Array) -> None:
    memory, rows, mask = place
    rows, lanes = np.broadcast_to(rows, len(items)), members(mask)
    loser = int(np.argmax(cells.take(rows) != items))
    winner, offset = np.flatnonzero(rows == rows[loser])[-1], int(rows[loser]) * cells.itemsize
    where = f"Byte {offset - memory.start} of {memory.name}" if memory.is_global else w.cta.place(offset)
    message = f"{where} gets different values from lanes {lanes[loser]} and {lanes[winner]}; either may be kept."
    w.cta.actors.report("lane-race", message, "Store from one lane, or use an atomic.", ("written", w.stamp()))


def note_swizzle(w: Warp, cta: Cta, chunks: Array, swizzle: tuple[int, str]) -> None:
    """Notes that the running TMA instruction writes those chunks with that swizzle, a key of `SWIZZLES`."""
    cta.swizzles[chunks] = _SWIZZLE_CODES[swizzle] | w.at


def check_swizzle(w: Warp, cta: Cta, chunks: Array, swizzle: tuple[int, str]) -> None:
    """Reports an MMA operand that TMA wrote with another swizzle than its descriptor has."""
    first = chunks.item(0)
    code, statement = divmod(cta.swizzles.item(first), 2**32)
    if code and code << 32 != _SWIZZLE_CODES[swizzle]:
        write = cta.history.last_write(first * CHUNK // cta.shared.granule)
        if statement_of(write) == statement:
            message = (
                f"{cta.place(first * CHUNK)} was written by TMA with {_swizzle_name(list(SWIZZLES)[code - 1])}, "
                f"and an MMA reads it with {_swizzle_name(swizzle)}."
            )
            advice = "Build the TMA atom and the MMA's operand from the same shared-memory layout, swizzle included."
            cta.actors.report("swizzle-mismatch", message, advice, ("read", w.stamp()), ("written", write))


def _swizzle_name(swizzle: tuple[int, str]) -> str:
    span, atom = swizzle
    return f"a {span}-byte swizzle{f' of {atom} atoms' * (atom != '16B')}" if span else "no swizzle"


def accessor(i: Instruction, operand: int, space: str, size: int, writes: bool) -> Callable[..., list[Place]]:
    """A function of a warp, and of lanes if not all that run, that locates an address operand."""
    address = i.address(operand)
    if space in ("shared", "shared::cluster", "generic"):
        i.shared_bytes = min(size, i.shared_bytes)
    return lambda w, mask=ALL: locate(w, space, address(w), size, writes, w.mask & mask)


def gather(places: list[Place], size: int) -> Array:
    """What is at the places, as one item for each of the 32 lanes, or just one if all have the same address."""
    memory, rows, mask = places[0]
    if type(rows) is int:
        return memory.cells(size)[rows : rows + 1].copy()
    if mask == ALL:
        return memory.cells(size).take(rows)
    items = np.zeros(LANES, memory.cells(size).dtype)
    for memory, rows, mask in places:
        items[members(mask)] = memory.cells(size).take(rows)
    return items
