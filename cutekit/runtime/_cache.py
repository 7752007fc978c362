"""The disk cache. Entries are disposable: one that cannot be read, or written, costs only a rebuild."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

_DIGEST_BYTES = 32
_LOCK_SECONDS = 60
_NAME = "[0-9a-f]" * 32


def cache_dir() -> Path:
    """`$CUTEKIT_CACHE_DIR`, or else `cutekit` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("CUTEKIT_CACHE_DIR") or Path(home, "cutekit"))


class Entry(NamedTuple):
    """A file of the cache. `key` is None if it is damaged."""

    path: Path
    key: str | None
    bytes: int


def read(key: str) -> bytes | None:
    """The entry, or None if it is missing or damaged."""
    stored_key, payload = _open(_path(key))
    return payload if stored_key == key else None


def entries() -> list[Entry]:
    """Every entry, oldest first."""
    paths = sorted(cache_dir().glob(f"{_NAME}.bin"), key=os.path.getmtime)
    return [Entry(path, _open(path)[0], path.stat().st_size) for path in paths]


def clear() -> int:
    """Deletes the entries and their locks, and nothing else in the folder. Returns how many entries there were."""
    paths = [path for suffix in ("bin", "lock") for path in cache_dir().glob(f"{_NAME}.{suffix}")]
    for path in paths:
        path.unlink(missing_ok=True)
    return sum(path.suffix == ".bin" for path in paths)


def _open(path: Path) -> tuple[str | None, bytes]:
    """A file holds the digest of the rest, the key, a NUL and the payload."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None, b""
    rest = stored[_DIGEST_BYTES:]
    key, _, payload = rest.partition(b"\0")
    return (key.decode(), payload) if stored[:_DIGEST_BYTES] == hashlib.sha256(rest).digest() else (None, b"")


def read_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry, built and stored first if need be. Processes that want the same one wait for a single build."""
    if (payload := read(key)) is not None:
        return payload
    path = _path(key)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # A read-only folder, or a holder that is stuck: build without the lock.
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS))
        if (payload := read(key)) is None:
            payload = build()
            # The digest exposes a write that was cut short or that raced with another, so none needs to be atomic.
            rest = key.encode() + b"\0" + payload
            with contextlib.suppress(OSError):
                path.write_bytes(hashlib.sha256(rest).digest() + rest)
    return payload


def _path(key: str) -> Path:
    return cache_dir() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"
