"""A warp's loads and stores of 8×8 blocks, at `origin + step` in a shared tile or a global matrix."""

from collections.abc import Iterator, Sequence

from cutlass import Int32

from cutekit.device.ptx import Value, load_words, operands, pairs, ptx, store_words
from cutekit.device.ptx.pairs import Pair
from cutekit.device.sync import lane_index
from cutekit.device.tiles._fragment import MmaFragment, matrix_rows
from cutekit.device.tiles._global import GlobalTensor
from cutekit.device.tiles._layout import Step, evaluate
from cutekit.device.tiles._shared import SharedTile

Memory = SharedTile | GlobalTensor


def load_blocks(source: Memory, origin: Sequence[Value], steps: Sequence[Step], major: int) -> list[Pair]:
    """This lane's pair of each block, where pairs run along mode `major`. Zeros lie outside a global matrix."""
    if isinstance(source, SharedTile) and source.element_bytes == 2:
        words = []
        for count, form, address in _matrix_accesses(source, origin, steps, major):
            words += ptx(f"ldmatrix.{form} {operands(0, count)}, [${count}];", address, returns=[Int32] * count)
        return [[word] for word in words]
    if isinstance(source, GlobalTensor):
        steps = [(0 if source._repeats(0) else down, 0 if source._repeats(1) else right) for down, right in steps]
    space, kind, loaded = space_of(source), pairs.register_kind(source.dtype), {}
    for step in dict.fromkeys(steps):
        count, bits, places = _accesses(source, origin, step, major)
        values = [x for address, inside in places for x in load_words(space, address, count, kind, inside, bits)]
        loaded[step] = values if len(places) == 1 else pairs.join(values, source.dtype)
    return [loaded[step] for step in steps]


def store_blocks(
    target: Memory, origin: Sequence[Value], steps: Sequence[Step], major: int, held: Sequence[Pair]
) -> None:
    """The reverse of `load_blocks`. Nothing is written outside a global matrix."""
    if isinstance(target, SharedTile) and target.element_bytes == 2:
        words = (word for (word,) in held)
        for count, form, address in _matrix_accesses(target, origin, steps, major):
            ptx(f"stmatrix.{form} [$0], {operands(1, count)};", address, *(next(words) for _ in range(count)))
        return
    for step, pair in zip(steps, held, strict=True):
        _, bits, places = _accesses(target, origin, step, major)
        parts = [pair] if len(places) == 1 else [[element] for element in pairs.split(pair, target.dtype)]
        for (address, inside), part in zip(places, parts, strict=True):
            store_words(space_of(target), address, part, inside, bits)


def load_element(source: GlobalTensor, origin: Sequence[Value], step: Step = (0, 0)) -> Value:
    """One thread's own element, which must be inside the matrix, as `pairs.decode` gives it."""
    kind, bits = pairs.register_kind(source.dtype), 8 * source.element_bytes
    return pairs.decode(load_words("global", source._locate(origin, step)[0], 1, kind, bits=bits), source.dtype)[0]


def store_element(target: GlobalTensor, place: Sequence[Value], value: Value) -> None:
    """Rounds and stores one thread's own element, which must be inside the matrix."""
    word = pairs.encode([value, value], target.dtype)[:1]
    store_words("global", target._locate(place, (0, 0))[0], word, bits=8 * target.element_bytes)


def space_of(memory: Memory) -> str:
    """The state space, as PTX names it."""
    return "shared" if isinstance(memory, SharedTile) else "global"


def locate(memory: Memory, origin: Sequence[Value], step: Step) -> tuple[Value, Value]:
    """The address of element `origin + step`, and whether it may be accessed."""
    return (memory.address_near(origin, step), True) if isinstance(memory, SharedTile) else memory._locate(origin, step)


def _accesses(
    memory: Memory, origin: Sequence[Value], step: Step, major: int
) -> tuple[int, int, list[tuple[Value, Value]]]:
    """One access for a pair or one for each element: its registers, their bits, and each address with its guard."""
    size, (across, along) = memory.element_bytes, MmaFragment().lane_origin(lane_index())
    first = (origin[0] + across, origin[1] + along) if major == 1 else (origin[0] + along, origin[1] + across)
    together = memory.major == major and memory.alignment >= 2 * size
    steps = [step] if together else [step, (step[0] + 1 - major, step[1] + major)]
    places = [locate(memory, first, s) for s in steps]
    count = pairs.pair_registers(memory.dtype) if together else 1
    return count, 8 * size * (2 if together else 1) // count, places


def _matrix_accesses(
    tile: SharedTile, origin: Sequence[Value], steps: Sequence[Step], major: int
) -> Iterator[tuple[int, str, Value]]:
    """For each ldmatrix or stmatrix: how many blocks it moves, its qualifiers, and this lane's address."""
    lane, rest = lane_index(), list(steps)
    while rest:
        # Lane l gives the address of a row of block l / 8, which is simple when four blocks form a parallelogram.
        is_regular = len(rest) >= 4 and all(rest[0][i] + rest[3][i] == rest[1][i] + rest[2][i] for i in (0, 1))
        count = 4 if is_regular else min(len(rest), 2)
        down, right = evaluate(matrix_rows(tile.major, rest[:count]), lane, wraps=True)
        first = origin[0] + down, origin[1] + right
        form = f"sync.aligned.m8n8.x{count}{'.trans' * (major != tile.major)}.shared.b16"
        yield count, form, tile.address_near(first, rest[0])
        rest = rest[count:]
