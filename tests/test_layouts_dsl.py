"""The algebra and the catalogue of atoms against CuTe DSL itself.

The DSL fixes its architecture at import and aborts on some layouts, so this file runs itself in a subprocess.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cutekit import layouts as L
from cutekit.views import atoms

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="CuTe DSL is not installed")

NOT_COMPARED = ("coalesce_256", "make_identity_layout", "tile_to_shape", "upcast", "downcast")
ROUND_TRIPS = ["8:1", "((2,3),4):((-1,0),6)", "(2,4):(1/2@1@0,3@1)", "S<3,4,3> o 64 o (8,64):(64,1)"]


def nested(value, leaf):
    return tuple(nested(item, leaf) for item in value) if isinstance(value, list) else leaf(value)


def by_mode_product(case):
    """The DSL's products take no tuples."""
    return "product" in case["op"] and isinstance(case["args"][1], list)


def algebra_cases():
    """The recorded inputs that have an answer; on the others the DSL may abort."""
    cases = map(json.loads, (HERE / "data" / "algebra.jsonl").read_text().splitlines())
    return [case for case in cases if case["op"] not in NOT_COMPARED and case["want"] and not by_mode_product(case)]


def dsl_algebra():
    from cutlass import cute

    def answer(case):
        args = [nested(arg, lambda leaf: L.to_dsl(leaf) if isinstance(leaf, str) else leaf) for arg in case["args"]]
        if isinstance(args[-1], int) and case["op"] != "complement":
            args[-1] = cute.make_layout(args[-1])  # Some of the DSL's operations take no bare integer.
        return str(getattr(cute, case["op"])(*args))

    tensor = cute.runtime.from_dlpack(np.zeros((4, 8), np.float32).T)
    return {
        "answers": [answer(case) for case in algebra_cases()],
        "round trips": [str(L.from_dsl(L.to_dsl(text))) for text in ROUND_TRIPS],
        "tensors": [str(L.from_dsl(tensor)), str(L.from_dsl(cute.make_identity_tensor((4, 5))))],
    }


def dsl_mma(name, dtype):
    import cutlass
    from cutlass.cute.nvgpu import OperandMajorMode, tcgen05, warp, warpgroup

    shape = tuple(map(int, re.search(r"m(\d+)n(\d+)k(\d+)", name).groups()))
    f32, majors = cutlass.Float32, (OperandMajorMode.K,) * 2
    group = tcgen05.CtaGroup.TWO if name.endswith("cta2") else tcgen05.CtaGroup.ONE
    if dtype.width == 4:
        return tcgen05.MmaMXF4Op(shape, group, tcgen05.OperandSource.SMEM)
    types = {8: (dtype, dtype, f32), 16: (dtype, f32), 32: ()}[dtype.width]
    if name.startswith("mma.sync"):
        return {8: warp.MmaFP8Op, 16: warp.MmaF16BF16Op, 32: warp.MmaTF32Op}[dtype.width](*types[-2:], shape)
    if name.startswith("wgmma"):
        source = warpgroup.OperandSource.RMEM if name.endswith(".rs") else warpgroup.OperandSource.SMEM
        return {8: warpgroup.MmaF8Op, 16: warpgroup.MmaF16BF16Op}[dtype.width](*types, shape, source, *majors)
    make = {8: tcgen05.MmaF8F6F4Op, 16: tcgen05.MmaF16BF16Op, 32: tcgen05.MmaTF32Op}[dtype.width]
    return make(*types, shape, group, tcgen05.OperandSource.SMEM, *majors)


