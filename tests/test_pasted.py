"""What people paste: logs, compilers' errors, source, and the printouts of atoms.

data/cpp_printouts.txt is what a program printed with C++ CuTe 4.2, and data/cpp_errors.txt is what g++ said of the
types of its first five layouts. data/pasted.jsonl is model-written, in the formats of public bug reports.
"""

import html
import json
import random
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cutekit import layouts as L
from cutekit import tma
from cutekit._paste._scan import MAX_TEXT
from cutekit.cli import app

DATA = Path(__file__).parent / "data"
CASES = [json.loads(line) for line in (DATA / "pasted.jsonl").read_text().splitlines()]
PRINTOUTS, ERRORS = ((DATA / f"cpp_{name}.txt").read_text(encoding="utf-8") for name in ("printouts", "errors"))
ROWS = "(8,64):(64,1)"
ROWS_TYPE = "Layout<Shape<_8,_64>, Stride<_64,_1>>"
IN_BYTES = f"Sw<3,4,3> o smem_ptr[16b](unset) o {ROWS}"

SPELLINGS = {
    ROWS_TYPE + "{}": ROWS,
    "Layout<Shape <Int<8>, Int<2 * 32>>,  // rows\n       Stride<Int<64>, _1> >": ROWS,
    "Layout<Shape<_8,Shape<_2,_1>>>": "(8,(2,1)):(1,(8,0))",
    "Layout<_4,_m1>": "4:-1",
    "const cute::Layout<cute::tuple<cute::C<8UL>, cute::C<(int)64>>, cute::LayoutRight> &": ROWS,
    "cute::Layout<cute::constant<int, 8>, std::integral_constant<unsigned long, 2ul>>": "8:2",
    "Layout<tuple<_2,_4>, tuple<ScaledBasis<ScaledBasis<C<3>,1>,0>, ScaledBasis<R<1,16>,1>>>": "(2,4):(3@1@0,1/16@1)",
    "make_layout(make_shape(Int<8>{}, 64), make_stride(_64{}, 1_c))": ROWS,
    "make_layout(Shape<_8,_64>{}, GenRowMajor{})": ROWS,
    "cute.make_layout((8, 128 // 2), stride=(64, 1))": ROWS,
    "cute.make_ordered_layout(order=(1, 0), shape=(8, 64))": ROWS,
    f"decltype(composition(Swizzle<3,3,3>{{}}, {ROWS_TYPE}{{}}))": f"Sw<3,3,3> o 0 o {ROWS}",
    f"ComposedLayout<Swizzle<3,3>, _16, {ROWS_TYPE}>": f"Sw<3,3,3> o 16 o {ROWS}",
    f"ComposedLayout<Swizzle<3,4,3>, smem_ptr_flag_bits<16>, {ROWS_TYPE}>": IN_BYTES,
    "GMMA::Layout_K_SW128_Atom<cutlass::half_t>": IN_BYTES,
    "cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, cute.make_layout(8))": "S<3,4,3> o 0 o 8:1",
    "UMMA::DescriptorIterator o (_1,_1,_4):(_0,_0,_2)": "(1,1,4):(0,0,2)",
    f'tensor<OpResult(%1 = "cute.get_iter"(%0) : (!view) -> !cute_nvgpu.smem_desc) o {ROWS}>': ROWS,
    f"tensor(raw_ptr(0x0400: f16, smem, align<1024>, S<3,4,3>) o {ROWS}, data=\n [[ 1.0, ],\n [ 3.0, ]])": IN_BYTES,
    f"Sw<3,4,3>_smem_ptr[16b](0x400) o {ROWS}:\n    0    1    2\n   64   65   66": IN_BYTES,
    f"Sw<3,4,3> o smem_sparse<2>_ptr[16b](unset) o {ROWS}": IN_BYTES,
    "(_8,_64):\n  (_64,_1)": ROWS,
    "make_tensor(make_gmem_ptr(a), make_shape(8, 64), make_stride(64, _1{}))": ROWS,
    "_8:_1": "8:1",
    "8:1": "8:1",
}
SURROUNDINGS = [
    lambda text: text,
    lambda text: f"```cpp\n{text}  // the shared tile\n```\n",
    lambda text: "> " + text.replace("\n", "\n> "),
    lambda text: "> > " + text.replace("\n", "\r\n> > "),
    lambda text: f"- `{text}`",
    lambda text: f"1. sA = {text};  # at 12:30",
    lambda text: f"“{text}”",
    lambda text: "2025-04-10T12:49:51.123Z " + text.replace("\n", "\n2025-04-10T12:49:52.456Z "),
    lambda text: f"[rank0]: kernel.cu:12:5: note: thread 0: sA: {text}\nsize(0): 128, done 3:4 times",
    lambda text: f"\x1b[35m\x1b[Ka.log\x1b[m\x1b[K: \x1b[01;31m\x1b[K{text[:2]}\x1b[m\x1b[K{text[2:]}",
    lambda text: html.escape(text),
    lambda text: json.dumps({"stdout": f"\n{text}\n"}),
]


