"""The proxy fence between ordinary loads of a stage and the copy that refills it.

An mbarrier's arrive does not wait for the warp's loads, so TMA could overwrite what they have yet to read. Every
release of a stage therefore starts with a fence. A fence takes time, so once the kernel has been traced, and every use
of the stages' addresses is known, those that guard nothing are taken out again.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import cutlass
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

_FENCE = "fence.proxy.async.shared::cta;"
_ASYNCHRONOUS = re.compile(r"wgmma\.mma_async|tcgen05\.(mma|cp)|cp\.(reduce\.)?async")
_LOAD = re.compile(r"\bld\.|ldmatrix")


@dataclass
class Ring:
    """What the kernel that is being traced does with one pipeline."""

    tile_addresses: list[ir.Value] = field(default_factory=list)
    word_addresses: list[ir.Value] = field(default_factory=list)
    copies_words: bool = False  # whether a bulk copy fills side words; cp.async and stores need no fence
    fences: list[Any] = field(default_factory=list)

    def fence(self) -> None:
        self.fences.append(llvm.inline_asm(None, [], _FENCE, "~{memory}", has_side_effects=True))


_rings: dict[ir.Context, dict[int, Ring]] = {}


def ring_at(offset: int) -> Ring:
    """That of the pipeline whose barriers are at `offset`."""
    if ir.Context.current not in _rings:
        cutlass.cutlass_dsl.CuTeDSL._get_dsl().register_trace_finalize_hook(_thin_fences)
    return _rings.setdefault(ir.Context.current, {}).setdefault(offset, Ring())


def _thin_fences(_dsl: Any, module: ir.Module, _name: str) -> None:
    for ring in _rings.pop(module.context, {}).values():
        uses = _ordinary_uses(ring.tile_addresses + ring.word_addresses * ring.copies_words)
        for fence in ring.fences:
            if not uses:
                fence.operation.erase()
            elif all(_LOAD.search(_text(use)) for use in uses):
                _settle(fence.operation, uses)


def _ordinary_uses(addresses: list[ir.Value]) -> set[ir.Operation]:
    """Where the addresses end up, other than in tensor cores and copies. Whatever is unknown counts."""
    seen, ordinary, pending = set(), set(), list(addresses)
    while pending:
        for use in pending.pop().uses:
            if (op := use.owner.operation) in seen:
                continue
            seen.add(op)
            if op.name.startswith("arith.") or _text(op).startswith("mov."):
                pending += op.results
            elif _LOAD.search(_text(op)) or not _ASYNCHRONOUS.search(_text(op)):
                ordinary.add(op)
    return ordinary


def _settle(fence: ir.Operation, loads: set[ir.Operation]) -> None:
    """Drops a fence that follows another, or moves it ahead of a wait for wgmma, in whose shadow it then runs."""
    before = [op.operation for op in fence.block.operations]
    for op in reversed(before[: before.index(fence)]):
        if op in loads or len(op.regions):
            return
        if _text(op) == _FENCE:
            fence.erase()
            return
        if _text(op).startswith("wgmma.wait_group"):
            fence.move_before(op)
            return


def _text(op: ir.Operation) -> str:
    return op.attributes["asm_string"].value if op.name == "llvm.inline_asm" else ""
