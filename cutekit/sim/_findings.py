"""Findings, the report that collects the distinct ones, and suppressions."""

import dataclasses
import fnmatch
import html
import json
import linecache
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutekit.sim._errors import KINDS, SimulationError, Site, describe

VERSION = 1  # of the JSON of reports and of suppression files
_IGNORE = re.compile(r"#\s*cutekit:\s*ignore\[([^\]]*)\]")


@dataclass
class Finding:
    """One distinct fault. `severity` is "error" or "warning", and `count` is how often it happened.

    `kernel`, `seed` and the actors in `sites` are those of the first time.
    """

    kind: str
    severity: str
    message: str
    advice: str
    sites: tuple[Site, ...]
    kernel: str = ""
    seed: int = 0
    count: int = 1

    @classmethod
    def of(cls, error: SimulationError, kernel: str = "", seed: int = 0) -> "Finding":
        severity = "warning" if error.kind in KINDS and KINDS[error.kind].is_warning else "error"
        return cls(error.kind, severity, error.message, error.advice, error.sites, kernel, seed)

    def _identity(self) -> object:
        """The same two lines are the same race, whichever came first and whichever warps ran them."""
        places = {(s.file, s.line, s.callers) if s.file else (self.kernel, s.ptx_line) for s in self.sites}
        return self.kind, frozenset(places) or self.message

    def _lines(self) -> Iterator[tuple[str, int]]:
        """Every line of Python that it cites."""
        for site in self.sites:
            for place in [site.location, *site.callers] if site.file else []:
                file, _, line = place.rpartition(":")
                yield file, int(line)

    def __str__(self) -> str:
        where = f"{self.sites[0].location}: " if self.sites else ""
        kernel = f"kernel {self.kernel[:60]}{'...' * (len(self.kernel) > 60)}, " * bool(self.kernel)
        return (
            f"{where}{self.severity} [{self.kind}]: {describe(self.kind, self.message, self.sites, self.advice)}\n"
            f"({kernel}seed {self.seed}, seen {'once' if self.count == 1 else f'{self.count} times'})"
        )


@dataclass(frozen=True)
class _Suppression:
    kind: str
    file: str
    line: int | None

    @classmethod
    def parse(cls, text: str) -> "_Suppression":
        found = re.fullmatch(r"([^:\s]+)(?::([^:]+)(?::(\d+))?)?", text.strip()) if isinstance(text, str) else None
        if not found:
            raise ValueError(f'{text!r} is no suppression. Write KIND, KIND:FILE or KIND:FILE:LINE: "race:gemm.py:12".')
        if not fnmatch.filter(KINDS, found[1]):
            raise ValueError(f"The suppression {text!r} names no kind of finding. Use * or one of {', '.join(KINDS)}.")
        return cls(found[1], (found[2] or "").removeprefix("./"), int(found[3]) if found[3] else None)

    def covers(self, finding: Finding) -> bool:
        return fnmatch.fnmatchcase(finding.kind, self.kind) and (
            not self.file or any(self._names(file) and self.line in (None, line) for file, line in finding._lines())
        )

    def _names(self, file: str) -> bool:
        return fnmatch.fnmatchcase(file, self.file) or fnmatch.fnmatchcase(file, f"*/{self.file}")


def _ignored_in_source(finding: Finding) -> bool:
    comments = (_IGNORE.search(linecache.getline(file, line)) for file, line in finding._lines())
    return any(finding.kind in found[1].replace(",", " ").split() for found in comments if found)


class Report:
    """The distinct findings of any number of launches. `suppress` has texts such as "lane-race:scan.py:40"."""

    def __init__(self, suppress: Iterable[str] = ()) -> None:
        self.findings: list[Finding] = []
        self.suppressed: list[Finding] = []
        self._suppressions: list[_Suppression] = []
        self._known: dict[object, Finding] = {}
        self.suppress(suppress)

    def suppress(self, texts: Iterable[str]) -> None:
        """Sets later findings aside if they match KIND, KIND:FILE or KIND:FILE:LINE, in which * is a wildcard."""
        self._suppressions += [_Suppression.parse(text) for text in ([texts] if isinstance(texts, str) else texts)]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warning"]

    def is_suppressed(self, finding: Finding) -> bool:
        return any(rule.covers(finding) for rule in self._suppressions) or _ignored_in_source(finding)

    def add(self, finding: Finding, suppressed: bool = False) -> Finding:
        """Keeps `finding`, or counts it towards an earlier one of the same kind and lines. Returns the one kept."""
        kept = self._known.setdefault((finding._identity(), suppressed), finding)
        if kept is finding:
            (self.suppressed if suppressed else self.findings).append(finding)
        else:
            kept.count += finding.count
        return kept

    def add_error(self, error: SimulationError) -> Finding:
        """Keeps an error that was raised outside any launch."""
        return self.add(Finding.of(error))

    def summary(self) -> str:
        """Such as "2 errors, 1 warning"."""
        counts = {"error": len(self.errors), "warning": len(self.warnings)}
        parts = [f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items()]
        return ", ".join(parts + [f"{len(self.suppressed)} suppressed"] * bool(self.suppressed))

    def __repr__(self) -> str:
        return "\n\n".join([*map(str, self.errors + self.warnings), self.summary()])

    def _repr_html_(self) -> str:
        colours = {"error": "#d1342f", "warning": "#e69f00"}
        blocks = [
            f'<pre style="border-left:4px solid {colours[finding.severity]};padding-left:8px;white-space:pre-wrap">'
            f"{html.escape(str(finding))}</pre>"
            for finding in self.errors + self.warnings
        ]
        return f"<div>{''.join(blocks)}<p>{self.summary()}</p></div>"

    def to_json(self) -> str:
        """An object with `version`, `findings` and `suppressed`; each finding has the fields of `Finding`."""
        lists = {"findings": self.findings, "suppressed": self.suppressed}
        data = {name: [dataclasses.asdict(finding) for finding in found] for name, found in lists.items()}
        return json.dumps({"version": VERSION, **data}, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """What `to_json` wrote, in this release or an earlier one."""
        data, report = _versioned(text, "report"), cls()
        try:
            for name in ("findings", "suppressed"):
                for fields in data[name]:
                    sites = tuple(Site(**{**site, "callers": tuple(site["callers"])}) for site in fields["sites"])
                    report.add(Finding(**{**fields, "sites": sites}), name == "suppressed")
        except (KeyError, TypeError) as error:
            raise ValueError(f"This JSON is not what Report.to_json writes: {error!r}.") from error
        return report


def read_suppressions(path: str | os.PathLike[str]) -> list[str]:
    """The suppressions in a file such as `{"version": 1, "suppress": ["lane-race:scan.py:40"]}`."""
    texts = _versioned(Path(path).read_bytes(), f"suppression file {path}").get("suppress")
    if not isinstance(texts, list):
        raise ValueError(f'{path} has no list of suppressions. Write {{"version": 1, "suppress": ["race:gemm.py"]}}.')
    for text in texts:
        _Suppression.parse(text)
    return texts


def _versioned(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The {what} is not JSON: {error}.") from error
    if not isinstance(data, dict) or "version" not in data:
        raise ValueError(f'The {what} must be a JSON object with "version": {VERSION}.')
    if data["version"] != VERSION:
        raise ValueError(f"The {what} has version {data['version']!r}, and this cutekit reads {VERSION}. Upgrade it.")
    return data
