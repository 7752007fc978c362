"""Blackwell's blocks on their own, in the smallest kernel that uses them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pytest
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int64, cute

from cutekit import device as d
from cutekit.device.mma import instruction_descriptor
from cutekit.device.ptx import store_words
from cutekit.runtime import target_for

ROWS, COLUMNS, DEPTH = 128, 32, 64


@dataclass(frozen=True)
class OneTile:
    major: int

    @cached_property
    def parts(self):
        memory, cluster = d.SharedMemory(), d.Cluster()
        tiles = [d.SharedTile("float8_e4m3fn", (rows, DEPTH), self.major) for rows in (ROWS, COLUMNS)]
        operands = d.Pipeline.allocate(memory, 1, [d.Load(tile.plan()) for tile in tiles], 1, tcgen05="reads")
        sums = d.Pipeline.allocate(memory, 1, (), 4, tcgen05="fills")
        return operands, sums, d.TensorMemory.allocate(memory, COLUMNS, 4, cluster, named_barrier=1), memory

    def arguments(self):
        extents = d.MapExtents.example(self.parts[0].loads[0].plan)
        return Int64(0), Int64(0), Int64(0), extents, extents

    @cute.jit
    def __call__(self, a: Int64, b: Int64, out: Int64, a_extents: Any, b_extents: Any, stream: CUstream):
        loads = self.parts[0].loads
        tensors = d.TmaTensor.bind(loads[0].plan, a, a_extents), d.TmaTensor.bind(loads[1].plan, b, b_extents)
        self.kernel(*tensors, out).launch(grid=(1, 1, 1), block=(160, 1, 1), smem=self.parts[3].bytes, stream=stream)

    @cute.kernel
    def kernel(self, a: Any, b: Any, out: Int64):
        self.roles(a, b, out)

    def roles(self, a, b, out):
        (operands, sums, tmem, _), warp = self.parts, d.warp_index()
        with d.when(warp == 4):
            for part in (operands, sums, tmem):
                part.initialize()
        tmem.cluster.sync()
        with d.when(warp == 4):
            loader, reader, filler = operands.producer(), operands.consumer(), sums.producer()
            with loader.fill() as stage:
                stage.load(0, a, (0, 0))
                stage.load(1, b, (0, 0))
            accumulator, stage = d.Accumulator((ROWS, COLUMNS), tmem.claim()), reader.wait()
            with filler.fill():
                d.tcgen05_mma(accumulator, stage.tile(0), stage.tile(1), tmem.cluster, accumulate=False)
            filler.finish()
            tmem.free(accumulator.address)
        with d.when(warp < 4):
            accumulator, consumer = d.Accumulator((ROWS, COLUMNS), tmem.address()), sums.consumer()
            consumer.wait()
            row = accumulator.read(d.RowFragment(), warp * 32, 0, COLUMNS)
            consumer.release()
            for column, value in enumerate(row):
                store_words("global", out + Int64(d.thread_index() * COLUMNS + column) * 4, [value])


@pytest.mark.only("sm100")
@pytest.mark.parametrize("major", [0, 1])
def test_one_tile_of_fp8_in_either_major(device, major):
    a, b = (torch.randint(-8, 9, (rows, DEPTH), device=device).to(torch.float8_e4m3fn) for rows in (ROWS, COLUMNS))
    a, b = (x if major else x.T.contiguous().T for x in (a, b))
    kernel, target, out = OneTile(major), target_for(device), torch.empty(ROWS, COLUMNS, device=device)
    extents = (d.MapExtents.of(load.plan.check(x)) for load, x in zip(kernel.parts[0].loads, (a, b), strict=True))
    target.launch(target.load(kernel), (a, b, out), a.data_ptr(), b.data_ptr(), out.data_ptr(), *extents)
    assert torch.equal(out, a.float() @ b.float().T)


@pytest.mark.parametrize(
    ("dtype", "shape", "majors", "group", "word"),
    [  # The words that the persistent GEMM of nvidia-cutlass-operators 0.3.0 issues.
        ("bfloat16", (128, 256), (1, 1), 2, 0x10400490),
        ("float16", (128, 256), (0, 0), 2, 0x10418010),
        ("bfloat16", (128, 192), (1, 0), 2, 0x10310490),
        ("bfloat16", (128, 128), (0, 1), 2, 0x10208490),
        ("float8_e4m3fn", (128, 64), (1, 1), 2, 0x10100010),
        ("float8_e5m2", (128, 128), (1, 1), 1, 0x08200490),
        ("float16", (64, 64), (0, 0), 1, 0x04118010),
    ],
)
def test_instruction_descriptors_are_nvidias(dtype, shape, majors, group, word):
    a, b = d.SharedTile(dtype, (shape[0], 128), majors[0]), d.SharedTile(dtype, (shape[1] // group, 128), majors[1])
    assert instruction_descriptor(shape, a, b, group) == word


def test_mistakes_are_refused_before_any_code_is_made():
    tile, memory = d.SharedTile("float16", (128, 64)), d.SharedMemory()
    paired, loads = d.Cluster((2, 1), paired=True), [d.Load(tile.plan())]
    mistakes = {
        "cannot multiply": lambda: instruction_descriptor((128, 128), tile, d.SharedTile("bfloat16", (128, 64)), 1),
        r"\(64, K\)": lambda: instruction_descriptor((128, 128), tile, tile, 2),
        "MmaFragment": lambda: d.Accumulator((64, 64), 0).read(d.RowFragment(), 0, 0, 32),
        "an SM has 512": lambda: d.TensorMemory.allocate(memory, 520, 4, paired, 1),
        "one consumer": lambda: d.Pipeline.allocate(memory, 2, loads, 4, tcgen05="reads"),
        "no loads": lambda: d.Pipeline.allocate(memory, 2, loads, 1, tcgen05="fills"),
        "not paired": lambda: d.Pipeline.allocate(memory, 2, loads, 1, paired),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()
