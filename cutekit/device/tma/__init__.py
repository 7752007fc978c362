"""Turns a TMA plan into a descriptor on the host and into instructions on the device."""

from cutekit.device.tma._descriptor import Im2colExtents, MapExtents
from cutekit.device.tma._im2col import FirstPixel
from cutekit.device.tma._tensor import EVICT_FIRST, EVICT_NORMAL, TmaTensor, wait_for_stores

__all__ = ["EVICT_FIRST", "EVICT_NORMAL", "FirstPixel", "Im2colExtents", "MapExtents", "TmaTensor", "wait_for_stores"]
