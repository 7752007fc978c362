"""A matrix product on tiles by `mma.sync`, which each warp runs on its own and which takes any types."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cutlass import Float64, Int32

from cutekit.device.ptx import ELEMENT_BYTES, PTX_TYPES, Value, operands, pairs, ptx
from cutekit.device.ptx.pairs import Pair
from cutekit.device.tiles import RegisterTile, SharedTile, Step, load_blocks

Operand = SharedTile | RegisterTile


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


def multiply_by_warps(c: RegisterTile, a: Operand, b: Operand, tf32: bool) -> None:
    """`c += a @ b.T`."""
    instruction = _instruction(c, a, b, tf32)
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
