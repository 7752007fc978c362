"""TMA's tensor copies."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cutekit.sim import _floats, _tensormap
from cutekit.sim._decode import Instruction, Step, instruction
from cutekit.sim._errors import OutOfBounds, SimulationError
from cutekit.sim._isa import places
from cutekit.sim._isa.access import OPERATIONS, Update, updater
from cutekit.sim._isa.copies import COMPLETE_TX, SHARED, deliver, destinations, read_shared, require_own, write_global
from cutekit.sim._ptx import Address
from cutekit.sim._values import TYPES, Array, signed
from cutekit.sim._warp import Warp
from cutekit.tensormap import Im2colMap, TmaError
from cutekit.tensormap._simulate import pack_six_bits
from cutekit.tensormap._transfer import _NAN_CHUNK, CHUNK, GATHERED_ROWS, Descriptor, Transfer, transfer

_ELEMENTS = {"uint32": "u32", "int32": "s32", "uint64": "u64", "int64": "s64", "float16": "f16", "bfloat16": "bf16"}
_ELEMENTS |= {"float32": "f32", "float32_ftz": "f32", "float64": "f64"}


_GAP = 0xFF  # The hardware leaves the gaps between packed values undefined.
_GATHERS = ("tile::gather4", "tile::scatter4")


class _Form(NamedTuple):
    """What an instruction's text says of its descriptor, and the slots of its coordinates and im2col offsets."""

    store: bool
    mode: str
    rank: int
    coords: list[int]
    offsets: list[int]


def _check_form(form: _Form, descriptor: Descriptor) -> None:
    is_im2col = isinstance(descriptor, Im2colMap)
    if form.mode.startswith("im2col") != is_im2col or form.rank != descriptor.rank:
        raise SimulationError(
            f"This instruction is .{form.rank}d.{form.mode}, but its descriptor has {descriptor.rank} dimensions and "
            f"was encoded for {'im2col' if is_im2col else 'tiled'} mode."
        )


class _Box:
    """One TMA instruction's descriptor and chunks, with its global side checked."""

    def __init__(self, w: Warp, form: _Form, descriptor_at: int, values: list[int], shared_offset: int) -> None:
        """`values` are those of the form's coordinates and offsets."""
        store, coords = form.store, [signed(value, 32) for value in values[: len(form.coords)]]
        taps = values[len(coords) : len(coords) + len(form.offsets)] if form.offsets else None
        memory, at = places.span(w, "generic", descriptor_at, _tensormap.SIZE, False, 64)
        self.descriptor, address, self.rounds = _tensormap.decode(memory.data[at : at + _tensormap.SIZE].tobytes())
        _check_form(form, self.descriptor)
        try:
            self.chunks: Transfer = transfer(self.descriptor, coords, shared_offset, store, taps)
        except TmaError as error:
            raise SimulationError(f"TMA cannot run this instruction with {self.descriptor}:\n{error}") from error
        if not (store or w.grid.memory.is_allocated(address)):
            raise OutOfBounds(
                f"A TMA load's descriptor starts at {address:#x}, outside the memory of every tensor. That can fault "
                "even if each element that it loads exists. Start it in its tensor, and list that in `tensors=`."
            )
        self.inside = self.chunks.lengths > 0
        offsets = self.chunks.offsets[self.inside]
        self.memory, start = w.grid.parameters, 0  # A box that is wholly outside touches nothing.
        if len(offsets):
            first = int(offsets.min())
            self.memory, base = w.grid.memory.find(address + first)
            start = address - base
            end = int((offsets + self.chunks.lengths[self.inside]).max())
            self.memory.check(start + first, start + end, store)
        if self.chunks.width < CHUNK:  # Packed rows are whole chunks in global memory too, but fewer.
            offsets = self.chunks.global_bytes()[::CHUNK]
        self.rows = (offsets + start) // CHUNK

    def read(self) -> Array:
        """The chunks of a load, in box order."""
        lengths = self.chunks.lengths
        data = self.memory.cells(CHUNK).take(self.rows)
        if (width := self.chunks.width) < CHUNK:
            gapped = np.full((len(lengths), CHUNK), _GAP, np.uint8)
            gapped[:, :width] = 0
            gapped[self.inside, :width] = data.view(np.uint8).reshape(-1, width)
            return gapped.view(data.dtype).ravel()
        if lengths.min() < CHUNK:
            padded = np.zeros((len(lengths), CHUNK), np.uint8)
            padded[self.inside] = data.view(np.uint8).reshape(-1, CHUNK)
            fill = _NAN_CHUNK if self.descriptor.oob_fill == "nan" else np.uint8(0)
            data = np.where(np.arange(CHUNK) < lengths[:, None], padded, fill).view(data.dtype).ravel()
        return _floats.encode(data.view(np.float32), "tf32").view(data.dtype) if self.rounds else data


