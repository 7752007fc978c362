"""Bugs planted in Blackwell kernels that are written in plain DSL. Each must be found, and traced to its line."""

from pathlib import Path

import pytest
import torch

from cutekit import sim

cutlass = pytest.importorskip("cutlass")
cute = pytest.importorskip("cutlass.cute")
cuda = pytest.importorskip("cutlass.experimental.cuda")
prims = pytest.importorskip("cutlass.experimental.primitives")

NONE, NO_WAIT, USED_NOT_AWAITED, GROWS, NO_LANE_OFFSET, OTHER_LANES, LEAK, ASSERTION = range(8)
ONE_FREES, FREES_EARLY = range(1, 3)
F16_TO_F32, SWIZZLE_128, SWIZZLE_64 = 128 // 16 << 24 | 32 // 8 << 17 | 1 << 4, 2, 4


def shared(dtype, count, alignment=8):
    return cutlass.Array(dtype, count, space=cutlass.AddressSpace.smem, alignment=alignment)


@cute.jit
def wait(barrier, parity):
    while not prims.mbarrier_try_wait_parity(barrier, parity):
        pass


@cute.kernel
def square_kernel(a: cutlass.GridConstant[cuda.TensorMap], out, bug, shape, swizzle):
    """Warp 4 multiplies twice into one accumulator, and warps 0 to 3 read it in between."""
    tile, slot = shared(cutlass.Float16, 128 * 64, 1024), shared(cutlass.Int32, 2)
    loaded, full, empty = shared(cutlass.Int64, 1), shared(cutlass.Int64, 1), shared(cutlass.Int64, 1)
    thread, warp = cute.arch.thread_idx()[0], cute.arch.warp_idx()
    if thread == 0:
        prims.mbarrier_init(loaded, 1)
        prims.mbarrier_init(full, 1)
        prims.mbarrier_init(empty, 128)
    if warp == 4:
        prims.tcgen05_alloc(slot, 64, group="cta_1")  # @allocation
        if bug == GROWS:
            prims.tcgen05_alloc(slot.subview(1), 128, group="cta_1")  # @larger
    cute.arch.sync_threads()
    accumulator = cutlass.inttoptr(slot.load(), 6, cutlass.Float32)
    if thread == 128:
        prims.mbarrier_arrive_expect_tx(loaded, 128 * 64 * 2)
        origin = cutlass.Int32(0), cutlass.Int32(0)
        prims.cp_async_bulk_tensor_shared_cta_global(tile, a.get_ptr(), origin, loaded)  # @copy
        wait(loaded, 0)
        start = cutlass.Int64(tile.data_ptr().toint()) >> 4 & 0x3FFF
        matrix = start | 64 << 32 | 1 << 46 | cutlass.Int64(swizzle) << 61
        kind, group = prims.Tcgen05MMAKind.F16, prims.CTAGroup.CTA_1
        for turn in range(2):
            wait(empty, turn ^ 1)
            prims.tcgen05_mma(kind, group, accumulator, matrix, matrix, shape, False)  # @multiply
            prims.tcgen05_commit(full, group=group)
        wait(empty, 0)
        wait(full, 1)
    if warp < 4:
        quarter = (warp + cutlass.Int32(bug == OTHER_LANES)) * cutlass.Int32(bug != NO_LANE_OFFSET)
        own = cutlass.inttoptr(slot.load() + (quarter << 21), 6, cutlass.Float32)
        wait(full, 0)
        values = prims.tcgen05_ld("32x32b", own, num=2)  # @load
        if bug == USED_NOT_AWAITED:
            out[thread] = values[1]
        elif bug != NO_WAIT:
            prims.tcgen05_wait(prims.Tcgen05Wait.LOAD)
        prims.mbarrier_arrive(empty)
        out[thread] = values[0]
        cute.testing.assert_((bug != ASSERTION) | (thread != 37), "thread 37 is unlucky")  # @assertion
    cute.arch.sync_threads()
    if (warp == 4) & (bug != LEAK):
        prims.tcgen05_dealloc(accumulator, 64, group="cta_1")


@cute.jit
def square(a, out, bug: cutlass.Int32, shape: cutlass.Int32, swizzle: cutlass.Int32):
    swizzled = cuda.TensorMapSwizzle.s128b
    descriptor = cuda.create_tensor_map_tiled(
        a.iterator.toint(), cutlass.Float16, [64, 128], [8], [64, 128], swizzle=swizzled
    )
    square_kernel(descriptor, out, bug, shape, swizzle).launch(grid=(1, 1, 1), block=(160, 1, 1))


