"""`cutekit.warmup`: runs a model's layers on meta tensors to find every kernel that they can need."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from cutekit._architectures import ARCHITECTURES, NAMES
from cutekit.nn import _gated
from cutekit.nn._bridge import bridge
from cutekit.nn._convert import is_converted
from cutekit.nn._linear import Linear
from cutekit.ops._tensors import FP8_TYPES
from cutekit.ops.gemm._foresight import other_kernels
from cutekit.runtime import Kernel, Target, compile_all, use_target
from cutekit.runtime._policy import POLICY
from cutekit.runtime._private import private
from cutekit.runtime._target import current_gpu

# One row has no pitch. Other counts differ in which of their multiples are aligned, and in how many tiles they fill.
_ROW_COUNTS = (1, 2, 7, 24, 72, 139, 1144, 4171, 4240, 37120)
_META = torch.device("meta")
TorchDispatchMode: Any = private("torch.utils._python_dispatch.TorchDispatchMode")


class Product(NamedTuple):
    """A linear layer's shape, for `warmup`: `x @ w.T`, where `w` is (n, k) and `x` has any number of rows."""

    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    bias: bool = False
    fp8: str | None = None


def warmup(
    what: Module | Iterable[Product | tuple[Any, ...]],
    *,
    backward: bool = False,
    autocast: torch.dtype | None = None,
    arch: str | None = None,
    sm_count: int | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> list[Kernel]:
    """Compiles in parallel all that a converted model, or a list of `(n, k)`, can need for any batch and length.

    Args:
        backward: also what training needs.
        autocast: the type that autocast will give the inputs, if it is not the weights'.
        arch, sm_count: the GPU to compile for, which then need not be here: "sm_90a", "sm_100a" or "sm_103a", with
            by default the SMs of an H100 SXM or a B200. Otherwise it is the current GPU, which loads the kernels too.
        workers: processes to compile in. By default there is one for each core.

    Returns the kernels. Any later compilation is logged as a warning.
    """
    gpu = None if arch else current_gpu()
    if arch not in (None, *ARCHITECTURES):
        raise ValueError(f"arch is {arch!r}. Use one of {NAMES}.")
    arch = gpu.arch if gpu else str(arch)
    collector = _Collector(arch, gpu.sm_count if gpu else sm_count or ARCHITECTURES[arch].sm_count)
    model = what if isinstance(what, Module) else torch.nn.ModuleList(map(_layer_for, what))
    for run, features, dtype in _distinct_layers(model, autocast):
        collector.collect(run, features, dtype, backward)
    if bridge:  # Only Hopper has a kernel for attention's backward pass.
        trains = backward and collector.family == "sm90"
        collector.kernels |= dict.fromkeys(bridge.attention_kernels(model, autocast, trains, arch))
    if not collector.kernels:
        raise ValueError("Nothing here runs on cutekit. Call cutekit.nn.convert on the model first.")
    compile_all(collector.kernels, collector.arch, workers, progress)
    if gpu is not None:
        for kernel in collector.kernels:
            gpu.load(kernel)
    POLICY.is_warm = True
    return list(collector.kernels)


def _layer_for(shape: Any) -> Linear:
    if not (
        isinstance(shape, tuple | list) and 2 <= len(shape) <= 5 and all(type(n) is int and n > 0 for n in shape[:2])
    ):
        raise TypeError(f"{shape!r} is not a layer's shape. Pass (n, k) or a cutekit.nn.Product: m can be anything.")
    product = Product(*shape)
    if not isinstance(product.dtype, torch.dtype):
        raise TypeError(f"{shape!r} has {product.dtype!r} as its dtype. Pass (n, k) alone: m can be anything.")
    layer = Linear(product.k, product.n, product.bias, device=_META, dtype=product.dtype)
    layer.fp8 = product.fp8
    return layer


def _distinct_layers(model: Module, autocast: torch.dtype | None) -> list[tuple[Callable[[Tensor], Tensor], int, Any]]:
    """For one of each kind: a function that runs its twin on the meta device, and its input's width and type."""
    found: dict[Any, Any] = {}
    usual = next((x.dtype for x in model.parameters() if x.element_size() == 2), torch.bfloat16)
    fused = {getattr(mlp, name) for mlp in model.modules() for name in (_gated.parts_of(mlp) or ())[:2]}
    modules: list[Any] = list(model.modules())
    for module in modules:
        parts, is_experts = _gated.parts_of(module), bool(bridge and bridge.uses_cutekit_experts(module))
        runs_alone = is_converted(module) and not (module in fused and module.weight.element_size() <= 2)
        if not (parts or is_experts or runs_alone):
            continue
        tensors = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in module.parameters()]
        recipes = [getattr(part, "fp8", None) for part in module.modules()]
        if (key := (type(module), parts, *recipes, *tensors)) in found:
            continue
        twin: Any = _on_meta(module, autocast)
        if is_experts:
            weight, run = twin.down_proj, functools.partial(_route, twin)
            features = weight.shape[2 if twin.is_transposed else 1]
        else:
            layer = getattr(twin, parts.gate) if parts else twin
            weight, run = layer.weight, twin.forward
            features = weight.shape[isinstance(layer, Linear)]
        found[key] = run, features, autocast or (usual if weight.dtype in FP8_TYPES else weight.dtype)
    return list(found.values())


