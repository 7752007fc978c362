import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from products import error, normal

import cutekit

slow_on_blackwell = pytest.mark.slow_on("sm100")


class FeedForward(torch.nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.w1, self.w2, self.w3 = (torch.nn.Linear(width, width, bias=False) for _ in range(3))

    def forward(self, x):
        return self.w2(self.w3(x) * F.silu(self.w1(x)))


class Scaled(FeedForward):
    def forward(self, x):
        return self.w2(self.w3(x) * F.silu(2 * self.w1(x)))


class Clamped(FeedForward):
    def forward(self, x):
        return self.w2(self.w3(x) * F.relu6(self.w1(x)))


def converted(model, **keywords):
    return cutekit.nn.convert(model, verbose=False, **keywords)


def as_checkpoint(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight, layer.weight_scale_inv = map(
                torch.nn.Parameter, cutekit.quantize(layer.weight.detach(), "128x128")
            )
    return model


@slow_on_blackwell
def test_linear_follows_autocast(device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 12, 64), (64, 64)))
    with torch.autocast(device.type, torch.bfloat16):
        result = cutekit.linear(x, weight)
    assert result.dtype == torch.bfloat16 and error(result.detach(), F.linear(x, weight).detach().double()) < 6e-3
    (grad,) = torch.autograd.grad(result.sum(), weight)
    assert grad.dtype == torch.float32 and error(grad, x.detach().double().sum((0, 1)).expand(64, 64)) < 6e-3


def test_only_what_is_exactly_a_gated_mlp_is_fused():
    report = cutekit.nn.report(converted(torch.nn.Sequential(FeedForward(), Scaled(), Clamped())))
    assert {name: text for name, text in report.converted.items() if text != "linear"} == {
        "0": "gated MLP, fused as swiglu"
    }


@slow_on_blackwell
def test_a_fused_mlp_is_right_when_copied_or_hooked(device):
    stock, x = FeedForward().to(device, torch.bfloat16), normal(20, 64, device=device)
    model, seen = converted(copy.deepcopy(stock)), []
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with torch.no_grad():
        expected = stock.double()(x.double())
        model.w1.register_forward_hook(lambda *_: seen.append(1))
        assert error(model(x), expected) < 8e-3 and seen
        model.w2.weight.zero_()
        assert all(error(twin(x), expected) < 8e-3 for twin in twins)


def test_parameters_stay_and_the_report_says_what_was_left(capsys):
    class Custom(torch.nn.Linear):
        pass

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), Custom(8, 8), torch.nn.Conv1d(8, 8, 1))
    model[1].weight = model[0].weight
    before = [(name, id(x)) for name, x in model.named_parameters(remove_duplicate=False)]
    assert cutekit.nn.convert(model) is model
    assert before == [(name, id(x)) for name, x in model.named_parameters(remove_duplicate=False)]
    said = capsys.readouterr().err
    assert "converted 2 (linear)" in said and "it is a Custom" in said and "cutekit.conv has no gradient" in said


def test_an_unknown_recipe_changes_nothing():
    model = torch.nn.Linear(8, 8)
    with pytest.raises(ValueError, match="'tensor', 'row', 'block'"):
        cutekit.nn.convert(model, fp8="blocks")
    assert type(model) is torch.nn.Linear


@slow_on_blackwell
@pytest.mark.parametrize("recipe", ["block", "tensor", "row"])
@pytest.mark.sample(3)
def test_training_in_fp8(device, recipe):
    stock = torch.nn.Linear(128, 144).to(device, torch.bfloat16)
    layer, x, grad = (
        converted(copy.deepcopy(stock), fp8=recipe),
        normal(3, 15, 128, device=device),
        normal(3, 15, 144, device=device),
    )

    def results(layer, x):
        y = layer(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y, (x, layer.weight, layer.bias), grad.to(y.dtype))

    errors = [error(*pair) for pair in zip(results(layer, x.clone()), results(stock.double(), x.double()), strict=True)]
    assert all(1e-2 < value < 8e-2 for value in errors[:3]) and errors[3] < 4e-3


