"""The simulated GPU."""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypedDict, Unpack

import torch

from cutekit._architectures import ARCHITECTURES, NAMES
from cutekit.runtime import Artifact, Kernel, Target, compile_kernel, use_target
from cutekit.runtime._compile import holds_outside_code
from cutekit.sim import _arguments, _functions, _host, _tensormap
from cutekit.sim._card import Card
from cutekit.sim._errors import SimulationError
from cutekit.sim._findings import Report
from cutekit.sim._grid import SEED_SHIFT, Options
from cutekit.sim._launch import Launch
from cutekit.sim._memory import Buffer
from cutekit.sim._profile import Profile
from cutekit.sim._program import program_of
from cutekit.sim._ptx import Variable, parse
from cutekit.sim._runs import simulate
from cutekit.sim._source import source_lines
from cutekit.tensormap import Im2colMap, TensorMap

_MAX_SMS = 256


class Settings(TypedDict, total=False):
    """The keywords of `device`, `emulate` and `install`. `Device.__init__` has their defaults."""

    seed: int
    seeds: int
    sm_count: int
    check_races: bool
    keep_going: bool
    suppress: Iterable[str]
    report: Report | None
    profile: bool
    timeline: bool
    max_instructions: int


class Device(Target):
    """A GPU simulated on the CPU; `device` makes one.

    `launches` records every launch, failed ones included, and `report` has their distinct findings.
    """

    simulated = True

    def __init__(
        self,
        arch: str,
        *,
        seed: int = 0,
        seeds: int = 1,
        sm_count: int = 4,
        check_races: bool = True,
        keep_going: bool = False,
        suppress: Iterable[str] = (),
        report: Report | None = None,
        profile: bool = False,
        timeline: bool = False,
        max_instructions: int = 50_000_000,
    ) -> None:
        options = Options(seed, sm_count, check_races, timeline, max_instructions)
        self._options = options._replace(keep_going=keep_going, profile=profile, seeds=seeds)
        _check_settings(arch, self._options)
        self.card = Card(arch, sm_count)
        super().__init__(torch.device("cpu"), arch, sm_count, self.card.name)
        self.launches: list[Launch] = []
        self.report = report or Report()
        self.report.suppress(suppress)

    def profile(self) -> Profile:
        """Wavefronts, sectors and waits by source line, over all launches. The device needs `profile=True`."""
        return Profile.of(self.launches)

    def note_error(self, error: SimulationError) -> None:
        """Adds an error that has reached the program to `report`, unless a launch has put it there."""
        if not any(finding.message == error.message for finding in self.report.errors):
            self.report.add_error(error)

    def run(
        self, function: Callable[..., Any], *args: Any, tensors: Sequence[torch.Tensor] = (), **kwargs: Any
    ) -> None:
        """Compiles a `cute.jit` function for this device, and runs the kernels that it launches.

        The arguments are what you would call it with, but with tensors on the CPU. Kernels may touch only those tensors
        and `tensors`, which is for memory that they reach through a pointer or an integer.
        """
        if not isinstance(function, _functions.Compiled):
            function = self.compile(function, *args, **kwargs)
        if function.arch != self.arch:
            raise ValueError(f"This function was compiled for {function.arch}, and the device is {self.arch}.")
        with self._serving((args, list(kwargs.values()), tensors), function.ptx):
            function.call(args, kwargs)

    def compile(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Compiles once what `run` can then take in place of `function`, on any device of this architecture.

        The result's `ptx` is the text that line numbers in reports refer to.
        """
        return _functions.Compiled(function, args, kwargs, self.arch)

    def run_ptx(
        self,
        ptx: str,
        *args: Any,
        grid: int | Sequence[int] = 1,
        block: int | Sequence[int] = 32,
        cluster: int | Sequence[int] | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """Runs the one kernel in `ptx`.

        An argument is a tensor (for its address), an int, a float, bytes, or a `TensorMap` paired with its tensor.
        """
        entries = list(parse(ptx).values())
        if len(entries) != 1:
            raise ValueError(f"run_ptx needs PTX with one .entry, and this has {len(entries)}.")
        _host.require_arch(ptx, self.arch)
        program = program_of(entries[0])
        if len(args) != len(program.parameters):
            raise ValueError(f"{entries[0].name} takes {len(program.parameters)} arguments, not {len(args)}.")
        values = [self._bytes_of(arg, parameter) for arg, parameter in zip(args, program.parameters, strict=True)]
        launch = Launch(
            entries[0].name, _triple(grid), _triple(block), _triple(cluster or program.cluster), shared_bytes
        )
        self._execute(_host.Request(program, launch, program.pack(values)), list(_arguments.buffers(args)))

    def _bytes_of(self, arg: Any, parameter: Variable) -> bytes:
        match arg:
            case (TensorMap() | Im2colMap() as descriptor, torch.Tensor() as source):
                arg = _tensormap.encode(descriptor, source.data_ptr(), self.arch)
            case torch.Tensor():
                arg = struct.pack("<Q", arg.data_ptr())
            case int():
                arg = arg.to_bytes(parameter.size, "little", signed=arg < 0)
            case float():
                arg = struct.pack("<d" if parameter.size == 8 else "<f", arg)
        if not isinstance(arg, bytes) or len(arg) != parameter.size:
            raise ValueError(f"The argument for {parameter.name} is not a value of {parameter.size} bytes.")
        return arg

    def build(self, kernel: Kernel) -> Artifact:
        """With lines, unless the kernel is all cutekit's and nothing asks for them. It is then a GPU's cache entry."""
        if not (self._options.profile or self._options.keep_going or holds_outside_code(kernel)):
            return super().build(kernel)
        with source_lines():
            return compile_kernel(kernel, self.arch, True)

    def link(self, artifact: Artifact) -> Any:
        return _functions.load_artifact(artifact)

    def launch(self, function: Any, tensors: Sequence[torch.Tensor | None], *args: Any) -> None:
        with self._serving(list(tensors), function.ptx):
            function.call(*args, 0)

    def _serving(self, tensors: Any, ptx: str = "") -> AbstractContextManager[None]:
        execute = functools.partial(self._execute, buffers=list(_arguments.buffers(tensors)))
        return _host.serving(self.card, execute, ptx)

    def _execute(self, request: _host.Request, buffers: list[Buffer]) -> None:
        program, launch, parameters = request
        number = len(self.launches) % 2**SEED_SHIFT
        options = self._options._replace(seed=self._options.seed << SEED_SHIFT | number, report=self.report)
        self.launches.append(launch)
        simulate(program, launch, parameters, buffers, options)


@contextlib.contextmanager
def device(arch: str = "sm_90a", **settings: Unpack[Settings]) -> Iterator[Device]:
    """Inside this block, cutekit's calls take CPU tensors and run their compiled kernels in the simulator.

    `arch` is "sm_90a", "sm_100a" or "sm_103a".
    `seed` decides the order of warps and when asynchronous effects land, and `seeds`
    runs each launch in that many orders. The few SMs of the default `sm_count` give persistent kernels several tiles
    each. With `keep_going`, faults are collected in the device's `report` instead of raised; `suppress` sets some
    aside. `profile` and `timeline` keep what the methods of those names show. A launch that passes `max_instructions`
    counts as hung. `torch.empty` gives NaNs here, so unwritten output shows.
    """
    gpu = Device(arch, **settings)
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")  # the mode in which torch fills what it allocates
    try:
        with use_target(gpu):
            yield gpu
    finally:
        torch.set_deterministic_debug_mode(mode)


def _check_settings(arch: str, options: Options) -> None:
    if arch not in ARCHITECTURES:
        raise ValueError(f"The simulator has {NAMES}, not {arch!r}.")
    if not isinstance(options.sm_count, int) or not 1 <= options.sm_count <= _MAX_SMS:
        raise ValueError(f"sm_count must be an integer from 1 to {_MAX_SMS}, not {options.sm_count!r}.")
    if not isinstance(options.seed, int):
        raise ValueError(f"seed must be an integer, not {options.seed!r}.")
    for name, count in (("seeds", options.seeds), ("max_instructions", options.max_instructions)):
        if not isinstance(count, int | float) or count < 1:
            raise ValueError(f"{name} must be at least 1, not {count!r}.")


def _triple(extents: int | Sequence[int]) -> tuple[int, ...]:
    return (*([extents] if isinstance(extents, int) else extents), 1, 1, 1)[:3]
