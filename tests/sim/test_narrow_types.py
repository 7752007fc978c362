"""4-, 6- and 8-bit types on Blackwell. No card has checked these: the answers come from the formats' definitions."""

import numpy as np
import pytest
import torch
from ptx_kernels import kernel, registers, run, wait, when

from cutekit import layouts, sim

CPU = torch.device("cpu")
SIZES = {
    "e2m1": [0, 0.5, 1, 1.5, 2, 3, 4, 6],
    "e2m3": [k / 8 for k in range(16)] + [2 + k / 4 for k in range(8)] + [4 + k / 2 for k in range(8)],
    "e3m2": [k / 16 for k in range(4)] + [(4 + k) * 2.0**e for e in range(-4, 3) for k in range(4)],
}
VALUES = {name: np.array(sizes + [-size for size in sizes]) for name, sizes in SIZES.items()}
VALUES["e4m3"] = torch.arange(256).byte().view(torch.float8_e4m3fn).double().nan_to_num().numpy()
BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6, "e4m3": 8}


def on_blackwell(body, source, out, **launch):
    with sim.device("sm_100a"):
        return run(CPU, kernel(body, "sm_100a"), source, out, **launch).numpy()


def each_lane(body, words):
    """Runs `body` on %r0 and %r1, one row of `words` for each thread, and returns each %r2."""
    text = f""".reg .b8 %byte; mad.wide.u32 %d0, %t, 8, %in; ld.global.v2.b32 {{%r0, %r1}}, [%d0]; {body}
mad.wide.u32 %d0, %t, 4, %out; st.global.b32 [%d0], %r2;"""
    return on_blackwell(text, np.ascontiguousarray(words), np.zeros(len(words), np.int32), block=len(words))


@pytest.mark.parametrize("name", SIZES)
def test_conversions_round_to_even_and_saturate(name):
    sizes, bits = np.array(SIZES[name]), BITS[name]
    ties, below = (sizes[1:] + sizes[:-1]) / 2, np.arange(len(sizes) - 1)
    inputs = np.concatenate([sizes, ties, ties * 0.999, ties * 1.001, [1e9, np.inf]])
    codes = np.concatenate([np.arange(len(sizes)), below + below % 2, below, below + 1, [len(sizes) - 1] * 2])
    pair, shift = ("%byte", 4) if bits == 4 else ("%h0", 8)
    narrow = f"cvt.rn.satfinite.{name}x2.f32 {pair}, %r0, %r1;"
    words = np.stack([inputs, -inputs], 1).astype(np.float32)
    packed = each_lane(f"{narrow} cvt.u32.u{2 * shift} %r2, {pair};", words)
    assert packed.tolist() == (codes << shift | codes + len(sizes)).tolist()
    back = each_lane(f"{narrow} cvt.rn.f16x2.{name}x2 %r2, {pair};", words).view(np.float16).reshape(-1, 2)
    assert back.tolist() == np.stack([-sizes[codes], sizes[codes]], 1).tolist()


def test_scales_are_powers_of_two():
    words = np.array([[1, 1.5], [0, 2.0**-127], [3e38, np.inf], [np.nan, 0.75]], np.float32)
    for form, want in {
        "rz": [127, 127, 0, 0, 255, 254, 126, 255],
        "rp": [128, 127, 0, 0, 255, 255, 127, 255],
        "rp.satfinite": [128, 127, 0, 0, 254, 254, 127, 255],
    }.items():
        packed = each_lane(f"cvt.{form}.ue8m0x2.f32 %h0, %r0, %r1; cvt.u32.u16 %r2, %h0;", words)
        assert packed.astype(np.uint16).view(np.uint8).tolist() == want


