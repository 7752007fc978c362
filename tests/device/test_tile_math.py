"""Arithmetic, reductions, masks, slices and atomics on register tiles, for each kind of fragment."""

import math

import pytest
import torch

import cutekit
from cutekit import layouts
from cutekit.device import (
    LayoutFragment,
    MmaFragment,
    RegisterTile,
    RowFragment,
    SharedTile,
    VectorFragment,
    copy,
    loop,
    maximum,
    minimum,
    thread_index,
    when,
    where,
)
from cutekit.views import atoms

hopper = pytest.mark.only("sm90")
ODD = LayoutFragment(layouts.parse("((2,16,2),2):((16,1,32),64)"), (32, 4))
ARRANGEMENTS = {
    "mma": (MmaFragment(), (2, 3)),
    "rows": (RowFragment(), (2, 1)),
    "vector": (VectorFragment(4, rows=8), (2, 3)),
    "any layout": (ODD, (1, 3)),
}


def loaded(source, shape, dtype=None, **arrangement):
    tile = RegisterTile(dtype or source.dtype, shape, **arrangement)
    copy(source, tile)
    return tile


def test_layouts_are_the_catalogues():
    assert (layouts.to_numpy(RegisterTile("float32", (64, 96), 4).layout) == layouts.to_numpy(atoms.wgmma(96).c)).all()
    by_rows, atom = RegisterTile("float32", (32, 16), fragment=RowFragment()).T, atoms.tmem_load("32x32b", 16)
    assert (layouts.to_numpy(by_rows.layout) == layouts.to_numpy(atom.dst)).all()
    assert RegisterTile("float32", (16, 1)).layout == layouts.parse("((4,8),2):((0,1),8)")
    assert "T31" in RegisterTile("float16", (16, 8))._repr_html_()


@hopper
@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_reductions_broadcasts_and_masks(device, name):
    fragment, warps = ARRANGEMENTS[name]

    @cutekit.kernel(warps=6)
    def statistics(block, x, bias, softmax, lowest, totals, where_is):
        with when(block.warp < (2 if name == "rows" else 6)):
            tile = loaded(x, (64, 48), "float32", warps=warps, fragment=fragment)
            row = tile.like(shape=(1, 48))
            copy(bias, row)
            tile += row
            rows, columns = tile.row_indices(), tile.column_indices()
            masked = where((columns <= rows) & (columns < x.shape[1]), tile, -math.inf)
            weights = (masked - masked.max(axis=1)).exp()
            copy(weights / weights.sum(axis=1), softmax)
            copy(tile.T.min(axis=1), lowest)
            copy(tile.sum(axis=1), totals, reduce="add")  # Many threads hold each sum, and one adds it.
            where_is[0] = where(tile == tile.max(), rows * 100 + columns, -1).max().item()

    x, bias = torch.randn(64, 44, device=device).half(), torch.randn(44, device=device)
    softmax, lowest, totals = (torch.ones(shape, device=device) for shape in ((64, 44), 44, 64))
    where_is = torch.zeros(1, dtype=torch.int64, device=device)
    statistics(x, bias, softmax, lowest, totals, where_is, grid=1)
    y = x + bias
    assert torch.allclose(softmax, y.masked_fill(torch.ones_like(y).triu(1).bool(), -math.inf).softmax(1), atol=1e-6)
    assert torch.equal(lowest, y.amin(0)) and torch.allclose(totals, 1 + y.sum(1), atol=1e-4)
    assert divmod(where_is.item(), 100) == divmod(y.argmax().item(), 44)


