"""What a GEMM costs on the host: compiling, loading from the disk cache, and each call. Needs a GPU."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.synchronize import Event

import cuda.bindings.runtime  # noqa: F401
import torch

from cutekit import gemm
from cutekit._bench.gemm import operands

CALLS_IN_A_BURST = 200  # too few to fill the launch queue, so the host never waits for the GPU


def seconds(call: Callable[..., object], *arguments: object, times: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        call(*arguments)
    return (time.perf_counter() - start) / times


def first_call(label: str) -> None:
    a, b = operands(4096, 4096, 4096)
    print(f"first call, {label}: {1e3 * seconds(gemm, a, b):.0f} ms", flush=True)


def second_process(cache_is_filled: Event) -> None:
    torch.cuda.init()
    cache_is_filled.wait()
    first_call("from the disk cache")


def later_calls() -> None:
    a, b = operands(4096, 4096, 4096)
    print(f"first call on a new M: {1e3 * seconds(gemm, a[:4090], b):.1f} ms on {torch.cuda.get_device_name()}")
    for shape in [(128, 128, 128), (1024, 1024, 1024), (16, 4096, 4096), (256, 256, 16384)]:
        a, b = operands(*shape)
        rounds = [[seconds(call, a, b, times=CALLS_IN_A_BURST) for call in (gemm, torch.mm)] for _ in range(15)]
        ours, peer = (1e6 * statistics.median(column) for column in zip(*rounds, strict=True))
        print(f"{shape}: {ours:.1f} µs a call; torch.mm {peer:.1f} µs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["CUTEKIT_CACHE_DIR"]:
        context = multiprocessing.get_context("spawn")
        cache_is_filled = context.Event()
        process = context.Process(target=second_process, args=(cache_is_filled,))
        process.start()
        first_call("empty cache")
        cache_is_filled.set()
        process.join()
        later_calls()
