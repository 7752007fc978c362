"""Attention sinks: one more logit for each query head, which has no value and so only takes probability away."""

import math
from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from cutekit._kernels.attention.softmax import normalizer
from cutekit.device.ptx import Value, exp2, fmax, load_words, log2, pairs, select

SINK_TYPES = ("float32", "bfloat16", "float16")
_LOWEST = -3e38  # Finite, so that a row with no key and a sink of -inf gives no NaN.


class Sinks(NamedTuple):
    """A contiguous vector, or address 0 for none. `kind` is an index into `SINK_TYPES`."""

    address: Value
    kind: Value

    def read(self, head: Value, exists: Value) -> Value:
        """A head's logit, or -inf unless it `exists`."""
        is_wide = self.kind == 0
        (wide,) = load_words("global", self.address + Int64(head) * 4, 1, Float32, exists & is_wide)
        narrow = load_words("global", self.address + Int64(head) * 2, 1, Int32, exists & (self.kind != 0), bits=16)
        halves = [pairs.decode(narrow, dtype)[0] for dtype in SINK_TYPES[1:]]
        return select(exists, select(is_wide, wide, select(self.kind == 1, *halves)), -math.inf)


def add_sink(lse: Value, sink: Value) -> tuple[Value, Value]:
    """The share of a row's probability that its keys keep, and its log-sum-exp with the sink."""
    largest = fmax(fmax(lse, sink), _LOWEST)
    keys, rest = (exp2((x - largest) * math.log2(math.e)) for x in (lse, sink))
    return keys * normalizer(keys + rest), largest + log2(keys + rest) * math.log(2)
