import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from tma_oracle import assert_moves_its_tiles, gmem_bytes, random_arguments, random_plans

from cutekit import layouts as L
from cutekit import tma

ROW_MAJOR = "(512,1024):(1024,1)"
K_MAJOR = "Sw<3,4,3> o 0 o ((8,16),(64,1)):((64,512),(1,0))"
DYNAMIC = tma.DynamicLayout(shape=(None, None, None), stride=(None, 1, None))


def cases(name):
    found = [json.loads(line) for line in (Path(__file__).parent / f"data/{name}.jsonl").read_text().splitlines()]
    return pytest.mark.parametrize("case", found, ids=[case["name"] for case in found])


def plan_case(case):
    return tma.plan(*(case.get(key) for key in ("gmem", "smem", "tile", "dtype", "multicast", "internal_dtype")))


def rule_of(function, *args, **kwargs):
    with pytest.raises(tma.TmaError) as refusal:
        function(*args, **kwargs)
    assert refusal.value.fix
    return refusal.value.rule


@cases("tma_plans")
def test_equals_cute(case):
    if case["want"] is None and case["rule"] not in ("box-extent", "swizzle-span") and case["tile"] != [3, 128]:
        assert rule_of(plan_case, case) == case["rule"]
        return
    plan = plan_case(case)
    assert_moves_its_tiles(plan)
    if case["want"] is None:
        assert plan.repaired.rule == case["rule"]
        return
    got = {name: str(plan.steps[name]) for name in ("tma_gbasis", "gmem_tma_basis_stride")}
    got |= {name: list(getattr(plan.descriptor, name)) for name in ("global_dim", "global_strides", "box_dim")}
    got |= {"swizzle_bytes": plan.descriptor.swizzle_bytes, "bytes_per_instruction": plan.bytes_per_instruction}
    assert got == case["want"]
    assert plan.repaired is None


@cases("tma_traps")
def test_traps_are_repaired_or_refused(case):
    rule = case["problem"][0].removeprefix("refused:")
    if rule in ("oob-not-clipped", "swizzle-span"):
        assert plan_case(case).repaired.rule == rule
        assert_moves_its_tiles(plan_case(case))
    else:
        assert rule_of(plan_case, case) == rule


def test_steps_equal_a_trace_of_cute():
    want = {
        "cta_v_map": "(_128,_64):(_1@0,_1@1)",
        "inv_smem_layout": "(_64,_128):(_128,_1)",
        "sidx2gmode_full": "(_64,_128):(_1@1,_1@0)",
        "sidx2gmode": "(_64,_128):(_1@1,_1@0)",
        "tile_gstride": "(_64,_128):(_1,1024)",
        "tma_gstride": "(_64,_128):(_1,1024)",
        "gbasis": "(512,1024):(_1@0,_1@1)",
        "tile_gbasis": "(_64,_128):(_1@1,_1@0)",
        "tma_gbasis": "(_64,_128):(_1@1,_1@0)",
        "smem_swizzle": "Sw<0,4,3>",
        "layout_v": "(_64,_128):(_128,_1)",
        "layout_V": "(((_64,_128),_1)):(((_128,_1),_0))",
        "layout_t": "_1:_8192",
        "layout_T": "_1:_0",
        "layout_TV": "(_1,(((_64,_128),_1))):(_0,(((_128,_1),_0)))",
    }
    plan = tma.plan("gmem_ptr[16b](0x76ff91000000) o (512,1024):(1024,_1)", "(_128,_64):(_64,_1)")
    assert {name: plan.steps[name] for name in want} == {name: L.parse(text) for name, text in want.items()}
    assert (plan.steps["smem_rank"], plan.steps["cta_tiler"]) == (2, (128, 64))
    assert plan.steps["gmem_tma_basis_stride"] == (L.E(1), L.E(0))
    assert plan.instructions((2, 3)) == [tma.Instruction((192, 256), 0, 0)]


@pytest.mark.parametrize("seed", range(3))
def test_random_plans_move_their_tiles(seed):
    plans = list(random_plans(250, seed))
    for plan in plans:
        assert_moves_its_tiles(plan)
    assert sum(plan.repaired is not None for plan in plans) > 40


