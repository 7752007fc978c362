"""Where each sequence lies and how long it is, from lengths that may be on the GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, Int64

from cutekit._kernels.attention.mask import Mask, ceiling
from cutekit.device.ptx import Registers, Value, divide, load_words, loop, maximum, minimum, select, when
from cutekit.device.sync import pdl_wait


class Lengths(NamedTuple):
    """What the host knows of them. `queries` and `keys` are the rows of a batch entry, or of all packed sequences."""

    batch: Value
    queries: Value
    keys: Value
    left: Value  # These two are the window.
    right: Value
    on_gpu: Value  # whether any tensor gives lengths
    search_steps: Value  # to find a packed sequence by bisection
    seqused_q_stride: Value
    seqused_k_stride: Value
    leftpad_k_stride: Value

    @classmethod
    def example(cls) -> "Lengths":
        """Values of the right types, to compile with."""
        return cls._make([Int32(0)] * len(cls._fields))


class LengthTensors(NamedTuple):
    """Their addresses, with 0 for an absent one."""

    cu_seqlens_q: Value
    cu_seqlens_k: Value
    seqused_q: Value
    seqused_k: Value
    leftpad_k: Value

    @classmethod
    def of(cls, addresses: Any) -> "LengthTensors":
        """Picks them out of a call's operands."""
        return cls._make(getattr(addresses, name) for name in cls._fields)


class Rows(NamedTuple):
    """A sequence's queries or keys. It owns `count` rows from `start`, of which `used` follow the first `padding`."""

    start: Value
    count: Value
    padding: Value
    used: Value

    @property
    def first(self) -> Value:
        return self.start + self.padding

    @property
    def end(self) -> Value:
        return self.first + self.used


class Sequence(NamedTuple):
    """`batch` is always a valid index, even for the rows outside every packed sequence."""

    batch: Value
    queries: Rows
    keys: Rows


@dataclass(frozen=True, eq=False)
class Sequences:
    """Sequences -1 and `batch` are the packed rows before the first and after the last, and none of those is used.

    Whatever the tensors of lengths hold, every row that comes from here lies inside Q or K.
    """

    lengths: Lengths
    tensors: LengthTensors

    def __getitem__(self, index: Value) -> Sequence:
        """Lanes may ask for different ones. Those after `batch` have no rows."""
        lengths, tensors = self.lengths, self.tensors
        is_real = (index >= 0) & (index < lengths.batch)
        queries, keys = (select(is_real, count, 0) for count in (lengths.queries, lengths.keys))
        found = Registers(8, Int32, fill=None)
        found.assign([*Rows(0, queries, 0, queries), *Rows(0, keys, 0, keys)])
        with when(lengths.on_gpu != 0):
            pdl_wait()

            def read(address: Value, stride: Value, absent: Value) -> Value:
                exists = is_real & (address != 0)
                (value,) = load_words("global", address + Int64(index) * Int64(stride) * 4, 1, Int32, exists)
                return select(exists, value, absent)

            used_q = read(tensors.seqused_q, lengths.seqused_q_stride, queries)
            used_k = read(tensors.seqused_k, lengths.seqused_k_stride, keys)
            padding = read(tensors.leftpad_k, lengths.leftpad_k_stride, 0)
            query_start, queries = self._owned(tensors.cu_seqlens_q, index, lengths.queries, queries)
            key_start, keys = self._owned(tensors.cu_seqlens_k, index, lengths.keys, keys)
            used_k = _clamp(used_k, keys)
            padding = _clamp(padding, used_k)
            query_rows = Rows(query_start, queries, 0, _clamp(used_q, queries))
            found.assign([*query_rows, *Rows(key_start, keys, padding, used_k - padding)])
        values = list(found)
        return Sequence(_clamp(index, lengths.batch - 1), Rows(*values[:4]), Rows(*values[4:]))

    def mask(self, sequence: Sequence) -> Mask:
        """Over the rows in use."""
        return Mask.of(sequence.queries.used, sequence.keys.used, self.lengths.left, self.lengths.right)

    def slots_per_batch(self, step: int) -> Value:
        """The slots of `step` queries that a sequence has if queries are not packed."""
        return ceiling(self.lengths.queries, step)

    def query_owner(self, slot: Value, step: int) -> Value:
        """The packed sequence that has a slot of `step` queries. See `first_slot`."""
        return self._owner(
            lambda index: self._start(self.tensors.cu_seqlens_q, index, self.lengths.queries), slot, step
        )

    def key_owner(self, slot: Value, step: int) -> Value:
        """The same for keys."""
        return self._owner(lambda index: self._start(self.tensors.cu_seqlens_k, index, self.lengths.keys), slot, step)

    def _owner(self, start: Callable[[Value], Value], slot: Value, step: int) -> Value:
        pdl_wait()
        index, steps = Registers(1, Int32, fill=-1), self.lengths.search_steps
        for done in loop(0, steps):
            probe = minimum(index[0] + (Int32(1) << steps - 1 - done), self.lengths.batch)
            index[0] = select(first_slot(probe, start(probe), step) <= slot, probe, index[0])
        return index[0]

    def _owned(self, starts: Value, index: Value, total: Value, unpacked: Value) -> tuple[Value, Value]:
        start, end = (self._start(starts, x, total) for x in (index, index + 1))
        return select(starts != 0, start, 0), select(starts != 0, maximum(end - start, 0), unpacked)

    def _start(self, starts: Value, index: Value, total: Value) -> Value:
        is_given = (starts != 0) & (index >= 0) & (index <= self.lengths.batch)
        (given,) = load_words("global", starts + Int64(index) * 4, 1, Int32, is_given)
        return select(index > self.lengths.batch, total, _clamp(given, total))


def first_slot(index: Value, start: Value, step: int) -> Value:
    """Gives each packed sequence a run of slots of `step` rows, with one to spare at most, and needs no prefix sum."""
    return divide(start, step)[0] + index + 1


def slot_count(batch: int, total: int, step: int) -> int:
    """How many slots `first_slot` deals out."""
    return total // step + batch + 2


def _clamp(value: Value, most: Value) -> Value:
    return minimum(maximum(value, 0), most)
