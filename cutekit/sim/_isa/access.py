"""Loads, stores and atomics, and the arithmetic of addresses."""

from collections.abc import Callable

import numpy as np

from cutekit.sim import _floats
from cutekit.sim._decode import Instruction, Step, Waiting, instruction
from cutekit.sim._global_order import ATOMIC
from cutekit.sim._isa import places
from cutekit.sim._isa.elementwise import compute, test
from cutekit.sim._isa.lanes import REDUCTIONS
from cutekit.sim._memory import RANK_SHIFT, WINDOW_SHIFT, WINDOWS
from cutekit.sim._order import join
from cutekit.sim._ptx import BUFFER, Address
from cutekit.sim._values import ALL, U32, U64, UNSIGNED, Array, Type, Value, members, stack
from cutekit.sim._warp import Warp

SCOPES = ("cta", "cluster", "gpu", "sys")
ORDERS = ("relaxed", "acquire", "release", "acq_rel")
_HINTS = ("weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::", "L2::")
Update = Callable[..., Array]


def element(i: Instruction) -> tuple[Type, int]:
    """The type of a memory instruction, and its size in bytes."""
    (count,) = i.numbers(r"v(\d)") or [1]
    kind = i.type()
    return kind, count * kind.bits // 8


def packer(i: Instruction, operand: int, kind: Type) -> Callable[[Warp], Array]:
    """A function that gives the bytes of a vector operand, as one item for each lane."""
    sources = i.sources(operand, kind)
    register = UNSIGNED[max(kind.bits, *(i.slots.bits[slot] for slot in sources))]
    dtype, item = UNSIGNED[kind.bits], np.dtype(f"V{len(sources) * kind.bits // 8}")
    return lambda w: stack([w.regs[a] for a in sources], register).T.astype(dtype, order="C").view(item).ravel()


def _unpacker(i: Instruction, kind: Type) -> Callable[[Warp, Array], None]:
    """A function that puts items, one for each lane or one for all, in the registers of operand 0."""
    targets = i.targets()
    if kind.bits == 128:
        return lambda w, items: w.regs.__setitem__(targets[0], int.from_bytes(items[0].tobytes(), "little"))
    dtype, register = kind.dtype, UNSIGNED[max(kind.bits, *(i.slots.bits[slot] for slot in targets))]

    def unpack(w: Warp, items: Array) -> None:
        values = items.view(dtype).reshape(len(items), -1).T.astype(register, order="C")
        regs = w.regs
        for d, value in zip(targets, values if len(items) > 1 else values.ravel().tolist(), strict=True):
            regs[d] = value

    return unpack


def _call_parameter(i: Instruction, operand: int) -> str | None:
    """The name in an address operand, if it is a parameter of a call, which the parser declares as a register."""
    place = i.operands[operand]
    return place.base if isinstance(place, Address) and place.base in i.statement.scope.registers else None


@instruction("ld", "ldu")
def _load(i: Instruction) -> Step:
    i.ignore(*_HINTS, *SCOPES)
    strong, space, (kind, size) = i.take("volatile", *ORDERS), i.space(), element(i)
    if space == "param" and (name := _call_parameter(i, 1)):
        return _copy(i.target(), i.read(name))
    locate, unpack = places.accessor(i, 1, space, size, False), _unpacker(i, kind)

    def step(w: Warp) -> None:
        found = locate(w)
        for place in found:
            places.note_read(w, place, size)
        unpack(w, places.gather(found, size))
        if w.grid.counters:
            w.grid.counters.access(w, found, size, "load")

    def poll(w: Warp) -> Waiting:
        found = locate(w)
        items = places.gather(found, size)
        unpack(w, items)
        _acquire(w, found, size)
        if w.grid.counters:
            w.grid.counters.access(w, found, size, "load")
        if w.polls_again((np.asarray(found[0].rows).tobytes(), items.tobytes())):
            yield w.grid.flags

    return poll if strong else step


@instruction("st")
def _store(i: Instruction) -> Step:
    releases = releases_to_gpu(i)
    i.ignore(*_HINTS, *SCOPES)
    strong, space, (kind, size) = i.take("volatile", *ORDERS), i.space(), element(i)
    if space == "param" and (name := _call_parameter(i, 0)):
        return _copy(i.write(name), i.source(1, kind))
    locate, pack = places.accessor(i, 0, space, size, True), packer(i, 1, kind)

    def step(w: Warp) -> None:
        items, found = pack(w), locate(w)
        for place in found:
            places.write(w, place, items if place.mask == ALL else items.take(members(place.mask)), not strong)
        if strong:
            _publish(w, found, size, releases, True)
        if w.grid.counters:
            w.grid.counters.access(w, found, size, "store")

    return step


def _copy(d: int, a: int) -> Step:
    return lambda w: w.regs.__setitem__(d, w.regs[a])


def releases_to_gpu(i: Instruction) -> bool:
    """Whether an access makes all that came before it visible to other CTAs."""
    return not {"release", "acq_rel"}.isdisjoint(i.qualifiers) and {"cta", "cluster"}.isdisjoint(i.qualifiers)


def _offsets(rows: Value, size: int) -> list[int]:
    """The words of a flag. Accesses of different sizes meet at them."""
    firsts = {rows * size} if type(rows) is int else set((rows * size).tolist())
    return [offset & -4 for first in firsts for offset in range(first, first + size, 4)]


