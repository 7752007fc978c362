"""Compiles many kernels at once, into the disk cache."""

import multiprocessing
import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed

from rich.console import Console
from rich.progress import track

from cutekit.runtime._compile import Kernel, compile_kernel, is_cached
from cutekit.runtime._policy import POLICY

_inherited: list[Kernel] = []


def compile_all(kernels: Iterable[Kernel], arch: str, workers: int | None = None, progress: bool = True) -> int:
    """Compiles those that the disk cache lacks, on `workers` cores or else all, and returns how many that was."""
    missing = [kernel for kernel in dict.fromkeys(kernels) if not is_cached(kernel, arch)]
    if not missing:
        return 0
    workers = min(len(missing), workers or len(os.sched_getaffinity(0)))
    # Forked workers need neither seconds of imports nor a guarded main module, and they never touch the GPU.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, context, initializer=_start_worker, initargs=(missing,)) as pool:
        jobs = [pool.submit(_compile_one, index, arch) for index in range(len(missing))]
        label, console = f"Compiling {len(jobs)} kernels", Console(stderr=True)
        try:
            for job in track(as_completed(jobs), label, len(jobs), console=console, disable=not progress):
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)
    return len(missing)


def _start_worker(kernels: list[Kernel]) -> None:
    _inherited[:] = kernels
    POLICY.is_allowed, POLICY.is_warm = True, False


def _compile_one(index: int, arch: str) -> None:
    compile_kernel(_inherited[index], arch)