def test_random_dynamic_plans_move_every_tensor_that_they_accept():
    rng, moved = random.Random(7), 0
    while moved < 150:
        arguments = random_arguments(rng)
        gmem = L.flatten(arguments["gmem"])
        unknown = tma.DynamicLayout((None,) * len(gmem), [rng.choice([None, None, d]) for d in gmem.stride])
        try:
            plan = tma.plan(**arguments | {"gmem": unknown})
            plan.check(gmem.shape, gmem.stride, 0)
        except tma.TmaError:
            continue
        if gmem_bytes(plan, gmem) < 2**20:
            assert_moves_its_tiles(plan, gmem)
            assert len(set(plan.dim_modes)) == len(plan.box_dim)
            moved += 1


@pytest.mark.parametrize(
    ("gmem", "smem", "tile", "options", "instructions"),
    [
        # rows narrower than the swizzle, which smem spaces as the hardware does
        (ROW_MAJOR, "Sw<2,4,3> o 0 o (128,16):(32,1)", None, {}, 1),
        # rows of 8 bytes that are contiguous with each other
        ("(1001,4):(4,1)", "(128,4):(4,1)", None, {}, 2),
        # a box of 32 bytes in CuTe, which would start off the 128-byte grid
        ("(256,256):(1,256)", "((8,4),(2,8)):((1,16),(8,64))", None, {}, 1),
        # tiles that straddle the parts of a nested mode
        ("((14,14,8),64):((64,896,12544),1)", "(56,32):(32,1)", (56, 32), {}, 1),
        # a mode of extent 1, with any stride, that the tile overhangs
        ("(1,1024):(7,1)", "(128,64):(64,1)", None, {}, 1),
        ("(1,1024):(-3,1)", "(8,64):(128,1)", None, {}, 8),
        ("(512,1):(8,5)", "(64,8):(8,1)", None, {}, 1),
        # a broadcast in both memories, with a ragged end
        ("(128,60):(1,0)", "(64,8):(1,0)", None, {}, 1),
        # a wider type that would straddle the end of a row
        ("(64,1001):(1008,1)", "(8,64):(64,1)", None, {"internal_dtype": "uint32"}, 1),
        ("(1000,1024):(1024,1)", "(257,64):(64,1)", None, {}, 257),
        (ROW_MAJOR, "Sw<2,5,2> o 0 o (128,64):(64,1)", None, {}, 1),
    ],
)
def test_awkward_plans(gmem, smem, tile, options, instructions):
    plan = tma.plan(gmem, smem, tile, **options)
    assert_moves_its_tiles(plan)
    assert len(plan.instructions()) == instructions


