"""Reads PTX text into kernels, variables and statements. It knows the grammar, and no instruction."""

import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

from cutekit.sim._errors import Site, Unsupported

CALLED_FROM = " <- "  # In a `.file`, the lines that called this one follow the path, each after this mark.
BUFFER = "cutekit.buffer"  # A comment that starts so is read as an instruction, which names a buffer.


class Address(NamedTuple):
    """`[base+offset]`, or `[base, {coords}]` for a tensor map."""

    base: str
    offset: int
    coords: list[str]


Operand: TypeAlias = str | list[str] | Address  # a list is `{a, b}`, `(a, b)` or `a|b`


class Variable(NamedTuple):
    space: str
    name: str
    alignment: int
    size: int  # 0 for dynamic shared memory
    data: bytes


@dataclass(eq=False)
class Scope:
    """A pair of braces. Inline assembly reuses the same names in each of its scopes."""

    parent: "Scope | None" = None
    labels: dict[str, int] = field(default_factory=dict)  # to the index of the next statement
    registers: dict[str, int] = field(default_factory=dict)  # to the width in bits; `%r<9>` is kept as `%r<`
    vectors: dict[str, list[str]] = field(default_factory=dict)  # to the registers that are their elements

    def outward(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


class Source(NamedTuple):
    """The Python behind a statement. `file` is empty if the PTX does not say."""

    file: str = ""
    line: int = 0
    callers: tuple[str, ...] = ()

    @property
    def brief(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


class Statement(NamedTuple):
    guard: str  # such as "!%p1", or empty
    opcode: str
    operands: list[Operand]
    scope: Scope
    text: str
    line: int
    source: Source

    def site(self, role: str, actor: str) -> Site:
        text = re.sub(r"\{([^,}]+),[^}]{40,},([^,}]+)\}", r"{\1, ...,\2}", " ".join(self.text.split()))
        return Site(role, actor, *self.source, self.line, text)

    def __str__(self) -> str:
        return self.site("", "").place


@dataclass(eq=False)
class Entry:
    """One kernel."""

    name: str
    variables: list[Variable]  # its parameters, in order, and all else that it can name
    directives: dict[str, tuple[int, ...]]  # such as {"reqntid": (128, 1, 1)}
    statements: list[Statement] = field(default_factory=list)
    branch_targets: dict[str, list[str]] = field(default_factory=dict)


_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.S)
_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.S)
_LOC = re.compile(r"\.loc\s[^\n]*")
_NAMING = re.compile(rf"// ({BUFFER} [^\n]*)")
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"')
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{]*)\{")
_ITEM = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|\.loc\s+(\d+)\s+(\d+)[^\n]*|([^;]*);)")
_STATEMENT = re.compile(r"(?:@(!?[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\[([^\]]*)\]|[{(]([^})]*)[})]|([^,\s][^,]*)")
_VARIABLE = re.compile(
    r"\.(param|shared|local|global|const)\s+(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)\s+"
    r"(?:\.ptr\s*(?:\.global\s*)?(?:\.align\s+\d+\s+)?)?([\w$]+)\s*(?:\[(\d*)\])?(?:\s*=\s*\{?([^};]*))?"
)
_REGISTERS = re.compile(r"\.(?:reg|param)\s*(?:\.v([24])\s*)?\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", re.S)
_GLOBAL = re.compile(r"^(?:\.(?:extern|visible|weak)\s+)?(\.(?:shared|global|const)\s[^;]*);", re.M)