@pytest.mark.parametrize(
    ("body", "a", "b", "want"),
    [
        ("cvt.u16.u32 %h0, %r0; cvt.rn.bf16x2.ue8m0x2 %r2, %h0;", 0x807E, 0, 0x40003F00),
        ("cvt.u8.u32 %byte, %r0; cvt.rn.scaled::n2::ue8m0.bf16x2.e2m1x2 %r2, %byte, 0x807F;", 0xB2, 0, 0xC0403F80),
        ("cvt.u16.u32 %h0, %r0; cvt.rn.scaled::n2::ue8m0.bf16x2.s2f6x2 %r2, %h0, 0x857F;", 0xFF20, 0, 0xBF803F00),
        ("cvt.rs.bf16x2.f32 %r2, %r0, %r0, %r1;", 0x3F804000, 0xC000BFFF, 0x3F813F80),
        ("cvt.rs.f16x2.f32 %r2, %r0, %r0, %r1;", 0xBF800800, 0x17FF1800, 0xBC00BC01),
        ("cvt.pack.sat.s8.s32.b32 %r2, %r0, %r1, 0x1234;", 300, -5, 0x12347FFB),
        ("cvt.pack.sat.u16.s32 %r2, %r0, %r1;", 70000, -5, 0xFFFF0000),
        ("dp4a.s32.u32 %r2, %r0, %r1, 7;", 0x01FF0203, 0xFF020304, 255 - 2 + 6 + 12 + 7),
        ("dp2a.hi.u32.s32 %r2, %r0, %r1, 0;", 0xFFFF0002, 0x01FD0000, 65535 - 6),
        ("mad24.lo.s32 %r2, %r0, %r1, 10;", 0x01FFFFFF, 3, 7),
        ("szext.clamp.s32 %r2, %r0, %r1;", 0x1C, 4, -4),
        ("sad.s32 %r2, %r0, %r1, 1;", -3, 4, 8),
        ("match.all.sync.b32 %r2|%p0, %r0, 3; selp.b32 %r2, %r2, 9, %p0;", 5, 0, 3),
        ("match.all.sync.b32 %r2|%p0, %t, 3; selp.b32 %r2, %r2, 9, %p0;", 5, 0, 9),
    ],
)
def test_single_instructions(body, a, b, want):
    words = np.array([[a, b]] * 2, np.int64).astype(np.int32)
    assert each_lane(body, words).view(np.uint32).tolist() == [want % 2**32] * 2


def packed(codes, bits, padded=True):
    """The bytes of rows of codes. With padding, each 16 codes start a chunk of 16 bytes."""
    groups = [sum(int(code) << bits * k for k, code in enumerate(group)) for group in codes.reshape(-1, 16)]
    data = b"".join(group.to_bytes(16 if padded else 2 * bits, "little") for group in groups)
    return np.frombuffer(data, np.uint8).reshape(len(codes), -1)


def to_shared(size, threads):
    """Copies the first bytes of the input to 1024 bytes into shared memory."""
    steps = "".join(
        f"ld.global.b32 %r1, [%d0+{at}]; st.shared.b32 [%r0+{1024 + at}], %r1;" for at in range(0, size, 4 * threads)
    )
    return f"mad.wide.u32 %d0, %t, 4, %in; mad.lo.u32 %r0, %t, 4, %s; {steps} fence.proxy.async; bar.sync 0;"


