"""CUDA graphs. Work runs while it is captured, so that it has results to go on with, and is undone at the end."""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

import torch

from cutekit.runtime._private import private
from cutekit.sim._emulation import memory

TorchDispatchMode: Any = private("torch.utils._python_dispatch.TorchDispatchMode")
tree_leaves, tree_map = private("torch.utils._pytree.tree_leaves"), private("torch.utils._pytree.tree_map")
_capturing: list["Graph"] = []


def is_capturing() -> bool:
    return bool(_capturing)


def submit(work: Callable[[], object]) -> None:
    """Runs a piece of the GPU's work, and adds it to the graph that is being captured, if any."""
    graph = _capturing.pop() if _capturing else None  # What it does inside is not captured a second time.
    try:
        work()
    finally:
        if graph:
            _capturing.append(graph)
            graph.add(work)


def end_capture() -> "Graph":
    if not _capturing:
        raise RuntimeError("No graph is being captured.")
    graph = _capturing[0]
    graph.capture_end()
    return graph


def abandon_capture() -> None:
    if _capturing:
        end_capture()


def _alias(value: Any) -> Any:
    """The same memory, even if `memory.adopt` moves the tensor later."""
    with memory.unseen():
        return value.data if isinstance(value, torch.Tensor) else value


class _Recorder(TorchDispatchMode):
    """Adds torch's operators to the graph."""

    def __init__(self) -> None:
        super().__init__()
        self._made: set[Any] = set()  # the storages of results, which reach the GPU's memory only afterwards

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_gpu = any(map(memory.is_on_gpu, operands))
        on_host = operands and not on_gpu and self._made.isdisjoint(map(memory.storage_of, operands))
        if not _capturing or on_host or func.is_view:
            return func(*args, **kwargs)
        if on_gpu and func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("A value is read from the GPU, as by Tensor.item(), while a CUDA graph is captured.")
        graph = _capturing.pop()  # A custom operator's launches run again with it.
        try:
            result = func(*args, **kwargs)
        finally:
            _capturing.append(graph)
        args, kwargs, outputs = tree_map(_alias, (args, kwargs, tree_leaves(result)))
        self._made.update(map(memory.storage_of, outputs))

        def again() -> None:
            for output, value in zip(outputs, tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(output, torch.Tensor) and output.data_ptr() != value.data_ptr():
                    output.copy_(value)

        graph.add(again)
        return result


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self, keep_graph: bool = False) -> None:
        self.nodes: list[Callable[[], object]] = []
        self._kept: set[torch.UntypedStorage] = set()
        self._before: dict[torch.UntypedStorage, bytes] = {}
        self._recording = contextlib.ExitStack()

    def add(self, node: Callable[[], object]) -> None:
        self.nodes.append(node)
        self._kept.update(memory.storages())

    def capture_begin(self, *_: Any, **__: Any) -> None:
        if _capturing:
            raise RuntimeError("A graph is already being captured, and the simulator captures one at a time.")
        self._before = {
            storage: ctypes.string_at(storage.data_ptr(), storage.nbytes()) for storage in memory.storages()
        }
        _capturing.append(self)
        self._recording.enter_context(_Recorder())

    def capture_end(self) -> None:
        self._recording.close()
        _capturing.remove(self)
        for storage in memory.storages():
            if storage in self._before:
                ctypes.memmove(storage.data_ptr(), self._before[storage], storage.nbytes())
            else:
                memory.poison(storage)
        self._before = {}

    def replay(self) -> None:
        with memory.unseen(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for node in self.nodes:
                submit(node)

    def instantiate(self) -> None:
        pass

    def pool(self) -> tuple[int, int]:
        return 0, 0

    def reset(self) -> None:
        self.nodes, self._kept = [], set()
