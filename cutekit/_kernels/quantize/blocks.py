"""The kernel that quantises to a block-scaled format. It loads its tile as the FP8 kernel does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int64

from cutekit._kernels.quantize import formats
from cutekit._kernels.quantize.formats import ATOM_BYTES, ATOM_COLUMNS, BLOCK, FP4, MX_SCALE
from cutekit._kernels.quantize.kernel import Operands, Place, Quantize, QuantizeParams, across_lanes
from cutekit.device.epilogue import Matrix, Strides
from cutekit.device.ptx import Value, load_words, pairs, ptx, select, store_words
from cutekit.device.sync import WARP, thread_index


@dataclass(frozen=True)
class QuantizeBlocks(Quantize):
    """Each of a thread's runs lies in one block. The strides are those of `x`, `q`, `scale` and `tensor_scale`.

    NVFP4 reads `tensor_scale` or, in the phase "apply", derives it from `maxima` and writes it. If `blocked`, the
    scales' row stride is that from one row of atoms to the next, and the grid also covers their padding.
    """

    scale_type: str = MX_SCALE
    blocked: bool = False
    rounds_up: bool = False

    @property
    def _counts(self) -> tuple[int, int]:
        return len(Operands._fields), 4

    def _group(self, row: int, column: int) -> int:
        return row * self.tiling.runs + column // (self.tiling.threads[1] * self.tiling.run)

    def _row(self, index: Value) -> Value:
        """Rows whose blocked scales are neighbours go to neighbouring lanes, which then store whole sectors."""
        if not self.blocked or self.tiling.height > 1:
            return index
        return index & -128 | (index & 3) << 5 | index >> 2 & 31

    def _convert_tile(self, at: Operands, params: QuantizeParams) -> None:
        tiling, block = self.tiling, BLOCK[self.scale_type]
        words, place = self._load_tile(at.x, params)
        (row, column), left, per_byte = place.first, place.left, 1 + (self.target == FP4)
        second_level = () if self.scale_type == MX_SCALE else self._tensor_scale(at, params.strides[3], place)
        held = {where: (word.bits, i) for word in words for i, where in enumerate(word.places)}
        out = Matrix(at.q, params.strides[1]._replace(column=0)).address_of(row, 0, place.batch)
        out += Int64(column >> per_byte - 1)
        scales = self._scale_address(at.scale, params.strides[2], place)
        lane_step = WARP // tiling.lanes_across if tiling.along == 0 else 1
        leads = column & block - 1 == 0
        for (down, across), largest in zip(self._run_starts(), self._largest(words), strict=True):
            largest = across_lanes(largest, block // tiling.run, lane_step)
            if second_level:
                code, factor = formats.nv_scale(largest, *second_level)
            else:
                code, factor = formats.mx_scale(largest, self.target, self.rounds_up)
            inside = (left[0] > down) & (left[1] > across)
            if self.blocked:
                address = scales + (formats.offset_in_atom(down, 0) + across // (block * ATOM_COLUMNS) * ATOM_BYTES)
                in_atom = (column & -block * ATOM_COLUMNS) + across < params.columns
                store_words("global", address, [select(inside, code, 0)], leads & in_atom, bits=8)
            else:
                address = scales + Int64(down) * params.strides[2].row + across // block
                store_words("global", address, [code], leads & inside, bits=8)
            elements = (held[down, across + i] for i in range(tiling.run))
            packed = formats.encode([pairs.decode([bits], self.source)[i] for bits, i in elements], factor, self.target)
            address = out + Int64(down) * params.strides[1].row + across // per_byte
            store_words("global", address, packed, inside)

    def _scale_address(self, scales: Value, strides: Strides, place: Place) -> Value:
        """That of this thread's first block."""
        row, column = place.first[0], place.first[1] >> BLOCK[self.scale_type].bit_length() - 1
        matrix = Matrix(scales, strides._replace(column=0))
        if not self.blocked:
            return matrix.address_of(row, 0, place.batch) + Int64(column)
        within = Int64(column >> 2) * ATOM_BYTES + Int64(formats.offset_in_atom(row, column))
        return matrix.address_of(row >> 7, 0, place.batch) + within

    def _tensor_scale(self, at: Operands, strides: Strides, place: Place) -> Sequence[Any]:
        """The second-level scale and its reciprocal."""
        if self.phase == "apply":
            scale = formats.tensor_scale_for(load_words("global", at.maxima, 1)[0])
            is_first = (thread_index() | place.tile[0] | place.tile[1] | place.batch[0] | place.batch[1]) == 0
            store_words("global", at.tensor_scale, [scale], is_first)
        else:
            (scale,) = load_words("global", Matrix(at.tensor_scale, strides).address_of(0, 0, place.batch), 1)
        return scale, ptx("rcp.rn.f32 $0, $1;", scale, returns=[Float32])[0]