FORMULAS = [
    lambda x, y, m: 2 - x * y / 3 + x**2 - (-y),
    lambda x, y, m: x.exp() + x.exp2() + y.tanh() + y.sigmoid() + x.erf() + x.sin() * y.cos(),
    lambda x, y, m: (abs(x) + 1).log() + (y.abs() + 1).log2() + x.abs().sqrt() + y.abs() ** 1.5,
    lambda x, y, m: (x.abs() + 1).rsqrt() + (y.abs() + 1).reciprocal() + 1 / (x * x + 1),
    lambda x, y, m: (3 * x).floor() + (3 * y).ceil() + (4 * x).round() + x.clamp(-0.5, 0.25),
    lambda x, y, m: m.maximum(x, y) - m.minimum(x, y) * m.where((x > y) ^ ~(y <= 0), x, 2.0) + (x != y),
]


@hopper
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.sm90)], ids=str)
def test_math_is_torchs(device, dtype):
    @cutekit.kernel()
    def calculate(block, x, y, out):
        tiles = [loaded(source, (1, 64), fragment=VectorFragment(2)) for source in (x, y)]
        for i, formula in enumerate(FORMULAS):
            copy(formula(*tiles, cutekit.device), out[i])

    x, y = torch.randn(2, 64, dtype=dtype, device=device)
    out = x.new_empty(len(FORMULAS), 64)
    calculate(x, y, out, grid=1)
    for result, formula in zip(out, FORMULAS, strict=True):
        tolerance = 100 * torch.finfo(dtype).eps
        assert torch.allclose(result, formula(x, y, torch), atol=tolerance, rtol=tolerance)


@hopper
def test_a_nan_wins_every_maximum_and_minimum(device):
    @cutekit.kernel()
    def extremes(block, x, out):
        tile = loaded(x, (16, 8))
        for i, result in enumerate((tile.max(1), tile.to("float64").min(1), maximum(tile, 9).min(1))):
            copy(result, out[i])
        copy(minimum(tile, 0.0).sum(1), out[3], reduce="max")
        copy(tile.max(1), out[4], reduce="min")

    x, out = torch.randn(16, 8, device=device), torch.randn(5, 16, device=device) * 3
    x[5, 3] = math.nan
    atomic = out[3].maximum(x.clamp(max=0).sum(1)), out[4].minimum(x.amax(1))
    extremes(x, out, grid=1)
    assert torch.allclose(out, torch.stack([x.amax(1), x.amin(1), x.clamp(9).amin(1), *atomic]), equal_nan=True)


