"""torch's private symbols, any of which a release may remove. That must fail only the calls that need the symbol."""

import pkgutil
from typing import Any

import torch


def private(name: str, otherwise: Any = None) -> Any:
    """The symbol of a dotted name. If it is gone, `otherwise`, or else a class that raises when it is called."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pass

    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"This call needs {name}, which torch {torch.__version__} lacks. Update cutekit, or use an older torch."
        )

    return type("Missing", (), {"__new__": refuse, "apply": refuse}) if otherwise is None else otherwise