def run(command, text, *options):
    arguments = ["layout", "-"] if command == "layout" else ["tma", "diagnose"]
    return CliRunner().invoke(app, [*arguments, *options], input=text, catch_exceptions=False)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_the_sample_of_pasted_texts(case):
    output = run(case["command"], case["text"]).stdout
    assert [words for words in case["says"] if words not in output] == []


@pytest.mark.parametrize("text", SPELLINGS, ids=range(len(SPELLINGS)))
def test_each_spelling_in_each_surrounding(text):
    want = L.parse(SPELLINGS[text])
    for surround in SURROUNDINGS:
        assert [found.layout for found in L.find_layouts(surround(text))] == [want], surround(text)
        assert L.parse(surround(text)) == want


def test_a_compilers_types_are_the_layouts_that_cute_prints():
    found, printed = L.find_layouts(ERRORS, [5, 64]), L.find_layouts(PRINTOUTS)[:5]
    assert [(item.layout, item.element_bits) for item in found] == [(x.layout, x.element_bits) for x in printed]
    assert [item.line for item in found] == [1, 2, 3, 4, 5] and found[3].dtype == "bfloat16_t"
    dynamic = L.find_layouts(ERRORS)[3]
    assert (dynamic.layout, dynamic.text) == (None, "(?,64):(?,1)") and "int, long int" in dynamic.problem
    assert L.parse("[with LShape=cute::tuple<cute::_8, cute::_64>, LStride=cute::tuple<_64, _1>]") == L.parse(ROWS)


def test_a_plan_takes_a_compilers_types():
    _, smem, _, gmem, _ = ERRORS.splitlines()
    plan = tma.plan(gmem, smem)
    assert (str(plan.gmem), plan.dtype, plan.stages, plan.bytes_per_tile) == ("(?,64):(?,1)", "bfloat16", 3, 16384)
    assert str(tma.plan("make_layout(make_shape(m, k), make_stride(k, _1{}))", smem).gmem) == "(?,?):(?,1)"
    assert "(?,64):(?,1)" in run("layout", gmem).stderr


def test_source_is_read_with_its_own_definitions():
    source = """
        static constexpr int kBlockK = 64;
        using Atom = decltype(composition(Swizzle<3, 3, 3>{},
                                          Layout<Shape<_8, Int<kBlockK>>, Stride<Int<kBlockK>, _1>>{}));
        // using Atom = Layout<_1>;
        using Tile = decltype(tile_to_shape(Atom{}, Shape<Int<kBlockM>, Int<kBlockK>>{}));
        using Other = decltype(tile_to_shape(Atom{}, TileShape{}));
    """
    atom, _, tile, other = L.find_layouts(source, [16])
    assert (atom.label, atom.line, tile.label) == ("Atom", 3, "Tile")
    assert tile.layout == L.tile_to_shape(atom.layout, (16, 64)) and "TileShape" in other.problem
    assert "no value for kBlockM" in L.find_layouts(source)[2].problem
    assert "no value for kBlockK" in L.find_layouts(source.replace("= 64", "= 64 > n ? 32 : 64"))[0].problem


def test_an_ordinary_log_has_no_layouts():
    log = """12:30:01 INFO x[0:4] a[1, 2:4] kernel.cu:12:5 at 10:45, ratio 1:1 here, localhost:8080 10.0.0.1:80
        kernel.cu(321): 5 errors; size(0): 128; block (0,0): 3; cond ? (1) : x; cuda:0 {"a": 1, "b":2}
        template <class Shape, class Stride> auto f(Layout<Shape, Stride> const& a, Swizzle<B, M, S>);"""
    assert L.find_layouts(log) == []


@pytest.mark.parametrize(
    "text",
    [
        "(4,8):(1,4",
        "8),3):((1,4),32)",
        "(4,8):(1,4,2)",
        "Layout<Shape<_2,_8>, Stride<…>>",
        "ComposedLayout<Swizzle<3,3,3>, C<0>, Layout<tuple<C<8>, ...",
        "cute.make_layout((x.shape[0], 8))",
        "Sw<3,4,> o 0 o (8,64):(64,1)",
        "composition(Swizzle<3,4,2>{}, Layout<_8>{})",
        "Tensor<ViewEngine<swizzle_ptr<Swizzle<3,4,3>, smem_ptr<T*>>>, Layout<_8>>",
        "composition(Layout<Shape<_4,_5>,Stride<_7,_1>>{}, Layout<_5,_3>{})",
    ],
)
def test_a_layout_that_cannot_be_read_is_reported_and_not_passed_over(text):
    found = L.find_layouts(f"a: 4:1\nb: {text}")
    assert found[1].layout is None and found[1].problem and found[1].line == 2
    with pytest.raises(L.LayoutError):
        L.parse(text)


def same_function(a, b):
    return L.coalesce(a, (1, 1)) == L.coalesce(b, (1, 1))


