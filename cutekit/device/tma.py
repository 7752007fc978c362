"""Turns a TMA plan into a descriptor on the host and into instructions on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int16, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.experimental.cuda import tensor_map as dsl_maps

from cutekit.device.ptx import Value, operands, ptx, select
from cutekit.device.sync import elect_one, fence_proxy_async, sync_warp
from cutekit.device.tiles import SharedTile
from cutekit.tensormap import TensorMap, TmaError
from cutekit.tensormap._encode import LARGE_TENSOR_BIT, SMALL_TENSOR_BYTES
from cutekit.tensormap._formats import SWIZZLES, format_of

__all__ = ["EVICT_FIRST", "EVICT_NORMAL", "MapExtents", "TmaTensor", "wait_for_stores"]

# L2 eviction policies, as `createpolicy.fractional` would return them.
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000

_ORDERED = ("uint32", "int32", "uint64", "int64", "float16", "bfloat16")
_REDUCTIONS = {
    "add": ("uint32", "int32", "uint64", "float16", "bfloat16", "float32"),
    **dict.fromkeys(("min", "max"), _ORDERED),
    **dict.fromkeys(("inc", "dec"), ("uint32",)),
    **dict.fromkeys(("and", "or", "xor"), ("uint32", "int32", "uint64")),
}


class MapExtents(NamedTuple):
    """The part of a descriptor that is known only at run time, as a kernel's argument."""

    global_dim: Sequence[Value]
    global_strides: Sequence[Value]

    @classmethod
    def of(cls, descriptor: TensorMap) -> "MapExtents":
        """The values for a launch, from what `plan.check` returned."""
        return cls(tuple(descriptor.global_dim), tuple(descriptor.global_strides))

    @classmethod
    def example(cls, plan: Any) -> "MapExtents":
        """Values of the right types, to compile with."""
        rank = len(plan.box_dim)
        return cls((Int64(0),) * rank, (Int64(0),) * (rank - 1))


