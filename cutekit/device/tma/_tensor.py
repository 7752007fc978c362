"""A plan bound to a tensor, and the instructions that it issues."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int16, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass.experimental.cuda import tensor_map as dsl_maps

from cutekit.device.ptx import Value, architecture, operands, ptx
from cutekit.device.sync import elect_one, fence_proxy_async, sync_warp
from cutekit.device.tiles import SharedTile
from cutekit.device.tma import _im2col, _instructions
from cutekit.device.tma._descriptor import Im2colExtents, MapExtents, encode, extents_for
from cutekit.device.tma._im2col import FirstPixel, Walk
from cutekit.device.tma._instructions import Operands
from cutekit.tensormap._formats import format_of
from cutekit.tensormap._rules import direction_violations
from cutekit.tma import GatherPlan, Im2colPlan, TmaError

# L2 eviction policies, as `createpolicy.fractional` would return them.
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000

_ORDERED = ("uint32", "int32", "uint64", "int64", "float16", "bfloat16")
_REDUCTIONS = {
    "add": ("uint32", "int32", "uint64", "float16", "bfloat16", "float32"),
    **dict.fromkeys(("min", "max"), _ORDERED),
    **dict.fromkeys(("inc", "dec"), ("uint32",)),
    **dict.fromkeys(("and", "or", "xor"), ("uint32", "int32", "uint64")),
}


@dataclass(frozen=True, eq=False)
class TmaTensor:
    """A plan bound to a tensor. Make it in the host function with `bind` or `encoded`, and pass it to the kernel.

    `origin` says which tile to move:

    - For a tiled plan it is the tile's first element, one coordinate for each mode of the tensor.
    - For an im2col plan it is (first output pixel, first channel, tap), and a store has no tap. See `locate`.
    - For a gather plan it is (rows, first column). `rows` has a value for each row of the tile, or is a function from
      a row of the tile to a row of the matrix, which all lanes call at once with different rows.

    Shared memory is given as a `SharedTile` or `Barrier`, by its 32-bit address, or as a DSL pointer or tensor.
    A whole warp calls each method; one lane issues the instructions.
    """

    plan: Any
    _descriptor: Any
    _in_memory: bool = False
    _walks: tuple[Walk, ...] = ()

    @classmethod
    def bind(
        cls, plan: Any, address: Value, extents: MapExtents | Im2colExtents | None = None, *, sparse: Value = False
    ) -> "TmaTensor":
        """Encodes the descriptor at each launch. A static plan needs no `extents`. Check each tensor first.

        `sparse` says that the extents and strides reach past the tensor's memory, to elements that are never asked for.
        """
        _check_architecture(plan)
        descriptor = encode(plan, address, extents_for(plan, extents), sparse)
        return cls(plan, descriptor, False, _walks(plan, extents))

    @classmethod
    def encoded(cls, plan: Any, descriptor_address: Value, extents: Im2colExtents | None = None) -> "TmaTensor":
        """Uses the 128 bytes of `plan.encode`, copied to a 64-byte boundary in GPU memory before the launch.

        Only a dynamic im2col plan needs `extents`.
        """
        _check_architecture(plan)
        return cls(plan, Int64(descriptor_address).ir_value(), True, _walks(plan, extents))

    def __extract_mlir_values__(self) -> list[Any]:
        return [self._descriptor, *(value.ir_value() for value in itertools.chain(*self._walks))]

    def __new_from_mlir_values__(self, values: list[Any]) -> "TmaTensor":
        rest = map(Int32, values[1:])
        walks = tuple(Walk(*itertools.islice(rest, len(walk))) for walk in self._walks)
        return TmaTensor(self.plan, values[0], self._in_memory, walks)

    def __extract_mlir_attributes__(self) -> list[Any]:
        plain = ir.DictAttr.get({})
        own = [plain] if self._in_memory else cutlass.grid_constant.__extract_mlir_attributes__()
        return [*own, *(plain for _ in itertools.chain(*self._walks))]

    def locate(self, pixel: Value, part: Value = None) -> FirstPixel:
        """Finds an im2col tile's first output pixel in the image. A multicast plan needs this CTA's `part` too.

        That takes a division for each dimension. Do it once for a tile, and put the result in each `origin`.
        """
        if not self._walks:
            raise TypeError(f"Only an im2col plan has pixels to locate, and this is {self.plan}.")
        if part is None and self.plan.multicast > 1:
            raise ValueError("Each CTA of a multicast starts at another pixel. Give locate the part that it loads.")
        return _im2col.locate(self.plan, self._walks, pixel, 0 if part is None else part)

    def prefetch_descriptor(self) -> None:
        """Starts fetching the descriptor, to shorten the first transfer."""
        with elect_one():
            ptx("prefetch.tensormap [$0];", self._pointer())

    def prefetch(self, origin: Sequence[Value], part: Value = 0) -> None:
        """Starts bringing a tile, or this CTA's `part` of a multicast one, into L2."""
        issued = self._instructions(origin, part)
        rank, mode = self._form(store=False)
        box, tap = _vectors(issued[0], 1)
        text = f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global{mode} [$0, {box}]{tap};"
        with elect_one():
            for _, coords, offsets in issued:
                ptx(text, self._pointer(), *coords, *offsets)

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
        (rank, mode), multicast = self._form(store=False), self.plan.multicast > 1
        address, barrier = _buffer(address, self.plan), _shared(barrier)
        if (part is None) != (mask is None):
            raise ValueError("A multicast load needs both its part and its mask. Give both, or neither.")
        if part is None:
            cta = cute.arch.block_idx_in_cluster() if multicast else 0
            part = cta % self.plan.multicast
            mask = Int32(2**self.plan.multicast - 1) << cta - part
        issued = self._instructions(origin, part)
        box, tap = _vectors(issued[0], 5)
        text = (
            f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
            f"{'.multicast::cluster' * multicast}{'.cta_group::2' * paired}.L2::cache_hint "
            f"[$0], [$1, {box}], [$2]{tap}, {'$3, ' * multicast}$4;"
        )
        with elect_one():
            for offset, coords, offsets in issued:
                ptx(text, address + offset, self._pointer(), barrier, Int16(mask), Int64(policy), *coords, *offsets)

    def store(
        self, address: Value, origin: Sequence[Value], policy: Value = EVICT_NORMAL, *, reduce: str | None = None
    ) -> None:
        """Starts storing a tile that this warp wrote, or has synchronised with. Pairs with `wait_for_stores`.

        With `reduce` ("add", "min", "max", "inc", "dec", "and", "or" or "xor") it combines each element atomically
        with the one in the tensor.
        """
        _check_store(self.plan, reduce)
        (rank, mode), address = self._form(store=True), _buffer(address, self.plan)
        issued = self._instructions(origin, 0, store=True)
        text = (
            f"cp{'.reduce' * bool(reduce)}.async.bulk.tensor.{rank}d.global.shared::cta{f'.{reduce}' * bool(reduce)}"
            f"{mode}.bulk_group.L2::cache_hint [$1, {_vectors(issued[0], 3)[0]}], [$0], $2;"
        )
        fence_proxy_async()
        sync_warp()
        with elect_one():
            for offset, coords, _ in issued:
                ptx(text, address + offset, self._pointer(), Int64(policy), *coords)
            ptx("cp.async.bulk.commit_group;")

    def _pointer(self) -> Value:
        if self._in_memory:
            return Int64(self._descriptor)
        return Int64(dsl_maps.TensorMap(self._descriptor).get_ptr().toint())

    def _form(self, store: bool) -> tuple[int, str]:
        """The instruction's number of dimensions, and the qualifier of its mode."""
        plan = self.plan
        is_im2col = isinstance(plan, Im2colPlan)
        for violation in direction_violations(
            plan.descriptor if is_im2col and plan._is_static else plan._fields, store
        ):
            raise violation.error()
        if is_im2col:
            return plan.spatial_rank + 2, ".im2col_no_offs" if store else ".im2col"
        if isinstance(plan, GatherPlan):
            return 2, ".tile::scatter4" if store else ".tile::gather4"
        return len(plan.box_dim), ""

    def _instructions(self, origin: Sequence[Any], part: Value, store: bool = False) -> list[Operands]:
        """Those that multicast rank `part` issues."""
        if isinstance(self.plan, Im2colPlan):
            return _im2col.instructions(self.plan, self._walks, origin, part, store)
        if isinstance(self.plan, GatherPlan):
            return _instructions.four_rows(self.plan, origin, part)
        return _instructions.tiled(self.plan, origin, part)


