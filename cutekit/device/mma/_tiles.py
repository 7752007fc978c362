"""A matrix product on tiles, by whichever tensor-core instruction suits their types, sizes and places."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cutlass import Float64, Int32

from cutekit.device.mma._wgmma import WGMMA_ROWS, wait_for_wgmma, wgmma
from cutekit.device.ptx import ELEMENT_BYTES, PTX_TYPES, Registers, Value, architecture, operands, pairs, ptx
from cutekit.device.ptx.pairs import Pair
from cutekit.device.sync import warp_index
from cutekit.device.tiles import STRIP, RegisterTile, SharedTile, Step, check_operand, load_blocks

Operand = SharedTile | RegisterTile

_PROMOTED_REGISTERS = 192  # for the sums and one strip's fresh FP8 products


def mma(c: RegisterTile, a: Operand, b: Operand, *, tf32: bool | None = None, wait: bool = True) -> None:
    """`c += a @ b`, called by all the warps that hold `c`, which is float32 or float64. `a` and `b` have any types.

    float32 operands are multiplied exactly and summed in float64, unless `tf32`, which by default follows
    `torch.backends.cuda.matmul.fp32_precision`. With `wait=False` the product may still be running, and reading `a`
    and `b`, until `wait_for_mma`.
    """
    _check(c, a, b)
    if c.major == 0:
        c, a, b = c.T, b.T, a.T
    if not _suits_wgmma(c, a, b):
        _by_warps(c, a, b.T, _instruction(c, a, b, torch_allows_tf32() if tf32 is None else tf32))
        return
    assert isinstance(a, SharedTile) and isinstance(b, SharedTile)
    first_row = (warp_index() >> 2) % (c.warps[0] // 4) * WGMMA_ROWS if c.warps[0] > 4 else 0
    for strip, sums in enumerate(_strips(c)):
        row = first_row + strip * STRIP * c.warps[0]
        if a.element_bytes == 2:
            wgmma(sums, a, b.T, row)
        else:  # FP8 wgmma keeps about 13 bits, so its products are added up outside it.
            fresh = Registers(len(sums))
            wgmma(fresh, a, b.T, row, accumulate=False)
            wait_for_wgmma(fresh, sums)
            sums.assign([total + part for total, part in zip(sums, fresh, strict=True)])
    c._unfinished.add("mma")
    if wait:
        wait_for_mma(c)


def wait_for_mma(c: RegisterTile, pending: int = 0) -> None:
    """Waits for all but the last `pending` products into `c`. It may be read once none is pending."""
    c = c if c.major == 1 else c.T
    if _is_held_by_warpgroups(c):
        wait_for_wgmma(*(() if pending else _strips(c)), pending=pending * len(_strips(c)))
    if not pending:
        c._unfinished.clear()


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
    return fits and architecture() == "sm_90a"


def _suits_wgmma(c: RegisterTile, a: Operand, b: Operand) -> bool:
    if not (isinstance(a, SharedTile) and isinstance(b, SharedTile) and _is_held_by_warpgroups(c)):
        return False
    if a.element_bytes == b.element_bytes == 1:
        return (a.major, b.major) == (1, 0) and len(c._registers) + c.shape[1] // 2 <= _PROMOTED_REGISTERS
    return a.dtype == b.dtype and a.element_bytes == 2 and a.shape[1] % 16 == 0


def _strips(c: RegisterTile) -> list[Registers]:
    count = c.shape[1] // 2
    return [c._registers.part(start, start + count) for start in range(0, len(c._registers), count)]


class _Instruction(NamedTuple):
    """An mma.sync that is `depth` deep. `prepare` turns a lane's pairs along that depth into its two registers.

    The hardware's order of K differs from the pairs' in all but 16-bit types, but it differs alike for A and B.
    """

    types: str
    depth: int
    prepare: Callable[[Sequence[Pair], str], Sequence[Value]]


def _instruction(c: RegisterTile, a: Operand, b: Operand, tf32: bool) -> _Instruction:
    sizes, k = {ELEMENT_BYTES[a.dtype], ELEMENT_BYTES[b.dtype]}, a.shape[1]
    if c.dtype == "float64" or 8 in sizes or 4 in sizes and not tf32:
        return _Instruction("f64.f64.f64.f64", 8, _as_float64)
    types = f"f32.{PTX_TYPES[a.dtype]}.{PTX_TYPES[b.dtype]}.f32"
    if sizes == {1} and k % 32 == 0:
        return _Instruction(types, 32, _as_bytes)
    if sizes == {2} and a.dtype == b.dtype and k % 16 == 0:
        return _Instruction(types, 16, lambda held, _: [word for (word,) in held])
    return _Instruction("f32.tf32.tf32.f32", 8, _as_tf32)  # which holds every narrower type exactly


def _as_bytes(held: Sequence[Pair], _: str) -> list[Value]:
    return [pairs.permute(held[i][0], held[i + 1][0], 0x5410) for i in (0, 2)]


def _as_float64(held: Sequence[Pair], dtype: str) -> list[Value]:
    return [Float64(x) for x in pairs.decode(held[0], dtype)]


def _as_tf32(held: Sequence[Pair], dtype: str) -> list[Value]:
    return [ptx("cvt.rn.tf32.f32 $0, $1;", x, returns=[Int32])[0] for x in pairs.decode(held[0], dtype)]


def _by_warps(c: RegisterTile, a: Operand, b: Operand, instruction: _Instruction) -> None:
    """`c += a @ b.T`, each warp on its own."""
    sums = c.to("float64") if instruction.types.startswith("f64") else c
    totals = dict(zip(c._steps, sums._read(c._steps, 1), strict=True))
    rows, columns = (sorted(set(starts)) for starts in zip(*c._steps, strict=True))
    name = f"mma.sync.aligned.m16n8k{instruction.depth}.row.col.{instruction.types}"
    text = f"{name} {operands(0, 4)}, {operands(4, 4)}, {operands(8, 2)}, {operands(0, 4)};"
    first_row, first_column = c._origin()
    for k in range(0, a.shape[1], instruction.depth):
        depths = range(k, k + instruction.depth, 8)
        right = _fragments(b, first_column, [(n, d) for n in columns for d in depths], instruction)
        for top in rows[::2]:
            left = _fragments(a, first_row, [(top + half, d) for d in depths for half in (0, 8)], instruction)
            inputs = [word for words in zip(left[top], left[top + 8], strict=True) for word in words]
            for n in columns:
                results = ptx(text, *inputs, *right[n], updates=[*totals[top, n], *totals[top + 8, n]])
                totals[top, n], totals[top + 8, n] = results[:2], results[2:]
    c._write([pairs.encode(pair, c.dtype) for pair in totals.values()])


def _fragments(x: Operand, start: Value, steps: list[Step], instruction: _Instruction) -> dict[int, Sequence[Value]]:
    """The instruction's two registers for each run of 8 rows in `steps`."""
    held = x._read(steps, 1) if isinstance(x, RegisterTile) else load_blocks(x, (start, 0), steps, 1)
    by_row: dict[int, list[Pair]] = {}
    for (row, _), pair in zip(steps, held, strict=True):
        by_row.setdefault(row, []).append(pair)
    return {row: instruction.prepare(along_k, x.dtype) for row, along_k in by_row.items()}
