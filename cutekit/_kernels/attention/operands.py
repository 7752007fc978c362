"""Attention's operands, by name. The cache key and the kernel's arguments follow from this list."""

from typing import Any, NamedTuple


class Operands(NamedTuple):
    """One value for each tensor of a call: the tensor itself or its address. None if it is absent."""

    q: Any
    k: Any
    v: Any
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None
    sinks: Any = None
    page_table: Any = None
    seqused_q: Any = None
    seqused_k: Any = None
    leftpad_k: Any = None
    out: Any = None
    lse: Any = None