def test_printouts_give_the_tiled_layouts_that_cute_computes():
    ampere, volta, copy = L.find_atoms(PRINTOUTS)
    wanted = [L.parse(line[2:]) for line in PRINTOUTS.splitlines() if line[:2] in ("A ", "B ", "C ", "S ", "D ")]
    ours = [ampere.a, ampere.b, ampere.c, volta.a, volta.b, volta.c, copy.src, copy.dst]
    assert [same_function(a, b) for a, b in zip(ours, wanted, strict=True)] == [True] * 8
    assert (ampere.shape_mnk, ampere.atom.shape_mnk, copy.tile.shape) == ((32, 32, 16), (16, 8, 16), (32, 16))
    older = "\n".join(line for line in PRINTOUTS.splitlines() if "Shape_MNK" not in line and "Ref" not in line)
    for text in (older, *(surround(PRINTOUTS) for surround in SURROUNDINGS), " ".join(PRINTOUTS.split())):
        assert L.find_atoms(text) == [ampere, volta, copy]
    assert "T127V7" in run("layout", PRINTOUTS).stdout and "<svg" in copy._repr_html_()
    with pytest.raises(L.LayoutError, match="do not cover"):
        L.find_atoms(PRINTOUTS.replace("(_16,_8,_16)", "(_16,_8,_8)"))


@pytest.mark.parametrize(
    ("a", "b", "unknowns", "words"),
    [
        ('layout<"(4,5):(7,1)">', 'layout<"5:3">', [], "do not split"),
        ('layout<"((4,5),8):((7,1),100)">', 'tile<"[5:3;2:1]">', [], "cannot compose A = (4,5):(7,1) with B = 5:3"),
        ('memref<f16, smem, align<16>, "(4,5):(7,1)">', 'layout<"5:3">', [], "cannot compose A = (4,5):(7,1)"),
        ('layout<"(192,?):(1,192)">', 'layout<"(256,192):(1,256)">', [], "known only at run time"),
        ('layout<"(192,?):(1,192)">', 'layout<"(256,192):(1,256)">', [256], "gives (256,192):(1,256)"),
    ],
)
def test_the_dsls_failures_get_their_reason(a, b, unknowns, words):
    text = f"loc(\"a.py\":15:13): error: unable to compute the following composition: '!cute.{a}' o '!cute.{b}'\n"
    (reason,) = L.diagnose(text, unknowns)
    assert words in reason and reason in run("layout", text, *(f"--unknown={n}" for n in unknowns)).stdout


def test_a_failed_division_gets_its_reason():
    text = 'failed to perform a valid division of \'!cute.layout<"(4,5):(7,1)">\' by #cute.layout<"5:3">'
    assert "do not split" in L.diagnose(text)[0] and L.diagnose(ROWS) == []


def test_one_of_several_layouts_can_be_picked():
    text = f"sA: {ROWS}\nsB: {ROWS}\n\x07gA: (?,4):(4,1)\nsC: (2,2):(1,2)"
    listed = run("layout", text).stdout
    assert f"{ROWS}   [sA, sB, line 1]" in listed and "--unknown" in listed and "\x07" not in listed
    assert "8-way" in run("layout", text, "--pick=1", "--banks", "--dtype=bf16").stdout
    assert "(3,4):(4,1)" in run("layout", text, "--pick=2", "--unknown=3").stdout
    for options, words in [(["--banks"], "--pick"), (["--pick=4"], "3 different"), (["--pick=2"], "--unknown")]:
        result = run("layout", text, *options)
        assert result.exit_code == 1 and words in result.stderr


def test_limits():
    assert "limit" in run("layout", " " * (MAX_TEXT + 1)).stderr
    assert ROWS in run("layout", b"\xff\n" * 20_000 + ROWS.encode()).stdout
    assert L.find_layouts("Layout<" + "Shape<" * 5000) == []
    doubling = "a = make_layout(1)\n" + "a = make_layout(a, a)\n" * 100 + "b = 9\n" + "b = b * b\n" * 100
    assert all(len(found.text) < 10_000 for found in L.find_layouts(doubling + "Layout<Int<b>>"))


def test_fuzz_finds_layouts_that_read_back_and_raises_only_layout_errors():
    rng, count = random.Random(0), 0
    texts = [*SPELLINGS, *ERRORS.splitlines(), *(case["text"] for case in CASES if case["command"] == "layout")]
    texts += [PRINTOUTS[PRINTOUTS.index(name) :][:330] for name in ("TiledMMA", "TiledCopy")]
    pieces = ["", "int", "_0", "Shape<", "tile_to_shape(", "x = ", "None", *'()<>[]{},:_-@/?o "019*=\n\0٣²']
    for _ in range(1200):
        text = list(rng.choice(SURROUNDINGS)(rng.choice(texts)))
        for _ in range(rng.randint(1, 3)):
            at, other = rng.randrange(len(text) + 1), rng.choice(texts)
            start = rng.randrange(len(other))
            text[at : at + rng.randint(0, 3)] = rng.choice([rng.choice(pieces)] * 3 + [other[start : start + 20]])
        text = "".join(text)
        for found in L.find_layouts(text):
            assert (found.layout is None) == bool(found.problem), text
            count += not found.problem and L.parse(found.text) == found.layout
        try:
            L.diagnose(text), L.find_atoms(text), L.parse(text)
        except L.LayoutError as error:
            assert str(error)
    assert count > 500
