"""Our block-scaled GEMM beside NVIDIA's, which has run on hardware, as the simulator sees both.

Equal results alone could rest on a mistake that our kernel and the simulator share. Equal instructions cannot.
"""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from blackwell import PAIR, compiled, name
from block_formats import BLOCKS, E4M3, E5M2, E8M0, FP4, bits, operand, to_blocked

import cutekit
from cutekit import layouts, sim
from cutekit.gemm_sm100 import Config
from cutekit.sim import _cta, _sync
from cutekit.sim._isa import tcgen05_mma
from cutekit.views import atoms

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from NVIDIA's kernel
NVIDIA = "cutlass.operators.providers.cutedsl.gemm.implementations.sm100_dense_blockscaled_static_persistent_impl"
START_BITS = 2**14 - 1  # of a matrix descriptor


@dataclasses.dataclass
class Trace:
    """What one launch did. Each field has a list for each CTA's rank, in the order of its MMAs or of its addresses."""

    instructions: dict  # the instruction descriptor, the kind, the CTAs, the scales in a row, and where A is
    operands: dict
    scales: dict  # the columns of tensor memory that an MMA reads, for A and for B
    barriers: dict
    expected_bytes: set


def trace(run):
    found, decoded = Trace(*(collections.defaultdict(list) for _ in range(4)), set()), []

    def watch(patch, owner, function, note):
        original = getattr(owner, function)
        patch.setattr(owner, function, lambda *arguments: note(*arguments) or original(*arguments))

    def issue(warp, size, shape, given):
        found.instructions[warp.cta.rank].append(decoded[-1])
        found.operands[warp.cta.rank].append(given)

    def apply_scales(a, b, shape, *regions):
        found.scales[regions[0].cta.rank].append([region.quarters() for region in regions])

    with pytest.MonkeyPatch.context() as patch:
        watch(patch, tcgen05_mma, "shape_of", lambda *arguments: decoded.append(arguments))
        watch(patch, tcgen05_mma, "_issue", issue)
        watch(patch, tcgen05_mma, "_apply_scales", apply_scales)
        watch(patch, _cta.Cta, "init_mbarrier", lambda cta, at, count, _: found.barriers[cta.rank].append((at, count)))
        watch(patch, _sync.MBarrier, "expect", lambda _, size, event: found.expected_bytes.add(size))
        run()
    return found


def run_nvidias(gpu, config, recipe, tensors):
    """Returns its stages of operands and of accumulators."""
    nvidia = pytest.importorskip(NVIDIA)
    cutlass, (a, *_, out) = nvidia.cutlass, tensors
    types = {E4M3: "Float8E4M3FN", E5M2: "Float8E5M2", E8M0: "Float8E8M0FNU", FP4: "Float4E2M1FN", out.dtype: "Float32"}
    pointers = [
        cutlass.cute.runtime.make_ptr(getattr(cutlass, types[x.dtype]), x.data_ptr(), cutlass.AddressSpace.gmem, 16)
        for x in tensors
    ]
    majors = nvidia.OperandMajorMode.K, nvidia.OperandMajorMode.K, cutlass.tensor_utils.LayoutEnum.ROW_MAJOR
    extents = tuple(map(cutlass.Int32, (*out.shape, a.shape[1] * (1 + (a.dtype == FP4)), 1)))
    tile = 128 * (1 + config.pair), config.tile[1]
    gemm = nvidia.PersistentDenseBlockScaledGemmKernel(BLOCKS[recipe], tile, config.cluster)
    gpu.run(gemm, *pointers, majors, extents, 1, nvidia.cuda.CUstream(0), tensors=tensors)
    return gemm.num_ab_stage, gemm.num_acc_stage