@functools.lru_cache(maxsize=32)
def parse(ptx: str) -> dict[str, Entry]:
    """The kernels in a module, by name."""
    # The compiler counts each line of inline assembly as one more line of Python, which it is not.
    ptx = _NAMING.sub(r"\1;", _ASSEMBLY.sub(lambda found: _LOC.sub("", found[0]), ptx))
    ptx = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), ptx)
    # The DSL credits its own libraries' code to whoever called the compiler, which would mislead if that is us.
    files = {number: _paths(text) for number, text in _FILE.findall(ptx) if Path(text).parent != Path(__file__).parent}
    outer = [_variable(text) for text in _GLOBAL.findall(ptx)]
    entries = {}
    for found in _ENTRY.finditer(ptx):
        parameters = [_variable(text) for text in (found[2] or "").split(",") if text.strip()]
        directives = {
            name: tuple(map(int, re.findall(r"\d+", values)))
            for name, values in re.findall(r"\.(\w+)([\d\s,]*)", found[3])
        }
        entries[found[1]] = entry = Entry(found[1], parameters + outer, directives)
        _read_body(entry, ptx, found.end(), files)
    return entries


def _paths(text: str) -> list[str]:
    """The path in a `.file`, then its callers. Bytes outside ASCII are written as octal escapes."""
    return os.fsdecode(text.encode().decode("unicode_escape").encode("latin-1")).split(CALLED_FROM)


def _read_body(entry: Entry, ptx: str, at: int, files: dict[str, list[str]]) -> None:
    scope: Scope | None = Scope()
    line, counted, source, label = 1, 0, Source(), ""
    while scope:
        item = _ITEM.match(ptx, at)
        if not item:
            raise Unsupported(f"Cannot read the PTX after line {line}: the body of {entry.name} does not end.")
        at = item.end()
        brace, name, file, file_line, text = item.groups()
        if brace:
            scope = Scope(scope) if brace == "{" else scope.parent
        elif name:
            label = name
            scope.labels[name] = len(entry.statements)
        elif file:
            path, *callers = files.get(file, [""])
            source = Source(path, int(file_line), tuple(callers)) if path and int(file_line) else Source()
        elif text.startswith(".branchtargets"):
            entry.branch_targets[label] = text.replace(",", " ").split()[1:]
        elif text.startswith("."):
            _declare(entry, scope, text)
        elif text:
            line += ptx.count("\n", counted, item.start(5))
            counted = item.start(5)
            parts = _STATEMENT.match(text)
            if not parts:
                raise Unsupported(f"Cannot read PTX line {line}: {text}")
            operands = [_operand(found) for found in _OPERAND.finditer(parts[3])]
            entry.statements.append(Statement(parts[1] or "", parts[2], operands, scope, text, line, source))


def _declare(entry: Entry, scope: Scope, text: str) -> None:
    # A call's parameters behave as registers do.
    if found := _REGISTERS.match(text):
        length, bits, packed, names = found.groups()
        for name in _names(re.sub(r"<\d+>", "<", names)):
            parts = [f"{name}.{axis}" for axis in "xyzw"[: int(length)]] if length else [name]
            scope.registers.update(dict.fromkeys(parts, int(bits or 1) * (2 if packed else 1)))
            if length:
                scope.vectors[name] = parts
    elif not text.startswith(".pragma"):
        variable = _variable(text)
        if variable not in entry.variables:
            entry.variables.append(variable)


def _variable(text: str) -> Variable:
    found = _VARIABLE.search(text)
    if not found:
        raise Unsupported(f"The simulator does not know the PTX declaration `{text.strip()}`.")
    space, alignment, bits, name, count, values = found.groups()
    width = int(bits) // 8
    numbers = (int(re.sub("^0[fd]", "0x", value.strip()), 0) for value in values.split(",")) if values else ()
    data = b"".join((number % 256**width).to_bytes(width, "little") for number in numbers)
    return Variable(space, name, int(alignment or width), width * (1 if count is None else int(count or 0)), data)


def _operand(found: re.Match[str]) -> Operand:
    address, vector, plain = found.groups()
    if address is not None:
        place, _, coords = address.partition(",")
        base, _, offset = place.partition("+")
        return Address(base.strip(), int(offset.strip() or "0", 0), _names(coords.strip(" \t\n{}")))
    if vector is not None:
        return _names(vector)
    return _names(plain.replace("|", ",")) if "|" in plain else plain.strip()


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()
