"""What each argument of a `cutekit.kernel` is compiled as, and what a launch passes for it."""

import enum
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from cutlass import Float32, Float64, Int32, Int64

from cutekit import tma
from cutekit.device.ptx import TYPE_BYTES
from cutekit.device.tiles import TensorType
from cutekit.device.tma import MapExtents
from cutekit.ops._tensors import dtype_name

INTEGERS = (Int32, Int64)
_ALWAYS_CONSTANT = (type(None), str, tuple, torch.dtype, enum.Enum)


@dataclass(frozen=True)
class Constant:
    """An argument that the kernel is compiled for. `key` tells apart values that Python calls equal, as 1 and 1.0."""

    key: Any
    value: Any = field(compare=False, repr=False)


class TensorKind(NamedTuple):
    """A tensor that threads address has a `type`, and one that TMA moves has a `plan`."""

    rank: int
    type: TensorType | None
    plan: tma.Plan | None

    @classmethod
    def of(cls, plan: tma.Plan | None, x: torch.Tensor) -> "TensorKind":
        """The kind of a real tensor, or of a fake one at the sizes that it was traced with."""
        if plan is not None:
            return cls(x.dim(), None, plan)
        shape, strides = ([_example(n) for n in numbers] for numbers in (x.shape, x.stride()))
        is_real = type(x) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(x)
        address = x.data_ptr() if is_real else _example(x.storage_offset()) * x.element_size()
        return cls(x.dim(), TensorType.of(dtype_name(x.dtype), shape, strides, address), None)

    def geometry(self, x: torch.Tensor) -> tuple[Any, Any]:
        """The extents, and the descriptor's fields or the strides in bytes."""
        if self.plan is not None:
            return tuple(x.shape), MapExtents.of(self.plan.check(x))
        return tuple(x.shape), tuple(stride * x.element_size() for stride in x.stride())

    def example(self) -> tuple[Any, Any]:
        """A `geometry` of the right types, to compile with."""
        return (Int32(0),) * self.rank, MapExtents.example(self.plan) if self.plan else (Int64(0),) * self.rank


