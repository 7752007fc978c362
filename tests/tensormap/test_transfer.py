import dataclasses
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from cutekit.tensormap import Im2colMap, TensorMap, TmaError, simulate_load, simulate_store
from cutekit.tensormap._transfer import transfer

DATA = Path(__file__).parents[1] / "data"
TRANSFERS = [json.loads(line) for line in (DATA / "hardware_transfers.jsonl").open()]
IMAGE = Im2colMap("uint8", (16, 3, 2, 1), (16, 48, 96), (-1, -1), (-1, -1), 16, 8)
RAGGED = TensorMap("float16", (13, 3), (32,), (16, 4), swizzle_bytes=32)


def noise(seed, size):
    return np.frombuffer(hashlib.shake_128(seed).digest(size), np.uint8).copy()


def test_equals_the_hardware():
    for case in TRANSFERS:
        gmem, smem = noise(b"gmem", case["gmem_bytes"]), noise(b"smem", case["smem_bytes"])
        simulate, written = (simulate_load, smem) if case["op"] == "load" else (simulate_store, gmem)
        simulate(TensorMap(**case["descriptor"]), gmem, smem, case["coords"])
        assert hashlib.sha256(written).hexdigest() == case["sha256"], case


def test_im2col_equals_the_hardware():
    for case in map(json.loads, (DATA / "im2col_transfers.jsonl").open()):
        gmem, smem = noise(b"gmem", case["gmem_bytes"]), noise(b"smem", case["smem_bytes"])
        simulate_load(Im2colMap(**case["descriptor"]), gmem, smem, case["coords"], offsets=case["offsets"])
        assert hashlib.sha256(smem).hexdigest() == case["sha256"], case


def test_an_im2col_store_walks_the_bounding_box():
    d = dataclasses.replace(IMAGE, lower_corner=(1, 0), upper_corner=(0, 0))
    gmem, smem = np.zeros((6, 16), np.uint8), np.arange(1, 9, dtype=np.uint8).repeat(16)
    simulate_store(d, gmem.ravel(), smem, (0, 2, 0, 0))
    assert gmem.tolist() == [[n] * 16 for n in (0, 0, 1, 0, 2, 3)]


@pytest.mark.parametrize(
    ("d", "coords", "offsets", "rule"),
    [
        (IMAGE, (0, 2, 0, 0), (0, 0), "im2col-start"),
        (IMAGE, (0, 0, -2, 0), (0, 0), "im2col-start"),
        (IMAGE, (0, 0, 0, 0), (0, 256), "im2col-offset"),
        (IMAGE, (0, 0, 0, 0), (-1, 0), "im2col-offset"),
        (IMAGE, (0, 0, 0, 0), (0,), "im2col-offset"),
        (RAGGED, (0, 0), (0,), "argument"),
        (
            TensorMap("16u6_align16b", (128,), (), (128,), swizzle_bytes=128, swizzle_atom="64B"),
            (0,),
            None,
            "store-only",
        ),
    ],
)
def test_refused_loads(d, coords, offsets, rule):
    with pytest.raises(TmaError, match=rule):
        simulate_load(d, noise(b"gmem", 96), np.zeros(128, np.uint8), coords, offsets=offsets)


def test_four_rows_move_like_four_boxes():
    d, rows = TensorMap("uint8", (200, 9), (208,), (128, 1), swizzle_bytes=128), (7, 9, 0, 3)
    for simulate in (simulate_load, simulate_store):
        got, want = ([noise(b"gmem", 9 * 208), noise(b"smem", 1024)] for _ in range(2))
        simulate(d, *got, (128, *rows), 512)
        for n, row in enumerate(rows):
            simulate(d, *want, (128, row), 512 + 128 * n)
        assert all(map(np.array_equal, got, want))


@pytest.mark.parametrize(("dtype", "width"), [("16u4_align16b", 8), ("16u6_align16b", 12)])
def test_sixteen_packed_values_start_each_chunk(dtype, width):
    d = TensorMap(dtype, (256, 3), (16 * width,), (128, 4), swizzle_bytes=128)
    gmem, smem = noise(b"gmem", 48 * width), np.full(512, 0xAB, np.uint8)
    simulate_load(d, gmem, smem, (128, 0))
    for row, chunk in np.ndindex(4, 8):
        data = gmem.reshape(3, 16, width)[row, 8 + chunk].tolist() if row < 3 else [0] * width
        assert smem.reshape(4, 8, 16)[row, chunk ^ row].tolist() == data + [0xAB] * (16 - width)
    assert d.box_bytes == 32 * width


def test_dense_four_bit_values_move_as_bytes():
    packed = TensorMap("16u4_align8b", (90, 3), (48,), (64, 4), swizzle_bytes=32)
    plain = TensorMap("uint8", (45, 3), (48,), (32, 4), swizzle_bytes=32)
    for store in (False, True):
        assert all(map(np.array_equal, transfer(packed, (32, 1), 0, store), transfer(plain, (16, 1), 0, store)))


def test_a_six_bit_store_drops_the_top_two_bits_of_each_byte():
    gmem, smem = np.zeros(192, np.uint8), noise(b"smem", 128)
    simulate_store(TensorMap("16u6_align16b", (256,), (), (128,)), gmem, smem, (128,))
    want = sum((value & 63) << 6 * n for n, value in enumerate(smem.tolist()))
    assert int.from_bytes(gmem.tobytes(), "little") == want << 768


