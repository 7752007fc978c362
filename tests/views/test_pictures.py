"""What the pictures say, read back from their SVG and their text."""

import xml.etree.ElementTree as ET

import pytest
from rich.console import Console

from cutekit import layouts as L
from cutekit import views
from cutekit.views import _picture, atoms

SVG = "{http://www.w3.org/2000/svg}"


def hovers(picture):
    return [title.text for title in ET.fromstring(picture.svg()).iter(f"{SVG}title")]


def test_an_index_grid_in_a_terminal_and_in_a_notebook():
    a = L.parse("(2,3):(3,1)")
    assert str(views.draw(a)) == "(2,3):(3,1)\n    0 1 2\n0 | 0 1 2\n1 | 3 4 5"
    assert hovers(views.draw(a))[5] == "(1,2) → 5, index 5"
    assert "(1,2) → 5" in a._repr_html_() and 'fill="currentColor"' in a._repr_html_()


@pytest.mark.parametrize("text", ["():()", "1:0", "(8):(-1)", "(2,2,2):(1/2@0,1@1@1,0)", "Sw<2,0,-2> o 3 o 16:1"])
def test_odd_layouts_are_drawn_whole(text):
    assert len(hovers(views.draw(text))) == L.size(text)


def test_large_layouts_are_cropped_with_a_note():
    huge = L.Layout((1 << 40, 1 << 40), (1 << 40, 1))
    pictures = [
        views.draw(huge, rows=3, columns=4),
        views.draw_banks(huge, "float32", rows=3, columns=4),
        views.draw_tiling(huge, (2, 2), rows=3, columns=4),
        views.draw_tv(huge, huge.shape, rows=3, columns=4),
    ]
    for picture in pictures:
        assert len(hovers(picture)) == 12 and f"first 3 x 4 of {1 << 40}" in picture.svg()
    assert "element (0,1) of tile (1,1)" in hovers(pictures[2])[-1]
    assert hovers(pictures[3])[-1] == "(2,3): thread 3 (warp 0, lane 3), value 2"
    assert "first 8 columns" in views.draw("64:1").text(width=27)


def test_thread_value_pictures_invert_their_layout():
    atom = atoms.wgmma(64)
    cells = atom.draw().cells
    for thread in range(128):
        for value in range(32):
            column, row = divmod(atom.c(thread, value), 64)
            assert cells[row][column].label == f"T{thread}\nV{value}"
    assert hovers(views.draw_tv("((2,2),2):((0,1),1)", 4)) == [
        "0: thread 0 (warp 0, lane 0), value 0, and 1 more",
        "1: thread 0 (warp 0, lane 0), value 1, and 3 more",
        "2: thread 2 (warp 0, lane 2), value 1, and 1 more",
        "3: no thread",
    ]
    assert views.draw_tv("(2,3):(1@1,1@0)", (3, 2)).cells[2][1].label == "T1\nV2"


def test_an_overhanging_tile_stays_in_its_own_column():
    picture = views.draw_tiling("(6,8):(8,1)", (4, 3))
    assert hovers(picture)[1] == "(0,1) → 1, element (0,1) of tile (0,0)"
    assert len({cell.fill for row in picture.cells for cell in row}) == 6


def test_a_swizzle_gives_each_row_of_a_column_another_colour():
    for picture in (views.draw(atoms.smem_atom()), views.draw_banks(atoms.smem_atom())):
        assert len({row[0].fill for row in picture.cells}) == 8
    assert [row[0].label for row in picture.cells] == [str(4 * k) for k in range(8)]


def test_text_stays_text():
    nasty = '<script>"&[bold]'
    picture = views.Picture(nasty, [[_picture.Cell(nasty, _picture.EMPTY, nasty)]], (nasty,))
    assert "<script>" not in picture._repr_html_() and hovers(picture) == [nasty]
    console = Console(width=80, record=True)
    console.print(picture)
    assert console.export_text().count(nasty) == 3


def test_ink_contrasts_with_every_fill():
    def luminance(colour):
        channels = (int(colour[k : k + 2], 16) / 255 for k in (1, 3, 5))
        return sum(weight * part**2.2 for weight, part in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    fills = [*map(_picture.category, range(32)), *(_picture.ramp(k / 20) for k in range(21)), _picture.EMPTY]
    assert min((luminance(fill) + 0.05) / (luminance(_picture._INK) + 0.05) for fill in fills) > 4.5


def test_atoms_are_drawn_with_every_element_owned():
    for atom in (
        atoms.mma_sync("e4m3"),
        atoms.tcgen05(128, 32, cta_group=2),
        atoms.ldmatrix(2),
        atoms.tmem_store("16x64b"),
    ):
        assert atom.name in atom._repr_html_() and "no thread" not in atom._repr_html_()


def test_the_tf32_wgmma_fragment_equals_that_of_cpp_cute():
    # The DSL has no such operation to compare with. This is GMMA::ALayout_64x8.
    assert str(atoms.wgmma(8, "tf32", a_in_registers=True).a) == "((4,8,4),(2,2)):((64,1,16),(8,256))"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: views.draw("8:1", rows=10**6), "at most 256"),
        (lambda: views.draw_tv("8:1", (2, 4)), "two modes"),
        (lambda: views.draw_tv("(32,4):(4,1)", (8, 8)), "outside"),
        (lambda: atoms.wgmma(12), "multiple of 8"),
        (lambda: atoms.tcgen05(256, 64), "64, 128"),
        (lambda: atoms.tcgen05(64, 64, "e2m1"), "m for FP4"),
        (lambda: atoms.blocked_scales(0, 4), "rows"),
        (lambda: atoms.tmem_scales(384, 4), "up to 256 rows"),
        (lambda: atoms.ldmatrix(4, "float32", transpose=True), "cannot transpose"),
        (lambda: atoms.tmem_load("16x256b", 64), "repeat"),
        (lambda: atoms.smem_atom("K", 128, atom_bytes=32), "atom_bytes"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(L.LayoutError, match=message):
        call()
