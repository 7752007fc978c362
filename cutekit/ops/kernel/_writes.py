"""Which tensors a traced kernel may write to, found by following each one's address through the IR."""

import re
from typing import Any

from cutlass._mlir import ir

_WRITES = re.compile(r"\b(st|red|atom|multimem\.(st|red))\.|\bcp\.\S*\.global\.shared|\btensormap\.replace")
_LOADS = re.compile(r"\b(ld|ldu|prefetch|cp)\.")
_READS = ("llvm.load", "cute.memref.load", "cute.print", "cute.prefetch", "gpu.printf")
_MAY_WRITE = ("atom", "store", "call", "red", "scf.")


def may_write(address: Any) -> bool:
    """Whether anything but a load uses this address or descriptor, or one that is worked out from it.

    An address that goes where it cannot be followed, such as into `Registers`, counts as written to.
    """
    values, seen = [address], set()
    while values:
        for use in values.pop().uses:
            op = use.owner.operation
            if op.name == "cute.copy":  # Its operands are the atom, the source and the target.
                if use.operand_number > 1:
                    return True
            elif op.name == "llvm.inline_asm" and _WRITES.search(_text(op)):
                return True
            elif op.name.startswith(_READS) or op.name == "llvm.inline_asm" and _LOADS.search(_text(op)):
                continue
            elif not op.results or any(word in op.name for word in _MAY_WRITE):
                return True
            elif op not in seen:
                seen.add(op)
                values += op.results
    return False


def _text(op: ir.Operation) -> str:
    return ir.StringAttr(op.attributes["asm_string"]).value
