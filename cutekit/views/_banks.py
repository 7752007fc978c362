"""Shared-memory bank conflicts of layouts, and swizzles that remove them. `_wavefronts` has the model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutekit import layouts as L
from cutekit._algebra._arguments import LayoutLike, as_plain
from cutekit.core._layout import has_basis
from cutekit.core._tuples import as_int

from ._elements import BANK_BITS, BANKS, in_memory
from ._wavefronts import INACTIVE, WARP, bank_loads, check_op, phases

MAX_ACCESSES = 1 << 20


@dataclass(frozen=True, repr=False)
class BankConflicts:
    """How a set of accesses meets the banks. `ways` is 1 when there is no conflict."""

    ways: int  # the most words that one bank serves in one phase
    wavefronts: int  # passes through shared memory, over all warps and accesses
    ideal_wavefronts: int  # the same without conflicts
    access_bytes: int
    # The first phase with the most ways: its bank, the threads that meet there, and the first value that they access.
    bank: int
    threads: tuple[int, ...]
    value: int

    @property
    def conflict_free(self) -> bool:
        """Whether every phase takes one pass."""
        return self.ways == 1

    def __repr__(self) -> str:
        if self.conflict_free:
            plural = "s" * (self.wavefronts > 1)
            return f"conflict-free in {self.access_bytes}-byte accesses ({self.wavefronts} wavefront{plural})"
        threads = ", ".join(map(str, self.threads[:8])) + ", ..." * (len(self.threads) > 8)
        return (
            f"{self.ways}-way conflict in {self.access_bytes}-byte accesses ({self.wavefronts} wavefronts instead of "
            f"{self.ideal_wavefronts}): at value {self.value}, threads {threads} meet in bank {self.bank}"
        )


def _offsets(layout: L.Layout | L.SwizzledLayout, access: LayoutLike | None) -> np.ndarray:
    """The element offset of each (thread, value)."""
    tv = L.Layout(layout.shape) if access is None else as_plain(access, "an access")
    if L.size(tv) > MAX_ACCESSES:
        raise L.LayoutError(f"{L.size(tv):,} accesses are too many to count; slice them to at most {MAX_ACCESSES:,}")
    points = tv(np.arange(L.size(tv)))
    bounds = [L.size(mode) for mode in layout] if has_basis(tv) else [L.size(layout)]
    parts = list(points) if has_basis(tv) else [points]
    if len(parts) > len(bounds) or any(
        type(part) is tuple or part.min() < 0 or part.max() >= bound for part, bound in zip(parts, bounds, strict=False)
    ):
        raise L.LayoutError(f"the access {tv} must give indices, or flat coordinates, inside {layout}")
    offsets = layout(*parts, *[0] * (len(bounds) - len(parts)))
    return offsets.reshape(L.size(tv, 0) if len(tv) else 1, -1, order="F")


def _is_vector(offsets: np.ndarray, length: int) -> bool:
    """Whether each thread's values fall into aligned, contiguous runs of `length`."""
    if offsets.shape[1] % length:
        return False
    runs = offsets.reshape(len(offsets), -1, length)
    return not (runs[..., 0] % length).any() and bool((np.diff(runs) == 1).all())


def _vector_length(offsets: np.ndarray, bits: int, access_bytes: int | None) -> int:
    """How many values one access moves."""
    if access_bytes is None:
        return next(1 << k for k in range(5, -1, -1) if bits << k <= 128 and _is_vector(offsets, 1 << k))
    if as_int(access_bytes, "access_bytes") not in (1, 2, 4, 8, 16) or 8 * access_bytes < bits:
        raise L.LayoutError(f"an access is 1, 2, 4, 8 or 16 bytes of whole {bits}-bit elements, not {access_bytes}")
    length = 8 * access_bytes // bits
    # With one value for each thread, that value is where the thread's vector starts.
    if not (_is_vector(offsets, length) if offsets.shape[1] > 1 else not (offsets % length).any()):
        raise L.LayoutError(
            f"a {access_bytes}-byte access needs each thread's values in contiguous runs of {length} that start at "
            f"multiples of {length}, and these are not. Leave access_bytes out to get the widest that they allow"
        )
    return length


