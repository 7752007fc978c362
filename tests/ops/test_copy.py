import math
import random

import pytest
import torch

import cutekit
from cutekit._kernels.copy.strided import StridedCopy
from cutekit._kernels.copy.tma import TmaCopy
from cutekit.ops.copy import _choice
from cutekit.ops.copy._api import COPY
from cutekit.runtime import DeviceError, compile_kernel

DTYPES = [torch.uint8, torch.int16, torch.int32, torch.int64]
GUARD = 64


def view(device, dtype, shape, strides, offset=0):
    """A view into random bytes, and those bytes, with guard bands on both sides."""
    size = 2 * GUARD + offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    memory = torch.randint(256, (size * dtype.itemsize,), dtype=torch.uint8, device=device).view(dtype)
    return memory.as_strided(shape, strides, GUARD + offset), memory


def check(device, dtype, shape, source, target, offsets=(0, 0)):
    """Copies between views with these strides, and returns the kernel that did it."""
    src, _ = view(device, dtype, shape, source, offsets[0])
    out, memory = view(device, dtype, shape, target, offsets[1])
    want = memory.clone()
    want.as_strided(shape, target, out.storage_offset()).copy_(src)
    assert cutekit.copy(src, out) is out
    assert torch.equal(memory, want), (dtype, shape, source, target, offsets)
    return _choice.launches(src, out)[0].kernel


@pytest.mark.only("sm90")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_transposes_through_tma(device, dtype):
    side = min(128, 256 // dtype.itemsize)
    m, n = 2 * side - 3, 2 * side - 16
    kernel = check(device, dtype, (2, m, n), (4 * side**2, 1, 2 * side), (m * (n + 16), n + 16, 1))
    assert isinstance(kernel, TmaCopy) and kernel.transpose


@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ((15000,), (1,), (1,)),
        ((13, 1000), (1008, 1), (1016, 1)),
        ((2, 2, 2, 50, 120), (40000, 80000, 20000, 128, 1), (80000, 40000, 10000, 136, 1)),
    ],
)
def test_copies_through_tma(device, shape, source, target):
    assert isinstance(check(device, torch.int16, shape, source, target), TmaCopy)


@pytest.mark.only("sm90")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_at_every_alignment(device, dtype):
    for shape, source, target, offsets in [
        ((17, 99), (99, 1), (112, 1), (0, 0)),
        ((17, 99), (112, 1), (99, 1), (0, 1)),
        ((17, 37), (39, 1), (42, 1), (3, 1)),
        ((1025,), (1,), (1,), (1, 0)),
        ((3,), (1,), (1,), (0, 15)),
    ]:
        assert check(device, dtype, shape, source, target, offsets).contiguous == "both"


@pytest.mark.only("sm90")
def test_a_row_that_ends_off_16_bytes_keeps_its_padding(device):
    assert isinstance(check(device, torch.int16, (8, 1001), (1008, 1), (1008, 1)), StridedCopy)


@pytest.mark.only("sm90")
def test_more_modes_than_tma_has(device):
    shape = (2, 3, 2, 2, 3, 2, 16)
    check(device, torch.int16, shape, (16, 32, 96, 192, 384, 1152, 1), torch.empty(shape).stride())


def random_strides(rng, shape, may_repeat):
    order = list(reversed(range(len(shape))))
    if rng.random() < 0.5:
        rng.shuffle(order)
    strides, stride = [0] * len(shape), rng.choice([1, 1, 1, 1, 3])
    for i in order:
        if may_repeat and rng.random() < 0.15:
            strides[i] = rng.choice([0, 1])
            continue
        strides[i] = stride
        stride = stride * shape[i] + rng.choice([0, 0, 1, -stride * shape[i] % 16])
    return strides


