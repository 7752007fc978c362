"""Recognises gated MLPs, `down(activation(gate(x)) * up(x))`, and runs their first half as one gated GEMM."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from cutekit.nn._linear import Linear
from cutekit.ops._tensors import HALF_TYPES
from cutekit.ops.gemm import gemm
from cutekit.ops.linear._api import autocast

_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": torch.nn.functional.silu,
    "geglu": torch.nn.functional.gelu,
    "geglu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
}


class GatedMlp(NamedTuple):
    """The names of a module's three linear layers, and the GEMM's name for its activation."""

    gate: str
    up: str
    down: str
    activation: str


def gate_named(activation: Callable[..., Tensor], *args: Any, **keywords: Any) -> str | None:
    """The gated epilogue that applies this function. Each has many spellings, so it is known by its values."""
    if isinstance(activation, torch.nn.Module) and activation.state_dict():
        return None
    x = torch.tensor([-1e4, -40, -9, -3, -1, -0.3, 0, 0.3, 1, 3, 9, 40, 1e4], dtype=torch.float64, device="cpu")
    values = activation(x.clone(), *args, **keywords)
    return next((name for name, gate in _GATES.items() if torch.allclose(values, gate(x), rtol=1e-7, atol=1e-8)), None)


class _ChildrenAreLeaves(fx.Tracer):
    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return True


def recognize(module: torch.nn.Module) -> GatedMlp | None:
    """The module's parts, if its `forward` does exactly what a gated MLP's does."""
    layers = {name for name, child in module.named_children() if type(child) is Linear}
    if len(layers) != 3 or "forward" in vars(module) or len(list(module.children())) > 4:
        return None
    try:
        nodes = list(_ChildrenAreLeaves().trace(module).nodes)
    except Exception:  # Any code that cannot be traced does more than a gated MLP.
        return None

    def layer_on(node: Any, source: Any) -> str | None:
        is_layer = isinstance(node, fx.Node) and node.op == "call_module" and node.target in layers
        return node.target if is_layer and node.args == (source,) else None

    if len(nodes) != 7 or nodes[-3].target not in (operator.mul, torch.mul) or nodes[-1].args != (nodes[-2],):
        return None
    x, product, down = nodes[0], nodes[-3], layer_on(nodes[-2], nodes[-3])
    for activated, other in (product.args, product.args[::-1]):
        first, *rest = getattr(activated, "args", ()) or (None,)
        gate, up = layer_on(first, x), layer_on(other, x)
        if gate and up and down and {gate, up, down} == layers and len(activated.all_input_nodes) == 1:
            function = module.get_submodule(activated.target) if activated.op == "call_module" else activated.target
            name = callable(function) and gate_named(function, *rest, **activated.kwargs)
            return GatedMlp(gate, up, down, name) if name else None
    return None


def fuse(module: torch.nn.Module, parts: GatedMlp) -> None:
    """Gives the module the fused `forward`. Its class, children and parameters stay as they are."""
    module.forward = functools.partial(_forward, module, parts)


def parts_of(module: torch.nn.Module) -> GatedMlp | None:
    """What `fuse` was given, if it was called on this module."""
    forward = vars(module).get("forward")
    return forward.args[1] if isinstance(forward, functools.partial) and forward.func is _forward else None


def _forward(module: Any, parts: GatedMlp, x: Tensor) -> Tensor:
    gate, up = getattr(module, parts.gate), getattr(module, parts.up)
    if _is_bare(gate) and _is_bare(up) and (gate.bias is None) == (up.bias is None):
        rows, gate_weight, up_weight = autocast(x, gate.weight, up.weight)
        if rows.dtype in HALF_TYPES and gate_weight.dtype == rows.dtype:
            bias = None if gate.bias is None else (gate.bias, up.bias)
            hidden = gemm(rows, (gate_weight.t(), up_weight.t()), bias=bias, activation=parts.activation)
            return getattr(module, parts.down)(hidden)
    return type(module).forward(module, x)


def _is_bare(layer: Any) -> bool:
    """Fusing skips the layer's own call, so it must not have been wrapped, hooked, sharded or set to FP8 since."""
    if type(layer) is not Linear or layer.fp8 is not None or "forward" in layer.__dict__:
        return False
    return not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)
