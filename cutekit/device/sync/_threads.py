"""Who a thread is, and how threads, CTAs and consecutive kernels wait for each other."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, cute

from cutekit.device.ptx import SharedMemory, Value, ptx

WARP = 32
WARPGROUP = 128
MAX_WARPS = 32  # in a CTA
MAX_CLUSTER = 8  # CTAs in a cluster that every GPU can launch
_NAMED_BARRIERS = 15


@dataclass(frozen=True)
class TracedBlock:
    """What building blocks may ask about the kernel that is being traced. Only `open_block` knows all of it."""

    warps: int = MAX_WARPS
    memory: SharedMemory | None = None
    accumulators: Any = None  # where `mma` keeps them in tensor memory, on Blackwell

    @property
    def uses_tensor_memory(self) -> bool:
        """Whether `mma` may use tcgen05."""
        return self.accumulators is not None


_block = ContextVar("block", default=TracedBlock())  # noqa: B039  # It is frozen.


@contextlib.contextmanager
def block_of(warps: int, memory: SharedMemory | None = None, accumulators: Any = None) -> Iterator[None]:
    """Sets what `current_block` returns."""
    token = _block.set(TracedBlock(warps, memory, accumulators))
    try:
        yield
    finally:
        _block.reset(token)


def current_block() -> TracedBlock:
    """The block of the kernel that is being traced."""
    return _block.get()


def check_team(warps: int) -> None:
    """Refuses work for more warps than the block has, part of which would never be done."""
    if warps > _block.get().warps:
        raise ValueError(f"A team of {warps} warps is more than this block's {_block.get().warps}. Use fewer in it.")


def sync_team(warps: int) -> None:
    """Waits for this warp's team of `warps`, on barrier 0 if that is the block, and else on 1 plus the team's index."""
    if warps == _block.get().warps:
        ptx("bar.sync 0;")
    elif warps == 1:
        sync_warp()
    elif _block.get().warps // warps > _NAMED_BARRIERS:
        raise ValueError(f"Only {_NAMED_BARRIERS} teams can wait apart. Use teams of more than {warps} warps.")
    else:
        named_barrier_sync(warps * WARP, 1 + warp_index() // warps)


def thread_index() -> Value:
    """This thread's index in its one-dimensional CTA."""
    return cute.arch.thread_idx()[0]


def lane_index() -> Value:
    """This thread's index in its warp."""
    return thread_index() & (WARP - 1)


def warp_index() -> Value:
    """This warp's index in its CTA, in a form that the compiler knows to be the same in every lane."""
    return cute.arch.make_warp_uniform(thread_index() >> 5)


@contextlib.contextmanager
def elect_one() -> Iterator[None]:
    """Runs the block in one lane of a converged warp, always the same one."""
    with cute.arch.elect_one():
        yield


def sync_warp() -> None:
    """Orders memory accesses among the lanes of a warp."""
    ptx("bar.warp.sync 0xffffffff;")


def fence_proxy_async() -> None:
    """Makes this thread's writes to shared memory visible to TMA and the tensor cores, after the next barrier."""
    ptx("fence.proxy.async.shared::cta;")


def sync_block() -> None:
    """Waits for the whole CTA, whose writes to shared memory all its threads, TMA and the tensor cores then see."""
    fence_proxy_async()
    ptx("bar.sync 0;")


def named_barrier_sync(threads: int, barrier: Value) -> None:
    """Waits until `threads` threads, in whole warps, have reached named barrier 1 to 15."""
    ptx(f"bar.sync $0, {threads};", Int32(barrier))


def named_barrier_arrive(threads: int, barrier: Value) -> None:
    """Counts towards `named_barrier_sync` without waiting."""
    ptx(f"bar.arrive $0, {threads};", Int32(barrier))


def shuffle(value: Value, lane: Value) -> Value:
    """The float32 that `lane` holds."""
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", value, Int32(lane), returns=[Float32])[0]


