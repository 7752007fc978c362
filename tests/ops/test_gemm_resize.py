"""A new M takes a shortcut, which must give what the whole path gives, and refuse what that refuses."""

import functools
import random

import pytest
import torch
from recorder import Recorder, empty

import cutekit
from cutekit.ops.gemm import _choice
from cutekit.ops.linear._layer import run_layer
from cutekit.runtime import use_target

E4M3, F32 = torch.float8_e4m3fn, torch.float32
COUNTS = [300, 2, 17, 64, 1024, 1025, *(round(2 ** random.Random(i).uniform(1, 14)) for i in range(8))]
ARCHS = ["sm_90a", pytest.param("sm_100a", marks=pytest.mark.slow)]


def check_shortcut(arch, call, out=slice(2, 3)):
    """`call` takes a number of rows."""
    short = Recorder(arch, out)
    for count in COUNTS:
        run = call(count)
        for target in (short, whole := Recorder(arch, out)):
            with use_target(target):
                run()
        assert short.take() == whole.take(), count
    assert short.prepared == 1


def scales_for(recipe, rows, k):
    if recipe in ("tensor", "row"):
        return empty(*((*rows, 1) if recipe == "row" else ()), dtype=F32)
    return empty(k // 128, *rows, dtype=F32).movedim(0, -1) if recipe == "block" else empty(*rows, k // 128, dtype=F32)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("recipe", ["tensor", "row", "block", "block, row-major"])
def test_scales_may_have_new_rows_too(arch, recipe, activation):
    b, of_b = empty(2048, 1024, dtype=E4M3).T, empty(*{"tensor": (), "row": (1, 2048)}.get(recipe, (8, 16)), dtype=F32)

    def call(count):
        rows = (count, 1) if count % 2 else (2, count // 2)
        a, of_a = empty(*rows, 1024, dtype=E4M3), scales_for(recipe, rows, 1024)
        return lambda: cutekit.gemm(a, b, scale_a=of_a, scale_b=of_b, activation=activation)

    check_shortcut(arch, call)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("recipe", [None, "row", "block"])
def test_a_grouped_product_with_new_rows(arch, recipe, gathers):
    dtype, offsets = E4M3 if recipe else torch.bfloat16, torch.zeros(16, dtype=torch.int32)
    b, fixed = empty(16, 512, 1024, dtype=dtype).mT, {"activation": "swiglu"} if gathers else {"bias": empty(16, 512)}
    if recipe:
        fixed["scale_b"] = empty(16, *((1, 512) if recipe == "row" else (8, 4)), dtype=F32)

    def call(count):
        a, rows = empty(count, 1024, dtype=dtype), count * (1 + 3 * gathers)
        own = {"row_weights": empty(rows), "gather": empty(rows, dtype=torch.int64) if gathers else None}
        own["scale_a"] = recipe and scales_for(recipe, (count,), 1024)
        return lambda: cutekit.grouped_gemm(a, b, offsets, **own, **fixed)

    check_shortcut(arch, call)


@pytest.mark.parametrize("columns", [1024, 200, 131])
def test_quantizing_new_rows(columns):
    def call(count):
        x = empty(*((count, 1) if count % 2 else (2, count // 2)), columns)
        return lambda: cutekit.quantize(x, "1x128")

    check_shortcut("sm_90a", call, out=slice(1, 3))


@pytest.mark.parametrize("activation", [None, "geglu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_a_layer_with_new_rows(dtype, activation):
    weights = [
        (empty(1000, 1024, dtype=dtype), empty(8, 8, dtype=F32) if dtype is E4M3 else None, empty(1000)) for _ in "ab"
    ]
    gating = (weights[1], activation) if activation else ()
    check_shortcut(
        "sm_90a",
        lambda count: functools.partial(run_layer, empty(1, count, 1024), weights[0], *gating),
        out=slice(7, 9),
    )


def test_operands_that_disagree_on_the_rows_are_still_refused():
    a, b, offsets = empty(80, 256, dtype=E4M3), empty(2, 128, 256, dtype=E4M3).mT, torch.zeros(2, dtype=torch.int32)
    of_a, of_b, weights = empty(80, 2, dtype=F32), empty(2, 2, 1, dtype=F32), empty(80)

    def grouped(rows, scales, weighed):
        cutekit.grouped_gemm(a[:rows], b, offsets, scale_a=of_a[:scales], scale_b=of_b, row_weights=weights[:weighed])

    with use_target(Recorder("sm_90a")):
        grouped(40, 40, 40)
        cutekit.gemm(a[:40], b[0], scale_a=of_a[:40], scale_b=of_b[0])
        with pytest.raises(ValueError, match="scale_a and scale_b are"):
            cutekit.gemm(a[:50], b[0], scale_a=of_a[:40], scale_b=of_b[0])
        with pytest.raises(ValueError, match="scale_a and scale_b are"):
            grouped(50, 40, 50)
        with pytest.raises(ValueError, match="row_weights has shape"):
            grouped(50, 50, 40)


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
        assert short.take() == whole.take(), shape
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
