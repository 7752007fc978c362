"""Collecting, suppressing and storing findings; and what the newer checks must and must not report."""

import json

import pytest
import torch
from ptx_kernels import kernel, run, wait, when

from cutekit import sim

CPU = torch.device("cpu")
WORDS = torch.arange(1, 257, dtype=torch.int32)
OWN = "mad.lo.u32 %r20, %t, 4, %s; mad.wide.u32 %d20, %t, 4, %out;"
# Lines 3 and 4 race, and so do lines 5 and 6. Line 7 is a race between lanes.
SOURCE = "\n\na = 1\nb = 2\nc = 3\nd = 4\ne = '<b>'\n"
THREE_FAULTS = f""".loc 1 3 0\n{when("eq %t, 0", "st.shared.b32 [%s], 1;")}\n.loc 1 4 0\nld.shared.b32 %r0, [%s];
.loc 1 5 0\n{when("eq %t, 32", "st.shared.b32 [%s+4], 1;")}\n.loc 1 6 0\nld.shared.b32 %r0, [%s+4];
.loc 1 7 0\nmad.wide.u32 %d0, %warp, 4, %out; st.global.b32 [%d0], %t;"""
THREE_FAULTS = THREE_FAULTS.replace("\n.loc 1 4", "bar.warp.sync -1;\n.loc 1 4").replace(
    "\n.loc 1 6", "bar.warp.sync -1;\n.loc 1 6"
)


@pytest.fixture
def faulty(tmp_path):
    def launch(source=SOURCE, name="kernel é.py", **settings):
        (tmp_path / name).write_text(source)
        path = "".join(f"\\{byte:03o}" if byte > 127 else chr(byte) for byte in bytes(tmp_path / name))
        with sim.device(**settings) as gpu:
            run(CPU, kernel(THREE_FAULTS) + f'\n.file 1 "{path}"', WORDS, WORDS, grid=1, block=64)
        return gpu.report

    return launch


def lines(findings):
    return sorted((finding.kind, *sorted({site.line for site in finding.sites})) for finding in findings)


@pytest.mark.filterwarnings("ignore::cutekit.sim.SimulationWarning")
def test_by_default_the_first_error_is_raised(faulty):
    with pytest.raises(sim.Race, match=r"kernel é.py:[35], PTX line(?s:.*)\| [ac] = ") as caught:
        faulty()
    assert caught.value.kind == "race" and len(caught.value.sites) == 2 and caught.value.where.startswith("Found in")


def test_each_distinct_finding_is_kept_once_over_all_seeds(faulty):
    report = faulty(keep_going=True, seeds=6, seed=2)
    assert lines(report.findings) == [("lane-race", 7), ("race", 3, 4), ("race", 5, 6)]
    assert {(finding.seed, finding.count >= 6) for finding in report.findings} == {(2, True)}
    assert str(report).endswith("2 errors, 1 warning") and "<b>" not in report._repr_html_()


def test_a_warning_does_not_raise(faulty):
    with pytest.warns(sim.SimulationWarning, match="lanes 0 and 31|lanes 32 and 63") as caught:
        assert not faulty(suppress=["race"]).errors
    assert [warning.lineno for warning in caught] == [7]


@pytest.mark.parametrize(
    ("suppress", "left"),
    [
        (["race:kernel é.py:4"], [("lane-race", 7), ("race", 5, 6)]),
        (["*race:kernel*"], []),
        (["race:other.py", "race:kernel é.py:7", "race:nel é.py"], [("lane-race", 7), ("race", 3, 4), ("race", 5, 6)]),
    ],
)
def test_suppressions(faulty, suppress, left):
    report = faulty(keep_going=True, suppress=suppress)
    assert lines(report.findings) == left and len(report.suppressed) == 3 - len(left)


def test_a_comment_suppresses_its_own_kinds(faulty):
    source = SOURCE.replace("3", "3  # cutekit: ignore[deadlock, race]").replace("'\n", "'  # cutekit: ignore[race]\n")
    assert lines(faulty(source, "commented.py", keep_going=True).findings) == [("lane-race", 7), ("race", 3, 4)]


