"""Whether a load may still be in flight when its warp hands the buffer back.

ptxas keeps stores and tensor-core instructions on their side of an arrive, and they wait for their operands. It is free
to move arithmetic. So a load is known to be over only once its value has reached one of those.
"""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cutekit.sim._program import Block, Program

_ORDERED = ("st.", "stmatrix", "atom.", "red.", "wgmma.mma_async", "tcgen05.st")
_RELEASES = (
    "mbarrier.arrive",
    "cp.async.bulk.shared",
    *(f"cp.async.bulk.tensor.{rank}d.shared" for rank in range(1, 6)),
)


@functools.lru_cache(maxsize=256)
def may_outlast_release(program: "Program", load: int) -> bool:
    """Whether some path leads from that statement to an arrive or a bulk load, with its value needed but not used."""
    pending = [(program.block_of[load], 0)]
    seen: set[tuple[Block, int]] = set()
    while pending:
        block, dependent = pending.pop()  # the registers that depend on the load
        for index, _ in [*block.steps, *filter(None, [block.last_step])]:
            reads, writes = program.registers_of(index)
            opcode = program.statements[index].opcode
            if dependent and opcode.startswith(_RELEASES):
                return True
            if dependent & reads and opcode.startswith(_ORDERED):
                break
            dependent = dependent | writes if index == load or dependent & reads else dependent & ~writes
        else:
            following = {(after, dependent & after.live) for after in block.exits if dependent & after.live} - seen
            seen |= following
            pending += following
    return False
