"""Correct kernels with one fault planted in each. Every one must be found under every seed."""

import pytest
import torch
from ptx_kernels import SHARED_BYTES, kernel, registers, run, wait, when

from cutekit import sim
from cutekit.sim import _tensormap
from cutekit.tma import TensorMap

CPU = torch.device("cpu")
SEEDS = range(6)
ROWS = torch.arange(6 * 32, dtype=torch.float32).view(6, 32)
COMPLETE = "mbarrier::complete_tx::bytes"

# Row %r0 goes through stage %r0 % 2: %r2 is its full barrier, %r2+16 its empty one, and %r3 its buffer.
STAGE = "and.b32 %r1, %r0, 1; mad.lo.u32 %r2, %r1, 8, %s; mad.lo.u32 %r3, %r1, 128, %s; bfe.u32 %r4, %r0, 1, 1;"
AWAIT_EMPTY = "xor.b32 %r5, %r4, 1;" + wait("%r2+16", "%r5")
AWAIT_FULL = wait("%r2", "%r4")
EXPECT = "mbarrier.arrive.expect_tx.shared.b64 _, [%r2], 128;"
READ = "mad.lo.u32 %r6, %r9, 4, %r3; ld.shared.f32 %r7, [%r6+1024];"
RELEASE = "mbarrier.arrive.shared.b64 _, [%r2+16];"
FENCE = "fence.proxy.async.shared::cta;"
FENCE_LOADS = "fence.proxy.async;"
AWAIT_STORE = "cp.async.bulk.wait_group.read 0;"
PRODUCER = f"""mov.u32 %r0, 0; LOAD: {STAGE} {AWAIT_EMPTY} {EXPECT}
cp.async.bulk.tensor.2d.shared::cluster.global.{COMPLETE} [%r3+1024], [%a, {{0, %r0}}], [%r2];
add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 6; @%p0 bra LOAD;"""
STORE = f"""cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%b, {{0, %r0}}], [%s+2048];
cp.async.bulk.commit_group; {AWAIT_STORE}"""
CONSUMER = f"""mov.u32 %r0, 0; mov.u32 %r9, %laneid; USE: {STAGE} {AWAIT_FULL} {READ} {FENCE_LOADS} {RELEASE}
add.f32 %r7, %r7, %r7; mad.lo.u32 %r8, %r9, 4, %s; st.shared.f32 [%r8+2048], %r7; {FENCE} bar.warp.sync -1;
{when("eq %r9, 0", STORE)} bar.warp.sync -1; add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 6; @%p0 bra USE;"""
INIT = "".join(f"mbarrier.init.shared.b64 [%s+{8 * k}], {count};" for k, count in enumerate((1, 1, 32, 32)))
RING = when("eq %t, 0", INIT) + "bar.sync 0;" + when("eq %t, 0", PRODUCER) + when("eq %warp, 1", CONSUMER)


def planted(body, right, wrong):
    assert right in body
    return body.replace(right, wrong)


def ring(body, seed, rows=6, **options):
    """A producer warp and a consumer warp double each row, by way of a two-stage ring and a TMA store."""
    rows_map = TensorMap("float32", (32, 6), (128,), (32, 1))
    with sim.device(seed=seed, **options):
        return run(CPU, kernel(body, maps="ab"), ROWS[:rows], 0 * ROWS, (rows_map, 0), (rows_map, 1), block=64)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_ring_is_right_as_it_stands(seed):
    assert torch.equal(ring(RING, seed), 2 * ROWS)