@slow_on_blackwell
def test_inference_from_a_block_scaled_checkpoint(device):
    layer, x = torch.nn.Linear(128, 144).to(device, torch.bfloat16), normal(48, 128, device=device)
    with torch.no_grad():
        expected = layer(x).double()
        direct = converted(as_checkpoint(layer))(x.view(2, 24, 128))
        assert error(direct.flatten(0, 1), expected) < 5e-2 and torch.equal(layer(x.view(2, 24, 128)), direct)
    assert torch.equal(layer(x.view(2, 24, 128)), direct)  # Now torch sees it, as two operators.


@slow_on_blackwell
@pytest.mark.parametrize("frozen", ["", "x w2", "x w1", "w1 w2 w3"])
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.sample(8)
def test_a_gated_mlp_trains_in_fp8_as_its_layers_would(device, frozen, compiles):
    model = converted(FeedForward(128).to(device), fp8="block")
    x, grad = torch.randn(3, 15, 128, device=device), normal(3, 15, 128, device=device)
    tensors = {"x": x} | {name: layer.weight for name, layer in model.named_children()}
    learning = [x for name, x in tensors.items() if x.requires_grad_(name not in frozen).requires_grad]

    def results(function):
        with torch.autocast(device.type, torch.bfloat16):
            y = function(x)
        return y.grad_fn.next_functions[0][0], y.detach(), *torch.autograd.grad(y, learning, grad)

    node, *fused = results(torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model)
    model.w2.register_forward_hook(lambda *_: None)
    other_node, *apart = results(model)
    assert compiles or "Fp8Mlp" in repr(node) and "Fp8Linear" in repr(other_node)
    assert all(x.dtype == y.dtype and error(x, y.double()) < 3e-2 for x, y in zip(fused, apart, strict=True))


@slow_on_blackwell
@pytest.mark.parametrize("recipe", [None, "tensor", "row", "block"])
@pytest.mark.sample(4)
def test_a_gated_mlp_infers_in_fp8(device, recipe):
    """With no recipe, its weights are a checkpoint's."""
    model, x = FeedForward(128).to(device, torch.bfloat16), normal(48, 128, device=device)
    with torch.no_grad():
        expected = copy.deepcopy(model).double()(x.double())
        model = converted(model if recipe else as_checkpoint(model), fp8=recipe)
        result = model(x)
        assert 1e-2 < error(result, expected) < 9e-2 and "fused" in cutekit.nn.report(model).converted[""]
        assert torch.equal(model(x[:40]), result[:40]) or recipe == "tensor"
        assert torch.equal(model(x.T.contiguous().T), result)  # This takes separate calls.


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu], ids=str)
def test_a_checkpoint_s_gated_mlp_with_partial_blocks_and_any_type_of_scale(device, dtype):
    model, x = as_checkpoint(FeedForward(144).to(device, torch.bfloat16)), normal(3, 5, 144, device=device)
    for layer in model.children():
        layer.weight_scale_inv = torch.nn.Parameter(layer.weight_scale_inv.to(dtype), requires_grad=False)
    converted(model)
    fused = [model(x), model(x[0, 0])]
    assert model(x[:0]).shape == (0, 5, 144)
    with torch.no_grad():
        fused.append(model(x))
        model.w1.register_forward_hook(lambda *_: None)
        apart = model(x).double()
    assert all(error(y.detach(), apart if y.dim() > 1 else apart[0, 0]) < 4e-2 for y in fused)


@pytest.mark.slow
@pytest.mark.only("sm90")
@pytest.mark.parametrize("tokens", [0, 1, 131])
@pytest.mark.parametrize("reentrant", [False, True])
def test_fp8_training_with_any_number_of_tokens_under_checkpointing(device, tokens, reentrant):
    stock = FeedForward(136).to(device, torch.bfloat16)
    model, x = converted(copy.deepcopy(stock), fp8="block"), normal(tokens, 136, device=device).requires_grad_()
    wide, grad = x.detach().double().requires_grad_(), normal(tokens, 136, device=device)
    torch.utils.checkpoint.checkpoint(model, x, use_reentrant=reentrant).backward(grad)
    stock.double()(wide).backward(grad.double())
    for ours, exact in zip((x, *model.parameters()), (wide, *stock.parameters()), strict=True):
        assert error(ours.grad, exact.grad) < 0.1 if tokens else not ours.grad.any()
