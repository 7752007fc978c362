"""A target that compiles nothing, for tests of what a call would launch."""

import torch
import tvm_ffi

from cutekit.runtime import Target


class Recorder(Target):
    """Notes each launch, whose new tensors are the operands in `out`. `prepared` counts calls on the whole path."""

    def __init__(self, arch, out=slice(2, 3)):
        super().__init__(torch.device("cpu"), arch, 132, "any")
        self.launches, self.prepared, self._out = [], 0, out

    def foresee(self, *_):
        self.prepared += 1

    def empty(self, shape, strides, dtype):
        assert type(shape) is type(strides) is tuple, "a GPU's allocation takes nothing else"
        return super().empty(shape, strides, dtype)

    def load(self, kernel):
        return kernel

    def launch_with_workspace(self, kernel, tensors, args, size):
        new = [x for x in tensors[self._out] if x is not None]
        addresses = [_within(new, address) for address in args[:-1]]
        self.launches.append((kernel, addresses, _plain(args[-1]), size, [(x.shape, x.stride(), x.dtype) for x in new]))

    def take(self):
        """The launches since the last call of this."""
        launches, self.launches = self.launches, []
        assert launches
        return launches


def _within(tensors, address):
    places = ((i, address - x.data_ptr()) for i, x in enumerate(tensors) if 0 <= address - x.data_ptr() < x.nbytes)
    return next(places, address)


def _plain(value):
    return [_plain(part) for part in value] if isinstance(value, tvm_ffi.Array) else value


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)