def test_the_swizzle_follows_the_address_not_the_box():
    whole = TensorMap("uint8", (128, 8), (128,), (128, 8), swizzle_bytes=128)
    gmem, at_once, by_rows = noise(b"gmem", 1024), np.zeros(1024, np.uint8), np.zeros(1024, np.uint8)
    simulate_load(whole, gmem, at_once, (0, 0))
    for row in range(8):
        simulate_load(dataclasses.replace(whole, box_dim=(128, 1)), gmem, by_rows, (0, row), 128 * row)
    assert (at_once == by_rows).all()


def test_tfloat32_loads_round_as_on_an_h100():
    pairs = {0x3F801000: 0x3F800000, 0x3F803000: 0x3F804000, 0x3F801001: 0x3F802000, 0x80003000: 0x80004000}
    pairs |= {0x7F7FFFFF: 0x7F800000, 0x7F800001: 0x7FFFE000, 0xFFC00001: 0x7FFFE000}
    gmem, smem = np.array(list(pairs), np.uint32), np.zeros(8, np.uint32)
    simulate_load(TensorMap("tfloat32", (7,), (), (8,), oob_fill="nan"), gmem.view("u1"), smem.view("u1"), (0,))
    assert list(smem) == [*pairs.values(), 0x7FF77FF7]


def test_dimension_0_ignores_its_element_stride():
    d, gmem, smem = TensorMap("uint8", (64,), (), (32,), element_strides=(2,)), noise(b"gmem", 64), noise(b"smem", 32)
    simulate_load(d, gmem, smem, (16,))
    assert (smem == gmem[16:48]).all() and d.box_bytes == 32


def test_addresses_of_a_ragged_box():
    load, store = transfer(RAGGED, (0, 1), 256), transfer(RAGGED, (0, 1), 256, store=True)
    assert sorted(load.shared_bytes()) == list(range(256, 384))
    assert list(load.global_bytes()) == [*range(32, 58), *range(64, 90)]
    assert list(store.global_bytes()) == list(range(32, 96))


def test_addresses_wrap_around_at_64_bits():
    d = TensorMap("uint8", (16, 2**30, 9, 2**30 + 1), (16, 16, 2**34 - 16), (16, 4, 1, 1))
    gmem, smem = noise(b"gmem", 128), np.ones(64, np.uint8)
    simulate_load(d, gmem, smem, (0, 2**30 - 3, 5, 2**30))
    assert (smem[:48] == gmem[32:80]).all() and not smem[48:].any()
    with pytest.raises(TmaError, match="gmem-bounds"):
        simulate_load(d, gmem, smem, (0, 2**30 - 3, 2, 2**30))


def test_a_load_needs_no_bytes_past_the_tensor_but_a_store_does():
    gmem, smem = noise(b"gmem", 90), np.ones(128, np.uint8)
    simulate_load(RAGGED, gmem, smem, (0, 0))
    assert (smem[64:90] == gmem[64:]).all() and not smem[90:].any()
    with pytest.raises(TmaError, match="gmem-bounds"):
        simulate_store(RAGGED, gmem, smem, (0, 0))


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"coords": (4, 0)}, "coordinate-alignment"),
        ({"coords": (0, -1)}, "store-coordinates"),
        ({"coords": (0,)}, "coordinates"),
        ({"coords": (0, 2**31)}, "coordinates"),
        ({"smem_offset": 64}, "smem-dst-not-128B-aligned"),
        ({"d": TensorMap("uint8", (1,) * 5, (0,) * 4, (256,) * 4 + (1,), element_strides=(2,) * 5)}, "box-bytes"),
        ({"smem_offset": 128}, "smem-bounds"),
        ({"smem": np.zeros(128, np.float16)}, "argument"),
        ({"d": dataclasses.replace(RAGGED, global_strides=(26,))}, "stride-alignment"),
        ({"d": dataclasses.replace(RAGGED, swizzle_bytes=128, swizzle_atom="32B_flip_8B")}, "load-only"),
        ({"d": TensorMap("uint8", (16, 1, 1), (16, 16), (16, 1, 1), interleave_bytes=16)}, "not-modelled"),
        ({"d": TensorMap("16u4_align16b", (128, 1), (64,), (128, 1))}, "load-only"),
        ({"d": TensorMap("16u6_align16b", (128, 1), (96,), (128, 1)), "coords": (64, 0)}, "coordinate-alignment"),
        ({"d": TensorMap("16u4_align8b", (64, 1), (32,), (32, 1)), "coords": (16, 0)}, "coordinate-alignment"),
        ({"coords": (0, 0, 1, 2, 0)}, "gather-box"),
        ({"coords": (0.0, 0)}, "argument"),
        ({"d": dataclasses.replace(RAGGED, box_dim=(16, 1)), "coords": (0, 0, 1, -1, 2)}, "store-coordinates"),
        ({"d": IMAGE, "coords": (0, 0, 0, 0)}, "im2col-store"),
    ],
)
def test_refusals_leave_memory_alone(change, rule):
    gmem = np.zeros(96, np.uint8)
    with pytest.raises(TmaError) as refusal:
        simulate_store(**{"d": RAGGED, "gmem": gmem, "smem": np.ones(128, np.uint8), "coords": (0, 0)} | change)
    assert refusal.value.rule == rule
    assert not gmem.any()
