"""How to order two accesses, by the mechanisms that made them."""

from cutekit.sim._order import COPY, WARP

BULK, PER_THREAD, WGMMA = "bulk store", "cp.async", "wgmma"

_HOW_TO_WAIT = {
    COPY: "Wait for the mbarrier that the copy completes on, in the right phase and with the full byte count.",
    PER_THREAD: (
        "Commit the copies (cute.arch.cp_async_commit_group), and wait with a cp_async_wait_group that leaves only "
        "later groups pending. A thread waits for its own copies alone, so others need a barrier after that wait."
    ),
    BULK: (
        "The lane that issued the store must commit it (cute.arch.cp_async_bulk_commit_group) and wait for it "
        "(cp_async_bulk_wait_group). Others need a barrier after that wait."
    ),
    WGMMA: (
        "Commit the wgmma, and wait with a wgmma.wait_group (cute.nvgpu.warpgroup.wait_group) that leaves only later "
        "groups pending, before its operands are released."
    ),
    "tcgen05.mma": "Follow the MMA with tcgen05.commit, and wait for that mbarrier in the right phase.",
    "tcgen05.st": "Run tcgen05.wait::st (cute.arch.fence_view_async_tmem_store) after the store, before the barrier.",
    "tcgen05.ld": "Run tcgen05.wait::ld (cute.arch.fence_view_async_tmem_load) after the load, before the barrier.",
}
_BARRIER = "Put a barrier between them, such as cute.arch.sync_threads()"
FENCE = "fence.proxy.async (cute.arch.fence_view_async_shared)"


def how_to_wait(mechanism: str) -> str:
    return _HOW_TO_WAIT.get(mechanism, f"Wait for the {mechanism} to complete.")


def how_to_order(earlier: str, later: str, both_write: bool) -> str:
    """For a race. The access that came first in this run need not be the one that was meant to."""
    if earlier == later:
        return how_to_wait(earlier) if earlier != WARP else f"{_BARRIER}{', or give each its own buffer' * both_write}."
    if earlier == BULK and later == WARP:
        return how_to_wait(BULK)
    return "\n".join(_if_first(*pair) for pair in ((earlier, later), (later, earlier)))


def _if_first(first: str, second: str) -> str:
    if first != WARP:
        return f"If the {first} is meant to come first: {how_to_wait(first)}"
    release = ", or release the buffer only after this access" * (second not in (PER_THREAD, BULK))
    return f"If the warp's access is meant to come first: {_BARRIER}{release}."