@hopper
def test_integer_and_bool_tensors(device):
    @cutekit.kernel()
    def integers(block, flags, *, u8, i8, i16, i32, i64, sums):
        for i, x in enumerate((u8, i8, i16, i32, i64)):
            tile, mask = (loaded(source, (16, 16), fragment=VectorFragment(8, 16)) for source in (x, flags))
            copy(where(mask, tile // 3 + tile % 5, tile), x)
            sums[i] = tile.sum().item()

    flags = torch.rand(16, 16, device=device) < 0.5
    kinds = {"u8": torch.uint8, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64}
    given = {name: torch.randint(-100, 100, (16, 16), device=device).to(kind) for name, kind in kinds.items()}
    given["i64"] <<= 33
    changed, sums = {name: x.clone() for name, x in given.items()}, torch.zeros(5, dtype=torch.int64, device=device)
    integers(flags, **changed, sums=sums, grid=1)
    for x, result, total in zip(given.values(), changed.values(), sums, strict=True):
        assert torch.equal(result, torch.where(flags, x // 3 + x % 5, x)) and total == x.sum()


@hopper
def test_scalars_gathers_and_counters(device):
    @cutekit.kernel()
    def lookup(block, table, indices, factor, out, is_large, counter, tickets):
        tile = RegisterTile(table.dtype, (1, 32), fragment=VectorFragment(1))
        for i in loop(0, indices.shape[0]):
            copy(table[indices[i]], tile)
            copy(table, other := tile.like(), at=(indices[i], 0))
            copy(tile.to("float32") * factor[()] + other, out[i])
        copy(tile.column_indices().map(lambda j: table[j, 2] > 0, dtype="bool"), is_large)
        tickets[counter.atomic_add(0, 1)] = thread_index()

    table, indices = torch.randn(9, 20, device=device).bfloat16(), torch.tensor([3, 2**32, 8, -1], device=device)
    out, is_large = torch.ones(4, 20, device=device), torch.ones(12, dtype=torch.bool, device=device)
    counter, tickets = (torch.zeros(n, dtype=torch.int32, device=device) for n in (1, 32))
    lookup(table, indices, torch.tensor(2.0, device=device), out, is_large, counter, tickets, grid=1)
    assert torch.equal(out[::2], 3 * table[[3, 8]].float()) and not out[1::2].any()
    assert is_large.tolist() == (table[:, 2] > 0).tolist() + [False] * 3
    assert counter == 32 and sorted(tickets.tolist()) == list(range(32))


@hopper
def test_slices_are_views_and_blocks_add_atomically(device):
    @cutekit.kernel(warps=2)
    def gated(block, x, single, half):
        tile = loaded(x, (64, 32), warps=2)
        tile[32:] *= 2
        tile[:, :16] = tile[:, :16] * tile[:, 16:]
        for out in (single, half):
            copy(tile[:, :16], out, reduce="add")

    x = torch.randint(-3, 4, (64, 32), device=device).half()
    single, half = torch.ones(64, 16, device=device), torch.ones(64, 15, device=device).half()
    gated(x, single, half, grid=3)
    x[32:] *= 2
    assert torch.equal(single, 1 + 3 * (x[:, :16] * x[:, 16:]).float()) and torch.equal(half, single[:, :15].half())


@pytest.mark.only("sm100")
def test_printing(device, capfd):
    @cutekit.kernel(warps=2)
    def show(block, x):
        loaded(x, (32, 24), warps=2).print("x")

    x = torch.arange(32 * 24, device=device).view(32, 24).half()
    show(x, grid=1)
    lines = [line.split("]") for line in capfd.readouterr().out.splitlines()]
    assert [label for label, _ in lines[:3]] == ["x[0, 0:16", "x[0, 16:24", "x[1, 0:16"]
    assert [float(word) for _, row in lines for word in row.split()] == x.flatten().tolist()


def tile(dtype="float32", shape=(32, 32), **arrangement):
    return RegisterTile(dtype, shape, **arrangement)


OUTSIDE = tile()
MISUSES = {
    "differ in shape": lambda block, x: tile() + tile(shape=(32, 8)),
    "different warps or lanes": lambda block, x: tile() + tile(fragment=RowFragment()),
    "Give them the same warps": lambda block, x: tile() + tile().sum(1).T,
    "move between threads": lambda block, x: tile()[:, 4:12],
    "Rows 16:32": lambda block, x: tile()[16:32, 3:4],
    "slices of Python integers": lambda block, x: tile()[0, 0],
    "does not fit in RegisterTile": lambda block, x: tile().sum(1).assign(tile()),
    "does not fit in a tensor": lambda block, x: copy(tile(), x[0]),
    "made outside a kernel": lambda block, x: OUTSIDE + 1,
    "axis is 2": lambda block, x: tile().sum(2),
    "truth value": lambda block, x: 1 if tile() > 0 else 0,
    "The mask is float32": lambda block, x: where(tile(), 1.0, 2.0),
    "integer or bool": lambda block, x: tile() % 2,
    "cannot hold a float32": lambda block, x: tile("int32").__imul__(0.5),
    "no atomic max of float16": lambda block, x: copy(tile(), x, reduce="max"),
    "reduce takes a register tile": lambda block, x: copy(
        x, block.allocate(SharedTile("float16", (8, 16))), reduce="add"
    ),
    "do not wrap": lambda block, x: x[0, -1],
    "does not cover": lambda block, x: LayoutFragment("(32,2):(1,64)", (32, 4)),
    "a VectorFragment": lambda block, x: tile(shape=(1, 8192), warps=(1, 4)),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_fails_while_tracing(message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        cutekit.kernel(warps=4)(MISUSES[message]).compile(torch.empty(64, 64, dtype=torch.float16))
