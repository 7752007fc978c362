"""Races Llama against itself with one choice undone at a time, and then five times against the stock model.

A choice that is worth half a percent shows only here, under a steady load and over hundreds of rounds. These times
are behind the cost model's `gate` rate and the eviction of large outputs. It needs an H100 and a group's name,
model-prefill or model-train, and prints the lines of timings/model_choices_h100.jsonl.
"""

import functools
import json
import sys
from unittest import mock

import torch

from cutekit._bench import models
from cutekit._bench._measure import time_case
from cutekit.ops.gemm import _choice, _launch
from cutekit.ops.gemm.fused import _choice as fused_choice
from cutekit.ops.gemm.fused import _menu
from cutekit.runtime import _tune

ROUNDS = {"model-prefill": 150, "model-train": 70}
UNDONE = {
    "gates cost nothing": (_menu, "estimate", functools.partial(_menu.estimate, rates=_menu.RATES._replace(gate=0))),
    "outputs stay in L2": (_launch, "_STREAMED_OUTPUT_BYTES", 2**60),
    "cutekit": (_menu, "estimate", _menu.estimate),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    case = models.case(sys.argv[1], "Llama-3-8B")
    ours, stock = steps = case.make_inputs()
    error, graphs = case.error(ours(), *steps), {"stock": _tune.capture(stock)}
    for name, change in UNDONE.items():
        with mock.patch.object(*change):
            _choice.GEMM.forget()
            fused_choice.FUSED.forget()
            graphs[name] = _tune.capture(ours)
    seconds = _tune.race(graphs, ROUNDS[case.group])
    print(json.dumps({"group": case.group, "microseconds": {name: round(1e6 * x) for name, x in seconds.items()}}))
    graphs.clear()
    for _ in range(5):
        print(json.dumps(time_case(case, steps, 30) | {"error": round(error, 4)}), flush=True)