def steps(operands):
    """Of each MMA: whether it adds, its matrix descriptors, and its scales' columns. Addresses are within a stage."""
    return [
        (
            mma.keep,
            [(now & ~START_BITS, now - start) for now, start in ((mma.a, first.a), (mma.b, first.b))],
            [now % 2**30 - start % 2**30 for now, start in zip(mma.scales, first.scales, strict=True)],
            mma.scales[1] % 4,
        )
        for i, mma in enumerate(operands)
        for first in [operands[i // 4 * 4]]
    ]


def arrivals(barriers, stages, accumulators):
    """What each kind waits for. Both kernels lay them out in this order."""
    counts = (count for _, count in sorted(barriers))
    sizes = {"full": stages, "empty": stages, "sums full": accumulators, "sums empty": accumulators}
    return {kind: {next(counts) for _ in range(size)} for kind, size in sizes.items()} | {"free": set(counts)}


QUICK = [("nvfp4", Config((128, 256), **PAIR)), ("mxfp8", Config((128, 192))), ("mxfp4", Config((128, 64)))]
SHAPES = [
    *(Config((128, n), **pair) for n in (64, 128, 192, 256) for pair in ({}, PAIR)),
    Config((128, 192), cluster=(2, 2)),
]
EVERY = [(recipe, config) for recipe in BLOCKS for config in SHAPES]


@pytest.mark.parametrize(
    ("recipe", "config"),
    [pytest.param(*x, marks=[] if x in QUICK else pytest.mark.slow, id=f"{x[0]}-{name(x[1])}") for x in EVERY],
)
def test_descriptors_scales_and_barriers_equal_nvidias(recipe, config):
    """One cluster takes two tiles of two stages each. At 64 or 192 columns, the second begins inside an atom.

    At 256 columns, which NVIDIA's library never chooses, this release of its kernel hangs after a tile. There is one.
    """
    torch.manual_seed(0)
    (ctas_m, ctas_n), depth = config.cluster, 128 if recipe == "mxfp8" else 256
    tiles = 1 if config.tile[1] == 256 else 2
    m, n = 128 * ctas_m, tiles * config.tile[1] * ctas_n
    a, of_a, left = operand(recipe, m, 2 * depth, device="cpu")
    w, of_w, right = operand(recipe, n, 2 * depth, device="cpu", dtype=E5M2)
    blocked, outs, their_rings = (to_blocked(of_a), to_blocked(of_w)), torch.zeros(2, m, n), []
    with sim.device("sm_100a", sm_count=ctas_m * ctas_n, keep_going=True) as gpu:
        theirs = trace(lambda: their_rings.extend(run_nvidias(gpu, config, recipe, (a, w, *blocked, outs[0]))))
    assert {finding.kind for finding in gpu.report.errors} <= ({"deadlock"} if tiles == 1 else set())
    with sim.device("sm_100a", sm_count=ctas_m * ctas_n):
        ours = trace(lambda: cutekit.gemm(a, w.T, scale_a=blocked[0], scale_b=blocked[1], out=outs[1], config=config))
        memory = compiled(a.device, config)[0].memory
    assert torch.equal(*outs) and torch.allclose(outs[1].double(), left @ right.T, atol=1e-3)

    assert len(ours.instructions[0]) == len(ours.scales[0]) == 8 * tiles
    assert ours.instructions == theirs.instructions
    for rank, operands in theirs.operands.items():
        assert steps(ours.operands[rank]) == steps(operands)

    assert ours.expected_bytes == theirs.expected_bytes
    for rank, barriers in theirs.barriers.items():
        wanted = arrivals(barriers, *their_rings)
        for kind in ("sums empty", "free"):  # Every lane of a warp arrives there, and one lane here.
            wanted[kind] = {count // 32 for count in wanted[kind]}
        assert arrivals(ours.barriers[rank], memory.operands.stages, memory.accumulators.stages) == wanted
        for mine, other in zip(ours.scales[rank], theirs.scales[rank], strict=True):
            assert all(map(np.array_equal, mine, other))

    for scale, rows, cells in zip((of_a, of_w), config.tile, theirs.scales[0][0], strict=True):
        addresses = layouts.to_numpy(atoms.tmem_scales(rows, 4))[:rows]
        seen = cells.reshape(128, -1)[np.divmod(addresses, 4 * 2**16)]
        assert (seen == bits(scale)[:rows, :4, None].numpy()).all()
