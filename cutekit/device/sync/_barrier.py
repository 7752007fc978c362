"""One mbarrier for TMA loads, where a kernel needs no ring of stages."""

from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass import Int32

from cutekit.device.ptx import Value, ptx
from cutekit.device.sync._threads import elect_one, sync_warp


@dataclass(frozen=True, eq=False)
class Barrier:
    """The 8 aligned bytes of shared memory at `address`. A phase ends when the tiles given to `expect` have landed."""

    BYTES: ClassVar[int] = 8

    address: Value

    def initialize(self) -> None:
        """One warp calls this. Other warps, and other CTAs that multicast here, must then synchronise with it."""
        with elect_one():
            ptx("mbarrier.init.shared::cta.b64 [$0], 1;", self.address)
        ptx("fence.mbarrier_init.release.cluster;")
        sync_warp()

    def expect(self, *plans: Any) -> None:
        """One warp calls this once in each phase, with the plan of each tile that the phase waits for."""
        with elect_one():
            expected = sum(plan.bytes_per_tile for plan in plans)
            ptx(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {expected};", self.address)

    def wait(self, phase: Value = 0) -> None:
        """Waits for the end of a phase. They count from 0, and only the lowest bit matters."""
        wait_for_phase(self.address, phase & 1)


def wait_for_phase(barrier: Value, parity: Value) -> None:
    """Waits until the mbarrier's phase of that parity has completed."""
    ptx(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra AGAIN; }",
        barrier,
        Int32(parity),
    )
