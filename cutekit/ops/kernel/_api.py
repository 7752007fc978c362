"""`cutekit.kernel`: a plain function of building blocks, made callable on torch tensors."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cutekit import tma
from cutekit.device.mma import torch_allows_tf32
from cutekit.device.sync import MAX_CLUSTER, MAX_WARPS, Cluster
from cutekit.ops._call_path import Call, Launch, Operator, needs_dispatcher
from cutekit.ops._tensors import common_device
from cutekit.ops.kernel._operator import dispatch, name_of, named
from cutekit.ops.kernel._parameters import INTEGERS, Bound, Parameters, TensorKind
from cutekit.ops.kernel._variant import LaunchOptions, Variant, explaining_control_flow
from cutekit.runtime import Target, compile_kernel, target_for

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_SM_WARPS, _SM_BLOCKS = 64, 32


def kernel(
    warps: int = 1,
    *,
    plans: Mapping[str, tma.Plan] | None = None,
    cluster: tuple[int, int] = (1, 1),
    blocks_per_sm: int | None = None,
    pdl: bool = False,
) -> Callable[[Callable[..., None]], "KernelFunction"]:
    """Makes `function(block, *parameters)` a kernel of `warps` warps a block, called as `function(*args, grid=...)`.

    A tensor arrives as a `GlobalTensor`, or as a `TmaTensor` if `plans` has its parameter's name; an int arrives as an
    Int32 and a float as a Float32. None, strings, tuples, types, functions and whatever is annotated `Constexpr` are
    compiled in. The function is traced again for each new combination of those, and of types, contiguous modes,
    alignments and torch's TF32 setting.

    `cluster` groups consecutive blocks along the grid's first axis. `blocks_per_sm` limits the registers so that so
    many blocks fit on an SM. With `pdl`, the launch overlaps the previous kernel, and the function starts after it.
    """
    if not isinstance(warps, int) or not 1 <= warps <= MAX_WARPS:
        raise ValueError(f"warps is {warps!r}. Pass 1 to {MAX_WARPS}, as in @cutekit.kernel(warps=4).")
    if len(cluster) != 2 or min(cluster) < 1 or cluster[0] * cluster[1] > MAX_CLUSTER:
        raise ValueError(f"cluster is {cluster!r}. Pass two positive extents, of at most {MAX_CLUSTER} blocks in all.")
    most = min(_SM_WARPS // warps, _SM_BLOCKS)
    if blocks_per_sm is not None and not (isinstance(blocks_per_sm, int) and 1 <= blocks_per_sm <= most):
        raise ValueError(f"blocks_per_sm is {blocks_per_sm!r}. For blocks of {warps} warps, pass 1 to {most}.")
    options = LaunchOptions(warps, Cluster(cluster), blocks_per_sm or 0, bool(pdl))
    return lambda function: KernelFunction(function, plans or {}, options)


class Compiled(NamedTuple):
    """What a block and each of its threads need, and the code. Stack bytes are spilled registers."""

    shared_bytes: int
    registers: int
    stack_bytes: int
    ptx: str


class KernelFunction:
    """What `kernel` returns."""

    def __init__(self, function: Callable[..., None], plans: Mapping[str, tma.Plan], options: LaunchOptions) -> None:
        functools.update_wrapper(self, function)
        self._function, self._options, self._parameters = function, options, Parameters(function, plans)
        self._variants: dict[Any, Variant] = {}
        operands = collections.namedtuple("operands", self._parameters.names, rename=True)  # type: ignore[misc]
        self._operator = Operator(operands, self._prepare)
        self._name = name_of(self, getattr(function, "__qualname__", "kernel"))

    def __call__(self, /, *args: Any, grid: int | Sequence[int], **keywords: Any) -> None:
        """Launches `grid` blocks on the tensors' current stream. Autograd does not record it."""
        if torch.compiler.is_dynamo_compiling():
            _allow_in_graph()
            _call_in_graph(self._name, grid, list(keywords), [_for_graph(x) for x in (*args, *keywords.values())])
            return
        bound, extents = self._parameters.bind(args, keywords), self._checked_grid(grid)
        is_plain = all(type(n) is int for n in extents)
        if is_plain and self._operator.repeat(bound.tensors, (*bound.numbers, *extents), (bound.kinds, all(extents))):
            return
        self._check(bound.tensors)
        if needs_dispatcher(bound.tensors):
            self._dispatch(bound, extents)
        else:
            self._operator.run(bound.tensors, (*bound.numbers, *extents), (bound.kinds, all(extents)))

    def compile(self, /, *args: Any, arch: str = "sm_90a", **keywords: Any) -> Compiled:
        """Compiles for arguments like these, which may be on any device. Needs no GPU."""
        tensors, _, kinds = self._parameters.bind(args, keywords)
        self._parameters.check_tensors(tensors)
        variant = self._variant(tensors, kinds, arch)
        _geometries(variant, tensors)
        with explaining_control_flow():
            artifact = compile_kernel(variant, arch)
        return Compiled(variant.memory.bytes, artifact.registers, artifact.stack_bytes, artifact.ptx)

    def _checked_grid(self, grid: Any) -> tuple[int, ...]:
        given = tuple(grid) if isinstance(grid, tuple | Sequence) else (grid,)
        extents, size = (*given, 1, 1)[:3], self._options.cluster.size
        if 1 <= len(given) <= 3 and all(isinstance(n, int | torch.SymInt) for n in extents):
            if not all(isinstance(n, int) for n in extents):  # The operator checks it when it runs.
                return extents
            if min(extents) >= 0 and all(map(int.__le__, extents, _GRID_LIMITS)) and extents[0] % size == 0:
                return extents
        raise ValueError(
            f"grid is {grid!r}. Pass one to three block counts, of at most {_GRID_LIMITS}, "
            f"the first a multiple of the cluster's {size}."
        )

    def _check(self, tensors: Sequence[Any]) -> None:
        if all(x is None for x in tensors):
            raise TypeError("A kernel runs where its tensors are, and this call has none. Pass at least one.")
        self._parameters.check_tensors(tensors)
        common_device(dict(zip(self._parameters.names, tensors, strict=True)))

    def _variant(self, tensors: Sequence[Any], kinds: Sequence[Any], arch: str) -> Variant:
        described = zip(kinds, self._parameters.plans, tensors, strict=True)
        kinds = tuple(kind or TensorKind.of(plan, x) for kind, plan, x in described)
        variant = Variant(self._function, tuple(self._parameters.by_keyword), self._options, kinds)
        return self._variants.setdefault((kinds, arch, torch_allows_tf32()), variant)

    def _prepare(self, tensors: Any, options: tuple[Any, bool], target: Target) -> Call:
        (kinds, has_blocks), tf32 = options, torch_allows_tf32()
        self._parameters.check_tensors(tensors)
        variant = self._variant(tensors, kinds, target.arch)
        geometries = _geometries(variant, tensors)
        with explaining_control_flow():
            target.load(variant)
        for index in variant.written:
            if plan := self._parameters.plans[index]:
                plan.check(tensors[index], store=True)
        return Call(
            [Launch(variant, (geometries, variant.memory.bytes))] * has_blocks,
            mutated=[tensors._fields[index] for index in variant.written],
            is_current=lambda: torch_allows_tf32() == tf32,
        )

    def _written(self, tensors: Sequence[Any], kinds: Sequence[Any]) -> frozenset[int]:
        """The parameters that the kernel writes to, which only tracing it can tell."""
        target = target_for(next(x for x in tensors if x is not None).device)
        variant = self._variant(tensors, kinds, target.arch)
        with explaining_control_flow():
            target.load(variant)
        return frozenset(variant.written)

    def _dispatch(self, bound: Bound, grid: Sequence[int]) -> None:
        written = self._written(bound.tensors, bound.kinds)
        given = {index: x for index, x in enumerate(bound.tensors) if x is not None}
        numbers = list(zip(bound.numbers, (kind for kind in bound.kinds if isinstance(kind, type)), strict=True))
        integers, reals = ([x for x, kind in numbers if (kind in INTEGERS) == wanted] for wanted in (True, False))
        call = _Dispatched(self, bound.kinds, written)
        name = name_of(call, f"{self._name} {[getattr(kind, 'value', None) for kind in bound.kinds]}")
        dispatch(name, list(given.values()), [i in written for i in given], [*grid, *integers], reals)


