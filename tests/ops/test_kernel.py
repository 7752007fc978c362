"""What `cutekit.kernel` checks before a launch, and when it traces again."""

import pytest
import torch
from cutlass import Float64, Int64
from products import tf32_allowed

import cutekit
from cutekit import runtime, sim, tma
from cutekit.device import Constexpr, Load, RegisterTile, SharedTile, copy, mma, wait_for_stores
from cutekit.device.ptx import load_words, store_words

TILE = SharedTile("float16", (16, 64))


@cutekit.kernel(plans={"source": TILE.plan(), "target": TILE.plan()})
def move(block, source, target):
    tile, landed = block.allocate(TILE), block.barrier()
    landed.expect(source.plan)
    source.load(tile, landed, (0, 0))
    landed.wait()
    target.store(tile, (0, 0))
    wait_for_stores()


@cutekit.kernel()
def square(block, x, out):
    tile, sums = RegisterTile(x.dtype, (16, 16)), RegisterTile("float32", (16, 16))
    copy(x, tile)
    mma(sums, tile, tile)
    copy(sums, out)


X = torch.ones(16, 64, dtype=torch.float16)
CALLS = {
    "takes .'source', 'target'.": (TypeError, move, (X,), 1),
    "grid is .1, 65536.": (ValueError, move, (X, X), (1, 65536)),
    "target is 3": (TypeError, move, (X, 3), 1),
    "holds float32": (tma.TmaError, move, (X.float(), X), 1),
    "store": (tma.TmaError, move, (X, X[:, :60]), 1),
    "x is torch.complex64": (TypeError, square, (X.cfloat(), X), 1),
    "x is .1, 2.": (TypeError, square, ([1, 2], X), 1),
    "cannot be or hold a Tensor": (TypeError, square, ((X, X), X), 1),
    "no 32-bit int": (TypeError, square, (2**31, X), 1),
    "out is on meta": (ValueError, square, (X, X.to("meta")), 1),
}


@pytest.mark.parametrize("message", CALLS)
def test_bad_calls_launch_nothing(message):
    kind, kernel, args, grid = CALLS[message]
    with sim.device() as gpu, pytest.raises(kind, match=message):
        kernel(*args, grid=grid)
    assert not gpu.launches


def test_a_load_may_have_rows_that_a_store_may_not():
    out = torch.full_like(X, 7)
    with sim.device():
        move(X[:, :60], out, grid=1)
    assert (out[:, :60] == 1).all() and not out[:, 60:].any()


def test_a_tile_must_be_the_one_that_was_planned():
    @cutekit.kernel(plans={"source": TILE.plan()})
    def wrong(block, source):
        source.load(block.allocate(SharedTile("float16", (16, 32))), block.barrier(), (0, 0))

    with pytest.raises(ValueError, match="own plan"):
        wrong.compile(X)


def test_bad_declarations_are_refused():
    with pytest.raises(ValueError, match="warps=4"):
        cutekit.kernel(lambda block: None)
    with pytest.raises(ValueError, match="does not take"):
        cutekit.kernel(plans={"y": TILE.plan()})(lambda block, x: None)


def test_torchs_tf32_setting_selects_the_code():
    x = torch.ones(16, 16)
    assert "tf32" not in square.compile(x, x).ptx
    with tf32_allowed():
        assert "tf32" in square.compile(x, x).ptx


def test_a_cluster_shares_a_load(device):
    @cutekit.kernel(plans={"x": TILE.plan(multicast=2)}, cluster=(2, 1))
    def spread(block, x, out):
        ring = block.pipeline(1, [Load(x.plan, shared_along=0)], consumer_warps=1)
        producer, consumer = ring.producer(), ring.consumer()
        with producer.fill() as stage:
            stage.load(0, x, (0, 0))
        copy(consumer.wait().tile(0), out[block.index[0]], warps=1)
        consumer.release()
        producer.finish()

    x, out = torch.randn(16, 64, device=device).half(), torch.empty(2, 16, 64, dtype=torch.float16, device=device)
    spread(x, out, grid=2)
    assert torch.equal(out, x.expand_as(out))


