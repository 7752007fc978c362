"""Im2col, gather, scatter and packed plans in a kernel of the user's own."""

import dataclasses
import inspect
import math
import random
from dataclasses import dataclass

import convolutions
import cuda.bindings.driver as cuda
import numpy as np
import pytest
import torch
from cutlass import Int32, Int64, cute

from cutekit import sim, tma
from cutekit.device import (
    Barrier,
    Cluster,
    Im2colExtents,
    MapExtents,
    SharedTile,
    TmaTensor,
    shared_address,
    wait_for_stores,
)
from cutekit.device.ptx import load_words
from cutekit.runtime import compile_kernel, target_for


@dataclass(frozen=True)
class Unfold:
    """Writes a convolution's im2col matrix as (pixels, channels, taps). A cluster moves one tile, for every tap."""

    rank: int
    multicast: int = 1

    @property
    def tile(self):
        return SharedTile("float16", (64, 128 if self.rank == 1 else 32))

    @property
    def plans(self):
        return self.tile.im2col_plan(self.rank, self.multicast), self.tile.plan(batch_modes=1)

    def arguments(self):
        return Int64(0), Int64(0), Im2colExtents.example(self.plans[0]), MapExtents.example(self.plans[1])

    @cute.jit
    def __call__(self, x: Int64, out: Int64, image: Im2colExtents, matrix: MapExtents, stream: cuda.CUstream):
        channels, pixels, taps = matrix.global_dim
        grid = self.multicast, cute.ceil_div(pixels, 64), cute.ceil_div(channels, self.tile.shape[1])
        source, target = TmaTensor.bind(self.plans[0], x, image), TmaTensor.bind(self.plans[1], out, matrix)
        self.kernel(source, target, Int32(taps)).launch(
            grid=grid, block=(32, 1, 1), cluster=(self.multicast, 1, 1), smem=self.tile.bytes + 8, stream=stream
        )

    @cute.kernel
    def kernel(self, source: TmaTensor, target: TmaTensor, taps: Int32):
        part, row, column = cute.arch.block_idx()
        pixel, channel, tile = 64 * row, self.tile.shape[1] * column, self.tile.at(shared_address())
        cluster, barrier = Cluster((self.multicast, 1)), Barrier(shared_address(tile.bytes))
        barrier.initialize()
        start = source.locate(pixel, part) if self.rank > 1 else pixel
        source.prefetch((start, channel, (0,) * self.rank), part)
        for tap in range(taps):
            cluster.sync()
            barrier.expect(source.plan)
            source.load(tile, barrier, (start, channel, tap))
            barrier.wait(tap & 1)
            if part == self.multicast - 1:
                target.store(tile, (pixel, channel, tap))
                wait_for_stores()
        cluster.sync()

    def run(self, x, c):
        shape = c.taps, x.shape[0] * math.prod(c.output_shape(x.shape[2:])), x.shape[1] + -x.shape[1] % 8
        out = torch.zeros(shape, dtype=x.dtype, device=x.device).permute(1, 2, 0)
        extents = Im2colExtents.of(self.plans[0].check(x, convolution=c), c), MapExtents.of(self.plans[1].check(out))
        where = target_for(x.device)
        where.launch(where.load(self), (x, out), x.data_ptr(), out.data_ptr(), *extents)
        return out[:, : x.shape[1]]


@pytest.mark.parametrize(("rank", "multicast"), [(1, 1), (2, 2), (3, 1)])
@pytest.mark.only("sm90")
def test_one_kernel_unfolds_any_convolution(device, rank, multicast):
    rng, wrong = random.Random(rank), []
    for _ in range(70 if device.type == "cuda" else 3):
        c, image = convolutions.random_convolution(rng, rank)
        view, memory = convolutions.channels_last(rng, rng.randint(1, 3), rng.randint(1, 70), image, torch.float16)
        x = memory.to(device).view(view.dtype).as_strided(view.shape, view.stride())
        got = Unfold(rank, multicast).run(x, c).cpu()
        if not torch.equal(got.view(torch.int16), convolutions.unfolded(view.view(torch.int16), c)):
            wrong.append((c, view.shape, view.stride()))
    assert not wrong, "\n".join(map(str, [len(wrong), *wrong]))


@dataclass(frozen=True)
class MoveOneTile:
    """Loads the tile at `load_at` and stores it at `store_at`. In an origin, "index" stands for a lookup of rows."""

    load: object
    store: object
    load_at: tuple = (0, 0)
    store_at: tuple = (0, 0)
    reduce: str | None = None

    def arguments(self):
        return Int64(0), Int64(0), Int64(0)

    @cute.jit
    def __call__(self, source: Int64, target: Int64, index: Int64, stream: cuda.CUstream):
        size = (self.load.multicast, 1, 1)
        self.kernel(TmaTensor.bind(self.load, source), TmaTensor.bind(self.store, target), index).launch(
            grid=size, block=(32, 1, 1), cluster=size, smem=self.load.smem_bytes + Barrier.BYTES, stream=stream
        )

    @cute.kernel
    def kernel(self, source: TmaTensor, target: TmaTensor, index: Int64):
        cluster, barrier = Cluster((self.load.multicast, 1)), Barrier(shared_address(self.load.smem_bytes))
        barrier.initialize()
        cluster.sync()
        barrier.expect(self.load)
        source.prefetch(self.origin(self.load_at, index))
        source.load(shared_address(), barrier, self.origin(self.load_at, index))
        barrier.wait()
        if cute.arch.block_idx()[0] == self.load.multicast - 1:
            target.store(shared_address(), self.origin(self.store_at, index), reduce=self.reduce)
            wait_for_stores()
        cluster.sync()

    def origin(self, at, index):
        return [(lambda row: load_words("global", index + 4 * row, 1, Int32)[0]) if x == "index" else x for x in at]

    def run(self, source, target, index=None):
        where, index = target_for(source.device), source if index is None else index
        where.launch(where.load(self), (source, target, index), *(x.data_ptr() for x in (source, target, index)))


