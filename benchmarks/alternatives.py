"""Races other configs on the shapes where cutekit leads least, and repeats some on zeros, which draw less power.

It needs an H100 and DeepGEMM, and prints the lines of timings/alternatives_h100.jsonl.
"""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cutekit._bench import fp8, gemm, grouped
from cutekit._bench._measure import OURS, Case, measure, time_case
from cutekit.gemm_sm90 import Config

ROUNDS = 12
DOWN, ACROSS = (2, 1), (1, 2)
WIDE, TALL = Config((128, 256), cluster=DOWN), Config((256, 128), cluster=ACROSS)
WIDE_ACROSS = Config((128, 256), cluster=ACROSS)
FP8 = [WIDE, WIDE_ACROSS, TALL, Config((192, 128), cluster=ACROSS, warpgroups=3), Config((128, 192), cluster=DOWN)]
PINGPONG = [Config((128, 192), cluster=DOWN, pingpong=True), Config((192, 128), cluster=ACROSS, pingpong=True)]
GRADIENT = [WIDE_ACROSS, TALL, Config((128, 256), cluster=DOWN, panel=4), Config((128, 256), cluster=(2, 2))]
# An MMA multiplies the scales in the first three. These times give the model's `scale_products` and `own_scales`.
OWN_SCALES = [
    *(Config((128, columns), cluster=DOWN) for columns in (64, 96, 128, 144)),
    Config((64, 128), warpgroups=1),
]
LLAMA_BACKWARD = [
    (8192, 4096, 14336, "a @ b"),
    (8192, 14336, 4096, "a @ b"),
    (14336, 4096, 8192, "a.T @ b"),
    (4096, 14336, 8192, "a.T @ b"),
    (4096, 4096, 8192, "a.T @ b"),
]
RANDOM = {
    (333, 5888, 10688): [
        Config((192, 88), cluster=DOWN, warpgroups=3),
        *(Config((192, 96), cluster=cluster, warpgroups=3) for cluster in (DOWN, (2, 2))),
        Config((192, 88), cluster=(1, 4), swap=True, warpgroups=3),
        Config((128, 176), cluster=ACROSS, swap=True),
        Config((256, 176), cluster=ACROSS, swap=True, splits=2),
    ],
    (1243, 1152, 5056): [
        *(Config((128, 96), cluster=cluster) for cluster in ((2, 4), (2, 2), (1, 4))),
        Config((128, 192), cluster=DOWN, splits=2),
    ],
    (2257, 1280, 5568): [
        Config((128, 192), cluster=DOWN),
        Config((128, 176), cluster=DOWN, swap=True),
        Config((256, 96), cluster=ACROSS, swap=True),
        Config((128, 192), cluster=(2, 2), swap=True),
    ],
}


def name(c: Config) -> str:
    return f"{c.tile}{c.cluster}{'P' * c.pingpong}{'S' * c.swap}s{c.splits}p{c.panel}w{c.warpgroups}"


def with_configs(case: Case, configs: Sequence[Config]) -> Case:
    extra = {name(config): functools.partial(case.contenders[OURS], config=config) for config in configs}
    return dataclasses.replace(case, contenders=case.contenders | extra, for_information=tuple(extra))


def on_zeros(case: Case) -> dict[str, Any]:
    def make_inputs() -> tuple[Any, ...]:
        inputs = case.make_inputs()
        for operand in inputs[:2]:
            operand.view(torch.uint8).zero_()
        return inputs

    return time_case(dataclasses.replace(case, group="zeros", make_inputs=make_inputs), make_inputs(), ROUNDS)


def races() -> Iterator[tuple[Case, Sequence[Config], bool]]:
    """Each case, its other configs, and whether to repeat it on zeros."""
    yield from ((fp8.case("1x128", m, 4096, 8192), OWN_SCALES, False) for m in (14336, 1024))
    for i, shape in enumerate([*fp8.DEEPSEEK_SHAPES[:4], (8192, 14336, 4096)]):
        yield fp8.case("block", *shape, "fp8-deepseek", True), FP8, i == 0
    yield from ((gemm.case("back", *shape), [WIDE, TALL, *PINGPONG], False) for shape in LLAMA_BACKWARD)
    yield from ((grouped.gradient_case(*shape), GRADIENT, True) for shape in grouped.PREFILL[::3])
    yield from ((gemm.case("random", *shape), configs, False) for shape, configs in RANDOM.items())


if __name__ == "__main__":
    for case, configs, repeats_on_zeros in races():
        print(json.dumps(measure(with_configs(case, configs), ROUNDS), ensure_ascii=False), flush=True)
        if repeats_on_zeros:
            print(json.dumps(on_zeros(case), ensure_ascii=False), flush=True)
