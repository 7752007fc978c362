"""`cutekit.nn.convert`, and its report."""

import collections
import re
import sys
from typing import NamedTuple, TypeVar

import torch
from torch.nn import Module

from cutekit._kernels.gemm.scales import SCALE_BLOCK
from cutekit.nn import _gated
from cutekit.nn._bridge import bridge
from cutekit.nn._fp8 import check_recipe
from cutekit.nn._linear import Linear
from cutekit.ops._tensors import FP8_TYPES, HALF_TYPES

Model = TypeVar("Model", bound=Module)
_WEIGHT_TYPES = (*HALF_TYPES, torch.float32, torch.float64)
_FEWEST_FP8_FEATURES = 128
_BY_TORCH = {
    torch.nn.MultiheadAttention: "it calls torch's attention and reads its layers' weights by itself",
    **{
        getattr(torch.nn, f"Conv{kind}{rank}d"): "cutekit.conv has no gradient, so it is not put in for you"
        for kind in ("", "Transpose")
        for rank in (1, 2, 3)
    },
}


class Report(NamedTuple):
    """By module name: what each converted module now runs, and why each other that multiplies matrices was left."""

    converted: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for verb, modules in (("converted", self.converted), ("left", self.left)):
            groups = collections.defaultdict(list)
            for name, text in modules.items():
                groups[text].append(re.sub(r"\b\d+\b", "*", name) or "the model")
            for text, names in groups.items():
                lines += [f"cutekit {verb} {len(names)} ({text}): {', '.join(dict.fromkeys(names))}"]
        return "\n".join(lines) or "cutekit found nothing to convert."


def convert(model: Model, fp8: str | None = None, *, verbose: bool = True) -> Model:
    """Puts cutekit in a model's linear layers, gated MLPs, experts and attention, in place, and returns the model.

    Parameters, their names and ties, hooks and the `state_dict` stay as they are. With `fp8`, which is "tensor", "row"
    or "block", linear layers multiply in FP8, forward and backward. `verbose` prints `report(model)` to stderr.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if fp8 is not None:
        check_recipe(fp8)
    heads = bridge.output_layers(model) if bridge else []
    for module in model.modules():
        if _is_linear(module) and _why_left(module) is None:
            if isinstance(module, torch.nn.Linear):
                module.__class__ = Linear
            else:
                module.__class__ = bridge.Conv1D
            is_large = min(module.weight.shape) >= _FEWEST_FP8_FEATURES and module.weight.dtype != torch.float64  # type: ignore[arg-type]
            module.fp8 = fp8 if is_large and module not in heads else None  # type: ignore[assignment]
    for module in model.modules():
        if parts := _gated.recognize(module):
            _gated.fuse(module, parts)
    if bridge:
        bridge.convert(model)
    if verbose:
        print(report(model), file=sys.stderr)
    return model


def report(model: Module) -> Report:
    """What in the model runs on cutekit, and what does not."""
    found = Report({}, {})
    for name, module in model.named_modules():
        if is_converted(module):
            found.converted[name] = _about_linear(module)
        elif parts := _gated.parts_of(module):
            found.converted[name] = f"gated MLP, fused as {parts.activation}"
        elif _is_linear(module):
            found.left[name] = _why_left(module) or "convert has not been called on it"
        elif why := next((text for kind, text in _BY_TORCH.items() if isinstance(module, kind)), None):
            found.left[name] = why
        elif bridge and (verdict := bridge.describe(module, model)):
            (found.converted if verdict[0] else found.left)[name] = verdict[1]
    return found


def is_converted(module: Module) -> bool:
    """Whether the module is one of cutekit's linear layers."""
    return isinstance(module, (Linear, bridge.Conv1D) if bridge else Linear)


def _is_linear(module: Module) -> bool:
    return isinstance(module, (torch.nn.Linear, bridge.StockConv1D) if bridge else torch.nn.Linear)


def _about_linear(module: Module) -> str:
    if module.weight.dtype in FP8_TYPES:
        return "linear, from FP8 weights with block scales"
    return f"linear, in FP8 with {module.fp8} scales" if module.fp8 else "linear"


def _why_left(module: Module) -> str | None:
    weight, scale = module.weight, getattr(module, "weight_scale_inv", None)
    assert isinstance(weight, torch.Tensor)
    if "forward" in vars(module):
        return "another library has replaced its forward, so convert the model first"
    if weight.dtype in FP8_TYPES and isinstance(module, torch.nn.Linear):
        blocks = tuple(-(-extent // SCALE_BLOCK) for extent in weight.shape)
        if scale is None or scale.shape != blocks or getattr(module, "activation_scale", None) is not None:
            return "FP8 weights need a weight_scale_inv for 128×128 blocks, and no fixed activation scale"
        return None
    if type(module) not in (torch.nn.Linear, Linear, *((bridge.StockConv1D, bridge.Conv1D) if bridge else ())):
        return f"it is a {type(module).__name__}, which may compute something else"
    if type(weight) not in (torch.nn.Parameter, torch.Tensor):
        return f"its weight is a {type(weight).__name__}, so convert the model before it is sharded or quantised"
    return None if weight.dtype in _WEIGHT_TYPES else f"its weight is {weight.dtype}"