def _publish(w: Warp, found: list[places.Place], size: int, releases: bool, is_flag: bool) -> None:
    """For a strong write that has been made."""
    event, actors = w.stamp(), w.cta.actors
    clock = w.release()
    join(w.cta.cluster.flag_clock, clock)
    if order := w.grid.global_order:
        if releases:
            order.fence(actors, clock)
        for memory, rows, _ in found:
            if memory.is_global:
                order.access(ATOMIC, memory, rows, size, actors, event, w.clock)
                if is_flag:
                    order.release(memory, _offsets(rows, size), actors, clock)
    w.grid.flags.wake()


def _acquire(w: Warp, found: list[places.Place], size: int) -> None:
    w.acquire(w.cta.cluster.flag_clock, "a flag")
    for memory, rows, _ in found:
        if memory.is_global and (order := w.grid.global_order):
            order.acquire(memory, _offsets(rows, size), w.cta.actors, w.stamp())


def updater(name: str, kind: Type) -> Update:
    """What an atomic operation or a reduction makes of old bytes and its operands' bytes."""
    functions: dict[str, Update] = {
        **REDUCTIONS,
        "exch": lambda old, new: new,
        "cas": lambda old, expected, new: np.select([old == expected], [new], old),
        "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
        "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    }
    function = functions[name]

    def update(*items: Array) -> Array:
        if kind.is_float:
            result = _floats.encode(function(*(_floats.decode(item, kind.element) for item in items)), kind.element)
        else:
            result = function(*(item.view(kind.dtype) for item in items))
        return result.view(items[0].dtype)

    return update


OPERATIONS = (*REDUCTIONS, "exch", "cas", "inc", "dec")


@instruction("atom", "red")
def _atomic(i: Instruction) -> Step:
    releases = releases_to_gpu(i)
    i.ignore("noftz", "L2::", *SCOPES, *ORDERS)
    space, name, (kind, size) = i.space(), i.need(*OPERATIONS), element(i)
    first = int(i.name == "atom")
    locate, update = places.accessor(i, first, space, size, True), updater(name, kind)
    operands = [packer(i, first + 1 + k, kind) for k in range(1 + (name == "cas"))]
    unpack = _unpacker(i, kind) if first else None

    def step(w: Warp) -> Waiting:
        values = [pack(w) for pack in operands]
        old, changed, found = np.zeros_like(values[0]), False, locate(w)
        for memory, rows, mask in found:
            if memory.history:
                memory.history.check_update(rows, size // memory.granule, w.clock)
            cells, lanes = memory.cells(size), members(mask)
            rows = np.broadcast_to(rows, lanes.shape)
            # Lanes with the same address take turns.
            for turn in [slice(None)] if len(set(rows.tolist())) == len(rows) else np.arange(len(rows))[:, None]:
                old[lanes[turn]] = before = cells[rows[turn]]
                cells[rows[turn]] = after = update(before, *(value[lanes[turn]] for value in values))
                changed |= before.tobytes() != after.tobytes()
            if changed and memory.history:
                memory.history.mark_update(rows, size // memory.granule, w.stamp())
        if w.grid.counters:
            w.grid.counters.access(w, found, size, "atomic")
        if unpack:
            unpack(w, old)
            _acquire(w, found, size)
        if changed:
            _publish(w, found, size, releases, not kind.is_float)
        elif unpack and w.polls_again((rows.tobytes(), old.tobytes())):
            yield w.grid.flags

    return step


@instruction(BUFFER)
def _name_buffer(i: Instruction) -> Step:
    base, offset, size, (name,) = i.source(0), i.constant(1), i.constant(2), i.names(3)
    return lambda w: w.grid.names.add(w.one(w.regs[base]) % 2**RANK_SHIFT + offset, size, name, i.statement.source)


def _window(space: str) -> int:
    return WINDOWS.index("shared::cluster" if space == "shared" else space) << WINDOW_SHIFT


@instruction("cvta")
def _convert_address(i: Instruction) -> Step:
    to_space, window, kind = i.take("to"), _window(i.space()), i.type()
    if to_space and window:
        return compute(i, kind, [kind], lambda a: a & ALL, lambda a: a & ALL)
    return compute(i, kind, [kind], lambda a: a + window, lambda a: a + window)


@instruction("isspacep")
def _is_in_space(i: Instruction) -> Step:
    window = _window(i.space()) >> WINDOW_SHIFT
    return test(i, [U64], lambda a: a >> WINDOW_SHIFT == window, on_ints=True)


@instruction("mapa")
def _map_to_peer(i: Instruction) -> Step:
    i.space()
    kind = i.type()
    d, a, rank, keep = i.target(), i.source(1, kind), i.source(2), 2**kind.bits - 1 - (255 << RANK_SHIFT)

    def step(w: Warp) -> None:
        ranks = w.regs[rank] & 255
        w.regs[d] = w.regs[a] & keep | (ranks if type(ranks) is int else ranks.astype(kind.dtype)) << RANK_SHIFT

    return step


@instruction("getctarank")
def _rank_of(i: Instruction) -> Step:
    i.space()
    return compute(i, U32, [i.type()], lambda a: a >> RANK_SHIFT & 255)
