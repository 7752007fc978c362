"""gemm as a torch operator."""

import pytest
import torch
from products import error, normal, operands, reference

import cutekit

pytestmark = pytest.mark.slow_on("sm100")
hopper = pytest.mark.only("sm90")


@pytest.mark.parametrize(
    ("a_batch", "b_batch", "activation"),
    [
        ((), (), None),
        ((2, 1), (2,), "silu"),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [((2,), (), "relu"), ((), (2,), "gelu"), ((), (), "gelu_tanh")]
        ),
    ],
    ids=str,
)
def test_gradients(device, a_batch, b_batch, activation):
    shapes = {"a": (*a_batch, 136, 144), "w": (*b_batch, 152, 144), "c": (136, 152), "bias": (152,)}
    ours = {name: normal(*shape, device=device).requires_grad_() for name, shape in shapes.items()}
    exact = {name: x.detach().double().requires_grad_() for name, x in ours.items()}
    results = [
        product(x["a"], x["w"].mT, c=x["c"], bias=x["bias"], alpha=0.125, beta=0.5, activation=activation)
        for product, x in ((cutekit.gemm, ours), (reference, exact))
    ]
    grad = normal(*results[0].shape, device=device)
    for result in results:
        result.backward(grad.to(result.dtype))
    for name in shapes:
        assert error(ours[name].grad, exact[name].grad) < 8e-3, name


def test_the_gradient_of_a_sum(device):
    a, b = (x.clone().requires_grad_() for x in operands(136, 152, 144, device))
    cutekit.gemm(a, b).sum().backward()
    assert error(a.grad, b.detach().double().sum(1).expand(136, 144)) < 3e-3


def test_overwriting_a_saved_tensor_is_noticed(device):
    a, b = operands(136, 152, 144, device)
    weight, saved = normal(136, 152, device=device).requires_grad_(), normal(136, 152, device=device)
    loss = (weight * saved).sum()
    cutekit.gemm(a, b, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@hopper
@pytest.mark.parametrize("in_dims", [(0, None, None), (None, 2, None), (None, None, 1), (1, 0, 0)], ids=str)
def test_vmap_over_any_operands_of_a_batched_product(device, in_dims):
    shapes = zip([(2, 24, 64), (64, 40), (40,)], in_dims, strict=True)
    tensors = [
        normal(*shape, device=device) if dim is None else normal(3, *shape, device=device).movedim(0, dim)
        for shape, dim in shapes
    ]
    ours, exact = (
        torch.vmap(lambda a, b, bias, f=f: f(a, b, bias=bias), in_dims)(*tensors) for f in (cutekit.gemm, reference)
    )
    assert error(ours, exact) < 3e-3


@hopper
def test_transforms_nest(device):
    """Gradients for each sample, and second derivatives in every order of the two modes."""
    x, w = normal(3, 2, 4, device=device, dtype=torch.float64), normal(4, 2, device=device, dtype=torch.float64)
    func = torch.func

    def results(product):
        def loss(w, x):
            return product(x * w[:, 0], w, activation="gelu").square().sum()

        seconds = [
            outer(inner(loss))(w, x[0]) for outer in (func.jacfwd, func.jacrev) for inner in (func.jacfwd, func.jacrev)
        ]
        return func.vmap(func.grad(loss), (None, 0))(w, x), *seconds

    for ours, exact in zip(results(cutekit.gemm), results(reference), strict=True):
        assert error(ours, exact) < 1e-12


@hopper
def test_the_imaginary_part_of_a_conjugate(device):
    z, w = torch.randn(24, 16, dtype=torch.complex64, device=device), torch.randn(16, 8, device=device)
    assert error(cutekit.gemm(z.conj().imag, w), -reference(z.imag, w)) < 2e-6


@hopper
@pytest.mark.parametrize(("size", "operand_size"), [(1e-8, 1e3), (1e5, 1e-3)])
def test_a_float32_gradient_keeps_its_range_with_float16_operands(device, size, operand_size):
    ours = [(x * operand_size).requires_grad_() for x in operands(24, 40, 64, device, torch.float16)]
    exact = [x.detach().double().requires_grad_() for x in ours]
    grad = size * torch.randn(24, 40, device=device)
    grad[3] = 0
    cutekit.gemm(*ours, out_dtype=torch.float32).backward(grad)
    reference(*exact).backward(grad.double())
    assert all(error(x.grad, y.grad) < 1e-3 for x, y in zip(ours, exact, strict=True))


@hopper
@pytest.mark.parametrize(("scale", "operand_size"), [(1e-25, 1e17), (-1e25, 1e-17)])
@pytest.mark.parametrize("as_tensors", [False, True])
def test_scales_whose_product_is_outside_float32(device, scale, operand_size, as_tensors):
    a, b = (x * operand_size for x in operands(24, 40, 64, device))
    scales = [torch.tensor(x, device=device) if as_tensors else x for x in (scale, abs(scale))]
    result = cutekit.gemm(a, b, scale_a=scales[0], scale_b=scales[1])
    assert error(result, reference(a, b, alpha=scale * abs(scale))) < 3e-3


@hopper
@pytest.mark.parametrize("compiled", [False, True])
def test_a_quantised_parameter_serves_forward_and_refuses_backward(device, compiled):
    x, w = normal(24, 64, device=device), normal(40, 64, device=device).requires_grad_()

    def layer(x, w, out=None):
        (x8, x_scale), (w8, w_scale) = cutekit.quantize(x), cutekit.quantize(w)
        return cutekit.gemm(x8, w8.T, scale_a=x_scale, scale_b=w_scale.T, out=out)

    torch.compiler.reset()
    result = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x, w)
    out = torch.empty_like(result)
    assert error(result.detach(), reference(x, w.detach().T)) < 5e-2
    assert torch.equal(layer(x, w, layer(x, w, out)), result)
    for y in (result, out):
        with pytest.raises(NotImplementedError, match="use cutekit.gemm on 16-bit operands"):
            y.sum().backward()


@hopper
@pytest.mark.parametrize("granularities", [("row", "row"), ("1x128", "128x128")], ids=str)
def test_an_infinity_leaves_none_of_its_row_finite(device, granularities):
    x, w = normal(24, 64, device=device), normal(40, 64, device=device) * 1e-3
    x[5, 7] = torch.inf
    (x8, x_scale), (w8, w_scale) = map(cutekit.quantize, (x, w), granularities)
    result = cutekit.gemm(x8, w8.T, scale_a=x_scale, scale_b=w_scale.T)
    assert torch.equal(result.isfinite(), (x @ w.T).isfinite())


@hopper
def test_a_torch_function_inside_an_activation_is_explained(device):
    with pytest.raises(Exception, match="cannot call torch"):
        cutekit.gemm(*operands(24, 40, 64, device), activation=lambda x: torch.relu(x))


def doubled(x):
    return x + x


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sample(2)
def test_compile_with_no_graph_break(device, dynamic):
    a, b = operands(136, 152, 144, device)
    bias, config = normal(152, device=device), cutekit.explain_gemm(a, b).config

    def layers(a, out):
        cutekit.gemm(a, b, out=out, activation=doubled, config=config)
        return cutekit.gemm(a, b, bias=bias, alpha=0.5, activation="relu") + out

    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" and not dynamic else "aot_eager"
    compiled = torch.compile(layers, fullgraph=True, dynamic=dynamic, backend=backend)
    for rows in (136, 130):
        out = normal(rows, 152, device=device)
        expected = layers(a[:rows], out.clone())
        assert torch.equal(compiled(a[:rows], out), expected)
        assert error(out, 2 * reference(a[:rows], b)) < 3e-3
