"""A kernel's function, traced and launched for one combination of argument kinds."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cutlass import Int32, Int64, const_expr, cute
from cutlass.base_dsl.common import DSLBaseError

from cutekit.device.block import open_block
from cutekit.device.ptx import SharedMemory
from cutekit.device.sync import WARP, Cluster
from cutekit.device.tma import TmaTensor
from cutekit.ops.kernel._parameters import Constant, TensorKind
from cutekit.ops.kernel._writes import may_write
from cutekit.runtime._traced import finish_tracing


class LaunchOptions(NamedTuple):
    """What the decorator says about every launch."""

    warps: int
    cluster: Cluster
    blocks_per_sm: int  # or 0, to leave it to the compiler
    pdl: bool


@dataclass(frozen=True, eq=False)
class _Planned(TmaTensor):
    """A `TmaTensor` that also knows its `shape`."""

    shape: tuple[Any, ...] = ()

    @property
    def dtype(self) -> str:
        return self.plan.dtype


@dataclass(frozen=True, eq=False)
class Variant:
    """`kinds` has an entry for each parameter. Tracing fills in `memory`, and the indices of those `written` to.

    The launch's numbers are the scalars and then the grid. Its params are the tensors' geometries and the shared bytes.
    """

    function: Callable[..., None]
    by_keyword: tuple[str, ...]
    options: LaunchOptions
    kinds: tuple[Any, ...]
    memory: SharedMemory = field(default_factory=SharedMemory)
    written: set[int] = field(default_factory=set)

    def arguments(self) -> tuple[Any, ...]:
        """Examples of the run-time arguments, in the order of `_kernels.arguments`."""
        numbers = [kind(0) for kind in self.kinds if isinstance(kind, type)] + [Int32(0)] * 3
        geometries = tuple(kind.example() for kind in self.kinds if isinstance(kind, TensorKind))
        return *[Int64(0)] * len(self.kinds), *numbers, (geometries, Int32(0)), Int64(0)

    def _values(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[TmaTensor | None, ...]]:
        """Each parameter's run-time values, and its descriptor if it has one."""
        numbers, geometries = iter(arguments[len(self.kinds) :]), iter(arguments[-3][0])
        values: list[Any] = []
        descriptors: list[Any] = []
        for kind, address in zip(self.kinds, arguments, strict=False):
            if isinstance(kind, TensorKind):
                values.append((address, *next(geometries)))
            else:
                values.append(None if isinstance(kind, Constant) else next(numbers))
            plan = kind.plan if isinstance(kind, TensorKind) else None
            descriptors.append(plan and TmaTensor.bind(plan, address, values[-1][2]))
        return tuple(values), tuple(descriptors)

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        options = self.options
        self.kernel(*self._values(arguments)).launch(
            grid=arguments[-6:-3],
            block=(options.warps * WARP, 1, 1),
            cluster=(options.cluster.size, 1, 1) if const_expr(options.cluster.size > 1) else None,
            smem=arguments[-3][1],
            min_blocks_per_mp=options.blocks_per_sm,
            preferred_smem_carveout=100 if const_expr(options.blocks_per_sm > 1) else None,
            use_pdl=options.pdl,
            stream=arguments[-1],
        )
        finish_tracing()

    @cute.kernel
    def kernel(self, values: Any, descriptors: Any) -> None:
        self._trace(values, descriptors)

    kernel.set_name_prefix("cutekit_kernel", remove_cutlass_symbol=True, keep_mangled_name=False)

    def _trace(self, values: Any, descriptors: Any) -> None:
        self.memory.bytes = 0  # An earlier trace may have failed halfway.
        warps, cluster, blocks_per_sm, pdl = self.options
        with open_block(warps, cluster, self.memory, blocks_per_sm, pdl) as block:
            given = list(map(_parameter, self.kinds, values, descriptors))
            first = len(given) - len(self.by_keyword)
            self.function(block, *given[:first], **dict(zip(self.by_keyword, given[first:], strict=True)))
        for index, (kind, value, mapped) in enumerate(zip(self.kinds, values, descriptors, strict=True)):
            if isinstance(kind, TensorKind) and may_write(mapped._descriptor if mapped else value[0].ir_value()):
                self.written.add(index)


def _parameter(kind: Any, value: Any, mapped: TmaTensor | None) -> Any:
    if mapped is not None:
        return _Planned(**vars(mapped), shape=value[1])
    if isinstance(kind, TensorKind):
        assert kind.type is not None
        return kind.type.bind(*value)
    return kind.value if isinstance(kind, Constant) else value


@contextlib.contextmanager
def explaining_control_flow() -> Iterator[None]:
    """The DSL's advice on control flow holds for its own `for` and `if`, and not for `loop` and `when`."""
    try:
        yield
    except DSLBaseError as error:
        if "DYNAMIC_TO_STATIC_BOOL" in str(error):
            error.add_note("In a cutekit.kernel, branch with `with when(...):`, and combine conditions with & and |.")
        if "does not dominate" not in str(error):
            raise
        raise ValueError(
            "A number that was made inside a `loop` or `when` is used outside it, where it does not exist. "
            "Make `state = Registers(1, kind)` before, assign to `state[0]` inside, and read that afterwards."
        ) from error
