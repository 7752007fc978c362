"""A matrix product on tiles, by whichever tensor-core instruction suits their types, sizes and places."""

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

from cutlass._mlir import ir

from cutekit._architectures import family_of
from cutekit.device.mma._accumulators import mma_rows
from cutekit.device.mma._warps import Operand, multiply_by_warps
from cutekit.device.mma._wgmma import WGMMA_ROWS, hold_schedule, wait_for_wgmma, wgmma
from cutekit.device.ptx import ELEMENT_BYTES, Registers, Value, architecture, check_at_loop_end
from cutekit.device.sync import current_block, warp_index
from cutekit.device.tiles import STRIP, RegisterTile, SharedTile, check_operand, where

_PROMOTED_REGISTERS = 192  # for the accumulators and one strip's fresh FP8 products


@dataclass(eq=False)
class _Running:
    """The products into `tile` that have not been waited for, and the register tiles that they read.

    wgmma groups finish in order, so a wait need not cover the `later` ones that follow in the same straight `code`.
    Such products are then `overlapped`: the program means to do other work before it waits for them.
    """

    tile: RegisterTile
    code: Any = None
    later: int = 0
    overlapped: bool = False
    sources: list[RegisterTile] = field(default_factory=list)


_running: weakref.WeakSet[_Running] = weakref.WeakSet()


def mma(
    c: RegisterTile, a: Operand, b: Operand, *, tf32: bool | None = None, wait: bool = True, accumulate: Value = True
) -> None:
    """`c += a @ b`, called by all the warps that hold `c`, which is float32 or float64. `a` and `b` have any types.

    Unless `accumulate`, which may be known only at run time, it is `c = a @ b`. float32 operands are multiplied
    exactly and summed in float64, unless `tf32`, which by default follows `torch.backends.cuda.matmul.fp32_precision`.
    With `wait=False` the product may still be running, and reading `a` and `b`, until `wait_for_mma`.
    """
    _check(c, a, b)
    if c.major == 0:
        c, a, b = c.T, b.T, a.T
    if any(c._overlaps(slots) and slots != tuple(c._slots) for slots in c._cells.writing):
        raise ValueError(f"An mma into another slice may still be writing part of {c}. Call wait_for_mma on it first.")
    c._reads += accumulate is not False
    if _suits_wgmma(c, a, b):
        _by_wgmma(c, a, b.T, accumulate)  # type: ignore[arg-type]
    elif not _by_tcgen05(c, a, b.T, accumulate, wait):
        if not c._has_blocks:
            raise TypeError(
                f"mma cannot add these operands into {c}. Give it an MmaFragment, and a shape of 16×8 or more."
            )
        if current_block().uses_tensor_memory:
            wait_for_mma(c)
        if accumulate is not True:
            c.assign(0.0 if accumulate is False else where(accumulate, c, 0.0))
        multiply_by_warps(c, a, b.T, torch_allows_tf32() if tf32 is None else tf32)
        return
    if wait and c._cells.writing:
        wait_for_mma(c)


def wait_for_mma(c: RegisterTile, pending: int = 0) -> None:
    """Waits for all but the last `pending` products into `c`. It may be read once none is pending.

    Products into other tiles that were started after those may keep running.
    """
    if not isinstance(c, RegisterTile) or not isinstance(pending, int) or pending < 0:
        raise TypeError(f"wait_for_mma takes a RegisterTile and a Python integer from 0, not {c} and {pending!r}.")
    c = c if c.major == 1 else c.T
    if not pending:
        check_at_loop_end(c._cells, None)  # What follows in a loop is safe from its previous iteration.
    products = {slots: product for slots, product in c._cells.writing.items() if c._overlaps(slots)}
    if current_block().uses_tensor_memory:
        if mma_rows(c):  # In a loop, the product that this waits for may be traced later.
            current_block().accumulators.slot_of(c)
        for slot in (slot for slots, slot in c._cells.tensor_memory.items() if c._overlaps(slots)):
            slot.wait(pending) if pending else slot.drain()
    elif products or _is_held_by_warpgroups(c):
        code, tiles = ir.InsertionPoint.current.block, [product.tile for product in products.values()] or [c]
        later = min((product.later * (product.code == code) for product in products.values()), default=0)
        if not pending and any(product.overlapped for product in products.values()):
            hold_schedule()
        for other in _running:
            other.overlapped |= other.code == code and other.later < later
        strips = [registers for tile in tiles for registers in _strips(tile)]
        wait_for_wgmma(*(() if pending else strips), pending=pending * len(_strips(tiles[0])) + later)
    for slots, product in products.items() if not pending else ():
        del c._cells.writing[slots]
        for source in product.sources:
            source._cells.reading.discard((product, tuple(source._slots)))


