"""Registers a call as `torch.ops.cutekit.<name>`, through which autograd, torch.func and torch.compile see it.

Whatever a call has no rule for raises. `torch.library.custom_op` is not used, since it drops forward-mode tangents
in silence and does not work under `torch.func.grad`.
"""

import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import flop_counter

from cutekit.runtime._private import private

Args = Any  # an operator's arguments, as attributes
_LIBRARY = torch.library.Library("cutekit", "FRAGMENT")
_FLOP_FORMULAS: dict[Any, Callable[..., int]] = {}
_SingleLevelFunction = private("torch.autograd.function._SingleLevelFunction")
_single_level = private("torch._functorch.utils.enable_single_level_autograd_function")
_dispatch_modes = private("torch.utils._python_dispatch._get_current_dispatch_mode_stack")


class Rules:
    """What torch must know of one operator. A subclass gives `schema`, `run` and `fake`, and any other that it has."""

    schema: str

    def run(self, args: Args) -> Any:
        """The outputs for real tensors."""
        raise NotImplementedError

    def fake(self, args: Args) -> Any:
        """Empty outputs of the right shapes, strides and types."""
        raise NotImplementedError

    def flops(self, args: Args) -> int:
        """What `FlopCounterMode` counts, which is matrix products alone."""
        return 0

    def why_no_gradient(self, args: Args) -> str | None:
        """None if `backward` and `jvp` cover these arguments, else the message that either then raises."""
        return f"cutekit.{self.schema.partition('(')[0]} has no gradient. Detach its inputs, or use torch.no_grad()."

    def save(self, ctx: Any, args: Args, output: Any) -> Mapping[str, Tensor | None]:
        """The tensors that `backward` and `jvp` need. They get those, and the arguments that are not tensors."""
        return {}

    def backward(self, saved: Args, needs: set[str], *grads: Tensor | None) -> Mapping[str, Tensor]:
        """The gradient of each argument that `needs` names."""
        raise NotImplementedError

    def jvp(self, saved: Args, tangents: Args) -> Any:
        """The outputs' tangents. An argument that has none has None in `tangents`."""
        raise NotImplementedError(
            f"cutekit.{self.schema.partition('(')[0]} has no forward-mode derivative. Use backward() or torch.func.vjp."
        )

    def vmap(self, call: Callable[..., Any], args: Args, batched: set[str], size: int) -> Any:
        """The outputs for a batch. It lies along dimension 0 of the `batched` arguments, and of every output."""
        if not size:
            raise ValueError("This operator cannot map over an empty dimension. Skip the call for an empty batch.")
        results = [call(*(x[i] if name in batched else x for name, x in vars(args).items())) for i in range(size)]
        if isinstance(results[0], tuple):
            return tuple(map(torch.stack, zip(*results, strict=True)))
        return None if results[0] is None else torch.stack(results)


class TorchOperator:
    """Registers `rules`. Calling this calls the operator, with its arguments by position or by name."""

    def __init__(self, rules: Rules) -> None:
        name = _LIBRARY.define(rules.schema, tags=(torch.Tag.pt2_compliant_tag,))
        packet = getattr(torch.ops.cutekit, name)
        self._rules, self._op = rules, packet.default
        _LIBRARY.impl(name, lambda *values: rules.run(self._named(values)), "CompositeExplicitAutograd")
        torch.library.register_fake(self._op, lambda *values: rules.fake(self._named(values)), lib=_LIBRARY)
        torch.library.register_vmap(self._op, self._vmap, lib=_LIBRARY)
        self._function = _autograd_function(name, rules, self._op, self._named)
        _LIBRARY.impl(name, self._autograd, "Autograd", with_keyset=True)
        _FLOP_FORMULAS[packet] = lambda *values, out_val=None: rules.flops(self._named(values))
        flop_counter.flop_registry.update(_FLOP_FORMULAS)

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        return {argument.name: argument.default_value for argument in self._op._schema.arguments}

    @functools.cached_property
    def _written(self) -> set[str]:
        return {x.name for x in self._op._schema.arguments if x.alias_info and x.alias_info.is_write}

    def __call__(self, *values: Any, **named: Any) -> Any:
        if not torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack():
            _update_flop_counters()
        return self._op(*values, **named)

    def _named(self, values: tuple[Any, ...]) -> Args:
        """The dispatcher leaves out trailing arguments that have their default values."""
        return SimpleNamespace(**self._defaults | dict(zip(self._defaults, values, strict=False)))

    def _autograd(self, keyset: Any, *values: Any) -> Any:
        below = keyset & torch._C._after_autograd_keyset
        is_recorded = forward_ad._current_level >= 0 or torch.is_grad_enabled() and torch._C._any_requires_grad(*values)
        if self._written or not is_recorded:  # A call that writes to its arguments refuses gradients by itself.
            with torch._C._AutoDispatchBelowAutograd():
                return self._op.redispatch(below, *values)
        modes = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()
        with _single_level():
            return self._function.apply(*vars(self._named(values)).values(), (below, *modes))

    def _vmap(self, info: Any, dims: tuple[Any, ...], *values: Any) -> tuple[Any, Any]:
        batched = {name for name, dim in zip(self._defaults, dims, strict=False) if isinstance(dim, int)}
        if shared := sorted(self._written - batched):
            raise ValueError(f"Under vmap every sample would write to the same {shared[0]}. Map over {shared[0]} too.")
        moved = (x.movedim(dim, 0) if isinstance(dim, int) else x for x, dim in zip(values, dims, strict=True))
        result = self._rules.vmap(self._op, self._named(tuple(moved)), batched, info.batch_size)
        return result, None if result is None else (0,) * len(result) if isinstance(result, tuple) else 0