def _on_meta(module: Module, autocast: torch.dtype | None) -> Module:
    """A copy with no data. Its 16-bit products get the weights that autocast would give them."""
    twins: dict[int, Any] = {}
    for part in module.modules():
        for name, x in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)):
            is_cast = (
                autocast
                and x.dim() > 1
                and x.dtype == torch.float32
                and not getattr(part, "fp8", None)
                and "scale" not in name
            )
            twin = torch.empty_strided(x.shape, x.stride(), dtype=autocast if is_cast else x.dtype, device=_META)
            twins[id(x)] = torch.nn.Parameter(twin, x.requires_grad) if isinstance(x, torch.nn.Parameter) else twin
        twins |= {id(x): type(x)() for name, x in vars(part).items() if name.endswith("_hooks")}
    return copy.deepcopy(module, twins)


def _route(experts: Module, x: Tensor) -> Tensor:
    """The routing weights have the type of the activations, or are float32."""
    index = torch.empty(x.shape[0], 2, dtype=torch.int64, device=_META)
    weights = (
        torch.empty(index.shape, dtype=dtype, device=_META, requires_grad=x.requires_grad)
        for dtype in (x.dtype, torch.float32)
    )
    return torch.add(*(experts(x, index, weight) for weight in weights))


class _RunForReal(TorchDispatchMode):
    """On meta tensors torch would run an operator's fake rule, which chooses no kernel."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "cutekit":
            return function.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs or {})
        return function(*args, **kwargs or {})


class _Collector(Target):
    """Notes the kernels that calls would launch, and the others that calls with more or fewer rows could."""

    def __init__(self, arch: str, sm_count: int) -> None:
        super().__init__(_META, arch, sm_count, f"any {arch}")
        self.kernels: dict[Kernel, None] = {}
        self._rows = 0

    def collect(self, run: Callable[[Tensor], Tensor], features: int, dtype: torch.dtype, backward: bool) -> None:
        for self._rows in _ROW_COUNTS:
            x = torch.empty(self._rows, features, dtype=dtype, device=_META)
            with use_target(self), _RunForReal(), torch.inference_mode(False):
                with torch.no_grad():
                    run(x)
                if backward:
                    with torch.enable_grad():
                        out = run(x.requires_grad_())
                        out.backward(torch.empty_like(out))

    def foresee(self, operator: Any, tensors: Any, options: Any) -> None:
        self.kernels |= dict.fromkeys(other_kernels(operator, tensors, options, self, self._rows))

    def load(self, kernel: Kernel) -> Callable[..., None]:
        self.kernels[kernel] = None
        return lambda *_: None

    def launch(self, function: Callable[..., None], tensors: Sequence[Tensor | None], *args: Any) -> None:
        pass
