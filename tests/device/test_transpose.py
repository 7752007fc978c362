from dataclasses import dataclass

import pytest
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int64, cute

from cutekit import device as D
from cutekit.device.sync import fence_proxy_async, named_barrier_sync
from cutekit.runtime import target_for

FP8 = "float8_e4m3fn"


@dataclass(frozen=True)
class Transpose:
    rows: int
    columns: int
    warps: int
    accumulator_order: bool

    def tile(self, major):
        return D.SharedTile(FP8, (self.rows, self.columns), major)

    def arguments(self):
        return Int64(0), Int64(0)

    @cute.jit
    def __call__(self, source: Int64, target: Int64, stream: CUstream):
        source_map = D.TmaTensor.bind(
            self.tile(1).plan(), source, D.MapExtents((self.columns, self.rows), (self.columns,))
        )
        target_map = D.TmaTensor.bind(
            self.tile(0).plan(), target, D.MapExtents((self.rows, self.columns), (self.rows,))
        )
        self.kernel(source_map, target_map).launch(
            grid=(1, 1, 1), block=(32 * self.warps, 1, 1), smem=2 * self.tile(1).bytes + 8, stream=stream
        )

    @cute.kernel
    def kernel(self, source_map, target_map):
        warp, size = D.warp_index(), self.tile(1).bytes
        source, target = self.tile(1).at(D.shared_address()), self.tile(0).at(D.shared_address(size))
        barrier = D.Barrier(D.shared_address(2 * size))
        with D.when(warp == 0):
            barrier.initialize()
            barrier.expect(source_map.plan)
            source_map.load(source.address, barrier.address, (0, 0))
        named_barrier_sync(32 * self.warps, 1)
        barrier.wait()
        D.transpose_fp8(source, target, warp, self.warps, accumulator_order=self.accumulator_order)
        fence_proxy_async()
        named_barrier_sync(32 * self.warps, 1)
        with D.when(warp == 0):
            target_map.store(target.address, (0, 0))
            D.wait_for_stores()


@pytest.mark.only("sm90")
@pytest.mark.parametrize(
    "case", [(128, 128, 4, False), (192, 64, 2, True), (32, 256, 1, False), (256, 32, 8, False)], ids=str
)
def test_every_byte_lands_in_its_place(device, case):
    kernel, target = Transpose(*case), target_for(device)
    source = torch.randint(256, case[:2], dtype=torch.uint8, device=device)
    result = torch.zeros(case[1::-1], dtype=torch.uint8, device=device)
    target.launch(target.load(kernel), (source, result), source.data_ptr(), result.data_ptr())
    order = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15] if kernel.accumulator_order else list(range(16))
    assert torch.equal(result, source.T.unflatten(1, (-1, 16))[..., order].flatten(1))


@pytest.mark.parametrize(
    ("target", "warps", "message"),
    [
        (D.SharedTile(FP8, (64, 128), 0), 1, "one shape"),
        (D.SharedTile(FP8, (128, 64)), 1, "major=0"),
        (D.SharedTile(FP8, (128, 64), 0), 3, "Use 1, 2, 4 or 8"),
    ],
)
def test_refusals(target, warps, message):
    with pytest.raises(ValueError, match=message):
        D.transpose_fp8(D.SharedTile(FP8, (128, 64)), target, 0, warps)