def _example(size: Any) -> int:
    """Reading a symbolic size's hint adds no guard to the compiled graph."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


class Bound(NamedTuple):
    """A call's arguments. `kinds` has None for a tensor, a scalar's DSL type, or a `Constant`."""

    tensors: list[Any]
    numbers: list[Any]
    kinds: tuple[Any, ...]


class Parameters:
    """The parameters of a kernel's function, after `block`."""

    def __init__(self, function: Callable[..., None], plans: Mapping[str, tma.Plan]) -> None:
        declared = list(inspect.signature(function).parameters.values())[1:]
        self.names = [x.name for x in declared]
        self.by_keyword = [x.name for x in declared if x.kind is x.KEYWORD_ONLY]
        self.plans = [plans.get(name) for name in self.names]
        self._defaults = {x.name: x.default for x in declared if x.default is not x.empty}
        self._annotations = [_annotated(x.annotation) for x in declared]
        if unknown := sorted(plans.keys() - set(self.names)):
            raise ValueError(f"plans names {unknown}, which the function does not take. Use some of {self.names}.")

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Bound:
        """Sorts a call's arguments into tensors, numbers and constants."""
        if keywords or len(args) != len(self.names):
            args = self._in_order(args, keywords)
        tensors: list[Any] = [None] * len(args)
        numbers, kinds = [], []
        for index, x in enumerate(args):
            if isinstance(x, torch.Tensor) and self._annotations[index] is not Constant:
                tensors[index], kind = x, None
            elif not isinstance(kind := self.kind(index, x), Constant):
                numbers.append(_as_number(x, kind))
            kinds.append(kind)
        return Bound(tensors, numbers, tuple(kinds))

    def _in_order(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        rest, given = self.names[len(args) :], {**self._defaults, **keywords}
        if len(args) > len(self.names):
            problem = f"got {len(args)} arguments"
        elif extra := [name for name in keywords if name not in rest]:
            problem = f"got {extra[0]} twice" if extra[0] in self.names else f"has no {extra[0]}"
        elif missing := [name for name in rest if name not in given]:
            problem = f"got no {missing[0]}"
        else:
            return [*args, *(given[name] for name in rest)]
        raise TypeError(f"The kernel takes {self.names}, and {problem}. Pass each once, in order or by name.")

    def kind(self, index: int, x: Any) -> Any:
        """What an argument that is not a tensor is compiled as."""
        name, annotation = self.names[index], self._annotations[index]
        if self.plans[index] is not None and x is not None:
            raise TypeError(f"{name} is {x!r:.40}. It has a plan, so pass a dense torch.Tensor.")
        if annotation is Constant or isinstance(x, _ALWAYS_CONSTANT) or callable(x):
            return _constant(name, x)
        if isinstance(x, int | torch.SymInt | Integral) and annotation not in (Float32, Float64):
            kind = annotation or Int32
            if not isinstance(x, torch.SymInt) and not -(1 << kind.width - 1) <= x < 1 << kind.width - 1:
                raise TypeError(f"{name} is {x}, which is no {kind.width}-bit int. Int64 is the widest annotation.")
            return kind
        if isinstance(x, float | torch.SymFloat | torch.SymInt | Real):
            return Float64 if annotation is Float64 else Float32
        raise TypeError(
            f"{name} is {x!r:.40}. Pass a dense torch.Tensor, a number or None, or annotate {name} as Constexpr."
        )

    def check_tensors(self, tensors: Sequence[Any]) -> None:
        """Refuses a tensor that no kernel can address."""
        for name, plan, x in zip(self.names, self.plans, tensors, strict=True):
            if x is None:
                continue
            if x.layout is not torch.strided or x.is_nested:
                raise TypeError(f"{name} is sparse or nested. Pass a dense torch.Tensor.")
            if x.is_neg() or x.is_conj():
                raise ValueError(f"{name} is lazily negated or conjugated. Call resolve_neg() or resolve_conj() first.")
            if any(isinstance(extent, int) and extent >= 2**31 for extent in x.shape):
                raise ValueError(f"{name} has shape {tuple(x.shape)}. Split it, so that each extent is under 2^31.")
            if plan is None and dtype_name(x.dtype) not in TYPE_BYTES:
                raise TypeError(f"{name} is {x.dtype}. Pass one of {', '.join(TYPE_BYTES)}, or view it as one.")


def _annotated(annotation: Any) -> Any:
    """The kind that an annotation asks for. It is text under `from __future__ import annotations`."""
    text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    name = text.partition("[")[0].rpartition(".")[2]
    return {"Constexpr": Constant, "Int64": Int64, "Float32": Float32, "Float64": Float64}.get(name)


def _as_number(x: Any, kind: type) -> Any:
    return float(x) if kind not in INTEGERS else x if isinstance(x, torch.SymInt) else int(x)


def _constant(name: str, x: Any) -> Constant:
    if isinstance(x, tuple):
        parts = [_constant(name, part) for part in x]
        values = [part.value for part in parts]
        return Constant((type(x), *parts), x._make(values) if hasattr(x, "_make") else tuple(values))
    if isinstance(x, torch.Tensor) or not isinstance(x, Hashable | torch.SymInt | torch.SymFloat):
        raise TypeError(
            f"{name} is compiled into the kernel, so it cannot be or hold a {type(x).__name__}. "
            "Use a number, string, tuple or frozen dataclass, and give each tensor a parameter of its own."
        )
    if isinstance(x, torch.SymInt | torch.SymFloat):
        x = int(x) if isinstance(x, torch.SymInt) else float(x)
    x = dtype_name(x) if isinstance(x, torch.dtype) else x
    return Constant((type(x), repr(x) if isinstance(x, float) else x), x)