def test_a_huge_tensor_is_planned_from_its_layout():
    plan = tma.plan(f"({2**31},24):(32,1)", "(8,32):(32,1)")
    assert plan.instructions((2**28 - 1, 0))[0].coords == (0, 2**31 - 8)
    plan = tma.plan(f"({2**32},64):(64,1)", "(128,32):(32,1)")
    assert plan.descriptor.global_dim == (64, 2**32)
    assert rule_of(plan.instructions, (2**24, 0)) == "coordinates"


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"smem": "Sw<3,3,3> o 0 o (128,64):(64,1)"}, "swizzle-unsupported"),
        ({"smem": "Sw<3,4,3> o 8 o (128,64):(64,1)"}, "smem-offset"),
        ({"smem": "Sw<3,4,3> o smem_ptr[8b](unset) o (128,64):(64,1)"}, "dtype"),
        ({"smem": "(128,64):(32,1)"}, "smem-overlap"),
        ({"smem": "(128,64):(0,1)"}, "smem-overlap"),
        ({"smem": "(128,64):(-64,1)"}, "smem-overlap"),
        ({"smem": "(128,64):(128,2)"}, "inner-stride"),
        ({"smem": "(128,64,4):(64,1,8192)", "tile": (128, 32)}, "tile-shape"),
        ({"smem": "(128,64,4):(256,1,64)"}, "tile-shape"),
        ({"smem": "(65536,65536):(65536,1)"}, "smem-size"),
        ({"smem": "(257,8):(8,1)"}, "box-extent"),
        ({"smem": "(1,1):(1,1)"}, "box-inner-bytes"),
        ({"smem": None}, "argument"),
        ({"gmem": "(512,1024):(1@0,1@1)"}, "argument"),
        ({"gmem": "((14,8),1024):((1024,16384),1)"}, "tile-shape"),
        ({"gmem": "(512,1024,()):(1024,1,())"}, "rank"),
        ({"gmem": "((?,2),1024):((1024,?),1)"}, "argument"),
        ({"gmem": L.Layout((2,) * 17)}, "rank"),
        ({"gmem": tma.DynamicLayout((None,) * 6, (None, 1, None, None, None, None))}, "rank"),
        ({"gmem": np.zeros((0, 64), np.float16)}, "extent"),
        ({"gmem": np.zeros((8, 64), np.float32), "dtype": "float16"}, "dtype"),
        ({"gmem": np.zeros((8, 128), np.float16)[:, 1:]}, "address-alignment"),
        ({"dtype": "complex128"}, "dtype"),
        ({"multicast": 0}, "multicast"),
        ({"multicast": 32}, "multicast"),
    ],
)
def test_refusals(change, rule):
    assert rule_of(tma.plan, **{"gmem": ROW_MAJOR, "smem": "(128,64):(64,1)"} | change) == rule


def test_an_error_gives_the_value_and_the_way_out():
    with pytest.raises(tma.TmaError, match=r"(?s)2002 bytes apart.*Pad each row to 1008 float16 elements"):
        tma.plan("(512,1001):(1001,1)", "(128,64):(64,1)")
    with pytest.raises(tma.TmaError, match="in bytes is Sw<3,4,3>"):
        tma.plan(ROW_MAJOR, "Sw<3,3,3> o _0 o (128,64):(64,1)")


def test_arrays_bring_their_type_and_address():
    import torch

    for array in (np.zeros((100, 72), np.float32)[:, 8:], torch.zeros(100, 72)[:, 8:]):
        plan = tma.plan(array, "(8,32):(32,1)")
        assert plan.descriptor == plan.check(array) == tma.TensorMap("float32", (64, 100), (288,), (32, 8))
        assert plan.address % 16 == 0
    assert rule_of(plan.check, array.int()) == "dtype"
    assert rule_of(plan.check, array.contiguous()) == "layout-mismatch"


def test_a_dynamic_multicast_plan():
    plan = tma.plan(DYNAMIC, K_MAJOR, dtype="bfloat16", multicast=2)
    assert plan == tma.plan("(?,?,?):(?{i64 div=8},1,?)", K_MAJOR, (128, 64), "bfloat16", 2)
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert (plan.box_dim, plan.dim_modes, plan.swizzle_bytes) == ((64, 64, 1), (1, 0, 2), 128)
    assert (plan.bytes_per_instruction, plan.bytes_per_tile, plan.smem_alignment) == (8192, 16384, 1024)
    assert plan.instructions((1, 2, 3)) == [((128, 128, 3), 0, 0), ((128, 192, 3), 8192, 1)]
    assert plan.check((1, 100, 1), (7, 1, -3), 16).violations() == []
    assert rule_of(lambda: plan.descriptor) == "dynamic"
    assert rule_of(plan.check, (8, 64, 1), (64, 1, 0), 0, store=True) == "multicast"


