import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from tma_oracle import ITEMSIZES, random_plans
from typer.testing import CliRunner

from cutekit import layouts as L
from cutekit import tma
from cutekit._planner._explain import dsl_box
from cutekit._planner._landing import landing
from cutekit.cli import app

ROW_MAJOR = "(512,1024):(1024,1)"
SWIZZLED = "Sw<3,4,3> o 0 o (128,64):(64,1)"


def words(plan):
    return " ".join(plan.explain().split())


def test_every_step_has_its_value():
    plan = tma.plan(ROW_MAJOR, SWIZZLED, multicast=2)
    names = list(plan.steps)
    for name in names[names.index("cta_v_map") :]:
        assert f"{name} {plan.steps[name]} " in words(plan)
    assert "instructions 1 of 8192 bytes from each of 2 CTAs" in words(plan)
    assert "barrier bytes 16384" in words(plan)
    assert "starts at (64*t1, 128*t0)" in words(plan)
    assert "adds (0,64), lands at byte 8192, from CTA 1" in words(plan)
    assert "128 (1,8) (1,0) (1,24) (1,16)" in words(plan)


@pytest.mark.parametrize(
    ("gmem", "smem", "multicast", "phrase"),
    [
        (ROW_MAJOR, SWIZZLED, 1, "covers the whole tile"),
        (ROW_MAJOR, "(8,64):(128,1)", 1, "gap from byte 128 to byte 256"),
        (ROW_MAJOR, "(128,(64,2)):(64,(1,8192))", 1, "goes back to mode 1 in steps of 64"),
        ("(?,?):(?,1)", "(512,64):(64,1)", 1, "at most 256 elements along a dimension, and 256 is"),
        ("(?,?):(?,1)", "(257,64):(64,1)", 1, "has 257 along mode 0, and no legal box"),
        ("(?,?):(?,1)", "Sw<3,4,3> o 0 o (8,128):(128,1)", 1, "wider than the 128-byte swizzle"),
        (ROW_MAJOR, "(3,128):(128,1)", 2, "dealt out evenly to 2 CTAs"),
        ("(100,24):(32,1)", "(8,32):(32,1)", 1, "C++ CuTe's descriptor fails [oob-not-clipped]"),
        (ROW_MAJOR, "(512,64):(64,1)", 1, "would differ: a box of (64,256), and 2 of them"),
        ("(512,64):(64,1)", "(4,64):(64,1)", 1, "one dimension for each mode"),
        ("(?,1024):(?,1)", SWIZZLED, 1, "global_dim (1024,?)"),
    ],
)
def test_reasons(gmem, smem, multicast, phrase):
    assert phrase in words(tma.plan(gmem, smem, multicast=multicast))


@pytest.mark.parametrize(
    ("gmem", "smem", "options", "rules"),
    [
        (ROW_MAJOR, SWIZZLED, {}, []),
        ("(512,1001):(1008,1)", SWIZZLED, {}, ["store-overrun"]),
        ("(512,1024):(0,1)", SWIZZLED, {}, ["store-overlap"]),
        (ROW_MAJOR, "(257,64):(64,1)", {}, ["many-instructions"]),
        (ROW_MAJOR, "(256,(256,2)):(256,(1,65536))", {}, ["smem-size"]),
        ("(8,1001):(1008,1)", SWIZZLED, {"internal_dtype": "uint32"}, ["store-overrun", "internal-dtype"]),
        (ROW_MAJOR, "Sw<2,5,2> o 0 o (128,64):(64,1)", {}, ["architecture"]),
        (f"({2**32},64):(64,1)", SWIZZLED, {}, ["coordinates"]),
        ("(512,1024):(1,512)", "(128,64):(1,128)", {"tile": (64, 128)}, ["tile-shape"]),
    ],
)
def test_warnings(gmem, smem, options, rules):
    plan = tma.plan(gmem, smem, **options)
    assert [warning.rule for warning in plan.warnings] == rules
    assert all(f"[{rule}]" in plan.explain() for rule in rules)


def test_the_pictures_of_random_plans_show_what_the_layout_says():
    for plan in random_plans(80, 11):
        sizes = [int(np.prod(extent)) for extent in plan.tile]
        for row, chunks in enumerate(landing(plan, 4)):
            for column, chunk in enumerate(chunks):
                if chunk is not None:
                    offset = plan.smem.layout(L.Layout(sizes)(chunk.position)) * ITEMSIZES[plan.dtype]
                    assert plan.smem.swizzle(offset) == 128 * row + 16 * column
        page = ElementTree.fromstring(plan.explain()._repr_html_())
        assert str(plan.smem) in "".join(page.itertext())
        assert page.find(".//{http://www.w3.org/2000/svg}svg") is not None


