"""The record of one launch."""

from dataclasses import dataclass, field

from cutekit.sim._counters import Counters
from cutekit.sim._findings import Finding
from cutekit.sim._profile import Profile
from cutekit.sim._timeline import Span, Timeline


@dataclass
class Launch:
    """A kernel launch, as the host code made it, and how many warp instructions it ran.

    `findings` are its own distinct ones. `failed` says that one of them ended it early.
    """

    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...]
    shared_bytes: int
    instructions: int = 0
    spans: list[Span] = field(default_factory=list, repr=False)
    findings: list[Finding] = field(default_factory=list, repr=False)
    failed: bool = field(default=False, repr=False)
    counters: Counters | None = field(default=None, repr=False, compare=False)

    def profile(self) -> Profile:
        """Its memory traffic and waits, by source line. The device must have been made with `profile=True`."""
        return Profile.of([self])

    def timeline(self, cta: tuple[int, int, int] = (0, 0, 0)) -> Timeline:
        """What each warp of one CTA did when. The device must have been made with `timeline=True`."""
        if not self.spans:
            raise ValueError("This launch kept no timeline. Run it in cutekit.sim.device(..., timeline=True).")
        spans = tuple(span for span in self.spans if span.cta == tuple(cta))
        if not spans:
            raise ValueError(f"CTA {cta} never ran; the grid is {self.grid}.")
        return Timeline(spans)