@pytest.mark.parametrize(
    ("right", "wrong", "error", "message"),
    [
        pytest.param(
            AWAIT_EMPTY, "", sim.SimulationError, "overwritten too early|too many arr", id="no wait for empty"
        ),
        pytest.param(AWAIT_FULL, "", sim.SimulationError, "too early|too many|No warp", id="no wait for full"),
        pytest.param(AWAIT_FULL, wait("%r2", 0), sim.SimulationError, "too early|No warp", id="phase never flips"),
        pytest.param(
            f"{READ} {FENCE_LOADS} {RELEASE}", RELEASE + READ, sim.Race, "too early", id="released before it is read"
        ),
        pytest.param(FENCE, "", sim.MissingFence, r"0x[0-9a-f]+ .* no proxy fence(?s:.*)st.shared", id="no fence"),
        pytest.param(AWAIT_STORE, "", sim.Race, "overwritten too early(?s:.*)a bulk store", id="no wait for the store"),
        pytest.param("bar.sync 0;", "", sim.Race, "initialis", id="no barrier after init"),
        pytest.param("[%s+16], 32", "[%s+16], 31", sim.SimulationError, "32 more, when 31", id="count too low"),
        pytest.param("[%r8+2048]", "[%r8+49100]", sim.OutOfBounds, "76 bytes past the shared memory", id="overrun"),
        pytest.param("[%r8+2048]", "[%r8+2050]", sim.SimulationError, "misaligned", id="misaligned"),
        pytest.param("[%r8+2048]", "[%r8]", sim.SimulationError, "overwritten with data", id="data on a barrier"),
        pytest.param("[%r3+1024], [", "[%r3+1040], [", sim.SimulationError, "multiple of 128", id="misaligned box"),
    ],
)
def test_faults_in_the_ring(right, wrong, error, message):
    for seed in SEEDS:
        with pytest.raises(error, match=message):
            ring(planted(RING, right, wrong), seed)


@pytest.mark.parametrize(
    ("right", "wrong", "stuck"),
    [
        (EXPECT, EXPECT.replace("128", "144"), {0: ("0x410", 0, 32, 0), 1: ("0x400", 0, 0, 16)}),
        (EXPECT, EXPECT.replace("128", "64"), {0: ("0x410", 0, 32, 0), 1: ("0x400", 0, 0, -64)}),
        (RELEASE, when("lt %r9, 30", RELEASE), {0: ("0x410", 0, 2, 0), 1: ("0x400", 1, 1, 0)}),
        ("%r0, 6; @%p0 bra LOAD", "%r0, 5; @%p0 bra LOAD", {1: ("0x408", 2, 1, 0)}),
    ],
    ids=["too many bytes expected", "too few bytes expected", "arrivals missing", "trip counts differ"],
)
def test_a_deadlock_names_each_warps_barrier_phase_and_what_is_missing(right, wrong, stuck):
    for seed in SEEDS[:3]:
        with pytest.raises(sim.Deadlock) as caught:
            ring(planted(RING, right, wrong), seed)
        waits = [wait for wait in caught.value.waits if wait.barrier]
        assert {w.warp: (w.barrier.split()[1], w.phase, w.missing_arrivals, w.missing_bytes) for w in waits} == stuck
        assert all(wait.reason in str(caught.value) and "try_wait" in wait.where for wait in waits)


def test_with_race_checks_off_a_read_too_early_finds_poison():
    too_early = planted(RING, f"{AWAIT_FULL} {READ}", READ + AWAIT_FULL)
    assert any(ring(too_early, seed, check_races=False).isnan().any() for seed in SEEDS)


def test_a_load_whose_descriptor_starts_where_there_is_no_memory():
    rows, out, rows_map = ROWS.clone(), 0 * ROWS, TensorMap("float32", (32, 6), (128,), (32, 1))
    early = _tensormap.encode(TensorMap("float32", (32, 2**20), (128,), (32, 1)), rows.data_ptr() - 2**26, "sm_90a")
    ptx = kernel(planted(RING, "[%a, {0, %r0}]", f"[%a, {{0, {2**19}}}]"), maps="ab")
    with sim.device() as gpu, pytest.raises(sim.OutOfBounds, match="descriptor starts at"):
        gpu.run_ptx(ptx, rows, out, early, (rows_map, out), block=64, shared_bytes=SHARED_BYTES)


def test_a_descriptor_that_outruns_its_tensor():
    with pytest.raises(sim.OutOfBounds, match=r"128 bytes past the float32 tensor of shape \(5, 32\)"):
        ring(RING, 0, rows=5)


CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
MISDIRECTED = f"""{when("eq %t, 0", "mbarrier.init.shared.b64 [%s], 1;")} {CLUSTER_SYNC} xor.b32 %r0, %cta, 1;
mapa.shared::cluster.u32 %r0, %s, %r0; cp.async.bulk.shared::cluster.global.{COMPLETE} [%r0+16], [%in], 16, [%s];"""


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("bar.sync 3, 96;", sim.Deadlock, r"warps 0, 1 of CTA \(0, 0, 0\) wait for barrier 3, phase 0: 32 of 96"),
        (when("eq %cta, 0", CLUSTER_SYNC) + "bar.sync 1, 96;", sim.Deadlock, "cluster barrier, phase 0: 64 of 128"),
        (when("lt %t, 8", "bar.sync 0;") + "bar.sync 1;", sim.Deadlock, "its lanes 0xffffff00, which took another"),
        ("L: ld.volatile.global.b32 %r0, [%in]; setp.eq.u32 %p0, %r0, 0; @%p0 bra L;", sim.Deadlock, "value in memory"),
        ("L: bra L;", sim.Deadlock, "still running after 100000 instructions"),
        ("mad.lo.u32 %r0, %warp, 32, 96; bar.sync 1, %r0;", sim.SimulationError, "disagree on the size of barrier 1"),
        ("st.shared.b32 [%s], %warp;", sim.Race, "nothing orders this write after the write"),
        (when("eq %t, 0", "st.shared.b32 [%s], 1;") + "ld.shared.b32 %r0, [%s];", sim.Race, "too early"),
        ("ld.global.b32 %r0, [%in+768];", sim.OutOfBounds, "read reaches 4 bytes past the float32 tensor"),
        ("st.global.b8 [%out+-1], 0;", sim.OutOfBounds, "write reaches 1 bytes before"),
        ("mov.u64 %d0, 0; ld.global.b32 %r0, [%d0];", sim.OutOfBounds, "bytes before"),
        ("mapa.shared::cluster.u32 %r0, %s, 2; ld.shared::cluster.b32 %r0, [%r0];", sim.OutOfBounds, "rank 2"),
        (MISDIRECTED, sim.SimulationError, "signals an mbarrier of CTA"),
        (".local .b32 depot[4]; ld.local.b32 %r0, [depot+16];", sim.OutOfBounds, "local memory"),
        (
            when(
                "eq %cta, 0", f"{CLUSTER_SYNC} mapa.shared::cluster.u32 %r0, %s, 1; ld.shared::cluster.b32 %r0, [%r0];"
            ),
            sim.OutOfBounds,
            r"CTA \(1, 0, 0\) is used after it has exited",
        ),
    ],
)
def test_other_faults(body, error, message):
    with sim.device(max_instructions=100_000), pytest.raises(error, match=message):
        run(CPU, kernel(body, cluster=2), 0 * ROWS, ROWS, grid=2, block=64)


def test_warps_that_ask_for_more_registers_than_there_are_hang():
    body = when("lt %warp, 4", "setmaxnreg.dec.sync.aligned.u32 40;")
    body += when("ge %warp, 4", "setmaxnreg.inc.sync.aligned.u32 240;") + "bar.sync 0;"
    with sim.device():
        run(CPU, kernel(body.replace("240", "232")), ROWS, ROWS, block=384)
        with pytest.raises(sim.Deadlock, match="setmaxnreg"):
            run(CPU, kernel(body), ROWS, ROWS, block=384)


def test_a_grid_that_spins_on_a_cta_which_is_not_resident_hangs():
    last = when("eq %cta, 5", "st.release.gpu.global.b32 [%out], 1;")
    ptx = kernel(last + "L: ld.acquire.gpu.global.b32 %r0, [%out]; setp.eq.u32 %p0, %r0, 0; @%p0 bra L;")
    with sim.device(sm_count=2):  # four of these CTAs fit on an SM
        assert run(CPU, ptx, ROWS, torch.zeros(1).int(), grid=6).item() == 1
    with sim.device(sm_count=1), pytest.raises(sim.Deadlock):
        run(CPU, ptx, ROWS, torch.zeros(1).int(), grid=6)


# Each thread sets one row of A and B to ones, so every product of depth 16 is 16.
ONES = f"""mov.b32 %r1, 0x3C003C00; mad.lo.u32 %r0, %t, 32, %s; st.shared.v4.b32 [%r0+1024], {{%r1, %r1, %r1, %r1}};
st.shared.v4.b32 [%r0+1040], {{%r1, %r1, %r1, %r1}}; {FENCE} bar.sync 0;
add.u32 %r2, %s, 1024; shr.u32 %r2, %r2, 4; cvt.u64.u32 %d0, %r2; or.b64 %d0, %d0, {16 << 32 | 8 << 16};"""
REFILL = "st.shared.b32 [%r0+1024], 0;"
ANSWER = "mad.wide.u32 %d1, %t, 4, %out; st.global.b32 [%d1], %r16;"
AWAIT_WGMMA = "wgmma.wait_group.sync.aligned 0;"
WGMMA = f"""{ONES} wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {registers(16, 4)}, %d0, %d0, 0, 1, 1, 0, 0;
wgmma.commit_group.sync.aligned; {AWAIT_WGMMA} {REFILL} {ANSWER}"""

