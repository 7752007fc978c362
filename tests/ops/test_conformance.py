"""Under every feature of torch, every operator is right or refuses. A new operator adds its entry to `CASES`."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import cutekit
from cutekit.device import RegisterTile, copy

NOT_OPERATORS = {"explain_gemm", "warmup"}


@dataclass(frozen=True)
class Case:
    """`call` and `reference` take bfloat16 tensors of `shapes`. If the case `writes`, it is to the last of them."""

    call: Callable
    reference: Callable
    shapes: tuple
    flops: int = 0
    tolerance: float = 1e-2
    reverse_mode: bool = False
    forward_mode: bool = False
    writes: bool = False
    takes_negative_bit: bool = True
    is_recorded: bool = True
    arch: str = "sm90"


def dequantized(x):
    q, scale = cutekit.quantize(x)
    return q.float() * scale


def dequantized_both(x):
    q, scale, q_t, scale_t = cutekit.quantize(x, "1x128", transpose="both")
    return q.float() * scale + (q_t.float() * scale_t).T


def dequantized_blocks(x):
    q, scale = cutekit.quantize(x, "mxfp8", scale_rounding="up")
    return q.float() * scale.float().repeat_interleave(32, -1)


def blocked_columns(x):
    """The first four columns of a matrix, by way of the blocked layout, as if they were NVFP4's scales."""
    q, scale = cutekit.quantize(x)
    return cutekit.to_blocked(q[..., :4]).float().unflatten(-1, (32, 16))[..., :24, :4] * scale


def fp4_product(a, w):
    (a, *of_a), (w, of_w, factor) = cutekit.quantize(a, "nvfp4", blocked=True), cutekit.quantize(w, "nvfp4")
    return cutekit.gemm(a, w.mT, scale_a=of_a, scale_b=(of_w.mT, factor))


def mx_groups(a, w):
    (a, of_a), (w, of_w) = cutekit.quantize(a, "mxfp8"), cutekit.quantize(w, "mxfp8", blocked=True)
    return cutekit.grouped_gemm(a, w.mT, twelve_each(a), scale_a=of_a, scale_b=of_w)


def quantized_product(a, w):
    q, scale = cutekit.gemm(a, w, quantize="1x128")
    return q.float() * scale


def twelve_each(like):
    """The offsets of two groups of 12 rows. As counts, the second is clamped to 12."""
    return torch.arange(12, 36, 12, dtype=torch.int32, device=like.device)


