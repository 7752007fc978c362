"""float32 products on the bfloat16 tensor cores.

A float32 is exactly `x0 + x1 / 2^7 + x2 / 2^16` for three bfloat16 parts. Those scales keep even a subnormal number's
last bit, and no part outgrows the number. An operand's parts lie one after another along K, and the GEMM passes over K
once for each of the six products that matter. The smallest come first, so that the total does not swallow them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from cutekit._kernels.arguments import Arguments, example_arguments
from cutekit._kernels.copy.operands import Operands
from cutekit.device.ptx import Value, fabs, load_words, pack, ptx, select, store_words
from cutekit.device.scheduler import FastDivmod
from cutekit.device.sync import pdl_launch_dependents, pdl_wait, thread_index

PARTS = 3
PRODUCTS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))  # A's part and B's
RUN = 4  # neighbouring elements that a thread splits together
_SHIFTS = (0, 7, 16)
_THREADS, _RUNS_PER_THREAD = 256, 2


@dataclass(frozen=True, eq=False)
class Passes:
    """The mainloop's steps, of which each product takes `steps`."""

    steps: Value

    @classmethod
    def of(cls, k_tiles: Value) -> "Passes":
        """Given the steps of all the products together."""
        return cls(k_tiles // len(PRODUCTS))

    def source(self, step: Value, side: int) -> Value:
        """Which tile along K of A's parts, or of B's, a step loads."""
        return step - self._pick(step, [Int32(i - parts[side]) for i, parts in enumerate(PRODUCTS)]) * self.steps

    def weight(self, step: Value) -> Value:
        """What a step's sums are multiplied by as they are promoted."""
        weights = [2.0 ** -(_SHIFTS[a] + _SHIFTS[b]) for a, b in PRODUCTS]
        return self._pick(step, list(map(Float32, weights)))

    def _pick(self, step: Value, values: Sequence[Value]) -> Value:
        picked = values[0]
        for product, value in enumerate(values[1:], 1):
            picked = select(step >= product * self.steps, value, picked)
        return picked


class Mode(NamedTuple):
    """Strides are in bytes. From `extent` up to `padded` the parts are zeros. Mode 0's `padded` counts runs."""

    extent: Value
    padded: FastDivmod
    source: Value
    target: Value


class SplitParams(NamedTuple):
    """`runs` counts those of one part, and `part_stride` is in bytes."""

    modes: Sequence[Mode]
    runs: Value
    part_stride: Value


@dataclass(frozen=True)
class SplitIntoParts:
    """Writes the parts of a float32 tensor of `rank` modes. With `is_aligned`, each run is one 16-byte load."""

    rank: int
    is_aligned: bool

    def arguments(self) -> tuple[Any, ...]:
        """Examples of the run-time arguments."""
        modes = (Mode(Int32(0), FastDivmod.example(), Int64(0), Int64(0)),) * self.rank
        return example_arguments(Operands, (), SplitParams(modes, Int32(0), Int64(0)))

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        (source, target), _, params, _, stream = Arguments.of(Operands, arguments)
        ctas = (params.runs - 1) // (_THREADS * _RUNS_PER_THREAD) + 1
        self.kernel(source, target, params).launch(
            grid=(ctas, 1, 1), block=(_THREADS, 1, 1), preferred_smem_carveout=100, use_pdl=True, stream=stream
        )

    @cute.kernel
    def kernel(self, source: Int64, target: Int64, params: Any) -> None:
        self._split_runs(source, target, params)

    kernel.set_name_prefix("cutekit_split_float32", remove_cutlass_symbol=True, keep_mangled_name=False)

    def _split_runs(self, source: Value, target: Value, params: SplitParams) -> None:
        pdl_launch_dependents()
        first = cute.arch.block_idx()[0] * (_THREADS * _RUNS_PER_THREAD) + thread_index()
        numbers = [first + i * _THREADS for i in range(_RUNS_PER_THREAD)]
        places = [_locate(source, target, params, number) for number in numbers]
        pdl_wait()
        runs = [self._load(address, params.modes[0].source, count) for address, _, count in places]
        for number, (_, address, _), values in zip(numbers, places, runs, strict=True):
            for index, part in enumerate(zip(*map(_split, values), strict=True)):
                store_words(
                    "global", address + index * params.part_stride, pack(part, "bfloat16"), number < params.runs
                )

    def _load(self, address: Value, stride: Value, count: Value) -> list[Value]:
        if self.is_aligned:
            return load_words("global", address, RUN, only_if=count > 0)
        return [load_words("global", address + i * stride, 1, only_if=count > i)[0] for i in range(RUN)]


def _locate(source: Value, target: Value, params: SplitParams, number: Value) -> tuple[Value, Value, Value]:
    """A run's two addresses, and how many elements the tensor has from there on along mode 0."""
    is_inside, indices = number < params.runs, list[Value]()
    for mode in params.modes:
        number, index = mode.padded.divmod(number)
        indices.append(index if indices else index * RUN)
        source, target = source + Int64(indices[-1]) * mode.source, target + Int64(indices[-1]) * mode.target
    is_inside &= indices[1] < params.modes[1].extent
    return source, target, select(is_inside, params.modes[0].extent - indices[0], 0)


def _split(x: Value) -> tuple[Value, Value, Value]:
    """The first part is truncated, since rounding it could overflow.

    An infinity or NaN goes in the last part, which meets only the other operand's first. Any other part of that
    operand may be 0 when the number is not. The first part keeps the sign, for the product of two infinities.
    """
    is_finite = fabs(x) < float("inf")
    finite = select(is_finite, x, select(x < 0, Float32(-1), Float32(1)))
    (high,) = ptx("and.b32 $0, $1, 0xffff0000;", finite, returns=[Float32])
    rest = (finite - high) * 2.0 ** _SHIFTS[1]
    (middle,) = ptx("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", rest, returns=[Float32])
    return high, middle, select(is_finite, (rest - middle) * 2.0 ** (_SHIFTS[2] - _SHIFTS[1]), x)
