"""Hopper's warpgroup MMA.

Each warp computes its 16 rows when it issues the instruction: any use of the
operands or the accumulators before `wgmma.wait_group` is reported, so no later moment could give a different result.
A wgmma is over only once all four warps have issued it. That is why one thread may release a stage for all of them.
"""

import dataclasses

import numpy as np

from cutekit.sim import _floats
from cutekit.sim._advice import WGMMA
from cutekit.sim._cta import Cta
from cutekit.sim._decode import Instruction, Step, Waiting, bit_set, instruction
from cutekit.sim._errors import SimulationError, Unsupported
from cutekit.sim._floats import FORMATS
from cutekit.sim._isa import places
from cutekit.sim._isa.fragments import K_BYTES, Fragment, SharedMatrix
from cutekit.sim._order import ASYNC, Clock, join, stamp, tick_of
from cutekit.sim._sync import Signal
from cutekit.sim._values import PRED, U64, Array, Type
from cutekit.sim._warp import Warp
from cutekit.tensormap._transfer import CHUNK

_WARPS, _ROWS = 4, 16
_SWIZZLE_BYTES = (0, 128, 64, 32)
_FP8_FRACTION_BITS = 13
_IN_FLIGHT = (
    "accumulator-in-flight",
    "An accumulator is read too early: its wgmma may still be running.",
    "Commit the wgmma, and wait with a wgmma.wait_group (cute.nvgpu.warpgroup.wait_group) that covers it before the "
    "read. The PTX manual leaves this undefined; ptxas may repair it, by running every wgmma alone.",
)


@dataclasses.dataclass
class _Product:
    """A wgmma that some of the four warps have issued."""

    b: SharedMatrix
    b_values: Array
    clock: Clock
    warps: int = 0


class _Warpgroup(Signal):
    def __init__(self, cta: Cta, index: int) -> None:
        super().__init__(cta.grid, f"the other warps of warpgroup {index} to issue the same wgmma")
        if len(cta.warps) < _WARPS * (index + 1):
            raise SimulationError(f"wgmma needs four whole warps, and warpgroup {index} has {len(cta.warps) % _WARPS}.")
        self.actor = cta.actors.add(f"a wgmma of warpgroup {index} of {cta.name}", WGMMA)
        self.fenced = [False] * _WARPS
        self.issued = [0] * _WARPS
        self.groups: list[list[int]] = [[] for _ in range(_WARPS)]  # each warp's count of wgmmas at each commit
        self.open: dict[int, _Product] = {}
        self.over: dict[int, Clock] = {}  # what waiting for each wgmma tells a warp
        self.awaited = [0] * _WARPS
        self.handed_on: dict[int, Array] = {}  # each warp's sums, between two wgmmas that follow each other


def _warpgroup(w: Warp) -> tuple[_Warpgroup, int]:
    index, rank = divmod(w.index, _WARPS)
    if index not in w.cta.warpgroups:
        w.cta.warpgroups[index] = _Warpgroup(w.cta, index)
    return w.cta.warpgroups[index], rank


def _swizzle(descriptor: int) -> tuple[int, str]:
    if descriptor >> 49 & 7:
        raise Unsupported("The simulator does not model the base offset of a matrix descriptor.")
    return _SWIZZLE_BYTES[descriptor >> 62], "16B"