ALLOCATE = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s+8], 32;"
FREE = when("eq %warp, 0", "tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r3, 32;")
SHAPE = f"{128 // 16 << 24 | 16 // 8 << 17 | 1 << 4}, 0;"
MULTIPLY = f"""tcgen05.mma.cta_group::1.kind::f16 [%r3], %d0, %d0, {SHAPE}
tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%s];"""
OWN_LANES = "mad.lo.u32 %r4, %warp, 0x200000, %r3;"
TCGEN05 = f"""{when("eq %warp, 0", ALLOCATE)} {when("eq %t, 0", "mbarrier.init.shared.b64 [%s], 1;")} {ONES}
or.b64 %d0, %d0, {1 << 46}; ld.shared.b32 %r3, [%s+8]; {when("eq %t, 0", MULTIPLY)} {wait("%s", 0)} {REFILL}
{OWN_LANES} tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r16}}, [%r4]; {ANSWER} bar.sync 1; {FREE}"""


def product(body, seed):
    arch = "sm_90a" if "wgmma" in body else "sm_100a"
    with sim.device(arch, seed=seed):
        return run(CPU, kernel(body, arch), ROWS, torch.zeros(128), block=128)


@pytest.mark.parametrize("body", [WGMMA, TCGEN05], ids=["wgmma", "tcgen05"])
def test_the_products_are_right_as_they_stand(body):
    for seed in SEEDS:
        assert product(body, seed).tolist() == [16] * 128


def test_tensor_memory_starts_poisoned():
    assert product(planted(TCGEN05, SHAPE, SHAPE.replace(", 0;", ", 1;")), 0).isnan().all()


@pytest.mark.parametrize(
    ("body", "right", "wrong", "error", "message"),
    [
        (WGMMA, FENCE, "", sim.MissingFence, "wgmma.mma_async"),
        (WGMMA, "bar.sync 0;", "", sim.Race, "too early"),
        (WGMMA, AWAIT_WGMMA, AWAIT_WGMMA.replace("0", "1"), sim.Race, "too early"),
        (WGMMA, "wgmma.fence.sync.aligned;", "", sim.SimulationError, "before any wgmma.fence"),
        (WGMMA, "wgmma.fence", when("eq %warp, 3", "exit;") + "wgmma.fence", sim.Deadlock, "the same wgmma"),
        (TCGEN05, FREE, "", sim.TmemLeak, "32 columns .* still allocated(?s:.*)tcgen05.alloc"),
        (TCGEN05, FENCE, "", sim.MissingFence, "tcgen05.mma"),
        (TCGEN05, wait("%s", 0), "", sim.Race, "too early"),
        (TCGEN05, f"{wait('%s', 0)} {REFILL}", "", sim.Race, "tensor memory .* too early"),
        (TCGEN05, "bar.sync 1;", "", sim.SimulationError, "tensor memory .* (too early|holds none)"),
        (TCGEN05, "[%r4];", "[%r4+32];", sim.OutOfBounds, "Columns 32 to 32 .* holds 0 to 31"),
        (TCGEN05, OWN_LANES, "add.u32 %r4, %r3, 0x200000;", sim.OutOfBounds, "Lanes 32 to 63 .* can reach only"),
        (TCGEN05, ALLOCATE, 2 * ALLOCATE.replace("32;", "512;"), sim.Deadlock, "free columns"),
        (TCGEN05, ALLOCATE, ALLOCATE.replace("32;", "48;"), sim.SimulationError, "a power of two"),
        (TCGEN05, f"or.b64 %d0, %d0, {1 << 46};", "", sim.SimulationError, "no tcgen05 descriptor"),
    ],
    ids=lambda value: value[:20].strip() if isinstance(value, str) and len(value) < 300 else "",
)
def test_faults_around_the_tensor_cores(body, right, wrong, error, message):
    for seed in SEEDS:
        with pytest.raises(error, match=message):
            product(planted(body, right, wrong), seed)
