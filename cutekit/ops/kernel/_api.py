"""`cutekit.kernel`: a plain function of building blocks, made callable on torch tensors."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr, cute

from cutekit import tma
from cutekit.device.block import Block
from cutekit.device.mma import torch_allows_tf32
from cutekit.device.ptx import ELEMENT_BYTES, SharedMemory
from cutekit.device.sync import MAX_CLUSTER, MAX_WARPS, WARP, Cluster, block_of
from cutekit.device.tiles import TensorType
from cutekit.device.tma import MapExtents, TmaTensor
from cutekit.ops._tensors import common_device, dtype_name
from cutekit.runtime import compile_kernel, target_for

_GRID_LIMITS = (2**31 - 1, 65535, 65535)


def kernel(
    warps: int = 1, *, plans: Mapping[str, tma.Plan] | None = None, cluster: tuple[int, int] = (1, 1)
) -> Callable[[Callable[..., None]], "KernelFunction"]:
    """Makes `function(block, *parameters)` a kernel of `warps` warps a block, called as `function(*args, grid=...)`.

    A tensor arrives as a `GlobalTensor`, or as a `TmaTensor` if `plans` has its parameter's name; an int arrives as an
    Int32 and a float as a Float32. `cluster` groups consecutive blocks along the grid's first axis. The function is
    traced again for each new combination of types, contiguous modes, alignments and torch's TF32 setting.
    """
    if not isinstance(warps, int) or not 1 <= warps <= MAX_WARPS:
        raise ValueError(f"warps is {warps!r}. Pass 1 to {MAX_WARPS}, as in @cutekit.kernel(warps=4).")
    if len(cluster) != 2 or min(cluster) < 1 or cluster[0] * cluster[1] > MAX_CLUSTER:
        raise ValueError(f"cluster is {cluster!r}. Pass two positive extents, of at most {MAX_CLUSTER} blocks in all.")
    return lambda function: KernelFunction(function, warps, dict(plans or {}), Cluster(cluster))


class Compiled(NamedTuple):
    """What a block and each of its threads need, and the code. Stack bytes are spilled registers."""

    shared_bytes: int
    registers: int
    stack_bytes: int
    ptx: str


class KernelFunction:
    """What `kernel` returns."""

    def __init__(self, function: Callable[..., None], warps: int, plans: dict[str, tma.Plan], cluster: Cluster) -> None:
        functools.update_wrapper(self, function)
        self._function, self._warps, self._plans, self._cluster = function, warps, plans, cluster
        self._names = list(inspect.signature(function).parameters)[1:]
        self._variants: dict[Any, _Variant] = {}
        if unknown := sorted(plans.keys() - set(self._names)):
            raise ValueError(f"plans names {unknown}, which the function does not take. Use some of {self._names}.")

    def __call__(self, *args: Any, grid: int | Sequence[int]) -> None:
        """Launches `grid` blocks on the tensors' current stream. Autograd does not record it."""
        extents = self._checked_grid(grid)
        kinds, values = self._bind(args)
        tensors = {name: x for name, x in zip(self._names, args, strict=True) if isinstance(x, torch.Tensor)}
        if not tensors:
            raise TypeError("A kernel runs where its tensors are, and this call has none. Pass at least one.")
        target = target_for(common_device(tensors))
        variant = self._variant(kinds, target.arch)
        function = target.load(variant)
        for index in variant.stored:
            self._plans[self._names[index]].check(args[index], store=True)
        if all(extents):
            target.launch(function, list(tensors.values()), values, extents, variant.memory.bytes)

    def compile(self, *args: Any, arch: str = "sm_90a") -> Compiled:
        """Compiles for arguments like these, which may be on any device. Needs no GPU."""
        variant = self._variant(self._bind(args)[0], arch)
        artifact = compile_kernel(variant, arch)
        return Compiled(variant.memory.bytes, artifact.registers, artifact.stack_bytes, artifact.ptx)

    def _checked_grid(self, grid: Any) -> tuple[int, ...]:
        given = tuple(grid) if isinstance(grid, Sequence) else (grid,)
        extents = (*given, 1, 1)[:3]
        fits = all(isinstance(n, int) and 0 <= n <= limit for n, limit in zip(extents, _GRID_LIMITS, strict=True))
        if not (1 <= len(given) <= 3 and fits) or extents[0] % self._cluster.size:
            raise ValueError(
                f"grid is {grid!r}. Pass one to three block counts, of at most {_GRID_LIMITS}, "
                f"the first a multiple of the cluster's {self._cluster.size}."
            )
        return extents

    def _bind(self, args: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
        if len(args) != len(self._names):
            raise TypeError(f"The kernel takes {self._names}, and got {len(args)} arguments. Pass each, in order.")
        described = [_describe(name, x, self._plans.get(name)) for name, x in zip(self._names, args, strict=True)]
        return tuple(kind for kind, _ in described), tuple(value for _, value in described)

    def _variant(self, kinds: tuple[Any, ...], arch: str) -> "_Variant":
        key = kinds, arch, torch_allows_tf32()
        return self._variants.setdefault(key, _Variant(self._function, self._warps, self._cluster, kinds))


class _TensorKind(NamedTuple):
    rank: int
    type: TensorType | None
    plan: tma.Plan | None


def _describe(name: str, x: Any, plan: tma.Plan | None) -> tuple[Any, Any]:
    """What the kernel is compiled for, and what a launch passes."""
    if plan is None and (isinstance(x, float) or isinstance(x, int) and -(2**31) <= x < 2**31):
        return (Float32, x) if isinstance(x, float) else (Int32, int(x))
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
        raise TypeError(f"{name} is {x!r:.40}. Pass a dense torch.Tensor or, with no plan, a float or a 32-bit int.")
    if max(x.shape, default=0) >= 2**31:
        raise ValueError(f"{name} has shape {tuple(x.shape)}. Split it, so that each extent is under 2^31.")
    if plan is not None:
        return _TensorKind(x.dim(), None, plan), (x.data_ptr(), tuple(x.shape), MapExtents.of(plan.check(x)))
    if dtype_name(x.dtype) not in ELEMENT_BYTES or x.dim() < 2:
        raise TypeError(
            f"{name} is {x.dtype} with shape {tuple(x.shape)}. Pass two modes or more (expand a vector), "
            f"of one of {', '.join(ELEMENT_BYTES)}."
        )
    kind = _TensorKind(x.dim(), TensorType.of(dtype_name(x.dtype), x.shape, x.stride(), x.data_ptr()), None)
    return kind, (x.data_ptr(), tuple(x.shape), tuple(stride * x.element_size() for stride in x.stride()))


@dataclass(frozen=True, eq=False)
class _Planned(TmaTensor):
    """Also knows its `shape`, and notes when it is stored to, since a store has more rules than a load."""

    shape: tuple[Any, ...] = ()
    _note_store: Any = None

    def store(self, *args: Any, **keywords: Any) -> None:
        self._note_store()
        super().store(*args, **keywords)


@dataclass(frozen=True, eq=False)
class _Variant:
    """The function for one combination of argument kinds. Tracing it fills in `memory` and `stored`."""

    function: Callable[..., None]
    warps: int
    cluster: Cluster
    kinds: tuple[Any, ...]
    memory: SharedMemory = field(default_factory=SharedMemory)
    stored: set[int] = field(default_factory=set)

    def arguments(self) -> tuple[Any, ...]:
        def example(kind: Any) -> Any:
            if not isinstance(kind, _TensorKind):
                return kind(0)
            rest = MapExtents.example(kind.plan) if kind.plan else (Int64(0),) * kind.rank
            return Int64(0), (Int32(0),) * kind.rank, rest

        return tuple(map(example, self.kinds)), (Int32(0),) * 3, Int32(0)

    def _descriptors(self, values: Any) -> tuple[TmaTensor | None, ...]:
        plans = (getattr(kind, "plan", None) for kind in self.kinds)
        return tuple(plan and TmaTensor.bind(plan, x[0], x[2]) for plan, x in zip(plans, values, strict=True))

    @cute.jit
    def __call__(self, values: Any, grid: Any, shared_bytes: Int32, stream: CUstream) -> None:
        self.kernel(values, self._descriptors(values)).launch(
            grid=grid,
            block=(self.warps * WARP, 1, 1),
            cluster=(self.cluster.size, 1, 1) if const_expr(self.cluster.size > 1) else None,
            smem=shared_bytes,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, values: Any, descriptors: Any) -> None:
        self._trace(values, descriptors)

    kernel.set_name_prefix("cutekit_kernel", remove_cutlass_symbol=True, keep_mangled_name=False)

    def _trace(self, values: Any, descriptors: Any) -> None:
        def parameter(index: int, kind: Any, value: Any, mapped: TmaTensor | None) -> Any:
            if mapped is not None:
                return _Planned(**vars(mapped), shape=value[1], _note_store=lambda: self.stored.add(index))
            return value if kind in (Int32, Float32) else kind.type.bind(*value)

        self.memory.bytes = 0  # An earlier trace may have failed halfway.
        parameters = map(parameter, range(len(values)), self.kinds, values, descriptors)
        with block_of(self.warps):
            self.function(Block(self.warps, self.cluster, self.memory), *parameters)
