"""The everyday operations, by example, and the manual's examples."""

import doctest
import inspect
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cutekit import layouts as L

ROOT = Path(__file__).parent.parent
ATOM = "Sw<3,4,3> o smem_ptr[16b](unset) o (8,64):(64,1)"


@pytest.mark.parametrize(
    ("operation", "args", "want"),
    [
        (L.size, ("((2,3),4):((1,2),6)", (0, 1)), "3"),
        (L.coshape, ("(4,8):(2@0,1@1)",), "(7, 8)"),
        (L.flatten, (((1, (2,)), 3),), "(1, 2, 3)"),
        (L.group, ("(2,3,4):(1,2,6)", 1, 3), "(2,(3,4)):(1,(2,6))"),
        (L.select, ("(2,3,4):(1,2,6)", (2, 0)), "(4,2):(6,1)"),
        (L.append, ("8:1", "2:8"), "(8,2):(1,8)"),
        (L.prepend, ("(8,3):(1,8)", "2:0"), "(2,8,3):(0,1,8)"),
        (L.make_layout, ((2, 3), (3, 1)), "(2,3):(3,1)"),
        (L.make_ordered_layout, ((2, 2, 2, 2), (0, 2, 3, 1)), "(2,2,2,2):(1,4,8,2)"),
        (L.make_ordered_layout, (((2, 3), 4, 5), (1, 1, 0)), "((2,3),4,5):((5,10),30,1)"),
        (L.make_layout_like, ("(2,2,2,2):(0,20,40,1)",), "(2,2,2,2):(0,2,4,1)"),
        (L.coalesce_256, ("(16,16,2):(1,16,256)",), "(256,2):(1,256)"),
        (L.composition, ("(4,8):(8,1)", (None, "4:2")), "(4,4):(8,2)"),
        (L.composition, (L.Swizzle(1, 0, 1), "4:1"), "Sw<1,0,1> o 0 o 4:1"),
        (L.blocked_product, ("(2,2):(1,2)", (2, 3)), "((2,2),(2,3)):((1,4),(2,8))"),
        (L.tile_to_shape, ("(2,2):(1,2)", (4, 6), (1, 0)), "((2,2),(2,3)):((1,12),(2,4))"),
        (L.tile_to_shape, (ATOM, (16, 64)), "Sw<3,4,3> o smem_ptr[16b](unset) o ((8,2),(64,1)):((64,512),(1,0))"),
        (L.local_tile, ("(8,12):(12,1)", (4, 3, 2), (1, 0, None), (1, None, 1)), "((4,2,6):(12,1,2), 48)"),
        (L.recast, (ATOM, 16, 8), "Sw<3,4,3> o smem_ptr[8b](unset) o (8,128):(128,1)"),
        (L.recast, ("Sw<3,3,3> o 64 o (8,64):(64,1)", 16, 32), "Sw<3,2,3> o 32 o (8,32):(32,1)"),
        (L.recast, ("(16,2):(1,16)", 6, 8), "(12,2):(1,12)"),
        (L.upcast, ("(8,8):(1@0,1@1)", 4, 1), "(8,2):(1@0,1@1)"),
        (L.downcast, ("(4,1):(1,1)", 2), "(8,1):(1,2)"),
        (L.max_common_vector, (ATOM, "(8,64):(64,1)"), "8"),
        (L.max_common_vector, (ATOM, ATOM), "512"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_examples(operation, args, want):
    assert str(operation(*args)) == want


@pytest.mark.parametrize(
    ("operation", "args", "message"),
    [
        (L.composition, ("(4,6,8):(2,3,5)", "6:3"), r"at index 2 it gives 3, but A\(B\(2\)\) = A\(6\) = 7"),
        (L.composition, ("8:1", (2, 2)), "has only 1"),
        (L.composition, ("(4,4):(1,4)", "2:1@2"), "names mode 2"),
        (L.logical_divide, ("8:1", 0), "at least 1"),
        (L.right_inverse, (ATOM,), "swizzled"),
        (L.tile_to_shape, ("(8,16):(16,1)", (98, 16)), "104"),
        (L.upcast, ("(4,4):(1,1)", 4), "add up to 6"),
        (L.upcast, ("S<3,4,3> o 0 o 64:1", 2), "unit="),
        (L.recast, (ATOM, 8, 16), "16-bit"),
        (L.local_tile, ("(8,8):(1,8)", (4, 4), (2, 0)), "no tile"),
        (L.local_partition, ("(8,8):(1,8)", "(2,2):(1,2)", 4), "no thread 4"),
        (L.to_numpy, (L.Layout((1 << 20, 1 << 20)),), "may have"),
        (L.from_array, (np.zeros((0, 3)),), "empty"),
        (L.from_array, (np.zeros(4, "i4,i1")["f0"],), "whole"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_refusals_say_why(operation, args, message):
    with pytest.raises(L.LayoutError, match=message):
        operation(*args)


def test_any_arguments_give_an_answer_or_a_layout_error():
    odd = [
        "(4,2):(2,1)",
        "():()",
        "(2,2):(1/2@0,1@1)",
        "(2,2):(1@0@1,1@0)",
        ATOM,
        "Sw<1,0,1>",
        None,
        -1,
        2,
        1.5,
        (),
        (2, None),
    ]
    for name in sorted(set(L.__all__) - {"to_dsl"}):
        if inspect.isfunction(operation := getattr(L, name)):
            signature = inspect.signature(operation)
            for args in itertools.chain(*(itertools.product(odd, repeat=count) for count in (1, 2, 3))):
                try:
                    signature.bind(*args)
                except TypeError:
                    continue
                try:
                    result = operation(*args)
                except L.LayoutError:
                    continue
                if isinstance(result, L.Layout):
                    assert L.Layout(result.shape, result.stride) == result, (name, args)


def test_arrays_of_numpy_and_torch():
    import torch

    array = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
    for view in (array.T, array[::-1, 1:, ::2], np.broadcast_to(array[0], (3, 5, 6)), array[0, 0, 0, ...]):
        assert np.array_equal(L.to_numpy(L.from_array(view)) + view.flat[0], view)
    assert str(L.from_array(torch.empty(4, 6, 8)[:, ::2].permute(2, 0, 1))) == "(8,4,3):(1,48,16)"
    assert L.to_numpy(L.make_identity_layout((2, 3)))[1, 2].tolist() == [1, 2]


@pytest.mark.parametrize("module", ["core", "tensormap", "views", "tma"])
def test_any_module_can_be_imported_first(module):
    assert subprocess.run([sys.executable, "-c", f"import cutekit.{module}"], cwd=ROOT).returncode == 0


def test_importing_loads_nothing_heavy():
    code = "import sys, cutekit.layouts; print({'numpy', 'torch', 'cutlass', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "set()"


@pytest.mark.parametrize("page", ["layouts.md", "views.md"])
def test_the_manual_runs(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8").replace("```", "")
    test = doctest.DocTestParser().get_doctest(text, {}, page, page, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(test)
    assert result.attempted and not result.failed


def test_with_shape_keeps_each_value_at_its_index():
    inverse = L.left_inverse("(4,4):(4,1)")
    assert inverse.with_shape(8, 2) == L.with_shape(inverse, (8, 2)) == L.parse("((4,2),2):((4,1),2)")
    swizzled = L.parse("Sw<3,3,3> o 0 o (8,64):(64,1)")
    assert [swizzled.with_shape((2, 256))(i) for i in range(512)] == [swizzled(i) for i in range(512)]
    assert swizzled.compose(4, 8) == L.composition(swizzled, (4, 8))
    with pytest.raises(L.LayoutError, match="cannot compose"):
        L.with_shape("(4,5):(7,1)", 5, 4)


def test_the_regroupings_of_cutes_tutorials():
    a, nested = L.Layout((2, 3, 5, 7)), L.parse("((2,3),(5,7)):((1,2),(6,30))")
    assert L.take(a, 1, 3) == L.dice((None, 0, 0, None), a) == L.parse("(3,5):(2,6)")
    assert L.unflatten(a, ((0, 0), (0, 0))) == nested and L.get(nested, (1, 0)) == L.parse("5:6")
    assert L.replace(a, 2, "4:3") == L.parse("(2,3,4,7):(1,2,3,30)")
    assert L.zip_modes(nested) == L.parse("((2,5),(3,7)):((1,6),(2,30))") and L.product_each(nested) == (6, 35)
    assert L.congruent(nested, ((0, 0), (1, 1))) and not L.congruent(nested, (6, 35))
    assert L.weakly_congruent((6, 35), nested) and not L.weakly_congruent(nested, (6, 35))
    assert [L.shape_div((3, 6, 2, 8), n) for n in (6, 72)] == [(1, 3, 2, 8), (1, 1, 1, 4)]
    assert [L.shape_mod((3, 6, 2, 8), n) for n in (6, 9)] == [(3, 2, 1, 1), (3, 3, 1, 1)]
    refused = [
        (L.take, a, 2, 2),
        (L.get, a, 4),
        (L.replace, a, 4, a),
        (L.unflatten, a, (0, 0)),
        (L.shape_div, (6, 2), 4),
    ]
    for operation, *arguments in (*refused, (L.zip_modes, L.group(a, 0, 2))):
        with pytest.raises(L.LayoutError):
            operation(*arguments)
