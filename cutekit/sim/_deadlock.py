"""The report of a kernel that hangs."""

from collections import defaultdict
from collections.abc import Sequence

from cutekit.sim._errors import Deadlock, Site, Wait
from cutekit.sim._sync import Barrier, MBarrier
from cutekit.sim._warp import Warp

_REPORTED_WAITS = 24
_BYTES = "The bytes that a phase expects must equal those of the copies that complete on it. They are"
_ARRIVALS = (
    "An mbarrier's count must equal the arrivals in each phase, of which every lane that arrives makes one. Check too "
    "that the parity flips once a lap, and that producers and consumers run as many laps."
)
_THREADS = "A barrier waits for as many threads as it is told to, or for all. Check that each of them gets to it."


def deadlock(headline: str, warps: Sequence[Warp]) -> Deadlock:
    waits = tuple(wait for warp in warps for wait in warp.waits())
    signals = [strand.asleep_on for warp in warps for strand in warp.strands]
    mbarriers = [signal for signal in signals if isinstance(signal, MBarrier)]
    miscounted = [barrier for barrier in mbarriers if barrier.expected != barrier.landed]
    expecting = _distinct([b.cta.actors.site("expected", b.expecting) for b in miscounted if b.expecting])
    if miscounted:
        advice = "".join(f"\n  {site}" for site in expecting) or " announced with mbarrier_arrive_and_expect_tx."
        advice = _BYTES + advice
    else:
        advice = _ARRIVALS if mbarriers else _THREADS * any(isinstance(signal, Barrier) for signal in signals)
    ordered = sorted(_distinct([wait.site for wait in waits if wait.site]), key=lambda site: site.ptx_line)
    error = Deadlock(f"{headline}\n{_summarise(waits)}", advice=advice, sites=[*expecting, *ordered])
    error.waits = waits
    return error


def _distinct(sites: list[Site]) -> list[Site]:
    return list({site.ptx_line: site for site in reversed(sites)}.values())


def _summarise(waits: Sequence[Wait]) -> str:
    """One paragraph for the warps of a CTA that wait for the same thing."""
    groups: dict[tuple[tuple[int, ...], str, str], list[int]] = defaultdict(list)
    for wait in waits:
        groups[wait.cta, wait.reason, wait.where].append(wait.warp)
    lines = [
        f"  {'warps' if warps[1:] else 'warp'} {', '.join(map(str, warps))} of CTA {cta} "
        f"{'wait' if warps[1:] else 'waits'} for {reason}\n    {where}"
        for (cta, reason, where), warps in groups.items()
    ]
    more = [f"  ... and {len(lines) - _REPORTED_WAITS} more, all in `.waits`"] * (len(lines) > _REPORTED_WAITS)
    return "\n".join(lines[:_REPORTED_WAITS] + more)
