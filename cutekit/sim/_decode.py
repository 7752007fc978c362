"""Turns one statement into a function of a warp.

To add an instruction, write a decoder in `_isa/`:

    @instruction("brev")
    def _brev(i: Instruction) -> Step:
        ...

A decoder runs once for each statement. It takes the qualifiers that it understands, since any left over are an
error, and asks for its operands, which it gets as indices into `warp.regs`. It returns the step that runs each time.
Arithmetic may ignore `warp.mask`: the warp restores lanes that did not take part. A step that can block is a
generator, and yields the `Signal` that it waits for.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from cutekit.sim._errors import Unsupported
from cutekit.sim._ptx import Address, Scope, Statement
from cutekit.sim._values import ALL, TYPES, U32, U64, Type, Value

if TYPE_CHECKING:
    from cutekit.sim._sync import Signal
    from cutekit.sim._warp import Warp

Step: TypeAlias = Callable[["Warp"], Any]
Waiting: TypeAlias = Iterator["Signal"]  # what a step that can block returns
Decoder: TypeAlias = Callable[["Instruction"], Step]

_DECODERS: dict[str, list[tuple[Collection[str], Decoder]]] = defaultdict(list)
_SPACES = {"shared::cta": "shared", "param::entry": "param", "param::func": "param", "const": "global"}


def instruction(*names: str, types: Collection[str] = ()) -> Callable[[Decoder], Decoder]:
    """Registers a decoder for opcodes that start with one of `names`, and that end in one of `types` if given."""

    def register(decoder: Decoder) -> Decoder:
        for name in names:
            _DECODERS[name].append((types, decoder))
        return decoder

    return register


class Slots:
    """The layout of a kernel's register file. Constants and special registers have slots too."""

    def __init__(self) -> None:
        self.initial: list[Value] = []
        self.bits: list[int] = []
        self.symbols: dict[str, int] = {}  # special registers and variables, whose values each warp fills in
        self._known: dict[object, int] = {}

    def constant(self, value: int) -> int:
        return self._slot(value, value, 0)

    def named(self, name: str, scope: Scope) -> int:
        for owner in scope.outward():
            if bits := owner.registers.get(name) or owner.registers.get(name.rstrip("0123456789") + "<"):
                return self._slot((owner, name), 0 if bits == 1 else 2**bits - 1, bits)  # all ones: NaN in any format
        self.symbols[name] = self._slot(name, 0, 0)
        return self.symbols[name]

    def _slot(self, key: object, value: int, bits: int) -> int:
        if key not in self._known:
            self._known[key] = len(self.initial)
            self.initial.append(value)
            self.bits.append(bits)
        return self._known[key]


