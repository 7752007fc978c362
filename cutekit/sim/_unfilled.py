"""Registers that an asynchronous instruction has yet to fill, and the check that nothing uses them."""

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

from cutekit.sim._order import stamp

if TYPE_CHECKING:
    from cutekit.sim._program import Block
    from cutekit.sim._warp import Warp


class _Promise(NamedTuple):
    kind: str
    message: str
    advice: str
    event: int


class Unfilled:
    """One warp's. Sets of registers are bit masks of slots, and `bits` is the union of them all."""

    def __init__(self) -> None:
        self.bits = 0
        self._registers: dict[Hashable, int] = {}
        self._promises: dict[Hashable, _Promise | Callable[[], None]] = {}

    def add(self, key: Hashable, bits: int, kind: str, message: str, advice: str, event: int) -> None:
        """Until `drop(key)`, a use of these registers is a finding. The instruction must set `fills_later`."""
        self._registers[key] = self._registers.get(key, 0) | bits
        self._promises[key] = _Promise(kind, message, advice, event)
        self.bits |= bits

    def watch(self, key: Hashable, bits: int, on_use: Callable[[], None]) -> None:
        """For registers whose use waits for them: the first use calls `on_use`, and drops the key."""
        self._registers[key] = self._registers.get(key, 0) | bits
        self._promises[key] = on_use
        self.bits |= bits

    def drop(self, *keys: Hashable) -> None:
        for key in keys:
            self._registers.pop(key, None)
            self._promises.pop(key, None)
        self._unite()

    def check(self, w: "Warp", block: "Block") -> None:
        """Follows the registers through a block that has just run."""
        for key, bits in list(self._registers.items()):
            if not bits & block.touches or key not in self._registers:
                continue
            self._registers[key], used_at = _follow(block, bits)
            if used_at is None:
                continue
            if isinstance(promise := self._promises[key], _Promise):
                kind, message, advice, event = promise
                w.cta.actors.report(kind, message, advice, ("read", stamp(w.actor, 0, used_at)), ("issued", event))
            else:
                self.drop(key)
                promise()
        self._unite()

    def _unite(self) -> None:
        self.bits = functools.reduce(int.__or__, self._registers.values(), 0)


@functools.lru_cache(maxsize=4096)
def _follow(block: "Block", bits: int) -> tuple[int, int | None]:
    """Where the missing values are after the block, and the first statement that uses one.

    A move only gives a value another name, which is how compilers carry accumulators around loops.
    """
    used_at = None
    for index, reads, writes, is_move in block.flow:
        missing = any(bits >> slot & 1 for slot in reads)
        if missing and not is_move and used_at is None:
            used_at = index
        for slot in writes:
            bits = bits | 1 << slot if missing and is_move else bits & ~(1 << slot)
    return bits, used_at
