"""Blackwell's tensor memory: allocating it, and moving it to and from registers."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cutekit.sim._decode import Instruction, Step, Waiting, bit_set, instruction
from cutekit.sim._errors import OutOfBounds
from cutekit.sim._isa import places
from cutekit.sim._isa.barriers import await_round
from cutekit.sim._sync import Barrier
from cutekit.sim._tmem import BAND, COLUMNS
from cutekit.sim._values import LANES, U32, Array, stack
from cutekit.sim._warp import Warp

_STORE = "tcgen05.st"


def group_size(i: Instruction) -> int:
    return int(i.need("cta_group::1", "cta_group::2")[-1])


def _meet_peer(w: Warp) -> Waiting:
    """With cta_group::2, a warp of each CTA of the pair takes part."""
    peer = w.cta.peer(w.cta.rank ^ 1)
    pairs, pair = w.cta.cluster.pairs, peer.rank // 2
    w.cta.tmem.peer = peer.tmem
    if pair not in pairs:
        pairs[pair] = Barrier(w.cta, "the same tcgen05 instruction in both CTAs of the pair", lambda: 2)
    yield from await_round(w, pairs[pair], pairs[pair].arrive(w.release()))


@instruction("tcgen05.alloc")
def _allocate(i: Instruction) -> Step:
    i.together()
    size, _, locate, count = group_size(i), i.type(), places.accessor(i, 0, i.space(), 4, True), i.source(1)

    def step(w: Warp) -> Waiting:
        w.require_all_lanes()
        tmem, columns = w.cta.tmem, w.same(w.regs[count])
        tmem.check_request(w, columns)
        if size == 2:
            yield from _meet_peer(w)
        while (first := tmem.allocate(columns, w.stamp())) is None:
            yield tmem.freed
        places.write(w, locate(w, 1)[0], np.array([first], np.uint32), together=True)

    return step


@instruction("tcgen05.dealloc")
def _free(i: Instruction) -> Step:
    i.together()
    group_size(i)
    i.type()
    address, count = i.source(0), i.source(1)

    def step(w: Warp) -> None:
        w.require_all_lanes()
        w.cta.tmem.free(w, w.same(w.regs[address]), w.same(w.regs[count]))

    return step


@instruction("tcgen05.relinquish_alloc_permit")
def _relinquish(i: Instruction) -> Step:
    i.together()
    group_size(i)
    return lambda w: setattr(w.cta.tmem, "may_allocate", False)


@instruction("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def _fence(i: Instruction) -> Step:
    return lambda w: None


@functools.cache
def _cells(shape: str, count: int, split: int, packed: bool) -> tuple[Array, int, Array]:
    """For tcgen05.ld and st: each register's cell in each lane, the lanes that it spans, and the columns it uses."""
    r, t = np.ogrid[:count, :LANES]
    lane, column = {
        "32x32b": (t, r),
        "16x32bx2": (t % 16, r),
        "16x64b": (t % 2 * 8 + t // 4, 2 * r + t // 2 % 2),
        "16x128b": (r % 2 * 8 + t // 4, r // 2 * 4 + t % 4),
        "16x256b": (r // 2 % 2 * 8 + t // 4, r // 4 * 8 + t % 4 * 2 + r % 2),
    }[shape]
    column = column * (1 + packed) + t // 16 * split
    cells = lane * COLUMNS + column
    if packed:  # A register then holds the low halves of two neighbouring columns.
        cells = cells[..., None] + np.arange(2)
    return cells, int(shape[:2]), np.unique(cells % COLUMNS)


def _transfer(i: Instruction, operand: int, count: int) -> Callable[[Warp], tuple[Array, Any]]:
    """A function that gives the cells of a tcgen05.ld or st, and their rows in the history."""
    i.together()
    i.numbers(r"x(\d+)")
    i.need("b32")
    shape = i.need("32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b")
    split = i.constant(operand + 1) if shape == "16x32bx2" else 0
    cells, lanes, columns = _cells(shape, count, split, bool(i.take("pack::16b", "unpack::16b")))
    address = i.address(operand)

    def locate(w: Warp) -> tuple[Array, Any]:
        w.require_all_lanes()
        lane, column = divmod(w.same(address(w)), 2**16)
        own = w.index % 4 * LANES
        if own and lane + lanes <= LANES:
            _report_first_quarter(w, lane, own)
            lane += own
        if lane % BAND or not own <= lane <= own + LANES - lanes:
            raise OutOfBounds(
                f"Lanes {lane} to {lane + lanes - 1} of tensor memory are used by a warp that can reach only "
                f"{own} to {own + LANES - 1}, as its number is {w.index % 4} modulo 4."
            )
        w.cta.tmem.check(column, int(columns[-1]) + 1)
        return cells + (lane * COLUMNS + column), (slice(lane // BAND, (lane + lanes) // BAND), columns + column)

    return locate


def _report_first_quarter(w: Warp, lane: int, own: int) -> None:
    """Kernels that are known to work leave the warp's offset out of the address, and get the warp's own lanes."""
    message = (
        f"The address names lane {lane} of tensor memory, and this warp can reach only {own} to {own + LANES - 1}. "
        f"It gets lane {own + lane}, as on a B200, though the PTX manual does not promise that."
    )
    w.report("tmem-lanes", message, "Add (32 * (warp % 4)) << 16 to the address.")


@instruction("tcgen05.ld")
def _load(i: Instruction) -> Step:
    """Its registers may be used at once, as the manual says. Only a wait keeps later writes off its columns."""
    targets = i.targets()
    locate, registers = _transfer(i, 1, len(targets)), bit_set(targets)
    i.fills_later = True

    def step(w: Warp) -> None:
        (cells, rows), tmem = locate(w), w.cta.tmem
        load = tmem.load(w, *rows)
        w.unfilled.watch(load, registers, load.note_use)
        values = tmem.data.take(cells)
        if values.ndim == 3:
            values = values.astype(np.uint16).view(np.uint32)[..., 0]
        for d, value in zip(targets, values, strict=True):
            w.regs[d] = value

    return step


@instruction("tcgen05.wait::ld")
def _await_loads(i: Instruction) -> Step:
    i.together()
    return lambda w: w.unfilled.drop(*w.cta.tmem.await_loads(w))


@instruction("tcgen05.st")
def _store(i: Instruction) -> Step:
    sources = i.sources(len(i.operands) - 1)
    locate = _transfer(i, 0, len(sources))

    def step(w: Warp) -> None:
        (cells, rows), tmem, queue = locate(w), w.cta.tmem, w.queue(_STORE)
        tmem.write(w, rows, queue.next_stamp(w.at), w.clock)
        values = stack([w.regs[a] for a in sources], U32.dtype)
        values = values.view(np.uint16).reshape(cells.shape) if cells.ndim == 3 else values
        queue.push(lambda: tmem.data.put(cells, values), w.time)

    return step


@instruction("tcgen05.wait::st")
def _await_stores(i: Instruction) -> Step:
    i.together()

    def step(w: Warp) -> None:
        queue = w.queue(_STORE)
        queue.land(queue.issued)
        queue.publish(queue.issued, w.clock)

    return step
