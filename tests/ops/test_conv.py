import math
import random

import pytest
import torch
from products import ACTIVATIONS, TOLERANCE, error, normal

import cutekit
from cutekit import gemm_sm90, gemm_sm100, tma
from cutekit._kernels.gemm.operands import Operands
from cutekit.ops.conv._implicit import IMPLICIT_GEMM
from cutekit.runtime import DeviceError, target_for

slow_on_blackwell = pytest.mark.slow_on("sm100")


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def reference(x, weight, bias=None, activation=None, **terms):
    convolve = getattr(torch.nn.functional, f"conv{weight.dim() - 2}d")
    return ACTIVATIONS[activation](
        convolve(x.double(), weight.double(), bias if bias is None else bias.double(), **terms)
    )


def check(x, weight, bias=None, **keywords):
    result = cutekit.conv(x, weight, bias, **keywords)
    assert error(result, reference(x, weight, bias, **keywords)) < 2 * TOLERANCE[x.dtype], (
        x.shape,
        weight.shape,
        keywords,
    )
    return result


def test_an_image_with_the_fused_epilogue(device):
    """72 channels leave most of each tap's second step empty, and tiles run across rows and images."""
    x, weight = (channels_last(normal(*shape, device=device)) for shape in ((2, 72, 9, 11), (40, 72, 3, 2)))
    result = check(
        x, weight, normal(40, device=device), stride=(1, 2), padding=(1, 2), dilation=(2, 1), activation="silu"
    )
    assert result.is_contiguous(memory_format=torch.channels_last)


@slow_on_blackwell
@pytest.mark.parametrize(("image", "window"), [((70,), (4,)), ((3, 4, 5), (2, 1, 3))], ids=["1d", "3d"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_contiguous_tensors_with_an_odd_channel_count(device, image, window):
    x, weight = (normal(*shape, device=device, dtype=torch.float16) for shape in ((1, 35, *image), (24, 35, *window)))
    assert check(x, weight, padding="same").is_contiguous()


@slow_on_blackwell
@pytest.mark.parametrize(
    ("channels", "window", "terms"),
    [(3, 7, {"stride": 2, "padding": 3}), (32, 2, {"stride": 9})],
    ids=["few channels", "a stride beyond TMA's"],
)
def test_what_im2col_mode_does_not_suit_is_unfolded(device, channels, window, terms):
    x, weight = normal(channels, 20, 21, device=device), normal(16, channels, window, window, device=device)
    check(x, weight, **terms)


@slow_on_blackwell
def test_multicast_and_split_k(device):
    x, weight = (channels_last(normal(*shape, device=device)) for shape in ((1, 64, 10, 13), (96, 64, 3, 3)))
    config = {
        "sm90": gemm_sm90.Config((64, 48), cluster=(2, 2), warpgroups=1, splits=2),
        "sm100": gemm_sm100.Config((64, 48), cluster=(2, 2), splits=2),
    }[target_for(device).family]
    done = IMPLICIT_GEMM.run(Operands(x, weight), (1.0, 1.0), (tma.Convolution((3, 3)), None, config))
    assert error(Operands(*done).out, reference(x, weight)) < 3e-3


@pytest.mark.slow
@pytest.mark.only("sm100")
@pytest.mark.parametrize("cluster", [(2, 1), (2, 2)], ids=str)
def test_pairs_of_ctas(device, cluster):
    x, weight = (channels_last(normal(*shape, device=device)) for shape in ((3, 72, 12, 13), (136, 72, 3, 3)))
    config = gemm_sm100.Config((128, 64), cluster=cluster, pair=True)
    done = IMPLICIT_GEMM.run(Operands(x, weight), (1.0, 1.0), (tma.Convolution((3, 3)), None, config))
    assert error(Operands(*done).out, reference(x, weight)) < 3e-3


def test_an_empty_batch(device):
    assert cutekit.conv(normal(0, 64, 5, 5, device=device), normal(8, 64, 3, 3, device=device)).shape == (0, 8, 3, 3)


@pytest.mark.sm90
@pytest.mark.sm100
def test_random_convolutions_on_the_card():
    rng = random.Random(0)
    for _ in range(24):
        rank, channels, filters = rng.choice([1, 2, 2, 3]), rng.choice([3, 40, 64, 100, 256]), rng.choice([24, 64, 256])
        window, stride, padding, dilation = ([rng.randint(low, 3) for _ in range(rank)] for low in (1, 1, 0, 1))
        image = [rng.randint(7, math.ceil(4000 ** (1 / rank))) for _ in range(rank)]
        x, weight = (
            normal(rng.randint(1, 5), channels, *image, device="cuda"),
            normal(filters, channels, *window, device="cuda"),
        )
        check(channels_last(x), channels_last(weight), stride=stride, padding=padding, dilation=dilation)


X, W = torch.ones(1, 8, 5, 5).half(), torch.ones(4, 8, 3, 3).half()
BAD = {
    "no grouped kernel": (NotImplementedError, X, W[:, :4], {"groups": 2}),
    "no gradient": (NotImplementedError, X, W.clone().requires_grad_(), {}),
    "Convert both to float16": (TypeError, X.float(), W.float(), {}),
    "the same channels": (ValueError, X, W[:, :4], {}),
    r"Pass \(4,\)": (ValueError, X, W, {"bias": torch.ones(5)}),
    "Unknown activation": (ValueError, X, W, {"activation": "tanh"}),
    "stride is 1.5": (TypeError, X, W, {"stride": 1.5}),
    "stride has 0": (tma.TmaError, X, W, {"stride": 0}),
    "padding is 'same', with stride": (tma.TmaError, X, W, {"stride": 2, "padding": "same"}),
    "on cpu": (DeviceError, X, W, {}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused(message):
    kind, x, weight, keywords = BAD[message]
    with pytest.raises(kind, match=message):
        cutekit.conv(x, weight, **keywords)
