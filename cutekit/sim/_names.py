"""Names for the buffers and mbarriers in shared memory, after the lines that made them."""

from typing import NamedTuple

from cutekit.sim._ptx import Source


class _Buffer(NamedTuple):
    name: str
    size: int
    source: Source


class SharedNames:
    """Those of one kernel, which are the same in all its CTAs. An address is the last resort."""

    def __init__(self) -> None:
        self._buffers: dict[int, _Buffer] = {}
        self._unnamed: dict[Source, list[int]] = {}  # the mbarriers outside any buffer that each line initialises

    def add(self, offset: int, size: int, name: str, source: Source) -> None:
        if size:
            self._buffers[offset] = _Buffer(name, size, source)

    def byte(self, offset: int) -> str:
        if not (found := self._find(offset)):
            return f"Shared memory at {offset:#x}"
        buffer, inside = found
        return f"Byte {inside} of the shared buffer {buffer.name} (made at {buffer.source.brief})"

    def mbarrier(self, offset: int, initialised: Source) -> str:
        if found := self._find(offset):
            buffer, inside = found
            lines = [f"made at {buffer.source.brief}"]
            if initialised.file and initialised.brief != buffer.source.brief:
                lines.append(f"initialised at {initialised.brief}")
            return f"mbarrier {buffer.name}{f'[{inside // 8}]' * (buffer.size > 8)} ({', '.join(lines)})"
        if not initialised.file:
            return f"mbarrier {offset:#x}"
        offsets = self._unnamed.setdefault(initialised, [])
        offsets += [offset] * (offset not in offsets)
        return f"mbarrier #{offsets.index(offset)} (initialised at {initialised.brief})"

    def _find(self, offset: int) -> tuple[_Buffer, int] | None:
        start = max((at for at, buffer in self._buffers.items() if at <= offset < at + buffer.size), default=None)
        return None if start is None else (self._buffers[start], offset - start)
