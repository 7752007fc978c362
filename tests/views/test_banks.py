"""Bank conflicts, against known cases and a word-by-word count."""

import json
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from cutekit import layouts as L
from cutekit import views
from cutekit.views import atoms
from cutekit.views._elements import bits_of


@pytest.mark.parametrize(
    ("layout", "dtype", "access_bytes", "ways", "wavefronts"),
    [
        ("32:1", "float32", None, 1, 1),
        ("32:0", "float32", None, 1, 1),
        ("32:1", "int8", None, 1, 1),
        ("32:2", "float32", None, 2, 2),
        ("32:32", "float32", None, 32, 32),
        ("32:33", "float32", None, 1, 1),
        ("64:1", "float32", None, 1, 2),
        ("32:1", "float64", None, 1, 2),
        ("(32,4):(4,1)", "float32", None, 1, 4),
        ("32:4", "float32", 16, 1, 4),
        ("(32,4):(4,1)", "float32", 4, 4, 16),
        ("(32,8):(64,1)", "float16", None, 8, 32),
        ("(32,8):(72,1)", "float16", None, 1, 4),
        ("Sw<3,3,3> o 0 o (32,8):(64,1)", "float16", None, 1, 4),
        ("Sw<3,4,3> o 0 o (32,8):(64,1)", "float16", None, 2, 8),
        ("Sw<3,4,3> o smem_ptr[16b](unset) o (32,8):(64,1)", None, None, 1, 4),
        ("(8,32):(256,1)", "e2m1", None, 8, 8),
    ],
)
def test_known_cases(layout, dtype, access_bytes, ways, wavefronts):
    found = views.bank_conflicts(layout, dtype=dtype, access_bytes=access_bytes)
    assert (found.ways, found.wavefronts, found.conflict_free) == (ways, wavefronts, ways == 1)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "float32"])
@pytest.mark.parametrize("swizzle_bytes", [0, 32, 64, 128])
def test_ldmatrix_is_conflict_free_on_every_hardware_atom(swizzle_bytes, dtype):
    smem = L.tile_to_shape(atoms.smem_atom("K", swizzle_bytes, dtype), (64, 128))
    found = views.bank_conflicts(smem)
    assert (found.ways, found.access_bytes) == (1, 16)


