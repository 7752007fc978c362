"""Names for what an operator's arguments cannot hold. Importing this loads `torch._dynamo`, which takes seconds."""

import operator
from typing import Any

import torch

from cutekit.ops.gemm._operator import NAMED


@torch.compiler.assume_constant_result
def name_function(function: Any, identity: int) -> str:
    """Passing `id(function)` makes `torch.compile` guard on the function object, closure and all."""
    NAMED[name := f"{function!r}#{identity}"] = function
    return name


def name_config(config: Any) -> str:
    """The config goes on in pieces, since torch 2.11 cannot treat a dataclass as a constant."""
    return _name_fields(type(config), *(_constant(getattr(config, field)) for field in type(config).__match_args__))


def _constant(value: Any) -> Any:
    """With dynamic shapes, an integer is symbolic until it is used as an index."""
    if isinstance(value, tuple):
        return tuple(_constant(part) for part in value)
    return operator.index(value) if isinstance(value, int) and not isinstance(value, bool) else value


@torch.compiler.assume_constant_result
def _name_fields(kind: type, *fields: Any) -> str:
    NAMED[name := f"{kind.__module__}{fields}"] = kind(*fields)
    return name