@cutekit.kernel()
def affine(block, x, out, bias=None, *, factor=1.0, rows: Constexpr = 16, then=None):
    tile, addend = RegisterTile("float32", (rows, 8)), RegisterTile("float32", (rows, 8))
    copy(x, tile, at=(block.index[0], 0))
    if bias is not None:
        copy(bias, addend, at=(block.index[0], 0))
    result = tile.map(lambda value, more: value * factor + more, addend)
    copy(result.map(then) if then else result, out, at=(block.index[0], 0))


def negate(x):
    return -x


@pytest.mark.only("sm90")
def test_keywords_defaults_and_constants(device):
    x, out = torch.randn(32, 8, device=device), torch.zeros(32, 8, device=device)
    affine(x, out, grid=1)
    assert torch.equal(out[:16], x[:16]) and not out[16:].any()
    affine(out=out, x=x, bias=x, factor=2.0, rows=32, then=negate, grid=1)
    assert torch.equal(out, -3 * x)
    for message, keywords in {"got x twice": {"x": x}, "has no scale": {"scale": 2}}.items():
        with pytest.raises(TypeError, match=message):
            affine(x, out, **keywords, grid=1)


@pytest.mark.only("sm90")
def test_compile_with_changing_sizes_and_numbers(device):
    def model(x, factor):
        out = torch.empty_like(x)
        affine(x, out, x, factor=factor, rows=32, then=negate, grid=(len(x) + 31) // 32)
        return out + 1

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for rows, factor in ((32, 2.0), (40, 2.0), (70, 4.0), (90, 0.5)):
        x = torch.randn(rows, 8, device=device)
        assert torch.allclose(compiled(x, factor), 1 - (factor + 1) * x, atol=1e-6)


@pytest.mark.only("sm90")
def test_versions_follow_tma_and_raw_stores(device):
    @cutekit.kernel()
    def raw(block, x, out, unused, wide: Int64, exact: Float64):
        (word,) = load_words("global", x.address, 1, Int64, bits=64)
        store_words("global", out.address, [word + wide], bits=64)
        store_words("global", out.address + 8, [exact], bits=64)

    x, out, unused = (torch.ones(2, dtype=torch.int64, device=device) for _ in range(3))
    raw(x, out, unused, 2**40, 0.1, grid=1)
    assert out[0] == 2**40 + 1 and out.view(torch.float64)[1] == 0.1
    source, target = (torch.ones_like(X, device=device) for _ in range(2))
    move(source, target, grid=1)
    assert [t._version for t in (x, out, unused, source, target)] == [0, 1, 0, 0, 1]


@pytest.mark.only("sm90")
def test_gradients_pass_by_an_input_and_stop_at_an_overwritten_tensor(device):
    x, out = torch.randn(16, 8, device=device, requires_grad=True), torch.empty(16, 8, device=device)
    loss, overwritten = (x * x).sum(), x * 3
    for target in (out, overwritten):
        affine(x, target, grid=1)
        assert torch.equal(target, x)
    loss.backward()
    assert torch.equal(x.grad, 2 * x) and not out.requires_grad
    with pytest.raises(NotImplementedError, match="torch.autograd.Function"):
        overwritten.sum().backward()


def test_the_disk_cache_is_keyed_by_what_was_traced(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEKIT_CACHE_DIR", str(tmp_path))
    built, resources = [], runtime._compile.resources
    monkeypatch.setattr(runtime._compile, "resources", lambda cubin: built.append(1) or resources(cubin))
    settings = {}

    def fill(block, out):
        block.allocate(TILE)
        copy(RegisterTile("float32", (16, 8), fill=settings["value"]), out)

    results = []
    for settings["value"] in (1.0, 2.0, 1.0):
        out = torch.empty(16, 8)
        with sim.device() as gpu:
            cutekit.kernel()(fill)(out, grid=1)
        assert gpu.launches[0].shared_bytes == TILE.bytes
        results.append((out.unique().item(), out._version > 0))
    assert results == [(1, True), (2, True), (1, True)]
    assert len(built) == 2
