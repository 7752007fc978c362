"""The one way from torch tensors to a kernel launch.

An operator names its operands and says how to prepare a `Call`. Whatever depends only on shapes, strides, types and
alignment is worked out once and cached, so that a later call only allocates its outputs and passes addresses.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import tvm_ffi
from torch import Tensor
from torch.autograd import forward_ad

from cutekit.ops._tensors import check_allocated, check_writable, overlaps, span_bytes
from cutekit.runtime import Kernel, Target, target_for
from cutekit.runtime._private import private
from cutekit.runtime._target import overriding_target

ALIGNMENT = 16  # A prepared call may depend on each address modulo this.
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MAX_CACHED = 16384
_is_wrapped = private("torch._C._functorch.is_functorch_wrapped_tensor")


class NewTensor(NamedTuple):
    """An output that the call allocates, unless the caller gives it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def like(cls, tensor: Tensor) -> "NewTensor":
        """One with the shape, strides and type of a tensor, which may be on the meta device."""
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "NewTensor":
        """A row-major one, which is not empty."""
        return cls(shape, tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[::-1], dtype)


class Launch(NamedTuple):
    """A kernel that takes the arguments of `_kernels.arguments`, with its params.

    `roles` names the operand that stands in each of the kernel's places, if they differ from the caller's order.
    With `offsets`, the kernel is launched once for each tuple of byte offsets, which are added to its addresses.
    `numbers` take the place of the call's.
    """

    kernel: Kernel
    params: Any
    workspace_bytes: int = 0
    roles: Any = None
    offsets: Sequence[Sequence[int]] = ()
    numbers: Sequence[Any] | None = None

    def load(self, target: Target, names: Sequence[str]) -> Callable[..., None]:
        """Compiles the kernel. The result launches it, given the tensors of `names`, addresses and numbers."""
        function, params, launch = target.load(self.kernel), tvm_ffi.convert(self.params), target.launch_with_workspace
        size, offsets, own_numbers = self.workspace_bytes, self.offsets, self.numbers
        reorder = self.roles and operator.itemgetter(*map(names.index, self.roles))

        def start(tensors: Sequence[Any], addresses: Sequence[int], numbers: Sequence[Any]) -> None:
            if reorder:
                addresses = reorder(addresses)
                numbers = numbers if own_numbers is None else own_numbers
            if not offsets:
                launch(function, tensors, (*addresses, *numbers, params), size)
            for moves in offsets:
                launch(function, tensors, (*map(operator.add, addresses, moves), *numbers, params), size)

        return start


@dataclass(frozen=True)
class Call:
    """What to do for tensors of one geometry. Mappings are keyed by operand name.

    `fills` sets outputs to a value before the launches. `mutated` names other operands that the kernels write to.
    With `substitute`, nothing else happens here: the call runs on the operands that it returns, such as aligned copies,
    and with `options` if those are given.
    `is_current` is asked before each reuse, by a call that depends on one of torch's global settings.
    `resize` is a shortcut past the checks. It takes the operator's `resizable` operands, with other shapes and strides
    but the same ranks and kept extents, and gives their call, or None if it cannot. Only the launches and the new
    outputs may differ, and the caller must have given no output.
    `parts` places an operand that has no tensor of its own some bytes into a new one.
    """

    launches: Sequence[Launch] = ()
    new: Mapping[str, NewTensor] = field(default_factory=dict)
    fills: Mapping[str, float] = field(default_factory=dict)
    mutated: Sequence[str] = ()
    substitute: Callable[[Any], Any] | None = None
    is_current: Callable[[], bool] | None = None
    resize: "Callable[..., Call | None] | None" = None
    options: Hashable = None
    parts: Mapping[str, tuple[str, int]] = field(default_factory=dict)


def last_extent(shape: torch.Size) -> Hashable:
    """What an operand keeps if only its rows are `resizable`."""
    return shape[-1:]


def needs_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    """Whether torch must see this call. Otherwise it skips the dispatcher, which costs more than all the rest.

    Freed storage is refused here already, since torch may copy to or from a tensor before the operator sees it.
    """
    if torch.compiler.is_compiling():
        return True
    for index, x in enumerate(tensors):
        if x is not None and _is_freed(x):
            check_allocated(getattr(tensors, "_fields", ["A tensor"] * len(tensors))[index], x)
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
        or forward_ad._current_level >= 0
    ):
        return True
    return any(
        type(x) not in _PLAIN_TYPES or x.is_neg() or x._is_zerotensor() or x.requires_grad and torch.is_grad_enabled()
        for x in tensors
        if x is not None
    )


def _is_freed(x: Tensor) -> bool:
    has_storage = type(x) in _PLAIN_TYPES and not _is_wrapped(x) and not x._is_zerotensor()
    return has_storage and not x.untyped_storage().nbytes()


