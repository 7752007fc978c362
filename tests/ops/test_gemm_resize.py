"""A new M takes a shortcut, which must give what the whole path gives, and refuse what that refuses."""

import random

import pytest
from recorder import Recorder, empty

import cutekit
from cutekit.ops.gemm import _choice
from cutekit.runtime import use_target


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize(
    ("n", "k", "is_transposed", "activation"),
    [
        (4096, 4096, True, "relu"),
        (1001, 768, True, "relu"),
        (24, 8192, False, "relu"),
        (8192, 2048, True, "swiglu"),
        (272, 512, False, "geglu"),
    ],
)
def test_a_new_m_launches_what_the_whole_path_would(arch, n, k, is_transposed, activation):
    rng, x, b = random.Random(0), empty(3 * 2100, k), empty(n, k).T if is_transposed else empty(k, n)
    options = {"bias": empty(n), "alpha": 0.5, "activation": activation}
    shapes = [(3, 100), (1, 2), (1, 16), (17, 1), (1, 1024), (1, 1025)]
    shapes += [(rng.randint(1, 3), round(2 ** rng.uniform(1, 11))) for _ in range(30)]
    short = Recorder(arch)
    for shape in shapes:
        a = x[: shape[0] * shape[1]].view(*shape, k)
        for target in (short, whole := Recorder(arch)):
            with use_target(target):
                cutekit.gemm(a, b, **options)
        assert short.last == whole.last, shape
    assert short.prepared == 1
    _choice.GEMM.forget()


def test_what_differs_in_more_than_m_takes_the_whole_path():
    x, b = empty(80, 64), empty(64, 32)
    with use_target(Recorder("sm_90a")) as target:
        cutekit.gemm(x[:40], b)
        for count, a in enumerate([x[:1], x[:0], x[::2][:30], x.view(2, 40, 64)], 2):
            assert cutekit.gemm(a, b).shape == (*a.shape[:-1], 32) and target.prepared == count
        with pytest.raises(ValueError, match="K extents"):
            cutekit.gemm(x.view(40, 128), b)
        with pytest.raises(TypeError, match="float16"):
            cutekit.gemm(x.half(), b)
        bias = empty(40, 32)
        cutekit.gemm(x[:40], b, bias=bias)
        with pytest.raises(ValueError, match="does not broadcast"):
            cutekit.gemm(x[:50], b, bias=bias)
        assert cutekit.gemm(x[:50].clone().requires_grad_(), b).grad_fn is not None
        shortened = x[:60].clone()
        shortened.untyped_storage().resize_(40 * 128)
        with pytest.raises(ValueError, match="bytes of storage"):
            cutekit.gemm(shortened, b)
