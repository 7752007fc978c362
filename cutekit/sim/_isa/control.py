"""Register budgets, launch control, hints, traps and printf."""

import functools
import re
import struct

import numpy as np

from cutekit.sim._decode import Instruction, Step, Waiting, instruction
from cutekit.sim._errors import SimulationError
from cutekit.sim._isa import places
from cutekit.sim._isa.copies import deliver
from cutekit.sim._values import ALL, TYPES, members
from cutekit.sim._warp import Warp

_DSL_ASSERTION = re.compile(r"\nLocation: .*\nAssertion Error:(.*)", re.S)  # what it prints before it traps
_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(l*)h*([diuxXocfFeEgGsp%])")


@instruction(
    "prefetch",
    "prefetchu",
    "cp.async.bulk.prefetch",
    "applypriority",
    "discard",
    "nanosleep",
    "pmevent",
    "griddepcontrol",  # Launches run one after another.
)
def _hint(i: Instruction) -> Step:
    i.qualifiers.clear()
    return lambda w: None


@instruction("createpolicy")
def _cache_policy(i: Instruction) -> Step:
    i.qualifiers.clear()
    d = i.target()
    return lambda w: w.regs.__setitem__(d, 0)


@instruction("trap", "brkpt")
def _trap(i: Instruction) -> Step:
    def step(w: Warp) -> None:
        raise SimulationError("The kernel trapped, as it does when an assertion fails.", kind="assertion")

    return step


@instruction("setmaxnreg")
def _set_register_limit(i: Instruction) -> Step:
    i.need("inc", "dec")
    i.together()
    i.type()
    count = i.constant(0)

    def step(w: Warp) -> Waiting:
        warps = w.cta.warps
        pool = w.grid.registers_per_thread * len(warps)
        while sum(other.register_limit for other in warps) - w.register_limit + count > pool:
            yield w.cta.registers_freed
        w.register_limit = count
        w.cta.registers_freed.wake()

    return step


@instruction("clusterlaunchcontrol.try_cancel.async")
def _try_cancel(i: Instruction) -> Step:
    i.ignore("mbarrier::complete_tx::bytes", "b128")
    to_all, space, answer, barrier = i.take("multicast::cluster::all"), i.space(), i.address(0), i.address(1)

    def step(w: Warp) -> None:
        for answer_at, barrier_at in w.each(answer(w), barrier(w)):
            unstarted = w.grid.unstarted
            data = np.array((*unstarted.popleft(), 1) if unstarted else (ALL, ALL, ALL, 0), np.uint32).view("V16")
            (_, offset), (_, barrier_offset) = (places.shared_cta(w, space, at) for at in (answer_at, barrier_at))
            for cta in w.cta.cluster.ctas if to_all else [w.cta]:
                deliver(w, cta, np.array([offset // 16]), data.copy, cta.mbarrier(barrier_offset, w.clock))

    return step


@instruction("clusterlaunchcontrol.query_cancel")
def _query_cancel(i: Instruction) -> Step:
    query = i.need("is_canceled", "get_first_ctaid", *(f"get_first_ctaid::{axis}" for axis in "xyz"))
    i.ignore("v4", "pred", "b32", "b128")
    targets, answer = i.targets(), i.source(1, TYPES["b128"])
    first = "xyz".index(query[-1]) if "::" in query else 0

    def step(w: Warp) -> None:
        words = [w.regs[answer] >> 32 * k & ALL for k in range(4)]
        for d, word in zip(targets, [ALL * words[3]] if query == "is_canceled" else words[first:], strict=False):
            w.regs[d] = word

    return step


@instruction("call")
def _call(i: Instruction) -> Step:
    i.ignore("uni")
    if i.operands[0] == "__assertfail":
        return _failed_assertion(i)
    if i.operands[1:2] != ["vprintf"]:
        raise i.unsupported("calls to functions other than printf and assert")
    result, (text, values) = i.target(), i.sources(2)

    def step(w: Warp) -> None:
        for lane, (text_at, values_at) in zip(members(w.mask), w.each(w.regs[text], w.regs[values]), strict=True):
            printed = _format(w, int(lane), text_at, values_at)
            if failed := _DSL_ASSERTION.fullmatch(printed):
                raise _assertion_error(int(lane), failed[1])
            print(printed, end="")
        w.regs[result] = 0

    return step


def _failed_assertion(i: Instruction) -> Step:
    text, *_ = i.sources(1)

    def step(w: Warp) -> None:
        lane = int(members(w.mask)[0])
        raise _assertion_error(lane, _string(w, lane, w.one(w.regs[text])))

    return step


def _assertion_error(lane: int, text: str) -> SimulationError:
    return SimulationError(
        f"An assertion failed in lane {lane}: {text.strip() or 'it has no message'}", kind="assertion"
    )


def _data(w: Warp, lane: int, address: int) -> bytes:
    memory, base = places.memory_at(w, "generic", address)
    return memory.data[lane * memory.pitch :][address - base : memory.end].tobytes()


def _string(w: Warp, lane: int, address: int) -> str:
    return _data(w, lane, address).partition(b"\0")[0].decode(errors="replace")


def _format(w: Warp, lane: int, text_at: int, values_at: int) -> str:
    data, string = functools.partial(_data, w, lane), functools.partial(_string, w, lane)
    used = 0

    def convert(found: re.Match[str]) -> str:
        nonlocal used
        flags, long, kind = found.groups()
        if kind == "%":
            return "%"
        code = "d" if kind in "fFeEgG" else "Q" if kind in "sp" else ("iq" if kind in "di" else "IQ")[bool(long)]
        size = struct.calcsize(code)
        used += -used % size + size
        (value,) = struct.unpack_from(code, data(values_at), used - size)
        return hex(value) if kind == "p" else f"%{flags}{kind}" % (string(value) if kind == "s" else value)

    return _CONVERSION.sub(convert, string(text_at))