def test_the_dsl_picks_the_box_that_explain_says():
    from cutlass import Float16, Int32, cute
    from cutlass.cute.nvgpu import cpasync

    smems = ["(4,64):(64,1)", "(257,64):(64,1)", "(300,64):(64,1)", "(2,512):(512,1)", "(8,(32,2)):(32,(1,256))"]
    smems += [f"Sw<3,4,3> o 0 o {layout}" for layout in ("(4,64):(64,1)", "(8,128):(128,1)", "(4,16):(16,1)")]
    plans = [tma.plan(f"(512,{n}):({n},1)", smem) for smem in smems for n in [L.size(L.parse(smem)[1])]]
    plans.append(tma.plan("(512,64):(?,1)", smems[0]))
    boxes = []

    def ask_the_dsl(unknown):
        for plan in plans:
            layout = cute.make_layout(plan.gmem.shape, stride=tuple(d or unknown for d in plan.gmem.stride))
            gmem = cute.make_tensor(cute.make_ptr(Float16, 0, cute.AddressSpace.gmem, assumed_align=16), layout)
            plain, swizzle = plan.steps["slayout"], cute.make_swizzle(plan.steps["smem_swizzle"].bits, 4, 3)
            smem = cute.make_composed_layout(swizzle, 0, cute.make_layout(plain.shape, stride=plain.stride))
            atom, _ = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), gmem, smem, plan.tile)
            gbasis = L.parse(re.search(r'tma_gbasis = <"([^"]*)', str(atom._trait.value.type))[1])
            boxes.append(tuple(size for size in map(L.size, gbasis) if size > 1))

    @cute.jit
    def host(unknown: Int32):
        ask_the_dsl(unknown)

    cute.compile(host, Int32(0), options="--gpu-arch sm_90a")
    assert boxes == [dsl_box(plan._uncut) for plan in plans]


def test_the_plan_command():
    result = CliRunner().invoke(app, ["tma", "plan", ROW_MAJOR, SWIZZLED, "--tile", "128,64", "--at", "2,3"])
    assert result.exit_code == 0
    assert result.output.startswith(tma.plan(ROW_MAJOR, SWIZZLED).explain())
    assert "coordinates (192, 256) to byte 0" in result.output
    for gmem, message in (("(512,1001):(1001,1)", "Pad each row to 1008"), ("(512,", "LayoutError")):
        result = CliRunner().invoke(app, ["tma", "plan", gmem, SWIZZLED])
        assert result.exit_code == 1 and message in result.output


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["plan", ROW_MAJOR, SWIZZLED, "--dtype", "bf16"], 0, "tiles of bfloat16"),
        (["plan", f"tensor<ptr<bf16, gmem> o {ROW_MAJOR}>", SWIZZLED], 0, "tiles of bfloat16"),
        (
            ["im2col", "(2,64,6,7):(2688,1,448,64)", SWIZZLED, "--filter=3x1", "--padding=same", "--tap=2"],
            0,
            "tap (2,0)",
        ),
        (["im2col", "(2,64,6,7):(2688,1,448,64)", SWIZZLED, "--filter=3", "--stride=9"], 1, "[element-stride]"),
        (["im2col", "(2,64,6,7):(2688,1,448,64)", SWIZZLED, "--filter=wide"], 2, "--filter"),
        (["gather", ROW_MAJOR, SWIZZLED], 0, "32 of 512 bytes"),
    ],
)
def test_each_mode_has_a_command(arguments, code, words):
    result = CliRunner().invoke(app, ["tma", *arguments])
    assert result.exit_code == code and words in result.output


def test_the_diagnose_command():
    dump = Path(__file__).parent / "data/tma_dump.txt"
    for arguments, stdin in (([str(dump)], None), ([], dump.read_text())):
        result = CliRunner().invoke(app, ["tma", "diagnose", *arguments], input=stdin)
        assert result.exit_code == 0 and "[stride-alignment]" in result.output
    result = CliRunner().invoke(app, ["tma", "diagnose"], input="nothing")
    assert result.exit_code == 1 and "no descriptor dump" in result.output


def test_planning_loads_neither_torch_nor_the_dsl():
    code = f"import sys; from cutekit import tma; tma.plan({ROW_MAJOR!r}, {SWIZZLED!r}).explain(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(__file__).parents[1]).split()
    assert "cutekit.tma" in loaded and not {"torch", "cutlass", "cuda"} & set(loaded)