def _tensor_operand(i: Instruction, store: bool) -> tuple[Callable[[Warp], int], _Form]:
    """The descriptor's address, and the form of the instruction."""
    i.ignore("L2::")
    mode = i.take("tile", _GATHERS[store], "im2col_no_offs" if store else "im2col") or "tile"
    place, (rank,) = i.operands[not store], i.numbers(r"(\d)d")
    offsets = i.sources(3, TYPES["u16"]) if mode == "im2col" and len(i.names(3)) == rank - 2 else []
    count = 1 + GATHERED_ROWS if mode in _GATHERS and rank == 2 else rank
    if not isinstance(place, Address) or len(place.coords) != count or bool(offsets) != (mode == "im2col"):
        raise i.unsupported("a tensor copy whose coordinates or offsets do not match its dimensions")
    return i.address(not store), _Form(store, mode, rank, [i.read(name) for name in place.coords], offsets)


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor_copy(i: Instruction) -> Step:
    if i.need("global", *SHARED) == "global":
        return _tensor_store(i)
    i.need("global")
    i.need(COMPLETE_TX)
    paired = i.take("cta_group::1", "cta_group::2") == "cta_group::2"
    target, (descriptor, form), barrier = i.address(0), _tensor_operand(i, store=False), i.address(2)
    mask = [i.source(3 + bool(form.offsets))] if i.take("multicast::cluster") else []

    def step(w: Warp) -> None:
        operands = (w.regs[slot] for slot in (*form.coords, *form.offsets, *mask))
        for target_at, barrier_at, descriptor_at, *rest in w.each(target(w), barrier(w), descriptor(w), *operands):
            cta, offset = places.shared_cta(w, "shared::cluster", target_at)
            owner, barrier_offset = places.shared_cta(w, "shared::cluster", barrier_at)
            if not (mask or paired):
                require_own(cta.shared, owner)
            box = _Box(w, form, descriptor_at, rest, offset)
            read, rows = functools.cache(box.read), box.chunks.shared // CHUNK
            places.note_global_read(w, box.memory, box.rows, CHUNK)
            for to in destinations(w, cta, rest[-1] if mask else None):
                # In a pair, the barrier's address says which CTA of each destination's pair gets the signal.
                signalled = to.peer(to.rank & ~1 | owner.rank & 1) if paired else to
                deliver(w, to, rows, read, signalled.mbarrier(barrier_offset, w.clock), counted=box.chunks.width)
                places.note_swizzle(w, to, rows, (box.descriptor.swizzle_bytes, box.descriptor.swizzle_atom))

    return step


def _tensor_store(i: Instruction) -> Step:
    i.need("shared::cta")
    i.need("bulk_group")
    reduction = i.need(*OPERATIONS) if "reduce" in i.name else ""
    (descriptor, form), source = _tensor_operand(i, store=True), i.address(1)

    def step(w: Warp) -> None:
        for source_at, descriptor_at, *corner in w.each(source(w), descriptor(w), *(w.regs[c] for c in form.coords)):
            box = _Box(w, form, descriptor_at, corner, places.shared_cta(w, "shared", source_at)[1])
            data = read_shared(w, box.chunks.shared // CHUNK)[box.inside]
            if box.chunks.width < CHUNK:
                data = pack_six_bits(data.view(np.uint8)).view(data.dtype)
            write_global(w, box.memory, box.rows, data, _reducer(reduction, box.descriptor))

    return step


def _reducer(name: str, descriptor: Descriptor) -> Update | None:
    if name and descriptor.dtype not in _ELEMENTS:
        raise SimulationError(f"TMA cannot reduce a tensor of {descriptor.dtype}.")
    return updater(name, TYPES[_ELEMENTS[descriptor.dtype]]) if name else None