class Instruction:
    """A statement being decoded. It notes which registers the decoder reads and writes."""

    def __init__(self, statement: Statement, slots: Slots, following: Statement | None = None) -> None:
        self.statement, self.following = statement, following
        self.operands = statement.operands
        self.slots = slots
        self.name = ""
        self.qualifiers = statement.opcode.split(".")
        self.reads: list[int] = []
        self.writes: list[int] = []
        self.lanes: int | None = None  # the slot of the mask of lanes that must run this together
        self.fills_later = False  # whether its registers get their values only at a later wait
        self.shared_bytes = 16  # the narrowest access that it can make to shared memory

    def decode(self) -> Step:
        parts = self.qualifiers
        for length in range(len(parts), 0, -1):
            self.name, self.qualifiers = ".".join(parts[:length]), parts[length:]
            for types, decoder in _DECODERS.get(self.name, ()):
                if not types or parts[-1] in types:
                    return self._decode_with(decoder)
        raise self.unsupported(f"the instruction {self.statement.opcode}")

    def _decode_with(self, decoder: Decoder) -> Step:
        try:
            step = decoder(self)
        except (LookupError, ValueError) as error:
            raise self.unsupported(f"this form of {self.name}") from error
        if self.qualifiers:
            raise self.unsupported(f"the qualifier .{self.qualifiers[0]}")
        return step

    def unsupported(self, what: str) -> Unsupported:
        return Unsupported(f"The simulator does not know {what}.\n  {self.statement}")

    def take(self, *options: str) -> str:
        """Removes and returns the first qualifier that is one of `options`; empty if there is none."""
        for qualifier in self.qualifiers:
            if qualifier in options:
                self.qualifiers.remove(qualifier)
                return qualifier
        return ""

    def need(self, *options: str) -> str:
        if taken := self.take(*options):
            return taken
        raise self.unsupported(f"{self.name} without one of .{', .'.join(options)}")

    def ignore(self, *options: str) -> None:
        """Removes qualifiers that change nothing here. An option that ends in `::` stands for its whole family."""
        self.qualifiers = [q for q in self.qualifiers if q not in options and q.partition(":")[0] + "::" not in options]

    def numbers(self, pattern: str) -> list[int]:
        """Takes a qualifier such as `m64n8k16` and returns the groups of `pattern`; empty if there is none."""
        for qualifier in self.qualifiers:
            if found := re.fullmatch(pattern, qualifier):
                self.qualifiers.remove(qualifier)
                return [int(group) for group in found.groups()]
        return []

    def type(self) -> Type:
        return TYPES[self.need(*TYPES)]

    def space(self) -> str:
        """One of global, shared, shared::cluster, local, param and generic."""
        space = self.take("global", "shared", "shared::cluster", "local", "param", *_SPACES)
        return _SPACES.get(space, space) or "generic"

    def together(self, operand: int | None = None) -> None:
        """Makes the lanes in that operand's mask, or the whole warp, meet before they run this."""
        self.ignore("sync", "aligned")
        self.lanes = self.slots.constant(ALL) if operand is None else self.source(operand)

    def source(self, operand: int, kind: Type = U32) -> int:
        return self.sources(operand, kind)[0]

    def sources(self, operand: int, kind: Type = U32) -> list[int]:
        return [self.read(name, kind) for name in self.names(operand)]

    def predicate(self, operand: int) -> tuple[int, int]:
        """A predicate that may be negated: its slot, and what to XOR its value with."""
        (name,) = self.names(operand)
        return self.read(name.lstrip("!"), TYPES["pred"]), ALL if name[0] == "!" else 0

    def target(self, operand: int = 0) -> int:
        return self.targets(operand)[0]

    def targets(self, operand: int = 0) -> list[int]:
        return [self.write(name) for name in self.names(operand)]

    def constant(self, operand: int) -> int:
        (name,) = self.names(operand)
        return int(name.rstrip("U"), 0)

    def address(self, operand: int) -> Callable[["Warp"], Value]:
        """A function that gives the operand's address in each lane."""
        place = self.operands[operand]
        if not isinstance(place, Address):
            raise self.unsupported(f"{self.name} without an address in operand {operand}")
        base = self.read(place.base, U64)
        if not place.offset:
            return lambda w: w.regs[base]
        wrap = 2 ** (self.slots.bits[base] or 64) - 1
        offset = place.offset & wrap
        return lambda w: w.regs[base] + offset & wrap

    def names(self, operand: int) -> list[str]:
        if operand >= len(self.operands) or isinstance(names := self.operands[operand], Address):
            raise self.unsupported(f"{self.name} with these operands")
        return self.statement.scope.vectors.get(names, [names]) if isinstance(names, str) else names

    def read(self, name: str, kind: Type = U32) -> int:
        if name[0] in "-0123456789":
            return self.slots.constant(_literal(name, kind))
        slot = self.slots.named(name, self.statement.scope)
        self.reads.append(slot)
        return slot

    def write(self, name: str) -> int:
        slot = self.slots.named(name, self.statement.scope)
        if self.slots.bits[slot]:
            self.writes.append(slot)
        elif name != "_":
            raise self.unsupported(f"the register {name}")
        return slot


def bit_set(slots: Iterable[int]) -> int:
    bits = 0
    for slot in slots:
        bits |= 1 << slot
    return bits


def _literal(text: str, kind: Type) -> int:
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    if kind.name in ("f32", "f64"):
        return int.from_bytes(struct.pack("<f" if kind.bits == 32 else "<d", float(text)), "little")
    value = int(text.rstrip("U"), 0)
    return ALL * bool(value) if kind.name == "pred" else value % 2**kind.bits
