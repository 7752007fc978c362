"""Instructions in which the lanes of a warp exchange values."""

import numpy as np

from cutekit.sim._decode import Instruction, Step, instruction
from cutekit.sim._values import ALL, LANE_IDS, LANES, S32, U32, collapse, flags, mask_of, spread
from cutekit.sim._warp import Warp

REDUCTIONS = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_LANES = LANE_IDS.astype(np.int32)
_BITS = 1 << LANE_IDS


@instruction("shfl")
def _shuffle(i: Instruction) -> Step:
    i.together(4)
    mode, _ = i.need("idx", "up", "down", "bfly"), i.type()
    (d, *valid), a, b, c = i.targets(), i.source(1), i.source(2), i.source(3)

    def step(w: Warp) -> None:
        regs = w.regs
        value = regs[a]
        if type(value) is int and not valid:
            regs[d] = value
            return
        distance, control = spread(regs[b], S32.dtype) & 31, spread(regs[c], S32.dtype)
        segment = control >> 8 & 31
        bound = _LANES & segment | control & 31 & ~segment
        if mode == "idx":
            source = _LANES & segment | distance & ~segment
        else:
            source = _LANES ^ distance if mode == "bfly" else _LANES + (distance if mode == "down" else -distance)
        inside = source >= bound if mode == "up" else source <= bound
        regs[d] = collapse(spread(value, U32.dtype).take(np.where(inside, source, _LANES)))
        for p in valid:
            regs[p] = mask_of(inside)

    return step


@instruction("vote")
def _vote(i: Instruction) -> Step:
    i.together(2)
    mode, _ = i.need("all", "any", "uni", "ballot"), i.type()
    d, (p, flip), members = i.target(), i.predicate(1), i.source(2)

    def step(w: Warp) -> None:
        group = spread(w.regs[members] & w.mask, U32.dtype)
        ayes = group & (w.regs[p] ^ flip)
        if mode == "ballot":
            w.regs[d] = collapse(ayes)
        else:
            every, some = mask_of(ayes == group), mask_of(ayes != 0)
            w.regs[d] = {"all": every, "any": some, "uni": every | some ^ ALL}[mode]

    return step


@instruction("redux")
def _reduce(i: Instruction) -> Step:
    i.together(2)
    name, by_size, keeps_nan, kind = i.need(*REDUCTIONS), i.take("abs"), i.take("NaN"), i.type()
    function = {"min": np.minimum, "max": np.maximum}[name] if keeps_nan else REDUCTIONS[name]
    dtype = np.dtype(np.float32) if kind.is_float else kind.dtype
    d, a, members = i.target(), i.source(1, kind), i.source(2)

    def step(w: Warp) -> None:
        values = spread(w.regs[a], dtype)
        values = np.abs(values) if by_size else values
        result = np.zeros(LANES, dtype)
        for (group,), _ in w.distinct(w.regs[members]):
            result[flags(group)] = function.reduce(values[flags(group & w.mask)], dtype=dtype)
        w.regs[d] = collapse(result.view(np.uint32))

    return step


@instruction("match.any")
def _match(i: Instruction) -> Step:
    i.together(2)
    kind = i.type()
    d, a, members = i.target(), i.source(1, kind), i.source(2)

    def step(w: Warp) -> None:
        values = spread(w.regs[a], kind.dtype)
        equal = (values[:, None] == values) @ _BITS
        w.regs[d] = collapse(equal & w.regs[members] & w.mask)

    return step


@instruction("match.all")
def _match_all(i: Instruction) -> Step:
    i.together(2)
    kind = i.type()
    (d, *verdicts), a = i.targets(), i.source(1, kind)

    def step(w: Warp) -> None:
        agree = len(set(w.each(w.regs[a]))) == 1
        w.regs[d] = w.mask * agree
        for p in verdicts:
            w.regs[p] = w.mask * agree

    return step


@instruction("elect")
def _elect(i: Instruction) -> Step:
    i.together(1)
    d, p = i.targets()

    def step(w: Warp) -> None:
        w.regs[p] = leader = w.mask & -w.mask
        w.regs[d] = leader.bit_length() - 1

    return step


@instruction("activemask")
def _active(i: Instruction) -> Step:
    i.type()
    d = i.target()
    return lambda w: w.regs.__setitem__(d, w.mask)


@instruction("bar.warp")
def _sync(i: Instruction) -> Step:
    i.together(0)
    return lambda w: None


@instruction("movmatrix.sync.aligned.m8n8.trans.b16")
def _transpose(i: Instruction) -> Step:
    i.together()
    d, a = i.target(), i.source(1)

    def step(w: Warp) -> None:
        w.require_all_lanes()
        w.regs[d] = spread(w.regs[a], U32.dtype).view(np.uint16).reshape(8, 8).T.ravel().view(np.uint32)

    return step
