"""Recognises gated MLPs, `down(activation(gate(x)) * up(x))`, and runs their first half as one gated GEMM."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from cutekit._kernels.quantize.kernel import VECTOR
from cutekit.nn._fp8 import checkpoint_linear, fp8_gate, records_gradients
from cutekit.nn._fp8_mlp import fp8_mlp
from cutekit.nn._linear import Linear, weights_of
from cutekit.ops._tensors import FP8_TYPES, HALF_TYPES
from cutekit.ops.gemm import gemm
from cutekit.ops.linear._api import autocast
from cutekit.ops.linear._layer import Weights, are_alike, run_layer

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
    layers = module._modules
    out = _fused(x, layers[parts.gate], layers[parts.up], layers[parts.down], parts.activation)
    return type(module).forward(module, x) if out is None else out


def _fused(x: Tensor, gate: Any, up: Any, down: Any, activation: str) -> Tensor | None:
    """None if the layers must run apart."""
    if not (_is_bare(gate) and _is_bare(up) and gate.fp8 == up.fp8):
        return None
    of_gate, of_up = weights_of(gate), weights_of(up)
    if torch._C._is_any_autocast_enabled():
        (x,) = autocast(x)
    if gate.fp8 is None and (hidden := run_layer(x, of_gate, of_up, activation)) is not None:
        return down(hidden)
    if x.dtype not in HALF_TYPES or not are_alike(of_gate, of_up):
        return None
    if gate.fp8 and of_gate[1] is None and records_gradients(x, *of_gate, *of_up):
        return fp8_mlp(x, gate.weight, up.weight, down.weight, activation) if _trains_with_blocks(gate, down) else None
    hidden = _gated_product(x, of_gate, of_up, activation, gate.fp8)
    return None if hidden is None else down(hidden)


def _gated_product(x: Tensor, gate: Weights, up: Weights, activation: str, fp8: str | None) -> Tensor | None:
    """None if the weights are not of the type of `x`."""
    if gate[1] is not None:
        return checkpoint_linear(x, gate, up, activation)
    if fp8:
        return fp8_gate(x, gate, up, activation, fp8)
    (gate_weight, up_weight), bias = autocast(gate[0], up[0]), None if gate[2] is None else (gate[2], up[2])
    if gate_weight.dtype != x.dtype:
        return None
    return gemm(x, (gate_weight.t(), up_weight.t()), bias=bias, activation=activation)  # type: ignore[arg-type]


def _trains_with_blocks(gate: Linear, down: Any) -> bool:
    """Whether `fp8_mlp` does what the three layers would."""
    if not (_is_bare(down) and gate.fp8 == down.fp8 == "block" and gate.bias is None and down.bias is None):
        return False
    return down.weight.dtype not in FP8_TYPES and gate.weight.shape[0] % VECTOR == 0


def _is_bare(layer: Any) -> bool:
    """Fusing skips the layer's own call, so it must not have been wrapped, hooked or sharded since."""
    if type(layer) is not Linear or "forward" in layer.__dict__:
        return False
    return not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)
