"""How many clusters a GPU runs at once. A cluster must fit in one GPC, and GPCs differ in size from card to card."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

_SIZES = range(1, 9)
_SHARED_BYTES = (227 * 1024, 113 * 1024)  # of a CTA, so that an SM holds one, or two
_B200_GPCS = (20, 20, 20, 18, 18, 18, 18, 10, 2, 2, 2)  # SMs that give the counts which its owners report
_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


class Occupancy(NamedTuple):
    """`counts` has the clusters of 1 to 8 CTAs that run at once, with one CTA on each SM and then with two."""

    sm_count: int
    counts: tuple[tuple[int, ...], ...]

    def clusters(self, size: Any, ctas_per_sm: int = 1) -> Any:
        """How many of `size` CTAs run at once, and at least 1. `size` may be an array."""
        counts = self.counts[ctas_per_sm - 1]
        if type(size) is int:  # numpy would take ten microseconds.
            return max(1, counts[min(size, len(counts)) - 1])
        return np.maximum(1, np.take(counts, np.asarray(size, int) - 1, mode="clip"))


@functools.cache
def typical_occupancy(family: str, sm_count: int) -> Occupancy:
    """For a card that is not at hand."""

    def hopper(size: int, ctas_per_sm: int) -> int:
        ctas = sm_count * ctas_per_sm
        return (ctas - (size > 2) * (ctas // 11)) // size - (size == 3)

    def blackwell(size: int, ctas_per_sm: int) -> int:
        ends = itertools.takewhile(sm_count.__gt__, itertools.accumulate(itertools.cycle(_B200_GPCS), initial=0))
        return sum((end - start) * ctas_per_sm // size for start, end in itertools.pairwise([*ends, sm_count]))

    count = hopper if family == "sm90" else blackwell
    return Occupancy(sm_count, tuple(tuple(count(size, ctas) for size in _SIZES) for ctas in (1, 2)))


def ask_driver(sm_count: int) -> Occupancy:
    """For the GPU of the current context. Nothing is launched, so a graph may be being captured."""
    from cuda.bindings import driver

    def call(name: str, *arguments: Any) -> Any:
        status, *results = getattr(driver, name)(*arguments)
        if status:
            raise OSError(f"{name} failed with {status.name}")
        return next(iter(results), None)

    def count(size: int, shared_bytes: int) -> int:
        config, cluster = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = size, 1, 1
        config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 128, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [cluster], 1
        return call("cuOccupancyMaxActiveClusters", kernel, config)

    mode = call("cuThreadExchangeStreamCaptureMode", driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:  # The module stays loaded, since unloading it would wait for the GPU.
        kernel = call("cuModuleGetFunction", call("cuModuleLoadData", _EMPTY_KERNEL), b"empty")
        names = driver.CUfunction_attribute
        call("cuFuncSetAttribute", kernel, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, _SHARED_BYTES[0])
        call("cuFuncSetAttribute", kernel, names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
        return Occupancy(sm_count, tuple(tuple(count(size, shared) for size in _SIZES) for shared in _SHARED_BYTES))
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)
