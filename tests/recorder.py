"""A target that compiles nothing, for tests of what a call would launch."""

import torch
import tvm_ffi

from cutekit.runtime import Target


class Recorder(Target):
    """Notes each launch, whose result is operand number `out`. `prepared` counts the calls that took the whole path."""

    def __init__(self, arch, out=2):
        super().__init__(torch.device("cpu"), arch, 132, "any")
        self.last, self.prepared, self._out = None, 0, out

    def foresee(self, *_):
        self.prepared += 1

    def load(self, kernel):
        return kernel

    def launch_with_workspace(self, kernel, tensors, args, size):
        out = tensors[self._out]
        addresses = ["out" if address == out.data_ptr() else address for address in args[:-1]]
        self.last = kernel, addresses, _plain(args[-1]), size, out.shape, out.stride(), out.dtype


def _plain(value):
    return [_plain(part) for part in value] if isinstance(value, tvm_ffi.Array) else value


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)