class Operator:
    """A call's operands, and the cache of what `prepare(operands, options, target)` has returned for them.

    `operands` is a named tuple type. Those of `outputs` that the caller gives may overlap no other operand, except
    that they may be the very same view as one of `in_place`. The methods take the tensors in the operands' order,
    with None for any that is absent; `numbers`, which go to the kernel as they are; and hashable `options`.
    Both return the tensors with the new outputs among them.

    `resizable` names the operands that `Call.resize` takes, each with what gives the extents that may not change.
    """

    def __init__(
        self,
        operands: Any,
        prepare: Callable[[Any, Any, Target], Call],
        outputs: Sequence[str] = (),
        in_place: Sequence[str] = (),
        resizable: Mapping[str, Callable[[torch.Size], Hashable]] | None = None,
    ) -> None:
        self.operands, self.prepare, self.outputs, self.in_place = operands, prepare, outputs, in_place
        self.resizable = {operands._fields.index(name): kept for name, kept in (resizable or {}).items()}
        self._cache: dict[Hashable, list[_Prepared]] = {}
        self._families: dict[Hashable, list[_Prepared]] = {}
        self._cached = 0

    def repeat(self, tensors: Sequence[Any], numbers: Sequence[Any], options: Hashable) -> Sequence[Any] | None:
        """Runs the call if one like it has run without the dispatcher, and else returns None. Takes any input."""
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return None
        try:
            _, addresses, prepared = self._find(tensors, options, True)
        except (RuntimeError, TypeError):  # A tensor has no address, or an option no hash. The checks will say which.
            return None
        return prepared and prepared.run(tensors, addresses, numbers)

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any], options: Hashable) -> Sequence[Any]:
        """Runs the call on real, dense tensors, preparing it first if need be."""
        try:
            key, addresses, prepared = self._find(tensors, options, False)
        except TypeError:  # An option has no hash, which its check explains better.
            _Prepared(self, self.operands(*tensors), options)
            raise
        if prepared is None:
            prepared = _Prepared(self, self.operands(*tensors), options)
            self._remember(key, prepared)
            if prepared.resize:
                self._families.setdefault(self._family(key), []).append(prepared)
        return prepared.run(tensors, addresses, numbers)

    def forget(self) -> None:
        """Empties the cache."""
        self._cache.clear()
        self._families.clear()
        self._cached = 0

    def _remember(self, key: Hashable, prepared: "_Prepared") -> None:
        if self._cached >= _MAX_CACHED:
            self.forget()
        self._cache.setdefault(key, []).append(prepared)
        self._cached += 1

    def _find(self, tensors: Sequence[Any], options: Hashable, is_direct: bool) -> tuple[Any, list[int], Any]:
        """The key, the addresses, and the prepared call or None. Every call runs this, so it is written for speed."""
        key: tuple[Any, ...] = options, overriding_target(), torch.is_grad_enabled(), forward_ad._current_level
        addresses, index = [0] * len(tensors), 0
        for x in tensors:
            if x is not None:
                if is_direct and type(x) not in _PLAIN_TYPES:
                    return key, addresses, None
                addresses[index] = address = x.data_ptr()
                key += index, x.size(), address % ALIGNMENT
            index += 1  # noqa: SIM113
        for prepared in self._cache.get(key, ()):
            verified = prepared.verified
            for index, matches, size, span in prepared.guards:
                if not matches(x := tensors[index]):
                    break
                if addresses[index] != verified[index]:  # Storage that is freed or resized changes its address.
                    if x.untyped_storage().nbytes() < x.storage_offset() * size + span:
                        break
                    verified[index] = addresses[index]
            else:
                if (prepared.is_direct or not is_direct) and (prepared.is_current is None or prepared.is_current()):
                    return key, addresses, prepared
        for model in self._families.get(self._family(key), ()):
            if (model.is_direct or not is_direct) and (resized := model.resized(tensors)):
                self._remember(key, resized)
                return key, addresses, resized
        return key, addresses, None

    def _family(self, key: tuple[Any, ...]) -> Hashable:
        """The key without the extents that may change. It has four entries, and then three for each operand."""
        family = list(key)
        for at in range(4, len(key), 3):
            if kept := self.resizable.get(key[at]):
                family[at + 1] = kept(key[at + 1])
        return tuple(family)


