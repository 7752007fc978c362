"""Bulk stores. Their groups belong to the lane that issued them, not to its warp."""

from typing import TYPE_CHECKING

from cutekit.sim._advice import BULK, how_to_wait
from cutekit.sim._order import Cited, stamp, tick_of
from cutekit.sim._sync import Queue
from cutekit.sim._values import members

if TYPE_CHECKING:
    from cutekit.sim._warp import Warp

_MAX_QUEUES = 4  # of one warp; further lanes share the last


class BulkQueue(Queue):
    """The stores of some lanes of a warp. Its `actor` reads shared memory, and its `writer` writes global memory."""

    def __init__(self, w: "Warp") -> None:
        name = f"a {BULK} of {w.name}"
        super().__init__(w.cta, name, BULK)
        self._cta = w.cta
        self._cta.has_bulk_stores = True
        self.lanes = w.mask
        self.writer = w.cta.actors.add(name, BULK)
        self.awaited = 0  # the last tick whose reads a wait has covered
        self.statements = [0]  # for each tick
        self._issued_at_wait = 0
        w.cta.actors.hints[self.actor] = self._hint

    def wait(self, w: "Warp", pending: int, only_reads: bool) -> None:
        tick = self.tick_before(pending)
        self.awaited, self._issued_at_wait = max(self.awaited, tick), self.issued
        if not only_reads:
            self.land(tick)
            w.clock[:, self.writer] = max(stamp(self.writer, tick), w.clock[0, self.writer])
        w.acquire(self.publish(tick, w.clock), f"its {BULK}s")

    def check_awaited(self) -> None:
        """For a CTA that is exiting."""
        if self.awaited < self.issued:
            event = stamp(self.actor, self.issued, self.statements[-1])
            hint, more = self._hint(event)
            message = f"{self._cta.name} exits while a bulk store may still be reading its shared memory."
            self._cta.actors.report("store-in-flight", message, hint + how_to_wait(BULK), ("issued", event), *more)

    def _hint(self, event: int) -> tuple[str, list[Cited]]:
        """Why no wait has covered that store, if there is a sign."""
        if self._cta.idle_bulk_wait and self._issued_at_wait < tick_of(event):
            wait, lanes = self._cta.idle_bulk_wait
            hint = f"The wait runs in {_lanes(lanes)}, which issued no store; the store is from {_lanes(self.lanes)}. "
            return hint, [("awaited", wait)]
        if self.tick_before(0) < tick_of(event) <= self._issued_at_wait:
            return "The store is in no committed group, so the wait passes over it. ", []
        return "", []


def queues_of(w: "Warp") -> list[BulkQueue]:
    """Those of the running lanes."""
    return [queue for queue in w.bulk_queues if queue.lanes & w.mask]


def queue_for_store(w: "Warp") -> BulkQueue:
    queues = queues_of(w)
    if not queues and len(w.bulk_queues) < _MAX_QUEUES:
        w.bulk_queues.append(BulkQueue(w))
    queue = (queues or w.bulk_queues)[-1]
    queue.lanes |= w.mask
    return queue


def _lanes(mask: int) -> str:
    first, *others = members(mask).tolist()
    return f"lane {first}" + f" and {len(others)} more" * bool(others)
