"""`bridge` is the package that speaks to `transformers`, or None unless version 5 or later is installed."""

import importlib
import importlib.metadata
import importlib.util
from typing import Any

_IS_INSTALLED = (
    importlib.util.find_spec("transformers") and int(importlib.metadata.version("transformers").split(".")[0]) >= 5
)
bridge: Any = importlib.import_module("cutekit.nn._transformers") if _IS_INSTALLED else None
