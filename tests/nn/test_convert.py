import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from products import error, normal

import cutekit

slow_on_blackwell = pytest.mark.slow_on("sm100")


class FeedForward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = (torch.nn.Linear(64, 64, bias=False) for _ in range(3))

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
@pytest.mark.parametrize(
    "recipe", [pytest.param("tensor", marks=pytest.mark.slow), pytest.param("row", marks=pytest.mark.slow), "block"]
)
def test_training_in_fp8(device, recipe):
    stock = torch.nn.Linear(128, 144).to(device, torch.bfloat16)
    layer, x, grad = (
        converted(copy.deepcopy(stock), fp8=recipe),
        normal(2, 24, 128, device=device),
        normal(2, 24, 144, device=device),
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
        expected, (weight, scale) = layer(x).double(), cutekit.quantize(layer.weight, "128x128")
        layer.weight, layer.weight_scale_inv = torch.nn.Parameter(weight), torch.nn.Parameter(scale)
        direct = converted(layer)(x.view(2, 24, 128))
        assert error(direct.flatten(0, 1), expected) < 5e-2 and torch.equal(layer(x.view(2, 24, 128)), direct)
    assert torch.equal(layer(x.view(2, 24, 128)), direct)  # Now torch sees it, as two operators.
