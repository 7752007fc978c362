"""The kernel that puts 8-bit scales into the blocked layout, with zeros as its padding."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cutlass import Int32, Int64, Uint32, cute

from cutekit._kernels.arguments import Arguments, example_arguments
from cutekit._kernels.gemm.groups import GroupSchedule, Scan
from cutekit._kernels.quantize.formats import ATOM_BYTES, ATOM_COLUMNS, ATOM_ROWS, offset_in_atom
from cutekit.device.epilogue import Matrix, Strides
from cutekit.device.ptx import Value, load_words, store_words
from cutekit.device.scheduler import FastDivmod
from cutekit.device.sync import pdl_launch_dependents, pdl_wait, thread_index

ATOMS_PER_CTA = 8  # along K, so that a thread reads a whole sector of a row


class Operands(NamedTuple):
    """With `offsets`, each group of rows begins a new row of atoms. `gather` has the source of each row."""

    scale: Any
    out: Any = None
    offsets: Any = None
    gather: Any = None


class ReblockParams(NamedTuple):
    """A blocked source's row stride is that from one row of atoms to the next."""

    source: Strides
    gather: Strides
    source_rows: Value
    columns: Value
    groups: GroupSchedule  # whose limit is the number of rows
    across: FastDivmod  # CTAs in a row of atoms
    down: FastDivmod  # rows of atoms in a matrix of the result
    ctas: Value


@dataclass(frozen=True)
class Reblock:
    """A thread takes one row, of which it loads single "bytes" or whole "words", unless the source is "blocked"."""

    source: Literal["bytes", "words", "blocked"]
    has_groups: bool = False
    index_bytes: int = 0

    def arguments(self) -> tuple[Any, ...]:
        """Examples of the run-time arguments."""
        count, strides, divisor = Int32(0), Strides.example(), FastDivmod.example()
        params = ReblockParams(strides, strides, count, count, GroupSchedule.example(), divisor, divisor, count)
        return example_arguments(Operands, (), params)

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        addresses, _, params, _, stream = Arguments.of(Operands, arguments)
        self.kernel(tuple(addresses), params).launch(
            grid=(params.ctas, 1, 1), block=(ATOM_ROWS, 1, 1), use_pdl=True, stream=stream
        )

    @cute.kernel
    def kernel(self, addresses: Any, params: Any) -> None:
        self._move_atoms(Operands(*addresses), params)

    kernel.set_name_prefix("cutekit_to_blocked", remove_cutlass_symbol=True, keep_mangled_name=False)

    def _move_atoms(self, at: Operands, params: ReblockParams) -> None:
        pdl_launch_dependents()
        atom_row, part = params.across.divmod(cute.arch.block_idx()[0])
        batch, own_row = params.down.divmod(atom_row)
        pdl_wait()
        row, exists = self._source_row(at, params, own_row, batch)
        source, first = Matrix(at.scale, params.source), part * ATOMS_PER_CTA
        words = [self._load(source, row, first + i, batch, exists, params.columns) for i in range(ATOMS_PER_CTA)]
        atoms = (params.columns + ATOM_COLUMNS - 1) // ATOM_COLUMNS
        start = at.out + (Int64(atom_row) * Int64(atoms) + Int64(first)) * ATOM_BYTES + Int64(4 * thread_index())
        for i, word in enumerate(words):
            store_words("global", start + i * ATOM_BYTES, [word], first + i < atoms)

    def _source_row(self, at: Operands, params: ReblockParams, atom_row: Value, batch: Value) -> tuple[Value, Value]:
        """The row whose scales are this thread's word of each atom, and whether there is one."""
        start, end, exists = 0, params.groups.limit, True
        if self.has_groups:
            exists, _, start, end, atom_row = Scan.start(ATOM_ROWS, params.groups, at.offsets).locate(atom_row)
        row = start + atom_row * ATOM_ROWS + ((thread_index() & 3) << 5 | thread_index() >> 2)
        exists = (row < end) & exists
        if not self.index_bytes:
            return row, exists
        address = Matrix(at.gather, params.gather).address_of(row, 0, (batch, 0))
        row, *high = load_words("global", address, self.index_bytes // 4, Int32, exists)
        exists &= Uint32(row) < Uint32(params.source_rows)
        return row, exists & (high[0] == 0) if high else exists

    def _load(self, source: Matrix, row: Value, atom: Value, batch: Value, exists: Value, columns: Value) -> Value:
        column = atom * ATOM_COLUMNS
        if self.source == "bytes":
            places = [(source.address_of(row, column + i, (batch, 0)), column + i < columns) for i in range(4)]
            loaded = [load_words("global", address, 1, Int32, exists & inside, 8)[0] for address, inside in places]
            return sum(byte << 8 * i for i, byte in enumerate(loaded))
        if self.source == "words":
            address = source.address_of(row, column, (batch, 0))
        else:
            address = source.address_of(row >> 7, 0, (batch, 0)) + Int64(atom) * ATOM_BYTES
            address += Int64(offset_in_atom(row, 0))
        return load_words("global", address, 1, Int32, exists & (column < columns))[0]
