"""Which tensors a traced kernel may write to, found by following each one's address through the IR."""

import re
from typing import Any

from cutlass._mlir import ir

_WRITES = re.compile(r"\b(st|red|atom|multimem\.(st|red))\.|\bcp\.\S*\.global\.shared|\btensormap\.replace")
_LOADS = re.compile(r"\b(ld|ldu|prefetch|cp)\.")
_READS = ("llvm.load", "cute.memref.load", "cute.print", "cute.prefetch", "gpu.printf")
_MAY_WRITE = ("atom", "store", "call", ".red")
_CARRIERS = ("scf.for", "scf.while", "scf.yield", "scf.condition")
_NO_ADDRESS = re.compile(r"^!cute\.(layout|shape|stride)|\brmem\b")


def may_write(address: Any) -> bool:
    """Whether anything but a load uses this address or descriptor, or one that is worked out from it.

    An address that goes where it cannot be followed, such as into `Registers`, counts as written to.
    """
    values, seen = [address], set()
    while values:
        for use in values.pop().uses:
            if (derived := _derived(use.owner.operation, use.operand_number)) is None:
                return True
            for value in derived:
                value = ir.Value(value if isinstance(value, ir.Value) else value.value)  # The DSL wraps its own types.
                if value not in seen and not _NO_ADDRESS.search(str(value.type)):
                    seen.add(value)
                    values.append(value)
    return False


def _derived(op: ir.Operation, operand: int) -> list[Any] | None:
    """The values that an operation works out from one of its operands, or None if it may write through it."""
    if op.name == "cute.copy":  # Its operands are the atom, the source and the target.
        return None if operand > 1 else []
    if op.name == "llvm.inline_asm":
        text = ir.StringAttr(op.attributes["asm_string"]).value
        if _WRITES.search(text):
            return None
        if _LOADS.search(text):
            return []
    if op.name in _CARRIERS:  # What the DSL's own loops and branches carry comes last, in the same order everywhere.
        owner, from_end = op if len(op.regions) else op.parent, len(op.operands) - operand
        lists = [list(owner.results), *(list(region.blocks[0].arguments) for region in owner.regions)]
        return [values[-from_end] for values in lists if len(values) >= from_end]
    if op.name.startswith(_READS):
        return []
    return None if not op.results or any(word in op.name for word in _MAY_WRITE) else list(op.results)
