"""An implicit GEMM: M runs over the output pixels, N over the filters, and K over the taps and then the channels.

Only the load warp differs from the GEMM's. A is the image, loaded in im2col mode. B is the weight, as (filter, channel,
tap), so that TMA fills a tap's last block of channels with zeros.
"""

import functools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

from cutekit._kernels.gemm.base import GemmKernel, GemmParams, Tensors
from cutekit.device.pipeline import Load, Producer
from cutekit.device.ptx import loop, when
from cutekit.device.scheduler import FastDivmod, TileScheduler
from cutekit.device.sync import pdl_wait
from cutekit.device.tiles import SharedTile
from cutekit.device.tma import Im2colExtents, MapExtents

# The GEMM's params, with the image's extents as `a`, and the number of mainloop steps in each tap.
_FIELDS = [*GemmParams.__annotations__.items(), ("tap_steps", FastDivmod)]
ConvParams = cast(Any, NamedTuple)("ConvParams", _FIELDS)


@dataclass(frozen=True)
class _Im2colLoads(GemmKernel):
    spatial_rank: int = 2

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        pixels = SharedTile(self.spec.a.dtype, (self.config.tile[0], self.tile_k))
        return Load(pixels.im2col_plan(self.spatial_rank, self.cluster.sharers(1)), 1), super().loads[1]

    def arguments(self) -> tuple[Any, ...]:
        *first, params, workspace = super().arguments()
        tiled = MapExtents.example(self.loads[1].plan)
        params = params._replace(a=Im2colExtents.example(self.loads[0].plan), b=tiled, out=tiled)
        return *first, ConvParams(*params, FastDivmod.example()), workspace

    def load_tiles(self, tiles: TileScheduler, producer: Producer, tensors: Tensors, params: Any) -> None:
        for work in tiles:
            row, column, _ = tiles.place(work.tile)
            pixels = tensors.a.locate(row, self.cluster.part(1))
            filters = column + self.cluster.half() * self.loads[1].plan.tile[0]
            with when(work.is_first):
                pdl_wait()
            for index in loop(0, work.steps):
                tap, block = params.tap_steps.divmod(work.step(index))
                with producer.fill() as stage:
                    stage.load(0, tensors.a, (pixels, block * self.tile_k, tap))
                    stage.load(1, tensors.b, (filters, block * self.tile_k, tap, 0))
        producer.finish()


@functools.cache
def _conv_type(gemm_type: type) -> type:
    """Either architecture's GEMM, with these loads."""
    name = f"{gemm_type.__name__}Conv"
    return dataclass(frozen=True)(type(name, (_Im2colLoads, gemm_type), {"__module__": __name__}))


@functools.cache
def conv_kernel(gemm: GemmKernel, spatial_rank: int) -> GemmKernel:
    """The convolution that has the warps, tiles and epilogue of `gemm`."""
    kind: Any = type(gemm)
    return _conv_type(kind)(gemm.spec, gemm.config, spatial_rank)
