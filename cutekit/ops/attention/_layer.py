"""A layer's attention in eager inference, on (batch, heads, sequence, size) as models hold them.

It launches what `cutekit.attention` would on the transposes, and spares the host making those and reading the options.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from cutekit._kernels.attention.operands import Operands
from cutekit.ops._call_path import Call, Operator, needs_dispatcher
from cutekit.ops._tensors import check_dense
from cutekit.ops.attention._api import settings_for
from cutekit.ops.attention._call import ATTENTION, Options
from cutekit.runtime import Target

_OUT = Operands._fields.index("out")


def run_layer(q: Tensor, k: Tensor, v: Tensor, sinks: Any, lengths: tuple[Any, ...], *options: Any) -> Tensor | None:
    """Gives (batch, sequence, heads, size), or None if torch must see the call.

    `lengths` are seqused_q, seqused_k and leftpad_k. `options` are softmax_scale, causal, window_size and softcap.
    """
    if torch.compiler.is_compiling() or torch.is_grad_enabled() and q.requires_grad:
        return None
    tensors = q, k, v, None, None, None, None, None, sinks, None, *lengths, None, None
    settings, prepared = _settings(*options)
    if done := _LAYER.repeat(tensors, settings.numbers(q), prepared):
        return done[_OUT]
    check_dense(Operands(*tensors)._asdict(), required=["q", "k", "v"])
    return None if needs_dispatcher(tensors) else _LAYER.run(tensors, settings.numbers(q), prepared)[_OUT]


@functools.lru_cache(maxsize=64)
def _settings(*options: Any) -> tuple[Any, Options]:
    settings = settings_for(*options)
    return settings, settings.options()


def _transposed(tensors: Operands) -> Operands:
    return Operands._make((*(x.transpose(1, 2) for x in tensors[:3]), *tensors[3:]))


def _prepare(tensors: Operands, options: Options, target: Target) -> Call:
    call = ATTENTION.prepare(_transposed(tensors), options, target)
    substitute, resize = call.substitute, call.resize
    return dataclasses.replace(
        call,
        substitute=substitute and (lambda given: _transposed(substitute(_transposed(given)))),
        resize=resize and (lambda *qkv: resize(*(x.transpose(1, 2) for x in qkv))),
    )


_LAYER = Operator(Operands, _prepare, resizable=dict.fromkeys("qkv", lambda shape: (shape[:2], shape[3:])))