@dataclass(frozen=True, eq=False)
class TmaTensor:
    """A plan bound to a tensor. Make it in the host function with `bind` or `encoded`, and pass it to the kernel.

    `origin` is always the tile's first element, one coordinate for each mode of the tensor. Shared memory is given
    as a `SharedTile` or `Barrier`, by its 32-bit address, or as a DSL pointer or tensor.
    A whole warp calls each method; one lane issues the instructions.
    """

    plan: Any
    _descriptor: Any
    _in_memory: bool = False

    @classmethod
    def bind(
        cls, plan: Any, address: Value, extents: MapExtents | None = None, *, sparse: Value = False
    ) -> "TmaTensor":
        """Encodes the descriptor at each launch. A static plan needs no `extents`. Check each tensor first.

        `sparse` says that the extents and strides reach past the tensor's memory, to elements that are never asked for.
        """
        extents = extents or MapExtents.of(plan.descriptor)
        fields = plan._scheme.descriptor()
        descriptor = dsl_maps.create_tensor_map_tiled(
            address,
            cutlass.Uint8,  # only sizes the DSL's own checks; the format below is what gets encoded
            extents.global_dim,
            [stride // 16 for stride in extents.global_strides],
            plan.box_dim,
            swizzle=dsl_maps.TensorMapSwizzle(list(SWIZZLES).index((fields.swizzle_bytes, fields.swizzle_atom))),
            l2_promotion=dsl_maps.TensorMapL2Promotion.l2_128b,
            tma_format=dsl_maps.TensorMapDataType(format_of(fields.dtype).code),
        )
        steps = zip(extents.global_dim[1:], extents.global_strides, strict=True)
        reach = sum((extent - 1) * stride for extent, stride in steps)
        _keep_to_the_box(descriptor, sparse | (reach < SMALL_TENSOR_BYTES))
        return cls(plan, descriptor.value)

    @classmethod
    def encoded(cls, plan: Any, descriptor_address: Value) -> "TmaTensor":
        """Uses the 128 bytes of `plan.encode`, copied to a 64-byte boundary in GPU memory before the launch."""
        return cls(plan, Int64(descriptor_address).ir_value(), True)

    def __extract_mlir_values__(self) -> list[Any]:
        return [self._descriptor]

    def __new_from_mlir_values__(self, values: list[Any]) -> "TmaTensor":
        return TmaTensor(self.plan, values[0], self._in_memory)

    def __extract_mlir_attributes__(self) -> list[Any]:
        if self._in_memory:
            return [ir.DictAttr.get({})]
        return cutlass.grid_constant.__extract_mlir_attributes__()

    def prefetch_descriptor(self) -> None:
        """Starts fetching the descriptor, to shorten the first transfer."""
        with elect_one():
            ptx("prefetch.tensormap [$0];", self._pointer())

    def prefetch(self, origin: Sequence[Value], part: Value = 0) -> None:
        """Starts bringing a tile, or this CTA's `part` of a multicast one, into L2."""
        rank = len(self.plan.box_dim)
        with elect_one():
            for _, coords in self._instructions(origin, part):
                ptx(
                    f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global [$0, {operands(1, rank)}];",
                    self._pointer(),
                    *coords,
                )

    def load(
        self,
        address: Value,
        barrier: Value,
        origin: Sequence[Value],
        part: Value = None,
        mask: Value = None,
        policy: Value = EVICT_NORMAL,
        paired: bool = False,
    ) -> None:
        """Starts loading a tile, whose bytes complete on `barrier`.

        With a multicast plan, this CTA loads its `part` for all the cluster's ranks in `mask`, whose barriers must be
        initialised by then. By default, each run of `plan.multicast` ranks shares a tile.
        If `paired`, `barrier` is the leader's, and each receiver's bytes complete in the leader of its own pair.
        """
        rank, multicast = len(self.plan.box_dim), self.plan.multicast > 1
        address, barrier = _buffer(address, self.plan), _shared(barrier)
        if (part is None) != (mask is None):
            raise ValueError("A multicast load needs both its part and its mask. Give both, or neither.")
        if part is None:
            cta = cute.arch.block_idx_in_cluster() if multicast else 0
            part = cta % self.plan.multicast
            mask = Int32(2**self.plan.multicast - 1) << cta - part
        text = (
            f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            f"{'.multicast::cluster' * multicast}{'.cta_group::2' * paired}.L2::cache_hint "
            f"[$0], [$1, {operands(5, rank)}], [$2], {'$3, ' * multicast}$4;"
        )
        with elect_one():
            for offset, coords in self._instructions(origin, part):
                ptx(text, address + offset, self._pointer(), barrier, Int16(mask), Int64(policy), *coords)

    def store(
        self, address: Value, origin: Sequence[Value], policy: Value = EVICT_NORMAL, *, reduce: str | None = None
    ) -> None:
        """Starts storing a tile that this warp wrote, or has synchronised with. Pairs with `wait_for_stores`.

        With `reduce` ("add", "min", "max", "inc", "dec", "and", "or" or "xor") it combines each element atomically
        with the one in the tensor.
        """
        _check_store(self.plan, reduce)
        rank, address = len(self.plan.box_dim), _buffer(address, self.plan)
        text = (
            f"cp{'.reduce' * bool(reduce)}.async.bulk.tensor.{rank}d.global.shared::cta{f'.{reduce}' * bool(reduce)}"
            f".bulk_group.L2::cache_hint [$1, {operands(3, rank)}], [$0], $2;"
        )
        fence_proxy_async()
        sync_warp()
        with elect_one():
            for offset, coords in self._instructions(origin, 0):
                ptx(text, address + offset, self._pointer(), Int64(policy), *coords)
            ptx("cp.async.bulk.commit_group;")

    def _pointer(self) -> Value:
        if self._in_memory:
            return Int64(self._descriptor)
        return Int64(dsl_maps.TensorMap(self._descriptor).get_ptr().toint())

    def _instructions(self, origin: Sequence[Value], part: Value) -> list[tuple[Value, list[Value]]]:
        """The shared offset and the coordinates of each instruction that multicast rank `part` issues."""
        corner, first_tile = self.plan._corner(origin), self.plan.instructions()
        by_rank = [
            [(i.smem_offset, *i.coords) for i in first_tile if i.cta == rank] for rank in range(self.plan.multicast)
        ]
        issued = []
        for choices in zip(*by_rank, strict=True):
            offset, *coords = (_choose(part, values) for values in zip(*choices, strict=True))
            issued.append((offset, [Int32(start + c) for start, c in zip(corner, coords, strict=True)]))
        return issued


def _buffer(place: Any, plan: Any) -> Value:
    if isinstance(place, SharedTile) and (
        place.dtype != plan.dtype or place.layout != plan.smem or place.address is None
    ):
        raise ValueError(f"{plan} does not move {place}. Plan with the tile's own plan(), and give it memory.")
    return _shared(place)


def _shared(place: Any) -> Value:
    place = getattr(place, "address", place)
    pointer = getattr(place, "iterator", place)
    return Int32(pointer.toint()) if hasattr(pointer, "toint") else place


def _check_store(plan: Any, reduce: str | None) -> None:
    if plan.multicast > 1:
        raise TmaError("multicast", plan.multicast, "a store cannot be multicast.", "Plan stores with multicast=1.")
    if reduce is None:
        return
    if reduce not in _REDUCTIONS:
        raise TmaError(
            "reduction", reduce, f"TMA has no reduction {reduce!r}.", f"Use one of {', '.join(_REDUCTIONS)}."
        )
    dtype = plan._scheme.descriptor().dtype
    if dtype not in _REDUCTIONS[reduce] or (dtype != plan.dtype and reduce not in ("and", "or", "xor")):
        problem = f"TMA cannot {reduce} {plan.dtype} elements through a descriptor of {dtype}."
        raise TmaError("reduction", dtype, problem, f"Plan one of {', '.join(_REDUCTIONS[reduce])}, as itself.")


def _keep_to_the_box(descriptor: Any, wanted: Value) -> None:
    """Clears the descriptor's bit that promises 128 KiB of memory, which drivers up to 13.1 set for less too."""
    base = descriptor.get_ptr().llvm_ptr
    address = llvm.getelementptr(base.type, base, [], [1], Int64.mlir_type, "None")
    word = Int64(llvm.load(Int64.mlir_type, address))
    llvm.store(select(wanted, word & ~LARGE_TENSOR_BIT, word).ir_value(), address)


def _choose(index: Value, values: Sequence[int]) -> Value:
    chosen: Value = values[0]
    for i, value in enumerate(values):
        if value != values[0]:
            chosen = select(index == i, value, chosen)
    return chosen


def wait_for_stores(pending: int = 0) -> None:
    """Waits until all but this warp's last `pending` stores have read their tiles, which every lane may then reuse."""
    ptx(f"cp.async.bulk.wait_group.read {pending};")
    sync_warp()
