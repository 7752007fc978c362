"""Where tensor cores find matrix elements: in a warp's registers, and in shared memory."""

import functools
from typing import NamedTuple

import numpy as np

from cutekit.sim import _floats
from cutekit.sim._cta import Cta
from cutekit.sim._values import LANES, UNSIGNED, Array, Type, Value, stack
from cutekit.tensormap._formats import SWIZZLES
from cutekit.tensormap._transfer import CHUNK

K_BYTES = 32  # the depth of one wgmma or tcgen05.mma
_PADDED = {"e2m1": 4, "e2m3": 6, "e3m2": 6}  # In shared memory, each 16 of these are packed into a chunk.


def numbers(patterns: Array, kind: Type) -> Array:
    """Operand elements as floats, or as int32."""
    if kind.name == "e2m1":  # One to a byte, unlike e2m1x2.
        return _floats.table("e2m1").take(patterns)
    return _floats.decode(patterns, kind.element) if kind.is_float else patterns.view(kind.dtype).astype(np.int32)


def widen(chunks: Array, bits: int) -> Array:
    """A byte for each element, from chunks of 16 bytes that each start with 16 elements of 4 or 6 bits."""
    packed = np.unpackbits(chunks.reshape(-1, CHUNK)[:, : 2 * bits], bitorder="little")
    return np.packbits(packed.reshape(-1, bits), axis=1, bitorder="little").ravel()


@functools.cache
def _positions(rows: int, columns: int, run: int, per_register: int) -> tuple[Array, Array]:
    """For each element of a fragment, by register and lane, its index in the row-major matrix; and the inverse.

    A fragment is made of tiles of 8 rows, in which the four lanes of a row hold `run` neighbours each. The tiles go
    down the matrix and then across.
    """
    tile, lane, k = np.ogrid[: rows * columns // (LANES * run), :LANES, :run]
    across, down = divmod(tile, rows // 8)
    index = (8 * down + lane // 4) * columns + (4 * across + lane % 4) * run + k
    index = index.reshape(-1, LANES, run // per_register, per_register).transpose(0, 2, 1, 3).ravel()
    return index, np.argsort(index)


class Fragment:
    """The layout of a matrix in registers. An accumulator's lanes hold pairs, and an operand's a register's worth."""

    def __init__(self, kind: Type, rows: int, columns: int, accumulator: bool = False) -> None:
        self._kind, self._shape = kind, (rows, columns)
        self._register = UNSIGNED[max(32, kind.bits)]
        per_register = 8 * self._register.itemsize // kind.bits
        self._order, self._inverse = _positions(rows, columns, 2 if accumulator else per_register, per_register)
        self.registers = rows * columns // (LANES * per_register)

    def matrix(self, values: list[Value]) -> Array:
        return numbers(stack(values, self._register).ravel(), self._kind).take(self._inverse).reshape(self._shape)

    def assign(self, regs: list[Value], targets: list[int], matrix: Array) -> None:
        elements = matrix.take(self._order)
        patterns = _floats.encode(elements, self._kind.name) if self._kind.is_float else elements
        for d, value in zip(targets, patterns.view(self._register).reshape(-1, LANES), strict=True):
            regs[d] = value


class SharedMatrix(NamedTuple):
    """An operand of `rows` by `row_bytes` that a descriptor points to. `swizzle` is a key of `SWIZZLES`."""

    descriptor: int
    swizzle: tuple[int, str]
    kind: Type
    k_major: bool
    rows: int
    first_row: int = 0
    row_bytes: int = K_BYTES

    def chunks(self, cta: Cta) -> Array:
        """The numbers of its 16-byte chunks, checked against the CTA's shared memory."""
        chunks, low, high = _chunks(self)
        cta.shared.check(low, high, False)
        return chunks

    def data(self, cta: Cta) -> Array:
        """The bytes of its chunks."""
        return cta.shared.cells(CHUNK).take(_chunks(self)[0]).view(np.uint8)

    def read(self, cta: Cta) -> Array:
        """Its values, as rows by K."""
        data = self.data(cta)
        values = numbers(widen(data, _PADDED[self.kind.name]) if self.kind.name in _PADDED else data, self.kind)
        return values.reshape(self.rows, -1) if self.k_major else values.reshape(-1, self.rows).T


@functools.lru_cache(maxsize=4096)
def _chunks(matrix: SharedMatrix) -> tuple[Array, int, int]:
    start, leading, stride = ((matrix.descriptor >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    span, atom = matrix.swizzle
    pitch = span or CHUNK
    if matrix.k_major:
        row, k = np.ogrid[matrix.first_row : matrix.first_row + matrix.rows, : matrix.row_bytes // CHUNK]
        address = row // 8 * stride + row % 8 * pitch + k * (CHUNK if span else leading)
    else:
        size = matrix.kind.bits // 8
        first, depth = matrix.first_row * size // CHUNK, 8 if atom == "16B" else 4
        k, piece = np.ogrid[: K_BYTES // size, first : first + -(-matrix.rows * size // CHUNK)]
        along_rows, along_k = (leading, stride) if span else (stride, leading)
        atoms, inner = divmod(piece * CHUNK, pitch)
        address = atoms * along_rows + inner + k // depth * along_k + k % depth * pitch
    address = (start + address).ravel()
    bits, base, shift = SWIZZLES[matrix.swizzle] or (0, 0, 0)
    address ^= address >> shift & (2**bits - 1) << base
    return address // CHUNK, int(address.min()), int(address.max()) + CHUNK