@pytest.mark.parametrize(("form", "bits"), [("b8", 8), ("b8x16.b6x16_p32", 6), ("b8x16.b4x16_p64", 4)])
def test_ldmatrix_of_bytes(form, bits):
    matrices = np.random.default_rng(0).integers(2**bits, size=(2, 16, 16))
    shapes = {"m16n16.x2.trans": lambda r, g, q: matrices[r // 2, 4 * q : 4 * q + 4, g + r % 2 * 8]}
    if bits < 8:
        shapes["m8n16.x4"] = lambda r, g, q: matrices[r // 2, g + r % 2 * 8, 4 * q : 4 * q + 4]
    for shape, fragment in shapes.items():
        body = f"""{to_shared(512, 32)} mad.lo.u32 %r0, %t, 16, %s;
ldmatrix.sync.aligned.{shape}.shared.{form} {registers(4, 4)}, [%r0+1024];
mad.wide.u32 %d0, %t, 16, %out; st.global.v4.b32 [%d0], {registers(4, 4)};"""
        out = on_blackwell(body, packed(matrices.reshape(32, 16), bits).copy(), np.zeros((32, 4, 4), np.uint8))
        assert out.tolist() == [[fragment(r, *divmod(lane, 4)).tolist() for r in range(4)] for lane in range(32)]


def test_stmatrix_of_bytes_has_the_layout_of_cutes_atom():
    body = """mad.lo.u32 %r1, %t, 0x04040404, 0x03020100; mad.lo.u32 %r0, %t, 16, %s;
stmatrix.sync.aligned.m16n8.x1.trans.shared.b8 [%r0], {%r1}; bar.sync 0; mad.lo.u32 %r0, %t, 4, %s;
ld.shared.b32 %r1, [%r0]; mad.wide.u32 %d0, %t, 4, %out; st.global.b32 [%d0], %r1;"""
    out = on_blackwell(body, np.zeros(1), np.zeros(128, np.uint8))
    atom = layouts.parse("((4,8),(2,2)):((32,1),(16,8))")  # from a lane and its byte to a byte of memory
    assert [out[atom(lane, byte)] for lane in range(32) for byte in range(4)] == list(range(128))


def core_matrices(rows):
    """Rows of bytes, as unswizzled K-major chunks: each 16 bytes of all rows, and then the next 16."""
    return rows.reshape(len(rows), -1, 16).transpose(1, 0, 2).ravel()


def descriptor(register, offset, rows):
    return f"""add.u32 %r2, %s, {1024 + offset}; shr.u32 %r2, %r2, 4; cvt.u64.u32 {register}, %r2;
or.b64 {register}, {register}, {1 << 46 | 8 << 32 | rows << 16};"""


def multiply(statements, a, b, scales=()):
    """Runs `statements` on descriptors of A, B and the scales in %d1 to %d4. Returns 128 rows of 64 columns at %r41."""
    parts = [core_matrices(part) for part in (a, b, *scales)]
    offsets = np.cumsum([0, *map(len, parts)])
    made = "".join(descriptor(f"%d{k + 1}", offsets[k], len(part)) for k, part in enumerate((a, b, *scales)))
    commit = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%s];"
    body = f"""{when("eq %t, 0", "mbarrier.init.shared.b64 [%s], 1;")}
{when("eq %warp, 0", "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s+8], 128;")}
{to_shared(offsets[-1], 128)} ld.shared.b32 %r41, [%s+8]; {when("eq %t, 0", made + statements + commit)} {wait("%s", 0)}
mad.lo.u32 %r40, %warp, 0x200000, %r41; tcgen05.ld.sync.aligned.32x32b.x64.b32 {registers(64, 64)}, [%r40];
mad.wide.u32 %d0, %t, 256, %out; {"".join(f"st.global.b32 [%d0+{4 * k}], %r{64 + k};" for k in range(64))} bar.sync 0;
{when("eq %warp, 0", "tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r41, 128;")}"""
    return on_blackwell(body, np.concatenate(parts), np.zeros((128, 64), np.float32), block=128)


SHAPE = 128 // 16 << 24 | 64 // 8 << 17
TYPE_CODES = {"e4m3": 0, "e2m3": 3, "e3m2": 4, "e2m1": 5}


def operands(depth, a_name, b_name):
    draw = np.random.default_rng(depth).integers
    return [draw(min(2 ** BITS[name], 80), size=(rows, depth)) for name, rows in ((a_name, 128), (b_name, 64))]


@pytest.mark.parametrize(("a_name", "b_name"), [("e2m1", "e3m2"), ("e2m3", "e4m3")])
@pytest.mark.parametrize("through_tmem", [False, True])
def test_products_of_mixed_narrow_types(a_name, b_name, through_tmem):
    a, b = operands(32, a_name, b_name)
    shape = SHAPE | 1 << 4 | TYPE_CODES[a_name] << 7 | TYPE_CODES[b_name] << 10
    source = "b4x16_p64" if a_name == "e2m1" else "b6x16_p32"
    text = f"tcgen05.cp.cta_group::1.128x256b.b8x16.{source} [%r41+64], %d1;" * through_tmem
    text += f"tcgen05.mma.cta_group::1.kind::f8f6f4 [%r41], {'[%r41+64]' if through_tmem else '%d1'}, %d2, {shape}, 0;"
    out = multiply(text, packed(a, BITS[a_name]), packed(b, BITS[b_name]))
    np.testing.assert_array_equal(out, VALUES[a_name][a] @ VALUES[b_name][b].T)


@pytest.mark.parametrize(
    ("kind", "name", "block", "powers", "first_byte"),
    [
        ("mxf8f6f4.block_scale", "e4m3", 32, True, 3),
        ("mxf4.block_scale.scale_vec::2X", "e2m1", 32, True, 2),
        ("mxf4nvf4.block_scale.block16", "e2m1", 16, True, 0),
        ("mxf4nvf4.block_scale.scale_vec::4X", "e2m1", 16, False, 0),
    ],
)
def test_block_scaled_products(kind, name, block, powers, first_byte):
    depth = 256 // BITS[name]
    a, b = operands(depth, name, name)
    codes = np.random.default_rng(1).integers(*((124, 131) if powers else (48, 72)), size=(2, 128, 4), dtype=np.uint8)
    scales = (2.0 ** (codes - 127.0) if powers else VALUES["e4m3"][codes])[..., first_byte:].repeat(block, -1)
    shape = SHAPE | powers << 23 | first_byte << 29 | first_byte << 4 | (name == "e2m1") * (1 << 7 | 1 << 10)
    text = f"""tcgen05.cp.cta_group::1.32x128b.warpx4 [%r41+64], %d3;
tcgen05.cp.cta_group::1.32x128b.warpx4 [%r41+68], %d4;
tcgen05.mma.cta_group::1.kind::{kind} [%r41], %d1, %d2, {shape}, [%r41+64], [%r41+68], 0;"""
    tiles = [rows.reshape(4, 32, 4).transpose(1, 0, 2).reshape(32, 16) for rows in codes]
    out = multiply(text, packed(a, BITS[name], False), packed(b, BITS[name], False), tiles)
    want = (VALUES[name][a] * scales[0, :, :depth]) @ (VALUES[name][b] * scales[1, :64, :depth]).T
    np.testing.assert_allclose(out, want, rtol=1e-6)


def test_a_shift_of_a_and_disabled_lanes():
    a, b = operands(32, "e4m3", "e4m3")
    product, common = "tcgen05.mma.cta_group::1.kind::f8f6f4", f"[%r41], [%r41+64], %d2, {SHAPE | 1 << 4}"
    text = f"""tcgen05.cp.cta_group::1.128x256b [%r41+64], %d1; {product}.ashift {common}, 0;
tcgen05.shift.cta_group::1.down [%r41+64]; {product} {common}, {{0, 2, 0, 0}}, 0;"""
    rows = [min(row + 2, row | 31) if row != 33 else row for row in range(128)]
    out = multiply(text, packed(a, 8), packed(b, 8))
    np.testing.assert_allclose(out, VALUES["e4m3"][a[rows]] @ VALUES["e4m3"][b].T, rtol=1e-6)


def test_an_assertion_as_cuda_c_writes_it():
    body = """{ .param .b64 text; st.param.b64 [text], %in; call.uni __assertfail, (text, text, text, text, text); }"""
    with pytest.raises(sim.SimulationError, match="assertion failed in lane 0: n > 0"):
        on_blackwell(body, np.frombuffer(bytearray(b"n > 0\0"), np.uint8), np.zeros(1))


SCALED = ", [%r41+64], [%r41+68]"


@pytest.mark.parametrize(
    ("kind", "shape", "said"),
    [
        ("tf32", SHAPE | 2 << 7 | 2 << 10, "no type 0 for its accumulator"),
        ("f16", SHAPE | 1 << 4 | 2 << 7, "no type 2 for A"),
        ("f16", SHAPE | 1 << 4 | 1 << 6, "bits 0x40 set"),
        ("i8", SHAPE | 2 << 4 | 1 << 13, "cannot negate"),
        ("i8", SHAPE - (3 << 17) | 2 << 4, "no shape 128x40.*16 above 32"),
        ("f8f6f4", SHAPE - (1 << 17) | 1 << 4 | 1 << 16, "no shape 128x56.*N-major"),
        ("tf32", SHAPE | 1 << 4 | 2 << 7 | 2 << 10 | 1 << 16, "needs the 128-byte swizzle of 32-byte atoms"),
        ("mxf8f6f4.block_scale", 64 // 8 << 17 | 1 << 23, "no shape 0x64: M is 128,"),
        ("mxf8f6f4.block_scale", SHAPE, "cannot have a ue4m3 scale"),
        ("mxf4nvf4.block_scale.block32", SHAPE | 1 << 7 | 1 << 10, "cannot have a ue4m3 scale for 32"),
        ("mxf4.block_scale", SHAPE | 1 << 23 | 1 << 7 | 1 << 10 | 1 << 15, "only K-major"),
        ("mxf4.block_scale", SHAPE | 1 << 23 | 1 << 7 | 1 << 10 | 1 << 4, "multiples of 2"),
    ],
)
def test_what_the_manual_forbids(kind, shape, said):
    text = f"tcgen05.mma.cta_group::1.kind::{kind} [%r41], %d1, %d2, {shape}{SCALED * ('mx' in kind)}, 0;"
    with pytest.raises(sim.SimulationError, match=said) as caught:
        multiply(text, np.zeros((128, 32), np.uint8), np.zeros((64, 32), np.uint8))
    assert caught.value.kind == "illegal-mma"