def dsl_scales(place, rows=128, blocks=4):
    """The DSL's layout of B's scales in one stage, from (row, block) and any copy instead of from an MMA's elements."""
    import cutlass
    from cutlass import cute
    from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
    from cutlass.utils import blackwell_helpers, blockscaled_layout

    dtype = cutlass.Float8E4M3FN if blocks == 4 else cutlass.Float4E2M1FN
    scale, block = (cutlass.Float8E4M3FN, 16) if blocks == 16 else (cutlass.Float8E8M0FNU, 32)
    tile, majors = (128, rows, blocks * block), (OperandMajorMode.K,) * 2
    if place != "tmem":
        whole = L.from_dsl(blockscaled_layout.tile_atom_to_shape_SF((*tile[1:], 1), block))
        return L.make_layout(whole[0], L.filter(whole[1]))
    one = tcgen05.CtaGroup.ONE
    mma = blackwell_helpers.make_blockscaled_trivial_tiled_mma(dtype, dtype, *majors, scale, block, one, tile[:2])
    smem = cute.slice_(blockscaled_layout.make_smem_layout_sfb(mma, tile, block, 1), (None, None, None, 0))
    ((own_rows, copies), own_blocks), _, steps = L.from_dsl(
        blockscaled_layout.make_tmem_layout_sfb(mma, tile, block, smem)
    )
    return L.make_layout(own_rows, L.filter(L.make_layout(own_blocks, steps)), copies)


def dsl_atom(name):
    """The layouts of the DSL's atom that a name in the catalogue describes."""
    import cutlass
    from cutlass import cute
    from cutlass.cute.nvgpu import tcgen05, warp, warpgroup

    parts, width = name.split("."), re.search(r"\.b(\d+)", name)
    if parts[0] == "scales":
        return [str(dsl_scales(parts[1], *map(int, re.findall(r"\d+", name))))]
    types = {4: cutlass.Float4E2M1FN, 8: cutlass.Float8E4M3FN, 16: cutlass.Float16, 32: cutlass.TFloat32}
    dtype = types[int(width[1]) if width else 32]
    if parts[0] == "smem":
        kind = f"{parts[1]}_{parts[2].upper().replace('SW0', 'INTER')}"
        families = [tcgen05] if "32B" in kind else [tcgen05, warpgroup]
        return list({str(x.make_smem_layout_atom(x.SmemLayoutAtomKind[kind], dtype)) for x in families})
    if parts[0] == "tmem":
        mma = cute.make_tiled_mma(dsl_mma(f"tcgen05.{parts[1]}k16.{parts[2]}", cutlass.Float16))
        return [str(L.from_dsl(mma.make_fragment_C(mma.partition_shape_C(mma.shape_mnk[:2])))[0])]
    if "mma" in name:
        atom = cute.make_mma_atom(dsl_mma(name, dtype))
        return [str(x) for x in (atom.tv_layout_A, atom.tv_layout_B, atom.tv_layout_C)]
    if parts[0] == "tcgen05":
        operation = getattr(tcgen05, f"{parts[1].title()}{parts[2]}Op")(tcgen05.Repetition(int(parts[3][1:])))
    else:
        shape = {"m8n8": "8x8x16b", "m16n8": "16x8x8b", "m16n16": "16x16x8b"}[parts[1]]
        operation = getattr(warp, f"{name[:2].title()}Matrix{shape}Op")("trans" in parts, int(parts[2][1:]))
    atom = cute.make_copy_atom(operation, dtype)
    return [str(atom.layout_src_tv), str(atom.layout_dst_tv)]


