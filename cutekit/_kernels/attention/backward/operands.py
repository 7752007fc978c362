"""The backward pass's operands, by name."""

from typing import Any, NamedTuple


class BackwardOperands(NamedTuple):
    """One value for each tensor of a call: the tensor itself or its address. None if it is absent."""

    q: Any
    k: Any
    v: Any
    out: Any
    lse: Any
    grad_out: Any
    grad_lse: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    sinks: Any = None
    seqused_q: Any = None
    seqused_k: Any = None
    leftpad_k: Any = None
    grad_q: Any = None
    grad_k: Any = None  # These two have a head for each part of a GQA group.
    grad_v: Any = None
    grad_sinks: Any = None  # each row's term, in the shape of `lse`
