"""Register tiles, copies and `mma`, through kernels written as a user would."""

import pytest
import torch
from products import error

import cutekit
from cutekit.device import RegisterTile, SharedTile, copy, mma, wait_for_copies

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
hopper = pytest.mark.only("sm90")


def random(*shape, dtype, device):
    return torch.randn(shape, dtype=F64, device=device).to(dtype)


def staged(block, matrix, shape, major):
    tile = block.allocate(SharedTile(matrix.dtype, shape, major))
    copy(matrix, tile, warps=block.warps)
    wait_for_copies()
    block.sync()
    return tile


@hopper
@pytest.mark.parametrize("dtype", [E5M2, BF16, F32, F64], ids=str)
def test_every_way_between_memories_keeps_the_bits(device, dtype):
    @cutekit.kernel(warps=1)
    def tour(block, x, out):
        first, second = RegisterTile(x.dtype, (32, 32)), RegisterTile(x.dtype, (32, 32))
        copy(staged(block, x, (32, 64), 1), first, at=(0, 1))
        copy(first.T, second)  # Elements change lanes here.
        tile = block.allocate(SharedTile(x.dtype, (32, 32), major=0))
        copy(second, tile)
        copy(tile, out[0], warps=1)
        copy(tile.T, first)
        copy(first.T, out[1])

    x = random(30, 60, dtype=dtype, device=device)
    x[3, 40] = torch.inf
    frame = torch.ones(2, 40, 40, device=device).to(dtype)
    tour(x, frame[:, :29, :31], grid=1)
    expected = torch.ones(40, 40, dtype=F64, device=device)
    expected[:29, :31] = 0
    expected[:28, :30] = x[:, 32:].T.double()
    assert torch.equal(frame.double(), expected.expand(2, 40, 40))


@hopper
def test_conversions_round_and_saturate(device):
    @cutekit.kernel()
    def convert(block, x, e4m3, e5m2, half, brain, double):
        tile = RegisterTile("float32", (16, 8))
        copy(x, tile)
        for out in (e4m3, e5m2, half, brain, double):
            copy(tile.to(out.dtype), out)

    x = torch.randn(16, 8, device=device) * 300
    outs = [torch.empty_like(x, dtype=dtype) for dtype in (E4M3, E5M2, F16, BF16, F64)]
    convert(x, *outs, grid=1)
    for out in outs:
        limit = min(1e30, torch.finfo(out.dtype).max)
        assert torch.equal(out.double(), x.clamp(-limit, limit).to(out.dtype).double())


PRODUCTS = [  # the types of a, b and c; the warps; K; the majors; and the instruction
    (F16, F16, F32, 4, 32, (0, 1), "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16"),
    (E4M3, E5M2, F32, 4, 64, (1, 0), "wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e5m2"),
    (E5M2, E4M3, F32, 4, 64, (0, 1), "mma.sync.aligned.m16n8k32.row.col.f32.e5m2.e4m3"),
    (BF16, BF16, F32, (2, 4), 32, (1, 0), "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16"),
    (BF16, BF16, F32, 4, 24, (0, 1), "m16n8k8.row.col.f32.tf32.tf32"),
    (E4M3, F16, F32, (1, 2), 32, (1, 1), "m16n8k8.row.col.f32.tf32.tf32"),
    (F32, F32, F32, (2, 2), 24, (1, 1), "m16n8k8.row.col.f64"),
    (F16, F64, F64, 2, 16, (1, 0), "m16n8k8.row.col.f64"),
]


@hopper
@pytest.mark.parametrize("case", PRODUCTS, ids=lambda case: str(case[:-1]))
@pytest.mark.sample(2)
def test_mma_picks_an_instruction(device, case):
    *dtypes, warps, k, majors, instruction = case

    @cutekit.kernel(warps=warps if isinstance(warps, int) else warps[0] * warps[1])
    def product(block, a, b, c):
        sums = RegisterTile(c.dtype, (128, 32), warps, fill=1.0)
        mma(sums, staged(block, a, (128, k), majors[0]), staged(block, b, (k, 32), majors[1]))
        copy(sums, c)

    shapes = (128, k), (k, 32), (128, 32)
    a, b, c = (random(*shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes, strict=True))
    product(a, b, c, grid=1)
    tolerance = 1e-15 if c.dtype == F64 else 3e-4 if a.itemsize == b.itemsize == 1 else 3e-7
    assert error(c, 1 + a.double() @ b.double()) < tolerance
    assert instruction in product.compile(a, b, c).ptx


