"""Finding descriptor dumps in a log, as CUTLASS, TileLang, TensorRT-LLM and Triton print them.

Fields get the names that CUTLASS gives them, whoever printed them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cutekit.core._text import unescaped
from cutekit.tensormap._codes import SPELLINGS

HEADING, FAILURE = "TMA Desc Addr", "Failed to initialize the TMA descriptor"
OUTER_STRIDES = "cudaGlobalStrides"  # those that the driver gets, without dimension 0
LISTS = ("globalDim", "globalStrides", OUTER_STRIDES, "boxDim", "elementStrides")
CORNERS = ("pixelBoxLowerCorner", "pixelBoxUpperCorner")
OPTIONS = ("interleave", "swizzle", "l2Promotion", "oobFill")
_SCALARS = ("format", "dim", "gmem_address", "smem_box_pixel", "smem_box_channel", *OPTIONS)

# These two print names that any log may have, which count only inside one of their own dumps.
_SPACED = {"Shape": "globalDim", "Stride": OUTER_STRIDES, "tileShapes": "boxDim", "tileStrides": "elementStrides"}
_DIALECTS = {
    "TensorRT-LLM": _SPACED | {"swizzleType": "swizzle"},
    "Triton": {"shape": "globalDim", "strides": OUTER_STRIDES, "blockSize": "boxDim"},
}
_LAST_FIELDS = {"": "oobFill", "TensorRT-LLM": "swizzle", "Triton": "elementStrides"}
_NUMBER = r"(?:0x[0-9a-fA-F]{1,16}|\d{1,20}|\(nil\))"
_CODE = "|".join((r"\d{1,9}(?![\w(]|[,.]\d)", *map(re.escape, SPELLINGS)))
_MESSAGE = f"{FAILURE}|Failed to create tensor map descriptor"
_BEFORE_CODE = r"(?:[.:]? (?:\w{1,60} )?(?:due to |(?:with )?(?:error |result |status )?(?:code)?[:=]? ?))??[.:]? ?\(?"
_LISTED = "|".join((*LISTS, *CORNERS, *_DIALECTS["Triton"]))
_TRITON_HEADING = rf"\d{{1,9}} rank=\d{{1,9}} global_address={_NUMBER} elemSize=\d{{1,9}} swizzle=\d{{1,9}} padding=\d"
_ENTRY = re.compile(
    rf"(?P<heading>{HEADING})"
    rf"|(?P<failure>{_MESSAGE}|cuTensorMapEncode\w{{0,10}}\W{{0,3}} (?:failed|returned)){_BEFORE_CODE}(?P<code>{_CODE})"
    rf"|(?P<silent>{_MESSAGE})"
    rf"|tmaFormat: ?(?P<spaced>\d{{1,9}} dim: ?\d{{1,9}} gmem: ?{_NUMBER})"
    rf"|elemType=(?P<triton>{_TRITON_HEADING})"
    rf"|\b(?P<list>{_LISTED})(?:Raw)?[:=]? ?[(\[](?P<items>(?: ?-?{_NUMBER}(?: ?, ?-?{_NUMBER}){{0,7}})?) ?[)\]]"
    rf"|\b(?P<row>{'|'.join(_DIALECTS['TensorRT-LLM'])}):(?P<words>(?: \d{{1,20}}\b(?![:.-])){{0,8}})"
    rf"|\b(?P<name>{'|'.join(_SCALARS)}):? (?P<number>{_NUMBER})(?![\w(]|[,.]\d)"
)
# Part of each name, or a colour that may cut one in two.
_HINT = re.compile(
    r"TMA|ensor ?[mM]ap|Format|Type|Shape|Stride|(?:shape|strides|Size)=\\?\[|Corner|Dim|\[[\d;]{0,40}[mK]|"
    + "|".join(_SCALARS)
)
# What launchers put before each line to tell processes apart: torchrun, vLLM, Ray, SGLang, mpirun, srun, Compose.
_PROCESS = re.compile(
    r"(?i:rank|pid|default|worker|\bTP|\bDP|\bPP)[ =_-]?\d+|\[\d+(?:,\d+)?\](?=<std|:)|^ ?\d+:(?= )|^[\w-]+(?= \|)"
)
# One process prints each field once on a line, and its lists have single commas and one pair of brackets.
_OVERWRITTEN = re.compile(
    rf"(?:{'|'.join(LISTS)}) ?[\d(),]{{0,200}}?(?:,,|\(,|,\)|[\d,(]\()"
    rf"|({'|'.join((*LISTS, *_SCALARS, HEADING))}):? ?[\d(),]{{0,60}}\1"
)


@dataclass
class Dump:
    """The fields of one descriptor, as far as the log has them."""

    line: int
    dialect: str = ""
    fields: dict[str, tuple[int, ...]] = field(default_factory=dict)
    code: int | None = None
    has_heading: bool = False
    interrupts: bool = False  # It began inside another, whose remaining lines could pass for its own.
    is_mixed: bool = False  # Another process wrote into it.
    earlier: "Failure | None" = None  # the unclaimed message before it
    has_message: bool = False

    @property
    def is_substantial(self) -> bool:
        """Other lines of a log can say "dim 128", but only a dump has a heading or lists."""
        return self.has_heading or any(name in self.fields for name in LISTS)

    @property
    def is_finished(self) -> bool:
        return _LAST_FIELDS[self.dialect] in self.fields


class Failure(NamedTuple):
    """A message that a descriptor could not be made."""

    line: int
    code: int | None


@dataclass
class _Process:
    """What one process has printed so far."""

    dumps: list[Dump] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)  # that belong to no dump
    current: Dump | None = None
    waiting: Failure | None = None

    def begin(self, line: int, dialect: str = "", has_heading: bool = False) -> Dump:
        """Starts a dump: at a heading, or else because a field has come that the current dump already has."""
        last = self.current
        is_open = last is not None and last.is_substantial and not last.is_finished
        interrupts = last is not None and is_open and (last.has_heading or last.interrupts)
        # A dump that stops short may only have been cut. Lines that come without a heading are another's remainder.
        if not has_heading and self.dumps:
            self.dumps[-1].is_mixed |= (
                self.dumps[-1].interrupts or interrupts or (is_open and len(self.dumps[-1].fields) > 1)
            )
        dump = Dump(line, dialect, has_heading=has_heading, interrupts=interrupts, earlier=self._unclaimed())
        dump.is_mixed = interrupts and not has_heading
        self._end()
        self.current, self.waiting = dump, None
        self.dumps.append(dump)
        return dump

    def _unclaimed(self) -> Failure | None:
        """The last message, unless a real dump has followed it."""
        return self.current.earlier if self.current and not self.current.is_substantial else self.waiting

    def _end(self) -> None:
        """A dump with no message after it takes the one before it."""
        dump, self.current = self.current, None
        if dump and dump.is_substantial and dump.earlier and not dump.has_message:
            dump.code, dump.has_message = dump.earlier.code, True

    def add(self, line: int, name: str, values: tuple[int, ...], is_bracketed: bool = False) -> None:
        dump = self.current if self.current and name not in self.current.fields else self.begin(line)
        dump.fields[name] = values
        # CUTLASS pads its lists to five, in parentheses, and prints its message last. The others print it first.
        if name == "globalDim" and dump.earlier and (is_bracketed or dump.dialect or len(values) < 5):
            dump.code, dump.has_message = dump.earlier.code, True

    def fail(self, failure: Failure | None) -> None:
        """Takes a message, which ends the current dump or waits for the next. None is the end of the log."""
        dump, stray = self.current, self._unclaimed()
        self.waiting = failure
        if failure and dump and dump.is_substantial and not dump.has_message and not dump.dialect:
            dump.code, dump.has_message, stray, self.waiting = failure.code, True, dump.earlier, None
        self.failures += [stray] if stray else []
        self._end()


class Log(NamedTuple):
    """What a log says of descriptors."""

    dumps: list[Dump]
    failures: list[Failure]  # without a dump
    overwritten_at: int | None  # the first line that shows processes writing over each other


def read_log(text: str, by_process: bool) -> Log:
    """The dumps of a log, in which those of several processes may alternate line by line."""
    processes: dict[str, _Process] = {}
    scrambled = []
    for number, line in _lines(text):
        entries = list(_ENTRY.finditer(line))
        prefix = line[: min(entries[0].start() if entries else 300, 300)]
        process = processes.setdefault(" ".join(_PROCESS.findall(prefix)) if by_process else "", _Process())
        for entry in entries:
            _take(process, number, entry)
        if _OVERWRITTEN.search(line):
            scrambled.append(number)
            if process.current:
                process.current.is_mixed = True
    for process in processes.values():
        process.fail(None)
    dumps = sorted((dump for each in processes.values() for dump in each.dumps), key=lambda dump: dump.line)
    scrambled += [dump.line for dump in dumps if dump.is_mixed]
    failures = sorted((failure for each in processes.values() for failure in each.failures), key=lambda f: f.line)
    return Log([dump for dump in dumps if dump.is_substantial], failures, min(scrambled, default=None))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that may matter, with single spaces. A line of JSON may hold a whole dump."""
    for number, line in enumerate(text.splitlines(), 1):
        if _HINT.search(line):
            yield number, " ".join(unescaped(line).split())


