"""Integer arithmetic with a carry, from which math libraries build wider numbers."""

import numpy as np

from cutekit.sim._decode import Instruction, Step, instruction
from cutekit.sim._values import TYPES, U32, UNSIGNED, collapse, spread
from cutekit.sim._warp import Warp

_CARRY = "%carry"  # The flag lives in a register of its own, so that diverged lanes keep theirs.


@instruction("addc", "subc", "madc")
def with_carry(i: Instruction) -> Step:
    """A name that ends in c takes the carry in, and `.cc` gives one out. A subtraction's carry is its borrow."""
    *_, outermost = i.statement.scope.outward()
    outermost.registers[_CARRY] = 32
    part, kind = i.need("lo", "hi") if i.name.startswith("mad") else "", i.type()
    unsigned, sign = TYPES[f"u{kind.bits}"], -1 if i.name.startswith("sub") else 1
    factors = [(i.source(k, kind), kind.dtype) for k in range(1, 2 + bool(part))]
    addend, carry_in = i.source(2 + bool(part), unsigned), i.read(_CARRY if i.name.endswith("c") else "0")
    d, carry_out = i.target(), i.write(_CARRY) if i.take("cc") else None

    def step(w: Warp) -> None:
        regs = w.regs
        first = np.prod([spread(regs[slot], dtype).astype(object) for slot, dtype in factors], axis=0)
        first = (first >> kind.bits * (part == "hi")) % 2**kind.bits
        second = spread(regs[addend], unsigned.dtype).astype(object) + spread(regs[carry_in], U32.dtype).astype(object)
        total = first + sign * second
        regs[d] = collapse((total % 2**kind.bits).astype(UNSIGNED[kind.bits]))
        if carry_out is not None:
            regs[carry_out] = collapse((total >> kind.bits & 1).astype(np.uint32))

    return step
