"""The kernel that applies a gate, or its derivative, and quantises the result both ways, for training in FP8."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from cutlass import Int32

from cutekit._kernels.quantize.kernel import Quantize, QuantizeParams, Word
from cutekit.device.epilogue import Matrix, activate_with_slope
from cutekit.device.mma import hold_schedule
from cutekit.device.ptx import Value, load_words, pairs, shared_address, store_words
from cutekit.device.sync import thread_index


class GatedOperands(NamedTuple):
    """Without `grad`, the one result is `activation(gate) * up`. With it, the two are the gradients of `gate` and `up`.

    The inputs have the same strides, and so have the two results.
    """

    gate: Any
    up: Any
    grad: Any = None
    q: Any = None
    scale: Any = None
    q_t: Any = None
    scale_t: Any = None
    second_q: Any = None
    second_scale: Any = None
    second_q_t: Any = None
    second_scale_t: Any = None


@dataclass(frozen=True)
class QuantizeGated(Quantize):
    """Each result is rounded to the inputs' type, as if it had been stored and loaded again."""

    activation: str = "silu"
    is_backward: bool = False
    _operands: ClassVar[Any] = GatedOperands
    # One CTA loads while another computes, and loads in flight need room in L1.
    _launch_options: ClassVar[dict[str, int]] = {"min_blocks_per_mp": 2, "preferred_smem_carveout": 35}

    @property
    def _counts(self) -> tuple[int, int]:
        return len(GatedOperands._fields), 5

    @property
    def _all_shared_bytes(self) -> int:
        return super()._all_shared_bytes + self.is_backward * 2 * math.prod(self.tiling.tile)

    def _convert_tile(self, at: Any, params: QuantizeParams) -> None:
        gate, place = self._load_tile(at.gate, params)
        strides, addresses = params.strides[0], (at.up, at.grad)[: 1 + self.is_backward]
        starts = [Matrix(x, strides).address_of(*place.first, place.batch) for x in addresses]
        inputs = gate, *(self._load(start, strides, place.left) for start in starts)
        hold_schedule()  # ptxas would start each load only when it is needed.
        first, *others = zip(*map(self._through_gate, zip(*inputs, strict=True)), strict=True)
        # One result takes all the registers, so the second waits in shared memory.
        start = shared_address(super()._all_shared_bytes + 16 * thread_index())
        slots = [start + 4 * self._threads * i for i in range(0, len(first), 4)]
        for second in others:
            for i, slot in enumerate(slots):
                store_words("shared", slot, [word.bits for word in second[4 * i : 4 * i + 4]])
        self._convert_each_way(first, place, (at.q, at.scale, None, at.q_t, at.scale_t, None), params)
        for second in others:
            bits = [x for slot in slots for x in load_words("shared", slot, 4, Int32)]
            words = [Word(x, word.places) for x, word in zip(bits, second, strict=True)]
            self._convert_each_way(words, place, (*at[7:9], None, *at[9:], None), params)

    def _through_gate(self, words: Sequence[Word]) -> list[Word]:
        """A word of each result, from one of each input."""
        values = map(self._results, *(pairs.decode([word.bits], self.source) for word in words))
        return [Word(pairs.encode(pair, self.source)[0], words[0].places) for pair in zip(*values, strict=True)]

    def _results(self, gate: Value, up: Value, grad: Value = None) -> tuple[Value, ...]:
        activated, slope = activate_with_slope(self.activation, gate)
        return (grad * up * slope, grad * activated) if self.is_backward else (activated * up,)
