import subprocess
import sys

WITHOUT_PRIVATE_SYMBOLS = """
import builtins, importlib, pkgutil, re, sys, types
import torch, torch.utils.flop_counter, torch.utils.checkpoint, torch.nn.attention

is_private = re.compile(r"torch(\\.\\w+)*\\._[^_]").match


def is_ours(depth):
    return sys._getframe(depth + 1).f_globals.get("__name__", "").startswith(("cutekit", "pkgutil"))


class Secretive(types.ModuleType):
    def __getattribute__(self, name):
        if not name.startswith("__") and is_private(f"{self.__name__}.{name}") and is_ours(1):
            raise AttributeError(name)
        return super().__getattribute__(name)


def restricted_import(name, globals=None, locals=None, fromlist=(), level=0, plain=builtins.__import__):
    if is_ours(1) and any(is_private(f"{name}.{part}") for part in fromlist or [""]):
        raise ImportError(name)
    return plain(name, globals, locals, fromlist, level)


for name, module in list(sys.modules.items()):
    if name.split(".")[0] == "torch" and type(module) is types.ModuleType:
        module.__class__ = Secretive
builtins.__import__ = restricted_import

import cutekit

for found in pkgutil.walk_packages(cutekit.__path__, "cutekit.", onerror=importlib.import_module):
    if not found.name.endswith("__main__"):
        importlib.import_module(found.name)
try:
    cutekit.nn._warmup._RunForReal()
except NotImplementedError as error:
    print(error)
"""


def test_every_module_imports_without_any_of_torchs_private_symbols():
    run = subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_SYMBOLS], capture_output=True, text=True)
    assert "needs torch.utils._python_dispatch.TorchDispatchMode, which torch" in run.stdout, run.stderr