@pytest.mark.only("sm90")
def test_random_views(device):
    rng = random.Random(0)
    on_card = device.type == "cuda"
    for _ in range(400 if on_card else 30):
        rank = rng.choice([0, 1, 2, 2, 2, 3, 4] if on_card else [0, 1, 2, 2, 4])
        longest = round((2**20 if on_card else 2**11) ** (1 / max(rank, 1)))
        shape = [rng.choice([1, 3, rng.randint(1, longest), 1 << longest.bit_length() - 1]) for _ in range(rank)]
        strides = [random_strides(rng, shape, may_repeat) for may_repeat in (True, False)]
        offsets = [rng.choice([0, 0, 0, rng.randrange(16)]) for _ in range(2)]
        check(device, rng.choice(DTYPES if on_card else DTYPES[::3]), shape, *strides, offsets)


@pytest.mark.only("sm90")
def test_a_tensor_too_large_for_one_launch_is_copied_in_parts(device, monkeypatch):
    monkeypatch.setattr(_choice, "_MAX_ELEMENTS", 500)
    check(device, torch.int16, (37, 41), (1, 37), (43, 1))
    assert len(_choice.launches(torch.ones(41, 37).T, torch.ones(37, 41))) > 3
    COPY.forget()


@pytest.mark.sm90
def test_offsets_past_4_gib():
    src = torch.randint(256, (66000, 65536), dtype=torch.uint8, device="cuda")
    for source in (src, src[::64, 1:], src[::64].T, src[::64, :100:3].T):
        assert torch.equal(cutekit.copy(source)[-1000:], source[-1000:])


@pytest.mark.only("sm90")
def test_the_result_is_contiguous_and_keeps_every_bit(device):
    src = torch.tensor([[math.nan, -0.0, 1.5], [math.inf, 1e-40, 2]], dtype=torch.bfloat16, device=device).T
    out = cutekit.copy(src)
    assert out.is_contiguous() and torch.equal(out.view(torch.int16), src.view(torch.int16))
    assert cutekit.copy(src[:0]).shape == (0, 2)
    assert cutekit.copy(src, src) is src


@pytest.mark.only("sm90")
def test_interleaved_views_of_one_tensor_do_not_overlap(device):
    x = torch.arange(600, dtype=torch.int16, device=device).view(10, 60)
    want = x[:, :30].repeat(1, 2)
    cutekit.copy(x[:, :30], x[:, 30:])
    assert torch.equal(x, want)


@pytest.mark.only("sm90")
def test_refusals_leave_out_alone(device):
    x = torch.arange(64.0, device=device).view(8, 8)
    want, complex_ = x.clone(), torch.ones(4, dtype=torch.complex64, device=device)
    for arguments, message in [
        ((x.T, x), "overlaps src"),
        ((x[1:], x[:-1]), "overlaps src"),
        ((want, x[0].expand(8, 8)), "overlaps itself"),
        ((want[0], x), "neither converts nor broadcasts"),
        ((want.int(), x), "neither converts nor broadcasts"),
        ((want.to("meta"), x), "one device"),
        ((want.to_sparse(), x), "sparse"),
        ((want, x.detach().requires_grad_()), "requires grad"),
        ((complex_.conj(),), "resolve_conj"),
        ((complex_.cdouble(),), "up to 8 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            cutekit.copy(*arguments)
    assert torch.equal(x, want)


def test_needs_tensors_on_a_gpu():
    with pytest.raises(DeviceError):
        cutekit.copy(torch.ones(4))
    with pytest.raises(TypeError, match="torch tensor"):
        cutekit.copy([1, 2])


@pytest.mark.parametrize("kernel", [TmaCopy(1, (128, 128), 3, True), StridedCopy(1, 2, "both")], ids=str)
def test_the_kernels_with_most_registers_do_not_spill(kernel):
    assert compile_kernel(kernel, "sm_90a").stack_bytes == 0


@pytest.mark.sm90
def test_replays_in_a_graph():
    src, out = torch.zeros(512, 1024, device="cuda"), torch.empty(1024, 512, device="cuda")
    cutekit.copy(src.T, out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cutekit.copy(src.T, out)
    src.normal_()
    graph.replay()
    assert torch.equal(out, src.T)