def _walks(plan: Any, extents: Any) -> tuple[Walk, ...]:
    return _im2col.walks(extents_for(plan, extents)) if isinstance(plan, Im2colPlan) else ()


def _vectors(instruction: Operands, first: int) -> tuple[str, str]:
    """The PTX of the coordinates, and of any im2col offsets with their comma, as operands from `$first` on."""
    count, taps = len(instruction.coords), len(instruction.offsets)
    return operands(first, count), f", {operands(first + count, taps)}" if taps else ""


def _check_architecture(plan: Any) -> None:
    is_gather, arch = isinstance(plan, GatherPlan), architecture()
    if (is_gather or format_of(plan.dtype).bits < 8) and arch.startswith("sm_9"):
        feature = "gather or scatter rows" if is_gather else f"move the packed type {plan.dtype}"
        raise TmaError("architecture", arch, f"the TMA of {arch} cannot {feature}.", "It needs Blackwell (sm_100).")


def _buffer(place: Any, plan: Any) -> Value:
    if isinstance(place, SharedTile):
        # A tile of any one-byte type can hold packed values that have a byte each.
        has_type = place.dtype == plan.dtype or (format_of(plan.dtype).has_gaps and place.element_bytes == 1)
        if not has_type or place.layout != plan.smem or place.address is None:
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
    if isinstance(plan, GatherPlan):
        raise TmaError("reduction", reduce, "a scatter of four rows cannot reduce.", "Reduce one row at a time, tiled.")
    if reduce not in _REDUCTIONS:
        raise TmaError(
            "reduction", reduce, f"TMA has no reduction {reduce!r}.", f"Use one of {', '.join(_REDUCTIONS)}."
        )
    dtype = plan._fields.dtype
    if dtype not in _REDUCTIONS[reduce] or (dtype != plan.dtype and reduce not in ("and", "or", "xor")):
        problem = f"TMA cannot {reduce} {plan.dtype} elements through a descriptor of {dtype}."
        raise TmaError("reduction", dtype, problem, f"Plan one of {', '.join(_REDUCTIONS[reduce])}, as itself.")


def wait_for_stores(pending: int = 0) -> None:
    """Waits until all but this warp's last `pending` stores have read their tiles, which every lane may then reuse."""
    ptx(f"cp.async.bulk.wait_group.read {pending};")
    sync_warp()
