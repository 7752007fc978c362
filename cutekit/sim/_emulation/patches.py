"""Changes to other packages that are undone together."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock


class Patches(contextlib.ExitStack):
    def set(self, target: Any, /, **attributes: Any) -> None:
        for name, value in attributes.items():
            self.enter_context(mock.patch.object(target, name, value, create=True))

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replaces a function or method with `wrapper`, which gets the original before the call's arguments."""
        original = getattr(target, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.set(target, **{name: wrapped})