def test_what_ends_a_launch_cannot_be_suppressed_and_ends_only_that_launch():
    with sim.device(keep_going=True, suppress=["*"]) as gpu:
        run(CPU, kernel("bar.sync 0, 64;"), WORDS, WORDS)
        assert run(CPU, kernel("st.global.b32 [%out], 9;"), WORDS, WORDS)[0] == 9
    assert [finding.kind for finding in gpu.report.errors] == ["deadlock"]
    assert [(launch.failed, len(launch.findings)) for launch in gpu.launches] == [(True, 1), (False, 0)]


def test_json_keeps_everything(faulty):
    report = faulty(keep_going=True, suppress=["lane-race"])
    data, again = json.loads(report.to_json()), sim.Report.from_json(report.to_json())
    assert data["version"] == 1 and data["findings"][0]["sites"][0]["file"].endswith("kernel é.py")
    assert (again.findings, again.suppressed) == (report.findings, report.suppressed)


def test_a_suppression_file(tmp_path):
    (tmp_path / "known.json").write_text('{"version": 1, "suppress": ["race:k.py:1"]}', encoding="utf-8-sig")
    assert sim.read_suppressions(tmp_path / "known.json") == ["race:k.py:1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("race", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ('["race"]', '"version": 1'),
        ('{"version": 2, "suppress": []}', "has version 2"),
        ('{"version": 1}', "no list of suppressions"),
        ('{"version": 1, "suppress": ["raec"]}', "names no kind .* lane-race"),
        ('{"version": 1, "suppress": ["race:k.py:twelve"]}', "KIND:FILE:LINE"),
        ('{"version": 1, "suppress": [3]}', "3 is no suppression"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_suppression_files(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        sim.read_suppressions(tmp_path / "bad.json")


def test_more_seeds_find_what_one_order_hides_and_leave_the_first_result():
    ticket = "atom.global.add.u32 %r0, [%out], 1; or.b32 %r0, %r0, %cta; setp.eq.u32 %p0, %r0, 0; @%p0 trap;"

    def outcome(seed, seeds):
        with sim.device(keep_going=True, seed=seed, seeds=seeds) as gpu:
            return run(CPU, kernel(ticket), WORDS, 0 * WORDS, grid=4, block=1)[0], gpu.report.errors

    lucky = next(seed for seed in range(20) if not outcome(seed, 1)[1])
    count, (finding,) = outcome(lucky, 20)
    assert count == 4 and finding.seed > lucky and outcome(finding.seed, 1)[1]


def kinds(body, grid=1, block=32, cluster=1):
    with sim.device(keep_going=True, seeds=3) as gpu:
        run(CPU, kernel(OWN + body, cluster=cluster), WORDS, 0 * WORDS, grid=grid, block=block)
    return sorted({finding.kind for finding in gpu.report.findings})


def await_flag(offset, value=1):
    return f"{{ SPIN: ld.acquire.gpu.global.b32 %r0, [%out+{offset}]; setp.ne.u32 %p0, %r0, {value}; @%p0 bra SPIN; }}"


WRITE, READ = "add.u32 %r1, %t, 1; st.global.b32 [%d20], %r1;", "ld.global.b32 %r1, [%d20];"
SET = "st.release.gpu.global.b32 [%out+512], 1;"
SHARE = f"bar.sync 0; {when('eq %t, 0', SET)}"
ACQUIRE = f"{when('eq %t, 0', await_flag(512))} bar.sync 0;"
BULK = "cp.async.bulk.global.shared::cta.bulk_group [%out], [%s], 256; cp.async.bulk.commit_group;"
STAGE = "add.u32 %r1, %t, 1; st.shared.b32 [%r20], %r1; fence.proxy.async; bar.sync 0;"
UNFENCED_SHARE = SHARE.replace("release", "relaxed")


@pytest.mark.parametrize(
    ("first", "second", "races"),
    [
        pytest.param(WRITE + SHARE, ACQUIRE + READ, False, id="released"),
        pytest.param(WRITE + "membar.gl;" + UNFENCED_SHARE, ACQUIRE + READ, False, id="fenced"),
        pytest.param(READ + UNFENCED_SHARE, ACQUIRE + WRITE, False, id="a read needs no fence"),
        pytest.param(WRITE, WRITE, False, id="the same values"),
        pytest.param(WRITE + UNFENCED_SHARE, ACQUIRE + READ, True, id="not fenced"),
        pytest.param(WRITE + SHARE.replace(".gpu", ".cta"), ACQUIRE + READ, True, id="released to its own CTA"),
        pytest.param(SHARE + WRITE, ACQUIRE + READ, True, id="written after the flag"),
        pytest.param(WRITE + SHARE, ACQUIRE.replace("bar.sync 0;", "") + READ, True, id="one warp acquires"),
        pytest.param(WRITE + SHARE, "ld.acquire.gpu.global.b32 %r0, [%out+516];" + READ, True, id="another flag"),
        pytest.param(READ, READ + WRITE, True, id="the writer read it too"),
        pytest.param("ld.global.v4.b32 {%r0,%r1,%r2,%r3}, [%out];", "st.global.b8 [%out+15], 1;", True, id="widths"),
        pytest.param("ld.global.b16 %h0, [%out+12];", "st.global.b8 [%out+14], 1;", False, id="neighbours"),
        *(
            pytest.param(
                STAGE + when("eq %t, 0", f"{BULK} cp.async.bulk.wait_group{only} 0; {SET}"),
                ACQUIRE + READ,
                bool(only),
                id=f"bulk store, wait_group{only}",
            )
            for only in ("", ".read")
        ),
    ],
)
def test_two_ctas_in_global_memory(first, second, races):
    body = when("eq %cta, 0", first) + when("eq %cta, 1", second)
    assert kinds(body, grid=2, block=64) == ["global-race"] * races


def test_order_passes_through_a_third_cta():
    relay = await_flag(512) + "st.release.gpu.global.b32 [%out+516], 1;"
    parts = [WRITE + SET, relay, await_flag(516) + READ]
    assert kinds("".join(when(f"eq %cta, {k}", part) for k, part in enumerate(parts)), grid=3, block=1) == []


@pytest.mark.parametrize("barrier", ["", "barrier.cluster.arrive; barrier.cluster.wait;"])
def test_a_cluster_barrier_orders_global_memory(barrier):
    body = when("eq %cta, 0", WRITE) + barrier + when("eq %cta, 1", READ)
    assert kinds(body, grid=2, cluster=2) == ["global-race"] * (not barrier)


HALF_WRITTEN = (
    when("lt %t, 16", "st.shared.f32 [%r20], 0f3F800000;") + "ld.shared.f32 %r1, [%r20]; setp.lt.u32 %p0, %t, 16;"
)


@pytest.mark.parametrize(
    ("use", "matters"),
    [
        ("selp.f32 %r1, %r1, 0f00000000, %p0;", False),
        ("@!%p0 exit;", False),
        ("mul.f32 %r1, %r1, 0f00000000;", True),
        ("max.f32 %r1, %r1, 0f3F800000;", True),
        ("setp.ne.u32 %p1, %r1, 0; selp.u32 %r1, 1, 2, %p1;", True),
    ],
)
def test_unwritten_memory_is_a_finding_only_if_the_result_depends_on_it(use, matters):
    assert kinds(f"{HALF_WRITTEN} {use} st.global.b32 [%d20], %r1;") == ["unwritten-read"] * matters


def test_the_runs_that_decide_that_leave_no_trace():
    body = f"{OWN} {HALF_WRITTEN}\nld.shared.b32 %r2, [%r20+512]; red.global.add.u32 [%d20], 1;"
    with sim.device() as gpu:
        assert run(CPU, kernel(body), WORDS, WORDS)[:32].tolist() == list(range(2, 34))
    with sim.device() as gpu, pytest.raises(sim.SimulationError, match=r"0x600(?s:.*)\+512") as caught:
        run(CPU, kernel(body + "st.global.b32 [%d20+512], %r2;"), WORDS, WORDS)
    assert len(caught.value.sites) == len(gpu.launches) == 1


STORE_OWN, LOAD_NEXT = "st.shared.b32 [%r20], %t;", "xor.b32 %r2, %r20, 4; ld.shared.b32 %r1, [%r2];"
COPY_OWN = "cp.async.ca.shared.global [%r20], [%in], 4; bar.warp.sync -1; cp.async.wait_all;"
ONE_STORES = when("eq %t, 0", BULK.replace("256", "128") + "cp.async.bulk.wait_group.read 0;")


@pytest.mark.parametrize(
    ("body", "races"),
    [
        (STORE_OWN + "ld.shared.b32 %r1, [%r20]; st.shared.b32 [%r20], 77;", False),
        ("st.shared.b32 [%s], 7; ld.shared.b32 %r1, [%s];", False),
        (STORE_OWN + "shfl.sync.idx.b32 %r1, %t, 0, 31, -1;" + LOAD_NEXT, False),
        (STORE_OWN + "fence.proxy.async; bar.warp.sync -1;" + ONE_STORES, False),
        (COPY_OWN + "ld.shared.b32 %r1, [%r20];", False),
        (COPY_OWN + "bar.warp.sync -1;" + LOAD_NEXT, False),
        (COPY_OWN + LOAD_NEXT, True),
        (STORE_OWN + "fence.proxy.async;" + ONE_STORES, True),
        (STORE_OWN + "bar.warp.sync -1;" + LOAD_NEXT + "st.shared.b32 [%r20], 77;", True),
        (STORE_OWN + when("eq %t, 0", "st.shared.b8 [%s+5], 9;"), True),
        (when("eq %t, 31", "st.shared.b32 [%s], 7;") + "ld.shared.b32 %r1, [%s];", True),
    ],
)
def test_lanes(body, races):
    assert kinds(body) == ["lane-race"] * races


def test_each_lane_waits_for_its_own_stores():
    rows = f"""{STAGE} mad.lo.u32 %r2, %t, 16, %s; mad.wide.u32 %d0, %t, 16, %out;
cp.async.bulk.global.shared::cta.bulk_group [%d0], [%r2], 16; cp.async.bulk.commit_group;"""
    in_turn = "".join(when(f"eq %t, {k}", rows.partition("bar.sync 0;")[2]) for k in range(8))
    assert kinds(STAGE + in_turn + "cp.async.bulk.wait_group 0;") == []
    assert kinds(STAGE + in_turn + when("ne %t, 1", "cp.async.bulk.wait_group 0;")) == ["store-in-flight"]


REFILL = """mbarrier.arrive.expect_tx.shared.b64 _, [%s+1024], 128;
cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%in], 128, [%s+1024];"""


ARRIVE = f"mbarrier.arrive.shared.b64 _, [%s+1032]; {wait('%s+1032', 0)}"
DOUBLE, KEEP = "add.u32 %r2, %r1, %r1;", "st.global.b32 [%d20], %r2;"


@pytest.mark.parametrize(
    ("release", "found"),
    [
        (f"fence.proxy.async; {ARRIVE} {DOUBLE} {KEEP}", []),
        (f"{ARRIVE} fence.proxy.async; {DOUBLE} {KEEP}", []),
        (f"bar.sync 0; {DOUBLE} {KEEP}", ["unfenced-refill"]),
        (f"{DOUBLE} {KEEP} {ARRIVE}", ["unfenced-refill"]),
        (f"{DOUBLE} {when('lt %t, 9', KEEP)} {ARRIVE}", ["unfenced-refill"]),
        (f"{DOUBLE} {ARRIVE} {KEEP}", ["missing-fence"]),
        (f"{DOUBLE} st.global.b32 [%d20], %t; {ARRIVE} {KEEP}", ["missing-fence"]),
    ],
)
def test_a_refill_without_a_fence_is_an_error_if_the_loads_may_be_in_flight(release, found):
    init = "mbarrier.init.shared.b64 [%s+1024], 1; mbarrier.init.shared.b64 [%s+1032], 32;"
    start = when("eq %t, 0", init + REFILL) + "bar.sync 0;" + wait("%s+1024", 0)
    body = f"{start} ld.shared.b32 %r1, [%r20]; {release} {when('eq %t, 0', REFILL)} {wait('%s+1024', 1)}"
    assert kinds(body) == found


def test_a_buffer_too_large_to_follow_says_so(monkeypatch):
    from cutekit.sim import _global_order, _memory

    for module in (_global_order, _memory):
        monkeypatch.setattr(module, "MAX_FOLLOWED_BYTES", 512)
    with sim.device(keep_going=True, seeds=3) as gpu:
        assert run(CPU, kernel("red.global.add.u32 [%out], 1;"), WORDS, 0 * WORDS)[0] == 32
    assert [(finding.kind, finding.severity) for finding in gpu.report.findings] == [("unchecked", "warning")]