def test_counts_equal_a_word_by_word_model():
    rng = random.Random(0)
    for _ in range(150):
        size, length = rng.choice([(1, 1), (2, 1), (2, 2), (2, 8), (4, 1), (4, 2), (4, 4), (8, 1), (8, 2)])
        shape = ((rng.randint(1, 8), rng.randint(1, 9)), (length, 2))
        a = L.Layout(shape, ((length * rng.randint(0, 40), length * rng.randint(0, 40)), (1, length * 5)))
        phases = defaultdict(lambda: defaultdict(set))
        for (thread, value), offset in np.ndenumerate(L.to_numpy(a)):
            for byte in range(offset * size, (offset + 1) * size):
                phases[value // length, thread // min(32, 128 // (size * length))][byte // 4 % 32].add(byte // 4)
        passes = [max(map(len, banks.values())) for banks in phases.values()]
        found = views.bank_conflicts(a, dtype=8 * size, access_bytes=size * length, op="store")
        assert (found.ways, found.wavefronts, found.ideal_wavefronts) == (max(passes), sum(passes), len(passes))


def test_wavefronts_equal_nsight_computes():
    cases = [
        json.loads(line) for line in (Path(__file__).parents[1] / "data/wavefronts.jsonl").read_text().splitlines()
    ]
    assert len(cases) == 300
    assert [views.wavefronts(c["addresses"], c["access_bytes"], c["op"]) for c in cases] == [
        c["wavefronts"] for c in cases
    ]


@pytest.mark.parametrize("op", ["load", "store"])
def test_layouts_meet_the_same_model(op):
    rng = random.Random(1)
    for _ in range(100):
        size = rng.choice([2, 4, 8, 16])
        a = L.Layout((2,) * 5, tuple(size // 2 * rng.choice([0, 0, 1, 2, 4, 8, 16, 33]) for _ in range(5)))
        found = views.bank_conflicts(L.Layout((a.shape,), (a.stride,)), dtype="float16", access_bytes=size, op=op)
        assert found.wavefronts == views.wavefronts([2 * a(lane) for lane in range(32)], size, op)


def test_neighbours_that_share_an_address_halve_a_wide_loads_phases():
    pairs = [lane // 2 * 16 for lane in range(32)]
    assert [views.wavefronts(pairs, 16, op) for op in ("load", "store", "ldmatrix")] == [2, 4, 4]
    assert views.wavefronts(np.array(pairs), 16) == 2


def test_a_conflict_names_its_threads():
    found = views.bank_conflicts("32:16", dtype="float32")
    assert (found.bank, found.threads) == (0, tuple(range(0, 32, 2))) and "16-way" in str(found)


@pytest.mark.parametrize(
    ("layout", "accesses", "dtype", "swizzle"),
    [
        ("(64,64):(64,1)", [], "float16", "Sw<3,4,3>"),
        ("(64,32):(32,1)", [], "float16", "Sw<2,4,3>"),
        ("(64,128):(128,1)", [], "float16", "Sw<3,4,4>"),
        ("(32,4):(4,1)", [], "float32", "Sw<0,4,3>"),
        ("(32,32):(32,1)", ["(32,32):(1@1,1@0)", "32:1"], "float32", "Sw<5,2,5>"),
    ],
)
def test_a_suggested_swizzle_removes_the_conflict_within_the_same_memory(layout, accesses, dtype, swizzle):
    fixed = views.suggest_swizzle(layout, *accesses, dtype=dtype)
    assert str(fixed.swizzle) == swizzle
    assert sorted(L.to_numpy(fixed).flat) == sorted(L.to_numpy(layout).flat)
    for access in accesses or [None]:
        after = views.bank_conflicts(fixed, access)
        assert (
            after.conflict_free and after.access_bytes == views.bank_conflicts(layout, access, dtype=dtype).access_bytes
        )


def test_types_by_any_name():
    assert [bits_of(x) for x in ("bf16", "torch.float8_e5m2", np.float32, np.dtype("int64"), "bool", 4)] == [
        16,
        8,
        32,
        64,
        8,
        4,
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: views.wavefronts(range(31), 1), "32 lanes, and these are 31"),
        (lambda: views.wavefronts(range(10**12), 1), "32 lanes, and these are more"),
        (lambda: views.wavefronts(range(32), 4), "lane 1 has the address 1"),
        (lambda: views.wavefronts([-4] * 32, 4), "lane 0 has the address -4"),
        (lambda: views.wavefronts([0] * 32, 3), "1, 2, 4, 8 or 16"),
        (lambda: views.wavefronts([0] * 32, 4, "ldmatrix"), "16 bytes, not of 4"),
        (lambda: views.wavefronts([0] * 32, 4, "read"), "'load', 'store'"),
        (lambda: views.bank_conflicts("32:1"), "dtype"),
        (lambda: views.bank_conflicts("32:1", dtype="flaot16"), "not an element type"),
        (lambda: views.bank_conflicts("32:1", dtype="float4"), "ambiguous"),
        (lambda: views.bank_conflicts(atoms.smem_atom(), dtype="float32"), "16-bit"),
        (lambda: views.bank_conflicts("S<3,4,3> o 0 o (8,64):(64,1)", dtype="float16"), "bytes"),
        (lambda: views.bank_conflicts("(32,4):(5,1)", dtype="float32", access_bytes=16), "multiples of 4"),
        (lambda: views.bank_conflicts("32:1", "64:1", dtype="float32"), "inside"),
        (lambda: views.bank_conflicts(L.Layout(1 << 40), dtype="float32"), "too many"),
        (lambda: views.suggest_swizzle("(32,32):(32,1)", None, "32:1", dtype="float32"), "no XOR swizzle"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(L.LayoutError, match=message):
        call()