def _autograd_function(name: str, rules: Rules, op: Any, named: Callable[[tuple[Any, ...]], Args]) -> Any:
    """The operator's node in the graph. It handles one level of torch.func, and the dispatcher handles the rest."""

    def forward(*values: Any) -> Any:
        below, grad_mode, forward_mode = values[-1]
        # Autograd turns both modes off here, and the levels of torch.func that are still to come need them.
        with torch.set_grad_enabled(grad_mode), forward_ad._set_fwd_grad_enabled(forward_mode):  # noqa: SIM117
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(below, *values[:-1])

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        args = named(inputs[:-1])
        ctx.set_materialize_grads(False)
        ctx.why_not, ctx.names = rules.why_no_gradient(args), list(vars(args))
        ctx.likes = {key: (x.shape, x.dtype) for key, x in vars(args).items() if isinstance(x, Tensor)}
        ctx.constants = {key: None if key in ctx.likes else x for key, x in vars(args).items()}
        saved = rules.save(ctx, args, output)
        ctx.saved_names = list(saved)
        ctx.save_for_backward(*saved.values())
        ctx.save_for_forward(*saved.values())

    def restore(ctx: Any) -> Args:
        tensors = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        return SimpleNamespace(**ctx.constants | tensors, likes=ctx.likes)

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = {key for key, is_needed in zip(ctx.names, ctx.needs_input_grad, strict=False) if is_needed}
        arrived = [grad for grad in grads if grad is not None]
        if not arrived:
            found: Mapping[str, Tensor] = {}
        elif ctx.why_not:
            found = {key: _no_gradient(arrived[0], *ctx.likes[key], ctx.why_not) for key in needs}
        else:
            found = rules.backward(restore(ctx), needs, *grads)
        return *map(found.get, ctx.names), None

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        if ctx.why_not:
            raise NotImplementedError(f"There is no forward-mode derivative either: {ctx.why_not}")
        # Autograd turns forward mode off here, and an outer jvp needs it. Primals must shed this level's tangents.
        saved = restore(ctx)
        for key in ctx.saved_names:
            setattr(saved, key, _primal(getattr(saved, key)))
        with forward_ad._set_fwd_grad_enabled(True):
            return rules.jvp(saved, named(tangents[:-1]))

    functions: list[Callable[..., Any]] = [forward, setup_context, backward, jvp]
    methods = {function.__name__: staticmethod(function) for function in functions}
    return type(f"Cutekit{name.title()}", (_SingleLevelFunction,), methods)


def _primal(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else forward_ad.unpack_dual(tensor).primal


def _update_flop_counters() -> None:
    """A `FlopCounterMode` copies torch's formulas when it is made, which may be before cutekit's first call."""
    for mode in _dispatch_modes():
        if isinstance(counter := getattr(mode, "counter", None), flop_counter.FlopCounterMode):
            counter.flop_registry = _FLOP_FORMULAS | counter.flop_registry


@torch.library.custom_op("cutekit::no_gradient", mutates_args=())
def _no_gradient(grad: Tensor, shape: list[int], dtype: torch.dtype, message: str) -> Tensor:
    """Raises when a backward pass runs, and not when torch.compile traces one that may never run."""
    raise NotImplementedError(message)


_no_gradient.register_fake(lambda grad, shape, dtype, message: grad.new_empty(shape, dtype=dtype))
_no_gradient.register_vmap(lambda info, dims, *arguments: (_no_gradient(*arguments), None))
