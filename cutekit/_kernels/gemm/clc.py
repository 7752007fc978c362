"""A dense product's scheduler by cluster launch control (CLC), which only Blackwell has.

The grid has a cluster for each work item. A running cluster cancels one that has not started, and takes its item. So
the tiles go to whichever SMs are free, even if another kernel holds some. The load warps ask, and publish each item in
a ring in shared memory, from which the other warps follow them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, cute

from cutekit.device.pipeline import Pipeline
from cutekit.device.ptx import (
    Registers,
    SharedMemory,
    Value,
    load_words,
    ptx,
    shared_address,
    store_words,
    when,
    while_loop,
)
from cutekit.device.scheduler import TileScheduler, Work
from cutekit.device.sync import Cluster, elect_one, fence_proxy_async, lane_index, map_to_cta, sync_warp, wait_for_phase

CLC_BYTES = 128
_RING_STAGES = 4
_RESPONSE_BYTES = 16
_NO_ITEM = -1
_DECODE = """{ .reg .b128 response; .reg .pred canceled;
mov.b128 response, {$1, $2};
clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 canceled, response;
@canceled clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 $0, response; }"""


@dataclass(frozen=True, eq=False)
class Clc:
    """The ring, and a mailbox that holds a response, the barrier that it fills, and one that says all have read it."""

    cluster: Cluster
    ring: Pipeline
    mailbox: int

    @classmethod
    def allocate(cls, memory: SharedMemory, cluster: Cluster, followers: int) -> "Clc":
        """`followers` counts the warps that iterate over a `ClcFollower`."""
        ring = Pipeline.for_writers(memory, _RING_STAGES, (), 1, followers, side_words=1)
        return cls(cluster, ring, memory.allocate(2 * _RESPONSE_BYTES, _RESPONSE_BYTES))

    def addresses(self) -> list[Value]:
        """Of the response and the two barriers."""
        return [shared_address(self.mailbox + offset) for offset in (0, _RESPONSE_BYTES, _RESPONSE_BYTES + 8)]

    def initialize(self) -> None:
        """One warp calls this; then every thread calls `cluster.sync()`."""
        with elect_one():
            for barrier, arrivals in zip(self.addresses()[1:], (1, self.cluster.size), strict=True):
                ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", barrier)
        self.ring.initialize()


@dataclass(frozen=True, eq=False, kw_only=True)
class ClcFollower(TileScheduler):
    """Iterates over this CTA's `Work`. It cannot look ahead: `has_next` is always true."""

    clc: Clc

    def __iter__(self) -> Iterator[Work]:
        consumer, state = self.clc.ring.consumer(), Registers(2, Boolean, fill=True)
        with while_loop(lambda: state[0]):
            item = cute.arch.make_warp_uniform(load_words("shared", consumer.wait().side_address(0), 1, Int32)[0])
            consumer.release()
            state[0] = item != _NO_ITEM
            with when(item != _NO_ITEM):
                yield Work(*self._locate(item), state[1], True)
            state[1] = False

    def lead(self) -> "_ClcLeader":
        """The load warp's scheduler."""
        return _ClcLeader(self.schedule, self.tile, self.cluster, clc=self.clc)


class _ClcLeader(ClcFollower):
    def __iter__(self) -> Iterator[Work]:
        first = cute.arch.block_idx()[0] // self.cluster.size
        producer, item, phase = self.clc.ring.producer(), Registers(1, Int32, fill=first), Registers(1, Int32, fill=0)

        def publish() -> None:
            with producer.write() as stage:
                store_words("shared", stage.side_address(0), [item[0]], lane_index() == 0)

        with while_loop(lambda: item[0] != _NO_ITEM):  # Asking again after a refusal is undefined.
            publish()
            self._ask(phase[0])
            yield Work(*self._locate(item[0]), item[0] == first, True)
            item[0] = self._answer(phase[0])
            phase[0] ^= 1
        publish()
        with when(self.cluster.rank() == 0):  # It must outlive the others' last arrivals.
            wait_for_phase(self.clc.addresses()[2], phase[0] ^ 1)

    def _ask(self, phase: Value) -> None:
        response, full, empty = self.clc.addresses()
        ptx(f"@$1 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {_RESPONSE_BYTES};", full, lane_index() == 0)
        with when(self.cluster.rank() == 0):
            wait_for_phase(empty, phase ^ 1)
            text = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
            with elect_one():
                ptx(f"{text}{'.multicast::cluster::all' * (self.cluster.size > 1)}.b128 [$0], [$1];", response, full)

    def _answer(self, phase: Value) -> Value:
        response, full, empty = self.clc.addresses()
        wait_for_phase(full, phase)
        halves = ptx("ld.shared.v2.b64 {$0, $1}, [$2];", response, returns=[Int64, Int64])
        (first_cta,) = ptx(_DECODE, *halves, updates=[Int32(_NO_ITEM * self.cluster.size)])
        fence_proxy_async()  # The next response arrives by the async proxy, and must not overtake this read.
        sync_warp()
        if self.cluster.size > 1:
            ptx("@$1 mbarrier.arrive.shared::cluster.b64 _, [$0];", map_to_cta(empty, 0), lane_index() == 0)
        else:
            ptx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", empty, lane_index() == 0)
        return cute.arch.make_warp_uniform(first_cta // self.cluster.size)
