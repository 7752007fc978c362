"""Any tensor and the fused epilogue, with the default configuration, on both architectures."""

import math

import pytest
import torch
from products import TOLERANCE, check, error, normal, operands, reference

import cutekit

pytestmark = pytest.mark.slow_on("sm100")


@pytest.mark.parametrize(
    "shape",
    [(1, 105, 107), (1, 1, 1), (5, 1, 9), (200, 136, 1), (200, 264, 328), (131, 257, 67), (16, 264, 2056)],
    ids=str,
)
def test_contiguous_operands_of_any_extents(device, shape):
    m, n, k = shape
    check(normal(m, k, device=device), normal(n, k, device=device).T)


@pytest.mark.parametrize("majors", ["kn", "mk", "mn"])
@pytest.mark.sample(3)
def test_majors_in_float16(device, majors):
    check(*operands(200, 264, 136, device, torch.float16, majors))


def test_the_result_is_a_new_contiguous_tensor(device):
    a, b = operands(200, 264, 136, device)
    result = cutekit.gemm(a, b)
    assert result.is_contiguous() and result.dtype == a.dtype
    assert error(result, reference(a, b)) < TOLERANCE[a.dtype]


VIEWS = {
    "offset": lambda x: x[1:201, 3:139],
    "stepped": lambda x: x[:400:2, :272:2],
    "transposed, offset": lambda x: x[1:137, 1:201].T,
    "one row for all": lambda x: x[:1, :136].expand(200, 136),
    "one column for all": lambda x: x[:200, :1].expand(200, 136),
    "one element for all": lambda x: x[:1, :1].expand(200, 136),
}


@pytest.mark.parametrize("view", VIEWS)
def test_operands_may_be_any_view(device, view):
    odd, (a, b) = VIEWS[view](normal(400, 304, device=device)), operands(200, 200, 136, device)
    check(odd, b)
    check(a, odd.T)


OUTPUTS = {
    "rows that end off 16 bytes": ((200, 512), lambda frame: frame[:, :470]),
    "odd pitch and offset": ((201, 473), lambda frame: frame[1:, 1:471]),
    "transposed": ((480, 208), lambda frame: frame[:470, :200].T),
    "stepped": ((400, 1410), lambda frame: frame[::2, ::3]),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_nothing_outside_an_output_view_changes(device, name):
    frame_shape, view = OUTPUTS[name]
    check(*operands(200, 470, 72, device), view=view, frame_shape=frame_shape)


@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((3,), ()), ((), (2,)), ((3,), (3,)), ((2, 1), (1, 3)), ((2, 1, 2, 1), (1, 2, 1, 2)), ((1, 1), (1,))],
    ids=str,
)
@pytest.mark.parametrize("m", [1, 136])
def test_batches_broadcast(device, a_batch, b_batch, m):
    check(normal(*a_batch, m, 40, device=device), normal(*b_batch, 136, 40, device=device).mT)


def test_permuted_batches_need_no_copy(device):
    q, k = (normal(2, 136, 3, 32, device=device).transpose(1, 2) for _ in range(2))
    assert cutekit.explain_gemm(q, k.mT).repacked == ()
    check(q, k.mT)


def test_vectors_as_in_matmul(device):
    matrix, vector = normal(136, 136, device=device), normal(136, device=device)
    for a, b in ((matrix, vector), (vector, matrix.T)):
        assert error(cutekit.gemm(a, b), reference(a, b)) < 4e-3
    assert cutekit.gemm(vector, vector).shape == ()
    assert error(cutekit.gemm(matrix, vector, bias=vector), reference(matrix, vector, bias=vector)) < 4e-3


@pytest.mark.parametrize("shapes", [((0, 8), (8, 5)), ((5, 8), (8, 0)), ((0, 5, 8), (8, 3))], ids=str)
def test_empty_products(device, shapes):
    a, b = (normal(*shape, device=device) for shape in shapes)
    assert cutekit.gemm(a, b).shape == (a @ b).shape


def test_k_of_zero_leaves_the_epilogue(device):
    a, b, bias = normal(200, 0, device=device), normal(0, 264, device=device), normal(264, device=device)
    out = torch.full((200, 264), math.nan, dtype=a.dtype, device=device)
    assert not cutekit.gemm(a, b, out=out).any()
    assert torch.equal(cutekit.gemm(a, b, bias=bias), bias.expand(200, 264))


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.sample(2)
def test_activations_in_float32(device, activation):
    a, b = operands(200, 264, 72, device)
    check(a, b, alpha=0.25, bias=normal(264, device=device), activation=activation, out_dtype=torch.float32)


@pytest.mark.parametrize("shape", [(200, 264, 72), (9, 264, 2056)], ids=str)
def test_the_whole_epilogue(device, shape):
    m, n, _ = shape
    c, bias = normal(n, m, device=device, dtype=torch.float32).T, normal(m, 1, device=device, dtype=torch.float16)
    check(*operands(*shape, device), c=c, alpha=-0.5, beta=3.0, bias=bias, activation="relu", out_dtype=torch.float16)


def test_c_may_be_the_output(device):
    (a, b), c = operands(200, 264, 72, device), normal(200, 264, device=device)
    expected = reference(a, b, c=c, beta=2.0)
    assert error(cutekit.gemm(a, b, c=c, beta=2.0, out=c), expected) < 3e-3


def test_beta_of_zero_ignores_c(device):
    a, b = operands(200, 264, 72, device)
    nans = torch.full((200, 264), math.nan, device=device)
    assert torch.equal(cutekit.gemm(a, b, c=nans, beta=0), cutekit.gemm(a, b))


def test_nan_reaches_only_its_own_row(device):
    a, b = operands(200, 264, 72, device)
    a[7, 3] = math.nan
    result = cutekit.gemm(a, b, alpha=0.25, bias=normal(264, device=device), activation="relu", out_dtype=torch.float32)
    assert result[7].isnan().all() and result.isnan().sum() == 264


def test_users_functions_are_not_mistaken_for_each_other(device):
    from cutlass import cute

    def leaky(slope):
        @cute.jit
        def function(x):
            if x < 0:
                x = x * slope
            return x

        return function

    a, b = operands(9, 136, 72, device)
    for slope in (0.5, -2.0):
        expected = torch.nn.functional.leaky_relu(reference(a, b), slope)
        assert error(cutekit.gemm(a, b, activation=leaky(slope)), expected) < 3e-3


def test_an_output_between_the_rows_of_an_operand(device):
    frame, b = normal(200, 400, device=device), normal(264, 136, device=device).T
    a = frame[:, 264:]
    assert error(cutekit.gemm(a, b, out=frame[:, :264]), reference(a, b)) < 3e-3


def test_explain_gives_the_launch(device):
    a, b = normal(300, 107, device=device), normal(264, 112, device=device)[:, :107].T
    choice = cutekit.explain_gemm(a, b)
    assert choice.repacked == ("a",)
    assert choice.plans["a"].tile[0] in choice.config.tile
    assert "repacked" in repr(choice) and "µs" in repr(choice)
    assert torch.equal(cutekit.gemm(a, b), cutekit.gemm(a, b, config=choice.config))