def dsl_tiled():
    """For tiled MMAs and copies: what `from_dsl` makes of each, and the DSL's own thread-value layouts."""
    import cutlass
    from cutlass import cute
    from cutlass.cute.nvgpu import CopyUniversalOp, tcgen05, warp

    half, permuted = cutlass.Float16, (32, cute.make_layout((8, 2, 2), stride=(1, 16, 8)), 16)
    ampere = cute.make_tiled_mma(dsl_mma("mma.sync.m16n8k16", half), (2, 2, 1), permutation_mnk=permuted)
    blackwell = cute.make_tiled_mma(dsl_mma("tcgen05.m256n128k16.cta2", half))
    mmas = [ampere, blackwell, cute.make_tiled_mma(dsl_mma("mma.sync.m16n8k8", half), (1, 4, 1))]
    copies = [
        cute.make_tiled_copy_C(cute.make_copy_atom(operation(transpose, count), half), ampere)
        for operation in (warp.LdMatrix8x8x16bOp, warp.StMatrix8x8x16bOp)
        for transpose in (False, True)
        for count in (1, 2, 4)
    ]
    vectors = cute.make_copy_atom(CopyUniversalOp(), half, num_bits_per_copy=128)
    copies.append(cute.make_tiled_copy_tv(vectors, cute.make_layout((16, 2), stride=(2, 1)), cute.make_layout((1, 8))))
    accumulator = blackwell.make_fragment_C(blackwell.partition_shape_C((256, 128)))
    for operation in (tcgen05.Ld32x32bOp, tcgen05.Ld16x256bOp, tcgen05.St32x32bOp, tcgen05.St16x128bOp):
        atom = cute.make_copy_atom(operation(tcgen05.Repetition.x4), cutlass.Float32)
        copies.append(tcgen05.make_tmem_copy(atom, accumulator))
    pairs = [(getattr(L.from_dsl(x), k.lower()), getattr(x, f"tv_layout_{k}_tiled")) for x in mmas for k in "ABC"]
    pairs += [(getattr(L.from_dsl(x), k), getattr(x, f"layout_{k}_tv_tiled")) for x in copies for k in ("src", "dst")]
    pairs.append((L.from_dsl(vectors).src, vectors.layout_src_tv))
    assert all("T1" in L.from_dsl(x).draw().text(10_000) for x in copies[:-2]) and L.from_dsl(ampere.get_slice(0)).atom
    return [(str(ours), str(theirs)) for ours, theirs in pairs]


def names(arch):
    return [name for name in atoms.catalogue() if name.startswith("wgmma") == (arch == "sm_90a")]


def ask_dsl(question, arch="sm_90a"):
    env = {**os.environ, "CUTE_DSL_ARCH": arch, "PYTHONPATH": str(HERE.parent)}
    done = subprocess.run([sys.executable, __file__, question], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_algebra_agrees_with_the_dsl():
    dsl = ask_dsl("algebra")
    assert dsl["round trips"] == ROUND_TRIPS
    assert dsl["tensors"] == ["(8,4):(1,8)", "(4,5):(1@0,1@1)"]
    differences = []
    for case, theirs in zip(algebra_cases(), dsl["answers"], strict=True):
        ours = getattr(L, case["op"])(*case["args"])
        # The two nest differently, and give modes of extent 1 different strides, so compare the functions.
        if L.coalesce(ours) != L.coalesce(theirs):
            differences.append((case, theirs))
    assert differences == []


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_each_atom_equals_that_of_the_dsl(arch):
    catalogue = atoms.catalogue()
    for name, theirs in zip(names(arch), ask_dsl("atoms", arch), strict=True):
        atom = catalogue[name]
        if name.startswith("scales"):
            assert [list(map(L.coalesce, L.parse(text))) for text in theirs] == [list(map(L.coalesce, atom))], name
        elif isinstance(atom, (L.Layout, L.SwizzledLayout)):
            bits = getattr(atom, "element_bits", None)
            assert [L.parse(text, unit="bytes", element_bits=bits) for text in theirs] == [atom], name
        else:
            ours = (atom.a, atom.b, atom.c) if isinstance(atom, atoms.MmaAtom) else (atom.src, atom.dst)
            assert [L.coalesce(x, (1, 1)) for x in ours] == [L.coalesce(x, (1, 1)) for x in theirs], name


def test_tiled_mmas_and_copies_equal_those_of_the_dsl():
    pairs = ask_dsl("tiled", "sm_100a")
    assert len(pairs) == 44 and [pair for pair in pairs if len({L.coalesce(x, (1, 1)) for x in pair}) > 1] == []


if __name__ == "__main__":
    from cutlass._mlir import ir

    with ir.Context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            asked = {"algebra": dsl_algebra, "tiled": dsl_tiled}.get(sys.argv[1])
            found = asked() if asked else list(map(dsl_atom, names(os.environ["CUTE_DSL_ARCH"])))
    print(json.dumps(found))
