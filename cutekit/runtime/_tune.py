"""Times alternatives on a GPU, and remembers the winner in the disk cache."""

import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

from cutekit.runtime import _cache
from cutekit.runtime._compile import toolchain
from cutekit.runtime._target import DeviceError, Target

Name = TypeVar("Name")
_CALLS_IN_A_ROW = 8
_ROUNDS = 7


def capture(calls: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """A graph of what `calls` launches, after one ordinary run to compile and warm it."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            calls()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph


def race(graphs: Mapping[Name, torch.cuda.CUDAGraph], rounds: int) -> dict[Name, float]:
    """Each graph's median time in seconds. The order varies, since a card's clock swings at its power limit."""
    names, rng = list(graphs), random.Random(0)
    if len(names) == 2:
        order = [names[(turn + i) % 2] for turn in range(rounds + 1) for i in range(2)]
    else:  # Mere rotation would give each graph the same predecessor every time.
        order = [name for _ in range(rounds + 1) for name in rng.sample(names, len(names))]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    marks[0].record()
    for name, mark in zip(order, marks[1:], strict=True):
        graphs[name].replay()
        mark.record()
    marks[-1].synchronize()
    times: dict[Name, list[float]] = {name: [] for name in names}
    for name, start, end in zip(order, marks, marks[1:], strict=False):
        times[name].append(start.elapsed_time(end) / 1e3)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def fastest(key: str, alternatives: Callable[[], Sequence[Callable[[], object]]], target: Target) -> int:
    """The index of the fastest alternative. They are built and timed only if the cache has no answer for `key`."""

    def measure() -> bytes:
        if target.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            raise DeviceError(
                "Autotuning times kernels, which it cannot do in the simulator or while a CUDA graph is captured. "
                "Make the same call once on the GPU beforehand."
            )
        with torch.cuda.device(target.device):
            repeated = [lambda run=run: [run() for _ in range(_CALLS_IN_A_ROW)] for run in alternatives()]
            seconds = race(dict(enumerate(map(capture, repeated))), _ROUNDS)
        return str(min(seconds, key=seconds.__getitem__)).encode()

    if target.simulated and target.device.type == "cuda":  # A program written for a GPU runs on, with the first.
        return 0
    return int(_cache.read_or_build(f"tuned {toolchain()} {target.name} {target.sm_count} {key}", measure))
