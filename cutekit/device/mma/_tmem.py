"""Blackwell's tensor memory, which a kernel must claim and must give back."""

from dataclasses import dataclass

from cutlass import Int32

from cutekit.device.mma._tcgen05 import fence_after_sync, fence_before_sync
from cutekit.device.ptx import SharedMemory, Value, load_words, ptx, shared_address
from cutekit.device.sync import (
    WARP,
    Cluster,
    current_block,
    elect_one,
    map_to_cta,
    named_barrier_sync,
    sync_warp,
    wait_for_phase,
)

TMEM_COLUMNS = 512
_SM_SHARED_BYTES = 228 * 1024


@dataclass(frozen=True, eq=False)
class TensorMemory:
    """Some columns of an SM's tensor memory. Make it with `allocate`.

    The MMA warp of every CTA calls `claim` and at last `free`; each of the `readers`, other warps, calls `address`.
    """

    columns: int
    readers: int
    cluster: Cluster
    named_barrier: int
    offset: int  # of an mbarrier for the pair, and then the address

    @classmethod
    def allocate(
        cls, memory: SharedMemory, columns: int, readers: int, cluster: Cluster, named_barrier: int
    ) -> "TensorMemory":
        """Rounds `columns` up as the hardware requires. `named_barrier` is one of 1 to 15 that nothing else uses."""
        if current_block().uses_tensor_memory:
            current_block().accumulators.leave_to_kernel()
        if not 0 < columns <= TMEM_COLUMNS:
            raise ValueError(
                f"This kernel needs {columns} columns of tensor memory, and an SM has {TMEM_COLUMNS}. "
                "Use fewer or narrower accumulators."
            )
        return cls(max(32, 1 << (columns - 1).bit_length()), readers, cluster, named_barrier, memory.allocate(16))

    @property
    def least_shared_bytes(self) -> int:
        """Launch with this much or more, so that an SM takes no more CTAs than its tensor memory serves.

        Otherwise two clusters could each hold one SM's columns and wait for ever for another's.
        """
        return _SM_SHARED_BYTES // (TMEM_COLUMNS // self.columns + 1)

    def initialize(self) -> None:
        """One warp calls this; then every thread calls `cluster.sync()`."""
        if self.cluster.paired:
            with elect_one():
                ptx("mbarrier.init.shared::cta.b64 [$0], 1;", shared_address(self.offset))
            ptx("fence.mbarrier_init.release.cluster;")

    def claim(self) -> Value:
        """Waits for the columns and returns their address.

        With `use_pdl=True`, call it after `pdl_wait` and before `pdl_launch_dependents`, so that no
        kernel holds columns while it waits for a kernel that wants them.
        """
        group = self.cluster.group
        sync_warp()
        ptx(f"tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 [$0], {self.columns};", self._word())
        ptx(f"tcgen05.relinquish_alloc_permit.cta_group::{group}.sync.aligned;")
        fence_before_sync()
        return self.address()

    def address(self) -> Value:
        """Waits for `claim`, and returns the address of the columns. Call it once."""
        named_barrier_sync((self.readers + 1) * WARP, self.named_barrier)
        fence_after_sync()
        return load_words("shared", self._word(), 1, Int32)[0]

    def free(self, address: Value) -> None:
        """Gives the columns back. A CTA that issues MMAs first calls `finish` on the producer of its accumulators."""
        if self.cluster.paired:  # Only the leader knows when both CTAs have finished, so each waits for the other.
            barrier = shared_address(self.offset)
            with elect_one():
                ptx("mbarrier.arrive.shared::cluster.b64 _, [$0];", map_to_cta(barrier, self.cluster.rank() ^ 1))
            wait_for_phase(barrier, 0)
        fence_after_sync()
        sync_warp()
        ptx(f"tcgen05.dealloc.cta_group::{self.cluster.group}.sync.aligned.b32 $0, {self.columns};", address)

    def _word(self) -> Value:
        return shared_address(self.offset + 8)
