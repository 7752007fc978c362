"""Named barriers, the cluster barrier, mbarriers and fences."""

from cutekit.sim._decode import Instruction, Step, Waiting, instruction
from cutekit.sim._errors import SimulationError
from cutekit.sim._isa import places
from cutekit.sim._isa.access import ORDERS, SCOPES
from cutekit.sim._order import Clock
from cutekit.sim._sync import Barrier, Round
from cutekit.sim._values import ALL, LANES, U64, lanes_with
from cutekit.sim._warp import Warp


def await_round(w: Warp, barrier: Barrier, joined: Round) -> Waiting:
    while not joined.done:
        yield barrier
    w.acquire(joined.clock, barrier.name)


def _at_barrier(w: Warp) -> Clock:
    """A barrier, unlike an mbarrier, waits for the warp's loads."""
    w.cta.actors.barrier_stamps[w.actor].append(w.stamp())
    return w.release()


@instruction("bar", "barrier")
def _named_barrier(i: Instruction) -> Step:
    i.ignore("cta")
    action = i.take("arrive", "red")
    i.together()
    votes = action == "red"
    number, *size = (i.source(k) for k in range(votes, len(i.operands) - votes))
    if votes:
        tally, _ = i.need("popc", "and", "or"), i.type()
        d, (p, flip) = i.target(), i.predicate(len(i.operands) - 1)

    def step(w: Warp) -> Waiting:
        barrier = w.cta.barrier(w.same(w.regs[number]))
        threads = w.same(w.regs[size[0]]) if size else 0
        if threads % LANES:
            raise SimulationError(f"{barrier.name} is asked to count {threads} threads; that must be a multiple of 32.")
        joined = barrier.arrive(_at_barrier(w), threads // LANES or None)
        if votes:
            joined.votes += ((w.regs[p] ^ flip) & w.mask).bit_count()
            joined.voters += w.mask.bit_count()
        if action != "arrive":
            yield from await_round(w, barrier, joined)
        if votes:
            carried = joined.votes >= (joined.voters if tally == "and" else 1)
            w.regs[d] = joined.votes if tally == "popc" else ALL * carried

    return step


@instruction("barrier.cluster.arrive")
def _cluster_arrive(i: Instruction) -> Step:
    i.ignore(*ORDERS)
    i.together()

    def step(w: Warp) -> None:
        if w.cluster_round and not w.cluster_round.done:
            raise SimulationError("A warp arrives at the cluster barrier twice with no barrier.cluster.wait between.")
        w.cluster_round = w.cta.cluster.barrier.arrive(_at_barrier(w))

    return step


@instruction("barrier.cluster.wait")
def _cluster_wait(i: Instruction) -> Step:
    i.ignore(*ORDERS)
    i.together()

    def step(w: Warp) -> Waiting:
        if not w.cluster_round:
            raise SimulationError("A warp waits at the cluster barrier without a barrier.cluster.arrive before it.")
        yield from await_round(w, w.cta.cluster.barrier, w.cluster_round)
        w.cluster_round = None

    return step


def _space(i: Instruction) -> str:
    """The space of an mbarrier instruction. Relaxed and narrowly scoped forms order as much as the others here."""
    i.ignore("b64", *ORDERS, *SCOPES)
    return i.space()


@instruction("mbarrier.init")
def _init(i: Instruction) -> Step:
    space, address, count = _space(i), i.address(0), i.source(1)

    def step(w: Warp) -> None:
        for (at, arrivals), _ in w.distinct(address(w), w.regs[count]):
            cta, offset = places.shared_cta(w, space, at)
            cta.init_mbarrier(offset, arrivals, w.stamp())

    return step


@instruction("mbarrier.inval")
def _invalidate(i: Instruction) -> Step:
    space, address = _space(i), i.address(0)

    def step(w: Warp) -> None:
        for (at,), _ in w.distinct(address(w)):
            cta, offset = places.shared_cta(w, space, at)
            cta.mbarriers.pop(offset, None)

    return step


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def _count_bytes(i: Instruction) -> Step:
    space, address, size, expects = _space(i), i.address(0), i.source(1), i.name.endswith("expect_tx")

    def step(w: Warp) -> None:
        for (at, count), lanes in w.distinct(address(w), w.regs[size]):
            barrier = places.mbarrier(w, space, at)
            if expects:
                barrier.expect(count * lanes, w.stamp())
            barrier.land(0 if expects else count * lanes, w.release())

    return step


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(i: Instruction) -> Step:
    i.ignore("noComplete")
    expects, drops, space = i.take("expect_tx"), i.name.endswith("drop"), _space(i)
    state, address = i.target(), i.address(1)
    amount = i.source(2) if i.operands[2:] else i.read("1")

    def step(w: Warp) -> None:
        clock = w.release()
        # Lanes arrive together, so that more of them than the phase has room for is an error.
        for (at, count), lanes in w.distinct(address(w), w.regs[amount]):
            barrier = places.mbarrier(w, space, at)
            w.regs[state] = barrier.phase
            arrivals = lanes if expects else lanes * count
            if expects:
                barrier.expect(lanes * count, w.stamp())
            barrier.count -= arrivals * drops
            barrier.arrive(arrivals, clock)

    return step


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(i: Instruction) -> Step:
    by_parity, space = i.take("parity"), _space(i)
    p, address, wanted = i.target(), i.address(1), i.source(2, U64)

    def step(w: Warp) -> Waiting:
        addresses, phases = address(w), w.regs[wanted]
        passed, open_barrier = 0, None
        for (at, phase), _ in w.distinct(addresses, phases):
            barrier = places.mbarrier(w, space, at)
            if (barrier.phase ^ phase) & 1 if by_parity else barrier.phase > phase:
                w.acquire(barrier.clock, barrier.name)
                passed |= lanes_with(addresses, at) & lanes_with(phases, phase)
            else:
                open_barrier = barrier
        w.regs[p] = passed
        # One failure may be only a peek at the next stage.
        if open_barrier and w.polls_again((open_barrier, open_barrier.ticks)):
            yield open_barrier

    return step


@instruction("fence.proxy.async", "fence.proxy.async::generic")
def _proxy_fence(i: Instruction) -> Step:
    i.ignore("shared::", "sync_restrict::", *ORDERS, *SCOPES)
    return (lambda w: None) if i.take("global") else Warp.fence_proxy


@instruction("fence", "membar")
def _fence(i: Instruction) -> Step:
    """Ordinary accesses take effect at once here, so these only say which writes a later flag releases."""
    to_gpu = not {"gpu", "sys", "gl"}.isdisjoint(i.qualifiers) and {"proxy", "acquire"}.isdisjoint(i.qualifiers)
    i.ignore("sc", "gl", "proxy", "alias", "tensormap::", "mbarrier_init", "sync_restrict::", *ORDERS, *SCOPES)

    def step(w: Warp) -> None:
        if to_gpu and (order := w.grid.global_order):
            order.fence(w.cta.actors, w.release())

    return step
