"""bfloat16 copies against `Tensor.copy_`. The bytes counted are those read plus those written."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import cutekit
from cutekit._bench._measure import OURS, Case

# Each case's rows, columns, and the pitch of the source and of the target. No source pitch means a transpose.
_SHAPES = {
    "16384²": (16384, 16384, 16384, 16384),
    "16384² transposed": (16384, 16384, None, 16384),
    "16383×16381 transposed": (16383, 16381, None, 16381),
    "32768×4099 into padded rows": (32768, 4099, 4099, 4104),
    "4096×50257 out of padded rows": (4096, 50257, 50264, 50257),
}


def same_bytes(moved: int) -> Callable[..., Tensor]:
    """A contender that reads and writes `moved` bytes in all with `cutekit.copy`, which shows what the card can do."""
    length = moved // 4
    return lambda *_: cutekit.copy(*_buffers(length))


@functools.lru_cache(maxsize=1)
def _buffers(length: int) -> tuple[Tensor, ...]:
    return torch.randn(2, length, dtype=torch.bfloat16, device="cuda").unbind()


def _tensors(rows: int, columns: int, source_pitch: int | None, target_pitch: int) -> tuple[Tensor, Tensor]:
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    source = normal(columns, rows).T if source_pitch is None else normal(rows, source_pitch)[:, :columns]
    return source, normal(rows, target_pitch)[:, :columns]


def case(name: str, rows: int, columns: int, source_pitch: int | None, target_pitch: int) -> Case:
    """One copy, which must be exact."""
    return Case(
        "copy",
        name,
        flops=0,
        bytes=4 * rows * columns,
        make_inputs=functools.partial(_tensors, rows, columns, source_pitch, target_pitch),
        contenders={OURS: cutekit.copy, "Tensor.copy_": lambda source, target: target.copy_(source)},
        error=lambda result, source, target: float(not torch.equal(result, source)),
        tolerance=0,
    )


def cases(all_peers: bool) -> Iterator[Case]:
    return (case(name, *shape) for name, shape in _SHAPES.items())