def torch_allows_tf32() -> bool:
    """Whether the program has let torch's own float32 products use TF32."""
    torch = sys.modules.get("torch")  # A program that has not imported torch has not changed its settings.
    return torch is not None and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _check(c: RegisterTile, a: Operand, b: Operand) -> None:
    if not isinstance(c, RegisterTile) or c.dtype not in ("float32", "float64"):
        what = c if isinstance(c, RegisterTile) else f"a {type(c).__name__}"
        raise TypeError(f"mma cannot add into {what}. Use a RegisterTile of float32 or float64, and convert it after.")
    for x in (a, b):
        check_operand(x, Operand, "mma")
        if x.dtype not in ELEMENT_BYTES or isinstance(x, RegisterTile) and not x._has_blocks:
            raise TypeError(f"mma cannot multiply {x}. Pass floating tiles, which in registers have an MmaFragment.")
    if (a.shape[0], b.shape[1]) != c.shape or a.shape[1] != b.shape[0]:
        raise ValueError(
            f"mma cannot add {a.shape} @ {b.shape} to {c.shape}. Pass (M, K), (K, N) and (M, N); .T transposes a tile."
        )
    if a.shape[1] % 8:
        raise ValueError(f"mma cannot take a K of {a.shape[1]}. Use a multiple of 8; copy pads with zeros.")
    for name, x, mode in (("a", a, 0), ("b", b, 1)):
        wanted = (c.warps[0], 1) if mode == 0 else (1, c.warps[1])
        if isinstance(x, RegisterTile) and (x.warps != wanted or x.major != c.major and wanted != (1, 1)):
            raise ValueError(
                f"The warps that hold a part of c = {c} do not hold the part of {name} = {x} that it needs. "
                f"Make {name} with warps={wanted}, transposed only if c is, or put it in a shared tile."
            )


def _is_held_by_warpgroups(c: RegisterTile) -> bool:
    fits = c.dtype == "float32" and c.warps[0] % 4 == 0 and c.warps[1] == 1 and c.shape[1] <= 256
    return fits and c._has_blocks and family_of(architecture()) == "sm90"


def _is_native(a: Operand, b: Operand) -> bool:
    """Whether the asynchronous tensor cores take these types and this K."""
    if not isinstance(b, SharedTile):
        return False
    if isinstance(a, SharedTile) and a.element_bytes == b.element_bytes == 1:
        return (a.major, b.major) == (1, 0)
    return a.dtype == b.dtype and b.element_bytes == 2 and a.shape[1] % 16 == 0


def _suits_wgmma(c: RegisterTile, a: Operand, b: Operand) -> bool:
    has_room = ELEMENT_BYTES[a.dtype] == 2 or len(c.offsets) + c.shape[1] // 2 <= _PROMOTED_REGISTERS
    return _is_held_by_warpgroups(c) and _is_native(a, b) and has_room


def _strips(tile: RegisterTile) -> list[Registers]:
    registers, strips = tile.registers, tile.shape[0] // (STRIP * tile.warps[0])
    count = len(registers) // strips
    return [registers.part(start, start + count) for start in range(0, len(registers), count)]


def _started(c: RegisterTile) -> _Running:
    product = c._cells.writing.setdefault(tuple(c._slots), _Running(c))
    product.code, product.later = ir.InsertionPoint.current.block, 0
    _running.add(product)
    return product


def _by_wgmma(c: RegisterTile, a: Operand, b: SharedTile, accumulate: Value) -> None:
    """Starts `c += a @ b.T`."""
    first_row = (warp_index() >> 2) % (c.warps[0] // 4) * WGMMA_ROWS if c.warps[0] > 4 else 0
    if isinstance(a, RegisterTile):
        a._check_finished()
    if b.element_bytes == 1 and accumulate is not True:
        wait_for_mma(c)
        c.assign(where(accumulate, c, 0.0))
    strips = _strips(c)
    lefts: list[Any] = _strips(a) if isinstance(a, RegisterTile) else [a] * len(strips)
    for strip, (sums, left) in enumerate(zip(strips, lefts, strict=True)):
        row = first_row + strip * STRIP * c.warps[0]
        if b.element_bytes == 2:
            wgmma(sums, left, b, row, accumulate)
        else:  # FP8 wgmma keeps about 13 bits, so its products are added up outside it.
            fresh = Registers(len(sums), fill=None)
            wgmma(fresh, left, b, row, accumulate=False)
            wait_for_wgmma(fresh, sums)
            sums.assign([total + part for total, part in zip(sums, fresh, strict=True)])
    for other in _running:
        other.later += len(strips) * (other.code == ir.InsertionPoint.current.block)
    product = _started(c)
    if isinstance(a, RegisterTile):
        product.sources.append(a)
        a._cells.reading.add((product, tuple(a._slots)))


def _by_tcgen05(c: RegisterTile, a: Operand, b: Operand, accumulate: Value, wait: bool) -> bool:
    """Starts `c += a @ b.T` and returns True, if the operands suit tcgen05 and tensor memory has room."""
    accumulators = current_block().accumulators
    if accumulators is None or not (isinstance(a, SharedTile) and _is_native(a, b.T) and mma_rows(c)):
        return False
    is_fp8 = a.element_bytes == 1
    target = c.like() if is_fp8 else c  # As on Hopper, FP8 products are added up in float32.
    is_brief = is_fp8 or wait and not c._cells.writing
    slot = accumulators.shared_slot(target) if is_brief else accumulators.slot_of(c)
    if not accumulators.reserve(slot):
        return False
    if is_brief:  # In a loop, a product that is traced later may have left the tile in tensor memory.
        wait_for_mma(c)
    slot.multiply(a, b, False if is_fp8 else accumulate)
    if is_brief:
        slot.drain()
    else:
        _started(c)
    if is_fp8:
        c.assign(where(accumulate, c, 0.0) + target)
    return True