def test_register_operands_chain_in_fp8_and_into_a_transpose(device):
    @cutekit.kernel()
    def chain(block, x, y, out):
        left, right = RegisterTile(x.dtype, (32, 32)), RegisterTile(y.dtype, (32, 32))
        first, second = RegisterTile("float32", (32, 32)), RegisterTile("float32", (32, 32))
        copy(x, left)
        copy(y, right)
        mma(first, left, right.T)
        mma(second.T, first.to(x.dtype), right)
        copy(second, out)

    x, y = torch.randint(-3, 4, (2, 32, 32), device=device).to(E4M3)
    out = torch.empty(32, 32, device=device)
    chain(x, y, out, grid=1)
    assert torch.equal(out.T.double(), (x.double() @ y.double().T).to(E4M3).double() @ y.double())


@hopper
def test_teams_have_their_own_tiles_and_barriers(device):
    @cutekit.kernel(warps=6)
    def scale_transposed(block, x, out, first, factor):
        i, tile = first + block.warp // 3, block.allocate(SharedTile("float16", (48, 48)), warps=3)
        copy(x[i], tile, warps=3)
        wait_for_copies()
        block.sync(3)
        values = RegisterTile("float32", (48, 48), warps=3)
        copy(tile.T, values)
        copy(values.map(lambda v: v * factor), out[i])

    x, out = random(3, 48, 48, dtype=F16, device=device), torch.zeros(5, 48, 48, device=device)
    for first in (-1, 2):  # One team is out of range each time.
        scale_transposed(x, out[1:4], first, 0.5, grid=1)
    assert torch.equal(out[1::2], x[::2].mT.float() / 2) and not out[::2].any()
    assert scale_transposed.compile(x, out, 0, 0.5).shared_bytes == 2 * 48 * 48 * 2


def shared(block, dtype="float16", shape=(64, 64)):
    return block.allocate(SharedTile(dtype, shape))


def sums(warps=4, dtype="float32"):
    return RegisterTile(dtype, (64, 64), warps)


def read_too_early(block, x):
    c = sums()
    mma(c, shared(block), shared(block), wait=False)
    copy(c, x[0])


MISUSES = {
    "cannot hold torch.float16": lambda block, x: RegisterTile(F16, (16, 16)),
    "rows in steps of 64": lambda block, x: RegisterTile("float32", (32, 8), 4),
    "512 registers": lambda block, x: RegisterTile("float32", (128, 128)),
    "8 warps is more than this block's 4": lambda block, x: sums((4, 2)),
    "shared memory": lambda block, x: shared(block, shape=(512, 256)),
    "no memory yet": lambda block, x: copy(x[0], SharedTile("float16", (16, 16)), warps=1),
    "has 3 modes": lambda block, x: copy(x, sums()),
    "Cannot index": lambda block, x: x[0, 0, 0, 0],
    "how many warps": lambda block, x: copy(x[0], shared(block)),
    "Convert through": lambda block, x: copy(x[0], shared(block, "float32"), warps=4),
    "Go through": lambda block, x: copy(shared(block), shared(block)),
    "reaches outside": lambda block, x: copy(shared(block), sums(), at=(1, 0)),
    "different warps": lambda block, x: copy(sums((2, 2)).T, sums((2, 2))),
    "cannot add into": lambda block, x: mma(sums(dtype="float16"), shared(block), shared(block)),
    r"\(64, 32\) @ \(64, 64\)": lambda block, x: mma(sums(), shared(block, shape=(64, 32)), shared(block)),
    "cannot take a GlobalTensor": lambda block, x: mma(sums(), x[0], shared(block)),
    r"Make b with warps=\(1, 1\)": lambda block, x: mma(sums(), shared(block), sums(dtype="float16")),
    "Give each of its tensors a plan": lambda block, x: block.pipeline(2, [x], 4),
    "Call wait_for_mma": read_too_early,
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_fails_while_tracing(message):
    with pytest.raises((TypeError, ValueError), match=message):
        cutekit.kernel(warps=4)(MISUSES[message]).compile(torch.empty(2, 64, 64, dtype=F16))
