"""Blackwell's tensor cores, and the copies and shifts that run in order with them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cutekit.sim import _floats
from cutekit.sim._cta import Cta
from cutekit.sim._decode import Instruction, Step, instruction
from cutekit.sim._errors import OutOfBounds, SimulationError, Unsupported
from cutekit.sim._isa import places
from cutekit.sim._isa.copies import destinations
from cutekit.sim._isa.fragments import K_BYTES, SharedMatrix, numbers, widen
from cutekit.sim._isa.tcgen05 import group_size
from cutekit.sim._isa.tcgen05_formats import INPUTS, Shape, operand, shape_of
from cutekit.sim._order import ASYNC, Clock, stamp
from cutekit.sim._ptx import Address
from cutekit.sim._sync import MBarrier
from cutekit.sim._tmem import BAND, COLUMNS
from cutekit.sim._values import LANE_IDS, LANES, TYPES, U64, Array, Type
from cutekit.sim._warp import Warp
from cutekit.tensormap._transfer import CHUNK

_MMA = "tcgen05.mma"
_QUARTERS = 4  # Tensor memory has a quarter of its lanes for each of four warps, and so has a tensor core.
_A_COLUMNS = K_BYTES // 4
# For each multicast of tcgen05.cp, the 32 rows of the source that each quarter gets.
_MULTICASTS = {"": (0, 1, 2, 3), "warpx2::02_13": (0, 1, 0, 1), "warpx2::01_23": (0, 0, 1, 1), "warpx4": (0, 0, 0, 0)}


class _Region(NamedTuple):
    """Whole bands of tensor memory, in some columns."""

    cta: Cta
    bands: slice
    columns: slice

    @property
    def rows(self) -> Any:
        return self.bands, self.columns

    def view(self) -> Array:
        return self.cta.tmem.data.reshape(-1, BAND, COLUMNS)[self.bands, :, self.columns]

    def quarters(self) -> Array:
        """A copy of its bytes, by quarter and lane."""
        cells = self.view().copy()
        return cells.view(np.uint8).reshape(_QUARTERS, -1, 4 * cells.shape[-1])


def _region(cta: Cta, address: int, lanes: int, columns: int) -> _Region:
    """A matrix of 128 lanes, or of 64, which takes the first or second half of each warp's 32."""
    lane, column = divmod(address, 2**16)
    if lane not in ((0,) if lanes == 128 else (0, BAND)):
        raise OutOfBounds(f"A matrix of {lanes} lanes cannot start at lane {lane} of tensor memory.")
    return _Region(cta, slice(lane // BAND, None, 128 // lanes), cta.tmem.check(column, columns))


class _Operation:
    """One that a warp is adding to its queue. Its accesses are checked now, and its effect lands later."""

    def __init__(self, w: Warp, size: int) -> None:
        self._w, self.queue = w, w.queue(_MMA)
        self.ctas = [w.cta.peer(w.cta.rank // size * size + k) for k in range(size)]
        self._event, self._clock = self.queue.next_stamp(w.at), w.clock.copy()
        self._clock[:, self.queue.actor] = stamp(self.queue.actor, self.queue.issued)  # A warp's run in order.

    def read_shared(self, cta: Cta, matrix: SharedMatrix) -> None:
        chunks = matrix.chunks(cta)
        cta.history.read(chunks, CHUNK // cta.shared.granule, self._event, self._clock, ASYNC)
        places.check_swizzle(self._w, cta, chunks, matrix.swizzle)

    def read(self, region: _Region) -> _Region:
        region.cta.tmem.history.read(region.rows, COLUMNS, self._event, self._clock)
        return region

    def write(self, region: _Region) -> _Region:
        region.cta.tmem.write(self._w, region.rows, self._event, self._clock)
        return region

    def push(self, effect: Callable[[], None], duration: int) -> None:
        w = self._w
        self.queue.push(effect, max(cta.occupy("tensor cores", w.name, w.time, duration) for cta in self.ctas))


class _Operands(NamedTuple):
    """Those of one tcgen05.mma. `a` is an address in tensor memory, or a descriptor as `b` is."""

    d: int
    a: int
    b: int
    a_in_tmem: bool
    shifts_a: bool
    keep: float  # what the accumulator is multiplied by first
    scales: list[int]  # the addresses of A's and B's
    disabled: list[int]  # a bit for each lane that keeps its value


def _scales_per_row(i: Instruction, kind: str) -> int:
    if not kind.startswith("mx"):
        return 0
    i.need("block_scale")
    counts = {f"scale_vec::{n}X": n for n in (1, 2, 4)} | {"block16": 4}
    i.ignore("block32")
    return counts.get(i.take(*counts), 1 if kind == "mxf8f6f4" else 2)


@instruction("tcgen05.mma")
def _multiply(i: Instruction) -> Step:
    i.ignore("collector::")
    size, kind, shifts = group_size(i), i.need(*(f"kind::{kind}" for kind in INPUTS))[6:], bool(i.take("ashift"))
    per_row, a_in_tmem = _scales_per_row(i, kind), isinstance(i.operands[1], Address)
    d, a_slot = i.address(0), None if a_in_tmem else i.source(1, U64)
    a = i.address(1) if a_slot is None else lambda w: w.regs[a_slot]
    scales = [i.address(4), i.address(5)] if per_row else []
    disabled = i.sources(4) if isinstance(i.operands[4], list) else []
    at = 4 + len(scales) + bool(disabled)
    slots, (adds, flip) = [i.source(2, U64), i.source(3), *disabled], i.predicate(at)
    factor = 2.0 ** -i.constant(at + 1) if i.operands[at + 1 :] else 1

    def step(w: Warp) -> None:
        added = w.regs[adds] ^ flip
        lanes = w.each(LANE_IDS, d(w), a(w), *(w.regs[s] for s in slots), *(address(w) for address in scales))
        for lane, d_at, a_at, b_at, descriptor, *rest in lanes:
            keep, masks = factor * (added >> lane & 1), rest[: len(disabled)]
            operands = _Operands(d_at, a_at, b_at, a_in_tmem, shifts, keep, rest[len(disabled) :], masks)
            _issue(w, size, shape_of(descriptor, kind, size, per_row, a_in_tmem), operands)

    return step


def _issue(w: Warp, size: int, shape: Shape, given: _Operands) -> None:
    """Checks one MMA's accesses and queues it. Each CTA of a pair has half of A's rows, of B's, and of D's."""
    if w.cta.rank % size:
        raise SimulationError("tcgen05.mma with cta_group::2 must come from the even CTA of the pair.")
    if given.shifts_a and shape.m == 64:
        raise SimulationError("tcgen05.mma.ashift needs an M of 128 or 256.", kind="illegal-mma")
    operation = _Operation(w, size)
    b = operand(given.b, shape.b, shape.b_k_major, shape.n // size)
    parts = [_multiplier(operation, cta, shape, given, b) for cta in operation.ctas]

    def land() -> None:
        b_values = np.concatenate([b.read(cta) for cta in operation.ctas])
        for multiply in parts:
            multiply(-b_values if shape.negates else b_values)

    operation.push(land, shape.n * shape.m // size // 256)


def _multiplier(op: _Operation, cta: Cta, shape: Shape, given: _Operands, b: SharedMatrix) -> Callable[[Array], None]:
    """Checks one CTA's accesses, and returns a function that does its part, given the values of B."""
    rows = shape.m // len(op.ctas)
    folded = len(op.ctas) == 2 and rows == 64  # The second half of N then lies under the first, in lanes 64 to 127.
    lanes, columns = 128 if folded else rows, shape.n // (1 + folded)
    op.read_shared(cta, b)
    a: _Region | SharedMatrix
    if given.a_in_tmem:
        a = (op.write if given.shifts_a else op.read)(_region(cta, given.a, lanes, _A_COLUMNS))
    else:
        op.read_shared(cta, a := operand(given.a, shape.a, shape.a_k_major, rows))
    # The top bits of a scale's address repeat its ID. Each quarter has its own copy, with a column for 32 rows.
    widths = rows // LANES, -(-columns // LANES)
    scales = [op.read(_region(cta, at % 2**30, 128, n)) for at, n in zip(given.scales, widths, strict=False)]
    d = op.write(_region(cta, given.d, lanes, columns))
    disabled = given.disabled[cta.rank % len(op.ctas) * _QUARTERS :][:_QUARTERS]

    def multiply(b_values: Array) -> None:
        if isinstance(a, _Region):
            a_values = _from_tmem(a.quarters(), shape.a)
        else:
            a_values = np.tile(a.read(cta), (1 + folded, 1)).reshape(_QUARTERS, lanes // _QUARTERS, -1)
        b_values = np.stack(np.vsplit(b_values, 2)).repeat(2, 0) if folded else b_values[None]
        if scales:
            a_values, b_values = _apply_scales(a_values, b_values, shape, *scales)
        _accumulate(d, _floats.matmul(a_values, b_values.transpose(0, 2, 1)), shape, given.keep, disabled)
        if given.shifts_a and isinstance(a, _Region):
            _shift_rows(a)

    return multiply


def _from_tmem(data: Array, kind: Type) -> Array:
    """A 4-bit element that has a byte to itself lies in bits 2 to 5."""
    return numbers(data >> 2 if kind.name == "e2m1" else data, kind)


def _apply_scales(a: Array, b: Array, shape: Shape, a_scales: _Region, b_scales: _Region) -> tuple[Array, Array]:
    """In float64, since one scale alone can take a value out of float32's range."""
    assert shape.scales
    name, count, a_byte, b_byte = shape.scales
    table, quarter = _floats.table(name).astype(np.float64), np.arange(_QUARTERS)
    cells = a_scales.quarters().reshape(_QUARTERS, LANES, -1, 4)
    of_a = cells[quarter, :, quarter % cells.shape[2], a_byte : a_byte + count]
    cells = b_scales.quarters().reshape(_QUARTERS, LANES, -1, 4).transpose(0, 2, 1, 3)
    of_b = cells.reshape(_QUARTERS, -1, 4)[:, : b.shape[1], b_byte : b_byte + count]
    block = a.shape[-1] // count
    return a * table[of_a].repeat(block, -1), b * table[of_b].repeat(block, -1)


def _accumulate(d: _Region, product: Array, shape: Shape, keep: float, disabled: list[int]) -> None:
    """`d = product + keep * d`. A float16 accumulator takes the low half of its cell."""
    cells, kind = d.view(), shape.d
    product = product.reshape(cells.shape).astype(np.float32 if kind.is_float else np.int64, copy=False)
    if keep:
        old = numbers(cells.astype(np.uint16) if kind.bits == 16 else cells, kind)
        product += old if keep == 1 else old * keep
    if shape.saturates:
        product = product.clip(-(2**31), 2**31 - 1)
    result = _floats.encode(product, kind.name) if kind.is_float else product
    if any(disabled):
        off = np.array(disabled, np.uint32)[:, None] >> LANE_IDS & 1
        result = np.where(off.reshape(-1, BAND, 1)[d.bands], cells, result)
    cells[...] = result


def _shift_rows(region: _Region) -> None:
    """Within each quarter, every lane but the last takes the next one's values."""
    cells = region.cta.tmem.data.reshape(_QUARTERS, LANES, COLUMNS)[:, :, region.columns]
    cells[:, :-1] = cells[:, 1:].copy()


@instruction("tcgen05.shift")
def _shift(i: Instruction) -> Step:
    i.need("down")
    size, address = group_size(i), i.address(0)

    def step(w: Warp) -> None:
        for (at,) in w.each(address(w)):
            if at >> 16:
                raise Unsupported("The simulator models tcgen05.shift only from lane 0.")
            operation = _Operation(w, size)
            for cta in operation.ctas:
                operation.push(functools.partial(_shift_rows, operation.write(_region(cta, at, 128, _A_COLUMNS))), 1)

    return step


@instruction("tcgen05.cp")
def _copy(i: Instruction) -> Step:
    size, shape = group_size(i), i.need("128x256b", "128x128b", "64x128b", "32x128b")
    rows, row_bytes = int(shape.partition("x")[0]), int(shape[-4:-1]) // 8
    quarters = list(_MULTICASTS[i.take(*_MULTICASTS)])
    bits = int(i.need("b4x16_p64", "b6x16_p32")[1]) if i.take("b8x16") else 8
    if LANES * (max(quarters) + 1) != rows:
        raise i.unsupported(f"tcgen05.cp.{shape} with this multicast")
    address, source = i.address(0), i.source(1, U64)

    def land(matrix: SharedMatrix, regions: list[_Region]) -> None:
        for region in regions:
            data = matrix.data(region.cta)
            data = widen(data, bits) << 2 * (bits == 4) if bits < 8 else data
            cells = data.view(np.uint32).reshape(-1, LANES, row_bytes // 4)[quarters]
            region.view()[...] = cells.reshape(-1, BAND, row_bytes // 4)

    def step(w: Warp) -> None:
        for at, descriptor in w.each(address(w), w.regs[source]):
            operation, matrix = _Operation(w, size), operand(descriptor, TYPES["u8"], True, rows)
            matrix = matrix._replace(row_bytes=row_bytes)
            for cta in operation.ctas:
                operation.read_shared(cta, matrix)
            regions = [operation.write(_region(cta, at, 128, row_bytes // 4)) for cta in operation.ctas]
            operation.push(functools.partial(land, matrix, regions), rows * row_bytes // 256)

    return step


@instruction("tcgen05.commit")
def _commit(i: Instruction) -> Step:
    group_size(i)
    i.need("mbarrier::arrive::one")
    i.ignore("b64")
    multicasts, space, address = i.take("multicast::cluster"), i.space(), i.address(0)
    mask = i.source(1) if multicasts else i.read("0")

    def step(w: Warp) -> None:
        queue = w.queue(_MMA)
        for at, ranks in w.each(address(w), w.regs[mask]):
            cta, offset = places.shared_cta(w, space, at)
            clock = queue.publish(queue.issued, w.release())
            for to in destinations(w, cta, ranks if multicasts else None):
                queue.push(w.located(functools.partial(_arrive, w.cta, to.mbarrier(offset, w.clock), clock)), w.time)

    return step


def _arrive(issuer: Cta, barrier: MBarrier, clock: Clock) -> None:
    """The manual asks that another CTA be there still, but not that a CTA outlive its own last commit."""
    if barrier.cta is not issuer:
        barrier.cta.require_running()
    barrier.arrive(1, clock)