def keep_in_register(value: Value) -> Value:
    """The same integer, passed through a shuffle so that ptxas keeps it in a register instead of recomputing it."""
    return cute.arch.shuffle_sync(value, lane_index())


def increase_registers(count: int) -> None:
    """setmaxnreg: raises this warpgroup to `count` registers a thread, once other warpgroups have released them."""
    cute.arch.setmaxregister_increase(count)


def decrease_registers(count: int) -> None:
    """setmaxnreg: lowers this warpgroup to `count` registers a thread."""
    cute.arch.setmaxregister_decrease(count)


def pdl_launch_dependents() -> None:
    """PDL: lets the next kernel, if it is launched with `use_pdl=True`, run its prologue while this one runs."""
    ptx("griddepcontrol.launch_dependents;")


def pdl_wait() -> None:
    """PDL: waits for the previous kernel. With `use_pdl=True`, each warp calls this before it touches global memory."""
    ptx("griddepcontrol.wait;")


def cluster_arrive() -> None:
    """Publishes this thread's writes to the cluster. Pairs with `cluster_wait`."""
    ptx("barrier.cluster.arrive.release.aligned;")


def cluster_wait() -> None:
    """Waits until every running thread of the cluster has called `cluster_arrive`."""
    ptx("barrier.cluster.wait.acquire.aligned;")


def map_to_cta(address: Value, rank: Value) -> Value:
    """The address of the same shared memory in another CTA of the cluster."""
    return ptx("mapa.shared::cluster.u32 $0, $1, $2;", Int32(address), Int32(rank), returns=[Int32])[0]


@dataclass(frozen=True)
class Cluster:
    """CTAs arranged in a grid of `shape`, launched as `cluster=(size, 1, 1)`. Axis 0 runs fastest.

    If `paired`, neighbours along axis 0 run Blackwell's MMAs together, and the even one, their leader, issues them.
    """

    shape: tuple[int, int] = (1, 1)
    paired: bool = False

    def __post_init__(self) -> None:
        if self.shape[0] % self.group:
            raise ValueError(f"A cluster of {self.shape} cannot form pairs. Make its first extent even.")

    @property
    def group(self) -> int:
        """CTAs that take part in one MMA."""
        return 2 if self.paired else 1

    @property
    def size(self) -> int:
        """CTAs in the cluster."""
        return self.shape[0] * self.shape[1]

    def rank(self) -> Value:
        """This CTA's rank."""
        return 0 if self.size == 1 else cute.arch.block_idx_in_cluster() & 15

    def position(self, axis: int) -> Value:
        """This CTA's coordinate along an axis."""
        if self.shape[axis] == 1:
            return 0
        return self.rank() % self.shape[0] if axis == 0 else self.rank() // self.shape[0]

    def half(self) -> Value:
        """1 in the odd CTA of a pair, and 0 in one that issues MMAs."""
        return self.rank() & 1 if self.paired else 0

    def sharers(self, axis: int) -> int:
        """How many CTAs along `axis` need the same tile. Those of one pair hold different halves of theirs."""
        return self.shape[axis] // self.group if axis == 0 else self.shape[axis]

    def part(self, axis: int) -> Value:
        """This CTA's index among its sharers."""
        return self.position(axis) // 2 if self.paired and axis == 0 else self.position(axis)

    def mask(self, axis: int) -> Value:
        """One bit for each of this CTA's sharers, itself included."""
        step = self.group if axis == 0 else self.shape[0]
        first = self.rank() - self.part(axis) * step
        return Int32(sum(1 << i * step for i in range(self.sharers(axis)))) << first

    def sync(self) -> None:
        """Every thread calls this once, after barriers are initialised and before they are used."""
        if self.size == 1:
            ptx("bar.sync 0;")
        else:
            ptx("barrier.cluster.arrive.relaxed.aligned;")
            cluster_wait()