@cute.kernel
def pair_kernel(bug):
    slot, rank = shared(cutlass.Int32, 1), cute.arch.block_idx()[0]
    prims.tcgen05_alloc(slot, 32, group="cta_2")
    columns = cutlass.inttoptr(slot.load(), 6, cutlass.Float32)
    early = (bug == FREES_EARLY) & (rank == 1)
    if early:
        prims.tcgen05_dealloc(columns, 32, group="cta_2")  # @early
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()
    if (rank == 0) | (bug == NONE):
        prims.tcgen05_dealloc(columns, 32, group="cta_2")  # @paired


@cute.jit
def pair(bug: cutlass.Int32):
    pair_kernel(bug).launch(grid=(2, 1, 1), block=(32, 1, 1), cluster=(2, 1, 1))


A = torch.randint(-3, 4, (128, 64), generator=torch.Generator().manual_seed(0)).half()
LINES = Path(__file__).read_text().splitlines()


@pytest.fixture(scope="module")
def compiled():
    with sim.device("sm_100a") as gpu:
        return gpu.compile(square, A, torch.zeros(128), 0, 0, 0), gpu.compile(pair, 0)


def findings(function, *args):
    """Each one's kind and severity, and the marks on the lines that it cites, over several schedules."""
    with sim.device("sm_100a", keep_going=True, seeds=3) as gpu:
        gpu.run(function, *args)
    found = []
    for finding in gpu.report.findings:
        assert {site.file for site in finding.sites} == {__file__}
        marks = {LINES[site.line - 1].partition("# @")[2] for site in finding.sites}
        found.append((finding.kind, finding.severity, *sorted(marks)))
    return found, gpu.report


def test_the_kernels_are_right_without_their_bugs(compiled):
    out = torch.zeros(128)
    assert findings(compiled[0], A, out, NONE, F16_TO_F32, SWIZZLE_128)[0] == []
    assert torch.equal(out, A[:, :16].float() @ A[0, :16].float())
    assert findings(compiled[1], NONE)[0] == []


@pytest.mark.parametrize(
    ("bug", "first", "said"),
    [
        (NO_WAIT, ("tmem-load-in-flight", "error", "load", "multiply"), "tcgen05.wait::ld"),
        (USED_NOT_AWAITED, ("tmem-load-unawaited", "warning", "load", "multiply"), "values were used first"),
        (GROWS, ("tmem-allocation", "error", "allocation", "larger"), "128 columns after 64"),
        (NO_LANE_OFFSET, ("tmem-lanes", "warning", "load"), "names lane 0"),
        (OTHER_LANES, ("out-of-bounds", "error", "load"), "can reach only"),
        (LEAK, ("tmem-leak", "error", "allocation"), "64 columns"),
        (ASSERTION, ("assertion", "error", "assertion"), "lane 5: thread 37 is unlucky"),
    ],
)
def test_planted_bugs(compiled, bug, first, said):
    found, report = findings(compiled[0], A, torch.zeros(128), bug, F16_TO_F32, SWIZZLE_128)
    assert found[0] == first and said in str(report.findings[0])


def test_an_address_without_the_warps_offset_reaches_its_own_lanes(compiled):
    out = torch.zeros(128)
    findings(compiled[0], A, out, NO_LANE_OFFSET, F16_TO_F32, SWIZZLE_128)
    assert torch.equal(out, A[:, :16].float() @ A[0, :16].float())


def test_a_swizzle_that_differs_from_the_copys(compiled):
    found, _ = findings(compiled[0], A, torch.zeros(128), NONE, F16_TO_F32, SWIZZLE_64)
    assert found == [("swizzle-mismatch", "error", "copy", "multiply")]


@pytest.mark.parametrize(
    ("shape", "said"),
    [
        (F16_TO_F32 - (1 << 4) | 1 << 7 | 1 << 10, "cannot add bf16 products in f16"),
        (F16_TO_F32 + (8 << 24), "no shape 256x32"),
    ],
)
def test_forbidden_types_and_shapes(compiled, shape, said):
    found, report = findings(compiled[0], A, torch.zeros(128), NONE, shape, SWIZZLE_128)
    assert found == [("illegal-mma", "error", "multiply")] and said in str(report)


@pytest.mark.parametrize(("bug", "marks"), [(ONE_FREES, ["paired"]), (FREES_EARLY, ["early", "paired"])])
def test_a_paired_dealloc_that_cannot_meet_its_peer(compiled, bug, marks):
    assert findings(compiled[1], bug)[0] == [("unmatched-dealloc", "error", *marks)]
