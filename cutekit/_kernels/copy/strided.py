"""The copy for views that TMA cannot address: any strides, any alignment.

The target is cut into rows along its mode 0, and rows into chunks. Where rows are contiguous a chunk is an aligned 16
bytes, written with one store, and only the chunks at a row's ends are written element by element.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cutlass import Int32, Int64, cute

from cutekit._kernels.arguments import Arguments, example_arguments
from cutekit._kernels.copy.operands import Operands
from cutekit.device.ptx import Registers, Value, divide, load_words, operands, ptx, select, store_words, when
from cutekit.device.sync import pdl_launch_dependents, pdl_wait, thread_index

CHUNK = 16
CHUNK_BITS = 10  # a CTA copies 2^10 chunks
_THREADS = 256


class Mode(NamedTuple):
    """One mode of both tensors, with strides in bytes."""

    extent: Value
    source: Value
    target: Value


class Rows(NamedTuple):
    """The tensors' modes, and how chunks are dealt out.

    A CTA covers 2^`row_bits` rows. The low `run_bits` of a chunk's number in it count along a row, the next count rows,
    and the rest count along the row again.
    """

    modes: Sequence[Mode]
    count: Value
    source_bytes: Value  # from the source's first element to the end of its last
    target_bytes: Value
    run_bits: Value
    row_bits: Value
    ctas_across: Value
    ctas: Value


class _Chunk(NamedTuple):
    source: Value  # the address of the chunk's first element, which may lie before the row
    target: Value
    start: Value  # the chunk's elements from `start` up to `stop` are in the tensor
    stop: Value


@dataclass(frozen=True)
class StridedCopy:
    """Copies `rank` modes. `contiguous` says in which of the tensors mode 0 is."""

    itemsize: int
    rank: int
    contiguous: Literal["both", "target", "neither"]

    @property
    def width(self) -> int:
        """Elements in a chunk."""
        return 1 if self.contiguous == "neither" else CHUNK // self.itemsize

    def arguments(self) -> tuple[Any, ...]:
        modes = (Mode(Int32(0), Int64(0), Int64(0)),) * self.rank
        rows = Rows(modes, Int32(0), Int64(0), Int64(0), Int32(0), Int32(0), Int32(0), Int32(0))
        return example_arguments(Operands, (), rows)

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        (source, target), _, rows, _, stream = Arguments.of(Operands, arguments)
        self.kernel(source, target, rows).launch(
            grid=(rows.ctas, 1, 1), block=(_THREADS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, source: Int64, target: Int64, rows: Any) -> None:
        self._copy_chunks(source, target, rows)

    def _copy_chunks(self, source: Value, target: Value, rows: Rows) -> None:
        pdl_launch_dependents()
        cta = divide(cute.arch.block_idx()[0], rows.ctas_across)
        numbers = (thread_index() + n for n in range(0, 2**CHUNK_BITS, _THREADS))
        chunks = [self._locate(source, target, rows, cta, number) for number in numbers]
        pdl_wait()
        # Every load starts before the first is used, which keeps enough bytes in flight to fill the memory bus.
        if self.contiguous == "both":
            # A window has bytes beside the source's, which a target between its rows would be writing.
            end = source + rows.source_bytes
            end = select((target < end) & (source < target + rows.target_bytes), source, end)
            windows = [_load_window(chunk, source, end) for chunk in chunks]
            data = [self._from_window(chunk, *window) for chunk, window in zip(chunks, windows, strict=True)]
        else:
            elements = [self._load_elements(chunk, rows.modes[0].source) for chunk in chunks]
            data = list(map(self._pack, elements))
        for chunk, words in zip(chunks, data, strict=True):
            self._store(chunk, words)

    def _locate(self, source: Value, target: Value, rows: Rows, cta: Sequence[Value], number: Value) -> _Chunk:
        along, above = rows.modes[0], number >> rows.run_bits
        row = cta[0] << rows.row_bits | above & (Int32(1) << rows.row_bits) - 1
        column = above >> rows.row_bits << rows.run_bits | number & (Int32(1) << rows.run_bits) - 1
        column = column | cta[1] << CHUNK_BITS - rows.row_bits
        length = select(row < rows.count, along.extent, 0)
        for i, mode in enumerate(rows.modes[1:], 2):
            row, digit = (0, row) if i == self.rank else divide(row, mode.extent)
            source, target = source + Int64(digit) * mode.source, target + Int64(digit) * mode.target
        first = column * self.width - (Int32(target) & self.width * self.itemsize - 1) // self.itemsize
        steps = {"both": (self.itemsize,) * 2, "target": (along.source, self.itemsize), "neither": along[1:]}
        source_step, target_step = steps[self.contiguous]
        start, stop = select(first < 0, -first, 0), length - first
        return _Chunk(source + Int64(first) * source_step, target + Int64(first) * target_step, start, stop)

    def _from_window(self, chunk: _Chunk, words: Sequence[Value], is_loaded: Value) -> list[Value]:
        """The chunk's bytes, shifted down out of the 32 aligned ones that hold them."""
        offset = Int32(chunk.source) & CHUNK - 1
        for step in (2, 1):
            if 4 * step >= self.itemsize:
                words = [select(offset & 4 * step != 0, b, a) for a, b in zip(words, words[step:], strict=False)]
        if self.itemsize < 4:
            text = "shf.r.wrap.b32 $0, $1, $2, $3;"
            words = [ptx(text, *words[i : i + 2], 8 * offset, returns=[Int32])[0] for i in range(4)]
        data = Registers(4, Int32, fill=None)
        data.assign(words[:4])
        with when(~is_loaded):
            data.assign(self._pack(self._load_elements(chunk, self.itemsize)))
        return list(data)

    def _load_elements(self, chunk: _Chunk, step: Value) -> list[Value]:
        """A word for each element, or two for one of 8 bytes. Those outside the tensor are 0."""
        count = max(1, self.itemsize // 4)
        text = f"@${count + 1} ld.global.{self._element_type} {operands(0, count)}, [${count}];"
        return [
            word
            for i in range(self.width)
            for word in ptx(text, chunk.source + i * step, _holds(chunk, i), updates=[Int32(0)] * count)
        ]

    def _pack(self, elements: Sequence[Value]) -> list[Value]:
        n = max(1, 4 // self.itemsize)
        groups = (elements[i : i + n] for i in range(0, len(elements), n))
        return [sum(element << 8 * self.itemsize * k for k, element in enumerate(group)) for group in groups]

    def _store(self, chunk: _Chunk, words: Sequence[Value]) -> None:
        if self.width == 1:
            self._store_elements(chunk, words)
            return
        is_whole = (chunk.start == 0) & (chunk.stop >= self.width)
        with when(is_whole):
            store_words("global", chunk.target, words)
        with when(~is_whole & (chunk.stop > chunk.start)):
            self._store_elements(chunk, words)

    def _store_elements(self, chunk: _Chunk, words: Sequence[Value]) -> None:
        count = max(1, self.itemsize // 4)
        text = f"@$1 st.global.{self._element_type} [$0], {operands(2, count)};"
        for i in range(self.width):
            word, byte = divmod(i * self.itemsize, 4)
            element = [part >> 8 * byte for part in words[word : word + count]]
            ptx(text, chunk.target + i * self.itemsize, _holds(chunk, i), *element)

    @property
    def _element_type(self) -> str:
        return "v2.u32" if self.itemsize == 8 else f"u{8 * self.itemsize}"


def _load_window(chunk: _Chunk, low: Value, high: Value) -> tuple[list[Value], Value]:
    """The 32 aligned bytes around a chunk's source, unless that would read before `low` or from `high` on."""
    start, is_shifted = chunk.source & -CHUNK, Int32(chunk.source) & CHUNK - 1 != 0
    is_needed = chunk.stop > chunk.start
    is_safe = (start >= low) & (start + 2 * CHUNK <= high)
    words = load_words("global", start, 4, Int32, is_needed & is_safe)
    words += load_words("global", start + CHUNK, 4, Int32, is_needed & is_safe & is_shifted)
    return words, is_safe | ~is_needed


def _holds(chunk: _Chunk, element: int) -> Value:
    return (chunk.start <= element) & (chunk.stop > element)
