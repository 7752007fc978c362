"""The instructions, by family. Importing a family registers its decoders; `_decode.py` says how to write one."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
