import dataclasses
import random

import pytest
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint32, cute

from cutekit.device.ptx import load_words, store_words
from cutekit.device.scheduler import FastDivmod, Schedule
from cutekit.runtime import target_for


@dataclasses.dataclass(frozen=True)
class DivideRows:
    """Each row holds a `FastDivmod` and a dividend. Its first two words become the quotient and the remainder."""

    def arguments(self):
        return Int64(0), Int32(0)

    @cute.jit
    def __call__(self, rows: Int64, warps: Int32, stream: CUstream):
        self.kernel(rows).launch(grid=(warps, 1, 1), block=(32, 1, 1), stream=stream)

    @cute.kernel
    def kernel(self, rows: Int64):
        row = rows + 16 * (32 * cute.arch.block_idx()[0] + cute.arch.thread_idx()[0])
        value, multiplier, shift, dividend = load_words("global", row, 4, Int32)
        store_words("global", row, FastDivmod(value, Uint32(multiplier), Uint32(shift)).divmod(dividend))


@pytest.mark.only("sm90")
def test_fast_division_is_exact_below_two_to_the_31(device):
    rng, rows = random.Random(0), []
    for value in [1, 2, 3, 7, 2**30 - 1, 2**30, *(rng.randrange(1, 2 ** rng.randint(1, 30)) for _ in range(314))]:
        top = (2**31 - 1) // value * value
        rows += [(*FastDivmod.of(value), dividend) for dividend in (0, value - 1, value, top - 1, top, 2**31 - 1)]
    words, target = torch.tensor(rows, device=device).int(), target_for(device)
    target.launch(target.load(DivideRows()), [words], words.data_ptr(), len(rows) // 32)
    assert words[:, :2].tolist() == [list(divmod(row[3], row[0])) for row in rows]


@pytest.mark.parametrize("arguments", [{"splits": 5}, {"batches": (2**20, 2**10)}])
def test_impossible_schedules_are_refused(arguments):
    with pytest.raises(ValueError, match="Cannot schedule"):
        Schedule.of((2, 2), 4, **arguments)