@instruction("wgmma.mma_async")
def _multiply(i: Instruction) -> Step:
    i.together()
    (n,) = i.numbers(r"m64n(\d+)k\d+") or [0]
    d_kind, a_kind, b_kind = i.type(), i.type(), i.type()
    a_in_registers = isinstance(i.operands[1], list)
    options = [i.constant(k) for k in range(4, len(i.operands))]
    negates = a_kind.is_float and options[0] * options[1] < 0
    a_k_major, b_k_major = (not transposed for transposed in [0, 0, *options[2:]][-2:])
    accumulator = Fragment(d_kind, _ROWS, n, accumulator=True)
    a_fragment = Fragment(a_kind, _ROWS, 8 * K_BYTES // a_kind.bits)
    d, a_slots, b_slot, adds = i.sources(0), i.sources(1, U64), i.source(2, U64), i.source(3, PRED)
    if len(i.targets()) != accumulator.registers:
        raise i.unsupported("this shape of wgmma")
    truncates = a_kind.bits == 8 and d_kind.name == "f32"
    i.fills_later, filled, hands_on = True, bit_set(d), d_kind.bits == 32 and _is_continued(i)

    def step(w: Warp) -> None:
        w.require_all_lanes()
        regs, descriptor = w.regs, w.same(w.regs[b_slot])
        event, b = _issue(w, SharedMatrix(descriptor, _swizzle(descriptor), b_kind, b_k_major, n))
        if a_in_registers:
            a = a_fragment.matrix([regs[slot] for slot in a_slots])
        else:
            descriptor = w.same(regs[a_slots[0]])
            operand = SharedMatrix(descriptor, _swizzle(descriptor), a_kind, a_k_major, _ROWS, w.index % _WARPS * _ROWS)
            chunks = operand.chunks(w.cta)
            w.cta.history.read(chunks, CHUNK // w.cta.shared.granule, event, w.clock, ASYNC)
            places.check_swizzle(w, w.cta, chunks, operand.swizzle)
            a = operand.read(w.cta)
        a = -a if negates else a
        group, rank = _warpgroup(w)
        addend = group.handed_on.pop(rank, None)
        if not regs[adds]:
            addend = np.zeros((1, 1), a.dtype)
        elif addend is None:
            addend = accumulator.matrix([regs[slot] for slot in d])
        sums = _fp8_sum(a, b, addend, a_kind, b_kind) if truncates else _floats.matmul(a, b) + addend
        if hands_on:
            group.handed_on[rank] = sums
            return
        accumulator.assign(regs, d, sums)
        if w.grid.options.check_races:
            w.unfilled.add((WGMMA, tick_of(event)), filled, *_IN_FLIGHT, event)

    return step


def _is_continued(i: Instruction) -> bool:
    """Whether the very next statement is a like wgmma into the same registers, which need not be filled in between."""
    now, then = i.statement, i.following
    return bool(
        then
        and not then.guard
        and (then.opcode, then.scope, then.operands[:1]) == (now.opcode, now.scope, now.operands[:1])
    )


def _fp8_sum(a: Array, b: Array, addend: Array, a_kind: Type, b_kind: Type) -> Array:
    """`a @ b + addend` as Hopper sums FP8: each term, and then the sum, is cut off 13 bits below the largest."""
    a, b = a.T[:, :, None], np.ascontiguousarray(b)[:, None, :]
    largest = (_exponents(a, a_kind.name) + _exponents(b, b_kind.name)).max(0)
    shift = _FP8_FRACTION_BITS - np.maximum(largest, _exponents(addend, "f32")).clip(-100)
    scale = np.ldexp(np.float32(1), shift)
    terms = a * b
    terms *= scale
    total = (np.trunc(terms, out=terms).sum(0) + np.trunc(addend * scale)) / scale
    return (total.view(np.uint32) & 2**32 - 2 ** (23 - _FP8_FRACTION_BITS)).view(np.float32)


def _exponents(values: Array, name: str) -> Array:
    """The exponents with which the format stores them. That of zero is so low that it never counts."""
    return np.where(values, np.maximum(np.frexp(values)[1] - 1, FORMATS[name].min_exponent), -1000).astype(np.int16)


def _issue(w: Warp, b: SharedMatrix) -> tuple[int, Array]:
    """Enters this warp's share of the warpgroup's next wgmma. Returns its stamp, and B as K by N."""
    group, rank = _warpgroup(w)
    if not group.fenced[rank]:
        raise SimulationError("The warp's first wgmma comes before any wgmma.fence (cute.nvgpu.warpgroup.fence).")
    group.issued[rank] = tick = group.issued[rank] + 1
    event, cta = stamp(group.actor, tick, w.at), w.cta
    chunks, width = b.chunks(cta), CHUNK // cta.shared.granule
    if product := group.open.get(tick):
        if product.b != b:
            raise SimulationError("The warps of a warpgroup give one wgmma different B operands; they must agree.")
        cta.history.check_read(chunks, width, w.clock, ASYNC, event)
        join(product.clock, w.release())
    else:
        cta.history.read(chunks, width, event, w.clock, ASYNC)
        places.check_swizzle(w, cta, chunks, b.swizzle)
        group.open[tick] = product = _Product(b, b.read(cta).T, w.release())
    product.warps += 1
    if product.warps == _WARPS:
        clock = group.over[tick] = group.open.pop(tick).clock
        clock[:, group.actor] = stamp(group.actor, tick)
        clock[0, 0] = cta.occupy("tensor cores", f"warpgroup {w.index // _WARPS}", clock.item(0), b.rows // 2)
        group.wake()
    return event, product.b_values


@instruction("wgmma.fence")
def _fence(i: Instruction) -> Step:
    i.together()

    def step(w: Warp) -> None:
        group, rank = _warpgroup(w)
        group.fenced[rank] = True

    return step


@instruction("wgmma.commit_group")
def _commit(i: Instruction) -> Step:
    i.together()

    def step(w: Warp) -> None:
        group, rank = _warpgroup(w)
        group.groups[rank].append(group.issued[rank])

    return step


@instruction("wgmma.wait_group")
def _wait(i: Instruction) -> Step:
    i.together()
    pending = i.constant(0)

    def step(w: Warp) -> Waiting:
        group, rank = _warpgroup(w)
        tick = group.groups[rank][-1 - pending] if len(group.groups[rank]) > pending else 0
        if tick <= group.awaited[rank]:
            return
        while tick not in group.over:
            yield group
        w.acquire(group.over[tick], "wgmma")
        w.unfilled.drop(*((WGMMA, over + 1) for over in range(group.awaited[rank], tick)))
        group.awaited[rank] = tick
        oldest = min(group.awaited)
        group.over = {later: clock for later, clock in group.over.items() if later > oldest}

    return step