class _Prepared:
    """A `Call` with its kernels loaded and its names turned into indices, and the guards that say when it applies."""

    def __init__(self, owner: Operator, tensors: Any, options: Hashable) -> None:
        given = {name: x for name, x in tensors._asdict().items() if x is not None}
        self._target = target = target_for(next(iter(given.values())).device)
        outputs = [name for name in owner.outputs if name in given]
        for name, x in given.items():
            check_allocated(name, x)
        for name in outputs:
            check_writable(name, given[name])
        call, at = owner.prepare(tensors, options, target), tensors._fields.index
        target.foresee(owner, tensors, options)

        self.guards = [
            (at(name), _guard(x), x.element_size() * bool(x.numel()), span_bytes(x)) for name, x in given.items()
        ]
        self.verified = [-1] * len(tensors)  # the last address of each operand whose storage held all its elements
        self.is_direct, self.is_current = not needs_dispatcher(tensors), call.is_current
        self._owner, self._options, self._substitute = owner, call.options or options, call.substitute
        self._spans = {index: span for index, _, _, span in self.guards}
        self._apart = [(at(out), at(name)) for out in outputs for name in given if name != out]
        self._written = [at(name) for name in (*outputs, *call.mutated)]
        self._fills = [(at(name), value) for name, value in call.fills.items()]
        self._load(call, tensors)
        self.resize = call.resize
        resizable = [index for index in owner.resizable if call.resize and tensors[index] is not None]
        self._match_any_shape = {index: _guard(tensors[index], any_shape=True) for index in resizable}

    def _load(self, call: Call, tensors: Sequence[Any]) -> None:
        names = self._owner.operands._fields
        self._new = [(index, *new) for name, new in call.new.items() if tensors[index := names.index(name)] is None]
        self._parts = [(names.index(name), names.index(whole), at) for name, (whole, at) in call.parts.items()]
        self._starts = [launch.load(self._target, names) for launch in call.launches]

    def resized(self, tensors: Sequence[Any]) -> "_Prepared | None":
        """The call for tensors that differ from this one's only as `Call.resize` allows, if these are such."""
        guards = []
        for index, matches, size, span in self.guards:
            if not self._match_any_shape.get(index, matches)(x := tensors[index]):
                return None
            if index in self._match_any_shape:
                matches, span = _guard(x), span_bytes(x)
            if x.untyped_storage().nbytes() < x.storage_offset() * size + span:
                return None
            guards.append((index, matches, size, span))
        if not (self.resize and (call := self.resize(*map(tensors.__getitem__, self._owner.resizable)))):
            return None
        resized = object.__new__(_Prepared)  # `copy.copy` would take ten times as long.
        vars(resized).update(vars(self), guards=guards, verified=[-1] * len(tensors))
        resized._load(call, tensors)
        return resized

    def run(self, given: Sequence[Any], addresses: list[int], numbers: Sequence[Any]) -> Sequence[Any]:
        for out, other in self._apart:
            distance = addresses[other] - addresses[out]
            if -self._spans[other] < distance < self._spans[out]:
                self._check_apart(given, out, other)
        if self._substitute is not None:
            return self._owner.run(self._substitute(self._owner.operands(*given)), numbers, self._options)
        tensors = [*given]
        for index, shape, strides, dtype in self._new:
            tensors[index] = new = self._target.empty(shape, strides, dtype)
            addresses[index] = new.data_ptr()
        for index, whole, offset in self._parts:
            addresses[index] = addresses[whole] + offset
        for index, value in self._fills:
            tensors[index].fill_(value)
        for index in self._written:
            torch.autograd.graph.increment_version(tensors[index])
        for start in self._starts:
            start(tensors, addresses, numbers)
        return tensors

    def _check_apart(self, tensors: Sequence[Tensor], out: int, other: int) -> None:
        names, in_place = self._owner.operands._fields, self._owner.in_place
        views = {(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in (tensors[out], tensors[other])}
        is_allowed = names[other] in in_place and len(views) == 1 or tensors[out].is_meta  # Those all lie at address 0.
        if not is_allowed and overlaps(tensors[out], tensors[other]):
            raise ValueError(
                f"{names[out]} overlaps {names[other]}, which would be overwritten while it is still being read. "
                f"Pass a separate {names[out]}{''.join(f'; only {x} may be the very same view' for x in in_place)}."
            )


def _guard(tensor: Tensor, any_shape: bool = False) -> Callable[[Tensor], bool]:
    """torch.compile's test that a tensor is like this one, which is several times faster than one in Python.

    It compares the class, type, device, shape, strides and requires_grad, and all dispatch keys: the tensor's, such as
    the negative bit, and the thread's, which show tracers and torch.func's transforms. With `any_shape`, it ignores
    the strides and extents.
    """
    guards: Any = torch._C._dynamo.guards
    free = [[None] * tensor.dim()] if any_shape else None
    return guards.TensorGuards(tensor, dynamic_dims_sizes=free, dynamic_dims_strides=free).check
