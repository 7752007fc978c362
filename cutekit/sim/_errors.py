"""What the simulator reports."""

import linecache
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_MAX_CONTINUED = 8  # lines


def source_text(file: str, line: int) -> str:
    """A line of Python, with those that follow it if it leaves a bracket open. Empty if the file cannot be read."""
    text = linecache.getline(file, line).strip()
    for following in range(line + 1, line + _MAX_CONTINUED):
        if sum(map(text.count, "([")) <= sum(map(text.count, ")]")) or "#" in text:
            break
        more = linecache.getline(file, following).strip()
        text = text.removesuffix(",") + more if more.startswith(")") else text + " " * (text[-1] not in "([") + more
    return text


@dataclass(frozen=True)
class Site:
    """One access or wait that a finding cites: who did what, and where.

    `file` is empty for PTX without line information. `callers` are the lines that led there, innermost first, each as
    "file.py:12".
    """

    role: str
    actor: str
    file: str
    line: int
    callers: tuple[str, ...]
    ptx_line: int
    ptx: str

    @property
    def location(self) -> str:
        """Such as "file.py:12"; or the line of PTX if there is no other."""
        return f"{self.file}:{self.line}" if self.file else f"PTX line {self.ptx_line}"

    @property
    def place(self) -> str:
        """The lines of a report that say where this is."""
        lines = [f"{self.location + ', ' if self.file else ''}PTX line {self.ptx_line}: {self.ptx}"]
        if code := source_text(self.file, self.line):
            lines.append(f"  | {code}")
        return "\n    ".join(lines + [f"called from {caller}" for caller in self.callers])

    def __str__(self) -> str:
        return f"{self.role} by {self.actor}\n    {self.place}"


def describe(kind: str, message: str, sites: Sequence[Site], advice: str) -> str:
    """The text of a finding. A deadlock's message has its sites already, each beside what it waits for."""
    listed = [] if kind == "deadlock" else [f"  {site}" for site in sites]
    return "\n".join(filter(None, (message, *listed, advice)))


class SimulationError(RuntimeError):
    """The kernel did something that is wrong or undefined on a GPU, or that the simulator cannot follow.

    `kind` names the check that failed, and `sites` are the statements involved, the one that was running first.
    """

    kind = "fault"

    def __init__(self, *args: object, kind: str = "", advice: str = "", sites: Sequence[Site] = ()) -> None:
        super().__init__(*args)
        self.kind, self.advice, self.sites = kind or self.kind, advice, tuple(sites)
        self.where = ""

    @property
    def message(self) -> str:
        return super().__str__()

    def found_at(self, site: Site) -> None:
        """Cites the statement that was running, unless one is cited already."""
        if not self.where:
            self.where = f"Found in {site.actor}\n    {site.place}"
            self.sites = self.sites if site in self.sites else (site, *self.sites)

    def __str__(self) -> str:
        return describe(self.kind, self.message, self.sites, self.advice)


class SimulationWarning(UserWarning):
    """The kernel relies on something that the PTX manual does not promise, though GPUs are not known to break it."""


class Unsupported(SimulationError):
    """An instruction, qualifier or host call that the simulator does not know. The kernel may well be right."""

    kind = "unsupported"


class Race(SimulationError):
    """Two accesses to the same memory, one of them a write, with nothing to order them."""

    kind = "race"


class MissingFence(Race):
    """An ordinary access, and one by TMA or a tensor core, with no `fence.proxy.async` between them."""

    kind = "missing-fence"


class OutOfBounds(SimulationError):
    """An access outside the launch's tensors, its shared memory or its allocated tensor memory."""

    kind = "out-of-bounds"


class TmemLeak(SimulationError):
    """A CTA exited without freeing its tensor memory."""

    kind = "tmem-leak"


@dataclass(frozen=True)
class Wait:
    """What one warp is stuck on. The fields from `barrier` on are None where they do not apply."""

    cta: tuple[int, ...]
    warp: int
    where: str
    reason: str
    barrier: str | None = None
    phase: int | None = None
    missing_arrivals: int | None = None
    missing_bytes: int | None = None
    site: Site | None = field(default=None, repr=False, compare=False)


class Deadlock(SimulationError):
    """No warp can go on. `waits` has an entry for each one that has not exited."""

    kind = "deadlock"
    waits: tuple[Wait, ...] = ()


class Kind(NamedTuple):
    """What a kind of finding raises, unless it is only a warning."""

    error: type[SimulationError] = SimulationError
    is_warning: bool = False


KINDS = {
    "race": Kind(Race),
    "global-race": Kind(Race),
    "lane-race": Kind(Race, is_warning=True),
    "missing-fence": Kind(MissingFence),
    "unfenced-refill": Kind(MissingFence, is_warning=True),
    "unwritten-read": Kind(),
    "store-in-flight": Kind(),
    "accumulator-in-flight": Kind(Race),
    "swizzle-mismatch": Kind(),
    "unchecked": Kind(is_warning=True),
    "deadlock": Kind(Deadlock),
    "out-of-bounds": Kind(OutOfBounds),
    "freed-memory": Kind(OutOfBounds, is_warning=True),
    "tmem-leak": Kind(TmemLeak),
    "tmem-load-in-flight": Kind(Race),
    "tmem-load-unawaited": Kind(Race, is_warning=True),
    "tmem-lanes": Kind(OutOfBounds, is_warning=True),
    "tmem-allocation": Kind(),
    "unmatched-dealloc": Kind(),
    "illegal-mma": Kind(),
    "assertion": Kind(),
    "unsupported": Kind(Unsupported),
    "fault": Kind(),
}