@pytest.mark.only("sm90")
def test_an_im2col_store_adds_to_pixels_across_rows_and_images(device):
    rows, image = torch.randn(16, 32, device=device), torch.ones(3, 3, 4, 32, device=device)
    load, store = tma.plan(rows, "(16,32):(32,1)"), tma.plan_im2col(image.movedim(-1, 1), "(16,32):(32,1)", 1)
    want = image.clone()
    want.view(-1, 32)[22:] += rows[:14]
    MoveOneTile(load, store, store_at=(22, 0), reduce="add").run(rows, image)
    assert torch.equal(image, want)


@pytest.mark.only("sm100")
@pytest.mark.parametrize("multicast", [1, 2])
def test_rows_are_gathered_by_an_index_and_scattered_by_a_list(device, multicast):
    source, target = torch.randn(50, 136, device=device).half(), torch.zeros(90, 128, device=device).half()
    index, places = torch.randint(-1, 52, (72,), dtype=torch.int32, device=device), tuple(range(91, 19, -1))
    smem = SharedTile("float16", (72, 128)).layout
    plans = tma.plan_gather(source, smem, multicast=multicast), tma.plan_gather(target, smem)
    MoveOneTile(*plans, ("index", 16), (places, 0)).run(source, target, index)
    want = torch.nn.functional.pad(source, (0, 8, 0, 2))[index.long(), 16:]
    assert torch.equal(target[20:], want[2:].flip(0)) and not target[:20].any()


@pytest.mark.only("sm100")
@pytest.mark.parametrize(("dtype", "width"), [("16u4_align16b", 8), ("16u6_align16b", 12)])
def test_packed_values_are_loaded_with_gaps(device, dtype, width):
    source = torch.randint(256, (6, 16 * width), dtype=torch.uint8, device=device)
    target, smem = torch.ones(8, 128, dtype=torch.uint8, device=device), f"Sw<3,4,3> o 0 o {TILE}"
    MoveOneTile(tma.plan(source, smem, dtype=dtype), tma.plan(target, smem), (0, 128)).run(source, target)
    landed = target.view(8, 8, 16)[..., :width]
    assert torch.equal(landed[:6], source.view(6, 16, width)[:, 8:]) and not landed[6:].any()


@pytest.mark.only("sm100")
def test_six_bit_values_are_packed_by_a_store(device):
    source = torch.randint(256, (8, 128), dtype=torch.uint8, device=device)
    target, smem = torch.zeros(6, 192, dtype=torch.uint8, device=device), f"Sw<3,4,3> o 0 o {TILE}"
    MoveOneTile(tma.plan(source, smem), tma.plan(target, smem, dtype="e3m2"), store_at=(0, 128)).run(source, target)
    bits = np.unpackbits(target.cpu().numpy(), axis=1, bitorder="little").reshape(6, 256, 6)
    assert (bits @ (1 << np.arange(6)) == np.pad(source[:6].cpu().numpy() & 63, ((0, 0), (128, 0)))).all()


TILE = "(8,128):(128,1)"
PLAIN = tma.plan("(8,128):(128,1)", TILE, dtype="uint8")
ROWS, GAPPED = tma.plan_gather(PLAIN.gmem, TILE, "uint8"), tma.plan(PLAIN.gmem, TILE, dtype="16u4_align16b")
PADDED = tma.plan_im2col("(1,128,8):(1024,1,128)", TILE, 3, padding=1, dtype="uint8")


@pytest.mark.parametrize(
    ("kernel", "arch", "message"),
    [
        (MoveOneTile(ROWS, PLAIN, ("index", 0)), "sm_90a", "needs Blackwell"),
        (MoveOneTile(GAPPED, PLAIN), "sm_90a", "needs Blackwell"),
        (MoveOneTile(PLAIN, GAPPED), "sm_100a", "load-only"),
        (MoveOneTile(PLAIN, ROWS, store_at=("index", 0), reduce="add"), "sm_100a", "cannot reduce"),
        (MoveOneTile(ROWS, PLAIN, ((0, 1, 2, 3), 0)), "sm_100a", "list of 8"),
        (MoveOneTile(PADDED, PLAIN), "sm_90a", "first channel, tap"),
        (MoveOneTile(PLAIN, PADDED), "sm_90a", "im2col-store"),
    ],
    ids=range(7),
)
def test_what_tma_cannot_do_is_refused_while_compiling(kernel, arch, message):
    with pytest.raises(ValueError, match=message):
        compile_kernel(kernel, arch)


def test_the_simulator_refuses_a_descriptor_of_another_mode():
    ptx = """.version 8.6
        .target sm_90a
        .address_size 64
        .extern .shared .align 1024 .b8 tile[];
        .visible .entry k(.param .align 64 .b8 map[128]) {
            .reg .b64 d; .reg .b32 s;
            mov.b64 d, map; cvta.param.u64 d, d; mov.b32 s, tile;
            cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [d, {0, 0, 0}], [s];
            ret;
        }"""
    descriptor = dataclasses.replace(PADDED.descriptor, lower_corner=(0,))
    with sim.device("sm_90a") as gpu, pytest.raises(sim.SimulationError, match="encoded for im2col"):
        gpu.run_ptx(
            inspect.cleandoc(ptx), (descriptor, torch.zeros(1024, dtype=torch.uint8)), block=1, shared_bytes=1024
        )