def softmax_attention(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return ((q @ k.mT / 8).softmax(-1) @ v).transpose(1, 2)


@cutekit.kernel(warps=2)
def scale_tile(block, x, out, factor):
    tile = RegisterTile("float32", (32, 40), warps=2)
    copy(x, tile)
    copy(tile.map(lambda value: value * factor), out)


def doubled(x, out):
    scale_tile(x, out, factor=2.0, grid=1)
    return out


PRODUCT = (24, 64), (64, 40)
CASES = {
    "gemm": Case(
        lambda a, w, bias: cutekit.gemm(a, w, bias=bias, alpha=0.25, activation="silu"),
        lambda a, w, bias: torch.nn.functional.silu(0.25 * a @ w + bias),
        (*PRODUCT, (40,)),
        flops=2 * 24 * 40 * 64,
        reverse_mode=True,
        forward_mode=True,
    ),
    "linear": Case(
        lambda x, w: cutekit.linear(x, w),
        torch.nn.functional.linear,
        ((24, 64), (40, 64)),
        flops=2 * 24 * 40 * 64,
        reverse_mode=True,
        forward_mode=True,
    ),
    "gemm out": Case(
        lambda a, w, out: cutekit.gemm(a, w, out=out),
        lambda a, w, out: a @ w,
        (*PRODUCT, (24, 40)),
        flops=2 * 24 * 40 * 64,
        writes=True,
    ),
    "gemm gated": Case(
        lambda a, gate, up: cutekit.gemm(a, (gate, up), alpha=0.25, activation="swiglu"),
        lambda a, gate, up: torch.nn.functional.silu(0.25 * a @ gate) * (0.25 * a @ up),
        (*PRODUCT, PRODUCT[1]),
        flops=4 * 24 * 40 * 64,
        reverse_mode=True,
    ),
    "gemm quantize": Case(quantized_product, lambda a, w: a @ w, ((24, 64), (64, 48)), 2 * 24 * 48 * 64, 4e-2),
    "gemm NVFP4": Case(fp4_product, lambda a, w: a @ w.T, ((24, 64), (40, 64)), 2 * 24 * 40 * 64, 0.2, arch="sm100"),
    "grouped_gemm MXFP8": Case(
        mx_groups,
        lambda a, w: (a.unflatten(0, (2, 12)) @ w.mT).flatten(0, 1),
        ((24, 64), (2, 40, 64)),
        flops=2 * 24 * 40 * 64,
        tolerance=6e-2,
        arch="sm100",
    ),
    "to_blocked": Case(blocked_columns, lambda x: x[..., :4], ((24, 64),), tolerance=4e-2),
    "grouped_gemm": Case(
        lambda a, w: cutekit.grouped_gemm(a, w, twelve_each(a)),
        lambda a, w: (a.unflatten(0, (2, 12)) @ w).flatten(0, 1),
        ((24, 64), (2, 64, 40)),
        flops=2 * 24 * 40 * 64,
        reverse_mode=True,
    ),
    "grouped_gemm counts": Case(
        lambda a, w, out: cutekit.grouped_gemm(a, w, counts=twelve_each(a), out=out),
        lambda a, w, out: a @ w,
        ((2, 12, 64), (2, 64, 40), (2, 12, 40)),
        flops=2 * 24 * 40 * 64,
        writes=True,
    ),
    "grouped_gemm along K": Case(
        lambda a, b: cutekit.grouped_gemm(a, b, twelve_each(b)),
        lambda a, b: a.T.unflatten(0, (2, 12)).mT @ b.unflatten(0, (2, 12)),
        ((64, 24), (24, 40)),
        flops=2 * 24 * 40 * 64,
        reverse_mode=True,
    ),
    "quantize both": Case(dequantized_both, lambda x: 2 * x, ((24, 64),), tolerance=4e-2),
    "copy": Case(lambda x: cutekit.copy(x), lambda x: x, ((24, 40),), 0, 0, True, True, takes_negative_bit=False),
    "copy out": Case(
        lambda x, out: cutekit.copy(x, out),
        lambda x, out: x,
        ((24, 40),) * 2,
        0,
        0,
        writes=True,
        takes_negative_bit=False,
    ),
    "kernel": Case(
        doubled, lambda x, out: 2 * x, ((24, 40),) * 2, 0, 0, writes=True, takes_negative_bit=False, is_recorded=False
    ),
    "conv": Case(
        lambda x, weight: cutekit.conv(x, weight, padding=1),
        lambda x, weight: torch.conv1d(x, weight, padding=1),
        ((1, 32, 9), (16, 32, 3)),
        flops=2 * 9 * 16 * 32 * 3,
    ),
    "quantize": Case(dequantized, lambda x: x, ((24, 64),), tolerance=4e-2),
    "quantize blocks": Case(dequantized_blocks, lambda x: x, ((24, 64),), tolerance=4e-2),
    "attention": Case(
        lambda q, k, v: cutekit.attention(q, k, v),
        softmax_attention,
        ((1, 24, 1, 64),) * 3,
        flops=4 * 24 * 24 * 64,
        reverse_mode=True,
    ),
    "attention out": Case(
        lambda q, k, v, out: cutekit.attention(q, k, v, out=out),
        lambda q, k, v, out: softmax_attention(q, k, v),
        ((1, 24, 1, 64),) * 4,
        flops=4 * 24 * 24 * 64,
        writes=True,
    ),
}


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.only(case.arch)) for name, case in CASES.items()])
def case(request):
    return CASES[request.param]


def inputs(case, device, *batch):
    return [torch.randn(*batch, *shape, device=device).bfloat16() for shape in case.shapes]


def warm_inputs(case, device):
    """Inputs on which the call has run, so that what follows must be told apart from a cached call."""
    tensors = inputs(case, device)
    case.call(*tensors)
    if case.writes:
        tensors[-1].zero_()
    return tensors


def exact(tensors):
    return [x.detach().double() for x in tensors]


def assert_close(case, result, expected, slack=1):
    assert result.shape == expected.shape
    assert (result.detach().double() - expected).norm() <= slack * case.tolerance * expected.norm()


def assert_right(case, result, tensors):
    assert_close(case, result, case.reference(*exact(tensors)))


def refused():
    return pytest.raises((NotImplementedError, ValueError), match="gradient|forward-mode|requires grad")


def test_every_operator_has_a_case():
    assert {name.split()[0] for name in CASES} == set(cutekit.__all__) - NOT_OPERATORS


def test_the_negative_bit(case, device):
    for index in range(len(case.shapes)):
        tensors = warm_inputs(case, device)
        tensors[index] = torch._neg_view(tensors[index])
        if case.takes_negative_bit:
            assert_right(case, case.call(*tensors), tensors)
        else:
            with pytest.raises(ValueError, match="resolve_neg"):
                case.call(*tensors)


@pytest.mark.parametrize("bytes_left", [0, 64])
def test_freed_storage_is_refused(case, device, bytes_left):
    for index, shape in enumerate(case.shapes):
        tensors = inputs(case, device)
        tensors[index] = torch.stack([tensors[index]] * 2)[1]  # With an offset, its address is not null.
        case.call(*tensors)
        tensors[index].untyped_storage().resize_(bytes_left)
        for mode in [contextlib.nullcontext(), *[FlopCounterMode(display=False)] * (bytes_left == 0)]:
            with mode, pytest.raises(ValueError, match=f"bytes of storage and has {bytes_left}"):
                case.call(*tensors)
        assert tensors[index].shape == shape


