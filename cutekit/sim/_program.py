"""A kernel as basic blocks of decoded steps, with what divergent lanes need to know about them."""

import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field

from cutekit.sim import _isa  # noqa: F401 (registers the decoders)
from cutekit.sim._decode import Instruction, Slots, Step, bit_set
from cutekit.sim._errors import Unsupported
from cutekit.sim._memory import SHARED_START
from cutekit.sim._ptx import Entry, Statement, Variable
from cutekit.sim._values import ALL, PRED


@dataclass(eq=False)
class Block:
    """Steps that always run one after another, then a choice of the next block. Sets of registers are bit masks."""

    first: int  # the index of its first statement
    lanes: int | None = None  # the slot of the mask of lanes that must meet before it starts
    steps: list[tuple[int, Step]] = field(default_factory=list)  # each with its statement's index
    last_step: tuple[int, Step] | None = None  # a generator, which may block
    guard: tuple[int, int] | None = None  # Lanes with `regs[slot] ^ flip` set take exits[1], and the rest exits[0].
    selector: int | None = None  # the slot that picks among the exits
    exits: list["Block"] = field(default_factory=list)  # none for the block in which lanes exit
    reads: int = 0  # before it writes them
    writes: int = 0
    live: int = 0  # the registers whose values matter at its start
    touches: int = 0  # the registers in `flow`
    flow: list[tuple[int, list[int], list[int], bool]] = field(default_factory=list)  # index, reads, writes, is a move
    order: int = 0  # Of two groups of lanes, the one at the lower order runs first, and so catches up.

    def note(self, reads: Iterable[int], writes: Iterable[int] = ()) -> None:
        self.reads |= bit_set(reads) & ~self.writes
        self.writes |= bit_set(writes)


class Program:
    """One kernel, decoded."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.statements = entry.statements
        self.cluster = (*entry.directives.get("reqnctapercluster", ()), 1, 1, 1)[:3]  # unless the launch gives one
        self.slots = Slots()
        self.granule = 16  # Races in shared memory are tracked in cells of this many bytes.
        self.block_of: dict[int, Block] = {}  # of each statement that is no branch
        self._operands: dict[int, tuple[list[int], list[int]]] = {}
        self.offsets: dict[str, int] = {}
        self.parameters = [v for v in entry.variables if v.space == "param"]
        self._lay_out(self.parameters, 0)
        self.local_bytes = self._lay_out([v for v in entry.variables if v.space == "local"], 0)
        shared = [v for v in entry.variables if v.space == "shared"]
        self.dynamic_start = self._lay_out(sorted(shared, key=lambda v: not v.size), SHARED_START)
        self._end = Block(len(self.statements))
        self._labelled = {self._end.first: self._end}
        self.start = self._build()
        _analyse(self.start)

    def pack(self, values: list[bytes]) -> bytes:
        """The parameter space, from each parameter's bytes."""
        data = b""
        for parameter, value in zip(self.parameters, values, strict=True):
            data = data.ljust(self.offsets[parameter.name], b"\0") + value
        return data + bytes(-len(data) % 16)

    def registers_of(self, index: int) -> tuple[int, int]:
        """The registers that a statement reads, and those that it writes."""
        reads, writes = self._operands[index]
        return bit_set(reads), bit_set(writes)

    def _lay_out(self, variables: list[Variable], at: int) -> int:
        for variable in variables:
            self.offsets[variable.name] = at = at + -at % variable.alignment
            at += variable.size
        return at

    def _build(self) -> Block:
        for scope in {outer for statement in self.statements for outer in statement.scope.outward()}:
            for index in scope.labels.values():
                self._labelled.setdefault(index, Block(index))
        start = block = Block(0)
        for index, statement in enumerate(self.statements):
            if index in self._labelled:
                block = _follow(block, self._labelled[index])
            i = Instruction(statement, self.slots, *self.statements[index + 1 : index + 2])
            after = None
            if statement.guard:  # `@p op` becomes a branch around `op`
                predicate = i.read(statement.guard.lstrip("!"), PRED)
                block.note([predicate])
                block.guard = predicate, ALL * (statement.guard[0] == "!")
                after = Block(index + 1)
                block.exits = [after, Block(index)]
                block = block.exits[1]
            if statement.opcode.partition(".")[0] in ("bra", "brx", "ret", "exit"):
                self._branch(block, i)
                block = after or Block(index + 1)
            else:
                block = self._append(block, index, i)
                block = _follow(block, after) if after else block
        _follow(block, self._end)
        return start

    def _append(self, block: Block, index: int, i: Instruction) -> Block:
        step = i.decode()
        self.granule = min(self.granule, i.shared_bytes)
        if i.lanes is not None:
            block = _follow(block, Block(index, i.lanes))
        elif i.name.startswith("mbarrier.arrive"):  # Uses of registers, which are seen at a block's end, come first.
            block = _follow(block, Block(index))
        block.note(i.reads, i.writes)
        self.block_of[index], self._operands[index] = block, (i.reads, i.writes)
        if not i.fills_later:
            block.flow.append((index, i.reads, i.writes, i.name in ("mov", "selp")))
            block.touches |= bit_set(i.reads + i.writes)
        if inspect.isgeneratorfunction(step):
            block.last_step = index, step
            return _follow(block, Block(index + 1))
        block.steps.append((index, step))
        return block

    def _branch(self, block: Block, i: Instruction) -> None:
        opcode = i.statement.opcode
        if opcode.startswith("bra"):
            block.exits = [self._find(i.names(0)[0], i.statement)]
        elif opcode.startswith("brx"):
            block.selector = i.source(0)
            block.note([block.selector])
            block.exits = [self._find(label, i.statement) for label in self.entry.branch_targets[i.names(1)[0]]]
        else:
            block.exits = [self._end]

    def _find(self, label: str, statement: Statement) -> Block:
        for scope in statement.scope.outward():
            if label in scope.labels:
                return self._labelled[scope.labels[label]]
        raise Unsupported(f"There is no label {label}.\n  {statement}")


@functools.lru_cache(maxsize=32)
def program_of(entry: Entry) -> Program:
    return Program(entry)


def _follow(block: Block, after: Block) -> Block:
    block.exits = [after]
    return after


def _analyse(start: Block) -> None:
    """Skips empty blocks, orders the rest so that branches come before their joins, and finds live registers."""
    finished: list[Block] = []
    seen = {start}
    path = [(start, _exits_of(start))]
    while path:
        block, exits = path[-1]
        if not exits:
            finished.append(path.pop()[0])
        elif (after := exits.pop()) not in seen:
            seen.add(after)
            path.append((after, _exits_of(after)))
    for order, block in enumerate(reversed(finished)):
        block.order = order
    changed = True
    while changed:
        changed = False
        for block in finished:
            live = block.reads
            for after in block.exits:
                live |= after.live & ~block.writes
            changed |= live != block.live
            block.live = live


def _exits_of(block: Block) -> list[Block]:
    for k, after in enumerate(block.exits):
        # Only forward jumps are skipped, so that an empty loop keeps a block.
        while not (after.steps or after.last_step) and len(after.exits) == 1 and after.exits[0].first >= after.first:
            if after.selector is not None or after.exits[0] is after:
                break
            after = after.exits[0]
        block.exits[k] = after
    return sorted(block.exits, key=lambda after: after.first)