def _geometries(variant: Variant, tensors: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(kind.geometry(x) for kind, x in zip(variant.kinds, tensors, strict=True) if x is not None)


class _Dispatched(NamedTuple):
    """What the torch operator calls, with real tensors. The grid comes first among the integers."""

    kernel: KernelFunction
    kinds: tuple[Any, ...]
    written: frozenset[int]

    def __call__(self, given: Sequence[Any], integers: Sequence[int], reals: Sequence[float]) -> None:
        kernel, left = self.kernel, (iter(given), iter(integers[3:]), iter(reals))
        tensors, grid = [None if kind else next(left[0]) for kind in self.kinds], kernel._checked_grid(integers[:3])
        scalars = [(i, kind) for i, kind in enumerate(self.kinds) if isinstance(kind, type)]
        numbers = [next(left[1 if kind in INTEGERS else 2]) for _, kind in scalars]
        for (index, kind), number in zip(scalars, numbers, strict=True):
            if kind in INTEGERS:
                kernel._parameters.kind(index, number)  # This checks the range of what was symbolic.
        if undeclared := kernel._written(tensors, self.kinds) - self.written:
            raise RuntimeError(
                f"The kernel writes to {kernel._parameters.names[min(undeclared)]} with these strides, and did not "
                "with those that torch traced. Make it write to the same tensors whatever their strides."
            )
        kernel._operator.run(tensors, (*numbers, *grid), (self.kinds, all(grid)))


def _constant_for_dynamo(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that importing dynamo takes."""
    function._dynamo_marked_constant = True
    return function


@_constant_for_dynamo
def _allow_in_graph() -> None:
    torch.compiler.allow_in_graph(_call_in_graph)


@_constant_for_dynamo
def _name_function(function: Any) -> str:
    return name_of(function, repr(function))


def _for_graph(x: Any) -> list[Any]:
    """A graph cannot hold a function, so it holds a name for it."""
    return [None, _name_function(x)] if not isinstance(x, torch.Tensor) and callable(x) else [x, None]


def _call_in_graph(name: str, grid: Any, keywords: list[str], given: list[list[Any]]) -> None:
    """Dynamo records this call whole. The next stage of torch.compile runs it, and records the operator."""
    values, first = [x if function is None else named(function) for x, function in given], len(given) - len(keywords)
    named(name)(*values[:first], grid=grid, **dict(zip(keywords, values[first:], strict=True)))
