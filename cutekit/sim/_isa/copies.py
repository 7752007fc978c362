"""Asynchronous copies: bulk copies, cp.async and st.async. They are checked when issued, and land later."""

import functools
from collections.abc import Callable

import numpy as np

from cutekit.sim import _bulk
from cutekit.sim._advice import PER_THREAD
from cutekit.sim._cta import Cta
from cutekit.sim._decode import Instruction, Step, instruction
from cutekit.sim._errors import SimulationError
from cutekit.sim._global_order import ATOMIC, WRITE
from cutekit.sim._isa import places
from cutekit.sim._isa.access import OPERATIONS, ORDERS, SCOPES, Update, element, packer, updater
from cutekit.sim._memory import Memory
from cutekit.sim._order import ASYNC, GENERIC, NEVER, stamp
from cutekit.sim._sync import MBarrier
from cutekit.sim._values import LANES, U32, U64, Array, flags, lanes_with, mask_of, members, spread
from cutekit.sim._warp import Warp
from cutekit.tensormap._transfer import CHUNK

COMPLETE_TX = "mbarrier::complete_tx::bytes"
SHARED = ("shared::cta", "shared::cluster")
_LATENCY, _BYTES_PER_TICK = 300, 256  # nominal, for timelines


def deliver(
    w: Warp,
    cta: Cta,
    rows: Array,
    data: Callable[[], Array],
    barrier: MBarrier,
    size: int = CHUNK,
    update: Update | None = None,
    proxy: int = ASYNC,
    counted: int = 0,
) -> None:
    """Starts a write of `data()` to `rows` of `size` bytes in a CTA's shared memory, which completes on `barrier`.

    If each row has padding, `counted` says how many of its bytes the barrier counts.
    """
    cta.require_running()
    cta.shared.check(size * int(rows.min()), size * int(rows.max()) + size, True)
    width, statement, total = size // cta.shared.granule, w.at, (counted or size) * len(rows)
    if not update:  # Reductions may overlap each other.
        cta.history.write(rows, width, stamp(barrier.actor, NEVER, statement), w.clock, proxy)
    clock = w.release()
    clock[0, 0] = cta.occupy("TMA loads", barrier.name, w.time, total // _BYTES_PER_TICK) + _LATENCY

    def land() -> None:
        cta.require_running()
        cells = cta.shared.cells(size)
        cells[rows] = update(cells[rows], data()) if update else data()
        cta.history.mark(rows, width, stamp(barrier.actor, barrier.ticks + 1, statement))
        barrier.land(total, clock)

    w.grid.later(w.located(land))


def destinations(w: Warp, cta: Cta, mask: int | None) -> list[Cta]:
    """The CTAs that a multicast mask names, or without one just `cta`."""
    return [cta] if mask is None else [cta.peer(rank) for rank in members(mask).tolist()]


def require_own(memory: Memory, owner: Cta) -> None:
    if memory is not owner.shared:
        raise SimulationError(f"A copy into {memory.name} signals an mbarrier of {owner.name}; it must be that CTA's.")


def read_shared(w: Warp, rows: Array) -> Array:
    """Starts the shared half of a bulk store. Its bytes can be taken now, as any write until it ends is a race."""
    shared, width = w.cta.shared, CHUNK // w.cta.shared.granule
    shared.check(CHUNK * int(rows.min()), CHUNK * int(rows.max()) + CHUNK, False)
    w.cta.history.read(rows, width, _bulk.queue_for_store(w).next_stamp(w.at), w.clock, ASYNC)
    w.lane_order.check_copy(rows, width)
    return shared.cells(CHUNK).take(rows)


def write_global(w: Warp, memory: Memory, rows: Array, data: Array, update: Update | None) -> None:
    """Starts the global half of a bulk store."""
    queue, actors, clock = _bulk.queue_for_store(w), w.cta.actors, w.clock.copy()
    event = stamp(queue.writer, queue.issued + 1, w.at)

    def land() -> None:
        cells = memory.cells(CHUNK)
        if len(rows) and (order := w.grid.global_order):
            changes = None if update else lambda: cells[rows] != data
            order.access(ATOMIC if update else WRITE, memory, rows, CHUNK, actors, event, clock, changes)
        cells[rows] = update(cells[rows], data) if update and len(rows) else data

    queue.statements.append(w.at)
    queue.push(land, w.cta.occupy("TMA stores", w.name, w.time, CHUNK * len(rows) // _BYTES_PER_TICK))


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def _bulk_copy(i: Instruction) -> Step:
    i.ignore("L2::", "noftz")
    to_global, from_global = i.need("global", *SHARED) == "global", i.need("global", "shared::cta") == "global"
    i.need("bulk_group" if to_global else COMPLETE_TX)
    update = updater(i.need(*OPERATIONS), i.type()) if "reduce" in i.name else None
    target, source, length = i.address(0), i.address(1), i.source(2)
    barrier = (lambda w: 0) if to_global else i.address(3)
    multicasts = i.take("multicast::cluster")
    mask = i.source(4) if multicasts else i.read("0")

    def rows_of(w: Warp, space: str, address: int, size: int, write: bool) -> tuple[Memory, Array]:
        if size % CHUNK:
            raise SimulationError(f"A bulk copy moves {size} bytes; that must be a multiple of {CHUNK}.")
        memory, offset = places.span(w, space, address, size, write, CHUNK)
        return memory, np.arange(offset // CHUNK, (offset + size) // CHUNK)

    def step(w: Warp) -> None:
        for to, at, size, barrier_at, ranks in w.each(target(w), source(w), w.regs[length], barrier(w), w.regs[mask]):
            if not size:
                continue
            origin, origin_rows = rows_of(w, "global" if from_global else "shared", at, size, False)
            memory, rows = rows_of(w, "global" if to_global else "shared::cluster", to, size, True)
            if to_global:
                write_global(w, memory, rows, read_shared(w, origin_rows), update)
                continue
            cta, offset = places.shared_cta(w, "shared::cluster", barrier_at)
            if not multicasts:
                require_own(memory, cta)
            places.note_global_read(w, origin, origin_rows, CHUNK)
            read = functools.partial(origin.cells(CHUNK).take, origin_rows)
            for peer in destinations(w, cta, ranks if multicasts else None):
                signalled = peer.mbarrier(offset, w.clock)
                if origin.history:
                    event = stamp(signalled.actor, signalled.ticks + 1, w.at)
                    origin.history.read(origin_rows, CHUNK // origin.granule, event, w.clock, ASYNC)
                deliver(w, peer, rows, read, signalled, CHUNK, update)

    return step


@instruction("st.async", "red.async")
def _store_to_peer(i: Instruction) -> Step:
    i.ignore("weak", *ORDERS, *SCOPES)
    i.need(COMPLETE_TX)
    space, reduction, (kind, size) = i.space(), i.take(*OPERATIONS), element(i)
    update = updater(reduction, kind) if reduction else None
    target, pack, barrier = places.accessor(i, 0, space, size, True), packer(i, 1, kind), i.address(2)

    def step(w: Warp) -> None:
        items, barriers = pack(w), barrier(w)
        for (barrier_at,), _ in w.distinct(barriers):
            signalled = places.mbarrier(w, space, barrier_at)
            for memory, rows, mask in target(w, lanes_with(barriers, barrier_at)):
                require_own(memory, signalled.cta)
                data = functools.partial(items.take, members(mask))
                deliver(
                    w, signalled.cta, np.broadcast_to(rows, mask.bit_count()), data, signalled, size, update, GENERIC
                )

    return step


@instruction("cp.async.ca", "cp.async.cg")
def _thread_copy(i: Instruction) -> Step:
    hinted = "L2::cache_hint" in i.qualifiers
    i.ignore("L2::", "shared", "shared::cta", "global")
    size = i.constant(2)
    target, source = places.accessor(i, 0, "shared", size, True), i.address(1)
    limit = i.source(3) if len(i.operands) - hinted > 3 else i.read(str(size))
    skips = i.slots.bits[limit] == 1  # a predicate that says to copy nothing

    def step(w: Warp) -> None:
        lengths = size * ~flags(w.regs[limit]) if skips else spread(w.regs[limit], U32.dtype)
        items = np.zeros((LANES, size), np.uint8)
        for length in set(lengths[members(w.mask)].tolist()):
            lanes = w.mask & mask_of(lengths == length)
            if length == size:
                sources = places.locate(w, "global", source(w), size, False, lanes)
                for place in sources:
                    places.note_read(w, place, size)
                found = places.gather(sources, size)
                np.copyto(items, found.view(np.uint8).reshape(-1, size), where=flags(lanes)[:, None])
            elif length:
                for lane in members(lanes):
                    memory, at = places.span(w, "global", spread(source(w), U64.dtype).item(lane), length, False, size)
                    items[lane, :length] = memory.data[at : at + length]
        ((shared, rows, mask),) = target(w)
        if w.grid.counters:
            w.grid.counters.thread_copy(w, spread(source(w), U64.dtype), lengths, target(w)[0], size)
        queue, rows = w.queue(PER_THREAD), np.broadcast_to(rows, mask.bit_count())
        cells = shared.cells(size)
        data = items.view(cells.dtype).ravel().take(members(mask))
        w.cta.history.write(rows, size // shared.granule, queue.next_stamp(w.at), w.clock)
        queue.push(lambda: cells.__setitem__(rows, data), w.time + _LATENCY)
        w.lane_order.start_copy(queue.issued, rows, size // shared.granule, mask)

    return step


@instruction("cp.async.commit_group")
def _commit(i: Instruction) -> Step:
    return lambda w: w.queue(PER_THREAD).commit()


@instruction("cp.async.wait_group", "cp.async.wait_all")
def _wait(i: Instruction) -> Step:
    pending = i.constant(0) if i.operands else None

    def step(w: Warp) -> None:
        queue = w.queue(PER_THREAD)
        tick = queue.issued if pending is None else queue.tick_before(pending)
        queue.land(tick)
        w.acquire(queue.publish(tick, w.clock), f"its {PER_THREAD}s")
        w.lane_order.finish_copies(tick)

    return step


@instruction("cp.async.bulk.commit_group")
def _commit_stores(i: Instruction) -> Step:
    def step(w: Warp) -> None:
        for queue in _bulk.queues_of(w):
            queue.commit()

    return step


@instruction("cp.async.bulk.wait_group")
def _await_stores(i: Instruction) -> Step:
    only_reads, pending = bool(i.take("read")), i.constant(0)

    def step(w: Warp) -> None:
        queues = _bulk.queues_of(w)
        for queue in queues:
            queue.wait(w, pending, only_reads)
        if not queues and w.cta.has_bulk_stores:
            w.cta.idle_bulk_wait = w.stamp(), w.mask

    return step


@instruction("cp.async.mbarrier.arrive")
def _arrive_after_copies(i: Instruction) -> Step:
    i.ignore("b64")
    counted, space, address = i.take("noinc"), i.space(), i.address(0)

    def step(w: Warp) -> None:
        queue = w.queue(PER_THREAD)
        w.lane_order.hand_over_copies()
        for (at,), lanes in w.distinct(address(w)):
            barrier = places.mbarrier(w, space, at)
            barrier.pending += 0 if counted else lanes
            clock = queue.publish(queue.issued, w.release())
            queue.push(w.located(functools.partial(barrier.arrive, lanes, clock)), w.time)

    return step
