"""Each planted bug is found, traced to its lines, and given advice that fits."""

import re
from pathlib import Path

import pytest
import torch

from cutekit import sim

bugs = pytest.importorskip("planted_bugs")
LINES = Path(bugs.__file__).read_text().splitlines()

# The kernel, the bug, the kind of finding, the lines that it cites, and words of its text.
PLANTED = [
    ("exchange", "no barrier before the read", "race", "fill mirror", "shared buffer tile .*sync_threads"),
    ("exchange", "no barrier before the reuse", "race", "mirror reuse", "called from .*planted_bugs.py"),
    ("exchange", "no barrier after atomics", "race", "count result", "shared buffer total"),
    ("exchange", "no sync_warp", "lane-race", "reuse neighbour", "read by lane 0, .* lane 1 wrote.*sync_warp"),
    ("exchange", "lanes store to one place", "lane-race", "fill", "lanes 0 and 1"),
    ("exchange", "tail not written", "unwritten-read", "mirror", "Byte 252 of the shared buffer tile"),
    ("exchange", "counter not zeroed", "unwritten-read", "count", "shared buffer total"),
    ("exchange", "barrier in a branch", "deadlock", "branch", "barrier 1, phase 0: 32 of 64 threads missing"),
    ("exchange", "shared overrun", "out-of-bounds", "mirror", "4 bytes past the shared memory"),
    ("exchange", "global overrun", "out-of-bounds", "result", r"4 bytes past the float32 tensor of shape \(64,\)"),
    ("total", "CTAs write one element", "global-race", "part", "written twice"),
    ("total", "neighbour updated in place", "global-race", "input update", "CTAs run in no fixed order"),
    ("total", "sum without atomics", "global-race", "plain", "use atomics"),
    ("total", "zeroed during atomics", "global-race", "zero add", "updated atomically"),
    ("total", "flag without a fence", "global-race", "part gather", "nothing releases the write"),
    ("prefetch", "too many groups pending", "race", "cp.async use", "cp_async_wait_group"),
    ("prefetch", "no barrier after cp.async", "race", "cp.async use", "others need a barrier after that wait"),
    ("ring", "no barrier after init", "race", "await-full", r"mbarrier storage.full\[0\].*Initialise it first"),
    ("ring", "wrong byte count", "deadlock", "expect await-full", r"storage.full\[0\] .* 128 bytes missing"),
    ("ring", "count too high", "deadlock", "await-empty await-full", r"storage.empty\[0\] .* 1 of 33 arrivals"),
    ("ring", "count too low", "fault", "release", r"storage.empty\[0\] .* too many arrivals"),
    ("ring", "phase never flips", "race", "refill read", "in the right phase"),
    ("ring", "released before the read", "race", "refill read", "shared buffer storage.stages"),
    ("ring", "no fence before the refill", "missing-fence", "read refill", "arrive does not wait for the loads"),
    ("ring", "no fence before the store", "missing-fence", "stage store", "after the stores"),
    ("ring", "no wait for the store", "race", "store stage", "cp_async_bulk_wait_group"),
    ("ring", "store not committed", "race", "store stage", "in no committed group"),
    ("ring", "another lane waits", "race", "store stage await-store", "runs in lane 1, .* from lane 0"),
    ("ring", "exit with a store in flight", "store-in-flight", "store", "exits while a bulk store"),
    ("square", "no wait for the load", "race", "load wgmma", "Wait for the mbarrier"),
    ("square", "no wgmma.fence", "fault", "wgmma", "before any wgmma.fence"),
    ("square", "accumulators read early", "accumulator-in-flight", "wgmma epilogue", "wait_group"),
    ("square", "swizzles differ", "swizzle-mismatch", "load wgmma", "128-byte swizzle, .* 64-byte swizzle"),
    ("blocks", "trip counts differ", "deadlock", "stage-wait", r"mbarrier ring.full\[1\] \(made at planted_bugs"),
    ("blocks", "released under a running MMA", "race", "stage-load mma", "ring.tile0 .*wgmma.wait_group"),
    ("blocks", "no block.sync", "race", "spill reload", "shared buffer staging"),
    ("swap", "no cluster barrier", "race", "own peer", "shared buffer own"),
    ("swap", "peer exits early", "out-of-bounds", "peer", "after it has exited"),
]


def simulate(kernel, bug):
    with sim.device(keep_going=True, seeds=4) as gpu:
        return *getattr(bugs, f"run_{kernel}")(gpu, bug), gpu.report


def marks(finding):
    assert {site.file for site in finding.sites} == {bugs.__file__}
    return {LINES[site.line - 1].partition("# @")[2] for site in finding.sites}


@pytest.mark.parametrize("kernel", dict.fromkeys(case[0] for case in PLANTED))
def test_the_kernels_are_right_and_raise_no_alarm_without_their_bugs(kernel):
    out, want, report = simulate(kernel, "")
    assert not report.findings and torch.equal(out, want)


@pytest.mark.parametrize(("kernel", "bug", "kind", "lines", "words"), PLANTED, ids=[case[1] for case in PLANTED])
def test_a_planted_bug_is_traced_to_its_lines(kernel, bug, kind, lines, words):
    report = simulate(kernel, bug)[2]
    found = [f for f in report.findings if f.kind == kind and marks(f) >= set(lines.split())]
    assert any(re.search(words, str(finding), re.S) for finding in found), report
    if "cp.async" in lines:
        assert "mbarrier" not in str(report)