def test_a_wrapper_subclass(case, device):
    first, second = warm_inputs(case, device), inputs(case, device)
    result = case.call(*map(TwoTensor, first, second))
    assert_right(case, result.a, first)
    assert_right(case, result.b, second)


@pytest.mark.parametrize("mode", [{}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}], ids=str)
def test_make_fx(case, device, mode):
    graph, tensors = make_fx(case.call, **mode)(*warm_inputs(case, device)), inputs(case, device)
    assert_right(case, graph(*tensors), tensors)


def test_compile_with_no_graph_break(case, device):
    torch.compiler.reset()
    tensors = warm_inputs(case, device)
    assert_right(case, torch.compile(case.call, fullgraph=True, backend="aot_eager")(*tensors), tensors)
    if case.writes:
        assert_right(case, tensors[-1], tensors)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_on_parameters(case, device, mode):
    tensors = [torch.nn.Parameter(x) for x in inputs(case, device)]
    with mode():
        result = case.call(*tensors)
    assert_right(case, result, tensors)
    assert case.writes or not result.requires_grad


def test_flops(case, device):
    tensors = warm_inputs(case, device)
    with FlopCounterMode(display=False) as counter:
        result = case.call(*tensors)
    assert counter.get_total_flops() == case.flops
    assert_right(case, result, tensors)


def test_only_written_tensors_get_a_new_version(case, device):
    tensors = warm_inputs(case, device)
    for mode in (contextlib.nullcontext(), FlopCounterMode(display=False)):
        before = [x._version for x in tensors]
        with mode:
            case.call(*tensors)
        changed = [x._version > version for x, version in zip(tensors, before, strict=True)]
        assert changed == [False] * (len(tensors) - 1) + [case.writes]


@pytest.mark.parametrize("way", ["backward", "func.grad", "compile"])
def test_reverse_mode(case, device, way):
    tensors = warm_inputs(case, device)
    weights = torch.randn_like(case.reference(*exact(tensors)))

    def gradients(function, tensors, way):
        def loss(*tensors):
            return (function(*tensors) * weights).sum()

        if way == "func.grad":
            return torch.func.grad(loss, tuple(range(len(tensors))))(*tensors)
        torch.compiler.reset()
        leaves = [x.requires_grad_() for x in tensors]
        return torch.autograd.grad(
            (torch.compile(loss, backend="aot_eager") if way == "compile" else loss)(*leaves), leaves
        )

    if not case.is_recorded and way != "func.grad":  # The call works, as under no_grad.
        with pytest.raises(RuntimeError, match="not have been used in the graph"):
            gradients(case.call, tensors, way)
        return
    if not case.reverse_mode:
        with refused():
            gradients(case.call, tensors, way)
        return
    for pair in zip(
        gradients(case.call, tensors, way), gradients(case.reference, exact(tensors), "backward"), strict=True
    ):
        assert (pair[0] - pair[1]).norm() <= 2e-2 * pair[1].norm()


@pytest.mark.parametrize("way", ["dual", "func.jvp"])
def test_forward_mode(case, device, way):
    tensors, tangents = warm_inputs(case, device), inputs(case, device)

    def tangent(function, tensors, tangents):
        if way == "func.jvp":
            return torch.func.jvp(function, tuple(tensors), tuple(tangents))[1]
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, tensors, tangents))).tangent

    expected = tangent(case.reference, exact(tensors), exact(tangents))
    try:
        result = tangent(case.call, tensors, tangents)
    except NotImplementedError as error:
        assert not case.forward_mode and ("gradient" in str(error) or "forward-mode" in str(error))
    else:
        assert_close(case, result, expected, slack=2)


def test_vmap(case, device):
    tensors = inputs(case, device, 2)
    assert_close(case, torch.vmap(case.call)(*tensors), torch.vmap(case.reference)(*exact(tensors)))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls += [(function, args, kwargs)] * (function.namespace == "cutekit")
        return function(*args, **kwargs or {})


def test_opcheck(case, device, monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)  # torch cannot fill FP4.
    with Recorder() as recorder:
        case.call(*inputs(case, device))
    assert recorder.calls
    for function, args, kwargs in recorder.calls:
        args = [
            x.clone().requires_grad_(case.reverse_mode and x.is_floating_point()) if isinstance(x, torch.Tensor) else x
            for x in args
        ]
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        if all(x.element_size() > 1 for x in args if isinstance(x, torch.Tensor)):  # torch cannot compare FP8 there.
            checks.append("test_schema")
        assert set(torch.library.opcheck(function, args, kwargs, test_utils=checks).values()) == {"SUCCESS"}