def _words(offsets: np.ndarray, bits: int, length: int) -> np.ndarray:
    """The first word of each thread's access, as (access and warp, lane)."""
    starts = offsets[:, ::length].T
    words = starts * (bits // BANK_BITS) if bits >= BANK_BITS else starts // (BANK_BITS // bits)
    words = words - min(0, words.min() // BANKS * BANKS)
    return np.pad(words, ((0, 0), (0, -len(offsets) % WARP)), constant_values=INACTIVE).reshape(-1, WARP)


def bank_conflicts(
    layout: LayoutLike,
    access: LayoutLike | None = None,
    *,
    dtype: Any = None,
    access_bytes: int | None = None,
    op: str = "load",
) -> BankConflicts:
    """Count the bank conflicts when threads access a shared-memory layout.

    `access` maps (thread, value) to an index of `layout`. Without it, `layout` itself is read as (thread, value):
    thread i takes row i, as `ldmatrix` does. Each thread moves `access_bytes` at a time; by default, the widest
    aligned vector that its values form, up to 16 bytes. `op` is as for `wavefronts`.
    """
    layout, bits = in_memory(layout, dtype)
    offsets = _offsets(layout, access)
    length = _vector_length(offsets, bits, access_bytes)
    size = max(1, length * bits // 8)
    check_op(op, size)
    words = _words(offsets, bits, length)
    loads = bank_loads(words, size, op)
    worst, phase, bank = map(int, np.unravel_index(loads.argmax(), loads.shape))
    step, warp = divmod(worst, -(-len(offsets) // WARP))
    in_phase = phases(words[worst : worst + 1], size, op)[0] == phase
    meeting = warp * WARP + np.flatnonzero(in_phase & (words[worst] % BANKS == bank))
    return BankConflicts(
        ways=int(loads.max()),
        wavefronts=int(loads.max(axis=2).sum()),
        ideal_wavefronts=int(np.count_nonzero(loads.max(axis=2))),
        access_bytes=size,
        bank=bank,
        threads=tuple(meeting[meeting < len(offsets)].tolist()),
        value=step * length,
    )


def _is_conflict_free(offsets: np.ndarray, bits: int, length: int) -> bool:
    """For a load, whose phases are never smaller than a store's."""
    return bank_loads(_words(offsets, bits, length), max(1, length * bits // 8), "load").max() == 1


def _candidates(vector_bytes: int, span_bytes: int) -> Iterator[L.Swizzle]:
    """Swizzles of byte addresses that keep vectors whole: those that TMA and the tensor cores know come first."""
    yield from (L.Swizzle(bits, 4, 3) for bits in range(4))
    for bits in range(1, 6):
        for base in range(max(2, vector_bytes.bit_length() - 1), 8 - bits):
            yield from (L.Swizzle(bits, base, shift) for shift in range(bits, min(span_bytes.bit_length(), 40) - base))


def suggest_swizzle(
    layout: LayoutLike, *accesses: LayoutLike | None, dtype: Any = None, access_bytes: int | None = None
) -> L.SwizzledLayout:
    """`layout` under a swizzle that frees all `accesses` of conflicts, at the width that each has without a swizzle.

    The arguments are those of `bank_conflicts`; give a writer's and a reader's access to satisfy both. The swizzle
    acts on bytes, replaces any that the layout has, and keeps a compact tile within its own memory. `Sw<0,4,3>` means
    that none is needed. Raises `LayoutError` if none helps.
    """
    layout, bits = in_memory(layout, dtype)
    plain, origin = (layout, 0) if isinstance(layout, L.Layout) else (layout.layout, layout.offset)
    patterns = []
    for access in accesses or [None]:
        offsets = origin + _offsets(plain, access)
        length = _vector_length(offsets, bits, access_bytes)
        patterns.append((offsets, length))
    span = origin + L.cosize(plain)
    is_compact = L.size(L.right_inverse(plain)) == span
    for swizzle in _candidates(max(length for _, length in patterns) * bits // 8, span * bits // 8):
        if swizzle.bits and is_compact and span * bits // 8 % (1 << swizzle.base + swizzle.bits):
            continue
        result = L.SwizzledLayout(swizzle, plain, origin, "bytes", bits)
        move = result.element_swizzle
        # The first warp's first access alone rules most candidates out, at a fraction of the cost.
        if all(_is_conflict_free(move(offsets[:WARP, :1]), bits, n) for offsets, n in patterns) and all(
            _is_conflict_free(move(offsets), bits, n) for offsets, n in patterns
        ):
            return result
    raise L.LayoutError(
        f"no XOR swizzle removes every conflict from {plain}. Pad each row by one access's width, or change the access"
    )
