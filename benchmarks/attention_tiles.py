"""Hopper's costs in `cutekit/ops/attention/_tiles.py`.

python benchmarks/attention_tiles.py            derives them from attention_tiles.json, with no GPU
python benchmarks/attention_tiles.py --measure  first times every tile on this GPU, and rewrites that file
"""

import dataclasses
import json
import sys
from pathlib import Path

import torch

from cutekit._kernels.attention.operands import Operands
from cutekit.ops.attention._call import ATTENTION, Options
from cutekit.ops.attention._choice import Choice
from cutekit.ops.attention._tiles import TILES, Cost, kernel_of
from cutekit.runtime import compile_all
from cutekit.runtime._tune import capture, race

TIMINGS = Path(__file__).with_suffix(".json")
BLOCKS, WAVES = (4, 32), 8  # A tile's keys, and the tiles that each SM takes.
PARTS = (1, 2, 64)
CACHE_KEYS = 16384


def label(config):
    """The fields that are not at their defaults."""
    fields = [field.name for field in dataclasses.fields(config) if getattr(config, field.name) != field.default]
    return ", ".join(f"{name}={getattr(config, name)}" for name in fields)


def graph(choice, batch, queries, keys, repeats):
    """Unmasked calls with one head, their number, and their inputs, which the graph needs kept."""
    config = choice.config
    q = torch.randn(batch, queries, 1, config.head_size, device="cuda").to(getattr(torch, config.dtype))
    sizes, dtype = (config.head_size, config.value_size), getattr(torch, config.cache_dtype)
    inputs = Operands(q, *(torch.randn(batch, keys, 1, size, device="cuda").to(dtype) for size in sizes))
    numbers, options = (config.head_size**-0.5, 1.0, 0.0), Options(choice=choice)
    return capture(lambda: [ATTENTION.run(inputs, numbers, options) and None for _ in range(repeats)]), repeats, inputs


def microseconds(graphs):
    """Of one call in each graph. All race together, so that they share the card's clock."""
    seconds = race({name: graph for name, (graph, _, _) in graphs.items()}, 15)
    return {name: round(1e6 * seconds[name] / repeats, 3) for name, (_, repeats, _) in graphs.items()}


def measure():
    compile_all(map(kernel_of, TILES), "sm_90a")
    sm_count = torch.cuda.get_device_properties(0).multi_processor_count
    tiles = {
        f"{label(config)}; {blocks} blocks": graph(
            Choice(config), 1, WAVES * sm_count * config.rows, blocks * config.block, 4
        )
        for config in TILES
        for blocks in BLOCKS
    }
    small = next(x for x in TILES if (x.dtype, x.head_size, x.warpgroups, x.widens) == ("bfloat16", 128, 1, False))
    # Every part has one block, so only the combine kernel's work differs.
    others = {f"{n} parts": graph(Choice(small, 2 * n * (n > 1)), 1, 1, n * small.block, 50) for n in PARTS}
    others["cache"] = graph(Choice(small), sm_count, 1, CACHE_KEYS, 2)
    return {"gpu": torch.cuda.get_device_name(), "sm_count": sm_count, **microseconds(tiles), **microseconds(others)}


def derive(times):
    """A tile's cost is the line through its two timings."""
    costs = {}
    for config in TILES:
        short, long = (times[f"{label(config)}; {blocks} blocks"] / WAVES for blocks in BLOCKS)
        block = (long - short) / (BLOCKS[1] - BLOCKS[0])
        costs[config] = Cost(round(block, 2), round(short - BLOCKS[0] * block, 1))
    whole, few, many = (times[f"{n} parts"] for n in PARTS)
    return {
        "TILES": costs,
        "KERNEL_MICROSECONDS": round(few - whole, 1),
        "PART_MICROSECONDS": round((many - few) / (PARTS[2] - PARTS[1]), 2),
        "MEMORY_BYTES": round(times["sm_count"] * CACHE_KEYS * 2 * 128 * 2 / times["cache"], -5),
    }


if __name__ == "__main__":
    if "--measure" in sys.argv:
        TIMINGS.write_text(json.dumps(measure(), indent=1) + "\n")
    derived = derive(json.loads(TIMINGS.read_text()))
    for config, cost in derived.pop("TILES").items():
        print(f"{cost}  {label(config)}")
    print(derived)