@pytest.mark.parametrize(
    ("shape", "strides", "address", "store", "rule"),
    [
        ((512, 1001, 2), (1001, 1, 2**20), 0, False, "stride-alignment"),
        ((512, 1024, 2), (-1024, 1, 2**20), 0, False, "stride-range"),
        ((512, 1024, 2), (1, 512, 2**20), 0, False, "inner-stride"),
        ((512, 1024, 2), (1024, 1, 2**20), 8, False, "address-alignment"),
        ((512, 0, 2), (1024, 1, 2**20), 0, False, "extent"),
        ((2**31 + 1, 64, 1), (64, 1, 0), 0, False, "coordinates"),
        ((512, 1024), (1024, 1), 0, False, "rank"),
        ((512, 1001, 2), (1008, 1, 2**20), 0, True, "store-overrun"),
        ((512, 1024, 2), (1024, 1, 0), 0, True, "store-overlap"),
        ((512, 1024, 2), (512, 1, 2**20), 0, True, "store-overlap"),
    ],
)
def test_check_refuses(shape, strides, address, store, rule):
    plan = tma.plan(DYNAMIC, K_MAJOR)
    assert rule_of(plan.check, shape, strides, address, store=store) == rule
    if store:
        assert plan.check(shape, strides, address).global_dim == (shape[1], shape[0], shape[2])


def test_interleaved_rows_that_do_not_overlap_can_be_stored():
    assert tma.plan(DYNAMIC, K_MAJOR).check((3, 8, 2), (16, 1, 24), 0, store=True).global_strides == (32, 48)


@pytest.mark.parametrize("coord", [(4, 0), (0, -1), (0, 0, 0), (0.5, 0), ((0, 0), 0)])
def test_tile_coordinates_are_checked(coord):
    assert rule_of(tma.plan(ROW_MAJOR, K_MAJOR).instructions, coord) == "tile-coordinate"


def test_a_pasted_tensor_brings_its_type():
    gmem, smem = "tensor<ptr<bf16, gmem, align<16>> o (?,?):(?{i64},1)>", "(128,64):(64,1)"
    assert tma.plan(gmem, smem).dtype == "bfloat16"
    assert tma.plan(ROW_MAJOR, f"tensor<ptr<f8E4M3FN, smem, align<1024>> o {smem}>").dtype == "float8_e4m3fn"
    assert tma.plan(gmem, smem, dtype="uint16").dtype == "uint16"
    assert rule_of(tma.plan, gmem, f"tensor<ptr<f16, smem> o {smem}>") == "dtype"


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("bfloat16", "bf16 BF16 torch.bfloat16 cutlass::bfloat16_t cutlass.BFloat16 __nv_bfloat16"),
        ("float16", "f16 fp16 half cutlass::half_t"),
        ("tfloat32", "tf32 cutlass::tfloat32_t"),
        ("float8_e4m3fn", "e4m3 f8E4M3FN fp8_e4m3 Float8E4M3FN cutlass::float_e4m3_t"),
        ("uint8", "u8 uint8_t 8"),
        ("int32", "i32 s32"),
    ],
)
def test_types_have_their_usual_spellings(name, spellings):
    assert {tma.plan(ROW_MAJOR, "(8,16):(16,1)", dtype=text).dtype for text in spellings.split()} == {name}


@pytest.mark.parametrize(
    ("gmem", "smem", "tile", "stages", "warns"),
    [
        ("(?,?,?):(?,1,?)", "((8,16),(64,1),(1,3)):((64,512),(1,0),(0,8192))", None, 3, True),
        ("(512,1024,1):(1024,1,0)", "(128,64,3):(64,1,8192)", None, 3, True),
        ("(512,1024):(1024,1)", "(128,64,3):(64,1,8192)", None, 3, False),
        ("(?,?,?):(?,1,?)", "((128,16),1,4,3):((64,1),0,16,8192)", (128, 64), 3, False),
        ("(?,?,?):(?,1,?)", "(128,64,3):(64,1,8192)", None, 1, True),
        ("(?,?,?):(?,1,?)", "((8,16),(64,1),(1,3)):((64,512),(1,0),(0,8192))", (128, 64, 3), 1, False),
    ],
)
def test_stages_are_recognised_or_warned_of(gmem, smem, tile, stages, warns):
    plan = tma.plan(gmem, f"S<3,4,3> o 0 o {smem}", tile)
    assert (plan.stages, plan.bytes_per_tile) == (stages, 3 * 16384 // stages)
    assert ("[stages]" in plan.explain()) == warns