def _take(process: _Process, line: int, entry: re.Match[str]) -> None:
    if entry["heading"]:
        process.begin(line, has_heading=True)
    elif entry["failure"] or entry["silent"]:
        code = entry["code"]
        process.fail(Failure(line, (SPELLINGS.get(code) or int(code)) if code else None))
    elif head := entry["spaced"] or entry["triton"]:
        dump = process.begin(line, "Triton" if entry["triton"] else "TensorRT-LLM", has_heading=True)
        numbers = [(number,) for number in _numbers(head)]
        dump.fields |= {"interleave": (0,), "l2Promotion": (2,), "oobFill": (0,)}
        dump.fields |= zip(("format", "dim", "gmem_address", "elemSize", "swizzle", "oobFill"), numbers, strict=False)
    else:
        name, dialect = (
            entry["list"] or entry["row"] or entry["name"],
            process.current.dialect if process.current else "",
        )
        if owner := next((owner for owner, names in _DIALECTS.items() if name in names), None):
            if owner != dialect or _DIALECTS[owner][name] in process.current.fields:  # type: ignore[union-attr]
                return
            name = _DIALECTS[owner][name]
        values = _numbers(entry["items"] or entry["words"] or entry["number"] or "")
        process.add(line, name, values, entry[0].endswith("]"))


def _numbers(text: str) -> tuple[int, ...]:
    found = re.findall(rf"-?{_NUMBER}", text)
    return tuple(0 if "nil" in word else int(word, 16 if "x" in word else 10) for word in found)
